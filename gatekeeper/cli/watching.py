"""`approvals watch`: following approvals, and deciding them at a terminal."""

import select
import sys
import termios
import time
from collections.abc import Iterator

import click

from gatekeeper.approval import LIVE, Approval
from gatekeeper.cli.approval_listing import read_approvals
from gatekeeper.cli.approval_text import in_full
from gatekeeper.cli.deciding import checked_reason, decide, find
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.messages import Decision
from gatekeeper.state import StateDir
from gatekeeper.text import printable, span

_LOOK_SECONDS = 0.25
_BODY_LINES = 20


def changes(state: StateDir) -> Iterator[Approval]:
    """Those that are pending now; then, for ever, each that is new or in a new state."""
    known: dict[str, str] = {}
    began = since = time.time()
    while True:
        looked = time.time()
        followed = [approval_id for approval_id, was in known.items() if was in LIVE]
        where = f"state = 'pending' OR created >= ? OR id IN ({', '.join('?' * len(followed))})"
        found = read_approvals(state, where, since, *followed)
        for approval in found:
            is_news = approval.id in known or approval.created >= began or approval.state == "pending"
            if is_news and known.get(approval.id) != approval.state:
                yield approval
        known = {approval.id: approval.state for approval in found}
        since = max(began, looked - 60)  # a row is dated before its transaction ends
        time.sleep(_LOOK_SECONDS)


def ask_about(state: StateDir, approval: Approval) -> None:
    """Returns once it is decided, here or elsewhere, or skipped."""
    if find(state, approval.id).state != "pending":
        return
    longest = approval.read_subject().allow_for
    host = f", h to allow the host for {span(longest)}" if longest else ""
    click.echo(f"\n{in_full(approval, _BODY_LINES)}")
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed for another request must not decide this one
    while True:
        click.echo(f"a to approve once{host}, d [REASON] to deny, s to skip: ", nl=False)
        while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
            if (now := find(state, approval.id).state) != "pending":
                click.echo(f"\nIt is {now} already.")
                return
        if not (line := sys.stdin.readline()):
            raise KeyboardInterrupt
        choice, _, reason = line.strip().partition(" ")
        try:
            match choice.lower():
                case "a":
                    decide(state, Decision(approval.id, True))
                case "h" if longest:
                    decide(state, Decision(approval.id, True, allow_for=longest))
                case "d":
                    decide(state, Decision(approval.id, False, checked_reason(reason.strip())))
                case other if other != "s":
                    continue
        except GatekeeperError as error:
            click.echo(printable(f"Nothing was changed: {error}."))
        else:
            return
