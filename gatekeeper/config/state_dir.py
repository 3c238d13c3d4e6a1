"""The state directory. Any number of private daemons, and one `serve`, share it."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux.files import create_once, folder_problem

FORMAT = 1
COMPRESSED = ".zst"  # follows the name of a rotated file
SYSTEM_PATH = Path("/var/lib/gatekeeper")


def new_daemon_id(*, private: bool) -> str:
    return f"{'run' if private else 'serve'}-{secrets.token_hex(8)}"


def last_seq_of(archive: Path) -> int:
    return int(archive.name.partition(".")[0].rpartition("-")[2])


def default_path() -> Path:
    if os.geteuid() != 0:
        with suppress(RuntimeError):  # a user with no home, as in many containers
            return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gatekeeper"
    return SYSTEM_PATH


class StateDir:
    """The paths inside a state directory, and the checks that it is fit for use."""

    def __init__(self, path: Path, *, is_default: bool = False) -> None:
        self._is_default = is_default
        self.path = path.absolute()
        self.audit = self.path / "audit.jsonl"
        self.violations = self.path / "violations.jsonl"
        self.ca_certificate = self.path / "ca.crt"
        self.trust_bundle = self.path / "trust-bundle.pem"
        self.archive = self.path / "archive"
        self.cursors = self.path / "export"
        self.policies = self.path / "policies"
        self.records_head = self.path / "records.head"
        self.records_key = self.path / "keys/records.key"
        self.records_signed = self.path / "records.signed"
        self.checkpoint_key = self.path / "keys/checkpoints.key"
        self.ca_key = self.path / "keys/ca.pem"
        self.grant_key = self.path / "keys/grant.key"
        self.permit_key = self.path / "keys/permits.key"
        self.refresh_tokens = self.path / "keys/refresh-tokens"
        self.cut_containers = self.path / "cut-containers"
        self.marked_containers = self.path / "marked-containers"
        self.database = self.path / "db/state.sqlite"
        self.sandboxes = self.path / "sandboxes"
        self.gateways = self.path / "gateways"
        self.serve_lock = self.path / "serve.lock"
        self.serve_socket = self.path / "control.sock"
        self._private_sockets = self.path / "private"
        self._format = self.path / "format"
        self.folders = (
            self.ca_key.parent,
            self.database.parent,
            self.sandboxes,
            self._private_sockets,
            self.archive,
            self.policies,
        )

    @staticmethod
    def named(path: str | os.PathLike[str] | None) -> "StateDir":
        if not path:
            return StateDir(default_path(), is_default=True)
        return StateDir(Path(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises for an unknown user

    def joined(self) -> "StateDir":
        """Where to look for `serve`. A user who names no directory, and runs no daemon, gets the host's."""
        system = StateDir(SYSTEM_PATH)
        if self._is_default and not os.access(self.serve_socket, os.F_OK) and os.access(system.serve_socket, os.W_OK):
            return system
        self.check_path()
        return self

    def is_anothers(self) -> bool:
        return os.access(self.serve_socket, os.F_OK) and not os.access(self.path, os.R_OK)

    def archived(self, current: Path, last_seq: int) -> Path:
        return self.archive / f"{current.stem}-{last_seq:015}.jsonl"

    def archives_of(self, current: Path) -> list[Path]:
        """Oldest first. Of a file that is there both plain and compressed, it gives the plain one."""
        pattern = re.compile(rf"({current.stem}-[0-9]{{15}}\.jsonl)(?:\{COMPRESSED})?")
        found: dict[str, str] = {}
        for _ in range(2):  # one listing can miss both names of a file that is being compressed
            with suppress(FileNotFoundError):
                names = sorted(os.listdir(self.archive), reverse=True)  # noqa: PTH208 - a Path for each is slow
                found |= {match[1]: match[0] for match in map(pattern.fullmatch, names) if match}
        return [self.archive / found[name] for name in sorted(found)]

    def has_archived(self, current: Path, last_seq: int) -> bool:
        path = self.archived(current, last_seq)
        return path.exists() or path.with_name(path.name + COMPRESSED).exists()

    def retired_authority(self, authority: str) -> Path:
        return self.ca_key.with_name(f"ca-{authority}.pem")

    def retired_authorities(self) -> list[Path]:
        return sorted(self.ca_key.parent.glob("ca-*.pem"))

    def socket_of(self, daemon: str) -> Path:
        return self.serve_socket if daemon.startswith("serve-") else self._private_sockets / f"{daemon}.sock"

    def private_sockets(self) -> list[Path]:
        return sorted(self._private_sockets.glob("*.sock"))

    def create(self) -> None:
        self.check_path()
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
            for folder in self.folders:
                folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from None

    def check_path(self) -> None:
        """Refuse a path that cannot be a folder. It need not exist yet, nor be open to this user."""
        try:
            self.path.stat()
        except OSError as error:
            if isinstance(error, PermissionError):
                return
        if problem := folder_problem(self.path, may_be_missing=True):
            raise GatekeeperError(
                f"cannot use the state directory {self.path}: it {problem}. Choose another with --state-dir."
            )

    def check_format(self) -> None:
        self.check_path()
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
