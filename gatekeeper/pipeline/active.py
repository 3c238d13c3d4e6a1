"""The crossings that are under way, for a reload, a mark or the clock to end, and for a stop to wait for.

A reload or a mark judges each of them again at once, unless that could mean parsing a body. Those are judged in
steps, so that other sandboxes go on. Their own sandbox's tasks are held meanwhile, so that none of them leaves.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.tasks import Tasks, next_turn
from gatekeeper.net.batching import current_batcher
from gatekeeper.net.fairness import CpuBudget
from gatekeeper.net.stepping import Computation
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.marking import outdated_approval
from gatekeeper.policy import marks
from gatekeeper.policy.model import Verdict, refusal
from gatekeeper.policy.revision import objection
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_DRAIN_POLL_SECONDS = 0.05
_STOP_POLL_SECONDS = 0.001
_STOP_SECONDS = 1.0  # a cancellation takes a few turns of the loop, and waits for no CPU budget
_CLOCK_SECONDS = 1.0  # between readings of the wall clock, which may jump, as it does when the host wakes


class _Review(NamedTuple):
    """Why a crossing is judged again, and what ends it if there is an objection."""

    cause: str
    end: Callable[[Crossing, Verdict], None]


class ActiveCrossings:
    """One sandbox's crossings that the rules have let go on. One with no `task` is the broker's to end."""

    def __init__(self, policy: SandboxPolicy, recorder: Recorder, sandbox_cpu: CpuBudget) -> None:
        self.requests: set[Crossing] = set()  # in progress, whether or not they have been judged
        self.to_review: dict[Crossing, _Review] = {}  # yet to be judged in steps; the first is being judged
        self._sandbox_cpu = sandbox_cpu
        self._policy = policy
        self._recorder = recorder
        self._cpu = CpuBudget()  # not the sandbox's, or it could put off the end of its tunnels by keeping busy
        self._judged: dict[Crossing, None] = {}
        self._stopping: set[Crossing] = set()  # cancelled, and yet to leave the step that they were in
        self._watcher = Tasks(essential=True)
        self._is_watching = False
        self._expired_through = time.time()  # no crossing is under way by a rule that had expired by then

    def add(self, crossing: Crossing) -> None:
        self._judged[crossing] = None
        self.watch_clock_for(crossing)

    def remove(self, crossing: Crossing) -> None:
        self._judged.pop(crossing, None)
        if self._stopping:
            self._stopping.discard(crossing)

    def watch_clock_for(self, crossing: Crossing) -> None:
        if crossing.host_rules.changes_with_time or crossing.allowed_until is not None or self._policy.vets_by_time:
            self._watch_clock()

    def review(self) -> None:
        """End those that the policy no longer allows."""
        review = _Review("the rules were reloaded", self._refuse)
        for crossing in list(self._judged):
            self._review(crossing, review)
        if self._judged:
            self._watch_clock()  # the new rules may expire

    async def review_marks(self, added: Sequence[str]) -> None:
        """End those that new marks forbid, and wait until each has stopped or is held."""
        cause = f"the sandbox was marked {marks.quoted(added)}"
        review = _Review(cause, partial(self._refuse_for_marks, cause))
        for crossing in list(self._judged):
            if crossing.task is None or (set(added) <= set(crossing.verdict.marks) and not crossing.can_send_more):
                continue  # it is the broker's, or it only waits for the reply that these marks are for
            self._review(crossing, review)
            if crossing in self._judged and (outdated := outdated_approval(crossing)):
                review.end(crossing, outdated)
        deadline = time.monotonic() + _STOP_SECONDS
        while self._stopping and time.monotonic() < deadline:
            await asyncio.sleep(_STOP_POLL_SECONDS)

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._judged and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _review(self, crossing: Crossing, review: _Review) -> None:
        if not _has_judged_body(crossing) or crossing.current_rules().barred:
            if objected := self._objection(crossing, review.cause):
                review.end(crossing, objected)
            return
        if not self.to_review:
            released = asyncio.get_running_loop().create_future()
            self._sandbox_cpu.hold_until(released)
            self._watcher.start(self._cpu.run(self._review_in_steps(released)))
        self.to_review.setdefault(crossing, review)

    async def _review_in_steps(self, released: asyncio.Future[None]) -> None:
        """If this fails, the sandbox stays held, and the process is replaced."""
        while self.to_review:
            await next_turn()
            crossing, review = next(iter(self.to_review.items()))
            rules = crossing.current_rules()
            if (objected := await self._objection_in_steps(crossing, review.cause)) and crossing in self._judged:
                review.end(crossing, objected)
            if rules is crossing.current_rules():  # or else another reload or mark came meanwhile
                del self.to_review[crossing]
        released.set_result(None)

    def _refuse(self, crossing: Crossing, verdict: Verdict) -> None:
        self._recorder.refused(crossing, verdict)
        self._stop(crossing, f"closed: {verdict.reason}")

    def _refuse_for_marks(self, cause: str, crossing: Crossing, verdict: Verdict) -> None:
        """It broke no rule, so the refusal is low."""
        reason = f"{cause}: {verdict.reason}" if verdict.rules else verdict.reason
        self._refuse(crossing, replace(verdict, reason=reason, severity="low"))

    def _watch_clock(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._watcher.start(self._follow_clock())

    async def _follow_clock(self) -> None:
        """End each crossing when its rule or its allowance expires, or a condition on `now` turns against it."""
        policy, is_needed = self._policy, True
        while is_needed:
            lapse = policy.compiled.next_lapse(self._expired_through)
            await asyncio.sleep(max(0, min(_CLOCK_SECONDS, lapse - time.time())))
            now = time.time()
            has_lapsed = policy.compiled.next_lapse(self._expired_through) <= now
            self._expired_through, doubtful = now, []
            for crossing in list(self._judged):
                rules, until = crossing.current_rules(), crossing.allowed_until
                if until is not None and until <= now:
                    reason = "the time for which its host was allowed is over"
                    self._expire(crossing, refusal(reason, "Ask again.", "low"), reason)
                elif (
                    rules.reads_time or policy.vets_by_time or (has_lapsed and rules.rules != crossing.host_rules.rules)
                ):
                    doubtful.append(crossing)
            await asyncio.create_task(self._cpu.run(self._judge_again(doubtful)))
            is_needed = any(map(self._depends_on_time, self._judged))
        self._is_watching = False

    async def _judge_again(self, crossings: list[Crossing]) -> None:
        """End those that time has turned against: tunnels first, since they are quick to judge."""
        began = time.perf_counter()
        for crossing in sorted(crossings, key=lambda crossing: crossing.content is not None):
            if time.perf_counter() - began > limits.CPU_SLICE_SECONDS:
                await next_turn()
                began = time.perf_counter()
            rules = crossing.verdict.rules
            has_expired = len(crossing.current_rules().named(rules)) < len(rules)
            cause = "a rule expired" if has_expired else "time has passed"
            if (objected := await self._objection_in_steps(crossing, cause)) and crossing in self._judged:
                self._expire(crossing, objected, "its rule expired" if has_expired else f"closed: {objected.reason}")

    def _depends_on_time(self, crossing: Crossing) -> bool:
        by_rule = crossing.host_rules.changes_with_time or crossing.current_rules().changes_with_time
        return by_rule or self._policy.vets_by_time or crossing.allowed_until is not None

    async def _objection_in_steps(self, crossing: Crossing, cause: str) -> Verdict | None:
        if crossing not in self._judged:
            return None
        if not _has_judged_body(crossing):
            return self._objection(crossing, cause)
        return await Computation(partial(self._objection, crossing, cause), crossing.input_size).run()

    def _objection(self, crossing: Crossing, cause: str) -> Verdict | None:
        if crossing.task is None or crossing.ruling is None:
            return None
        judged = crossing.host_rules, crossing.ruling, crossing.content, crossing.address
        return objection(self._policy, *judged, time.time(), cause, crossing.login)

    def _expire(self, crossing: Crossing, verdict: Verdict, error: str) -> None:
        """End a crossing by the clock. One that had been let through has broken no rule, so it is no violation."""
        self._stop(crossing, error)
        if crossing.record is None:
            self._recorder.refused(crossing, verdict)
        else:
            self._recorder.report_failure(crossing)

    def _stop(self, crossing: Crossing, error: str) -> None:
        current_batcher().send_all()  # what it has flushed cannot be called back, so that leaves before it is ended
        del self._judged[crossing]
        crossing.error, crossing.owes_record = error, False
        if crossing.task is not None:
            self._stopping.add(crossing)
            crossing.task.cancel()


def _has_judged_body(crossing: Crossing) -> bool:
    """Whether this process is to judge it again, and has kept some of its body for that."""
    content = crossing.content
    return crossing.task is not None and content is not None and bool(content.body)
