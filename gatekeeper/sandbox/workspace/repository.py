"""Finding a workspace's repository when that lies outside it, and what else git must see to leave the host's intact.

An earlier sandbox may have written the workspace's `.git`. So the folder that it names is added only if that folder,
where no such sandbox could write, names the work tree in turn.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from gatekeeper.core.text import printable
from gatekeeper.linux import beneath
from gatekeeper.sandbox.environment import system_program
from gatekeeper.sandbox.mounts import copying, hazards, places
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.review import git_config
from gatekeeper.sandbox.review.model import ancestors
from gatekeeper.sandbox.review.references import read_text
from gatekeeper.sandbox.review.tree import Tree
from gatekeeper.sandbox.spec import Account, Mount, Spec, is_in
from gatekeeper.sandbox.workspace import usage
from gatekeeper.sandbox.workspace.overlay import inner_mount

_SAME_MOMENT = 2 * 10**9  # nanoseconds
_GIT_SECONDS = 60
_WORK_TREES = 200


class _LeftOut(Exception):
    """Why the repository is not added."""


def added_to(spec: Spec) -> Spec:
    """The spec with the workspace's repository, and a stand-in for each work tree that git would miss."""
    # At /workspace, git's paths would lead nowhere.
    if spec.workspace and spec.git is not False and is_in(spec.directory, spec.workspace):
        try:
            spec = _with_repository(spec, spec.workspace)
        except _LeftOut as cause:
            tell(printable(f"the workspace's repository is left out, so git will not work: {cause}"))
        _tell_of_borrowed_objects(spec.repository or Path(spec.directory, ".git"), spec)
    folders = (mount.source / name for mount in spec.mounts if mount.writable for name in (".git", "."))
    tops = dict.fromkeys(top for folder in folders for top in _work_trees(folder) if top != spec.enclosing)
    others = (top for top in tops if places.is_vacant(top / ".git", spec.mounts, spec) or _is_in_repository(top, spec))
    return replace(spec, other_work_trees=tuple(map(PurePosixPath, others)))


def _is_in_repository(top: Path, spec: Spec) -> bool:
    """Whether a work tree that was not given lies in the git folder, as those of a bare repository often do."""
    given = (mount.source for mount in spec.mounts if spec.repository in mount.source.parents)
    return spec.repository in top.parents and not any(is_in(top, each) or is_in(each, top) for each in given)


def _tell_of_borrowed_objects(common: Path, spec: Spec) -> None:
    """The lender does not name the borrower in turn, so only the caller can add it."""
    for line in read_text(common / "objects/info/alternates").splitlines()[:1]:
        lender = _real(common / "objects" / line)
        if os.path.isdir(lender) and not any(is_in(lender, mount.target) for mount in spec.mounts):
            flag = f"--ro {shlex.quote(str(lender))}"
            tell(printable(f"the repository borrows objects. If git may read them, add {flag}"))


def _with_repository(spec: Spec, workspace: Path) -> Spec:
    if (top := _top(workspace, spec.account)) is None:
        return spec
    own = _led_to(top / ".git")
    common = _real(own / (read_text(own / "commondir").strip() or "."))
    if is_in(common, workspace) or any(is_in(common, mount.target) for mount in spec.mounts):
        return spec  # the sandbox has it, in the way that the caller chose
    if top != workspace and not places.is_free(top, spec.mounts, spec.copies, workspace):
        return spec
    _check(top, own, common, spec)
    whole = replace(spec, mounts=(*spec.mounts, Mount(common, PurePosixPath(common), writable=True)), repository=common)
    if top == workspace:
        return whole
    # A sandbox can delete a project's own `.git`, and must not gain the repository around it by that.
    tracked, inner = _tracked(top, own, spec.account), f"{workspace.relative_to(top)}/"
    if not any(name.startswith(inner) for name in tracked):
        return spec
    if not spec.git:
        raise _LeftOut(f"it is that of {top}. --git shows the sandbox its history and its tracked files.")
    return _with_enclosing(whole, top, [name for name in tracked if not name.startswith(inner)])


def _with_enclosing(spec: Spec, top: Path, tracked: list[str]) -> Spec:
    """Add a copy of the tracked files around the workspace. Without them, git would commit their deletion."""
    for mount in spec.mounted():
        if is_in(mount.target, top) and not is_in(mount.target, spec.directory) and not mount.is_in_place:
            raise _LeftOut(f"there is a mount at {mount.target}")
    for path in (top / name for name in tracked if not hazards.LAST_NAMES.isdisjoint(name.split("/"))):
        if hazards.is_credential(path) and not any(is_in(path, folder) for folder in spec.forced):
            raise _LeftOut(f"it tracks {path}, which is {hazards.CREDENTIAL}. --force-mount accepts that.")
    folders = {name.rpartition("/")[0] for name in tracked} - {""}
    names = {".git", *tracked, *(step for folder in folders for step in (folder, *ancestors(folder)))}
    if len(names) > copying.ENTRIES or sum(_size(f"{top}/{name}") for name in names) > copying.BYTES:
        most = f"{copying.ENTRIES:,} files or {copying.BYTES >> 20} MiB"
        raise _LeftOut(f"it tracks more than {most} around the workspace. Make {top} the workspace.")
    return replace(spec, enclosing=top, tracked=frozenset(names))


def _size(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:  # deleted, or outside a sparse checkout
        return 0


def submodules(workspace: Path) -> list[str]:
    """The paths that a workspace's `.gitmodules` names."""
    try:
        settings = git_config.parse(os.fsencode(read_text(workspace / ".gitmodules")))
    except ValueError:
        return []
    return [setting.value for setting in settings if setting.key == "submodule.*.path" and setting.is_harmless]


def _top(workspace: Path, account: Account) -> Path | None:
    """The top of the work tree in which the workspace lies. One that holds the home is that of dotfiles."""
    home, device = _real(account.home), workspace.stat().st_dev
    for folder in (workspace, *workspace.parents):
        if folder != workspace and (is_in(home, folder) or folder.stat().st_dev != device):
            break
        if os.path.lexists(folder / ".git"):
            return folder
    return None


def _led_to(entry: Path) -> Path:
    """The folder for which a `.git` stands."""
    text = read_text(entry)
    return _real(entry.parent / text.removeprefix("gitdir: ").rstrip("\r\n") if text.startswith("gitdir: ") else entry)


def _check(top: Path, own: Path, common: Path, spec: Spec) -> None:
    """Raise unless `own` is this work tree's git folder, and `common` has its objects and refs."""
    if not (os.path.isfile(own / "HEAD") and os.path.isdir(common / "objects") and os.path.isdir(common / "refs")):
        raise _LeftOut(f"{own} is not a repository")
    if common.stat().st_uid not in (spec.account.uid, Path(spec.directory).stat().st_uid):
        raise _LeftOut(f"{common} belongs to another user")
    if is_in(_real(spec.account.home), common) or not places.is_free(common, spec.mounts, spec.copies, spec.directory):
        raise _LeftOut(f"{common} cannot be mounted under its own name")
    if mount := inner_mount(common):
        raise _LeftOut(f"there is a mount at {mount}")
    if own != common:
        if own.parent == common / "worktrees" and _work_tree_of(own) == top:
            return
        cure = "git worktree repair"
    elif own == top / ".git" or _belongs_to(own, top):
        return
    else:
        cure = f"git config core.worktree {shlex.quote(str(top))}"
    raise _LeftOut(
        f"{top}/.git names {own}, which does not name it in turn, so a sandbox may have written that. "
        f"If that repository is this project's, run there: {cure}"
    )


def _belongs_to(folder: Path, top: Path) -> bool:
    """Whether a submodule's or a separate git folder belongs to a work tree."""
    try:
        settings = [git_config.parse(os.fsencode(read_text(folder / name))) for name in ("config", "config.worktree")]
    except ValueError:
        return False
    values = {setting.key: setting.value for file in settings for setting in file}
    if "core.worktree" in values:
        return _real(folder / values["core.worktree"]) == top
    if ".git" in folder.parts or values.get("core.bare") != "false":
        return False
    # With --separate-git-dir, git notes nothing. But it makes the file and then the folder, and no program can set the
    # time at which a file was made.
    with suppress(OSError):
        made = usage.made_at(Tree(beneath.absolute(folder)), "objects")
        times = usage.made_at(Tree(beneath.absolute(top)), ".git"), (top / ".git").lstat().st_mtime_ns
        return all(made and time and 0 <= made - time < _SAME_MOMENT for time in times)
    return False


def _work_tree_of(folder: Path) -> Path:
    """The work tree that a folder in `worktrees` names."""
    return _real((folder / read_text(folder / "gitdir").rstrip("\r\n")).parent)


def _work_trees(common: Path) -> Iterator[Path]:
    """The linked work trees that the host has."""
    with suppress(OSError):
        for folder in sorted((common / "worktrees").iterdir())[:_WORK_TREES]:
            if _led_to((top := _work_tree_of(folder)) / ".git") == folder:
                yield top


def _tracked(top: Path, own: Path, account: Account) -> list[str]:
    """The files that git tracks in a work tree."""
    import subprocess  # other runs need not wait for this

    if (program := system_program("git")) is None:
        raise _LeftOut("there is no git in /usr to say which files it tracks")
    user, group = (account.uid, account.gid) if account.is_under_sudo else (None, None)
    try:
        done = subprocess.run(
            [
                program,
                "--git-dir",
                os.path.relpath(own, top),
                "--work-tree=.",
                "-c",
                "core.fsmonitor=",
                "ls-files",
                "-z",
            ],
            cwd=top,
            env={"HOME": str(account.home), "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            user=user,
            group=group,
            extra_groups=None if user is None else [],
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _LeftOut(f"git failed: {error}") from None
    if done.returncode:
        raise _LeftOut(os.fsdecode(done.stderr).strip()[:300])
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(str(path).replace("\0", "")))
