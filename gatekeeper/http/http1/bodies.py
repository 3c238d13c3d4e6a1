"""Heads and bodies on a reader."""

import asyncio
import math
from collections.abc import Callable

from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.http.exchange import NO_TRAILERS, field_lines
from gatekeeper.http.http1.chunks import ChunkDecoder
from gatekeeper.http.http1.heads import HEAD_END, BadMessage
from gatekeeper.net.reader import Reader, ReadState
from gatekeeper.net.writer import Writer
from gatekeeper.policy.model import Headers


async def read_head(
    reader: Reader,
    deadline: float | None = None,
    plausible: Callable[[bytes], bool] | None = None,
    seconds: float = math.inf,
) -> bytes | None:
    """Read up to and including the blank line. Gives None if the stream ends before a head begins.

    A head that has begun has so many `seconds` of the time until the deadline.
    """
    data = b""
    while True:
        try:
            if not await reader.wait(deadline):
                break
        except asyncio.CancelledError:
            reader.put_back(data)  # so that the stream still begins with a head
            raise
        searched = max(0, len(data) - 2)
        data = data + reader.take() if data else reader.take().lstrip(b"\r\n")
        if end := HEAD_END.search(data, searched, limits.HTTP_HEAD_BYTES):
            reader.put_back(data[end.end() :])
            return data[: end.end()]
        if data and deadline is not None:
            deadline = min(deadline, asyncio.get_running_loop().time() + seconds)
        if len(data) >= limits.HTTP_HEAD_BYTES:
            raise BadMessage(f"its head is larger than {limits.HTTP_HEAD_BYTES} bytes")
        if plausible is not None and searched < 1024 and not plausible(data):
            raise BadMessage("it is neither HTTP nor TLS; another protocol needs a rule with `protocol: tcp`")
    if data:
        raise BadMessage("the connection was closed in the middle of its head")
    return None


class StreamBody:
    """A body that is read from a stream."""

    sized = False
    done = False
    trailers = NO_TRAILERS

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def wait(self, on_piece: Callable[[], bool] | None = None) -> None:
        """`on_piece` is as for `Reader.wait`."""
        if not await self._reader.wait(None, on_piece):
            raise self._reader.fault("the connection was closed in the middle of a body")


class SizedBody(StreamBody):
    """A body with a Content-Length."""

    sized = True

    def __init__(self, reader: Reader, length: int) -> None:
        self._reader = reader
        self._remaining = length
        self.done = not length

    def take(self) -> bytes:
        if self.done:
            return b""
        data = self._reader.take()
        if len(data) > self._remaining:
            self._reader.put_back(data[self._remaining :])
            data = data[: self._remaining]
        self._remaining -= len(data)
        self.done = not self._remaining
        return data


class ChunkedBody(StreamBody):
    """A body in the chunked transfer coding."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._decoder = ChunkDecoder()

    def take(self) -> bytes:
        if self.done:
            return b""
        try:
            data = self._decoder.feed(self._reader.take())
        except BadMessage as error:
            raise self._reader.fault(str(error)) from None
        if self._decoder.done:
            self.done, self.trailers = True, self._decoder.trailers
            self._reader.put_back(self._decoder.surplus)
        return data


class UntilClose(StreamBody):
    """A body that ends with its connection, or one direction of a WebSocket.

    If TLS ends without close_notify, the body may have been cut (RFC 9112, 9.8). That is an error if it
    `needs_notify`, which it does unless its receiver has another way to tell.
    """

    def __init__(self, reader: Reader, *, needs_notify: bool = False) -> None:
        self._reader = reader
        self.needs_notify = needs_notify

    @property
    def truncated(self) -> bool:
        return self._reader.state is ReadState.TRUNCATED

    def take(self) -> bytes:
        return self._reader.take()

    async def wait(self, on_piece: Callable[[], bool] | None = None) -> None:
        if await self._reader.wait(None, on_piece):
            return
        if self.needs_notify and self.truncated:
            raise self._reader.fault("a body without a length ended with no TLS close_notify, so it may have been cut")
        self.done = True


class PlainSink(Struct):
    """Writes a body as it is."""

    _writer: Writer
    ended: bool = False

    def write(self, data: bytes) -> None:
        self._writer.write(data)

    def end(self, trailers: Headers) -> bool:
        self.ended = True
        return self._writer.send_soon()

    def send_soon(self) -> bool:
        """Gives False if it takes a `flush` instead."""
        return self._writer.send_soon()

    async def flush(self) -> None:
        await self._writer.flush()


class ChunkedSink(PlainSink):
    """Writes a body in chunks."""

    def write(self, data: bytes) -> None:
        if data:
            self._writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self, trailers: Headers) -> bool:
        self._writer.write(b"0\r\n%b\r\n" % field_lines(trailers))
        return super().end(trailers)


class NoBodySink(PlainSink):
    """Writes nothing, as the answer to HEAD needs."""

    def write(self, data: bytes) -> None:
        return


class SwitchedSink(PlainSink):
    """Writes one direction of a WebSocket."""

    def end(self, trailers: Headers) -> bool:
        self._writer.finish()
        return False
