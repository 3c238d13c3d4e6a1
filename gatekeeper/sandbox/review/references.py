"""Surveying the host's settings for the files in a workspace that they run or read as more settings."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gatekeeper.linux.files import Descriptor, trace
from gatekeeper.sandbox.review import commands, flags, git_config, limits
from gatekeeper.sandbox.review.flags import AGENT_SETTINGS, GIT_CONFIG, GIT_HOOK
from gatekeeper.sandbox.review.guard import References, is_repository
from gatekeeper.sandbox.review.model import ancestors
from gatekeeper.sandbox.review.store import RunInfo

_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg post-commit
    pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate fsmonitor-watchman
    p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit post-index-change
""".split()  # noqa: SIM905
_DRIVERS = re.compile(r"filter\.\*\.(clean|smudge|process)|diff\.\*\.(command|textconv)|merge\.\*\.driver")
_UNSURVEYED = frozenset(["node_modules", "site-packages", "__pycache__"])
# Most of a project's files, which need no closer look.
_SOURCES = (".py", ".c", ".h", ".cpp", ".go", ".rs", ".java", ".tsx", ".jsx", ".css", ".html", ".md", ".png")
_STARTS_NOTHING = re.compile(r"\.(md|mdc|sample|xml|iml)\Z|/launch\.json\Z")
_WATCHED_OUTSIDE = 1000
_SHELL = re.compile(rb"#![^\n]*sh\b")


class SettingsScan:
    """One scan of a workspace's settings. `home` is its user's, and `skipped` paths are gatekeeper's own."""

    def __init__(self, facts: RunInfo, home: Path, skipped: Collection[str]) -> None:
        workspace = Path(facts.workspace)
        self.references = References(facts.workspace, facts.repository, facts.work_tree, os.path.lexists)
        self.began = time.time_ns()
        self.secret_files: list[str] = []
        self.other_files: list[str] = []  # nearest the top first, outside git's folders
        self._workspace = workspace
        self._seen: dict[bool, set[Path]] = {True: set(), False: set()}  # git's configurations, and the rest
        self._outside: dict[Path, int | None] = {}  # git's settings elsewhere, with the time of their last change
        self._work_trees = [workspace]
        self._configurations = [Path("/etc/gitconfig"), home / ".gitconfig", home / ".config/git/config"]
        self._configurations += (
            Path(os.environ[name], *rest).absolute()
            for name, *rest in (("GIT_CONFIG_GLOBAL",), ("GIT_CONFIG_SYSTEM",), ("XDG_CONFIG_HOME", "git/config"))
            if os.environ.get(name)
        )
        self._home = home
        for file in self._configurations:
            self._refer(file, GIT_CONFIG)
        for above in (*workspace.parents, *([Path(facts.work_tree)] if facts.work_tree else [])):
            if os.path.lexists(above / ".git"):
                self._enclosing_repository(above)
        if facts.work_tree:
            self.references.submodules = {path for path in facts.submodules if _is_plain(Path(facts.work_tree), path)}
        elif facts.repository:
            self._outer_submodules(Path(facts.repository), facts.submodules)
        self._walk(skipped)
        for file in self._configurations:  # the list grows with each include
            self._configuration(file)

    def is_outdated(self) -> bool:
        """Whether git's settings outside the workspace have changed. Nothing reports that."""
        return any(_changed_at(place) != changed for place, changed in self._outside.items())

    def _note(self, place: Path) -> None:
        if not place.is_relative_to(self._workspace) and len(self._outside) < _WATCHED_OUTSIDE:
            self._outside.setdefault(place, _changed_at(place))

    def _outer_submodules(self, repository: Path, paths: list[str]) -> None:
        """Git writes to a submodule's folder, also to one that is missing or has yet to be fetched."""
        for path in paths:
            self.references.forbid_links(path, GIT_CONFIG)
        folders = [repository / "modules", *repository.glob("worktrees/*/modules")]
        for folder in islice(folders, limits.SURVEYED_SETTINGS):  # the list grows
            if os.path.isfile(folder / "HEAD"):
                self._repository(folder)
                folders.append(folder / "modules")
            else:
                folders += (Path(entry.path) for entry in _listing(folder) if entry.is_dir(follow_symlinks=False))

    def _walk(self, skipped: Collection[str]) -> None:
        waiting, left = deque([""]), limits.SURVEYED_ENTRIES
        while waiting and left > 0:
            folder = waiting.popleft()
            entries = {entry.name: entry for entry in _listing(self._workspace / folder)}
            left -= len(entries)
            if is_git := is_repository(folder, lambda path: path.rpartition("/")[2] in entries):  # noqa: B023
                self._repository(self._workspace / folder)
            for name, entry in entries.items():
                if (path := f"{folder}/{name}".lstrip("/")) in skipped:
                    continue
                if name == ".git":
                    self._work_tree(self._workspace / folder)
                if entry.is_dir(follow_symlinks=False):
                    if name not in _UNSURVEYED and not (is_git and name in ("objects", "refs", "logs", "lfs")):
                        waiting.append(path)
                    continue
                if len(self.other_files) < limits.SEARCHED_FILES and "/.git/" not in f"/{path}":
                    self.other_files.append(path)
                if "/." in f"/{path}" or not name.endswith(_SOURCES):
                    self._file(path, entry.is_symlink())

    def _file(self, path: str, is_link: bool) -> None:
        file = self._workspace / path
        if flag := flags.by_name(path, is_link=is_link):
            self._settings(file, flag)
        elif is_link and file.name == ".env":
            self._refer(file, AGENT_SETTINGS)
        if flags.may_hold_secrets(f".git/{path}" if self.references.work_tree else path):
            self.secret_files += filter(None, [self._inner(_real(file)[0]) if is_link else path])

    def _enclosing_repository(self, top: Path) -> None:
        self._work_tree(top)
        for entry in _listing(top):
            if top != self._home and (flag := flags.by_name(entry.name)):
                self._settings(Path(entry.path), flag)

    def _work_tree(self, top: Path) -> None:
        self._work_trees.append(top)
        folder = top / ".git"
        if pointer := read_text(folder).removeprefix("gitdir:").strip():
            folder = top / pointer
        self._repository(folder)
        if common := read_text(folder / "commondir").strip():
            self._repository(folder / common)

    def _repository(self, folder: Path) -> None:
        for name in ("config", "config.worktree"):
            self._configurations.append(folder / name)
            if os.path.islink(folder / name):
                self._refer(folder / name, GIT_CONFIG)
        self._forbid_links(folder, GIT_CONFIG)
        self._note(folder / "hooks")
        self._settings(folder / "hooks", GIT_HOOK)

    def _configuration(self, file: Path) -> None:
        self._note(file)
        if not os.path.lexists(file) or not self._is_new(file, is_configuration=True):
            return
        try:
            settings = git_config.parse(_bytes(file))
        except ValueError:  # git refuses it too
            return
        for setting in (setting for setting in settings if not setting.is_harmless):
            value = re.sub(r"^~(?=/)", lambda _: str(self._home), setting.value)
            if setting.key in ("include.path", "includeif.*.path"):
                self._refer(file.parent / value, GIT_CONFIG)
                self._configurations.append(_real(file.parent / value)[0])
            elif setting.key == "core.worktree":
                self._work_trees.append(file.parent / value)
                self._forbid_links(file.parent / value, GIT_CONFIG)
            elif setting.key == "init.templatedir":
                self._refer(self._workspace / value, GIT_HOOK, whole=True)
            elif setting.key == "core.hookspath":
                for hook in _HOOKS:
                    self._from_any_work_tree(f"{value}/{hook}", GIT_HOOK)
                    for top in self._work_trees:
                        self._refer(top / value / f"{hook}.d", GIT_HOOK, whole=True)
            else:
                if _DRIVERS.fullmatch(setting.key) and setting.subsection != "lfs":
                    self.references.drivers.add(os.fsencode(setting.subsection or ""))
                for script in commands.scripts(value.removeprefix("!"), is_shell=True):
                    self._from_any_work_tree(script, GIT_CONFIG)

    def _from_any_work_tree(self, path: str, flag: str) -> None:
        if not path.startswith("/"):
            ending = re.sub(r"^(\.\./)+", "", os.path.normpath(path)).casefold()
            self.references.anywhere[ending] = flag
            self.references.forbid_links(ending, flag, anywhere=True)
        for top in self._work_trees:
            self._script(top / path, flag)

    def _settings(self, place: Path, flag: str, *, is_shell: bool = False) -> None:
        """A file or a folder that the guard holds by its name."""
        if os.path.islink(place):
            self._refer(place, flag, whole=True)
        if _STARTS_NOTHING.search(str(place)) or not os.path.lexists(place) or not self._is_new(place):
            return
        real, _ = _real(place)
        self._note(real)
        if os.path.isdir(real):
            for entry in _listing(real):
                if entry.name not in _UNSURVEYED and entry.name != "worktrees":
                    self._settings(place / entry.name, flag)
        else:
            text = read_text(real)
            if place.name == "tasks.json" and "folderOpen" not in text:
                return
            is_shell = is_shell or not place.suffix or _is_shell(real)
            bases = {self._workspace, real.parent, *place.parents[:3]}
            for script in set(commands.scripts(text, is_shell=is_shell)):
                for base in bases:
                    self._script(base / script, flag)

    def _script(self, file: Path, flag: str) -> None:
        if not os.path.isdir(file) and self._refer(file, flag) and _is_shell(file):
            self._settings(_real(file)[0], flag, is_shell=True)

    def _refer(self, place: Path, flag: str, *, whole: bool = False) -> bool:
        """Whether it leads into the workspace."""
        self._forbid_links(place, flag)
        if (inner := self._inner(_real(place)[0])) is not None:
            (self.references.folders if whole else self.references.files)[inner.casefold()] = flag
        return inner is not None

    def _forbid_links(self, place: Path, flag: str) -> None:
        real, links = _real(place)
        for link in filter(None, map(self._inner, links)):
            self.references.files[link.casefold()] = flag
        for step in filter(None, map(self._inner, (real, *links))):
            self.references.forbid_links(step, flag)

    def _inner(self, place: Path) -> str | None:
        return "/".join(place.relative_to(self._workspace).parts) if place.is_relative_to(self._workspace) else None

    def _is_new(self, place: Path, *, is_configuration: bool = False) -> bool:
        seen = self._seen[is_configuration]
        if place in seen or len(seen) >= limits.SURVEYED_SETTINGS:
            return False
        seen.add(place)
        return True


def _real(place: Path) -> tuple[Path, list[Path]]:
    try:
        return trace(place)
    except (OSError, ValueError):  # a loop of links, or a NUL in a setting
        return Path(os.devnull), []


def _is_plain(top: Path, path: str) -> bool:
    """Whether there is neither a link nor a git folder on the way to a path."""
    steps = (str(top / step) for step in (path, *ancestors(path)))
    return not any(os.path.islink(step) or is_repository(step, os.path.lexists) for step in steps)


def _changed_at(place: Path) -> int | None:
    try:
        return place.stat().st_ctime_ns
    except (OSError, ValueError):
        return None


def _listing(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _bytes(file: Path) -> bytes:
    with suppress(OSError, ValueError):
        found = Descriptor(os.open(file, os.O_PATH))
        if stat.S_ISREG(os.fstat(found.fileno()).st_mode):
            with Path(f"/proc/self/fd/{found.fileno()}").open("rb") as opened:
                return opened.read(limits.SETTINGS_BYTES)
    return b""


def read_text(file: Path) -> str:
    """The start of a regular file. Anything else has no text."""
    return os.fsdecode(_bytes(file))


def _is_shell(file: Path) -> bool:
    return file.suffix in (".sh", ".bash") or bool(_SHELL.match(_bytes(file)))
