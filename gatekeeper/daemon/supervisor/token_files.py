"""Making, opening and syncing the brokers' token files. The supervisor never reads one."""

import os
from pathlib import Path

from cachetools import LRUCache

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.supervisor import OpenedTokenFile, OpenTokenFile, SyncTokenFile
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor, create_once


class TokenFileStore:
    """Each call gives a file a new opening, since a lock belongs to the opening."""

    def __init__(self, state: StateDir, brokers: int) -> None:
        self._state = state
        self._is_shared = brokers > 1
        self._in_memory = LRUCache[str, Descriptor](limits.SHARED_SECRETS)

    async def open(self, message: OpenTokenFile) -> OpenedTokenFile:
        if message.is_stored:
            return OpenedTokenFile(self._open_stored(self._state.refresh_tokens / message.name))
        if not self._is_shared:
            return OpenedTokenFile(None)
        if message.name not in self._in_memory:
            file = Descriptor(syscalls.sealable_memfd(b"gatekeeper"))
            os.ftruncate(file.fileno(), limits.TOKEN_FILE_BYTES)
            self._in_memory[message.name] = file
        path = f"/proc/self/fd/{self._in_memory[message.name].fileno()}"
        return OpenedTokenFile(Descriptor(os.open(path, os.O_RDWR)))

    async def sync(self, message: SyncTokenFile) -> None:
        path = self._state.refresh_tokens / message.name
        try:
            for each in (path, path.parent, path.parent.parent):
                file = Descriptor(os.open(each, os.O_RDONLY))
                os.fsync(file.fileno())
        except OSError as error:
            raise self._state.unusable(error) from None

    def forget_shared(self) -> None:
        self._in_memory.clear()

    def _open_stored(self, path: Path) -> Descriptor:
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not path.exists():
                if len(list(path.parent.iterdir())) >= limits.STORED_REFRESH_TOKENS:
                    raise GatekeeperError(f"{path.parent} is full; delete the files that have not changed for longest")
                create_once(path, bytes(limits.TOKEN_FILE_BYTES), 0o600)
            return Descriptor(os.open(path, os.O_RDWR | os.O_NOFOLLOW))
        except OSError as error:
            raise self._state.unusable(error) from None
