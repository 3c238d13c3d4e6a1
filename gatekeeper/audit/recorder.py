"""The records of one sandbox."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from gatekeeper.audit.entries import OutcomeRecord, VerdictRecord
from gatekeeper.audit.writer import FORMAT, Line, RecordWriter
from gatekeeper.core import limits
from gatekeeper.core.tasks import next_turn
from gatekeeper.core.text import clipped
from gatekeeper.ipc.messages.launch import Denial
from gatekeeper.net.batching import current_batcher
from gatekeeper.policy.budgets import Bucket
from gatekeeper.policy.model import Identity, Verdict

_log = logging.getLogger(__name__)
_complaints = Bucket(5, 0.1, time.monotonic())  # standard error may be on the disk that is full


class Attempt(Struct, gc=False):
    """What the records say of one attempt to get out. It is filled in as more becomes known."""

    kind: str
    host: str
    port: int | None
    method: str | None = None
    path: str | None = None
    scheme: str | None = None
    details: dict[str, object] | None = None  # what the rules read of a git, GraphQL or MCP request
    address: str | None = None
    approval: str | None = None
    approver: str | None = None
    status: int | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
    error: str | None = None
    record: str | None = None  # the id of its first line, once that is written
    seconds: float | None = None  # how long a connection to PostgreSQL lasted


def recorded_path(target: str) -> str:
    """A request's path as a record gives it: without the query, and without a whole URL's host and password."""
    path = target.partition("?")[0]
    if not path.startswith("/") and path != "*":
        path = "/" + "".join(path.split("/", 3)[3:])
    return clipped(path, limits.RECORD_TEXT_CHARACTERS)


def _would_be(record: VerdictRecord, refusal: Verdict) -> VerdictRecord:
    reason = clipped(f"would be refused: {refusal.reason}", limits.RECORD_TEXT_CHARACTERS)
    return replace(record, decision="allow", would="deny", rule=refusal.rule, reason=reason, severity="low")


class Recorder:
    """Writes the records of one sandbox. `report` is told of each refusal, for its launcher."""

    def __init__(
        self, record_writer: RecordWriter, sandbox: Identity, report: Callable[[Denial], None] | None = None
    ) -> None:
        self._record_writer = record_writer
        self.sandbox = sandbox  # replaced when it gets a mark
        self._report = report
        self._rate = Bucket(limits.REFUSAL_RECORD_BURST, limits.REFUSAL_RECORDS_PER_SECOND, time.monotonic())
        self._merged: dict[tuple[object, ...], VerdictRecord] = {}

    def event(self, kind: str, **fields: Any) -> None:
        """Record something other than a crossing. Raises RecordNotWritten."""
        self._record_writer.append(self._event(kind, fields))

    def event_soon(self, kind: str, **fields: Any) -> None:
        """Record something that has happened, whether or not it can be written down."""
        self._record_writer.queue(self._event(kind, fields), False)
        self._write_queue()

    async def until_free(self) -> None:
        """Await this before `event`, which would otherwise wait for the lock in the event loop."""
        await self._record_writer.until_free()

    async def written(self) -> None:
        """Waits for records that are held up because another process has the lock."""
        await self._record_writer.flushed()

    def _event(self, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
        record_writer, sandbox = self._record_writer, self.sandbox
        who = {"sandbox": sandbox.id, "user": sandbox.user, "principal": sandbox.principal, "labels": sandbox.labels}
        if sandbox.sudo_user:
            who["sudo_user"] = sandbox.sudo_user
        if sandbox.pod:
            who["pod"] = asdict(sandbox.pod)
        if sandbox.marks:
            who["marks"] = sandbox.marks
        return record_writer.new_record() | {
            "node": record_writer.node,
            **who,
            "kind": kind,
            **fields,
            "policy": record_writer.policy,
        }

    async def allowed(self, attempt: Attempt, verdict: Verdict) -> None:
        """Record an `allow` before any of its bytes leaves. Raises RecordNotWritten.

        Under load, the records of one turn of the loop are written together.
        """
        record_writer, record = self._record_writer, self._describe(attempt, verdict)
        if verdict.waived is not None:
            record = _would_be(record, verdict.waived)
        is_batched = verdict.waived is None and current_batcher().busy
        line = self._queue(record) if is_batched else record_writer.queue(record, record.severity is not None)
        try:
            if is_batched:
                await next_turn()
            while not line.written and line.failure is None:
                record_writer.flush_soon()
                if not line.written:
                    await record_writer.flushed()
            record_writer.confirm(line)
        except asyncio.CancelledError:
            self._write_queue()
            raise
        finally:
            if line.failure is None:  # then even a crossing that was cancelled needs an outcome
                self._count_allowed(attempt, verdict, record)

    def allowed_already(self, attempt: Attempt, verdict: Verdict) -> None:
        """Record an `allow` that has nothing left to stop, if it can be written down."""
        record = self._describe(attempt, verdict)
        if verdict.waived is not None:
            record = _would_be(record, verdict.waived)
        line = self._record_writer.queue(record, record.severity is not None)
        self._write_queue()
        if line.failure is None:
            self._count_allowed(attempt, verdict, record)

    def _count_allowed(self, attempt: Attempt, verdict: Verdict, record: VerdictRecord) -> None:
        attempt.record = record.id
        self._record_writer.counts["crossings", attempt.kind, "allow"] += 1
        if verdict.waived is not None and self._rate.take(1, time.monotonic()):
            self._tell(record, verdict.waived.next)

    def observed(self, attempt: Attempt, refusal: Verdict, kind: str = "budget") -> None:
        """Record that a budget, or a package's age, would have stopped an allowed crossing, but for `mode: observe`."""
        record = _would_be(self._describe(attempt, refusal), refusal)
        self._refusal(replace(record, kind=kind, about=attempt.record), refusal.next)

    def finished(self, attempt: Attempt) -> None:
        """Add the outcome of a crossing that was allowed. It is written at the end of this turn of the loop."""
        if attempt.record is None:
            return
        record_writer = self._record_writer
        record_writer.counts["bytes", "sent"] += attempt.bytes_sent
        record_writer.counts["bytes", "received"] += attempt.bytes_received
        record = OutcomeRecord(
            FORMAT,
            attempt.record,
            record_writer.now(),
            self.sandbox.id,
            attempt.kind,
            attempt.host,
            attempt.port,
            "allow",
            attempt.bytes_sent,
            attempt.bytes_received,
            attempt.status,
            attempt.error,
            attempt.seconds,
        )
        self._queue(record)

    def refused(self, attempt: Attempt, verdict: Verdict) -> None:
        """Record a `deny` or an `ask`. The refusal stands even if it cannot be written down."""
        record = self._describe(attempt, verdict)
        if verdict.decision == "deny":
            record.severity = verdict.severity or "high"
            self._record_writer.counts["violations", record.severity] += 1
        self._record_writer.counts["crossings", attempt.kind, verdict.decision] += 1
        self._refusal(record, verdict.next)

    def _refusal(self, record: VerdictRecord, next_step: str | None) -> None:
        if self._rate.take(1, time.monotonic()):
            self._append_quietly(record)
            self._tell(record, next_step)
            return
        # A flood of one kind must not hide a graver refusal, so each severity is counted apart.
        if not self._merged:
            asyncio.get_running_loop().call_later(1, self.flush)
        shared = self._merged.setdefault((record.kind, record.would, record.severity), record)
        shared.count = (shared.count or 0) + 1

    def violation(self, attempt: Attempt, credential: str | None, reason: str) -> None:
        """Record that part of an allowed crossing's response was withheld."""
        record = self._describe(attempt, Verdict("deny", reason, credential=credential))
        self._record_writer.counts["violations", "high"] += 1
        self._append_quietly(replace(record, kind="scrub", severity="high", about=attempt.record))

    def report_failure(self, attempt: Attempt) -> None:
        """Tell the launcher why an allowed crossing did not get through."""
        verdict = Verdict("allow", attempt.error or "")
        self._record_writer.counts["failures",] += 1
        if self._rate.take(1, time.monotonic()):
            self._tell(self._describe(attempt, verdict), None)

    def flush(self) -> None:
        merged, self._merged = self._merged, {}
        for record in merged.values():
            self._append_quietly(record)
            self._tell(record, None)
        self._write_queue()

    def _describe(self, attempt: Attempt, verdict: Verdict) -> VerdictRecord:
        record_writer, sandbox = self._record_writer, self.sandbox
        record = VerdictRecord(
            FORMAT,
            record_writer.new_id(),
            record_writer.now(),
            record_writer.node,
            sandbox.id,
            sandbox.user,
            sandbox.principal,
            sandbox.labels,
            attempt.kind,
            attempt.host,
            attempt.port,
            verdict.decision,
            verdict.rules[0] if verdict.rules else None,
            clipped(verdict.reason, limits.RECORD_TEXT_CHARACTERS),
            record_writer.policy,
            attempt.address,
            attempt.scheme,
            attempt.method,
            attempt.path,
            verdict.credential,
            attempt.approval,
            attempt.approver,
            sandbox.sudo_user,
            sandbox.pod,
            sandbox.marks or None,
        )
        return replace(record, **attempt.details) if attempt.details else record

    def _tell(self, record: VerdictRecord, next_step: str | None) -> None:
        if self._report is not None:
            known = {name: getattr(record, name, None) for name in Denial.__struct_fields__}
            self._report(Denial(**known | {"next": next_step}))  # type: ignore[arg-type]

    def _queue(self, record: VerdictRecord | OutcomeRecord) -> Line:
        if not self._record_writer.queued:
            asyncio.get_running_loop().call_soon(self._write_queue)
        return self._record_writer.queue(record, False)

    def _write_queue(self) -> None:
        if (failure := self._record_writer.flush_soon()) and _complaints.take(1, time.monotonic()):
            _log.error("%s", failure)

    def _append_quietly(self, record: VerdictRecord) -> None:
        self._record_writer.queue(record, record.severity is not None)
        self._write_queue()
