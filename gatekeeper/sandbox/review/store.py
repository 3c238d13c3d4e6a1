"""Where runs' changes wait. Each has a folder: `run.json`, `before.json`, and the overlay's `upper` and `work`."""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.ipc.messages.launch import REDACTED_BYTES
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor, replace_whole
from gatekeeper.sandbox.review.model import Stamp
from gatekeeper.sandbox.review.tree import Tree

FORMAT = 2
_READABLE = (1, FORMAT)  # format 1 lacks the facts that have defaults

_EMPTY_RUN_SECONDS = 86400  # how long a run that changed nothing can still be named


@dataclass
class RunInfo:
    """The content of `run.json`."""

    id: str
    started: float
    workspace: str
    inode: int  # the workspace's
    protected: list[str]  # gatekeeper's own files, from the top of the workspace
    mount_points: list[str]  # made by the launcher, and so not the sandbox's changes
    mirrored: bool = False  # without --review, so only what was held back is here
    home: str | None = None  # a kept home in the workspace
    masked: dict[str, str] = field(default_factory=dict)  # the digest of what the sandbox saw for a file with a secret
    deleted: list[str] = field(default_factory=list)  # deletions that were held back
    indexes: dict[str, str] = field(default_factory=dict)  # the digest of what each of git's staged at the start
    repository: str | None = None  # a git folder outside the workspace. It has a folder here too, with the same id.
    work_tree: str | None = None  # in that second folder, where `workspace` is the git folder: the workspace
    submodules: list[str] = field(default_factory=list)  # their paths at the start, if `repository` is set


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Run:
    """One run's folder."""

    def __init__(self, folder: Path, facts: RunInfo) -> None:
        self.folder = folder
        self.facts = facts
        self.upper = folder / "upper"
        self.work = folder / "work"
        self.view = folder / "view"

    @staticmethod
    def load(folder: Path) -> "Run":
        fields = _read(folder / "run.json")
        found = fields.get("format") if isinstance(fields, dict) else None
        if found not in _READABLE:
            raise GatekeeperError(f"{folder} has format {found}, and this gatekeeper reads up to format {FORMAT}")
        try:
            return Run(folder, msgspec.convert(fields, RunInfo))
        except msgspec.ValidationError as error:
            raise GatekeeperError(f"{folder / 'run.json'} is damaged: {error}") from None

    def name_of(self, path: str) -> str:
        """What a person calls a path. One in a git folder outside the workspace is absolute."""
        return f"{self.facts.workspace}/{path}" if self.facts.work_tree else path

    def save(self) -> None:
        replace_whole(self.folder / "run.json", json.dumps({"format": FORMAT, **asdict(self.facts)}).encode(), 0o600)

    def save_before(self, before: dict[str, Stamp]) -> None:
        """Store the status of the host's files, and add what its repositories have staged to the facts."""
        replace_whole(self.folder / "before.json", json.dumps(before).encode(), 0o600)
        host = Tree(beneath.absolute(Path(self.facts.workspace)))
        for path in () if self.facts.mirrored else before:
            if path.endswith("index") and f"{path[:-5]}HEAD" in before and (staged := host.staged(path)):
                self.facts.indexes[path] = staged.digest

    def before(self) -> dict[str, Stamp]:
        path = self.folder / "before.json"
        if self.facts.mirrored and not path.exists():  # it was cut short, so whatever differs is a conflict
            return {}
        try:
            return {name: Stamp(*fields) for name, fields in _read(path).items()}
        except (TypeError, AttributeError):
            raise GatekeeperError(f"{path} is damaged") from None

    def is_mask(self, upper: Tree, path: str) -> bool:
        """Whether the layer still has the file that was put there to hide a secret."""
        stamp = upper.stamp(path) if path in self.facts.masked else None
        return bool(stamp and stamp.size <= 2 * REDACTED_BYTES and digest(upper.read(path)) == self.facts.masked[path])

    def is_in_use(self) -> bool:
        lock = Descriptor(os.open(self.folder, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    @contextmanager
    def held(self) -> Iterator[None]:
        """The keeper of its workspace holds this for as long as the sandbox lives."""
        lock = Descriptor(os.open(self.folder, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GatekeeperError(f"run {self.facts.id} is still going, or is being applied") from None
        try:
            yield
        finally:
            lock.close()

    def is_empty(self) -> bool:
        if self.facts.deleted or (self.folder / "overwritten").exists():
            return False
        try:
            with os.scandir(self.upper) as entries:
                return next(entries, None) is None
        except PermissionError:  # the sandbox changed its mode
            return False

    def remove(self) -> None:
        # First, so that half of an overlay is never taken for a run's changes.
        (self.folder / "run.json").unlink(missing_ok=True)
        beneath.remove_tree(beneath.absolute(self.folder.parent), self.folder.name)


class Store:
    """The folder of a user's runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest = folder / "latest"

    def new_run(self, facts: RunInfo) -> Run:
        """Make a run's folder. The run is listed once it is saved."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for layers in self.runs()[0]:
            with suppress(GatekeeperError, OSError):
                if layers[0].facts.started < time.time() - _EMPTY_RUN_SECONDS and all(map(Run.is_empty, layers)):
                    for old in layers:
                        with old.held():
                            old.remove()
        run = Run(self._folder / os.urandom(8).hex(), facts)
        for folder in (run.folder, run.upper, run.work):
            folder.mkdir(mode=0o700)
        return run

    def make_latest(self, run: Run) -> None:
        replace_whole(self._latest, run.folder.name.encode(), 0o600)

    def runs(self) -> tuple[list[list[Run]], list[str]]:
        """Each run's layers, the workspace's first, from the oldest run; and what is wrong with any unreadable."""
        runs, problems = [], []
        for path in self._folder.glob("*/run.json"):
            try:
                runs.append(Run.load(path.parent))
            except GatekeeperError as error:
                problems.append(str(error))
        by_id: dict[str, list[Run]] = {}
        for run in sorted(runs, key=lambda run: (run.facts.started, bool(run.facts.work_tree))):
            by_id.setdefault(run.facts.id, []).append(run)
        return list(by_id.values()), problems

    def find(self, prefix: str | None) -> list[Run]:
        """The latest is never an earlier run instead, so that a repeated command cannot apply what nobody read."""
        if prefix is None:
            if not self._latest.exists():
                raise GatekeeperError(f"no run has changes waiting in {self._folder}")
            folder = self._folder / self._latest.read_text(errors="replace")
            if not (folder / "run.json").exists():
                raise GatekeeperError("the latest run was applied or discarded; `changes list` shows any others")
            prefix = Run.load(folder).facts.id
        runs, problems = self.runs()
        matching = [layers for layers in runs if prefix and layers[0].facts.id.startswith(prefix.lower())]
        if len(matching) > 1:
            raise UsageError(f"'{prefix}' could be {' or '.join(layers[0].facts.id for layers in matching)}")
        if not matching:
            raise UsageError("\n".join([f"no run '{prefix}' has changes waiting in {self._folder}", *problems]))
        return matching[0]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise GatekeeperError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise GatekeeperError(f"{path} is damaged") from None
