"""A sandbox's resolver, over UDP and TCP. No query is forwarded.

Every address is made up. Control fetches SRV and TXT records, and only for the names that rules spell out.
"""

import asyncio
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from cachetools import FIFOCache

from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, GatekeeperError
from gatekeeper.core.tasks import Tasks, next_turn
from gatekeeper.daemon.proxy import dns
from gatekeeper.daemon.proxy.pool import AddressPool
from gatekeeper.daemon.proxy.searches import Searches, Step
from gatekeeper.http.replies import LEFT_UNREAD
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import FindRecords, FoundRecords
from gatekeeper.net.fairness import uninterrupted
from gatekeeper.net.quotas import Quotas, RateLimiter
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.control_calls import LimitedCalls
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.names import BadName
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_PKTINFO_SPACE = socket.CMSG_SPACE(12)
_BATCH = 64  # then other sandboxes have their turn
_BUSY_SECONDS = 0.005
_LAST_QUERIES = 4096  # more than the kernel queues by default
_SO_MEMINFO = 55
_DROPS = struct.Struct("32xI")  # SK_MEMINFO_DROPS, the ninth of its numbers
_CACHED_REPLIES = 256
_CACHED_QUERY_BYTES = 320


class Resolver:
    """Answers one sandbox's DNS queries."""

    def __init__(
        self,
        udp: socket.socket,
        policy: SandboxPolicy,
        recorder: Recorder,
        pool: AddressPool,
        control: Peer,
        quotas: Quotas,
    ) -> None:
        self._udp = udp
        self._policy = policy
        self._recorder = recorder
        self._pool = pool
        self._control = LimitedCalls(control)
        self._quotas = quotas
        self._cpu = quotas.cpu
        self._replies = FIFOCache[bytes, bytes](_CACHED_REPLIES)  # to allowed queries; both without their id
        self._searches = Searches(policy, pool, self._record)
        self._tasks = Tasks()
        self._rate = RateLimiter()
        self._drops = self._count_drops()
        self._pause: asyncio.TimerHandle | None = None
        asyncio.get_running_loop().add_reader(udp.fileno(), self._receive)

    def forget(self) -> None:
        self._replies.clear()

    async def close(self) -> None:
        """Judge every query that the sandbox left waiting, and record those that are refused."""
        if self._pause is not None:
            self._pause.cancel()
        asyncio.get_running_loop().remove_reader(self._udp.fileno())
        await self._judge_all(self._left_in_kernel())
        await self._tasks.stop(limits.DRAIN_SECONDS)
        self._searches.close()
        self._record_drops()
        self._udp.close()

    async def serve_tcp(self, sock: socket.socket) -> None:
        stream = await Stream.over(sock, ClientFailed)
        clock, data = asyncio.get_running_loop().time, bytearray()
        try:
            while await stream.reader.wait(clock() + limits.HANDSHAKE_SECONDS):
                data += stream.reader.take()
                for query in _take_queries(data):
                    reply = await self._answer(query, is_datagram=False)
                    if reply is None:
                        return
                    stream.writer.write(len(reply).to_bytes(2) + reply)
                    await stream.writer.flush()
                    await asyncio.sleep(self._delay(1))
        except (ClientFailed, asyncio.CancelledError) as error:
            stream.reader.stop()
            if data := data + stream.reader.take():
                await uninterrupted(self._judge_all(_take_queries(data)))
            if not isinstance(error, ClientFailed):
                raise
        finally:
            stream.close()

    def _delay(self, queries: int) -> float:
        return self._rate.delay(self._policy.compiled.config.limits.queries_per_second, queries)

    def _receive(self) -> None:
        """Read queries. Past the sandbox's rate they wait in the kernel, which drops what does not fit."""
        delay = self._delay(self._take_some())
        if delay := delay or (_BUSY_SECONDS if self._is_busy else 0):
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._udp.fileno())
            if self._pause is not None:
                self._pause.cancel()
            self._pause = loop.call_later(delay, self._resume)

    def _resume(self) -> None:
        self._record_drops()
        asyncio.get_running_loop().add_reader(self._udp.fileno(), self._receive)

    @property
    def _is_busy(self) -> bool:
        """Whether another query could be neither queued nor judged."""
        return self._cpu.is_spent and len(self._tasks) >= limits.PENDING_QUERIES

    def _take_some(self) -> int:
        most = min(_BATCH, self._policy.compiled.config.limits.queries_per_second)
        for taken in range(most):
            if self._is_busy:
                return taken
            began = time.perf_counter()
            try:
                packet, ancillary, _, client = self._udp.recvmsg(limits.DNS_QUERY_BYTES, _PKTINFO_SPACE)
            except OSError:
                return taken
            asked_at = ancillary[0][2][8:12] if ancillary else bytes(4)
            if cached := self._replies.get(packet[2:]):
                self._send(packet[:2] + cached, asked_at, client)
            elif len(self._tasks) < limits.PENDING_QUERIES:
                self._tasks.start(self._cpu.run(self._answer_datagram(packet, asked_at, client)))
            else:
                self._judge_only(packet)
            self._cpu.charge(began)
        self._record_drops()
        return most

    def _left_in_kernel(self) -> Iterator[bytes]:
        with suppress(OSError):
            for _ in range(_LAST_QUERIES):
                yield self._udp.recv(limits.DNS_QUERY_BYTES)

    async def _judge_all(self, packets: Iterable[bytes]) -> None:
        for packet in packets:
            if self._quotas.is_overdue:
                self._recorder.refused(Attempt("lost", "", None), LEFT_UNREAD)
                return
            self._judge_only(packet)
            await next_turn()

    def _judge_only(self, packet: bytes) -> None:
        """Record the refusal of a query that gets no answer."""
        if isinstance(question := self._read(packet), tuple):
            step = self._searches.follow(question[1])
            try:
                if self._fixed_address(question[1]) is None and not self._to_fetch(*question):
                    self._pool.check(question[1])
            except Refused as refused:
                self._refuse(*question, step, refused.verdict)

    def _count_drops(self) -> int:
        return int(_DROPS.unpack(self._udp.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS.size))[0])

    def _record_drops(self) -> None:
        before, self._drops = self._drops, self._count_drops()
        if self._drops != before:
            reason = "DNS queries came faster than they could be read, so some have no answer and no record"
            self._recorder.refused(Attempt("lost", "", None), refusal(reason))

    async def _answer_datagram(self, packet: bytes, asked_at: bytes, client: Any) -> None:
        if reply := await self._answer(packet, is_datagram=True):
            self._send(reply, asked_at, client)

    def _send(self, reply: bytes, source: bytes, client: Any) -> None:
        """Send a reply from the address that was asked, or the client would ignore it."""
        with suppress(OSError):
            self._udp.sendmsg(
                [reply], [(socket.IPPROTO_IP, socket.IP_PKTINFO, bytes(4) + source + bytes(4))], 0, client
            )

    async def _answer(self, packet: bytes, *, is_datagram: bool) -> bytes | None:
        question = self._read(packet)
        if not isinstance(question, tuple):
            return question
        query, name = question
        step = self._searches.follow(name)
        try:
            address = self._fixed_address(name)
            if address is None and (asking := self._to_fetch(query, name)):
                data = (await self._control.call(asking, FoundRecords)).data
                return query.server_failure() if data is None else query.answer_with(data, is_datagram=is_datagram)
            if step and address is None and self._searches.passes_over(step):
                return query.no_such_name()
            reply = query.answer(address or await self._pool.address_of(name))
            if step:
                self._searches.ended(step.stem)
            if query.record_type == "SRV" and (verdict := self._policy.unspelt_service(name)):
                self._recorder.refused(Attempt("dns", name, 53), verdict)
                return reply
        except Refused as refused:
            return self._refuse(query, name, step, refused.verdict)
        except GatekeeperError as error:
            self._recorder.refused(Attempt("dns", name, 53), refusal(str(error), severity="low"))
            self._recorder.report_failure(Attempt("dns", name, 53, error=str(error)))
            return query.server_failure()
        # With a search list nothing is cached, since a search is followed query by query.
        if len(packet) <= _CACHED_QUERY_BYTES and not self._policy.search.domains:
            self._replies[packet[2:]] = reply[2:]
        return reply

    def _to_fetch(self, query: dns.Query, name: str) -> FindRecords | None:
        """The call to control, for a query that gets real records."""
        if (kind := query.record_type) and self._policy.may_look_up(name, kind):
            return FindRecords(self._policy.sandbox.id, name, kind)
        return None

    def _read(self, packet: bytes) -> tuple[dns.Query, str] | bytes | None:
        """The query and its name, or else the reply to a malformed one."""
        try:
            query = dns.Query(packet)
        except dns.BadQuery as error:
            self._recorder.refused(Attempt("dns", "", 53), refusal(f"a packet to port 53 was refused: {error}"))
            return error.reply
        try:
            return query, query.name()
        except BadName as error:
            self._recorder.refused(Attempt("dns", query.shown_name, 53), refusal(f"the name is malformed: {error}"))
            return query.no_such_name()

    def _refuse(self, query: dns.Query, name: str, step: Step | None, verdict: Verdict) -> bytes:
        if step:
            self._searches.refused(step, verdict)
        else:
            self._record(name, verdict)
        return query.no_such_name()

    def _record(self, name: str, verdict: Verdict) -> None:
        self._recorder.refused(Attempt("dns", name, 53), dns.graded(verdict, name, self._policy))

    @staticmethod
    def _fixed_address(name: str) -> str | None:
        """The answer for a name that is the same in every sandbox. Raises Refused."""
        if dns.is_reverse(name):
            raise Refused(refusal("reverse look-ups are not answered", severity="low"))
        return "127.0.0.1" if name.rpartition(".")[2] == "localhost" else None  # RFC 6761


def _take_queries(data: bytearray) -> Iterator[bytes]:
    """Remove each whole query from what has arrived over TCP."""
    while len(data) >= 2 and len(data) >= (end := 2 + int.from_bytes(data[:2])):
        query = bytes(data[2 : min(end, 2 + limits.DNS_QUERY_BYTES)])
        del data[:end]
        yield query
