"""Starting gVisor's kernel, and runsc's other commands, in the outer sandbox."""

import fcntl
import json
import os
import select
import stat
import termios
from pathlib import Path, PurePosixPath
from typing import NoReturn

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import clipped, printable
from gatekeeper.linux import namespaces, seccomp, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.command import status_of
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.gvisor import runsc
from gatekeeper.sandbox.spawner import Spawner, seccomp_program

_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 0x4
_LOG_CHARACTERS = 600
_CGROUPS = PurePosixPath("/sys/fs/cgroup")


class Log:
    """A file in memory for the messages of bubblewrap and runsc, which get none of the caller's streams."""

    def __init__(self) -> None:
        self.file = Descriptor(syscalls.sealable_memfd(b"gatekeeper"))
        fcntl.fcntl(self.file, fcntl.F_SETFL, os.O_APPEND)

    def text(self) -> str:
        said = os.pread(self.file.fileno(), 4 * _LOG_CHARACTERS, 0).decode(errors="replace")
        return printable(clipped(" ".join(said.split()), _LOG_CHARACTERS))


class ClientSpawner(Spawner):
    """Starts a command of runsc's in a session of its own. A terminal as its input sends its signals there."""

    def _execute(self, words: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
        os.setsid()
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        super()._execute(words, environment)


def boot(pid: int, contents: Contents, bounds: Bounds) -> Descriptor:
    """Start the kernel in the sandbox of this process. Gives the pipe from which its first process reads."""
    log, (reader, writer) = Log(), map(Descriptor, os.pipe())
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            for number, file in enumerate((reader, log.file, log.file)):
                os.dup2(file.fileno(), number)
            _start_kernel(pid, contents, bounds)
        except (OSError, ValueError, GatekeeperError) as error:
            os.write(2, str(error).encode(errors="replace"))
        finally:
            os._exit(125)
    process = Descriptor(syscalls.pidfd_open(child))
    if not select.select([process], [], [], limits.START_SECONDS)[0]:
        raise GatekeeperError("gVisor did not start in time")
    if os.waitpid(child, 0)[1] != 0:
        cause = "it needs more than the memory limit" if bounds.ran_out_of_memory() else log.text() or "it was killed"
        raise GatekeeperError(f"gVisor could not start: {cause}")
    os.set_blocking(writer.fileno(), False)
    return writer


def _start_kernel(pid: int, contents: Contents, bounds: Bounds) -> NoReturn:
    """runsc gets the outer sandbox's confinement, and is root only of a user namespace that holds the one user."""
    spec = contents.spec
    call, programs = seccomp.call_number("seccomp"), [seccomp_program(spec)]
    hosts_processes = Descriptor(os.open("/proc", os.O_PATH))
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    if contents.workspace:
        contents.workspace.report_renames()
        programs.append(seccomp.without_listeners())  # a process can have only one, and gVisor can do without
    bounds.enter()
    for namespace in namespaces.of_process(pid, with_privilege=True):
        os.setns(namespace.fileno(), 0)
    if child := os.fork():
        os._exit(status_of(child))
    _arrange_mounts()
    if spec.account.is_under_sudo:
        syscalls.prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP)  # some hosts let only root make a user namespace
        os.setgroups([])
        os.setresgid(*[spec.account.gid] * 3)
        os.setresuid(*[spec.account.uid] * 3)
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)
    os.umask(0o022)
    ids, own = (os.geteuid(), os.getegid()), Descriptor(os.open("self", os.O_PATH, dir_fd=hosts_processes.fileno()))
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    namespaces.map_one_user(own, inside=(0, 0), outside=ids)
    overlaid = {mount.target for mount in spec.mounts if spec.is_overlaid(mount.source)}
    configuration = runsc.configuration(_mounts(contents), overlaid, bounds.enforced.get("pids"))
    Path(runsc.FOLDER, "config.json").write_text(json.dumps(configuration))
    pid_file = Path(runsc.FOLDER, "pid")
    if (child := os.fork()) == 0:
        syscalls.close_range(3)
        for program in programs:
            syscalls.load_filter(call, program, 0)
        log = "--log=/proc/self/fd/2"  # where its children write their errors
        words = log, "run", "--detach", f"--bundle={runsc.FOLDER}", f"--pid-file={pid_file}"
        os.execve(runsc.PROGRAM, runsc.command_line(contents, *words), {})
    if (status := status_of(child)) == 0:
        _pin_mount_points(int(pid_file.read_bytes()))
    os._exit(status)


def _pin_mount_points(kernel: int) -> None:
    """Put a copy of the mounts, out of sight, in the mount namespace of gVisor's kernel.

    Linux lets a process remove or rename a mount point that only other namespaces have. The command could then replace
    the daemon's rules in a writable folder, or move its state from under what hides it.
    """
    tree = Descriptor(syscalls.clone_tree(Path(runsc.ROOT)))
    namespace = Descriptor(os.open(f"/proc/{kernel}/ns/mnt", os.O_RDONLY))
    os.setns(namespace.fileno(), os.CLONE_NEWNS)
    top = Descriptor(os.open("/", os.O_PATH))
    syscalls.attach_tree(tree.fileno(), top.fileno())


def _arrange_mounts() -> None:
    """Give runsc a root to serve, which has neither its own files nor the host kernel's."""
    os.unshare(os.CLONE_NEWNS)
    syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
    inert = syscalls.MS_RDONLY | syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
    syscalls.mount("/", str(runsc.ROOT), flags=syscalls.MS_BIND | syscalls.MS_REC)
    for name in ("proc", str(runsc.FOLDER.relative_to("/"))):
        syscalls.mount("tmpfs", str(runsc.ROOT / name), "tmpfs", inert)
    # runsc mounts another, which the kernel allows only if one has nothing covered.
    syscalls.mount("proc", "/proc", "proc", inert)


def _mounts(contents: Contents) -> dict[PurePosixPath, bool]:
    """The mounts that gVisor is to have, and whether each is writable. It sees all else through its root."""
    found: dict[PurePosixPath, bool] = {}
    given = (mount for mount in (*contents.enclosing(), *contents.spec.mounted()) if not mount.is_toolchain)
    for path in (*contents.spec.scratch, *(mount.target for mount in given), _CGROUPS):
        if os.access(path, os.R_OK):  # another mount may cover it
            status, is_writable = Path(path).stat(), not os.statvfs(path).f_flag & os.ST_RDONLY
            if stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink):
                found[path] = is_writable or found.get(path, False)
            elif is_writable:  # a socket or a copied file cannot be mounted again
                found[path.parent] = True
    return found
