"""Spending a refresh token, and keeping the one that its issuer gives in its place.

Such an issuer takes a second use of a token for theft. So every broker that shares the state directory works from one
file, under its lock, and notes there that a token is being sent before it is. The file is named after the token that
the operator supplied, and encrypted with it: another token has another file, and a copy of the folder is of no use.
"""

import asyncio
import hmac
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources.renewing import Lease
from gatekeeper.credentials.sources.services import BeforeSending, Reply, ServiceFailed
from gatekeeper.credentials.sources.token_files import Damaged, TokenFile, TokenFiles
from gatekeeper.credentials.types.tokens import bearer_token, token_in

_NONCE_BYTES = 12
_SPARE_SHARE = 0.25  # of its life, which a stored access token must have left
_CURE = "Supply a new refresh token"

type Send = Callable[[bytes, BeforeSending], Awaitable[Reply]]


class _Access(msgspec.Struct, frozen=True):
    """The access token that came last. Some issuers void it at the next refresh, so all daemons use it."""

    token: bytes
    settings: str  # a digest of what was asked for
    issued: float
    seconds: float


class _Kept(msgspec.Struct, frozen=True):
    """What a file holds."""

    token: bytes
    is_sent: bool = False  # and no answer has said what became of it
    is_reusable: bool = False  # the issuer did not replace it when it was last used
    access: _Access | None = None


class Exchanges:
    """The refresh tokens that this process has sent, whose successors would be lost if it ended now."""

    def __init__(self) -> None:
        self._open: set[asyncio.Task[object]] = set()
        self._is_finishing = False

    def begin(self) -> None:
        """Count the current task as one."""
        if self._is_finishing:
            raise ServiceFailed("the daemon is stopping")
        if task := asyncio.current_task():
            self._open.add(task)
            task.add_done_callback(self._open.discard)

    async def finish(self) -> None:
        self._is_finishing = True
        if self._open:
            await asyncio.wait(self._open)


exchanges = Exchanges()


class RefreshToken:
    """A supplied refresh token, and its successors."""

    def __init__(self, supplied: bytes) -> None:
        self.supplied = supplied
        self.name = hmac.digest(supplied, b"gatekeeper: the name of a token file", "sha256").hex()
        self._cipher = AESGCM(hmac.digest(supplied, b"gatekeeper: the key of a token file", "sha256"))
        self._unsaved: tuple[_Kept, _Kept] | None = None  # what the file still says, and what it should

    async def access_token(self, files: TokenFiles, send: Send, settings: str, spent: bytes | None) -> Lease[bytes]:
        """An access token other than `spent`: the stored one, or else a new one. Raises GatekeeperError."""
        try:
            file = await files.stored(self.name)
        except GatekeeperError as error:
            raise ServiceFailed(f"its refresh token could not be kept, so it was not sent: {error}") from None
        async with file.locked(limits.SERVICE_SECONDS) as is_held:
            if not is_held:
                raise ServiceFailed("another broker is still using the refresh token")
            kept = self._read(file)
            if (access := kept.access) and access.settings == settings and access.token != spent:
                left = access.issued + access.seconds - time.time()
                if access.seconds * _SPARE_SHARE < left <= access.seconds:
                    return Lease(access.token, left)
            if kept.is_sent and not kept.is_reusable:
                raise ServiceFailed(
                    f"the answer to the refresh token's last use was lost, so the issuer may have replaced it. {_CURE}"
                )
            return await self._exchange(file, kept, send, settings)

    async def _exchange(self, file: TokenFile, kept: _Kept, send: Send, settings: str) -> Lease[bytes]:
        sent, began = replace(kept, is_sent=True), time.time()
        outcome: _Kept | None = None

        async def note_sending() -> None:
            nonlocal outcome
            exchanges.begin()
            outcome = kept
            try:
                await self._write(file, sent)
            except (OSError, GatekeeperError) as error:
                raise ServiceFailed(f"its refresh token could not be kept, so it was not sent: {error}") from None
            outcome = None

        try:
            reply = await send(kept.token, note_sending)
            outcome = _after(kept, reply)
            if reply.field("error") == "invalid_grant":
                raise ServiceFailed(f"the refresh token has expired or been revoked (invalid_grant). {_CURE}")
            lease = bearer_token(reply)
            outcome = outcome and replace(outcome, access=_Access(lease.value, settings, began, lease.seconds))
            return lease
        finally:
            if outcome is not None:
                self._unsaved = sent, outcome
                with suppress(OSError, GatekeeperError):
                    await self._write(file, outcome)
                    self._unsaved = None

    def _read(self, file: TokenFile) -> _Kept:
        try:
            if (content := file.read()) is None:
                return _Kept(self.supplied)
            plain = self._cipher.decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None)
            kept = msgspec.msgpack.decode(plain, type=_Kept)
        except (Damaged, InvalidTag, ValueError, OSError):
            where = f"keys/refresh-tokens/{self.name} in the state directory"
            raise ServiceFailed(f"{where} is damaged, or is a newer gatekeeper's. {_CURE}") from None
        return self._unsaved[1] if self._unsaved and self._unsaved[0] == kept else kept

    async def _write(self, file: TokenFile, kept: _Kept) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        file.write(nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(kept), None))
        await file.sync()


def _after(kept: _Kept, reply: Reply) -> _Kept | None:
    """What to keep after an answer, or None if that does not say whether the token was spent. Raises ServiceFailed."""
    if reply.status == 504:  # a gateway gave up waiting for the issuer
        return None
    if reply.status // 100 != 2 or reply.field("error"):
        return kept
    if reply.field("refresh_token"):
        successor = token_in(reply, "refresh_token")
        return _Kept(successor, is_reusable=successor == kept.token)
    return _Kept(kept.token, is_reusable=True) if reply.field("access_token") else None
