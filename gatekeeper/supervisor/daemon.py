"""The supervisor's main loop. `Supervisor._handlers` lists everything that a worker can ask of root."""

import asyncio
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from gatekeeper import __version__, limits, trust
from gatekeeper.config.schema import Config
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages import Role
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.linux import namespaces, nftables
from gatekeeper.linux.files import Descriptor, sealed_file, socket_pair
from gatekeeper.policy.judge import Judge, Policy
from gatekeeper.policy.model import Identity
from gatekeeper.records.journal import Journal, RecordNotWritten
from gatekeeper.records.recorder import Recorder
from gatekeeper.state import StateDir, new_daemon_id
from gatekeeper.supervisor import launches, storage
from gatekeeper.supervisor.attach import attach
from gatekeeper.supervisor.children import Child, say
from gatekeeper.supervisor.secrets import Secrets
from gatekeeper.tasks import Tasks, until_readable

# The proxy comes last, so that no traffic arrives before the others know its sandbox.
_ROLES: tuple[Role, ...] = ("control", "broker", "proxy")
_START_ATTEMPTS = 5
_EXIT_REPORT_SECONDS = 3.0  # how long a launcher has to report its command's status


@dataclass
class _Sandbox:
    identity: Identity
    listeners: messages.Listeners
    recorder: Recorder
    watcher: asyncio.Task[None]


def run_daemon(
    config: Config,
    config_file: Path | None,
    state: StateDir,
    on_ready: Callable[[Path], None],
    lifeline: int | None = None,
) -> None:
    """Serve until a signal. A daemon with a lifeline is private, and ends when that descriptor closes."""
    namespaces.require_privilege()
    nftables.library()
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        supervisor = Supervisor(config, config_file, state, private=lifeline is not None)
    except OSError as error:
        raise state.unusable(error) from None
    asyncio.run(supervisor.run(on_ready, lifeline))


class Supervisor:
    def __init__(self, config: Config, config_file: Path | None, state: StateDir, *, private: bool) -> None:
        self._id = new_daemon_id(private=private)
        self._policy = Policy(config)
        self._config_file = config_file
        self._state = state
        self._children: dict[Role, Child] = {}
        self._sandboxes: dict[str, _Sandbox] = {}
        self._wiring = asyncio.Lock()  # held while the workers' lists of sandboxes could differ
        self._tasks = Tasks()
        self._secrets = Secrets(config)
        self._stop = asyncio.Event()
        self._fatal: GatekeeperError | None = None

        authority = storage.prepare(state)
        self._lock = None if private else storage.lock_for_serving(state)
        roots = trust.roots(config.upstream.ca_files)
        self._roots = sealed_file(roots.encode())
        self._trust_bundle = sealed_file((authority + roots).encode())
        self._config = sealed_file(msgspec.msgpack.encode(config))
        self._audit = storage.open_for_appending(state.audit)
        self._violations = storage.open_for_appending(state.violations)
        self._keys = {"broker": storage.open_key(state.ca_key), "control": storage.open_key(state.grant_key)}
        self._journal = Journal(self._audit, self._violations, socket.gethostname(), self._policy.digest)
        storage.remove_dead_sockets(state)
        self._socket = state.socket_of(self._id)
        self._listener = storage.listen(self._socket)

    def _handlers(self, role: Role) -> Handlers:
        table: dict[Role, Handlers] = {
            "proxy": {},
            "broker": {messages.OpenSecret: partial(self._secrets.open, ("credentials", "vault", "upstream"))},
            "control": {
                messages.Prepare: self._prepare,
                messages.Attach: self._attach,
                messages.Detach: self._detach,
                messages.GetStatus: self._status,
                messages.OpenSecret: partial(self._secrets.open, ("upstream",)),
            },
        }
        return table[role]

    async def run(self, on_ready: Callable[[Path], None], lifeline: int | None) -> None:
        loop, stop = asyncio.get_running_loop(), self._stop
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, say, "SIGHUP ignored; restart to load a changed configuration")
        if lifeline is not None:
            loop.add_reader(lifeline, stop.set)
        keepers = Tasks()
        try:
            async with self._wiring:
                for child in [self._spawn(role) for role in _ROLES]:
                    await self._introduce(child)
            for role in _ROLES:
                keepers.start(self._keep_running(role))
            on_ready(self._socket)
            await stop.wait()
        finally:
            if lifeline is not None:
                loop.remove_reader(lifeline)
            self._socket.unlink(missing_ok=True)
            await keepers.stop()
            await asyncio.gather(*(self._detach(messages.Detach(sandbox)) for sandbox in list(self._sandboxes)))
            await self._tasks.stop()
            await asyncio.gather(*(child.stop() for child in self._children.values()))
        if self._fatal is not None:
            raise self._fatal

    def _spawn(self, role: Role) -> Child:
        arguments = [str(self._state.database.parent)] if role == "control" else []
        child = self._children[role] = Child(role, arguments, self._handlers(role))
        return child

    async def _introduce(self, child: Child) -> None:
        """Give a new worker its files, the sandboxes and its links to the others."""
        key = self._keys.get(child.role)
        setup = messages.Setup(
            self._id,
            self._journal.node,
            self._config.copy(),
            self._roots.copy(),
            self._audit.copy(),
            self._violations.copy(),
            key=key and key.copy(),
            listener=self._listener.copy() if child.role == "control" else None,
            owner=os.geteuid(),
        )
        try:
            await child.channel.call(setup, Done, limits.START_SECONDS)
            for sandbox in self._sandboxes.values():
                await child.channel.call(self._addition(sandbox, child.role), Done)
            for other in self._children.values():
                if other.ready:
                    near, far = socket_pair(socket.SOCK_SEQPACKET)
                    await child.channel.call(messages.Link(other.role, near), Done)
                    await self._tell(other, messages.Link(child.role, far))
        except CallFailed as error:
            raise GatekeeperError(f"the {child.role} process did not start: {error}") from None
        child.ready = True

    async def _keep_running(self, role: Role) -> None:
        failures = 0
        while failures < _START_ATTEMPTS:
            await self._children[role].channel.closed.wait()
            status = await self._children[role].stop()
            say(f"the {role} process ended with status {status}; starting another")
            await asyncio.sleep(0.2 * (2**failures - 1))
            try:
                child = self._spawn(role)
                async with self._wiring:
                    await self._introduce(child)
                failures = 0
            except (GatekeeperError, OSError) as error:
                say(str(error))
                self._children[role].channel.close()
                failures += 1
        self._fatal = GatekeeperError(f"stopped, because the {role} process could not be set up again")
        self._stop.set()

    async def _tell(self, child: Child, message: Message) -> None:
        """A worker that does not take an instruction is replaced by one that is told everything afresh."""
        try:
            await child.channel.call(message, Done)
        except CallFailed:
            child.channel.close()

    @staticmethod
    def _addition(sandbox: _Sandbox, role: Role) -> messages.AddSandbox:
        return messages.AddSandbox(sandbox.identity, sandbox.listeners.copy() if role == "proxy" else None)

    async def _prepare(self, message: messages.Prepare) -> messages.Provisions:
        judge = Judge(self._policy, launches.identify("", message.user, message.claims))
        inputs = [
            *self._policy.config.upstream.ca_files,
            *([str(self._config_file.absolute())] if self._config_file else []),
        ]
        hidden = [str(self._state.path), *self._secrets.hidden_paths()]
        variables = judge.placeholders.variables
        return messages.Provisions(self._trust_bundle.copy(), variables, hidden, inputs, self._secrets.code_paths())

    async def _attach(self, message: messages.Attach) -> messages.Attached:
        identity = launches.identify(secrets.token_hex(8), message.user, message.claims)
        judge = Judge(self._policy, identity)
        launches.check_published(message.published.values(), judge)
        listeners = await attach(message.namespace, judge)
        recorder = Recorder(self._journal, identity)
        command = launches.recordable_command(message.command, self._policy.config)
        recorder.event(
            "start", command=command, mounts=message.mounts, limits=message.limits, published=message.published
        )
        async with self._wiring:
            watcher = self._tasks.start(self._release_when_gone(identity.id, message.process))
            sandbox = self._sandboxes[identity.id] = _Sandbox(identity, listeners, recorder, watcher)
            for role in _ROLES:
                if self._children[role].ready:
                    await self._tell(self._children[role], self._addition(sandbox, role))
        return messages.Attached(identity.id)

    async def _release_when_gone(self, sandbox_id: str, process: Descriptor) -> None:
        with suppress(OSError):  # not something that can be watched: release it now
            await until_readable(process.fileno())
            await asyncio.sleep(_EXIT_REPORT_SECONDS)
        self._tasks.start(self._detach(messages.Detach(sandbox_id)))

    async def _detach(self, message: messages.Detach) -> None:
        async with self._wiring:
            sandbox = self._sandboxes.pop(message.sandbox, None)
            informed = [self._children[role] for role in reversed(_ROLES) if self._children[role].ready]
        if sandbox is None:
            return
        sandbox.watcher.cancel()
        for child in informed:
            await self._tell(child, messages.RemoveSandbox(message.sandbox))
        try:
            sandbox.recorder.event("end", exit_status=message.exit_status)
        except RecordNotWritten as error:
            say(str(error))

    async def _status(self, _: messages.GetStatus) -> messages.Status:
        async with self._wiring:
            running = [child for child in self._children.values() if child.ready]
        processes = [messages.Process(child.role, child.pid) for child in running]
        return messages.Status(
            ready=len(running) == len(_ROLES),
            daemon=self._id,
            version=__version__,
            node=self._journal.node,
            policy=self._policy.digest,
            sandboxes=len(self._sandboxes),
            processes=[messages.Process("supervisor", os.getpid()), *processes],
        )
