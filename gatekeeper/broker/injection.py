"""Putting a secret into a request. No I/O.

A request arrives here without the keys that the sandbox put in it.
"""

import base64
import binascii
import re
from contextlib import suppress
from typing import NamedTuple, Protocol
from urllib.parse import quote

from msgspec.structs import replace

from gatekeeper.broker.scrubber import SHORTEST_DERIVED
from gatekeeper.config import schema
from gatekeeper.policy.model import Headers, Request
from gatekeeper.policy.placeholders import find_in_header, pattern_for

# The response must stay readable, so that the secret can be scrubbed from it.
_ENCODINGS = frozenset(
    {b"accept-encoding", b"connect-accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"}
)
_GIT_PATH = re.compile(r"(?!/api/|/repos/)/.+/(info/refs|git-upload-pack|git-receive-pack|info/lfs/.+)")
# No key belongs in these, and servers log them, or take them apart and quote the pieces.
_NEVER_SUBSTITUTED = re.compile(
    rb"(.*-)?accept(-.*)?|(access-control|content|if|x-forwarded)-.*|forwarded|location|origin|range|referer"
    rb"|sec-websocket-(extensions|key|version)|user-agent|x-(correlation|request)-id"
)
_SCHEME = re.compile(rb"[A-Za-z-]+ +(?=\S+$)")
_PAIR = re.compile(rb"[ -~]*:[ -~]*")
_FILLER_PASSWORDS = (b"api_token", b"x-oauth-basic")  # what some services want beside a key that is the user name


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


def _key_in(pair: bytes) -> bytes:
    """The half of `user:password` that is the secret."""
    user, _, password = pair.partition(b":")
    return user if user and (len(password) <= 1 or password in _FILLER_PASSWORDS) else password


def _with_inner_keys(secret: bytes) -> tuple[bytes, ...]:
    """A secret may be stored as `Scheme KEY`, or as a pair in base64. A server would echo only the key."""
    inner = [secret[scheme.end() :] if (scheme := _SCHEME.match(secret)) else secret]
    with suppress(binascii.Error):
        if _PAIR.fullmatch(pair := base64.b64decode(inner[0], validate=True)):
            inner.append(_key_in(pair))
    return secret, *(key for key in inner if key != secret and len(key) >= SHORTEST_DERIVED)


class Header:
    def __init__(self, secret: bytes, name: bytes = b"Authorization", prefix: bytes = b"Bearer ") -> None:
        self.secrets = _with_inner_keys(secret)
        self._field = name, prefix + secret

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        return Injected(with_headers(request, [self._field]))


class Basic:
    def __init__(self, secret: bytes, username: str | None, name: bytes = b"Authorization") -> None:
        pair = secret if username is None else username.encode() + b":" + secret
        user, _, password = pair.partition(b":")
        key = _key_in(pair) if username is None else secret
        self.secrets: tuple[bytes, ...] = (secret, key) if key not in (b"", secret) else (secret,)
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
        self.secrets = _with_inner_keys(secret)
        self._pattern = pattern_for([placeholder.encode()])
        # The sandbox chooses the header, so it can choose one whose value the server folds and quotes.
        self._folded = {secret.lower(), secret.upper()} - {secret} if len(secret) >= SHORTEST_DERIVED else set()

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        headers, derived, placed = [], [], False
        for name, value in request.headers:
            match = find_in_header(self._pattern, value)
            if match and not _NEVER_SUBSTITUTED.fullmatch(name.lower().replace(b"_", b"-")):
                encoded = match.string != value
                value, placed = match.string[: match.start()] + self.secrets[0] + match.string[match.end() :], True
                if encoded:
                    derived.append(base64.b64encode(value))
                    value = b"Basic " + derived[-1]
            headers.append((name, value))
        fallback = [] if placed else [(b"Authorization", b"Bearer " + self.secrets[0])]
        return Injected(with_headers(replace(request, headers=headers), fallback), (*derived, *self._folded))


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
