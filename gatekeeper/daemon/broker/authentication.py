"""The broker's step in the pipeline: putting the secrets in a request."""

from collections.abc import Callable

from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.credentials.credential import Injection, with_headers
from gatekeeper.credentials.issued import IssuedTokens
from gatekeeper.credentials.keyring import Keyring
from gatekeeper.credentials.scrubbing.scrubber import spellings
from gatekeeper.credentials.types.certificates import WithHandshake
from gatekeeper.credentials.types.static import issued_keys
from gatekeeper.daemon.broker import pull_requests
from gatekeeper.daemon.broker.issued_tokens import read_token_request, show_token, with_tokens
from gatekeeper.pipeline.request import RequestCrossing, Secrets
from gatekeeper.pipeline.run import Authentication
from gatekeeper.pipeline.upload import Need
from gatekeeper.policy.host_rules import ECHOING_METHODS
from gatekeeper.policy.model import Refused, refusal

type CurrentKeyring = Callable[[], Keyring]  # a reload may replace it while a request is held


async def authentication_for(
    keyring: CurrentKeyring, tokens: IssuedTokens, recorder: Recorder, crossing: RequestCrossing
) -> Authentication:
    """Choose a request's secrets. Raises Refused if it had no reason to come to the broker."""
    if crossing.is_forwarded:
        return _ForCorporateProxy(keyring, tokens, crossing)
    if crossing.verdict.decision == "ask":
        show_token(tokens, crossing)
    if (name := crossing.verdict.credential) is None:
        if not crossing.host_rules.binding.scrubs(crossing.request):
            raise Refused(refusal("the request reached the broker, but no rule gives it a credential"))
        await read_token_request(tokens, crossing)
        return _WithoutCredential(keyring, tokens, crossing)
    if crossing.content is not None and crossing.content.is_inspected:
        await pull_requests.confirm(crossing, keyring().credentials[name], recorder)
    authentication = _WithCredential(keyring, tokens, crossing, name)
    if authentication.signs_body:
        cure = "Send less, or have the client send the body's hash in x-amz-content-sha256."
        need = Need("is to be signed for AWS", limits.SIGNED_BODY_BYTES, cure, crossing.verdict.rules)
        await crossing.upload.keep_whole(need)
    await read_token_request(tokens, crossing)
    return authentication


class _ForRequest:
    """The request that an authentication is for."""

    def __init__(self, keyring: CurrentKeyring, tokens: IssuedTokens, crossing: RequestCrossing) -> None:
        self._keyring = keyring
        self._tokens = tokens
        self._crossing = crossing


class _WithoutCredential(_ForRequest):
    """A request that carries no secret, though its server may repeat one that another request brought it."""

    async def check(self) -> None:
        return

    async def attach(self) -> None:
        crossing = self._crossing
        others = await self._keyring().other_spellings(crossing.policy, crossing.request, None)
        crossing.secrets = await with_tokens(
            self._tokens, crossing, Secrets(with_headers(crossing.outgoing, []), others)
        )


class _WithCredential(_ForRequest):
    """A request whose verdict names a credential."""

    def __init__(self, keyring: CurrentKeyring, tokens: IssuedTokens, crossing: RequestCrossing, name: str) -> None:
        super().__init__(keyring, tokens, crossing)
        self._configured = keyring().credentials[name]
        self._credential = self._configured.for_sandbox(crossing.policy.sandbox.labels)
        self.signs_body = self._credential.signs_body(crossing.request)

    async def check(self) -> Injection:
        name, crossing = self._configured.name, self._crossing
        current = self._keyring().credentials[name]
        if current is not self._configured and current.spec != self._configured.spec:  # it may now be another host's
            raise Refused(refusal("the rules were reloaded, and its credential is another", "Send it again.", "low"))
        return await self._credential.injection(
            crossing.request, crossing.policy.placeholders.of_credential.get(name, "")
        )

    async def attach(self) -> None:
        credential, crossing = self._credential, self._crossing
        others = await self._keyring().other_spellings(crossing.policy, crossing.request, credential.name)
        digest = await crossing.in_steps(lambda: crossing.upload.digest) if self.signs_body else None
        injection = await self.check()
        injected = injection.apply(crossing.outgoing, digest)
        own = (*injected.derived, *credential.spellings(injection), *issued_keys(crossing.request))
        watched = {credential.name: own, **others}
        secrets = Secrets(
            injected.request, watched, None, credential.doubt, injected.is_for_object_store, injected.in_path
        )
        if isinstance(injection, WithHandshake):
            secrets = replace(secrets, handshake=injection.handshake)
        crossing.secrets = await with_tokens(self._tokens, crossing, secrets)


class _ForCorporateProxy(_ForRequest):
    """A plain HTTP request that goes through the corporate proxy, with its password if it has one."""

    async def check(self) -> Injection | None:
        return await self._keyring().for_corporate_proxy()

    async def attach(self) -> None:
        crossing = self._crossing
        if (injection := await self.check()) is None:
            crossing.secrets = Secrets(crossing.outgoing, {}, ())
            return
        if crossing.request.method in ECHOING_METHODS:
            raise Refused(refusal("TRACE would echo the corporate proxy's password"))
        injected = injection.apply(crossing.outgoing, None)
        crossing.secrets = Secrets(injected.request, {}, (*injected.derived, *spellings(injection.secrets[0])))
