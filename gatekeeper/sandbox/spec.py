"""What a sandbox is to be, once flags and defaults are put together."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath

from msgspec import Struct

from gatekeeper.ipc.messages.launch import Claims
from gatekeeper.linux import namespaces

WORKSPACE = PurePosixPath("/workspace")
HOME = PurePosixPath("/home/agent")
SCRATCH = (PurePosixPath("/tmp"), PurePosixPath("/var/tmp"), HOME)  # in memory, unless a mount covers them
SYSTEM = tuple(Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"))

_NO_HOME = Path("/nonexistent")


def is_in(path: PurePath, folder: PurePath) -> bool:
    """As `is_relative_to`, for absolute paths, in a tenth of the time."""
    return f"{path}/".startswith(f"{folder}/") or str(folder) == "/"


class Mount(Struct, frozen=True):
    """A path of the host's, and where the sandbox sees it."""

    source: Path
    target: PurePosixPath
    writable: bool = False
    is_direct: bool = False  # given with --rw
    is_toolchain: bool = False  # found, not given

    @property
    def is_in_place(self) -> bool:
        return str(self.source) == str(self.target)

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{'rw' if self.writable else 'ro'}"


class Account(Struct, frozen=True):
    """The user as whom the command runs."""

    name: str
    uid: int
    gid: int
    home: Path = _NO_HOME  # on the host

    @property
    def is_hosts_root(self) -> bool:
        return self.uid == 0 and namespaces.is_real_root()

    @property
    def is_under_sudo(self) -> bool:
        return self.uid != os.getuid() and namespaces.is_real_root()

    def host_path(self, text: str) -> Path:
        """An absolute path, in which `~` is this account's home, also under sudo."""
        first, _, rest = text.partition("/")
        return self.home / rest.lstrip("/") if first == "~" else Path(text).absolute()

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Under sudo, reach files with no more right than the command has."""
        if not self.is_under_sudo:
            yield
            return
        gid, groups = os.getegid(), os.getgroups()
        try:
            os.setgroups([])
            os.setegid(self.gid)
            os.seteuid(self.uid)
            yield
        finally:
            os.seteuid(0)
            os.setegid(gid)
            os.setgroups(groups)

    @staticmethod
    def of_caller() -> "Account":
        """The caller's account. Under sudo, that of the user who invoked it."""
        uid, gid, home = os.geteuid(), os.getegid(), os.environ.get("HOME")
        invoker = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
        if uid == 0 and all(number.isdecimal() for number in invoker):
            uid, gid = map(int, invoker)
            home = os.environ.get("SUDO_HOME")
        try:
            entry = pwd.getpwuid(uid)
            name, home = entry.pw_name, home or entry.pw_dir
        except KeyError:
            name = "agent"
        return Account(name, uid, gid, Path(home or _NO_HOME).absolute())


class Image(Struct, frozen=True):
    """A container image, and how it asks to be run."""

    name: str
    id: str
    command: tuple[str, ...]
    variables: dict[str, str]
    directory: PurePosixPath


class Spec(Struct, frozen=True):
    """Everything that decides how a sandbox is built."""

    command: tuple[str, ...]
    claims: Claims
    account: Account
    mounts: tuple[Mount, ...]
    copies: tuple[Mount, ...]
    workspace: Path | None
    directory: PurePosixPath  # where the sandbox has its workspace, and starts
    review: bool
    home: Path | None
    forced: tuple[Path, ...]  # at or beneath these, a socket or a credential may be shown
    environment: dict[str, str]
    bounds: dict[str, float]  # those given as flags
    cgroup_parent: Path | None
    published: dict[int, int]  # from a port on the host to one in the sandbox
    git: bool | None = None  # whether a repository outside is added; None: only if the workspace is a whole work tree
    repository: Path | None = None  # that repository's git folder
    enclosing: Path | None = None  # its work tree, if the workspace is only a folder in that
    tracked: frozenset[str] = frozenset()  # the files and folders of that work tree that are copied, from its top
    other_work_trees: tuple[PurePosixPath, ...] = ()  # shown empty, so that git does not take them for deleted
    links: dict[PurePosixPath, PurePosixPath] = {}  # to be made in the sandbox, each with where it leads
    left_out: tuple[Path, ...] = ()  # of the read-only mounts
    emptied: tuple[Path, ...] = ()  # files there that are shown without their content
    linked: tuple[Mount, ...] = ()  # what is copied in place of the links that lead out of a copy
    relinked: dict[PurePosixPath, str | None] = {}  # links in copies, with their new text or None to leave them out
    runtime: str = "native"
    max_spend: str | None = None
    image: Image | None = None  # whose files it has in place of the host's system

    @property
    def scratch(self) -> tuple[PurePosixPath, ...]:
        """The writable folders in memory."""
        return SCRATCH if self.workspace else (*SCRATCH, WORKSPACE)

    def is_overlaid(self, path: Path) -> bool:
        """Whether the sandbox sees a path of the host's through an overlay, where files have other numbers."""
        return any(is_in(path, top) for top in (self.workspace, self.repository) if top)

    def covering(self, target: PurePosixPath) -> Mount | None:
        """The mount in which a path of the sandbox lies."""
        above = (mount for mount in reversed(self.mounts) if mount.target != target and is_in(target, mount.target))
        return max(above, key=lambda mount: len(mount.target.parts), default=None)

    def needs_mount(self, copy: Mount) -> bool:
        """Whether a copy's place is not in memory already, so that it needs a mount of its own."""
        return self.covering(copy.target) is not None or not any(map(copy.target.is_relative_to, self.scratch))

    def mounted(self) -> list[Mount]:
        return [*self.mounts, *filter(self.needs_mount, self.copies)]
