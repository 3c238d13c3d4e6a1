"""Background work, and how its failures come to show in the process's health.

- A task that serves one connection or call may fail alone. It is logged and counted.
- A task that the process cannot do without goes in `Tasks(essential=True)`. If it raises, or a callback of the
  loop or a thread does, the process is replaced.
- Work that fails and is tried again goes through `retry`, or reports to a `Job`. Health is bad until it succeeds.
- Damage that is mended at once goes to `health.mended`. Health is bad for a short time, so that it is seen.
"""

import asyncio
import errno
import logging
import socket
import threading
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Self

from gatekeeper.core.errors import GatekeeperError

RETRY_SECONDS = 5.0
OUTAGE_SECONDS = 300.0  # the patience for a job that depends on another party's service
SHOWN_SECONDS = 30.0  # for which a fault that is over counts against health, so that one that keeps coming is seen

_log = logging.getLogger(__name__)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_MANY_ERRORS, _MANY_ERRORS_SECONDS = 5, 60.0


class Health:
    """What has gone wrong in this process. An unexpected exception's text may quote a secret, so none is kept."""

    def __init__(self) -> None:
        self.errors = 0  # unexpected exceptions that the process has outlived
        self.fatal: str | None = None  # why the process must be replaced
        self.failing: dict[Job, str] = {}
        self._mended = deque[tuple[float, str]](maxlen=4)
        self._error_times = deque[float](maxlen=_MANY_ERRORS)
        self._on_fatal: Callable[[], object] = lambda: None

    def watch(self, on_fatal: Callable[[], object] = lambda: None) -> None:
        """Hear of every exception that reaches the running loop, ends a thread, or is logged with its traceback."""
        loop = asyncio.get_running_loop()
        self._on_fatal = lambda: loop.call_soon_threadsafe(on_fatal)
        loop.set_exception_handler(self._loop_failed)
        threading.excepthook = lambda ended: self.died("a thread", ended.exc_value)
        for name in ("gatekeeper", "asyncio"):
            logging.getLogger(name).addHandler(_ErrorCounter(self))

    def problems(self) -> list[str]:
        """What is wrong with the process, if anything."""
        now, times = time.monotonic(), self._error_times
        found = [self.fatal] if self.fatal else []
        found += (f"{job.name}: {cause}" for job, cause in self.failing.items() if now >= job.overdue_at)
        found += (what for until, what in reversed(self._mended) if now < until)
        if len(times) == _MANY_ERRORS and now - times[0] < _MANY_ERRORS_SECONDS:
            found.append("tasks keep failing with internal errors")
        return list(dict.fromkeys(found))

    def mended(self, subject: str, what: str) -> None:
        _log.error("%s", what)
        self._mended.append((time.monotonic() + SHOWN_SECONDS, f"{subject}: {what}"))

    def count_error(self) -> None:
        self.errors += 1
        self._error_times.append(time.monotonic())

    def died(self, what: str, error: BaseException | None) -> None:
        self.fatal = self.fatal or f"{what} died of {type(error).__name__}"
        _log.error("%s died", what, exc_info=error)
        self._on_fatal()

    def _loop_failed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context:  # whatever the callback was to wake or to schedule would wait for ever
            self.died("a callback", context.get("exception"))
        else:
            loop.default_exception_handler(context)


class _ErrorCounter(logging.Handler):
    """Counts the exceptions that are logged."""

    def __init__(self, counted_in: Health) -> None:
        super().__init__()
        self._health = counted_in

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and self._health.fatal is None:
            self._health.count_error()


health = Health()


class Job:
    """Work that is tried again when it fails. The process is unhealthy once it has failed for `patience` seconds.

    As a context manager, it stops counting when the work is given up.
    """

    def __init__(self, name: str, patience: float = 0) -> None:
        self.name = name
        self.overdue_at = 0.0
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.succeeded()

    def failed(self, cause: str) -> bool:
        """Note a failure, and say whether it is the first. `status` shows the cause to the daemon's owner."""
        if is_first := self not in health.failing:
            self.overdue_at = time.monotonic() + self._patience
        health.failing[self] = cause
        return is_first

    def succeeded(self) -> None:
        health.failing.pop(self, None)


async def retry[T](name: str, step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step until it raises no GatekeeperError. The process is unhealthy in between."""
    with Job(name) as job:
        while True:
            try:
                return await step()
            except GatekeeperError as error:
                _log.error("%s: %s", name, error)
                job.failed(str(error))
            await asyncio.sleep(RETRY_SECONDS)


class Tasks:
    """Background tasks that fail independently, which those of a TaskGroup do not."""

    def __init__(self, *, essential: bool = False) -> None:
        """With `essential`, the process is replaced if one of the tasks raises."""
        self._essential = essential
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def stop(self, grace: float = 0) -> None:
        """Wait a moment for the tasks to end, then cancel the rest."""
        if grace:
            await self.wait(grace)
        self.cancel()
        await self.wait()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self, seconds: float | None = None) -> None:
        """Wait for the tasks that are running now to end."""
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if self._essential:
            health.died(f"the task {getattr(task.get_coro(), '__qualname__', '')}", error)
        else:
            _log.error("a task failed", exc_info=error)


@types.coroutine
def next_turn() -> Generator[None]:
    """Let every other task that is ready run first. It is `asyncio.sleep(0)` at a third of the cost."""
    yield


async def until_first(*waits: Coroutine[Any, Any, object]) -> None:
    """Wait for one of several things to end, and cancel the rest."""
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


async def until_readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class Acceptor:
    """Accepts connections. asyncio's servers call `listen`, which the proxy's filter refuses."""

    def __init__(self, listener: socket.socket, accepted: Callable[[socket.socket], object]) -> None:
        self._listener = listener
        self._accepted = accepted
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._watch()

    def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def accept_waiting(self) -> None:
        for _ in range(32):  # then other listeners have their turn
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    self._loop.remove_reader(self._listener.fileno())
                    if self._pause is not None:
                        self._pause.cancel()
                    self._pause = self._loop.call_later(0.1, self._watch)
                return
            try:
                connection.setblocking(False)
                self._accepted(connection)
            except Exception:  # one peer must not be able to have the process replaced
                _log.exception("a connection could not be taken")
                connection.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self.accept_waiting)
