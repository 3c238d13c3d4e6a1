"""The broker's part in an HTTP request: judge it again, add the credential, scrub the response."""

from functools import partial

from gatekeeper.broker.keyring import Keyring
from gatekeeper.broker.screen import screen
from gatekeeper.broker.scrubber import Scrubber
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.lanes.exchange import Exchange
from gatekeeper.lanes.relay import Relay
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, Request, refusal
from gatekeeper.records.recorder import Crossing, Recorder


class BrokerRelay(Relay):
    def __init__(self, judge: Judge, recorder: Recorder, control: Peer, upstreams: Upstreams, keyring: Keyring) -> None:
        super().__init__(judge, recorder, control, upstreams)
        self._keyring = keyring

    async def dispatch(self, exchange: Exchange, request: Request, crossing: Crossing) -> None:
        verdict = self.verdict_on(request)
        if verdict.credential is None:
            raise Refused(refusal("the request reached the broker, but no rule gives it a credential"))
        try:
            injection = await self._keyring.injection(verdict.credential)  # first, so that no grant is wasted
        except UpstreamFailed as error:
            self.recorder.refused(crossing, refusal(str(error), severity="low"))
            raise
        reported = False

        def report() -> None:
            nonlocal reported
            if not reported:
                reported = True
                reason = f"the server echoed credential '{verdict.credential}', which was scrubbed from its response"
                self.recorder.violation(crossing, verdict.credential, reason)

        scrubber = Scrubber(injection.spellings, report)
        await self.deliver(exchange, request, verdict, crossing, injection.apply(request), partial(screen, scrubber))
