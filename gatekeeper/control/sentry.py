"""Watching the file of violations: raising alerts, and cutting sandboxes off.

It reads the file, not messages, so that what it tells is what was recorded, and a restart misses nothing.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from gatekeeper import limits
from gatekeeper.alert import Alert, Merger
from gatekeeper.approval import timestamp
from gatekeeper.config.daemon_schema import Cut
from gatekeeper.control.outbox import Outbox
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.store import RETRY_SECONDS, Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.records import chain
from gatekeeper.records.following import whole_lines
from gatekeeper.records.journal import Journal
from gatekeeper.records.reader import RECORD_START
from gatekeeper.tasks import Tasks

_log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.1
_LOOKED_BACK_BYTES = 4 * limits.MIB
_LOOKED_BACK_SECONDS = 3600.0


class Sentry:
    """`cut` is called with a sandbox and the reason."""

    def __init__(
        self,
        journal: Journal,
        store: Store,
        outbox: Outbox,
        sandboxes: dict[str, ControlledSandbox],
        cut: Callable[[str, str], Coroutine[Any, Any, None]],
    ) -> None:
        self.thresholds = Cut()
        self._journal = journal
        self._store = store
        self._outbox = outbox
        self._sandboxes = sandboxes
        self._cut = cut
        self._mark = chain.daemon_mark(outbox.daemon)
        self._merger = Merger()
        self._files = journal.files()
        self._offset = self._size()
        self._began = journal.last_seq()
        self._seen = 0  # the last record that was dealt with
        self._must_save = False
        self._cutting: set[str] = set()
        self._cuts = Tasks()
        self._untold: list[Alert] = []
        self._looking = asyncio.Lock()

    @property
    def is_wanted(self) -> bool:
        return self._outbox.takes_alerts or self.thresholds != Cut()

    async def run(self) -> None:
        async with self._store.transaction() as database:
            rows = await database.execute_fetchall("SELECT seq FROM watched WHERE daemon = ?", [self._mark])
            for (seen,) in rows:
                self._seen = min(seen, self._began)  # the numbers start again if the records are cleared away
                self._offset = max(0, self._offset - _LOOKED_BACK_BYTES)
        saved = None
        while True:
            is_wanted = self.is_wanted
            try:
                if is_wanted:
                    await self.look()
                    saved = saved or await self._save()
                else:
                    self._files = self._journal.files()
                    self._offset = self._size()
            except GatekeeperError as error:
                _log.error("%s", error)
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(_LOOK_SECONDS if is_wanted else 1)

    async def look(self, *, is_last: bool = False) -> None:
        async with self._looking:
            current = self._journal.files()
            await self._read_on()
            if current is not self._files:  # and nobody writes to the old one any more
                self._files, self._offset = current, 0
                await self._read_on()
            self._untold += self._merger.summaries(math.inf if is_last else time.monotonic())
            if self._untold or self._must_save:
                await self._save()

    async def _read_on(self) -> None:
        prefix, oldest = f'{{"format":1,"id":"{self._mark}.'.encode(), timestamp(time.time() - _LOOKED_BACK_SECONDS)
        if self._size() < self._offset:  # someone has truncated it
            self._offset = 0
        while True:
            lines, offset = whole_lines(self._files.readable[1].fileno(), self._offset)
            if offset == self._offset:
                return
            self._offset = offset
            for line in lines:
                with suppress(msgspec.DecodeError):
                    whole = line[line.rfind(RECORD_START) :]  # it may follow a copy that a full disk cut short
                    alert = msgspec.json.decode(whole, type=Alert) if whole.startswith(prefix) else None
                    if alert is not None and alert.seq > self._seen and alert.time >= oldest:
                        self._take(alert)
            await asyncio.sleep(0)

    def _take(self, alert: Alert) -> None:
        self._seen = alert.seq
        if self._outbox.wants(alert) and self._merger.is_news(alert, time.monotonic()):
            self._untold = [*self._untold[-limits.QUEUED_ALERTS :], alert]
        sandbox = self._sandboxes.get(alert.sandbox)
        if sandbox is None:
            return
        if sandbox.judge.is_cut or alert.kind == "cut":
            self._must_save = True  # or a restart would count these again, and repeat a cut that was undone
        elif (why := sandbox.tally.reason_to_cut(alert, self.thresholds)) and alert.sandbox not in self._cutting:
            self._cutting.add(alert.sandbox)
            cut = self._cuts.start(self._cut(alert.sandbox, why))  # no alert waits for it
            cut.add_done_callback(lambda _: self._cutting.discard(alert.sandbox))

    async def _save(self) -> bool:
        async with self._store.transaction() as database:
            for alert in self._untold:
                await self._outbox.raise_alert(database, alert)
            row = self._mark, self._seen or self._journal.last_seq(), time.time()
            await database.execute("INSERT OR REPLACE INTO watched VALUES (?, ?, ?)", row)
        self._untold, self._must_save = [], False
        return True

    def _size(self) -> int:
        return os.fstat(self._files.readable[1].fileno()).st_size
