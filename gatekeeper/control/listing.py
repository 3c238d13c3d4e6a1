"""Reading the approvals of every daemon in a state directory. It works with none running."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec

from gatekeeper.control.approval import Approval, Subject
from gatekeeper.control.store import check_format
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages import GetStatus, Status
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.state import StateDir


def read_approvals(state: StateDir, approval_id: str | None = None) -> list[Approval]:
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
            query = "SELECT * FROM approvals WHERE :id IS NULL OR id = :id ORDER BY created"
            approvals = [Approval.from_row(row) for row in database.execute(query, {"id": approval_id})]
    except OSError as error:
        raise state.unusable(error) from None
    except sqlite3.Error as error:
        raise GatekeeperError(f"cannot read {state.database}: {error}") from None

    @cache
    def is_running(daemon: str) -> bool:
        try:
            with Client(state.socket_of(daemon)) as client:
                return client.call(GetStatus(), Status).daemon == daemon
        except (NoDaemon, CallFailed):
            return False

    for approval in approvals:
        approval.state = approval.state_at(time.time())
        if approval.state in ("pending", "approved") and not is_running(approval.daemon):
            approval.state = "cancelled"  # its daemon was killed before it could say so
    return approvals


def as_shown(approval: Approval) -> dict[str, Any]:
    return {
        "id": approval.id,
        "state": approval.state,
        "sandbox": approval.sandbox,
        "rule": approval.rule,
        "credential": approval.credential,
        "created": timestamp(approval.created),
        "expires": timestamp(approval.expires),
        "approver": approval.approver,
        "reason": approval.reason,
        **msgspec.structs.asdict(msgspec.json.decode(approval.subject, type=Subject)),
    }


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
