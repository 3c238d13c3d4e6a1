"""Keeping the links in a `--copy` from dangling, without letting a planted one choose what a sandbox gets."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from gatekeeper.core.text import printable
from gatekeeper.linux import beneath
from gatekeeper.linux.files import trace
from gatekeeper.sandbox.mounts import copying, hazards
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.spec import SYSTEM, Mount, Spec, is_in

_FOLLOWED = 1000
_NAMED = 8


class WrittenFolders:
    """The folders in which any sandbox could write. Each has an empty file, named by the digest of its path."""

    def __init__(self, marks: Path) -> None:
        self._marks = marks / "1"  # the format

    def add(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            if self._can_be_kept():
                self._mark(folder).touch(mode=0o600)

    def __contains__(self, folder: Path) -> bool:
        return not self._can_be_kept() or os.path.exists(self._mark(folder))

    def _can_be_kept(self) -> bool:
        """False for a user with no home to write in. Any folder may then have been written."""
        with suppress(OSError):
            for holder in (*reversed(self._marks.parents[:2]), self._marks):
                holder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(self._marks, os.W_OK)

    def _mark(self, folder: Path) -> Path:
        return self._marks / hashlib.sha256(bytes(folder)).hexdigest()


def with_links_followed(spec: Spec, hidden: Sequence[Path], written: WrittenFolders) -> Spec:
    """Lead each link to where the sandbox has its target, or else copy the target in its place."""
    copies, relinked, refused = list(spec.copies), dict[PurePosixPath, str | None](), []
    shown = [*(Mount(folder, PurePosixPath(folder)) for folder in SYSTEM), *spec.mounts]
    for copy in copies:  # the list grows
        for link, real, on_the_way in _links(copy.source):
            place = copy.target / link.relative_to(copy.source)
            if holder := next((each for each in (copy, *copies, *shown) if is_in(real, each.source)), None):
                end = holder.target / real.relative_to(holder.source)
                if holder != copy:
                    relinked[place] = str(end)
                elif not all(is_in(step, copy.source) for step in on_the_way) or _leaves(link, copy.source):
                    relinked[place] = os.path.relpath(end, place.parent)
                continue
            relinked[place] = None
            if len(copies) - len(spec.copies) >= _FOLLOWED:
                refused.append((link, f"more than {_FOLLOWED:,} links lead out of the copies"))
            elif cause := _why_not(real, on_the_way, spec, hidden, written):
                refused.append((link, cause))
            else:
                copies.append(Mount(real, place))
    for link, cause in refused[:_NAMED]:
        tell(printable(f"--copy: left out the link {link}, since {cause}"))
    if len(refused) > _NAMED:
        tell(f"--copy: left out {len(refused) - _NAMED:,} more links")
    return replace(spec, linked=tuple(copies[len(spec.copies) :]), relinked=relinked)


def _links(top: Path) -> Iterator[tuple[Path, Path, list[Path]]]:
    """Each link that leads somewhere on the host, with its end and the links on the way."""
    with suppress(OSError, beneath.TooLarge):  # copying says what is wrong
        visits = beneath.walk(beneath.absolute(top), depth=copying.DEPTH, count=copying.ENTRIES, strict=False)
        for name, status, _ in visits:
            if stat.S_ISLNK(status.st_mode) and os.path.exists(top / name):
                yield top / name, *trace(top / name)


def _leaves(link: Path, top: Path) -> bool:
    """Whether a link's text starts from the root, or goes above the top of its copy."""
    text = link.readlink()
    return text.is_absolute() or os.path.normpath(link.parent.relative_to(top) / text).split("/")[0] == ".."


def _why_not(real: Path, links: list[Path], spec: Spec, hidden: Sequence[Path], written: WrittenFolders) -> str | None:
    home = spec.account.home.resolve()
    for folder in {folder for link in links for folder in link.parents if not is_in(real, folder)}:
        if folder in written:
            return f"it leads out of {folder}, where a sandbox may have left it"
        if os.path.lexists(folder / ".git") and not is_in(home, folder):
            return f"it leads out of the repository {folder}, and may have come with a commit"
    if is_in(home, real) or any(is_in(copy.source, real) for copy in spec.copies):
        return "it leads to a folder above"
    with spec.account.acting():
        if not os.access(real, os.R_OK, effective_ids=True) or not (os.path.isfile(real) or os.path.isdir(real)):
            return f"it leads to nothing that {spec.account.name} can copy"
    if any(is_in(real, path) for path in hidden) or hazards.has_any(real, spec, hidden):
        return "it leads to a socket or a credential"
    return None
