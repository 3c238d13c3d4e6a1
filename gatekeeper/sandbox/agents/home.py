"""The folder that is kept for one agent in one project, and the settings that are copied there.

A sandbox writes to `home` in it. Nothing here reads what it wrote, or follows a link that it left.
"""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath

from gatekeeper.core import limits
from gatekeeper.core.errors import UsageError
from gatekeeper.core.text import printable
from gatekeeper.ipc.messages.launch import REDACTED_BYTES
from gatekeeper.linux import beneath
from gatekeeper.linux.files import replace_whole, trace
from gatekeeper.sandbox.agents import settings
from gatekeeper.sandbox.agents.profile import Profile
from gatekeeper.sandbox.environment import system_program
from gatekeeper.sandbox.mounts import hazards
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.review.flags import may_hold_secrets
from gatekeeper.sandbox.spec import Account

FORMAT = 1
ENTRIES, BYTES = 5000, 64 * limits.MIB  # for each of a profile's `settings`

_SHORTEST_KEY = 8

type Files = dict[str, tuple[bytes, int]]  # the content and the mode, by a path that starts with ~/ or /


def kept_folder(program: str, project: Path, account: Account) -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    if account.is_under_sudo or not data.is_absolute():
        data = account.home / ".local/share"
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", project.name)[:40]
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
    return Path(os.path.realpath(data / "gatekeeper/agents"), f"v{FORMAT}", f"{name}-{digest}", program)


def copies(profile: Profile, account: Account, facts: Mapping[str, str]) -> Files:
    """The caller's settings, as a sandbox may see them."""
    keys = [os.fsencode(os.environ.get(name, "").strip()) for model in profile.models for name in model.keys]
    keys = [key for key in keys if len(key) >= _SHORTEST_KEY]
    found: Files = {}
    for wanted in profile.settings:
        origin = source(wanted.path, profile, account)
        try:
            files = {} if wanted.set and not (wanted.keep or wanted.drop) else _read(origin, account)
            if wanted.is_edited and ("." in files or wanted.set or wanted.default):
                content, _ = files.get(".", (b"", 0))
                files = {".": (settings.edited(content, wanted, facts), 0o600)}
        except (OSError, ValueError, RecursionError) as error:
            cause = getattr(error, "strerror", error)
            raise UsageError(printable(f"cannot copy the settings in {origin}: {cause}")) from None
        for name, (content, mode) in files.items():
            found[str(PurePath(wanted.path, name))] = settings.without_keys(content, keys), mode
    return found


def masked(files: Files, profile: Profile, redact: Callable[[bytes], bytes | None]) -> Files:
    """With a placeholder for each brokered key, in the files that `--copy` would search."""
    alone = {each.path for each in profile.settings}
    return files | {
        name: (redact(content) or content, mode)
        for name, (content, mode) in files.items()
        if (name in alone or may_hold_secrets(name)) and 0 < len(content) <= REDACTED_BYTES
    }


def git_settings(project: Path, account: Account) -> Files:
    """The caller's name and address, without which git makes no commit, and the files that the caller never commits."""
    git = system_program("git")
    if git is None:
        return {}
    folder, wanted = os.environ.get("XDG_CONFIG_HOME", ""), r"^(user\.name|user\.email|core\.excludesfile)$"
    listed = subprocess.run(
        [git, "config", "--global", "--includes", "--null", "--get-regexp", wanted],
        cwd=project,
        env={"HOME": str(account.home), "XDG_CONFIG_HOME": folder},
        capture_output=True,
        check=False,
    ).stdout
    pairs = dict(re.findall(rb"\.(\w+)\n([^\0\n]*)\0", listed))
    usual = account.host_path(folder or "~/.config") / "git/ignore"
    ignore = account.host_path(os.fsdecode(pairs.pop(b"excludesfile", bytes(usual))))
    lines = [b'\t%s = "%s"\n' % (key, re.sub(rb'["\\]', rb"\\\g<0>", value)) for key, value in pairs.items()]
    found = {"~/.gitconfig": (b"".join([b"[user]\n", *lines]), 0o600)} if lines else {}
    with suppress(OSError, ValueError, KeyError):  # git too goes on without a list that it cannot read
        if ignore.parent in (account.home, usual.parent) or not trace(ignore)[1]:  # or a sandbox may have left the link
            found["~/.config/git/ignore"] = _read(ignore, account)["."]
    return found


def fill(kept: Path, files: Files, given_home: Path | None) -> None:
    """Put the files in the kept folder. In a home that the caller gave, no file is replaced."""
    for folder in filter(None, (kept, kept / "home", given_home)):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, (content, mode) in files.items():
        if given_home and name.startswith("~"):
            _write(given_home, name[2:], content, mode, replace=False)
    _renew(kept, files)


def _renew(kept: Path, files: Files) -> None:
    """Write what is missing or has changed on the host since the last run, and remove what has gone there."""
    record, before = kept / "copied.json", {}
    with suppress(FileNotFoundError, ValueError):
        before = json.loads(record.read_bytes())
    now = {name: f"{mode:o} {hashlib.sha256(content).hexdigest()}" for name, (content, mode) in files.items()}
    for name, (content, mode) in files.items():
        _write(kept, _place(name), content, mode, replace=before.get(name) != now[name])
    for name in before.keys() - now.keys():
        with suppress(OSError):
            holder, last = beneath.parent(beneath.absolute(kept), _place(name))
            os.unlink(last, dir_fd=holder.fileno())
    if now != before:
        replace_whole(record, json.dumps(now).encode(), 0o600, durable=False)


def _place(name: str) -> str:
    """Where in the kept folder one of the Files lies."""
    return f"home{name[1:]}" if name.startswith("~") else name[1:]


def _write(top: Path, path: str, content: bytes, mode: int, *, replace: bool) -> None:
    try:
        holder, name = beneath.parent(beneath.absolute(top), path, create=True)
        if replace or beneath.status(holder, name) is None:
            replace_whole(Path(f"/proc/self/fd/{holder.fileno()}", name), content, mode, durable=False)
        else:  # a file that stands in for a cache must not grow old
            os.utime(name, dir_fd=holder.fileno(), follow_symlinks=False)
    except OSError as error:
        cure = "If a sandbox left a link or a file in the way, remove that."
        raise UsageError(printable(f"cannot write {top / path}: {error.strerror}. {cure}")) from None


def source(path: str, profile: Profile, account: Account) -> Path:
    for folder, variable in profile.moved_by.items():
        if PurePath(path).is_relative_to(folder) and (moved := os.environ.get(variable)):
            return account.host_path(moved) / PurePath(path).relative_to(folder)
    return account.home.resolve() / path[2:] if path.startswith("~") else Path(path)


def _read(source: Path, account: Account) -> Files:
    found, size = {}, 0
    entries = list(islice(_entries(source, account), ENTRIES + 1))
    if len(entries) > ENTRIES:
        raise ValueError(f"it has more than {ENTRIES:,} files and folders")
    for path, real in entries:
        if real.is_file():
            file = beneath.open_file(beneath.absolute(real.parent), real.name)
            status = os.fstat(file.fileno())
            if (size := size + status.st_size) > BYTES:
                raise ValueError(f"it is larger than {BYTES // limits.MIB} MiB")
            found[str(path.relative_to(source))] = file.read_all(), status.st_mode & 0o100 | 0o600
    return found


def _entries(path: Path, account: Account) -> Iterator[tuple[Path, Path]]:
    """Each path at or beneath one, and where it leads.

    Settings are often links into a repository of dotfiles. A further link there may have been left by a sandbox.
    """
    real, links = trace(path)
    if hazards.is_credential(real) or any(link.lstat().st_uid == account.uid for link in links[1:]):
        tell(printable(f"{path} is not copied, since it leads to credentials or through a second link"))
        return
    yield path, real
    for name in sorted(os.listdir(real)) if real.is_dir() else ():  # noqa: PTH208
        if not name.startswith(".") and name != "node_modules":
            yield from _entries(path / name, account)
