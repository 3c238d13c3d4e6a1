"""Files in which brokers leave tokens for each other: in memory, or in the state directory.

A broker cannot make, rename or sync a file, so the supervisor opens one of a fixed size. It has two slots, which are
written in turn. So a write that is cut short leaves the one before it whole, and a full disk still has room.
"""

import asyncio
import fcntl
import hashlib
import os
import struct
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.channel import Callee
from gatekeeper.ipc.messages.supervisor import OpenedTokenFile, OpenTokenFile, SyncTokenFile
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.files import Descriptor

_FORMAT = b"gktoken1"
_HEAD = struct.Struct(">8sQII")  # the format, a serial number, the content's length, and a CRC of both and the content
_SLOT_BYTES = limits.TOKEN_FILE_BYTES // 2
_SLOTS = (0, _SLOT_BYTES)
_POLL_SECONDS = 0.02


class Damaged(GatekeeperError):
    """The message continues a sentence about the file."""


class TokenFile:
    """One opening of a token file. Its lock keeps out every other opening, and ends with the process."""

    def __init__(self, file: Descriptor, supervisor: Callee, name: str) -> None:
        self._file = file
        self._supervisor = supervisor
        self._name = name

    def stamp(self) -> list[bytes]:
        """Changes with each write, and is cheap to get."""
        return [os.pread(self._file.fileno(), _HEAD.size, start) for start in _SLOTS]

    def is_at_rest(self, stamp: list[bytes]) -> bool:
        """Whether the last write that a stamp shows has ended."""
        begun = max(_HEAD.unpack(head)[1] for head in stamp)
        return bool(begun <= max(self._whole_slots(), default=(0, b""))[0])

    def read(self) -> bytes | None:
        """What was last written whole, or None if the file is new. Raises Damaged."""
        heads = self.stamp()
        if heads == [bytes(_HEAD.size)] * len(_SLOTS):
            return None
        is_other_format = any(head.startswith(_FORMAT[:-1]) and not head.startswith(_FORMAT) for head in heads)
        if is_other_format or not (whole := self._whole_slots()) or self._file.size() != limits.TOKEN_FILE_BYTES:
            raise Damaged("is damaged, or is a newer gatekeeper's")
        return max(whole)[1]

    def write(self, content: bytes) -> None:
        """Raises OSError."""
        serial = max(self._whole_slots(), default=(0, b""))[0] + 1
        data = _HEAD.pack(_FORMAT, serial, len(content), _checksum(serial, content)) + content
        os.lseek(self._file.fileno(), _SLOTS[serial % 2], os.SEEK_SET)
        if len(data) > _SLOT_BYTES or os.write(self._file.fileno(), data) != len(data):
            raise OSError("there is no room in the file")

    async def sync(self) -> None:
        """Make a stored file's writes outlast a loss of power."""
        await self._supervisor.call(SyncTokenFile(self._name), Done)

    @asynccontextmanager
    async def locked(self, seconds: float) -> AsyncIterator[bool]:
        """Gives whether the lock was got in time."""
        is_held = False
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (is_held := self._try_lock()):
                    await asyncio.sleep(_POLL_SECONDS)
        try:
            yield is_held
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _whole_slots(self) -> list[tuple[int, bytes]]:
        found = []
        for start in _SLOTS:
            data = os.pread(self._file.fileno(), _SLOT_BYTES, start).ljust(_HEAD.size, b"\0")
            form, serial, length, checksum = _HEAD.unpack_from(data)
            content = data[_HEAD.size : _HEAD.size + length]
            if form == _FORMAT and checksum == _checksum(serial, content):
                found.append((serial, content))
        return found


class TokenFiles:
    """Asks the supervisor for token files. Brokers share those in memory only if they have the same `settings`."""

    def __init__(self, supervisor: Callee, settings: object) -> None:
        self._supervisor = supervisor
        self._settings = digest_of(settings)

    async def in_memory(self, *name: object) -> TokenFile | None:
        """None if the daemon has only one broker."""
        message = OpenTokenFile(digest_of((self._settings, name)), is_stored=False)
        opened = await self._supervisor.call(message, OpenedTokenFile)
        return TokenFile(opened.file, self._supervisor, message.name) if opened.file else None

    async def stored(self, name: str) -> TokenFile:
        opened = await self._supervisor.call(OpenTokenFile(name, is_stored=True), OpenedTokenFile)
        if opened.file is None:
            raise GatekeeperError("the supervisor gave no file")
        return TokenFile(opened.file, self._supervisor, name)


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def _checksum(serial: int, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(serial.to_bytes(8)))
