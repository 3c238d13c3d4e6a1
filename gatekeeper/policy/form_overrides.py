"""The verdict on a method that a form's `_method` field names.

A form may be of any size, so it is searched as it streams. Each piece is searched before it is passed on, and so a
server never gets the whole of a body whose override is refused.
"""

import time

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.text import clipped
from gatekeeper.policy.content import Content
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.inspectors.method_field import FormOverrides, is_form
from gatekeeper.policy.model import Refused, Request, Verdict, refusal

SMALL_FORM_BYTES = 64 * limits.KIB  # one that states such a length is searched before anything is sent


def may_override(host_rules: HostRules, request: Request) -> bool:
    """Whether the request's body could name a method that the host's rules would judge."""
    return request.method == "POST" and "request.method" in host_rules.matcher.reads and is_form(request)


def is_small_form(request: Request) -> bool:
    length = stated_length(request)
    return request.media_type == "application/x-www-form-urlencoded" and 0 < length <= SMALL_FORM_BYTES


def check_kept(
    host_rules: HostRules, content: Content, verdict: Verdict, body: bytes, now: float | None = None
) -> None:
    """Judge the override in a body of which no more will be read. Raises Refused."""
    for data in filter(None, (body, content.unpacked)):
        for method in FormOverrides(content.request).feed(data, is_last=True):
            check_override(host_rules, content, verdict, method, now)


def check_override(
    host_rules: HostRules, content: Content, verdict: Verdict, method: str, now: float | None = None
) -> None:
    """Judge a method that a form names as one in a header is judged. Raises Refused."""
    request, overridden = content.request, content.afresh()
    header = b"x-http-method-override", method.encode("latin-1", "replace")
    overridden.request = replace(request, headers=[*request.headers, header])
    try:
        other = host_rules.judge_request(overridden, time.time() if now is None else now)
    except BodyNeeded:
        other = refusal("a rule for that method reads the body")
    cause = f"its form makes it a {clipped(method, 40)}"
    if other.decision == "deny":
        raise Refused(replace(other, reason=f"{cause}: {other.reason}"))
    if other.credential != verdict.credential or not set(other.budgets) <= set(verdict.budgets):
        raise Refused(refusal(f"{cause}, which has another credential or budget", "Use the method itself."))
    if not set(other.marks) <= set(verdict.marks):
        raise Refused(refusal(f"{cause}, which would mark the sandbox", "Use the method itself."))


def stated_length(request: Request) -> int:
    """The request's Content-Length, or 0 if it has none."""
    return sum(map(int, request.values_of(b"content-length")))
