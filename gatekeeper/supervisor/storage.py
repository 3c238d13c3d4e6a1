"""Opening what lies in the state directory, for workers that cannot open it themselves."""

import fcntl
import os
import secrets
import socket
from pathlib import Path

from gatekeeper import trust
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.linux import confine, namespaces
from gatekeeper.linux.files import Descriptor, short_path
from gatekeeper.policy import grants
from gatekeeper.state import StateDir, create_once


def prepare(state: StateDir) -> str:
    """Create whatever is missing, keys included. Gives the CA's certificate."""
    state.create()
    create_once(state.grant_key, grants.key_file(secrets.token_bytes(32)), 0o600)
    if not state.ca_key.exists():
        from gatekeeper.certificates import new_authority  # slow to import, and needed only once

        create_once(state.ca_key, new_authority(), 0o600)
        state.ca_certificate.unlink(missing_ok=True)
    certificates = trust.certificates_in(state.ca_key)
    if not certificates:
        raise GatekeeperError(f"{state.ca_key} holds no certificate. Restore it, or delete it to get a new CA.")
    create_once(state.ca_certificate, certificates[0].encode(), 0o644)
    if namespaces.is_real_root():
        folder = state.database.parent
        for path in (folder, *folder.iterdir()):
            try:
                os.chown(path, *confine.account("control"), follow_symlinks=False)
            except FileNotFoundError:
                continue  # another daemon's write-ahead log, just removed
    return certificates[0]


def open_for_appending(path: Path) -> Descriptor:
    return Descriptor(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))


def open_key(path: Path) -> Descriptor:
    return Descriptor(os.open(path, os.O_RDONLY))


def lock_for_serving(state: StateDir) -> Descriptor:
    lock = Descriptor(os.open(state.serve_lock, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GatekeeperError(f"another daemon already serves {state.path}") from None
    return lock


def listen(path: Path) -> Descriptor:
    """The socket appears under its name only once it listens, so a dead one can be told from a new one."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with short_path(draft) as address:
        listener.bind(address)
    draft.chmod(0o600)
    listener.listen(1024)
    draft.replace(path)
    return Descriptor(listener.detach())


def remove_dead_sockets(state: StateDir) -> None:
    for path in state.private_sockets():
        try:
            Client(path).close()
        except NoDaemon:
            path.unlink(missing_ok=True)
        except GatekeeperError:
            continue  # alive, with a full backlog
