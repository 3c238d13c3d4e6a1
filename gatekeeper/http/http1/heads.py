"""Request and response heads, to and from bytes (RFC 9112). No I/O."""

import re

import httptools
from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.http.exchange import RequestHead, Response, field_lines
from gatekeeper.policy import grants
from gatekeeper.policy.inspectors.kubernetes import SPDY
from gatekeeper.policy.model import Headers, Request
from gatekeeper.policy.readings import TARGET_OVERRIDES

HEAD_END = re.compile(rb"\n\r?\n")

# Servers disagree about lower-case methods, so only upper case is judged. Bytes past ASCII are not
# allowed in a target, but curl sends them. A fragment is refused: a server might cut the path there.
_REQUEST_LINE = re.compile(rb"([A-Z][A-Z_-]{0,31}) ([^\x00-\x20\x7f#]+) HTTP/1\.([01])\r\n")
_REQUEST_START = re.compile(rb"(?:\r\n)*(?:\r?|[A-Z][A-Z_-]{0,31}(?: [^\x00-\x1f]*\r?)?)")
_LOOKED_AT_BYTES = 1024
_LOOSE_REQUEST_START = re.compile(rb"[\r\n]*+[A-Za-z_-]{1,32}+ (?:/|\*|https?://)")
_VERSION = re.compile(rb"[\r\n]*+[^\n]* HTTP/")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9]{2})(?: ([\t\x20-\x7e\x80-\xff]*))?\r?\n")
_LINE_END = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r\n[ \t]+")

HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
        b"http2-settings",
    }
)
# Some servers read '_' in a name as '-'.
_LOOKALIKES = frozenset({b"content_length", b"transfer_encoding"})
_OVERRIDES = frozenset(name.replace("-", dash).encode() for name in TARGET_OVERRIDES for dash in "-_")
NOT_FORWARDED = HOP_BY_HOP | _LOOKALIKES | _OVERRIDES | {b"host", b"expect", b"proxy-authorization", grants.HEADER}
_OPTIONAL_UPGRADES = (b"h2c", b"tls/")  # clients that offer these carry on without them


class BadMessage(ValueError):
    """The head is malformed, or its framing is ambiguous."""


class Framing(Struct, frozen=True, gc=False):
    """How a message's body ends, and whether another message may follow."""

    length: int | None  # from Content-Length
    chunked: bool
    keep_alive: bool
    http10: bool


class _Fields(Headers):
    """The headers that llhttp reports."""

    def on_header(self, name: bytes, value: bytes) -> None:
        self.append((name, value.rstrip(b" \t")))


def parse_fields(block: bytes) -> Headers:
    """Header lines and the blank line after them. llhttp checks their syntax and their framing."""
    fields = _Fields()
    try:
        httptools.HttpResponseParser(fields).feed_data(b"HTTP/1.1 200 OK\r\n" + block)
    except httptools.HttpParserUpgrade:
        pass
    except httptools.HttpParserError as error:
        raise BadMessage(f"bad headers: {error}") from None
    if len(fields) > limits.HTTP_HEADER_COUNT:
        raise BadMessage(f"there are more than {limits.HTTP_HEADER_COUNT} headers")
    return fields


def could_begin_request(data: bytes) -> bool:
    """Whether bytes could be the start of a request, so that another protocol is refused at once."""
    data = data.lstrip(b"\r\n") if b"\n" in data else data
    return bool(_REQUEST_LINE.match(data) if b"\n" in data else _REQUEST_START.fullmatch(data))


def is_undecided(data: bytes) -> bool:
    """Whether the first line is unfinished, and so far could be a request's."""
    return len(data) < _LOOKED_AT_BYTES and b"\n" not in data.lstrip(b"\r\n") and could_begin_request(data)


def may_be_http(data: bytes) -> bool:
    """Whether a client's first bytes look like HTTP. A malformed request does: the parser words its refusal."""
    start = data[:_LOOKED_AT_BYTES]
    if _VERSION.match(start):
        return True
    line = start.lstrip(b"\r\n")
    return b"\n" not in line and (not line or _LOOSE_REQUEST_START.match(line) is not None)


def parse_request(data: bytes, *, host_required: bool = True) -> tuple[RequestHead, Framing]:
    line = _REQUEST_LINE.match(data)
    if line is None:
        raise BadMessage("it does not begin with an HTTP/1.1 request line")
    http10 = line[3] == b"0"
    headers, own, length = _sort_fields(parse_fields(data[line.end() :]), NOT_FORWARDED)
    hosts = own.pop(b"host", ())
    if len(hosts) > 1 or (host_required and not hosts and not http10):
        raise BadMessage("it must have exactly one Host header")
    authority = hosts[0].decode("latin-1") if hosts else None
    try:
        head = RequestHead(line[1].decode(), line[2].decode(), authority, headers, len(data))
    except UnicodeDecodeError:
        raise BadMessage("its target is not UTF-8") from None
    if not own:
        return head, Framing(length, False, not http10, http10)

    framing = _framing(head.headers, own, length, http10=http10)
    if not _LOOKALIKES.isdisjoint(own) or (framing.chunked and http10):
        raise BadMessage("its framing is ambiguous")
    head.expects_continue = b"100-continue" in _tokens(own, b"expect") and not http10
    given = own.get(grants.HEADER, [])[: limits.GRANT_HEADERS]
    head.grants = tuple(value[: limits.GRANT_CHARACTERS].decode("latin-1") for value in given)
    upgrades = [name for name in _tokens(own, b"upgrade") if not name.startswith(_OPTIONAL_UPGRADES)]
    if upgrades and b"upgrade" in _tokens(own, b"connection") and not http10:
        head.upgrade = b",".join(upgrades).decode("latin-1")
        if head.upgrade == "websocket" and (head.method != "GET" or length or framing.chunked):
            raise BadMessage("a WebSocket upgrade must be a GET without a body")
        if head.upgrade == SPDY and (length or framing.chunked):
            raise BadMessage("an upgrade to SPDY must have no body")
    return head, framing


def upgrade_lines(protocol: str | None) -> bytes:
    return b"Connection: Upgrade\r\nUpgrade: %b\r\n" % (b"SPDY/3.1" if protocol == SPDY else b"websocket")


def parse_response(data: bytes, upgrade: str | None = None) -> tuple[Response, Framing]:
    """`upgrade` is the protocol that the request asked for."""
    line = _STATUS_LINE.match(data)
    if line is None:
        raise BadMessage("it does not begin with an HTTP/1.1 status line")
    block = data[line.end() :]
    try:
        fields = parse_fields(block)
    except BadMessage:
        fields = parse_fields(_tidy(block))
    headers, own, length = _sort_fields(fields, HOP_BY_HOP)
    status = int(line[2])
    if status == 101 and _tokens(own, b"upgrade") != [(upgrade or "websocket").encode()]:
        raise BadMessage(f"it switches to a protocol other than {'SPDY' if upgrade == SPDY else 'WebSocket'}")
    framing = _framing(headers, own, length, http10=line[1] == b"0")
    return Response.of(status, line[3] or b"", headers), framing


def request_bytes(request: Request, extra: bytes, *, whole_url: bool = False) -> bytes:
    target = request.url if whole_url and request.target != "*" else request.target
    start = f"{request.method} {target} HTTP/1.1\r\nHost: {request.authority}\r\n".encode()
    return b"".join((start, field_lines(request.headers), extra, b"\r\n"))


def response_bytes(response: Response, extra: bytes = b"") -> bytes:
    return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (response.status, response.reason, response.lines, extra)


def last_response_bytes(response: Response, body: bytes) -> bytes:
    """A whole response, after which the connection is closed."""
    return response_bytes(response, b"Connection: close\r\n") + body


def _sort_fields(fields: Headers, kept_back: frozenset[bytes]) -> tuple[Headers, dict[bytes, list[bytes]], int | None]:
    """Split headers into those to pass on, those that concern only this hop, and the Content-Length."""
    passed: Headers = []
    own: dict[bytes, list[bytes]] = {}
    length = None
    for field in fields:
        name = field[0].lower()
        if name in kept_back:
            own.setdefault(name, []).append(field[1])
        elif name == b"content-length":
            if length is not None or not field[1].isdigit() or len(field[1]) > 18:
                raise BadMessage("its Content-Length is repeated or is not a number")
            length = int(field[1])
            passed.append((field[0], b"%d" % length))
        else:
            passed.append(field)
    return passed, own, length


def _framing(headers: Headers, own: dict[bytes, list[bytes]], length: int | None, *, http10: bool) -> Framing:
    """Work out the framing, and remove the headers that Connection names before any rule could rely on them."""
    chunked = b"transfer-encoding" in own
    if chunked and (length is not None or [value.lower() for value in own[b"transfer-encoding"]] != [b"chunked"]):
        raise BadMessage("its framing is ambiguous: only a lone 'Transfer-Encoding: chunked' is understood")
    options = set(_tokens(own, b"connection"))
    if named := options - {b"close", b"keep-alive", b"upgrade", b"content-length"}:
        headers[:] = [header for header in headers if header[0].lower() not in named]
    return Framing(length, chunked, b"close" not in options and (not http10 or b"keep-alive" in options), http10)


def _tokens(own: dict[bytes, list[bytes]], name: bytes) -> list[bytes]:
    return [token.strip().lower() for value in own.get(name, ()) for token in value.split(b",") if token.strip()]


def _tidy(block: bytes) -> bytes:
    """Mend what clients forgive in a response: bare line feeds, folded lines and a doubled length."""
    lines = _FOLD.sub(b" ", _LINE_END.sub(b"\r\n", block)).split(b"\r\n")
    if len(lines) > limits.HTTP_HEADER_COUNT + 2:
        raise BadMessage(f"there are more than {limits.HTTP_HEADER_COUNT} headers")
    lengths = [line for line in lines if line.lower().startswith(b"content-length:")]
    if len({line.partition(b":")[2].strip() for line in lengths}) == 1:
        for surplus in lengths[1:]:
            lines.remove(surplus)
    return b"\r\n".join(lines)
