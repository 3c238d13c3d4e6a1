"""SPDY frames leave as they came, however they arrive, but for the secret in a data frame."""

from gatekeeper.credentials.scrubbing.scrubber import Scrubber
from gatekeeper.credentials.scrubbing.spdy import SpdyScrubber
from tests.fuzz.inputs import SEPARATOR, joined, splits

_SECRET = b"secret-token"
WORDS = [_SECRET, SEPARATOR, "secret-", "C"]


def check(data):
    """Each field is a frame's payload. One that starts with C is a control frame's."""
    sent = wanted = b""
    for payload in data.split(SEPARATOR):
        is_control = payload.startswith(b"C")
        header = (b"\x80\x03\0\x01\0" if is_control else b"\0\0\0\x01\0") + len(payload).to_bytes(3)
        sent += header + payload
        wanted += header + (payload if is_control else payload.replace(_SECRET, b"*" * len(_SECRET)))
    for pieces in splits(sent):
        frames, written = SpdyScrubber(Scrubber([_SECRET], lambda: None)), b""
        for piece in pieces:
            written += frames.feed(piece, last=False)
            while frames.backlog:
                written += frames.feed(b"", last=False)
        assert written == wanted
    return sent != wanted


def seeds():
    yield joined("Chead", "", "a secret-token b", "$ secret")
    yield joined("secret-", "token")
