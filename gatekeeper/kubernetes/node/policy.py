"""The policy as the kubelet mounts it, and the node's copy of the last good one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from gatekeeper.config.load import load
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources import files
from gatekeeper.credentials.sources.checks import check_sources, source_problem
from gatekeeper.daemon.supervisor.authorities import Authority
from gatekeeper.daemon.supervisor.loaded_config import Source
from gatekeeper.kubernetes.hub import CA_FILE, chart_hub
from gatekeeper.kubernetes.node.settings import Settings
from gatekeeper.linux.files import replace_whole
from gatekeeper.policy.schema import Config

type Origin = Literal["mounted", "kept", "none"]
type Revision = frozenset[tuple[Path, int, int, int]]

_MAIN_FILE = "gatekeeper.yaml"


class _Kept(msgspec.Struct):
    """The files of a policy, by their names in its folder."""

    format: Literal[1]
    files: dict[str, bytes]


class _NodeSource(Source, frozen=True, kw_only=True):
    """The policy's file, with the settings that the chart decides."""

    ca: str
    metrics: str

    def read(self) -> Config:
        return self.completed(Source.read(self))

    def completed(self, config: Config) -> Config:
        config = replace(config, daemon=replace(config.daemon, ca=(self.ca, *config.daemon.ca), metrics=self.metrics))
        if self.hub is not None:
            upstream = replace(config.upstream, ca_files=(*config.upstream.ca_files, CA_FILE))
            config = replace(config, hub=self.hub, upstream=upstream)
        key = ("daemon", "ca", 0)
        if cause := source_problem(config, key, config.sources()[key]):
            raise GatekeeperError(f"the cluster's CA: {cause}")
        return config


class PolicyFiles:
    """The ConfigMap, the Secrets and the CA of one node."""

    def __init__(self, settings: Settings) -> None:
        self._mounts = settings.config_dir
        self._state = settings.host.state
        self._kept = settings.host.last_policy
        self._unpacked = settings.host.own / "last-policy"
        self.source = _NodeSource(
            self._mounts / "policy" / _MAIN_FILE,
            hub=chart_hub(),
            ca=f"file:{self._mounts / 'ca/ca.pem'}",
            metrics=f"0.0.0.0:{settings.metrics_port}",
        )

    def config(self, origin: Origin) -> Config:
        """What a daemon starts with. Raises GatekeeperError."""
        if origin == "mounted":
            return self.source.completed(load(self._mounts / "policy" / _MAIN_FILE, check_sources, hub=self.source.hub))
        # Unchecked sources, since a running daemon would also go on without a Secret, and refuse what needs it.
        return self.source.completed(load(self._unpack(), hub=self.source.hub) if origin == "kept" else Config())

    def revision(self) -> Revision:
        """A value that changes whenever a mounted file does."""
        found = set()
        for path in _files_in(self._mounts):
            with suppress(OSError):
                status = path.stat()
                found.add((path, status.st_ino, status.st_size, status.st_mtime_ns))
        return frozenset(found)

    def keep(self, revision: Revision) -> None:
        """Copies the policy and the CA, if they are still those of the revision that was loaded. Raises OSError.

        A later daemon needs the CA for the pods that trust it, and deletes it when none is left.
        """
        folder = self._mounts / "policy"
        kept = _Kept(1, {str(path.relative_to(folder)): path.read_bytes() for path in _files_in(folder)})
        ca = files.read_from(files.open_source(self.source.ca))
        if self.revision() == revision:
            replace_whole(self._kept, msgspec.json.encode(kept), 0o600)
            replace_whole(self._state.retired_authority(Authority.of(ca, self.source.ca).id), ca, 0o600)

    def _unpack(self) -> Path:
        try:
            kept = msgspec.json.decode(self._kept.read_bytes(), type=_Kept)
            shutil.rmtree(self._unpacked, ignore_errors=True)
            for name, content in kept.files.items():
                (path := self._unpacked / "policy" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            (self._unpacked / "secrets").symlink_to(self._mounts / "secrets")  # for `file:../secrets/NAME/KEY`
        except FileNotFoundError:
            raise GatekeeperError("this node has not had a good policy yet") from None
        except (OSError, msgspec.DecodeError) as error:
            raise GatekeeperError(f"cannot use {self._kept}: {error}") from None
        return self._unpacked / "policy" / _MAIN_FILE


def _files_in(folder: Path) -> Iterator[Path]:
    """The kubelet keeps the files themselves in folders whose names start with two dots, and links to them."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith("..")]
        yield from (Path(parent, name) for name in names if not name.startswith(".."))
