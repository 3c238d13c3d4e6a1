"""Logging in to a server, by SCRAM-SHA-256 inside verified TLS and in no other way.

The password never leaves, and the server must prove that it knows it. Nothing of the exchange is given to the caller.
"""

import re
import ssl
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from scramp import ScramClient, ScramException

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.pacing import aside
from gatekeeper.net.stream import Stream
from gatekeeper.postgres import messages, startup
from gatekeeper.postgres.messages import Message, ServerError

_OK, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 10, 11, 12
_OTHER_METHODS = {_OK: "no password", 3: "the password in clear", 5: "an MD5 hash of the password"}
_PLAIN, _BOUND = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
_USER = "gatekeeper"  # the server ignores SCRAM's name, and takes the start-up packet's
_RESPONSE = b"p"
_ITERATIONS = range(4096, limits.SCRAM_ITERATIONS + 1)  # RFC 7677 asks for no fewer
_GREETING = (messages.PARAMETER, messages.NOTICE, messages.KEY_DATA, messages.READY)


class Greeting(NamedTuple):
    """What a server says to a client that has logged in, up to its ReadyForQuery."""

    minor: int  # the version of the protocol that it speaks
    messages: list[Message]


async def secure(server: Stream, context: ssl.SSLContext, host: str, deadline: float) -> None:
    """Start TLS. What the server says before it is verified is neither believed nor shown."""
    await messages.send(server, startup.SSL_REQUEST)
    if await messages.read(server, 1, deadline) != b"S":
        raise UpstreamFailed("the server does not offer TLS, without which gatekeeper does not log in")
    await server.start_tls(context, host)


async def log_in(server: Stream, request: startup.Startup, password: bytes, deadline: float) -> Greeting:
    """Open a session on a connection that is `secure`. Raises UpstreamFailed."""
    await messages.send(server, request.packet)
    minor, first = min(request.minor, startup.NEWEST_MINOR), await messages.read_message(server, deadline)
    if first.kind == messages.NEGOTIATION:
        minor, first = min(minor, int.from_bytes(first.body[2:4])), await messages.read_message(server, deadline)
    try:
        await _authenticate(server, _offered(first), password, deadline)
    except (ScramException, ValueError):  # its text could quote the exchange
        raise UpstreamFailed("the server's part of SCRAM is not valid, so it may not know the password") from None
    return Greeting(minor, await _greeting(server, deadline))


async def _authenticate(server: Stream, offered: list[str], password: bytes, deadline: float) -> None:
    scram = _client(server, offered, password)
    first = scram.get_client_first().encode()
    initial = scram.mechanism_name.encode() + b"\0" + len(first).to_bytes(4) + first
    await messages.send(server, bytes(Message(_RESPONSE, initial)))
    challenge = await _step(server, _SASL_CONTINUE, deadline)
    for count in map(int, re.findall(r",i=([0-9]+)", challenge)):
        if count not in _ITERATIONS:  # a role can choose the number, along with a new password
            bound = f"fewer than {_ITERATIONS[0]}" if count < _ITERATIONS[0] else f"more than {_ITERATIONS[-1]}"
            raise UpstreamFailed(f"the server asks for {bound} iterations of SCRAM")
    scram.set_server_first(challenge)
    # As a large input is judged: on a thread, and one at a time for each sandbox.
    proof = await server.quotas.computations.run(partial(aside, scram.get_client_final), limits.SMALL_INPUT_BYTES)
    await messages.send(server, bytes(Message(_RESPONSE, proof.encode())))
    scram.set_server_final(await _step(server, _SASL_FINAL, deadline))
    await _step(server, _OK, deadline)


def _client(server: Stream, offered: list[str], password: bytes) -> ScramClient:
    """A client that binds the exchange to the server's certificate, unless the server or the certificate cannot."""
    binding = "tls-server-end-point", server.reader.tls and server.reader.tls.session
    try:
        scram = ScramClient(offered, _USER, "", binding)
    except ScramException:
        scram = ScramClient(offered, _USER, "")
    scram.password = password  # PostgreSQL takes a password that SASLprep refuses as it is
    with suppress(ScramException, UnicodeDecodeError):
        scram.password = bytes(ScramClient([_PLAIN], _USER, password.decode()).password) or password
    return scram


def _offered(message: Message) -> list[str]:
    method, names = _authentication(message)
    offered = [name for name in (_PLAIN, _BOUND) if method == _SASL and name.encode() in names.split(b"\0")]
    if not offered:
        wanted = _OTHER_METHODS.get(method, "another kind of login")
        raise UpstreamFailed(f"the server asks for {wanted}, and gatekeeper logs in only by scram-sha-256")
    return offered


async def _step(server: Stream, expected: int, deadline: float) -> str:
    step, data = _authentication(await messages.read_message(server, deadline))
    if step != expected:
        raise UpstreamFailed("the server left out a step of SCRAM, so it may not know the password")
    return data.decode()


def _authentication(message: Message) -> tuple[int, bytes]:
    if message.kind == messages.ERROR:
        raise ServerError(message)
    if message.kind != messages.AUTHENTICATION or len(message.body) < 4:
        raise UpstreamFailed("the server broke off the authentication with another message")
    return int.from_bytes(message.body[:4]), message.body[4:]


async def _greeting(server: Stream, deadline: float) -> list[Message]:
    greeting, size = list[Message](), 0
    while not greeting or greeting[-1].kind != messages.READY:
        message = await messages.read_message(server, deadline)
        if message.kind == messages.ERROR:
            raise ServerError(message)
        size += len(bytes(message))
        if message.kind not in _GREETING or size > limits.POSTGRES_LOGIN_BYTES:
            raise UpstreamFailed("the server sent too much after the authentication, or a message out of place")
        greeting.append(message)
    return greeting
