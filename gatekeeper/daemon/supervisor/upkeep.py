"""Watching the state directory of a running daemon: its disk, the records' lock, and what others delete from it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gatekeeper.audit import head
from gatekeeper.audit.files import RecordFiles
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Job
from gatekeeper.daemon.supervisor.process import say
from gatekeeper.daemon.supervisor.workers import Workers
from gatekeeper.linux.files import Descriptor, create_once

LOW_BYTES, LOW_FILES = 2048 * limits.MIB, 20_000  # above what a sandbox with a workspace must leave
_LOW_SHARE = 10  # of a small disk, a tenth
_STUCK_SECONDS = 0.5


class StateLost(GatekeeperError):
    """The daemon cannot go on, and the next one can."""


class Upkeep:
    """The checks that the supervisor makes on its state directory. `report` is told of damage that has been mended."""

    def __init__(self, state: StateDir, files: RecordFiles, report: Callable[[str], None]) -> None:
        self.disk_warning: str | None = None
        self._state = state
        self._head = files.head
        self._report = report
        self._key = state.records_key.read_bytes()
        self._held: dict[Path, Descriptor] = {}  # open, so that no other file can get the same inode
        self._lock, self._files = Job("the records' lock"), Job("the state directory")
        for path in (state.path, state.database.parent, state.sandboxes):
            self.note(path)

    def note(self, path: Path) -> None:
        self._held[path] = Descriptor(os.open(path, os.O_PATH))

    def is_lost(self, path: Path) -> bool:
        """Whether a path that was noted now leads to nothing, or to something else."""
        return path in self._held and not _leads_to(path, self._held[path])

    def check_essentials(self) -> None:
        """Raises StateLost if records would go where nobody finds them, or another daemon could fork the chain."""
        state = self._state
        if self.is_lost(state.path):
            raise StateLost(f"stopped, because the state directory {state.path} was deleted, moved or replaced")
        if not _leads_to(state.records_head, self._head.file) or self._head.file.size() != head.SIZE:
            raise StateLost(f"stopped, because {state.records_head} was deleted, replaced or cut short")

    def put_back(self) -> None:
        """Makes the folders and the records' key again if they are gone. Raises OSError."""
        state = self._state
        for folder in state.folders:
            if folder != state.database.parent and not folder.exists():
                folder.mkdir(mode=0o700, exist_ok=True)
                self._report(f"{folder.name}/ was deleted, and has been made again")
        if not state.records_key.exists():
            create_once(state.records_key, self._key, 0o600)
            self._report("keys/records.key was deleted, and has been written again")

    def check_files(self) -> None:
        """Reports what would fail the next write, or the next daemon."""
        state = self._state
        written = (state.path, state.audit, state.violations, state.archive, state.sandboxes, state.database.parent)
        try:
            if stuck := [path for path in written if not os.access(path, os.W_OK) and path.exists()]:
                self._files.failed(f"{stuck[0]} cannot be written: it is read-only, or its mode forbids that")
            elif state.records_key.read_bytes() != self._key:
                self._files.failed("keys/records.key has changed, so the records cannot be verified. Restore it.")
            else:
                self._files.succeeded()
        except OSError as error:
            self._files.failed(f"{error.filename}: {error.strerror}")

    def check_room(self) -> bool:
        """Whether the disk has room for the workers, which cannot use root's reserve. Some give no totals."""
        try:
            disk = os.statvfs(self._state.path)
        except OSError:  # rotating the records fails too, and says why
            return True
        free, left = disk.f_bavail * disk.f_frsize, None
        if free < min(LOW_BYTES, disk.f_blocks * disk.f_frsize // _LOW_SHARE):
            left = f"{free / limits.MIB:.1f} MiB"
        elif disk.f_favail < min(LOW_FILES, disk.f_files // _LOW_SHARE):
            left = f"{disk.f_favail} inodes"
        self.disk_warning = left and f"the disk of {self._state.path} is nearly full, with {left} left"
        return not ((disk.f_blocks and not disk.f_bavail) or (disk.f_files and not disk.f_favail))

    def check_lock(self, workers: Workers) -> bool:
        """Whether the records' lock can be had. A worker that is stopped while it has it is replaced."""
        self._head.is_free()
        if not (seconds := self._head.busy_seconds()):
            self._lock.succeeded()
        elif seconds >= _STUCK_SECONDS:
            holder = head.holder_of(self._head.file.fileno())
            for worker, process in workers.ready().items():
                if holder in (None, process.pid) and _is_stopped(process.pid):
                    workers.replace(worker, "it was stopped while it held the records' lock")
                    return False
            cause = f"{f'process {holder}' if holder else 'another process'} keeps {self._state.records_head} locked"
            if self._lock.failed(cause):
                say(cause)
        return not seconds


def _leads_to(path: Path, file: Descriptor) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # `check_files` names the cause
        return True


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False
