"""Emptying the outbox through the chat process, one channel at a time."""

import asyncio
import logging
import random
import time
from contextlib import suppress

import aiosqlite
import msgspec

from gatekeeper import limits
from gatekeeper.alert import Alert
from gatekeeper.control.ledger import Ledger
from gatekeeper.control.outbox import Notice, Outbox
from gatekeeper.control.store import RETRY_SECONDS, Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import CallFailed, Message
from gatekeeper.linux.files import sealed_file

_log = logging.getLogger(__name__)
_PACE_SECONDS = 1.0  # what chat services allow for one channel
_LONGEST_BACKOFF_SECONDS = 300.0
_LONGEST_RETRY_AFTER_SECONDS = 3600.0


class Courier:
    def __init__(self, channel: str, outbox: Outbox, ledger: Ledger, store: Store, chat: Peer) -> None:
        self.idle = asyncio.Event()  # nothing more can be sent for now
        self._channel = channel
        self._spec = outbox.channels[channel]
        self._outbox = outbox
        self._ledger = ledger
        self._store = store
        self._chat = chat
        self._failures = 0
        self._paused_until = 0.0
        self._next_turn = 0.0
        self._hurried = asyncio.Event()
        self._unsettled: tuple[Notice, messages.Delivery] | None = None

    async def run(self) -> None:
        queued = self._outbox.queued[self._channel]
        while True:
            queued.clear()
            try:
                pause = await self._deliver_next()
            except GatekeeperError as error:
                _log.error("channel '%s': %s", self._spec.title, error)
                self.idle.set()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if pause is None or pause > 0:
                self.idle.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(queued.wait(), pause)

    def hurry(self) -> None:
        """The daemon is stopping. Chat services put up with a short burst."""
        self._hurried.set()
        self.idle.clear()
        self._outbox.queued[self._channel].set()

    async def _deliver_next(self) -> float | None:
        """How long to wait; None if the outbox is empty."""
        if self._unsettled is not None:  # or a full disk would have one message posted again and again
            await self._settle(*self._unsettled)
        if self._spec.is_for_people and (wait := self._next_turn - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurried.wait(), wait)
        async with self._store.transaction() as database:
            notice = await self._outbox.next_for(database, self._channel)
            if notice is None:
                return None
            if (wait := max(notice.due, self._paused_until) - time.time()) > 0:
                return wait
            message = await self._message(database, notice)
            if message is None:
                await database.execute("DELETE FROM outbox WHERE serial = ?", [notice.serial])
                return 0
        self._unsettled = notice, await self._send(message)
        await self._settle(*self._unsettled)
        return 0

    async def _settle(self, notice: Notice, outcome: messages.Delivery) -> None:
        async with self._store.transaction() as database:
            if outcome.problem is None:
                await database.execute("DELETE FROM outbox WHERE serial = ?", [notice.serial])
                statement = "UPDATE posts SET handle = ? WHERE approval = ? AND channel = ?"
                await database.execute(statement, (outcome.handle, notice.approval, notice.channel))
            else:
                due = time.time() + self._back_off(notice, outcome)
                await database.execute(
                    "UPDATE outbox SET attempts = attempts + 1, due = ? WHERE id = ?", (due, notice.id)
                )
                if outcome.channel_wide:  # in the database too, so that a restart heeds it
                    self._paused_until = due
                    statement = "UPDATE outbox SET due = max(due, ?) WHERE channel = ? AND daemon = ?"
                    await database.execute(statement, (due, notice.channel, notice.daemon))
        if outcome.problem is None:
            self._failures = 0
        self._unsettled, self._next_turn = None, time.monotonic() + _PACE_SECONDS

    async def _message(self, database: aiosqlite.Connection, notice: Notice) -> Message | None:
        """None if it is not to be sent after all."""
        if notice.alert is not None:
            with suppress(msgspec.DecodeError):
                return messages.DeliverAlert(self._spec.title, notice.id, msgspec.json.decode(notice.alert, type=Alert))
            return None
        found = await self._ledger.select(database, "id = ?", notice.approval)
        # A program wants every event. A person wants only the latest, and no button that is dead already.
        if (
            not found
            or not self._ledger.is_intact(found[0])
            or (found[0].state != notice.state and self._spec.is_for_people)
        ):
            return None
        query = "SELECT handle FROM posts WHERE approval = ? AND channel = ?"
        handle = next(
            (handle for (handle,) in await database.execute_fetchall(query, (notice.approval, notice.channel))), None
        )
        content = sealed_file(msgspec.json.encode(found[0]))
        return messages.Deliver(self._spec.title, notice.id, notice.state, notice.created, content, handle)

    async def _send(self, message: Message) -> messages.Delivery:
        try:
            return await self._chat.call(message, messages.Delivery, limits.CALL_SECONDS + limits.SERVICE_SECONDS)
        except CallFailed as error:  # this message may be the cause, so it must not stay at the head of the queue
            return messages.Delivery(problem=str(error))

    def _back_off(self, notice: Notice, outcome: messages.Delivery) -> float:
        tries = self._failures if outcome.channel_wide else notice.attempts
        self._failures += outcome.channel_wide
        wait = min(2.0 ** min(tries, 16), _LONGEST_BACKOFF_SECONDS) * random.uniform(1, 1.25)
        wait = max(wait, min(outcome.retry_after, _LONGEST_RETRY_AFTER_SECONDS))
        _log.error("channel '%s': %s; trying again in %.0fs", self._spec.title, outcome.problem, wait)
        return wait
