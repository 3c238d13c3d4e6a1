"""`type: oauth2`, with a class for each `grant`."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from urllib.parse import quote_plus, urlencode

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.credential import Injection, latest
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.credentials.sources.service_accounts import read_key_file
from gatekeeper.credentials.sources.services import BeforeSending, Reply, ServiceFailed
from gatekeeper.credentials.sources.token_files import digest_of
from gatekeeper.credentials.types.refresh_tokens import RefreshToken
from gatekeeper.credentials.types.static import Header
from gatekeeper.credentials.types.tokens import TokenCredential, bearer_token
from gatekeeper.policy.model import Headers

type _Form = dict[str, str | bytes]


class _OAuth2Credential(TokenCredential):
    """What the grants have in common."""

    def inject(self, secret: bytes, placeholder: str) -> Injection:
        return Header(secret)

    async def _post(self, form: _Form, headers: Headers, before_sending: BeforeSending | None = None) -> Reply:
        usual = [(b"Content-Type", b"application/x-www-form-urlencoded"), (b"Accept", b"application/json")]
        url, body = self.spec.token_endpoint or "", urlencode({**form, **self.spec.token_parameters}).encode()
        return await self.services.call("the token endpoint", "POST", url, usual + headers, body, before_sending)

    def _as_client(self, form: _Form, secret: bytes | None) -> tuple[_Form, Headers]:
        """A form with the scopes, and with the client's id and any secret in it or in a header."""
        spec, client = self.spec, self.spec.client_id or ""
        form = form | ({"scope": " ".join(spec.scopes)} if spec.scopes else {})
        if secret is None:
            return form | {"client_id": client}, []
        if spec.client_auth == "body":
            return form | {"client_id": client, "client_secret": one_line(secret)}, []
        pair = f"{quote_plus(client)}:{quote_plus(one_line(secret))}"  # RFC 6749 section 2.3.1 has both form-encoded
        return form, [(b"Authorization", b"Basic " + base64.b64encode(pair.encode()))]


class ClientCredential(_OAuth2Credential):
    """`from` is the client's secret."""

    async def trade(self, secret: bytes) -> Lease[bytes]:
        return bearer_token(await self._post(*self._as_client({"grant_type": "client_credentials"}, secret)))


class ServiceAccountCredential(_OAuth2Credential):
    """`from` is a Google service account's key file."""

    async def trade(self, secret: bytes) -> Lease[bytes]:
        spec = self.spec
        assertion = read_key_file(secret).assertion(spec.token_endpoint or "", spec.scopes, spec.subject)
        form: _Form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        return bearer_token(await self._post(form, []))

    async def replacement(self, placeholder: str) -> Replacement:
        """A copy of the file may be laid out in another way, so its key is replaced too."""
        found = await super().replacement(placeholder)
        with suppress(SecretUnavailable):
            if found.secrets and (data := self.source.last):
                return found._replace(secrets=(data, read_key_file(data).pem))
        return found


class RefreshTokenCredential(_OAuth2Credential):
    """`from` is a refresh token. When the source has another, the access token of the first is dropped."""

    _refresh_token: RefreshToken | None = None

    @cached_property
    def _client_secret(self) -> Renewing[bytes] | None:
        return Renewing(self.fetches["client_secret"]) if "client_secret" in self.fetches else None

    async def secret(self) -> bytes:
        self._use(await self.source.get())
        return await super().secret()

    async def shared_values(self) -> Sequence[bytes]:
        """Each supplied token has its own access tokens, so that must be known first."""
        if self.spec.source.startswith("env:"):
            self._use(await self.source.get())
        elif supplied := await self.source.shared_values():
            self._use(supplied[-1])
        return await super().shared_values()

    async def trade(self, secret: bytes) -> Lease[bytes]:
        spec, spent, refresh_token = self.spec, self._token.last, self._refresh_token
        if refresh_token is None or refresh_token.supplied != secret or self.token_files is None:
            raise ServiceFailed("its refresh token has just been replaced; send the request again")
        client_secret = await self._read_client_secret()

        async def send(token: bytes, before_sending: BeforeSending) -> Reply:
            form, headers = self._as_client({"grant_type": "refresh_token", "refresh_token": token}, client_secret)
            return await self._post(form, headers, before_sending)

        settings = digest_of((spec.token_endpoint, spec.client_id, spec.scopes, spec.token_parameters))
        try:
            return await refresh_token.access_token(self.token_files, send, settings, spent)
        except ServiceFailed:
            if self._client_secret is not None:
                self._client_secret.doubt()
            raise

    async def replacement(self, placeholder: str) -> Replacement:
        found = await super().replacement(placeholder)
        client_secret = await latest(self._client_secret) if self._client_secret else None
        return found._replace(secrets=(*found.secrets, client_secret)) if found.secrets and client_secret else found

    def _use(self, supplied: bytes) -> None:
        if self._refresh_token is None or self._refresh_token.supplied != supplied:
            self._refresh_token = RefreshToken(supplied)
            self._token = self.renewing(partial(self._trade_or_doubt, supplied), bytes, self._refresh_token.name)

    async def _read_client_secret(self) -> bytes | None:
        try:
            return await self._client_secret.get() if self._client_secret else None
        except GatekeeperError as error:
            raise ServiceFailed(f"the source of `client_secret` {error}") from None


GRANTS: dict[str | None, type[TokenCredential]] = {
    "client_credentials": ClientCredential,
    "refresh_token": RefreshTokenCredential,
    "google_service_account": ServiceAccountCredential,
}
