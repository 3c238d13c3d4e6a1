"""System-call filters for the workers and for a sandbox's command."""

import ctypes.util
import errno
import os
import socket
import stat
import tempfile
import termios
from collections.abc import Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import syscalls

# What a Python process needs to move bytes between descriptors that it was given. Absent, above all:
# socket, connect, bind, listen and io_uring, by which a passed socket could be aimed elsewhere; and
# ftruncate, fallocate and pwritev2, by which an append-only record could be changed.
_BYTE_MOVER_CALLS = """
    accept4 access brk clock_getres clock_gettime clock_nanosleep close dup dup2 dup3 epoll_create1 epoll_ctl
    epoll_pwait epoll_pwait2 epoll_wait eventfd2 exit exit_group faccessat faccessat2 flock fstat futex
    getcwd getdents64 getegid geteuid getgid getpeername getpid getrandom getsockname getsockopt gettid gettimeofday
    getuid lseek lstat madvise mmap mprotect mremap munmap nanosleep newfstatat open openat pipe2 poll ppoll
    pread64 read readlink readlinkat readv recvfrom recvmsg restart_syscall rt_sigaction rt_sigprocmask
    rseq rt_sigreturn sched_getaffinity sched_yield set_robust_list shutdown sigaltstack splice stat statx sysinfo
    time uname unlink unlinkat write writev
"""

# Refused to a sandbox, and to the workers that have a network.
_NEVER_NEEDED_CALLS = """
    add_key bpf io_uring_enter io_uring_register io_uring_setup keyctl perf_event_open request_key userfaultfd
"""
# Control, chat and export need the resolver library and real sockets, so they get a list of refusals.
_NETWORKED_REFUSED_CALLS = """
    chroot execve execveat fsopen kill mount open_tree pidfd_getfd pidfd_send_signal pivot_root
    process_vm_readv process_vm_writev ptrace setns umount2 unshare
"""

_LIBRARIES = {"seccomp": "libseccomp.so.2"}  # with no name, the C library is the one that is loaded

_FCHMODAT2 = 452  # by number, which is the same everywhere: an older libseccomp does not know the name
_MODE_ARGUMENTS: dict[str | int, int] = {
    **dict.fromkeys(("chmod", "fchmod", "creat", "mknod"), 1),
    **dict.fromkeys(("fchmodat", _FCHMODAT2, "open", "mknodat"), 2),
    "openat": 3,
}

_NOTIFY, _NEW_LISTENER, _WAIT_KILLABLE = 0x7FC00000, 0x8, 0x20

_F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC, _F_SETPIPE_SZ = 1, 2, 3, 1030, 1031
_TCP_OPTIONS = (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
_NEW_NAMESPACES = 0x7E020000  # every CLONE_NEW flag that `clone` takes
_LOW_WORD = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so a refusal must too


@cache
def library() -> ModuleType:
    # The module would run `ldconfig` for each of its two libraries, which the loader finds by these names.
    search, ctypes.util.find_library = ctypes.util.find_library, lambda name: _LIBRARIES.get(name)
    try:
        import pyseccomp
    except (OSError, RuntimeError):
        raise GatekeeperError("libseccomp is missing. Install it: apt install libseccomp2") from None
    finally:
        ctypes.util.find_library = search
    module: ModuleType = pyseccomp
    return module


def restrict_to_moving_bytes() -> None:
    """Load the filter of the proxy and the broker: anything not listed fails with EPERM."""
    seccomp = library()
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(call: str, *conditions: Any) -> None:
        rules.add_rule(seccomp.ALLOW, call, *conditions)

    def equal(position: int, value: int) -> Any:
        return seccomp.Arg(position, seccomp.EQ, value)

    for call in _BYTE_MOVER_CALLS.split():
        allow(call)
    for command in (
        _F_GETFD,
        _F_SETFD,
        _F_GETFL,
        _F_DUPFD_CLOEXEC,
        _F_SETPIPE_SZ,
    ):  # not F_SETFL: O_APPEND stays
        allow("fcntl", equal(1, command))
    for command in (termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX):
        allow("ioctl", equal(1, command))
    # A thread, under this same filter, but no process. The C library falls back from clone3, whose flags are hidden.
    allow("clone", seccomp.Arg(0, seccomp.MASKED_EQ, os.CLONE_THREAD | _NEW_NAMESPACES, os.CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    # With MSG_FASTOPEN, a send is a connect.
    allow("sendto", seccomp.Arg(3, seccomp.MASKED_EQ, socket.MSG_FASTOPEN, 0))
    allow("sendmsg", seccomp.Arg(2, seccomp.MASKED_EQ, socket.MSG_FASTOPEN, 0))
    allow("socketpair", equal(0, socket.AF_UNIX), seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, socket.SOCK_STREAM))
    # Not IP options, which could source-route a connection.
    for option in (socket.SO_LINGER, socket.SO_KEEPALIVE):
        allow("setsockopt", equal(1, socket.SOL_SOCKET), equal(2, option))
    for option in _TCP_OPTIONS:
        allow("setsockopt", equal(1, socket.IPPROTO_TCP), equal(2, option))
    rules.load()


def restrict_networked() -> None:
    """Load the filter of control, chat and export."""
    _refusing(_NEVER_NEEDED_CALLS + _NETWORKED_REFUSED_CALLS).load()


def sandbox_program(*, as_root: bool, largest_allocation: int | None = None) -> bytes:
    """The compiled filter that bubblewrap applies to a command."""
    seccomp = library()
    rules = _refusing(_NEVER_NEEDED_CALLS)
    refuse = seccomp.ERRNO(errno.EPERM)
    # A network namespace does not confine vsock.
    rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.MASKED_EQ, _LOW_WORD, socket.AF_VSOCK))
    for typing in (termios.TIOCSTI, termios.TIOCLINUX):
        rules.add_rule(refuse, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_WORD, typing))
    if as_root:
        _refuse_what_root_could_abuse(rules)
    if largest_allocation is not None:
        # The C library then writes the blocks one by one.
        too_large = seccomp.Arg(3, seccomp.GT, largest_allocation)
        rules.add_rule(seccomp.ERRNO(errno.EOPNOTSUPP), "fallocate", too_large)
    return _compiled(rules)


def call_number(name: str) -> int:
    """Negative for a call that this architecture lacks."""
    seccomp = library()
    number: int = seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
    return number


def report(calls: Iterable[str]) -> int:
    """Make each of these calls wait for an answer on the descriptor that this gives."""
    seccomp = library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for call in calls:
        rules.add_rule(_NOTIFY, call)
    load = partial(syscalls.load_filter, call_number("seccomp"), _compiled(rules))
    try:
        return load(_NEW_LISTENER | _WAIT_KILLABLE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # before Linux 5.19
            raise
        return load(_NEW_LISTENER)


def without_listeners() -> bytes:
    """A compiled filter under which the kernel seems too old to report calls."""
    seccomp = library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    asks_for_one = seccomp.Arg(1, seccomp.MASKED_EQ, _NEW_LISTENER, _NEW_LISTENER)
    rules.add_rule(seccomp.ERRNO(errno.EINVAL), "seccomp", asks_for_one)
    return _compiled(rules)


def _compiled(rules: Any) -> bytes:
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        return os.pread(file.fileno(), 1 << 20, 0)


def _refuse_what_root_could_abuse(rules: Any) -> None:
    """A set-user-id file left in the workspace, or a user namespace in which to mount what root owns."""
    seccomp = library()

    def refuse_bit(call: str | int, position: int, bit: int) -> None:
        rules.add_rule(seccomp.ERRNO(errno.EPERM), call, seccomp.Arg(position, seccomp.MASKED_EQ, bit, bit))

    for call, position in _MODE_ARGUMENTS.items():
        refuse_bit(call, position, stat.S_ISUID)
        refuse_bit(call, position, stat.S_ISGID)
    refuse_bit("unshare", 0, os.CLONE_NEWUSER)
    refuse_bit("clone", 0, os.CLONE_NEWUSER)
    for call in ("clone3", "openat2"):  # their arguments are out of a filter's sight; callers fall back
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), call)


def _refusing(calls: str) -> Any:
    seccomp = library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for call in calls.split():
        rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
    return rules
