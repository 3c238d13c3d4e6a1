"""The records of one sandbox."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gatekeeper import limits
from gatekeeper.ipc.messages import Denial
from gatekeeper.policy.bucket import Bucket
from gatekeeper.policy.model import Identity, Verdict
from gatekeeper.records.journal import FORMAT, Journal, RecordNotWritten
from gatekeeper.text import clipped

_log = logging.getLogger(__name__)


class Crossing(Struct):
    """One attempt to get out, filled in as more of it becomes known."""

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

    @staticmethod
    def of_request(host: str, port: int, method: str, target: str) -> "Crossing":
        path = target.partition("?")[0]
        if not path.startswith("/") and path != "*":  # a whole URL, which could hold a password
            path = "/" + "".join(path.split("/", 3)[3:])
        return Crossing("http", host, port, method, clipped(path, limits.RECORD_TEXT_CHARACTERS))


def _would_be(refusal: Verdict) -> dict[str, Any]:
    reason = clipped(f"would be refused: {refusal.reason}", limits.RECORD_TEXT_CHARACTERS)
    return {"decision": "allow", "would": "deny", "rule": refusal.rule, "reason": reason, "severity": "low"}


class Recorder:
    def __init__(self, journal: Journal, sandbox: Identity, report: Callable[[Denial], None] | None = None) -> None:
        self._journal = journal
        self._sandbox = sandbox
        self._report = report
        self._who = {
            "node": journal.node,
            "sandbox": sandbox.id,
            "user": sandbox.user,
            "principal": sandbox.principal,
            "labels": sandbox.labels,
        }
        self._rate = Bucket(limits.REFUSAL_RECORD_BURST, limits.REFUSAL_RECORDS_PER_SECOND, time.monotonic())
        self._merged: dict[tuple[object, ...], dict[str, Any]] = {}

    def event(self, kind: str, **fields: Any) -> None:
        """Raises RecordNotWritten."""
        record = self._journal.new_record() | self._who
        self._journal.append(record | {"kind": kind, **fields, "policy": self._journal.policy})

    def allowed(self, crossing: Crossing, verdict: Verdict) -> None:
        """Call before a byte leaves. Raises RecordNotWritten."""
        record = self._describe(crossing, verdict)
        if verdict.waived is not None:
            record |= _would_be(verdict.waived)
        self._journal.append(record)
        crossing.record = record["id"]
        self._journal.counts["crossings", crossing.kind, "allow"] += 1
        if verdict.waived is not None and self._rate.take(1, time.monotonic()):
            self._tell(record, verdict.waived.next)

    def observed(self, crossing: Crossing, refusal: Verdict) -> None:
        """Record that a budget would have stopped an allowed crossing, but for `mode: observe`."""
        record = self._describe(crossing, refusal) | _would_be(refusal)
        self._refusal(record | {"kind": "budget", "about": crossing.record}, refusal.next)

    def finished(self, crossing: Crossing) -> None:
        """Add the outcome of a crossing that was allowed."""
        if crossing.record is None:
            return
        record = {
            "format": FORMAT,
            "id": crossing.record,
            "time": self._journal.now(),
            "sandbox": self._sandbox.id,
            "kind": crossing.kind,
            "host": crossing.host,
            "port": crossing.port,
            "decision": "allow",
            "bytes_sent": crossing.bytes_sent,
            "bytes_received": crossing.bytes_received,
        }
        counts = self._journal.counts
        counts["bytes", "sent"] += crossing.bytes_sent
        counts["bytes", "received"] += crossing.bytes_received
        if crossing.status is not None:
            record["status"] = crossing.status
        if crossing.error is not None:
            record["error"] = crossing.error
        self._append_quietly(record)

    def refused(self, crossing: Crossing, verdict: Verdict) -> None:
        """Record a `deny` or an `ask`. The refusal stands even if it cannot be written down."""
        record = self._describe(crossing, verdict)
        if verdict.decision == "deny":
            record["severity"] = verdict.severity or "high"
            self._journal.counts["violations", record["severity"]] += 1
        self._journal.counts["crossings", crossing.kind, verdict.decision] += 1
        self._refusal(record, verdict.next)

    def _refusal(self, record: dict[str, Any], next_step: str | None) -> None:
        if self._rate.take(1, time.monotonic()):
            self._append_quietly(record)
            self._tell(record, next_step)
            return
        # A flood of one kind must not hide a graver refusal, so each severity is counted apart.
        if not self._merged:
            asyncio.get_running_loop().call_later(1, self.flush)
        shared = self._merged.setdefault((record["kind"], record.get("would"), record.get("severity")), record)
        shared["count"] = shared.get("count", 0) + 1

    def violation(self, crossing: Crossing, credential: str | None, reason: str) -> None:
        """Record that part of an allowed crossing's response was withheld."""
        record = self._describe(crossing, Verdict("deny", reason, credential=credential))
        self._journal.counts["violations", "high"] += 1
        self._append_quietly(record | {"kind": "scrub", "severity": "high", "about": crossing.record})

    def failed(self, crossing: Crossing) -> None:
        """Tell the launcher why an allowed crossing did not get through."""
        verdict = Verdict("allow", crossing.error or "")
        self._journal.counts["failures",] += 1
        if self._rate.take(1, time.monotonic()):
            self._tell(self._describe(crossing, verdict), None)

    def flush(self) -> None:
        merged, self._merged = self._merged, {}
        for record in merged.values():
            self._append_quietly(record)
            self._tell(record, None)

    def _describe(self, crossing: Crossing, verdict: Verdict) -> dict[str, Any]:
        record = self._journal.new_record()
        record.update(self._who)
        record["kind"] = crossing.kind
        record["host"] = crossing.host
        record["port"] = crossing.port
        record["decision"] = verdict.decision
        record["rule"] = verdict.rule
        record["reason"] = clipped(verdict.reason, limits.RECORD_TEXT_CHARACTERS)
        record["policy"] = self._journal.policy
        for name, value in (
            ("address", crossing.address),
            ("scheme", crossing.scheme),
            ("method", crossing.method),
            ("path", crossing.path),
            ("credential", verdict.credential),
            ("approval", crossing.approval),
            ("approver", crossing.approver),
        ):
            if value is not None:
                record[name] = value
        if crossing.details:
            record.update(crossing.details)
        return record

    def _tell(self, record: dict[str, Any], next_step: str | None) -> None:
        if self._report is not None:
            known = {name: record.get(name) for name in Denial.__struct_fields__}
            self._report(Denial(**known | {"next": next_step}))  # type: ignore[arg-type]

    def _append_quietly(self, record: dict[str, Any]) -> None:
        try:
            self._journal.append(record)
        except RecordNotWritten as error:
            _log.error("%s", error)
