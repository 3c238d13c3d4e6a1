"""The Model Context Protocol over HTTP. The body is what counts; the headers need only agree with it."""

import base64
import binascii
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.pacing import paced, pause
from gatekeeper.policy.inspectors import Body, Covered, Inspector, Item, Recorded, Refusal, Unreadable, strict_json
from gatekeeper.policy.inspectors.variable import (
    Extent,
    Misspelling,
    Variable,
    Words,
    cel_list,
    cel_string,
    fits,
    nearest,
    no_wildcard,
)
from gatekeeper.policy.model import Request

ID_SHAPE = rb"[A-Za-z0-9_.:-]{1,64}"
TRACEPARENT_SHAPE = rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}"

_METHODS = (
    *("initialize", "ping", "server/discover", "tools/call", "tools/list", "prompts/get", "prompts/list"),
    *("resources/list", "resources/read", "resources/subscribe", "resources/unsubscribe", "resources/templates/list"),
    *("completion/complete", "logging/setLevel", "subscriptions/listen", "roots/list", "sampling/createMessage"),
    *("elicitation/create", "tasks/cancel", "tasks/get", "tasks/list", "tasks/result", "tasks/update"),
    *("notifications/initialized", "notifications/cancelled", "notifications/progress"),
)
_JSON_RPC_CODE = 403  # outside the range that JSON-RPC and MCP reserve
_JSON_ID = re.compile(rb'-?\d{1,20}|"%b"' % ID_SHAPE)
# The keys of `_meta` that a client fills in anew for each call, as it does the id, and the shape that a retry's value
# must have to be sent. With None, the value that was shown is always sent.
_PER_CALL: dict[str, re.Pattern[bytes] | None] = {
    "progressToken": _JSON_ID,
    "traceparent": re.compile(b'"%b"' % TRACEPARENT_SHAPE),
    "tracestate": None,
    "baggage": None,
    "claudecode/toolUseId": _JSON_ID,
    "callId": _JSON_ID,  # this and those below are Codex's
    "itemId": None,
    "sessionId": None,
    "threadId": None,
    "windowId": None,
    "x-codex-turn-metadata": None,
}
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_LONGEST_ID = limits.MCP_ID_CHARACTERS


class Message(NamedTuple):
    """One JSON-RPC message. The method is empty for the client's answer to a server, and for a GET or DELETE."""

    method: str = ""
    tool: str = ""
    arguments: Any = None
    id: str | int | float | None = None

    def item(self) -> Item:
        facts = {"mcp.method": self.method, "mcp.tool": self.tool, "mcp.arguments": self.arguments or {}}
        return Item(f"{self.method} {self.tool}".strip(), facts)


def _check_method(text: str, extent: Extent) -> Misspelling | None:
    """Check a literal for `mcp.method`. Extensions add methods, so only a near miss of a known one is wrong."""
    if any(fits(method, text, extent) for method in _METHODS) or text.startswith("notifications/"):
        return no_wildcard(text, extent)
    known = _METHODS if extent == "whole" else [*_METHODS, *(f"{each.split('/')[0]}/" for each in _METHODS)]
    if meant := nearest(re.sub(r"[._: ]", "/", text.lower()), known, 0.85):
        return Misspelling("MCP has no such method", meant)
    if extent == "whole" and "/" not in text:
        return Misspelling("MCP has no such method; a tool's call is tools/call, and its name is in `mcp.tool`")
    return no_wildcard(text, extent)


def _check_tool(text: str, extent: Extent) -> Misspelling | None:
    if extent in ("whole", "start") and (prefixed := re.fullmatch(r"mcp__.+?__(.*)", text)):
        return Misspelling("a client sends the tool's name without its own prefix", prefixed[1] or None)
    if "," in text or "|" in text:
        return Misspelling('it is one name; for several, write `in ["a", "b"]`')
    return no_wildcard(text, extent)


class McpInspector(Inspector):
    """Gives an item for each message. A grant binds a call less its ids, and a refusal is a JSON-RPC error."""

    name = "mcp"
    variables: ClassVar = {
        "mcp.method": Variable("string", "body", {"": _check_method}, is_open_ended=True, recorded_in="mcp_methods"),
        "mcp.tool": Variable(
            "string",
            "body",
            {"": _check_tool},
            implies={"mcp.method": "tools/call"},
            is_open_ended=True,
            recorded_in="mcp_methods",
        ),
        "mcp.arguments": Variable("map<string, dyn>", "body", has_client_keys=True),
    }
    record_fields = ("mcp_methods", "tools")
    messages: Sequence[Message] = ()

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        found = []
        for reading in strict_json.readings_of(body):
            self.messages = messages(body.request, reading)
            found.append([message.item() for message in self.messages])
        if not found and body.request.method not in ("GET", "HEAD", "DELETE"):
            raise Unreadable("it has no MCP message")
        return found or [[Message().item()]]

    def respelt(self, value: Any, words: Words) -> Any:
        return strict_json.respelt(value, words)

    def forget_parsed(self) -> None:
        self.messages = [message._replace(arguments=None) for message in self.messages]

    def record(self) -> Mapping[str, list[str]]:
        tools = [message.tool for message in self.messages if message.tool]
        return {"mcp_methods": [message.method for message in self.messages], "tools": tools}

    def covered(self, request: Request, data: bytes) -> Covered:
        try:
            return Covered(digest(data), data, self.name)
        except (msgspec.DecodeError, UnicodeError, RecursionError):  # such as half a surrogate pair
            raise Unreadable("the body is not an MCP message") from None

    def to_send(self, shown: bytes, retry: bytes) -> bytes:
        return with_ids_of(shown, retry)

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        if len(self.messages) != 1:
            return None
        error = {"code": _JSON_RPC_CODE, "message": f"{reason}. {advice}"}
        return Refusal(members={"jsonrpc": "2.0", "id": self.messages[0].id, "error": error})

    def from_record(self, fields: Mapping[str, Sequence[str]]) -> Recorded | None:
        methods, tools = fields["mcp_methods"], fields["tools"]
        batch = [
            {"jsonrpc": "2.0", "id": 1, **({"method": method, "params": params} if method else {"result": {}})}
            for method in methods
            for params in ([{"name": tool} for tool in tools] if method == "tools/call" else [{}])
        ]
        conditions = [f"mcp.method == {cel_string(method)}" for method in methods if method != "tools/call"]
        conditions += [f"mcp.tool in {cel_list(sorted(tools))}"] if tools else []
        return (
            Recorded(tools or methods, json.dumps(batch).encode() if batch else b"", conditions) if conditions else None
        )


def messages(request: Request, body: Any) -> list[Message]:
    """The messages of a parsed body. Raises Unreadable."""
    found = []
    for item in strict_json.batch(body):
        pause()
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
    """The hash of a body that `messages` accepts, less what differs between two tries. Values count as written."""
    is_batch = body.lstrip().startswith(b"[")
    kept = []
    for raw in msgspec.json.decode(body, type=list[msgspec.Raw]) if is_batch else [msgspec.Raw(body)]:
        pause()
        message, meta = _members(raw), {}
        if "method" in message and "id" in message:  # an answer's id says what it answers
            message["id"] = msgspec.Raw(b"0")
        params = _members(message.pop("params")) if _is_object(message.get("params")) else None
        if params is not None and _is_object(params.get("_meta")):
            members = _members(params.pop("_meta")).items()
            meta = {key: value for key, value in paced(members) if not _is_per_call(key, value)}
        kept.append((message, params, meta))
    return hashlib.sha256(msgspec.json.encode([is_batch, kept])).hexdigest()


def with_ids_of(shown: bytes, retry: bytes) -> bytes:
    """The body that was shown, byte for byte, but for the ids that a retry with the same digest has in their place."""
    old, new = shown.decode(), retry.decode()
    fresh = {place: new[start:end] for place, _, start, end in _ids(new)}
    parts, done = [], 0
    for place, shape, start, end in _ids(old):
        if shape.fullmatch(fresh.get(place, "").encode()):
            parts += [old[done:start], fresh[place]]
            done = end
    return "".join([*parts, old[done:]]).encode()


def _ids(text: str) -> Iterator[tuple[tuple[int, str], re.Pattern[bytes], int, int]]:
    """Each value that a retry may replace, in order: its message and key, its shape, its start and its end."""
    top = _after_separators(text, 0)
    starts = [start for start, _ in _children(text, top)] if text[top] == "[" else [top]
    for number, message in enumerate(starts):
        members = _spans(text, message)
        found = [("id", _JSON_ID, *members["id"])] if "id" in members and "method" in members else []
        params = _spans(text, members["params"][0]) if "params" in members else {}
        meta = _spans(text, params["_meta"][0]) if "_meta" in params else {}
        found += [(key, shape, *span) for key, span in meta.items() if (shape := _PER_CALL.get(key))]
        for key, shape, start, end in sorted(found, key=lambda each: each[2]):
            yield (number, key), shape, start, end


def _spans(text: str, start: int) -> dict[str, tuple[int, int]]:
    """Where the values of the object at `start` lie. It is empty for any other value."""
    children = list(_children(text, start)) if text[start] == "{" else []
    return {json.loads(text[slice(*key)]): value for key, value in zip(children[::2], children[1::2], strict=True)}


def _children(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Where the items of a valid JSON array lie, or an object's keys and values in turn."""
    decoder, end = json.JSONDecoder(parse_int=str), start + 1
    while text[start := _after_separators(text, end)] not in "]}":
        end = decoder.raw_decode(text, start)[1]
        yield start, end


def _after_separators(text: str, start: int) -> int:
    match = _SEPARATORS.match(text, start)
    return match.end() if match else start


def _is_per_call(key: str, value: msgspec.Raw) -> bool:
    """Whether a key of `_meta` differs between tries. A progress token too long for an id is part of the call."""
    return key in _PER_CALL and (key != "progressToken" or len(value) <= _LONGEST_ID)


def _members(raw: msgspec.Raw) -> dict[str, msgspec.Raw]:
    pause()
    return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])


def _is_object(raw: msgspec.Raw | None) -> bool:
    return raw is not None and bytes(raw).startswith(b"{")


def _decoded(value: bytes) -> str | None:
    try:
        is_wrapped = value.startswith(b"=?base64?") and value.endswith(b"?=")
        return (base64.b64decode(value[9:-2], validate=True) if is_wrapped else value).decode()
    except (binascii.Error, UnicodeDecodeError):
        return None
