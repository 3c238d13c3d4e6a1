"""One record file, plain or compressed. Offsets and sizes are those of its plain text either way.

A compressed file is ordinary Zstandard: a frame for each block of lines, then a skippable frame with the index. That
frame ends with the index's length and its format.
"""

import io
import os
import struct
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Annotated, BinaryIO, cast

import msgspec

from gatekeeper.config.state_dir import COMPRESSED
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 * limits.MIB  # longer than any line
UNKNOWN = "~"  # the `latest` of a block with a damaged line. It sorts after every time, and the block is never skipped.

_FRAME = b"\x28\xb5\x2f\xfd"
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50
_FOOTER = struct.Struct("<I8s")
_FORMAT = b"gkindex1"

type _Length = Annotated[int, msgspec.Meta(ge=1, le=2 * BLOCK_BYTES)]


class DamagedArchive(GatekeeperError):
    """A compressed file cannot be read."""


class Block(msgspec.Struct, array_like=True, gc=False):
    """Some whole lines: their size when compressed, their plain size, and their latest `time`."""

    packed: _Length
    size: _Length
    latest: str


class _Indexed(msgspec.Struct, gc=False):
    """The fields of a record that the index is made from."""

    time: str
    sandbox: str | None = None


_decode_indexed = msgspec.json.Decoder(_Indexed).decode_lines


class Index(msgspec.Struct):
    """What a compressed file holds. `sandboxes` has the first and the last block that names each."""

    blocks: list[Block] = []
    sandboxes: dict[str, tuple[int, int]] = {}

    def add(self, text: bytes, packed: int) -> None:
        try:
            records = _decode_indexed(text)
        except (ValueError, RecursionError):
            records = []
        number = len(self.blocks)
        self.blocks.append(Block(packed, len(text), max([each.time for each in records], default=UNKNOWN)))
        for sandbox in sorted(filter(None, {each.sandbox for each in records})):
            self.sandboxes[sandbox] = self.sandboxes.get(sandbox, (number,))[0], number

    def frame(self) -> bytes:
        text = msgspec.json.encode(self)
        return _SKIPPABLE.pack(_SKIPPABLE_MAGIC, len(text) + _FOOTER.size) + text + _FOOTER.pack(len(text), _FORMAT)


class RecordFile:
    """Reads an open record file. Each method may raise OSError or DamagedArchive."""

    def __init__(self, file: Descriptor, path: Path = Path("a rotated file")) -> None:
        self.path = path
        self._file = file
        self.index = self._read_index() if os.pread(file.fileno(), len(_FRAME), 0) == _FRAME else None
        blocks = self.index.blocks if self.index else []
        self._starts = [0, *accumulate(block.size for block in blocks)]
        self._places = [0, *accumulate(block.packed for block in blocks)]
        self._unpacked = -1, b""
        self._counted = 0, 0  # an offset, and the line breaks before it

    @staticmethod
    def open(path: "Path | RecordFile") -> "RecordFile":
        """Opens a file unless it is open, also if it has been compressed or unpacked since it was listed."""
        if isinstance(path, RecordFile):
            return path
        try:
            return RecordFile(Descriptor(os.open(path, os.O_RDONLY)), path)
        except FileNotFoundError:
            if not (other := other_form(path)).exists():
                raise
        return RecordFile(Descriptor(os.open(other, os.O_RDONLY)), other)

    @property
    def descriptor(self) -> Descriptor:
        return self._file

    def size(self) -> int:
        return self._starts[-1] if self.index else self._file.size()

    def read(self, length: int, offset: int) -> bytes:
        if self.index is None:
            return os.pread(self._file.fileno(), length, offset)
        parts, end = [], min(offset + length, self._starts[-1])
        while offset < end:
            start = self._starts[number := bisect_right(self._starts, offset) - 1]
            parts.append(self._unpack(number)[offset - start : end - start])
            offset += len(parts[-1])
        return b"".join(parts)

    def blocks(self, offset: int = 0, end: int = sys.maxsize) -> Iterator[tuple[int, bytes]]:
        """The text in pieces, each with its offset. Only the last, or one of an overlong line, ends inside a line."""
        while offset < end:
            length = BLOCK_BYTES
            if self.index is not None and offset < self._starts[-1]:
                length = self._starts[bisect_right(self._starts, offset)] - offset
            if not (text := self.read(min(length, end - offset), offset)):
                return
            if self.index is None:
                text = text[: text.rfind(b"\n") + 1] or text
            yield offset, text
            offset += len(text)

    def chosen(self, numbers: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        """Like `blocks`, for some of a compressed file's."""
        return ((self._starts[number], self._unpack(number)) for number in numbers)

    def line_at(self, offset: int) -> int:
        """The number of the line that has this offset. It reads all that comes before."""
        start, count = self._counted if self._counted[0] <= offset else (0, 0)
        self._counted = offset, count + sum(text.count(b"\n") for _, text in self.blocks(start, offset))
        return self._counted[1] + 1

    def _unpack(self, number: int) -> bytes:
        if self._unpacked[0] != number:
            place, end = self._places[number : number + 2]
            size = self._starts[number + 1] - self._starts[number]
            text = unpacked(os.pread(self._file.fileno(), end - place, place), size)
            if text is None:
                raise self._damaged(f"its block {number + 1} cannot be unpacked")
            self._unpacked = number, text
        return self._unpacked[1]

    def _read_index(self) -> Index:
        descriptor, size = self._file.fileno(), self._file.size()
        try:
            length, found = _FOOTER.unpack(os.pread(descriptor, _FOOTER.size, max(0, size - _FOOTER.size)))
            if found == _FORMAT and (start := size - _FOOTER.size - length - _SKIPPABLE.size) > 0:
                frame = os.pread(descriptor, size - start, start)
                index = msgspec.json.decode(frame[_SKIPPABLE.size : -_FOOTER.size], type=Index)
                # Nothing may lie between the frames, where `zstdcat` would show what no check has seen.
                is_skipped = _SKIPPABLE.unpack_from(frame) == (_SKIPPABLE_MAGIC, length + _FOOTER.size)
                if is_skipped and sum(block.packed for block in index.blocks) == start:
                    return index
        except (struct.error, ValueError, RecursionError):
            pass
        raise self._damaged("its index is damaged, missing, or a newer gatekeeper's")

    def _damaged(self, cause: str) -> DamagedArchive:
        return DamagedArchive(f"{self.path}: {cause}. Restore it, or unpack it in its place with `zstd -d --rm`.")


def other_form(path: Path) -> Path:
    """The compressed file's name for the plain one's, and the reverse."""
    return path.with_name(path.stem if path.suffix == COMPRESSED else path.name + COMPRESSED)


def packed(text: bytes) -> bytes:
    """One block's frame."""
    return zstd.compress(text, options={zstd.CompressionParameter.checksum_flag: 1})


def unpacked(frame: bytes, size: int) -> bytes | None:
    """The text of exactly one frame, if it has that size."""
    reader = zstd.ZstdDecompressor()
    try:
        text = reader.decompress(frame, size + 1)
    except zstd.ZstdError:
        return None
    return text if len(text) == size and reader.eof and not reader.unused_data else None


class _Unpacking(io.RawIOBase):
    """The plain text of any Zstandard stream."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = zstd.ZstdFile(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: object) -> int:
        try:
            return self._file.readinto(cast(memoryview, buffer))
        except (zstd.ZstdError, EOFError) as error:
            raise DamagedArchive(f"{self._path} cannot be unpacked: {error}") from None


def plain(path: Path, file: io.BufferedReader) -> io.BufferedReader:
    """A file or a pipe that the user named, unpacked if it is compressed."""
    return io.BufferedReader(_Unpacking(path, file)) if file.peek(len(_FRAME)).startswith(_FRAME) else file


def lines_with(text: bytes, needles: Iterable[bytes]) -> list[tuple[int, int]]:
    """Where each line begins and ends that has one of the needles, in order."""
    spans = set()
    for needle in needles:
        end = 0
        while (at := text.find(needle, end)) != -1:
            end = text.find(b"\n", at) + 1 or len(text)
            spans.add((text.rfind(b"\n", 0, at) + 1, end))
    return sorted(spans)
