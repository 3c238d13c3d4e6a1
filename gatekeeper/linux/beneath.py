"""Reaching into a folder that a sandbox has written to. Nothing here follows a link."""

import itertools
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from gatekeeper.linux.files import Descriptor

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW

type Visit = tuple[str, os.stat_result, Descriptor]  # a path from the top, its status, and the folder that holds it


class TooLarge(Exception):
    """The message says in what way."""


def folder(top: Descriptor, path: str | PurePath, *, create: bool = False) -> Descriptor:
    """A link on the way raises NotADirectoryError."""
    current = top.copy()
    for name in PurePath(path).parts:
        if name == "..":
            raise ValueError(f"{path} leaves its folder")
        if name != "/":
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=current.fileno())
            current = Descriptor(os.open(name, os.O_PATH | _FOLDER, dir_fd=current.fileno()))
    return current


def absolute(path: Path) -> Descriptor:
    return folder(Descriptor(os.open("/", os.O_PATH)), path)


def parent(top: Descriptor, path: str | PurePath, *, create: bool = False) -> tuple[Descriptor, str]:
    path = PurePath(path)
    return folder(top, path.parent, create=create), path.name or "."


def status(top: Descriptor, path: str | PurePath) -> os.stat_result | None:
    try:
        holder, name = parent(top, path)
        return os.lstat(name, dir_fd=holder.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return None


def link_target(top: Descriptor, path: str | PurePath) -> str:
    holder, name = parent(top, path)
    return os.readlink(name, dir_fd=holder.fileno())


def open_file(top: Descriptor, path: str | PurePath) -> Descriptor:
    """A regular file, for reading."""
    holder, name = parent(top, path)
    file = Descriptor(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=holder.fileno()))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        raise OSError(0, "Not a regular file", str(path))
    return file


def open_folder(top: Descriptor, path: str | PurePath = ".") -> Descriptor:
    """Unlike what `folder` gives, this can be listed and changed."""
    holder, name = parent(top, path)
    return Descriptor(os.open(name, os.O_RDONLY | _FOLDER, dir_fd=holder.fileno()))


def names(top: Descriptor, path: str = ".") -> list[str]:
    opened = open_folder(top, path)
    return os.listdir(opened.fileno())  # noqa: PTH208


def copy_bytes(source: Descriptor, sink: Descriptor, size: int) -> None:
    while size > 0 and (sent := os.sendfile(sink.fileno(), source.fileno(), None, size)):
        size -= sent


def walk(
    top: Descriptor, *, depth: int, count: int, skip: Callable[[str], bool] = lambda _: False, strict: bool = True
) -> Iterator[Visit]:
    """Visit a tree, each folder before its contents. Unless `strict`, what vanishes or is unreadable is skipped."""
    seen = itertools.count(1)
    tolerated = () if strict else (PermissionError, FileNotFoundError)

    def descend(holder: Descriptor, name: str, prefix: str, level: int) -> Iterator[Visit]:
        with suppress(*tolerated):
            opened = open_folder(holder, name)
            with os.scandir(opened.fileno()) as entries:
                for entry in entries:
                    if skip(path := prefix + entry.name):
                        continue
                    if next(seen) > count:
                        raise TooLarge(f"more than {count:,} files and folders")
                    if level > depth:
                        raise TooLarge(f"folders nested more than {depth} deep")
                    with suppress(*tolerated):
                        found = entry.stat(follow_symlinks=False)
                        yield path, found, opened
                        if stat.S_ISDIR(found.st_mode):
                            yield from descend(opened, entry.name, f"{path}/", level + 1)

    return descend(top, ".", "", 1)


def remove_tree(holder: Descriptor, name: str) -> None:
    """Remove a tree of any depth and modes. Each inner folder is moved up to the top before it is emptied."""
    top = open_folder(holder, name)
    waiting = ["."]
    while waiting:
        current = open_folder(top, emptied := waiting.pop())
        for entry in names(current):
            try:
                os.unlink(entry, dir_fd=current.fileno())
            except IsADirectoryError:
                if os.geteuid() != 0:
                    os.chmod(entry, 0o700, dir_fd=current.fileno())
                waiting.append(os.urandom(12).hex())
                os.rename(entry, waiting[-1], src_dir_fd=current.fileno(), dst_dir_fd=top.fileno())
        if emptied != ".":
            os.rmdir(emptied, dir_fd=top.fileno())
    os.rmdir(name, dir_fd=holder.fileno())
