"""A value that a daemon's brokers fetch once between them.

Otherwise each would have its own token, which the others could not scrub, and an issuer that allows only one at a time
would have them void each other's.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import msgspec

from gatekeeper.core import limits
from gatekeeper.credentials.sources.token_files import Damaged, TokenFile


class Fetched[T](msgspec.Struct, frozen=True):
    """The last few values, with the current one last, and its times by the boot clock."""

    values: list[T]
    began: float
    ended: float
    seconds: float


class SharedValue[T]:
    """One broker's view of such a value. With no other broker, it has no file and does nothing."""

    def __init__(self, open_file: Callable[[], Awaitable[TokenFile | None]], kind: type[T]) -> None:
        self.latest: Fetched[T] | None = None
        self._open_file: Callable[[], Awaitable[TokenFile | None]] | None = open_file
        self._file: TokenFile | None = None
        self._stamp: list[bytes] = []
        generic: Any = Fetched
        self._decoder = msgspec.msgpack.Decoder(generic[kind])

    @property
    def is_alone(self) -> bool:
        return self._open_file is None and self._file is None

    async def look(self) -> Fetched[T] | None:
        """What any broker last fetched. It is the same object until there is another."""
        if self._open_file is not None:
            opened = await self._open_file()
            self._file, self._open_file = self._file or opened, None
        self._read()
        return self.latest

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for another broker's fetch, but not for long: it may be stuck."""
        async with self._file.locked(limits.SHARED_FETCH_SECONDS) if self._file else nullcontext():
            yield

    def publish(self, value: T, began: float, ended: float, seconds: float) -> Fetched[T] | None:
        if self._file is None:
            return None
        self._read()
        earlier = [each for each in self.latest.values if each != value] if self.latest else []
        self.latest = Fetched([*earlier, value][-limits.REMEMBERED_SECRETS :], began, ended, seconds)
        with suppress(OSError):  # the others then fetch their own
            self._file.write(msgspec.msgpack.encode(self.latest))
        return self.latest

    def _read(self) -> None:
        if self._file is None or (stamp := self._file.stamp()) == self._stamp:
            return
        if not self._file.is_at_rest(stamp):
            return
        with suppress(Damaged):
            if content := self._file.read():
                self.latest = self._decoder.decode(content)
        self._stamp = stamp
