"""The object in the body of a request to a Kubernetes API server. Each function raises BodyNeeded or Unreadable."""

from typing import Any

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Body, Unreadable, check_plain, strict_json

_TOKEN_TYPES = ("kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token")
_PROTOBUF, _MAGIC = "application/vnd.kubernetes.protobuf", b"k8s\0"
_RAW, _METADATA, _NAME = 2, 1, 1  # the field numbers in runtime.Unknown, in every object, and in ObjectMeta
_VARINT, _BYTES = 0, 2  # Kubernetes uses no other wire type
_MALFORMED = "the body is not protobuf as a Kubernetes client writes it"


def is_token_secret(body: Body) -> bool:
    """Whether it is a Secret that the cluster would fill with a token, or would accept as one."""
    if not (data := body.whole()):
        return False
    if _is_protobuf(body):
        return any(kind.encode() in data for kind in _TOKEN_TYPES)  # protobuf has no other way to write a string
    return _member(_document(body), "type") in _TOKEN_TYPES


def name_in(body: Body) -> str:
    """Its `metadata.name`, if it has one."""
    if not (data := body.whole()):
        return ""
    if not _is_protobuf(body):
        name = _member(_member(_document(body), "metadata"), "name")
    elif data.startswith(_MAGIC):
        name = _field(_field(_field(data[len(_MAGIC) :], _RAW), _METADATA), _NAME).decode(errors="replace")
    else:
        raise Unreadable(_MALFORMED)
    if isinstance(name, str) and "\0" in name:  # CEL would cut it there
        raise Unreadable("the object's name has a NUL")
    return name if isinstance(name, str) else ""


def _is_protobuf(body: Body) -> bool:
    return check_plain(body.request).partition(";")[0].strip() == _PROTOBUF


def _document(body: Body) -> Any:
    return body.once("kubernetes", lambda: strict_json.parse(strict_json.text_of(body.request, body.whole())))


def _member(value: Any, key: str) -> Any:
    if not isinstance(value, dict):
        return None
    if "<<" in value:
        raise Unreadable("the body has the key '<<', which a server that reads it as YAML would merge")
    return value.get(key)


def _field(message: bytes, number: int) -> bytes:
    """A field of bytes, which must not be repeated, since a server would merge or replace it."""
    found: list[bytes] = []
    at = 0
    for _ in range(limits.KUBE_PROTOBUF_FIELDS):
        if at >= len(message):
            break
        key, at = _varint(message, at)
        size, at = _varint(message, at)
        if key >> 32 or key & 7 not in (_VARINT, _BYTES):  # Go would cut a longer key down to another field's
            raise Unreadable(_MALFORMED)
        start, at = at, at + size * (key & 7 == _BYTES)
        if key >> 3 == number:
            found.append(message[start:at])
    if at != len(message) or len(found) > 1:
        raise Unreadable(_MALFORMED)
    return b"".join(found)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and the place after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise Unreadable(_MALFORMED)
