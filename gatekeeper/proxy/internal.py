"""http://gatekeeper.internal/, where an agent learns what it may reach and why it was refused."""

import msgspec

from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.lanes.exchange import Response
from gatekeeper.lanes.replies import failure_response, json_response
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Request
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.policy.rules import Rule


async def answer(request: Request, judge: Judge, control: Peer) -> tuple[Response, bytes]:
    if request.method not in ("GET", "HEAD"):
        return failure_response(405, f"{INTERNAL_NAME} can only be read")
    sandbox = judge.sandbox.id
    match request.path.strip("/").split("/"):
        case [""]:
            return json_response(200, _overview(judge))
        case ["denials"]:
            reply = await control.call(messages.GetDenials(sandbox), messages.Denials)
            return json_response(200, {"denials": msgspec.Raw(reply.denials.read_all())})
        case ["approvals", approval] if len(approval) <= 64:
            status = await control.call(messages.GetApproval(sandbox, approval), messages.ApprovalStatus)
            if status.state is not None:
                known = {
                    "id": approval,
                    "state": status.state,
                    "grant": status.grant,
                    "reason": status.reason,
                }
                return json_response(200, {name: value for name, value in known.items() if value is not None})
    return failure_response(404, "the pages are /, /denials, and /approvals/ID for this sandbox's own approvals")


def _overview(judge: Judge) -> dict[str, object]:
    return {
        "sandbox": judge.sandbox,
        "default": judge.policy.config.default,
        "rules": [_describe(rule) for rule in judge.rules()],
        "denials": f"http://{INTERNAL_NAME}/denials",
        "help": "A deny beats an ask, which beats an allow. Credentials are added for you. After an ask is "
        "approved, send exactly the same request again.",
    }


def _describe(rule: Rule) -> dict[str, object]:
    spec = rule.spec
    described = {
        "name": spec.name,
        "action": spec.action,
        "hosts": spec.hosts,
        "ports": rule.ports,
        "protocol": "tcp" if rule.raw else None,
        "methods": spec.methods,
        "when": spec.when,
        "credential": spec.credential,
        "websocket": spec.websocket,
    }
    return {name: value for name, value in described.items() if value}
