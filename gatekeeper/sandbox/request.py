"""From the flags of `run` and the daemon's defaults to a Spec."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from msgspec import Struct

from gatekeeper.core.errors import UsageError
from gatekeeper.ipc.messages.launch import Claims
from gatekeeper.linux.files import folder_problem, trace
from gatekeeper.linux.ownership import invoking_user, sudo_user
from gatekeeper.policy import marks, sandbox_schema
from gatekeeper.policy.sandbox_schema import Sandbox
from gatekeeper.sandbox.mounts import places, toolchains
from gatekeeper.sandbox.publishing import port_map
from gatekeeper.sandbox.spec import HOME, WORKSPACE, Account, Image, Mount, Spec


class RunRequest(Struct, frozen=True):
    """A command and the flags of `run`. A flag replaces a single default, and adds to a list or a mapping."""

    command: tuple[str, ...]
    account: Account
    flags: Sandbox
    runtime: str = "native"
    image: Image | None = None
    max_spend: str | None = None

    def check(self) -> None:
        """Raise for what is wrong with the flags, whatever the defaults."""
        self._mounts(Sandbox())
        self._environment(Sandbox())
        port_map(self.flags.publish)

    def claims(self, defaults: Sandbox) -> Claims:
        principal = self.flags.principal or defaults.principal or sudo_user()
        labels, marked = defaults.labels | self.flags.labels, marks.joined(defaults.marks, self.flags.marks)
        return Claims(principal, labels, sudo_user(), invoking_user(), marks=marked)

    def spec(self, defaults: Sandbox) -> Spec:
        flags = self.flags
        mounts, copies = self._mounts(defaults)
        kept = {mount.target: mount.source for mount in mounts if mount.writable and not mount.is_direct}
        if flags.review and WORKSPACE not in kept:
            raise UsageError("--review needs a folder to review: add --workspace DIR")
        writable = [mount.source for mount in mounts if mount.writable]
        directory = places.of_workspace(kept.get(WORKSPACE), mounts, copies)
        mounts, copies = (tuple(places.moved(each, directory) for each in group) for group in (mounts, copies))
        parent = flags.cgroup_parent or defaults.cgroup_parent
        spec = Spec(
            command=self.command,
            claims=self.claims(defaults),
            account=self.account,
            mounts=mounts,
            copies=copies,
            workspace=kept.get(WORKSPACE),
            directory=directory,
            review=WORKSPACE in kept and bool(defaults.review if flags.review is None else flags.review),
            home=kept.get(HOME),
            forced=tuple(
                real_source(self.account.host_path(text), self.account, writable)
                for text in (*defaults.force_mount, *flags.force_mount)
            ),
            environment=self._environment(defaults),
            bounds={name: amount for name in sandbox_schema.BOUNDS if (amount := getattr(flags, name)) is not None},
            cgroup_parent=self.account.host_path(parent) if parent else None,
            published=port_map(defaults.publish) | port_map(flags.publish),
            git=defaults.git if flags.git is None else flags.git,
            runtime=self.runtime,
            image=self.image,
            max_spend=self.max_spend,
        )
        wanted = defaults.toolchains if flags.toolchains is None else flags.toolchains
        return spec if wanted is False or self.image else toolchains.added_to(spec)

    def _settings(self, key: str, defaults: Sandbox) -> list[tuple[str, str]]:
        """Each value, after the name to blame it on."""
        given = (f"sandbox.{key}", getattr(defaults, key)), (f"--{key}", getattr(self.flags, key))
        return [(name, text) for name, value in given for text in ([value] if isinstance(value, str) else value or ())]

    def _paths(self, key: str, defaults: Sandbox) -> list[tuple[str, str]]:
        """The settings of one kind of mount, after the optional ones whose source exists."""

        def exists(text: str) -> bool:
            return any(os.path.exists(self.account.host_path(name)) for name in (text, text.rsplit(":", 1)[0]))

        optional = (*getattr(defaults.optional, key), *getattr(self.flags.optional, key))
        return [
            *((f"sandbox.optional.{key}", text) for text in filter(exists, optional)),
            *self._settings(key, defaults),
        ]

    def _mounts(self, defaults: Sandbox) -> tuple[tuple[Mount, ...], tuple[Mount, ...]]:
        """The mounts, and the copies."""
        folders = {}
        for key, target in (("workspace", WORKSPACE), ("home", HOME)):
            for name, text in self._settings(key, defaults)[-1:]:
                path = folders[target] = self.account.host_path(text)
                if problem := folder_problem(path, may_be_missing=key == "home"):
                    raise UsageError(f"{name}: {path} {problem}")
        writable = [Path(os.path.realpath(path)) for path in folders.values()]
        writable += [self._pair(name, text, []).source for name, text in self._paths("rw", defaults)]
        direct = [self._pair(name, text, writable) for name, text in self._paths("rw", defaults)]
        for mount in direct:
            if mount.target in folders:
                raise UsageError(f"--rw: {mount.target} is given already, as {folders[mount.target]}")
        mounts = [Mount(real_source(path, self.account, writable), target, True) for target, path in folders.items()]
        mounts += (Mount(mount.source, mount.target, writable=True, is_direct=True) for mount in direct)
        mounts += (self._pair(name, text, writable) for name, text in self._paths("ro", defaults))
        copies = [self._pair(name, text, writable) for name, text in self._paths("copy", defaults)]
        for copy in copies:
            for mount in mounts:
                if mount.target.is_relative_to(copy.target):
                    raise UsageError(f"the copy at {copy.target} would overlap the mount at {mount.target}")
        return tuple(mounts), tuple(copies)

    def _pair(self, name: str, text: str, writable: list[Path]) -> Mount:
        """Read `SRC` or `SRC:DEST`."""
        written, colon, target = text.rpartition(":")
        if not colon or os.path.exists(self.account.host_path(text)):
            written, target = text, os.path.normpath(self.account.host_path(text))  # links in DEST stay as written
            if name.endswith("copy") and Path(target).is_relative_to(self.account.home):
                target = str(HOME / Path(target).relative_to(self.account.home))
        source = self.account.host_path(written)
        try:
            source.stat()
        except OSError as error:
            cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be used: {error.strerror}"
            raise UsageError(f"{name}: {source} {cause}") from None
        if target.partition("/")[0] == "~":
            target = f"{HOME}{target[1:]}"
        if not written or not target.startswith("/") or os.path.normpath(target).strip("/") == "":
            raise UsageError(f"{name}: expected SRC or SRC:DEST, with an absolute DEST other than /, found '{text}'")
        place = PurePosixPath("/", os.path.normpath(target).lstrip("/"))
        return Mount(real_source(source, self.account, writable), place)

    def _environment(self, defaults: Sandbox) -> dict[str, str]:
        found = {}
        last = {setting.partition("=")[0]: (origin, setting) for origin, setting in self._settings("env", defaults)}
        for origin, setting in last.values():
            name, equals, value = setting.partition("=")
            if not equals and name not in os.environ:
                raise UsageError(f"{origin}: {name} is not set here; to give it a value, write {name}=VALUE")
            found[name] = value if equals else os.environ[name]
        return found


def real_source(path: Path, account: Account, writable: Sequence[Path]) -> Path:
    """Follow a path's links, refusing one that a sandbox may have left in a `writable` folder."""
    try:
        real, links = trace(path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    for link in links:
        for folder in writable:
            if link.is_relative_to(folder) and not real.is_relative_to(folder):
                raise UsageError(
                    f"the link {link} leads out of {folder}, and a sandbox may have left it. "
                    f"If you mean {real}, name that instead."
                )
        if account.is_under_sudo and link.lstat().st_uid != 0 and not _can_read(account, real):
            raise UsageError(f"the link {link} leads to {real}, which {account.name} cannot read without sudo")
    return real


def _can_read(account: Account, path: Path) -> bool:
    nearest = next(step for step in (path, *path.parents) if step.exists())
    with account.acting():
        return os.access(nearest, os.R_OK, effective_ids=True)
