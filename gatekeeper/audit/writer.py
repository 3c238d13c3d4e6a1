"""Appending lines to the two record files.

Each process writes its own records, one `write` per line, to a descriptor that the supervisor opened
with O_APPEND. A line that has been written outlives every process. The head is told before and after
each write, so whoever comes next can carry on the chain wherever a writer died.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from gatekeeper.audit import chain
from gatekeeper.audit.head import Head, RecordNotWritten, State, missing_in
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.supervisor import OpenedRecords, WriterHandle

FORMAT = 1

_DISK_FULL = "gatekeeper cannot write its records: the disk is full"
_encode = msgspec.json.Encoder().encode


class Line(msgspec.Struct, gc=False):
    """A record in the queue. `text` lacks its closing brace."""

    text: bytes
    is_violation: bool
    written: bool = False
    failure: str | None = None


class RecordWriter:
    """One process's writer. `reopen` gives the current files, and is called again after each rotation."""

    def __init__(
        self, writer_handle: WriterHandle, reopen: Callable[[], OpenedRecords], node: str, policy: str
    ) -> None:
        self.node = node
        self.policy = policy
        self.counts = Counter[tuple[str, ...]]()  # for the metrics
        self.queued: list[Line] = []
        self._head = Head(writer_handle.head)
        self._signer = chain.Signer(writer_handle.key)
        self._prefix = writer_handle.writer
        self._reopen = reopen
        self._files = reopen()
        self._uncounted = 0  # missing records that the head has not been told of
        self._flusher: asyncio.Task[None] | None = None
        self._serials = count(1)
        self._millisecond = self._second = 0
        self._now = self._second_text = ""

    def new_id(self) -> str:
        return f"{self._prefix}-{next(self._serials):x}"

    def new_record(self) -> dict[str, Any]:
        return {"format": FORMAT, "id": self.new_id(), "time": self.now()}

    def now(self) -> str:
        millisecond = time.time_ns() // 1_000_000
        if millisecond != self._millisecond:
            second, rest = divmod(millisecond, 1000)
            if second != self._second:
                self._second, self._second_text = second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
            self._millisecond, self._now = millisecond, f"{self._second_text}.{rest:03}Z"
        return self._now

    def last_seq(self) -> int:
        return self._head.read().seq

    def place(self) -> tuple[int, int]:
        """The generation of the audit file, and its size."""
        state = self._head.read()
        return state.generation, state.size

    def files(self) -> OpenedRecords:
        if self._head.read().generation != self._files.generation:
            self._files = self._reopen()
        return self._files

    def append(self, record: dict[str, Any]) -> None:
        """Write one record now, or raise RecordNotWritten."""
        self.confirm(self.queue(record, "severity" in record))

    def queue(self, record: object, is_violation: bool) -> Line:
        """Queue a record for the next `flush`. Lines that are queued together share one turn with the lock."""
        line = Line(encoded(record)[:-1], is_violation)
        self.queued.append(line)
        return line

    def confirm(self, line: Line) -> None:
        """Make sure that a line is in the file, or raise RecordNotWritten."""
        if not line.written and line.failure is None:
            self.flush()
        if not line.written:
            raise RecordNotWritten(line.failure or "gatekeeper cannot write its records")

    async def until_free(self) -> None:
        """Waits for the lock without holding up the event loop. Whatever is written next then need not wait."""
        await self._head.until_free()

    def flush_soon(self) -> str | None:
        """Like `flush`, but while another process keeps the lock, the queue waits and the event loop goes on."""
        if self._flusher is not None or not self.queued:
            return None
        if self._head.take_soon():
            return self.flush()
        self._flusher = asyncio.create_task(self._flush_when_free())
        return None

    async def flushed(self) -> None:
        """Waits until what `flush_soon` left in the queue is written, or has failed."""
        if self._flusher is not None:
            await asyncio.shield(self._flusher)

    async def _flush_when_free(self) -> None:
        try:
            await self.until_free()
        finally:
            self._flusher = None
        self.flush()

    def flush(self) -> str | None:
        """Write the queue. Gives the reason if some of it was not written."""
        lines, self.queued = self.queued, []
        try:
            while lines:
                with self._head as head:
                    if (state := head.read()).generation == self._files.generation:
                        self._write(lines, state)
                        break
                self._files = self._reopen()
        except (OSError, GatekeeperError) as error:
            failure = failure_of(error)
            for line in lines:
                if not line.written:
                    line.failure = failure
                    self.counts["record_failures",] += 1
            return failure
        return None

    def count_missing(self, count: int) -> None:
        """Count records as missing, in the head, which outlives this process and needs no room on the disk."""
        self._uncounted += count
        if self._uncounted and self._head.take_soon():
            with suppress(RecordNotWritten), self._head as head:
                head.set_missing(missing_in(head.bytes) + self._uncounted)
                self._uncounted = 0

    def has_missing(self) -> bool:
        return bool(self._uncounted or missing_in(self._head.bytes))

    def write_gap(self, fields: dict[str, Any]) -> None:
        """Write one `gap` for all that any process has counted as missing. Raises OSError or GatekeeperError."""
        files = self.files()
        with self._head as head:
            if (state := head.read()).generation != files.generation:
                raise RecordNotWritten("gatekeeper cannot write its records: they are being rotated")
            head.set_missing(missing := missing_in(head.bytes) + self._uncounted)
            self._uncounted = 0
            if missing:
                record = self.new_record() | {"node": self.node, "kind": "gap", "count": missing, **fields}
                self._write([Line(encoded(record)[:-1], False)], state)
                head.set_missing(0)

    def _write(self, lines: list[Line], state: State) -> None:
        tell_head, sign, audit = self._head.write, self._signer.mac, self._files.audit.fileno()
        if state.next_size:
            state = state.settled(os.fstat(audit).st_size)
        seq, previous, generation, size, mishaps, _, _ = state
        for line in lines:
            if mishaps:
                text = b'%b,"mishaps":%d,"seq":%d' % (line.text, mishaps, seq + 1)
            else:
                text = b'%b,"seq":%d' % (line.text, seq + 1)
            mac = sign(previous, text)
            whole = b"".join((text, b',"mac":"', mac, b'"}\n'))
            data = chain.END_OF_TORN + whole if mishaps & chain.TORN else whole
            next_size = size + len(data)
            tell_head(seq, previous, generation, size, mishaps, mac, next_size)  # also that the last one is done
            if os.write(audit, data) != len(data):
                raise RecordNotWritten(_DISK_FULL)
            if line.is_violation and os.write(self._files.violations.fileno(), whole) != len(whole):
                raise RecordNotWritten(_DISK_FULL)
            line.written = True
            seq, previous, size, mishaps = seq + 1, mac, next_size, 0
        tell_head(seq, previous, generation, size, 0, previous, 0)


def failure_of(error: Exception) -> str:
    cause = f"gatekeeper cannot write its records: {getattr(error, 'strerror', error)}"
    return str(error) if isinstance(error, RecordNotWritten) else cause


def encoded(record: object) -> bytes:
    """A record's line, without its line break. A line that was parsed with its keys in order comes out the same."""
    text = _encode(record)
    return text if text.isascii() and 0x7F not in text else _escape_non_ascii(text)


def _escape_non_ascii(line: bytes) -> bytes:
    """Escape a line, so that `cat` and `tail` show no C1 control or bidirectional character of a sandbox's."""

    def escaped(character: str) -> str:
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    return "".join(c if c < "\x7f" else escaped(c) for c in line.decode()).encode()
