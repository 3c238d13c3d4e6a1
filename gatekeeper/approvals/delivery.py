"""Emptying the outbox through the chat process."""

import asyncio
import logging
import math
import random
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from gatekeeper.approvals.store.approvals import ApprovalStore
from gatekeeper.approvals.store.outbox import Notice
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import OUTAGE_SECONDS, RETRY_SECONDS, Job, Tasks
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.chat import Deliver, DeliverAlert, Delivery, Posted
from gatekeeper.ipc.wire import CallFailed, Message
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.hub import UNKNOWN_CHANNELS

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 5.0  # for the last messages of a daemon that is stopping
_PACE_SECONDS = 1.0  # what chat services allow for one channel
_LONGEST_BACKOFF_SECONDS = 300.0
_LONGEST_RETRY_AFTER_SECONDS = 3600.0
_STORING_SECONDS = 1.0  # an alert that is not in the database by then is sent from memory


class Senders:
    """Keeps one OutboxSender running for each configured channel."""

    def __init__(self, store: ApprovalStore, chat: Peer) -> None:
        self._store = store
        self._chat = chat
        self._running: dict[str, tuple[OutboxSender, asyncio.Task[None]]] = {}
        self._tasks = Tasks(essential=True)

    def update(self) -> None:
        channels = self._store.outbox.channels
        for key in self._running.keys() - channels.keys():
            self._running.pop(key)[1].cancel()
        for key in channels.keys() - self._running.keys() - {UNKNOWN_CHANNELS.identity}:
            sender = OutboxSender(key, self._store, self._chat)
            self._running[key] = sender, self._tasks.start(sender.run())

    async def flush(self) -> None:
        """Sends what can still be sent, as the daemon stops."""
        senders = [sender for sender, _ in self._running.values()]
        for sender in senders:
            sender.hurry()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                for sender in senders:
                    await sender.idle.wait()


class _Attempt(NamedTuple):
    """One try at delivering a notice, and its outcome."""

    notice: Notice
    outcome: Delivery
    next_due: float  # infinite if it was delivered


class OutboxSender:
    """Delivers one channel's notices, one at a time, at the channel's pace and with a back-off after a failure."""

    def __init__(self, channel: str, store: ApprovalStore, chat: Peer) -> None:
        self.idle = asyncio.Event()  # nothing more can be sent for now
        self._channel = channel
        self._spec = store.outbox.channels[channel]
        self._outbox = store.outbox
        self._store = store
        self._chat = chat
        self._failures = 0
        self._paused_until = 0.0
        self._next_send = 0.0
        self._awaits_turn = False  # at the hub
        self._hurried = asyncio.Event()
        self._unsettled: dict[int, _Attempt] = {}  # by serial number: those whose outcome is not yet in the database
        self._busy: set[str] = set()  # of "stored" and "unstored"
        self._delivering = Job(f"delivering to channel '{self._spec.title}'", OUTAGE_SECONDS)
        self._reading = Job(f"the outbox of channel '{self._spec.title}'")

    async def run(self) -> None:
        with self._delivering, self._reading:
            async with asyncio.TaskGroup() as both:
                both.create_task(self._deliver_stored())
                both.create_task(self._deliver_unstored())

    def hurry(self) -> None:
        """Stops keeping the pace, since the daemon is stopping. Chat services put up with a short burst."""
        self._hurried.set()
        self._busy |= {"stored", "unstored"}
        self.idle.clear()
        self._outbox.queued[self._channel].set()
        self._outbox.held[self._channel].set()

    async def _wait_idle(self, loop: str, woken: asyncio.Event, seconds: float | None) -> None:
        if not woken.is_set():
            if seconds is None or not self._awaits_turn:
                self._busy.discard(loop)
            if not self._busy:
                self.idle.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), seconds)

    async def _deliver_stored(self) -> None:
        queued = self._outbox.queued[self._channel]
        while True:
            queued.clear()
            try:
                pause = await self._deliver_next()
            except GatekeeperError as error:
                _log.error("channel '%s': %s", self._spec.title, error)
                self._reading.failed(str(error))
                pause = RETRY_SECONDS
            if pause is None or pause > 0:
                await self._wait_idle("stored", queued, pause)

    async def _deliver_unstored(self) -> None:
        """Send the alerts that the database has not taken. This never waits for it."""
        held = self._outbox.held[self._channel]
        while True:
            if self._outbox.unstored[self._channel]:
                await self._keep_pace()
            held.clear()
            notices, now = self._outbox.unstored[self._channel], time.time()
            grace = 0 if self._hurried.is_set() else _STORING_SECONDS
            dues = [max(notice.created + grace, notice.due, self._paused_until) for notice in notices]
            if not (ready := [notice for notice, due in zip(notices, dues, strict=True) if due <= now]):
                await self._wait_idle("unstored", held, min(dues) - now if dues else None)
                continue
            notices.remove(notice := min(ready, key=lambda each: (each.state, each.created)))
            if message := self._alert_message(notice):
                attempt = await self._attempt(notice, message)
                if attempt.outcome.problem is not None:
                    notice.attempts, notice.due = notice.attempts + 1, attempt.next_due
                    self._outbox.hold(notice)

    async def _deliver_next(self) -> float | None:
        """Sends the next stored notice if it is due. Gives how long to wait, or None if there is none."""
        try:
            await self._settle()
        except GatekeeperError:
            if await self._deliver_past_unsettled():
                return 0
            raise
        await self._keep_pace()
        async with self._store.transaction():
            notice = await self._outbox.next_for(self._channel)
            self._reading.succeeded()
            if notice is None:
                if not self._outbox.unstored[self._channel]:
                    self._delivering.succeeded()
                return None
            if (wait := max(notice.due, self._paused_until) - time.time()) > 0:
                return wait
            message = await self._message(notice)
            if message is None:
                await self._outbox.remove(notice)
                return 0
        await self._attempt_stored(notice, message)
        return 0

    async def _deliver_past_unsettled(self) -> bool:
        """Send a stored alert while the database can be read but not written. Says whether there was one."""
        await self._keep_pace()
        skipped = [serial for serial, attempt in self._unsettled.items() if attempt.next_due > time.time()]
        async with self._store.transaction():
            notice = await self._outbox.next_alert_for(self._channel, skipped)
        if notice is None or self._paused_until > time.time() or not (message := self._alert_message(notice)):
            return False
        await self._attempt_stored(notice, message)
        return True

    async def _attempt_stored(self, notice: Notice, message: Message) -> None:
        if not (attempt := await self._attempt(notice, message)).outcome.is_untried:
            self._unsettled[notice.serial] = attempt

    async def _keep_pace(self) -> None:
        if self._spec.is_for_people and (wait := self._next_send - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurried.wait(), wait)

    async def _attempt(self, notice: Notice, message: Message) -> _Attempt:
        outcome = await self._send(message)
        self._awaits_turn = outcome.is_untried and 0 < outcome.retry_after < _FLUSH_SECONDS
        if outcome.is_untried and outcome.problem is not None:
            self._paused_until = time.time() + min(max(outcome.retry_after, 0.05), _LONGEST_RETRY_AFTER_SECONDS)
            return _Attempt(notice, outcome, self._paused_until)
        self._next_send = time.monotonic() + _PACE_SECONDS
        if outcome.problem is None:
            self._failures = 0
            self._delivering.succeeded()
            return _Attempt(notice, outcome, math.inf)
        due = time.time() + self._back_off(notice, outcome)
        if outcome.channel_wide:
            self._paused_until = due
            self._delivering.failed(outcome.problem)
        return _Attempt(notice, outcome, due)

    async def _settle(self) -> None:
        """Saves the outcomes. Until that works they are remembered, so that a full disk has no message posted twice."""
        if not self._unsettled:
            return
        async with self._store.transaction():
            for notice, outcome, due in self._unsettled.values():
                if outcome.problem is None:
                    await self._outbox.mark_delivered(notice, outcome.handle)
                else:
                    await self._outbox.postpone(notice, due, whole_channel=outcome.channel_wide)
        self._unsettled.clear()

    def _alert_message(self, notice: Notice) -> Message | None:
        try:
            alert = msgspec.json.decode(notice.alert or "", type=Alert)
        except msgspec.DecodeError:
            return None
        return DeliverAlert(self._spec.title, notice.id, alert)

    async def _message(self, notice: Notice) -> Message | None:
        """What chat is sent for a notice. None if it is not to be sent after all."""
        if notice.alert is not None:
            return self._alert_message(notice)
        if (approval := await self._store.get_intact(notice.approval)) is None:
            return None
        # A program wants every event. A person wants only the latest, and no button that is dead already.
        if approval.state != notice.state and self._spec.is_for_people:
            return None
        content = Posted.of(approval, await self._store.body_to_post(approval))
        handle = await self._outbox.handle_of(notice)
        return Deliver(self._spec.title, notice.id, notice.state, notice.created, content, handle)

    async def _send(self, message: Message) -> Delivery:
        try:
            return await self._chat.call(message, Delivery, limits.CALL_SECONDS + limits.SERVICE_SECONDS)
        except CallFailed as error:  # this message may be the cause, so it must not stay at the head of the queue
            return Delivery(problem=str(error))

    def _back_off(self, notice: Notice, outcome: Delivery) -> float:
        tries = self._failures if outcome.channel_wide else notice.attempts
        self._failures += outcome.channel_wide
        wait = min(2.0 ** min(tries, 16), _LONGEST_BACKOFF_SECONDS) * random.uniform(1, 1.25)
        wait = max(wait, min(outcome.retry_after, _LONGEST_RETRY_AFTER_SECONDS))
        _log.error("channel '%s': %s; trying again in %.0fs", self._spec.title, outcome.problem, wait)
        return wait
