"""What one sandbox's connections share, so that opening more of them does not buy more memory or time."""

import asyncio
import math
import time
from collections.abc import Callable

from gatekeeper.core import limits
from gatekeeper.net.fairness import CpuBudget
from gatekeeper.net.stepping import Computations

LAST_WORK_SECONDS = 20.0  # to judge what a sandbox left waiting when it ended; the supervisor waits for 30


class Quota:
    """An amount that is borrowed and given back."""

    def __init__(self, amount: int) -> None:
        self._left = amount

    def borrow(self, amount: int) -> bool:
        """Take the whole amount, or nothing."""
        if amount > self._left:
            return False
        self._left -= amount
        return True

    def give_back(self, amount: int) -> None:
        self._left += amount


class RateLimiter:
    """Delays events to so many a second, after a burst of one second's worth."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def delay(self, per_second: float, count: int = 1) -> float:
        """Count some events, and say how long they must wait."""
        now = time.monotonic()
        self._free_at = free_at = (self._free_at if self._free_at > now - 1 else now - 1) + count / per_second
        return free_at - now if free_at > now else 0


class Quotas:
    """One sandbox's limits in one process. `on_overflow` is told why a connection was closed for what it buffered."""

    def __init__(
        self, max_buffered: Callable[[], float] = lambda: math.inf, on_overflow: Callable[[str], None] = lambda _: None
    ) -> None:
        self.cpu = CpuBudget()
        self.computations = Computations(self.cpu, lambda: self.is_overdue)
        self.streams = Quota(limits.HTTP2_SANDBOX_STREAMS)
        self.window_bytes = Quota(limits.HTTP2_SANDBOX_WINDOW_BYTES)
        self.kept_bytes = Quota(limits.SPOOLED_BYTES)
        self.replay_bytes = Quota(limits.REPLAY_SANDBOX_BYTES)
        self.ended = asyncio.Event()
        self._deadline = math.inf
        self._max_buffered = max_buffered
        self._on_overflow = on_overflow
        self._buffered = 0

    def end(self) -> None:
        """Note that the sandbox has ended. What it left waiting is still judged, until that `is_overdue`."""
        self.ended.set()
        self._deadline = time.monotonic() + LAST_WORK_SECONDS

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def buffer(self, change: int) -> str | None:
        """Count bytes that wait for a slow reader. Past the limit, give the reason to close their connection."""
        self._buffered += change
        if change <= 0 or self._buffered <= self._max_buffered():
            return None
        reason = f"the sandbox's connections have more than {self._max_buffered()} bytes waiting to be read"
        self._on_overflow(reason)
        return reason


class BufferAccount:
    """What one buffer counts for against its sandbox's limit."""

    def __init__(self, quotas: Quotas) -> None:
        self.held = 0
        self._quotas = quotas

    def hold(self, size: int) -> str | None:
        """Set the buffer's size. Past the limit it counts for nothing, and the reason to close it is given."""
        problem, self.held = self._quotas.buffer(size - self.held), size
        if problem is not None:
            self.hold(0)
        return problem
