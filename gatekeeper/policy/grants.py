"""One-shot grants: what an approval is bound to, and the HMAC that proves it was given."""

import hashlib
import hmac
import re
from collections.abc import Collection

import msgspec

from gatekeeper.policy.model import Request

HEADER = b"gatekeeper-grant"
_VERSION = "gk1"


class Terms(msgspec.Struct, frozen=True, array_like=True):
    """Everything that a grant covers. Changing any of it spoils the grant."""

    approval: str
    sandbox: str
    rule: str
    credential: str | None
    fingerprint: str
    approver: str
    expires: int


def request_fingerprint(request: Request, body_digest: str, ignored_headers: Collection[str]) -> str:
    """Equal for two requests only if a server could not tell them apart, but for the ignored headers."""
    named = (_settled(name.decode("latin-1").lower(), value) for name, value in request.headers)
    # The sort is stable: the order of one header's values matters, the order of different headers does not.
    headers = sorted((header for header in named if header[0] not in ignored_headers), key=lambda h: h[0])
    return _digest(["http", request.method, request.url, request.upgrade, headers, body_digest])


def connection_fingerprint(host: str, port: int) -> str:
    return _digest(["tcp", host, port])


def key_file(key: bytes) -> bytes:
    """The key as it is stored: the format's version, a colon, and the key in hexadecimal."""
    return b"1:%b\n" % key.hex().encode()


def read_key(stored: bytes) -> bytes | None:
    match = re.fullmatch(rb"1:([0-9a-f]{64})\s*", stored)
    return bytes.fromhex(match[1].decode()) if match else None


def sign(key: bytes, terms: Terms) -> str:
    mac = hmac.new(key, msgspec.json.encode([_VERSION, terms]), "sha256").hexdigest()
    return f"{_VERSION}.{terms.approval}.{mac}"


def verify(key: bytes, terms: Terms, grant: str) -> bool:
    return grant.isascii() and hmac.compare_digest(sign(key, terms), grant)


def approval_named_by(grant: str) -> str | None:
    parts = grant.split(".")
    return parts[1] if len(parts) == 3 and parts[0] == _VERSION else None


def _settled(name: str, value: bytes) -> tuple[str, bytes]:
    """botocore lists its features in User-Agent in an order that differs from one process to the next."""
    if name == "user-agent":
        value = re.sub(rb"(?<= m/)[\w,+-]+", lambda match: b",".join(sorted(match[0].split(b","))), value)
    return name, value


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
