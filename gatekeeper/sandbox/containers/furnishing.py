"""Giving a started container the mounts and files of a sandbox, in place of all that podman gave it.

Bubblewrap builds the mounts as it does for any run, in a sandbox that runs no command. They are cloned from there, so
what is hidden, masked or read-only is decided in one place.
"""

import array  # noqa: F401 - `send_fds` imports it, when that is no longer possible
import os
import shutil
import socket
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import printable
from gatekeeper.linux import beneath, namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.containers.layout import Layout, with_account
from gatekeeper.sandbox.mounts import trust_stores
from gatekeeper.sandbox.spec import Account, Spec

_CLONE_NEWCGROUP = 0x2000000  # some builds of Python lack it
_TABLE_BYTES = 4 * limits.MIB  # of an image's /etc/passwd or /etc/group


def furnish(container: int, model: int, layout: Layout, spec: Spec, bounds: Bounds) -> list[Descriptor]:
    """Fit out a container from the sandbox `model`, each named by a pid. Gives the namespaces that a command enters."""
    theirs, account = namespaces.of_process(container), spec.account
    is_root, is_hosts_root = namespaces.is_real_root(), account.is_hosts_root  # the container's /proc cannot say
    trees = _in_child(lambda: _clone(model, layout.trees))

    def inside() -> list[Descriptor]:
        own = Descriptor(os.open("/proc/self", os.O_PATH))
        bounds.enter()
        _enter_mounts(container)
        _remove_podmans_mounts(own)
        syscalls.forbid_devices("/")  # an image can have a node for the host's disk
        _install(layout, spec, dict(zip(layout.trees, trees, strict=True)))
        if is_hosts_root:  # without any capability, user 0 still owns the kernel's settings
            syscalls.make_read_only("/proc", recursive=True)
        return _last_namespaces(own, None if is_root else account)

    return [*theirs, *_in_child(inside)]


def _in_child(work: Callable[[], list[Descriptor]]) -> list[Descriptor]:
    """Get descriptors from a process that can enter namespaces for good."""
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        try:
            near.close()
            for descriptor in work():
                socket.send_fds(far, [b"."], [descriptor.fileno()])
            far.send(b".")
        except Exception as error:
            far.send(printable(str(error)).encode()[:2000])
        finally:
            os._exit(0)
    far.close()
    found: list[Descriptor] = []
    with near:
        while (received := socket.recv_fds(near, 2000, 1, socket.MSG_CMSG_CLOEXEC))[1]:
            found += map(Descriptor, received[1])
    os.waitpid(pid, 0)
    if received[0] != b".":
        cause = received[0].decode(errors="replace") or "the process was killed, perhaps at a limit"
        raise GatekeeperError(f"cannot set the container up: {cause}")
    return found


def _enter_mounts(pid: int) -> None:
    mounts = Descriptor(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
    sys.meta_path.clear()  # a late import would run what it found in there
    namespaces.enter_owner(mounts.fileno())
    os.setns(mounts.fileno(), os.CLONE_NEWNS)
    os.umask(0o022)


def _clone(model: int, places: Iterable[PurePosixPath]) -> list[Descriptor]:
    _enter_mounts(model)
    syscalls.mount("tmpfs", "/proc", "tmpfs")  # as room for the copies below
    trees = []
    for number, place in enumerate(map(Path, places)):
        if place == Path("/sys") and not place.exists():  # it has no cgroup to be shown
            (place := Path("/proc/sys")).mkdir()
            syscalls.mount("tmpfs", place, "tmpfs")
            syscalls.make_read_only(place, recursive=False)
        elif place.is_file() and not place.stat().st_nlink:  # bubblewrap's own, and the kernel mounts no deleted file
            status, is_read_only = place.stat(), os.statvfs(place).f_flag & os.ST_RDONLY
            place = Path(shutil.copy(place, f"/proc/{number}"))
            os.chown(place, status.st_uid, status.st_gid)
            syscalls.mount(str(place), place, flags=syscalls.MS_BIND)
            if is_read_only:
                syscalls.make_read_only(place, recursive=False)
        trees.append(Descriptor(syscalls.clone_tree(place)))
    return trees


def _remove_podmans_mounts(own: Descriptor) -> None:
    """Leave only the image and /proc, whatever containers.conf, mounts.conf or the image asked for."""
    syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)  # so that the host loses none
    while True:
        with os.fdopen(os.open("mountinfo", os.O_RDONLY, dir_fd=own.fileno()), "rb") as listing:
            points = namespaces.mount_points(listing.read())
        if not (others := [point for point in points if point.parts[1:2] not in ((), ("proc",))]):
            return
        syscalls.unmount(min(others))


def _install(layout: Layout, spec: Spec, trees: dict[PurePosixPath, Descriptor]) -> None:
    """All is written before anything of the host's is mounted, so no link in the image can lead a write there."""
    if not os.access("/bin/sh", os.X_OK):
        raise GatekeeperError("the image has no /bin/sh, which gatekeeper needs to start a command")
    if layout.spare and os.path.isdir(layout.spare) and any(Path(layout.spare).iterdir()):
        del trees[layout.spare]
    shell = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    tables = PurePosixPath("/etc/passwd"), PurePosixPath("/etc/group")
    files = dict(zip(tables, with_account(_table(tables[0]), _table(tables[1]), spec.account, shell), strict=True))
    java_home = spec.image.variables.get("JAVA_HOME") if spec.image else None
    files |= dict.fromkeys(trust_stores.java_stores_of_image(java_home), layout.java_store)
    for path, end in layout.links.items():
        _cleared(path).symlink_to(end)
    for path, content in (files | layout.files).items():  # after the links, one of which may be this by another name
        _cleared(path).write_bytes(content)
    with suppress(OSError):  # as podman does. If it is of no use, that is said when the command starts.
        Path(layout.folder).mkdir(parents=True, exist_ok=True)
    points = [_mount_point(place, tree) for place, tree in trees.items()]
    syscalls.make_read_only("/", recursive=False)
    for tree, point in zip(trees.values(), points, strict=True):
        syscalls.attach_tree(tree.fileno(), point.fileno())


def _table(path: PurePosixPath) -> bytes:
    with suppress(OSError):
        file = beneath.open_file(beneath.absolute(Path("/")), os.path.realpath(path))
        return os.read(file.fileno(), _TABLE_BYTES)
    return b""


def _cleared(path: PurePosixPath) -> Path:
    """A path in the container's own layer, with its folders made and nothing at it."""
    place = Path(os.path.realpath(path.parent), path.name)
    if place.is_relative_to("/proc"):
        raise GatekeeperError(f"{path} leads into /proc")
    place.parent.mkdir(parents=True, exist_ok=True)
    if os.path.isdir(place) and not os.path.islink(place):
        beneath.remove_tree(beneath.absolute(place.parent), place.name)
    else:
        place.unlink(missing_ok=True)
    return place


def _mount_point(place: PurePosixPath, tree: Descriptor) -> Descriptor:
    if not stat.S_ISDIR(os.fstat(tree.fileno()).st_mode):
        _cleared(place).touch()
    elif os.path.islink(place) or not os.path.isdir(place):
        _cleared(place).mkdir()
    return Descriptor(os.open(place, os.O_PATH | os.O_NOFOLLOW))


def _last_namespaces(own: Descriptor, account: Account | None) -> list[Descriptor]:
    """One in which the sandbox's cgroups are the top. Given an account, one more in which user 0 has its ids."""
    kinds = ["cgroup"]
    os.unshare(_CLONE_NEWCGROUP)
    if account:
        kinds.append("user")
        os.unshare(os.CLONE_NEWUSER)
        namespaces.map_one_user(own, inside=(account.uid, account.gid), outside=(0, 0))
    return [Descriptor(os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=own.fileno())) for kind in kinds]
