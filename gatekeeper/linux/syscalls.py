"""System calls that the standard library lacks, always or in builds for old systems, such as uv's and conda's."""

import ctypes
import gc
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 0x1, 0x2, 0x4, 0x8
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME = 1, 4, 15
PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 24, 36, 38
CAP_NET_ADMIN, CAP_SYS_ADMIN = 12, 21
RESOLVE_NO_XDEV, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_BENEATH, RESOLVE_IN_ROOT = 0x1, 0x2, 0x4, 0x8, 0x10

_MNT_DETACH = 2
_SECCOMP_SET_MODE_FILTER = 1
# The same on every architecture.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_CLOSE_RANGE, _SYS_MOUNT_SETATTR = 424, 434, 436, 442
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_OPENAT2 = 428, 429, 437
_OPEN_TREE_CLONE, _MOVE_MOUNT_BY_DESCRIPTORS = 0x1, 0x4 | 0x40
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_NOSUID, _MOUNT_ATTR_NODEV = 0x1, 0x2, 0x4
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: bytes | int | None, about: str | None = None) -> int:
    """An error's text begins with `about`, or else the name. An empty `about` leaves it bare."""
    wide = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_libc, name)(*wide)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code) if about == "" else f"{about or name}: {os.strerror(code)}")
    return result


def pidfd_open(pid: int) -> int:
    return _call("syscall", _SYS_PIDFD_OPEN, pid if 0 < pid < 1 << 31 else 0, 0, about="")  # 0 is invalid too


def pidfd_send_signal(process: int, number: int) -> None:
    _call("syscall", _SYS_PIDFD_SEND_SIGNAL, process, number, None, 0, about="")


def close_range(first: int, last: int = 2**31 - 1) -> None:
    """Close a range of descriptors. Without this call, `os.closerange` tries every number in turn."""
    try:
        _call("syscall", _SYS_CLOSE_RANGE, first, last, 0)
    except OSError:  # an older container runtime's filter
        for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if first <= number <= last:
                with suppress(OSError):
                    os.close(number)


def close_all_but(kept: Iterable[int]) -> None:
    numbers = sorted(set(kept))
    for below, above in zip([-1, *numbers], [*numbers, 2**31 - 1], strict=True):
        if below + 1 < above:
            close_range(below + 1, above - 1)


def detach_helper(name: bytes, kept: Iterable[int]) -> None:
    """Give a forked helper a session and a name of its own, the `kept` descriptors, and /dev/null as its streams.

    It must hold open neither the caller's streams nor the sockets by which others learn that its parent has gone.
    """
    gc.freeze()  # an object of the parent's must not close a number that is in use again
    os.setsid()
    prctl(PR_SET_NAME, name)
    close_all_but(kept)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)


def openat2(folder: int, path: str | bytes, flags: int, resolve: int) -> int:
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, resolve)
    return _call("syscall", _SYS_OPENAT2, folder, os.fsencode(path), how, len(how), about="")


def load_filter(call: int, program: bytes, flags: int) -> int:
    """Load a seccomp program. `call` is the number of `seccomp` on this architecture."""
    kept = ctypes.create_string_buffer(program, len(program))
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(kept))
    return _call("syscall", call, _SECCOMP_SET_MODE_FILTER, flags, description, about="seccomp")


def sealable_memfd(name: bytes) -> int:
    return _call("memfd_create", name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING, about="")


def mount(source: str, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    encoded = os.fsencode(source), os.fsencode(target), kind.encode()
    _call("mount", *encoded, flags, options.encode(), about=f"mounting {target}")


def unmount(target: str | Path) -> None:
    _call("umount2", os.fsencode(target), _MNT_DETACH)


def clone_tree(path: Path) -> int:
    """A copy of the mounts at and beneath a path, which can be attached in another namespace."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    return _call("syscall", _SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags, about=f"cloning {path}")


def attach_tree(tree: int, point: int) -> None:
    _call("syscall", _SYS_MOVE_MOUNT, tree, b"", point, b"", _MOVE_MOUNT_BY_DESCRIPTORS, about="move_mount")


def make_read_only(target: str | Path, *, recursive: bool) -> None:
    _restrict(target, _MOUNT_ATTR_RDONLY | _MOUNT_ATTR_NOSUID, recursive=recursive)


def forbid_devices(target: str | Path) -> None:
    _restrict(target, _MOUNT_ATTR_NODEV, recursive=False)


def _restrict(target: str | Path, flags: int, *, recursive: bool) -> None:
    attributes = struct.pack("4Q", flags, 0, 0, 0)
    arguments = _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE if recursive else 0, attributes, len(attributes)
    _call("syscall", _SYS_MOUNT_SETATTR, *arguments, about="mount_setattr, which needs Linux 5.12")


def change_root(folder: Path) -> None:
    """Make a mount point the root, and let go of the old tree."""
    os.chdir(folder)
    _call("pivot_root", b".", b".")
    unmount(".")
    os.chdir("/")


def sync_filesystem(descriptor: int) -> None:
    _call("syncfs", descriptor)


def prctl(option: int, value: bytes | int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def replace_command_line(text: bytes) -> None:
    """Write over what /proc shows as this process's arguments. Python has its own copy of them."""
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, text[: end - start - 1].ljust(end - start, b"\0"), end - start)


def clear_capabilities() -> None:
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def effective_capabilities() -> int:
    data = ctypes.create_string_buffer(24)
    if _libc.capget(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), data) < 0:
        raise OSError(ctypes.get_errno(), "capget")
    low, _, _, high, _, _ = struct.unpack("6I", data.raw)
    return int(low | high << 32)
