"""Doing a job in each of many namespaces. A fork costs several times as much as a job, so jobs share children."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks
from gatekeeper.ipc.forking import Job, child_doing, next_reply, opened
from gatekeeper.ipc.wire import Failure, Message, Packet
from gatekeeper.linux import namespaces
from gatekeeper.linux.files import Descriptor

_CHILDREN = 8  # at once, since each spends most of its time waiting for the kernel to retire a ruleset
_JOBS = 32  # of one child

type _Waiting = tuple[Job, asyncio.Future[Packet | None]]


class Batches:
    """Jobs that wait for a child. Only root's share one: anyone else enters a user namespace, which is for good."""

    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._children = 0
        self._tasks = Tasks()

    async def in_child[R: Message](self, work: Callable[[], R], reply: type[R], *kept: Descriptor) -> R:
        """As `forking.in_child`. The work may enter network namespaces, and must leave nothing else changed."""
        answer: asyncio.Future[Packet | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((Job(partial(_and_return, work) if namespaces.is_real_root() else work, kept), answer))
        if self._children < _CHILDREN:
            self._children += 1
            self._tasks.start(self._work_off())
        return opened(await answer, reply)

    async def _work_off(self) -> None:
        try:
            while self._waiting:
                share = min(_JOBS, 1 + len(self._waiting) // _CHILDREN) if namespaces.is_real_root() else 1
                taken = [self._waiting.popleft() for _ in range(share)]
                if batch := deque(each for each in taken if not each[1].cancelled()):
                    await self._in_one_child(batch)
        finally:
            self._children -= 1

    async def _in_one_child(self, batch: deque[_Waiting]) -> None:
        """If the child fails, so does the job that it was at. The rest get another."""
        try:
            with child_doing([job for job, _ in batch]) as replies:
                while batch:
                    _answer(batch, packet := await next_reply(replies, limits.CALL_SECONDS))
                    if packet is None:
                        break
        except (GatekeeperError, OSError) as error:
            _answer(batch, Packet.of("failure", 0, Failure(str(error))))
        self._waiting.extendleft(reversed(batch))


def _answer(batch: deque[_Waiting], packet: Packet | None) -> None:
    if batch and not (answer := batch.popleft()[1]).cancelled():
        answer.set_result(packet)


def _and_return(work: Callable[[], Message]) -> Message:
    """The next job must start in the daemon's namespace, to tell its own from that."""
    with Path("/proc/self/ns/net").open() as home:
        try:
            return work()
        finally:
            try:
                os.setns(home.fileno(), os.CLONE_NEWNET)
            except OSError:
                os._exit(1)


batches = Batches()
