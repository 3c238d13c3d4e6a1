"""The pipeline's approval step: asking control for a crossing's grants, and holding its client meanwhile."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import cast

from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.text import span
from gatekeeper.ipc.body_transfer import offered
from gatekeeper.ipc.messages.traffic import Answer, ApprovalStatus, Ask, GetApproval
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.pipeline.control_calls import LimitedCalls, Withdrawn
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.pipeline.upload import Need
from gatekeeper.policy.approval import BodyKind, State
from gatekeeper.policy.inspectors import without_encoding
from gatekeeper.policy.model import Refused, Verdict
from gatekeeper.policy.unpacking import repacked

_POLL_SECONDS = 5.0  # in case word of a change was lost
_INLINE_BYTES = 64 * limits.KIB  # of a body; they fit in a message beside the largest head


type ReadyCheck = Callable[[], Awaitable[None]]


class ApprovalClient:
    """Asks about one sandbox's approvals."""

    def __init__(self, control: LimitedCalls, sandbox: str, recorder: Recorder) -> None:
        self._control = control
        self._sandbox = sandbox
        self._recorder = recorder
        self._change = asyncio.Event()

    def changed(self) -> None:
        """Wake all that wait for a decision."""
        self._change.set()
        self._change = asyncio.Event()

    async def ask(self, crossing: Crossing, check_ready: ReadyCheck) -> Verdict:
        """Spend the crossing's grants and give its `allow`, or raise Refused.

        `check_ready` raises if the crossing could not go out now, so that no grant is wasted.
        """
        await check_ready()
        ask = Ask(self._sandbox, crossing.host, crossing.host_rules.port, crossing.verdict.rules)
        if isinstance(crossing, RequestCrossing):
            return await self._ask_for_request(ask, crossing, check_ready)
        if crossing.login is not None:
            ask = replace(ask, credential=crossing.verdict.credential, login=crossing.login)
        return _outcome(await self._ask_and_hold(ask, memoryview(b""), crossing, check_ready), crossing)

    async def _ask_for_request(self, ask: Ask, crossing: RequestCrossing, check_ready: ReadyCheck) -> Verdict:
        """Send control the request with its body, and take on the headers and body that the approver saw."""
        request, upload, verdict = crossing.outgoing, crossing.upload, crossing.verdict
        credential = verdict.credential or crossing.token_credential
        ask = replace(ask, credential=credential, request=request, grants=crossing.exchange.head.grants)
        rules = crossing.host_rules.deciding(verdict)
        parts = frozenset[str]().union(*(rule.body_parts for rule in rules))
        covered = await crossing.in_steps(partial(upload.content.covered, parts)) if upload.content and parts else None
        most = crossing.policy.compiled.config.approvals.max_body
        need = Need("needs approval", most, "Send less, or raise `approvals.max_body`.", verdict.rules)
        if all(rule.spec.allow_for for rule in rules):
            answer = await self._control.call(replace(ask, standing_only=True), Answer)
            if answer.state == "pending" and answer.approvals and covered is None:  # it may be one that was denied
                await upload.keep(most + 1, need)
                if len(upload.kept) > most:
                    large = replace(ask, standing_only=True, is_too_large=True)
                    answer = await self._control.call(large, Answer)
            if answer.state == "granted":  # whatever its body is, so that may stream
                return _outcome(answer, crossing)

        length, has_rest = (covered.length, covered.has_rest) if covered else (None, False)
        if not has_rest:
            limit = most if length is None else max(most, limits.GIT_COMMAND_BYTES)
            await upload.keep_whole(need._replace(limit=limit))
            if upload.kept:  # only now is the size of a body in chunks known
                await check_ready()
        # A grant for a push or an MCP call binds what the body says, however that was packed.
        unpacked = upload.content.unpacked if upload.content and covered else None
        content = upload.kept if unpacked is None else unpacked
        body = memoryview(content if length is None else content[:length])
        ask = replace(ask, body_kind=cast(BodyKind, covered.kind) if covered else "bytes")
        if unpacked is not None:
            ask = replace(ask, request=without_encoding(request))
        answer = await self._ask_and_hold(ask, body, crossing, check_ready)
        verdict = _outcome(answer, crossing)
        headers = request.headers if answer.headers is None else answer.headers
        if answer.body is not None:  # nothing may follow the commands of a push that only deletes
            before = len(upload.kept)
            approved = answer.body.read_all() + (content[len(body) :] if has_rest else b"")
            if unpacked is not None:
                approved = repacked(request, bytes(upload.kept), unpacked, approved)
                headers = headers + [header for header in request.headers if header[0].lower() == b"content-encoding"]
            upload.kept = bytearray(approved)
            headers = headers + [
                (b"content-length", b"%d" % (int(value) + len(upload.kept) - before))
                for name, value in request.headers
                if name.lower() == b"content-length"
            ]
        crossing.outgoing = replace(request, headers=headers)
        return verdict

    async def status(self, approval: str, seconds: float, has_left: Callable[[], bool]) -> ApprovalStatus:
        """Give an approval's status once it is no longer pending, or the time is up, or the client has left."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while True:
            change = self._change
            status = await self._control.call(GetApproval(self._sandbox, approval), ApprovalStatus)
            if status.state != "pending" or clock() >= deadline or has_left():
                return status
            with suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), min(deadline - clock() + 0.01, _POLL_SECONDS))

    async def _ask_and_hold(self, ask: Ask, body: memoryview, crossing: Crossing, check_ready: ReadyCheck) -> Answer:
        verdict = crossing.verdict
        answer = await self._call(ask, body)
        clock, hold = asyncio.get_running_loop().time, crossing.policy.hold(ask.host, ask.port, verdict)
        deadline = clock() + hold
        while answer.state == "pending" and clock() < deadline:
            crossing.approval = answer.approvals[0]
            reason = f"waits up to {span(hold)} for approval under rule '{answer.rule}'"
            self._recorder.refused(crossing, Verdict("ask", reason, (answer.rule,), verdict.credential))
            state = await self._decision(crossing.approval, deadline, crossing.has_left)
            # A client that has given up will try again, and needs its grant then.
            if state not in ("approved", "used", "denied", "cancelled") or crossing.has_left():
                break
            await check_ready()
            try:
                answer = await self._call(ask, body, crossing.has_left)
            except Withdrawn:
                break
        return answer

    async def _call(self, ask: Ask, body: memoryview, has_left: Callable[[], bool] | None = None) -> Answer:
        ask = replace(ask, body=bytes(body[:_INLINE_BYTES]))
        if len(body) <= _INLINE_BYTES:
            return await self._control.call(ask, Answer, has_left)
        with offered(body[_INLINE_BYTES:]) as rest:
            ask = replace(ask, rest=rest, rest_bytes=len(body) - _INLINE_BYTES)
            return await self._control.call(ask, Answer, has_left)

    async def _decision(self, approval: str, deadline: float, has_left: Callable[[], bool]) -> State | None:
        clock = asyncio.get_running_loop().time
        while clock() < deadline:
            try:
                return (await self.status(approval, deadline - clock(), has_left)).state
            except CallFailed:  # control is being replaced
                await asyncio.sleep(1)
        return "pending"


def _outcome(answer: Answer, crossing: Crossing) -> Verdict:
    verdict = crossing.verdict
    crossing.approval = ",".join(answer.approvals)
    crossing.approver = ",".join(answer.approvers) or None
    if answer.state == "granted":
        crossing.allowed_until = answer.until
        return replace(verdict, decision="allow", reason=f"approved by {crossing.approver}")
    if answer.state == "denied":
        reason = f"denied by {crossing.approver}" + (f": {answer.reason}" if answer.reason else "")
        raise Refused(Verdict("deny", reason, (answer.rule,), severity="high", next="Do not retry."))
    again = "connect again" if crossing.login else "send exactly the same again"
    advice = f"Wait for a person to approve {crossing.approval}, then {again}, once."
    reason = f"needs approval under rule '{answer.rule}'"
    raise Refused(Verdict("ask", reason, (answer.rule,), verdict.credential, next=advice))
