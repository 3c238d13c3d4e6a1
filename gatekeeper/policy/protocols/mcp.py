"""The Model Context Protocol over HTTP. The body is what counts; the headers need only agree with it."""

import base64
import binascii
import hashlib
from typing import Any, NamedTuple

import msgspec

from gatekeeper import limits
from gatekeeper.policy.model import Request
from gatekeeper.policy.protocols import Unreadable, strict_json

# Keys of `_meta` that an SDK makes anew for each call, as it does the id.
_PER_CALL = ("progressToken", "traceparent", "tracestate", "baggage")
_LONGEST_ID = limits.MCP_ID_CHARACTERS


class Message(NamedTuple):
    """The method is empty for the client's answer to a server, and for a GET or DELETE."""

    method: str = ""
    tool: str = ""
    arguments: Any = None
    id: str | int | float | None = None


def messages(request: Request, body: Any) -> list[Message]:
    found = []
    for item in strict_json.batch(body):
        version, method, params, number = strict_json.members(item, "jsonrpc", "method", "params", "id")
        is_answer = "method" not in item and ("result" in item or "error" in item)
        if version != "2.0" or not (is_answer or (isinstance(method, str) and method)):
            raise Unreadable("the body is not a JSON-RPC 2.0 message")
        name, uri, arguments = strict_json.members({} if params is None else params, "name", "uri", "arguments")
        if not isinstance(arguments, dict | None) or (method == "tools/call" and not isinstance(name, str)):
            raise Unreadable("the MCP call has no tool name, or its arguments are not an object")
        if not isinstance(number, str | int | float | None) or len(str(number)) > _LONGEST_ID:
            raise Unreadable(f"the MCP message's id is not a number, or a string of up to {_LONGEST_ID} characters")
        for header, value in request.headers:
            stated = {b"mcp-method": (method,), b"mcp-name": (name, uri)}.get(header.lower().replace(b"_", b"-"))
            if stated and any(stated) and _decoded(value) not in stated:
                raise Unreadable("an Mcp-Method or Mcp-Name header disagrees with the body")
        found.append(Message(method or "", name if method == "tools/call" else "", arguments, number))
    return found


def digest(body: bytes) -> str:
    """Of a body that `messages` accepts, less what differs between two tries. Values count as they are written."""
    is_batch = body.lstrip().startswith(b"[")
    kept = []
    for raw in msgspec.json.decode(body, type=list[msgspec.Raw]) if is_batch else [msgspec.Raw(body)]:
        message, meta = _members(raw), {}
        if "method" in message and "id" in message:  # an answer's id says what it answers
            message["id"] = msgspec.Raw(b"0")
        params = _members(message.pop("params")) if _is_object(message.get("params")) else None
        if params is not None and _is_object(params.get("_meta")):
            members = _members(params.pop("_meta")).items()
            meta = {key: value for key, value in members if key not in _PER_CALL or len(value) > _LONGEST_ID}
        kept.append((message, params, meta))
    return hashlib.sha256(msgspec.json.encode([is_batch, kept])).hexdigest()


def _members(raw: msgspec.Raw) -> dict[str, msgspec.Raw]:
    return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])


def _is_object(raw: msgspec.Raw | None) -> bool:
    return raw is not None and bytes(raw).startswith(b"{")


def _decoded(value: bytes) -> str | None:
    try:
        is_wrapped = value.startswith(b"=?base64?") and value.endswith(b"?=")
        return (base64.b64decode(value[9:-2], validate=True) if is_wrapped else value).decode()
    except (binascii.Error, UnicodeDecodeError):
        return None
