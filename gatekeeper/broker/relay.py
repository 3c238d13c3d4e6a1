"""The broker's part in an HTTP request: judge it again, add the credential, scrub the response."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gatekeeper import limits
from gatekeeper.broker import sigv4
from gatekeeper.broker.keyring import Keyring
from gatekeeper.broker.screen import screen
from gatekeeper.broker.scrubber import Scrubber, spellings
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.lanes.exchange import Body, Exchange, Response, WholeBody
from gatekeeper.lanes.relay import Relay
from gatekeeper.lanes.transfer import CONTINUE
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
        name = verdict.credential
        cleaned = self.judge.site(request.host, request.port).binding.without_own_keys(request, name)
        if self.judge.is_forwarded(request, verdict):
            await self._forward(exchange, cleaned, verdict, crossing)
            return
        if name is None:
            raise Refused(refusal("the request reached the broker, but no rule gives it a credential"))
        credential = self._keyring.credentials[name]
        scope = sigv4.scope_of(request, credential.spec) if credential.spec.type == "aws_sigv4" else None
        reported = False

        def report() -> None:
            nonlocal reported
            if not reported:
                reported = True
                reason = f"the server echoed credential '{name}', which was scrubbed from its response"
                self.recorder.violation(crossing, name, reason)

        def check(response: Response, body: Body) -> tuple[Response, Body]:
            if response.status == 401:
                credential.doubt()
            return screen(scrubber, response, body)

        async with self._digest(exchange, scope is not None and sigv4.needs_body(request, scope)) as digest:
            try:  # before asking, so that no grant is wasted
                injection = await credential.injection(self.judge.placeholders.of_credential.get(name, ""), scope)
            except UpstreamFailed as error:
                self.recorder.refused(crossing, Verdict("deny", str(error), verdict.rules, name, "low"))
                raise
            outgoing, derived = injection.apply(cleaned, digest)
            scrubber = Scrubber((*derived, *credential.spellings(injection)), report)
            await self.deliver(exchange, cleaned, verdict, crossing, outgoing, check)

    @asynccontextmanager
    async def _digest(self, exchange: Exchange, wanted: bool) -> AsyncIterator[str | None]:
        if not wanted:
            yield None
            return
        if exchange.head.expects_continue and not exchange.body.done:
            await exchange.send_interim(CONTINUE)
        data = exchange.body.take()
        while not exchange.body.done and len(data) < limits.SIGNED_BODY_BYTES:
            await exchange.body.wait()
            data += exchange.body.take()
        exchange.body, exchange.head.expects_continue = WholeBody(data, sized=exchange.body.sized), False
        yield hashlib.sha256(data).hexdigest()

    async def _forward(self, exchange: Exchange, request: Request, verdict: Verdict, crossing: Crossing) -> None:
        """Plain HTTP through the corporate proxy, whose error pages may quote its password."""
        injection = await self._keyring.for_corporate_proxy()
        outgoing, derived = injection.apply(request, None) if injection else (request, ())

        def check(response: Response, body: Body) -> tuple[Response, Body]:
            if response.status == 407:
                raise UpstreamFailed("the corporate proxy wants another `upstream.proxy.username` or `password`")
            if injection is None or response.status < 400:
                return response, body
            return screen(Scrubber((*derived, *spellings(injection.secrets[0])), lambda: None), response, body)

        if injection is not None and request.method in ECHOING_METHODS:
            raise Refused(refusal("TRACE would echo the corporate proxy's password"))
        await self.deliver(exchange, request, verdict, crossing, outgoing, check)
