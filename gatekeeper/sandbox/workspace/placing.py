"""Making one path in a tree the same as in another, while either may be changing.

A file takes its place by a rename, which writes through neither a symbolic nor a hard link. One that has only grown is
added to, so that `tail -f` goes on working, and one that a program has open for writing can be written in place.
Set-id bits are never carried over.
"""

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from gatekeeper.linux import namespaces
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.review.model import Stamp
from gatekeeper.sandbox.review.tree import Tree, stamp_of

_BLOCK = 1 << 20
_OWN_TEMPORARY = f".gatekeeper-{os.urandom(4).hex()}"
_TEMPORARY = re.compile(r"(?:^|/)\.gatekeeper-[0-9a-f]{24}\Z")
_keeps_owners = cache(namespaces.is_real_root)


class ChangedMeanwhile(Exception):
    """One side changed while it was being copied."""


def is_same(source: Tree, sink: Tree, path: str, new: Stamp, old: Stamp | None) -> bool:
    """Whether a file or link has the same content in both."""
    if old is None or (old.kind, old.size) != (new.kind, new.size):
        return False
    if new.kind == "symlink":
        return source.target(path) == sink.target(path)
    return new.kind == "file" and _begin_alike(source.file(path), sink.file(path), new.size)


def is_beginning(source: Tree, sink: Tree, path: str) -> bool:
    """Whether the sink's file is the source's with more at its end."""
    short, long = source.file(path), sink.file(path)
    size = os.fstat(short.fileno()).st_size
    return size < os.fstat(long.fileno()).st_size and _begin_alike(short, long, size)


def is_temporary(path: str) -> bool:
    """Whether this run or another is about to rename it."""
    return bool(_TEMPORARY.search(path))


def is_own_temporary(path: str) -> bool:
    return _OWN_TEMPORARY in path


def refresh_listing(view: Tree, path: str) -> None:
    """Make an overlay list a folder afresh. While the folder is open, only a change through the overlay does that."""
    folder, name = view.folder(path), _temporary_name()
    os.mknod(name, dir_fd=folder.fileno())
    os.unlink(name, dir_fd=folder.fileno())


def make_folder(sink: Tree, path: str, new: Stamp) -> None:
    holder, name = sink.parent(path)
    os.mkdir(name, 0o700, dir_fd=holder.fileno())
    made = sink.folder(path)
    if _keeps_owners():
        os.fchown(made.fileno(), new.owner, new.group)
    os.fchmod(made.fileno(), stat.S_IMODE(new.mode))


def change_folder_mode(sink: Tree, path: str, new: Stamp) -> None:
    folder = sink.folder(path)
    old = os.fstat(folder.fileno())
    if old.st_uid == new.owner and old.st_mode & 0o777 != new.permissions:
        os.fchmod(folder.fileno(), new.permissions | (old.st_mode & (stat.S_ISGID | stat.S_ISVTX)))


def remove(sink: Tree, path: str, old: Stamp) -> None:
    holder, name = sink.parent(path)
    (os.rmdir if old.kind == "folder" else os.unlink)(name, dir_fd=holder.fileno())


def place(
    source: Tree,
    sink: Tree,
    path: str,
    new: Stamp,
    check: Callable[[], None],
    content: bytes | None,
    *,
    unfinished: Callable[[Stamp], None] = lambda _: None,
    in_place: bool = False,
) -> Stamp:
    """Copy a file or link, and give its new stamp. `content` stands in for the source's. `check` may stop it.

    If writing to the existing file fails, `unfinished` gets the stamp that this has left on it.
    """
    holder, name = sink.parent(path)
    if new.kind == "symlink":
        _install(sink, path, partial(_symlink, source.target(path)), check, via_git=True)
        link = sink.open(path, os.O_PATH)
        if not stat.S_ISLNK(os.fstat(link.fileno()).st_mode):
            raise ChangedMeanwhile
        if _keeps_owners():
            os.chown(f"/proc/self/fd/{link.fileno()}", new.owner, new.group)  # the link itself, and not its target
        return stamp_of(os.fstat(link.fileno()))
    original = source.file(path)
    if content is None and os.fstat(original.fileno()).st_ino != new.inode:
        raise ChangedMeanwhile
    if content is None and (file := _writable(sink, path, new, may_shrink=in_place)):
        size = os.fstat(file.fileno()).st_size
        has_grown = size <= new.size and _begin_alike(original, file, size)
        if has_grown or in_place:
            check()
            try:
                if not has_grown:
                    _overwrite(original, file, min(size, new.size))
                if size != new.size:
                    _fill(original, file, size, new.size)
                _copy_mode_and_times(original, file, new)
            except (OSError, ChangedMeanwhile):
                unfinished(stamp_of(os.fstat(file.fileno())))
                raise
            return stamp_of(os.fstat(file.fileno()))
    file, temporary = _new_file(holder)
    try:
        if content is None:
            _fill(original, file, 0, new.size)
        else:
            with os.fdopen(file.fileno(), "wb", closefd=False) as stream:
                stream.write(content)
        if _keeps_owners():
            os.fchown(file.fileno(), new.owner, new.group)
        _copy_attributes(original, file)
        _copy_mode_and_times(original, file, new)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=holder.fileno())
        raise
    if temporary:
        _rename(holder, temporary, holder, name, check)
    else:
        _install(sink, path, partial(_link, file), check, via_git=content is None)  # a mask must not touch `.git`
    return stamp_of(os.fstat(file.fileno()))


def _symlink(target: str, folder: Descriptor, name: str) -> None:
    os.symlink(target, name, dir_fd=folder.fileno())


def _link(file: Descriptor, folder: Descriptor, name: str) -> None:
    os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=folder.fileno(), follow_symlinks=True)


def _install(
    sink: Tree, path: str, make: Callable[[Descriptor, str], None], check: Callable[[], None], *, via_git: bool
) -> None:
    """Give a new file its name. Any temporary name lies in `.git`, since one that vanishes stops `git add`."""
    holder, name = sink.parent(path)
    check()
    with suppress(FileExistsError):
        make(holder, name)
        return
    if via_git:
        with suppress(OSError):
            make(staging := sink.folder(".git"), temporary := _temporary_name())
            _rename(staging, temporary, holder, name, check)
            return
    make(holder, temporary := _temporary_name())
    _rename(holder, temporary, holder, name, check)


def _temporary_name() -> str:
    return _OWN_TEMPORARY + os.urandom(8).hex()


def _new_file(holder: Descriptor) -> tuple[Descriptor, str]:
    """Make a file, with no name where the filesystem allows, so that nobody meets half of it."""
    try:
        return Descriptor(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=holder.fileno())), ""
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
    name = _temporary_name()
    return Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=holder.fileno())), name


def _rename(staging: Descriptor, temporary: str, holder: Descriptor, name: str, check: Callable[[], None]) -> None:
    try:
        check()
        os.rename(temporary, name, src_dir_fd=staging.fileno(), dst_dir_fd=holder.fileno())
    except BaseException:
        os.unlink(temporary, dir_fd=staging.fileno())
        raise


def _writable(sink: Tree, path: str, new: Stamp, *, may_shrink: bool) -> Descriptor | None:
    try:
        status = sink.status(path)
        if status is None or not stat.S_ISREG(status.st_mode) or (status.st_size > new.size and not may_shrink):
            return None
        file = sink.open(path, os.O_RDWR | os.O_NONBLOCK)
    except OSError:  # such as a program that is running
        return None
    old = os.fstat(file.fileno())
    is_own = os.path.samestat(old, status) and (old.st_nlink, old.st_uid, old.st_gid) == (1, new.owner, new.group)
    return file if is_own else None


def _overwrite(source: Descriptor, sink: Descriptor, size: int) -> None:
    """Write the blocks that differ."""
    position = 0
    while (position := min(_next_data(source, position, size), _next_data(sink, position, size))) < size:
        if not (block := os.pread(source.fileno(), min(_BLOCK, size - position), position)):
            raise ChangedMeanwhile
        is_same = block == os.pread(sink.fileno(), len(block), position)
        position += len(block) if is_same else os.pwrite(sink.fileno(), block, position)


def _begin_alike(one: Descriptor, other: Descriptor, size: int) -> bool:
    """Whether two files begin with the same bytes. Where both have a hole, nothing is read."""
    position = 0
    while (position := min(_next_data(one, position, size), _next_data(other, position, size))) < size:
        count = min(_BLOCK, size - position)
        if os.pread(one.fileno(), count, position) != os.pread(other.fileno(), count, position):
            return False
        position += count
    return True


def _fill(source: Descriptor, sink: Descriptor, position: int, size: int) -> None:
    """Copy the rest of a file. Holes stay holes."""
    while (position := _next_data(source, position, size)) < size:
        end = min(os.lseek(source.fileno(), position, os.SEEK_HOLE), size)
        os.lseek(sink.fileno(), position, os.SEEK_SET)
        if not (sent := os.sendfile(sink.fileno(), source.fileno(), position, end - position)):
            raise ChangedMeanwhile
        position += sent
    os.ftruncate(sink.fileno(), size)


def _next_data(file: Descriptor, position: int, size: int) -> int:
    try:
        return os.lseek(file.fileno(), position, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return size


def _copy_mode_and_times(source: Descriptor, sink: Descriptor, new: Stamp) -> None:
    os.fchmod(sink.fileno(), new.permissions)
    status = os.fstat(source.fileno())
    os.utime(sink.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_attributes(source: Descriptor, sink: Descriptor) -> None:
    """Copy the ACL and users' own attributes, where both filesystems have them."""
    with suppress(OSError):
        for name in os.listxattr(source.fileno()):
            if name == "system.posix_acl_access" or (name.startswith("user.") and not name.startswith("user.overlay.")):
                os.setxattr(sink.fileno(), name, os.getxattr(source.fileno(), name))
