"""Sharing a process's CPU time between sandboxes.

Every task that works for a sandbox is started through its CpuBudget, or by `spawn` from a task that was. Each step
of such a task, from one wait to the next, is timed. Once the sandbox has had its slice, its tasks are not resumed
until the others have had as much time. So the code that a task runs needs to know nothing of this. A step that
would be long is split by `stepping.py`.

Work in a callback of the loop is outside any task. The callbacks that can be costly, for a stream's input and for DNS
queries, use `charge` and `is_spent` themselves.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Generator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from gatekeeper.core import limits

_TURN_SECONDS = 0.0005  # the least that a turn of the loop repays, so that nobody waits long on an idle process
_UNCHARGED_SHARE = 0.04  # of a slice. A shorter step costs less to run than to queue, so a lone sandbox's are free.
_WOKEN_AT_ONCE = 64  # of a sandbox's waiting tasks, in a turn of the loop; the rest might only queue again
_READING_SECONDS = 0.002  # between readings of the thread's CPU time, each of which is a system call
_RECHECK_SECONDS = 0.1

type Work[T] = Coroutine[Any, Any, T]


class _Neighbourhood:
    """What the budgets of one event loop share."""

    def __init__(self) -> None:
        self.busy = 0  # budgets that have a task
        self.next_reading = self.cpu_time = 0.0


_neighbourhoods = WeakKeyDictionary[asyncio.AbstractEventLoop, _Neighbourhood]()


class CpuBudget:
    """The time that one sandbox's work has taken, less the time that has passed besides."""

    def __init__(self) -> None:
        self.is_spent = False
        self.neighbourhood = _Neighbourhood()  # its loop's, once it has had a task
        self._tasks = 0
        self._owed = self._updated_at = self._lately = 0.0
        self._queue: dict[object, asyncio.Future[None]] = {}
        self._is_waking = False
        self._hold: asyncio.Future[None] | None = None

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    @property
    def has_neighbours(self) -> bool:
        """Whether another sandbox has a connection or a query in this process."""
        return self.neighbourhood.busy > bool(self._tasks)

    def run[T](self, work: Work[T]) -> Work[T]:
        """Wrap the work of a task that was started for some input, such as a connection or a query.

        Its first step always runs, so that the input is judged. A cancellation before then is put off until it waits.
        """
        return _Charged(work, self, must_begin=True)

    def count_task(self, change: int) -> None:
        if not self._tasks:
            self.neighbourhood = _neighbourhoods.setdefault(asyncio.get_running_loop(), _Neighbourhood())
        self.neighbourhood.busy += bool(self._tasks + change) - bool(self._tasks)
        self._tasks += change

    def charge(self, began: float) -> None:
        """Count the time since a reading of `time.perf_counter`."""
        left = self._owed - (began - self._updated_at)
        self._updated_at = now = time.perf_counter()
        self._owed = owed = now - began + (left if left > 0 else 0)
        if self.neighbourhood.busy > 1:
            self._owed = owed = max(owed, self._add_to_turn(now - began))
        if owed > limits.CPU_SLICE_SECONDS and not self.is_spent:
            self.is_spent = True
            asyncio.get_running_loop().call_soon(self._repay)

    def charge_step(self, began: float) -> None:
        """Count a short step that a callback took in a task's place, if the task would have been charged for it."""
        if self.neighbourhood.busy > 1 or time.perf_counter() - began > limits.CPU_SLICE_SECONDS * _UNCHARGED_SHARE:
            self.charge(began)

    def hold_until(self, released: asyncio.Future[None]) -> None:
        """Count as spent until a future is done, so that none of the sandbox's tasks is resumed meanwhile."""
        self._hold = released
        if not self.is_spent:
            self.is_spent = True
            asyncio.get_running_loop().call_soon(self._repay)

    def enqueue(self, waiter: object) -> asyncio.Future[None]:
        """Give a future for the next slice. The waiter keeps its place in the queue until `dequeue`."""
        self._queue[waiter] = future = asyncio.get_running_loop().create_future()
        return future

    def dequeue(self, waiter: object) -> None:
        del self._queue[waiter]

    def _add_to_turn(self, seconds: float) -> float:
        """Its time in this turn of the loop, and a little before. The gaps in one turn are of no use to others."""
        before, self._lately = self._lately, self._lately + seconds
        if before <= _TURN_SECONDS < self._lately:
            asyncio.get_running_loop().call_soon(setattr, self, "_lately", 0.0)
        return self._lately

    def _repay(self) -> None:
        if self._hold is not None and not self._hold.done():
            self._hold.add_done_callback(lambda _: self._repay())
            return
        before, self._updated_at = self._updated_at, time.perf_counter()
        self._owed -= max(_TURN_SECONDS, self._updated_at - before)
        if self._owed > 0:
            asyncio.get_running_loop().call_soon(self._repay)
            return
        self._owed, self.is_spent = 0, False
        if not self._is_waking:
            self._wake()

    def _wake(self) -> None:
        """Wake those that have waited longest, and then more in each turn while the slice lasts."""
        waiting = () if self.is_spent else (future for future in self._queue.values() if not future.done())
        woken = list(islice(waiting, _WOKEN_AT_ONCE))
        for future in woken:
            future.set_result(None)
        self._is_waking = len(woken) == _WOKEN_AT_ONCE
        if self._is_waking:
            asyncio.get_running_loop().call_soon(self._wake)


class _Charged[T](Coroutine[Any, Any, T]):
    """A task's coroutine, each step of which waits for a budget and is charged to it. A cancellation never waits."""

    def __init__(self, work: Work[T], budget: CpuBudget, *, must_begin: bool = False) -> None:
        self.budget = budget
        self.is_urgent = False
        self._work = work
        self._must_begin = must_begin
        self._is_queued = self._is_cancelled = False
        budget.count_task(1)

    def send(self, _: None) -> Any:
        budget = self.budget
        if budget.is_spent and not self.is_urgent:
            self._is_queued = True
            return next(iter(budget.enqueue(self)))  # what awaiting the future would hand to the task
        if self._is_queued or self._must_begin:
            self._leave_queue()
        shared = budget.neighbourhood
        if (began := time.perf_counter()) > shared.next_reading:
            shared.next_reading, shared.cpu_time = began + _READING_SECONDS, time.thread_time()
        try:
            return self._work.send(None)
        except BaseException:
            budget.count_task(-1)
            raise
        finally:
            took = time.perf_counter() - began
            if took > _READING_SECONDS:  # the kernel may have run something else meanwhile
                budget.charge(began + max(0, took - (time.thread_time() - shared.cpu_time)))
            elif shared.busy > 1 or took > limits.CPU_SLICE_SECONDS * _UNCHARGED_SHARE:
                budget.charge(began)

    def throw(self, error: Any, *_: Any) -> Any:
        if self._must_begin:
            self._is_cancelled = True
            return self.send(None)
        self._leave_queue()
        began = time.perf_counter()
        try:
            return self._work.throw(error)
        except BaseException:
            self.budget.count_task(-1)
            raise
        finally:
            self.budget.charge(began)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, T]:
        raise TypeError("charged work must be run as a task")

    def _leave_queue(self) -> None:
        if self._is_queued:
            self.budget.dequeue(self)
        if self._is_cancelled:
            cancel_at_next_wait()
        self._is_queued = self._is_cancelled = self._must_begin = False


def _current() -> _Charged[Any] | None:
    task = asyncio.current_task()
    own = task.get_coro() if task else None
    return own if isinstance(own, _Charged) else None


def on_same_budget[T](work: Work[T]) -> Work[T]:
    """Wrap the work of a new task, so that it is charged to the same sandbox as the current task."""
    return _Charged(work, own.budget) if (own := _current()) else work


async def wait_urgently(future: asyncio.Future[Any]) -> None:
    """Wait for a future without ever cancelling it, and then go on without queueing. The next step must be cheap."""
    if own := _current():
        own.is_urgent = True
    try:
        await asyncio.wait([future])
    finally:
        if own:
            own.is_urgent = False


@asynccontextmanager
async def input_timeout(seconds: float) -> AsyncIterator[None]:
    """A timeout for a client's input. It is put off while the sandbox's tasks are held back, since they may have it."""
    loop, own = asyncio.get_running_loop(), _current()
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal timer
        if own is not None and own.budget.has_queue:
            timer = loop.call_later(_RECHECK_SECONDS, expire)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds, expire)
        try:
            yield
        finally:
            timer.cancel()


def spawn[T](work: Work[T]) -> asyncio.Task[T]:
    """Start a task that works for the same sandbox as the current one."""
    return asyncio.create_task(on_same_budget(work))


def cancel_at_next_wait() -> None:
    if task := asyncio.current_task():
        task.cancel()


async def uninterrupted(work: Work[object]) -> None:
    """Await some work to its end. A cancellation meanwhile is raised after that."""
    task, cancellation = spawn(work), None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancellation = error
    task.result()
    if cancellation is not None:
        raise cancellation
