"""The sandboxes of `serve`, written down so that the next daemon can take them up again."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from gatekeeper.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.model import Identity
from gatekeeper.state import create_once
from gatekeeper.supervisor.children import say


class Entry(msgspec.Struct, frozen=True):
    """Process ids and inode numbers are reused; with the start time and the boot, they name one thing."""

    format: Literal[1]
    sandbox: Identity
    pid: int
    started: int
    boot: str
    namespace: int
    cookie: int  # the network namespace's, or 0 where the kernel has none


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, sandbox: Identity, process: Descriptor, namespace: Descriptor, cookie: int) -> None:
        try:
            fields = Path(f"/proc/self/fdinfo/{process.fileno()}").read_text().split()
            pid = int(fields[fields.index("Pid:") + 1])
            entry = Entry(1, sandbox, pid, _started(pid), _boot(), os.fstat(namespace.fileno()).st_ino, cookie)
            create_once(self._folder / f"{sandbox.id}.json", msgspec.json.encode(entry), 0o600, durable=False)
        except (OSError, ValueError) as error:
            raise GatekeeperError(f"cannot note the sandbox in {self._folder}: {error}") from None

    def remove(self, sandbox_id: str) -> None:
        try:
            (self._folder / f"{sandbox_id}.json").unlink(missing_ok=True)
        except OSError as error:
            say(f"cannot remove a file from {self._folder}: {error.strerror}")

    def is_running(self, sandbox_id: str) -> bool:
        try:
            entry = msgspec.json.decode((self._folder / f"{sandbox_id}.json").read_bytes(), type=Entry)
            return (_started(entry.pid), _boot()) == (entry.started, entry.boot)
        except (OSError, ValueError):
            return False

    def entries(self) -> Iterator[Entry]:
        for path in sorted(self._folder.glob("*.json")):
            try:
                yield msgspec.json.decode(path.read_bytes(), type=Entry)
            except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
                say(f"{path} cannot be read, so its sandbox gets no network: {error}")


def reopen(entry: Entry) -> tuple[Descriptor, Descriptor] | None:
    """The sandbox's first process and its network namespace, if it still runs."""
    try:
        process = Descriptor(os.pidfd_open(entry.pid))
        namespace = Descriptor(os.open(f"/proc/{entry.pid}/ns/net", os.O_RDONLY))
        found = _started(entry.pid), _boot(), os.fstat(namespace.fileno()).st_ino
        signal.pidfd_send_signal(process.fileno(), 0)  # so the id meant this process throughout
    except OSError:
        return None
    return (process, namespace) if found == (entry.started, entry.boot, entry.namespace) else None


def _started(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
