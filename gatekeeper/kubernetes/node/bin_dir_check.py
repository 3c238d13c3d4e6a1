"""Finding out whether the runtime looks for plugins in the folder that was given.

If it does not, the plugin's entry stops every new pod on the node, the next daemon's too. No file says where a runtime
looks, so the entry is on trial until the runtime has run the program once.
"""

import re
import time

from inotify_simple import INotify, flags

from gatekeeper.kubernetes.node.settings import PLUGIN_TYPE, Host

_PATIENCE_SECONDS = 5.0  # from a pod's new namespace to its first plugin, which usually takes milliseconds
_RETRY_SECONDS = 600.0  # for a primary that links to another folder, where its runs are not seen
_PODS_NAMESPACE = re.compile(r"(cni-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # containerd's and CRI-O's names


class BinDirCheck:
    """Watches for new pods, and for the programs that run for them. Raises OSError."""

    def __init__(self, host: Host) -> None:
        self._proof = host.plugin_ran
        self._unserved_since: float | None = None  # when a pod appeared, after which no program in the folder ran
        self.is_passed = self._proof.exists()
        if not self.is_passed:
            self._changes = INotify()
            self._changes.add_watch(host.plugin.parent, flags.OPEN)
            self._changes.add_watch(host.netns, flags.CREATE)

    def has_failed(self) -> bool:
        if not self.is_passed:
            self._read_changes()
        if self.is_passed or self._unserved_since is None:
            return False
        waited = time.monotonic() - self._unserved_since
        if waited >= _RETRY_SECONDS:
            self._unserved_since = None
        return _PATIENCE_SECONDS <= waited < _RETRY_SECONDS

    def _read_changes(self) -> None:
        for change in self._changes.read(timeout=0):
            if change.mask & flags.CREATE:
                if self._unserved_since is None and _PODS_NAMESPACE.fullmatch(change.name):
                    self._unserved_since = time.monotonic()
            elif change.name == PLUGIN_TYPE:
                self._proof.touch()
                self.is_passed = True
            elif change.name and not change.mask & flags.ISDIR:
                self._unserved_since = None
