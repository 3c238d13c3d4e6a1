"""Making the mount points in the host's folders. Bubblewrap would make them as root, and through a sandbox's links."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path, PurePath

from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.spec import Spec


def make_home(spec: Spec) -> None:
    if spec.home is None or os.path.isdir(spec.home):
        return
    try:
        nearest = next(folder for folder in spec.home.parents if folder.exists())
        top = beneath.absolute(nearest)
        with spec.account.acting():
            holder, name = beneath.parent(top, spec.home.relative_to(nearest), create=True)
            os.mkdir(name, 0o700, dir_fd=holder.fileno())
    except OSError as error:
        raise UsageError(f"--home: {spec.account.name} cannot make {spec.home}: {error.strerror}") from None


def refuse_links(spec: Spec) -> None:
    for mount in spec.mounted():
        if outer := spec.covering(mount.target):
            inner = mount.target.relative_to(outer.target)
            for step in (inner, *inner.parents):
                if os.path.islink(outer.source / step):
                    raise UsageError(f"cannot mount at {mount.target}: {outer.source / step} is a link")


def inside(folder: PurePath, spec: Spec) -> list[str]:
    targets = (*(mount.target for mount in spec.mounted()), *spec.other_work_trees)
    return [str(target.relative_to(folder)) for target in targets if folder in target.parents]


def make(spec: Spec) -> None:
    for mount in spec.mounted():
        outer = spec.covering(mount.target)
        if outer is None or not outer.writable:
            continue
        top, inner, is_folder = (
            beneath.absolute(outer.source),
            mount.target.relative_to(outer.target),
            mount.source.is_dir(),
        )
        with spec.account.acting():
            if is_folder:
                beneath.folder(top, inner, create=True)
            elif beneath.status(top, inner) is None:
                holder, name = beneath.parent(top, inner, create=True)
                os.mknod(name, stat.S_IFREG | 0o644, dir_fd=holder.fileno())


def confirm(spec: Spec, root: Descriptor, views: Mapping[Path, Descriptor]) -> None:
    """Raise if another sandbox swapped a source for a link between its check and its mount.

    `views` has the overlays on the workspace and then its repository, whose files have other numbers than the host's.
    """
    for mount in {mount.target: mount for mount in spec.mounts}.values():
        wanted, mounted = as_shown(mount.source, views), beneath.status(root, mount.target)
        if wanted is None or (mounted is not None and not os.path.samestat(wanted, mounted)):
            raise GatekeeperError(f"{mount.source} was replaced while the sandbox was being made")


def as_shown(path: Path, views: Mapping[Path, Descriptor]) -> os.stat_result | None:
    """The status that a path of the host's has in the sandbox."""
    if top := next((top for top in views if path.is_relative_to(top)), None):
        return beneath.status(views[top], path.relative_to(top))
    return beneath.status(beneath.absolute(Path("/")), path)
