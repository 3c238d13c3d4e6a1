"""The responses that gatekeeper makes itself."""

from http import HTTPStatus

import msgspec

from gatekeeper.lanes.exchange import Exchange, Response, WholeBody
from gatekeeper.policy.model import Headers, Verdict, refusal
from gatekeeper.policy.names import INTERNAL_NAME


def json_response(status: int, content: object, headers: Headers | None = None) -> tuple[Response, bytes]:
    body = msgspec.json.encode(content) + b"\n"
    fixed = [
        (b"Content-Type", b"application/json"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
        (b"X-Content-Type-Options", b"nosniff"),
    ]
    return Response(status, HTTPStatus(status).phrase.encode(), fixed + (headers or [])), body


def not_understood(error: Exception) -> Verdict:
    return refusal(f"the request was not understood: {error}", "Send a well-formed request.")


def refusal_response(verdict: Verdict, approval: str | None, status: int = 403) -> tuple[Response, bytes]:
    content: dict[str, object] = {
        "decision": verdict.decision,
        "rule": verdict.rule,
        "reason": verdict.reason,
        "next": verdict.next or f"Do not retry. http://{INTERNAL_NAME}/ lists what this sandbox may reach.",
    }
    if approval is not None:
        content["approval"] = {"id": approval, "url": f"http://{INTERNAL_NAME}/approvals/{approval}"}
    return json_response(status, content, [(b"Gatekeeper-Decision", verdict.decision.encode())])


def failure_response(status: int, reason: str) -> tuple[Response, bytes]:
    return json_response(status, {"error": HTTPStatus(status).phrase, "reason": reason})


async def send_reply(exchange: Exchange, reply: tuple[Response, bytes]) -> None:
    """Answer, or abort if another response is already under way."""
    if exchange.responded:
        exchange.abort()
        return
    response, data = reply
    sink = exchange.respond(response, WholeBody(data))
    sink.write(data)
    sink.end([])
    await sink.flush()
