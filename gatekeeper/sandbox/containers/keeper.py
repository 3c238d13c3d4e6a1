"""`gk-container`: the process that starts a run's container and its command, and removes them however the run ends."""

import fcntl
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.wire import Done, Failure, Message, Packet
from gatekeeper.linux import namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.command import status_of
from gatekeeper.sandbox.containers import podman
from gatekeeper.sandbox.spawner import Surroundings
from gatekeeper.sandbox.spec import Account, Image

_KILLED = 128 + signal.SIGKILL
_PRIVATE = "mnt", "net", "pid", "ipc", "uts"
_POLL_SECONDS = 0.005


class _Started(Message, frozen=True):
    """The container's first process."""

    pid: int
    process: Descriptor


class _Start(Message, frozen=True):
    """Asks for the command to be started, with `streams` as its first descriptors."""

    namespaces: list[Descriptor]
    folder: Descriptor
    terminals: Descriptor
    streams: list[Descriptor]


type StartCommand = Callable[[Surroundings, Sequence[Descriptor]], int]


class Keeper:
    """The launcher's side. `start` runs in the keeper, which keeps the descriptors in `needed` open for it."""

    def __init__(self, image: Image, account: Account, start: StartCommand, needed: Sequence[int]) -> None:
        self._socket, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            self._pid = os.fork()
            if self._pid == 0:
                _keep(far, image, account, start, needed)

    def wait_until_started(self) -> tuple[int, Descriptor]:
        started = self._reply(_Started)
        return started.pid, started.process

    def start_command(self, place: Surroundings, streams: list[Descriptor]) -> None:
        start = _Start([each.copy() for each in place.namespaces], place.folder.copy(), place.terminals.copy(), streams)
        Packet.of("call", 0, start).send(self._socket)
        self._reply(Done)

    def finish(self) -> int:
        """Have the container removed, and give the command's exit status."""
        with self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return code if code >= 0 else _KILLED

    def _reply[R: Message](self, kind: type[R]) -> R:
        if (packet := Packet.receive(self._socket)) is None:
            raise GatekeeperError("the process that kept the container was killed")
        return packet.reply(kind)


def _keep(sock: socket.socket, image: Image, account: Account, start: StartCommand, needed: Sequence[int]) -> NoReturn:
    name, status = f"gatekeeper-{secrets.token_hex(8)}", _KILLED
    try:
        syscalls.detach_helper(b"gk-container", [sock.fileno(), *needed])
        syscalls.replace_command_line(b"gk-container")  # which a sandbox could read of a process that enters it
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)  # podman would inherit SIG_IGN
        try:
            status = _supervise(sock, podman.start(image, name, _init_user(account)), start)
        except (GatekeeperError, OSError) as error:
            Packet.of("failure", 0, Failure(str(error))).send(sock)
    finally:
        try:
            podman.remove(name)
        finally:
            os._exit(status)


def _init_user(account: Account) -> int:
    """The init is outside the sandbox's limits and filter, so the command must have no right to trace it.

    Without root, the command's own user namespace sees to that.
    """
    return (65534 if account.uid != 65534 else 65533) if namespaces.is_real_root() else 0


def _supervise(sock: socket.socket, pid: int, start: StartCommand) -> int:
    init, command = Descriptor(syscalls.pidfd_open(pid)), None
    _confirm(pid, init)
    try:
        with _ending_with_this_process(pid):
            Packet.of("reply", 0, _Started(pid, init.copy())).send(sock)
            if packet := Packet.receive(sock):
                command = _start(packet.open(_Start), start)
                process = Descriptor(syscalls.pidfd_open(command))
                Packet.of("reply", 0, Done()).send(sock)
                poll = select.poll()
                for each in (process, sock):
                    poll.register(each, select.POLLIN)
                poll.poll()
    finally:
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(init.fileno(), signal.SIGKILL)
        # The init cannot end before the command has been waited for.
        status = status_of(command) if command else _KILLED
    return status


def _start(message: _Start, start: StartCommand) -> int:
    try:
        return start(Surroundings(message.namespaces, message.folder, message.terminals, {}), message.streams)
    finally:  # they would keep a pipe open, or the workspace's mounts
        for descriptor in (*message.namespaces, message.folder, message.terminals, *message.streams):
            descriptor.close()


def _confirm(pid: int, init: Descriptor) -> None:
    """Raise unless the process is the init program, alone in namespaces of its own. A runtime returns just before."""
    program, deadline = podman.init_program(), time.monotonic() + limits.START_SECONDS
    while True:
        with suppress(PermissionError):  # while it is still the runtime's
            if program.samefile(f"/proc/{pid}/exe"):
                break
        if time.monotonic() > deadline:
            raise GatekeeperError("podman's runtime does not run the container on this kernel. Choose runc or crun.")
        time.sleep(_POLL_SECONDS)
    for kind in _PRIVATE:
        if Path(f"/proc/{pid}/ns/{kind}").samefile(f"/proc/self/ns/{kind}"):
            raise GatekeeperError(f"podman gave the container the host's {kind} namespace")
    syscalls.pidfd_send_signal(init.fileno(), 0)  # so the id meant this process throughout


@contextmanager
def _ending_with_this_process(pid: int) -> Iterator[None]:
    """When either socket of a pair closes, the kernel signals the other's owner. The init exits at SIGTERM."""
    pair = socket.socketpair()
    with pair[0], pair[1]:
        for sock in pair:
            fcntl.fcntl(sock, fcntl.F_SETOWN, pid)
            fcntl.fcntl(sock, fcntl.F_SETSIG, signal.SIGTERM)
            fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)
        yield
