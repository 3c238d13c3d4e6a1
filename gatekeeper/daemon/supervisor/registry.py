"""The sandboxes of `serve`, written down so that the next daemon can take them up again."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gatekeeper.attach.liveness import Entry, locate
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.supervisor.process import say
from gatekeeper.linux.files import replace_whole


class SandboxRegistry:
    """A folder with one file for each running sandbox."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, entry: Entry) -> None:
        try:
            replace_whole(self._folder / f"{entry.sandbox.id}.json", msgspec.json.encode(entry), 0o600, durable=False)
        except OSError as error:
            raise GatekeeperError(f"cannot note the sandbox in {self._folder}: {error.strerror}") from None

    def update(self, entry: Entry) -> None:
        """Save a changed entry. On a full disk it is written over the old one, which needs no new block."""
        try:
            self.save(entry)
        except GatekeeperError as error:
            try:
                with (self._folder / f"{entry.sandbox.id}.json").open("r+b") as file:
                    file.write(msgspec.json.encode(entry).ljust(os.fstat(file.fileno()).st_size))
            except OSError:
                raise error from None

    def remove(self, sandbox_id: str) -> None:
        try:
            (self._folder / f"{sandbox_id}.json").unlink(missing_ok=True)
        except OSError as error:
            raise GatekeeperError(f"cannot remove a file from {self._folder}: {error.strerror}") from None

    def is_running(self, sandbox_id: str) -> bool:
        try:
            entry = msgspec.json.decode((self._folder / f"{sandbox_id}.json").read_bytes(), type=Entry)
        except (OSError, ValueError):
            return False
        return locate(entry) is not None

    def entries(self) -> Iterator[Entry]:
        for path in sorted(self._folder.glob("*.json")):
            try:
                yield msgspec.json.decode(path.read_bytes(), type=Entry)
            except (OSError, ValueError) as error:
                say(f"{path} cannot be read, so its sandbox gets no network: {error}")
