"""The receiving side of a stream."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from gatekeeper.core import limits
from gatekeeper.core.errors import PeerFailed, TlsFailed
from gatekeeper.core.tasks import next_turn
from gatekeeper.net.batching import current_batcher
from gatekeeper.net.liveness import HangupWatch, IdleTimer, has_finished_sending, reset
from gatekeeper.net.quotas import BufferAccount, Quotas
from gatekeeper.net.tls import RENEGOTIATED, Tls

_CHEAP_BYTES = 2 * limits.KIB  # decrypted at once, however small their records
_PIECES = 1024  # more than this are joined, since each costs far more than a byte or two


class ReadState(Enum):
    """Whether more can arrive. What has arrived can be taken in any state."""

    OPEN = auto()
    ENDED = auto()
    TRUNCATED = auto()  # TLS ended without close_notify
    FAILED = auto()


class Reader:
    """A bounded buffer of what the peer has sent. The socket is not read while it is full."""

    def __init__(self, transport: asyncio.Transport, fault: type[PeerFailed], timer: IdleTimer, quotas: Quotas) -> None:
        self.state = ReadState.OPEN
        self.fault = fault
        self.failure: str | None = None
        self.buffered = 0
        self.tls: Tls | None = None
        self.hangup: HangupWatch | None = None
        self._transport = transport
        self._timer = timer
        self._cpu = quotas.cpu
        self._account = BufferAccount(quotas)
        self._batcher = current_batcher()
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self._deferred = b""  # it came while the sandbox had no CPU time left
        self._waiter: asyncio.Future[bool] | None = None
        self._on_piece: Callable[[], bool] | None = None
        self._piece_error: Exception | None = None

    @property
    def has_unread(self) -> bool:
        return bool(self.buffered or self._deferred)

    @property
    def has_finished(self) -> bool:
        """Whether the peer has closed its sending side, even while the socket is not being read."""
        if self.state is not ReadState.OPEN:
            return True
        is_paused = not (self._transport.is_closing() or self._transport.is_reading())
        return is_paused and has_finished_sending(self._transport.get_extra_info("socket"))

    def take(self) -> bytes:
        """Remove everything that has arrived, which may be nothing."""
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.buffered = 0
        if self._account.held:
            self.count()
        return data

    def put_back(self, data: bytes) -> None:
        if data:
            self._pieces.insert(0, data)
            self.buffered += len(data)
            if self.buffered > limits.UNCOUNTED_BYTES:
                self.count()

    async def wait(self, deadline: float | None = None, on_piece: Callable[[], bool] | None = None) -> bool:
        """Wait until there is something to take, and give False at a clean end. Other tasks always run first.

        `on_piece` may be called to take a small piece in the caller's place, which saves waking its task. The wait
        goes on for as long as it gives True, and raises what it raises.
        """
        self._on_piece = on_piece
        try:
            if self.buffered or self._deferred:
                self._waiter = self._loop.create_future()
                self._waiter.set_result(False)
                await next_turn()
            may_be_late = False
            while not self.buffered or self._deferred:
                if self._deferred:
                    self.catch_up()
                    continue
                if self.state is not ReadState.OPEN:
                    if self.failure:
                        raise self.fault(self.failure)
                    return False
                if may_be_late and self._timer.remaining(deadline) <= 0:
                    raise self.fault("nothing arrived in time", timed_out=True)
                if not self._transport.is_reading():
                    self.resume()
                if self.tls is not None and self.tls.keeps_ticket:  # the peer may await the ACK that it would carry
                    with suppress(RuntimeError):
                        self._transport.write(self.tls.ticket())
                self._waiter = waiter = self._loop.create_future()
                self._timer.watch(waiter, deadline)
                may_be_late = await waiter
                if self._on_piece is not on_piece:
                    if self._piece_error is not None:
                        raise self._piece_error
                    break
            return True
        finally:
            self._waiter = self._on_piece = self._piece_error = None
            self._batcher.woken = 0

    def resume(self) -> None:
        """Go back to reading the socket, if that had been paused."""
        if not (self._transport.is_closing() or self._transport.is_reading() or self.state is not ReadState.OPEN):
            self._transport.resume_reading()
            if self.hangup is not None:
                self.hangup.stop()

    def stop(self) -> None:
        """Keep what the peer has sent so far, including what the kernel holds, and wait for no more."""
        self.catch_up()
        if not self._transport.is_closing():
            self.drain_kernel()
        self._pause()
        self.end()

    def feed(self, data: bytes) -> None:
        """Take bytes from the socket."""
        if self.state is not ReadState.OPEN:
            return
        self._timer.last_active = time.monotonic()
        if len(data) <= _CHEAP_BYTES and not (self.buffered and self._cpu.is_spent):
            self.append(data)
        elif self._cpu.is_spent:
            self._deferred = data
            self._pause()
        else:
            began = time.perf_counter()
            self.append(data)
            self._cpu.charge(began)
        if self.buffered >= limits.STREAM_BUFFER_BYTES:
            self._pause()
        if (waiter := self._waiter) is None:
            self.count()  # with a waiter, the bytes wait only for their turn
        elif waiter.done():
            return
        elif self._on_piece is not None and 0 < self.buffered <= _CHEAP_BYTES and not self._cpu.is_spent:
            self._hand_over(self._on_piece, waiter)
        else:
            self._batcher.wake(waiter)

    def _hand_over(self, on_piece: Callable[[], bool], waiter: asyncio.Future[bool]) -> None:
        began, goes_on = time.perf_counter(), False
        try:
            goes_on = on_piece() and not self.buffered
        except Exception as error:
            self._piece_error = error
        if not goes_on:
            self._on_piece = None
            if not waiter.done():
                waiter.set_result(False)
        self._cpu.charge_step(began)

    def append(self, data: bytes) -> None:
        """Decrypt bytes into the buffer."""
        if (tls := self.tls) is not None:
            data = tls.decrypt(data)
            if tls.ended:
                self.fault = TlsFailed if tls.failure == RENEGOTIATED else self.fault
                self.end(tls.failure)
        if data:
            self._pieces.append(data)
            self.buffered += len(data)
            if len(self._pieces) > _PIECES:
                self._pieces[:] = [b"".join(self._pieces)]

    def catch_up(self) -> None:
        """Take in what was deferred."""
        if data := self._deferred:
            self._deferred = b""
            self.append(data)
            if self.buffered < limits.STREAM_BUFFER_BYTES:
                self.resume()

    def drain_kernel(self) -> None:
        """Read what the kernel holds, without the loop."""
        with suppress(OSError):
            descriptor, room = self._transport.get_extra_info("socket").fileno(), 2 * limits.STREAM_BUFFER_BYTES
            while self.state is ReadState.OPEN and room > self.buffered:
                if not (data := os.read(descriptor, limits.STREAM_BUFFER_BYTES)):
                    return
                room -= len(data)
                self.append(data)

    def end(self, failure: str | None = None, state: ReadState = ReadState.ENDED) -> None:
        """Leave the open state, unless it has been left already."""
        if self.state is ReadState.OPEN:
            self.state, self.failure = ReadState.FAILED if failure else state, failure
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(False)

    def overflow(self, problem: str) -> None:
        """Drop the buffer and the connection, because the sandbox's connections hold too much."""
        self.state, self.buffered, self._deferred = ReadState.OPEN, 0, b""
        self._pieces.clear()
        self.end(problem)
        self._account.hold(0)
        self._loop.call_soon(reset, self._transport)

    def count(self) -> None:
        """Tell the sandbox's quotas what waits here."""
        unread = self.buffered + len(self._deferred)
        held = unread if unread > limits.UNCOUNTED_BYTES and not self._transport.is_closing() else 0
        if held != self._account.held and (problem := self._account.hold(held)):
            self.overflow(problem)

    def _pause(self) -> None:
        if not self._transport.is_closing():
            self._transport.pause_reading()
            if self.hangup is not None:
                self.hangup.start()
