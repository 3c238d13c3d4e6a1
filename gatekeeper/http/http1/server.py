"""A client's connection: one request after another, each handed to the pipeline."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed
from gatekeeper.http import replies
from gatekeeper.http.exchange import NO_BODY, Body, Exchange, RequestHead, Response, Sink
from gatekeeper.http.http1 import bodies, fast_path, heads
from gatekeeper.http.keep_alive import ClientSession
from gatekeeper.net.fairness import uninterrupted
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Verdict


class Http1Exchange(Struct):
    """A request that arrived over HTTP/1.1."""

    head: RequestHead
    body: Body
    _stream: Stream
    session: ClientSession
    _can_reset: bool
    keep_alive: bool = True
    _http10: bool = False
    multiplexed: bool = False
    responded: bool = False
    is_given_up: bool = False
    _sink: bodies.PlainSink | None = None
    _source: Body | None = None

    @property
    def answered(self) -> bool:
        return self._sink is not None and self._sink.ended

    @property
    def reusable(self) -> bool:
        return self.keep_alive and self.body.done and self._sink is not None and self._sink.ended

    @property
    def truncated(self) -> bool:
        """Whether the server ended its body by dropping TLS. The client is shown the same, and judges for itself."""
        return isinstance(self._source, bodies.UntilClose) and self._source.truncated

    def has_left(self) -> bool:
        return self._stream.reader.has_finished

    def extend_idle_timeout(self, seconds: float) -> None:
        self._stream.timer.seconds = seconds

    async def send_interim(self, response: Response) -> None:
        if not self._http10:
            self._stream.writer.write(heads.response_bytes(response))
            await self._stream.writer.flush()

    def respond(self, response: Response, body: Body) -> Sink:
        self.responded = True
        stream, extra = self._stream, b""
        if response.status >= 300 and not self.body.done:
            self.keep_alive = False
        if self.head.method == "HEAD" or response.status in (204, 304):
            self._sink = bodies.NoBodySink(stream.writer)
        elif body.sized:
            self._sink = bodies.PlainSink(stream.writer)
        elif self._http10 or (self._can_reset and isinstance(body, bodies.UntilClose)):
            self._sink, self._source, self.keep_alive = bodies.PlainSink(stream.writer), body, False
            if isinstance(body, bodies.UntilClose):
                body.needs_notify = False  # see `truncated`
        else:
            self._sink, extra = bodies.ChunkedSink(stream.writer), b"Transfer-Encoding: chunked\r\n"
        if not self.keep_alive:
            extra += b"Connection: close\r\n"
        elif self._http10:
            extra += b"Connection: keep-alive\r\n"
        stream.writer.write(heads.response_bytes(response, extra))
        return self._sink

    def switch_protocols(self, response: Response) -> tuple[Body, Sink]:
        self.responded, self.keep_alive = True, False
        self._stream.writer.write(heads.response_bytes(response, heads.upgrade_lines(self.head.upgrade)))
        return bodies.UntilClose(self._stream.reader), bodies.SwitchedSink(self._stream.writer)

    def abort(self) -> None:
        self._stream.abort()
        self._sink = None


class Http1Server:
    """Serves one client's connection. If the client goes during a request, the serving task is cancelled.

    A Unix socket has no reset (`can_reset`), so on one only chunks can show that a body was cut short.
    """

    def __init__(
        self,
        stream: Stream,
        handle: Callable[[Exchange], Awaitable[None]],
        on_malformed: Callable[[Verdict], None],
        *,
        can_reset: bool = True,
    ) -> None:
        self._stream = stream
        self._handle = handle
        self._on_malformed = on_malformed
        self._can_reset = can_reset
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[object] | None = None
        self._session = ClientSession()
        self._is_gone = False
        self._is_unreadable = False  # after a malformed head, where the next begins is unknown
        self._current: Http1Exchange | None = None
        self._latest: Http1Exchange | None = None

    async def serve(self) -> None:
        """Serve until the connection is over, and close it."""
        stream, self._task = self._stream, asyncio.current_task()
        try:
            try:
                await self._serve_requests()
            except (ClientFailed, asyncio.CancelledError) as error:
                stream.reader.stop()
                (stream.close if isinstance(error, ClientFailed) else stream.abort)()
                if stream.reader.buffered and not self._is_unreadable:
                    await uninterrupted(self._record_the_rest())
                if not isinstance(error, ClientFailed):
                    raise
            finally:
                self._session.close()
            stream.close()
            await stream.wait_closed()  # until then it counts among its sandbox's connections
        except BaseException:
            stream.abort()
            raise

    async def _serve_requests(self) -> None:
        stream, reader, clock = self._stream, self._stream.reader, self._loop.time
        stream.when_gone(self._abandon)
        while await reader.wait(deadline := clock() + limits.KEEP_ALIVE_SECONDS):
            if (exchange := self._take_request() or await self._read_request(deadline)) is None:
                return
            self._latest = self._current = exchange
            if self._is_gone:
                self._abandon()
            try:
                await self._handle(exchange)
            finally:
                self._current = None
            if not exchange.reusable:
                if exchange.truncated:
                    stream.close(notify=False)
                elif stream.closed:
                    raise ClientFailed("the connection was broken off")
                elif not exchange.body.done or reader.has_unread:
                    await _discard_input(stream)
                return

    async def _record_the_rest(self) -> None:
        """Once the connection has been broken off, hand over the requests that were never reached, to be recorded."""
        exchange = self._latest
        with suppress(ClientFailed):
            while exchange is None or exchange.keep_alive:
                while exchange is not None and not exchange.body.done:
                    await exchange.body.wait()
                    exchange.body.take()
                if self._stream.quotas.is_overdue and self._stream.reader.buffered:
                    self._on_malformed(replies.LEFT_UNREAD)
                    return
                if (exchange := await self._read_request(None)) is None:
                    return
                exchange.is_given_up = True
                await self._handle(exchange)

    def _take_request(self) -> Http1Exchange | None:
        """Take a request whose head has arrived whole and in the usual form."""
        reader = self._stream.reader
        if (found := fast_path.request(data := reader.take())) is None:
            reader.put_back(data)
            return None
        head, length, size, keep_alive = found
        if size < len(data):
            reader.put_back(data[size:])
        body = bodies.SizedBody(reader, length) if length else NO_BODY
        return Http1Exchange(head, body, self._stream, self._session, self._can_reset, keep_alive)

    async def _read_request(self, deadline: float | None) -> Http1Exchange | None:
        stream = self._stream
        try:
            data = await bodies.read_head(stream.reader, deadline, heads.could_begin_request, limits.HEAD_SECONDS)
            if data is None:
                return None
            head, framing = heads.parse_request(data)
        except heads.BadMessage as error:
            verdict = replies.not_understood(error)
            self._on_malformed(verdict)
            stream.writer.write(heads.last_response_bytes(*replies.refusal_response(verdict, None, 400)))
            self._is_unreadable = True
            await _discard_input(stream)
            return None
        body = (
            bodies.ChunkedBody(stream.reader)
            if framing.chunked
            else bodies.SizedBody(stream.reader, framing.length or 0)
        )
        return Http1Exchange(head, body, stream, self._session, self._can_reset, framing.keep_alive, framing.http10)

    def _abandon(self) -> None:
        """Cancel the request of a client that has gone. It is still recorded, but nothing is waited for."""
        self._is_gone = True
        # The proxy closes a lane once it has passed on both bodies; the last of an upload may lie unread.
        if self._current is not None and (self._can_reset or not self._current.answered):
            self._loop.call_soon(self._give_up, self._current)

    def _give_up(self, exchange: Http1Exchange) -> None:
        if self._current is exchange and self._task is not None:
            self._current = None
            self._task.cancel()


async def _discard_input(stream: Stream) -> None:
    """Read and drop input. Closing with any unread would reset the connection, and lose the response."""
    stream.writer.finish()
    deadline = asyncio.get_running_loop().time() + limits.DISCARD_SECONDS
    discarded = 0
    while discarded < limits.DISCARDED_BODY_BYTES and await stream.reader.wait(deadline):
        discarded += len(stream.reader.take())
