"""The SQLite database, which every daemon in a state directory shares."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiosqlite

from gatekeeper.errors import GatekeeperError

FORMAT = 1
RETRY_SECONDS = 5.0  # for work in the background, after the database has failed

_SCHEMA = (
    """CREATE TABLE approvals (
        id TEXT PRIMARY KEY, sandbox TEXT NOT NULL, rule TEXT NOT NULL, credential TEXT, host TEXT NOT NULL,
        fingerprint TEXT NOT NULL, state TEXT NOT NULL, standing INTEGER NOT NULL, created REAL NOT NULL,
        expires INTEGER NOT NULL, approver TEXT, reason TEXT, subject TEXT NOT NULL, seal TEXT NOT NULL,
        daemon TEXT NOT NULL, announced INTEGER NOT NULL
    )""",
    "CREATE INDEX approvals_by_state ON approvals (state, expires)",
    "CREATE TABLE posts (approval TEXT NOT NULL, channel TEXT NOT NULL, handle TEXT, PRIMARY KEY (approval, channel))",
    """CREATE TABLE outbox (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, approval TEXT NOT NULL, channel TEXT NOT NULL,
        state TEXT NOT NULL, daemon TEXT NOT NULL, created REAL NOT NULL, attempts INTEGER NOT NULL, due REAL NOT NULL,
        alert TEXT
    )""",
    "CREATE INDEX approvals_by_request ON approvals (sandbox, fingerprint)",
    "CREATE TABLE watched (daemon TEXT PRIMARY KEY, seq INTEGER NOT NULL, created REAL NOT NULL)",
    "CREATE TABLE budgets (sandbox TEXT PRIMARY KEY, spent BLOB NOT NULL, created REAL NOT NULL)",
    """CREATE TABLE names (
        sandbox TEXT NOT NULL, name TEXT NOT NULL, address TEXT NOT NULL, cost INTEGER NOT NULL,
        created REAL NOT NULL, PRIMARY KEY (sandbox, name)
    )""",
)
_BUSY_SECONDS = 10


class Store:
    def __init__(self, connection: aiosqlite.Connection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._durable: bool | None = None

    @staticmethod
    async def open(path: Path) -> "Store":
        try:
            connection = await aiosqlite.connect(path, isolation_level=None, timeout=_BUSY_SECONDS)
        except sqlite3.Error as error:
            raise _failed(error) from None
        store = Store(connection)
        try:
            await store._prepare()
        except BaseException:
            await connection.close()
            raise
        return store

    async def close(self) -> None:
        await self._connection.close()

    @asynccontextmanager
    async def transaction(self, *, durable: bool = False) -> AsyncIterator[aiosqlite.Connection]:
        """All or nothing, and alone among all daemons. A commit survives any process; if `durable`, a power cut too."""
        async with self._lock:
            try:
                try:
                    if durable != self._durable:
                        self._durable = None
                        await self._connection.execute(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
                        self._durable = durable
                    await self._connection.execute("BEGIN IMMEDIATE")
                    yield self._connection
                    await self._connection.commit()
                except BaseException:
                    await self._connection.rollback()
                    raise
            except sqlite3.Error as error:
                raise _failed(error) from None

    async def _prepare(self) -> None:
        for attempts_left in reversed(range(100)):
            try:
                # Changing the journal mode does not wait for another daemon that is doing the same.
                # Temporary files would go to /tmp, which is too small here for a large statement's journal.
                await self._connection.executescript("PRAGMA temp_store=MEMORY; PRAGMA journal_mode=WAL")
                break
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or not attempts_left:
                    raise _failed(error) from None
                await asyncio.sleep(0.05)
        async with self.transaction() as database:
            [(found,)] = await database.execute_fetchall("PRAGMA user_version")
            if found == 0:
                for statement in (*_SCHEMA, f"PRAGMA user_version={FORMAT}"):
                    await database.execute(statement)
            else:
                check_format(found)


def check_format(found: int) -> None:
    if found != FORMAT:
        raise GatekeeperError(f"the database has format {found}, and this gatekeeper reads {FORMAT}. Upgrade it.")


def _failed(error: sqlite3.Error) -> GatekeeperError:
    return GatekeeperError(f"gatekeeper's database, db/state.sqlite, failed: {error}")
