"""Starting the workers, linking them to each other, and replacing one that dies or hangs."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple, Protocol

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import SHOWN_SECONDS, Tasks
from gatekeeper.daemon.supervisor.process import WorkerProcess, say
from gatekeeper.daemon.supervisor.spawning import Forker, Spawn, execute
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages.supervisor import Link, Ping, Pong, Role
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.linux.files import Descriptor, socket_pair

_START_ATTEMPTS = 5
_PING_SECONDS = 5.0
_HUNG_SECONDS = 30.0


class WorkerId(NamedTuple):
    """Names one worker, and whichever process replaces it. A proxy and its broker have the same number."""

    role: Role
    number: int = 0


class WorkerSetup(Protocol):
    """What the supervisor gives each worker that starts."""

    def arguments(self, worker: WorkerId) -> Sequence[str]: ...

    def handlers(self, worker: WorkerId) -> Handlers: ...

    def setup_messages(self, worker: WorkerId, blocking: Descriptor) -> Sequence[Message]:
        """The messages that a new worker gets before it is linked to the others."""

    def begin_message(self, worker: WorkerId) -> Message | None:
        """The message that it gets after that, if any."""


class Workers:
    """The running workers. `give_up` is called if one cannot be set up again."""

    def __init__(self, setup: WorkerSetup, give_up: Callable[[GatekeeperError], None]) -> None:
        self.lock = asyncio.Lock()  # held while the workers' policies or lists of sandboxes could differ
        self.restarts = 0
        self.breakdowns = 0
        self._setup = setup
        self._give_up = give_up
        self._processes: dict[WorkerId, WorkerProcess] = {}
        self._restarters: dict[WorkerId, asyncio.Task[None]] = {}
        self._broken: dict[WorkerId, tuple[float, str]] = {}
        self._tasks = Tasks(essential=True)
        self._stopping = Tasks()

    @property
    def worker_ids(self) -> list[WorkerId]:
        return list(self._processes)

    def ready(self, worker_ids: Sequence[WorkerId] | None = None) -> dict[WorkerId, WorkerProcess]:
        found = (
            (worker, self._processes.get(worker)) for worker in (self._processes if worker_ids is None else worker_ids)
        )
        return {
            worker: process
            for worker, process in found
            if process and process.ready and not process.channel.closed.is_set()
        }

    async def start(
        self, worker_ids: Sequence[WorkerId], forker: Forker | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Starts workers and keeps them running. The caller holds `lock`. `meanwhile` is called while they import."""
        with closing(forker) if forker else nullcontext():
            for worker in worker_ids:
                self._spawn(worker, forker.spawn if forker else execute)
        meanwhile()
        try:
            for worker in worker_ids:
                await self._set_up(worker)
        except GatekeeperError:
            self._processes[worker].channel.close()
            raise
        finally:
            self._restarters |= {worker: self._tasks.start(self._keep_running(worker)) for worker in worker_ids}

    def remove(self, worker: WorkerId) -> None:
        if restarter := self._restarters.pop(worker, None):
            restarter.cancel()
        if process := self._processes.pop(worker, None):
            process.kill()
            self._stopping.start(process.stop())

    async def stop_replacing(self) -> None:
        await self._tasks.stop()

    async def stop(self) -> None:
        await asyncio.gather(*(process.stop() for process in self._processes.values()))

    async def ping_all(self) -> dict[WorkerId, tuple[int, Pong]]:
        """Pings the workers, and gives the answers with their pids. One that has long been silent is replaced."""
        answers = {}

        async def ask(worker: WorkerId, process: WorkerProcess) -> None:
            with suppress(CallFailed):
                answers[worker] = process.pid, await process.channel.call(Ping(), Pong, _PING_SECONDS)
                process.silent_since = None
                return
            process.silent_since = process.silent_since or time.monotonic()
            if time.monotonic() - process.silent_since > _HUNG_SECONDS:
                say(f"the {worker.role} process has stopped answering")
                self._broken[worker] = time.monotonic() + SHOWN_SECONDS, "it had stopped answering"
                process.channel.close()

        await asyncio.gather(*(ask(worker, process) for worker, process in self.ready().items()))
        return dict(sorted(answers.items()))

    async def replace_faulty(self) -> None:
        """Have each worker replaced in which an essential task, a callback or a thread has died."""
        for worker, (pid, pong) in (await self.ping_all()).items():
            if pong.is_broken and (process := self.ready([worker]).get(worker)) and process.pid == pid:
                self.breakdowns += 1
                self.replace(worker, next(iter(pong.problems), "it is broken"))

    def replace(self, worker: WorkerId, cause: str) -> None:
        say(f"replacing the {worker.role} process: {cause}")
        self._broken[worker] = time.monotonic() + SHOWN_SECONDS, cause
        self._processes[worker].channel.close()

    async def survey(self) -> dict[WorkerId, tuple[int, Pong]]:
        """Every worker's answer, or why there is none. It waits for those that are starting, unless one is silent."""
        answers = await self.ping_all() if self.lock.locked() else None
        if answers is None or not any(process.silent_since for process in self.ready().values()):
            async with self.lock:
                pass
            answers = await self.ping_all()
        for worker, process in self._processes.items():
            cause = "it does not answer" if worker in self.ready() else "it has ended, and another is starting"
            answers.setdefault(worker, (process.pid, Pong([], [cause], False)))
        return dict(sorted(answers.items()))

    def recent_faults(self, worker: WorkerId) -> list[str]:
        until, cause = self._broken.get(worker, (0, ""))
        return [f"it has just been replaced: {cause}"] if time.monotonic() < until else []

    async def _keep_running(self, worker: WorkerId) -> None:
        failures = 0
        while failures < _START_ATTEMPTS:
            await self._processes[worker].channel.closed.wait()
            await (ended := self._processes[worker]).stop()
            say(f"the {worker.role} process ended with status {ended.status}; starting another")
            self.restarts += 1
            await asyncio.sleep(0.2 * (2**failures - 1))
            try:
                self._spawn(worker)
                async with self.lock:
                    await self._set_up(worker)
                failures = 0
            except (GatekeeperError, OSError) as error:
                say(str(error))
                self._processes[worker].channel.close()
                failures += 1
        self._give_up(GatekeeperError(f"stopped, because the {worker.role} process could not be set up again"))

    def _spawn(self, worker: WorkerId, spawn: Spawn = execute) -> None:
        self._processes[worker] = WorkerProcess(
            worker.role, self._setup.arguments(worker), self._setup.handlers(worker), spawn
        )

    async def _set_up(self, worker: WorkerId) -> None:
        process = self._processes[worker]
        try:
            setup, *add_messages = self._setup.setup_messages(worker, process.open_blocking_channel())
            await process.channel.call(setup, Done, limits.START_SECONDS)
            # A proxy must have its links before its first connection; the others their sandboxes before a proxy calls.
            for message in add_messages if worker.role != "proxy" else ():
                await process.channel.call(message, Done)
            for peer, other in self.ready().items():
                if _may_talk(worker, peer):
                    near, far = socket_pair(socket.SOCK_SEQPACKET)
                    await process.channel.call(Link(*peer, near), Done)
                    await other.tell(Link(*worker, far))
            for message in add_messages if worker.role == "proxy" else ():
                await process.channel.call(message, Done)
            if (begin_message := self._setup.begin_message(worker)) is not None:
                await process.channel.call(begin_message, Done, limits.START_SECONDS)
        except CallFailed as error:
            raise GatekeeperError(f"the {worker.role} process did not start: {error}") from None
        process.ready = True


def _may_talk(one: WorkerId, other: WorkerId) -> bool:
    roles = {one.role, other.role}
    if roles == {"proxy", "broker"}:
        return one.number == other.number
    return "control" in roles and len(roles) == 2 and "export" not in roles
