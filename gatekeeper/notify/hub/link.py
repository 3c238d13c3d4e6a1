"""Calls in both directions over one WebSocket.

A message is one binary frame with a msgpack `_Head`. The files that it refers to follow, in frames of their own.
"""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.text import clipped
from gatekeeper.ipc.channel import Endpoint, Handlers
from gatekeeper.ipc.wire import BadMessage, CallFailed, Kind, Message, Packet
from gatekeeper.linux.files import sealed_file
from gatekeeper.policy.budgets import Bucket
from gatekeeper.policy.model import Refused

FRAME_BYTES = limits.MESSAGE_BYTES + limits.KIB
_PIECE_BYTES = 64 * limits.KIB
_BYTES_LIKE_A_FRAME = 16 * limits.KIB

type Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


class _Head(msgspec.Struct, array_like=True):
    """A message, and the sizes of its files."""

    kind: Kind
    serial: int
    body: msgspec.Raw
    sizes: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=4)]


def new_rate_limit() -> Bucket:
    return Bucket(4 * limits.HUB_FRAMES_PER_SECOND, limits.HUB_FRAMES_PER_SECOND, time.monotonic())


class Link(Endpoint):
    """One end of a connection between a host and the hub. It works while `run` does.

    `name` is the peer's, as errors give it. A peer that exceeds its `rate_limit` is read more slowly.
    """

    def __init__(
        self,
        socket: Socket,
        name: str,
        handlers: Handlers,
        backlog: int,
        version: int,
        rate_limit: Bucket | None = None,
    ) -> None:
        super().__init__(name, handlers, backlog, version)
        self.release = __version__  # the peer's, once it has said
        self.heard = time.time()  # when the last frame came
        self._socket = socket
        self._has_unsent = asyncio.Event()
        self._rate_limit = rate_limit

    async def run(self) -> str:
        """Carries messages until the link ends, and says why it did."""
        reading, writing = asyncio.create_task(self._read()), asyncio.create_task(self._write())
        tasks = reading, writing, asyncio.create_task(self.closed.wait())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except BadMessage as error:
            return str(error)
        except (OSError, aiohttp.ClientError):
            return "the connection ended"
        finally:
            self.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return "the connection was closed"

    async def call[R: Message](self, message: Message, reply: type[R], timeout: float = limits.CALL_SECONDS) -> R:
        try:
            return await super().call(message, reply, timeout)
        except (CallFailed, Refused, UpstreamFailed) as error:  # the peer chooses the kind, and the text
            problem = clipped(str(error), 800)
        if problem.startswith("a bad message") and self.release != __version__:
            problem = f"{self._peer} runs gatekeeper {self.release}, not {__version__}; upgrade the older ({problem})"
        raise CallFailed(problem)

    def _flush(self) -> None:
        self._has_unsent.set()

    async def _write(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            while self._unsent:
                await self._write_packet(self._unsent[0])
                if self._unsent:  # or else the link has been closed meanwhile
                    self._unsent.popleft()

    async def _write_packet(self, packet: Packet) -> None:
        files = [file.read_all() for file in packet.descriptors]
        head = _Head(packet.kind, packet.serial, msgspec.Raw(packet.body), list(map(len, files)))
        await self._socket.send_bytes(msgspec.msgpack.encode(head))
        for content in files:
            for start in range(0, len(content), _PIECE_BYTES):
                await self._socket.send_bytes(content[start : start + _PIECE_BYTES])

    async def _read(self) -> None:
        while True:
            await self._read_packet()
            await asyncio.sleep(0)  # frames that have arrived already are given without a turn for anyone else

    async def _read_packet(self) -> None:
        try:
            head = msgspec.msgpack.decode(await self._frame(is_free=False), type=_Head)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(f"a bad message: {clipped(str(error), 200)}") from None
        is_reply = head.kind in ("reply", "failure")
        most = limits.HUB_REPLY_BYTES if is_reply else limits.HUB_CALL_BYTES
        if sum(head.sizes) > most:
            raise BadMessage(f"a message is larger than {most} bytes")
        is_awaited = is_reply and head.serial in self._waiting
        is_kept = is_awaited or not is_reply
        files = [sealed_file(await self._file(size, is_kept, is_awaited)) for size in head.sizes]
        if is_kept:
            self._take(Packet(head.kind, head.serial, bytes(head.body), files, self._version))

    async def _file(self, size: int, is_kept: bool, is_free: bool) -> bytes:
        pieces = []
        while size:
            if len(piece := await self._frame(is_free=is_free)) != min(size, _PIECE_BYTES):
                raise BadMessage("a bad message: a file does not have the size that was stated")
            pieces += [piece] * is_kept
            size -= len(piece)
        return b"".join(pieces)

    async def _frame(self, *, is_free: bool) -> bytes:
        """The next binary frame. Pings are answered here, so that they count against the rate limit too."""
        while True:
            frame = await self._socket.receive()
            if frame.type not in (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.PING, aiohttp.WSMsgType.PONG):
                raise ConnectionResetError
            self.heard = time.time()
            if self._rate_limit and not (is_free and frame.type == aiohttp.WSMsgType.BINARY):
                cost = 1 + len(frame.data) // _BYTES_LIKE_A_FRAME
                while not self._rate_limit.take(cost, time.monotonic()):
                    await asyncio.sleep(cost / limits.HUB_FRAMES_PER_SECOND)
            if frame.type == aiohttp.WSMsgType.BINARY:
                return bytes(frame.data)
            if frame.type == aiohttp.WSMsgType.PING:
                await self._socket.pong(frame.data)

    async def hang_up(self) -> None:
        """Closes the socket, without waiting long for a peer that may be gone."""
        with suppress(OSError, aiohttp.ClientError):
            await asyncio.wait_for(self._socket.close(), 1)
