"""The marks of containers. One that starts again is a new sandbox, but its files still hold what it read."""

from pathlib import Path

import msgspec

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux.files import replace_whole
from gatekeeper.policy import marks

_CONTAINERS = 4096  # of each user, whose marks are kept apart
_ALL = "all"  # has the marks for which there was no room, and so applies to each of that user's containers


class ContainerMarks:
    """A file for each marked container, named after the holder of its permit."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._folder = state.marked_containers / "1"  # the version of its layout

    def of(self, holder: str) -> tuple[str, ...]:
        """The marks with which a container starts again. Raises GatekeeperError if they cannot be known."""
        path = self._folder / holder
        return marks.joined(self._read(path), self._read(path.with_name(_ALL)))

    def save(self, holder: str, added: tuple[str, ...]) -> None:
        """Raises GatekeeperError."""
        path = self._folder / holder
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists() and len(list(path.parent.iterdir())) >= _CONTAINERS:
                path = path.with_name(_ALL)
            replace_whole(path, msgspec.json.encode(marks.joined(self._read(path), added)), 0o600)
        except OSError as error:
            raise self._state.unusable(error) from None

    def _read(self, path: Path) -> tuple[str, ...]:
        try:
            return msgspec.json.decode(path.read_bytes(), type=tuple[str, ...])
        except FileNotFoundError:
            return ()
        except OSError as error:
            raise self._state.unusable(error) from None
        except ValueError:
            raise GatekeeperError(f"{path} is damaged, so the container's marks are not known") from None
