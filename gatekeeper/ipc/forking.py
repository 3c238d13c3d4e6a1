"""Doing something in a child of the supervisor: what cannot be undone, or would hold up its loop."""

import asyncio
import fcntl
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple, NoReturn

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import until_readable
from gatekeeper.ipc.wire import Failure, Message, Packet
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor

_REPLY = 3
KEPT = 4  # where the child finds the first descriptor that it keeps; any others follow it


class Job(NamedTuple):
    """Something for a child to do. While it does, it has the descriptors `kept` from KEPT on."""

    work: Callable[[], Message]
    kept: Sequence[Descriptor]


async def in_child[R: Message](work: Callable[[], R], reply: type[R], seconds: float, *kept: Descriptor) -> R:
    """Runs `work` in a forked child, and gives its reply. The child has the descriptors `kept` from KEPT on."""
    with child_doing([Job(work, kept)]) as replies:
        return opened(await next_reply(replies, seconds), reply)


@contextmanager
def child_doing(jobs: Sequence[Job]) -> Iterator[socket.socket]:
    """Forks a child that does the jobs in turn, and gives the socket of its replies. The child is killed afterwards."""
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near:
        with far:
            child = os.fork()
            if child == 0:
                _run(jobs, far.fileno())
        try:
            yield near
        finally:
            process = Descriptor(syscalls.pidfd_open(child))
            os.kill(child, signal.SIGKILL)
            asyncio.get_running_loop().add_reader(process.fileno(), _reap, process, child)


async def next_reply(replies: socket.socket, seconds: float) -> Packet | None:
    """None if the child has died, or takes too long."""
    try:
        await asyncio.wait_for(until_readable(replies.fileno()), seconds)
    except TimeoutError:
        return None
    return Packet.receive(replies)


def opened[R: Message](packet: Packet | None, reply: type[R]) -> R:
    if packet is None:
        raise GatekeeperError("a step of the daemon's did not finish")
    return packet.reply(reply)


def _reap(process: Descriptor, child: int) -> None:
    asyncio.get_running_loop().remove_reader(process.fileno())
    with suppress(ChildProcessError):  # the daemon was started with SIGCHLD ignored
        os.waitpid(child, 0)


def _run(jobs: Sequence[Job], reply: int) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        gc.freeze()  # or an object of the parent's could close a number that has been given out again
        # libnftables aborts on a descriptor above 1023, so make room low down. Later jobs' wait above the first's.
        first, *later = ([each.fileno() for each in job.kept] for job in jobs)
        start = KEPT + max(len(job.kept) for job in jobs)
        wanted = [reply, *first, *[reply] * (start - KEPT - len(first)), *chain.from_iterable(later)]
        end = _REPLY + len(wanted)
        for place, copy in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, end) for fd in wanted], _REPLY):
            os.dup2(copy, place)
        syscalls.close_range(end)
        replies, waiting = socket.socket(fileno=_REPLY), iter(range(start, end))
        for number, job in enumerate(jobs):
            for place in range(KEPT, KEPT + len(job.kept)) if number else ():
                os.dup2(next(waiting), place)
            _done(job).send(replies)
    finally:
        os._exit(0)


def _done(job: Job) -> Packet:
    try:
        return Packet.of("reply", 0, job.work())
    except (GatekeeperError, OSError) as error:
        return Packet.of("failure", 0, Failure(str(error)))
