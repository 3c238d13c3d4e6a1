"""Trading a long-lived secret for a short-lived token, as OAuth2 and GitHub Apps do."""

import re
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.credentials.credential import Credential, Injection
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.credentials.sources.services import JSON, Reply, ServiceFailed
from gatekeeper.credentials.types.static import InstallationToken
from gatekeeper.policy.credentials.binding import repositories_for

_UNSTATED_SECONDS = 300.0
_LONGEST_SECONDS = 86400.0
_GITHUB_SECONDS = 3600.0
# RFC 6749 section 5.2. Only these are repeated: anything else in a reply could be an echo of the secret.
_OAUTH_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type"),
    "invalid_scope",
)
_GITHUB_CAUSES = {
    401: "the key is not that of `app_id`, or this host's clock is wrong",
    403: "the installation is suspended, or the rate limit is spent",
    404: "the app has no such `installation_id`",
    422: "the installation lacks one of the `repositories` or `permissions`",
}


class TokenCredential(Credential):
    """A credential whose secret is traded for a token, which is what a request carries."""

    is_sent_as_read = False

    @cached_property
    def _token(self) -> Renewing[bytes]:
        return self.renewing(self._fetch_token, bytes, "token")

    @abstractmethod
    async def trade(self, secret: bytes) -> Lease[bytes]:
        """Get a token, or raise ServiceFailed."""

    async def secret(self) -> bytes:
        return await self._token.get()

    async def shared_values(self) -> Sequence[bytes]:
        return await self._token.shared_values()

    def doubt(self) -> None:
        self._token.doubt()

    async def _fetch_token(self) -> Lease[bytes]:
        return await self._trade_or_doubt(await self.source.get())

    async def _trade_or_doubt(self, secret: bytes) -> Lease[bytes]:
        try:
            return await self.trade(secret)
        except ServiceFailed:
            self.source.doubt()
            raise


class GitHubAppCredential(TokenCredential):
    """`type: github_app`. Sandboxes share a token only if their labels narrow it to the same repositories."""

    @cached_property
    def _narrowed(self) -> LRUCache[tuple[str, ...] | None, Credential]:
        return LRUCache(limits.NARROWED_TOKENS)

    def inject(self, secret: bytes, placeholder: str) -> Injection:
        return InstallationToken(secret)

    def for_sandbox(self, labels: Mapping[str, str]) -> Credential:
        if not (written := self.spec.repositories) or (repositories := repositories_for(self.spec, labels)) == written:
            return self
        return self._narrowed_to(repositories)

    def inherit(self, previous: Credential) -> None:
        super().inherit(previous)
        if isinstance(previous, GitHubAppCredential):
            for repositories, narrowed in list(previous._narrowed.items()):
                self._narrowed_to(repositories).inherit(narrowed)

    def _narrowed_to(self, repositories: tuple[str, ...] | None) -> Credential:
        if repositories not in self._narrowed:
            spec = replace(self.spec, repositories=repositories)
            self._narrowed[repositories] = narrowed = GitHubAppCredential(self.name, spec, self.fetches, self.services)
            narrowed.source, narrowed.token_files = self.source, self.token_files
        return self._narrowed[repositories]

    async def trade(self, secret: bytes) -> Lease[bytes]:
        spec, services = self.spec, self.services
        narrowing: dict[str, object] = {}
        if spec.repositories is not None:
            narrowing["repositories"] = [name.rpartition("/")[2] for name in spec.repositories]
        if spec.permissions is not None:
            narrowing["permissions"] = spec.permissions
        headers = [
            JSON,
            (b"Accept", b"application/vnd.github+json"),
            (b"Authorization", b"Bearer " + _app_jwt(spec.app_id or "", secret)),
        ]
        reply = await services.call(
            "GitHub", "POST", spec.token_endpoint or "", headers, msgspec.json.encode(narrowing)
        )
        if reply.status not in (200, 201):
            cause = _GITHUB_CAUSES.get(reply.status)
            raise ServiceFailed(f"GitHub answered {reply.status}" + (f": {cause}" if cause else ""))
        seconds = seconds_until(reply.field("expires_at"))
        return Lease(token_in(reply, "token"), _UNSTATED_SECONDS if seconds is None else min(seconds, _GITHUB_SECONDS))


def bearer_token(reply: Reply) -> Lease[bytes]:
    """The access token in an OAuth2 token endpoint's reply. Raises ServiceFailed."""
    if reply.status != 200 or reply.field("error"):
        code = f" ({reply.field('error')})" if reply.field("error") in _OAUTH_ERRORS else ""
        raise ServiceFailed(f"the token endpoint answered {reply.status}{code}")
    if str(reply.field("token_type") or "bearer").lower() != "bearer":
        raise ServiceFailed("the token endpoint gave a token that is not a bearer token")
    stated = str(reply.field("expires_in"))
    seconds = float(stated) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", stated) else 0
    return Lease(token_in(reply, "access_token"), min(max(seconds or _UNSTATED_SECONDS, 1), _LONGEST_SECONDS))


def seconds_until(timestamp: object) -> float | None:
    """The seconds, at least one, until an ISO 8601 time. None for anything else."""
    try:
        return max(datetime.fromisoformat(str(timestamp)).timestamp() - time.time(), 1)
    except (ValueError, OverflowError):
        return None


def _app_jwt(app_id: str, key: bytes) -> bytes:
    import jwt  # slow to import, and few configurations need it

    now = int(time.time())
    claims = {"iat": now - 60, "exp": now + 540, "iss": app_id}  # either clock may be a minute off
    try:
        # A key in a variable often has its line breaks spelt out.
        return jwt.encode(claims, key.replace(b"\\n", b"\n"), algorithm="RS256").encode()
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise SecretUnavailable("does not hold an unencrypted RSA private key in PEM form") from None


def token_in(reply: Reply, field: str) -> bytes:
    token = reply.field(field)
    if not isinstance(token, str) or not re.fullmatch(r"[ -~]+", token) or len(token) > limits.SECRET_BYTES:
        raise ServiceFailed(f"the reply to the request for a token has no usable `{field}`")
    return token.encode()
