"""What is still to be told to each channel. A notice is queued in the transaction that makes it true."""

import asyncio
import secrets
import time

import aiosqlite
import msgspec

from gatekeeper.approval import Approval
from gatekeeper.config import schema
from gatekeeper.policy.rules import in_scope


class Notice(msgspec.Struct):
    """The fields are the table's columns, in order."""

    serial: int
    id: str  # the same for every try, so that a receiver can drop repeats
    approval: str
    channel: str
    state: str
    daemon: str
    created: float
    attempts: int
    due: float


class Outbox:
    def __init__(self, channels: tuple[schema.Channel, ...], daemon: str) -> None:
        self.channels = {channel.identity: channel for channel in channels}
        self.daemon = daemon
        self.queued = {identity: asyncio.Event() for identity in self.channels}

    async def announce(self, database: aiosqlite.Connection, approval: Approval) -> None:
        """To each channel that is for its sandbox and has not been told yet."""
        sandbox = approval.read_identity()
        for channel in [key for key, spec in self.channels.items() if in_scope(spec, sandbox)]:
            added = await database.execute("INSERT OR IGNORE INTO posts VALUES (?, ?, NULL)", (approval.id, channel))
            if added.rowcount:
                await self._queue(database, approval, channel)

    async def follow_up(self, database: aiosqlite.Connection, approval: Approval) -> None:
        told = await database.execute_fetchall("SELECT channel FROM posts WHERE approval = ?", [approval.id])
        for (channel,) in told:
            await self._queue(database, approval, channel)

    async def next_for(self, database: aiosqlite.Connection, channel: str) -> Notice | None:
        """The one that is due first. A request that waits for a person goes ahead of news of others."""
        rows = await database.execute_fetchall(
            "SELECT * FROM outbox WHERE serial IN"
            " (SELECT min(serial) FROM outbox WHERE channel = ? AND daemon = ? GROUP BY approval)"
            " ORDER BY max(due, ?), state != 'pending', serial LIMIT 1",
            (channel, self.daemon, time.time()),
        )
        return next((Notice(*row) for row in rows), None)

    async def _queue(self, database: aiosqlite.Connection, approval: Approval, channel: str) -> None:
        row = f"msg_{secrets.token_hex(12)}", approval.id, channel, approval.state, approval.daemon, time.time()
        await database.execute("INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?, ?, ?, 0, 0)", row)
        if channel in self.queued:
            self.queued[channel].set()
