"""What a grant is bound to in a request, and what is sent when the request is tried again.

A retry may differ from the request that was shown in a few places, such as a request id. What is sent is always the
request that was shown. It takes from the retry only short values that have the shape of their kind.
"""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress

import msgspec

from gatekeeper.policy.inspectors import Covered, Unreadable, mcp, strict_json
from gatekeeper.policy.inspectors.registry import INSPECTORS
from gatekeeper.policy.model import Headers, Request

_ID = mcp.ID_SHAPE
_HTTP_DATE = (
    rb"(Mon|Tue|Wed|Thu|Fri|Sat|Sun), \d\d (Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) \d{4} \d\d:\d\d:\d\d GMT"
)
_AMZ_DATE = rb"\d{8}T\d{6}Z"
_OTHER_HEADER = re.compile(b"%b|%b" % (_ID, _HTTP_DATE))
# A header with None is free text, so the value that was shown is always sent.
_HEADER_SHAPES = {
    name: shape and re.compile(shape)
    for name, shape in {
        b"amz-sdk-invocation-id": rb"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        b"amz-sdk-request": rb"(ttl=%b; ?)?attempt=\d{1,3}(; ?max=\d{1,3})?" % _AMZ_DATE,
        b"baggage": None,
        b"date": _HTTP_DATE,
        b"kubectl-session": rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        b"mcp-session-id": rb"[A-Za-z0-9_.:+/=-]{1,128}",  # the server chooses it, and no earlier one will do
        b"sec-websocket-key": rb"[A-Za-z0-9+/]{22}==",
        b"sentry-trace": rb"[0-9a-f]{32}-[0-9a-f]{16}(-[01])?",
        b"traceparent": mcp.TRACEPARENT_SHAPE,
        b"tracestate": None,
        b"x-amz-date": _AMZ_DATE,
        b"x-amzn-trace-id": rb"Root=1-[0-9a-f]{8}-[0-9a-f]{24}(;Parent=[0-9a-f]{16})?(;Sampled=[01])?",
        b"x-codex-turn-metadata": None,
        b"x-stainless-retry-count": rb"\d{1,3}",
    }.items()
}

_MCP_CALL = re.compile(rb'"(?:tools|resources|prompts)\\?/')


def is_mcp_call(request: Request, body: bytes) -> bool:
    """Whether a body uses an MCP server's tools, resources or prompts, whatever the rules make of it."""
    if not _MCP_CALL.search(body):
        return False
    with suppress(Unreadable, msgspec.DecodeError, UnicodeError):
        messages = mcp.messages(request, strict_json.parse(strict_json.text_of(request, body)))
        mcp.digest(body)
        return all(message.method.startswith(("tools/", "resources/", "prompts/")) for message in messages)
    return False


def covered_body(kind: str, request: Request, body: bytes) -> Covered:
    """What a grant binds of a body, read by the inspector that `kind` names, if any. Raises Unreadable."""
    covered = INSPECTORS[kind]().covered(request, body) if kind in INSPECTORS else None
    return covered or Covered(hashlib.sha256(body).hexdigest(), body)


def headers_to_send(shown: Headers, retry: Headers, ignored: Collection[str]) -> Headers:
    """The headers that were shown, in their order and spelling. Of each ignored name, one may take a new value."""
    fresh = {}
    for name, value in reversed(retry):
        shape = _HEADER_SHAPES.get(name.lower(), _OTHER_HEADER)
        if name.lower().decode("latin-1") in ignored and shape and shape.fullmatch(value):
            fresh[name.lower()] = value
    return [(name, fresh.pop(name.lower(), value)) for name, value in shown]


def body_to_send(kind: str, shown: bytes, retry: bytes) -> bytes:
    """The body that leaves when a retry has the same digest as the body that was approved."""
    return INSPECTORS[kind]().to_send(shown, retry) if kind in INSPECTORS else shown
