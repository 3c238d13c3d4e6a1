"""Descriptors, files in memory, writing a file whole, folders, and Unix sockets at long paths."""

import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gatekeeper.linux import syscalls

_MOST_LINKS = 40  # as in the kernel
_F_ADD_SEALS = 1033  # some builds of Python lack these constants
_SEALS = 0x1 | 0x2 | 0x4 | 0x8  # against more seals, shrinking, growing and writing


class Descriptor:
    """Owns a file descriptor, so that one in a dropped or cancelled message is still closed."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    def copy(self) -> "Descriptor":
        return Descriptor(os.dup(self._number))

    def detach(self) -> int:
        number, self._number = self._number, -1
        return number

    def into_socket(self) -> socket.socket:
        sock = socket.socket(fileno=self._number)
        self.detach()
        sock.setblocking(False)
        return sock

    def size(self) -> int:
        return os.fstat(self._number).st_size

    def read_all(self) -> bytes:
        """The whole of a regular file. The offset, which other holders share, does not move."""
        return os.pread(self._number, self.size(), 0)

    def close(self) -> None:
        if self._number >= 0:
            os.close(self.detach())

    __del__ = close


def sealed_file(data: bytes) -> Descriptor:
    """A file in memory that no holder can change."""
    file = Descriptor(syscalls.sealable_memfd(b"gatekeeper"))
    view, written = memoryview(data), 0
    while written < len(data):
        written += os.pwrite(file.fileno(), view[written:], written)
    fcntl.fcntl(file, _F_ADD_SEALS, _SEALS)
    return file


def create_once(path: Path, data: bytes, mode: int) -> None:
    """Create a file whole, unless it exists. Of several daemons that start at once, the first wins."""
    if not path.exists():
        with suppress(FileExistsError), _draft(path, data, mode, durable=True) as draft:
            os.link(draft, path)


def replace_whole(path: Path, data: bytes, mode: int, *, durable: bool = True) -> None:
    with _draft(path, data, mode, durable=durable) as draft:
        draft.replace(path)


@contextmanager
def _draft(path: Path, data: bytes, mode: int, *, durable: bool) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def folder_problem(path: Path, *, may_be_missing: bool) -> str | None:
    """What keeps a path from being used as a folder, to follow it in a sentence."""
    try:
        return None if stat.S_ISDIR(path.stat().st_mode) else "is not a folder"
    except FileNotFoundError:
        return "is a link to nothing" if path.is_symlink() else None if may_be_missing else "does not exist"
    except NotADirectoryError:
        return "lies beneath something that is not a folder"
    except OSError as error:
        return f"cannot be reached: {error.strerror}"


def trace(path: Path, root: int | None = None) -> tuple[Path, list[Path]]:
    """Where an absolute path leads, on the host or beneath another root, and the links on the way."""
    real, waiting = Path("/"), list(reversed(path.parts[1:]))
    links: list[Path] = []
    while waiting:
        name = waiting.pop()
        step = real.parent if name == ".." else real / name
        try:
            target = os.readlink(step if root is None else f".{step}", dir_fd=root)
        except OSError:
            real = step
            continue
        links.append(step)
        if len(links) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        real = Path("/") if target.startswith("/") else real
        waiting += reversed(Path(target.lstrip("/")).parts)
    return real, links


def socket_pair(kind: socket.SocketKind) -> tuple[Descriptor, Descriptor]:
    near, far = socket.socketpair(socket.AF_UNIX, kind)
    return Descriptor(near.detach()), Descriptor(far.detach())


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for a Unix socket that fits in the 108 bytes of an address, wherever it lies."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
