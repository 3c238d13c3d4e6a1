"""A disk that can be filled."""

import contextlib
import ctypes
import errno
import subprocess
from pathlib import Path


@contextlib.contextmanager
def small_disk(path: Path, size: str):
    """In the lab's own mounts."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def filled(disk: Path):
    assert disk.is_mount()
    ballast = disk / "ballast"
    try:
        with ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    try:
        yield
    finally:
        ballast.unlink()


@contextlib.contextmanager
def file_in_place_of(folder):
    """A daemon makes a missing folder again, so the two are swapped in one step."""

    def swap():
        here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
        assert ctypes.CDLL(None).renameat2(here, bytes(folder), here, bytes(aside), exchange) == 0

    (aside := folder.with_name("aside")).touch()
    swap()
    yield
    swap()
    aside.unlink()
