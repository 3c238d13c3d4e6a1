"""Compressing the rotated files, a block at a time. The daemons of a state directory take turns."""

import asyncio
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path

from gatekeeper.audit import archive
from gatekeeper.audit.archive import DamagedArchive, Index, RecordFile
from gatekeeper.config.state_dir import COMPRESSED, StateDir
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Job
from gatekeeper.linux.files import Descriptor

SETTLE_SECONDS = 60  # after a file's last record, in which a program that ships its lines can finish it

_POLL_SECONDS = 5
_PATIENCE_SECONDS = 300
_SYNCED_BLOCKS = 16  # so that no one sync is long
_COMPARED_LINES = 2000  # in one step
_SPARED_BYTES = 16 * limits.MIB  # of the disk, since the next record matters more


async def keep_compressed(state: StateDir, is_wanted: Callable[[], bool]) -> None:
    job = Job("compressing the records", _PATIENCE_SECONDS)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if is_wanted():
                with closing(steps(state, time.time() - SETTLE_SECONDS)) as work:
                    for _ in work:
                        await asyncio.sleep(0.001)
            job.succeeded()
        except (OSError, GatekeeperError) as error:
            job.failed(str(error))


def steps(state: StateDir, before: float) -> Generator[None]:
    """Compresses each rotated file that was last written before a time. It yields after each block."""
    paths = [*state.archives_of(state.audit), *state.archives_of(state.violations)]
    if not (paths := [path for path in paths if path.suffix != COMPRESSED]):
        return
    with closing(Descriptor(os.open(state.archive, os.O_RDONLY))) as folder:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        draft, conflicts = state.archive / ".compressing", []
        try:
            for path in paths:
                with suppress(FileNotFoundError):  # it has been pruned
                    if (status := path.stat()).st_size and status.st_mtime <= before:
                        if not (yield from _has_all_of(path, other := archive.other_form(path))):
                            conflicts.append(f"{other} has records that {path.name} lacks. Delete the wrong one.")
                        elif (yield from _write(path, draft)):
                            _replace(path, draft, status, folder)
                        else:
                            break
        finally:
            draft.unlink(missing_ok=True)
            fcntl.flock(folder, fcntl.LOCK_UN)  # a forked child may have a copy of the descriptor
    if conflicts:
        raise GatekeeperError(conflicts[0])


def _has_all_of(path: Path, compressed: Path) -> Generator[None, None, bool]:
    """Whether a plain file has all that can be read of its compressed form, if there is one, which it is to replace.

    It has after a kill. One that another program unpacked or restored may be incomplete, or edited.
    """
    with suppress(FileNotFoundError, DamagedArchive), path.open("rb") as file, compressed.open("rb") as other:
        for number, line in enumerate(archive.plain(compressed, other), start=1):
            if file.read(len(line)) != line:
                return False
            if number % _COMPARED_LINES == 0:
                yield
    return True


def _write(path: Path, draft: Path) -> Generator[None, None, bool]:
    """Gives False if the disk has too little room."""
    index = Index()
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        for _, text in RecordFile.open(path).blocks():
            if (disk := shutil.disk_usage(draft)).total and disk.free < _SPARED_BYTES:
                return False
            if archive.unpacked(frame := archive.packed(text), len(text)) != text:
                raise GatekeeperError(f"{path} did not unpack to what it was")
            file.write(frame)
            index.add(text, len(frame))
            if len(index.blocks) % _SYNCED_BLOCKS == 0:
                os.fdatasync(file.fileno())
            yield
        file.write(index.frame())
        file.flush()
        os.fsync(file.fileno())
    return True


def _replace(path: Path, draft: Path, status: os.stat_result, folder: Descriptor) -> None:
    """The plain file goes only once the other is on the disk. While both are there, readers take the plain one."""
    if path.stat().st_mtime_ns != status.st_mtime_ns:
        return
    os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))  # `records.keep` counts from this
    draft.replace(compressed := archive.other_form(path))
    os.fsync(folder.fileno())
    try:
        path.unlink()
    except FileNotFoundError:  # another daemon has just pruned it
        compressed.unlink(missing_ok=True)
