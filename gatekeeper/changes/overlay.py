"""Putting an overlay on a workspace for the length of a run."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gatekeeper.changes import limits
from gatekeeper.changes.reading import stamp_of
from gatekeeper.changes.store import Facts, Run, Store
from gatekeeper.errors import GatekeeperError, UsageError
from gatekeeper.linux import beneath, namespaces, syscalls
from gatekeeper.linux.files import Descriptor


class Overlay:
    def __init__(self, store: Store, run: Run) -> None:
        self.run = run
        self.began = False
        self._store = store

    def mount(self) -> None:
        """Over the workspace itself, in new mounts of this process's own, so that no other mount leads beneath it."""
        namespaces.unshare(os.CLONE_NEWNS)
        workspace = Path(self.run.facts.workspace)
        layers = [beneath.absolute(path) for path in (workspace, self.run.upper, self.run.work)]
        lower, upper, work = (f"/proc/self/fd/{layer.fileno()}" for layer in layers)
        # userxattr turns off redirects and metadata-only copies, so each changed file is whole and under its own name.
        options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr,index=off"
        try:
            syscalls.mount("overlay", lower, "overlay", syscalls.MS_NOSUID | syscalls.MS_NODEV, options)
        except OSError as error:
            raise GatekeeperError(
                f"--review cannot put an overlay on {workspace}: {os.strerror(error.errno or 0)}. It needs Linux 5.13, "
                f"and {self.run.folder.parent} on a filesystem such as ext4, XFS or Btrfs, not on NFS or an overlay."
            ) from None

    def begin(self, sandbox_id: str) -> None:
        self.run.facts.id = sandbox_id
        self.run.save()
        self._store.make_latest(self.run)
        self.began = True


@contextmanager
def overlay(folder: Path, workspace: Path, protected: Iterable[Path], mount_points: list[str]) -> Iterator[Overlay]:
    _refuse_inner_mounts(workspace)
    top = beneath.absolute(workspace)
    status = os.fstat(top.fileno())
    own = [str(path.relative_to(workspace)) for path in protected if path.is_relative_to(workspace)]
    store = Store(folder)
    run = store.new_run(Facts("", time.time(), str(workspace), status.st_ino, own, mount_points))
    made = Overlay(store, run)
    with run.held():
        try:
            _require_attributes(run.work)
            _note_workspace(run, top)
            # The top of an overlay takes its owner and mode from here.
            if namespaces.is_real_root():
                os.chown(run.upper, status.st_uid, status.st_gid)
            run.upper.chmod(status.st_mode & 0o7777)
            yield made
        finally:
            if not made.began:
                run.remove()


def _note_workspace(run: Run, top: Descriptor) -> None:
    skip = set(run.facts.protected).__contains__
    try:
        visits = beneath.walk(top, depth=limits.DEPTH, count=limits.WORKSPACE_ENTRIES, skip=skip, strict=False)
        run.save_before({path: stamp_of(status) for path, status, _ in visits})
    except beneath.TooLarge as error:
        raise UsageError(f"--review: {run.facts.workspace} has {error}. Choose a smaller workspace.") from None


def _require_attributes(folder: Path) -> None:
    """Without them the kernel still mounts an overlay, but cannot mark a folder as replaced."""
    try:
        os.setxattr(folder, "user.gatekeeper", b"")
    except OSError as error:
        raise GatekeeperError(
            f"--review needs extended attributes in {folder.parents[1]}: {error.strerror}. Choose another --state-dir."
        ) from None


def _refuse_inner_mounts(workspace: Path) -> None:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        name = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), line.split(b" ")[4])
        if workspace in (point := Path(os.fsdecode(name))).parents:
            raise UsageError(f"--review: {point} is a mount inside the workspace, which an overlay cannot show")
