"""What reading and rewriting any index share.

An index can have a hundred megabytes. So the parts that are not read stay views of the bytes that arrived, and the
work pauses wherever its caller may let others run.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import count
from typing import Any, NamedTuple, Protocol, cast

import msgspec
from msgspec import Raw

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause

type Dates = Mapping[str, float | None]  # when each of an index's keys was published; None if it does not say
type Piece = bytes | Raw
type Admits = Callable[[float | None], bool]

_ESCAPES = re.compile(rb"\\(?:\\|u[dD](?:[89abAB]..\\u[dD][c-fC-F]..|(?P<half>[89a-fA-F][0-9a-fA-F]{2})))")
_NOT_JSON = "is not JSON of the form that the registry's clients read"
_LONGEST_ESCAPE = 12
_SEARCHED_BYTES = 16 * limits.KIB


class BadIndex(Exception):
    """An index cannot be read. The message follows the words "the index"."""


class RewrittenIndex(NamedTuple):
    """An index as it is passed on. With no `media_type`, it has the server's."""

    pieces: list[Piece]
    media_type: bytes | None = None


class Index(Protocol):
    """An index that has been read."""

    @property
    def dates(self) -> Dates: ...

    def rewritten(self, admits: Admits, accept: str) -> RewrittenIndex:
        """The index with only what is admitted, for a client that sent this Accept header. Raises BadIndex."""


def decoded[T](data: bytearray | Raw, kind: type[T]) -> T:
    """Raises BadIndex. The decoder's own message is not passed on, since it can quote the server."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError):
        raise BadIndex(_NOT_JSON) from None


class _Key(str):
    """A type that the decoder does not know, so that it calls a hook for each key."""

    __slots__ = ()


def object_of(data: bytearray | Raw) -> dict[str, Raw]:
    """An object's members. They are counted as they are decoded, since millions would take seconds. Raises BadIndex."""
    counter = count(1)

    def key(_: type, text: str) -> _Key:
        check_count(next(counter))
        return _Key(text)

    try:
        return cast(dict[str, Raw], msgspec.json.decode(data, type=dict[_Key, Raw], dec_hook=key))
    except (ValueError, RecursionError):
        raise BadIndex(_NOT_JSON) from None


def text_of(raw: Raw | None) -> str | None:
    """A value, if it is a string."""
    return decoded(raw, str) if raw is not None and memoryview(raw)[0] == ord('"') else None


def members_of(data: bytearray) -> dict[str, Raw]:
    """The members of a whole document. Raises BadIndex.

    A description that was cut in the middle of an emoji has half a surrogate pair, which JavaScript and Python read
    and the decoder does not. Each becomes U+FFFD.
    """
    at = 0
    while at < len(data):
        end = at + _SEARCHED_BYTES
        for escape in _ESCAPES.finditer(data, at, end + _LONGEST_ESCAPE):
            if escape.start() >= end:
                break
            at = escape.end()
            if escape["half"]:
                data[at - 4 : at] = b"fffd"
        at = max(at, end)
        pause()
    return object_of(data)


def moment_of(value: object) -> float | None:
    """A time in an index, if it is one. It is in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else None
    except ValueError:
        return None
    # .NET and Unix write their first day for a date that is not known.
    if moment is None or not 1970 < moment.year < 9999:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def check_count(entries: int) -> None:
    if entries > limits.INDEX_ENTRIES:
        raise BadIndex(f"lists more than {limits.INDEX_ENTRIES} files or versions")


def note_date(dates: dict[str, float | None], key: str, published: float | None) -> None:
    """Of two dates for one key, the later holds, and none is later than any."""
    known = dates.get(key, published)
    dates[key] = None if known is None or published is None else max(known, published)
    check_count(len(dates))


def json_value(value: Any) -> list[Piece]:
    return [msgspec.json.encode(value)]


def json_list(items: Iterable[Raw]) -> list[Piece]:
    pieces: list[Piece] = [piece for item in items for piece in (b",", item)]
    return [b"[", *pieces[1:], b"]"]


def json_object(members: Mapping[str, Raw | list[Piece]]) -> list[Piece]:
    """An object from values that are JSON already."""
    pieces: list[Piece] = [b"{"]
    for key, value in members.items():
        pieces.append(b"," * (len(pieces) > 1) + msgspec.json.encode(str(key)) + b":")
        pieces += value if isinstance(value, list) else [value]
        pause()
    return [*pieces, b"}"]


def in_chunks(pieces: Iterable[Piece], size: int) -> Iterator[bytes]:
    """The pieces' bytes, `size` at a time."""
    chunk = bytearray()
    for piece in pieces:
        view = memoryview(piece)
        while len(chunk) + len(view) >= size:
            room = size - len(chunk)
            yield bytes(chunk) + view[:room]
            chunk, view = bytearray(), view[room:]
        chunk += view
    if chunk:
        yield bytes(chunk)
