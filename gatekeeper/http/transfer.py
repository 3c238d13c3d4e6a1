"""Streaming one request to a server and its response back, both at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.http.agreement import passable_trailers
from gatekeeper.http.exchange import Body, BodyFilter, Call, Exchange, Response, Sink, size_of_fields
from gatekeeper.http.http1.bodies import PlainSink, StreamBody
from gatekeeper.net.fairness import spawn
from gatekeeper.net.stream import Counters
from gatekeeper.policy.model import Request

CONTINUE = Response(100, b"Continue")

_SMALL_BODY_BYTES = 16 * limits.KIB  # sent before the response is awaited: it fits any usual window
_RESPONSE_FRAMING_BYTES = len(b"HTTP/1.1 200 \r\n\r\n")


class ResponseFilter(Protocol):
    """Changes or counts a response. It is also given interim ones. It may wrap the body, but must not read it."""

    def __call__(self, response: Response, body: Body) -> tuple[Response, Body]: ...


class HeldBody(BodyFilter):
    """What the last filter gives if it must read the body. Nothing is passed on until `whole` gives the response."""

    def __init__(self, source: Body, whole: Callable[[], Awaitable[tuple[Response, Body]]]) -> None:
        super().__init__(source)
        self.whole = whole


class Transfer(Struct):
    """Relays one exchange over one call."""

    _exchange: Exchange
    _call: Call
    _counters: Counters
    pass_trailers: bool
    _filters: Sequence[ResponseFilter] = ()
    _on_heard: Callable[[], None] | None = None
    _switched: Callable[[Body, Sink], Body] | None = None  # wraps what the client sends after a 101, and may answer it
    _head_bytes: int = 0  # of the request without its credential, whose length is nobody's business
    is_answered: bool = False  # the whole response has been passed on

    async def run(self, request: Request, body: Body, idle_timeout: float, invite_body: bool) -> None:
        """Relay both ways, and release the call. `invite_body` answers the client's `Expect: 100-continue`."""
        complete = False
        try:
            sink = await self._call.start(request, body, idle_timeout)
            self._counters.bytes_sent += self._head_bytes
            if idle_timeout > limits.IDLE_SECONDS:
                self._exchange.extend_idle_timeout(idle_timeout)
            if invite_body and not body.done:
                await self._exchange.send_interim(CONTINUE)
            first = 0 if body.done else _move(body, sink)
            self._counters.bytes_sent += first
            if body.done and first < _SMALL_BODY_BYTES:
                sent = await self._upload(request, body, sink)
                await self._download(request)
                complete = sent
            else:
                complete = await self._both_ways(request, body, sink)
        finally:
            self._call.release(complete=complete)

    async def _both_ways(self, request: Request, body: Body, sink: Sink) -> bool:
        upload = self._start_upload(request, body, sink)
        download = spawn(self._download(request))
        try:
            await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
            if not download.done():
                upload.result()  # a client that broke off ends both
            await download
            # After a refusal, such as a 413, the server does not want the rest.
            if upload.done() or (self._counters.status or 0) < 300:
                with suppress(ClientFailed):  # a client that has its whole answer may stop sending
                    return await upload
            return False
        finally:
            await _cancel(upload, download)

    def _start_upload(self, request: Request, body: Body, sink: Sink) -> asyncio.Task[bool]:
        return spawn(self._upload(request, body, sink, asyncio.current_task()))

    async def _upload(
        self, request: Request, body: Body, sink: Sink, owner: asyncio.Task[object] | None = None
    ) -> bool:
        """Send the body. Gives False if the server stopped listening, perhaps after answering.

        It also stops once its `owner` is cancelled, which would pass that on only a turn later.
        """
        try:
            while not (body.done or (owner and owner.cancelling())):
                await sink.flush()
                await body.wait()
                self._counters.bytes_sent += _move(body, sink)
            if owner and owner.cancelling():
                return False
            trailers = body.trailers
            if trailers:
                trailers = passable_trailers(request, trailers) if self.pass_trailers else []
                self._counters.bytes_sent += size_of_fields(trailers)
            if not sink.end(trailers):
                await sink.flush()
        except UpstreamFailed:
            return False
        return True

    async def _download(self, request: Request) -> None:
        for _ in range(limits.INTERIM_RESPONSES):
            response, body = await self._call.response()
            if self._on_heard is not None:
                self._on_heard()
            for response_filter in self._filters:
                response, body = response_filter(response, body)
            if isinstance(body, HeldBody):
                response, body = await body.whole()
            self._counters.bytes_received += _RESPONSE_FRAMING_BYTES + len(response.reason) + len(response.lines)
            if response.status >= 200 or response.status == 101:
                break
            await self._exchange.send_interim(response)
        else:
            raise UpstreamFailed("the server sent too many interim responses")
        self._counters.status = response.status
        if response.status != 101:
            await self._pass_on(body, self._exchange.respond(response, body))
            return
        if request.upgrade is None:
            raise UpstreamFailed("the server switched protocols without being asked")
        from_client, to_client = self._exchange.switch_protocols(response)
        from_client = self._switched(from_client, to_client) if self._switched else from_client
        upload = self._start_upload(request, from_client, self._call.switched_sink())
        download = spawn(self._pass_on(body, to_client))
        try:
            await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            await download
        finally:
            await _cancel(upload, download)

    async def _pass_on(self, body: Body, sink: Sink) -> None:
        while True:
            self._counters.bytes_received += _move(body, sink)
            if body.done:
                break
            await sink.flush()
            if isinstance(sink, PlainSink) and (source := _stream_behind(body)):
                await source.wait(partial(self._pass_piece, body, sink))
                if body.done:  # its last piece has been taken
                    break
            else:
                await body.wait()
        if body.trailers:
            self._counters.bytes_received += size_of_fields(body.trailers)
        if not sink.end(body.trailers):
            await sink.flush()
        self.is_answered = True

    def _pass_piece(self, body: Body, sink: PlainSink) -> bool:
        """Pass on what has arrived, and say whether there is nothing to do but wait for more."""
        self._counters.bytes_received += _move(body, sink)
        return not body.done and sink.send_soon()


def _stream_behind(body: Body) -> StreamBody | None:
    """The body on an HTTP/1.1 connection, if waiting for that is all that the filters over it do to wait."""
    while isinstance(body, BodyFilter) and type(body).wait is BodyFilter.wait:
        body = body.source
    return body if isinstance(body, StreamBody) else None


def _move(body: Body, sink: Sink) -> int:
    """Pass on what has arrived. It stands apart so that no caller holds the bytes while it waits."""
    if data := body.take():
        sink.write(data)
    return len(data)


async def _cancel(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
