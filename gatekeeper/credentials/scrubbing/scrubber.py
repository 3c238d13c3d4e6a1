"""Masking a secret in a stream of bytes. No I/O.

The mask is as long as what it covers, so a Content-Length stays true.
"""

import base64
import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import batched
from urllib.parse import quote, quote_plus

SHORTEST_DERIVED = 8  # anything shorter that is made from a secret would match by chance
_ESCAPE = re.compile(rb"%[0-9A-F]{2}")
_BREAK = rb"(?:\r?\n|(?:\\r)?\\n)[ \t]{0,16}"  # as it is or in JSON, and the next line's indentation
_BREAKS = re.compile(_BREAK)
_OPEN_BREAK = re.compile(rb"(?:\r|\\r?|\\r\\)\Z")
_MOST_BREAK_BYTES = 20
_SHORTEST_LINE = 56  # encoders break base64 after 60, 64 or 76 characters
_IN_BREAKS = b"\r\n\\rn \t"
_FEW = 4
_WORTH_COMPILING_BYTES = 128 * 1024  # searching so much for one spelling at a time costs as much as compiling them
_BYTES_PER_CALL = 1024  # what a call costs, however little it searches
_SIGNS_AT_ONCE = 48  # with many more than this, the library gives up its vector instructions


class Base64(bytes):
    """A spelling that is also found with line breaks in it."""


class Field(bytes):
    """A quoted name in JSON, or an opening tag in XML. Its value is masked, and that is not reported as an echo."""

    @cached_property
    def with_value(self) -> re.Pattern[bytes]:
        form = rb"(%b)([^<]{1,512})" if self.startswith(b"<") else rb'(%b\s{0,8}:\s{0,8}")([^"]{1,512})'
        return re.compile(form % self)

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        form = rb"%b[^<]{0,512}\Z" if self.startswith(b"<") else rb'%b\s{0,8}(?::\s{0,8}(?:"[^"]{0,512})?)?\Z'
        return re.compile(form % self)


def spellings(secret: bytes) -> tuple[bytes, ...]:
    """The secret as it is, and percent-, JSON-, HTML-, hex- and base64-encoded; longest first."""
    text = secret.decode(errors="replace")
    found = {quote(secret).encode(), quote(secret, safe="").encode(), quote_plus(secret).encode()}
    found.add(quote(secret, safe="!*'()").encode())  # JavaScript's encodeURIComponent
    found.add(quote_plus(secret, safe="*").replace("~", "%7E").encode())  # its URLSearchParams, and Java
    found.add(quote_plus(secret, safe="!$'()*,/:?@").encode())  # only what a query cannot hold, as aiohttp does
    found.add(quote(quote(secret, safe="")).encode())  # in a URL that is a parameter of another
    found.add(b"".join(b"%%%02X" % byte for byte in secret))
    found |= {_ESCAPE.sub(lambda escape: escape[0].lower(), spelling) for spelling in found}

    for escaped in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
        found |= {escaped.encode(), escaped.replace("/", "\\/").encode()}
        for characters in ("<>&", "<>&'=", "<>&'+"):  # what Go, Gson and .NET escape
            for form in ("\\u{:04x}", "\\u{:04X}"):
                found.add(escaped.translate({ord(c): form.format(ord(c)) for c in characters}).encode())

    found |= {html.escape(text).encode(), html.escape(text, quote=False).encode()}
    for double, single in (("&#34;", "&#39;"), ("&quot;", "&#39;"), ("&quot;", "&#039;")):  # Jinja and Go, Rails, PHP
        found.add(html.escape(text).replace("&quot;", double).replace("&#x27;", single).encode())

    if len(secret) >= SHORTEST_DERIVED:
        found |= {secret.hex().encode(), secret.hex().upper().encode()}
    for offset in range(3):
        # Only the characters that the secret alone decides, wherever it stands in the encoded text.
        encoded = base64.b64encode(bytes(offset) + secret)[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        found |= {Base64(encoded), encoded.translate(bytes.maketrans(b"+/", b"-_"))}
    derived = {spelling for spelling in found if len(spelling) >= SHORTEST_DERIVED}
    return tuple(sorted(derived | {secret}, key=len, reverse=True))


class _Wrapped:
    """Finds base64 that is broken into lines. A line is longer than both anchors together, so one of them is whole."""

    def __init__(self, text: bytes) -> None:
        size = min(len(text), _SHORTEST_LINE) // 2
        self.text = text
        self.anchors = text[:size], text[size : 2 * size]
        self.reach = len(text) + (len(text) // _SHORTEST_LINE + 1) * _MOST_BREAK_BYTES

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile((b"(?:%b)?" % _BREAK).join(re.escape(bytes([byte])) for byte in self.text))

    def beginning_in(self, data: bytes) -> int:
        """Where a tail starts that has a break in it and could go on to be the text, or else the data's length."""
        start = data.find(self.text[0], max(0, len(data) - self.reach))
        while start != -1:
            could_follow = data[start + 1 : start + 2] in (self.text[1:2], b"\r", b"\n", b"\\")
            if could_follow and self.text.startswith(_unbroken(data[start:])):
                return start
            start = data.find(self.text[0], start + 1)
        return len(data)


def _beginnings(secret: bytes, data: bytes, before: int) -> Iterator[int]:
    """Where each tail of the data starts that is a beginning of the secret, and not all of it."""
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1), before)
    while start != -1:
        if secret.startswith(data[start:]):
            yield start
        start = data.find(secret[0], start + 1, before)


def _unbroken(tail: bytes) -> bytes:
    return _OPEN_BREAK.sub(b"", _BREAKS.sub(b"", tail))


def _masked(match: re.Match[bytes]) -> bytes:
    """The breaks stay, so that JSON or a message in MIME keeps its form."""
    return re.sub(rb"(%b)|." % _BREAK, lambda part: part[1] or b"*", match[0])


class _Search:
    """What a scrubber needs to know of its secrets. It is worked out once for all the responses with the same ones."""

    def __init__(self, secrets: tuple[bytes, ...]) -> None:
        self.fields = [secret for secret in secrets if type(secret) is Field]
        # The longest comes first, since a secret that lies inside another would leave the rest of it readable.
        self.literal = sorted((secret for secret in secrets if type(secret) is not Field), key=len, reverse=True)
        self.wrapped = [_Wrapped(secret) for secret in secrets if type(secret) is Base64]
        self.signs = [secret for secret in secrets if type(secret) is not Base64]
        self.signs += [anchor for each in self.wrapped for anchor in each.anchors]
        self.reach = max([0, *map(len, secrets), *(each.reach for each in self.wrapped)])
        self._beginnings = frozenset(secret[:2] for secret in secrets)
        self._alphabet = bytes(set(b"".join(secrets) + _IN_BREAKS))
        self._searched = 0
        self._compiled: list[Callable[[bytes], object]] | None = None

    def finds(self, data: bytes) -> bool:
        """Whether the data may hold a secret. The signs of one that lasts for a single request are never compiled."""
        if self._compiled is None:
            self._searched += len(data) + _BYTES_PER_CALL
            if self._searched < _WORTH_COMPILING_BYTES:
                return max(map(data.find, self.signs), default=-1) >= 0  # `in` would first try each as a number
            self._compiled = [_compile(group) for group in batched(self.signs, _SIGNS_AT_ONCE)]
        for find in self._compiled:  # noqa: SIM110
            if find(data):
                return True
        return False

    def may_begin_in(self, data: bytes) -> bool:
        """Whether the data may end in the beginning of a secret."""
        end = data[-self.reach :]
        return bool(self.fields or self.beginning.search(end, len(end.rstrip(self._alphabet))))

    @cached_property
    def beginning(self) -> re.Pattern[bytes]:
        """Matches wherever a secret might begin. Most pieces have no such place near their end."""
        return _beginning(self._beginnings)


def _compile(signs: Sequence[bytes]) -> Callable[[bytes], object]:
    from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind  # only the broker needs it

    return BytesAhoCorasick(signs, MatchKind.LeftmostFirst, Implementation.ContiguousNFA).find_matches_as_indexes


@lru_cache(maxsize=256)
def _beginning(pairs: frozenset[bytes]) -> re.Pattern[bytes]:
    choices = (rb"%b(?:%b|[\r\n\\]|\Z)" % (re.escape(pair[:1]), re.escape(pair[1:])) for pair in sorted(pairs))
    return re.compile(b"|".join(choices) or rb"(?!)")


_search = lru_cache(maxsize=256)(_Search)


class Scrubber:
    """Masks some secrets in one response, wherever its pieces are split."""

    def __init__(self, secrets: Sequence[bytes], on_found: Callable[[], None]) -> None:
        self.found: set[bytes] = set()  # those of the secrets that have been masked
        self._secrets = secrets
        self._search = _search(tuple(secrets))
        self._on_found = on_found
        self._held = b""
        self._passed = 0  # how much of that has been passed on all the same

    def finds(self, data: bytes) -> bool:
        """Whether the data may hold a secret."""
        return self._search.finds(data)

    def whole(self, data: bytes) -> bytes:
        """Scrub a complete value, such as a header."""
        if not self._search.finds(data):
            return data
        for secret in self._search.literal:
            data = self._noted(secret, data, data.replace(secret, b"*" * len(secret)))
        for each in self._search.wrapped:
            if any(anchor in data for anchor in each.anchors):
                data = self._noted(each.text, data, each.pattern.sub(_masked, data))
        for field in self._search.fields:
            data = field.with_value.sub(lambda found: found[1] + b"*" * len(found[2]), data)
        return data

    def feed(self, data: bytes, *, last: bool) -> bytes:
        """What may be passed on now. Only a tail that could begin a secret is held back."""
        data = self.whole(plain := self._held + data)
        if data is not plain and not last:
            data = self._with_unfinished_secret(plain, data)
        cut = kept = len(data)
        if not last and self._search.may_begin_in(data):
            cut, kept = self._tail(data)
        passed, cut = self._passed, max(cut, self._passed)
        self._held, self._passed = data[kept:], cut - kept
        return data[passed:cut]

    def _noted(self, secret: bytes, before: bytes, after: bytes) -> bytes:
        if after != before:
            self.found.add(secret)
            self._on_found()
        return after

    def _with_unfinished_secret(self, plain: bytes, masked: bytes) -> bytes:
        """Unmask a tail that could begin a secret, which is then held back.

        A shorter secret may lie in it, whose mask would keep the longer from being found.
        """
        found = len(plain)
        for secret in self._search.literal:
            for start in _beginnings(secret, plain, found):
                if self.whole(plain[start:]) == masked[start:]:  # or else it is the end of one that is masked
                    found = start
                    break
        return masked[:found] + plain[found:]

    def _tail(self, data: bytes) -> tuple[int, int]:
        """Where the bytes start that must wait, and where those start that must be searched again with the next."""
        cut = len(data)
        for secret in self._secrets:
            cut = next(_beginnings(secret, data, cut), cut)
        for field in self._search.fields:
            if unfinished := field.unfinished.search(data):
                cut = min(cut, unfinished.start())
        kept = min([cut, *(each.beginning_in(data) for each in self._search.wrapped)])
        # A line that ends in a few such characters by chance must not wait for the next.
        return (kept if len(_unbroken(data[kept:])) >= _FEW else cut), kept
