"""The type of credential that is a PostgreSQL role's password."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.credentials.credential import Credential, Injected, Injection
from gatekeeper.credentials.redaction import Replacement, Span
from gatekeeper.policy.credentials.placeholders import made_up
from gatekeeper.policy.model import Refused, Request, refusal
from gatekeeper.policy.patterns.hosts import HostIndex

_URL = re.compile(rb'(?i)postgres(?:ql)?(?:\+\w+)?://([^\s/:]+):([^\s/"]+)@([\w.:,-]{1,1024})')
_REFERENCE = re.compile(rb"\$\{\w+\}|\$[A-Z_]+")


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
        replacement = await super().replacement(made_up(self.name) if "://" in placeholder else placeholder)
        return replacement._replace(find=self._passwords_in_urls)

    def _passwords_in_urls(self, data: bytes) -> Iterator[Span]:
        """Those for this role on its hosts, however short and however encoded. None is compared with the secret."""
        hosts = HostIndex([(self.spec.hosts, True)])
        for url in _URL.finditer(data):
            names = (server.partition(":")[0].rstrip(".") for server in url[3].decode().lower().split(","))
            is_own = unquote(url[1]) == self.spec.username and any(any(hosts.find(name)) for name in names)
            if is_own and not _REFERENCE.fullmatch(url[2]):
                yield url.span(2)

    async def password(self) -> bytes:
        """Raises UpstreamFailed."""
        try:
            return await self.secret()
        except GatekeeperError as error:
            raise UpstreamFailed(f"the source of credential '{self.name}' {error}") from None
