"""The broker's credentials."""

import asyncio
from functools import partial

from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.core.tasks import Tasks
from gatekeeper.credentials.credential import Credential, Fetch, Injection, latest
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.credentials.sources import mistakes
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.credentials.sources.services import Services
from gatekeeper.credentials.sources.supervised import fetch_secret
from gatekeeper.credentials.sources.token_files import TokenFiles
from gatekeeper.credentials.sources.vault import Vault
from gatekeeper.credentials.types import aws_sigv4, certificates, oauth2, postgres, static, tokens
from gatekeeper.ipc.channel import Channel
from gatekeeper.policy import schema
from gatekeeper.policy.credentials.placeholders import Placeholders, made_up
from gatekeeper.policy.model import Request
from gatekeeper.policy.sandbox_policy import SandboxPolicy

TYPES: dict[str, type[Credential]] = {
    "bearer": static.BearerCredential,
    "header": static.HeaderCredential,
    "basic": static.BasicCredential,
    "query": static.QueryCredential,
    "path": static.PathCredential,
    "substitute": static.SubstituteCredential,
    "oauth2": oauth2.ClientCredential,
    "github_app": tokens.GitHubAppCredential,
    "aws_sigv4": aws_sigv4.AwsCredential,
    "client_certificate": certificates.ClientCertificateCredential,
    "kubeconfig": certificates.KubeconfigCredential,
    "postgres": postgres.PostgresCredential,
}


class Keyring:
    """Every configured credential, and the secrets for Vault and the corporate proxy."""

    def __init__(self, config: schema.Config, supervisor: Channel, services: Services) -> None:
        self._supervisor = supervisor
        self._sources = config.sources()
        self._proxy = config.upstream.proxy
        self._background = Tasks(essential=True)
        self._vault_proof: Renewing[bytes] | None = None
        if config.vault is not None:
            proof = self._fetch(schema.VAULT_TOKEN if config.vault.token else schema.VAULT_SECRET_ID)
            self._vault_proof = Renewing(proof)
            self._vault = Vault(config.vault, self._vault_proof, services)
            self._background.start(self._vault.session.keep_fresh("renewing the session with Vault"))
        self.credentials = {
            name: oauth2.GRANTS.get(spec.grant, TYPES[spec.type])(
                name,
                spec,
                {key: partial(self._checked, ("credentials", name, key), spec) for key in spec.sources()},
                services,
            )
            for name, spec in config.credentials.items()
        }
        token_files = TokenFiles(supervisor, config.credential_settings)
        for credential in self.credentials.values():
            credential.token_files = token_files
        has_password = schema.PROXY_PASSWORD in self._sources
        self._proxy_password = Renewing(self._fetch(schema.PROXY_PASSWORD)) if has_password else None

    def inherit(self, previous: "Keyring") -> None:
        for name in self.credentials.keys() & previous.credentials.keys():
            self.credentials[name].inherit(previous.credentials[name])

    def close(self) -> None:
        self._background.cancel()

    async def other_spellings(
        self, policy: SandboxPolicy, request: Request, carried: str | None
    ) -> dict[str, tuple[bytes, ...]]:
        """The spellings of each credential that other requests bring to this server."""
        found = {}
        for name in policy.for_host(request.host, request.port).binding.scrubbed:
            if name != carried and name in self.credentials:
                credential = self.credentials[name].for_sandbox(policy.sandbox.labels)
                found[name] = await credential.known_spellings(request, policy.placeholders.of_credential.get(name, ""))
        return found

    async def replacements(self, placeholders: Placeholders) -> dict[str, Replacement]:
        """A replacement for each secret that the broker has, those with a placeholder in the sandbox first."""
        names = dict.fromkeys([*placeholders.of_credential, *self.credentials])
        pending = {
            name: self.credentials[name].replacement(placeholders.of_credential.get(name) or made_up(name))
            for name in names
        }
        for name, source in (("vault", self._vault_proof), ("proxy", self._proxy_password)):
            if source is not None:
                pending[f"the {name}"] = _replacement_of(source, made_up(name))
        return dict(zip(pending, await asyncio.gather(*pending.values()), strict=True))

    async def for_corporate_proxy(self) -> Injection | None:
        if self._proxy is None or self._proxy_password is None:
            return None
        try:
            return static.Basic(await self._proxy_password.get(), self._proxy.username, b"Proxy-Authorization")
        except GatekeeperError as error:
            raise UpstreamFailed(f"the corporate proxy's password {error}") from None

    async def _checked(self, key: schema.SourceKey, spec: schema.Credential) -> Lease[bytes]:
        lease = await self._fetch(key)()
        mistakes.check(key, lease.value, spec)
        return lease

    def _fetch(self, key: schema.SourceKey) -> Fetch:
        source = self._sources[key]
        if source.kind == "vault":
            return partial(self._vault.read, source)
        return partial(fetch_secret, self._supervisor, key, source)


async def _replacement_of(source: Renewing[bytes], placeholder: str) -> Replacement:
    secret = await latest(source)
    return Replacement(placeholder, (secret,) if secret else None)
