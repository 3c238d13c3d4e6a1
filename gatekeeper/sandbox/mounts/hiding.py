"""Keeping secrets and state out of a read-only mount or a copy, however the host replaces them.

A mount over a secret's file is lost when the file is replaced, and does not cover the temporary name under which the
new one is written. So each folder on the way to a secret is pinned instead: the sandbox gets a folder in memory with
the entries that it had at the start, without the secret. Every other folder is the host's own.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gatekeeper.config.state_dir import SYSTEM_PATH, default_path
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.core.text import printable
from gatekeeper.linux.files import trace
from gatekeeper.sandbox.spec import Account, is_in

_ATTEMPTS = 5
# What editors and scripts add to a name for its next or its previous version.
_VERSION = r"[.#]?{}(?:[~#]|[._-](?:te?mp.*|new|next|old|prev|bak|backup|orig|staged|sw[a-p]|[0-9]+))*"


class View(Struct, frozen=True):
    """What is shown of a folder on the host. All paths are the host's."""

    pinned: list[Path]  # each comes before those inside it
    entries: dict[Path, os.stat_result]  # what else the pinned folders show
    emptied: list[Path]  # hidden folders

    def confirm(self, path: Path, shown: os.stat_result, overlaid: os.stat_result | None = None) -> None:
        """Raise unless an entry that was mounted or copied still has its name. It may have become the secret.

        `overlaid` is the entry's status in the workspace's overlay, if it is shown through that.
        """
        with suppress(OSError):
            listed = self.entries[path]
            if os.path.samestat(shown, overlaid or listed) and os.path.samestat(listed, path.lstat()):
                return
        raise GatekeeperError(f"{printable(str(path))} was replaced while the sandbox was being made. Try again.")


def default_state_folders(account: Account) -> list[Path]:
    """Where another daemon of this user's, or the host's, keeps its keys unless it is told otherwise."""
    return list(dict.fromkeys([SYSTEM_PATH, default_path(), account.home / ".local/state/gatekeeper"]))


def view_of(source: Path, names: Sequence[str | Path], left_out: Iterable[Path] = ()) -> View | None:
    """The view of `source` without `names`, which may lead through links or not exist yet. None if it has none.

    The real paths in `left_out` are not shown either, but their other names and versions are not looked for.
    """
    unwanted = {path for path in left_out if source in path.parents}
    for _ in range(_ATTEMPTS):
        hidden, links = _places(source, names)
        view = _view(source, hidden | unwanted | set(hard_links(source, hidden)), links)
        if view is None or _places(source, names) == (hidden, links):
            return view
    raise GatekeeperError(f"a secret in {source} kept being replaced while the sandbox was being made. Try again.")


def concerned(sources: Sequence[Path], names: Sequence[str | Path], left_out: Iterable[Path]) -> set[Path]:
    """The sources that can have a view. This is much quicker than asking `view_of` about each."""
    hidden, links = _places(Path(os.devnull), names)
    if _with_a_second_name(hidden):
        return set(sources)
    paths = [*hidden, *links, *left_out]
    return {source for source in sources if any(is_in(source, path) or is_in(path, source) for path in paths)}


def _places(source: Path, names: Sequence[str | Path]) -> tuple[set[Path], set[Path]]:
    """The real paths to hide, and the links that lead to them."""
    hidden: set[Path] = set()
    links: set[Path] = set()
    for name in names:
        with suppress(OSError):  # a loop of links
            real, on_the_way = trace(Path(name).absolute())
            hidden |= {real, *_other_versions(real, on_the_way, source)}
            links.update(on_the_way)
    return hidden, links


def _view(source: Path, hidden: set[Path], links: set[Path]) -> View | None:
    if any(map(source.is_relative_to, hidden)):
        raise UsageError(f"{source} holds gatekeeper's state or a secret, so a sandbox cannot be given it")
    inside = [path for path in hidden | links if source in path.parents and hidden.isdisjoint(path.parents)]
    folders = {folder for path in inside for folder in path.parents if folder.is_relative_to(source)}
    pinned = sorted(filter(_is_folder, folders))
    if not pinned:
        return None
    entries = {}
    for path in (path for folder in pinned for path in _listing(folder)):
        if path not in hidden and path not in pinned:
            with suppress(OSError):
                entries[path] = status = path.lstat()
                if path in folders and stat.S_ISDIR(status.st_mode):  # it was made just now
                    del entries[path]
    return View(pinned, entries, sorted(path for path in hidden if path.parent in pinned and _is_folder(path)))


def hard_links(source: Path, hidden: Iterable[Path]) -> Iterator[Path]:
    """The names in `source` of hidden files and of a state directory's keys, if any of them has a second name."""
    wanted = _with_a_second_name(hidden)
    waiting = [str(source)] if wanted else []
    while waiting:
        with suppress(OSError):
            status = os.lstat(name := waiting.pop())
            if (status.st_dev, status.st_ino) in wanted:
                yield Path(name)
            elif stat.S_ISDIR(status.st_mode):
                waiting += (f"{name}/{entry}" for entry in os.listdir(name))  # noqa: PTH208


def _with_a_second_name(hidden: Iterable[Path]) -> set[tuple[int, int]]:
    found = set()
    for file in (file for path in hidden for file in (path, *_listing(path), *_listing(path / "keys"))):
        with suppress(OSError):
            if stat.S_ISREG((status := file.lstat()).st_mode) and status.st_nlink > 1:
                found.add((status.st_dev, status.st_ino))
    return found


def _other_versions(real: Path, links: Sequence[Path], source: Path) -> Iterator[Path]:
    """A secret's other versions: `token.new`, `secrets.old/token`, or `v2/token` while a link leads to `v1`."""
    linked = {trace(link)[0] for link in links if link.is_relative_to(source)} - {real}
    for step in (real, *real.parents):
        if source in step.parents:
            pattern = re.compile(_VERSION.format(re.escape(step.name)))
            for other in _listing(step.parent):
                version = other / real.relative_to(step)
                is_numbered_alike = re.sub("[0-9]+", "0", other.name) == re.sub("[0-9]+", "0", step.name)
                is_targets_twin = step in linked and (is_numbered_alike or os.path.lexists(version))
                if (is_targets_twin or pattern.fullmatch(other.name)) and not os.path.islink(other):
                    yield version


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
