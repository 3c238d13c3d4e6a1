"""Making up for calls that the plugin missed, while it was not in the node's configuration.

A pod that started without it is attached where it runs. A gateway whose pod ended without it is removed.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from gatekeeper.attach.gateway import pins
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.forking import in_child
from gatekeeper.ipc.wire import Done
from gatekeeper.kubernetes.node.events import Events
from gatekeeper.kubernetes.node.processes import Container, containers_by_namespace
from gatekeeper.kubernetes.node.sandboxes import Sandboxes
from gatekeeper.kubernetes.node.settings import Settings
from gatekeeper.kubernetes.node.unattached import Trouble, UnattachedPodReporter
from gatekeeper.kubernetes.pods import PodObject, why_unguardable

_LONGEST_PAUSE_SECONDS = 30.0  # between looks at a namespace that is nobody's, or cannot be attached
_ORPHAN_SECONDS = 120.0  # longer than the plugin waits for an ADD

type _Namespace = tuple[Path, int]  # its file, and its inode


class Sweep:
    """Looks at each network namespace on the node until it is attached, or is known to be an unguarded pod's."""

    def __init__(
        self, settings: Settings, reporter: UnattachedPodReporter, sandboxes: Sandboxes, events: Events
    ) -> None:
        self._settings = settings
        self._host = settings.host
        self._reporter = reporter
        self._sandboxes = sandboxes
        self._events = events
        self._settled: set[_Namespace] = set()
        self._unsettled: dict[_Namespace, tuple[float, float]] = {}  # when it was first seen, and is next due
        self._orphans: dict[Path, float] = {}  # since when

    async def guard_latecomers(self) -> None:
        """Raises GatekeeperError. The API server is asked only about a pod that is not attached."""
        due = self._due()
        if not due:
            return
        running, attached = containers_by_namespace(self._host.proc), await self._sandboxes.attached()
        unattached: dict[_Namespace, Container] = {}
        for namespace in due:
            containers = running.get(namespace[1], [])
            if any(str(self._host.pin(each.id)) in attached for each in containers):
                self._settled.add(namespace)
            elif containers:
                unattached[namespace] = containers[0]
        if unattached:
            pods = await self._reporter.pods()
            for namespace, container in unattached.items():
                pod = pods.get(container.pod_uid)
                if pod and (not self._guards(pod) or await self._attach(pod, container.id, namespace[0])):
                    self._settled.add(namespace)

    async def remove_orphans(self) -> None:
        """Raises GatekeeperError. A running pod keeps its gateway, which the next daemon may be able to take up."""
        present, attached, now = self._host.pins(), await self._sandboxes.attached(), time.monotonic()
        self._orphans = {path: self._orphans.get(path, now) for path in present.values() if str(path) not in attached}
        if old := {path for path, since in self._orphans.items() if now - since > _ORPHAN_SECONDS}:
            running = containers_by_namespace(self._host.proc).values()
            for path in old - {self._host.pin(each.id) for containers in running for each in containers}:
                pins.unpin(path)

    def _due(self) -> list[_Namespace]:
        present, now = set[_Namespace](), time.monotonic()
        for path in set(self._host.netns.glob("*")) - set(self._host.pins().values()):
            with suppress(OSError):
                present.add((path, path.stat().st_ino))
        self._settled &= present
        self._unsettled = {each: self._unsettled.get(each, (now, now)) for each in present - self._settled}
        due = [each for each, (_, due_at) in self._unsettled.items() if due_at <= now]
        for each in due:
            first = self._unsettled[each][0]
            self._unsettled[each] = first, now + min((now - first) / 4, _LONGEST_PAUSE_SECONDS)
        return due

    def _guards(self, pod: PodObject) -> bool:
        return pod.pod.namespace in self._settings.namespaces

    async def _attach(self, pod: PodObject, container: str, netns: Path) -> bool:
        if not pod.status.is_wired:  # with a user namespace of its own, a pod has a process before it has a network
            return False
        if pod.is_held and (cause := why_unguardable(pod)):  # a gateway would let its guard end
            self._reporter.note(pod, Trouble(cause, is_running=False))
            return False
        pin = self._host.pin(container)
        is_new = not pin.exists()
        try:
            if is_new:
                await in_child(lambda: self._pin_on_node(pin), Done, limits.CALL_SECONDS)
            await self._sandboxes.attach(pod, container, netns, None)
        except GatekeeperError as error:
            self._reporter.note(pod, Trouble(f"it cannot be attached: {error}", is_running=not pod.is_held))
            if is_new:
                pins.unpin(pin)
            return False
        self._reporter.note(pod, None)
        self._events.warn("PodGuardedLate", f"pod {pod.pod} got its network without the plugin, and is attached now")
        return True

    def _pin_on_node(self, path: Path) -> Done:
        """Runs in a child. A mount in this container would end with it, and take the pod's interface along."""
        with (self._host.proc / "1/ns/mnt").open("rb") as nodes:
            os.setns(nodes, os.CLONE_NEWNS)
        pins.pin(path)
        return Done()
