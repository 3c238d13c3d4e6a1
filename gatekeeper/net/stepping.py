"""Running a long computation in short steps, so that the loop goes on and each step is charged to its sandbox.

The computation is plain code on a greenlet, which is suspended only where `core/pacing.py` marks a place.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast

from greenlet import getcurrent, greenlet

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.pacing import PACER
from gatekeeper.core.tasks import next_turn
from gatekeeper.net.fairness import CpuBudget

_TURNS_BETWEEN_STEPS = 8  # as many as another sandbox's bytes take to pass
_REST_FACTOR = 100  # so that others are late for at most a hundredth of the time
_COSTLY_BYTES = 128 * limits.KIB  # a long step on a smaller input is the machine's doing
_RECHECK_SECONDS = 0.1
_threads = ThreadPoolExecutor(limits.JUDGING_THREADS)


class Overdue(GatekeeperError):
    """A computation was given up, since its sandbox ended too long ago."""

    def __init__(self) -> None:
        super().__init__("the sandbox ended with more than could be judged in time")


class Computation[T]:
    """One call, whose input has so many bytes."""

    def __init__(self, call: Callable[[], T], size: int, is_overdue: Callable[[], bool] = bool) -> None:
        self._is_overdue = is_overdue
        self.longest_step = 0.0  # in CPU time
        self.on_thread: Future[Any] | None = None  # its latest call aside, which goes on even if it is given up
        self._call = call
        self._size = size
        self._caller = getcurrent()
        self._deadline = 0.0

    async def run(self) -> T:
        own = greenlet(self._begin)
        try:
            while True:
                outcome = self._step(own)
                if own.dead:
                    return cast(T, outcome)
                while outcome is not None and not (outcome.done() or self._is_overdue()):
                    await _wait_a_while(outcome)
                for _ in range(_TURNS_BETWEEN_STEPS):
                    await next_turn()
                if self._is_overdue():
                    raise Overdue
        finally:
            if own:
                own.throw()

    def pause(self) -> None:
        if time.perf_counter() >= self._deadline:
            self._caller.switch(None)

    def aside[R](self, call: Callable[[], R], least_bytes: int) -> R:
        if self._size < least_bytes:
            return call()
        self.on_thread = future = _threads.submit(call)
        self._caller.switch(future)
        return future.result()

    def _begin(self) -> T:
        PACER.set(self)  # a greenlet has a context of its own
        return self._call()

    def _step(self, own: greenlet) -> Any:
        """The collector waits meanwhile. A parsed body has no cycles, and most are gone by the end of the step."""
        was_collecting, modules, began = gc.isenabled(), len(sys.modules), time.thread_time()
        self._deadline = time.perf_counter() + limits.CPU_STEP_SECONDS
        gc.disable()
        try:
            return own.switch()
        finally:
            if len(sys.modules) == modules:  # an import is slow only once
                self.longest_step = max(self.longest_step, time.thread_time() - began)
            if was_collecting:
                gc.enable()


class _Queue:
    """Computations that run one at a time."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.on_thread: Future[Any] | None = None  # what is left of one that was given up


class Computations:
    """One sandbox's computations. Those on a large input run one at a time, which bounds their memory and threads.

    Further work on an input that has had its turn has a queue of its own, or none would end before all had begun.

    A library's call cannot be split. After a long one, the next large input waits, while other sandboxes have work.
    """

    def __init__(self, cpu: CpuBudget, is_overdue: Callable[[], bool]) -> None:
        self._cpu = cpu
        self._is_overdue = is_overdue
        self._new, self._further = _Queue(), _Queue()
        self._rests_until = 0.0

    async def run[T](self, call: Callable[[], T], size: int, *, is_further: bool = False) -> T:
        """Raises Overdue, or whatever the call does."""
        computation, queue = Computation(call, size, self._is_overdue), self._further if is_further else self._new
        if size < limits.SMALL_INPUT_BYTES:
            return await computation.run()
        async with queue.turn:
            while self._must_wait(queue) and not self._is_overdue():
                await asyncio.sleep(_RECHECK_SECONDS)  # it depends on the clock, a thread and other sandboxes
            if self._is_overdue():
                raise Overdue
            try:
                return await computation.run()
            finally:
                running = computation.on_thread
                queue.on_thread = None if running is None or running.done() else running
                if size >= _COSTLY_BYTES and (excess := computation.longest_step - limits.LONG_STEP_SECONDS) > 0:
                    rest = min(excess * _REST_FACTOR, limits.LONGEST_REST_SECONDS)
                    self._rests_until = max(self._rests_until, time.monotonic() + rest)

    def _must_wait(self, queue: _Queue) -> bool:
        if queue.on_thread is not None and not queue.on_thread.done():
            return True
        return queue is self._new and self._cpu.has_neighbours and time.monotonic() < self._rests_until


async def _wait_a_while(future: Future[Any]) -> None:
    """Wait for a call on a thread, whatever its outcome, but not for long."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
    with suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), _RECHECK_SECONDS)
