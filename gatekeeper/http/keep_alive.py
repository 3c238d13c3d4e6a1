"""Keeping HTTP/1.1 connections between requests, for a whole sandbox or for one client.

After a login such as NTLM or Negotiate, a server takes every request on that connection for the user's. So a client
that has begun one keeps its connections to itself.
"""

import asyncio
import re
from collections.abc import Hashable

from gatekeeper.core import limits
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Headers

KEPT_CONNECTIONS = 4  # for one client connection; it needs more than one only if its requests take different routes

_AUTHORIZATION = b"authorization"
_SCHEME = re.compile(rb"(?:^|[\n,])[ \t]*+(?:ntlm|negotiate|nego2|kerberos)[ \t]")
# These prove each request by itself, so a server keeps nothing of them for the next.
_PER_REQUEST = re.compile(
    rb"(?:basic|bearer|token|digest|dpop|oauth|api-?key|key|bot|aws[\w-]*+|sharedkey\w*+|signature)[ \t]|[^ \t]*+$",
    re.IGNORECASE,
)


def carries_login(headers: Headers) -> bool:
    """Whether headers begin a login that binds to the connection.

    In Authorization, any scheme counts that is not known to be harmless: CredSSP, say. The well-known ones count in
    any header, since a gateway may copy one of another name into Authorization.
    """
    for name, value in headers:
        if len(name) == len(_AUTHORIZATION) and name.lower() == _AUTHORIZATION and not _PER_REQUEST.match(value):
            return True
    values = b"\n".join([value for _, value in headers]).lower()
    return (b"ntlm" in values or b"nego" in values or b"kerberos" in values) and _SCHEME.search(values) is not None


class ClientSession:
    """One connection from a client. Once it has begun a login, it keeps its onward connections to itself.

    They are kept for as long as it stays open, since a new one would not be logged in.
    """

    def __init__(self) -> None:
        self._has_logged_in = False
        self._kept: dict[Hashable, tuple[Stream, str | None]] = {}
        self._is_closed = False

    def is_bound(self, headers: Headers) -> bool:
        """Whether it has begun a login, with these headers or before."""
        self._has_logged_in = self._has_logged_in or carries_login(headers)
        return self._has_logged_in

    def take(self, key: Hashable, max_age: float) -> tuple[Stream, str | None] | None:
        """A connection that it has used before, with its address, if that is still open. Its age is ignored."""
        found = self._kept.pop(key, None)
        if found is not None and not found[0].idle:
            found[0].close()
            return None
        return found

    def put(self, key: Hashable, stream: Stream, address: str | None) -> None:
        if self._is_closed or key in self._kept:
            stream.close()
            return
        if len(self._kept) >= KEPT_CONNECTIONS:
            self._kept.pop(next(iter(self._kept)))[0].close()
        self._kept[key] = stream, address

    def close(self) -> None:
        self._is_closed = True
        while self._kept:
            self._kept.popitem()[1][0].close()


class IdleStreams:
    """A pool of idle connections. The newest is used first, the oldest makes room, and a sweep closes stale ones."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._by_age: dict[Stream, tuple[Hashable, str | None, float]] = {}  # with its key, address and time
        self._by_key: dict[Hashable, list[Stream]] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def take(self, key: Hashable, max_age: float) -> tuple[Stream, str | None] | None:
        streams = self._by_key.get(key)
        while streams:
            _, address, since = self._by_age.pop(stream := streams.pop())
            if stream.idle and self._loop.time() - since < max_age:
                return stream, address
            stream.close()
        return None

    def put(self, key: Hashable, stream: Stream, address: str | None) -> None:
        if len(self._by_age) >= limits.IDLE_UPSTREAMS:
            self._drop(next(iter(self._by_age)))
        self._by_age[stream] = key, address, self._loop.time()
        self._by_key.setdefault(key, []).append(stream)
        if self._sweeper is None:
            self._sweeper = self._loop.call_later(1, self._sweep)

    def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        self._sweep(max_age=-1)

    def _drop(self, stream: Stream) -> None:
        self._by_key[self._by_age.pop(stream)[0]].remove(stream)
        stream.close()

    def _sweep(self, max_age: float = limits.IDLE_UPSTREAM_SECONDS) -> None:
        for stream, (_, _, since) in list(self._by_age.items()):
            if not stream.idle or self._loop.time() - since >= max_age:
                self._drop(stream)
        self._by_key = {key: streams for key, streams in self._by_key.items() if streams}
        self._sweeper = self._loop.call_later(1, self._sweep) if self._by_age else None
