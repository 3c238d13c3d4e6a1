"""A sandbox's limits on memory, processes, CPU and time."""

import errno
import math
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NoReturn

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import cgroups, syscalls
from gatekeeper.linux.cgroups import Cgroup
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy import sandbox_schema
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.spec import Mount, Spec

CURE = "Run it with sudo, in a systemd session, or with --cgroup-parent."

_INSIDE = PurePosixPath("/sys/fs/cgroup")


def defaults() -> dict[str, float]:
    """The default limits: room for a day of builds and tests, with some of the host left over."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min(8192, installed * 3 // 4 // limits.MIB) * limits.MIB
    return {"memory": memory, "pids": 4096, "cpus": min(8, len(os.sched_getaffinity(0))), "timeout": 86400}


class Bounds:
    """The limits that are in force for one run, and their cgroups."""

    def __init__(self, parent: Path | None) -> None:
        self.enforced: dict[str, float] = {}
        self.unenforced: list[str] = []
        self.cgroups: dict[cgroups.Place, cgroups.Cgroup] = {}
        self.watchdog: Watchdog | None = None
        self._parent = parent
        self._places = {name: cgroups.own_place(name) for name in cgroups.CONTROLLERS.values()}

    def apply(self, name: str, amount: float) -> str | None:
        """Apply one limit, or give the reason why it cannot be."""
        try:
            if controller := cgroups.CONTROLLERS.get(name):
                place = self._place(controller)
                if place not in self.cgroups:
                    self.cgroups[place] = cgroups.Cgroup(place)
                self.cgroups[place].limit(controller, amount)
        except GatekeeperError as error:
            return str(error)
        except OSError as error:
            causes = {
                errno.ENOENT: "the controller is not available here",
                errno.EBUSY: "the cgroup has processes of its own",
                errno.EINVAL: "the kernel refused the value, which may be above the caller's own limit",
            }
            return causes.get(error.errno or 0, f"no cgroup can be made: {error.strerror}")
        self.enforced[name] = amount
        return None

    def widen(self, name: str, amount: float) -> None:
        """Raise a cgroup's limit, for a runtime that keeps the command to the stated one itself."""
        controller = cgroups.CONTROLLERS[name]
        for cgroup in self.cgroups.values():
            if controller in cgroup.controllers:
                cgroup.limit(controller, amount)

    def enter(self) -> None:
        for cgroup in self.cgroups.values():
            cgroup.enter()

    def mounts(self) -> Iterator[Mount]:
        """The cgroups, mounted where runtimes and tools look for their limits."""
        for cgroup in self.cgroups.values():
            for name in cgroup.controllers if cgroup.place.version == 1 else [""]:
                yield Mount(cgroup.inner, _INSIDE / name)

    def start_clock(self, process: Descriptor) -> float:
        deadline = time.monotonic() + self.enforced.get("timeout", math.inf)
        if self.watchdog is not None:
            self.watchdog.renew()
            self.watchdog.end_at(deadline, process)
        return deadline

    def ran_out_of_memory(self) -> bool:
        return "memory" in self.enforced and any(cgroup.kills_for_memory() for cgroup in self.cgroups.values())

    def _place(self, controller: str) -> cgroups.Place:
        place = self._places[controller]
        if self._parent or (place is not None and place.version == 2):
            place = self._unified
        if place is None:
            raise FileNotFoundError(errno.ENOENT, "")
        cgroups.enable(place, controller)
        return place

    @cached_property
    def _unified(self) -> cgroups.Place | None:
        """One place for every limit, since a process is in only one v2 cgroup."""
        if self._parent is None:
            return delegated_scope() or cgroups.own_place()
        if not (self._parent / "cgroup.controllers").exists():
            raise GatekeeperError(f"{self._parent} is not a cgroup v2 folder")
        if not cgroups.can_move_to(self._parent):
            raise GatekeeperError(f"this user may not move a process from its own cgroup to {self._parent}")
        return cgroups.Place(self._parent, 2)


@contextmanager
def bounded(spec: Spec, configured: sandbox_schema.Sandbox) -> Iterator[Bounds]:
    """Apply a run's limits. One that was asked for, by a flag or the configuration, is applied or stops the run."""
    usual = defaults()
    asked = {name: amount for name in usual if (amount := getattr(configured, name)) is not None} | spec.bounds
    bounds, cause = Bounds(spec.cgroup_parent), None
    try:
        for name, amount in (usual | asked).items():
            if amount != sandbox_schema.OFF and (problem := bounds.apply(name, amount)):
                if name in asked:
                    raise GatekeeperError(f"cannot limit {name}: {problem}. {CURE}")
                bounds.unenforced.append(name)
                cause = cause or problem
        if bounds.unenforced:
            tell(f"running with no limit on {', '.join(bounds.unenforced)}: {cause}. {CURE}")
        bounds.watchdog = Watchdog(list(bounds.cgroups.values()))
        yield bounds
    finally:
        if bounds.watchdog is not None:
            bounds.watchdog.dismiss()
        for cgroup in bounds.cgroups.values():
            cgroup.remove()


class Watchdog:
    """The process `gk-warden`. It removes the cgroups of a killed `run`, and keeps the time while `run` is stopped."""

    def __init__(self, cgroups: Sequence[Cgroup]) -> None:
        self._cgroups = cgroups
        self._socket, self._pid = self._fork(is_awaited=False)

    def _fork(self, *, is_awaited: bool) -> tuple[socket.socket, int]:
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far:
            if (pid := os.fork()) == 0:
                _watch_over(far, self._cgroups, is_awaited=is_awaited)
        return near, pid

    def renew(self) -> None:
        """Replace the process. The old one alone keeps every page that `run` has changed since its fork."""
        old_socket, old_pid = self._socket, self._pid
        with suppress(OSError):  # then the old one stays
            self._socket, self._pid = self._fork(is_awaited=True)
            self._socket.recv(1)  # it has left the caller's job
            os.kill(old_pid, signal.SIGKILL)
            os.waitpid(old_pid, 0)
            old_socket.close()

    def end_at(self, deadline: float, process: Descriptor) -> None:
        socket.send_fds(self._socket, [repr(deadline).encode()], [process.fileno()])

    def dismiss(self) -> None:
        """End the process, and wait until the cgroups are gone."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        os.waitpid(self._pid, 0)


def _watch_over(sock: socket.socket, cgroups: Sequence[Cgroup], *, is_awaited: bool) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        syscalls.detach_helper(b"gk-warden", [sock.fileno(), *(cgroup.lock.fileno() for cgroup in cgroups)])
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        if is_awaited:
            sock.send(b".")
        text, processes, _, _ = socket.recv_fds(sock, 64, 1)
        poll = select.poll()
        poll.register(sock, select.POLLIN)
        while text and (left := float(text) - time.monotonic()) > 0 and not poll.poll(min(left, 3600) * 1000):
            pass
        for process in processes:
            with suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(process, signal.SIGKILL)
        sock.recv(1)  # `run` reads the cgroups' counters first
    finally:
        try:
            for cgroup in cgroups:
                cgroup.remove()
        finally:
            os._exit(0)


_PATIENCE_SECONDS = 5.0
_UNLIMITED = 2**64 - 1  # the default, a share of the host's, would silently undercut a higher --pids


def delegated_scope() -> cgroups.Place | None:
    """Move this process into a transient systemd scope. Its own cgroup has processes, so cannot limit children."""
    busctl = shutil.which("busctl", path="/usr/bin:/bin")
    if busctl is None or not Path("/run/systemd/system").is_dir():
        return None
    unit = f"gatekeeper-{secrets.token_hex(6)}.scope"
    call = "call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"
    properties = f"4 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed TasksMax t {_UNLIMITED}"
    words = f"{call} StartTransientUnit ssa(sv)a(sa(sv)) {unit} fail {properties} 0".split()
    manager = "--system" if os.geteuid() == 0 else "--user"
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}  # cron and `su` do not set it
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        subprocess.run(
            [busctl, manager, *words],
            env=environment,
            input=b"",
            capture_output=True,
            check=True,
            timeout=_PATIENCE_SECONDS,
        )
        while (place := cgroups.own_place()) and place.folder.name != unit:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.002)
        if place is not None:
            (place.folder / "launcher").mkdir()
            (place.folder / "launcher/cgroup.procs").write_text("0")
    except (OSError, subprocess.SubprocessError):
        return None
    return place
