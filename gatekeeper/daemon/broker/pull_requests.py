"""Asking a forge whether a request is about a pull request that its rule covers, before the request is sent."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.text import clipped
from gatekeeper.credentials.credential import Credential
from gatekeeper.credentials.sources.services import JSON
from gatekeeper.daemon.broker.services import USER_AGENT, whole_reply
from gatekeeper.http.exchange import size_of_head
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.pipeline.upstreams import Route
from gatekeeper.policy.model import Refused, Verdict
from gatekeeper.policy.patterns.globs import BadLabel
from gatekeeper.policy.pull_requests import Question, Subject, question_about
from gatekeeper.policy.rules.matcher import RuleMatcher


async def confirm(crossing: RequestCrossing, credential: Credential, recorder: Recorder) -> None:
    """Raise Refused if the request was allowed only by rules with `pull_requests`, and none of them covers it."""
    rules, verdict, content = crossing.host_rules, crossing.verdict, crossing.content
    # The verdict on a batch that needs approval does not name the allows that its other items matched.
    matched = rules.rules if verdict.decision == "ask" else rules.deciding(verdict)
    doubtful = [rule for rule in matched if rule.spec.pull_requests]
    if not doubtful or content is None:
        return
    sandbox, names = crossing.policy.sandbox, tuple(rule.name for rule in doubtful)
    advice = "Send one call, about a pull request from a branch that the rule lists, in that branch's own repository."
    refused = Verdict("deny", "it is about no pull request that a rule covers", names, severity="high", next=advice)
    others = [rule for rule in rules.rules if not rule.spec.pull_requests]
    without = RuleMatcher(sandbox, rules.host, rules.port, others, refused).request(content.afresh(), time.time())
    if (without.decision, without.credential) == (verdict.decision, verdict.credential):
        crossing.verdict = replace(verdict, reason=without.reason, rules=without.rules)
        return
    question = question_about(content)
    subject: Subject | None = question.read(question.path and await _ask(crossing, credential, recorder, question))
    if subject is None:
        raise Refused(refused)
    with suppress(BadLabel):
        if any(rule.covers_pull_request(*subject, sandbox.labels) for rule in doubtful):
            return
    repository, branch = (clipped(name, 200) for name in subject)
    raise Refused(replace(refused, reason=f"no rule covers a pull request from {branch} in {repository}"))


async def _ask(crossing: RequestCrossing, credential: Credential, recorder: Recorder, question: Question) -> Any:
    """The JSON of the forge's answer, or None if it knows no such thing. The question is a crossing of its own."""
    method, headers = "GET", [USER_AGENT]
    if question.body:
        method, headers = "POST", [*headers, JSON, (b"Content-Length", b"%d" % len(question.body))]
    request = replace(crossing.request, method=method, target=question.path or "", headers=headers)
    placeholder = crossing.policy.placeholders.of_credential.get(credential.name, "")
    injection = await credential.for_sandbox(crossing.policy.sandbox.labels).injection(request, placeholder)
    sent = injection.apply(request, None).request
    attempt = Attempt("http", request.host, request.port, method, request.path, request.scheme)
    call = await crossing.pool.open(Route(sent, http2=False, forwarded=False, key=None), crossing)
    attempt.address, crossing.dialling = call.address, None
    try:
        reason = f"gatekeeper asks which pull request is meant, for rule '{crossing.verdict.rule}'"
        await recorder.allowed(attempt, replace(crossing.verdict, reason=reason))
        attempt.bytes_sent = size_of_head(request) + len(question.body)
        async with asyncio.timeout(limits.SERVICE_SECONDS):
            attempt.status, data = await whole_reply(call, sent, question.body)
        attempt.bytes_received = len(data)
        if attempt.status not in (200, 404):
            raise UpstreamFailed(f"it answered {attempt.status}")
        return msgspec.json.decode(data) if attempt.status == 200 else None
    except (UpstreamFailed, TimeoutError, ValueError, RecursionError) as error:
        cause = error if isinstance(error, UpstreamFailed) else "it gave no JSON in time"
        attempt.error = f"the forge did not say which pull request is meant: {cause}"
        raise UpstreamFailed(attempt.error) from None
    finally:
        call.release(complete=False)
        recorder.finished(attempt)
