"""The tables of what each sandbox has used: its names and its budgets. Each function works inside a transaction."""

import json
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from gatekeeper.approvals.store import spending
from gatekeeper.approvals.store.database import Database

_TABLES = ("names", "budgets", "model_totals")


@dataclass
class SavedUsage:
    """What is saved of one sandbox. Each name has its address, its cost and the time of its first use, oldest first."""

    names: list[tuple[str, str, int, float]] = field(default_factory=list)
    budgets: bytes | None = None
    model_totals: bytes | None = None


async def load_all(database: Database) -> defaultdict[str, SavedUsage]:
    """By sandbox. A query for each would hold up a restart."""
    found = defaultdict[str, SavedUsage](SavedUsage)
    for row in await database.fetch("SELECT sandbox, name, address, cost, created FROM names ORDER BY created"):
        found[row[0]].names.append(row[1:])
    for sandbox, spent in await database.fetch("SELECT sandbox, spent FROM budgets"):
        found[sandbox].budgets = spent
    for sandbox, totals in await database.fetch("SELECT sandbox, totals FROM model_totals"):
        found[sandbox].model_totals = totals
    return found


async def save_name(database: Database, sandbox: str, name: str, address: str, cost: int, created: float) -> None:
    await database.execute("INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?, ?)", sandbox, name, address, cost, created)


async def save_budgets(database: Database, sandbox: str, spent: bytes) -> None:
    await database.execute("INSERT OR REPLACE INTO budgets VALUES (?, ?, ?)", sandbox, spent, time.time())


async def forget(database: Database, sandbox: str) -> None:
    for table in _TABLES:
        await database.execute(f"DELETE FROM {table} WHERE sandbox = ?", sandbox)
    await spending.forget(database, sandbox)


async def forget_others(database: Database, kept: Collection[str], before: float) -> None:
    """Deletes the rows from before a time of every sandbox but the kept ones."""
    for table in _TABLES:
        statement = f"DELETE FROM {table} WHERE created < ? AND sandbox NOT IN (SELECT value FROM json_each(?))"
        await database.execute(statement, before, json.dumps(list(kept)))
    await spending.forget_others(database, kept, before)
