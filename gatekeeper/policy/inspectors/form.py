"""HTML forms, URL-encoded and multipart, for the rules that use `request.form`.

Parsers of forms disagree widely, so this takes only the plain spelling that browsers, curl and HTTP libraries send.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar
from urllib.parse import unquote_plus, unquote_to_bytes

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.policy.inspectors import NO_ITEM, Body, Inspector, Item, Unreadable, check_plain
from gatekeeper.policy.inspectors.variable import Extent, Misspelling, Variable, Words, no_wildcard
from gatekeeper.policy.model import Request

type Fields = dict[str, list[str]]

_UTF_8 = rb'(?i:; ?charset=(?:utf-?8|"utf-?8"))?'
_URL_ENCODED = re.compile(rb"(?i:application/x-www-form-urlencoded)" + _UTF_8)
_MULTIPART = re.compile(rb"""(?i:multipart/form-data)%b; ?boundary=("?)([\w'+.-]{1,70})\1%b""" % (_UTF_8, _UTF_8))
# Some servers split at ';', and they differ about an escape that is not valid.
_NOT_ENCODED = re.compile(rb"[\x00-\x1f\x7f;]|%(?![0-9a-fA-F]{2})")
_DISPOSITION = re.compile(
    rb'form-data; ?name=(?:"([^"]*)"|([\w.-]+))'
    rb"""(; ?filename=(?:"[^"\\;\x00-\x1f]*"|[\w.-]+)(?:; ?filename\*=(?i:utf-8)''[\w.%-]+)?)?"""
)
_PART_TYPE = re.compile(rb"(?!(?i:multipart)/)[\w.+-]+/[\w.+-]+" + _UTF_8)
_SEGMENT = r"""(?! )[^\[\]{}<>"'\\%&;=]++(?<! )"""
_NAME = re.compile(rf"{_SEGMENT}(?:\[(?:{_SEGMENT})?\])*+")
_PIECE_BYTES = 16 * limits.KIB
_SEPARATORS = str.maketrans(". [", "___", "]")


def _check_name(text: str, extent: Extent) -> Misspelling | None:
    if extent == "whole" and not _NAME.fullmatch(text):
        meant = unquote_plus(text).lstrip("?&").partition("=")[0].strip()
        return Misspelling("a key is a field's name alone, decoded", meant if _NAME.fullmatch(meant) else None)
    return no_wildcard(text, extent)


class FormInspector(Inspector):
    """Gives a form's fields as `request.form`."""

    name = "form"
    variables: ClassVar = {
        "request.form": Variable("map<string, list<string>>", "body", {"{}": _check_name}, has_client_keys=True)
    }

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        if not (data := body.whole()):
            return [[NO_ITEM]]
        return [[Item("", {"request.form": fields})] for fields in readings(body.request, data)]

    def respelt(self, value: Any, words: Words) -> Any:
        """The fields under the rules' own words, wherever a server could take a name for one of those."""
        keys, others = (_by_folded(each.values()) for each in words)
        written = set(words.others.values())
        prefixes = [word for word in written if word.endswith((".", "_", "["))]
        fields: Fields = {}
        for name, values in value.items():
            pause()
            # To a rule that looks up `a`, the fields `a[]`, `a[b]` and `a.b` are `a` too, whatever other rules look up.
            spellings = [word for stem in _stems(name, r"[\[.]") for word in keys.get(stem, ())]
            if not spellings and name not in written:
                starts = (word for word in prefixes if _folded(name[: len(word)]) == _folded(word))
                spellings = others.get(_folded(name)) or [word + name[len(word) :] for word in starts]
            for spelling in dict.fromkeys(spellings or [name]):
                fields.setdefault(spelling, []).extend(values)
        return value if fields == value else fields


def readings(request: Request, data: bytes) -> list[Fields]:
    """A form's fields in each way that servers read them, with the usual way last. Raises Unreadable.

    Some servers end a value at NUL. Most keep a file apart from the fields, so it also counts as empty, and as absent.
    """
    pairs = list(_pairs(request, data))
    _check_names([name for name, _, _ in pairs], request.target.partition("?")[2])
    cut, without_files, empty_files, usual = found = list[Fields](({}, {}, {}, {}))
    for name, content, is_file in pairs:
        pause()
        text = content.decode(errors="replace") if is_file else _text(content)
        if _folded(name) == "_charset_" and text.lower() != "utf-8":  # RFC 7578, section 4.6
            raise Unreadable("the form's charset is not UTF-8")
        cut.setdefault(name, []).append(text.partition("\0")[0])
        text = text.replace("\0", "\ufffd")  # CEL cannot hold NUL
        if not is_file:
            without_files.setdefault(name, []).append(text)
        empty_files.setdefault(name, []).append("" if is_file else text)
        usual.setdefault(name, []).append(text)
    return [fields for at, fields in enumerate(found) if fields not in found[at + 1 :]]


def text_fields(request: Request, data: bytes) -> list[tuple[str, str | None]]:
    """The names and values of a form's fields. A file's value is None. Raises Unreadable."""
    pairs = list(_pairs(request, data))
    _check_names([name for name, _, _ in pairs], request.target.partition("?")[2])
    return [(name, None if is_file else _text(content).replace("\0", "\ufffd")) for name, content, is_file in pairs]


def _pairs(request: Request, data: bytes) -> Iterator[tuple[str, bytes, bool]]:
    """Each field's name, its content, and whether it is a file."""
    if request.method in ("GET", "HEAD"):
        raise Unreadable("most servers ignore a form in a GET or HEAD")
    check_plain(request)
    types = [value for name, value in request.headers if name.lower() == b"content-type"]
    # CGI reads '_' as '-'.
    if not types or request.values_of(b"content_type") or request.values_of(b"content_encoding"):
        raise Unreadable("the form needs one Content-Type, and no header with '_' for the '-' of Content-")
    if _URL_ENCODED.fullmatch(types[0]):
        return _url_encoded(data)
    if multipart := _MULTIPART.fullmatch(types[0]):
        return map(_part, _parts(data, b"--" + multipart[2]))
    if types[0].lower().startswith(b"multipart/form-data"):
        raise Unreadable("the form's boundary is missing or has an unusual character, or its charset is not UTF-8")
    raise Unreadable("the body is not labelled as a URL-encoded or multipart form in UTF-8")


def _url_encoded(data: bytes) -> Iterator[tuple[str, bytes, bool]]:
    if data.count(b"&") >= limits.FORM_FIELDS or data.count(b"%") > limits.FORM_ESCAPES:
        raise Unreadable(f"the form has more than {limits.FORM_FIELDS} fields or {limits.FORM_ESCAPES} escapes")
    if any(map(_NOT_ENCODED.search, _pieces(data))):
        raise Unreadable("the form has a ';', a '%' or a control character that is not percent-encoded")
    for pair in filter(None, data.replace(b"+", b" ").split(b"&")):
        name, _, value = pair.partition(b"=")
        yield _text(_unquoted(name)), _unquoted(value), False


def _unquoted(data: bytes) -> bytes:
    return b"".join(map(unquote_to_bytes, _pieces(data)))


def _pieces(data: bytes) -> Iterator[bytes]:
    """Encoded text, with a pause before each piece. No piece ends inside an escape."""
    start = 0
    while start < len(data):
        pause()
        end = start + _PIECE_BYTES
        if end < len(data) and (escape := data.find(b"%", end - 2, end)) >= 0:
            end = escape
        yield data[start:end]
        start = end


def _parts(data: bytes, delimiter: bytes) -> list[bytes]:
    """The delimiter may stand only on lines of its own, since some parsers find it elsewhere too."""
    count = data.count(delimiter)
    if count > limits.FORM_FIELDS + 1:
        raise Unreadable(f"the form has more than {limits.FORM_FIELDS} fields")
    first, *parts = (b"\r\n" + data).split(b"\r\n" + delimiter)
    if first or len(parts) != count or parts.pop() not in (b"--", b"--\r\n"):
        raise Unreadable("the form has something before or after its parts, or its boundary inside one")
    return parts


def _part(part: bytes) -> tuple[str, bytes, bool]:
    pause()
    head, separator, content = part.partition(b"\r\n\r\n")
    if separator and len(head) <= limits.FORM_PART_HEAD_BYTES and head.startswith(b"\r\n"):
        lines = [line.partition(b": ") for line in head[2:].split(b"\r\n")]
        headers, length = {name.lower(): value for name, _, value in lines}, b"%d" % len(content)
        if (
            len(headers) == len(lines)
            and (disposition := _DISPOSITION.fullmatch(headers.pop(b"content-disposition", b"")))
            and _PART_TYPE.fullmatch(kind := headers.pop(b"content-type", b"text/plain"))
            and headers.pop(b"content-transfer-encoding", b"binary").lower() in (b"7bit", b"8bit", b"binary")
            and headers.pop(b"content-length", length) == length
            and not headers
        ):
            is_file = bool(disposition[3]) or kind.lower().startswith(b"application/octet-stream")  # as busboy has it
            return _text(disposition[1] or disposition[2] or b""), content, is_file
    raise Unreadable("a part of the form has headers that servers read in different ways, or is not in UTF-8")


def _check_names(names: list[str], query: str) -> None:
    """Refuse a form in which a server could let one field, or a parameter of the URL, replace another."""
    by_folded: dict[str, str] = {}
    for name in names:
        pause()
        if len(name) > limits.FORM_NAME_CHARACTERS or not (name.isprintable() and _NAME.fullmatch(name)):
            raise Unreadable("a field of the form has a name that is too long, or that servers read in different ways")
        if _folded(name) in by_folded and ("[]" not in name or by_folded[_folded(name)] != name):
            raise Unreadable("the form repeats a field whose name has no [], or spells one name in several ways")
        by_folded[_folded(name)] = name
    stems = [_stems(name) for name in by_folded.values()]
    if any(stem in by_folded for each in stems for stem in each[1:]):
        raise Unreadable("the form has a field both as a value and as a list or map")
    taken = by_folded.keys() | {each[-1] for each in stems}
    for parameter in re.split("[&;]", query):
        pause()
        name = unquote_plus(parameter.partition("=")[0]).partition("\0")[0].strip(" []")
        if _folded(name) in taken or _folded(name.partition("[")[0]) in taken:
            raise Unreadable("a field of the form is in the URL's query too")


def _folded(name: str) -> str:
    """The same for names that some server takes for one.

    ASP.NET ignores case, PHP reads '.' and ' ' as '_', and others read `a.b` as `a[b]`, or `a[]` as `a`.
    """
    return name.removesuffix("[]").casefold().translate(_SEPARATORS)


def _by_folded(words: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for word in words:
        found.setdefault(_folded(word), []).append(word)
    return found


def _stems(name: str, separator: str = r"\[") -> list[str]:
    """A folded name, and then that of each list or map that holds it, such as `a[b]` and `a` for `a[b][c]`."""
    pause()
    name = name.removesuffix("[]")
    return [_folded(name), *(_folded(name[: bracket.start()]) for bracket in [*re.finditer(separator, name)][::-1])]


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Unreadable("a field of the form is not UTF-8") from None
