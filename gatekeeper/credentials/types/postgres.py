"""The type of credential that is a PostgreSQL role's password."""

from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.credentials.credential import Credential, Injected, Injection
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.policy.credentials.placeholders import made_up
from gatekeeper.policy.model import Refused, Request, refusal


class _Password:
    """Goes in no request. It is known so that a file such as `.env` can have it replaced."""

    def __init__(self, secret: bytes) -> None:
        self.secrets: tuple[bytes, ...] = (secret,)

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        raise Refused(refusal("a password for PostgreSQL is never sent over HTTP", severity="critical"))


class PostgresCredential(Credential):
    """A password with which the broker logs in as `username`."""

    def inject(self, secret: bytes, placeholder: str) -> Injection:
        return _Password(secret)

    async def replacement(self, placeholder: str) -> Replacement:
        """A placeholder that is a whole URL cannot stand for the password inside one."""
        return await super().replacement(made_up(self.name) if "://" in placeholder else placeholder)

    async def password(self) -> bytes:
        """Raises UpstreamFailed."""
        try:
            return await self.secret()
        except GatekeeperError as error:
            raise UpstreamFailed(f"the source of credential '{self.name}' {error}") from None
