"""The seccomp profile of the DaemonSet's container. A runtime's default one forbids `pivot_root`, which workers need.

The workers narrow it further with filters of their own.
"""

import errno
import json
from pathlib import Path

from gatekeeper.linux.files import replace_whole

FILE_NAME = "gatekeeper.json"

# What Python, the programs of `exec:` sources and a shell in `kubectl exec` use. Names that an architecture lacks
# are ignored.
_ORDINARY = """
    accept accept4 access alarm arch_prctl bind brk capget chdir chmod chown clock_getres clock_gettime
    clock_nanosleep clone clone3 close close_range connect copy_file_range creat dup dup2 dup3 epoll_create
    epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 execve execveat exit exit_group
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr
    flistxattr flock fork fstat fstatfs fsync ftruncate futex get_robust_list getcpu getcwd getdents getdents64 getegid
    geteuid getgid getgroups getitimer getpeername getpgid getpgrp getpid getppid getpriority getrandom getresgid
    getresuid getrlimit getrusage getsid getsockname getsockopt gettid gettimeofday getuid getxattr inotify_add_watch
    inotify_init inotify_init1 inotify_rm_watch ioctl kill lchown lgetxattr link linkat listen listxattr llistxattr
    lseek lstat madvise membarrier memfd_create mincore mkdir mkdirat mlock mmap mprotect mremap msync munlock munmap
    nanosleep newfstatat open openat openat2 pause pidfd_open pidfd_send_signal pipe pipe2 poll ppoll prctl pread64
    preadv preadv2 prlimit64 pselect6 pwrite64 pwritev pwritev2 read readlink readlinkat readv recvfrom recvmmsg
    recvmsg rename renameat renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask
    rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_getaffinity sched_getparam sched_getscheduler sched_yield select
    sendfile sendmmsg sendmsg sendto set_robust_list set_tid_address setitimer setpgid setpriority setrlimit setsid
    setsockopt shutdown sigaltstack signalfd4 socket socketpair splice stat statfs statx symlink symlinkat sysinfo
    tgkill time timer_create timer_delete timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime
    times tkill truncate umask uname unlink unlinkat utimensat vfork wait4 waitid write writev
"""
# Entering a pod's namespace, and confining the workers.
_PRIVILEGED = """
    capset mount mount_setattr pivot_root seccomp setgid setgroups setns setresgid setresuid setuid umount2 unshare
"""


def profile() -> dict[str, object]:
    """Any other call fails as if the kernel lacked it, so that a library falls back on an older one."""
    allowed = {"names": sorted((_ORDINARY + _PRIVILEGED).split()), "action": "SCMP_ACT_ALLOW"}
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": [allowed]}


def write_profile(folder: Path) -> None:
    replace_whole(folder / FILE_NAME, json.dumps(profile(), indent=2).encode() + b"\n", 0o644)
