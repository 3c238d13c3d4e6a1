"""`--copy`: filling a sandbox's memory with files that it may change and the host keeps as they are."""

import os
import stat
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gatekeeper.core import limits
from gatekeeper.core.errors import UsageError
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.sandbox.mounts.hiding import View, view_of
from gatekeeper.sandbox.spec import Mount, Spec

# For settings, not for data: a copy is held in memory.
DEPTH, ENTRIES, BYTES = 64, 50_000, 512 * limits.MIB


def copy_in(spec: Spec, root: Descriptor, hidden: Sequence[str | Path], masked: Mapping[Path, bytes]) -> None:
    """Copy into the `root` of a sandbox whose command has not started."""
    for copy in (*spec.copies, *spec.linked):
        view = view_of(copy.source, hidden) or View([], {}, [])
        try:
            holder = beneath.absolute(copy.source.parent)
            with spec.account.acting():
                copied = _copy(copy, holder, root, view, masked, spec.relinked)
            for path, status in copied.items():
                view.confirm(path, status)
        except OSError as error:
            where = "" if error.filename in (None, copy.source.name) else f" ({error.filename})"
            raise UsageError(
                f"--copy: cannot copy {copy.source} as {spec.account.name}: {error.strerror}{where}"
            ) from None
        except beneath.TooLarge as error:
            raise UsageError(f"--copy: {copy.source} has {error}. Mount it with --ro instead.") from None


def copy_tracked(
    spec: Spec, top: Path, sink: Descriptor, hidden: Sequence[str | Path], masked: Mapping[Path, bytes]
) -> None:
    """Copy the tracked files of the work tree around the workspace into a folder."""
    view, holder = view_of(top, hidden) or View([], {}, []), beneath.absolute(top.parent)
    try:
        with spec.account.acting():
            copied = _copy(Mount(top, PurePosixPath(".")), holder, sink, view, masked, {}, only=spec.tracked)
    except (OSError, beneath.TooLarge) as error:
        raise UsageError(f"cannot copy the tracked files of {top}: {error}. --no-git leaves them out.") from None
    for path, status in copied.items():
        view.confirm(path, status)


def _copy(
    copy: Mount,
    holder: Descriptor,
    root: Descriptor,
    view: View,
    masked: Mapping[Path, bytes],
    relinked: Mapping[PurePosixPath, str | None],
    only: Container[str] | None = None,
) -> dict[Path, os.stat_result]:
    """Make one copy, and give the entries of pinned folders that it copied."""
    size, pinned, copied = 0, set(view.pinned), {}

    def is_left_out(name: str) -> bool:
        if only is not None and name not in only:
            return True
        path = copy.source / name
        return path.parent in pinned and path not in pinned and path not in view.entries

    def place(folder: Descriptor, name: str, status: os.stat_result, target: PurePosixPath) -> None:
        nonlocal size
        if (size := size + status.st_size) > BYTES:
            raise beneath.TooLarge(f"more than {BYTES // limits.MIB} MiB")
        sink, mode = beneath.folder(root, target.parent, create=True), status.st_mode & 0o777
        if stat.S_ISDIR(status.st_mode):
            with suppress(FileExistsError):
                os.mkdir(target.name or ".", mode | 0o700, dir_fd=sink.fileno())
        elif stat.S_ISLNK(status.st_mode):
            if text := relinked.get(target, beneath.link_target(folder, name)):
                os.symlink(text, target.name, dir_fd=sink.fileno())
        elif stat.S_ISREG(status.st_mode):
            # Without O_CREAT for one that is there: the kernel may refuse that for another user's file.
            flags = os.O_TRUNC if beneath.status(sink, target.name) else os.O_CREAT
            file = Descriptor(
                os.open(target.name, os.O_WRONLY | os.O_NOFOLLOW | flags, mode | 0o600, dir_fd=sink.fileno())
            )
            original = beneath.open_file(folder, name)
            if (content := masked.get(copy.source / target.relative_to(copy.target))) is not None:
                beneath.copy_bytes(sealed_file(content), file, len(content))
            else:
                beneath.copy_bytes(original, file, status.st_size)
            if only is not None:  # git takes a file with the same time and size for unchanged
                os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))

    name = copy.source.name or "."
    top = os.lstat(name, dir_fd=holder.fileno())
    if not stat.S_ISDIR(top.st_mode) and not stat.S_ISREG(top.st_mode):
        raise UsageError(f"--copy: {copy.source} is neither a file nor a folder")
    place(holder, name, top, copy.target)
    if stat.S_ISDIR(top.st_mode):
        source = beneath.folder(holder, name)
        visits = beneath.walk(source, depth=DEPTH, count=ENTRIES, skip=is_left_out)
        for path, status, folder in visits:
            place(folder, path.rpartition("/")[2], status, copy.target / path)
            if copy.source / path in view.entries and not stat.S_ISLNK(status.st_mode):
                copied[copy.source / path] = status
    return copied
