"""Reading one sandbox's records: for its approver, and for its launcher."""

import os
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

import msgspec

from gatekeeper.audit.reader import whole_lines
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import clipped
from gatekeeper.ipc.messages.fields import Place
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.model import Identity
from gatekeeper.policy.names import join_authority

ROTATED_AWAY = "some of the sandbox's records have been archived, where only the daemon's owner can read them"

_CROSSINGS = 15
_SEARCHED_BYTES = 4 * limits.MIB
_REMEMBERED = 1024  # sandboxes that have ended, whose launchers may still read their records


class RecordHistory:
    """Reads the records of the latest sandboxes. It remembers who started each, and where its records begin."""

    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self._known: dict[str, tuple[str, Place]] = {}
        self._files: dict[int, Descriptor] = {}  # the current audit file and the one before, by generation

    def add(self, sandbox: Identity, first_record: Place, running: Collection[str]) -> None:
        self._known[sandbox.id] = sandbox.user, first_record
        for old in list(islice(self._known, max(0, len(self._known) - len(running) - _REMEMBERED))):
            if old not in running:
                del self._known[old]

    def user_of(self, sandbox: str) -> str | None:
        return self._known[sandbox][0] if sandbox in self._known else None

    def read(self, sandbox: str, after: Place | None) -> tuple[bytes, Place, bool]:
        """Some of a sandbox's lines, the place after them, and whether to ask again at once."""
        current = self._writer.files()
        self._files = dict(sorted({**self._files, current.generation: current.readable[0]}.items())[-2:])
        generation, start = after or (self._known[sandbox][1] if sandbox in self._known else (0, 0))
        if generation not in self._files:
            raise GatekeeperError(ROTATED_AWAY)
        lines, end = whole_lines(self._files[generation].fileno(), start)
        if end == start and generation < max(self._files):
            return b"", (generation + 1, 0), True
        return b"".join(line + b"\n" for line in lines if is_about(sandbox, line)), (generation, end), end != start


def is_about(sandbox: str, line: bytes) -> bool:
    """Whether a line is this sandbox's. Its id comes before anything that a launcher or a sandbox chose."""
    first = line.find(b'"sandbox":')
    return first != -1 and line.startswith(f'"sandbox":"{sandbox}"'.encode(), first)


def recent_crossings(audit: Descriptor, sandbox: str) -> list[str]:
    """A line for each of a sandbox's last crossings, oldest first, from the end of the audit file."""
    size = os.fstat(audit.fileno()).st_size
    data = os.pread(audit.fileno(), min(size, _SEARCHED_BYTES), max(0, size - _SEARCHED_BYTES))
    mark, end = f'"sandbox":"{sandbox}","user"'.encode(), len(data)
    found: list[str] = []
    while len(found) < _CROSSINGS and (position := data.rfind(mark, 0, end)) != -1:
        end = data.rfind(b"\n", 0, position) + 1
        with suppress(msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
            record = msgspec.json.decode(data[end : data.find(b"\n", position)])
            if record["sandbox"] == sandbox:
                where = join_authority(record["host"], None if record["port"] in (53, 80, 443) else record["port"])
                what = f"{record.get('method') or record['kind']} {where}{record.get('path', '')}"
                found.append(f"{record['time'][11:19]} {record['decision']} {clipped(what, 200)}")
    return found[::-1]
