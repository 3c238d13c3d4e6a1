"""Choosing the lane for a connection from a sandbox: a tunnel, plain HTTP, HTTP inside TLS, or PostgreSQL."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from gatekeeper.audit.recorder import Attempt
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed
from gatekeeper.core.tasks import next_turn, until_readable
from gatekeeper.core.text import clipped
from gatekeeper.daemon.proxy import postgres
from gatekeeper.daemon.proxy.leaves import LeafCache
from gatekeeper.daemon.proxy.unused import UnusedConnections
from gatekeeper.http import replies
from gatekeeper.http.agreement import check_server_name
from gatekeeper.http.exchange import Exchange, Origin
from gatekeeper.http.http1 import heads
from gatekeeper.http.http1.server import Http1Server
from gatekeeper.http.http2.connection import PREFACE
from gatekeeper.http.http2.server import Http2Server
from gatekeeper.net import client_hello
from gatekeeper.net.fairness import cancel_at_next_wait, input_timeout
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.connection import ConnectionCrossing
from gatekeeper.pipeline.crossing import ABANDONED
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.policy.model import Refused, Scheme, Severity, Verdict, refusal
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.policy.rules.rule import WEB_PORTS
from gatekeeper.postgres import startup

LEFT_EARLY = refusal(f"{ABANDONED}, before any request", severity="low")
_DISTRUSTS = "as one does that rejects gatekeeper's certificate"
_NOTHING_IN_COMMON = ("unsupported protocol", "no shared", "no suitable")  # OpenSSL's words
_TRUST = "Or have the client trust the CA in $SSL_CERT_FILE."

type Serve = Callable[[], Awaitable[None]]


class _HungUp(Refused):
    """The client left without a request or an alert."""


async def receive(sock: socket.socket, deadline: float) -> bytes | None:
    """Read from a bare socket. Gives nothing at the end of the stream, and None at the deadline.

    Bytes that have arrived are given even to a task that is cancelled, so that they are judged.
    """
    while (data := _receive_now(sock)) is None:
        try:
            async with input_timeout(deadline - asyncio.get_running_loop().time()):
                await until_readable(sock.fileno())
        except TimeoutError:
            return None
        except asyncio.CancelledError:
            if not (data := _receive_now(sock)):
                raise
            await next_turn()
            cancel_at_next_wait()
            break
    return data


def _receive_now(sock: socket.socket) -> bytes | None:
    try:
        return sock.recv(65536)
    except BlockingIOError:
        return None
    except OSError:
        return b""


class Connection:
    """One connection from a sandbox, whose destination is in `crossing`."""

    def __init__(
        self, crossing: ConnectionCrossing, pipeline: Pipeline, leaves: LeafCache, unused: UnusedConnections
    ) -> None:
        self._crossing = crossing
        self._pipeline = pipeline
        self._leaves = leaves
        self._unused = unused
        self._host, self._port = crossing.host_rules.host, crossing.host_rules.port
        task = asyncio.current_task()  # a cut cancels those that were accepted before it
        rules = crossing.rules_before_cut() if task and task.cancelling() else crossing.host_rules
        self._barred = None if self._host == INTERNAL_NAME else rules.barred or crossing.host_rules.barred

    async def serve(self) -> None:
        """Choose its lane, and serve it there. Unless it is refused or tunnelled, only its requests have records."""
        serve = None
        async with self._pipeline.finishing(self._crossing):
            serve = await self._choose_lane()
        if serve is not None:
            await serve()

    async def _choose_lane(self) -> Serve | None:
        crossing, barred = self._crossing, self._barred
        if not crossing.host_rules.barred and crossing.host_rules.is_raw(time.time()):
            return partial(self._tunnel, crossing.first)
        if crossing.host_rules.is_postgres and not barred:
            return await self._open_postgres()
        crossing.record_if_abandoned(barred)
        deadline = asyncio.get_running_loop().time() + (limits.BARRED_WAIT_SECONDS if barred else self._patience())
        first = crossing.first or await receive(crossing.client, deadline)
        while first and first != PREFACE and PREFACE.startswith(first):
            if not (more := await receive(crossing.client, deadline)):
                break
            first += more
        if first and first[0] == client_hello.HANDSHAKE_RECORD:
            crossing.kind = "tls"
            crossing.record_if_abandoned(barred or LEFT_EARLY)
            return await self._choose_tls_lane(first)
        if first and startup.is_opening(first):
            refused = Refused(barred or crossing.host_rules.without_postgres())
            crossing.record_if_abandoned(refused.verdict)
            await postgres.turn_away(await self._stream(first), refused)
            raise refused
        if barred and not (first and (first.startswith(PREFACE) or heads.could_begin_request(first))):
            raise Refused(barred)
        if first is None:
            advice = "If the server speaks first, the rule needs `protocol: tcp`."
            raise Refused(refusal("the client sent nothing", advice, "low"))
        return partial(self._serve_http, await self._stream(first), "http", first) if first else None

    async def _open_postgres(self) -> Serve | None:
        connection = self._crossing
        connection.kind = "postgres"
        connection.record_if_abandoned(LEFT_EARLY)
        crossing = await postgres.Opening(connection, await self._stream(connection.first), self._leaves).crossing()
        return None if crossing is None else partial(self._pipeline.run, crossing)

    async def _choose_tls_lane(self, first: bytes) -> Serve | None:
        if self._host == INTERNAL_NAME:
            raise Refused(refusal(f"{INTERNAL_NAME} speaks plain HTTP", f"Use http://{INTERNAL_NAME}/.", "low"))
        if barred := self._barred or self._crossing.current_rules().barred:
            raise Refused(barred)
        reader, deadline = client_hello.HelloReader(), asyncio.get_running_loop().time() + limits.HANDSHAKE_SECONDS
        try:
            data: bytes | None = first
            while data and (hello := reader.feed(data)) is None:
                data = await receive(self._crossing.client, deadline)
            if not data or hello is None:
                raise client_hello.BadHello("it was never finished")
        except client_hello.BadHello as error:
            raise Refused(refusal(f"the TLS ClientHello cannot be judged: {error}")) from None
        name = check_server_name(hello.server_name, self._host, self._pipeline.policy.search)
        if self._crossing.current_rules().is_passed_through(time.time()):
            return partial(self._tunnel, bytes(reader.received))
        return await self._terminate(name, hello.protocols, bytes(reader.received))

    async def _terminate(self, name: str, offered: tuple[bytes, ...], received: bytes) -> Serve | None:
        speaks_http1 = not offered or b"http/1.1" in offered or b"http/1.0" in offered
        http2 = b"h2" in offered and (self._crossing.current_rules().prefers_http2 or not speaks_http1)
        if not (http2 or speaks_http1):
            wanted = b", ".join(offered[:4]).decode("latin-1")
            raise Refused(self._unfit(f"the client offers only {clipped(wanted, 200)}, which is not HTTP"))
        origin, sandbox = Origin("https", self._host, self._port), self._pipeline.policy.sandbox.id
        with self._unused.holding(origin) as spare:
            protocol, short_name = "h2" if http2 else "http/1.1", None if name == self._host else name
            context = await self._leaves.context(sandbox, self._host, self._port, protocol, short_name)
            stream = await self._stream(received)
            try:
                await self._shake_hands(stream, context)
                first = await self._first_line(stream, claims_http=bool(offered))
            except Refused as refused:
                stream.close()
                if isinstance(refused, _HungUp) and await self._unused.is_spare(origin, spare):
                    return None
                raise
            except BaseException:
                stream.abort()
                raise
        if not first:
            stream.close()
            return None
        self._unused.note_use(origin)
        return partial(self._serve_http, stream, "https", first)

    async def _shake_hands(self, stream: Stream, context: ssl.SSLContext) -> None:
        """Complete the TLS handshake, or raise Refused with the likely cause."""
        try:
            await stream.start_tls(context)
        except ClientFailed as error:
            if any(words in str(error) for words in _NOTHING_IN_COMMON):
                raise Refused(self._unfit(f"gatekeeper cannot speak the client's TLS ({error})")) from None
            problem = f"the client gave up the TLS handshake ({error}), {_DISTRUSTS}"
            if "alert" in str(error):
                raise Refused(self._unfit(problem, "high", _TRUST)) from None
            raise _HungUp(self._unfit(problem, "low", _TRUST)) from None

    async def _first_line(self, stream: Stream, *, claims_http: bool) -> bytes:
        """The start of what is inside the TLS, which stays in the stream. Raises Refused unless it may be HTTP.

        It is empty if a client that named HTTP in its handshake kept the connection for a while and never used it.
        """
        clock, reader, first = asyncio.get_running_loop().time, stream.reader, stream.reader.take()
        began, patience = clock(), limits.KEEP_ALIVE_SECONDS if claims_http else self._patience()
        try:
            while heads.is_undecided(first) and await reader.wait(began + patience):
                first += reader.take()
                patience = min(patience, clock() - began + limits.HEAD_SECONDS)
        except ClientFailed as error:
            if error.timed_out and not (first or claims_http):
                problem = "the client sent nothing inside TLS, as one does that waits for the server to speak first"
                raise Refused(self._unfit(f"{problem}, which is not HTTP", "low")) from None
        except asyncio.CancelledError:
            reader.stop()
            if not (first := first + reader.take()):
                raise
            cancel_at_next_wait()  # the HTTP server then records its requests, and sends none
        if not first and claims_http and clock() - began > limits.SERVER_FIRST_SECONDS:
            return b""
        if not first:
            banner = "" if claims_http else ", or that waits for the server to speak first, which is not HTTP"
            problem = f"the client hung up after the TLS handshake without a request, {_DISTRUSTS}{banner}"
            raise _HungUp(self._unfit(problem, "low", _TRUST))
        if not heads.may_be_http(first):
            verdict = self._unfit("what the client sent inside TLS is not HTTP")
            stream.writer.write(heads.last_response_bytes(*replies.refusal_response(verdict, None, 400)))
            with suppress(ClientFailed):
                stream.writer.send()
            raise Refused(verdict)
        reader.put_back(first)
        return first

    def _unfit(self, problem: str, severity: Severity = "high", next_step: str | None = None) -> Verdict:
        """The refusal of a client that cannot work while its TLS is opened."""
        return refusal(self._crossing.current_rules().with_passthrough_advice(problem), next_step, severity)

    def _patience(self) -> float:
        """How long a client that may be waiting for the server's banner is given to speak."""
        return limits.HANDSHAKE_SECONDS if self._port in WEB_PORTS else limits.SERVER_FIRST_SECONDS

    async def _stream(self, first: bytes) -> Stream:
        self._crossing.can_answer = False
        return await Stream.over(self._crossing.client, ClientFailed, first, self._pipeline.quotas)

    async def _tunnel(self, first: bytes) -> None:
        crossing = self._crossing
        crossing.first, crossing.ruling, crossing.owes_record = first, None, True
        await self._pipeline.run(crossing)

    async def _serve_http(self, stream: Stream, scheme: Scheme, first: bytes) -> None:
        """Serve requests, each of which is a crossing of its own."""
        origin, unused, pipeline = Origin(scheme, self._host, self._port), self._unused, self._pipeline
        on_malformed = partial(pipeline.recorder.refused, Attempt("http", self._host, self._port))

        def handle(exchange: Exchange) -> Awaitable[None]:
            if unused:
                unused.note_use(origin)
            return pipeline.handle(origin, exchange)

        if first.startswith(PREFACE):
            await Http2Server(stream, scheme, handle, on_malformed).serve()
        else:
            await Http1Server(stream, handle, on_malformed).serve()
