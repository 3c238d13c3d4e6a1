"""Putting a secret into a request. No I/O.

A request arrives here without the keys that the sandbox put in it.
"""

import base64
import re
from typing import NamedTuple, Protocol
from urllib.parse import quote

from msgspec.structs import replace

from gatekeeper.config import schema
from gatekeeper.policy.model import Headers, Request
from gatekeeper.policy.placeholders import basic_pair, pattern_for

# The response must stay readable, so that the secret can be scrubbed from it.
_ENCODINGS = frozenset(
    {b"accept-encoding", b"connect-accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"}
)
_GIT_PATH = re.compile(r"(?!/api/|/repos/)/.+/(info/refs|git-upload-pack|git-receive-pack|info/lfs/.+)")
_NEVER_SUBSTITUTED = frozenset({b"content-length", b"location", b"origin", b"range", b"referer", b"user-agent"})


class Injected(NamedTuple):
    request: Request
    derived: tuple[bytes, ...] = ()  # what it carries that is as good as the secret, or gives it away


class Injection(Protocol):
    secrets: tuple[bytes, ...]

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        """Raises Refused."""


def with_headers(request: Request, added: Headers) -> Request:
    kept = [field for field in request.headers if field[0].lower().replace(b"_", b"-") not in _ENCODINGS]
    return replace(request, headers=[*kept, (b"Accept-Encoding", b"identity"), *added])


class Header:
    def __init__(self, secret: bytes, name: bytes = b"Authorization", prefix: bytes = b"Bearer ") -> None:
        self.secrets: tuple[bytes, ...] = (secret,)
        self._field = name, prefix + secret

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        return Injected(with_headers(request, [self._field]))


class Basic:
    def __init__(self, secret: bytes, username: str | None, name: bytes = b"Authorization") -> None:
        pair = secret if username is None else username.encode() + b":" + secret
        user, _, password = pair.partition(b":")
        self.secrets: tuple[bytes, ...] = (secret, password) if password not in (b"", secret) else (secret,)
        self._name = name
        self._token = base64.b64encode(user + b":" + password)

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        return Injected(with_headers(request, [(self._name, b"Basic " + self._token)]), (self._token,))


class Query:
    def __init__(self, secret: bytes, parameter: str) -> None:
        self.secrets: tuple[bytes, ...] = (secret,)
        self._pair = f"{parameter}={quote(secret, safe='')}"

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        path, _, query = request.target.partition("?")
        target = path if path == "*" else f"{path}?{query}&{self._pair}" if query else f"{path}?{self._pair}"
        return Injected(with_headers(replace(request, target=target), []))


class Substitution:
    """The secret goes where the client put the placeholder, or else as a bearer token."""

    def __init__(self, secret: bytes, placeholder: str) -> None:
        self.secrets: tuple[bytes, ...] = (secret,)
        self._pattern = pattern_for([placeholder.encode()])

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        headers, derived, placed = [], [], False
        for name, value in request.headers:
            pair = basic_pair(value)
            if name.lower() not in _NEVER_SUBSTITUTED and (match := self._pattern.search(pair or value)):
                value, placed = match.string[: match.start()] + self.secrets[0] + match.string[match.end() :], True
                if pair:
                    derived.append(base64.b64encode(value))
                    value = b"Basic " + derived[-1]
            headers.append((name, value))
        fallback = [] if placed else [(b"Authorization", b"Bearer " + self.secrets[0])]
        return Injected(with_headers(replace(request, headers=headers), fallback), tuple(derived))


class InstallationToken:
    """GitHub's API takes it as a bearer token, and its git server as a password."""

    def __init__(self, token: bytes) -> None:
        self.secrets: tuple[bytes, ...] = (token,)
        self._api, self._git = Header(token), Basic(token, "x-access-token")

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        return (self._git if _GIT_PATH.fullmatch(request.path) else self._api).apply(request, body_digest)


def injection_of(spec: schema.Credential, secret: bytes, placeholder: str) -> Injection:
    """For every type but `aws_sigv4`. Where the type trades its secret for a token, `secret` is that token."""
    match spec.type:
        case "header":
            return Header(secret, (spec.header or "").encode(), (spec.prefix or "").encode())
        case "basic":
            return Basic(secret, spec.username)
        case "query":
            return Query(secret, spec.parameter or "")
        case "substitute":
            return Substitution(secret, placeholder)
        case "github_app":
            return InstallationToken(secret)
    return Header(secret)
