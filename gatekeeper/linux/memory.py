"""Giving freed memory back to the kernel, which neither Python nor the C library does unasked."""

import asyncio
import ctypes
import gc
import mmap
import os
import sys
from contextlib import suppress

_DELAY_SECONDS = 1.0  # so that a crowd that leaves together is cleared up after once
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache  # the first is from 3.13 on
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))
_advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", ctypes.CDLL(None)))
_BORROWED = [192 << 10] * 512 + [2 << 20] * 192  # sizes, for its small gaps and then its large ones


def _purge_mimalloc() -> None:
    """mimalloc gives free pages back only when it next works near them, and Python exports no call to make it.

    So this borrows blocks, which fill its gaps, and gives their pages back itself.
    """
    blocks = [(start, size) for size in _BORROWED if (start := _allocate(size))]
    for start, size in blocks:
        skipped = -start % mmap.PAGESIZE
        _advise(start + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)
        _free(start)
    with suppress(MemoryError):
        bytearray(1 << 60)  # before it fails, it gives back the segments that are wholly free


def give_back() -> None:
    _clear_caches()  # thousands of attribute names, each of which can keep a whole arena
    gc.collect()
    if os.environ.get("PYTHONMALLOC") == "mimalloc":
        _purge_mimalloc()
    if _trim is not None:
        _trim(0)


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
        give_back()
