"""How each line is tied to all before it. No I/O.

A line ends with its number and a MAC of the previous line's MAC and its own text. Each writing process has a
key of its own, derived from the one on disk, so none can remake a line of another's or one from before its time.
"""

import hashlib
import re
from binascii import hexlify
from collections.abc import Callable
from typing import NamedTuple

FIRST = b"0" * 32  # what the first line follows

# A line's `mishaps` say what went wrong just before it was written.
TORN = 1  # a line was cut short
UNCOPIED = 2  # the last violation did not reach the file of violations

END_OF_TORN = b"!\n"  # a line break alone could make a record of a line that lacked only that

_TAIL = re.compile(rb'(?:,"mishaps":([1-3]))?,"seq":([0-9]{1,19}),"mac":"([0-9a-f]{32})"\}\n')
_WRITER = re.compile(rb'\{"format":1,"id":"([0-9a-z]+\.([0-9a-f]{1,16})\.[0-9a-f]+)-')
_MAC_FIELD = len(b',"mac":""}\n') + len(FIRST)


class Link(NamedTuple):
    """A record's place in the chain: its number and its MAC."""

    seq: int
    mac: bytes
    mishaps: int = 0

    def __str__(self) -> str:
        return f"{self.seq}:{self.mac.decode()}"


def writer_name(daemon: str, after: int, nonce: str) -> str:
    """The name of a new writing process. `after` is the last line that it could not have written."""
    return f"{daemon_mark(daemon)}.{after:x}.{nonce}"


def daemon_mark(daemon: str) -> str:
    """The start of a daemon's record ids. Every `serve` has the same one, since each carries on from the last."""
    return "s" if daemon.startswith("serve-") else f"r{daemon[-10:]}"


def writer_key(key: bytes, writer: str) -> bytes:
    return hashlib.blake2b(writer.encode(), key=key, digest_size=32, person=b"gatekeeper-log-1").digest()


class Signer:
    """Computes the MACs of one writer."""

    def __init__(self, key: bytes) -> None:
        self.keyed = hashlib.blake2b(key=key, digest_size=len(FIRST) // 2)

    def mac(self, previous: bytes, text: bytes) -> bytes:
        state = self.keyed.copy()
        state.update(previous + text)
        return state.hexdigest().encode()


def link_of(line: bytes) -> Link | None:
    """What a line says of itself."""
    match = _TAIL.search(line, max(0, len(line) - 96))
    return match and Link(int(match[2]), match[3], int(match[1] or 0))


def writer_in(line: bytes) -> str | None:
    """The writer that a line names."""
    match = _WRITER.match(line)
    return match and match[1].decode()


class Authenticator:
    """Checks the MACs of any writer's lines."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._signers: dict[str, Signer] = {}
        self._states: dict[bytes, tuple[Callable[[], hashlib.blake2b], int]] = {}  # with the line before its first

    def writer_of(self, previous: bytes, line: bytes, link: Link) -> str | None:
        """Who wrote a line after the MAC `previous`. None if nobody did."""
        match = _WRITER.match(line)
        if match is None or link.seq <= int(match[2], 16):
            return None
        if (signer := self._signers.get(writer := match[1].decode())) is None:
            signer = self._signers[writer] = Signer(writer_key(self._key, writer))
        return writer if signer.mac(previous, line[:-_MAC_FIELD]) == link.mac else None

    def follow(self, last: Link, lines: list[bytes]) -> Link:
        """The link of the last of the leading lines that follow `last` in turn. It is the same check, made quickly.

        The lines lack their line breaks. The link that it gives has no `mishaps`.
        """
        seq, previous, states, signed = last.seq, last.mac, self._states, 1 - _MAC_FIELD
        start = b"\n"  # how the last line began, up to the end of its writer's name
        for line in lines:
            if not line.startswith(start):
                if (known := states.get(start := line[: line.find(b"-") + 1])) is None:
                    if (match := _WRITER.fullmatch(start)) is None:
                        break
                    key = writer_key(self._key, match[1].decode())
                    known = states[start] = Signer(key).keyed.copy, int(match[2], 16)
                new_state, before_first = known
                if seq < before_first:
                    break
            state = new_state()
            state.update(previous + line[:signed])
            mac = hexlify(state.digest())
            if not line.endswith(b',"seq":%d,"mac":"%b"}' % (seq + 1, mac)):
                break
            seq, previous = seq + 1, mac
        return Link(seq, previous) if seq != last.seq else last


def follows(key: bytes, previous: bytes, line: bytes, link: Link) -> bool:
    return Authenticator(key).writer_of(previous, line, link) is not None
