"""Real look-ups with c-ares: only of names that the dialer has admitted, or that the operator wrote.

Each query has a c-ares channel of its own, which the event loop drives. So it has a fresh source port, reads the
host's settings as they are now, and shares no thread, socket or cache with a look-up that hangs.
"""

import asyncio
import struct
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

import pycares
from cachetools import FIFOCache

from gatekeeper.core import limits
from gatekeeper.policy.addresses import Address
from gatekeeper.policy.model import RecordType
from gatekeeper.policy.names import LOCALHOST, is_address, is_canonical

LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))
MOST_RECORDS, RECORD_BYTES = 128, 8 * limits.KIB  # of one name's SRV or TXT records, all told

_MAX_ADDRESSES = 16  # of each family
_FAILURE_TTL = 5
_TRY_SECONDS = 1.5  # for the first try at each name server; c-ares waits longer for later ones
_IPV6_GRACE_SECONDS = 0.5
_FLAGS = pycares.ARES_FLAG_NOSEARCH | pycares.ARES_FLAG_NOALIASES  # the name looked up must be the name judged
_NOTHING_THERE = pycares.errno.ARES_ENOTFOUND, pycares.errno.ARES_ENODATA
_NO_ANSWER = "the resolver did not answer"

type _Question = tuple[str, RecordType | None]  # None is for addresses


class Found(NamedTuple):
    """The outcome of a look-up. `failure` says why, if there are no addresses."""

    addresses: tuple[Address, ...]
    ttl: float = _FAILURE_TTL
    failure: str = "the name does not exist, or has no address"


class Fetched(NamedTuple):
    """The data of a name's SRV or TXT records, each as DNS encodes it. None if the look-up failed."""

    records: tuple[bytes, ...] | None
    ttl: float = _FAILURE_TTL


class Lookups:
    """Looks names up at the given servers, or else by /etc/hosts and /etc/resolv.conf.

    Answers, and failures too, are cached. Simultaneous look-ups of one name share a query.
    """

    def __init__(self, nameservers: Sequence[str]) -> None:
        self._nameservers = nameservers
        self._cache = FIFOCache[_Question, tuple[float, asyncio.Task[Any]]](limits.CACHED_LOOKUPS)

    async def find(
        self,
        name: str,
        ttl_floor: float,
        before_asking: Callable[[], None] = lambda: None,
        slots: asyncio.Semaphore | None = None,
    ) -> Found:
        """A name's addresses."""
        found = await self._shared((name, None), partial(self._ask, name), ttl_floor, before_asking, slots)
        return found or Found((), failure="the resolver has yet to answer the sandbox's other look-ups")

    async def find_records(
        self, name: str, kind: RecordType, before_asking: Callable[[], None], slots: asyncio.Semaphore
    ) -> tuple[bytes, ...] | None:
        ask = partial(self._ask_for_records, name, kind)
        fetched = await self._shared((name, kind), ask, limits.LOOKUP_TTL_FLOOR_SECONDS, before_asking, slots)
        return fetched.records if fetched else None

    async def find_configured(self, host: str, ttl_floor: float = 1) -> Found:
        """The addresses of a host that the operator wrote, which may also be an address or localhost."""
        if host == LOCALHOST:
            return Found(LOOPBACK)
        return Found((ip_address(host),)) if is_address(host) else await self.find(host, ttl_floor)

    async def _shared[R: (Found, Fetched)](
        self,
        question: _Question,
        ask: Callable[[], Coroutine[None, None, R]],
        ttl_floor: float,
        before_asking: Callable[[], None],
        slots: asyncio.Semaphore | None,
    ) -> R | None:
        """The answer, from the cache or from `ask`. None if no slot came free in time.

        A query holds one of the caller's `slots` until it ends, even if the caller has gone.
        """
        task: asyncio.Task[R] | None
        with ExitStack() as held:
            if slots is not None and not self._cached(question, ttl_floor):
                try:
                    await asyncio.wait_for(slots.acquire(), limits.LOOKUP_SECONDS)
                    held.callback(slots.release)
                except TimeoutError:
                    if not self._cached(question, ttl_floor):  # or else another sandbox has asked meanwhile
                        return None
            if (task := self._cached(question, ttl_floor)) is None:
                before_asking()
                task, slot = asyncio.create_task(ask()), held.pop_all()
                task.add_done_callback(lambda _: slot.close())
                self._cache[question] = time.monotonic(), task
        return await asyncio.shield(task)

    def _cached(self, question: _Question, ttl_floor: float) -> asyncio.Task[Any] | None:
        asked, task = self._cache.get(question, (0.0, None))
        if task is None or not task.done():
            return task
        lifetime = min(max(task.result().ttl, ttl_floor), limits.LOOKUP_TTL_CEILING_SECONDS)
        return task if time.monotonic() - asked <= lifetime else None

    async def _ask(self, name: str) -> Found:
        try:
            async with asyncio.timeout(limits.LOOKUP_SECONDS):
                listed = () if self._nameservers else _in_hosts_file(name)
                return Found(listed) if listed else await self._ask_nameservers(name)
        except TimeoutError:
            return Found((), failure=_NO_ANSWER)
        except Exception as error:  # whatever a resolver sends, the outcome is a cached failure
            return Found((), failure=f"the resolver failed ({type(error).__name__})")

    async def _ask_nameservers(self, name: str) -> Found:
        """Asks for each family by itself, since `getaddrinfo` would read /etc/hosts, and mix up its lines."""
        ipv6 = asyncio.create_task(self._ask_for_family(name, pycares.QUERY_TYPE_AAAA))
        try:
            found = await self._ask_for_family(name, pycares.QUERY_TYPE_A)
            # Some resolvers drop AAAA queries. That must not hold up a host that has IPv4.
            await asyncio.wait([ipv6], timeout=_IPV6_GRACE_SECONDS if found.addresses else None)
            if not ipv6.done() or not (more := ipv6.result()).addresses:
                return found
            return Found(found.addresses + more.addresses, min(found.ttl, more.ttl) if found.addresses else more.ttl)
        finally:
            ipv6.cancel()

    async def _ask_for_family(self, name: str, kind: int) -> Found:
        result, error = await self._query(name, kind)
        if error is not None:
            return _failure(error)
        addresses = tuple(ip_address(record.data.addr) for record in result.answer if record.type == kind)
        return (
            Found(addresses[:_MAX_ADDRESSES], min(record.ttl for record in result.answer)) if addresses else Found(())
        )

    async def _ask_for_records(self, name: str, kind: RecordType) -> Fetched:
        number, encode = (pycares.QUERY_TYPE_SRV, _service) if kind == "SRV" else (pycares.QUERY_TYPE_TXT, _text)
        with suppress(Exception):  # whatever a resolver sends, the outcome is a cached failure
            async with asyncio.timeout(limits.LOOKUP_SECONDS):
                result, error = await self._query(name, number)
            if error is not None:
                return Fetched(() if error in _NOTHING_THERE else None)
            records = tuple(encode(record.data) for record in result.answer if record.type == number)
            if len(records) <= MOST_RECORDS and sum(map(len, records)) <= RECORD_BYTES:  # a part could mislead
                return Fetched(records, min((record.ttl for record in result.answer), default=_FAILURE_TTL))
        return Fetched(None)

    async def _query(self, name: str, kind: int) -> tuple[Any, int | None]:
        """Runs one query on a new c-ares channel, and gives its result and its error code."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[tuple[Any, int | None]] = loop.create_future()

        def watch(descriptor: int, readable: bool, writable: bool) -> None:
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)
            if readable:
                loop.add_reader(descriptor, channel.process_read_fd, descriptor)
            if writable:
                loop.add_writer(descriptor, channel.process_write_fd, descriptor)

        # Do not pass `lookups` or `resolvconf_path`: pycares 5.2 frees those strings before c-ares reads them.
        channel: Any = pycares.Channel(
            flags=_FLAGS, timeout=_TRY_SECONDS, servers=self._nameservers, sock_state_cb=watch
        )
        try:
            channel.query(name, kind, callback=lambda *both: outcome.set_result(both))
            while not outcome.done():
                await asyncio.wait([outcome], timeout=channel.timeout(_TRY_SECONDS))
                channel.process_fd(pycares.ARES_SOCKET_BAD, pycares.ARES_SOCKET_BAD)  # lets it act on its timeouts
            return outcome.result()
        finally:
            channel.cancel()  # which closes its sockets here, and not in the thread that destroys it
            channel.close()


def _service(record: Any) -> bytes:
    """An SRV record's data. An empty target says that there is no such service."""
    target = record.target.lower()
    if target and not is_canonical(target):
        raise ValueError("the target is not a host name")
    labels = [*filter(None, target.encode().split(b".")), b""]
    return struct.pack("!3H", record.priority, record.weight, record.port) + _counted(labels)


def _text(record: Any) -> bytes:
    """A TXT record's data. pycares joins its strings, as its readers do, so they are cut anew."""
    return _counted(record.data[start : start + 255] for start in range(0, len(record.data) or 1, 255))


def _counted(strings: Iterable[bytes]) -> bytes:
    return b"".join(bytes([len(each)]) + each for each in strings)


def _in_hosts_file(name: str) -> tuple[Address, ...]:
    """The addresses on the lines of /etc/hosts that have this very name."""
    found, wanted = list[Address](), name.encode()
    with suppress(OSError):
        text = Path("/etc/hosts").read_bytes().lower()
        for line in text.splitlines() if wanted in text else ():
            if wanted in line and wanted in (words := line.partition(b"#")[0].split())[1:]:
                with suppress(ValueError):
                    found.append(ip_address(words[0].decode()))
    return tuple(dict.fromkeys(found))[: 2 * _MAX_ADDRESSES]


def _failure(error: int) -> Found:
    if error in _NOTHING_THERE:
        return Found(())
    is_silent = error == pycares.errno.ARES_ETIMEOUT
    return Found((), failure=_NO_ANSWER if is_silent else f"the resolver failed: {pycares.errno.strerror(error)!s}")
