"""Keeping one sandbox from taking a process's memory or time from the others."""

import asyncio
import time
from collections.abc import Callable

from gatekeeper import limits
from gatekeeper.tasks import next_turn


class Buffers:
    """The bytes that wait for a slow reader, over all of a sandbox's connections. `overflowed` is told why."""

    def __init__(self, most: Callable[[], int], overflowed: Callable[[str], None]) -> None:
        self._most = most
        self._overflowed = overflowed
        self._held = 0

    def change(self, amount: int) -> str | None:
        """Why the connection must be closed, if it must. The amount counts either way, until it is given back."""
        self._held += amount
        if amount <= 0 or self._held <= self._most():
            return None
        reason = f"the sandbox's connections have more than {self._most()} bytes waiting to be read"
        self._overflowed(reason)
        return reason


class Effort:
    """The time that a sandbox's input has taken since the others last had a turn, over all its connections."""

    def __init__(self) -> None:
        self.is_spent = False
        self._seconds = 0.0
        self._is_renewing = False

    def charge(self, began: float) -> None:
        """For the work done since a reading of `time.perf_counter`."""
        self._seconds += time.perf_counter() - began
        self.is_spent = self._seconds > limits.EFFORT_SECONDS

    async def wait(self) -> None:
        """The renewal is queued behind those who have just worked, so the sandbox's connections take turns too."""
        while self.is_spent:
            if not self._is_renewing:
                self._is_renewing = True
                asyncio.get_running_loop().call_soon(self._renew)
            await next_turn()

    def _renew(self) -> None:
        self._seconds, self.is_spent, self._is_renewing = 0, False, False


class Pace:
    """So many a second, after a burst of one second's worth."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def delay(self, per_second: float, count: int = 1) -> float:
        """Count some, and say how long they must wait."""
        now = time.monotonic()
        self._free_at = free_at = (self._free_at if self._free_at > now - 1 else now - 1) + count / per_second
        return free_at - now if free_at > now else 0
