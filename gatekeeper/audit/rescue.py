"""Saving a record file that another program deleted, moved or replaced, from a descriptor that is still open."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from gatekeeper.linux.files import Descriptor


class Rescue:
    """A copy of such a file, to be put in the archive. Most of it is made at once, before the lock is taken."""

    def __init__(self, path: Path, held: Descriptor, folder: Path) -> None:
        self.path = path
        self._held = held
        self._draft = folder / f".rescue-{secrets.token_hex(4)}"
        self._failure: OSError | None = None
        self._copy_more()

    def finish(self, archive: Path) -> tuple[str, bool]:
        """Says what happened, and whether the records were saved. Another file of that name is moved aside."""
        what = f"{self.path.name} was deleted or moved"
        with suppress(FileNotFoundError):
            if self.path.lstat().st_size:
                self.path.rename(aside := self.path.with_name(f"{self.path.name}.found-{time.time_ns()}"))
                what = f"{self.path.name} was replaced, by what is now {aside.name}"
        self._copy_more()
        if self._failure is not None:
            return f"{what}, and its records could not be saved: {self._failure.strerror}", False
        if not self._held.size():
            return f"{what}; it was empty", True
        self._draft.rename(archive)
        return f"{what}; its records are saved in {archive.name}", True

    def close(self) -> None:
        self._draft.unlink(missing_ok=True)

    def _copy_more(self) -> None:
        try:
            source = Descriptor(os.open(f"/proc/self/fd/{self._held.fileno()}", os.O_RDONLY))
            draft = Descriptor(os.open(self._draft, os.O_WRONLY | os.O_CREAT, 0o600))
            offset = os.lseek(draft.fileno(), 0, os.SEEK_END)
            while self._failure is None and (sent := os.sendfile(draft.fileno(), source.fileno(), offset, 1 << 30)):
                offset += sent
        except OSError as error:
            self._failure = error
