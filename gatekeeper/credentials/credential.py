"""What every type of credential has: a secret from a source, and a way to put it in a request."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.credentials.scrubbing.scrubber import spellings
from gatekeeper.credentials.sources.files import one_line
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.credentials.sources.services import ServiceFailed, Services
from gatekeeper.credentials.sources.shared import SharedValue
from gatekeeper.credentials.sources.token_files import TokenFile, TokenFiles
from gatekeeper.policy import schema
from gatekeeper.policy.model import Headers, Request
from gatekeeper.policy.path_keys import KEY

# The response must stay readable, so that the secret can be scrubbed from it.
_ENCODINGS = frozenset(
    {b"accept-encoding", b"connect-accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"}
)
_REDACTION_SECONDS = 2.0  # how long the start of a sandbox waits for a slow source

type Fetch = Callable[[], Awaitable[Lease[bytes]]]


class Injected(NamedTuple):
    """A request with a secret in it."""

    request: Request
    derived: tuple[bytes, ...] = ()  # what it carries or brings back that is as good as the secret, or gives it away
    is_for_object_store: bool = False
    in_path: tuple[bytes, bytes] | None = None  # the secret as the path has it, and its placeholder


class Injection(Protocol):
    """Puts `secrets` in requests, from which the sandbox's own keys have been removed. No I/O."""

    secrets: tuple[bytes, ...]

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        """Give the request to send, or raise Refused."""


def with_headers(request: Request, added: Headers) -> Request:
    """Add headers to a request, and ask for a response that is not compressed."""
    kept = [field for field in request.headers if field[0].lower().replace(b"_", b"-") not in _ENCODINGS]
    return replace(request, headers=[*kept, (b"Accept-Encoding", b"identity"), *added])


class Credential(ABC):
    """One configured credential. `fetches` read each of its sources, by the key that names it.

    A type whose secret is sent as it was read needs only `inject`.
    """

    is_sent_as_read = True
    token_files: TokenFiles | None = None  # the keyring gives it these

    def __init__(self, name: str, spec: schema.Credential, fetches: dict[str, Fetch], services: Services) -> None:
        self.name = name
        self.spec = spec
        self.fetches = fetches
        self.services = services
        is_fixed = spec.source.startswith("env:")
        self.source = Renewing(fetches["from"]) if is_fixed else self.renewing(fetches["from"], bytes, "from")
        self._noted: Sequence[object] = ()
        self._prepared: tuple[bytes, str, Injection] | None = None
        self._recent: dict[tuple[bytes, ...], tuple[bytes, ...]] = {}
        self._spellings: tuple[bytes, ...] = ()

    @abstractmethod
    def inject(self, secret: bytes, placeholder: str) -> Injection:
        """Say how a secret goes into a request."""

    def renewing[T](self, fetch: Callable[[], Awaitable[Lease[T]]], kind: type[T], *name: str) -> Renewing[T]:
        """A value of this credential's that the daemon's brokers share."""
        return Renewing(fetch, shared=SharedValue(partial(self._open_shared, name), kind))

    async def shared_values(self) -> Sequence[Any]:
        """What any broker has lately had to send for it, to be given to `secrets_in`."""
        return await self.source.shared_values() if self.is_sent_as_read else ()

    def secrets_in(self, value: Any, placeholder: str) -> tuple[bytes, ...]:
        return self.inject(one_line(value), placeholder).secrets

    async def secret(self) -> bytes:
        return await self.source.get()

    async def prepare(self, request: Request, placeholder: str) -> Injection:
        """Fetch the secret, and make its injection for a request as the client sent it."""
        secret = await self.secret()
        if self._prepared is None or self._prepared[:2] != (secret, placeholder):
            self._prepared = secret, placeholder, self.inject(one_line(secret), placeholder)
        return self._prepared[2]

    def signs_body(self, request: Request) -> bool:
        """Whether the injection needs the digest of a request's whole body. May raise Refused."""
        return False

    def for_sandbox(self, labels: Mapping[str, str]) -> "Credential":
        """The credential as it is for a sandbox with these labels."""
        return self

    def inherit(self, previous: "Credential") -> None:
        """Go on scrubbing what was sent under its name before a reload."""
        for secrets in previous._recent:
            self._remember(secrets)

    def doubt(self) -> None:
        """Fetch the secret again before its next use, because a server has refused it."""
        self.source.doubt()

    async def replacement(self, placeholder: str) -> Replacement:
        """What to replace in a file such as `.env`: what the sources hold, as against tokens made from that."""
        secret = await latest(self.source)
        secrets = self.inject(secret, placeholder).secrets if secret else None
        leads = tuple(path.partition(KEY)[0].encode() for path in self.spec.paths)
        return Replacement(placeholder, secrets, self.variables(), leads)

    def variables(self) -> tuple[str, ...]:
        """The environment variables in which its secret is usually found."""
        source = self.spec.source
        return tuple(filter(None, [self.spec.env, source.removeprefix("env:") if source.startswith("env:") else None]))

    async def injection(self, request: Request, placeholder: str) -> Injection:
        """Prepare an injection. A failure is UpstreamFailed, so that the request gets a 502 and is not sent."""
        try:
            injection = await self.prepare(request, placeholder)
            await self._note_shared(placeholder)
            return injection
        except ServiceFailed as error:
            raise UpstreamFailed(f"credential '{self.name}' has no token: {error}") from None
        except GatekeeperError as error:
            raise UpstreamFailed(f"the source of credential '{self.name}' {error}") from None

    def spellings(self, injection: Injection) -> tuple[bytes, ...]:
        """The spellings to scrub: of an injection's secrets, and of those that they replaced, which may be valid."""
        self._remember(injection.secrets)
        return self._spellings

    async def known_spellings(self, request: Request, placeholder: str) -> tuple[bytes, ...]:
        """The spellings to scrub for a request without it. No command is run and no service called."""
        if self.is_sent_as_read and not self.spec.source.startswith(("exec:", "vault:")):
            with suppress(UpstreamFailed):
                return self.spellings(await self.injection(request, placeholder))
        try:
            await self._note_shared(placeholder)
        except GatekeeperError as error:
            raise UpstreamFailed(f"credential '{self.name}' could not be scrubbed: {error}") from None
        return self._spellings

    def _remember(self, secrets: tuple[bytes, ...]) -> None:
        if secrets not in self._recent:
            self._recent[secrets] = tuple(each for secret in secrets for each in spellings(secret))
            self._recent = dict(list(self._recent.items())[-limits.REMEMBERED_SECRETS :])
            found = {spelling for group in self._recent.values() for spelling in group}
            self._spellings = tuple(sorted(found, key=len, reverse=True))

    async def _note_shared(self, placeholder: str) -> None:
        """A server may repeat to one sandbox what another's broker has sent it."""
        if (values := await self.shared_values()) is not self._noted:
            self._noted = values
            for value in values:
                with suppress(GatekeeperError):  # no broker could send it
                    secrets = self.secrets_in(value, placeholder)
                    self._recent.pop(secrets, None)  # so that it counts as newer than those before it
                    self._remember(secrets)

    async def _open_shared(self, name: tuple[str, ...]) -> TokenFile | None:
        return await self.token_files.in_memory(self.name, self.spec, name) if self.token_files else None


async def latest[T](source: Renewing[T]) -> T | None:
    """A source's value, or the last one that it had if it fails or is slow."""
    with suppress(GatekeeperError, TimeoutError):
        return await asyncio.wait_for(source.get(), _REDACTION_SECONDS)
    return source.last
