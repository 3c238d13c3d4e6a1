"""One-shot grants: what an approval is bound to, the HMAC that proves it was given, and how keys are stored."""

import hashlib
import hmac
import re
from collections.abc import Collection, Sequence

import msgspec

from gatekeeper.policy import schema
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Request

HEADER = b"gatekeeper-grant"
_VERSION = "gk1"
# A rule's keys that do not change what an approval lets through, or that are checked against each approval directly.
_NOT_MEANING = frozenset({
    "allow_for", "approvers", "budget", "connect_timeout", "description", "expires", "hold", "hosts", "http2",
    "idle_timeout", "labels", "ports", "self_approval", "severity", "users",
})  # fmt: skip


class GrantClaims(msgspec.Struct, frozen=True, array_like=True):
    """Everything that a grant covers. Changing any of it spoils the grant."""

    approval: str
    sandbox: str
    rule: str
    credential: str | None
    fingerprint: str
    approver: str
    expires: int


def request_fingerprint(request: Request, body_digest: str, ignored_headers: Collection[str]) -> str:
    """A digest that two requests share only if a server could not tell them apart, but for ignored headers."""
    named = (_settled(name.decode("latin-1").lower(), value) for name, value in request.headers)
    # The sort is stable: the order of one header's values matters, the order of different headers does not.
    headers = sorted((header for header in named if header[0] not in ignored_headers), key=lambda h: h[0])
    return _digest(["http", request.method, request.url, request.upgrade, headers, body_digest])


def connection_fingerprint(host: str, port: int) -> str:
    return _digest(["tcp", host, port])


def login_fingerprint(host: str, port: int, login: Login) -> str:
    return _digest(["postgres", host, port, login.database, login.user])


def rule_digest(rule: schema.Rule) -> str:
    """A digest of what a rule asks about on a host, and how it sends that. Keys at their defaults do not count."""
    keys = [field for field in msgspec.structs.fields(rule) if field.name not in _NOT_MEANING]
    values = {key.name: getattr(rule, key.name) for key in keys if getattr(rule, key.name) != key.default}
    return _digest(sorted(values.items()))


def seal(key: bytes, values: Sequence[object]) -> str:
    """The HMAC of a database row. It can never be taken for a grant's."""
    return hmac.new(key, msgspec.msgpack.encode(["row", _VERSION, *values]), "sha256").hexdigest()


def is_sealed(keys: Sequence[bytes], values: Sequence[object], found: object) -> bool:
    return any(hmac.compare_digest(seal(key, values).encode(), str(found).encode()) for key in keys)


def sign(key: bytes, claims: GrantClaims) -> str:
    mac = hmac.new(key, msgspec.json.encode([_VERSION, claims]), "sha256").hexdigest()
    return f"{_VERSION}.{claims.approval}.{mac}"


def verify(key: bytes, claims: GrantClaims, grant: str) -> bool:
    return hmac.compare_digest(sign(key, claims).encode(), grant.encode(errors="surrogatepass"))


def approval_named_by(grant: str) -> str | None:
    parts = grant.split(".")
    return parts[1] if len(parts) == 3 and parts[0] == _VERSION else None


def _settled(name: str, value: bytes) -> tuple[str, bytes]:
    """A header in a stable form: botocore lists its features in User-Agent in an order that varies."""
    if name == "user-agent":
        value = re.sub(rb"(?<= m/)[\w,+-]+", lambda match: b",".join(sorted(match[0].split(b","))), value)
    return name, value


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


def key_file(*keys: bytes) -> bytes:
    """The stored form of the keys for grants or records: a line of `1:` and hex for each, the current one first."""
    return b"".join(b"1:%b\n" % key.hex().encode() for key in keys)


def read_keys(stored: bytes) -> list[bytes]:
    """The keys in a stored file; none at all if it is damaged."""
    lines = stored.split()
    intact = all(re.fullmatch(rb"1:[0-9a-f]{64}", line) for line in lines)
    return [bytes.fromhex(line[2:].decode()) for line in lines] if intact else []
