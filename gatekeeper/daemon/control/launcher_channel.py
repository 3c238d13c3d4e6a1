"""The channel to a launcher, who can pass descriptors that block.

Receiving, examining or closing one can wait for as long as its sender likes: a socket with SO_LINGER, or a file on the
sender's own FUSE mount. So all of that is done on a thread of that user's, where it holds up only their own calls.
"""

import asyncio
import os
import socket
from concurrent.futures import Executor
from functools import partial

from gatekeeper.core import limits
from gatekeeper.ipc.channel import Channel, Handlers
from gatekeeper.ipc.wire import COMMAND_VERSION, BadMessage, Packet
from gatekeeper.linux.files import Descriptor


class _ForeignDescriptor(Descriptor):
    """One that is closed on a thread, however it is let go of."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: Executor, number: int) -> None:
        super().__init__(number)
        self._loop = loop
        self._thread = thread

    def close(self) -> None:
        if self.fileno() >= 0:
            # Not at once: a collection may run this inside `submit`, which holds a lock.
            self._loop.call_soon_threadsafe(self._thread.submit, os.close, self.detach())

    __del__ = close


class LauncherChannel(Channel):
    """A channel whose packets are read, and whose socket is closed, on the user's one thread."""

    def __init__(self, sock: socket.socket, handlers: Handlers, thread: Executor) -> None:
        self._thread = thread
        self._last_copy = sock.dup()  # closing the last one lets go of the descriptors that are still unread
        super().__init__(sock, "command", handlers, limits.CALLS_AT_ONCE, COMMAND_VERSION)

    async def finished(self) -> None:
        await super().finished()
        await self._loop.run_in_executor(self._thread, self._last_copy.close)

    def _receive(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.run_in_executor(self._thread, self._read).add_done_callback(self._arrived)

    def _read(self) -> Packet | None:
        owner = partial(_ForeignDescriptor, self._loop, self._thread)
        return Packet.receive(self._last_copy, owner)

    def _arrived(self, reading: asyncio.Future[Packet | None]) -> None:
        try:
            if (packet := reading.result()) is None:
                self.close()
            elif not self.closed.is_set():
                self._take(packet)
        except BlockingIOError:
            pass
        except (OSError, BadMessage):
            self.close()
        if not self.closed.is_set():
            self._loop.add_reader(self._sock.fileno(), self._receive)
