"""The end of the chain, in a small file that every writer maps. Its lock gives the lines their order."""

import asyncio
import fcntl
import mmap
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gatekeeper.audit import chain
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor

FORMAT = b"gkhead1\n"
BOOT = slice(8, 44)  # the boot in which the rest was written; after another it may lag behind the file
MISSING = slice(44, 48)  # records that could not be written, and that no `gap` has counted yet
OPENED = slice(48, 56)  # when the current files were begun
SIZE = 160

_STATE = struct.Struct("<Q32sQQQ32sQ")
_AT = slice(56, 56 + _STATE.size)
_PATIENCE_SECONDS = 5.0
_BRIEF_SECONDS = 0.02  # for which an event loop may wait, since a holder may only have lost its turn on the CPU
_POLL_SECONDS = 0.005


class RecordNotWritten(GatekeeperError):
    """A record could not be written, so what it describes must not happen."""


class State(NamedTuple):
    """The end of the chain.

    `generation` counts rotations. A line being written is `next_mac`, and will bring the file to `next_size`.
    """

    seq: int = 0
    mac: bytes = chain.FIRST
    generation: int = 0
    size: int = 0
    mishaps: int = 0
    next_mac: bytes = chain.FIRST
    next_size: int = 0

    def settled(self, size: int) -> "State":
        """The state for a file of this size, after a writer died or the disk filled in the middle of a line."""
        if self.next_size and size == self.next_size:
            # A kill can stop `Head.write` part of the way, with the line counted but `next_size` still its own.
            if self.size == size:
                return State(self.seq, self.mac, self.generation, size, chain.UNCOPIED)
            is_counted = self.mac[:8] == self.next_mac[:8]
            return State(self.seq + (not is_counted), self.next_mac, self.generation, size, chain.UNCOPIED)
        is_torn = self.next_size and size > self.size
        return State(self.seq, self.mac, self.generation, size, self.mishaps | (chain.TORN if is_torn else 0))


def state_in(data: bytes) -> State | None:
    return State._make(_STATE.unpack(data[_AT])) if len(data) == SIZE and data.startswith(FORMAT) else None


def missing_in(data: bytes | mmap.mmap) -> int:
    return int.from_bytes(data[MISSING], "little")


class Head:
    """The mapped head file. As a context manager, it holds the lock.

    The descriptor must be this process's own, not a copy of another's: the lock belongs to it. Entering can block.
    In an event loop, call `take_soon` or await `until_free` first. Once a holder has kept the lock for too long,
    nothing waits for it any more.
    """

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self._number = file.fileno()
        self._is_taken = False
        self._busy_since: float | None = None
        self._last_seen = 0.0, b""  # when the lock was last found busy, and the state then
        self.bytes = mmap.mmap(self._number, SIZE)

    def __enter__(self) -> "Head":
        if not (self._is_taken or self._take()):
            lock(self._number, fcntl.LOCK_EX, self._busy_since or 0)
            self._busy_since = None
        return self

    def __exit__(self, *_: object) -> None:
        self._is_taken = False
        fcntl.flock(self._number, fcntl.LOCK_UN)

    def take_soon(self) -> bool:
        """Whether the caller can enter without waiting. If so it must, at once: the lock may have been taken for it."""
        while not self._take():
            if (waited := self.busy_seconds()) >= _BRIEF_SECONDS:
                return waited >= _PATIENCE_SECONDS
            _pause(waited)
        return True

    def is_free(self) -> bool:
        """Like `take_soon`, for a caller that may not enter."""
        answer = self.take_soon()
        self.__exit__()
        return answer

    async def until_free(self) -> None:
        while not self.is_free():
            await asyncio.sleep(_POLL_SECONDS)

    def busy_seconds(self) -> float:
        """For how long one holder had kept the lock, as of the last attempt to take it."""
        return 0 if self._busy_since is None else self._last_seen[0] - self._busy_since

    def read(self) -> State:
        return State._make(_STATE.unpack_from(self.bytes, _AT.start))

    def write(self, *state: int | bytes) -> None:
        self.bytes[_AT] = _STATE.pack(*state)  # `State.settled` allows for a kill in the middle of this

    def set_missing(self, count: int) -> None:
        self.bytes[MISSING] = min(count, 2**32 - 1).to_bytes(4, "little")

    def _take(self) -> bool:
        try:
            fcntl.flock(self._number, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (then, before), now, state = self._last_seen, time.monotonic(), self.bytes[_AT]
            if self._busy_since is None or state != before or now - then > 2 * _PATIENCE_SECONDS:
                self._busy_since = now
            self._last_seen = now, state
            return False
        self._is_taken, self._busy_since = True, None
        return True


def lock(descriptor: int, mode: int, began: float) -> None:
    """Blocks until it has the head's lock, or raises RecordNotWritten."""
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        if (waited := time.monotonic() - began) >= _PATIENCE_SECONDS:
            raise RecordNotWritten("gatekeeper cannot write its records: another process keeps them locked")
        _pause(waited)


def holder_of(descriptor: int) -> int | None:
    """The process that has a file's lock, if the kernel shows it."""
    status = os.fstat(descriptor)
    name = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    with suppress(OSError):
        for words in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if words[1] == "FLOCK" and words[5] == name:
                return int(words[4]) or None
    return None


def _pause(waited: float) -> None:
    if waited < 0.0002:
        os.sched_yield()
    else:
        time.sleep(min(waited / 4, _POLL_SECONDS))
