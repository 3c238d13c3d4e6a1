"""Watching the file of violations: raising alerts, and cutting sandboxes off.

It reads the file, so that what it tells is what was recorded. Its place in the file is saved in one transaction with
the alerts and the counts up to there, so a restart misses nothing. Neither reading nor alerting waits for the
database. A violation that could not be written comes as a message from its process instead.
"""

import asyncio
import math
import os
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec

from gatekeeper.approvals.store import alert_progress
from gatekeeper.approvals.store.approvals import ApprovalStore
from gatekeeper.approvals.store.outbox import Notice
from gatekeeper.audit import chain
from gatekeeper.audit.reader import RECORD_START, whole_lines
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import RETRY_SECONDS, Tasks, retry
from gatekeeper.daemon.control.sandbox import ControlledSandbox
from gatekeeper.ipc.messages.supervisor import OpenedRecords
from gatekeeper.policy.alert import RECORDS_FAILED, Alert, Merger, Tally
from gatekeeper.policy.approval import timestamp
from gatekeeper.policy.schema import Cut

_POLL_SECONDS = 0.1
_LOOKED_BACK_BYTES = 4 * limits.MIB
_LOOKED_BACK_SECONDS = 3600.0
_DATABASE_SECONDS = 1.0  # how long the first poll and the last wait for it
_OUTAGE_OVER_SECONDS = 3 * RETRY_SECONDS  # without word of a failure to write records
_REMINDER_SECONDS = 3600.0


class _Counts(msgspec.Struct):
    """What has been counted up to the saved place, and not yet acted on."""

    tallies: dict[str, dict[str, int]]  # by sandbox and severity
    merged: list[Alert]
    format: Literal[1] = 1


class AlertWatcher:
    """Turns violations into alerts in the outbox, and cuts off a sandbox that reaches a threshold.

    `cut` is called with the sandbox and the reason, and may raise GatekeeperError.
    """

    def __init__(
        self,
        record_writer: RecordWriter,
        store: ApprovalStore,
        sandboxes: dict[str, ControlledSandbox],
        cut: Callable[[str, str], Coroutine[Any, Any, None]],
    ) -> None:
        self.thresholds = Cut()
        self._record_writer = record_writer
        self._store = store
        self._outbox = store.outbox
        self._sandboxes = sandboxes
        self._cut = cut
        self._mark = chain.daemon_mark(store.daemon)
        self._merger = Merger()
        self._files = record_writer.files()
        self._offset = self._size()
        self._seen = record_writer.last_seq()  # the last record that was dealt with
        self._start = self._files, self._offset, self._seen
        self._counted: set[str] = set()  # sandboxes whose tallies have grown
        self._cutting: set[str] = set()
        self._unrecorded_cuts = deque[str](maxlen=256)  # their records are written later
        self._failure_reported = self._failure_alerted = -math.inf
        self._has_changed, self._is_saved = asyncio.Event(), asyncio.Event()
        self._tasks = Tasks(essential=True)
        self._looking = asyncio.Lock()

    @property
    def is_wanted(self) -> bool:
        return self._outbox.takes_alerts or self.thresholds != Cut()

    def start(self) -> None:
        self._tasks.start(self.run())

    async def finish(self) -> None:
        """Alerts on the last violations and the merged ones, as the daemon stops."""
        if self.is_wanted:
            with suppress(GatekeeperError):
                await self._poll(is_last=True)
            await self._until_saved()

    async def run(self) -> None:
        self._tasks.start(self._keep_saved())
        await self._until_saved()
        while True:
            await retry("watching for violations", self._poll)
            await asyncio.sleep(_POLL_SECONDS if self.is_wanted else 1)

    async def _poll(self, *, is_last: bool = False) -> None:
        """Handles the new violations. Raises GatekeeperError if the file cannot be read."""
        try:
            async with self._looking:
                await self._read_new()
        except (OSError, GatekeeperError) as error:
            raise _unreadable(error) from None
        finally:
            for summary in self._merger.summaries(math.inf if is_last else time.monotonic()):
                self._outbox.raise_alert(summary)
            if self._outbox.has_unstored:
                self._changed()
            self._cut_those_past_a_threshold()

    def take_unrecorded(self, alert: Alert) -> None:
        """Handles a violation whose record could not be written."""
        if alert.id not in self._unrecorded_cuts:
            self._handle(alert)
            if alert.kind == "cut":
                self._unrecorded_cuts.append(alert.id)

    def records_failed(self, cause: str) -> None:
        """Alert once for each outage, however many processes report it, and remind while it lasts."""
        now, record_writer = time.monotonic(), self._record_writer
        if now - self._failure_reported > _OUTAGE_OVER_SECONDS or now - self._failure_alerted > _REMINDER_SECONDS:
            self._failure_alerted = now
            where = record_writer.new_id(), record_writer.now(), record_writer.node
            self._outbox.raise_alert(Alert(*where, "", "", "", {}, "critical", RECORDS_FAILED, cause, recorded=False))
        self._failure_reported = now

    async def _read_new(self) -> None:
        current = self._record_writer.files()
        if not self.is_wanted:
            self._files, self._seen = current, self._record_writer.last_seq()
            self._offset = self._size()
            return
        await self._read_on()
        if current is not self._files:  # and nobody writes to the old one any more
            self._files, self._offset = current, 0
            await self._read_on()

    async def _read_on(self) -> None:
        if self._size() < self._offset:  # someone has truncated it
            self._offset = 0
        async for alerts, offset in self._violations(self._files, self._offset):
            self._offset = offset
            for alert in alerts:
                if alert.seq > self._seen:
                    self._seen = alert.seq
                    if alert.id not in self._unrecorded_cuts:
                        self._handle(alert)

    async def _violations(self, files: OpenedRecords, offset: int) -> AsyncIterator[tuple[list[Alert], int]]:
        """This daemon's recent violations from an offset on, in batches, each with the offset after it."""
        prefix, oldest = f'{{"format":1,"id":"{self._mark}.'.encode(), timestamp(time.time() - _LOOKED_BACK_SECONDS)
        while True:
            lines, end = whole_lines(files.readable[1].fileno(), offset)
            if end == offset:
                return
            alerts, offset = [], end
            for line in lines:
                whole = line[line.rfind(RECORD_START) :]  # it may follow a copy that a full disk cut short
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    if whole.startswith(prefix) and (alert := msgspec.json.decode(whole, type=Alert)).time >= oldest:
                        alerts.append(alert)
            yield alerts, offset
            await asyncio.sleep(0)

    def _handle(self, alert: Alert) -> None:
        if self._outbox.wants(alert):
            self._changed()
            if self._merger.is_new(alert, time.monotonic()):
                self._outbox.raise_alert(alert)
        sandbox = self._sandboxes.get(alert.sandbox)
        if sandbox is None or self.thresholds == Cut():
            return
        self._changed()
        if sandbox.policy.is_cut or alert.kind == "cut":  # it starts afresh if the cut is undone
            sandbox.tally = Tally()
        elif sandbox.tally.add(alert):
            self._counted.add(alert.sandbox)

    def _cut_those_past_a_threshold(self) -> None:
        counted, self._counted = self._counted, set()
        for sandbox in counted - self._cutting:
            if self._reason_to_cut(sandbox):
                self._cutting.add(sandbox)
                self._tasks.start(retry("cutting a sandbox off", partial(self._cut_off, sandbox)))

    def _reason_to_cut(self, sandbox_id: str) -> str | None:
        sandbox = self._sandboxes.get(sandbox_id)
        return None if sandbox is None or sandbox.policy.is_cut else sandbox.tally.reason_to_cut(self.thresholds)

    async def _cut_off(self, sandbox: str) -> None:
        try:
            if why := self._reason_to_cut(sandbox):
                await self._cut(sandbox, why)
        except GatekeeperError:
            await asyncio.sleep(limits.DRAIN_SECONDS + 1)  # if it was just ending, it is gone by then
            if self._reason_to_cut(sandbox):
                raise
        self._cutting.discard(sandbox)

    def _changed(self) -> None:
        self._has_changed.set()
        self._is_saved.clear()

    async def _until_saved(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_saved.wait(), _DATABASE_SECONDS)

    async def _keep_saved(self) -> None:
        await retry("catching up on alerts", self._catch_up)
        if self.is_wanted:
            self._changed()
        while True:
            if not self._has_changed.is_set():
                self._is_saved.set()
            await self._has_changed.wait()
            await retry("saving alerts", self._save)

    async def _catch_up(self) -> None:
        """Take up the last control process's counts, and the violations that it had not dealt with."""
        async with self._store.transaction():
            rows = await alert_progress.load(self._store.database, self._mark)
        files, offset, began = self._start
        for seen, counts in rows:
            batches = self._violations(files, max(0, offset - _LOOKED_BACK_BYTES))
            try:
                missed = [alert async for alerts, _ in batches for alert in alerts if seen < alert.seq <= began]
            except OSError as error:
                raise _unreadable(error) from None
            with suppress(msgspec.DecodeError):  # there are none, or they are a later version's
                self._restore(msgspec.json.decode(counts or b"", type=_Counts))
            for alert in missed:
                self._handle(alert)
        del self._start  # its descriptors would keep a deleted file on the disk

    def _restore(self, counts: _Counts) -> None:
        for summary in counts.merged:
            self._outbox.raise_alert(summary)
        for sandbox in counts.tallies.keys() & self._sandboxes.keys():
            if not self._sandboxes[sandbox].policy.is_cut:
                self._sandboxes[sandbox].tally.counts += Counter(counts.tallies[sandbox])
                self._counted.add(sandbox)

    async def _save(self) -> None:
        notices: list[Notice] = []
        try:
            async with self._store.transaction():
                self._has_changed.clear()
                notices = self._outbox.take_unstored()
                tallies = {key: dict(each.tally.counts) for key, each in self._sandboxes.items() if each.tally.counts}
                seen, counts = self._seen, msgspec.json.encode(_Counts(tallies, self._merger.pending()))
                await self._outbox.store(notices)
                await alert_progress.save(self._store.database, self._mark, seen, counts)
        except GatekeeperError:
            for notice in notices:
                self._outbox.hold(notice)
            raise

    def _size(self) -> int:
        return os.fstat(self._files.readable[1].fileno()).st_size


def _unreadable(error: Exception) -> GatekeeperError:
    return GatekeeperError(f"cannot read violations.jsonl: {getattr(error, 'strerror', error)}")
