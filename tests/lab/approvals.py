"""Reading what gatekeeper says about approvals."""

from tests.lab.waiting import eventually


def held(reply) -> str:
    """The id of the approval that a reply asks for."""
    assert (reply.status, reply.headers["Gatekeeper-Decision"]) == (403, "ask"), reply.body
    return reply.json["approval"]["id"]


def refused(reply) -> bool:
    return (reply.status, reply.headers["Gatekeeper-Decision"]) == (403, "deny")


def page(box, approval):
    return box.get(f"http://gatekeeper.internal/approvals/{approval}")


def states(gatekeeper):
    return {approval["id"]: approval["state"] for approval in gatekeeper.approvals()}


def next_pending(gatekeeper) -> str:
    """Waits until exactly one approval is pending."""
    [approval] = eventually(lambda: [found for found, state in states(gatekeeper).items() if state == "pending"])
    return approval
