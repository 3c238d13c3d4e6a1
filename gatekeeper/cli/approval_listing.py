"""Reading the approvals of every daemon in a state directory. It works with none running."""

import sqlite3
import time
from contextlib import closing
from functools import cache

import msgspec

from gatekeeper.approval import LIVE, Approval, Subject
from gatekeeper.control.store import check_format
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages import ListApprovals, Listing
from gatekeeper.state import StateDir
from gatekeeper.supervisor.roster import Roster

_UNREADABLE = Subject("", "", "", {}, "its row in the database is damaged", "", 0)


def visible_approvals(state: StateDir) -> list[Approval]:
    """All in the directory; and for a launcher of a daemon that is not theirs, their own there."""
    joined = state.joined()
    if not joined.is_anothers():
        return read_approvals(state)
    with Client(joined.serve_socket) as client:
        theirs = msgspec.json.decode(client.call(ListApprovals(), Listing).rows.read_all(), type=list[Approval])
    return sorted([*theirs, *(() if joined is state else read_approvals(state))], key=lambda approval: approval.created)


def read_approvals(state: StateDir, where: str = "1", *values: object) -> list[Approval]:
    """Oldest first, each in the state that it is in now."""
    state.check_format()
    try:
        if not state.database.exists():
            return []
        with closing(sqlite3.connect(f"{state.database.as_uri()}?mode=ro", uri=True, timeout=10)) as database:
            [(found,)] = database.execute("PRAGMA user_version")
            if found == 0:
                return []
            check_format(found)
            rows = database.execute(f"SELECT * FROM approvals WHERE {where} ORDER BY created", values).fetchall()
    except OSError as error:
        raise state.unusable(error) from None
    except sqlite3.Error as error:
        raise GatekeeperError(f"cannot read {state.database}: {error}") from None

    @cache
    def is_running(daemon: str, sandbox: str) -> bool:
        if daemon.startswith("serve-"):  # its sandboxes outlive it
            return Roster(state.sandboxes).is_running(sandbox)
        try:
            Client(state.socket_of(daemon)).close()
        except NoDaemon:
            return False
        return True

    approvals = [_checked(Approval(*row)) for row in rows]
    for approval in approvals:
        approval.state = approval.state_at(time.time())
        if approval.state in LIVE and not is_running(approval.daemon, approval.sandbox):
            approval.state = "cancelled"  # no daemon was there to say so
    return approvals


def _checked(approval: Approval) -> Approval:
    """One damaged row must not hide the others."""
    try:
        msgspec.convert(msgspec.structs.asdict(approval), Approval).as_shown()
    except (msgspec.DecodeError, ValueError, OverflowError, OSError):
        subject = msgspec.json.encode(_UNREADABLE).decode()
        return Approval(str(approval.id), "", "", None, "", "", "cancelled", 0, 0, 0, None, _UNREADABLE.why, subject)
    return approval
