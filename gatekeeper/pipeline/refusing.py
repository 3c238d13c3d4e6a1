"""The I/O of refusing a request in its protocol's own form, which the inspectors choose."""

import asyncio
from contextlib import suppress
from functools import partial

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed
from gatekeeper.core.text import printable
from gatekeeper.http import replies
from gatekeeper.http.exchange import Exchange, Response
from gatekeeper.net.stepping import Computation
from gatekeeper.pipeline.upload import Upload
from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import BodyNeeded, Refusal
from gatekeeper.policy.model import Verdict

_SPENT = 400  # the only status after which all the agents' clients give up
_BRIEF_SECONDS = 62  # a budget for a minute refills within this


def status_of(verdict: Verdict, content: Content) -> int:
    if verdict.retry_after is None:
        return 403
    return _SPENT if verdict.retry_after > _BRIEF_SECONDS and content.is_inspected and content.model.call else 429


async def refusal_for(
    exchange: Exchange, upload: Upload, verdict: Verdict, approval: str | None
) -> tuple[Response, bytes]:
    """The response to a refused request, after reading as much of its body as that takes."""
    if (content := upload.content) is None or exchange.responded:
        return replies.refusal_response(verdict, approval)
    reason = f"gatekeeper: {verdict.reason}" + (f" (approval {approval})" if verdict.decision == "ask" else "")
    refusal = Refusal()
    content.forget_parsed()
    with suppress(ClientFailed, TimeoutError):
        while True:
            try:
                find = partial(content.refusal, printable(reason), printable(replies.next_step(verdict)))
                refusal = await Computation(find, 0).run() if content.body else find()
                break
            except BodyNeeded as needed:
                await upload.supply(content, needed, limits.GIT_COMMAND_BYTES)
        if refusal.after_upload:
            async with asyncio.timeout(limits.REFUSED_PUSH_SECONDS):
                exchange.body.take()
                while not exchange.body.done:
                    await exchange.body.wait()
                    exchange.body.take()
    if refusal.media_type is None and status_of(verdict, content) == _SPENT:
        return replies.refusal_response(verdict, approval, _SPENT, dict(refusal.members), is_final=True)
    if refusal.media_type is None:
        reply = replies.refusal_response(verdict, approval, extra=dict(refusal.members))
        return reply if refusal.problem is None else replies.as_problem(reply, refusal.problem)
    status = refusal.status or (403 if verdict.retry_after is None else 429)
    return replies.own_response(status, refusal.media_type, refusal.body, replies.refusal_headers(verdict))
