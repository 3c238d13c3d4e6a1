"""Decoding the chunked transfer coding, strictly (RFC 9112 section 7.1). No I/O."""

import re

from gatekeeper.core import limits
from gatekeeper.http.http1.heads import BadMessage, parse_fields
from gatekeeper.policy.model import Headers

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t\x20-\x7e\x80-\xff]*)?\r\n")
_NOT_TRAILERS = (b"content-length", b"transfer-encoding")


class ChunkDecoder:
    """Decodes one chunked body, which may arrive in any pieces."""

    def __init__(self) -> None:
        self.done = False
        self.trailers: Headers = []
        self.surplus = b""  # what followed the body
        self._partial = b""  # an unfinished line, or at the end the surplus
        self._remaining = 0
        self._after_data = False
        self._trailer_lines: bytearray | None = None

    def feed(self, data: bytes) -> bytes:
        """The body's bytes that this data completes."""
        is_between = not (self._partial or self._after_data) and self._trailer_lines is None
        if is_between and (size := _SIZE_LINE.match(data, 0, limits.CHUNK_LINE_BYTES)):
            start, length = size.end(), int(size[1], 16)
            if length and start + length + 2 == len(data) and data.endswith(b"\r\n"):  # one whole chunk, as of an event
                return data[start:-2]
        data, offset, pieces = self._partial + data, 0, []
        while offset < len(data) and not self.done:
            if self._remaining:
                pieces.append(memoryview(data)[offset : offset + self._remaining])
                offset += len(pieces[-1])
                self._remaining -= len(pieces[-1])
                continue
            end = data.find(b"\n", offset, offset + limits.CHUNK_LINE_BYTES) + 1
            if not end:
                if len(data) - offset >= limits.CHUNK_LINE_BYTES:
                    raise BadMessage(f"a chunk's size line is longer than {limits.CHUNK_LINE_BYTES} bytes")
                break
            self._line(data[offset:end])
            offset = end
        self._partial = data[offset:]
        if self.done:
            self.surplus = self._partial
        return b"".join(pieces)

    def _line(self, line: bytes) -> None:
        if self._after_data:
            if line != b"\r\n":
                raise BadMessage("a chunk is longer than its size says")
            self._after_data = False
        elif self._trailer_lines is not None:
            self._trailer_lines += line
            if len(self._trailer_lines) > limits.HTTP_HEAD_BYTES or not line.endswith(b"\r\n"):
                raise BadMessage("the trailers are malformed or too large")
            if line == b"\r\n":
                fields = parse_fields(bytes(self._trailer_lines)) if len(self._trailer_lines) > 2 else []
                self.trailers = [field for field in fields if field[0].lower() not in _NOT_TRAILERS]
                self.done = True
        elif size := _SIZE_LINE.fullmatch(line):
            self._remaining = int(size[1], 16)
            self._after_data = self._remaining > 0
            self._trailer_lines = None if self._remaining else bytearray()
        else:
            raise BadMessage("a chunk's size line is malformed")
