"""Appending lines to the two record files.

Each process writes its own records, one `write` per line, to a descriptor that the supervisor opened
with O_APPEND. Lines from different processes and daemons therefore never interleave, and a line that
has been written outlives every process.
"""

import os
import secrets
import time
from itertools import count
from typing import Any

import msgspec

from gatekeeper.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor

FORMAT = 1

_encode = msgspec.json.Encoder().encode


class RecordNotWritten(GatekeeperError):
    """What has no record must not happen."""


class _File:
    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self._torn = False

    def append(self, line: bytes) -> None:
        if self._torn:
            line = b"\n" + line
        try:
            self._torn = os.write(self._descriptor.fileno(), line) != len(line)
        except OSError as error:
            raise RecordNotWritten(f"gatekeeper cannot write its records: {error.strerror}") from None
        if self._torn:
            raise RecordNotWritten("gatekeeper cannot write its records: the disk is full")


class Journal:
    def __init__(self, audit: Descriptor, violations: Descriptor, node: str, policy: str) -> None:
        self.node = node
        self.policy = policy
        self._audit = _File(audit)
        self._violations = _File(violations)
        self._prefix = secrets.token_hex(8)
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

    def append(self, record: dict[str, Any]) -> None:
        line = _encode(record)
        if not line.isascii() or b"\x7f" in line:
            line = _escape_non_ascii(line)
        line += b"\n"
        try:
            self._audit.append(line)
        finally:
            if "severity" in record:
                self._violations.append(line)


def _escape_non_ascii(line: bytes) -> bytes:
    """So that `cat` and `tail` show no C1 control or bidirectional character that a sandbox chose."""

    def escaped(character: str) -> str:
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "".join(f"\\u{unit}" for unit in units)

    return "".join(c if c < "\x7f" else escaped(c) for c in line.decode()).encode()
