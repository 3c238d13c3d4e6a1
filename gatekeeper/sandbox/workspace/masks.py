"""Showing a sandbox a file such as `.env` with placeholders where the host's has brokered secrets."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.launch import REDACTED_BYTES
from gatekeeper.sandbox.mounts.masking import Redactor
from gatekeeper.sandbox.review import limits
from gatekeeper.sandbox.review.flags import may_hold_secrets
from gatekeeper.sandbox.review.model import ancestors
from gatekeeper.sandbox.review.store import Run, digest
from gatekeeper.sandbox.review.tree import is_opaque
from gatekeeper.sandbox.workspace import placing
from gatekeeper.sandbox.workspace.overlay import Overlay


class Masks:
    """The masked files. Each lies in the sandbox's layer, and the run names it so that the host never gets it."""

    def __init__(self, overlay: Overlay, run: Run, redact: Redactor) -> None:
        self.blank = set[str]()  # shown empty, since the daemon could not be asked about them
        self._found = set[str]()  # by their content
        self._overlay = overlay
        self._run = run
        self._redact = redact

    def __contains__(self, path: str) -> bool:
        return path in self._run.facts.masked

    def search(self, paths: Iterable[str]) -> list[str]:
        """Give those of the host's files that hold a secret, whatever their names."""
        outside_git = (path for path in paths if "/.git/" not in f"/{self._overlay.prefix}{path}")
        try:
            found = self._redact.search(outside_git, self._read_if_small)
        except GatekeeperError:
            if not self._run.facts.id:
                raise
            return []
        self._found.update(found)
        return found

    def is_candidate(self, path: str) -> bool:
        """Whether the host's file may hold a secret."""
        return path in self or path in self._found or may_hold_secrets(self._overlay.prefix + path)

    def cover(self, paths: Collection[str]) -> None:
        """Mask those of the host's changed files that hold a secret and show through."""
        self.search(paths)
        for path in filter(self.is_candidate, paths):
            with suppress(OSError, placing.ChangedMeanwhile):
                if not self._overlay.upper.status(path):
                    self._overlay.refresh()
                    if self._overlay.view.stamp(path):
                        self.update(path)

    def update(self, path: str) -> bool:
        """Cover the host's file if it holds a secret. False if it holds none."""
        host, masked = self._overlay.host, self._run.facts.masked
        stamp = host.stamp(path)
        try:
            is_searched = stamp and stamp.kind == "file" and 0 < stamp.size <= REDACTED_BYTES
            original = host.read(path) if is_searched else b""
        except PermissionError:  # the sandbox cannot read it either
            return False
        self.blank.discard(path)
        try:
            content = self._redact(original) if original else None
        except GatekeeperError:
            if not self._run.facts.id:
                raise
            self.blank.add(path)
            content = b""
        if stamp and content is not None:
            masked[path] = digest(content)
            self._save()
            placing.place(host, self._overlay.view, path, stamp, lambda: None, content)
        elif masked.pop(path, None):
            self._save()
        return content is not None

    def is_unchanged(self, path: str) -> bool:
        return self._run.is_mask(self._overlay.upper, path)

    def take_away(self) -> None:
        """Remove the masks once the sandbox has ended, so that a run that changed nothing leaves nothing."""
        upper = self._overlay.upper
        for path in filter(self.is_unchanged, self._run.facts.masked):
            folders = list(ancestors(path))
            if any(is_opaque(upper.folder(folder)) for folder in folders):
                continue
            with suppress(OSError):  # a folder has more in it
                for step in (path, *folders):
                    mine, theirs = upper.stamp(step), self._overlay.host.stamp(step)
                    if mine and (step == path or (theirs and theirs.mode == mine.mode)):
                        placing.remove(upper, step, mine)

    def _read_if_small(self, path: str) -> bytes:
        with suppress(OSError):
            stamp = self._overlay.host.stamp(path)
            if stamp and stamp.kind == "file" and stamp.size <= limits.SEARCHED_FILE_BYTES:
                file = self._overlay.host.file(path)
                return os.read(file.fileno(), stamp.size)
        return b""

    def _save(self) -> None:
        if self._run.facts.id:
            self._run.save()
