"""Replacing secrets with placeholders in a file such as `.env`. No I/O.

Whoever sends the file learns whether it held a secret, so the answer must not help to guess one. Only a whole secret
that stands as a whole word is replaced, which tells nothing about a part of it. A secret that is short enough to guess
is compared with only one value in a file from a launcher that does not own the daemon.
"""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

_SHORTEST_WORD = 8  # anything shorter could be a word of the file by chance
_SHORTEST_UNGUESSABLE = 16
_ESCAPE = re.compile(rb"(?:\\[nrt]|%[0-9A-Fa-f]{2})\Z")
_VALUE = rb"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|(\S*+))"""
_ASSIGNMENT = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*+(?:export[ \t]++)?([\w.-]++)[ \t]*+[=:][ \t]*+" + _VALUE)

type Span = tuple[int, int]


class Replacement(NamedTuple):
    """A placeholder, and the secrets and variables' values that it replaces."""

    placeholder: str
    secrets: tuple[bytes, ...] | None  # None if its source cannot be read now
    variables: tuple[str, ...] = ()  # the names under which a file is likely to hold it
    leads: tuple[bytes, ...] = ()  # what stands before it in a URL's path, where it need not start a word
    find: Callable[[bytes], Iterable[Span]] | None = None  # more places, known by what surrounds them alone


def redacted(data: bytes, replacements: Sequence[Replacement], *, is_owner: bool) -> bytes | None:
    """A file with its secrets replaced, or None if it has none. Of two replacements for one, the first is used."""
    values = [(found[1].decode(), found.span(found.lastindex or 0)) for found in _ASSIGNMENT.finditer(data)]
    finds = [(span, each.placeholder) for each in replacements for span in _places(data, values, each, is_owner)]
    pieces, position = [], 0
    for (start, end), placeholder in sorted(finds, key=lambda find: (find[0][0], -find[0][1])):
        if start >= position:
            pieces += [data[position:start], placeholder.encode()]
        position = max(position, end)
    result = b"".join([*pieces, data[position:]])
    return None if result == data else result


def _places(data: bytes, values: list[tuple[str, Span]], replacement: Replacement, is_owner: bool) -> Iterator[Span]:
    own = [(start, end) for name, (start, end) in values if name in replacement.variables and start < end]
    if replacement.find is not None:
        yield from replacement.find(data)
    if replacement.secrets is None:
        yield from own
    for secret in replacement.secrets or ():
        if len(secret) >= (_SHORTEST_WORD if is_owner else _SHORTEST_UNGUESSABLE):
            for spelling in _spellings(secret):
                yield from _words(data, spelling, replacement.leads)
        else:
            yield from ((start, end) for start, end in (own if is_owner else own[-1:]) if data[start:end] == secret)


def _spellings(secret: bytes) -> set[bytes]:
    """The secret as it is, in a URL, in base64, and with the escapes that quotes or a line of a file call for."""
    lines = secret.splitlines()
    return {
        secret,
        quote(secret, safe="").encode(),
        quote(secret).encode(),
        json.dumps(secret.decode(errors="replace"), ensure_ascii=False)[1:-1].encode(),
        re.sub(rb'[$`"\\]', rb"\\\g<0>", secret),
        secret.replace(b"$", b"$$"),
        *(separator.join(lines) for separator in (b"\n", b"\r\n", b"\\n")),
        *(base64.b64encode(secret + ending) for ending in (b"", b"\n")),
    }


def _words(data: bytes, word: bytes, leads: tuple[bytes, ...]) -> Iterator[Span]:
    start = data.find(word)
    while start != -1:
        end, before = start + len(word), data[max(0, start - 3) : start]
        is_start = not before[-1:].isalnum() or _ESCAPE.search(before) or data.endswith(leads, 0, start)
        if is_start and not data[end : end + 1].isalnum():
            yield start, end
        start = data.find(word, start + 1)
