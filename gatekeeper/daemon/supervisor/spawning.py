"""The two ways to start a worker. Neither forks the supervisor, so nothing of its environment is in their memory."""

import os
import resource
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import gatekeeper
from gatekeeper.daemon.forker import Fork, Forked
from gatekeeper.ipc.client import Client
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor


class Child(Protocol):
    """What is used of a `Popen`."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...

    def kill(self) -> None: ...


type Spawn = Callable[[str, Sequence[str], Descriptor, Descriptor], Child]


def set_what_workers_inherit() -> None:
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # in the supervisor, until it can reload


def execute(module: str, arguments: Sequence[str], link: Descriptor, output: Descriptor) -> Child:
    return subprocess.Popen(
        [sys.executable, "-P", "-S", "-m", module, *arguments],
        stdin=link.fileno(),
        stdout=output.fileno(),
        stderr=output.fileno(),
        env=_environment(),
        cwd="/",
        start_new_session=True,
    )


class Forker:
    """The supervisor's end of `daemon.forker`. Make it early: that process imports while this one does."""

    def __init__(self) -> None:
        set_what_workers_inherit()
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._client = Client(near)
        self._process = execute("gatekeeper.daemon.forker", (), Descriptor(far.detach()), Descriptor(os.dup(2)))

    def spawn(self, module: str, arguments: Sequence[str], link: Descriptor, output: Descriptor) -> Child:
        """This blocks, so it is only for a daemon that has no sandbox yet."""
        return _Adopted(self._client.call(Fork(module, list(arguments), link, output), Forked).pid)

    def close(self) -> None:
        """Ends the process, and takes its forks for this one's own children."""
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
        self._process.kill()
        self._process.wait()
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 0)
        self._client.close()


class _Adopted:
    """A child that this process did not start itself."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # the daemon was started with SIGCHLD ignored
                pid, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def wait(self) -> int:
        return self.poll(0) or 0

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def allocator_settings() -> dict[str, str]:
    """The variables that choose a worker's allocator. Python's own keeps 1 MiB while one object in it lives."""
    if not sysconfig.get_config_var("WITH_MIMALLOC"):  # from 3.13 on
        return {}
    # With no delay, each piece of a download would be given fresh pages, which doubles its cost.
    return {"PYTHONMALLOC": "mimalloc", "MIMALLOC_PURGE_DELAY": "10", "MIMALLOC_ARENA_PURGE_MULT": "1"}


def _environment() -> dict[str, str]:
    # The first entry is the script's folder or the working directory, which a sandbox may have written to.
    entries = [*sys.path[0 if sys.flags.safe_path else 1 :], str(Path(gatekeeper.__file__).parent.parent)]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(entry for entry in entries if entry.startswith("/"))),
        "PYTHONUTF8": "1",
        **allocator_settings(),
        "PYTHONDONTWRITEBYTECODE": "1" if sys.dont_write_bytecode else "",
        **{name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
    }
