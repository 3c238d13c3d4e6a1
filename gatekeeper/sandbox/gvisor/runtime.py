"""A gVisor sandbox. Bubblewrap makes the usual one, and gVisor runs inside that, on its files and its network."""

import os
import signal
from pathlib import Path

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox import bubblewrap
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.command import Command, status_of
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.gvisor import kernel, runsc
from gatekeeper.sandbox.gvisor.stand_in import StandIns
from gatekeeper.sandbox.spawner import Surroundings

# gVisor ends if the host refuses it a thread. So it counts the command's processes itself, and the cgroup has room for
# what they take on the host, and for gVisor's own.
_THREADS_FOR_EACH, _OWN_THREADS = 4, 512
_MOST_THREADS = 1 << 22  # that a cgroup takes


def check_requirements() -> None:
    bubblewrap.check_requirements()
    bubblewrap.util_linux_program("unshare")
    runsc.checked_version(runsc.find())


class Sandbox:
    """The outer sandbox, gVisor's kernel in it, and the command's stand-in."""

    process: Descriptor

    def __init__(self, contents: Contents, provisions: Provisions, bounds: Bounds, terminals: dict[int, int]) -> None:
        self.command = Command(terminals)
        self._contents, self._bounds = contents, bounds
        self._variables = bubblewrap.variables(contents.spec, provisions)
        self._pid: int | None = None
        self._status = 125
        self._log = kernel.Log()
        if processes := bounds.enforced.get("pids"):
            bounds.widen("pids", min(processes * _THREADS_FOR_EACH + _OWN_THREADS, _MOST_THREADS))
        options = ["--perms", "0777", "--dir", str(runsc.FOLDER), "--dir", str(runsc.ROOT)]
        options += ["--ro-bind", program := runsc.find(), str(runsc.PROGRAM)]
        options += ["--ro-bind-try", str(Path(program).with_name(runsc.HELPERS)), str(runsc.FOLDER / runsc.HELPERS)]
        outer = bubblewrap.Outer(options, self._log.file)
        self._outer = bubblewrap.Sandbox(contents, provisions, bounds, {}, outer)
        self.views = self._outer.views
        self.open_init, self.open_root = self._outer.open_init, self._outer.open_root
        self.open_resident = self._outer.open_resident  # the stand-in is in the host's network namespace

    def wait_until_ready(self) -> Descriptor:
        try:
            namespace = self._outer.wait_until_ready()
        except GatekeeperError:
            raise GatekeeperError(f"the sandbox could not be made: {self._log.text()}") from None
        self._init = kernel.boot(self._outer.command.pid, self._contents, self._bounds)
        words = self.command.words(bubblewrap.util_linux_program("setsid"), self._contents.spec.command)
        streams = self.command.take_descriptors()
        self._pid = self.start_command().start(list(map(os.fsencode, words)), {}, streams, self._outer.process)
        self.process = Descriptor(syscalls.pidfd_open(self._pid))
        streams.clear()
        self.command.wait_until_ready("the sandbox could not be made; the message above says why")
        return namespace

    def start_command(self) -> StandIns:
        client = kernel.ClientSpawner(Surroundings.of_process(self._outer.command.pid), self._contents, self._bounds)
        return StandIns(client, self._init, self._contents, self._variables)

    def stop(self) -> int:
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            self._status, self._pid = status_of(self._pid), None
        self._outer.stop()
        return self._status
