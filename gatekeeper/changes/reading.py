"""Reading a run's overlay, and the workspace beneath it."""

import errno
import os
import stat
from pathlib import Path

from gatekeeper.changes import limits, model
from gatekeeper.changes.model import Change, Layer, Stamp
from gatekeeper.changes.store import Run
from gatekeeper.errors import GatekeeperError
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor

_BLOCK = 1 << 20


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_mode, status.st_uid, status.st_gid, status.st_size, status.st_ino, status.st_ctime_ns)


class Trees:
    def __init__(self, run: Run, state: Path) -> None:
        self.run = run
        self.upper = beneath.absolute(run.upper)
        workspace = Path(run.facts.workspace)
        try:
            self.workspace = beneath.absolute(workspace)
            is_same = os.fstat(self.workspace.fileno()).st_ino == run.facts.inode
        except (FileNotFoundError, NotADirectoryError):
            is_same = False
        if not is_same:
            raise GatekeeperError(f"{workspace} was moved or replaced since the run. Its changes are in {run.upper}.")
        own = (path for path in (state.resolve(), run.folder.parent) if path.is_relative_to(workspace))
        self._protected = {*run.facts.protected, *(str(path.relative_to(workspace)) for path in own)}

    def changes(self) -> list[Change]:
        try:
            layer = self._layer()
        except beneath.TooLarge as error:
            raise GatekeeperError(
                f"run {self.run.facts.id} left {error}, which is too much to review. "
                f"Remove some from {self.run.upper}, or discard the run."
            ) from None
        return model.changes(self.run.before(), layer, self, self._protected)

    def stamp(self, path: str) -> Stamp | None:
        status = beneath.status(self.workspace, path)
        return stamp_of(status) if status else None

    def names(self, path: str) -> list[str]:
        return beneath.names(self.workspace, path)

    def has_same_content(self, path: str) -> bool:
        stamp = self.stamp(path)
        if stamp is None or stamp.kind == "special":
            return False
        if stamp.kind == "symlink":
            return beneath.link_target(self.workspace, path) == beneath.link_target(self.upper, path)
        old, new = (beneath.open_file(top, path) for top in (self.workspace, self.upper))
        while (block := os.read(old.fileno(), _BLOCK)) == os.read(new.fileno(), _BLOCK):
            if not block:
                return True
        return False

    def _is_mount_point(self, path: str, status: os.stat_result) -> bool:
        if path not in self.run.facts.mount_points:
            return False
        return not beneath.names(self.upper, path) if stat.S_ISDIR(status.st_mode) else status.st_size == 0

    def _layer(self) -> Layer:
        entries: dict[str, Stamp | None] = {}
        opaque, size = set(), 0
        for path, status, holder in beneath.walk(self.upper, depth=limits.DEPTH, count=limits.ENTRIES):
            if self._is_mount_point(path, status):
                continue
            is_whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
            entries[path] = None if is_whiteout else stamp_of(status)
            if stat.S_ISDIR(status.st_mode) and _is_opaque(beneath.open_folder(holder, path.rpartition("/")[2])):
                opaque.add(path)
            if (size := size + status.st_size) > limits.BYTES:
                raise beneath.TooLarge(f"more than {limits.BYTES >> 30} GiB")
        return Layer(entries, opaque)


def _is_opaque(folder: Descriptor) -> bool:
    try:
        return os.getxattr(folder.fileno(), "user.overlay.opaque") == b"y"
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return False
