"""Reading approvals straight from the database, for the commands. It works with no daemon running."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import msgspec

from gatekeeper.approvals.store.approvals import SELECT, SELECT_BODY, checked_body, readable
from gatekeeper.approvals.store.migrations import check_format
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.policy.approval import LIVE, Approval, Subject

_UNREADABLE = Subject("", "", "", {}, "its row in the database is damaged", "", 0)


def read_rows(state: StateDir, ids: Sequence[str] = (), since: float | None = None) -> list[Approval]:
    """Approvals, oldest first: those with these ids and, with `since`, the pending and those created since then.

    With neither, it gives them all.
    """
    wanted = {"id IN (SELECT value FROM json_each(?))": json.dumps(ids)} if ids else {}
    recent = {} if since is None else {"state = 'pending' OR created >= ?": since}
    query = f"{SELECT} WHERE {' OR '.join([*wanted, *recent]) or '1'} ORDER BY created"
    values = time.time(), *wanted.values(), *recent.values()
    with _database(state) as (database, _):
        return [_checked(Approval(*row)) for row in database.execute(query, values)] if database else []


def read_body(state: StateDir, approval: Approval) -> bytes | None:
    """An approval's whole body, or a push's text. None if only the preview is left."""
    with _database(state) as (database, found):
        if database is None or found < 2 or approval.state not in LIVE:
            return None
        database.execute("BEGIN")  # the approval may have ended since it was read
        for row in database.execute(f"{SELECT} WHERE id = ?", (time.time(), approval.id)).fetchall():
            now = _checked(Approval(*row))
            content = checked_body(now, database.execute(SELECT_BODY, [now.id]))
            return readable(now.read_subject(), content)
    return None


@contextmanager
def _database(state: StateDir) -> Iterator[tuple[sqlite3.Connection | None, int]]:
    """The database, to be read, and its format. None if there is none yet. An earlier format is read as it is."""
    state.check_format()
    try:
        if not state.database.exists():
            yield None, 0
            return
        with closing(sqlite3.connect(f"{state.database.as_uri()}?mode=ro", uri=True, timeout=10)) as database:
            [(found,)] = database.execute("PRAGMA user_version")
            check_format(found)
            yield database if found else None, found
    except OSError as error:
        raise state.unusable(error) from None
    except sqlite3.Error as error:
        raise GatekeeperError(f"cannot read {state.database}: {error}") from None


def _checked(approval: Approval) -> Approval:
    """The row, or a stand-in if it is damaged, so that it does not hide the others."""
    try:
        msgspec.convert(msgspec.structs.asdict(approval), Approval).as_shown()
    except (ValueError, OverflowError, OSError):
        subject = msgspec.json.encode(_UNREADABLE).decode()
        return Approval(str(approval.id), "", "", None, "", "", "cancelled", 0, 0, 0, None, _UNREADABLE.why, subject)
    return approval
