"""Writing changes to the workspace.

Everything new is first copied to a staging folder there, so a full disk stops it before any change. Each then takes
its place by a rename, which writes through neither a symbolic nor a hard link. The overlay is only read, so an apply
that is interrupted can be run again.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import beneath, namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.review.model import Change, Stamp, is_folder
from gatekeeper.sandbox.review.reading import Trees
from gatekeeper.sandbox.review.tree import Tree


def apply(trees: Trees, changes: Sequence[Change]) -> None:
    """Write changes, which must have no conflict."""
    top, name = trees.workspace, f".gatekeeper-{trees.run.folder.name}"
    with suppress(FileNotFoundError):
        beneath.remove_tree(top, name)
    os.mkdir(name, 0o700, dir_fd=top.fileno())
    try:
        staging = beneath.open_folder(top, name)
        if os.fstat(staging.fileno()).st_uid != os.geteuid():
            raise GatekeeperError("something else is changing the workspace; nothing was applied")
        _stage(trees, changes, staging)
        syscalls.sync_filesystem(staging.fileno())
        for change in changes:
            _check(trees, change)
        _commit(trees, changes, staging)
        syscalls.sync_filesystem(staging.fileno())
    finally:
        beneath.remove_tree(top, name)


def _stage(trees: Trees, changes: Sequence[Change], staging: Descriptor) -> None:
    # The kernel gave each file in the overlay the owner that it would have had without one.
    keeps_owners, here = namespaces.is_real_root(), staging.fileno()
    for number, change in enumerate(changes):
        new, name = change.new, str(number)
        if new is None:
            continue
        if new.kind == "folder":
            os.mkdir(name, 0o700, dir_fd=here)
        elif new.kind == "symlink":
            os.symlink(beneath.link_target(trees.upper, change.path), name, dir_fd=here)
        else:
            file = Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=here))
            if staged := trees.staged(trees.upper, change.path):  # a review shows none of an index's caches
                with open(file.fileno(), "wb", closefd=False) as output:
                    output.write(staged.without_caches(Tree(trees.upper).read(change.path)))
            else:
                beneath.copy_bytes(beneath.open_file(trees.upper, change.path), file, new.size)
        if new.kind != "symlink":
            os.chmod(name, new.permissions, dir_fd=here)
        if keeps_owners:
            os.chown(name, new.owner, new.group, dir_fd=here, follow_symlinks=False)


def _check(trees: Trees, change: Change) -> None:
    now = trees.stamp(change.path)
    if now != change.old and not (is_folder(now) and is_folder(change.old)):
        raise GatekeeperError(f"the host changed {change.path} just now; nothing was applied")


def _commit(trees: Trees, changes: Sequence[Change], staging: Descriptor) -> None:
    for change in reversed(changes):
        if change.old and (change.new is None or is_folder(change.old) != is_folder(change.new)):
            holder, name = beneath.parent(trees.workspace, change.path)
            (os.rmdir if is_folder(change.old) else os.unlink)(name, dir_fd=holder.fileno())
    for number, change in enumerate(changes):
        if change.old and change.new and is_folder(change.old) and is_folder(change.new):
            _change_mode(beneath.open_folder(trees.workspace, change.path), change.old, change.new)
        elif change.new:
            holder, name = beneath.parent(trees.workspace, change.path)
            os.rename(str(number), name, src_dir_fd=staging.fileno(), dst_dir_fd=holder.fileno())


def _change_mode(folder: Descriptor, old: Stamp, new: Stamp) -> None:
    os.fchmod(folder.fileno(), new.permissions | (old.mode & (stat.S_ISGID | stat.S_ISVTX)))
