"""The types of credential that bear on the TLS handshake: client_certificate and kubeconfig."""

import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlsplit

import msgspec
from cryptography import x509
from msgspec.structs import replace

from gatekeeper.credentials.credential import Credential, Fetch, Injected, Injection, latest, with_headers
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.credentials.sources import forms
from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.credentials.sources.logins import Login
from gatekeeper.credentials.sources.renewing import Renewing
from gatekeeper.credentials.sources.services import Services
from gatekeeper.net.handshake import Handshake
from gatekeeper.pki import trust
from gatekeeper.policy import schema
from gatekeeper.policy.model import Headers, Request


class WithHandshake:
    """Sends a request on a connection of the credential's own. The key is never sent, so it is not scrubbed."""

    def __init__(self, login: Login, prefix: str = "") -> None:
        self.secrets: tuple[bytes, ...] = (one_line(login.token),) if login.token else ()
        self._headers: Headers = [(name, one_line(value)) for name, value in login.headers]
        self._headers += [(b"Authorization", b"Bearer " + token) for token in self.secrets]
        self._prefix = prefix
        self._ends: datetime | None = None
        pem = login.chain + b"\n" + login.key if login.key else None
        if pem is not None:
            forms.with_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), pem)
            self._ends = x509.load_pem_x509_certificate(_certificates(pem).encode()).not_valid_after_utc
        ca = _certificates(login.ca) if login.ca else None
        if ca is not None:
            forms.roots(ca.encode())
        self.handshake = Handshake(ca, login.server_name, partial(forms.with_certificate, pem=pem) if pem else None)

    def check_expiry(self) -> None:
        if self._ends is not None and self._ends < datetime.now(UTC):
            raise SecretUnavailable(f"holds a certificate that expired at {self._ends:%Y-%m-%d %H:%M} UTC")

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        is_acting = any(name == b"Impersonate-User" for name, _ in self._headers)  # the sandbox must add no group
        kept = [field for field in request.headers if not (is_acting and field[0].lower().startswith(b"impersonate-"))]
        sent = replace(request, target=self._prefix + request.target, headers=kept)
        return Injected(with_headers(sent, self._headers))


def _certificates(pem: bytes) -> str:
    return "".join(trust.certificates_of(pem.decode("latin-1")))


class _HandshakeCredential(Credential):
    """Keeps one injection, and so its connections, for as long as the sources hold the same."""

    is_sent_as_read = False
    _prefix = ""
    _current: tuple[Login, WithHandshake] | None = None

    async def login(self) -> Login:
        raise NotImplementedError

    def inject(self, secret: bytes, placeholder: str) -> Injection:
        raise NotImplementedError

    async def prepare(self, request: Request, placeholder: str) -> Injection:
        login = await self.login()
        if self._current is None or self._current[0] != login:
            self._current = login, WithHandshake(login, self._prefix)
        self._current[1].check_expiry()
        return self._current[1]


class ClientCertificateCredential(_HandshakeCredential):
    """`type: client_certificate`."""

    def __init__(self, name: str, spec: schema.Credential, fetches: dict[str, Fetch], services: Services) -> None:
        super().__init__(name, spec, fetches, services)
        self._public = {key: Renewing(fetches[key]) for key in ("certificate", "ca") if key in fetches}

    async def login(self) -> Login:
        public = {key: await source.get() for key, source in self._public.items()}
        return Login(b"", public.get("certificate", b""), await self.secret(), public.get("ca", b""), None, [], 0)

    async def replacement(self, placeholder: str) -> Replacement:
        pem = await latest(self.source)
        return Replacement(placeholder, (pem, *forms.private_keys(pem)) if pem else None, self.variables())


class KubeconfigCredential(_HandshakeCredential):
    """`type: kubeconfig`. A server's URL may have a path, as Rancher's does, which the sandbox does not see."""

    _decoded: tuple[bytes, Login] | None = None

    def __init__(self, name: str, spec: schema.Credential, fetches: dict[str, Fetch], services: Services) -> None:
        super().__init__(name, spec, fetches, services)
        self._prefix = urlsplit(spec.kubeconfig.server).path if spec.kubeconfig else ""

    async def login(self) -> Login:
        return self._login_of(await self.secret())

    async def replacement(self, placeholder: str) -> Replacement:
        if (encoded := await latest(self.source)) is None:
            return Replacement(placeholder, None)
        login = self._login_of(encoded)
        return Replacement(placeholder, tuple(filter(None, (login.token, login.key.strip()))))

    async def shared_values(self) -> Sequence[bytes]:
        return await self.source.shared_values()

    def secrets_in(self, value: bytes, placeholder: str) -> tuple[bytes, ...]:
        token = msgspec.json.decode(value, type=Login).token
        return (one_line(token),) if token else ()

    def _login_of(self, encoded: bytes) -> Login:
        if self._decoded is None or self._decoded[0] is not encoded:
            login = replace(msgspec.json.decode(encoded, type=Login), seconds=0)
            host = urlsplit(self.spec.kubeconfig.server).hostname if self.spec.kubeconfig else None
            self._decoded = encoded, replace(login, server_name=login.server_name or host)
        return self._decoded[1]
