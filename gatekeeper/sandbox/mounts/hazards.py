"""Finding the sockets and credentials in what is to be mounted or copied. Each would be a way out of a sandbox."""

import os
import re
import shlex
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gatekeeper.core.errors import UsageError
from gatekeeper.core.text import printable
from gatekeeper.sandbox.spec import Spec

SOCKET, CREDENTIAL, RUNTIME = "a socket", "a well-known place for credentials", "a place for runtime sockets"

# In any folder.
_CREDENTIALS = (
    *(".aws", ".azure", ".gnupg", ".kube", ".oci", ".password-store", ".ssh"),
    *(".config/gcloud", ".config/gh", ".config/op", ".local/share/keyrings", ".mozilla"),
    *(".git-credentials", ".netrc", ".pgpass", ".vault-token", ".docker/config.json", ".cargo/credentials.toml"),
    *(".codex/auth.json", ".claude/.credentials.json", ".terraform.d/credentials.tfrc.json"),
)
# A project's files of these names are usually plain settings.
_ONLY_IN_A_HOME = (".npmrc", ".pypirc", ".config/google-chrome", ".config/chromium", ".local/state/gatekeeper/keys")
_SYSTEM = {
    CREDENTIAL: ("/etc/shadow", "/etc/ssh", "/etc/ssl/private", "/etc/kubernetes", "/run/secrets", "/run/credentials"),
    RUNTIME: (
        *("/run/containerd", "/run/crio", "/run/dbus", "/run/docker", "/run/docker.sock", "/run/podman"),
        *("/run/systemd", "/run/user", "/var/lib/kubelet", "/proc"),
    ),
}

LAST_NAMES = frozenset(name.rpartition("/")[2] for name in _CREDENTIALS)


def is_credential(path: Path) -> bool:
    """Whether a path is a well-known credential, or lies in one."""
    return any(f"/{name}/" in f"{path}/" for name in _CREDENTIALS)


def known_places(home: Path) -> Iterator[tuple[Path, str]]:
    for name in (*_CREDENTIALS, *_ONLY_IN_A_HOME):
        yield home / name, CREDENTIAL
    for kind, names in _SYSTEM.items():
        yield from ((Path(name), kind) for name in names)


def exposed(source: Path, place: Path) -> Path | None:
    """How much of a place a mount of `source` shows."""
    return place if place.is_relative_to(source) else source if source.is_relative_to(place) else None


ENTRIES = 20_000  # of each mount, nearest first: every start waits for this
_NAMED = 8


def forced_hazards(spec: Spec, hidden: Sequence[Path]) -> list[Path]:
    """The sockets and credentials that are shown with `--force-mount`. Raises for any other that is not `hidden`."""
    forced: set[Path] = set()
    sources = dict.fromkeys(mount.source for mount in (*spec.mounts, *spec.copies) if not mount.is_toolchain)
    places = [*_known_places(spec.account.home), *_bound_sockets()] if sources else []
    for source in sources:
        found = _found_in(source, places, hidden)
        refused = sorted(path for path in found if not any(map(path.is_relative_to, spec.forced)))
        if refused:
            lines = [f"{printable(str(path))} is {found[path]}" for path in refused[:_NAMED]]
            lines += [f"and {len(refused) - _NAMED} more"] * (len(refused) > _NAMED)
            widest = printable(str(source if len(refused) > 1 else refused[0]))
            cure = f"Name something narrower, or accept this with --force-mount {shlex.quote(widest)}"
            raise UsageError("\n".join([f"refusing to show {source} to the sandbox:", *lines, cure]))
        forced.update(found)
    return sorted(forced)


def has_any(source: Path, spec: Spec, hidden: Sequence[Path]) -> bool:
    return bool(_found_in(source, [*_known_places(spec.account.home), *_bound_sockets()], hidden))


def _found_in(source: Path, places: Sequence[tuple[Path, str]], hidden: Sequence[Path]) -> dict[Path, str]:
    found = {path: kind for place, kind in places if (path := exposed(source, place))} | _scan(source)
    return {path: kind for path, kind in found.items() if not any(map(path.is_relative_to, hidden))}


def _known_places(home: Path) -> Iterator[tuple[Path, str]]:
    for place, kind in known_places(home):
        if kind == RUNTIME or os.path.exists(place):  # a runtime may start later
            yield Path(os.path.realpath(place)), kind


def _bound_sockets() -> Iterator[tuple[Path, str]]:
    """The Unix sockets of this network namespace, however deep they lie."""
    for name in set(re.findall(rb"(?m) (/.*)$", Path("/proc/net/unix").read_bytes())):
        if _is_socket(path := os.fsdecode(name)):
            yield Path(os.path.realpath(path)), SOCKET


def _scan(source: Path) -> dict[Path, str]:
    if is_credential(source):
        return {source: CREDENTIAL}
    found = {source: SOCKET} if _is_socket(str(source)) else {}
    waiting, left = deque([str(source)]), ENTRIES
    while waiting and left > 0:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if (left := left - 1) < 0:
                    break
                if entry.is_symlink():
                    continue
                if entry.name in LAST_NAMES and is_credential(Path(entry.path)):
                    found[Path(entry.path)] = CREDENTIAL
                elif entry.is_dir():
                    waiting.append(entry.path)
                elif not entry.is_file() and _is_socket(entry.path):
                    found[Path(entry.path)] = SOCKET
    return found


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False
