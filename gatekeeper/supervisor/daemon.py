"""The supervisor's main loop. `Supervisor._handlers` lists everything that a worker can ask of root."""

import asyncio
import os
import resource
import secrets
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from gatekeeper import __version__, trust
from gatekeeper.config.schema import Config
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages import Role
from gatekeeper.ipc.wire import Message
from gatekeeper.linux import namespaces, nftables
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.policy.judge import Judge, Policy
from gatekeeper.policy.model import Identity
from gatekeeper.records.journal import Journal, RecordNotWritten
from gatekeeper.records.recorder import Recorder
from gatekeeper.state import StateDir, new_daemon_id
from gatekeeper.supervisor import launches, storage
from gatekeeper.supervisor.attach import attach
from gatekeeper.supervisor.children import say
from gatekeeper.supervisor.roster import Roster, reopen
from gatekeeper.supervisor.secrets import BROKER_SECTIONS, CHAT_SECTIONS, Secrets
from gatekeeper.supervisor.workers import Job, Workers, tell
from gatekeeper.tasks import Tasks, until_readable

# The proxy comes last, so that no traffic arrives before the others know its sandbox.
_GUARDS: tuple[Role, ...] = ("control", "broker", "proxy")
_EXIT_REPORT_SECONDS = 3.0  # how long a launcher has to report its command's status


@dataclass
class _Sandbox:
    identity: Identity
    listeners: messages.Listeners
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
        self._sandboxes: dict[str, _Sandbox] = {}
        self._tasks = Tasks()
        self._secrets = Secrets(config)
        self._stop = asyncio.Event()
        self._fatal: GatekeeperError | None = None

        authority = storage.prepare(state)
        self._lock = None if private else storage.lock_for_serving(state)
        self._roster = None if private else Roster(state.sandboxes)
        self._web = storage.listen_for_web(config.web) if config.web else None
        roots = trust.roots(config.upstream.ca_files)
        self._roots = sealed_file(roots.encode())
        self._trust_bundle = sealed_file((authority + roots).encode())
        self._config = sealed_file(msgspec.msgpack.encode(config))
        self._audit = storage.open_for_appending(state.audit)
        self._violations = storage.open_for_appending(state.violations)
        self._history = storage.open_for_reading(state.audit)
        self._authority = storage.open_for_reading(state.ca_key)
        self._journal = Journal(self._audit, self._violations, socket.gethostname(), self._policy.digest)
        self._socket = state.socket_of(self._id)
        self._listener = storage.listen(self._socket)

        roles: list[Role] = ["chat"] if config.notify or config.web else []
        self._workers = Workers({role: self._job(role) for role in (*roles, *_GUARDS)})

    def _handlers(self, role: Role) -> Handlers:
        table: dict[Role, Handlers] = {
            "proxy": {},
            "broker": {messages.OpenSecret: partial(self._secrets.open, BROKER_SECTIONS)},
            "chat": {messages.OpenSecret: partial(self._secrets.open, CHAT_SECTIONS)},
            "control": {
                messages.Prepare: self._prepare,
                messages.Attach: self._attach,
                messages.Detach: self._detach,
                messages.GetStatus: self._status,
                messages.ReloadKeys: self._open_grant_key,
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
            await self._resume()
            await self._workers.start()
            for role in self._workers.roles:
                keepers.start(self._keep_running(role))
            if self._roster is not None and (warning := self._policy.announcement()):
                say(warning)
            on_ready(self._socket)
            await stop.wait()
        finally:
            if lifeline is not None:
                loop.remove_reader(lifeline)
            self._socket.unlink(missing_ok=True)
            await keepers.stop()
            await asyncio.gather(*map(self._leave, list(self._sandboxes)))
            await self._tasks.stop()
            for control in self._workers.ready(["control"]):
                await tell(control, messages.Finish())
            await self._workers.stop()
        if self._fatal is not None:
            raise self._fatal

    def _job(self, role: Role) -> Job:
        if role == "control":
            folder = str(self._state.database.parent)
            return Job([folder], self._handlers(role), partial(self._briefing, role), self._beginning)
        return Job([], self._handlers(role), partial(self._briefing, role))

    def _briefing(self, role: Role) -> list[Message]:
        listener = {"control": self._listener, "chat": self._web}.get(role)
        setup = messages.Setup(
            self._id,
            self._journal.node,
            self._config.copy(),
            self._roots.copy(),
            None if role == "chat" else (self._audit.copy(), self._violations.copy()),
            key=self._authority.copy() if role == "broker" else None,
            listener=listener and listener.copy(),
            owner=os.geteuid(),
            history=self._history.copy() if role == "control" else None,
        )
        return [setup, *(self._addition(sandbox, role) for sandbox in self._sandboxes.values() if role in _GUARDS)]

    async def _beginning(self) -> messages.Begin:
        as_of = time.time()
        running = storage.running_private_daemons(self._state)
        return messages.Begin([daemon for daemon in running if daemon != self._id], as_of)

    async def _keep_running(self, role: Role) -> None:
        await self._workers.keep_running(role)
        self._fatal = GatekeeperError(f"stopped, because the {role} process could not be set up again")
        self._stop.set()

    @staticmethod
    def _addition(sandbox: _Sandbox, role: Role) -> messages.AddSandbox:
        return messages.AddSandbox(sandbox.identity, sandbox.listeners.copy() if role == "proxy" else None)

    async def _open_grant_key(self, _: messages.ReloadKeys) -> messages.SecretFile:
        try:
            return messages.SecretFile(storage.open_for_reading(self._state.grant_key))
        except OSError as error:
            raise self._state.unusable(error) from None

    async def _prepare(self, message: messages.Prepare) -> messages.Provisions:
        judge = Judge(self._policy, launches.identify("", message.user, message.claims))
        inputs = [
            *self._policy.config.upstream.ca_files,
            *self._policy.config.include,
            *([str(self._config_file.absolute())] if self._config_file else []),
        ]
        hidden = [str(self._state.path), *self._secrets.hidden_paths()]
        variables = judge.placeholders.variables
        return messages.Provisions(
            self._trust_bundle.copy(),
            variables,
            hidden,
            inputs,
            self._secrets.code_paths(),
            self._policy.config.sandbox,
            self._policy.announcement(),
        )

    async def _attach(self, message: messages.Attach) -> messages.Attached:
        identity = launches.identify(secrets.token_hex(8), message.user, message.claims)
        judge = Judge(self._policy, identity)
        launches.check_published(message.launch.published.values(), judge)
        listeners, cookie = await attach(message.namespace, judge)
        command = launches.recordable_command(message.launch.command, self._policy.config)
        mode = "observe" if self._policy.announcement() else "enforce"
        Recorder(self._journal, identity).event("start", **asdict(message.launch) | {"command": command, "mode": mode})
        if self._roster is not None:
            self._roster.add(identity, message.process, message.namespace, cookie)
        await self._admit(identity, listeners, message.process)
        return messages.Attached(identity.id)

    async def _resume(self) -> None:
        """Give the sandboxes that outlived the last daemon their network back."""
        if self._roster is None:
            return
        for entry in self._roster.entries():
            if (found := reopen(entry)) is None:
                self._ended(entry.sandbox, None)
                continue
            try:
                listeners, _ = await attach(found[1], Judge(self._policy, entry.sandbox), entry.cookie)
                Recorder(self._journal, entry.sandbox).event("resume")
            except GatekeeperError as error:
                say(f"sandbox {entry.sandbox.id} stays without a network: {error}")
            else:
                await self._admit(entry.sandbox, listeners, found[0])

    async def _admit(self, identity: Identity, listeners: messages.Listeners, process: Descriptor) -> None:
        async with self._workers.wiring:
            watcher = self._tasks.start(self._release_when_gone(identity.id, process))
            sandbox = self._sandboxes[identity.id] = _Sandbox(identity, listeners, watcher)
            for child in self._workers.ready(_GUARDS):
                await tell(child, self._addition(sandbox, child.role))

    async def _release_when_gone(self, sandbox_id: str, process: Descriptor) -> None:
        with suppress(OSError):  # not something that can be watched: release it now
            await until_readable(process.fileno())
            await asyncio.sleep(_EXIT_REPORT_SECONDS)
        self._tasks.start(self._detach(messages.Detach(sandbox_id)))

    async def _detach(self, message: messages.Detach) -> None:
        if sandbox := await self._remove(message.sandbox, _GUARDS[::-1]):
            self._ended(sandbox.identity, message.exit_status)

    async def _leave(self, sandbox_id: str) -> None:
        """As the daemon stops. Under `serve`, the sandbox's names and approvals stay for the next one."""
        if self._roster is None:
            await self._detach(messages.Detach(sandbox_id))
        else:
            await self._remove(sandbox_id, ["proxy", "broker"])

    async def _remove(self, sandbox_id: str, roles: Sequence[Role]) -> _Sandbox | None:
        async with self._workers.wiring:
            sandbox, informed = self._sandboxes.pop(sandbox_id, None), self._workers.ready(roles)
        if sandbox is not None:
            sandbox.watcher.cancel()
            for child in informed:
                await tell(child, messages.RemoveSandbox(sandbox_id))
        return sandbox

    def _ended(self, sandbox: Identity, exit_status: int | None) -> None:
        try:
            Recorder(self._journal, sandbox).event("end", exit_status=exit_status)
        except RecordNotWritten as error:
            say(str(error))
        if self._roster is not None:
            self._roster.remove(sandbox.id)

    async def _status(self, _: messages.GetStatus) -> messages.Status:
        async with self._workers.wiring:
            running = self._workers.ready()
        processes = [messages.Process(child.role, child.pid) for child in running]
        return messages.Status(
            ready=len(running) == len(self._workers.roles),
            daemon=self._id,
            version=__version__,
            node=self._journal.node,
            policy=self._policy.digest,
            sandboxes=len(self._sandboxes),
            processes=[messages.Process("supervisor", os.getpid()), *processes],
            warning=self._policy.announcement(),
        )
