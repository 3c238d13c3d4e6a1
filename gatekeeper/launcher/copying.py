"""`--copy`: filling a sandbox's memory with files that it may change and the host keeps as they are."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gatekeeper import limits
from gatekeeper.errors import UsageError
from gatekeeper.launcher.spec import Mount, Spec
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor

# For settings, not for data: a copy is held in memory.
_DEPTH, _ENTRIES, _BYTES = 64, 50_000, 512 * limits.MIB


def copy_in(spec: Spec, root: Descriptor, hidden: Sequence[Path]) -> None:
    """`root` is that of a sandbox whose command has not started. Links are copied as links."""
    for copy in spec.copies:
        if any(map(copy.source.is_relative_to, hidden)):
            raise UsageError(f"{copy.source} holds gatekeeper's state or a secret, so it cannot be copied")
        try:
            holder = beneath.absolute(copy.source.parent)
            with spec.account.acting():
                _copy(copy, holder, root, hidden)
        except OSError as error:
            where = "" if error.filename in (None, copy.source.name) else f" ({error.filename})"
            raise UsageError(
                f"--copy: cannot copy {copy.source} as {spec.account.name}: {error.strerror}{where}"
            ) from None
        except beneath.TooLarge as error:
            raise UsageError(f"--copy: {copy.source} has {error}. Mount it with --ro instead.") from None


def _copy(copy: Mount, holder: Descriptor, root: Descriptor, hidden: Sequence[Path]) -> None:
    size = 0

    def place(folder: Descriptor, name: str, status: os.stat_result, target: PurePosixPath) -> None:
        nonlocal size
        if (size := size + status.st_size) > _BYTES:
            raise beneath.TooLarge(f"more than {_BYTES // limits.MIB} MiB")
        sink, mode = beneath.folder(root, target.parent, create=True), status.st_mode & 0o777
        if stat.S_ISDIR(status.st_mode):
            with suppress(FileExistsError):
                os.mkdir(target.name, mode | 0o700, dir_fd=sink.fileno())
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(beneath.link_target(folder, name), target.name, dir_fd=sink.fileno())
        elif stat.S_ISREG(status.st_mode):
            # Without O_CREAT for one that is there: the kernel may refuse that for another user's file.
            flags = os.O_TRUNC if beneath.status(sink, target.name) else os.O_CREAT
            file = Descriptor(
                os.open(target.name, os.O_WRONLY | os.O_NOFOLLOW | flags, mode | 0o600, dir_fd=sink.fileno())
            )
            beneath.pour(beneath.open_file(folder, name), file, status.st_size)

    name = copy.source.name or "."
    top = os.lstat(name, dir_fd=holder.fileno())
    if not stat.S_ISDIR(top.st_mode) and not stat.S_ISREG(top.st_mode):
        raise UsageError(f"--copy: {copy.source} is neither a file nor a folder")
    place(holder, name, top, copy.target)
    if stat.S_ISDIR(top.st_mode):
        source = beneath.folder(holder, name)
        visits = beneath.walk(source, depth=_DEPTH, count=_ENTRIES, skip=lambda path: copy.source / path in hidden)
        for path, status, folder in visits:
            place(folder, path.rpartition("/")[2], status, copy.target / path)
