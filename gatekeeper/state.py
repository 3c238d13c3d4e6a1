"""The state directory. Any number of private daemons, and one `serve`, share it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gatekeeper.errors import GatekeeperError

FORMAT = 1


def new_daemon_id(*, private: bool) -> str:
    return f"{'run' if private else 'serve'}-{secrets.token_hex(8)}"


def default_path() -> Path:
    if os.geteuid() != 0:
        with suppress(RuntimeError):  # a user with no home, as in many containers
            return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gatekeeper"
    return Path("/var/lib/gatekeeper")


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.audit = self.path / "audit.jsonl"
        self.violations = self.path / "violations.jsonl"
        self.ca_certificate = self.path / "ca.crt"
        self.ca_key = self.path / "keys/ca.pem"
        self.grant_key = self.path / "keys/grant.key"
        self.database = self.path / "db/state.sqlite"
        self.sandboxes = self.path / "sandboxes"
        self.serve_lock = self.path / "serve.lock"
        self.serve_socket = self.path / "control.sock"
        self._private_sockets = self.path / "private"
        self._format = self.path / "format"

    def socket_of(self, daemon: str) -> Path:
        return self.serve_socket if daemon.startswith("serve-") else self._private_sockets / f"{daemon}.sock"

    def private_sockets(self) -> list[Path]:
        return sorted(self._private_sockets.glob("*.sock"))

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o002:
                raise GatekeeperError(
                    f"the state directory {self.path} belongs to another user, or anyone can write to it. "
                    "It holds keys: choose one of your own with --state-dir."
                )
            self.check_format()
            create_once(self._format, f"{FORMAT}\n".encode(), 0o644)
            for folder in (self.ca_key.parent, self.database.parent, self.sandboxes, self._private_sockets):
                folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from None

    def check_format(self) -> None:
        try:
            found = self._format.read_text(errors="replace").strip()
        except FileNotFoundError:
            return
        except OSError as error:
            raise self.unusable(error) from None
        if found != str(FORMAT):
            raise GatekeeperError(
                f"the state directory {self.path} has format {found[:20]!r}, and this gatekeeper reads format "
                f"{FORMAT}. Upgrade gatekeeper, or choose another directory with --state-dir."
            )

    def unusable(self, error: OSError) -> GatekeeperError:
        cure = " Run as its owner (sudo), or choose another with --state-dir."
        hint = cure if isinstance(error, PermissionError) else ""
        return GatekeeperError(f"cannot use the state directory {self.path}: {error.strerror}.{hint}")


def create_once(path: Path, data: bytes, mode: int, *, durable: bool = True) -> None:
    """Create a file whole, unless it exists. Of several daemons that start at once, the first wins."""
    if not path.exists():
        with suppress(FileExistsError), _draft(path, data, mode, durable=durable) as draft:
            os.link(draft, path)


def replace_whole(path: Path, data: bytes, mode: int) -> None:
    with _draft(path, data, mode, durable=True) as draft:
        draft.replace(path)


@contextmanager
def _draft(path: Path, data: bytes, mode: int, *, durable: bool) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)
