"""Bubblewrap's arguments for what a sandbox can see."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path, PurePosixPath

from msgspec import Struct

from gatekeeper.core.errors import UsageError
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux import beneath
from gatekeeper.pki import trust
from gatekeeper.sandbox.environment import TRUST_BUNDLE
from gatekeeper.sandbox.mounts import hiding, system_settings
from gatekeeper.sandbox.mounts.hiding import View
from gatekeeper.sandbox.spec import HOME, SCRATCH, SYSTEM, WORKSPACE, Account, Mount, Spec

_PINNED_ENTRIES = 2000  # each is a mount, and bubblewrap takes 9,000 arguments
_FOR_A_SHELL = tuple(Path(top, name) for top in ("/", "/usr") for name in ("bin", "lib", "lib64"))
_IN_SCRATCH = tuple(f"{top}/" for top in (*SCRATCH, WORKSPACE))


class File(Struct, frozen=True):
    """A file that is made for the sandbox. `over` is the mount whose file of that name it covers."""

    target: PurePosixPath
    content: bytes
    over: Mount | None = None


def views(spec: Spec, provisions: Provisions, masked: Collection[Path]) -> dict[Mount, View]:
    """The views of the read-only mounts, the system's among them, in which something is hidden."""
    names: list[str | Path] = [*provisions.hidden_paths, *hiding.default_state_folders(spec.account)]
    left_out = [*spec.left_out, *system_settings.secrets()]
    read_only = [mount for mount in (*_system_mounts(bool(spec.image)), *spec.mounts) if not mount.writable]
    concerned = hiding.concerned([mount.source for mount in read_only], names, [*left_out, *masked])
    read_only = [mount for mount in read_only if mount.source in concerned]
    found = {mount: hiding.view_of(mount.source, [*names, *_beneath(mount, masked)], left_out) for mount in read_only}
    for view, path in product(filter(None, found.values()), spec.emptied):
        view.entries.pop(path, None)  # an empty file takes its place
    return {mount: view for mount, view in found.items() if view}


def masks(mounts: Sequence[Mount], masked: Mapping[Path, bytes]) -> Iterator[File]:
    for mount in (mount for mount in mounts if not mount.writable):
        for path in (path for path in masked if path.is_relative_to(mount.source)):
            yield File(mount.target / path.relative_to(mount.source), masked[path], mount)


def _beneath(mount: Mount, paths: Collection[Path]) -> list[Path]:
    return [path for path in paths if mount.source in path.parents]


def arguments(
    spec: Spec, more: Iterable[Mount], files: dict[File, int], provisions: Provisions, shown: dict[Mount, View]
) -> Iterator[str]:
    """The options that build the sandbox's files. `files` has a descriptor for each, and `shown` is from `views`."""
    for folder in SYSTEM:
        if folder.is_symlink():
            yield from ("--symlink", str(folder.readlink()), str(folder))
    yield from ("--proc", "/proc", "--dev", "/dev", "--chmod", "1777", "/dev/shm")
    if not spec.directory.is_relative_to(WORKSPACE):
        yield from ("--symlink", str(spec.directory), str(WORKSPACE))
    for scratch in spec.scratch:
        yield from _parents(scratch)
        yield from ("--perms", "1777" if "tmp" in str(scratch) else "0777", "--tmpfs", str(scratch))
    for link, end in spec.links.items():
        yield from (*_parents(link), "--symlink", str(end), str(link))
    for file, descriptor in files.items():
        if file.over is None:
            yield from _new_file(file.target, descriptor)
    for alias in trust.SYSTEM_BUNDLES:
        if alias != TRUST_BUNDLE:
            yield from _parents(PurePosixPath(alias))
            yield from ("--symlink", TRUST_BUNDLE, alias)
    system = _system_mounts(bool(spec.image))
    ordered = [*system, *sorted([*more, *spec.mounts], key=lambda mount: len(mount.target.parts))]
    hidden = [Path(name).resolve() for name in provisions.hidden_paths]
    for position, mount in enumerate(ordered):
        if mount in ordered[position + 1 :]:
            continue  # its repeat would hide it, and the files that cover it
        yield from _parents(mount.target)
        if mount in shown:
            yield from _pinned(mount, shown[mount], spec.account)
        else:
            yield from ("--bind" if mount.writable else "--ro-bind", str(mount.source), str(mount.target))
        for file, descriptor in files.items():
            if file.over == mount:
                yield from ("--perms", "0644", "--ro-bind-data", str(descriptor), str(file.target))
        if mount in shown:
            yield from ("--remount-ro", str(mount.target))
        if mount.writable and mount in spec.mounts:
            yield from _protections(mount, hidden, provisions)
    for top in spec.other_work_trees:
        if spec.repository and top.is_relative_to(spec.repository):
            yield from ("--tmpfs", str(top), "--dir", str(top / ".git"), "--remount-ro", str(top))
        else:
            yield from (*_parents(top / ".git"), "--dir", str(top / ".git"))


def empty_folder(target: PurePosixPath) -> list[str]:
    return [*_parents(target), "--perms", "0777", "--tmpfs", str(target)]


def empty_file(copy: Mount, descriptor: int) -> list[str]:
    mode = "0777" if copy.source.stat().st_mode & 0o111 else "0666"
    return [*_parents(copy.target), "--perms", mode, "--bind-data", str(descriptor), str(copy.target)]


@cache
def _system_mounts(for_image: bool) -> list[Mount]:
    """For an image, only what a shell needs, so that there is room for a mount at /usr/src or /usr/local."""
    folders, settings = (_FOR_A_SHELL, []) if for_image else (SYSTEM, system_settings.paths())
    real = [path for path in folders if path.is_dir() and not (path in SYSTEM and path.is_symlink())]
    return [Mount(path.resolve(), PurePosixPath(path)) for path in (*real, *settings)]


def _pinned(mount: Mount, view: View, account: Account) -> Iterator[str]:
    def target(path: Path) -> str:
        return str(mount.target / path.relative_to(mount.source))

    if len(view.entries) > _PINNED_ENTRIES:
        raise UsageError(
            f"{mount.source} has more than {_PINNED_ENTRIES:,} entries in the folders that lead to gatekeeper's state "
            f"or a secret, such as {view.pinned[-1]}. Mount something narrower, or move the secret."
        )
    yield from ("--tmpfs", str(mount.target))
    for folder in (*view.pinned[1:], *view.emptied):
        yield from ("--perms", "0755", "--dir", target(folder))
    for path, status in view.entries.items():
        if not stat.S_ISLNK(status.st_mode):
            yield from ("--ro-bind-try", str(path), target(path))
        else:
            with suppress(OSError):  # it has gone since
                yield from ("--symlink", str(path.readlink()), target(path))
    for folder in reversed(view.pinned):
        yield from ("--chmod", f"0{_rights(folder, account) * 0o111:03o}", target(folder))


def _rights(folder: Path, account: Account) -> int:
    """The bits for reading and entering that the command has on the host. The pinned folder has another owner."""
    if account.is_hosts_root:  # without its capabilities
        status = folder.stat()
        return status.st_mode >> (6 if status.st_uid == 0 else 3 if status.st_gid == account.gid else 0) & 0o5
    holder = beneath.absolute(folder)
    with account.acting():
        return sum(bit for bit in (os.R_OK, os.X_OK) if os.access(".", bit, dir_fd=holder.fileno(), effective_ids=True))


def _new_file(target: PurePosixPath, descriptor: int) -> Iterator[str]:
    if target.is_relative_to(HOME):
        # Under sudo, bubblewrap's user owns these, and the command's user must still be able to change them.
        for parent in reversed(target.relative_to(HOME).parents[:-1]):
            yield from ("--perms", "0777", "--dir", str(HOME / parent))
        yield from ("--perms", "0666", "--file", str(descriptor), str(target))
    else:
        yield from _parents(target)
        yield from ("--perms", "0644", "--file", str(descriptor), str(target))


def _parents(target: PurePosixPath) -> Iterator[str]:
    # Left to itself, bubblewrap makes some of them 0700, which shuts out a user other than its own.
    parent = ""
    for name in target.parts[1:-1]:
        parent += f"/{name}"
        yield from ("--perms", "0777" if parent.startswith(_IN_SCRATCH) else "0755", "--dir", parent)


def _protections(mount: Mount, hidden: list[Path], provisions: Provisions) -> Iterator[str]:
    """Keep the daemon's keys, records, secrets and rules from the sandbox, even inside a writable mount."""
    fixed = [Path(name).resolve() for name in provisions.read_only_paths]
    for path in hidden:
        if mount.source.is_relative_to(path):
            raise UsageError(f"{mount.source} holds gatekeeper's state or a secret, so it cannot be mounted")
    for name in (*provisions.hidden_paths, *provisions.read_only_paths):
        for step in (Path(name), *Path(name).parents):
            if os.path.islink(step) and step.parent.resolve().is_relative_to(mount.source):
                raise UsageError(f"the sandbox could replace the link {step}: use {Path(name).resolve()} instead")
    hidden = [path for path in hidden if not any(parent in hidden for parent in path.parents)]
    for path in hidden:
        # A mask is lost when the file is replaced. The sandbox could then put a link to any file in its place.
        if path.is_relative_to(mount.source) and not os.path.isdir(path):
            raise UsageError(f"the sandbox could replace the secret in {path}. Move it out of {mount.source}.")
    inside = [path for path in {*hidden, *fixed} if path.is_relative_to(mount.source) and os.path.exists(path)]
    inside = [path for path in inside if not any(parent in hidden for parent in path.parents)]
    # A mount point cannot be renamed, so neither can the folders that lead to these paths.
    for folder in sorted({parent for path in inside for parent in path.relative_to(mount.source).parents[:-1]}):
        yield from ("--bind", str(mount.source / folder), str(mount.target / folder))
    for path in sorted(inside):
        target = str(mount.target / path.relative_to(mount.source))
        if path.is_dir():
            yield from ("--tmpfs", target, "--remount-ro", target)
        else:
            yield from ("--ro-bind", "/dev/null" if path in hidden else str(path), target)
