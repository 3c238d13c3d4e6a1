"""Writing checkpoints. The supervisor reads back what all have written, so no writer does more for them.

It parses no record: it checks each line's MAC, so that it never signs an edited one, and hashes its bytes.
"""

import asyncio
import fcntl
import io
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gatekeeper.audit import chain, checkpoint
from gatekeeper.audit.archive import BLOCK_BYTES, RecordFile
from gatekeeper.audit.files import RecordFiles, last_link, read_key
from gatekeeper.audit.reader import open_all
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.config.state_dir import StateDir, last_seq_of
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Job
from gatekeeper.linux.files import create_once
from gatekeeper.policy import grants

CHECKPOINT_SECONDS = 10
CHECKPOINT_RECORDS = 1000

_STEP_BYTES = 4 * limits.MIB  # read in one turn of the supervisor's loop, and more than any line
_STEPS_AT_EXIT = 50  # the next daemon signs the rest
_MARK_BYTES = 64
_PATIENCE_SECONDS = 60


def read_signing_key(state: StateDir) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(read_key(state.checkpoint_key))


class _Place(msgspec.Struct, frozen=True):
    """The end of a line. `mark` is the bytes before it, which tell its file whatever that is now named."""

    link: chain.Link = chain.Link(0, chain.FIRST)
    offset: int = 0
    mark: bytes = b""


class _Cursor(msgspec.Struct, frozen=True):
    """Where the next range begins. From there to `seen` there are only checkpoints, which can wait."""

    format: Literal[1]
    key: str
    place: _Place = _Place()
    seen: chain.Link = chain.Link(0, chain.FIRST)


@dataclass
class _Range:
    """Consecutive lines that are to be signed together."""

    end: _Place
    hashes: list[bytes] = field(default_factory=list)
    writers: set[str] = field(default_factory=set)
    has_news: bool = False  # a line that is not a checkpoint
    is_last: bool = False


class Checkpoints:
    """Signs the records of a state directory. Its daemons take turns, and share one cursor."""

    def __init__(self, state: StateDir, files: RecordFiles, node: str) -> None:
        create_once(state.checkpoint_key, grants.key_file(secrets.token_bytes(32)), 0o600)
        self._state = state
        self._files = files
        self._node = node
        self._key = read_signing_key(state)
        self._public_key = checkpoint.public_key_of(self._key)
        self._records_key = read_key(state.records_key)
        self._is_awaited = False  # pruning waits for checkpoints that have none after them

    async def run(self, writer: RecordWriter) -> None:
        """Signs at intervals, and sooner once there are enough records. `writer` tells how many there are."""
        job, signed_at, signed = Job("signing the records", _PATIENCE_SECONDS), time.monotonic(), writer.last_seq()
        while True:
            await asyncio.sleep(1)
            if time.monotonic() - signed_at < CHECKPOINT_SECONDS and writer.last_seq() - signed < CHECKPOINT_RECORDS:
                continue
            try:
                await writer.until_free()
                while self.step():
                    await asyncio.sleep(0.001)
                    await writer.until_free()
                job.succeeded()
            except BlockingIOError:
                job.failed(f"another process keeps {self._state.records_signed} locked")
            except (OSError, GatekeeperError) as error:
                job.failed(str(error))
            signed_at, signed = time.monotonic(), writer.last_seq()

    async def finish(self) -> None:
        """Signs the last records of a daemon that is stopping. If that fails, the next daemon does it."""
        with suppress(OSError, GatekeeperError):
            for _ in range(_STEPS_AT_EXIT):
                with suppress(BlockingIOError):
                    if not self.step():
                        return
                await asyncio.sleep(0.005)

    def is_unsigned(self, archive: Path) -> bool:
        """Whether deleting an archive now would leave a hole in what is signed. If so, the next step signs it."""
        with suppress(FileNotFoundError):
            signed = self._parsed(self._state.records_signed.read_bytes()).place.link
            if last_seq_of(archive) <= signed.seq:
                return False
        self._is_awaited = True
        return True

    def step(self) -> bool:
        """Writes one checkpoint at most, and says whether there is more to do.

        Raises RecordNotWritten or OSError, which is BlockingIOError while another daemon has its turn.
        """
        with os.fdopen(os.open(self._state.records_signed, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                cursor = self._parsed(file.read())
                found = self._next_range(cursor)
                can_wait = found.is_last and bool(found.hashes) and not (found.has_news or self._is_awaited)
                if found.hashes and not can_wait:
                    self._write(found)
                moved = _Cursor(1, self._public_key, cursor.place if can_wait else found.end, found.end.link)
                if moved != cursor:
                    os.pwrite(file.fileno(), msgspec.json.encode(moved).ljust(512), 0)
                self._is_awaited = self._is_awaited and not found.is_last
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
        return not found.is_last

    def _parsed(self, stored: bytes) -> _Cursor:
        """Without a cursor for this key, signing starts at the oldest record. To sign one twice does no harm."""
        with suppress(ValueError):
            if (cursor := msgspec.json.decode(stored, type=_Cursor)).key == self._public_key:
                return cursor
        return _Cursor(1, self._public_key)

    def _write(self, found: _Range) -> None:
        # Not the supervisor's own writer, which would count a failed checkpoint among the records that are missing.
        writer = RecordWriter(self._files.writer_handle(), self._files.open_files, self._node, "")
        first = found.end.link.seq - len(found.hashes) + 1
        start = writer.new_record() | {"node": self._node}
        writer.append(checkpoint.signed(start, self._key, first, found.hashes, found.writers))

    def _next_range(self, cursor: _Cursor) -> _Range:
        paths, start = self._find(cursor)
        found, left, authenticator = _Range(start), _STEP_BYTES, chain.Authenticator(self._records_key)
        link, offset, mark = start.link, start.offset, start.mark
        for line, end in _lines(paths, start.offset):
            if (new := chain.link_of(line)) is not None:
                if new.seq == link.seq + 1 and (writer := authenticator.writer_of(link.mac, line, new)):
                    found.hashes.append(checkpoint.line_hash(line[:-1]))
                    found.writers.add(writer)
                    found.has_news = found.has_news or checkpoint.MARK not in line
                elif found.hashes:
                    break
                link = new  # if it is not authentic, it stays unsigned
            offset, mark, left = end, line[-_MARK_BYTES:], left - len(line)
            if left <= 0 or len(found.hashes) == CHECKPOINT_RECORDS:
                break
        else:
            found.is_last = True
        found.end = _Place(link, offset, mark)
        return found

    def _find(self, cursor: _Cursor) -> tuple[list[Path | RecordFile], _Place]:
        """The files from the cursor's on, and the place to start in the first."""
        place = cursor.place
        current, archives = open_all(self._state, self._state.audit)
        earlier = [path for path in archives if last_seq_of(path) < place.link.seq]
        files: list[Path | RecordFile] = [*archives[len(earlier) :], *filter(None, [current])]
        for number, file in enumerate(files if place.mark else ()):
            if RecordFile.open(file).read(len(place.mark), place.offset - len(place.mark)) == place.mark:
                return files[number:], place
        # Its file was pruned, or lost its end in a power cut.
        for before in (earlier and last_link(earlier[-1])[0], place.link, cursor.seen):
            if before and files and _first_seq(files[0]) == before.seq + 1:
                return files, _Place(before)
        return files, _Place()


def _first_seq(file: Path | RecordFile) -> int | None:
    return next((link.seq for line, _ in _lines([file], 0) if (link := chain.link_of(line))), None)


def _lines(files: list[Path | RecordFile], start: int) -> Iterator[tuple[bytes, int]]:
    """Each line with the offset of its end in its file, but for one that is still being written."""
    for file in files:
        for offset, text in RecordFile.open(file).blocks(start):
            if not text.endswith(b"\n") and len(text) < BLOCK_BYTES:
                break
            for line in io.BytesIO(text):
                yield line, (offset := offset + len(line))
        start = 0
