"""The broker's part in a connection to PostgreSQL: logging in, relaying, and cancelling a sandbox's own queries.

A sandbox never has a server's key for cancelling. It gets one of ours, which only its own table of sessions knows.
"""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from gatekeeper.audit.recorder import Attempt
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.credentials.keyring import Keyring
from gatekeeper.credentials.types.postgres import PostgresCredential
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.postgres import KIND, PostgresCrossing
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.postgres import messages, startup
from gatekeeper.postgres.messages import Message
from gatekeeper.postgres.relay import Relay

_PID_BYTES = 4
_KEY_LENGTHS = range(_PID_BYTES + 4, _PID_BYTES + 257)


class PostgresSessions:
    """One sandbox's sessions. `keyring` gives the current one, which a reload may replace."""

    def __init__(self, pipeline: Pipeline, keyring: Callable[[], Keyring]) -> None:
        self.pipeline = pipeline
        self.keyring = keyring
        self.by_key: dict[bytes, BrokeredPostgres] = {}

    async def serve(self, sock: socket.socket, host: str, port: int) -> None:
        """Serve a socket on which the proxy passes a client's bytes, from its start-up packet on."""
        pipeline, policy = self.pipeline, self.pipeline.policy
        with sock:
            client = await Stream.over(sock, ClientFailed, quotas=pipeline.quotas)
            try:
                if packet := await messages.read_packet(client, _login_deadline()):
                    rules = policy.for_host(host, port)
                    crossing = BrokeredPostgres(
                        KIND, host, port, policy=policy, host_rules=rules, client=client, packet=packet, sessions=self
                    )
                    await pipeline.run(crossing)
            except Refused as refused:
                pipeline.recorder.refused(Attempt(KIND, host, port), refused.verdict)
            except ClientFailed:
                pass
            finally:
                client.close()


class BrokeredPostgres(PostgresCrossing, kw_only=True):
    """A session, or a request to cancel what the session `target` is doing."""

    sessions: PostgresSessions
    target: "BrokeredPostgres | None" = None
    credential: PostgresCredential | None = None
    password: bytes = b""
    server: Stream | None = None
    own_key: bytes = b""
    servers_key: bytes = b""
    began: float | None = None
    has_ended_well: bool = False

    def judge_cancel(self) -> Verdict:
        """The session was allowed, and is ended as soon as it no longer is. So it needs no verdict of its own."""
        target = self.sessions.by_key.get(self.opening.key) if isinstance(self.opening, startup.Cancel) else None
        if target is None or (target.host, target.port) != (self.host, self.port):
            return refusal("the key for cancelling is of no open session of this sandbox", severity="low")
        self.target, self.task = target, None  # it has no login, so a reload could not judge it again
        self.details = {**(target.details or {}), "about": target.record}
        return Verdict("allow", "it cancels a query of an open session", target.verdict.rules)

    async def check(self) -> bytes:
        if self.target is not None:
            return b""
        credential = self.sessions.keyring().credentials.get(self.verdict.credential or "")
        if not (isinstance(credential, PostgresCredential) and self.login):
            raise Refused(refusal("the connection reached the broker, but no rule gives it a credential"))
        if credential.spec.username != self.login.user:
            raise Refused(refusal("the rules were reloaded, and its credential is another", self.retry_advice, "low"))
        self.credential = credential
        return await credential.password()

    async def attach(self) -> None:
        self.password = await self.check()

    async def dial(self) -> None:
        pipeline, self.began = self.sessions.pipeline, time.monotonic()
        cancels_at = None if self.target is None else self.target.address or ""
        dialled = await pipeline.dialer.dial(self, cancels_at=cancels_at)
        self.server = await Stream.over(dialled.socket.into_socket(), UpstreamFailed, quotas=pipeline.quotas)

    async def relay(self) -> bool:
        from gatekeeper.postgres import login  # slow to import

        if (server := self.server) is None:
            return True
        deadline = _login_deadline()
        await login.secure(server, self.sessions.pipeline.pool.roots.context_for(startup.ALPN), self.host, deadline)
        if self.target is not None:
            await self._cancel(server, self.target, deadline)
        elif isinstance(request := self.opening, startup.Startup):
            self.bytes_sent = len(request.packet)
            try:
                greeting = await login.log_in(server, request, self.password, deadline)
            except messages.ServerError as error:
                if error.code == messages.WRONG_PASSWORD and self.credential is not None:
                    self.credential.doubt()
                raise
            self._greet(request, *greeting)
            self.session = Relay(self.client, server, self, self.pay)
            await self.client.writer.flush()
            await self.session.run(self.host_rules.idle_timeout(self.verdict))
        self.has_ended_well = True
        return True

    def close(self) -> None:
        self.sessions.by_key.pop(self.own_key, None)
        if self.began is not None:
            self.seconds = round(time.monotonic() - self.began, 3)
        if self.server is not None and self.has_ended_well:
            self.server.close()
        elif self.server is not None:
            self.server.abort()  # what is still waiting to be sent must not leave

    async def _cancel(self, server: Stream, target: "BrokeredPostgres", deadline: float) -> None:
        packet = startup.Cancel(target.servers_key).packet
        self.bytes_sent = len(packet)
        await messages.send(server, packet)
        with suppress(UpstreamFailed):  # a client takes the close to mean that the server has acted
            await server.reader.wait(deadline)

    def _greet(self, request: startup.Startup, minor: int, greeting: list[Message]) -> None:
        """Tell the client that it has logged in, with a key of ours in place of the server's."""
        is_declined = minor != request.minor or request.extensions
        first = [messages.negotiation(minor, request.extensions)] if is_declined else []
        rest = (self._with_own_key(each) if each.kind == messages.KEY_DATA else each for each in greeting)
        data = b"".join(map(bytes, [*first, messages.AUTHENTICATED, *rest]))
        self.bytes_received = len(data)
        self.client.writer.write(data)

    def _with_own_key(self, message: Message) -> Message:
        """The process id stays, since clients compare it with that of a notification."""
        if self.own_key or len(message.body) not in _KEY_LENGTHS:
            raise UpstreamFailed("the server's key for cancelling is not valid")
        pid, size = message.body[:_PID_BYTES], len(message.body) - _PID_BYTES
        self.servers_key, self.own_key = message.body, pid + secrets.token_bytes(size)
        self.sessions.by_key[self.own_key] = self
        return Message(message.kind, self.own_key)


def _login_deadline() -> float:
    return asyncio.get_running_loop().time() + limits.HANDSHAKE_SECONDS
