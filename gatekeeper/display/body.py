"""A request's body as a person reads it. A view leaves nothing out without saying so."""

import codecs
import email.message
import re
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.text import clipped, counted
from gatekeeper.display import forms, json_text
from gatekeeper.display.masking import Mask, NoMask, SecretFields
from gatekeeper.display.push import text_of_whole_push
from gatekeeper.policy.approval import Subject
from gatekeeper.policy.inspectors import Unreadable, git, is_packed, strict_json, without_encoding
from gatekeeper.policy.inspectors.kubernetes import SPDY
from gatekeeper.policy.model import Request
from gatekeeper.policy.unpacking import UNPACKED_BYTES, unpacked

type Kind = Literal["empty", "text", "json", "form", "push", "mcp", "binary"]

BINARY = "Binary data cannot be read as text."
MOST_LINES = 500_000  # after these, line breaks are shown as escapes

_NAMES: dict[Kind, str] = {
    "text": "Text",
    "json": "JSON",
    "form": "A form",
    "mcp": "An MCP call",
    "binary": "Binary data",
}
_PADDED = "The JSON has far more white space than is shown."
_BYTE_ORDER_MARK = "\ufeff"
_LONG_LINE = 4096
_HEADLINE_CHARACTERS = 200
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_DOTTED = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))


class View(NamedTuple):
    """A body laid out for an approver.

    `lines` and `headline` are the sandbox's text. `summary` and `gaps` are gatekeeper's.
    """

    kind: Kind
    summary: str
    lines: list[str]
    gaps: list[str]  # sentences that say why the lines do not tell a person all that is sent
    headline: str | None = None  # of a push or an MCP call

    @property
    def is_whole(self) -> bool:
        return not self.gaps


def view_of(subject: Subject, body: bytes | None, mask: Mask | None = None, most: int = UNPACKED_BYTES) -> View:
    """Lay out a body, or else its stored preview. Only `most` bytes are read, before and after unpacking."""
    if not subject.body_bytes:
        return View("empty", unseen_traffic(subject) or "No body", [], [])
    mask, gaps = mask or NoMask(), []
    if body is None:
        body = preview_bytes(subject)
        gaps += [f"Only the first {len(body):,} bytes are kept."] * subject.body_cut
    if push := _push_with_pack(subject, body, most):  # whole, however much of its pack is here
        return _push(push, [], mask)
    if len(body) > most:
        body, gaps = body[:most], [f"Only the first {most:,} bytes were read."]
    if subject.body_kind == "push":
        return _push(body.decode(errors="backslashreplace"), gaps, mask)
    content, undone, gap = unpacked(body, _encodings(subject), most)
    gaps = gaps or ([gap] if gap else [])
    view = _content(content, ", ".join(_header(subject, "content-type")), mask, is_cut=bool(gaps))
    summary = f"{_NAMES[view.kind]}, {_bytes(subject.body_bytes)}"
    if undone:
        summary += f" of {' and '.join(undone)}, unpacked to {_bytes(len(content))}"
    return view._replace(summary=summary, gaps=gaps + view.gaps)


def unseen_traffic(subject: Subject) -> str | None:
    """A sentence for an approval that covers a whole connection."""
    if subject.login is not None:
        return "One connection, with any SQL that the role may run."
    if subject.url is None:
        return "One connection, whatever it carries."
    protocol = "SPDY" if subject.upgrade == SPDY else "WebSocket"
    return f"One {protocol} connection, whatever it carries." if subject.upgrade else None


def as_sent(body: bytes) -> list[str]:
    """A body's lines with nothing unpacked, decoded or indented."""
    text = _text(body, is_cut=False)
    return _dump(body) if text is None else _split(text)


def preview_bytes(subject: Subject) -> bytes:
    """The bytes of a preview. It is stored as text, in which each byte that is not UTF-8 is an escape."""
    stored = subject.body_preview.encode(errors="backslashreplace")
    if len(stored) <= min(subject.body_bytes, limits.PREVIEW_BYTES):
        return stored
    return _ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), stored)


def _content(content: bytes, content_type: str, mask: Mask, *, is_cut: bool) -> View:
    label = email.message.Message()
    label["content-type"] = content_type
    if label.get_content_maintype() == "multipart" and (boundary := label.get_boundary()):
        parts = forms.parts(content, boundary.encode("latin-1", "replace"))
        if parts and (form := _multipart(parts, mask)):
            return form
        if mask.applies:  # its secrets cannot be told from the rest
            return View("form", "", [], ["Its parts cannot be told apart."])
    text = _text(content, is_cut=is_cut)
    if text is None:
        return View("binary", "", [] if mask.applies else _dump(content), [BINARY])
    if json_text.looks_like_json(text.removeprefix(_BYTE_ORDER_MARK)):
        return (None if is_cut else _mcp_call(text, mask)) or _json(text, mask)
    if label.get_content_type() == "application/x-www-form-urlencoded" and forms.is_form(text):
        return View("form", "", forms.fields(text, mask), [])
    return View("text", "", _split(mask.text(text)), [])


def _json(text: str, mask: Mask) -> View:
    lines, rest, is_padded = json_text.indented(text.removeprefix(_BYTE_ORDER_MARK), mask)
    mark = [_BYTE_ORDER_MARK] * text.startswith(_BYTE_ORDER_MARK)
    return View("json", "", mark + lines + (_split(rest) if rest else []), [_PADDED] * is_padded)


def _mcp_call(text: str, mask: Mask) -> View | None:
    """The tool, its arguments, and then the rest of the message. None if parsers could differ about it."""
    if '"tools/call"' not in text:
        return None
    with suppress(Unreadable, msgspec.DecodeError, UnicodeError, KeyError):
        strict_json.parse(text)
        message = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        params = msgspec.json.decode(message["params"], type=dict[str, msgspec.Raw])
        if msgspec.json.decode(message["method"]) != "tools/call":
            return None
        tool = forms.field("tool", msgspec.json.decode(params.pop("name"), type=str))
        first, *arguments = _json(bytes(params.pop("arguments", b"{}")).decode(), mask).lines
        others = _json(msgspec.json.encode(message | {"params": params}).decode(), mask).lines
        lines = [tool, f"arguments = {first}", *arguments, f"in the message {' '.join(map(str.strip, others))}"]
        return View(
            "mcp", "", lines, _json(text, NoMask()).gaps, clipped(tool.replace(" =", "", 1), _HEADLINE_CHARACTERS)
        )
    return None


def _multipart(parts: list[forms.Part], mask: Mask) -> View | None:
    """The view of a multipart form, or None if its parts have too many lines between them."""
    lines: list[str] = []
    gaps = []
    secrets = SecretFields((part.name, part.content.decode(errors="replace")) for part in parts)
    for name, headers, content in parts:
        text = _text(content, is_cut=False)
        if not headers and text is not None and "\n" not in text:
            lines.append(forms.field(name, mask.parameter(name, text, secrets)))
            continue
        if mask.applies and text is not None and name in secrets:
            inner = View("text", "", [mask.value(text)], [])
        else:
            inner = _content(content, "", mask, is_cut=False)
        lines.append(forms.field(name, f"({_NAMES[inner.kind]}, {_bytes(len(content))})"))
        head = _split(mask.text(headers.decode(errors="backslashreplace"))) if headers else []
        if len(lines) + len(head) + len(inner.lines) > MOST_LINES:
            return None
        lines += [f"  {line}" for line in head]
        lines += [f"    {line}" for line in inner.lines]
        gaps += inner.gaps
    return View("form", "", lines, list(dict.fromkeys(gaps)))


def _push_with_pack(subject: Subject, body: bytes, most: int) -> str | None:
    """The text of a push that is stored as it was sent, since the rule that asks about it is not one for git."""
    if subject.body_kind != "bytes" or not (subject.url or "").endswith(f"/{git.PUSH}"):
        return None
    target = "/" + (subject.url or "").split("/", 3)[3]
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in subject.headers]
    request = Request(subject.method or "", "https", subject.host, subject.port, target, headers)
    if not is_packed(request):
        return text_of_whole_push(request, body[:most], subject.body_bytes)
    content, _, gap = unpacked(body[:most], _encodings(subject), most)
    is_whole = gap is None and len(body[:most]) == subject.body_bytes
    return text_of_whole_push(without_encoding(request), content, len(content)) if is_whole else None


def _push(text: str, gaps: list[str], mask: Mask) -> View:
    lines = [mask.text(line) if line.startswith("option ") else line for line in text.split("\n")]
    updates = [line for line in lines if line.startswith(("create ", "update ", "delete "))]
    headline = f"{lines[0].removeprefix('git push to ')}: {', '.join(updates[:3])}"
    headline += f" and {len(updates) - 3:,} more" if len(updates) > 3 else ""
    summary = "A git push" if gaps else f"A git push of {counted(len(updates), 'ref')}"
    return View("push", summary, lines, gaps, clipped(headline, _HEADLINE_CHARACTERS))


def _text(content: bytes, *, is_cut: bool) -> str | None:
    """Content as text, with stray bytes escaped. None if it has a NUL or is over a quarter not UTF-8."""
    if b"\0" in content or 4 * len(content.decode(errors="ignore").encode()) < 3 * len(content):
        return None
    return codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(content, not is_cut)


def _split(text: str) -> list[str]:
    """A text's lines. CRLF is a line break only if every line ends so, since a mixture can carry data."""
    ending = "\r\n" if text.count("\r\n") == text.count("\n") else "\n"
    lines = text.removesuffix(ending).split(ending, MOST_LINES)
    if len(lines) > MOST_LINES:
        rest = lines.pop().replace("\n", "\\n")
        lines += [rest[start : start + _LONG_LINE] for start in range(0, len(rest), _LONG_LINE)]
    return lines


def _dump(content: bytes) -> list[str]:
    """A hex dump: each line has an offset, bytes in hex, and the same as ASCII."""
    width = 16 * (1 + len(content) // (16 * MOST_LINES))
    rows = ((start, content[start : start + width]) for start in range(0, len(content), width))
    return [f"{start:08x}  {row.hex(' ', -4)}  {row.translate(_DOTTED).decode()}" for start, row in rows]


def _encodings(subject: Subject) -> list[str]:
    named = (word.strip().lower() for value in _header(subject, "content-encoding") for word in value.split(","))
    return [word for word in named if word not in ("", "identity")]


def _header(subject: Subject, wanted: str) -> list[str]:
    return [value for name, value in subject.headers if name.lower() == wanted]


def _bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count:,} bytes"
