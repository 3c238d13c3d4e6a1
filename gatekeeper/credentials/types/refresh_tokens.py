"""Spending a refresh token, and keeping the one that its issuer gives in its place.

Such an issuer takes a second use of a token for theft. So every broker that shares the state directory works from one
file, under its lock. A token is sent again only if no successor arrived: the issuer may never have seen it, or may
allow a grace period. The file is named after the token that the operator supplied, and encrypted with it: another
token has another file, and a copy of the folder is of no use.
"""

import asyncio
import hmac
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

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
_RETRY_SECONDS = 1.0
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
            self.add(task)

    def add(self, task: asyncio.Task[object]) -> None:
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def finish(self) -> None:
        self._is_finishing = True
        while self._open:
            await asyncio.wait(self._open)


exchanges = Exchanges()


class RefreshToken:
    """A supplied refresh token, and its successors."""

    def __init__(self, supplied: bytes) -> None:
        self.supplied = supplied
        self.name = hmac.digest(supplied, b"gatekeeper: the name of a token file", "sha256").hex()
        self._cipher = AESGCM(hmac.digest(supplied, b"gatekeeper: the key of a token file", "sha256"))

    async def access_token(self, files: TokenFiles, send: Send, settings: str, spent: bytes | None) -> Lease[bytes]:
        """An access token other than `spent`: the stored one, or else a new one. Raises GatekeeperError."""
        try:
            file = await files.stored(self.name)
        except GatekeeperError as error:
            raise ServiceFailed(f"its refresh token could not be kept, so it was not sent: {error}") from None
        async with AsyncExitStack() as lock:
            if not await lock.enter_async_context(file.locked(limits.SERVICE_SECONDS)):
                raise ServiceFailed("a broker is still using the refresh token, or cannot yet store its successor")
            kept = self._read(file)
            if (access := kept.access) and access.settings == settings and access.token != spent:
                left = access.issued + access.seconds - time.time()
                if access.seconds * _SPARE_SHARE < left <= access.seconds:
                    return Lease(access.token, left)
            began = time.time()
            reply = await send(kept.token, partial(self._note_sending, file, kept))
            outcome = _after(kept, reply)
            try:
                _check_accepted(kept, reply)
                lease = bearer_token(reply)
                outcome = replace(outcome, access=_Access(lease.value, settings, began, lease.seconds))
                return lease
            finally:
                if not await self._stores(file, outcome) and outcome.token != kept.token:
                    exchanges.add(asyncio.create_task(self._store_later(file, outcome, lock.pop_all())))

    async def _note_sending(self, file: TokenFile, kept: _Kept) -> None:
        """This also shows that a successor could be stored."""
        exchanges.begin()
        try:
            await self._write(file, replace(kept, is_sent=True))
        except (OSError, GatekeeperError) as error:
            raise ServiceFailed(f"its refresh token could not be kept, so it was not sent: {error}") from None

    async def _stores(self, file: TokenFile, kept: _Kept) -> bool:
        try:
            await self._write(file, kept)
        except (OSError, GatekeeperError):
            return False
        return True

    async def _store_later(self, file: TokenFile, successor: _Kept, lock: AsyncExitStack) -> None:
        """The file still has the spent token, so it stays locked until it has the successor."""
        async with lock:
            while True:
                await asyncio.sleep(_RETRY_SECONDS)
                if await self._stores(file, successor):
                    return

    def _read(self, file: TokenFile) -> _Kept:
        try:
            if (content := file.read()) is None:
                return _Kept(self.supplied)
            plain = self._cipher.decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None)
            return msgspec.msgpack.decode(plain, type=_Kept)
        except (Damaged, InvalidTag, ValueError, OSError):
            where = f"keys/refresh-tokens/{self.name} in the state directory"
            raise ServiceFailed(f"{where} is damaged, or is a newer gatekeeper's. {_CURE}") from None

    async def _write(self, file: TokenFile, kept: _Kept) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        file.write(nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(kept), None))
        await file.sync()


def _after(kept: _Kept, reply: Reply) -> _Kept:
    """What to keep after an answer. Raises ServiceFailed."""
    if reply.field("refresh_token") and reply.status // 100 == 2:
        return _Kept(token_in(reply, "refresh_token"))
    if _is_refusal(reply):
        return kept
    # A gateway's error, or a page, does not say what the issuer did.
    return replace(kept, is_sent=not reply.field("access_token"))


def _is_refusal(reply: Reply) -> bool:
    """Some issuers, such as GitHub, refuse with a 200."""
    return reply.status in (400, 401, 403) or (reply.status == 200 and bool(reply.field("error")))


def _check_accepted(kept: _Kept, reply: Reply) -> None:
    """Issuers have codes of their own for a spent token, so after a lost answer any but the client's counts."""
    code = reply.field("error")
    if kept.is_sent and _is_refusal(reply) and code not in ("invalid_client", "invalid_scope", "unauthorized_client"):
        cause = "the answer to its last use was lost, and may have had its successor"
        raise ServiceFailed(f"the issuer refuses the refresh token: {cause}. {_CURE}")
    if code == "invalid_grant":
        raise ServiceFailed(f"the refresh token has expired or been revoked (invalid_grant). {_CURE}")
