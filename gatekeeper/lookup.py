"""Finding a name's real addresses: only names that the dialer has admitted, or that the operator wrote."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import NamedTuple

from dnslib import QTYPE, RCODE, DNSError, DNSHeader, DNSQuestion, DNSRecord

from gatekeeper import limits
from gatekeeper.policy.addresses import Address
from gatekeeper.policy.names import split_authority

_MAX_ADDRESSES = 16  # of each family
_UNKNOWN_TTL = 5  # for failures, and for the host's resolver, which does not say
_TRY_SECONDS = 1.5
_IPV6_GRACE_SECONDS = 0.5


class Found(NamedTuple):
    addresses: tuple[Address, ...]
    ttl: float = _UNKNOWN_TTL
    failure: str = "the name does not exist, or has no address"


class Lookups:
    """Answers, and failures too, are cached. Simultaneous look-ups of one name share a query."""

    def __init__(self, nameservers: Sequence[str]) -> None:
        self._nameservers = [(host, port or 53) for host, port in map(split_authority, nameservers)]
        self._cache: dict[str, tuple[float, asyncio.Task[Found]]] = {}
        self._threads = ThreadPoolExecutor(64)

    async def find(self, name: str, ttl_floor: float, before_asking: Callable[[], None]) -> Found:
        asked, task = self._cache.get(name, (0.0, None))
        if task is not None and task.done():
            lifetime = min(max(task.result().ttl, ttl_floor), limits.LOOKUP_TTL_CEILING_SECONDS)
            if time.monotonic() - asked > lifetime:
                task = None
        if task is None:
            before_asking()
            self._cache.pop(name, None)
            if len(self._cache) >= limits.CACHED_LOOKUPS:
                del self._cache[next(iter(self._cache))]
            task = asyncio.create_task(self._ask(name))
            self._cache[name] = time.monotonic(), task
        return await asyncio.shield(task)

    async def _ask(self, name: str) -> Found:
        try:
            async with asyncio.timeout(limits.LOOKUP_SECONDS):
                return await (self._ask_nameservers(name) if self._nameservers else self._ask_host(name))
        except TimeoutError:
            return Found((), failure="the resolver did not answer")
        except Exception as error:  # whatever a resolver sends, the outcome is a cached failure
            return Found((), failure=f"the resolver failed ({type(error).__name__})")

    async def _ask_host(self, name: str) -> Found:
        arguments = name.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM
        try:
            infos = await asyncio.get_running_loop().run_in_executor(self._threads, socket.getaddrinfo, *arguments)
        except socket.gaierror as error:
            missing = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
            return Found(()) if missing else Found((), failure=f"the resolver failed: {error.strerror}")
        return Found(tuple(dict.fromkeys(ip_address(info[4][0]) for info in infos))[: 2 * _MAX_ADDRESSES])

    async def _ask_nameservers(self, name: str) -> Found:
        ipv6 = asyncio.create_task(self._ask_type(name, QTYPE.AAAA))
        try:
            found = await self._ask_type(name, QTYPE.A)
            # Some resolvers drop AAAA queries. That must not hold up a host that has IPv4.
            await asyncio.wait([ipv6], timeout=_IPV6_GRACE_SECONDS if found.addresses else None)
            if not ipv6.done() or not (more := ipv6.result()).addresses:
                return found
            return Found(found.addresses + more.addresses, min(found.ttl, more.ttl) if found.addresses else more.ttl)
        finally:
            ipv6.cancel()

    async def _ask_type(self, name: str, kind: int) -> Found:
        failure = "the resolver did not answer"
        for server in self._nameservers * 2:
            query = DNSRecord(DNSHeader(id=secrets.randbits(16)), q=DNSQuestion(name.encode().split(b"."), kind))
            try:
                async with asyncio.timeout(_TRY_SECONDS):
                    reply = await _over_udp(query, server)
                    if reply.header.tc:
                        reply = await _over_tcp(query, server)
            except (OSError, EOFError, DNSError):
                continue
            if reply.header.rcode not in (RCODE.NOERROR, RCODE.NXDOMAIN):
                failure = f"the resolver answered {RCODE.get(reply.header.rcode)}"
                continue
            records = [record for record in reply.rr if record.rtype == kind][:_MAX_ADDRESSES]
            addresses = tuple(ip_address(bytes(record.rdata.data)) for record in records)
            return Found(addresses, min(record.ttl for record in reply.rr)) if addresses else Found(())
        return Found((), failure=failure)


async def _over_udp(query: DNSRecord, server: tuple[str, int]) -> DNSRecord:
    with socket.socket(socket.AF_INET6 if ":" in server[0] else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.connect(server)
        sock.send(query.pack())
        while True:
            data = await asyncio.get_running_loop().sock_recv(sock, 4096)
            if data[:2] != query.header.id.to_bytes(2) or len(data) < 12:
                continue
            if data[2] & 0x02:  # truncated, perhaps in the middle of a record
                return DNSRecord(DNSHeader(tc=1))
            reply = DNSRecord.parse(data)
            if reply.header.qr and reply.questions == query.questions:
                return reply


async def _over_tcp(query: DNSRecord, server: tuple[str, int]) -> DNSRecord:
    reader, writer = await asyncio.open_connection(*server)
    try:
        packet = query.pack()
        writer.write(len(packet).to_bytes(2) + packet)
        return DNSRecord.parse(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
    finally:
        writer.close()
