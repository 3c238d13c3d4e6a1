"""A launcher's side of the processes that serve its workspace."""

import os
import select
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.wire import Done, Failure, Message, Packet
from gatekeeper.linux import beneath, namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.mounts import mount_points
from gatekeeper.sandbox.mounts.masking import Redactor
from gatekeeper.sandbox.review.store import Run, RunInfo, Store
from gatekeeper.sandbox.spec import Spec
from gatekeeper.sandbox.workspace import overlay, renames, repository, server
from gatekeeper.sandbox.workspace.server import Begin, Outcome, Ready, WorkspaceServer


class _Layer:
    """The handle on the server of one overlay."""

    def __init__(self, run: Run, sock: socket.socket, renames_socket: socket.socket) -> None:
        self.run = run
        self.socket = sock
        self.renames_socket = renames_socket
        self.ready = self.reply(Ready)

    def join(self) -> None:
        """Enter the server's mounts, which have its overlay and those of the servers before it."""
        if not namespaces.is_real_root():
            os.setns(self.ready.users.fileno(), os.CLONE_NEWUSER)
        os.setns(self.ready.mounts.fileno(), os.CLONE_NEWNS)

    def reply[R: Message](self, kind: type[R]) -> R:
        packet = Packet.receive(self.socket)
        if packet is None:
            raise server.failure(GatekeeperError("the process that kept it was killed"), self.run)
        return packet.reply(kind)


class Workspace:
    """The handle on the servers of a workspace and, if that lies outside it, of its repository."""

    def __init__(self, layers: Sequence[_Layer]) -> None:
        self._layers = layers
        self._endings = select.epoll()
        for layer in layers:
            self._endings.register(layer.socket, select.EPOLLIN)
        self.renames_socket = layers[0].renames_socket  # git renames no folder in a repository
        self.spare = layers[0].run.folder  # after `enter`, nothing needs it, so it can be mounted on
        self.views = {Path(layer.run.facts.workspace): layer.ready.view for layer in layers}
        self.unread = [name for layer in layers for name in layer.ready.unread]

    def fileno(self) -> int:
        """A descriptor that is readable once a server has ended."""
        return self._endings.fileno()

    def enter(self) -> None:
        """Put each overlay over its folder, in new mounts of this process's, so that nothing leads beneath it."""
        self._layers[-1].join()
        os.unshare(os.CLONE_NEWNS)
        views = {Path(layer.run.facts.workspace): beneath.absolute(layer.run.view) for layer in self._layers}
        for top in sorted(views):
            folder = beneath.absolute(top)
            source, target = (f"/proc/self/fd/{each.fileno()}" for each in (views[top], folder))
            syscalls.mount(source, target, flags=syscalls.MS_BIND)
        self.report_renames()

    def report_renames(self) -> None:
        """Have the renames of this process and its descendants wait for the helper."""
        renames.report_to(self.renames_socket)

    def begin(self, sandbox: str, init: Descriptor) -> None:
        for layer in self._layers:
            layer.run.facts.id = sandbox
            Packet.of("call", 0, Begin(sandbox, init.copy())).send(layer.socket)
            layer.reply(Done)
            for descriptor in (layer.ready.view, layer.ready.users, layer.ready.mounts):
                descriptor.close()

    def finish(self) -> Outcome:
        """Wait until the host has the sandbox's last changes."""
        for layer in self._layers:
            layer.socket.shutdown(socket.SHUT_WR)
        outcomes = [layer.reply(Outcome) for layer in self._layers]
        # Of what both say, the later stands.
        messages = [*dict.fromkeys(message for each in outcomes[::-1] for message in each.messages[::-1])][::-1]
        return Outcome(messages, any(each.failed for each in outcomes), [n for each in outcomes for n in each.unread])


@contextmanager
def served(folder: Path, spec: Spec, workspace: Path, own: Sequence[Path], redact: Redactor) -> Iterator[Workspace]:
    """Start a workspace's servers. `folder` is where runs are stored, and `own` has gatekeeper's own files."""
    overlay.refuse_inner_mounts(workspace)
    store, layers, started = Store(folder), list[_Layer](), time.time()
    submodules = repository.submodules(workspace) if spec.repository else []
    with ExitStack() as stack:
        for top in filter(None, (workspace, spec.repository)):
            facts = RunInfo(
                id="",
                started=started,
                workspace=str(top),
                inode=top.stat().st_ino,
                protected=[str(path.relative_to(top)) for path in own if path.is_relative_to(top)],
                mount_points=mount_points.inside(spec.directory if top == workspace else top, spec),
                mirrored=not spec.review,
                home=str(spec.home.relative_to(top)) if spec.home and top in spec.home.parents else None,
                repository=str(spec.repository) if spec.repository else None,
                work_tree=None if top == workspace else str(workspace),
                submodules=submodules,
            )
            layers.append(stack.enter_context(_started(store, facts, spec, redact, layers)))
        yield Workspace(layers)


@contextmanager
def _started(store: Store, facts: RunInfo, spec: Spec, redact: Redactor, earlier: Sequence[_Layer]) -> Iterator[_Layer]:
    run = store.new_run(facts)
    (sock, far), (renames_socket, renames_far) = (socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2))
    with far, renames_far:
        if (pid := os.fork()) == 0:
            _serve_run(store, run, spec, redact, earlier, far, renames_far)
    try:
        with sock, renames_socket:
            yield _Layer(run, sock, renames_socket)
    finally:
        os.waitpid(pid, 0)


def _serve_run(
    store: Store,
    run: Run,
    spec: Spec,
    redact: Redactor,
    earlier: Sequence[_Layer],
    sock: socket.socket,
    renames_socket: socket.socket,
) -> NoReturn:
    try:
        for layer in earlier:
            layer.join()
        syscalls.detach_helper(b"gk-workspace", [sock.fileno(), renames_socket.fileno()])
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGIO):
            signal.signal(number, signal.SIG_IGN)
        try:
            with run.held():
                outcome = WorkspaceServer(store, run, spec, redact).serve(sock, renames_socket)
            reply = Packet.of("reply", 0, outcome)
        except Exception as error:
            reply = Packet.of("failure", 0, Failure.of(server.failure(error, run)))
        if not run.facts.id:
            for mounted in (run.view, run.work):
                with suppress(OSError):
                    syscalls.unmount(mounted)
            run.remove()
        reply.send(sock)
    finally:
        os._exit(0)
