"""The responses that gatekeeper makes itself."""

import math
from http import HTTPStatus

import msgspec

from gatekeeper.http.exchange import Exchange, Response, whole_body
from gatekeeper.policy.model import Headers, Verdict, refusal
from gatekeeper.policy.names import INTERNAL_NAME

LEFT_UNREAD = refusal("the sandbox ended with more than could be read in time, so some of it has no record")

_LONGEST_PHRASE = 500


def json_response(status: int, content: object, headers: Headers | None = None) -> tuple[Response, bytes]:
    return own_response(status, b"application/json", msgspec.json.encode(content) + b"\n", headers)


def own_response(status: int, kind: bytes, body: bytes, headers: Headers | None = None) -> tuple[Response, bytes]:
    fixed = [
        (b"Content-Type", kind),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
        (b"X-Content-Type-Options", b"nosniff"),
    ]
    return Response.of(status, HTTPStatus(status).phrase.encode(), fixed + (headers or [])), body


def not_understood(error: Exception) -> Verdict:
    return refusal(f"the request was not understood: {error}", "Send a well-formed request.")


def next_step(verdict: Verdict) -> str:
    return verdict.next or f"Do not retry. http://{INTERNAL_NAME}/ lists what this sandbox may reach."


def refusal_response(
    verdict: Verdict,
    approval: str | None,
    status: int = 403,
    extra: dict[str, object] | None = None,
    *,
    is_final: bool = False,
) -> tuple[Response, bytes]:
    content: dict[str, object] = {
        "decision": verdict.decision,
        "rule": verdict.rule,
        "reason": verdict.reason,
        "next": next_step(verdict),
        **(extra or {}),
    }
    if approval is not None:
        content["approval"] = {"id": approval, "url": f"http://{INTERNAL_NAME}/approvals/{approval}"}
    if is_final:
        return json_response(status, content, [(b"Gatekeeper-Decision", b"deny"), (b"X-Should-Retry", b"false")])
    return json_response(status if verdict.retry_after is None else 429, content, refusal_headers(verdict))


def as_problem(reply: tuple[Response, bytes], phrase: str) -> tuple[Response, bytes]:
    """A JSON reply with the media type of RFC 9457, and a phrase of its own in the status line."""
    response, body = reply
    lines = response.lines.replace(b"application/json", b"application/problem+json", 1)
    return Response(response.status, phrase[:_LONGEST_PHRASE].encode("ascii", "replace"), lines), body


def refusal_headers(verdict: Verdict) -> Headers:
    headers = [(b"Gatekeeper-Decision", verdict.decision.encode())]
    if verdict.retry_after is not None and verdict.retry_after < math.inf:
        headers.append((b"Retry-After", b"%d" % math.ceil(verdict.retry_after)))
    return headers


def failure_response(status: int, reason: str, extra: dict[str, object] | None = None) -> tuple[Response, bytes]:
    return json_response(status, {"error": HTTPStatus(status).phrase, "reason": reason, **(extra or {})})


async def send_reply(exchange: Exchange, reply: tuple[Response, bytes]) -> None:
    """Answer, or abort if another response is already under way."""
    if exchange.responded:
        exchange.abort()
        return
    response, data = reply
    sink = exchange.respond(response, whole_body(data))
    sink.write(data)
    sink.end([])
    await sink.flush()
