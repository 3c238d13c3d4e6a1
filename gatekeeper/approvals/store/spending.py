"""The table of the budgets that count models or are shared. Every daemon of a state directory draws on it.

A reservation is a row with its call's id. It counts from the moment that it is written, and only its settlement takes
it away, so no crash refills a budget. Each function works inside a transaction.
"""

import json
from collections.abc import Iterable, Mapping

from gatekeeper.approvals.store.database import Database
from gatekeeper.core import limits
from gatekeeper.policy.spending.accounts import Account, Entry, owner_of_sandbox, slot_of

_KEPT_SECONDS = 86400  # a reservation outlasts a short interval, since its settlement must find it
_OF_ACCOUNT = "owner = ? AND budget = ? AND measure = ?"
_LAPSED = f"time + seconds + (call != '') * {_KEPT_SECONDS} < ?"
_MOST = 2**53


async def entries(database: Database, account: Account, now: float) -> list[Entry]:
    rows = await database.fetch(f"SELECT time, amount, open_until FROM spending WHERE {_OF_ACCOUNT}", *account[:3])
    return [Entry(time, amount, open_until > now) for time, amount, open_until in rows]


async def spend(database: Database, account: Account, amount: int, now: float) -> None:
    await _add(database, account[:3], account.quota.seconds, amount, now)


async def reserve(database: Database, account: Account, call: str, amount: int, daemon: str, now: float) -> None:
    row = *account[:3], call, now, min(amount, _MOST), account.quota.seconds, daemon, now + limits.OPEN_CALL_SECONDS
    await database.execute("INSERT OR REPLACE INTO spending VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)


async def settle(database: Database, call: str, amounts: Mapping[str, int], now: float) -> None:
    """Replace a call's reservations with what it used, by measure."""
    rows = await database.fetch("SELECT owner, budget, measure, seconds FROM spending WHERE call = ?", call)
    await database.execute("DELETE FROM spending WHERE call = ?", call)
    for owner, budget, measure, seconds in rows:
        await _add(database, (owner, budget, measure), seconds, amounts[measure], now)


async def _add(database: Database, key: tuple[str, str, str], seconds: float, amount: int, now: float) -> None:
    if not amount:
        return
    await database.execute(f"DELETE FROM spending WHERE {_OF_ACCOUNT} AND {_LAPSED}", *key, now)
    await database.execute(
        "INSERT INTO spending VALUES (?, ?, ?, '', ?, ?, ?, '', 0) ON CONFLICT (owner, budget, measure, call, time) "
        f"DO UPDATE SET amount = min(amount + excluded.amount, {_MOST}), seconds = max(seconds, excluded.seconds)",
        *(*key, slot_of(seconds, now), min(amount, _MOST), seconds),
    )


async def save_totals(database: Database, sandbox: str, totals: bytes, now: float) -> None:
    await database.execute("INSERT OR REPLACE INTO model_totals VALUES (?, ?, ?)", sandbox, totals, now)


async def forget(database: Database, sandbox: str) -> None:
    await database.execute("DELETE FROM spending WHERE owner = ?", owner_of_sandbox(sandbox))


async def forget_others(database: Database, kept: Iterable[str], before: float) -> None:
    await database.execute(
        "DELETE FROM spending WHERE owner GLOB ? AND time < ? AND owner NOT IN (SELECT value FROM json_each(?))",
        *(owner_of_sandbox("*"), before, json.dumps(list(map(owner_of_sandbox, kept)))),
    )


async def take_over(database: Database, running: Iterable[str], before: float) -> None:
    """Count as spent what dead daemons had reserved, and delete what has lapsed."""
    await database.execute(
        "UPDATE spending SET open_until = 0 "
        "WHERE open_until > 0 AND time < ? AND daemon NOT IN (SELECT value FROM json_each(?))",
        *(before, json.dumps(list(running))),
    )
    await database.execute(f"DELETE FROM spending WHERE {_LAPSED}", before)
