"""Which pods of the guarded namespaces on this node wait for a gateway, and which run without one that holds them."""

import time
from typing import NamedTuple

from gatekeeper.core.text import clipped, printable
from gatekeeper.ipc.messages.commands import NAMED_PODS, ReportPods, UnattachedPods
from gatekeeper.ipc.wire import Done
from gatekeeper.kubernetes.api import Api
from gatekeeper.kubernetes.node.events import Events
from gatekeeper.kubernetes.node.sandboxes import Sandboxes
from gatekeeper.kubernetes.node.settings import Settings
from gatekeeper.kubernetes.pods import PodList, PodObject, why_unguardable

_PAUSE_SECONDS = 60.0  # between listings; only a listing shows a pod with hostNetwork
_TROUBLED_PAUSE_SECONDS = 5.0
_CHARACTERS = 500
_NOT_FOUND = "no process of it has been found in a namespace under /run/netns"  # also for a moment as it starts or ends


class Trouble(NamedTuple):
    """Why a pod is not behind a gateway, and whether its containers run all the same."""

    cause: str
    is_running: bool


def trouble_of(pod: PodObject, noted: Trouble | None, *, is_attached: bool) -> Trouble | None:
    """`noted` is why the last attempt to attach it failed."""
    if pod.status.has_ended:
        return None
    if noted and not is_attached:
        return noted
    if not pod.status.is_wired:
        return None
    if cause := why_unguardable(pod):
        return Trouble(cause, is_running=not pod.is_held)
    if is_attached or (pod.has_guard and not pod.is_held):  # it is ending, or was detached
        return None
    return Trouble(_NOT_FOUND, is_running=not pod.is_held)


class UnattachedPodReporter:
    """Compares the API server's pods with the daemon's sandboxes, and tells the daemon for its status and metrics."""

    def __init__(self, settings: Settings, api: Api, sandboxes: Sandboxes, events: Events) -> None:
        self._settings = settings
        self._api = api
        self._sandboxes = sandboxes
        self._events = events
        self._noted: dict[str, Trouble] = {}  # by the pod's UID
        self._due_at = 0.0

    def note(self, pod: PodObject, trouble: Trouble | None) -> None:
        """The outcome of an attempt to attach a pod."""
        if trouble is None:
            self._noted.pop(pod.metadata.uid, None)
        else:
            self._noted[pod.metadata.uid] = trouble
            self._due_at = 0.0

    async def pods(self) -> dict[str, PodObject]:
        """All on this node, by UID. Raises GatekeeperError."""
        query = {"fieldSelector": f"spec.nodeName={self._settings.node}", "resourceVersion": "0"}  # from its cache
        found = (await self._api.call("GET", "/api/v1/pods", reply=PodList, query=query)).items or []
        return {pod.metadata.uid: pod for pod in found}

    async def report(self) -> None:
        """Does nothing until a report is due. Raises GatekeeperError."""
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + _TROUBLED_PAUSE_SECONDS
        known, pods = set(self._noted), await self.pods()
        attached = {row.sandbox.pod for row in await self._sandboxes.rows()}  # last, so that it has each wired pod
        for uid in known - {uid for uid, pod in pods.items() if not pod.status.has_ended}:
            self._noted.pop(uid, None)
        unguarded, waiting = [], []
        for uid, pod in pods.items():
            if pod.pod.namespace not in self._settings.namespaces:
                continue
            trouble = trouble_of(pod, self._noted.get(uid), is_attached=pod.pod in attached)
            if trouble and trouble.is_running:
                unguarded.append(f"pod {pod.pod} runs unguarded, so delete it: {trouble.cause}")
                if trouble.cause != _NOT_FOUND:
                    self._events.warn("PodNotGuarded", unguarded[-1])
            elif trouble:
                waiting.append(f"pod {pod.pod} waits: {trouble.cause}")
        lines = tuple(clipped(printable(line), _CHARACTERS) for line in (*unguarded, *waiting)[:NAMED_PODS])
        await self._sandboxes.call(ReportPods(UnattachedPods(len(unguarded), len(waiting), lines)), Done)
        if not (lines or self._noted):
            self._due_at = time.monotonic() + _PAUSE_SECONDS
