"""Undoing a response's gzip or deflate coding as it streams."""

import asyncio

from zlib_ng import zlib_ng

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.exchange import Body, BodyFilter

_GZIP_OR_ZLIB = zlib_ng.MAX_WBITS | 32
_INPUT_BYTES = 64 * limits.KIB  # at a time, since the library copies what it leaves unread


class Inflated(BodyFilter):
    """A compressed body, inflated a bounded piece at a time however well it is compressed."""

    def __init__(self, source: Body) -> None:
        super().__init__(source)
        self.sized, self.done, self.trailers = False, False, []
        self._inflater = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
        self._unread = memoryview(b"")
        self._backlog = False
        self._started = False
        self._spare_members: float = limits.GZIP_SPARE_MEMBERS

    def take(self) -> bytes:
        if not self._backlog:
            self._unread = memoryview(self.source.take())
        if self._unread:
            self._started = True
            if self._inflater.eof:
                self._begin_member()
        inflater, piece = self._inflater, self._unread[:_INPUT_BYTES]
        try:
            data = inflater.decompress(piece, limits.STREAM_BUFFER_BYTES)
        except zlib_ng.error:  # type: ignore[misc]  # its stub says that this is an instance
            raise UpstreamFailed("the server's compressed response cannot be read") from None
        left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        self._unread = self._unread[len(piece) - len(left) :] or memoryview(b"")  # an empty view would keep the bytes
        self._backlog = bool(self._unread) or len(data) == limits.STREAM_BUFFER_BYTES
        self._spare_members += len(data) / limits.GZIP_MEMBER_BYTES
        if self.source.done and not self._backlog:
            if self._started and not inflater.eof:
                raise UpstreamFailed("the server's compressed response is cut short")
            self.done, self.trailers = True, self.source.trailers
        return data

    async def wait(self) -> None:
        await (asyncio.sleep(0) if self._backlog else self.source.wait())

    def _begin_member(self) -> None:
        """Members that hold next to nothing cost time, and give the client no bytes by which to notice that it left."""
        self._spare_members -= 1
        if self._spare_members < 0:
            raise UpstreamFailed("the server's compressed response has too many members that are nearly empty")
        self._inflater = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
