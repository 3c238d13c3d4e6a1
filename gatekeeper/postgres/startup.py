"""The packet with which a client opens a connection. No I/O.

The server never gets the client's own bytes. It gets `Startup.packet`, which is written from what was judged.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gatekeeper.core import limits
from gatekeeper.core.text import clipped
from gatekeeper.policy.logins import Login, name_problem
from gatekeeper.policy.model import Refused, refusal

SSL_REQUEST = bytes.fromhex("00000008 04d2162f")
GSS_REQUEST = bytes.fromhex("00000008 04d21630")
ALPN = "postgresql"
NEWEST_MINOR = 2  # of protocol 3. A later one could change the messages of a login.

_CANCEL = bytes.fromhex("04d2162e")
_MAJOR = 3
_KEY_BYTES = range(4, 257)
_EXTENSION = b"_pq_."
# The server reads these itself, in lower case only. Every other parameter is a setting, in any case.
_RESERVED = (b"user", b"database", b"options", b"replication")
_CHANGES_ROLE = (b"role", b"session_authorization")
_FALSE = (b"false", b"off", b"no", b"0")
_NAME = re.compile(rb"[\w.$-]+")
_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.DOTALL)
_ESCAPED = re.compile(rb"\\(.)", re.DOTALL)
_TO_ESCAPE = re.compile(rb"[\s\\\x85\xa0]")  # the last two are spaces in some of a server's locales

type Pairs = tuple[tuple[bytes, bytes], ...]


class Startup(NamedTuple):
    """A request for a session. `options` are the settings in the parameter of that name."""

    login: Login
    minor: int = 0
    settings: Pairs = ()
    options: Pairs = ()
    extensions: tuple[bytes, ...] = ()  # of the protocol, which are all declined

    @property
    def packet(self) -> bytes:
        pairs = [(b"user", self.login.user.encode()), (b"database", self.login.database.encode()), *self.settings]
        if self.options:
            words = (_TO_ESCAPE.sub(rb"\\\g<0>", b"=".join(setting)) for setting in self.options)
            pairs.append((b"options", b" ".join(b"-c " + word for word in words)))
        parameters = b"".join(b"%b\0%b\0" % pair for pair in pairs)
        return _with_length(version(self.minor) + parameters + b"\0")


class Cancel(NamedTuple):
    """A request to cancel what a session is doing. `key` is its process id, and then its secret."""

    key: bytes

    @property
    def packet(self) -> bytes:
        return _with_length(_CANCEL + self.key)


def version(minor: int) -> bytes:
    """A client's minor version as the protocol writes it, or else the newest that is spoken here."""
    return _MAJOR.to_bytes(2) + min(minor, NEWEST_MINOR).to_bytes(2)


def is_opening(first: bytes) -> bool:
    """Whether a connection's first bytes are those of a PostgreSQL client that wants a session."""
    is_startup = first[4:6] == _MAJOR.to_bytes(2) and int.from_bytes(first[:4]) == len(first) and b"user\0" in first
    return is_startup or first in (SSL_REQUEST, GSS_REQUEST)


def length_of(start: bytes) -> int:
    """A packet's length, from its first four bytes. Raises Refused."""
    length = int.from_bytes(start[:4])
    if not len(SSL_REQUEST) <= length <= limits.POSTGRES_STARTUP_BYTES:
        raise _malformed(f"it is not PostgreSQL's, or is longer than {limits.POSTGRES_STARTUP_BYTES} bytes")
    return length


def parse(packet: bytes) -> Startup | Cancel:
    """Read a whole packet. Raises Refused, also if it asks for another role or for replication."""
    if length_of(packet) != len(packet):
        raise _malformed("it is not as long as it says")
    if packet[4:8] == _CANCEL:
        if len(packet) - 12 not in _KEY_BYTES:
            raise _malformed("a key for cancelling has from 4 to 256 bytes")
        return Cancel(packet[8:])
    if int.from_bytes(packet[4:6]) != _MAJOR:
        raise _malformed("it is not in version 3 of PostgreSQL's protocol")
    reserved: dict[bytes, bytes] = {}
    settings, extensions = [], []
    for name, value in _parameters(packet[8:]):
        if name.startswith(_EXTENSION):
            extensions.append(name)
        elif name.lower() not in _RESERVED:
            settings.append(_setting(name, value))
        elif name in reserved or name not in _RESERVED:
            raise _malformed(f"`{name.lower().decode()}` must be given once, and in lower case")
        else:
            reserved[name] = value
    if reserved.get(b"replication", b"off").lower() not in _FALSE:
        raise Refused(refusal("the client asks for replication", "Connect without `replication`."))
    user = _name("user", reserved.get(b"user", b""))
    login = Login(_name("database", reserved.get(b"database") or reserved[b"user"]), user)
    options = tuple(_options(reserved.get(b"options", b"")))
    return Startup(login, int.from_bytes(packet[6:8]), tuple(settings), options, tuple(extensions))


def _parameters(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    *strings, last, rest = data.split(b"\0") if b"\0" in data else (data, b"?")
    if last or rest or len(strings) % 2 or not all(map(_NAME.fullmatch, strings[::2])):
        raise _malformed("its parameters are not pairs of a name and a value")
    return zip(strings[::2], strings[1::2], strict=True)


def _name(parameter: str, value: bytes) -> str:
    name = value.decode(errors="surrogateescape")
    if problem := name_problem(name):
        raise _malformed(f"its `{parameter}` {problem}")
    return name


def _setting(name: bytes, value: bytes) -> tuple[bytes, bytes]:
    if (folded := name.lower().replace(b"-", b"_")) in (*_CHANGES_ROLE, *_RESERVED):
        advice = "Name the role as the user, and leave that setting out."
        raise Refused(refusal(f"the client sets `{folded.decode()}` as it connects", advice))
    return name, value


def _options(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The settings in `options`, which the server takes for a command line. Its other switches are refused."""
    words = (_ESCAPED.sub(rb"\1", word) for word in _WORD.findall(text))
    for word in words:
        setting = next(words, b"") if word == b"-c" else word[2:] if word.startswith((b"-c", b"--")) else b""
        name, equals, value = setting.partition(b"=")
        if not (equals and _NAME.fullmatch(name)):
            shown = clipped(word.partition(b"=")[0].decode(errors="replace"), 40)
            raise Refused(refusal(f"`options` has '{shown}', which is no setting", "Write each as -c NAME=VALUE."))
        yield _setting(name, value)


def _with_length(body: bytes) -> bytes:
    return (len(body) + 4).to_bytes(4) + body


def _malformed(cause: str) -> Refused:
    return Refused(refusal(f"the start-up packet cannot be judged: {cause}"))
