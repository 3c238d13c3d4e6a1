from typing import Any

import click

from gatekeeper import limits
from gatekeeper.cli.options import json_option, print_json, state_option
from gatekeeper.control.approval import Approval
from gatekeeper.control.listing import as_shown, read_approvals, timestamp
from gatekeeper.errors import GatekeeperError, UsageError
from gatekeeper.ipc import messages
from gatekeeper.ipc.client import Client
from gatekeeper.policy.names import join_authority
from gatekeeper.state import StateDir
from gatekeeper.text import clipped, printable

_MAX_REASON = 1000


@click.group()
def approvals() -> None:
    """See and decide the requests that need a person."""


@approvals.command("list")
@json_option
@state_option
def list_approvals(as_json: bool, state: StateDir) -> None:
    """List the approvals of every run in the state directory, oldest first."""
    found = [as_shown(approval) for approval in read_approvals(state)]
    if as_json:
        print_json(found)
        return
    for shown in found:
        line = f"{shown['id']}  {shown['state']:<9}  {shown['created']}  {shown['principal']}  {shown['rule']}"
        click.echo(printable(f"{line}  {clipped(_request_line(shown), 200)}"))
    if not found:
        click.echo("No approvals have been asked for.")


@approvals.command()
@click.argument("approval_id", metavar="ID")
@json_option
@state_option
def show(approval_id: str, as_json: bool, state: StateDir) -> None:
    """Show exactly what an approval would let through."""
    shown = as_shown(_find(state, approval_id))
    if as_json:
        print_json(shown)
        return
    shown["labels"] = ", ".join(f"{key}={value}" for key, value in shown["labels"].items())
    names = [
        "id",
        "state",
        "rule",
        "credential",
        "sandbox",
        "user",
        "principal",
        "labels",
        "created",
        "expires",
        "approver",
        "reason",
    ]
    lines = [f"{name:<11}{shown[name]}" for name in names if shown[name]]
    # Every line of the sandbox's text is marked, so that none can pass for one of the lines above.
    lines += ["", f"| {_request_line(shown)}", *(f"| {name}: {value}" for name, value in shown["headers"])]
    if shown["body_bytes"]:
        lines += ["|", *(f"| {line}" for line in shown["body_preview"].split("\n")), ""]
        cut = f", cut here after {limits.PREVIEW_BYTES}" if shown["body_bytes"] > limits.PREVIEW_BYTES else ""
        lines.append(f"The body has {shown['body_bytes']} bytes{cut}; SHA-256 {shown['body_sha256']}")
    click.echo("\n".join(map(printable, lines)))


@approvals.command()
@click.argument("approval_id", metavar="ID")
@json_option
@state_option
def approve(approval_id: str, as_json: bool, state: StateDir) -> None:
    """Let the same request from the same sandbox through, once."""
    decided = _decide(state, messages.Decide(approval_id, approve=True))
    expires = timestamp(decided.expires)
    if as_json:
        print_json({"id": approval_id, "state": "approved", "grant": decided.grant, "expires": expires})
    else:
        click.echo(f"approved {approval_id}: the same request passes once, until {expires}")


@approvals.command()
@click.argument("approval_id", metavar="ID")
@click.option("--reason", metavar="TEXT", help="Told to the agent.")
@json_option
@state_option
def deny(approval_id: str, reason: str | None, as_json: bool, state: StateDir) -> None:
    """Refuse a request, or withdraw a grant that has not been used."""
    if reason is not None and len(reason := printable(reason)) > _MAX_REASON:
        raise UsageError(f"--reason: at most {_MAX_REASON} characters")
    _decide(state, messages.Decide(approval_id, approve=False, reason=reason))
    if as_json:
        print_json({"id": approval_id, "state": "denied"})
    else:
        click.echo(f"denied {approval_id}")


def _find(state: StateDir, approval_id: str) -> Approval:
    found = read_approvals(state, printable(approval_id))
    if not found:
        raise GatekeeperError(f"there is no approval {printable(approval_id)} in {state.path}")
    return found[0]


def _decide(state: StateDir, decision: messages.Decide) -> messages.Decided:
    approval = _find(state, decision.approval)
    if approval.state == "cancelled":
        raise GatekeeperError(
            f"approval {approval.id} is cancelled: its sandbox has ended, and a grant is only for that one"
        )
    if approval.state not in ("pending", "approved"):
        raise GatekeeperError(f"approval {approval.id} is already {approval.state}")
    with Client(state.socket_of(approval.daemon)) as client:
        return client.call(decision, messages.Decided)


def _request_line(shown: dict[str, Any]) -> str:
    if shown["method"] is None:
        return f"one TCP connection to {join_authority(shown['host'], shown['port'])}"
    return f"{shown['method']} {shown['url']}"
