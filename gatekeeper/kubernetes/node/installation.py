"""Putting the plugin on a node, keeping it there, and taking it off."""

import fcntl
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from gatekeeper.attach.gateway.pins import unpin
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.kubernetes.node import chain, seccomp
from gatekeeper.kubernetes.node.bin_dir_check import BinDirCheck
from gatekeeper.kubernetes.node.settings import PLUGIN_TYPE, Host, Settings
from gatekeeper.linux.files import Descriptor, replace_whole


class PluginNotFound(GatekeeperError):
    """The runtime would not find the plugin, so the configuration has no entry for it."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"the CNI plugin is left out, since {sign}. Set node.cniBinDir to the runtime's folder.")


class Installation:
    """The plugin's program, and its entry in the configuration that the runtime uses."""

    def __init__(self, settings: Settings) -> None:
        self._host = host = settings.host
        self._entry = {
            "type": PLUGIN_TYPE,
            "namespaces": sorted(set(settings.namespaces)),
            "socket": str(settings.host_state_dir / host.socket.relative_to(host.state.path)),
            "netnsDir": str(host.netns),
        }
        self._program = settings.plugin
        self._is_copied = False
        self._check: BinDirCheck | None = None

    def ensure(self) -> list[str]:
        """Installs whatever is missing, and gives the names of the files that it changed. Raises GatekeeperError."""
        try:
            if not (self._is_copied and self._host.plugin.exists()):  # first: an entry without it stops every pod
                replace_whole(self._host.plugin, self._program.read_bytes(), 0o755)
                self._is_copied = True
            self._check = self._check or BinDirCheck(self._host)
            if self._check.has_failed():
                _remove_entries(self._host)
                raise PluginNotFound("the runtime ran no program in node.cniBinDir for a new pod")
            files = _network_files(self._host.networks)
            if not files:
                raise GatekeeperError("the node has no CNI configuration yet, to add the plugin to")
            return [path.name for path in files if self._add_to(path, is_in_use=path == files[0])]
        except OSError as error:
            raise GatekeeperError(f"cannot install the CNI plugin: {error.filename}: {error.strerror}") from None

    def leave(self) -> None:
        """The entry stays for the next daemon, unless it could keep that daemon's own pod from starting."""
        if self._check and (self._check.has_failed() or not self._check.is_passed):
            _remove_entries(self._host)

    def _add_to(self, path: Path, *, is_in_use: bool) -> bool:
        """A file that is not in use is changed only to bring an entry in it up to date."""
        try:
            text = path.read_bytes()
            network = chain.parse(path.name, text)
        except (OSError, ValueError) as error:
            if is_in_use:
                raise GatekeeperError(f"cannot add the CNI plugin to {path.name}: {error}") from None
            return False
        wanted = chain.with_plugin(network, self._entry)
        if wanted == network or not (is_in_use or chain.has_plugin(network)):
            return False
        primary = str(wanted["plugins"][0]["type"])
        # A runtime that cannot find the plugin starts no pod at all, not even the daemon's next one.
        if not os.path.lexists(self._host.plugin.parent / primary):
            raise PluginNotFound(f"node.cniBinDir lacks the primary plugin, {primary}")
        target = path if path.suffix == chain.LIST_SUFFIX else path.with_name(path.name + chain.CONVERTED)
        return _replace(path, text, target, chain.as_text(wanted))


def lock(host: Host, seconds: float = 0) -> Descriptor | None:
    """The right to change the installation, or None if another process keeps it for that long."""
    host.state.create()
    host.own.mkdir(mode=0o700, exist_ok=True)
    file, deadline = Descriptor(os.open(host.own / "lock", os.O_WRONLY | os.O_CREAT, 0o600)), time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.1)


def remove(host: Host) -> None:
    """Takes the plugin out of every configuration, and ends the gateways. Raises OSError.

    The program stays, since a runtime may call it from a configuration that it has cached.
    """
    _remove_entries(host)
    host.plugin_ran.unlink(missing_ok=True)
    for path in host.pins().values():  # or each would keep its pod's address after the pod has gone
        unpin(path)
    (host.seccomp / seccomp.FILE_NAME).unlink(missing_ok=True)
    if host.last_policy.exists():  # a later installation must not fall back on it, and needs no copy of the CA's key
        for path in (*host.state.retired_authorities(), host.last_policy):
            path.unlink()


def _remove_entries(host: Host) -> None:
    for path in _network_files(host.networks):
        while not _remove_from(path):
            pass


def _remove_from(path: Path) -> bool:
    """False if the primary changed the file meanwhile."""
    try:
        text = path.read_bytes()
        network = chain.parse(path.name, text)
    except (FileNotFoundError, ValueError):
        return True
    if not chain.has_plugin(network):
        return True
    restored, original = chain.without_plugin(network), path.with_name(path.name.removesuffix(chain.CONVERTED))
    if original != path and original.exists():  # the primary has written it again
        path.unlink()
        return True
    if original != path and len(restored["plugins"]) == 1:
        return _replace(path, text, original, chain.as_text(restored["plugins"][0]))
    return _replace(path, text, path, chain.as_text(restored))


def _network_files(folder: Path) -> list[Path]:
    """In the runtime's order: it uses the first."""
    found = (path for path in folder.iterdir() if path.name.endswith(chain.SUFFIXES) and not path.is_dir())
    return sorted(found, key=lambda path: os.fsencode(path.name))


def _replace(path: Path, old: bytes, target: Path, new: bytes) -> bool:
    """Puts `target` in the place of `path`, unless that has changed. The runtime finds a whole file at every moment."""
    mode = stat.S_IMODE(path.stat().st_mode)
    draft = target.with_name(f".{target.name}.draft")
    replace_whole(draft, new, mode)
    draft.chmod(mode)
    if path.read_bytes() != old:  # only now, since writing the draft waits for the disk
        draft.unlink()
        return False
    draft.replace(target)
    if target != path:
        path.unlink()
    return True
