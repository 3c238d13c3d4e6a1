"""Checking and readying what a sandbox is given of the host's files, and saying so for the record."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from msgspec import Struct

from gatekeeper.core.errors import UsageError
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux import beneath, syscalls
from gatekeeper.sandbox.mounts import copying, hazards, mount_points
from gatekeeper.sandbox.mounts.copied_links import WrittenFolders, with_links_followed
from gatekeeper.sandbox.mounts.masking import Redactor, masked_files
from gatekeeper.sandbox.spec import Mount, Spec

if TYPE_CHECKING:
    from gatekeeper.sandbox.workspace.handle import Workspace


class Contents(Struct, frozen=True):
    """What a sandbox is given of the host's files, once that has been checked."""

    spec: Spec
    hidden: list[str | Path]  # the daemon's secrets and state, by their real paths and as configured, with their links
    forced: list[Path]  # the sockets and credentials that it can see
    masked: dict[Path, bytes]  # what its read-only mounts and copies show for files that hold a secret
    workspace: "Workspace | None" = None

    def enclosing(self) -> list[Mount]:
        """The mount for the copy of the tracked files around the workspace, if there is one."""
        top = self.spec.enclosing
        return [Mount(self.workspace.spare, PurePosixPath(top), writable=True)] if top and self.workspace else []

    def enter(self) -> None:
        """Set up the mounts of the process that becomes bubblewrap."""
        if self.workspace:
            self.workspace.enter()
        for mount in self.enclosing():
            owner = f"uid={self.spec.account.uid},gid={self.spec.account.gid}," * self.spec.account.is_under_sudo
            syscalls.mount("tmpfs", mount.source, "tmpfs", options=f"{owner}mode=755")
            sink = beneath.absolute(mount.source.resolve())
            copying.copy_tracked(self.spec, Path(mount.target), sink, self.hidden, self.masked)
        mount_points.make(self.spec)

    def exceptions(self) -> list[str]:
        """The ways in which this sandbox was deliberately made less than sealed and disposable."""
        made = {
            "unreviewed-workspace": self.spec.workspace and not self.spec.review,
            "writable-mount": any(mount.is_direct for mount in self.spec.mounts),
            "kept-home": self.spec.home,
            "forced-mount": self.forced,
        }
        return [name for name, applies in made.items() if applies]


@contextmanager
def prepared(spec: Spec, provisions: Provisions, store: Path, redact: Redactor) -> Iterator[Contents]:
    """Check and ready a run's files. `store` is where a workspace's changes are kept."""
    hidden = [Path(os.path.realpath(name)) for name in provisions.hidden_paths]
    if any(mount.writable for mount in spec.mounts):
        from gatekeeper.sandbox.workspace import handle, repository  # other runs need not wait for this import

        spec = repository.added_to(spec)
    forced = hazards.forced_hazards(spec, hidden)
    written = WrittenFolders(store.with_name("written"))
    written.add(mount.source for mount in spec.mounts if mount.writable)
    spec = with_links_followed(spec, hidden, written)
    _refuse_writable_code(spec, provisions.code_paths)  # first, since masking has the daemon run that code
    masked = masked_files(spec, hidden, redact)
    mount_points.refuse_links(spec)
    mount_points.make_home(spec)
    if any(mount.writable and store.is_relative_to(mount.source) for mount in spec.mounts):
        store.mkdir(mode=0o700, parents=True, exist_ok=True)  # only what exists can be masked
    if spec.workspace is None:
        yield Contents(spec, [*hidden, *provisions.hidden_paths], forced, masked)
        return
    own = [*hidden, *(Path(os.path.realpath(name)) for name in provisions.read_only_paths)]
    with handle.served(store, spec, spec.workspace, own, redact) as workspace:
        yield Contents(spec, [*hidden, *provisions.hidden_paths], forced, masked, workspace)


def _refuse_writable_code(spec: Spec, paths: Sequence[str]) -> None:
    for source in (mount.source for mount in spec.mounts if mount.writable):
        for path in map(Path, paths):
            if any(step.resolve().is_relative_to(source) for step in (path, *path.parents)):
                raise UsageError(
                    f"{path} decides what the daemon runs for a secret, and the sandbox could change it. "
                    f"Move it out of {source}, or take it off the daemon's PATH or KUBECONFIG."
                )
