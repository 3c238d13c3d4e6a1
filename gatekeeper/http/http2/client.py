"""HTTP/2 connections to servers, and one request on one of them."""

from collections.abc import Hashable
from contextlib import suppress

from h2.errors import ErrorCodes

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.tasks import Tasks
from gatekeeper.http.exchange import Body, NotSent, Response, Sink
from gatekeeper.http.http2.connection import Connection, Http2Stream, ProtocolBroken
from gatekeeper.net.fairness import on_same_budget
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Request

_STREAMS_BEFORE_SETTINGS = 100  # what RFC 9113 asks every server to allow
_LAST_STREAM = 1 << 30


class Http2Call:
    """One request on an HTTP/2 connection. It has a place there from its creation until `release`."""

    def __init__(self, connection: Connection, address: str | None, *, reused: bool) -> None:
        self.address = address
        self.reused = reused
        self.heard = False
        self._connection = connection
        self._stream: Http2Stream | None = None
        self._method = ""
        connection.reserved += 1

    async def start(self, request: Request, body: Body, idle_timeout: float) -> Sink:
        connection = self._connection
        if self.reused and connection.closing:
            raise NotSent("the server had closed the idle connection")
        connection.reserved -= 1
        stream = self._stream = Http2Stream(connection, connection.protocol.get_next_available_stream_id())
        connection.streams[stream.number] = stream
        stream.timer.seconds, self._method = idle_timeout, request.method
        pseudo = {":method": request.method, ":scheme": request.scheme, ":authority": request.authority}
        fields = [(name.encode(), value.encode()) for name, value in (pseudo | {":path": request.target}).items()]
        stream.send_head(fields + request.headers, end=body.done)
        return stream

    async def response(self) -> tuple[Response, Body]:
        stream = self._stream
        if stream is None:
            raise UpstreamFailed("no request was sent")
        await stream.until(lambda: bool(stream.heads))
        self.heard = True
        fields, ended = stream.heads.popleft()
        named = dict(fields)
        status, length = named[b":status"], named.get(b"content-length")
        if not (len(status) == 3 and status.isdigit()) or status == b"101" or not (length or b"0").isdigit():
            raise UpstreamFailed("the server's response is malformed")
        response = Response.of(int(status), b"", [field for field in fields if not field[0].startswith(b":")])
        if response.status >= 200:
            bodiless = self._method == "HEAD" or response.status in (204, 304)
            stream.expect_body(None if bodiless or not length else int(length[:20]), ended=ended)
        return response, stream

    def switched_sink(self) -> Sink:
        raise UpstreamFailed("HTTP/2 cannot switch protocols")

    def release(self, *, complete: bool) -> None:
        if self._stream is None:
            self._connection.reserved -= 1
        else:
            self._stream.close(ErrorCodes.CANCEL)
        if self._connection.closing and not self._connection.streams:
            self._connection.close()


class SharedConnections:
    """Open HTTP/2 connections. Requests with the same key share them."""

    def __init__(self) -> None:
        self._open: dict[Hashable, dict[Connection, str | None]] = {}
        self._by_use: dict[Connection, None] = {}  # those that are shared, from the one used least lately
        self._readers = Tasks()

    def call(self, key: Hashable) -> Http2Call | None:
        for connection, address in self._open.get(key, {}).items():
            protocol = connection.protocol
            room = min(protocol.remote_settings.max_concurrent_streams, _STREAMS_BEFORE_SETTINGS)
            spent = protocol.highest_outbound_stream_id >= _LAST_STREAM
            if not connection.closing and not spent and len(connection.streams) + connection.reserved < room:
                self._by_use[connection] = self._by_use.pop(connection, None)
                return Http2Call(connection, address, reused=True)
        return None

    def adopt(self, key: Hashable | None, stream: Stream, address: str | None) -> Http2Call:
        """Start HTTP/2 on a connection. Without a key, it carries one request only."""
        connection = Connection(stream, client_side=True)
        if key is None or not self._make_room():
            key, connection.closing = None, True
        else:
            self._by_use[connection] = None
        self._open.setdefault(key, {})[connection] = address
        self._readers.start(on_same_budget(self._read(key, connection)))
        return Http2Call(connection, address, reused=False)

    async def close(self) -> None:
        await self._readers.stop()

    def _make_room(self) -> bool:
        """Whether another connection can be shared, if need be in place of the one that has been idle longest."""
        if len(self._by_use) < limits.IDLE_UPSTREAMS:
            return True
        if (idle := next((each for each in self._by_use if not (each.streams or each.reserved)), None)) is not None:
            del self._by_use[idle]
            idle.close()
        return idle is not None

    async def _read(self, key: Hashable, connection: Connection) -> None:
        try:
            with suppress(ProtocolBroken):  # each stream has been told
                await connection.run(limits.IDLE_UPSTREAM_SECONDS)
        finally:
            self._by_use.pop(connection, None)
            del self._open[key][connection]
            if not self._open[key]:
                del self._open[key]
            connection.close()
