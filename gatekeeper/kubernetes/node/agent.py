"""The process beside the daemon. It answers the plugin and the probes, and follows the node and the policy."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.supervisor import storage
from gatekeeper.daemon.supervisor.process import say
from gatekeeper.ipc.messages.commands import GetStatus, Reload, Reloaded, Status
from gatekeeper.kubernetes.api import Api
from gatekeeper.kubernetes.node.events import Events
from gatekeeper.kubernetes.node.installation import Installation, PluginNotFound
from gatekeeper.kubernetes.node.plugin import PluginServer
from gatekeeper.kubernetes.node.policy import Origin, PolicyFiles, Revision
from gatekeeper.kubernetes.node.sandboxes import Sandboxes
from gatekeeper.kubernetes.node.settings import Settings
from gatekeeper.kubernetes.node.sweep import Sweep
from gatekeeper.kubernetes.node.unattached import UnattachedPodReporter
from gatekeeper.linux.files import short_path
from gatekeeper.net.web_server import WebServer

_PROBE_CONNECTIONS = 32


def run_agent(settings: Settings, installation: Installation, origin: Origin, revision: Revision) -> None:
    """Works until SIGTERM. `origin` and `revision` say which policy the daemon started with."""

    async def run() -> None:
        async with Api.in_cluster(settings.service_account) as api:
            await _Agent(settings, api, installation, origin, revision).run()

    asyncio.run(run())


class _Agent:
    def __init__(
        self, settings: Settings, api: Api, installation: Installation, origin: Origin, revision: Revision
    ) -> None:
        self._settings = settings
        self._installation = installation
        self._files = PolicyFiles(settings)
        self._sandboxes = Sandboxes(settings)
        self._events = Events(settings, api)
        self._reporter = UnattachedPodReporter(settings, api, self._sandboxes, self._events)
        self._sweep = Sweep(settings, self._reporter, self._sandboxes, self._events)
        self._plugin = PluginServer(settings.node, api, self._sandboxes, self._reporter, lambda: self._has_policy)
        self._has_policy = origin != "none"
        self._is_installed = False
        self._tried = self._unkept = revision if origin == "mounted" else None

    async def run(self) -> None:
        stop, path = asyncio.Event(), self._settings.host.socket
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        probes = storage.listen_on(f"0.0.0.0:{self._settings.probe_port}", "--probe-port").into_socket()
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with short_path(path) as address:
            listener.bind(address)
        server = await asyncio.start_unix_server(self._plugin.answer, sock=listener, backlog=1024)
        self._probes = WebServer(probes, web.Server(self._probe), _PROBE_CONNECTIONS)
        jobs = {
            self._keep_installed: 0.25,
            self._follow_policy: 1.0,
            self._look_at_pods: 1.0,
            self._sweep.remove_orphans: 30.0,
        }
        async with asyncio.TaskGroup() as group:  # an error that nobody expects ends the container
            tasks = [group.create_task(_repeat(step, seconds)) for step, seconds in jobs.items()]
            await stop.wait()
            server.close()
            for task in tasks:
                task.cancel()
        self._installation.leave()

    async def _look_at_pods(self) -> None:
        await self._sweep.guard_latecomers()  # first, so that only the pods which it cannot attach are reported
        await self._reporter.report()

    async def _keep_installed(self) -> None:
        self._is_installed = False
        try:
            changed = self._installation.ensure()
        except PluginNotFound as error:
            self._events.warn("PluginNotFound", str(error))
            return
        self._is_installed = True
        for name in changed:
            self._events.warn("PluginRestored", f"{name} was written without the CNI plugin, which is now added to it")

    async def _follow_policy(self) -> None:
        if (revision := self._files.revision()) != self._tried:
            outcome = await self._sandboxes.call(Reload(), Reloaded, limits.RELOAD_SECONDS)
            self._tried, self._unkept = revision, revision if outcome.is_loaded else None
            if outcome.is_loaded:
                self._has_policy = True
                self._events.send("PolicyLoaded", f"policy {outcome.policy} is in force")
            else:
                meanwhile = f"policy {outcome.policy} stays in force" if self._has_policy else "guarded pods wait"
                self._events.send("PolicyRefused", f"the policy is refused, and {meanwhile}: {outcome.note}")
        if self._unkept is not None:
            self._files.keep(self._unkept)
            self._unkept = None

    async def _probe(self, request: web.BaseRequest) -> web.Response:
        if request.path not in ("/livez", "/readyz"):
            return web.Response(status=404, text="the pages are /livez and /readyz\n")
        problem: str | None = "the daemon does not answer"
        with suppress(GatekeeperError):
            await self._sandboxes.call(GetStatus(), Status)
            problem = None if request.path == "/livez" else self._unready()
        return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

    def _unready(self) -> str | None:
        if not self._is_installed:
            return "the CNI plugin is not installed"
        return None if self._has_policy else "no policy is loaded"


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Takes a step for ever. A failure is logged when it is new."""
    complaint = None
    while True:
        try:
            await step()
            complaint = None
        except (GatekeeperError, OSError) as error:
            if complaint != (complaint := str(error)):
                say(complaint)
        await asyncio.sleep(seconds)
