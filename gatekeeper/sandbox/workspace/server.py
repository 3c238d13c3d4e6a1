"""The process that serves a workspace. It outlives a killed `run`, so the last changes still reach the host.

It owns the overlay, and alone writes the run's folder. It runs nothing of the sandbox's, and follows no link.
"""

import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.core.text import printable
from gatekeeper.ipc.wire import Done, Message, Packet
from gatekeeper.linux import beneath, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.mounts.masking import Redactor
from gatekeeper.sandbox.review import limits
from gatekeeper.sandbox.review.guard import Guard
from gatekeeper.sandbox.review.model import within
from gatekeeper.sandbox.review.references import SettingsScan
from gatekeeper.sandbox.review.store import Run, Store
from gatekeeper.sandbox.review.tree import stamp_of
from gatekeeper.sandbox.spec import Spec
from gatekeeper.sandbox.workspace import leftovers
from gatekeeper.sandbox.workspace.masks import Masks
from gatekeeper.sandbox.workspace.mirror import Mirror
from gatekeeper.sandbox.workspace.overlay import Overlay
from gatekeeper.sandbox.workspace.renames import RenameHelper
from gatekeeper.sandbox.workspace.space import SpaceGuard
from gatekeeper.sandbox.workspace.watching import Watcher

_BATCH_SECONDS = 0.05  # most temporary files are gone by then
_SWEEP_SECONDS = 1.0
_SWEEP_SHARE = 0.03  # of the time
_DYING_SECONDS = 10.0


class Ready(Message, frozen=True):
    """The server's word that the overlay is mounted, with the namespaces to enter."""

    view: Descriptor
    users: Descriptor
    mounts: Descriptor
    unread: list[str]  # the credentials whose secrets could not be looked for


class Begin(Message, frozen=True):
    """The launcher's word that the sandbox has been attached."""

    sandbox: str
    init: Descriptor  # the first process of its own, which ends last


class Outcome(Message, frozen=True):
    """What the server has to say once the sandbox has ended."""

    messages: list[str]
    failed: bool
    unread: list[str]


class WorkspaceServer:
    """Serves one run's workspace."""

    def __init__(self, store: Store, run: Run, spec: Spec, redact: Redactor) -> None:
        self._store = store
        self._unread = redact.unread
        self._run = run
        self._directory = str(spec.directory)
        self._runtime = spec.runtime
        self._survey = partial(SettingsScan, run.facts, spec.account.home, set(run.facts.protected))
        self._overlay = overlay = Overlay(run)
        self._space = SpaceGuard(run.folder)
        self._masks = Masks(overlay, run, redact)
        self._pinned = [*run.facts.protected, *run.facts.mount_points]
        self._scan = survey = self._survey()
        self._guard = Guard(overlay.host, overlay.upper, survey.references, run.facts.home)
        if not run.facts.mirrored:
            self._note_workspace()
        found = self._masks.search(survey.other_files)
        for path in dict.fromkeys([*survey.secret_files[: limits.SURVEYED_SETTINGS], *found]):
            self._masks.update(path)

    def serve(self, sock: socket.socket, renames: socket.socket) -> Outcome:
        """Serve until `run` closes the socket, or dies."""
        helper = self._start_renames(renames)
        try:
            users, mounts = (Descriptor(os.open(f"/proc/self/ns/{name}", os.O_RDONLY)) for name in ("user", "mnt"))
            Packet.of("reply", 0, Ready(self._overlay.view.top.copy(), users, mounts, [*self._unread])).send(sock)
            if packet := Packet.receive(sock):
                return self._serve_run(sock, packet.open(Begin))
            return Outcome([], failed=False, unread=[])
        finally:
            os.kill(helper, signal.SIGKILL)
            os.waitpid(helper, 0)

    def _serve_run(self, sock: socket.socket, begin: Begin) -> Outcome:
        run = self._run
        run.facts.id = begin.sandbox
        run.save()
        if not run.facts.mirrored:
            self._store.make_latest(run)
        self._space.watch(begin.init)
        overwritten = leftovers.Overwritten(run, self._overlay)
        mirror = None
        if run.facts.mirrored:
            mirror = Mirror(
                self._overlay,
                self._guard,
                self._masks,
                self._pinned,
                overwritten.save,
                self._scan,
                self._survey,
                keeps_folders_open=self._runtime == "gvisor",
            )
        with suppress(OSError):  # `run` was killed just now
            Packet.of("reply", 0, Done()).send(sock)
        try:
            if mirror:
                self._follow(mirror, sock.fileno())
            else:
                self._mask_hosts_changes(sock.fileno())
        finally:
            with suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(begin.init.fileno(), signal.SIGKILL)
            select.select([begin.init], [], [], _DYING_SECONDS)
            self._space.release()
        messages = [printable(self._space.reason)] if self._space.reason else []
        with self._paused():
            if mirror is None:
                self._overlay.unmount()
                self._masks.take_away()
                if not run.is_empty():
                    messages.append(f"its changes are held for review: gatekeeper changes show {run.facts.id}")
                return Outcome(messages, bool(self._space.reason), [*self._unread])
            mirror.finish()
            self._overlay.unmount()
            self._leave(mirror, overwritten)
        failed = bool(self._space.reason) or any(kept.is_error for kept in mirror.kept.values())
        return Outcome([*messages, *leftovers.summary(mirror.kept, overwritten, run)], failed, [*self._unread])

    def _follow(self, mirror: Mirror, sock: int) -> None:
        watcher, next_sweep, pause = mirror.watcher, 0.0, 0.0
        watched = [sock, *([watcher.inotify.fileno()] if watcher.inotify else [])]
        while not select.select([sock], [], [], pause)[0]:
            started = time.monotonic()
            with self._paused():
                mirror.follow()
                if (now := time.monotonic()) >= next_sweep or watcher.overflowed:
                    mirror.sweep()
                    next_sweep = now + max(_SWEEP_SECONDS, (time.monotonic() - now) / _SWEEP_SHARE)
            # As long as the work took, so that a busy sandbox cannot have it use a whole processor.
            pause = min(max(_BATCH_SECONDS, time.monotonic() - started), _SWEEP_SECONDS)
            if not (watcher.unwatched or mirror.postponed):
                select.select(watched, [], [], max(next_sweep - time.monotonic(), 0))

    def _mask_hosts_changes(self, sock: int) -> None:
        """A reviewed run has no mirror, and still sees the files that the host adds."""
        watcher = Watcher(
            self._overlay.host, lambda path: any(within(path, own) for own in self._pinned), self._scan.began
        )
        watched = [sock, *([watcher.inotify.fileno()] if watcher.inotify else [])]
        while sock not in select.select(watched, [], [], 0 if watcher.unwatched else None)[0]:
            changed = {*(event.path for event in watcher.events()), *watcher.watch_more_of_host()}
            with self._paused():
                self._masks.cover(sorted(changed))

    def _leave(self, mirror: Mirror, overwritten: leftovers.Overwritten) -> None:
        if mirror.kept or overwritten.paths:
            leftovers.keep_only(mirror.kept, self._overlay, self._run)
            self._store.make_latest(self._run)
        if self._overlay.in_memory:
            syscalls.unmount(self._run.work)
        if not (mirror.kept or overwritten.paths):
            self._run.remove()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Take the lock by which only one of the mirror and the rename helper works at a time."""
        lock = Descriptor(os.open(self._run.work, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock.close()

    def _start_renames(self, sock: socket.socket) -> int:
        """Start the rename helper. It is a process of its own, so that a rename does not wait for the mirror."""
        renames = RenameHelper(self._overlay, self._directory, self._pinned, self._paused)
        if pid := os.fork():
            sock.close()
            return pid
        try:
            syscalls.prctl(syscalls.PR_SET_NAME, b"gk-renames")
            syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
            trees = self._overlay.host, self._overlay.upper, self._overlay.view
            syscalls.close_all_but([0, 1, 2, sock.fileno(), *(tree.top.fileno() for tree in trees)])
            renames.serve(sock)
        finally:
            os._exit(0)

    def _note_workspace(self) -> None:
        facts = self._run.facts
        try:
            visits = beneath.walk(
                self._overlay.host.top,
                depth=limits.DEPTH,
                count=limits.WORKSPACE_ENTRIES,
                skip={*facts.protected, *(facts.mount_points if facts.work_tree else ())}.__contains__,
                strict=False,
            )
            self._run.save_before({path: stamp_of(status) for path, status, _ in visits})
        except beneath.TooLarge as error:
            raise UsageError(f"--review: {facts.workspace} has {error}. Choose a smaller workspace.") from None


def failure(error: BaseException, run: Run) -> GatekeeperError:
    """What to tell the user of anything that ended the server."""
    cause = str(error) if isinstance(error, GatekeeperError | OSError) else repr(error)
    if run.facts.id:
        return GatekeeperError(printable(f"the workspace cannot be kept: {cause}. The sandbox's files: {run.upper}"))
    if isinstance(error, GatekeeperError):
        return error
    return GatekeeperError(printable(f"cannot prepare {run.facts.workspace}: {cause}"))
