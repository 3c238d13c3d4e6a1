"""Recognising a request for a token, and whose account the token will be for.

A reply that only looks like a token's, or a login to the agent's own account, would bring its own key past the broker.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from gatekeeper.core.pacing import pause
from gatekeeper.policy.inspectors import Unreadable, check_plain, strict_json
from gatekeeper.policy.model import Request
from gatekeeper.policy.readings import AmbiguousPath, readings

PLACEHOLDER_PREFIX = b"gk-issued-"
PLACEHOLDER_DIGITS = 34
PLACEHOLDER = re.compile(b"%s[0-9a-f]{%d}" % (PLACEHOLDER_PREFIX, PLACEHOLDER_DIGITS))
PLACEHOLDER_LENGTH = len(PLACEHOLDER_PREFIX) + PLACEHOLDER_DIGITS
REGISTRY_PATH = re.compile(r"/v2/(?:\Z|_catalog|.+/(?:manifests|blobs|tags|referrers)/)")
TOKEN_IN_JSON = re.compile(rb'(?i)(token|jwt)"\s{0,8}:')
FORM = "application/x-www-form-urlencoded"

_LAST = r"(?:access[-_])?token|(?:\w+[-_])?auth|authenticate|login|sign[-_]?in|session|jwt|refresh|exchange"
_POSTED_TO = re.compile(rf".*/(?:{_LAST}|auth/tokens)/?", re.IGNORECASE)
# A GET may read back what the agent stored, so no segment may be a name that the agent could have chosen.
_FETCHED_FROM = re.compile(
    rf"(?:/(?:api|v[0-9.]+|oauth2?|services?|{_LAST}))*/(?:{_LAST})(?:/v[0-9.]+)?/?", re.IGNORECASE
)
_REGISTRY_SERVICE = re.compile(r"/v2/(?:token|auth)/?\Z")
_SCOPE, _REPOSITORY, _REGISTRY = (
    b"".join(b"(?:%c|%%%02x|%%%02x)" % (letter, letter, letter - 32) for letter in word)
    for word in (b"scope", b"repository", b"registry")
)
# In a query or a form, however it is escaped, or in a multipart form. A large body is searched without decoding it.
_REGISTRY_SCOPE = re.compile(
    rb'(?i)&%b[^&=]{0,64}=(?:%b|%b)(?::|%%3a)|; ?name="?scope\b' % (_SCOPE, _REPOSITORY, _REGISTRY)
)
_SEARCHED_AT_ONCE, _OVERLAP = 1 << 16, 512  # the latter is longer than any match
_PARAMETER = re.compile(r'(?i)[\s,](realm|service)=(?:"([^"]*)"|([^\s,"]+))')
_FORM_START_BYTES = 4096
_ASKING_METHODS = ("GET", "HEAD", "POST")
_NAME = re.compile(r"[\w.\[\]-]*")
_PROOF = re.compile(
    r"pass|pwd|secret|token|key|assert|code|ticket|jwt|cred|user|login|mail|otp|auth|sig|session|cookie|refresh|saml"
)
_OPTIONS = frozenset({"offline_token", "token_type", "requested_token_type"})
_OWN_GRANTS = ("client_credentials", "password", "refresh_token")  # whose proof, if any, is in a field of its own

type Fields = list[tuple[str, Any]]


class Endpoint(NamedTuple):
    """Where tokens are asked for."""

    host: str
    port: int
    path: str

    @staticmethod
    def of(request: Request) -> "Endpoint":
        return Endpoint(request.host, request.port, request.path)

    def is_beside(self, request: Request) -> bool:
        """Whether a request goes here or to a neighbour that renews tokens, as `/auth/refresh` is to `/auth/login`."""
        own, other = self.path.rstrip("/"), request.path.rstrip("/")
        is_near = own == other or (
            is_login(request.method, other) and other.rpartition("/")[0] in (own, own.rpartition("/")[0])
        )
        return is_near and (request.host, request.port) == (self.host, self.port)


def challenge_in(header: str) -> tuple[Endpoint, str] | None:
    """The token service and the `service` that a WWW-Authenticate header names."""
    found = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(header)}
    if "bearer" not in header.lower() or not found.get("realm", "").startswith("https://"):
        return None
    try:
        return Endpoint.of(Request.to("GET", found["realm"])), found.get("service", "")
    except ValueError:
        return None


def is_login(method: str, path: str) -> bool:
    """Whether APIs give tokens at such a path."""
    pattern = _POSTED_TO if method == "POST" else _FETCHED_FROM
    return method in _ASKING_METHODS and pattern.fullmatch(path) is not None


def may_be_login(request: Request) -> bool:
    """Whether any server could read its path as a login's."""
    try:
        return any(is_login(request.method, path) for path in readings(request.path))
    except AmbiguousPath:
        return request.method in _ASKING_METHODS


def is_for_registry(request: Request, body: bytes | bytearray) -> bool:
    """Whether it asks a container registry's token service for a token, by its URL or by what is known of a form."""
    form = body if body and request.media_type in (FORM, "multipart/form-data") else b""
    query = request.target.partition("?")[2]
    if _REGISTRY_SERVICE.search(request.path) or _names_registry_scope(b"&%b&%b" % (query.encode(), bytes(form))):
        return True
    start = unquote(f"{query}&{form[:_FORM_START_BYTES].decode('latin-1')}")
    return "service=" in start and ("account=" in start or _POSTED_TO.fullmatch(request.path) is not None)


def _names_registry_scope(text: bytes) -> bool:
    for start in range(0, len(text), _SEARCHED_AT_ONCE):
        pause()
        found = _REGISTRY_SCOPE.search(text, start, start + _SEARCHED_AT_ONCE + _OVERLAP)
        if found and found.start() < start + _SEARCHED_AT_ONCE:
            return True
    return False


def fields_of(request: Request, body: bytes) -> Fields | None:
    """The fields of a form or a JSON object; None if it is neither, or a server might read others in it."""
    try:
        check_plain(request)
        if request.media_type == FORM or not body:
            return form_fields(body.decode())
        document = strict_json.parse(strict_json.text_of(request, body))
    except (Unreadable, UnicodeDecodeError):
        return None
    return list(document.items()) if isinstance(document, dict) else None


def form_fields(text: str) -> Fields | None:
    fields = parse_qsl(text, keep_blank_values=True)
    return fields if ";" not in text and all(_NAME.fullmatch(name) for name, _ in fields) else None


def proves_nothing(fields: Fields) -> bool:
    """Whether no field could log in to an account, so that a token can only be for the brokered credential's."""
    if any(name.casefold() == "grant_type" and value not in _OWN_GRANTS for name, value in fields):
        return False
    return not any(_PROOF.search(name.casefold()) for name in _names(fields) if name not in _OPTIONS)


def _names(fields: Fields) -> Iterator[str]:
    for name, value in fields:
        yield name
        if isinstance(value, dict | list):
            yield from _names(list(value.items()) if isinstance(value, dict) else [("", item) for item in value])
