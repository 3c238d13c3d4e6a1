"""One sandbox's connections to servers. They are reused, but never for another credential or other rules."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.core.errors import TlsFailed, UpstreamFailed
from gatekeeper.http.exchange import Body, Call, NotTaken, Response, Sink
from gatekeeper.http.http1.client import Http1Call
from gatekeeper.http.http2.client import SharedConnections
from gatekeeper.http.keep_alive import ClientSession, IdleStreams
from gatekeeper.net.handshake import Handshake
from gatekeeper.net.quotas import Quotas
from gatekeeper.net.reader import ReadState
from gatekeeper.net.roots import Roots
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.control_calls import DialClient
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.policy.model import Request


class Route(Struct, frozen=True, gc=False):
    """How a request is to reach its server.

    `http2`: the server is offered it. `forwarded`: the connection is to the corporate proxy, which takes
    whole URLs. Requests with the same `key` share connections; one without a key has its own. With an
    `owner`, which is then part of the key, they are kept by that client.
    """

    request: Request
    http2: bool
    forwarded: bool
    key: Hashable | None
    owner: ClientSession | None = None
    handshake: Handshake | None = None  # its credential's, which is then part of the key


WANTS_CERTIFICATE = "the server asked for a client certificate, which only a credential of that type presents"
_NOT_ACCEPTED = "the server was given the credential's client certificate"


def _about_certificate(route: Route, error: UpstreamFailed) -> str:
    is_presented = route.handshake is not None and route.handshake.has_certificate
    return f"{_NOT_ACCEPTED if is_presented else WANTS_CERTIFICATE}, and then ended the connection ({error})"


class _Opening(asyncio.Event):
    """An event that is set once a new connection's protocol is known, or it has failed."""

    shared = False


class ConnectionPool:
    """One sandbox's connections to servers."""

    def __init__(self, dialer: DialClient, quotas: Quotas, roots: Roots) -> None:
        self.quotas = quotas
        self.roots = roots
        self._dialer = dialer
        self._idle = IdleStreams()
        self._shared = SharedConnections()
        self._opening: dict[Hashable, _Opening] = {}

    def reuse(self, route: Route, *, repeatable: bool) -> Call | None:
        """An open connection for the route, if there is one. A request that is not `repeatable` needs a fresh one."""
        if route.key is None:
            return None
        if route.http2 and (shared := self._shared.call(route.key)):
            return shared
        if route.http2 and route.request.scheme == "http":
            return None
        max_age = limits.IDLE_UPSTREAM_SECONDS if repeatable else limits.IDLE_UPSTREAM_WRITE_SECONDS
        found = (route.owner or self._idle).take(route.key, max_age)
        return None if found is None else self._http1(route, found[0], found[1], reused=True)

    async def open(self, route: Route, crossing: Crossing) -> Call:
        """Dial a new connection, or share one that another request is opening."""
        settled = _Opening()
        # A burst of streams waits for the first one's connection, instead of each making its own.
        while route.http2 and route.key is not None:
            if (first := self._opening.setdefault(route.key, settled)) is settled:
                break
            await first.wait()
            if shared := self._shared.call(route.key):
                return shared
            if not first.shared:  # the server does not speak HTTP/2, or was not reached
                break

        def settle() -> None:
            settled.set()
            if self._opening.get(route.key) is settled:
                del self._opening[route.key]

        try:
            dialled = await self._dialer.dial(crossing, forwarded=route.forwarded)
        except BaseException:
            settle()
            raise
        negotiate = partial(self._negotiate, route, dialled.address, settled)
        return FirstCall(route, dialled.socket.into_socket(), dialled.address, self.quotas, negotiate, settle)

    async def close(self) -> None:
        self._idle.close()
        await self._shared.close()

    async def _negotiate(self, route: Route, address: str | None, opening: _Opening, stream: Stream) -> Call:
        secure = route.request.scheme == "https"
        if secure:
            if (own := route.handshake) is None:
                context, name = self.roots.context(http2=route.http2), route.request.host
            else:
                context, name = own.context(self.roots, http2=route.http2), own.server_name or route.request.host
            try:
                await stream.start_tls(context, name)
            except UpstreamFailed as error:
                if error.timed_out:
                    raise
                raise TlsFailed(_about_certificate(route, error) if stream.wanted_certificate else str(error)) from None
        # Without TLS, a client that spoke HTTP/2 unprompted knows that its server does.
        if (stream.reader.tls and stream.reader.tls.protocol == "h2") or (route.http2 and not secure):
            opening.shared = True
            return self._shared.adopt(route.key, stream, address)
        return self._http1(route, stream, address, reused=False)

    def _http1(self, route: Route, stream: Stream, address: str | None, *, reused: bool) -> Call:
        keeper = route.owner or self._idle
        when_idle = stream.close if route.key is None else partial(keeper.put, route.key, stream, address)
        return Http1Call(stream, address, when_idle, reused, route.forwarded)


class FirstCall:
    """The first request on a new connection. The TLS handshake, which chooses the protocol, waits for `start`."""

    reused = heard = wanted_certificate = False
    _stream: Stream | None = None
    _call: Call | None = None

    def __init__(
        self,
        route: Route,
        sock: socket.socket,
        address: str | None,
        quotas: Quotas,
        negotiate: Callable[[Stream], Awaitable[Call]],
        settle: Callable[[], None],
    ) -> None:
        self.address = address
        self._route = route
        self._socket = sock
        self._quotas = quotas
        self._negotiate = negotiate
        self._settle = settle

    async def start(self, request: Request, body: Body, idle_timeout: float) -> Sink:
        self._stream = stream = await Stream.over(self._socket, UpstreamFailed, quotas=self._quotas)
        self._call = await self._negotiate(stream)
        self.wanted_certificate = stream.wanted_certificate
        self._settle()
        return await self._call.start(request, body, idle_timeout)

    async def response(self) -> tuple[Response, Body]:
        """The next response. In TLS 1.3, a server that insists on a client certificate says so only here."""
        try:
            return await self._started.response()
        except UpstreamFailed as error:
            has_ended = self._stream is not None and self._stream.reader.state is not ReadState.OPEN
            if self.wanted_certificate and has_ended and not (self._started.heard or isinstance(error, NotTaken)):
                raise TlsFailed(_about_certificate(self._route, error)) from None
            raise

    def switched_sink(self) -> Sink:
        return self._started.switched_sink()

    def release(self, *, complete: bool) -> None:
        self._settle()
        if self._call is not None:
            self._call.release(complete=complete)
        elif self._stream is not None:
            self._stream.abort()
        else:
            self._socket.close()

    @property
    def _started(self) -> Call:
        if self._call is None:
            raise UpstreamFailed("no request was sent")
        return self._call
