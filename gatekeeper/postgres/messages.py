"""The messages of a login, and reading them from a stream."""

import re
from typing import NamedTuple

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.text import clipped, printable
from gatekeeper.net.stream import Stream
from gatekeeper.postgres import startup

AUTHENTICATION, ERROR, KEY_DATA, NEGOTIATION, NOTICE, PARAMETER, READY = b"R", b"E", b"K", b"v", b"N", b"S", b"Z"

# SQLSTATEs. Not 28000 for a refusal: asyncpg answers that by connecting again without TLS.
INSUFFICIENT_PRIVILEGE = "42501"
CONNECTION_FAILURE = "08006"
CANNOT_CONNECT_NOW = "57P03"
WRONG_PASSWORD = "28P01"


class Message(NamedTuple):
    """A message after the start-up packet."""

    kind: bytes
    body: bytes

    def __bytes__(self) -> bytes:
        return self.kind + (len(self.body) + 4).to_bytes(4) + self.body


AUTHENTICATED = Message(AUTHENTICATION, bytes(4))


class ServerError(UpstreamFailed):
    """The server refused a login. `code` is its SQLSTATE."""

    def __init__(self, error: Message) -> None:
        fields = {field[:1]: field[1:].decode(errors="replace") for field in error.body.split(b"\0")}
        super().__init__(f"the server refused the login: {clipped(fields.get(b'M', 'it gave no reason'), 500)}")
        code = fields.get(b"C", "")
        self.code = code if re.fullmatch(r"[0-9A-Z]{5}", code) else CONNECTION_FAILURE


def fatal(code: str, text: str) -> Message:
    """An error that ends the connection. Any advice is in its text, since many clients print no hint."""
    fields = ("SFATAL", "VFATAL", f"C{code}", f"Mgatekeeper: {printable(text)}")
    return Message(ERROR, "".join(f"{field}\0" for field in fields).encode() + b"\0")


def negotiation(minor: int, declined: tuple[bytes, ...]) -> Message:
    names = b"".join(name + b"\0" for name in declined)
    return Message(NEGOTIATION, startup.version(minor) + len(declined).to_bytes(4) + names)


async def peek(stream: Stream, size: int, deadline: float) -> bytes:
    """The next bytes, which stay in the stream. There are fewer only if it ends."""
    reader = stream.reader
    data = reader.take()
    while len(data) < size and await reader.wait(deadline):
        data += reader.take()
    reader.put_back(data)
    return data[:size]


async def read(stream: Stream, size: int, deadline: float) -> bytes:
    if len(await peek(stream, size, deadline)) < size:
        raise stream.fault("the connection was closed during the login")
    data = stream.reader.take()
    stream.reader.put_back(data[size:])
    return data[:size]


async def read_packet(client: Stream, deadline: float) -> bytes | None:
    """A packet of those that open a connection, or None if the client leaves without one. Raises Refused."""
    if len(start := await peek(client, 4, deadline)) < 4:
        return None
    return await read(client, startup.length_of(start), deadline)


async def read_message(server: Stream, deadline: float) -> Message:
    head = await read(server, 5, deadline)
    if not 4 <= (length := int.from_bytes(head[1:])) <= limits.POSTGRES_LOGIN_BYTES:
        raise UpstreamFailed("the server sent a message that is too long, or is not PostgreSQL's")
    return Message(head[:1], await read(server, length - 4, deadline))


async def send(stream: Stream, data: bytes) -> None:
    stream.writer.write(data)
    await stream.writer.flush()
