"""Calling Vault and token endpoints. Control dials them; no redirect is followed."""

import asyncio

import msgspec

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.credentials.sources.services import BeforeSending, Reply, ServiceFailed
from gatekeeper.http.exchange import Call, whole_body
from gatekeeper.http.http1.client import Http1Call
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import Dialled, DialService
from gatekeeper.net.roots import Roots
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Headers, Request

USER_AGENT = (b"User-Agent", b"gatekeeper/" + __version__.encode())


class ServiceClient:
    """The broker's HTTP client for Vault and token endpoints."""

    def __init__(self, control: Peer, roots: Roots) -> None:
        self._control = control
        self._roots = roots

    async def call(
        self,
        what: str,
        method: str,
        url: str,
        headers: Headers,
        body: bytes = b"",
        before_sending: BeforeSending | None = None,
    ) -> Reply:
        own = [USER_AGENT, (b"Accept-Encoding", b"identity")]
        if method != "GET":
            own.append((b"Content-Length", b"%d" % len(body)))
        try:
            async with asyncio.timeout(limits.SERVICE_SECONDS):
                status, data = await self._exchange(Request.to(method, url, [*headers, *own]), body, before_sending)
        except TimeoutError:
            raise ServiceFailed(f"{what} did not answer in {limits.SERVICE_SECONDS:g}s") from None
        except UpstreamFailed as error:
            raise ServiceFailed(f"{what} cannot be reached: {error}") from None
        try:
            return Reply(status, msgspec.json.decode(data))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return Reply(status, None)

    async def _exchange(self, request: Request, data: bytes, before_sending: BeforeSending | None) -> tuple[int, bytes]:
        dialled = await self._control.call(DialService(request.host, request.port), Dialled)
        stream = await Stream.over(dialled.socket.into_socket(), UpstreamFailed)
        call, complete = Http1Call(stream, None, stream.close), False
        try:
            if request.scheme == "https":
                await stream.start_tls(self._roots.context(http2=False), request.host)
            if before_sending is not None:
                await before_sending()
            reply = await whole_reply(call, request, data)
            complete = True
            return reply
        finally:
            call.release(complete=complete)


async def whole_reply(call: Call, request: Request, data: bytes) -> tuple[int, bytes]:
    """Send a request, and give the status and the body of its response. Raises UpstreamFailed."""
    sink = await call.start(request, whole_body(data), limits.SERVICE_SECONDS)
    sink.write(data)
    await sink.flush()
    response, body = await call.response()
    while response.status < 200:
        response, body = await call.response()
    received = bytearray(body.take())
    while not body.done:
        await body.wait()
        received += body.take()
        if len(received) > limits.SERVICE_REPLY_BYTES:
            raise UpstreamFailed(f"its reply is larger than {limits.SERVICE_REPLY_BYTES} bytes")
    return response.status, bytes(received)
