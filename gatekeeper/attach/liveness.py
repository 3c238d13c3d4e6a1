"""Finding a sandbox's namespace again, and noticing that it has ended."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import until_readable
from gatekeeper.ipc.messages.gateway import Gateway
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.addresses import DEFAULT_POOL
from gatekeeper.policy.model import Identity

_EXIT_REPORT_SECONDS = 3.0  # how long a launcher has to report its command's status
POLL_SECONDS = 1.0  # at a namespace that has only a name
_FIRST_RELEASE_POOL = "198.18.0.0/15"  # its default


class Entry(msgspec.Struct, kw_only=True):
    """What is saved of a running sandbox, by which a later daemon can find it.

    Process ids and inode numbers are reused. With the start time and the boot, they name one thing.
    """

    format: Literal[1] = 1
    sandbox: Identity
    boot: str
    namespace: int
    cookie: int  # the network namespace's, or 0 where the kernel has none
    authority: str
    created: float
    command: str
    pid: int | None = None
    started: int = 0
    path: str | None = None  # a name that keeps the namespace alive while it has no process
    is_foreign: bool = False  # others made it, so it lasts while any process is in it
    cut: bool = False
    first_record: tuple[int, int] = (0, 0)
    attachment: str = "loopback"
    pool: str | None = None  # of made-up addresses; the first release did not note it
    gateway: Gateway | None = None
    container: str | None = None  # the holder of the permit with which it can start again
    max_spend: str | None = None

    def pool_under(self, configured: str) -> str:
        """The pool that the sandbox started with, given the one that new sandboxes get."""
        return self.pool or (_FIRST_RELEASE_POOL if configured == DEFAULT_POOL else configured)


class ExitWatcher:
    """Waits for sandboxes to end, for when no launcher says so."""

    def __init__(self) -> None:
        self._searching = asyncio.Lock()

    async def until_gone(self, entry: Entry, process: Descriptor | None) -> None:
        with suppress(OSError, GatekeeperError):  # what cannot be watched counts as gone
            while True:
                await (until_readable(process.fileno()) if process else asyncio.sleep(POLL_SECONDS))
                if not entry.is_foreign:
                    await asyncio.sleep(_EXIT_REPORT_SECONDS)
                    return
                if (found := await self._search(entry)) is None:
                    return
                if (process := found[1]) is not None:
                    with suppress(GatekeeperError):
                        note_process(entry, process)
                    await asyncio.sleep(POLL_SECONDS)  # so that short-lived processes cannot keep it searching

    async def _search(self, entry: Entry) -> tuple[Descriptor, Descriptor | None] | None:
        """Locates a sandbox, which may read all of /proc. Searches take turns, and at most half of the loop's time."""
        async with self._searching:
            began = time.thread_time()
            found = locate(entry)
            await asyncio.sleep(time.thread_time() - began)
        return found


def note_process(entry: Entry, process: Descriptor) -> None:
    """Puts a pidfd's process id and start time into an entry. Raises GatekeeperError."""
    try:
        fields = Path(f"/proc/self/fdinfo/{process.fileno()}").read_text().split()
        entry.pid = int(fields[fields.index("Pid:") + 1])
        entry.started = start_time(entry.pid)
    except (OSError, ValueError):
        raise GatekeeperError("the sandbox's process has ended, or the daemon cannot see it") from None


def processes_by_namespace() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in _all_processes():
        with suppress(OSError):
            found.setdefault(os.stat(f"/proc/{pid}/ns/net").st_ino, []).append(pid)  # noqa: PTH116
    return found


def locate(
    entry: Entry, processes: Callable[[], dict[int, list[int]]] = processes_by_namespace
) -> tuple[Descriptor, Descriptor | None] | None:
    """The sandbox's network namespace and a process in it, if it is still alive."""
    if entry.boot != this_boot():
        return None
    with suppress(OSError):
        if entry.pid is not None and start_time(entry.pid) == entry.started and (found := _through(entry.pid, entry)):
            return found
    with suppress(OSError):
        if entry.path is not None and Path(entry.path).stat().st_ino == entry.namespace:
            return Descriptor(os.open(entry.path, os.O_RDONLY | os.O_NONBLOCK)), None
    candidates = processes().get(entry.namespace, []) if entry.is_foreign else []
    if found := _through_any(candidates, entry):
        return found
    # Those have ended since they were listed, and may have left children.
    return _through_any(_all_processes(), entry) if candidates else None


def _all_processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208


def _through_any(pids: list[int], entry: Entry) -> tuple[Descriptor, Descriptor] | None:
    for pid in pids:
        with suppress(OSError):
            if found := _through(pid, entry):
                return found
    return None


@cache
def this_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _through(pid: int, entry: Entry) -> tuple[Descriptor, Descriptor] | None:
    path = Path(f"/proc/{pid}/ns/net")
    if path.stat().st_ino != entry.namespace:
        return None
    process, namespace = Descriptor(syscalls.pidfd_open(pid)), Descriptor(os.open(path, os.O_RDONLY))
    syscalls.pidfd_send_signal(process.fileno(), 0)  # so the id meant this process throughout
    return (namespace, process) if os.fstat(namespace.fileno()).st_ino == entry.namespace else None


def start_time(pid: int, proc: Path = Path("/proc")) -> int:
    """In clock ticks since the boot."""
    return int((proc / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
