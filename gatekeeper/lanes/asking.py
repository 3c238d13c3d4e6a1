"""The lanes' side of an approval."""

import asyncio
import hashlib

from msgspec.structs import replace

from gatekeeper import limits
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.lanes.exchange import Exchange
from gatekeeper.lanes.transfer import CONTINUE
from gatekeeper.policy.model import Refused, Request, Verdict, refusal
from gatekeeper.records.recorder import Crossing

_UNENDING = refusal(
    f"a body that needs approval must end within {limits.ASKED_BODY_SECONDS:g} seconds, "
    f"and may not pause for {limits.ASKED_BODY_PAUSE_SECONDS:g}",
    "Send the whole body at once. A streaming call cannot be approved; it needs a rule that allows it.",
)


class Asker:
    def __init__(self, control: Peer, sandbox: str, max_body: int) -> None:
        self._control = control
        self._sandbox = sandbox
        self._max_body = max_body
        self._spooled = 0

    async def for_connection(self, verdict: Verdict, crossing: Crossing, port: int) -> Verdict:
        """Spend the grants for a raw connection, or raise Refused."""
        return await self._ask(messages.Ask(self._sandbox, crossing.host, port, verdict.rules), verdict, crossing)

    async def for_request(
        self, exchange: Exchange, request: Request, verdict: Verdict, crossing: Crossing
    ) -> tuple[Verdict, bytes]:
        """Spend the grants for a request and give its body, or raise Refused."""
        body = bytearray()
        try:
            await self._spool(exchange, body, verdict)
            ask = messages.Ask(
                self._sandbox,
                request.host,
                request.port,
                verdict.rules,
                verdict.credential,
                request,
                body_digest=hashlib.sha256(body).hexdigest(),
                body_bytes=len(body),
                body_preview=bytes(body[: limits.PREVIEW_BYTES]),
                grants=exchange.head.grants,
            )
            return await self._ask(ask, verdict, crossing), bytes(body)
        finally:
            self._spooled -= len(body)

    async def _spool(self, exchange: Exchange, spool: bytearray, verdict: Verdict) -> None:
        reason = f"a body that needs approval may be at most {self._max_body} bytes"
        too_large = replace(refusal(reason, "Send less, or raise `approvals.max_body`."), rules=verdict.rules)
        body, head = exchange.body, exchange.head
        if any(name.lower() == b"content-length" and int(value) > self._max_body for name, value in head.headers):
            raise Refused(too_large)
        if head.expects_continue and not body.done:
            await exchange.send_interim(CONTINUE)
        clock = asyncio.get_running_loop().time
        deadline = clock() + limits.ASKED_BODY_SECONDS
        while True:
            data = body.take()
            spool += data
            self._spooled += len(data)
            if len(spool) > self._max_body:
                raise Refused(too_large)
            if self._spooled > limits.SPOOLED_BYTES:
                raise Refused(refusal("too many bodies that need approval are arriving at once", "Send fewer."))
            if body.done:
                return
            try:
                async with asyncio.timeout_at(min(deadline, clock() + limits.ASKED_BODY_PAUSE_SECONDS)):
                    await body.wait()
            except TimeoutError:
                raise Refused(replace(_UNENDING, rules=verdict.rules)) from None

    async def _ask(self, ask: messages.Ask, verdict: Verdict, crossing: Crossing) -> Verdict:
        answer = await self._control.call(ask, messages.Answer)
        crossing.approval = ",".join(answer.approvals)
        crossing.approver = ",".join(answer.approvers) or None
        if answer.state == "granted":
            return replace(verdict, decision="allow", reason=f"approved by {crossing.approver}")
        if answer.state == "denied":
            reason = f"denied by {crossing.approver}" + (f": {answer.reason}" if answer.reason else "")
            raise Refused(Verdict("deny", reason, (answer.rule,), severity="high", next="Do not retry."))
        raise Refused(
            Verdict(
                "ask",
                f"needs approval under rule '{answer.rule}'",
                (answer.rule,),
                verdict.credential,
                next=f"Wait for a person to approve {crossing.approval}, then send exactly the same again, once.",
            )
        )
