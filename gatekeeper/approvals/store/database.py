"""The connection to the database, and its transactions. A file that is deleted or replaced is opened afresh."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

import aiosqlite

from gatekeeper.approvals.store.migrations import statements_from
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Job, health
from gatekeeper.linux.files import Descriptor

_BUSY_SECONDS = 10
_STILL_BUSY_SECONDS = 0.2  # after one such wait has failed, or each in the queue would wait as long again
_RECHECK_SECONDS = 30  # between checks of a file that was found damaged, each of which reads all of it
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_DISK_FAILURES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, *_DAMAGE)


class Database:
    """One process's connection. Call `fetch` and `execute` only inside `transaction`."""

    def __init__(self, path: Path) -> None:
        self.on_disk_failure: Callable[[str], None] = lambda _: None  # is given the cause
        self.on_reopened: Callable[[], Awaitable[None]] | None = None  # saves what is in memory, in a transaction
        self._paths = [path, Path(f"{path}-wal"), Path(f"{path}-shm")]
        self._inodes: list[int | None] = []  # of those three. There are none while it is not open.
        self._lock = asyncio.Lock()
        self._settings: tuple[bool, int] | None = None
        self._is_busy = self._needs_saving = False
        self._job = Job("the database")
        self._recheck_at: float | None = None  # while it is damaged, though transactions on other pages succeed

    @staticmethod
    async def open(path: Path) -> "Database":
        database = Database(path)
        try:
            await database._connect()
        except sqlite3.Error as error:
            raise _failed(error) from None
        return database

    async def close(self) -> None:
        self._job.succeeded()
        await self._connection.close()

    @asynccontextmanager
    async def transaction(self, *, durable: bool = False) -> AsyncIterator[None]:
        """A transaction that excludes every other, of any daemon. It raises GatekeeperError if SQLite fails.

        A commit survives the death of any process. If it is `durable`, it also survives a power cut.
        """
        async with self._lock:
            try:
                if self._inodes != self._find_inodes():
                    await self._reopen_whole()
                if self._needs_saving and self.on_reopened is not None:
                    async with self._begun(durable=False):
                        await self.on_reopened()
                    self._needs_saving = False
                if self._recheck_at is not None and time.monotonic() >= self._recheck_at:
                    await self._recheck()
                async with self._begun(durable=durable):
                    yield
            except sqlite3.Error as error:
                self._is_busy = _code_of(error) == sqlite3.SQLITE_BUSY
                self._job.failed(str(error))
                if _code_of(error) in _DAMAGE:
                    self._recheck_at = time.monotonic() + _RECHECK_SECONDS
                if _code_of(error) in _DISK_FAILURES:
                    self.on_disk_failure(str(_failed(error)))
                raise _failed(error) from None
            self._is_busy = False
            if self._recheck_at is None:
                self._job.succeeded()

    async def copy(self) -> bytes:
        """The content of a file with all that it holds. Empty if it is too damaged to be read."""
        async with self._lock:
            try:
                return await self._copy()
            except sqlite3.Error as error:
                raise _failed(error) from None

    @asynccontextmanager
    async def _begun(self, *, durable: bool) -> AsyncIterator[None]:
        try:
            wait = round(1000 * (_STILL_BUSY_SECONDS if self._is_busy else _BUSY_SECONDS))
            if (settings := (durable, wait)) != self._settings:
                self._settings = None
                level = "FULL" if durable else "NORMAL"
                await self._connection.executescript(f"PRAGMA synchronous={level}; PRAGMA busy_timeout={wait}")
                self._settings = settings
            await self._connection.execute("BEGIN IMMEDIATE")
            yield
            await self._connection.commit()
        except BaseException:
            await self._connection.rollback()
            raise

    async def _recheck(self) -> None:
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        with suppress(sqlite3.Error):
            if await self.fetch("PRAGMA quick_check(1)") == [("ok",)]:
                self._recheck_at = None

    def _find_inodes(self) -> list[int | None]:
        """A database that has been emptied counts as deleted."""
        found: list[int | None] = []
        for path in self._paths:
            try:
                status = path.stat()
                found.append(status.st_ino if found or status.st_size else None)
            except OSError:
                found.append(None)
        return found

    async def _copy(self) -> bytes:
        with closing(sqlite3.connect(":memory:", check_same_thread=False)) as target:
            try:
                if self._inodes:
                    await self._connection.backup(target)
                    if target.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]:
                        return target.serialize()
            except sqlite3.Error as error:
                if _code_of(error) not in _DAMAGE:
                    raise
        return b""

    async def _reopen_whole(self) -> None:
        """A caller that is cancelled keeps the lock until it is over."""
        work = asyncio.ensure_future(self._reopen())
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            await asyncio.gather(work, return_exceptions=True)
            raise
        except OSError as error:
            raise sqlite3.OperationalError(f"it was deleted, and cannot be put back: {error.strerror}") from None

    async def _reopen(self) -> None:
        """Puts the file back from the open connection, unless another has taken its place. Daemons take turns."""
        path = self._paths[0]
        with closing(Descriptor(os.open(path.parent, os.O_RDONLY))) as folder:
            await asyncio.to_thread(fcntl.flock, folder.fileno(), fcntl.LOCK_EX)
            if self._inodes:
                found = self._find_inodes()
                is_ours = not path.exists() or path.stat().st_ino == self._inodes[0]
                what = "was replaced, and the new one is in use"
                if is_ours:
                    with (draft := path.with_name(".restored")).open("wb") as file:
                        file.write(content := await self._copy())
                        file.flush()
                        os.fsync(file.fileno())
                    what = f"or its log was deleted or emptied, and it {'is restored' if content else 'starts anew'}"
                # SQLite would apply the old file's log to the new one.
                for log, old, new in zip(self._paths[1:], self._inodes[1:], found[1:], strict=True):
                    if is_ours or old == new:
                        log.unlink(missing_ok=True)
                if is_ours:
                    draft.replace(path)
                health.mended("the database", f"db/state.sqlite {what}")
                self._inodes, self._needs_saving = [], True
                with suppress(sqlite3.Error):
                    await self._connection.close()
            await self._connect()

    async def _connect(self) -> None:
        self._connection = await aiosqlite.connect(self._paths[0], isolation_level=None, timeout=_BUSY_SECONDS)
        self._settings = None
        try:
            await self._migrate()
        except BaseException:
            await self._connection.close()
            raise
        self._inodes, self._recheck_at = self._find_inodes(), None

    async def fetch(self, query: str, *values: object) -> list[Any]:
        return list(await self._connection.execute_fetchall(query, values))

    async def execute(self, statement: str, *values: object) -> int:
        """Runs a statement, and gives the number of rows that it changed."""
        return (await self._connection.execute(statement, values)).rowcount

    async def empty_log(self) -> bool:
        """Erases the write-ahead log, which still holds what was deleted. False if another process is using it."""
        async with self._lock:
            if not self._inodes:
                return False
            try:
                await self._connection.execute_fetchall("PRAGMA busy_timeout=0")
                try:
                    [(is_busy, _, _)] = await self._connection.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")
                finally:
                    self._settings = None  # so the next transaction sets it again
            except sqlite3.Error as error:
                raise _failed(error) from None
        return not is_busy

    async def _migrate(self) -> None:
        for attempts_left in reversed(range(100)):
            try:
                # Changing the journal mode does not wait for another daemon that is doing the same.
                # Temporary files would go to /tmp, which is too small here for a large statement's journal.
                await self._connection.executescript(
                    "PRAGMA temp_store=MEMORY; PRAGMA secure_delete=ON; PRAGMA journal_mode=WAL"
                )
                await self._connection.create_function("casefold", 1, _casefold, deterministic=True)
                break
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or not attempts_left:
                    raise
                await asyncio.sleep(0.05)
        async with self._begun(durable=False):
            [(found,)] = await self.fetch("PRAGMA user_version")
            for statement in statements_from(found):
                await self.execute(statement)


def _casefold(value: object) -> str:
    """SQLite's own `lower` knows only ASCII."""
    return "" if value is None else str(value).casefold()


def _code_of(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _failed(error: sqlite3.Error) -> GatekeeperError:
    return GatekeeperError(f"gatekeeper's database, db/state.sqlite, failed: {error}")
