"""What `run` asks of the program that isolates a command, and the choice among those programs."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Protocol, cast

from gatekeeper.core.errors import UsageError
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.command import Command
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.mounts.hiding import View
from gatekeeper.sandbox.spec import Mount

# Each module is imported only by a run that uses it.
_MODULES = {"native": "gatekeeper.sandbox.bubblewrap", "gvisor": "gatekeeper.sandbox.gvisor.runtime"}
_FOR_IMAGES = "gatekeeper.sandbox.containers.runtime"

NAMES = tuple(_MODULES)


class Spawner(Protocol):
    """Starts the commands of `exec` in a running sandbox."""

    def descriptors(self) -> list[int]:
        """Those that it needs."""

    def open_terminal(self) -> tuple[Descriptor, Descriptor]: ...

    def start(self, words: Sequence[bytes], variables: Mapping[bytes, bytes], streams: Sequence[Descriptor]) -> int:
        """Give the pid of a child that exits with the command's status. Killing it kills the command."""


class Sandbox(Protocol):
    """A started sandbox, whose command waits until it is released."""

    @property
    def command(self) -> Command: ...

    @property
    def process(self) -> Descriptor:
        """A pidfd that is readable once the sandbox has ended. SIGKILL to it ends the sandbox."""

    @property
    def views(self) -> Mapping[Mount, View]:
        """The read-only mounts in which something is hidden."""

    def wait_until_ready(self) -> Descriptor:
        """Wait until it is built, and give the network namespace to guard."""

    def open_resident(self) -> Descriptor:
        """A pidfd of a process that stays in that namespace. The next daemon finds the sandbox through it."""

    def open_init(self) -> Descriptor:
        """A pidfd of the process that ends after all others that can write to the workspace."""

    def open_root(self) -> Descriptor:
        """The folder that the command sees as `/`."""

    def start_command(self) -> Spawner:
        """The network is guarded now. Have the command held at its start, and give what starts others beside it."""

    def stop(self) -> int:
        """End whatever still runs, and give the exit status as a shell would. It may be called again."""


class Runtime(Protocol):
    """A module that makes sandboxes."""

    def check_requirements(self) -> None:
        """Raise, naming what this host lacks."""

    def Sandbox(
        self, contents: Contents, provisions: Provisions, bounds: Bounds, terminals: dict[int, int]
    ) -> Sandbox: ...


def chosen(name: str, has_image: bool) -> Runtime:
    """The runtime for `--runtime` and `--image`."""
    if has_image and name != "native":
        raise UsageError(f"--image cannot be used with --runtime {name}: a container shares the host's kernel")
    return cast("Runtime", import_module(_FOR_IMAGES if has_image else _MODULES[name]))
