"""Replacing the grant key, under however many daemons share the state directory."""

import fcntl
import os
import secrets
from contextlib import suppress

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import ReloadKeys
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.files import Descriptor, replace_whole
from gatekeeper.policy import grants


def rotate_grant_key(state: StateDir) -> None:
    state.check_format()
    try:
        folder = Descriptor(os.open(state.grant_key.parent, os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX)
        keys = grants.read_keys(state.grant_key.read_bytes())
        if not keys:
            raise GatekeeperError(f"{state.grant_key} is damaged. Delete it to get a new key.")
        current, new = keys[0], secrets.token_bytes(32)
        # Every daemon accepts the new key before any signs with it.
        for stage in ((current, new), (new, current)):
            replace_whole(state.grant_key, grants.key_file(*stage), 0o600)
            os.fsync(folder)
            for path in (state.serve_socket, *state.private_sockets()):
                with suppress(NoDaemon), Client(path) as client:
                    client.call(ReloadKeys(), Done)
    except FileNotFoundError:
        raise GatekeeperError(f"there is no key in {state.path}: nothing has run there") from None
    except OSError as error:
        raise state.unusable(error) from None
