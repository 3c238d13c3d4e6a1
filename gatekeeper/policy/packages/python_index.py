"""A Python project's page: HTML (PEP 503), JSON (PEP 691 and 700), or that of the JSON API which came before.

Each file has a date of its own, since a wheel can be added to a release at any time.
"""

import codecs
import re
from html import escape
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec import Raw, Struct, field

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.policy.packages.documents import (
    Admits,
    BadIndex,
    Dates,
    Index,
    Piece,
    RewrittenIndex,
    check_count,
    decoded,
    json_list,
    json_object,
    members_of,
    moment_of,
    note_date,
    object_of,
    text_of,
)
from gatekeeper.policy.packages.names import python_version
from gatekeeper.policy.packages.paths import PYTHON_FILE, python_packages

# Most indexes give dates only in JSON.
ACCEPT = b"application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1, */*;q=0.01"

type _Attributes = list[tuple[str, str | None]]

_JSON = re.compile(rb"\s*\{")
_WANTS_JSON = re.compile(r"application/vnd\.pypi\.simple\.\w+\+json(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))")
_HTML = b"text/html; charset=utf-8"
_LONGEST_VERSION = 256
_FED_BYTES = 4 * limits.KIB


class _Entry(Struct):
    """What is read of a file in either kind of JSON."""

    url: str
    time: object = field(default=None, name="upload-time")
    upload_time_iso_8601: object = None
    upload_time: object = None


class _File(NamedTuple):
    """A file in an index. `entry` is its JSON."""

    name: str
    entry: Raw


def read(data: bytearray) -> Index:
    """Raises BadIndex."""
    if not _JSON.match(data):
        return _read_html(data)
    members, dates = members_of(data), dict[str, float | None]()
    pause()
    if "files" in members:
        return _SimpleJson(members, _files(members["files"], dates), dates, len(data))
    if "urls" not in members:
        raise BadIndex("has no list of files")
    releases, count = {}, 0
    for version, listed in object_of(members.get("releases", Raw(b"{}"))).items():
        releases[version] = _files(listed, dates)
        check_count(count := count + len(releases[version]))
    return _OlderJson(members, releases, _files(members["urls"], dates), dates)


def _files(listed: Raw, dates: dict[str, float | None]) -> list[_File]:
    files, entries = [], _items(listed)
    pause()
    for raw in entries:
        if len(raw) > limits.INDEX_TAG_CHARACTERS:
            raise BadIndex(f"has more than {limits.INDEX_TAG_CHARACTERS} characters for one file")
        entry = decoded(raw, _Entry)
        files.append(_File(_file_in(entry.url), raw))
        note_date(dates, files[-1].name, moment_of(entry.time or entry.upload_time_iso_8601 or entry.upload_time))
        pause()
    return files


def _items(listed: Raw) -> list[Raw]:
    items = decoded(listed, list[Raw])
    check_count(len(items))
    return items


def _file_in(url: str) -> str:
    """The name by which a download is known. pip takes it from the URL too, and not from `filename`."""
    return unquote(url.partition("#")[0].partition("?")[0].rpartition("/")[2])


class _Allowance:
    """The room for the HTML that is written from an index of some size. One quote becomes six characters."""

    def __init__(self, size: int) -> None:
        self._left = limits.INDEX_GROWTH * size + limits.INDEX_TAG_CHARACTERS

    def spend(self, written: bytes) -> bytes:
        self._left -= len(written)
        if self._left < 0:
            raise BadIndex(f"would be more than {limits.INDEX_GROWTH} times as large once its links are escaped")
        return written


class _SimpleJson(Struct):
    """A page in PEP 691's JSON, of `size` bytes."""

    members: dict[str, Raw]
    files: list[_File]
    dates: Dates
    size: int

    def rewritten(self, admits: Admits, accept: str) -> RewrittenIndex:
        kept, dropped = list[_File](), list[_File]()
        for file in self.files:
            (kept if admits(self.dates[file.name]) else dropped).append(file)
            pause()
        if not _WANTS_JSON.search(accept):
            links, room = [], _Allowance(self.size)
            for file in kept:
                links.append(room.spend(_link(file.name, _attributes(decoded(file.entry, dict[str, Any])))))
                pause()
            return _page(links)
        members: dict[str, Raw | list[Piece]] = {**self.members, "files": json_list(file.entry for file in kept)}
        if dropped and "versions" in members:
            gone = _versions_of(dropped) - _versions_of(kept)
            left = []
            for version in _items(self.members["versions"]):
                left += [version] * (python_version((text_of(version) or "")[:_LONGEST_VERSION]) not in gone)
                pause()
            members["versions"] = json_list(left)
        return RewrittenIndex(json_object(members))


def _versions_of(files: list[_File]) -> set[str]:
    versions = set[str]()
    for file in files:
        versions.update(package.version for package in python_packages(file.name, None))
        pause()
    return versions


def _attributes(entry: dict[str, Any]) -> _Attributes:
    """A file's JSON as the attributes of a link (PEPs 503, 592, 658, 714 and 740)."""
    url, digest = entry["url"], _digest(entry.get("hashes"))
    found: _Attributes = [("href", f"{url}#{digest}" if digest and "#" not in url else url)]
    for key in ("requires-python", "provenance", "upload-time"):
        if isinstance(entry.get(key), str):
            found.append((f"data-{key}", entry[key]))
    if yanked := entry.get("yanked"):
        found.append(("data-yanked", yanked if isinstance(yanked, str) else ""))
    if metadata := entry.get("core-metadata") or entry.get("dist-info-metadata"):
        found += [(name, _digest(metadata) or "true") for name in ("data-core-metadata", "data-dist-info-metadata")]
    return found


def _digest(hashes: object) -> str | None:
    if not (isinstance(hashes, dict) and hashes):
        return None
    name = "sha256" if "sha256" in hashes else next(iter(hashes))
    return f"{name}={hashes[name]}"


class _OlderJson(Struct):
    """A project's or a release's document in the JSON API. Its `info` is left as it is."""

    members: dict[str, Raw]
    releases: dict[str, list[_File]]
    urls: list[_File]
    dates: Dates

    def rewritten(self, admits: Admits, accept: str) -> RewrittenIndex:
        def kept(files: list[_File]) -> list[Raw]:
            return [file.entry for file in files if admits(self.dates[file.name])]

        releases: dict[str, Raw | list[Piece]] = {}
        for version, files in self.releases.items():
            if left := kept(files):
                releases[version] = json_list(left)
            pause()
        changed = {"releases": json_object(releases), "urls": json_list(kept(self.urls))}
        return RewrittenIndex(json_object({key: changed.get(key, raw) for key, raw in self.members.items()}))


class _Html(HTMLParser):
    """A page in HTML. It is written anew from its links, so that no client can find one that was not seen here."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._room = _Allowance(size)
        self.dates: dict[str, float | None] = {}
        self._head: list[bytes] = []
        self._links: list[tuple[str, bytes]] = []

    def handle_starttag(self, tag: str, attrs: _Attributes) -> None:
        named = dict(attrs)
        if tag == "base" or (tag == "meta" and (named.get("name") or "").startswith("pypi:")):
            self._head.append(self._room.spend(_tag(tag, list(named.items()))))
        elif tag == "a" and (url := named.get("href")):
            name, published = _file_in(url), moment_of(named.get("data-upload-time"))
            if published is not None or PYTHON_FILE.fullmatch(name):  # or else it leads to another page
                note_date(self.dates, name, published)
            self._links.append((name, self._room.spend(_link(name or url, list(named.items())))))
        check_count(len(self._head) + len(self._links))

    def rewritten(self, admits: Admits, accept: str) -> RewrittenIndex:
        links = []
        for name, link in self._links:
            links += [link] * (name not in self.dates or admits(self.dates[name]))
            pause()
        return _page(links, b"".join(self._head))


def _read_html(data: bytearray) -> Index:
    page, decoder = _Html(len(data)), codecs.getincrementaldecoder("utf-8")("replace")
    for at in range(0, len(data), _FED_BYTES):
        try:
            page.feed(decoder.decode(data[at : at + _FED_BYTES]))
        except (AssertionError, ValueError):  # html.parser's, for a marked section or a number that it cannot read
            raise BadIndex("is HTML that cannot be read") from None
        if len(page.rawdata) > limits.INDEX_TAG_CHARACTERS:  # it is read again with each piece
            raise BadIndex(f"has a tag of more than {limits.INDEX_TAG_CHARACTERS} characters")
        pause()
    return page


def _tag(name: str, attributes: _Attributes) -> bytes:
    plain = ((key, value) for key, value in attributes if re.fullmatch(r"[\w-]+", key))
    written = "".join(f" {key}" if value is None else f' {key}="{escape(value)}"' for key, value in plain)
    return f"<{name}{written}>".encode(errors="replace")


def _link(text: str, attributes: _Attributes) -> bytes:
    return _tag("a", attributes) + escape(text).encode(errors="replace") + b"</a><br>\n"


def _page(links: list[bytes], head: bytes = b"") -> RewrittenIndex:
    return RewrittenIndex(
        [b"<!DOCTYPE html>\n<html><head>%b</head><body>\n" % head, *links, b"</body></html>\n"], _HTML
    )
