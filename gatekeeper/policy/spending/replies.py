"""Finding the usage in a reply as it passes: in JSON, an event stream or a WebSocket's frames.

Nothing here holds a reply up or changes it. A stream is searched for the usage's key, and of all its events only the
first and the last that have one are parsed, once it is over.

A model chooses much of a reply, and can put a key `usage` into a tool's arguments. So only JSON's own structure says
which is the provider's. A document that is too long to keep is read from its end, where providers put the usage.
"""

import re
import zlib
from collections.abc import Callable, Iterator

import brotli

from gatekeeper.core import limits
from gatekeeper.core.websocket import CONTROL, FINAL, frame_sizes
from gatekeeper.policy.spending.usage import ReplyDocument, Report, document_in, report_of
from gatekeeper.policy.unpacking import UNPACKING_ERRORS, zstd_reader

_USAGE = re.compile(rb'"usage(?:Metadata)?"\s*:\s*\{')
_OF_A_CALL = re.compile(
    rb'"(?:usage"\s*:\s*\{|type"\s*:\s*"(?:error|response\.(?:created|completed|failed|incomplete|steer\.\w+))")'
)
_JSON = {b"{": b"{", b"[": b"[{"}  # by its first byte, what opens a document
_IN_RESPONSE = b'{"response":{'
_CANDIDATES = 4  # keys that are tried, from the end of a long document
EARLY_EVENTS = 4  # a call that fails within so many has made no output


class _Tail:
    """One document, or else its end."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.is_cut = False

    def add(self, data: bytes | memoryview) -> None:
        self.data += data
        if len(self.data) > limits.USAGE_DOCUMENT_BYTES:
            del self.data[: -limits.USAGE_DOCUMENT_BYTES]
            self.is_cut = True

    def document(self, opening: bytes) -> ReplyDocument | None:
        """`opening` stands for the lost start of a long one. It opens the brackets that the usage's key lies in."""
        if not self.is_cut:
            return document_in(self.data.removeprefix(b"data:"))
        for match in list(_USAGE.finditer(self.data))[: -_CANDIDATES - 1 : -1]:
            if found := document_in(opening + self.data[match.start() :]):
                return found
        return None


class ReplyReader:
    """Reads the body of a reply over HTTP. Its first byte tells JSON from an event stream."""

    def __init__(self, api: str) -> None:
        self.size = 0
        self.events = 0
        self._api = api
        self._first_byte = b""
        self._open = _Tail()  # the JSON, or the line that has not ended
        self._first: _Tail | None = None
        self._last: _Tail | None = None
        self._early = b""  # the latest event, while there have been few

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        if not self._first_byte:
            if not (data := data.lstrip(b" \t\r\n\xef\xbb\xbf")):
                return
            self._first_byte = data[:1]
        if self._first_byte in _JSON or (end := data.rfind(b"\n") + 1) == 0:
            self._open.add(data)
            return
        start = 0
        if self._open.data:
            start = data.find(b"\n") + 1
            self._open.add(data[:start])
            self._end_line()
        self._search(data, start, end)
        if end < len(data):
            self._open.add(data[end:])

    def report(self) -> Report | None:
        """What the reply has said so far."""
        if self._first_byte in _JSON:
            document = self._open.document(_JSON[self._first_byte])
            return report_of(self._api, document) if document else None
        opening = _IN_RESPONSE if self._api == "responses" else b"{"
        first, last = (line.document(opening) if line else None for line in (self._first, self._last))
        report = report_of(self._api, last, first) if last else None
        # Only Anthropic's first event cannot be taken for the last word.
        return report or (report_of(self._api, first) if first and self._api == "anthropic" else None)

    def failed_at_once(self) -> bool:
        """Whether a stream reported an error before any output."""
        document = document_in(self._early) if self.events <= EARLY_EVENTS else None
        return document is not None and document.is_failure

    def _end_line(self) -> None:
        line, self._open = self._open, _Tail()
        if not line.is_cut:
            self._search(bytes(line.data), 0, len(line.data))
            return
        self.events += 1
        if _USAGE.search(line.data):
            self._first, self._last = self._first or line, line

    def _search(self, data: bytes, start: int, end: int) -> None:
        """Take in whole lines."""
        events = data.count(b"\ndata:", start, end) + data.startswith(b"data:", start, end)
        self.events += events
        if events and self.events <= EARLY_EVENTS:
            found = max(data.rfind(b"\ndata:", start, end) + 1, start)
            self._early = data[found + len(b"data:") : data.find(b"\n", found)]
        if not _USAGE.search(data, start, end):
            return
        places = [match.start() for match in _USAGE.finditer(data, start, end)]
        self._first = self._first or _line_at(data, places[0])
        self._last = _line_at(data, places[-1])


def _line_at(data: bytes, place: int) -> _Tail:
    line = _Tail()
    line.add(data[data.rfind(b"\n", 0, place) + 1 : data.find(b"\n", place)])
    return line


class FrameReader:
    """Reads what a server sends on a WebSocket (RFC 6455, section 5.2)."""

    def __init__(self) -> None:
        self.size = 0
        self.events = 0
        self._header = b""  # the start of one
        self._remaining = 0  # of a frame's payload
        self._first_byte = 0
        self._message = _Tail()

    def feed(self, data: bytes) -> Iterator[ReplyDocument]:
        """The messages that start, steer or end a call."""
        self.size += len(data)
        view, self._header = memoryview(self._header + data if self._header else data), b""
        while view:
            if not self._remaining:
                if (sizes := frame_sizes(view)) is None:
                    self._header = bytes(view)
                    return
                size, self._remaining = sizes
                self._first_byte, view = view[0], view[size:]
            payload, view = view[: self._remaining], view[self._remaining :]
            self._remaining -= len(payload)
            if self._first_byte & CONTROL:
                continue
            self._message.add(payload)
            if self._first_byte & FINAL and not self._remaining:
                message, self._message = self._message, _Tail()
                self.events += 1
                if _OF_A_CALL.search(message.data) and (document := message.document(_IN_RESPONSE)):
                    yield document


class Unpacker:
    """Undoes a Content-Encoding piece by piece. It gives up on what is damaged, or swells beyond a bound."""

    def __init__(self, encoding: str) -> None:
        self.has_failed = False
        self._unpack: Callable[[bytes, int], bytes]
        if encoding in ("gzip", "x-gzip", "deflate"):
            self._unpack = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
        elif encoding == "br":
            stream = brotli.Decompressor()
            self._unpack = lambda data, most: stream.process(data, output_buffer_limit=most)
        elif encoding == "zstd":
            self._unpack = zstd_reader().decompress
        else:
            self.has_failed = True

    def feed(self, data: bytes) -> bytes:
        if self.has_failed:
            return b""
        try:
            plain = self._unpack(data, limits.USAGE_UNPACKED_BYTES)
        except (*UNPACKING_ERRORS, EOFError):
            self.has_failed = True
            return b""
        self.has_failed = len(plain) >= limits.USAGE_UNPACKED_BYTES
        return plain
