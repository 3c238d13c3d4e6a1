"""Handing a request to the broker, which judges it afresh and does the asking and the recording."""

import asyncio
import socket
from contextlib import suppress

from msgspec.structs import replace

from gatekeeper import limits
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import Done, UpstreamFailed
from gatekeeper.lanes.allowance import Allowance
from gatekeeper.lanes.exchange import Body, Call, Exchange, Origin
from gatekeeper.lanes.http1.client import Http1Call
from gatekeeper.lanes.http1.idle import IdleStreams
from gatekeeper.lanes.http2.client import SharedConnections
from gatekeeper.lanes.stream import Stream
from gatekeeper.lanes.transfer import Transfer
from gatekeeper.lanes.upload import Upload
from gatekeeper.linux.files import socket_pair
from gatekeeper.policy import grants
from gatekeeper.policy.model import Request
from gatekeeper.records.recorder import Crossing

_LEAVING_SECONDS = 0.1


class BrokerLanes:
    """One sandbox's sockets to the broker. Each carries the version of HTTP that the client spoke."""

    def __init__(self, broker: Peer, sandbox: str, allowance: Allowance) -> None:
        self._broker = broker
        self._sandbox = sandbox
        self._allowance = allowance
        self._idle = IdleStreams()
        self._shared = SharedConnections(allowance)
        self._opening = asyncio.Lock()

    async def hand_over(
        self, exchange: Exchange, request: Request, upload: Upload, crossing: Crossing, silence: float, hold: float
    ) -> None:
        head = exchange.head
        extra = [(grants.HEADER, grant.encode("latin-1")) for grant in head.grants]
        if upload.uninvited:
            extra.append((b"expect", b"100-continue"))
        if extra:
            request = replace(request, headers=request.headers + extra)
        origin = Origin(request.scheme, request.host, request.port)
        body, watching = upload.body(), None
        if exchange.multiplexed:
            call = await self._http2(origin)
        elif hold:  # on a socket of its own, since it may be half closed
            stream = await self._open(origin, http2=False)
            call = Http1Call(stream, None, stream.close)
            watching = asyncio.create_task(_pass_on_leaving(exchange, body, stream))
        else:
            call = await self._http1(origin)
        # The broker's own timeouts come first, so that it can say what happened.
        patience = silence + hold + limits.DIAL_SECONDS
        try:
            await Transfer(exchange, call, crossing, pass_trailers=True).run(request, body, patience, invite_body=False)
        finally:
            if watching is not None:
                watching.cancel()

    async def close(self) -> None:
        self._idle.close()
        await self._shared.close()

    async def _http1(self, origin: Origin) -> Call:
        found = self._idle.take(origin, limits.IDLE_UPSTREAM_SECONDS)
        stream = found[0] if found else await self._open(origin, http2=False)
        return Http1Call(stream, None, lambda: self._idle.put(origin, stream, None))

    async def _http2(self, origin: Origin) -> Call:
        async with self._opening:
            return self._shared.call(origin) or self._shared.adopt(origin, await self._open(origin, http2=True), None)

    async def _open(self, origin: Origin, *, http2: bool) -> Stream:
        near, far = socket_pair(socket.SOCK_STREAM)
        lane = messages.OpenLane(self._sandbox, origin.scheme, origin.host, origin.port, http2, far)
        await self._broker.call(lane, Done)
        return await Stream.over(near.into_socket(), UpstreamFailed, allowance=self._allowance)


async def _pass_on_leaving(exchange: Exchange, body: Body, lane: Stream) -> None:
    """Let the broker see that a held client has given up, so that it does not spend the grant."""
    while not (exchange.has_left() and body.done):
        await asyncio.sleep(_LEAVING_SECONDS)
    await asyncio.sleep(0)  # the end of the body is written first
    with suppress(UpstreamFailed):
        lane.finish_writing()
