"""http://gatekeeper.internal/, where an agent learns what it may reach and why it was refused."""

import re
from collections.abc import Callable
from typing import TypeGuard
from urllib.parse import parse_qsl

import msgspec

from gatekeeper.core import limits
from gatekeeper.http.exchange import Response
from gatekeeper.http.replies import failure_response, json_response, send_reply
from gatekeeper.ipc.messages.commands import Listing
from gatekeeper.ipc.messages.traffic import GetDenials
from gatekeeper.pipeline.approval import ApprovalClient
from gatekeeper.pipeline.control_calls import LimitedCalls
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy import values
from gatekeeper.policy.model import Request
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class InternalPages:
    """Answers one sandbox's requests for the internal host."""

    def __init__(self, policy: SandboxPolicy, control: LimitedCalls, approvals: ApprovalClient) -> None:
        self._policy = policy
        self._control = control
        self._approvals = approvals

    def takes(self, crossing: Crossing) -> TypeGuard[RequestCrossing]:
        return crossing.host == INTERNAL_NAME and isinstance(crossing, RequestCrossing)

    async def serve(self, crossing: RequestCrossing) -> None:
        await send_reply(crossing.exchange, await self.answer(crossing.request, crossing.has_left))

    async def answer(self, request: Request, has_left: Callable[[], bool]) -> tuple[Response, bytes]:
        if request.method not in ("GET", "HEAD"):
            return failure_response(405, f"{INTERNAL_NAME} can only be read")
        match request.path.strip("/").split("/"):
            case [""]:
                return json_response(200, _overview(self._policy))
            case ["denials"]:
                reply = await self._control.call(GetDenials(self._policy.sandbox.id), Listing)
                return json_response(200, {"denials": msgspec.Raw(reply.rows.read_all())})
            case ["approvals", approval] if len(approval) <= 64:
                try:
                    seconds = _wait(request)
                except ValueError:
                    return failure_response(400, "`wait` must be a number of seconds, or a time such as 2m")
                status = await self._approvals.status(approval, seconds, has_left)
                if status.state is not None:
                    known = {"id": approval, **msgspec.structs.asdict(status)}
                    return json_response(200, {name: value for name, value in known.items() if value is not None})
        return failure_response(404, "the pages are /, /denials, and /approvals/ID for this sandbox's own approvals")


def _wait(request: Request) -> float:
    text = dict(parse_qsl(request.target.partition("?")[2])).get("wait", "0")
    seconds = float(text) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) else values.duration(text)
    return min(seconds, limits.LONGEST_POLL_SECONDS)


def _overview(policy: SandboxPolicy) -> dict[str, object]:
    return {
        "sandbox": policy.sandbox,
        "default": policy.compiled.config.default,
        "rules": [_describe(rule) for rule in policy.rules()],
        "denials": f"http://{INTERNAL_NAME}/denials",
        "help": "A deny beats an ask, which beats an allow. Credentials are added for you. After an ask is "
        "approved, send exactly the same request again. /approvals/ID?wait=60 waits for the decision.",
    }


def _describe(rule: Rule) -> dict[str, object]:
    spec = rule.spec
    described = {
        "name": spec.name,
        "action": spec.action,
        "hosts": spec.hosts,
        "ports": rule.ports,
        "protocol": spec.protocol if rule.raw or rule.is_postgres else None,
        "role": spec.role,
        "methods": spec.methods,
        "paths": spec.paths,
        "git": spec.git,
        "when": spec.when,
        "packages": spec.packages if spec.packages and spec.packages.restricts else None,
        "budget": spec.budget,
        "expires": spec.expires,
        "credential": spec.credential,
        "marks": spec.marks,
        "websocket": spec.websocket,
    }
    return {name: value for name, value in described.items() if value}
