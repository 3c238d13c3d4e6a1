"""The record files in a state directory: opening, rotating and pruning them. Several daemons may do so at once."""

import os
import secrets
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from gatekeeper.audit import chain, cursors, head
from gatekeeper.audit.archive import RecordFile
from gatekeeper.audit.head import Head, State
from gatekeeper.audit.reader import is_named
from gatekeeper.audit.rescue import Rescue
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.config.state_dir import COMPRESSED, StateDir, last_seq_of
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import counted
from gatekeeper.ipc.messages.supervisor import OpenedRecords, WriterHandle
from gatekeeper.linux.files import Descriptor, create_once
from gatekeeper.policy import grants, schema

_TAIL_BYTES = 1 * limits.MIB  # longer than any line
_RESCUE_SECONDS = 3.0  # a running daemon looks at its files every second


def read_key(path: Path) -> bytes:
    if keys := grants.read_keys(path.read_bytes()):
        return keys[0]
    raise GatekeeperError(f"{path} is damaged. Restore it: the records cannot be checked without it.")


def last_link(path: Path) -> tuple[chain.Link | None, bool]:
    """The link of a file's last record, and whether the file ends in the middle of a line."""
    with suppress(FileNotFoundError):
        file = RecordFile.open(path)
        tail = file.read(_TAIL_BYTES, max(0, file.size() - _TAIL_BYTES))
        links = map(chain.link_of, reversed(tail.splitlines(keepends=True)))
        return next(filter(None, links), None), tail[-1:] not in (b"", b"\n")
    return None, False


class Damage(NamedTuple):
    """What another program did to a record file, and how many records that cost."""

    what: str
    missing: int


class RecordFiles:
    """Opens, rotates and prunes the record files for one daemon. Each method may raise OSError."""

    def __init__(self, state: StateDir, daemon: str) -> None:
        self._state = state
        self._daemon = daemon
        self.holds: list[Callable[[Path], bool]] = []  # each says whether an archive must not be pruned yet
        self.damage: list[Damage] = []  # for the daemon to report, and then to clear
        self._paths = state.audit, state.violations
        self._held: OpenedRecords | None = None
        self._sizes = [0, 0]  # the largest that each of them has been
        self._before = 0  # the last record before the current file
        create_once(state.records_key, grants.key_file(secrets.token_bytes(32)), 0o600)
        create_once(state.records_head, bytes(head.SIZE), 0o600)
        self._key = read_key(state.records_key)
        if not state.records_head.stat().st_size:
            os.truncate(state.records_head, head.SIZE)
        found = state.records_head.read_bytes()
        if len(found) != head.SIZE or found[: len(head.FORMAT)] not in (head.FORMAT, bytes(len(head.FORMAT))):
            raise GatekeeperError(f"{state.records_head} is damaged or newer. Delete it while no daemon runs.")
        self.head = Head(self._open_head())
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        with self.head:
            if self.head.bytes[head.BOOT] != boot:
                self._rebuild(boot)
        self._wait_for_rescue()

    def writer_handle(self) -> WriterHandle:
        writer = chain.writer_name(self._daemon, self.head.read().seq, secrets.token_hex(3))
        return WriterHandle(writer, chain.writer_key(self._key, writer), self._open_head())

    def open_files(self, *, readable: bool = False) -> OpenedRecords:
        self._rescue()
        with self.head:
            audit, violations = map(_open_for_appending, self._paths)
            state = self.head.read()
            if self._held is None or self._held.generation != state.generation:
                self._held = OpenedRecords(state.generation, audit.copy(), violations.copy(), [])
                self._sizes = [audit.size(), violations.size()]
                self._before = self._last_before(state.settled(audit.size()))
            else:
                self._sizes[0] = max(self._sizes[0], state.size)
            self.head.write(*state.settled(audit.size()))
            paths = self._paths if readable else ()
            return OpenedRecords(
                state.generation, audit, violations, [Descriptor(os.open(path, os.O_RDONLY)) for path in paths]
            )

    def tend(self, settings: schema.Records, record_writer: RecordWriter) -> None:
        """Mend what others did to the files. Rotate and prune, if it is time."""
        self._rescue()
        held = record_writer.files()
        with self.head:
            if (state := self.head.read()).generation != held.generation:
                return
            is_cut = self._note_cuts(state, held)
            state = state.settled(size := held.audit.size())
            [opened] = struct.unpack("<d", self.head.bytes[head.OPENED])
            is_old = settings.rotate_after is not None and time.time() - opened >= settings.rotate_after
            is_due = size > 0 and (size >= settings.rotate_size or is_old)
            if is_cut or (is_due and not self._state.has_archived(self._state.audit, state.seq)):
                self._rotate(state)
        record_writer.files()
        self._prune(settings, record_writer)

    def _rotate(self, state: State, rescues: Sequence[Rescue] = ()) -> None:
        # The generation comes first: whoever dies here, the others open the files afresh.
        self.head.write(*state._replace(generation=state.generation + 1))
        self.head.bytes[head.OPENED] = struct.pack("<d", time.time())
        # A file that holds only a torn line would take the name of the archive before it.
        has_records = state.seq > self._before
        for rescue in rescues:
            name = self._state.archived(rescue.path, state.seq)
            what, is_saved = rescue.finish(name if has_records else rescue.path)
            self.damage.append(
                Damage(what, 0 if is_saved or rescue.path != self._state.audit else state.seq - self._before)
            )
        for path in reversed(self._paths) if has_records else ():
            if not self._state.has_archived(path, state.seq):
                with suppress(FileNotFoundError):
                    path.rename(self._state.archived(path, state.seq))

    def _rescue(self) -> None:
        """If a file has lost its name, all writers go on in new files, and what they wrote to it is archived."""
        if (held := self._held) is None:
            return
        files = zip(self._paths, (held.audit, held.violations), strict=True)
        moved = [(path, file) for path, file in files if not is_named(file.fileno(), path)]
        if not moved or self.head.read().generation != held.generation:
            return
        with ExitStack() as stack:
            rescues = [
                stack.enter_context(closing(Rescue(path, file, self._state.archive)))
                for path, file in moved
                if not any(is_named(file.fileno(), each) for each in self._state.archives_of(path)[-1:])
            ]
            with self.head:
                if (state := self.head.read()).generation == held.generation:
                    self._rotate(state.settled(held.audit.size()), rescues)

    def _wait_for_rescue(self) -> None:
        """Another daemon may still be writing to an audit file that is gone. A second file would split the chain."""
        deadline = time.monotonic() + _RESCUE_SECONDS
        while self.head.read().size and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                if self._state.audit.stat().st_size:
                    return
            time.sleep(0.05)

    def _note_cuts(self, state: State, held: OpenedRecords) -> bool:
        """Whether a file has become shorter."""
        sizes, largest = [held.audit.size(), held.violations.size()], [max(self._sizes[0], state.size), self._sizes[1]]
        self._sizes = sizes
        if sizes[0] < largest[0]:
            kept = sum(text.count(b"\n") for _, text in RecordFile.open(self._state.audit).blocks())
            missing = max(0, state.seq - self._before - kept)
            self.damage.append(Damage(f"audit.jsonl was cut short, and lost {counted(missing, 'record')}", missing))
        if sizes[1] < largest[1]:
            self.damage.append(Damage("violations.jsonl was cut short; audit.jsonl has its lines too", 0))
        return sizes[0] < largest[0] or sizes[1] < largest[1]

    def _last_before(self, state: State) -> int:
        if archives := self._state.archives_of(self._state.audit):
            return last_seq_of(archives[-1])
        with self._state.audit.open("rb") as file:
            links = filter(None, (chain.link_of(file.readline(_TAIL_BYTES)) for _ in range(2)))  # one may be torn
            return next((link.seq - 1 for link in links), state.seq)

    def _prune(self, settings: schema.Records, record_writer: RecordWriter) -> None:
        if settings.keep is None and settings.keep_size is None:
            return
        with suppress(FileNotFoundError):  # another daemon is at it too
            archives = [(path, path.stat()) for path in self._state.archives_of(self._state.audit)]
            total = sum(path.stat().st_size for path in self._state.archive.glob("[!.]*"))
            unsent = cursors.first_unsent(self._state)
            for path, status in archives:
                if last_seq_of(path) >= unsent:
                    return
                is_old = settings.keep is not None and time.time() - status.st_mtime >= settings.keep
                if not (is_old or (settings.keep_size is not None and total > settings.keep_size)):
                    return
                if any(holds(path) for holds in self.holds):
                    return
                cursors.make_room(self._state)
                # On the record first, so that this can be told from someone else's deleting it.
                through = {"kind": "prune", "file": path.name, "through": str(last_link(path)[0])}
                record_writer.append(record_writer.new_record() | {"node": record_writer.node, **through})
                both = (
                    self._state.archived(each, last_seq_of(path))
                    for each in (self._state.violations, self._state.audit)
                )
                total -= self._delete(*(Path(f"{each}{end}") for each in both for end in ("", COMPRESSED)))

    def _delete(self, *paths: Path) -> int:
        """Deletes archives and gives their size. They go under the lock, so that `log verify` finds all or none."""
        with ExitStack() as stack:  # a file's blocks are freed, which is slow, only when it is closed
            files = {path: stack.enter_context(path.open("rb")) for path in paths if path.exists()}
            with self.head:
                for path in files:
                    path.unlink(missing_ok=True)
            return sum(os.fstat(file.fileno()).st_size for file in files.values())

    def _rebuild(self, boot: bytes) -> None:
        link, is_torn = last_link(self._state.audit)
        for path in reversed(self._state.archives_of(self._state.audit)):
            link = link or last_link(path)[0]
        seq, mac = link[:2] if link else (0, chain.FIRST)
        self.head.write(*State(seq, mac, mishaps=(chain.TORN if is_torn else 0) | (chain.UNCOPIED if link else 0)))
        if self.head.bytes[: len(head.FORMAT)] != head.FORMAT:
            self.head.bytes[head.OPENED] = struct.pack("<d", time.time())
        self.head.bytes[: head.BOOT.stop] = head.FORMAT + boot

    def _open_head(self) -> Descriptor:
        return Descriptor(os.open(self._state.records_head, os.O_RDWR))


def _open_for_appending(path: Path) -> Descriptor:
    return Descriptor(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
