"""The process of a `run` that carries out `exec` and `stop`, even while `run` is suspended.

Its callers come only from the daemon, which has checked and recorded them. It has no right that `run` lacks.
"""

import os
import select
import signal
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.running import (
    End,
    Exited,
    NewCaller,
    OpenTerminal,
    RunProcess,
    Start,
    TakeCallers,
    Terminal,
)
from gatekeeper.ipc.wire import COMMAND_VERSION, Done, Failure, Message, Packet
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.command import status_of
from gatekeeper.sandbox.daemon_link import RECONNECT_SECONDS
from gatekeeper.sandbox.runtimes import Sandbox, Spawner

_RESUME_SECONDS = 0.5
_LONGEST_WAIT = 24 * 86400  # in seconds; poll takes no more


@contextmanager
def serving_exec(sandbox: Sandbox, sandbox_id: str, daemon: Path) -> Iterator[None]:
    """Take a sandbox's callers while the context lasts. Its command must still be held."""
    server = _Server(sandbox, sandbox.start_command(), sandbox_id, daemon)
    if (pid := os.fork()) == 0:
        server.serve()
    del server  # or its descriptors would keep the sandbox's mounts
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


class _Server:
    """Takes callers from the daemon, and forks a process for each."""

    def __init__(self, sandbox: Sandbox, spawner: Spawner, sandbox_id: str, daemon: Path) -> None:
        self._sandbox = sandbox
        self._spawner = spawner
        self._id = sandbox_id
        self._daemon = daemon
        self._run = Descriptor(syscalls.pidfd_open(os.getpid()))
        self._client = self._connect()  # now, so that whoever learns the id can use it at once

    def _connect(self) -> Client | None:
        with suppress(GatekeeperError):  # the daemon is away, or is an older one
            client = Client(self._daemon)
            client.call(TakeCallers(self._id), Done)
            return client
        return None

    def serve(self) -> NoReturn:
        try:
            self._leave_the_job()
            while True:
                ready = (
                    _readable([self._run, self._client]) if self._client else _readable([self._run], RECONNECT_SECONDS)
                )
                if self._run.fileno() in ready:
                    break
                if self._client is None:
                    self._client = self._connect()
                    continue
                try:
                    self._take_caller(self._client)
                except (GatekeeperError, OSError):
                    self._client.close()
                    self._client = None
        finally:
            os._exit(0)

    def _leave_the_job(self) -> None:
        own = self._run, self._sandbox.process, self._sandbox.command.process, self._client
        syscalls.detach_helper(b"gk-exec", [*(each.fileno() for each in own if each), *self._spawner.descriptors()])
        syscalls.replace_command_line(b"gk-exec")  # which a sandbox could read of a process that enters it
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def _take_caller(self, client: Client) -> None:
        packet = client.receive()
        caller: NewCaller = packet.open(NewCaller)
        with socket.socket(fileno=caller.socket.detach()) as sock:
            if os.fork() == 0:
                try:
                    client.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    self._answer(sock, OpenTerminal | Start if caller.is_exec else End)
                finally:
                    os._exit(0)
        client.answer(packet)

    def _answer(self, sock: socket.socket, taken: object) -> None:
        """Answer one caller, up to its Start or its End."""
        while sock.fileno() in _readable([sock, self._run]) and (packet := Packet.receive(sock)):
            send = partial(_reply, sock, packet)
            try:
                match packet.open(taken):
                    case OpenTerminal():
                        send(Terminal(*self._spawner.open_terminal()))
                        continue
                    case Start() as start:
                        pid = self._start(start)
                        with suppress(OSError):  # the command must still be waited for
                            send(Done())
                        send(Exited(_wait_for(pid, sock)))
                    case End(seconds=seconds):
                        send(RunProcess(self._run.copy()))
                        self._end(seconds)
            except (GatekeeperError, OSError) as error:
                send(Failure(str(error)))
            return

    def _start(self, start: Start) -> int:
        words = msgspec.msgpack.decode(start.words.read_all(), type=list[bytes])
        try:
            return self._spawner.start(words, start.variables, start.streams)
        finally:
            self._close_held(*start.streams)

    def _end(self, seconds: float) -> None:
        self._close_held()
        self._sandbox.command.send_signal(signal.SIGTERM, to_group=False)
        syscalls.pidfd_send_signal(self._run.fileno(), signal.SIGCONT)  # which it passes on
        if not _readable([self._sandbox.process], seconds):
            syscalls.pidfd_send_signal(self._sandbox.process.fileno(), signal.SIGKILL)
        while not _readable([self._run], _RESUME_SECONDS):  # the command may have had it suspended again
            syscalls.pidfd_send_signal(self._run.fileno(), signal.SIGCONT)

    def _close_held(self, *streams: Descriptor) -> None:
        """Close what would keep a pipe open, or the sandbox's mounts after its end."""
        for number in (*(stream.detach() for stream in streams), *self._spawner.descriptors()):
            os.close(number)


def _reply(sock: socket.socket, call: Packet, message: Message) -> None:
    Packet.of("failure" if isinstance(message, Failure) else "reply", call.serial, message, COMMAND_VERSION).send(sock)


def _wait_for(pid: int, caller: socket.socket) -> int:
    """A child's exit status, as a shell gives it. If its caller goes first, it is killed with its group."""
    process = Descriptor(syscalls.pidfd_open(pid))
    if process.fileno() not in _readable([process, caller]):
        os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return status_of(pid)


def _readable(files: Iterable[Descriptor | Client | socket.socket], seconds: float | None = None) -> list[int]:
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return [number for number, _ in poll.poll(None if seconds is None else min(seconds, _LONGEST_WAIT) * 1000)]
