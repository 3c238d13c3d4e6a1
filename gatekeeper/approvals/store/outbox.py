"""What is still to be told to each channel. A notice is queued in the transaction that makes it true.

An alert's notice is held in memory until it is stored. If the database fails, it is delivered from there.
"""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec

from gatekeeper.approvals.store import alert_progress
from gatekeeper.approvals.store.database import Database
from gatekeeper.core import limits
from gatekeeper.policy import schema
from gatekeeper.policy.alert import RECORDS_FAILED, Alert
from gatekeeper.policy.approval import Approval
from gatekeeper.policy.hub import PREFIX, UNKNOWN_CHANNELS
from gatekeeper.policy.rules.rule import in_scope

_NOTICE_SECONDS = 3 * 86400.0  # a weekend


class Notice(msgspec.Struct):
    """One message that is to be sent to one channel. The fields are the table's columns, in order."""

    serial: int
    id: str  # the same for every try, so that a receiver can drop repeats
    approval: str
    channel: str
    state: str
    daemon: str
    created: float
    attempts: int = 0
    due: float = 0
    alert: str | None = None  # as JSON; then `approval` is the notice's own id, and `state` the severity


class Outbox:
    """The queue of notices for one daemon's channels. Each coroutine works inside the caller's transaction."""

    def __init__(self, database: Database, daemon: str) -> None:
        self._database = database
        self._has_hub = False
        self.daemon = daemon
        self.channels: dict[str, schema.Channel] = {}
        self.queued: dict[str, asyncio.Event] = {}  # set when a notice for that channel is saved
        self.unstored = defaultdict[str, list[Notice]](list)  # by channel
        self.held = defaultdict[str, asyncio.Event](asyncio.Event)  # set when that list grows

    def configure(self, channels: Sequence[schema.Channel], *, has_hub: bool = False) -> None:
        self._has_hub = has_hub
        self.channels = {channel.identity: channel for channel in channels}
        self.queued = {identity: self.queued.get(identity) or asyncio.Event() for identity in self.channels}
        if UNKNOWN_CHANNELS.identity not in self.channels:
            for notice in self.unstored.pop(UNKNOWN_CHANNELS.identity, ()):
                for copy in self._for_hub(notice, None):
                    self.hold(copy)
        for gone in self.unstored.keys() - self.channels.keys():
            del self.unstored[gone]

    @property
    def takes_alerts(self) -> bool:
        return any(channel.alerted for channel in self.channels.values())

    def wants(self, alert: Alert) -> list[str]:
        """The channels that take this alert."""
        return [
            key
            for key, spec in self.channels.items()
            if alert.severity in spec.alerted and (alert.kind == RECORDS_FAILED or in_scope(spec, alert.identity))
        ]

    @property
    def has_unstored(self) -> bool:
        return any(self.unstored.values())

    def raise_alert(self, alert: Alert) -> None:
        text = msgspec.json.encode(alert).decode()
        for channel in self.wants(alert):
            notice = _new_id()
            self.hold(Notice(0, notice, notice, channel, alert.severity, self.daemon, time.time(), alert=text))

    def hold(self, notice: Notice) -> None:
        """Keep an alert in memory. As in the database, a long queue keeps the gravest and the latest."""
        if notice.channel in self.channels:
            (notices := self.unstored[notice.channel]).append(notice)
            if len(notices) > limits.QUEUED_ALERTS:
                notices.remove(max(notices, key=lambda each: (each.state, -each.created)))
            self.held[notice.channel].set()

    def take_unstored(self) -> list[Notice]:
        """Removes the alerts that are held in memory. The caller stores them, or gives each back to `hold`."""
        notices = [notice for each in self.unstored.values() for notice in each]
        self.unstored.clear()
        return sorted(notices, key=lambda notice: notice.created)

    async def store(self, alerts: Sequence[Notice]) -> None:
        """Saves alerts. A channel that has been down for long keeps the gravest and the latest."""
        for notice in alerts:
            await self._insert(notice)
        for channel in {notice.channel for notice in alerts}:
            await self._database.execute(
                "DELETE FROM outbox WHERE serial IN (SELECT serial FROM outbox WHERE channel = ? AND alert IS NOT NULL"
                " ORDER BY state, serial DESC LIMIT -1 OFFSET ?)",
                *(channel, limits.QUEUED_ALERTS),
            )

    async def announce(self, approval: Approval) -> None:
        """Queues an approval for each channel that is for its sandbox and has not been told of it."""
        for channel in self._taking(approval):
            if await self._database.execute("INSERT OR IGNORE INTO posts VALUES (?, ?, NULL)", approval.id, channel):
                await self._queue(approval, channel)

    async def follow_up(self, approval: Approval, only: str | None = None) -> None:
        """Queues an approval's state for the channels that were told of it, or for only one of them."""
        for (channel,) in await self._database.fetch("SELECT channel FROM posts WHERE approval = ?", approval.id):
            if only in (None, channel):
                await self._queue(approval, channel)

    async def recount(self, approval: Approval) -> None:
        """Has the buttons that allow this approval's host edited, since they count its pending requests."""
        with_buttons = [key for key, spec in self.channels.items() if spec.has_buttons]
        if not with_buttons or approval.read_subject().allow_for is None:
            return
        # A message is made when it is sent. Of two notices, the second is sure to be sent after this change.
        rows = await self._database.fetch(
            "SELECT id, channel FROM approvals JOIN posts ON approval = id WHERE state = 'pending' AND id != ?"
            " AND sandbox = ? AND rule = ? AND host = ? AND credential IS ?"
            " AND (SELECT count(*) FROM outbox WHERE approval = posts.approval AND channel = posts.channel) < 2",
            *(approval.id, approval.sandbox, approval.rule, approval.host, approval.credential),
        )
        for other, channel in rows:
            if channel in with_buttons:
                await self._queue(msgspec.structs.replace(approval, id=other, state="pending"), channel)

    async def next_for(self, channel: str) -> Notice | None:
        """The notice that is due first. Critical alerts lead, then new requests; a button's count comes last."""
        rows = await self._database.fetch(
            "SELECT * FROM outbox WHERE serial IN"
            " (SELECT min(serial) FROM outbox WHERE channel = ? AND daemon = ? GROUP BY approval)"
            " ORDER BY max(due, ?), state != 'critical', CASE WHEN state != 'pending' THEN 1 WHEN EXISTS"
            " (SELECT 1 FROM posts WHERE approval = outbox.approval AND channel = outbox.channel AND handle NOT NULL)"
            " THEN 2 ELSE 0 END, serial LIMIT 1",
            *(channel, self.daemon, time.time()),
        )
        return Notice(*rows[0]) if rows else None

    async def next_alert_for(self, channel: str, skipped: list[int]) -> Notice | None:
        """The gravest stored alert that is due, and whose serial number is not among the skipped."""
        rows = await self._database.fetch(
            "SELECT * FROM outbox WHERE channel = ? AND daemon = ? AND alert IS NOT NULL AND due <= ?"
            " AND serial NOT IN (SELECT value FROM json_each(?)) ORDER BY state, serial LIMIT 1",
            *(channel, self.daemon, time.time(), json.dumps(skipped)),
        )
        return Notice(*rows[0]) if rows else None

    async def handle_of(self, notice: Notice) -> str | None:
        """What the channel gave for the last message about the same approval, with which that can be edited."""
        query = "SELECT handle FROM posts WHERE approval = ? AND channel = ?"
        rows = await self._database.fetch(query, notice.approval, notice.channel)
        return rows[0][0] if rows else None

    async def remove(self, notice: Notice) -> None:
        await self._database.execute("DELETE FROM outbox WHERE serial = ?", notice.serial)

    async def mark_delivered(self, notice: Notice, handle: str | None) -> None:
        await self.remove(notice)
        statement = "UPDATE posts SET handle = ? WHERE approval = ? AND channel = ?"
        await self._database.execute(statement, handle, notice.approval, notice.channel)

    async def postpone(self, notice: Notice, due: float, *, whole_channel: bool) -> None:
        await self._database.execute("UPDATE outbox SET attempts = attempts + 1, due = ? WHERE id = ?", due, notice.id)
        if whole_channel:
            statement = "UPDATE outbox SET due = max(due, ?) WHERE channel = ? AND daemon = ?"
            await self._database.execute(statement, due, notice.channel, notice.daemon)

    async def adopt(self, daemon: str) -> None:
        """Takes over a dead daemon's notices for the channels that this one also has."""
        for channel, queued in list(self.queued.items()):
            statement = "UPDATE outbox SET daemon = ? WHERE daemon = ? AND channel = ?"
            await self._database.execute(statement, self.daemon, daemon, channel)
            queued.set()
        if self._has_hub:  # whose channels may not be known yet
            statement = "UPDATE outbox SET daemon = ? WHERE daemon = ? AND channel GLOB ?"
            await self._database.execute(statement, self.daemon, daemon, f"{PREFIX}*")

    async def distribute(self, get: Callable[[str], Awaitable[Approval | None]]) -> None:
        """Once the hub's channels are known, queues for them what has waited for that. `get` finds an approval."""
        if not self._has_hub or (unknown := UNKNOWN_CHANNELS.identity) in self.channels:
            return
        execute, query = self._database.execute, "SELECT * FROM outbox WHERE channel = ? AND daemon = ? ORDER BY serial"
        for notice in [Notice(*row) for row in await self._database.fetch(query, unknown, self.daemon)]:
            approval = None if notice.alert else await get(notice.approval)
            for copy in self._for_hub(notice, approval):
                if approval is not None:
                    await execute("INSERT OR IGNORE INTO posts VALUES (?, ?, NULL)", approval.id, copy.channel)
                await self._insert(copy)
            await execute("DELETE FROM posts WHERE approval = ? AND channel = ?", notice.approval, unknown)
            await self.remove(notice)

    def _for_hub(self, notice: Notice, approval: Approval | None) -> list[Notice]:
        """A copy of a notice for each of the hub's channels that takes it."""
        wanting = [] if approval is None else self._taking(approval)
        with suppress(msgspec.DecodeError):
            wanting = self.wants(msgspec.json.decode(notice.alert, type=Alert)) if notice.alert else wanting
        return [msgspec.structs.replace(notice, id=_new_id(), channel=key) for key in wanting if key.startswith(PREFIX)]

    def _taking(self, approval: Approval) -> list[str]:
        sandbox = approval.read_identity()
        return [key for key, spec in self.channels.items() if spec.takes_approvals and in_scope(spec, sandbox)]

    async def prune(self) -> int:
        """Deletes what is too old to be sent, and gives the number of notices."""
        oldest = time.time() - _NOTICE_SECONDS
        await alert_progress.prune(self._database, oldest)
        return await self._database.execute("DELETE FROM outbox WHERE created < ?", oldest)

    async def _queue(self, approval: Approval, channel: str) -> None:
        await self._insert(Notice(0, _new_id(), approval.id, channel, approval.state, approval.daemon, time.time()))

    async def _insert(self, notice: Notice) -> None:
        row = msgspec.structs.astuple(notice)[1:]
        await self._database.execute("INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        if notice.channel in self.queued:
            self.queued[notice.channel].set()


def _new_id() -> str:
    return f"msg_{secrets.token_hex(12)}"
