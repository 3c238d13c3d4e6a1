"""`log verify`: following the chain through every file, and naming the first line that is out of place."""

import fcntl
import io
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gatekeeper.audit import archive, chain, head
from gatekeeper.audit.archive import DamagedArchive, Index, RecordFile
from gatekeeper.audit.reader import RECORD_START
from gatekeeper.config.state_dir import StateDir

_ATTEMPTS = 10
# A line with one of these needs more than its number and its MAC checked. So does the line after any mishap.
_NOTABLE = (b'"severity":', b'"kind":"gap"')
_PRUNE = b'"kind":"prune"'


class Line(NamedTuple):
    """One line of a record file, with its place."""

    path: Path
    number: int
    text: bytes


class Broken(Exception):
    """The chain is broken at a line. `kind` is altered, removed, reordered, inserted or cut."""

    def __init__(self, line: Line, kind: str, detail: str) -> None:
        super().__init__(f"{line.path}:{line.number}: {kind}: {detail}")
        self.line = line
        self.kind = kind


class Checked(NamedTuple):
    """The range of records that was found intact, how many torn lines it has, and how many records are missing."""

    first: int
    last: chain.Link
    torn: int
    missing: int


def check(state: StateDir, key: bytes, expected: Sequence[chain.Link]) -> Checked:
    """Verifies the whole chain. `expected` are links noted earlier, which must still be there. Raises Broken or
    OSError.
    """
    for _ in range(_ATTEMPTS - 1):
        with suppress(FileNotFoundError):  # an archive was pruned before its turn came
            return _check(state, key, expected)
    return _check(state, key, expected)


def _check(state: StateDir, key: bytes, expected: Sequence[chain.Link]) -> Checked:
    audit, violations, end, uncounted = _snapshot(state)
    walk = _Walk(key, expected, _lines(_blocks(violations)), Line(state.violations, 0, b""))
    place, blocks = Line(state.audit, 0, b""), _blocks(audit)
    for block in blocks:
        place = walk.take_block(block, blocks)
    after = place._replace(number=place.number + 1)
    walk.excuse(end.mishaps if end else chain.UNCOPIED | (0 if place.text.endswith(b"\n") else chain.TORN))
    for noted in (*expected, *([end] if end else ())):
        if noted.seq > walk.last.seq:
            raise Broken(after, "cut", f"the records end at {walk.last.seq}, but there was a record {noted.seq}")
    walk.finish()
    return Checked(walk.first, walk.last, walk.torn, walk.missing + uncounted)


class _Walk:
    """One pass along the chain, which also matches each violation with its copy in the file of violations."""

    def __init__(self, key: bytes, expected: Sequence[chain.Link], copies: Iterator[Line], last_copy: Line) -> None:
        self.first = 1
        self.last = chain.Link(0, chain.FIRST)
        self.torn = 0
        self.missing = 0
        self._key = key
        self._expected = expected
        self._authenticator = chain.Authenticator(key)
        self._damaged: list[Line] = []
        self._opening: tuple[Line, chain.Link] | None = None  # a first line, until a `prune` says what came before it
        self._copies = copies
        self._last_copy = last_copy
        self._copy = next(copies, None)
        self._uncopied: Line | None = None

    def take_block(self, block: Line, later: Iterator[Line]) -> Line:
        """Takes many lines, of which `block` has the first's number. Gives the last."""
        path, number, text = block
        start, notable = 0, (*_NOTABLE, _PRUNE) if self._opening or not self.last.seq else _NOTABLE
        for stop, _ in [*archive.lines_with(text, notable), (len(text), 0)]:
            lines = text[start:stop].split(b"\n")[:-1]
            taken = self._take_ordinary(lines)
            number += taken
            start = (
                stop
                if taken == len(lines) and text.endswith(b"\n", 0, stop)
                else start + sum(map(len, lines[:taken])) + taken
            )
            while start <= stop and start < len(text):  # whatever was not ordinary, and the notable line
                end = text.find(b"\n", start) + 1 or len(text)
                self.take(Line(path, number, text[start:end]), _lines_after(block, end, later))
                start, number = end, number + 1
        return Line(path, number - 1, text[text.rfind(b"\n", 0, -1) + 1 :])

    def _take_ordinary(self, lines: list[bytes]) -> int:
        """Takes as many as simply follow, and says how many. `take` names what is wrong with the next."""
        before = self.last
        is_noted = any(before.seq < noted.seq <= before.seq + len(lines) for noted in self._expected)
        if not (is_noted or self._damaged or self._uncopied):
            self.last = self._authenticator.follow(before, lines)
        return self.last.seq - before.seq

    def take(self, line: Line, rest: Iterator[Line]) -> None:
        link = chain.link_of(line.text)
        if link is None:
            self._damaged.append(line)
            return
        self.excuse(link.mishaps)
        if self.last.seq == 0 and link.seq > 1:
            self.first, self._opening = link.seq, (line, link)
        elif link.seq < self.first and self._opening is not None:
            raise Broken(self._opening[0], "reordered", f"record {link.seq} comes after it")
        elif link.seq <= self.last.seq:
            raise Broken(line, "inserted", f"record {link.seq} comes after record {self.last.seq}")
        elif link.seq > self.last.seq + 1:
            if chain.follows(self._key, self.last.mac, _renumbered(line.text, link, self.last.seq + 1), link):
                raise Broken(line, "altered", "its number was changed")
            is_later = any((found := chain.link_of(other.text)) and found.seq == self.last.seq + 1 for other in rest)
            raise Broken(line, "reordered" if is_later else "removed", f"record {self.last.seq + 1} belongs here")
        elif self._authenticator.writer_of(self.last.mac, line.text, link) is None:
            raise Broken(
                line, "altered", f"record {link.seq} does not match its MAC" + (" or this key" if link.seq == 1 else "")
            )
        self.last = link
        if self._opening is not None:
            self._try_opening(line)
        if b'"severity":' in line.text and "severity" in _fields(line):
            self._match_copy(line)
        if b'"kind":"gap"' in line.text:
            self.missing += missing_in(_fields(line))
        if any(noted.seq == link.seq and noted.mac != link.mac for noted in self._expected):
            raise Broken(line, "altered", f"this is not the record {link.seq} that was expected")

    def finish(self) -> None:
        if self._opening is not None:
            raise Broken(self._opening[0], "removed", f"the records before {self.first} are gone, and were not pruned")
        if self._copy is not None:
            raise Broken(self._copy, "inserted", "the audit file has no such violation")

    def excuse(self, mishaps: int) -> None:
        for line in self._damaged:
            looks_torn = line.text.endswith(chain.END_OF_TORN) or not line.text.endswith(b"\n")
            if not (looks_torn and mishaps & chain.TORN):
                raise Broken(line, "altered", "this line is not a record")
        self.torn += len(self._damaged)
        self._damaged = []
        if (missing := self._uncopied) is not None and not mishaps & chain.UNCOPIED:
            place = self._copy or Line(self._last_copy.path, self._last_copy.number + 1, b"")
            found, wanted = chain.link_of(place.text), chain.link_of(missing.text)
            kind = "removed" if not place.text or (found and wanted and found.seq > wanted.seq) else "altered"
            raise Broken(place, kind, f"the violation at {missing.path.name}:{missing.number} belongs here")
        if missing is not None and self._copy is not None:  # it may have been copied in part
            text = self._copy.text
            if (start := text.find(RECORD_START, 1)) != -1 and missing.text.startswith(text[:start]):
                self._copy = self._copy._replace(text=text[start:])
            elif missing.text.startswith(text):
                self._next_copy()
        self._uncopied = None

    def _try_opening(self, line: Line) -> None:
        if self._opening is None or _PRUNE not in line.text:
            return
        (first, link), (seq, _, mac) = self._opening, str(_fields(line).get("through")).partition(":")
        if seq == str(link.seq - 1):
            if not chain.follows(self._key, mac.encode(), first.text, link):
                raise Broken(first, "altered", f"record {link.seq} does not match its MAC")
            self._opening = None

    def _match_copy(self, line: Line) -> None:
        if self._copy is not None and self._copy.text == line.text:
            self._next_copy()
        else:
            self._uncopied = line

    def _next_copy(self) -> None:
        self._last_copy, self._copy = self._copy or self._last_copy, next(self._copies, None)


def _renumbered(text: bytes, link: chain.Link, seq: int) -> bytes:
    before, _, after = text.rpartition(b'"seq":%d' % link.seq)
    return b'%b"seq":%d%b' % (before, seq, after)


def missing_in(record: dict[str, Any]) -> int:
    """How many records a `gap` stands for. It is 0 for any other."""
    return count if record.get("kind") == "gap" and isinstance(count := record.get("count"), int) else 0


def _fields(line: Line) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(line.text, type=dict[str, Any])
    return {}


type _Files = list[tuple[Path | RecordFile, int]]


def _snapshot(state: StateDir) -> tuple[_Files, _Files, chain.Link | None, int]:
    """The files and their lengths at one moment, though daemons go on writing.

    It also gives the chain's end, and the number of missing records that no `gap` has counted yet.
    """
    with ExitStack() as locked:
        data = b""
        with suppress(FileNotFoundError):
            file = locked.enter_context(state.records_head.open("rb"))
            head.lock(file.fileno(), fcntl.LOCK_SH, time.monotonic())
            data = file.read()
        both: list[_Files] = []
        for current in (state.audit, state.violations):
            both.append([(path, sys.maxsize) for path in state.archives_of(current)])
            with suppress(FileNotFoundError):
                both[-1].append((opened := RecordFile.open(current), opened.size()))
    if (found := head.state_in(data)) is None:
        return both[0], both[1], None, 0
    if found.next_size:
        found = found.settled(both[0][-1][1] if both[0] and both[0][-1][1] != sys.maxsize else 0)
    return both[0], both[1], chain.Link(found.seq, found.mac, found.mishaps), head.missing_in(data)


def _blocks(files: _Files) -> Iterator[Line]:
    """Many lines at a time, with the first's number. An index is checked too, since `log` passes over what it says."""
    for each, size in files:
        path, number, made = each if isinstance(each, Path) else each.path, 1, Index()
        try:
            file = RecordFile.open(each)
            for _, text in file.blocks(0, size):
                yield Line(file.path, number, text)
                number += text.count(b"\n")
                if file.index is not None:
                    made.add(text, file.index.blocks[len(made.blocks)].packed)
        except DamagedArchive as error:
            raise Broken(Line(path, number, b""), "altered", str(error).removeprefix(f"{path}: ")) from None
        if file.index not in (None, made):
            raise Broken(Line(file.path, 1, b""), "altered", "its index does not match its records")


def _lines(blocks: Iterable[Line]) -> Iterator[Line]:
    for path, first, text in blocks:
        yield from (Line(path, number, line) for number, line in enumerate(io.BytesIO(text), first))


def _lines_after(block: Line, offset: int, later: Iterator[Line]) -> Iterator[Line]:
    yield from _lines([block._replace(text=block.text[offset:])])
    yield from _lines(later)
