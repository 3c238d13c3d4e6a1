"""The proxy's part in a connection to PostgreSQL: it ends the client's TLS, and hands what is inside to the broker."""

import asyncio
import math
import socket
from contextlib import suppress
from typing import TypeGuard

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, PeerFailed, UpstreamFailed
from gatekeeper.daemon.proxy.leaves import LeafCache
from gatekeeper.http.agreement import check_server_name
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import OpenPostgres
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.files import socket_pair
from gatekeeper.net import client_hello
from gatekeeper.net.quotas import Quotas
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.connection import ConnectionCrossing
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.postgres import KIND, PostgresCrossing, answer
from gatekeeper.policy.host_rules import ONLY_POSTGRES
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.postgres import messages, startup
from gatekeeper.postgres.relay import Relay

_TRUST = "Have it trust the CA in $SSL_CERT_FILE, as with sslrootcert."


class Opening:
    """A client's connection, until it has sent its start-up packet."""

    def __init__(self, connection: ConnectionCrossing, client: Stream, leaves: LeafCache) -> None:
        self._connection = connection
        self._client = client
        self._leaves = leaves
        self._deadline = asyncio.get_running_loop().time() + limits.HANDSHAKE_SECONDS

    async def crossing(self) -> PostgresCrossing | None:
        """The crossing that the client asks for, or None if it only looked whether the port is open."""
        connection, client = self._connection, self._client
        try:
            packet = await self._packet()
        except BaseException as error:
            if isinstance(error, Exception):
                answer(client, error)
            client.close()
            raise
        if packet is None:
            client.close()
            return None
        where = KIND, connection.host, connection.port
        return PostgresCrossing(
            *where, policy=connection.policy, host_rules=connection.host_rules, client=client, packet=packet
        )

    async def _packet(self) -> bytes | None:
        client, deadline = self._client, self._deadline
        if await messages.peek(client, 1, deadline) == bytes([client_hello.HANDSHAKE_RECORD]):
            await self._start_tls(is_direct=True)
            return await messages.read_packet(client, deadline)
        packet = await messages.read_packet(client, deadline)
        if packet == startup.GSS_REQUEST:
            await messages.send(client, b"N")
            packet = await messages.read_packet(client, deadline)
        if packet != startup.SSL_REQUEST:
            return packet
        await messages.send(client, b"S")
        if not await messages.peek(client, 1, deadline):
            return None
        await self._start_tls(is_direct=False)
        return await messages.read_packet(client, deadline)

    async def _start_tls(self, *, is_direct: bool) -> None:
        """Shake hands. Many clients name no server, and none need to: the address says which they meant."""
        policy, rules, hello = self._connection.policy, self._connection.host_rules, await self._hello()
        if is_direct and startup.ALPN.encode() not in hello.protocols:
            raise Refused(ONLY_POSTGRES)
        name = check_server_name(hello.server_name or rules.host, rules.host, policy.search)
        short_name = None if name == rules.host else name
        context = await self._leaves.context(policy.sandbox.id, rules.host, rules.port, startup.ALPN, short_name)
        try:
            await self._client.start_tls(context)
        except ClientFailed as error:
            raise Refused(refusal(f"the client gave up the TLS handshake ({error})", _TRUST)) from None

    async def _hello(self) -> client_hello.Hello:
        """The ClientHello, which stays in the stream."""
        reader, hello = self._client.reader, client_hello.HelloReader()
        try:
            while await reader.wait(self._deadline):
                if found := hello.feed(reader.take()):
                    reader.put_back(bytes(hello.received))
                    return found
            raise client_hello.BadHello("it was never finished")
        except client_hello.BadHello as error:
            raise Refused(refusal(f"the TLS ClientHello cannot be judged: {error}")) from None


async def turn_away(client: Stream, refused: Refused) -> None:
    """Tell a client why no rule lets it log in here. Such a host gets no certificate, so TLS is declined."""
    deadline = asyncio.get_running_loop().time() + limits.SERVER_FIRST_SECONDS
    try:
        with suppress(ClientFailed, Refused):
            for request in (startup.GSS_REQUEST, startup.SSL_REQUEST):
                if await messages.peek(client, len(request), deadline) == request:
                    await messages.read(client, len(request), deadline)
                    await messages.send(client, b"N")
            if await messages.read_packet(client, deadline):
                answer(client, refused)
    finally:
        client.close()


class PostgresBroker:
    """Hands one sandbox's connections to the broker, which judges them afresh and does the asking and the recording."""

    def __init__(self, broker: Peer, quotas: Quotas) -> None:
        self._broker = broker
        self._quotas = quotas

    def takes(self, crossing: Crossing) -> TypeGuard[PostgresCrossing]:
        return isinstance(crossing, PostgresCrossing)

    async def serve(self, crossing: PostgresCrossing) -> None:
        crossing.task = None  # the broker ends it if the rules turn against it
        lane = await self._open(crossing)
        try:
            lane.writer.write(crossing.packet)
            lane.writer.send()
            crossing.owes_record = False
            with suppress(PeerFailed):
                await Relay(crossing.client, lane, crossing).run(math.inf)  # the timeouts are the broker's
        finally:
            lane.close()

    async def _open(self, crossing: PostgresCrossing) -> Stream:
        near, far = socket_pair(socket.SOCK_STREAM)
        rules = crossing.host_rules
        await self._broker.call(OpenPostgres(crossing.policy.sandbox.id, rules.host, rules.port, far), Done)
        far.close()  # or the broker's close would not be seen
        return await Stream.over(near.into_socket(), UpstreamFailed, quotas=self._quotas)
