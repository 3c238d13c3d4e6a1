"""Finding the pods that run on a node, in its /proc."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gatekeeper.attach.liveness import start_time

# With the cgroupfs driver: .../podUID/ID. With systemd's: ...-podUID.slice/RUNTIME-ID.scope, with _ for - in the UID.
_CGROUP = re.compile(r"pod([0-9a-f_-]{32,36})(?:\.slice)?[/:](?:[a-z-]+[-:])?([0-9a-f]{64})")


class Container(NamedTuple):
    """A pod's container, as the cgroup of one of its processes names it."""

    pod_uid: str
    id: str


def container_in(cgroups: str) -> Container | None:
    """The outermost: a container can make cgroups beneath its own, under any name."""
    found = _CGROUP.search(cgroups)
    return Container(found[1].replace("_", "-"), found[2]) if found else None


def containers_by_namespace(proc: Path) -> dict[int, list[Container]]:
    """The containers in each network namespace, by its inode. The first is the oldest: the sandbox's own."""
    seen: list[tuple[int, int, int, Container]] = []
    for folder in proc.glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if container := container_in((folder / "cgroup").read_text(errors="replace")):
                pid = int(folder.name)
                seen.append((start_time(pid, proc), pid, (folder / "ns/net").stat().st_ino, container))
    found: dict[int, list[Container]] = {}
    for _, _, inode, container in sorted(seen):
        found.setdefault(inode, []).append(container)
    return found
