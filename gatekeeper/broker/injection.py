"""Putting a secret into a request. No I/O."""

import base64

from msgspec.structs import replace

from gatekeeper.broker.scrubber import spellings
from gatekeeper.config import schema
from gatekeeper.policy.model import Request

# The response must stay readable, so that the secret can be scrubbed from it.
_REMOVED = (b"accept-encoding", b"sec-websocket-extensions")


class Injection:
    def __init__(
        self, secret: bytes, header: tuple[bytes, bytes], *, displaces: bytes, token: bytes | None = None
    ) -> None:
        self.secret = secret
        self.spellings = (*([token] if token else []), *spellings(secret))
        self._header = header
        self._replaced = frozenset({header[0].lower().replace(b"_", b"-"), displaces, *_REMOVED})

    @staticmethod
    def of(spec: schema.Credential, secret: bytes) -> "Injection":
        token = None
        if spec.type == "bearer":
            header = b"Authorization", b"Bearer " + secret
        elif spec.type == "basic":
            pair = secret if spec.username is None else spec.username.encode() + b":" + secret
            token = base64.b64encode(pair if b":" in pair else pair + b":")
            header = b"Authorization", b"Basic " + token
        else:
            header = (spec.header or "").encode(), (spec.prefix or "").encode() + secret
        return Injection(secret, header, displaces=b"authorization", token=token)

    @staticmethod
    def for_proxy(proxy: schema.Proxy, password: bytes) -> "Injection":
        token = proxy.basic_token(password)
        return Injection(password, (b"Proxy-Authorization", b"Basic " + token), displaces=b"", token=token)

    def apply(self, request: Request) -> Request:
        """Whatever the sandbox put in the credential's place, placeholder or not, is dropped."""
        kept = [field for field in request.headers if field[0].lower().replace(b"_", b"-") not in self._replaced]
        return replace(request, headers=[*kept, (b"Accept-Encoding", b"identity"), self._header])
