"""One worker process, as the supervisor sees it."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence

from gatekeeper.core import limits
from gatekeeper.core.tasks import until_readable
from gatekeeper.core.text import printable
from gatekeeper.daemon.supervisor.spawning import Spawn, execute, set_what_workers_inherit
from gatekeeper.ipc.channel import Channel, Handlers
from gatekeeper.ipc.messages.supervisor import Role
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor, socket_pair


class WorkerProcess:
    """Starts a worker, relays its output, and holds the channel to it."""

    def __init__(self, role: Role, arguments: Sequence[str], handlers: Handlers, spawn: Spawn = execute) -> None:
        self.role = role
        self.ready = False
        self.status: int | None = None
        self.silent_since: float | None = None
        self._handlers = handlers
        self._blocking: Channel | None = None
        near, far = socket_pair(socket.SOCK_SEQPACKET)
        # Its output comes through a pipe, so that it never holds the user's terminal.
        reader, writer = map(Descriptor, os.pipe())
        self._process = spawn(f"gatekeeper.daemon.{role}", arguments, far, writer)
        self.pid = self._process.pid
        self.channel = Channel(near.into_socket(), role, handlers)
        self._output = reader
        os.set_blocking(reader.fileno(), False)
        asyncio.get_running_loop().add_reader(reader.fileno(), self._relay_output)

    def open_blocking_channel(self) -> Descriptor:
        """A second channel, for the calls that a worker makes without going back to its event loop."""
        near, far = socket_pair(socket.SOCK_SEQPACKET)
        self._blocking = Channel(near.into_socket(), self.role, self._handlers)
        return far

    async def tell(self, message: Message, seconds: float = limits.CALL_SECONDS) -> None:
        """Sends an instruction. A worker that does not take it is replaced by one that is told everything afresh."""
        try:
            await self.channel.call(message, Done, seconds)
        except CallFailed:
            self.channel.close()

    def kill(self) -> None:
        self._process.kill()
        self.channel.close()

    async def stop(self) -> None:
        """Ends the process if it still runs, and sets `status`."""
        self.ready = False
        self.channel.close()
        if self._blocking is not None:
            self._blocking.close()
        if self._process.poll() is None:
            process = Descriptor(syscalls.pidfd_open(self.pid))
            self._process.kill()
            await until_readable(process.fileno())
        if self._output.fileno() >= 0:
            self._relay_output()
            asyncio.get_running_loop().remove_reader(self._output.fileno())
            self._output.close()
        self.status = self._process.wait()

    def _relay_output(self) -> None:
        try:
            data = os.read(self._output.fileno(), 65536)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._output.fileno())
        for line in data.decode(errors="replace").splitlines():
            say(f"{self.role}: {line}")


def prepare_to_supervise() -> None:
    set_what_workers_inherit()
    logging.basicConfig(format="gatekeeper: %(message)s")


def say(text: str) -> None:
    try:
        os.write(2, f"gatekeeper: {printable(text)}\n".encode())
    except OSError:
        return  # a closed terminal is no reason to stop guarding
