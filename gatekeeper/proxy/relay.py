"""The proxy's part in an HTTP request: send it on, or hand it to the broker if it needs a secret."""

from gatekeeper.ipc.channel import Peer
from gatekeeper.lanes.exchange import Exchange
from gatekeeper.lanes.relay import Relay
from gatekeeper.lanes.replies import send_reply
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Request
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.proxy import internal
from gatekeeper.proxy.brokering import BrokerLanes
from gatekeeper.records.recorder import Crossing, Recorder


class ProxyRelay(Relay):
    def __init__(self, judge: Judge, recorder: Recorder, control: Peer, broker: Peer, upstreams: Upstreams) -> None:
        super().__init__(judge, recorder, control, upstreams)
        self._control = control
        self._broker = BrokerLanes(broker, judge.sandbox.id, upstreams.allowance)

    async def dispatch(self, exchange: Exchange, request: Request, crossing: Crossing) -> None:
        if request.host == INTERNAL_NAME:
            await send_reply(exchange, await internal.answer(request, self.judge, self._control))
            return
        verdict = self.verdict_on(request)
        if verdict.credential is None and not self.judge.is_forwarded(request, verdict):
            await self.deliver(exchange, request, verdict, crossing, request)
        else:
            silence = self.judge.site(request.host, request.port).silence(verdict)
            await self._broker.hand_over(exchange, request, crossing, silence)

    async def close(self) -> None:
        await self.upstreams.close()
        await self._broker.close()
