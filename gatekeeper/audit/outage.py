"""What a process of the daemon does while it cannot write its records."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from gatekeeper.audit import chain
from gatekeeper.audit.reader import whole_lines
from gatekeeper.audit.writer import RecordWriter, failure_of
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import RETRY_SECONDS, Job, Tasks
from gatekeeper.ipc.messages.supervisor import OpenedRecords, WriterHandle
from gatekeeper.policy.alert import Alert

POSTPONED_RECORDS = 4096

# These happen even if they cannot be recorded.
_POSTPONED_KINDS = ("cut", "restore", "mark", "resume", "stop", "end", "reload")


class ReportingWriter(RecordWriter):
    """A record writer that reports its failures, and makes up for them once it can write again.

    `failed` is told the cause at the first failure, and again every few seconds while the outage lasts. `unrecorded`
    is given each violation that did not reach the file. Afterwards a `gap` record says how many records are missing.
    """

    def __init__(
        self,
        writer_handle: WriterHandle,
        reopen: Callable[[], OpenedRecords],
        node: str,
        policy: str,
        failed: Callable[[str], None],
        unrecorded: Callable[[Alert], None],
    ) -> None:
        super().__init__(writer_handle, reopen, node, policy)
        self._failed = failed
        self._unrecorded = unrecorded
        self._postponed = deque[dict[str, Any]]()
        self._gap: dict[str, Any] | None = None
        self._job = Job("writing records")
        self._is_recovering = False
        self._tasks = Tasks(essential=True)

    def append(self, record: dict[str, Any]) -> None:
        """Writes a record. If that fails it raises RecordNotWritten, unless the record can be written later."""
        if record.get("kind") not in _POSTPONED_KINDS or len(self._postponed) >= POSTPONED_RECORDS:
            super().append(record)
            return
        self._postponed.append(record)
        if self._head.is_free():
            self._write_postponed(record)
        else:
            self._tasks.start(self._write_when_free(record))

    async def _write_when_free(self, record: dict[str, Any]) -> None:
        await self.until_free()
        self._write_postponed(record)

    def _write_postponed(self, record: dict[str, Any]) -> None:
        if failure := self.catch_up():
            self._begin_outage(failure)
            if "severity" in record:
                self._report(msgspec.json.encode(record))

    def lost(self, count: int, cause: str) -> None:
        """Count records for the next `gap`."""
        self._gap = self._gap or {"since": self.now(), "note": cause}
        self.count_missing(count)

    def flush(self) -> str | None:
        lines = self.queued
        if failure := super().flush():
            lost = [line for line in lines if not line.written]
            self.lost(len(lost), failure)
            self._begin_outage(failure)
            for line in lost:
                if line.is_violation:
                    self._report(line.text + b"}")
        return failure

    def catch_up(self) -> str | None:
        """Write what was postponed, and the record of the gap. Gives the reason if that fails."""
        self.flush()
        while self._postponed:
            if failure := self._write_again(self._postponed[0]):
                return failure
            self._postponed.popleft()
        if self.has_missing():
            try:
                self.write_gap(self._gap or {"since": None, "note": "another process could not write them"})
            except (OSError, GatekeeperError) as error:
                return failure_of(error)
        self._gap = None
        return None

    def _write_again(self, record: dict[str, Any]) -> str | None:
        (_, start), line = self.place(), self.queue(record, "severity" in record)
        if failure := super().flush():
            self.counts["record_failures",] -= self._is_recovering  # an outage counts only its first attempt
            if not (line.is_violation and self._is_in_audit_file(line.text, start)):
                return failure
            self._failed(failure)  # only its copy among the violations is missing
            self._report(line.text + b"}")
        return None

    def _is_in_audit_file(self, text: bytes, start: int) -> bool:
        with suppress(OSError, GatekeeperError):
            lines, _ = whole_lines(self.files().readable[0].fileno(), start)
            return any(line.startswith(text) and chain.link_of(line + b"\n") for line in lines)
        return False

    def _report(self, violation: bytes) -> None:
        with suppress(msgspec.DecodeError, GatekeeperError):  # the failure itself has been reported
            self._unrecorded(msgspec.structs.replace(msgspec.json.decode(violation, type=Alert), recorded=False))

    def _begin_outage(self, failure: str) -> None:
        self._job.failed(failure)
        if not self._is_recovering:
            self._is_recovering = True
            self._tasks.start(self._recover())
            self._failed(failure)

    async def _recover(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            await self.until_free()
            if not (failure := self.catch_up()):
                break
            self._failed(failure)
        self._is_recovering = False
        self._job.succeeded()
