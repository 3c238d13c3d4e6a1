"""The ways in which a server might read a request's path.

The path is sent on byte for byte, so the verdict must hold however the server interprets it.
Servers differ in whether they decode escapes (some twice), treat a backslash as a slash, drop
`;parameters`, tabs and line breaks, and merge slashes, and in what order.
`readings` gives every outcome.
"""

import re
from urllib.parse import unquote

from gatekeeper import limits

_UNUSUAL = re.compile(r"[%\\;]|//|/\.")
_PARAMETERS = re.compile(r";[^/]*")
_SLASHES = re.compile(r"//+")
_DOT_SEGMENT = re.compile(r"/\.\.?(?:[/?#]|\Z)")
_IGNORED_IN_URLS = re.compile(r"[\t\n\r]")
_DECODED_END = re.compile(r"[?#].*", re.DOTALL)


class AmbiguousPath(ValueError):
    """No verdict on this path could be relied on."""


def readings(path: str) -> list[str]:
    """The path as sent, then each other reading of it."""
    found = [path]
    if not _UNUSUAL.search(path):
        return found
    for reading in found:  # grows as we go
        if _DOT_SEGMENT.search(reading):
            raise AmbiguousPath("the path has a '.' or '..' segment")
        if "\0" in reading:
            raise AmbiguousPath("the path has an encoded NUL")
        for other in (
            unquote(reading),
            reading.replace("\\", "/"),
            _PARAMETERS.sub("", reading),
            _SLASHES.sub("/", reading),
            _DECODED_END.sub("", reading),  # a front end that decodes, then passes the result on as a URL
            _IGNORED_IN_URLS.sub("", reading),  # likewise: WHATWG parsers read ".\t." as ".."
        ):
            if other not in found:
                found.append(other)
        if len(found) > limits.PATH_READINGS:
            raise AmbiguousPath("the path can be read in too many ways")
    return found
