"""One sandbox's connections to servers. They are reused, but never for another credential or other rules."""

import asyncio
import ssl
from collections.abc import Hashable
from functools import cached_property

from gatekeeper import limits
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.lanes.exchange import Call
from gatekeeper.lanes.http1.client import Http1Call
from gatekeeper.lanes.stream import Stream
from gatekeeper.policy.model import Request, Verdict
from gatekeeper.records.recorder import Crossing, Recorder


class Roots:
    """Verification of servers, built on first use: parsing the system's roots is slow."""

    def __init__(self, pem: str) -> None:
        self._pem = pem

    @cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols(["http/1.1"])
        if self._pem:
            context.load_verify_locations(cadata=self._pem)
        return context


class IdleStreams:
    """Connections between requests, newest last."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[Hashable, list[tuple[Stream, str | None, float]]] = {}
        self._count = 0
        self._sweeper: asyncio.TimerHandle | None = None

    def take(self, key: Hashable, max_age: float) -> tuple[Stream, str | None] | None:
        entries = self._idle.get(key)
        while entries:
            stream, address, since = entries.pop()
            self._count -= 1
            if stream.idle and self._loop.time() - since < max_age:
                return stream, address
            stream.close()
        return None

    def put(self, key: Hashable, stream: Stream, address: str | None) -> None:
        if self._count >= limits.IDLE_UPSTREAMS:
            stream.close()
            return
        self._idle.setdefault(key, []).append((stream, address, self._loop.time()))
        self._count += 1
        if self._sweeper is None:
            self._sweeper = self._loop.call_later(1, self._sweep)

    def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        self._sweep(max_age=-1)

    def _sweep(self, max_age: float = limits.IDLE_UPSTREAM_SECONDS) -> None:
        everything, self._idle, self._count = self._idle, {}, 0
        for key, entries in everything.items():
            for stream, address, since in entries:
                if stream.idle and self._loop.time() - since < max_age:
                    self._idle.setdefault(key, []).append((stream, address, since))
                    self._count += 1
                else:
                    stream.close()
        self._sweeper = self._loop.call_later(1, self._sweep) if self._count else None


class Upstreams:
    def __init__(self, control: Peer, sandbox: str, recorder: Recorder, roots: Roots) -> None:
        self._control = control
        self._recorder = recorder
        self._sandbox = sandbox
        self._roots = roots
        self._idle = IdleStreams()

    async def dial(self, host: str, port: int, verdict: Verdict, crossing: Crossing) -> messages.Dialled:
        """Raises Refused; or UpstreamFailed, after recording that the crossing was allowed."""
        try:
            dialled = await self._control.call(
                messages.Dial(self._sandbox, host, port, verdict.rules), messages.Dialled
            )
        except UpstreamFailed:
            self._recorder.allowed(crossing, verdict)
            raise
        crossing.address = dialled.address
        return dialled

    def reuse(self, request: Request, verdict: Verdict, *, repeatable: bool) -> Call | None:
        key = _key(request, verdict)
        found = self._idle.take(key, limits.IDLE_UPSTREAM_SECONDS if repeatable else limits.IDLE_UPSTREAM_WRITE_SECONDS)
        if found is None:
            return None
        stream, address = found
        return Http1Call(stream, address, lambda: self._idle.put(key, stream, address), reused=True)

    async def open(self, request: Request, verdict: Verdict, crossing: Crossing, *, keep: bool) -> Call:
        dialled = await self.dial(request.host, request.port, verdict, crossing)
        stream, address = await Stream.over(dialled.socket.into_socket(), UpstreamFailed), dialled.address
        key = _key(request, verdict)
        when_idle = (lambda: self._idle.put(key, stream, address)) if keep else stream.close
        return Http1Call(stream, address, when_idle, tls=self._roots.context if request.scheme == "https" else None)

    def close(self) -> None:
        self._idle.close()


def _key(request: Request, verdict: Verdict) -> Hashable:
    # The rules are part of it, since their `private` ranges are what let the address through.
    return request.scheme, request.host, request.port, verdict.credential, verdict.rules
