"""The tables of how far each daemon has alerted on its violations. Each function works inside a transaction."""

import time

from gatekeeper.approvals.store.database import Database


async def load(database: Database, mark: str) -> list[tuple[int, bytes | None]]:
    """The number of the last violation that was alerted on, and the counts up to it. Empty if there is none."""
    query = "SELECT seq, counts FROM watched LEFT JOIN alert_counts USING (daemon) WHERE daemon = ?"
    return await database.fetch(query, mark)


async def save(database: Database, mark: str, seq: int, counts: bytes) -> None:
    await database.execute("INSERT OR REPLACE INTO watched VALUES (?, ?, ?)", mark, seq, time.time())
    await database.execute("INSERT OR REPLACE INTO alert_counts VALUES (?, ?)", mark, counts)
    await database.execute("DELETE FROM alert_counts WHERE daemon NOT IN (SELECT daemon FROM watched)")


async def prune(database: Database, before: float) -> None:
    """Deletes the old rows of private daemons. The mark of `serve` is `s`."""
    await database.execute("DELETE FROM watched WHERE daemon != 's' AND created < ?", before)
