"""Keeping one sandbox from taking a process's memory or time from the others."""

import time
from collections.abc import Callable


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


class Pace:
    """So many a second, after a burst of one second's worth."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def delay(self, per_second: float, count: int = 1) -> float:
        """Count some, and say how long they must wait."""
        now = time.monotonic()
        self._free_at = free_at = (self._free_at if self._free_at > now - 1 else now - 1) + count / per_second
        return free_at - now if free_at > now else 0
