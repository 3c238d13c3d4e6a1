"""The steps of every crossing: tunnel or request, in the proxy or in the broker."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, TypeGuard

from msgspec.structs import replace

from gatekeeper.audit.recorder import Attempt, Recorder, recorded_path
from gatekeeper.core import limits
from gatekeeper.core.tasks import next_turn
from gatekeeper.http.exchange import Exchange, Origin
from gatekeeper.ipc.channel import Peer
from gatekeeper.net.quotas import Quotas, RateLimiter
from gatekeeper.net.roots import Roots
from gatekeeper.pipeline.active import ActiveCrossings
from gatekeeper.pipeline.approval import ApprovalClient
from gatekeeper.pipeline.connection import ConnectionCrossing
from gatekeeper.pipeline.control_calls import DialClient, LimitedCalls, Meter
from gatekeeper.pipeline.crossing import Abandoned, Crossing
from gatekeeper.pipeline.filters.registry import response_filters
from gatekeeper.pipeline.finish import Finisher
from gatekeeper.pipeline.marking import MarkClient, outdated_approval
from gatekeeper.pipeline.postgres import PostgresCrossing
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.pipeline.spending import ModelCalls
from gatekeeper.pipeline.upload import Upload
from gatekeeper.pipeline.upstreams import ConnectionPool
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class Handler[C: Crossing](Protocol):
    """Something that answers certain crossings in place of the rest of the pipeline."""

    def takes(self, crossing: Crossing) -> TypeGuard[C]: ...

    async def serve(self, crossing: C) -> None: ...


class Authentication(Protocol):
    """The secrets for one request."""

    async def check(self) -> object:
        """Raise if they cannot be had, so that no grant is spent in vain."""

    async def attach(self) -> None:
        """Set the crossing's `secrets`, whose request is the one that is sent."""


class Pipeline:
    """One sandbox's pipeline in one process.

    The proxy gives it `internal_pages`, `packages`, `broker` and `postgres_broker`. The broker gives it
    `authentication_for`, and runs it from the top on what the proxy hands over.
    """

    internal_pages: Handler[RequestCrossing] | None = None
    packages: Handler[RequestCrossing] | None = None  # it refuses a request or lets it go on, and does not answer it
    broker: Handler[RequestCrossing] | None = None
    postgres_broker: Handler[PostgresCrossing] | None = None
    authentication_for: Callable[[RequestCrossing], Awaitable[Authentication]] | None = None

    def __init__(self, policy: SandboxPolicy, recorder: Recorder, control: Peer, roots: Roots) -> None:
        self.policy = policy
        self.recorder = recorder
        self.quotas = Quotas(lambda: policy.compiled.config.limits.buffered, partial(_record_overflow, recorder))
        self.dialer = DialClient(control)
        self.pool = ConnectionPool(self.dialer, self.quotas, roots)
        self.limited_calls = LimitedCalls(control)
        self.approvals = ApprovalClient(self.limited_calls, policy.sandbox.id, recorder)
        self.model_calls = ModelCalls(control, self.limited_calls, recorder)
        self.active = ActiveCrossings(policy, recorder, self.quotas.cpu)
        self.finishing = Finisher(recorder, self.active, self.dialer, control, self.quotas).finishing
        self._control = control
        self._marks = MarkClient(self.limited_calls)
        self._rate = RateLimiter()

    async def run(self, crossing: Crossing) -> None:
        """Take a crossing through every step. Any of them may raise, and then none after it runs."""
        async with self.finishing(crossing):
            if delay := self._admit(crossing):
                await asyncio.sleep(delay)
            self._identify(crossing)
            if self.internal_pages and self.internal_pages.takes(crossing):
                return await self.internal_pages.serve(crossing)

            await self._inspect_and_decide(crossing)
            if self.packages and self.packages.takes(crossing):
                await self.packages.serve(crossing)
            if self.broker and self.broker.takes(crossing):
                crossing.forget_parsed()
                return await self.broker.serve(crossing)
            if self.postgres_broker and self.postgres_broker.takes(crossing):
                return await self.postgres_broker.serve(crossing)

            authentication = await self._choose_credential(crossing)
            if crossing.verdict.decision != "allow":
                await self._approve(crossing, authentication)
            if isinstance(crossing, RequestCrossing):
                crossing.outgoing = crossing.upload.unpack_form(crossing.outgoing)
                if crossing.request.upgrade is not None and crossing.host_rules.judges_messages(crossing.request):
                    self._judge_messages(crossing)
            if authentication is not None:
                await authentication.attach()
            await self.model_calls.begin(crossing)
            crossing.forget_parsed()
            if crossing.verdict.budgets:
                await self._charge(crossing)
            crossing.filters = response_filters(crossing, self.recorder)

            while True:  # more than once only if the server did not act on a request
                await crossing.dial()
                await self.recorder.allowed(crossing, crossing.verdict)
                if crossing.verdict.marks:
                    await self._marks.mark(crossing)
                if self.active.to_review:  # a dial's answer, or an exception, resumes even a task that is held
                    await next_turn()
                if await crossing.relay():
                    return None
                self._start_again(crossing)

    def handle(self, origin: Origin, exchange: Exchange) -> Awaitable[None]:
        """Run an HTTP request that arrived on a connection to `origin`."""
        head, policy = exchange.head, self.policy
        crossing = RequestCrossing(
            "http",
            origin.host,
            origin.port,
            head.method,
            recorded_path(head.target),
            origin.scheme,
            policy=policy,
            host_rules=policy.for_host(origin.host, origin.port),
            owes_record=origin.host != INTERNAL_NAME,  # nothing crosses there
            exchange=exchange,
            origin=origin,
            upload=Upload(exchange, self.quotas.kept_bytes),
            pool=self.pool,
        )
        return self.run(crossing)

    def crossing_for(
        self,
        client: socket.socket,
        kind: str,
        host: str,
        port: int | None,
        make: type[ConnectionCrossing] = ConnectionCrossing,
    ) -> ConnectionCrossing:
        """Make the crossing for a connection that has been accepted."""
        rules = self.policy.for_host(host, port or 0)
        return make(
            kind,
            host,
            port,
            policy=self.policy,
            host_rules=rules,
            client=client,
            dialer=self.dialer,
            quotas=self.quotas,
        )

    async def marked(self, added: Sequence[str]) -> None:
        """End what the sandbox's new marks forbid, and return once that moves no more bytes."""
        self.recorder.sandbox = self.policy.sandbox
        await self.active.review_marks(added)

    async def close(self) -> None:
        await self.dialer.close()
        await self.pool.close()
        await self.model_calls.close()
        self.recorder.flush()

    def _admit(self, crossing: Crossing) -> float:
        """Say how long the crossing must wait. That bounds how fast the sandbox can have records written."""
        crossing.task = asyncio.current_task()
        if delay := self._rate.delay(self.policy.compiled.config.limits.crossings_per_second):
            crossing.due = time.monotonic() + delay
        if crossing.is_given_up:
            raise Abandoned
        return delay

    def _identify(self, crossing: Crossing) -> None:
        """Settle the destination, and count a request among those in progress."""
        crossing.identify()
        if not isinstance(crossing, RequestCrossing):
            return
        self.active.requests.add(crossing)
        if len(self.active.requests) > (most := max(limits.REQUESTS, self.policy.compiled.config.limits.connections)):
            rules = crossing.current_rules()
            graver = rules.binding.stray_placeholder(crossing.request) or rules.barred
            full = refusal(f"the sandbox already has {most} requests in progress", "Send fewer at once.")
            raise Refused(graver if graver and graver.severity == "critical" else full)

    async def _inspect_and_decide(self, crossing: Crossing) -> None:
        """Apply the rules, reading as much of a body as they need. Raises Refused unless they allow or ask."""
        while True:
            crossing.host_rules = crossing.current_rules()
            try:
                if crossing.is_quick_to_judge:
                    verdict = crossing.judge()
                    break
                size, is_further = crossing.input_size, crossing.ruling is not None
                verdict = await self.quotas.computations.run(crossing.judge, size, is_further=is_further)
                if crossing.host_rules is crossing.current_rules():  # or else a reload, a mark or a cut came meanwhile
                    break
            except BodyNeeded as needed:
                is_registry = bool(crossing.host_rules.matcher.registries.terms)  # `packages` needs the verdict
                if needed.whole and not is_registry and self.broker and self.broker.takes(crossing):
                    self.active.add(crossing)
                    return  # the broker takes it whatever the verdict is, so only the broker reads the body
                await crossing.read_body(needed)
        if verdict.decision == "deny":
            raise Refused(verdict)
        crossing.ruling = crossing.verdict = verdict
        self.active.add(crossing)
        if isinstance(crossing, RequestCrossing) and crossing.may_override_method:
            await crossing.check_small_form()

    async def _choose_credential(self, crossing: Crossing) -> Authentication | None:
        """Take the sandbox's own keys out of a request, and find what the broker puts in."""
        if not isinstance(crossing, RequestCrossing):
            return crossing if isinstance(crossing, PostgresCrossing) else None
        crossing.remove_own_keys()
        return await self.authentication_for(crossing) if self.authentication_for else None

    async def _approve(self, crossing: Crossing, authentication: Authentication | None) -> None:
        """Spend a grant, waiting for one if the rule holds its clients. Raises Refused without one."""

        async def check_ready() -> None:
            ruling = crossing.ruling
            await self._inspect_and_decide(crossing)
            crossing.forget_parsed()
            if crossing.ruling != ruling:
                reason = f"the rules that apply changed while the {crossing.noun} was held"
                raise Refused(refusal(reason, crossing.retry_advice))
            if crossing.verdict.budgets:
                await self._meter(crossing).check(crossing.size(with_kept=True))
            await self.model_calls.check(crossing)
            if authentication is not None:
                await authentication.check()

        crossing.verdict = await self.approvals.ask(crossing, check_ready)
        if outdated := outdated_approval(crossing):  # a mark came while control answered
            raise Refused(outdated)
        self.active.watch_clock_for(crossing)

    def _judge_messages(self, upgrade: RequestCrossing) -> None:
        """Have each message on a WebSocket take these same steps. So its frames must not be compressed."""
        from gatekeeper.pipeline.websocket import JudgedMessages  # slow to import

        plain = [header for header in upgrade.outgoing.headers if header[0].lower() != b"sec-websocket-extensions"]
        upgrade.outgoing = replace(upgrade.outgoing, headers=plain)
        upgrade.judge_messages = partial(JudgedMessages, self.run, upgrade)

    async def _charge(self, crossing: Crossing) -> None:
        """Pay for what is known of the crossing now. The rest is paid for as it is relayed."""
        meter = self._meter(crossing)
        await meter.charge(crossing.size(), requests=1)
        crossing.pay = meter.charge

    def _meter(self, crossing: Crossing) -> Meter:
        return Meter(self._control, crossing, partial(self.recorder.observed, crossing))

    def _start_again(self, crossing: Crossing) -> None:
        """End the records of an attempt that the server did not act on. The next attempt has its own."""
        crossing.error = f"{crossing.error}; sent again"
        self.recorder.finished(crossing)
        crossing.error = crossing.record = crossing.address = crossing.dialling = None
        crossing.bytes_sent = 0


def _record_overflow(recorder: Recorder, reason: str) -> None:
    advice = "Read what you ask for, or raise `limits.buffered`."
    recorder.refused(Attempt("tcp", "", None), refusal(f"a connection was closed: {reason}", advice))
