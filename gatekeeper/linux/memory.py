"""Giving freed memory back to the kernel, which neither Python nor the C library does unasked."""

import asyncio
import ctypes
import gc
import sys

_DELAY_SECONDS = 1.0  # so that a crowd that leaves together is cleared up after once
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache  # the first is from 3.13 on


class MemoryTrimmer:
    """A sweep holds up the process in proportion to what is in use, so it waits until half the sandboxes have gone."""

    def __init__(self) -> None:
        self._most = 0
        self._due: asyncio.TimerHandle | None = None

    def one_has_gone(self, left: int) -> None:
        self._most = max(self._most, left + 1)
        if left <= self._most // 2:
            self._most = left
            self._due = self._due or asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._due = None
        _clear_caches()  # thousands of attribute names, each of which can keep a whole arena
        gc.collect()
        if _trim is not None:
            _trim(0)
