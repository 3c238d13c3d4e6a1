"""Finding a form's field `_method`, with which Rails, Laravel and Symfony take a POST for another method.

This serves every rule on methods, whether or not a rule reads the form. So it takes any form, of any size, as it
streams. `policy/form_overrides.py` judges what it finds.
"""

import re
from urllib.parse import unquote_to_bytes

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.policy.model import Refused, Request, refusal

_PIECE_BYTES = 16 * limits.KIB
_OVERLAP = 512  # longer than any match, so that none is lost between two pieces
_LONGEST_VALUE = 96
_WORD = b"".join(b"(?:%c|%%%02x|%%%02x)" % (letter, letter, letter - 32) for letter in b"method")
# PHP drops spaces before a name and reads '.' as '_'. Rack drops brackets around it.
_FIELD = re.compile(
    rb"&(?:(?P<padding>(?:[\s+\[\]]|%%20|%%5[bd]){64})|(?:[\s+\[\]]|%%20|%%5[bd]){0,63}+(?:[_.]|%%5f|%%2e)%b"
    rb"(?:=(?P<value>[^&]{0,%d})|[\[\]\0]|%%5[bd]|%%00))" % (_WORD, _LONGEST_VALUE + 1),
    re.IGNORECASE,
)
# Parsers of multipart disagree, so a part that any of them could take for the field must be in the usual form.
_USUAL_PART = re.compile(
    rb'; ?name=(?:"_method"|_method)\r\n(?:content-(?:type|length): [ -~]{1,80}\r\n){0,2}\r\n([a-z-]{0,32})\r\n--'
)
_POSSIBLE_PART = re.compile(rb"(?:;name\*?=(?:utf-8)?|content-id:)\[?(?:[_.]|%5f)method")
_IGNORED_IN_A_PART = b" \t\r\n\v\f\"'\\"
_WITH_BOUNDARY = re.compile(r'multipart/.*boundary="?[^";,\s]')


def is_form(request: Request) -> bool:
    """Whether a server may read the body of a POST as a form. Rack does so also when it has no type."""
    types = ",".join(request.values_of(b"content-type"))
    return not types[:1].isalpha() or "urlencoded" in types or "multipart/" in types


class FormOverrides:
    """Finds the method overrides in one form, piece by piece."""

    def __init__(self, request: Request) -> None:
        types = request.values_of(b"content-type")
        self._may_have_parts = any("multipart/" in value for value in types)
        self._may_have_fields = len(types) != 1 or not _WITH_BOUNDARY.match(types[0])
        self._tail, self._squeezed_tail = b"&", b""
        self._unusual_parts = 0
        self._methods: set[str] = set()

    def feed(self, data: bytes, *, is_last: bool) -> set[str]:
        """Search the next piece, and give the methods that had not been named before. Raises Refused."""
        known = set(self._methods)
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            pause()
            self._search(data[start : start + _PIECE_BYTES], is_last=is_last and start + _PIECE_BYTES >= len(data))
        return self._methods - known

    def _search(self, data: bytes, *, is_last: bool) -> None:
        window = self._tail + data
        if self._may_have_fields:
            self._find_fields(window, is_last=is_last)
        if self._may_have_parts:
            self._find_parts(window.lower(), data.lower())
        self._tail = window[-_OVERLAP:]
        if is_last and self._unusual_parts:
            raise _unclear()

    def _find_fields(self, window: bytes, *, is_last: bool) -> None:
        for match in _FIELD.finditer(window):
            if (value := match["value"]) is None or len(value) > _LONGEST_VALUE:
                raise _unclear()
            if is_last or match.end() < len(window):
                self._add(unquote_to_bytes(value.replace(b"+", b" ")).partition(b"\0")[0])

    def _find_parts(self, window: bytes, data: bytes) -> None:
        for match in _USUAL_PART.finditer(window):
            if match.end() > len(self._tail):
                self._unusual_parts -= 1
                self._add(match[1])
        squeezed = self._squeezed_tail + data.translate(None, _IGNORED_IN_A_PART)
        if b"method" in squeezed:
            ends = (match.end() for match in _POSSIBLE_PART.finditer(squeezed))
            self._unusual_parts += sum(end > len(self._squeezed_tail) for end in ends)
        self._squeezed_tail = squeezed[-_OVERLAP:]

    def _add(self, value: bytes) -> None:
        if (method := value.strip().upper().decode("latin-1")) not in ("", "POST"):
            self._methods.add(method)
        if len(self._methods) > 1:
            raise Refused(refusal("the form's `_method` fields disagree", "Send one, or use the method itself."))


def _unclear() -> Refused:
    reason = "the form may have a `_method` field, in a spelling that servers read in different ways"
    return Refused(refusal(reason, "Send the field in its plain form, or use the method itself."))
