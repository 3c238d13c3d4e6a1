"""Learning from the kernel which paths changed, in the sandbox's layer and in the host's folder."""

import os
import posixpath
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from inotify_simple import INotify, flags

from gatekeeper.sandbox.review import limits
from gatekeeper.sandbox.review.tree import Tree

_REMOVALS = flags.DELETE | flags.MOVED_FROM
_NAMES = _REMOVALS | flags.CREATE | flags.MOVED_TO
_EVENTS = _NAMES | flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.EXCL_UNLINK
_FOLDERS_AT_A_TIME = 300
CLOCK_STEP = 20_000_000  # nanoseconds within which an older kernel gives two changes the same time


class Event(NamedTuple):
    """A change that the kernel reported."""

    tree: Tree
    path: str
    is_new_name: bool  # so whatever is beneath it may be new too
    is_removal: bool


class Watcher:
    """Watches both sides with inotify. It can miss changes, and `is_complete` is false once it is known to."""

    def __init__(self, host: Tree, is_skipped: Callable[[str], bool], since: int) -> None:
        self.is_complete = True
        self.overflowed = False
        self.unwatched = deque([("", False)])  # the host's folders, and whether each came during the run
        self._since = since - CLOCK_STEP
        self._host = host
        self._is_skipped = is_skipped
        self._folders: dict[int, tuple[Tree, str]] = {}
        self.inotify: INotify | None = None
        try:
            self.inotify = INotify()
        except OSError:  # this user has no instance left
            self.is_complete = False

    def watch(self, tree: Tree, path: str) -> None:
        folder = tree.folder(path)
        if self.inotify and len(self._folders) < limits.WATCHED_FOLDERS:
            with suppress(OSError):
                self._folders[self.inotify.add_watch(f"/proc/self/fd/{folder.fileno()}", _EVENTS)] = tree, path
                return
        self.is_complete = False

    def watch_more_of_host(self) -> list[str]:
        """Watch a few more folders, so that a large workspace delays nothing. It uses half the watches.

        Gives the files in them that may have come since the start, unreported.
        """
        missed = []
        for _ in range(_FOLDERS_AT_A_TIME):
            if self.unwatched and (not self.is_complete or len(self._folders) >= limits.WATCHED_FOLDERS // 2):
                self.is_complete = False
                self.unwatched.clear()
            if not self.unwatched:
                break
            path, is_new = self.unwatched.popleft()
            if not self._is_skipped(path):
                with suppress(OSError):
                    self.watch(self._host, path)
                    folder = self._host.folder(path)
                    with os.scandir(folder.fileno()) as entries:
                        inner = {
                            posixpath.join(path, each.name): each.is_dir(follow_symlinks=False) for each in entries
                        }
                    self.unwatched += ((name, is_new) for name in inner if inner[name])
                    if is_new or os.fstat(folder.fileno()).st_mtime_ns > self._since:
                        missed += [name for name in inner if not inner[name]]
        return missed

    def events(self) -> set[Event]:
        found = set()
        for event in self.inotify.read(timeout=0) if self.inotify else ():
            if event.mask & flags.Q_OVERFLOW:
                self.overflowed = True
                self.unwatched = deque([("", False)])
            elif event.mask & flags.IGNORED:
                self._folders.pop(event.wd, None)
            elif event.name and event.wd in self._folders:
                tree, folder = self._folders[event.wd]
                path = posixpath.join(folder, event.name)
                found.add(Event(tree, path, bool(event.mask & _NAMES), bool(event.mask & _REMOVALS)))
                if tree is self._host and event.mask & flags.ISDIR and event.mask & (flags.CREATE | flags.MOVED_TO):
                    self.unwatched.append((path, True))
        return found
