"""Appending lines to the two record files.

Each process writes its own records, one `write` per line, to a descriptor that the supervisor opened
with O_APPEND. A line that has been written outlives every process. The head is told before and after
each write, so whoever comes next can carry on the chain wherever a writer died.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec

from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.messages import Pen, RecordFiles
from gatekeeper.records import chain
from gatekeeper.records.head import Head, State
from gatekeeper.records.head import RecordNotWritten as RecordNotWritten

FORMAT = 1

_encode = msgspec.json.Encoder().encode


class Journal:
    """`reopen` gives the current files, and is called again after each rotation."""

    def __init__(self, pen: Pen, reopen: Callable[[], RecordFiles], node: str, policy: str) -> None:
        self.node = node
        self.policy = policy
        self.counts = Counter[tuple[str, ...]]()  # for the metrics
        self._head = Head(pen.head)
        self._signer = chain.Signer(pen.key)
        self._prefix = pen.writer
        self._reopen = reopen
        self._files = reopen()
        self._serials = count(1)
        self._second = 0
        self._second_text = ""

    def new_record(self) -> dict[str, Any]:
        return {"format": FORMAT, "id": f"{self._prefix}-{next(self._serials):x}", "time": self.now()}

    def now(self) -> str:
        second, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
        if second != self._second:
            self._second, self._second_text = second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        return f"{self._second_text}.{milliseconds:03}Z"

    def last_seq(self) -> int:
        return self._head.read().seq

    def place(self) -> tuple[int, int]:
        """The generation of the audit file, and its size."""
        state = self._head.read()
        return state.generation, state.size

    def files(self) -> RecordFiles:
        if self._head.read().generation != self._files.generation:
            self._files = self._reopen()
        return self._files

    def append(self, record: dict[str, Any]) -> None:
        """Raises RecordNotWritten."""
        text = _encode(record)
        if not text.isascii() or b"\x7f" in text:
            text = _escape_non_ascii(text)
        try:
            while True:
                with self._head as head:
                    if (state := head.read()).generation == self._files.generation:
                        return self._write(text[:-1], state, is_violation="severity" in record)
                self._files = self._reopen()
        except (OSError, GatekeeperError) as error:
            self.counts["record_failures",] += 1
            if isinstance(error, RecordNotWritten):
                raise
            raise RecordNotWritten(
                f"gatekeeper cannot write its records: {getattr(error, 'strerror', error)}"
            ) from None

    def _write(self, text: bytes, state: State, *, is_violation: bool) -> None:
        head, audit = self._head, self._files.audit.fileno()
        if state.next_size:
            state = state.settled(os.fstat(audit).st_size)
        seq, previous, generation, size, mishaps, _, _ = state
        text = b'%b,"mishaps":%d,"seq":%d' % (text, mishaps, seq + 1) if mishaps else b'%b,"seq":%d' % (text, seq + 1)
        mac = self._signer.mac(previous, text)
        line = b'%b,"mac":"%b"}\n' % (text, mac)
        data = chain.END_OF_TORN + line if mishaps & chain.TORN else line
        head.write(seq, previous, generation, size, mishaps, mac, size + len(data))
        if os.write(audit, data) != len(data):
            raise RecordNotWritten("gatekeeper cannot write its records: the disk is full")
        if is_violation and os.write(self._files.violations.fileno(), line) != len(line):
            raise RecordNotWritten("gatekeeper cannot write its records: the disk is full")
        head.write(seq + 1, mac, generation, size + len(data), 0, mac, 0)


def _escape_non_ascii(line: bytes) -> bytes:
    """So that `cat` and `tail` show no C1 control or bidirectional character that a sandbox chose."""

    def escaped(character: str) -> str:
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    return "".join(c if c < "\x7f" else escaped(c) for c in line.decode()).encode()
