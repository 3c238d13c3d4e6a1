"""The control socket. COMMANDS lists what it takes, and from whom. Who is calling comes from the kernel."""

import asyncio
import fcntl
import os
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gatekeeper.approvals.service import ApprovalService
from gatekeeper.audit.history import RecordHistory
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Acceptor, Tasks
from gatekeeper.core.text import printable
from gatekeeper.daemon.control import rejection
from gatekeeper.daemon.control.launcher_channel import LauncherChannel
from gatekeeper.daemon.control.model_spending import Accounting
from gatekeeper.daemon.control.sandbox import ControlledSandbox
from gatekeeper.daemon.worker import Worker
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.messages import commands, launch, running
from gatekeeper.ipc.messages.chat import Delivery
from gatekeeper.ipc.messages.commands import GetStatus, Listing, Status
from gatekeeper.ipc.messages.launch import REDACTED_BYTES, Caller, Claims, GetTotals, Redact, Redacted, Totals
from gatekeeper.ipc.wire import COMMAND_VERSION, CallFailed, Done, Message
from gatekeeper.linux.files import Descriptor, sealed_file, socket_pair
from gatekeeper.linux.ownership import group_names, peer_of, user_name
from gatekeeper.policy import launchers
from gatekeeper.policy.alert import with_sudo
from gatekeeper.policy.people import Decider
from gatekeeper.policy.schema import Launchers

_P_PIDFD, _F_GET_SEALS, _F_SEAL_GROW = 3, 1034, 0x4  # some builds of Python lack these constants
_NAMESPACE_DEVICE = Path("/proc/self/ns/net").stat().st_dev  # now, since confinement takes /proc away
_CALLS_PER_USER = 8  # at once, so that none can fill the supervisor's queue; the rest wait
_REJECTED_CONNECTIONS = 64  # of all who are not launchers, which serve only to tell them so
_UNHEALTHY = "it is not healthy; the daemon's owner can see why"


class Access(Enum):
    """Who may send a message, besides the daemon's owner, who may send all."""

    ANY_LAUNCHER = auto()
    ITS_LAUNCHER = auto()  # whoever launched the sandbox that the message names
    OWNER_ONLY = auto()


@dataclass
class _Quota:
    """What one user has in use of the socket."""

    connections: int = 0
    calls: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CALLS_PER_USER))
    thread: Executor = field(default_factory=lambda: ThreadPoolExecutor(1))  # for whatever touches their descriptors


class ControlServer:
    """Accepts connections to the control socket, and bounds what each user has open."""

    def __init__(
        self,
        listener: socket.socket,
        owner: int,
        control: Worker[ControlledSandbox],
        approvals: ApprovalService,
        history: RecordHistory,
        accounting: Accounting,
        reload_keys: Callable[[], Awaitable[None]],
    ) -> None:
        self.control = control
        self.approvals = approvals
        self.history = history
        self.accounting = accounting
        self.reload_keys = reload_keys
        self.pods: commands.UnattachedPods | None = None
        self._owner = owner
        self._quotas: dict[int | None, _Quota] = {}  # by user; those who are not launchers have one between them
        self._tasks = Tasks()
        self._acceptor = Acceptor(listener, self._accepted)

    def _accepted(self, sock: socket.socket) -> None:
        uid, gids = peer_of(sock)
        # Root has no id in a rootless daemon's user namespace. The socket's mode keeps everyone else out.
        uid = uid if uid == self._owner or self._owner == 0 else 0
        who = Caller(user_name(uid), uid, uid in (0, self._owner))
        session, objection = Session(self, who, set() if who.is_owner else group_names(gids)), None
        try:
            session.launcher_entries()
        except GatekeeperError as error:
            objection = str(error)
        key, most = (None, _REJECTED_CONNECTIONS) if objection else (uid, limits.CONTROL_CONNECTIONS)
        quota = self._quotas.setdefault(key, _Quota())
        if quota.connections >= most and not who.is_owner:
            rejection.close(sock)
            return
        quota.connections += 1
        work = rejection.reject(sock, objection) if objection else session.serve(sock, quota)
        self._tasks.start(work).add_done_callback(lambda _: self._release(key))

    def _release(self, key: int | None) -> None:
        self._quotas[key].connections -= 1
        if not self._quotas[key].connections:
            del self._quotas[key]


class Session:
    """One caller's connection to the control socket, with a method for each message."""

    def __init__(self, server: ControlServer, who: Caller, groups: set[str]) -> None:
        self._server = server
        self._control = server.control
        self._supervisor = server.control.supervisor
        self._who = who
        self._groups = groups

    async def serve(self, sock: socket.socket, quota: _Quota) -> None:
        handlers, self._thread = dict.fromkeys(COMMANDS, partial(self._handle, quota.calls)), quota.thread
        if self._who.is_owner:
            self._channel = Channel(sock, "command", handlers, limits.QUEUED_MESSAGES, COMMAND_VERSION)
        else:
            self._channel = LauncherChannel(sock, handlers, quota.thread)
        await self._channel.finished()  # hanging up does not free the place of a call that still waits

    def launcher_entries(self) -> list[Launchers]:
        """The caller's entries under `launchers`. Raises GatekeeperError if there is none, unless it is the owner."""
        configured = self._control.policy.config.launchers
        return [] if self._who.is_owner else launchers.entries_for(configured, self._who.user, self._groups)

    def authorise(self, message: Any) -> None:
        """Checks that the caller may send this, each time, since a reload may change who the launchers are."""
        if self._who.is_owner:
            return
        self.launcher_entries()
        access, _ = COMMANDS[type(message)]
        if access is Access.OWNER_ONLY:
            raise GatekeeperError("only the daemon's owner may do that, not a launcher")
        if access is Access.ITS_LAUNCHER and self._server.history.user_of(message.sandbox) != self._who.user:
            raise GatekeeperError(f"{self._who.user} has no sandbox {message.sandbox}")

    async def _handle(self, calls: asyncio.Semaphore, message: Message) -> Message | None:
        _, handle = COMMANDS[type(message)]
        if self._who.is_owner:
            return await handle(self, message)
        async with calls:
            await asyncio.sleep(0)  # so that calls which never wait also take turns with the rest of the loop
            self.authorise(message)
            return await handle(self, message)

    def _believed(self, sudo_user: str | None) -> str | None:
        """Who the caller says is behind it. Only root is believed, since root could become anyone anyway."""
        return printable(sudo_user)[:256] if sudo_user and self._who.uid == 0 else None

    def _attributed(self, message: running.Exec | running.Stop | launch.Detach | commands.Reload) -> Message:
        """The message with who sent it, for the record."""
        return replace(message, by=self._who.user, sudo_user=self._believed(message.sudo_user))

    def _vetted(self, claims: Claims) -> dict[str, Any]:
        """The `claims` and `caller` that the supervisor is given. Raises GatekeeperError for a forbidden claim."""
        if self._who.is_owner:
            return {"claims": replace(claims, sudo_user=self._believed(claims.sudo_user)), "caller": self._who}
        if claims.pod is not None:
            raise GatekeeperError("only the daemon's owner may say that a sandbox is a pod")
        entries = self.launcher_entries()
        entry = launchers.entry_allowing(entries, self._who.user, claims.principal, claims.labels, claims.marks)
        claims = Claims(
            claims.principal, claims.labels | entry.fixed_labels, invoker=claims.invoker, marks=claims.marks
        )
        groups = tuple(each.group for each in entries)
        return {"claims": claims, "caller": replace(self._who, max_sandboxes=entry.max_sandboxes, groups=groups)}

    async def status(self, message: GetStatus) -> Status:
        status = await self._supervisor.call(message, Status)
        processes = [replace(process, counts=[]) for process in status.processes]
        if self._who.is_owner:
            processes = [
                replace(each, pods=self._server.pods) if each.role == "control" else each for each in processes
            ]
        else:  # a cause may name files and services
            processes = [
                replace(each, problems=[_UNHEALTHY] if each.problems else [], disk_warning=None) for each in processes
            ]
        return replace(
            status, processes=processes, reload_problem=status.reload_problem if self._who.is_owner else None
        )

    async def prepare(self, message: launch.Prepare) -> launch.Provisions:
        return await self._supervisor.call(replace(message, **self._vetted(message.claims)), launch.Provisions)

    async def redact(self, message: Redact) -> Redacted:
        _check_sealed(message.file)
        return await self._supervisor.call(replace(message, **self._vetted(message.claims)), Redacted)

    async def attach(self, message: launch.Attach) -> launch.Attached:
        if self._who.is_owner:
            _check_descriptors(message)
        else:
            await asyncio.get_running_loop().run_in_executor(self._thread, _check_descriptors, message)
        return await self._supervisor.call(replace(message, **self._vetted(message.claims)), launch.Attached)

    async def watch(self, message: launch.Watch) -> None:
        self._control.sandbox(message.sandbox).watcher = self._channel

    async def take_callers(self, message: running.TakeCallers) -> None:
        self._control.sandbox(message.sandbox).exec_server = self._channel

    async def connect_to_run(self, message: running.Exec | running.Stop) -> running.Connection:
        """Records an `exec` or a `stop`. The sandbox's `run` carries it out, with no more right than it has itself."""
        exec_server = self._control.sandbox(message.sandbox).exec_server
        if exec_server is None or exec_server.closed.is_set():
            raise GatekeeperError(
                "that sandbox's `run` takes no commands: it is starting or ending, or is an older gatekeeper's"
            )
        await self._supervisor.call(self._attributed(message), Done)
        near, far = socket_pair(socket.SOCK_SEQPACKET)
        try:
            await exec_server.call(running.NewCaller(far, isinstance(message, running.Exec)), Done)
        except CallFailed:
            exec_server.close()  # or the sockets that it does not take would pile up
            raise GatekeeperError("that sandbox's `run` did not answer") from None
        return running.Connection(near)

    async def visit(self, message: launch.Visit) -> Done:
        for descriptor in (message.visitor, message.server):
            _check_tcp(descriptor)
        return await self._control.proxy_of(message.sandbox).call(message, Done)

    async def detach(self, message: launch.Detach) -> Done:
        return await self._supervisor.call(self._attributed(message), Done)

    async def cut(self, message: commands.Cut) -> Done:
        if not (message.is_cut or self._who.is_owner):
            raise GatekeeperError("only the daemon's owner may undo a cut")
        user, sudo_user = self._who.user, self._believed(message.sudo_user)
        reason = f"{'cut off' if message.is_cut else 'restored'} by {with_sudo(user, sudo_user)}"
        reason += f": {message.reason}" if message.reason else ""
        return await self._supervisor.call(replace(message, reason=reason[:1000], by=user, sudo_user=sudo_user), Done)

    async def record_changes(self, message: commands.RecordChanges) -> None:
        record_writer = self._control.record_writer
        if self._server.history.user_of(message.sandbox) is None:
            raise GatekeeperError(f"the daemon does not remember the sandbox {message.sandbox}")
        event = replace(message, sudo_user=self._believed(message.sudo_user))
        await record_writer.until_free()
        record_writer.append(record_writer.new_record() | event.as_record(record_writer.node, self._who.user))

    async def list_sandboxes(self, message: commands.GetSandboxes) -> Listing:
        listing = await self._supervisor.call(message, Listing)
        rows = msgspec.json.decode(listing.rows.read_all(), type=list[commands.SandboxRow])
        return Listing.of([row for row in rows if self._who.is_owner or row.sandbox.user == self._who.user])

    async def list_approvals(self, _: commands.ListApprovals) -> Listing:
        return Listing.of(await self._server.approvals.of_user(None if self._who.is_owner else self._who.user))

    async def read_records(self, message: commands.ReadRecords) -> commands.Records:
        lines, place, is_more = self._server.history.read(message.sandbox, message.after)
        return commands.Records(sealed_file(lines), place, is_more)

    async def totals(self, message: GetTotals) -> Totals:
        return await self._server.accounting.totals(message)

    async def decide(self, message: commands.Decide) -> commands.Decided:
        user = self._believed(message.sudo_user) or self._who.user
        return await self._server.approvals.decide(message.decision, Decider("command", user, owns=True))

    async def reload(self, message: commands.Reload) -> commands.Reloaded:
        return await self._supervisor.call(self._attributed(message), commands.Reloaded, limits.RELOAD_SECONDS)

    async def list_channels(self, _: commands.GetChannels) -> commands.Channels:
        queued = self._server.approvals.store.outbox.channels
        return commands.Channels([channel.title for channel in queued.values()])

    async def test_channel(self, message: commands.TestChannel) -> Delivery:
        seconds = limits.CALL_SECONDS + limits.SERVICE_SECONDS
        return await self._control.peers["chat"].call(message, Delivery, seconds)

    async def reload_keys(self, _: commands.ReloadKeys) -> None:
        await self._server.reload_keys()

    async def report_pods(self, message: commands.ReportPods) -> None:
        self._server.pods = message.pods


COMMANDS: dict[type[Message], tuple[Access, Callable[[Session, Any], Awaitable[Message | None]]]] = {
    GetStatus: (Access.ANY_LAUNCHER, Session.status),
    Redact: (Access.ANY_LAUNCHER, Session.redact),
    launch.Prepare: (Access.ANY_LAUNCHER, Session.prepare),
    launch.Attach: (Access.ANY_LAUNCHER, Session.attach),
    commands.GetSandboxes: (Access.ANY_LAUNCHER, Session.list_sandboxes),
    commands.ListApprovals: (Access.ANY_LAUNCHER, Session.list_approvals),
    launch.Watch: (Access.ITS_LAUNCHER, Session.watch),
    running.TakeCallers: (Access.ITS_LAUNCHER, Session.take_callers),
    running.Exec: (Access.ITS_LAUNCHER, Session.connect_to_run),
    running.Stop: (Access.ITS_LAUNCHER, Session.connect_to_run),
    launch.Visit: (Access.ITS_LAUNCHER, Session.visit),
    launch.Detach: (Access.ITS_LAUNCHER, Session.detach),
    commands.Cut: (Access.ITS_LAUNCHER, Session.cut),
    commands.ReadRecords: (Access.ITS_LAUNCHER, Session.read_records),
    GetTotals: (Access.ITS_LAUNCHER, Session.totals),
    commands.RecordChanges: (Access.ITS_LAUNCHER, Session.record_changes),
    commands.Decide: (Access.OWNER_ONLY, Session.decide),
    commands.Reload: (Access.OWNER_ONLY, Session.reload),
    commands.ReloadKeys: (Access.OWNER_ONLY, Session.reload_keys),
    commands.GetChannels: (Access.OWNER_ONLY, Session.list_channels),
    commands.TestChannel: (Access.OWNER_ONLY, Session.test_channel),
    commands.ReportPods: (Access.OWNER_ONLY, Session.report_pods),
}


def _check_descriptors(message: launch.Attach) -> None:
    """Refuses any but a namespace and a pidfd. Another file could hold up the supervisor, even by being closed."""
    if os.fstat(message.namespace.fileno()).st_dev != _NAMESPACE_DEVICE:
        raise GatekeeperError("that is not a network namespace")
    try:
        if message.process is not None:
            os.waitid(_P_PIDFD, message.process.fileno(), os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # a process, then, though not a child
        return
    except OSError:
        raise GatekeeperError("that is not a process") from None


def _check_tcp(descriptor: Descriptor) -> None:
    """Refuses any but a TCP socket. Another could hold up the proxy, or carry descriptors that do."""
    try:
        sock = socket.socket(fileno=descriptor.fileno())
    except OSError:
        raise GatekeeperError("that is not a TCP connection") from None
    is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.proto == socket.IPPROTO_TCP
    sock.detach()
    if not is_tcp:
        raise GatekeeperError("that is not a TCP connection")


def _check_sealed(file: Descriptor) -> None:
    """Refuses any file but a small one in memory. Another could hold up the process that reads or closes it."""
    try:
        seals = fcntl.fcntl(file, _F_GET_SEALS)
    except OSError:
        seals = 0
    if not seals & _F_SEAL_GROW:
        raise GatekeeperError("that is not a sealed file in memory")
    if os.fstat(file.fileno()).st_size > REDACTED_BYTES:
        raise GatekeeperError(f"a file larger than {REDACTED_BYTES} bytes is not searched for secrets")
