"""Small helpers around asyncio."""

import asyncio
import errno
import logging
import socket
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_log = logging.getLogger(__name__)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Tasks:
    """Background tasks that fail independently, which those of a TaskGroup do not."""

    def __init__(self) -> None:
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
        if not task.cancelled() and (error := task.exception()):
            _log.error("a task failed", exc_info=error)


@types.coroutine
def next_turn() -> Generator[None]:
    """Let every other task that is ready run first. It is `asyncio.sleep(0)` at a third of the cost."""
    yield


async def until_readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class Acceptor:
    """Accepts by hand, because asyncio's servers call `listen`, which the proxy's filter refuses."""

    def __init__(self, listener: socket.socket, accepted: Callable[[socket.socket], None]) -> None:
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
            connection.setblocking(False)
            self._accepted(connection)

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self.accept_waiting)
