"""Opening what lies in the state directory, for workers that cannot open it themselves."""

import fcntl
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from gatekeeper import limits, trust
from gatekeeper.config.schema import Web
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


def open_for_reading(path: Path) -> Descriptor:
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


def listen_for_web(web: Web) -> Descriptor:
    family = socket.AF_INET6 if ":" in web.address[0] else socket.AF_INET
    try:
        return Descriptor(socket.create_server(web.address, family=family, backlog=limits.WEB_CONNECTIONS).detach())
    except OSError as error:
        raise GatekeeperError(f"web.listen: cannot listen on {web.listen}: {os.strerror(error.errno or 0)}") from None


def running_private_daemons(state: StateDir) -> list[str]:
    """The sockets of the others are removed."""
    running = []
    for path in state.private_sockets():
        with suppress(GatekeeperError):  # alive, with a full backlog
            try:
                Client(path).close()
            except NoDaemon:
                path.unlink(missing_ok=True)
                continue
        running.append(path.stem)
    return running
