"""Following the record files for one destination: at least once, in order, and one batch at a time."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec

from gatekeeper.audit.archive import RecordFile
from gatekeeper.audit.cursors import check_of
from gatekeeper.audit.reader import whole_lines
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Job
from gatekeeper.export.destination import Destination, Entry, Refused
from gatekeeper.ipc.messages.export import Cursor, ExportState, Unsent
from gatekeeper.linux.files import Descriptor, sealed_file

_POLL_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 0.5
_REFUSALS = 3  # in a row of one record. A collector also answers 400 to a body that it failed to read.

_log = logging.getLogger(__name__)

type Advance = Callable[[Cursor | None, Descriptor | None], Awaitable[Unsent]]


class Sender:
    """Sends one destination its records. `advance` stores a cursor with its origins, and opens what follows it."""

    def __init__(self, destination: Destination, advance: Advance) -> None:
        self._destination = destination
        self._advance = advance
        self._state = ExportState(destination.spec.title)
        self._name = f"export '{self._state.name}'"
        self._job = Job(self._name, limits.EXPORT_PATIENCE_SECONDS)
        self._rejections = Job(self._name)
        self._rejected_at = self._oldest = self._not_before = 0.0
        self._batch = limits.EXPORT_BATCH_RECORDS
        self._refusals = 0
        self._sent: Cursor | None = None  # until the supervisor has stored it
        self._origins: Descriptor | None = None  # likewise
        self._has_begun = False
        self._is_last = asyncio.Event()

    def state(self) -> ExportState:
        return msgspec.structs.replace(self._state, lag=max(0, time.time() - self._oldest) if self._oldest else 0)

    def finish(self) -> None:
        """Have `run` return once everything is sent, or after the next failure."""
        self._is_last.set()

    async def run(self) -> None:
        backoff = _FIRST_RETRY_SECONDS
        while True:
            is_last = self._is_last.is_set()
            try:
                if not is_last or time.monotonic() >= self._not_before:
                    is_more = await self._step()
                    backoff = _FIRST_RETRY_SECONDS
                    if is_more:
                        continue
                pause = _POLL_SECONDS
            except (GatekeeperError, OSError) as error:
                self._failed(str(error))
                asked = min(getattr(error, "retry_after", 0), limits.EXPORT_RETRY_AFTER_SECONDS)
                self._not_before = time.monotonic() + asked
                pause = max(asked, backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, limits.EXPORT_RETRY_SECONDS)
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_last.wait(), pause)

    async def _step(self) -> bool:
        """Sends one batch. Gives whether to go on at once."""
        if time.monotonic() - self._rejected_at > limits.EXPORT_REJECTION_SECONDS:
            self._rejections.succeeded()
        if (unsent := await self._store()).file is None:
            self._succeeded()
            return False
        if not self._has_begun and unsent.origins is not None:
            self._destination.origins.restore(unsent.origins.read_all())
        self._has_begun = True
        file, start = RecordFile(unsent.file), unsent.cursor.offset
        lines, end = whole_lines(file, start)
        is_more = unsent.is_archive or unsent.backlog - (end - start) > limits.MIB // 16 or len(lines) > self._batch
        if len(lines) > self._batch:
            del lines[self._batch :]
            end = start + sum(len(line) + 1 for line in lines)
        elif end == start and unsent.is_archive:  # it ends in a line that was cut short
            end = file.size()
        if entries := [entry for line in lines if (entry := Entry.of(line))]:
            self._oldest = entries[0].milliseconds / 1000
            if not await self._deliver(entries):
                return True
            if changed := self._destination.origins.delivered(entry.record for entry in entries):
                self._origins = sealed_file(changed)
        self._succeeded()
        if end == start:
            return False
        self._sent = Cursor(unsent.cursor.file, end, check_of(file, end))
        if is_more or self._is_last.is_set():
            return True
        await self._store()
        return False

    async def _store(self) -> Unsent:
        unsent = await self._advance(self._sent, self._origins)
        self._sent = self._origins = None
        self._state.backlog, self._state.is_standby = unsent.backlog, unsent.file is None
        return unsent

    async def _deliver(self, entries: Sequence[Entry]) -> bool:
        """Gives False if the batch is to be sent again, in smaller ones if it can be."""
        try:
            rejected = await self._destination.send(entries)
            self._batch = min(limits.EXPORT_BATCH_RECORDS, self._batch + 1 + self._batch // 16)
        except Refused:
            if len(entries) > 1:
                self._batch = len(entries) // 2
                return False
            self._refusals = (self._refusals + 1) % _REFUSALS
            if self._refusals:
                return False
            # A destination that refuses this too refuses everything, and no record may be given up for that.
            await self._destination.send([self._stand_in(entries[0])])
            rejected = 1
        self._refusals = 0
        self._state.sent += len(entries) - rejected
        if rejected:
            self._state.rejected += rejected
            first, last = (entry.record.get("seq") for entry in (entries[0], entries[-1]))
            cause = f"the destination rejected {rejected} of the records {first} to {last}"
            _log.error("%s: %s", self._name, cause)
            self._rejections.failed(cause)
            self._rejected_at = time.monotonic()
        return True

    def _stand_in(self, refused: Entry) -> Entry:
        now = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        record = {"format": 1, "time": now, "node": self._destination.node, "kind": "unexported"}
        fields = record | {"refused": refused.record.get("seq")}
        return Entry(msgspec.json.encode(fields), fields)

    def _failed(self, cause: str) -> None:
        self._state.failures += 1
        self._state.problem = cause[:300]
        self._job.failed(cause)

    def _succeeded(self) -> None:
        self._state.problem, self._oldest = None, 0
        self._job.succeeded()
