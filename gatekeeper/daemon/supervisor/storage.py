"""Opening what lies in the state directory, for workers that cannot open it themselves."""

import fcntl
import os
import secrets
import socket
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from gatekeeper.attach.lingering import once_free
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.linux import confine, namespaces
from gatekeeper.linux.files import Descriptor, create_once, short_path
from gatekeeper.policy import grants
from gatekeeper.policy.names import split_authority


def prepare(state: StateDir) -> None:
    state.create()
    create_once(state.grant_key, grants.key_file(secrets.token_bytes(32)), 0o600)
    if namespaces.is_real_root():
        folder = state.database.parent
        for path in (folder, *folder.iterdir()):
            with suppress(FileNotFoundError):  # another daemon's write-ahead log, just removed
                os.chown(path, *confine.account("control"), follow_symlinks=False)


def admit_others(state: StateDir, *, is_open: bool) -> None:
    """Let other users reach the socket, which then asks the kernel who they are. They can read nothing private."""
    state.serve_socket.chmod(0o666 if is_open else 0o600)
    if is_open:
        state.path.chmod(stat.S_IMODE(state.path.stat().st_mode) | 0o011)


def lock_for_serving(state: StateDir) -> Descriptor:
    lock = Descriptor(os.open(state.serve_lock, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GatekeeperError(f"another daemon already serves {state.path}") from None
    return lock


def listen(path: Path) -> Descriptor:
    """Listens on a Unix socket, which gets its name only once it listens, so a dead one can be told from a new one."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with short_path(draft) as address:
        listener.bind(address)
    draft.chmod(0o600)
    listener.listen(1024)
    draft.replace(path)
    return Descriptor(listener.detach())


def listen_on(address: str, key: str, deadline: float = 0) -> Descriptor:
    host, port = split_authority(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    create = partial(socket.create_server, (host, port), family=family, backlog=limits.WEB_CONNECTIONS)
    try:
        return Descriptor(once_free(create, deadline).detach())
    except OSError as error:
        raise GatekeeperError(f"{key}: cannot listen on {address}: {os.strerror(error.errno or 0)}") from None


def running_private_daemons(state: StateDir) -> list[str]:
    """The ids of the private daemons that are alive. It removes the sockets of the others."""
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


def restore_database(state: StateDir, content: bytes) -> None:
    """Makes the database's folder again. Of several daemons that have lost it, the first's copy is kept."""
    state.database.parent.mkdir(mode=0o700, exist_ok=True)
    if not any(state.database.parent.iterdir()):  # also after an attempt that a full disk stopped
        create_once(state.database, content, 0o600)
    prepare(state)
