"""Letting a container rebuild its trust bundle, as `update-ca-certificates` does.

Nothing can be renamed over a mounted file. So the hook puts a layer in memory over the bundle's folder, in which the
bundle is an ordinary file. Another layer adds it to the certificates that a rebuild starts from.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gatekeeper.core.limits import MIB
from gatekeeper.linux import beneath, namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.environment import TRUST_BUNDLE

LAYER_BYTES = 16 * MIB

# Where Debian and Alpine, Fedora, and openSUSE take local certificates from.
_SOURCES = ("usr/local/share/ca-certificates", "etc/pki/ca-trust/source/anchors", "etc/pki/trust/anchors")
_IN_ROOT = syscalls.RESOLVE_IN_ROOT | syscalls.RESOLVE_NO_MAGICLINKS
_IN_IMAGE = _IN_ROOT | syscalls.RESOLVE_NO_XDEV
_FLAGS = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC


def make_replaceable(pid: int, root_path: Path, mounted: Sequence[str]) -> None:
    """Moves this process into a container that is being created, and adds the layers. Raises OSError.

    `mounted` are the paths of the container's mounts. After a failure it still has the mounted bundle.
    """
    _enter(pid)
    root = Descriptor(os.open(root_path, os.O_PATH | os.O_DIRECTORY))
    bundle = _resolved(root, TRUST_BUNDLE)
    others = [path for path in (_resolved(root, each) for each in mounted) if path != bundle]
    os.close(syscalls.openat2(root.fileno(), str(bundle.parent), os.O_PATH, _IN_IMAGE))  # it must not be in a volume
    file = beneath.open_file(root, bundle)
    certificates = os.read(file.fileno(), LAYER_BYTES)
    # With none of them, the package may be installed later.
    source = next((each for each in _SOURCES if beneath.status(root, each)), _SOURCES[0])
    for path in (Path(source, "gatekeeper.crt"), bundle):
        _add_layer(root, path, certificates, [other for other in others if path.parent in other.parents])


def _enter(pid: int) -> None:
    mounts = Descriptor(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
    if os.path.samestat(os.fstat(mounts.fileno()), Path("/proc/self/ns/mnt").stat()):
        raise OSError("the container has no mount namespace of its own")
    if namespaces.enter_owner(mounts.fileno()):
        os.setgid(0)
        os.setuid(0)
    os.setns(mounts.fileno(), os.CLONE_NEWNS)
    os.umask(0o022)


def _add_layer(root: Descriptor, path: Path, content: bytes, inner: list[Path]) -> None:
    """Gives a folder a file, and keeps that and any later change there in memory. The `inner` mounts stay in view."""
    lower = beneath.folder(root, path.parent, create=True)
    status, sources = os.fstat(lower.fileno()), [_opened(root, each) for each in inner]
    with ExitStack() as undo:
        syscalls.mount("tmpfs", _through(lower), "tmpfs", _FLAGS, f"size={LAYER_BYTES},nr_inodes=16k")
        memory = beneath.folder(root, path.parent)
        undo.callback(syscalls.unmount, _through(memory))
        upper, work = _through(memory) / "upper", _through(memory) / "work"
        work.mkdir()
        upper.mkdir()
        (upper / path.name).write_bytes(content)
        with suppress(OSError):  # the owner may have no id in the container
            os.chown(upper, status.st_uid, status.st_gid)
        upper.chmod(stat.S_IMODE(status.st_mode))
        layers = f"lowerdir={_through(lower)},upperdir={upper},workdir={work}"
        syscalls.mount("overlay", _through(memory), "overlay", _FLAGS, layers)
        undo.callback(syscalls.unmount, _through(memory))  # which takes the topmost mount there
        for each, source in zip(inner, sources, strict=True):
            target = _opened(root, each)
            syscalls.mount(str(_through(source)), _through(target), flags=syscalls.MS_BIND | syscalls.MS_REC)
        undo.pop_all()


def _opened(root: Descriptor, path: str | Path) -> Descriptor:
    return Descriptor(syscalls.openat2(root.fileno(), str(path), os.O_PATH, _IN_ROOT))


def _resolved(root: Descriptor, path: str) -> Path:
    """A path in the container, with no link left in it."""
    opened = _opened(root, path)
    return _through(opened).readlink().relative_to(_through(root).readlink())


def _through(opened: Descriptor) -> Path:
    return Path(f"/proc/self/fd/{opened.fileno()}")
