"""The proxy's part in an HTTP request: send it on, or hand it to the broker if it needs a credential."""

import socket

from msgspec.structs import replace

from gatekeeper import limits
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import Done, UpstreamFailed
from gatekeeper.lanes.exchange import Call, Exchange
from gatekeeper.lanes.http1.client import Http1Call
from gatekeeper.lanes.relay import Relay
from gatekeeper.lanes.replies import send_reply
from gatekeeper.lanes.stream import Stream
from gatekeeper.lanes.transfer import Transfer
from gatekeeper.lanes.upstreams import IdleStreams, Upstreams
from gatekeeper.linux.files import socket_pair
from gatekeeper.policy import grants
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Request, Verdict
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.proxy import internal
from gatekeeper.records.recorder import Crossing, Recorder


class ProxyRelay(Relay):
    def __init__(self, judge: Judge, recorder: Recorder, control: Peer, broker: Peer, upstreams: Upstreams) -> None:
        super().__init__(judge, recorder, control, upstreams)
        self._control = control
        self._broker = broker
        self._broker_lanes = IdleStreams()

    async def dispatch(self, exchange: Exchange, request: Request, crossing: Crossing) -> None:
        if request.host == INTERNAL_NAME:
            await send_reply(exchange, await internal.answer(request, self.judge, self._control))
            return
        verdict = self.verdict_on(request)
        if verdict.credential is None:
            await self.deliver(exchange, request, verdict, crossing, request)
        else:
            await self._hand_to_broker(exchange, request, verdict, crossing)

    def close(self) -> None:
        self.upstreams.close()
        self._broker_lanes.close()

    async def _hand_to_broker(self, exchange: Exchange, request: Request, verdict: Verdict, crossing: Crossing) -> None:
        """The broker judges it afresh, and does the asking and the recording."""
        head = exchange.head
        extra = [(grants.HEADER, grant.encode("latin-1")) for grant in head.grants]
        if head.expects_continue:
            extra.append((b"Expect", b"100-continue"))
        if extra:
            request = replace(request, headers=request.headers + extra)
        # The broker's own timeout comes first, so that it can say what happened.
        silence = self.judge.site(request.host, request.port).silence(verdict) + 2 * limits.CALL_SECONDS
        call = await self._broker_call(request.host, request.port)
        await Transfer(exchange, call, crossing).run(request, exchange.body, silence, invite_body=False)

    async def _broker_call(self, host: str, port: int) -> Call:
        if found := self._broker_lanes.take((host, port), limits.IDLE_UPSTREAM_SECONDS):
            stream = found[0]
        else:
            near, far = socket_pair(socket.SOCK_STREAM)
            await self._broker.call(messages.OpenLane(self.judge.sandbox.id, host, port, far), Done)
            stream = await Stream.over(near.into_socket(), UpstreamFailed)
        return Http1Call(stream, None, lambda: self._broker_lanes.put((host, port), stream, None))
