"""Undoing a body's Content-Encoding, within a bound: as far as possible for an approver, and strictly for a rule."""

import gzip
import re
import sys
import zlib
from typing import NamedTuple

import brotli

from gatekeeper.core.limits import MIB
from gatekeeper.core.pacing import aside
from gatekeeper.policy.inspectors import Unreadable
from gatekeeper.policy.model import Request

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKED_BYTES = 64 * MIB  # the largest `approvals.max_body`
UNPACKING_ERRORS = (zlib.error, zstd.ZstdError, brotli.error)

_LAYERS = 4
_MEMBERS = 256  # gzip and zstd streams may follow one another
_ZSTD_WINDOW_BITS = 23  # RFC 9659
_SLACK_BYTES = 64  # for a format's header and checksum
_COMPARED_BYTES = 1 * MIB

# How each encoding that rules read must start. A zstd frame that is to be skipped could start as JSON does.
_STARTS = {"gzip": b"\x1f\x8b", "x-gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
# What a server could take for a form's boundary, or for a field after the first, whose name starts as above.
_FIELD = re.compile(rb"--|[&;][^\0-\x1f&;]+?(?:[=&;\[\0]|\Z)")


class Unpacked(NamedTuple):
    """A body with its encodings undone, as far as they could be."""

    content: bytes
    undone: list[str]  # the encodings
    gap: str | None = None  # why `content` is not all that the body holds


def unpacked(body: bytes, encodings: list[str], most: int = UNPACKED_BYTES) -> Unpacked:
    """Undo encodings, which are listed in the order in which they were applied. What cannot be undone is left."""
    content, undone, gap = body, list[str](), None
    if len(encodings) > _LAYERS:
        return Unpacked(body, [], f"The body has more than {_LAYERS} encodings, so it was not unpacked.")
    for encoding in reversed(encodings):
        if encoding not in ("gzip", "x-gzip", "deflate", "br", "zstd"):
            return Unpacked(content, undone, "The body has an encoding that gatekeeper cannot unpack.")
        try:
            content, is_complete = _brotli(content, most) if encoding == "br" else _streams(content, encoding, most)
        except UNPACKING_ERRORS:
            return Unpacked(content, undone, f"The body is said to be {encoding}, but cannot be unpacked.")
        undone.append(encoding)
        if len(content) > most:
            content, gap = content[:most], f"Only the first {most:,} bytes were unpacked."
        elif not is_complete:
            gap = gap or f"The {encoding} data ends early, or other data follows it."
    if undone and gap is None and _is_padded(body, content):
        gap = "The packed body is larger than its content needs, so it may hold something else too."
    return Unpacked(content, undone, gap)


def strictly_unpacked(request: Request, body: bytes, most: int) -> bytes:
    """What a body with a Content-Encoding holds, if every server that unpacks it finds the same. Raises Unreadable."""
    encoding, *others = request.values_of(b"content-encoding")
    if others or encoding not in _STARTS or request.values_of(b"content_encoding"):  # CGI reads '_' as '-'
        raise Unreadable("the body is compressed, and not just once with gzip or zstd")
    if not body:
        return body
    try:
        content, is_complete = aside(lambda: _streams(body, encoding, most, members=1))  # many servers read only one
    except (zlib.error, zstd.ZstdError):
        content, is_complete = b"", False
    if len(content) > most:
        raise Unreadable(f"the body unpacks to more than {most} bytes (Send less, or raise `max_parsed_body`.)")
    if not (is_complete and body.startswith(_STARTS[encoding])):
        raise Unreadable(f"the body is said to be compressed, but is not one whole {encoding} stream and no more")
    return content


def repacked(request: Request, body: bytes, content: bytes, wanted: bytes) -> bytes:
    """A body that holds `wanted`. It is the request's own, which holds `content`, if that has just the same in it."""
    if wanted == content and not _is_padded(body, content):
        return body
    return (
        zstd.compress(wanted)
        if request.values_of(b"content-encoding") == ["zstd"]
        else gzip.compress(wanted, 1, mtime=0)
    )


def reads_as_form(request: Request, body: bytes | bytearray) -> bool:
    """Whether packed bytes may read as a form too. Many servers ignore Content-Encoding, and skip what is no field."""
    label = ",".join(request.values_of(b"content-type"))
    return ("urlencoded" in label or "multipart/" in label) and _FIELD.search(body) is not None


def zstd_reader() -> zstd.ZstdDecompressor:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})


def _streams(data: bytes, encoding: str, most: int, members: int = _MEMBERS) -> tuple[bytes, bool]:
    """At most one byte over `most`, and whether all the data was used."""
    content = b""
    for member in range(1 if encoding == "deflate" else members):
        stream = (
            zstd_reader() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS + 16 * (encoding != "deflate"))
        )
        try:
            content += stream.decompress(data, most + 1 - len(content))
        except (zlib.error, zstd.ZstdError):
            if member == 0:
                raise
            break
        if not stream.eof or len(content) > most:
            break
        if not (data := stream.unused_data):
            return content, True
    return content, False


def _brotli(data: bytes, most: int) -> tuple[bytes, bool]:
    stream = brotli.Decompressor()
    return stream.process(data, output_buffer_limit=most + 1), stream.is_finished()


def _is_padded(body: bytes, content: bytes) -> bool:
    """Whether a packed body is larger than its content needs, as comments and empty blocks can make it."""
    needed = len(zlib.compress(content, 1)) if len(content) <= _COMPARED_BYTES else len(content)
    return len(body) > 1.25 * needed + _SLACK_BYTES
