"""Putting a secret into a request. No I/O."""

import base64

from msgspec.structs import replace

from gatekeeper.broker.scrubber import spellings
from gatekeeper.config import schema
from gatekeeper.policy.model import Request

# The response must stay readable, so that the secret can be scrubbed from it.
_REMOVED = (b"accept-encoding", b"sec-websocket-extensions")


class Injection:
    def __init__(self, spec: schema.Credential, secret: bytes) -> None:
        self.secret = secret
        self.spellings = spellings(secret)
        if spec.type == "bearer":
            self._header = b"Authorization", b"Bearer " + secret
        elif spec.type == "basic":
            pair = secret if spec.username is None else spec.username.encode() + b":" + secret
            token = base64.b64encode(pair if b":" in pair else pair + b":")
            self._header = b"Authorization", b"Basic " + token
            self.spellings = (token, *self.spellings)
        else:
            self._header = (spec.header or "").encode(), (spec.prefix or "").encode() + secret
        self._replaced = frozenset({self._header[0].lower().replace(b"_", b"-"), b"authorization", *_REMOVED})

    def apply(self, request: Request) -> Request:
        """Whatever the sandbox put in the credential's place, placeholder or not, is dropped."""
        kept = [field for field in request.headers if field[0].lower().replace(b"_", b"-") not in self._replaced]
        return replace(request, headers=[*kept, (b"Accept-Encoding", b"identity"), self._header])
