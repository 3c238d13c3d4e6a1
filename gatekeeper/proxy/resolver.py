"""A sandbox's resolver, over UDP and TCP. Every answer is made up here; nothing is forwarded."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from gatekeeper import limits
from gatekeeper.errors import GatekeeperError
from gatekeeper.lanes.fairness import Effort, Pace
from gatekeeper.lanes.stream import ClientFailed, Stream
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.names import BadName
from gatekeeper.proxy import dns
from gatekeeper.proxy.pool import Pool
from gatekeeper.records.recorder import Crossing, Recorder
from gatekeeper.tasks import Tasks

_PKTINFO_SPACE = socket.CMSG_SPACE(12)
_BATCH = 64  # then other sandboxes have their turn
_CACHED_REPLIES = 256
_CACHED_QUERY_BYTES = 320


class Resolver:
    def __init__(self, udp: socket.socket, judge: Judge, recorder: Recorder, pool: Pool, effort: Effort) -> None:
        self._udp = udp
        self._judge = judge
        self._recorder = recorder
        self._pool = pool
        self._effort = effort
        self._replies: dict[bytes, bytes] = {}  # to allowed queries; both without their id
        self._tasks = Tasks()
        self._pace = Pace()
        self._pause: asyncio.TimerHandle | None = None
        asyncio.get_running_loop().add_reader(udp.fileno(), self._receive)

    def forget(self) -> None:
        self._replies.clear()

    async def close(self) -> None:
        self._receive()
        if self._pause is not None:
            self._pause.cancel()
        asyncio.get_running_loop().remove_reader(self._udp.fileno())
        await self._tasks.stop(limits.DRAIN_SECONDS)
        self._udp.close()

    async def serve_tcp(self, sock: socket.socket) -> None:
        stream = await Stream.over(sock, ClientFailed)
        clock, data = asyncio.get_running_loop().time, b""
        try:
            while await stream.wait(clock() + limits.HANDSHAKE_SECONDS):
                data += stream.take()
                while len(data) >= 2 and len(data) >= (end := 2 + int.from_bytes(data[:2])):
                    query, data = data[2:end], data[end:]
                    reply = await self._answer(query[: limits.DNS_QUERY_BYTES])
                    if reply is None:
                        return
                    stream.write(len(reply).to_bytes(2) + reply)
                    await stream.flush()
                    await asyncio.sleep(self._delay(1))
        except ClientFailed:
            return
        finally:
            stream.close()

    def _delay(self, queries: int) -> float:
        return self._pace.delay(self._judge.policy.config.limits.queries_per_second, queries)

    def _receive(self) -> None:
        """Past the sandbox's rate, its queries wait in the kernel, which drops what does not fit."""
        if delay := self._delay(self._take_some()):
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._udp.fileno())
            if self._pause is not None:
                self._pause.cancel()
            self._pause = loop.call_later(delay, loop.add_reader, self._udp.fileno(), self._receive)

    def _take_some(self) -> int:
        most = min(_BATCH, self._judge.policy.config.limits.queries_per_second)
        for taken in range(most):
            try:
                packet, ancillary, _, client = self._udp.recvmsg(limits.DNS_QUERY_BYTES, _PKTINFO_SPACE)
            except OSError:
                return taken
            asked_at = ancillary[0][2][8:12] if ancillary else bytes(4)
            if cached := self._replies.get(packet[2:]):
                self._send(packet[:2] + cached, asked_at, client)
            elif len(self._tasks) < limits.PENDING_QUERIES:
                self._tasks.start(self._answer_datagram(packet, asked_at, client))
        return most

    async def _answer_datagram(self, packet: bytes, asked_at: bytes, client: Any) -> None:
        if reply := await self._answer(packet):
            self._send(reply, asked_at, client)

    def _send(self, reply: bytes, source: bytes, client: Any) -> None:
        """From the address that was asked, or the client would ignore it."""
        with suppress(OSError):
            self._udp.sendmsg(
                [reply], [(socket.IPPROTO_IP, socket.IP_PKTINFO, bytes(4) + source + bytes(4))], 0, client
            )

    async def _answer(self, packet: bytes) -> bytes | None:
        question = await self._effort.do(self._read, packet)
        if not isinstance(question, tuple):
            return question
        query, name = question
        try:
            reply = self._effort.do_now(query.answer, await self._address_of(name))
        except Refused as refused:
            return self._effort.do_now(self._refuse, query, name, refused.verdict)
        except GatekeeperError as error:
            self._recorder.failed(Crossing("dns", name, 53, error=str(error)))
            return query.server_failure()
        if len(self._replies) >= _CACHED_REPLIES:
            self._replies.clear()
        if len(packet) <= _CACHED_QUERY_BYTES:
            self._replies[packet[2:]] = reply[2:]
        return reply

    def _read(self, packet: bytes) -> tuple[dns.Query, str] | bytes | None:
        """The query and its name, or else the reply to a malformed one."""
        try:
            query = dns.Query(packet)
        except dns.BadQuery as error:
            self._recorder.refused(Crossing("dns", "", 53), refusal(f"a packet to port 53 was refused: {error}"))
            return error.reply
        try:
            return query, query.name()
        except BadName as error:
            self._recorder.refused(Crossing("dns", query.shown_name, 53), refusal(f"the name is malformed: {error}"))
            return query.no_such_name()

    def _refuse(self, query: dns.Query, name: str, verdict: Verdict) -> bytes:
        self._recorder.refused(Crossing("dns", name, 53), dns.graded(verdict, name, self._judge))
        return query.no_such_name()

    async def _address_of(self, name: str) -> str:
        if name.rpartition(".")[2] == "localhost":  # RFC 6761
            return "127.0.0.1"
        if dns.is_reverse(name):
            raise Refused(refusal("reverse look-ups are not answered", severity="low"))
        return await self._pool.address_of(name)
