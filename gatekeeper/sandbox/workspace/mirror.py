"""Keeping the host's folder and the sandbox's view of it alike, apart from what the guard holds.

For each path in the sandbox's layer, the mirror remembers both sides as they were when they last agreed. Whichever
side differs from that has changed, and is copied to the other. If both have, the sandbox's file wins and the host's is
saved; a deletion never wins. A path that is not in the layer shows through from the host by itself.

What the guard has read of a file is what is written, so a sandbox gains nothing by changing it meanwhile.
"""

import errno
import os
import posixpath
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gatekeeper.sandbox.review import limits
from gatekeeper.sandbox.review.guard import Guard, is_repository
from gatekeeper.sandbox.review.model import MASKED, Stamp, ancestors, is_folder, within
from gatekeeper.sandbox.review.references import SettingsScan
from gatekeeper.sandbox.review.tree import OPAQUE, Tree, is_opaque
from gatekeeper.sandbox.workspace import git_paths, placing, usage
from gatekeeper.sandbox.workspace.masks import Masks
from gatekeeper.sandbox.workspace.overlay import Overlay
from gatekeeper.sandbox.workspace.placing import ChangedMeanwhile
from gatekeeper.sandbox.workspace.sync_state import Synced, SyncState
from gatekeeper.sandbox.workspace.usage import Locked
from gatekeeper.sandbox.workspace.watching import CLOCK_STEP, Watcher

_CAUSES = {ChangedMeanwhile: "it kept changing", Locked: "a program on the host has it locked"}


class Withheld(NamedTuple):
    """A change that was not written to the host."""

    reason: str
    host: Stamp | None
    is_error: bool = False


class Mirror:
    """Copies changes between the sandbox's layer and the host's folder.

    `save` is given the path of a file on the host that is about to be overwritten unseen, and may refuse. `survey`
    reads the host's settings again, in place of `scan`. `keeps_folders_open` is for a sandbox under gVisor.
    """

    def __init__(
        self,
        overlay: Overlay,
        guard: Guard,
        masks: Masks,
        skipped: Iterable[str],
        save: Callable[[str], bool],
        scan: SettingsScan,
        survey: Callable[[], SettingsScan],
        *,
        keeps_folders_open: bool,
    ) -> None:
        self.kept: dict[str, Withheld] = {}
        self._overlay, self._host, self._upper = overlay, overlay.host, overlay.upper
        self._guard = guard
        self._masks = masks
        self._skipped = tuple(skipped)
        self._save = save
        self._scan, self._survey = scan, survey
        self.watcher = Watcher(self._host, self._is_skipped, scan.began)
        self.postponed = set[str]()  # until the next pass
        self._synced = SyncState()
        self._started = self._pass_began = time.time_ns()
        self._reused = set[str]()  # names that the sandbox has just deleted
        self._has_ended = False
        self._unsure = set[str]()  # files that can change without a new stamp
        self._deletions: dict[str, int] = {}  # each with the latest time at which it can have happened
        self._is_stale = False
        self._keeps_folders_open = keeps_folders_open
        self._stale_folders = set[str]()
        self._has_new_settings = False
        self._was_watched = False

    def follow(self) -> None:
        """Deal with what the kernel has reported."""
        paths = dict.fromkeys(self.postponed, True)
        self.postponed, self._reused, self._pass_began = set(), set(), time.time_ns()
        unreported: list[str] = []
        if self.watcher.unwatched:
            unreported = [path for path in self.watcher.watch_more_of_host() if self._synced.get(path) is None]
            if not self.watcher.unwatched:  # until now, the host's changes went unreported
                self._is_stale = True
                self._has_new_settings |= not self._was_watched
                self._was_watched = True
        by_host = []
        for tree, path, is_new_name, is_removal in self.watcher.events():
            paths[path] = paths.get(path, False) or is_new_name
            if tree is self._host:
                by_host += [path] * self._note_hosts_change(path)
            elif is_removal:
                self._reused.add(path)
        self._masks.search([*by_host, *unreported])
        self._pass(dict.fromkeys(filter(self._masks.is_candidate, unreported), False) | paths)

    def sweep(self) -> None:
        """Deal with everything, reported or not."""
        self._is_stale |= self.watcher.overflowed or not self.watcher.is_complete
        self.watcher.overflowed = False
        self.kept = {path: kept for path, kept in self.kept.items() if not kept.is_error}
        self._pass_began = time.time_ns()
        self._pass({"": True})
        for path in self._masks.blank - self.kept.keys():
            with suppress(OSError, ChangedMeanwhile, Locked):
                self._bring_in(path, self._upper.stamp(path), self._host.stamp(path))

    def finish(self) -> None:
        """Deal with the last changes, once the sandbox has ended."""
        self._has_ended = True
        self.follow()
        self.sweep()
        if any(kept.is_error for kept in self.kept.values()):
            self.sweep()  # a deletion may have made the room, or cleared the way

    def _note_hosts_change(self, path: str) -> bool:
        """Give False if the change is the mirror's own."""
        synced = self._synced.get(path)
        with suppress(OSError):
            if not (_is_alike(self._host.stamp(path), synced.host) if synced else placing.is_own_temporary(path)):
                self._is_stale = True
                self._stale_folders.add(posixpath.dirname(path))
                self._has_new_settings |= bool(self._guard.removing(path))
                return True
        return False

    def _pass(self, paths: dict[str, bool]) -> None:
        self._refresh()
        if self._has_new_settings or self._scan.is_outdated():
            self._has_new_settings, self._scan = False, self._survey()
            self._guard.references = self._scan.references
        for path in sorted(paths, key=lambda path: list(map(git_paths.order, path.split("/")))):
            self._try(path, lambda: self._reconcile(path, paths[path]))  # noqa: B023
        # Last, so that the host has a pack before it loses the objects in it.
        deletions, self._deletions = self._deletions, {}
        for path in sorted(deletions):
            self._try(path, lambda: self._delete(path, deletions[path]))  # noqa: B023
        self._refresh()

    def _refresh(self) -> None:
        if self._is_stale:
            self._is_stale = False
            self._overlay.refresh()
            folders, self._stale_folders = self._stale_folders or {""}, set()
            for path in folders if self._keeps_folders_open else ():
                with suppress(OSError):
                    if is_folder(self._upper.stamp(path)):  # any other is listed by the host's filesystem
                        placing.refresh_listing(self._overlay.view, path)

    def _try(self, path: str, step: Callable[[], None]) -> None:
        """Do a step for a path. One that fails is tried again by each sweep."""
        try:
            step()
        except (OSError, ChangedMeanwhile, Locked) as error:
            cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else _CAUSES[type(error)]
            with suppress(OSError):
                if len(self.kept) < limits.MIRRORED_ENTRIES:
                    self.kept[path] = Withheld(cause, None, is_error=True)
                    synced = self._synced.get(path)  # so that what the host has changed since is a conflict
                    self.kept[path] = Withheld(cause, synced.host if synced else self._host.stamp(path), is_error=True)

    def _reconcile(self, path: str, deep: bool) -> None:
        if self._is_skipped(path) or placing.is_temporary(path) or self._is_gits_temporary(path):
            return
        if not self.kept.keys().isdisjoint(ancestors(path)):
            return
        if path:
            self._compare(path)
        synced = self._synced.get(path) if path else Synced(self._upper.stamp(""), self._host.stamp(""))
        if deep and synced and is_folder(synced.host) and is_folder(self._upper.stamp(path)) and path not in self.kept:
            self.watcher.watch(self._upper, path)
            names = {*self._upper.names(path), *self._synced.names(path)}
            for name in sorted(names.union(self._host.names(path) if synced.is_opaque else ()), key=git_paths.order):
                inner = posixpath.join(path, name)
                self._try(inner, lambda: self._reconcile(inner, deep))  # noqa: B023

    def _is_gits_temporary(self, path: str) -> bool:
        """Whether git will rename the path. A copy on the host would then show through, and stop git."""
        if (folder := git_paths.repository_of_temporary(self._overlay.prefix + path)) is None:
            return False
        if (theirs := self._host.stamp(path)) and theirs.changed < self._started and not self._upper.stamp(path):
            return False  # left by a crash, so the sandbox may delete it
        folder = folder.removeprefix(self._overlay.prefix)
        return is_repository(folder, lambda marker: bool(self._upper.stamp(marker) or self._host.stamp(marker)))

    def _must_wait(self, path: str, mine: Stamp, theirs: Stamp | None) -> bool:
        """Whether a name comes and goes as a lock's does, or is a ref whose objects this pass may have missed."""
        if self._has_ended:
            return False
        if theirs is None and path in self._reused:
            return True
        is_recent = self._pass_began - CLOCK_STEP < mine.changed <= time.time_ns()
        return is_recent and mine.kind == "file" and git_paths.names_objects(self._overlay.prefix + path)

    def _compare(self, path: str) -> None:
        if (kept := self.kept.get(path)) and kept.is_error:
            del self.kept[path]
        mine, theirs, synced = self._upper.stamp(path), self._host.stamp(path), self._synced.get(path)
        in_opaque = self._synced.is_in_opaque_folder(path)
        opaque = is_folder(mine) and (in_opaque or is_opaque(self._upper.folder(path)))
        if synced:
            by_host = not _is_alike(theirs, synced.host)
            by_sandbox = not _is_alike(mine, synced.sandbox) or opaque != synced.is_opaque
            by_sandbox |= path in self._unsure and not by_host
        elif mine or self._upper.status(path):
            by_sandbox = True
            by_host = bool(mine and theirs and theirs.changed > (usage.made_at(self._upper, path) or mine.changed))
        elif in_opaque and theirs:
            by_sandbox, by_host = False, True
        else:
            if theirs and theirs.kind == "file" and self._masks.is_candidate(path) and self._masks.update(path):
                self._note_synced(path, self._upper.stamp(path), theirs)
            return
        if by_sandbox and mine is None:
            marks = filter(None, map(self._upper.status, (path, posixpath.dirname(path))))
            self._deletions[path] = min((mark.st_ctime_ns for mark in marks), default=time.time_ns())
        elif by_sandbox and mine and self._must_wait(path, mine, theirs):
            self.postponed.add(path)
        elif by_sandbox and mine and not (by_host and self._is_still_growing(path, mine, theirs)):
            if is_folder(mine):
                self._send_folder(path, mine, theirs, opaque)
            else:
                self._send_file(path, mine, theirs, contested=by_host)
            if theirs is None and self._upper.status(path) is None:  # deleted meanwhile, so the copy shows through
                self._delete(path, time.time_ns())
                self._refresh()
        elif by_host and path not in self.kept:
            with suppress(OSError, ChangedMeanwhile, Locked):  # the next sweep tries again
                self._bring_in(path, mine, theirs)

    def _is_still_growing(self, path: str, mine: Stamp, theirs: Stamp | None) -> bool:
        """Whether the sandbox has only the beginning of a file that the host is adding to, such as a log."""
        if theirs is None or path in self.kept or (mine.kind, theirs.kind) != ("file", "file"):
            return False
        return bool(usage.is_open_for_writing(self._host, path)) and placing.is_beginning(self._upper, self._host, path)

    def _send_folder(self, path: str, mine: Stamp, theirs: Stamp | None, opaque: bool) -> None:
        if path.count("/") >= limits.DEPTH:
            raise OSError(errno.ENAMETOOLONG, "")
        self.kept.pop(path, None)
        if flag := self._guard.writing(path, mine, bytes):
            self.kept[path] = Withheld(flag, theirs)
        elif is_folder(theirs):
            synced = self._synced.get(path)
            if opaque and not (synced and synced.is_opaque):  # it stands in for the host's folder
                for name in set(self._host.names(path)) - set(self._upper.names(path)):
                    if self._synced.get(inner := f"{path}/{name}") is None:
                        self._deletions[inner] = mine.changed
                        self._note_synced(inner, None, self._host.stamp(inner))
            placing.change_folder_mode(self._host, path, mine)
        elif self._clear(path, theirs):
            # Or else what is copied to the host would show through, and come back after the sandbox deleted it.
            folder = self._upper.folder(path)
            os.setxattr(folder.fileno(), OPAQUE, b"y")
            placing.make_folder(self._host, path, mine)
            opaque = True
        self._synced.put(path, Synced(mine, self._host.stamp(path), opaque))

    def _send_file(self, path: str, mine: Stamp, theirs: Stamp | None, *, contested: bool) -> None:
        before = self.kept.pop(path, None)
        self._note_if_unsure(path, mine)
        is_same = placing.is_same(self._upper, self._host, path, mine, theirs)
        is_unchanged = is_same and theirs is not None and theirs.permissions == mine.permissions
        read = cache(lambda: self._upper.read(path))
        if path in self._masks:
            reason = None if self._masks.is_unchanged(path) else MASKED
        else:
            reason = None if mine.kind == "special" else self._guard.writing(path, mine, read)
        if reason and not is_unchanged:
            self.kept[path] = Withheld(reason, before.host if before else theirs)
        elif mine.kind == "special":
            self._clear(path, theirs)
            theirs = self._host.stamp(path)
        elif (theirs or usage.database_of(path) != path) and usage.is_locked(self._host, path):
            if not is_same:
                raise Locked
        elif not reason and path not in self._masks and (not is_folder(theirs) or self._clear(path, theirs)):
            if contested and not is_same and theirs and theirs.kind == "file" and not self._save(path):
                self.kept[path] = Withheld("the host has changed it too", None, is_error=True)
                return
            expected = None if is_folder(theirs) else theirs

            def check() -> None:
                if self._host.stamp(path) != expected or self._upper.stamp(path) is None:
                    raise ChangedMeanwhile

            content = read() if read.cache_info().currsize else None
            earlier = synced.sandbox if (synced := self._synced.get(path)) else None
            theirs = placing.place(
                self._upper,
                self._host,
                path,
                mine,
                check,
                content,
                unfinished=lambda left: self._note_synced(path, earlier, left),
                in_place=_is_open_and_edited(self._host, path, expected, mine, earlier),
            )
        self._note_synced(path, mine, theirs)

    def _clear(self, path: str, theirs: Stamp | None) -> bool:
        """Make way on the host for something of another kind."""
        if theirs is None or self._remove(path, time.time_ns(), guarded=True):
            return True
        if path not in self.kept:
            raise OSError(errno.ENOTEMPTY, "")
        return False

    def _delete(self, path: str, deleted_at: int) -> None:
        if self._upper.stamp(path):  # it was made again
            return
        database = usage.database_of(path)
        if (
            database != path
            and self._upper.stamp(database)
            and self._host.stamp(path)
            and usage.is_locked(self._host, path)
        ):
            raise Locked
        self.kept.pop(path, None)
        self._is_stale |= self._upper.status(path) is None  # or else the host's copy could show through
        if self._is_stale:
            self._stale_folders.add(posixpath.dirname(path))
        if self._remove(path, deleted_at, guarded=True):
            if self._upper.status(path):
                self._note_synced(path, None, None)
        elif any(within(kept, path) for kept in self.kept) or any(within(own, path) for own in self._skipped):
            self._note_synced(path, None, self._host.stamp(path))
        else:
            self._note_synced(path, None, None)
            self._reconcile(path, deep=True)

    def _remove(self, path: str, deleted_at: int, *, guarded: bool) -> bool:
        """Remove a path on the host. Gives False if any of it is held, gatekeeper's own, or newer than that."""
        if (theirs := self._host.stamp(path)) and self._is_skipped(path):
            return False
        reason = theirs and (MASKED if path in self._masks else self._reason_to_keep(path, guarded=guarded))
        if reason and not self._has_only_folders(path):
            self.kept[path] = Withheld(reason, theirs)
            return False
        self.kept.pop(path, None)
        if is_folder(theirs):
            inner = [self._remove(f"{path}/{name}", deleted_at, guarded=False) for name in self._host.names(path)]
            if not all(inner):
                return False
        elif theirs and self._is_newer(path, theirs, deleted_at):
            return False
        if theirs:
            placing.remove(self._host, path, theirs)
        self._forget(path)
        return True

    def _reason_to_keep(self, path: str, *, guarded: bool) -> str | None:
        if guarded:
            return self._guard.removing(path)
        return self._guard.moving(path, (held for held in self.kept if self._upper.stamp(held)))

    def _has_only_folders(self, path: str) -> bool:
        inner = (f"{path}/{name}" for name in self._host.names(path))
        return (
            path.count("/") < limits.DEPTH
            and is_folder(self._host.stamp(path))
            and all(map(self._has_only_folders, inner))
        )

    def _is_newer(self, path: str, theirs: Stamp, deleted_at: int) -> bool:
        """Whether the host has a version of a file that the sandbox had not seen when it deleted it."""
        synced = self._synced.get(path)
        return theirs != synced.host if synced and synced.sandbox else theirs.changed > deleted_at

    def _bring_in(self, path: str, mine: Stamp | None, theirs: Stamp | None) -> None:
        """Copy the host's version in, through the overlay, since the kernel misses a change to its layer."""
        view = self._overlay.view

        def check() -> None:
            if not _is_alike(self._upper.stamp(path), mine):
                raise ChangedMeanwhile

        self._refresh()
        if (theirs or self._host.stamp(usage.database_of(path))) and usage.is_locked(view, path):
            raise Locked
        if is_folder(mine) and not is_folder(theirs):
            for name in self._synced.names(path):
                self._compare(f"{path}/{name}")
            if view.names(path):  # the sandbox has new files there, so the host gets the folder back
                self._forget(path)
                self._compare(path)
                return
        if self._masks.is_candidate(path) and self._masks.update(path):
            self._note_synced(path, self._upper.stamp(path), theirs)
            return
        is_copied = theirs is not None and theirs.kind != "special"
        if mine and (not is_copied or is_folder(mine) != is_folder(theirs)):
            check()
            placing.remove(view, path, mine)
            mine = None
        if theirs and is_folder(theirs):
            (placing.change_folder_mode if is_folder(view.stamp(path)) else placing.make_folder)(view, path, theirs)
        elif theirs and is_copied:
            earlier = synced.host if (synced := self._synced.get(path)) else None
            placing.place(
                self._host,
                view,
                path,
                theirs,
                check,
                None,
                unfinished=lambda _: self._note_synced(path, self._upper.stamp(path), earlier),
                in_place=_is_open_and_edited(self._upper, path, mine, theirs, earlier),
            )
        mine = self._upper.stamp(path)
        in_opaque = self._synced.is_in_opaque_folder(path)
        if is_folder(mine):
            self._synced.put(path, Synced(mine, theirs, in_opaque or is_opaque(self._upper.folder(path))))
        elif mine or self._upper.status(path) or (in_opaque and theirs):
            self._note_synced(path, mine, theirs)
        else:
            self._forget(path)

    def _note_if_unsure(self, path: str, mine: Stamp) -> None:
        """Note a file that may be mapped for writing, which changes it with no new stamp."""
        self._unsure.discard(path)
        is_recent = time.time_ns() - mine.changed < CLOCK_STEP
        if mine.kind == "file" and (is_recent or usage.is_open_for_writing(self._upper, path) is not False):
            self._unsure.add(path)

    def _is_skipped(self, path: str) -> bool:
        return any(within(path, own) for own in self._skipped)

    def _note_synced(self, path: str, mine: Stamp | None, theirs: Stamp | None) -> None:
        """Note both sides as synced, for what is not a folder in the sandbox."""
        for name in self._synced.names(path):
            self._forget(f"{path}/{name}")
        self._synced.put(path, Synced(mine, theirs))

    def _forget(self, path: str) -> None:
        for inner in self._synced.names(path):
            self._forget(f"{path}/{inner}")
        self._unsure.discard(path)
        if (kept := self.kept.get(path)) and not (kept.host and self._host.stamp(path)) and not self._upper.stamp(path):
            del self.kept[path]
        self._synced.drop(path)


def _is_open_and_edited(sink: Tree, path: str, old: Stamp | None, new: Stamp, earlier: Stamp | None) -> bool:
    """Whether a program writes to the sink's file, and the source was not replaced. A rename would cut that one off."""
    return bool(old and (earlier is None or earlier.inode == new.inode) and usage.is_open_for_writing(sink, path))


def _is_alike(one: Stamp | None, other: Stamp | None) -> bool:
    """Whether two stamps match. A folder's size and time are left out: its contents are compared by themselves."""
    if one and other and is_folder(one):
        return (one.mode, one.owner, one.inode) == (other.mode, other.owner, other.inode)
    return one == other
