"""Masking a secret in a stream of bytes. No I/O.

The mask is as long as what it covers, so a Content-Length stays true.
"""

import base64
import html
import json
import re
from collections.abc import Callable, Sequence
from urllib.parse import quote, quote_plus

SHORTEST_DERIVED = 8  # anything shorter that is made from a secret would match by chance
_ESCAPE = re.compile(rb"%[0-9A-F]{2}")


def spellings(secret: bytes) -> tuple[bytes, ...]:
    """The secret as it is, and percent-, JSON-, HTML- and base64-encoded; longest first."""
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

    for offset in range(3):
        # Only the characters that the secret alone decides, wherever it stands in the encoded text.
        encoded = base64.b64encode(bytes(offset) + secret)[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        found |= {encoded, encoded.translate(bytes.maketrans(b"+/", b"-_"))}
    derived = {spelling for spelling in found if len(spelling) >= SHORTEST_DERIVED}
    return tuple(sorted(derived | {secret}, key=len, reverse=True))


class Scrubber:
    def __init__(self, secrets: Sequence[bytes], on_found: Callable[[], None]) -> None:
        self._secrets = secrets
        self._on_found = on_found
        self._held = b""

    def finds(self, data: bytes) -> bool:
        return max(map(data.find, self._secrets), default=-1) >= 0

    def whole(self, data: bytes) -> bytes:
        """Scrub a complete value, such as a header."""
        for secret in self._secrets:
            if data.find(secret) >= 0:  # `in` is slower: it first tries the secret as a number
                data = data.replace(secret, b"*" * len(secret))
                self._on_found()
        return data

    def feed(self, data: bytes, *, last: bool) -> bytes:
        """What may be passed on now. Only a tail that could begin a secret is held back."""
        data = self.whole(self._held + data)
        cut = len(data)
        for secret in () if last else self._secrets:
            start = data.find(secret[0], max(0, len(data) - len(secret) + 1), cut)
            while start != -1 and not secret.startswith(data[start:]):
                start = data.find(secret[0], start + 1, cut)
            if start != -1:
                cut = start
        self._held = data[cut:]
        return data[:cut]
