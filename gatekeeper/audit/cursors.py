"""The cursors of `export`, which say what each destination has been sent, and so what may be pruned.

A cursor's file has a fixed size and is overwritten in place, so that it moves on even when the disk is full. Its lock
chooses the one daemon that sends. It is not synced: an old cursor only has records sent again.

Beside it are the origins: what the export process has learnt from the records before the cursor. Only it reads them.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from cachetools import FIFOCache

from gatekeeper.audit.archive import RecordFile
from gatekeeper.config.state_dir import StateDir, last_seq_of
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.export import ORIGINS_BYTES, Cursor, Unsent
from gatekeeper.linux.files import Descriptor, create_once, replace_whole

FORMAT = 1

_SIZE = 256
_RESERVE_BYTES = 1 * limits.MIB
_CHECKED_BYTES = 64  # a line's `seq` and `mac` are at its end


class _Stored(msgspec.Struct):
    """A cursor's file."""

    format: int
    cursor: msgspec.Raw = msgspec.Raw()


def check_of(file: RecordFile, offset: int) -> str:
    """The `check` of a cursor at this offset."""
    length = min(offset, _CHECKED_BYTES)
    return hashlib.sha256(file.read(length, offset - length)).hexdigest()[:32]


def first_unsent(state: StateDir) -> float:
    """An archive whose last `seq` is this or more must be kept. A cursor that has long been idle is ignored."""
    archives = state.archives_of(state.audit)
    return min((_in_this_chain(cursor, archives).file for cursor in _in_use(state)), default=float("inf"))


def make_room(state: StateDir) -> None:
    """Free the reserve if the disk is full, since a deletion must be recorded before it is made."""
    if shutil.disk_usage(state.path).free < _RESERVE_BYTES:
        (state.cursors / "reserve").unlink(missing_ok=True)


def _in_this_chain(cursor: Cursor, archives: list[Path]) -> Cursor:
    """A cursor that outlived the record files starts again, or it would pass over the archives of their successors."""
    passed = [seq for seq in map(last_seq_of, archives) if seq < cursor.file]
    return Cursor() if passed and passed[-1] + 1 != cursor.file else cursor


def _in_use(state: StateDir) -> Iterator[Cursor]:
    for path in state.cursors.glob("*.json"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < limits.IDLE_CURSOR_SECONDS:
                try:
                    yield _decode(path.read_bytes(), path)
                except GatekeeperError:
                    yield Cursor()


class Cursors:
    """The cursors of one daemon's destinations, by their identity. Each method may raise OSError."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._open: dict[str, Descriptor] = {}
        self._sizes = FIFOCache[Path, int](4096)  # of archives, when plain

    def keep(self, identities: Collection[str]) -> None:
        """Mark these cursors as in use. Those that this daemon had before no longer hold any file back."""
        for identity in self._open.keys() - identities:
            os.utime((file := self._open.pop(identity)).fileno(), (0, 0))
            file.close()
        for identity in identities:
            os.utime(self._file(identity).fileno())
        reserve = self._state.cursors / "reserve"
        if identities and not reserve.exists() and shutil.disk_usage(self._state.path).free > 2 * _RESERVE_BYTES:
            reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # which no filesystem can compress

    def advance(self, identity: str, sent: Cursor | None, origins: Descriptor | None = None) -> Unsent:
        """Store a cursor and its origins, and open the file in which the destination goes on."""
        file = self._file(identity).fileno()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return Unsent()
        stored = _decode(os.pread(file, _SIZE, 0), self._path(identity))
        unsent, kept = self._find(sent or stored), self._path(identity).with_suffix(".origins")
        if origins is not None and origins.size() <= ORIGINS_BYTES:
            with suppress(OSError):  # a full disk must not stop the sending that will free it
                replace_whole(kept, origins.read_all(), 0o600, durable=False)
        if unsent.cursor != stored:
            os.pwrite(file, _encode(unsent.cursor), 0)
        with suppress(FileNotFoundError):
            return msgspec.structs.replace(unsent, origins=Descriptor(os.open(kept, os.O_RDONLY)))
        return unsent

    def _find(self, cursor: Cursor) -> Unsent:
        # Opened before the archives are listed: if it is rotated in between, it is among them.
        current = Descriptor(os.open(self._state.audit, os.O_RDONLY | os.O_CREAT, 0o600))
        cursor = _in_this_chain(cursor, archives := self._state.archives_of(self._state.audit))
        later = [path for path in archives if last_seq_of(path) >= cursor.file]
        while True:
            file = RecordFile.open(later[0]) if later else RecordFile(current)
            if cursor.offset and cursor.check != check_of(file, cursor.offset):
                cursor = Cursor(cursor.file)  # a power cut took its end, or it was replaced
            left = file.size() - cursor.offset
            if not later:
                return Unsent(current, cursor, backlog=left)
            if left > 0:
                rest = sum(map(self._size_of, later[1:])) + current.size()
                return Unsent(file.descriptor, cursor, is_archive=True, backlog=left + rest)
            cursor = Cursor(last_seq_of(later.pop(0)) + 1)
            if not later:  # `current` may be the archive that has just been passed
                return self._find(cursor)

    def _size_of(self, archive: Path) -> int:
        if (size := self._sizes.get(archive)) is None:
            size = self._sizes[archive] = RecordFile.open(archive).size()
        return size

    def _file(self, identity: str) -> Descriptor:
        if identity not in self._open or not os.fstat(self._open[identity].fileno()).st_nlink:
            self._state.cursors.mkdir(mode=0o700, exist_ok=True)
            create_once(self._path(identity), _encode(Cursor()), 0o600)
            self._open[identity] = Descriptor(os.open(self._path(identity), os.O_RDWR))
        return self._open[identity]

    def _path(self, identity: str) -> Path:
        return self._state.cursors / f"{identity}.json"


def _encode(cursor: Cursor) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "cursor": cursor}).ljust(_SIZE - 1) + b"\n"


def _decode(data: bytes, path: Path) -> Cursor:
    """A damaged cursor starts again from the oldest record."""
    try:
        stored = msgspec.json.decode(data, type=_Stored)
        if stored.format == FORMAT:
            return msgspec.json.decode(stored.cursor, type=Cursor)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Cursor()
    raise GatekeeperError(
        f"{path} has format {stored.format}, and this gatekeeper reads format {FORMAT}. "
        "Upgrade gatekeeper, or delete it to send everything again."
    )
