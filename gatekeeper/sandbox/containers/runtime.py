"""`run --image`: a sandbox that is a podman container.

Podman gives the image's files and the namespaces, and runs only an init of the host's. Once the container is fitted out
and guarded, the command enters it as `exec` enters any sandbox: with gatekeeper's limits, user and filter.
"""

import fcntl
import os
import termios
from collections.abc import Sequence
from typing import NoReturn, cast

from msgspec.structs import replace

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import printable
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox import bubblewrap
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.command import Command
from gatekeeper.sandbox.containers import furnishing, layout, podman
from gatekeeper.sandbox.containers.keeper import Keeper
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.spawner import Spawner, Surroundings
from gatekeeper.sandbox.spec import Image


def check_requirements() -> None:
    podman.program()
    podman.init_program()
    bubblewrap.check_requirements()


class Sandbox:
    """A container and its command. `terminals` has a pseudo-terminal for each stream that needs one."""

    process: Descriptor

    def __init__(self, contents: Contents, provisions: Provisions, bounds: Bounds, terminals: dict[int, int]) -> None:
        spec = contents.spec
        self._contents, self._bounds = contents, bounds
        self._status: int | None = None
        variables = bubblewrap.variables(spec, provisions)
        self._environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        more = [*bounds.mounts(), *contents.enclosing()]
        self._layout = layout.of(spec, more, provisions)
        # Its /dev/console is the terminal of its output. It gets none as input, or it would take control of that.
        outputs = {stream: terminal for stream, terminal in terminals.items() if stream}
        self._model = bubblewrap.Sandbox(replace(contents, spec=replace(spec, command=())), provisions, bounds, outputs)
        self.views = self._model.views
        self.command = Command(terminals)
        needed = [contents.workspace.renames_socket.fileno()] if contents.workspace else []
        self._keeper = Keeper(cast("Image", spec.image), spec.account, self._spawn, needed)

    def wait_until_ready(self) -> Descriptor:
        self._model.wait_until_ready()
        self._pid, self.process = self._keeper.wait_until_started()
        self.command.process = self.process.copy()  # until there is a command
        return Descriptor(os.open(f"/proc/{self._pid}/ns/net", os.O_RDONLY))

    def open_resident(self) -> Descriptor:
        return self.process.copy()

    def open_init(self) -> Descriptor:
        return self.process.copy()

    def open_root(self) -> Descriptor:
        """That of the sandbox whose mounts the container gets. No link of the image's can mislead a check there."""
        return self._model.open_root()

    def start_command(self) -> Spawner:
        entered = furnishing.furnish(
            self._pid, self._model.command.pid, self._layout, self._contents.spec, self._bounds
        )
        place = Surroundings(entered, self._open(self._layout.folder), self._open("/dev/pts"), self._environment)
        self._keeper.start_command(place, self.command.take_descriptors())
        self.command.wait_until_ready("the image's /bin/sh could not start the command")
        return _Spawner(place, self._contents, self._bounds)

    def stop(self) -> int:
        if self._status is None:
            self._model.stop()
            self._status = self._keeper.finish()
        return self._status

    def _open(self, folder: os.PathLike[str] | str) -> Descriptor:
        root, flags = Descriptor(os.open(f"/proc/{self._pid}/root", os.O_PATH)), os.O_PATH | os.O_DIRECTORY
        try:
            with self._contents.spec.account.acting():
                return Descriptor(syscalls.openat2(root.fileno(), os.fspath(folder), flags, syscalls.RESOLVE_IN_ROOT))
        except OSError as error:
            raise GatekeeperError(printable(f"cannot start in the container's {folder}: {error.strerror}")) from None

    def _spawn(self, place: Surroundings, streams: Sequence[Descriptor]) -> int:
        words = list(map(os.fsencode, self.command.words("setsid", self._contents.spec.command)))
        return _Spawner(place, self._contents, self._bounds).start(words, self._environment, streams)


class _Spawner(Spawner):
    """Does the work of `setsid [--ctty]`, with which each command begins, since an image may lack that program."""

    def _execute(self, words: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
        os.setsid()
        if takes_terminal := words[1] == b"--ctty":
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        super()._execute(words[1 + takes_terminal :], environment)
