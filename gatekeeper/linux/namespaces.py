"""Making and entering namespaces, as root or through a user namespace."""

import fcntl
import os
import re
import socket
import sys
from pathlib import Path

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor

_NS_GET_USERNS = 0xB701
_SO_NETNS_COOKIE = 71

PRIVILEGE_CURE = (
    "Run it as root (sudo), in a container with CAP_SYS_ADMIN and CAP_NET_ADMIN, "
    "or on a host that allows unprivileged user namespaces."
)


def is_real_root() -> bool:
    """Whether this is root with other users to switch to, not root of a one-user namespace."""
    ranges = (line.split() for line in Path("/proc/self/uid_map").read_text().splitlines())
    return os.geteuid() == 0 and any(first == "0" and int(count) >= 65536 for first, _, count in ranges)


def missing_capabilities() -> list[str]:
    """The capabilities that root needs and does not have."""
    held = syscalls.effective_capabilities()
    wanted = {"CAP_SYS_ADMIN": syscalls.CAP_SYS_ADMIN, "CAP_NET_ADMIN": syscalls.CAP_NET_ADMIN}
    return [name for name, bit in wanted.items() if not held >> bit & 1]


def require_privilege() -> None:
    """Raise, naming what is missing, unless this process can make and configure namespaces."""
    if is_real_root():
        if missing := missing_capabilities():
            raise GatekeeperError(f"missing privilege: root here lacks {' and '.join(missing)}. {PRIVILEGE_CURE}")
        return
    child = os.fork()
    if child == 0:
        try:
            unshare(os.CLONE_NEWNS | os.CLONE_NEWNET)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        raise GatekeeperError(f"missing privilege: this user may not make namespaces. {PRIVILEGE_CURE}")


def unshare(flags: int, *, as_root: bool = False) -> None:
    """Unshare, inside a new user namespace unless this is the real root. Needs a single thread."""
    if is_real_root():
        os.unshare(flags)
    else:
        ids = os.geteuid(), os.getegid()
        os.unshare(flags | os.CLONE_NEWUSER)
        map_one_user(Descriptor(os.open("/proc/self", os.O_PATH)), inside=(0, 0) if as_root else ids, outside=ids)
    if flags & os.CLONE_NEWNS:
        syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)


def map_one_user(process: Descriptor, *, inside: tuple[int, int], outside: tuple[int, int]) -> None:
    """Give a new user namespace its one user and group. `process` is the folder in /proc of the one that made it."""
    users, groups = (f"{inner} {outer} 1" for inner, outer in zip(inside, outside, strict=True))
    for name, text in (("setgroups", "deny"), ("uid_map", users), ("gid_map", groups)):
        file = Descriptor(os.open(name, os.O_WRONLY, dir_fd=process.fileno()))
        os.write(file.fileno(), text.encode())


def mount_points(mountinfo: bytes) -> list[Path]:
    names = (line.split(b" ")[4] for line in mountinfo.splitlines())
    return [Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), name))) for name in names]


def network_cookie() -> int:
    """A number that no other network namespace has had since boot; 0 before Linux 5.14."""
    with socket.socket() as sock:
        try:
            return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), sys.byteorder)
        except OSError:
            return 0


def enter_network(namespace: int) -> None:
    """Enter a network namespace with the right to configure it. Needs a single thread."""
    if not is_real_root():
        # The owner, not the sandbox's own user namespace: bubblewrap nests a second one inside it.
        enter_owner(namespace)
    os.setns(namespace, os.CLONE_NEWNET)


def enter_owner(namespace: int) -> bool:
    """Enter the user namespace that owns another. Gives False if this process is in it already."""
    owner = Descriptor(fcntl.ioctl(namespace, _NS_GET_USERNS))
    if is_other := not os.path.samestat(os.fstat(owner.fileno()), Path("/proc/self/ns/user").stat()):
        os.setns(owner.fileno(), os.CLONE_NEWUSER)
    return is_other


def of_process(pid: int, *, with_privilege: bool = False) -> list[Descriptor]:
    """The namespaces that a process does not share with this one, in the order in which to enter them.

    Bubblewrap nests the process's user namespace inside the one that owns the others, so that one comes first.
    `with_privilege` leaves out the nested one.
    """
    kinds = "mnt", "cgroup", "ipc", "uts", "net", "pid", "user"
    found = [Descriptor(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)) for kind in kinds]
    if with_privilege:
        found.pop()
    found.insert(0, Descriptor(fcntl.ioctl(found[0], _NS_GET_USERNS)))
    own = {Path(f"/proc/self/ns/{kind}").stat().st_ino for kind in kinds}
    distinct = {os.fstat(each.fileno()).st_ino: each for each in found}
    return [each for inode, each in distinct.items() if inode not in own]
