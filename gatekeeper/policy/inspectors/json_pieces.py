"""Parsing a long JSON text a piece at a time, since a parser's call cannot be suspended.

The text is cut before commas. Each piece is made a document of its own, by opening before it and closing after it what
is open at its ends. The parser accepts that only if the cut was found rightly, so a mistake here can only refuse.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.policy.inspectors import Unreadable

NOT_JSON = "the body is not JSON"
REPEATED_KEY = "the JSON repeats a key"
TOO_MANY = f"the JSON has more than {limits.JSON_VALUES} values"
TOO_DEEP = f"the JSON is nested more than {limits.JSON_DEPTH} deep"

_WINDOW_BYTES = 32 * limits.KIB
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_CLOSERS = bytes.maketrans(b"[{", b"]}")


class Cut(NamedTuple):
    """Where a piece ends, and the brackets that are open there."""

    offset: int
    brackets: bytes


def parse(data: bytes, load: Callable[[bytes], Any]) -> Any:
    """What `load` would give for the whole text. Raises Unreadable."""
    root: Any = None
    marker = secrets.token_hex(16)  # the key that stands for an object's members in earlier pieces
    start = Cut(0, b"")
    for end in [*cuts(data), Cut(len(data), b"")]:
        pause()
        text = memoryview(data)[start.offset : end.offset]
        opening = start.brackets.replace(b"{", b'{"%b":' % marker.encode()) + b"0" * bool(start.brackets)
        piece = load(b"".join([opening, text, end.brackets[::-1].translate(_CLOSERS)]))
        root = _joined(root, piece, len(start.brackets), marker) if start.brackets else piece
        start = end
    return root


def cuts(data: bytes) -> Iterator[Cut]:
    """At most one for each window of a text. Too many values are refused before any is built. Raises Unreadable."""
    values = quotes = 0
    escape = brackets = b""  # the former is a backslash that ended the window before
    for start in range(0, len(data), _WINDOW_BYTES):
        pause()
        window = escape + data[start : start + _WINDOW_BYTES]
        offset = start - len(escape)
        if b"\\" in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" * window.endswith(b"\\")
        parts = window.split(b'"') if b'"' in window else [window]
        first = quotes % 2  # of the parts that lie outside strings
        outside = b"".join(parts[first::2])
        values += sum(map(outside.count, b"[{,"))
        quotes += len(parts) - 1
        if values > limits.JSON_VALUES or quotes > 4 * limits.JSON_VALUES + 4:  # a key and a string for each value
            raise Unreadable(TOO_MANY)
        before, comma, after = outside.partition(b",")
        brackets = _still_open(brackets + before)
        if comma and start:
            if not brackets:
                raise Unreadable(NOT_JSON)
            at = next(at for at in range(first, len(parts), 2) if comma in parts[at])
            yield Cut(offset + sum(map(len, parts[:at])) + at + parts[at].index(comma), brackets)
        brackets = _still_open(brackets + after)


def _still_open(text: bytes) -> bytes:
    brackets = text.translate(None, _NOT_BRACKETS)
    for _ in range(limits.JSON_DEPTH + 1):
        if (fewer := brackets.replace(b"[]", b"").replace(b"{}", b"")) == brackets:
            break
        brackets = fewer
    if len(brackets) > limits.JSON_DEPTH or b"[]" in brackets or b"{}" in brackets:
        raise Unreadable(TOO_DEEP)
    if b"]" in brackets or b"}" in brackets:
        raise Unreadable(NOT_JSON)
    return brackets


def _joined(root: Any, piece: Any, depth: int, marker: str) -> Any:
    """Add a piece to the lists and objects that were open before it, each of which is the last value of another."""
    earlier = root
    for _ in range(depth):
        if not earlier:  # the comma came straight after its bracket
            raise Unreadable(NOT_JSON)
        if isinstance(earlier, list):
            last, first = earlier[-1], piece.pop(0)
            earlier += piece
        else:
            last, first = next(reversed(earlier.values())), piece.pop(marker)
            if not earlier.keys().isdisjoint(piece.keys()):
                raise Unreadable(REPEATED_KEY)
            earlier |= piece
        earlier, piece = last, first
    return root
