"""Finding the verdict on what a sandbox gave up, or what ended with it, before one had been recorded.

Such a crossing is judged like any other, and is never sent. Control checks its host's addresses and its grants, since
either can make it critical. Its task stays until that is done, and so goes on counting against the sandbox's limits
on connections and streams.
"""

import asyncio
import math
import time
from contextlib import suppress

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, GatekeeperError, UpstreamFailed
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import Answer, Ask, Spend, Spent, VetHost
from gatekeeper.ipc.wire import Done
from gatekeeper.net.fairness import input_timeout
from gatekeeper.net.quotas import Quotas, RateLimiter
from gatekeeper.net.stepping import Overdue
from gatekeeper.pipeline.control_calls import LimitedCalls
from gatekeeper.pipeline.crossing import ABANDONED, Crossing
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy import form_overrides
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.model import Refused, Verdict

BODY_SECONDS = 5.0  # for what was sent of a body to be read, if its connection is still open
CHECK_SECONDS = 3.0  # for control to check one; once their sandbox has ended, for all that are left


class AbandonedCrossings:
    """Judges one sandbox's abandoned crossings."""

    def __init__(self, control: Peer, quotas: Quotas) -> None:
        self._control = LimitedCalls(control)
        self._quotas = quotas
        self._rate = RateLimiter()
        self._checks_end = math.inf

    async def verdict_on(self, crossing: Crossing) -> Verdict:
        """The verdict that the crossing had or would have had, or the refusal that it would have met in control."""
        verdict = crossing.verdict
        try:
            if crossing.ruling is None:
                verdict = await self._judge(crossing)
            elif isinstance(crossing, RequestCrossing):
                await self._check_form_again(crossing)
        except Refused as refused:
            return refused.verdict
        try:
            await self._check_in_control(crossing, verdict)
        except Refused as refused:
            if refused.address is not None or refused.verdict.severity == "critical":
                verdict, crossing.address = refused.verdict, refused.address
        return replace(verdict, reason=f"{verdict.reason}, but {ABANDONED}") if verdict.decision == "ask" else verdict

    async def _judge(self, crossing: Crossing) -> Verdict:
        # A cut makes every refusal low, which must not go for what was sent before it.
        barred_on_arrival, crossing.host_rules = crossing.host_rules.barred, crossing.rules_before_cut()
        crossing.identify()
        if not isinstance(crossing, RequestCrossing):
            verdict = crossing.judge()
        else:
            try:
                verdict = await self._judge_request(crossing)
            except Overdue as error:
                verdict = crossing.host_rules.refusal_unread(crossing.request, str(error))
        if verdict.decision != "deny" and crossing.policy.is_cut and barred_on_arrival:
            return barred_on_arrival
        # Giving up must not be a way to have records written without bound. The recorder merges a flood of refusals.
        if verdict.decision == "allow" and (early := crossing.due - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(early, self._rate.delay(limits.REFUSAL_RECORDS_PER_SECOND))):
                    await self._quotas.ended.wait()
        return verdict

    async def _judge_request(self, crossing: RequestCrossing) -> Verdict:
        content = crossing.upload.content_of(crossing.request)
        while True:
            if self._quotas.is_overdue:
                raise Overdue
            try:
                verdict = await crossing.in_steps(crossing.judge)
                break
            except BodyNeeded as needed:
                if not await self._read_body(crossing, needed):
                    content.body, content.problem = crossing.upload.kept, f"{ABANDONED}, before its body was whole"
        if verdict.decision != "deny" and crossing.may_override_method:
            if content.problem is None:
                await self._read_body(crossing, BodyNeeded(whole=True), form_overrides.SMALL_FORM_BYTES)
            await crossing.check_kept_form(verdict)
        return verdict

    async def _check_form_again(self, crossing: RequestCrossing) -> None:
        """The check of a form comes after the ruling, and so may have been cut short. Raises Refused."""
        if crossing.may_override_method and crossing.upload.kept and not crossing.is_form_checked():
            with suppress(Overdue):
                await crossing.check_kept_form(crossing.verdict)

    async def _read_body(self, crossing: RequestCrossing, needed: BodyNeeded, limit: int | None = None) -> bool:
        """Read what was sent of a body. Gives False if the rest will never come."""
        try:
            async with input_timeout(BODY_SECONDS):
                await crossing.read_body(needed, limit)
        except (ClientFailed, TimeoutError):
            return False
        return True

    async def _pay_for_name(self, crossing: Crossing, verdict: Verdict) -> None:
        """Charge a look-up to the rules' budgets, where those alone bound what names can carry out. Raises Refused."""
        if verdict.budgets and crossing.pay is None and crossing.policy.reaches_any_host():
            where = crossing.policy.sandbox.id, crossing.host, crossing.host_rules.port, verdict.budgets
            await self._control.call(Spend(*where, requests=1, size=len(crossing.host)), Spent)

    async def _check_in_control(self, crossing: Crossing, verdict: Verdict) -> None:
        """Raise Refused if control would have. Nothing is connected to, and no approval is asked for or spent."""
        if self._quotas.ended.is_set():
            self._checks_end = min(self._checks_end, time.monotonic() + CHECK_SECONDS)
        seconds = min(CHECK_SECONDS, self._checks_end - time.monotonic())
        if seconds <= 0:
            return
        where = crossing.policy.sandbox.id, crossing.host, crossing.host_rules.port, verdict.rules
        with suppress(GatekeeperError, UpstreamFailed, TimeoutError):  # then the rules' verdict stands
            async with asyncio.timeout(seconds):
                if verdict.decision == "allow" and not crossing.approver:
                    await self._pay_for_name(crossing, verdict)
                    await self._control.call(VetHost(*where), Done)
                elif verdict.decision == "ask" and isinstance(crossing, RequestCrossing):
                    request, grants = replace(crossing.request, headers=[]), crossing.exchange.head.grants
                    if grants:
                        await self._control.call(
                            Ask(*where, request=request, grants=grants, standing_only=True), Answer
                        )
