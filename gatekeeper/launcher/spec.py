"""What the caller asked of a sandbox."""

import os
import pwd
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gatekeeper.errors import UsageError
from gatekeeper.ipc.messages import Claims
from gatekeeper.linux import namespaces

WORKSPACE = PurePosixPath("/workspace")
HOME = PurePosixPath("/home/agent")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: PurePosixPath
    writable: bool = False

    @staticmethod
    def read_only(text: str) -> "Mount":
        """From `SRC` or `SRC:DEST`."""
        source, colon, target = text.rpartition(":")
        if not colon or Path(text).exists():
            source, target = text, os.path.abspath(text)  # noqa: PTH100 - links in DEST stay as written
        if not Path(source).exists():
            raise UsageError(f"--ro: {source} does not exist")
        if not target.startswith("/") or os.path.normpath(target).strip("/") == "":
            raise UsageError(f"--ro: the destination must be an absolute path other than /, not '{target}'")
        return Mount(Path(source).resolve(), PurePosixPath(os.path.normpath(target)))

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{'rw' if self.writable else 'ro'}"


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int

    @property
    def is_hosts_root(self) -> bool:
        return self.uid == 0 and namespaces.is_real_root()

    @staticmethod
    def of_caller() -> "Account":
        """Under sudo, the user who invoked it."""
        uid, gid = os.geteuid(), os.getegid()
        invoker = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
        if uid == 0 and all(number.isdecimal() for number in invoker):
            uid, gid = map(int, invoker)
        try:
            return Account(pwd.getpwuid(uid).pw_name, uid, gid)
        except KeyError:
            return Account("agent", uid, gid)


@dataclass(frozen=True)
class Spec:
    command: tuple[str, ...]
    claims: Claims
    account: Account
    mounts: tuple[Mount, ...]
    environment: dict[str, str]
    bounds: dict[str, float]  # those given as flags
    cgroup_parent: Path | None
    published: dict[int, int]  # from a port on the host to one in the sandbox
