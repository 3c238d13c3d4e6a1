"""The broker's part in an HTTP request: judge it again, add the credential, scrub the response."""

from functools import partial

from gatekeeper.broker.keyring import Keyring
from gatekeeper.broker.screen import screen
from gatekeeper.broker.scrubber import Scrubber
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.lanes.exchange import Body, Exchange, Response
from gatekeeper.lanes.relay import Relay
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, Request, Verdict, refusal
from gatekeeper.policy.site import ECHOING_METHODS
from gatekeeper.records.recorder import Crossing, Recorder


class BrokerRelay(Relay):
    def __init__(self, judge: Judge, recorder: Recorder, control: Peer, upstreams: Upstreams, keyring: Keyring) -> None:
        super().__init__(judge, recorder, control, upstreams)
        self._keyring = keyring

    async def dispatch(self, exchange: Exchange, request: Request, crossing: Crossing) -> None:
        verdict = self.verdict_on(request)
        if self.judge.is_forwarded(request, verdict):
            await self._forward(exchange, request, verdict, crossing)
            return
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

    async def _forward(self, exchange: Exchange, request: Request, verdict: Verdict, crossing: Crossing) -> None:
        """Plain HTTP through the corporate proxy, whose error pages may quote its password."""
        injection = await self._keyring.for_corporate_proxy()

        def check(response: Response, body: Body) -> tuple[Response, Body]:
            if response.status == 407:
                raise UpstreamFailed("the corporate proxy wants another `upstream.proxy.username` or `password`")
            if injection is None or response.status < 400:
                return response, body
            return screen(Scrubber(injection.spellings, lambda: None), response, body)

        if injection is not None and request.method in ECHOING_METHODS:
            raise Refused(refusal("TRACE would echo the corporate proxy's password"))
        await self.deliver(
            exchange, request, verdict, crossing, injection.apply(request) if injection else request, check
        )
