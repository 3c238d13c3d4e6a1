"""One request to a server."""

from collections.abc import Callable

from msgspec import Struct

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.exchange import NO_BODY, ArrivedBody, Body, NotSent, Response, Sink
from gatekeeper.http.http1 import bodies, fast_path, heads
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Request

_USUALLY_BODILESS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE", "TRACE"})


class Http1Call(Struct):
    """One request on an HTTP/1.1 connection. `when_idle` gets the connection back if it can carry another."""

    _stream: Stream
    address: str | None
    _when_idle: Callable[[], None]
    reused: bool = False
    whole_url: bool = False
    heard: bool = False
    _keep_alive: bool = True
    _method: str = ""
    _upgrade: str | None = None

    async def start(self, request: Request, body: Body, idle_timeout: float) -> Sink:
        stream = self._stream
        if self.reused and not stream.idle:
            raise NotSent("the server had closed the idle connection")
        stream.timer.seconds = idle_timeout
        self._method = request.method
        extra = b"" if body.sized else b"Transfer-Encoding: chunked\r\n"
        if request.upgrade is not None:
            # A server may switch even though it does not say so, so the connection is not used again.
            self._keep_alive = False
            self._upgrade = request.upgrade
            extra += heads.upgrade_lines(request.upgrade)
        elif not body.done and request.method in _USUALLY_BODILESS:
            # A server that ignores this body would read it as the next request.
            self._keep_alive = False
            extra += b"Connection: close\r\n"
        stream.writer.write(heads.request_bytes(request, extra, whole_url=self.whole_url))
        return bodies.PlainSink(stream.writer) if body.sized else bodies.ChunkedSink(stream.writer)

    async def response(self) -> tuple[Response, Body]:
        reader = self._stream.reader
        if not await reader.wait():
            raise UpstreamFailed("the server closed the connection without answering")
        self.heard = True
        if found := fast_path.response(data := reader.take()):
            response, length, size = found
            if self._method == "HEAD" or response.status in (204, 304):
                length = 0
            if len(data) - size == length:
                return response, ArrivedBody(data[size:], not length)
            reader.put_back(data[size:])
            return response, bodies.ChunkedBody(reader) if length is None else bodies.SizedBody(reader, length)
        reader.put_back(data)
        try:
            response, framing = heads.parse_response(await bodies.read_head(reader) or b"", self._upgrade)
        except heads.BadMessage as error:
            raise UpstreamFailed(f"the server's response is malformed: {error}") from None
        status = response.status
        if status >= 200 and not framing.keep_alive:
            self._keep_alive = False
        if status != 101 and (status < 200 or status in (204, 304) or self._method == "HEAD"):
            return response, NO_BODY
        if status != 101 and framing.chunked:
            return response, bodies.ChunkedBody(reader)
        if status != 101 and framing.length is not None:
            return response, bodies.SizedBody(reader, framing.length)
        self._keep_alive = False
        return response, bodies.UntilClose(reader, needs_notify=status != 101)

    def switched_sink(self) -> Sink:
        return bodies.SwitchedSink(self._stream.writer)

    def release(self, *, complete: bool) -> None:
        if not complete:
            self._stream.abort()
        elif self._keep_alive and self._stream.idle:
            self._stream.reader.resume()  # to see the server close it
            self._when_idle()
        else:
            self._stream.close()
