"""Reading the record files, also while they grow and are rotated.

A reader can ask for less than everything. It may then be given more than it asked for, and never less.
"""

import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gatekeeper.audit import archive
from gatekeeper.audit.archive import UNKNOWN, DamagedArchive, RecordFile
from gatekeeper.config.state_dir import StateDir, last_seq_of
from gatekeeper.core import limits

# Inside a JSON string a quote is escaped, so these bytes can only begin a record.
RECORD_START = b'{"format":1,'

_POLL_SECONDS = 0.1
_PIECE_BYTES = 1 * limits.MIB
_BATCH_RECORDS = 128  # few enough to stay in the CPU's cache
_KNOWN_BY_BYTES = 64  # which hold a record's id and its time
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Wanted(NamedTuple):
    """The records from a time on, of the sandboxes whose ids start so, and of a kind. Each may be left empty."""

    since: str = ""
    sandboxes: tuple[str, ...] = ()
    kind: str = ""

    def needles(self) -> list[bytes]:
        """Each wanted line has one of these, if there are any."""
        if self.kind:
            return [msgspec.json.encode(self.kind)]
        return [msgspec.json.encode(start)[:-1] for start in self.sandboxes] if all(self.sandboxes) else []


class _Piece(NamedTuple):
    """Whole lines of a file, with their offset."""

    file: RecordFile
    offset: int
    text: bytes


def read_records(path: Path, on_damage: Callable[[int], None]) -> Iterator[dict[str, Any]]:
    """Each record, in order. `on_damage` is given the number of each line that is not wholly a record."""
    with path.open("rb") as file:
        for number, line in enumerate(archive.plain(path, file), start=1):
            yield from _salvaged(line.removeprefix(b"\xef\xbb\xbf"), partial(on_damage, number))


def read_all(state: StateDir, current: Path, on_damage: Callable[[Path, int], None]) -> Iterator[dict[str, Any]]:
    """Like `read_records`, for the audit file or the violations, with their archives first."""
    return (record for batch in batches(state, current, on_damage, Wanted()) for record in batch)


def batches(
    state: StateDir, current: Path, on_damage: Callable[[Path, int], None], wanted: Wanted, *, follow: bool = False
) -> Iterator[list[dict[str, Any]]]:
    """Like `read_all`, in lists of what could be read without waiting."""
    needles = wanted.needles()
    for piece in _pieces(state, current, wanted, follow=follow):
        text = piece.text
        spans = archive.lines_with(text, needles) if needles else None
        lines = text.removesuffix(b"\n").split(b"\n") if spans is None else [text[start:end] for start, end in spans]
        for first in range(0, len(lines), _BATCH_RECORDS):
            try:
                records = list(map(_decode, lines[first : first + _BATCH_RECORDS]))
            except (ValueError, RecursionError):
                starts = [start for start, _ in spans] if spans else [0, *accumulate(len(line) + 1 for line in lines)]
                records = []
                for number in range(first, min(len(lines), first + _BATCH_RECORDS)):
                    records += _salvaged(
                        lines[number], partial(_report, on_damage, piece.file, piece.offset + starts[number])
                    )
            yield records


def lines_of(state: StateDir, sandbox: str, *, follow: bool) -> Iterator[bytes]:
    """The lines of the audit file and its archives that have a sandbox's id, oldest first. Raises OSError."""
    wanted = Wanted(sandboxes=(sandbox,))
    for _, _, text in _pieces(state, state.audit, wanted, follow=follow):
        yield from (text[start:end] for start, end in archive.lines_with(text, wanted.needles()))


def last_started(state: StateDir) -> str | None:
    """The sandbox of the last `start` record. Raises OSError."""
    file, paths = open_all(state, state.audit)
    files: list[Path | RecordFile] = [*paths, *filter(None, [file])]
    for each in reversed(files):
        with suppress(FileNotFoundError):
            for text in _backwards(RecordFile.open(each)):
                for start, end in reversed(archive.lines_with(text, [b'"start"'])):
                    for record in _salvaged(text[start:end], lambda: None):
                        if record.get("kind") == "start" and record.get("sandbox"):
                            return str(record["sandbox"])
    return None


def _backwards(file: RecordFile) -> Iterator[bytes]:
    end = file.size()
    while end:
        start = max(0, end - archive.BLOCK_BYTES)
        text = file.read(end - start, start)
        skipped = text.find(b"\n", 0, -1) + 1 if start else 0
        yield text[skipped:]
        end = start + skipped


def _report(on_damage: Callable[[Path, int], None], file: RecordFile, offset: int) -> None:
    on_damage(file.path, file.line_at(offset))


def _salvaged(line: bytes, on_damage: Callable[[], None]) -> Iterator[dict[str, Any]]:
    record = _parse(line)
    if record is None and line.strip():
        on_damage()
        # A copy cut short by a full disk leaves the next violation on the same line.
        record = _parse(line[line.rfind(RECORD_START) :])
    if record is not None:
        yield record


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return None


def whole_lines(file: int | RecordFile, offset: int) -> tuple[list[bytes], int]:
    """Some of the lines from an offset on, and the offset after them."""
    data = os.pread(file, _PIECE_BYTES, offset) if isinstance(file, int) else file.read(_PIECE_BYTES, offset)
    end = data.rfind(b"\n") + 1 or (len(data) if len(data) == _PIECE_BYTES else 0)
    return data[:end].split(b"\n")[:-1], offset + end


def open_all(state: StateDir, current: Path) -> tuple[RecordFile | None, list[Path]]:
    """The current file, if there is one, and the archives before it."""
    while True:
        file = None
        with suppress(FileNotFoundError):  # in the middle of a rotation, or before the first run
            file = RecordFile.open(current)
        paths = state.archives_of(current)
        if file is None or is_named(file.descriptor.fileno(), current):
            return file, paths


def _pieces(state: StateDir, current: Path, wanted: Wanted, *, follow: bool) -> Iterator[_Piece]:
    """Oldest first. Lines are not strictly in the order of their times, so all after the first late one are read."""
    done = -1  # the last archive that has been read
    followed: dict[bytes, int] = {}  # how much has been read of a file that was current, by its first bytes
    while True:
        file, paths = open_all(state, current)
        unreadable: list[str] = []  # they must not hide the files after them
        for path in paths:
            if last_seq_of(path) > done:
                try:
                    rotated = RecordFile.open(path)
                    offset = followed.pop(rotated.read(_KNOWN_BY_BYTES, 0), 0) if followed else 0
                    for piece in _narrowed(rotated, offset, wanted):
                        wanted = wanted._replace(since="")
                        yield piece
                except FileNotFoundError:  # it has been pruned
                    pass
                except DamagedArchive as error:
                    unreadable.append(str(error))
                done = last_seq_of(path)
        if file is not None and follow and not unreadable:
            offset = yield from _growing(file, wanted.since)
            followed[file.read(_KNOWN_BY_BYTES, 0)] = offset
            wanted = wanted._replace(since="")
        elif file is not None:
            yield from _narrowed(file, 0, wanted)
        if unreadable:
            raise DamagedArchive("\n".join(unreadable))
        if not follow:
            return
        time.sleep(_POLL_SECONDS)


def _growing(file: RecordFile, since: str) -> Generator[_Piece, None, int]:
    """The lines of a file as they are written, until it no longer has its name. Gives how far it came."""
    offset, known_by, is_late = 0, b"", _from_time(since).search if since else None
    while True:
        is_current = is_named(file.descriptor.fileno(), file.path)
        before, known_by = known_by, file.read(_KNOWN_BY_BYTES, 0)
        if not known_by.startswith(before):  # another program has emptied it
            offset = 0
        start, text = next(file.blocks(offset), (offset, b""))
        if text.endswith(b"\n") or len(text) == archive.BLOCK_BYTES:
            offset = start + len(text)
            if is_late is None or is_late(text):
                is_late = None
                yield _Piece(file, start, text)
        elif is_current:
            time.sleep(_POLL_SECONDS)
        else:
            return offset


def _narrowed(file: RecordFile, offset: int, wanted: Wanted) -> Iterator[_Piece]:
    """The pieces of one file that may have a wanted record."""
    if file.index is None or offset:
        is_late = _from_time(wanted.since).search if wanted.since else None
        for start, text in file.blocks(offset):
            if is_late is None or is_late(text):
                is_late = None
                yield _Piece(file, start, text)
        return
    blocks = file.index.blocks
    first = next((number for number, block in enumerate(blocks) if block.latest >= wanted.since), len(blocks))
    numbers = set(range(first, len(blocks)))
    if wanted.sandboxes:
        spans = [span for sandbox, span in file.index.sandboxes.items() if sandbox.startswith(wanted.sandboxes)]
        low, high = min((span[0] for span in spans), default=0), max((span[1] for span in spans), default=-1)
        numbers = {number for number in numbers if low <= number <= high or blocks[number].latest == UNKNOWN}
    yield from (_Piece(file, *block) for block in file.chosen(sorted(numbers)))


def _from_time(since: str) -> re.Pattern[bytes]:
    """Finds a `time` that sorts at or after this one. It starts at the rarest letter, which makes the search quick."""
    pattern = b""
    for character in reversed(since.encode()):
        pattern = b"(?:\\x%02x%b|[\\x%02x-\\xff])" % (character, pattern, character + 1)
    return re.compile(rb'ime"(?<="time"): ?"' + pattern)


def is_named(descriptor: int, path: Path) -> bool:
    """Whether an open file still has this name."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
