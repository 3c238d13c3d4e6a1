"""A sandbox as an orchestrator sees it: its records, its approvals, and cutting it off."""

import os
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gatekeeper.audit.history import ROTATED_AWAY, is_about
from gatekeeper.audit.reader import lines_of
from gatekeeper.client.calls import DaemonUnavailable, RecordsLost, RequestFailed, call
from gatekeeper.config.state_dir import StateDir
from gatekeeper.ipc.messages.commands import Cut, ListApprovals, Listing, ReadRecords, Records
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.ownership import sudo_user
from gatekeeper.policy import approval, values

_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class Record:
    """One line of the audit file. `fields` has all of it."""

    seq: int
    id: str
    time: str
    kind: str
    host: str | None = None
    port: int | None = None
    decision: str | None = None
    rule: str | None = None
    reason: str | None = None
    severity: str | None = None
    fields: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Approval:
    """A request that needed a person. `fields` has all that `gatekeeper approvals list --json` shows of it."""

    id: str
    state: approval.State
    rule: str
    host: str
    port: int
    method: str | None
    url: str | None
    approver: str | None
    reason: str | None
    fields: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Sandbox:
    """A running or ended sandbox, however it came about."""

    id: str
    _socket: Path = field(repr=False)
    _state: StateDir = field(repr=False)

    def records(self, *, follow: bool = True, after: int = 0) -> Iterator[Record]:
        """Its records, from `start` or from after a `seq`, to `end`. Without `follow`, only those written so far."""
        for line in self._lines(follow):
            try:
                fields = msgspec.json.decode(line, type=dict[str, Any])
                record = msgspec.convert(fields | {"fields": fields}, Record)
            except ValueError:  # cut short by a full disk; `gatekeeper log verify` reports it
                continue
            if record.seq > after:  # the files repeat what the daemon gave
                after = record.seq
                yield record
            if record.kind == "end":
                return

    def approvals(self) -> list[Approval]:
        """Its approvals, oldest first, in every state."""
        rows = call(self._socket, ListApprovals(), Listing).rows.read_all()
        found = msgspec.json.decode(rows, type=list[approval.Approval])
        shown = (each.as_shown() for each in found if each.sandbox == self.id)
        return [msgspec.convert(fields | {"fields": fields}, Approval) for fields in shown]

    def cut(self, reason: str = "") -> None:
        """End its connections and refuse all new ones. Its processes keep running."""
        call(self._socket, Cut(self.id, True, reason and values.plain_text(reason), sudo_user()), Done)

    def _lines(self, follow: bool) -> Iterator[bytes]:
        """The lines from the daemon, and from the files once the daemon no longer has them."""
        try:
            yield from self._from_daemon(follow)
        except DaemonUnavailable:  # a private daemon ends with its run
            if not os.access(self._state.audit, os.R_OK):
                raise
            yield from self._from_files(follow=False)
            if follow:  # there was no `end`, or the reader would have stopped
                raise
        except RequestFailed as error:
            if str(error) != ROTATED_AWAY:
                raise
            if not os.access(self._state.archive, os.R_OK):
                raise RecordsLost(ROTATED_AWAY) from None
            yield from self._from_files(follow)

    def _from_daemon(self, follow: bool) -> Iterator[bytes]:
        place = None
        while True:
            page = call(self._socket, ReadRecords(self.id, place), Records)
            yield from page.lines.read_all().splitlines()
            place = page.after
            if not page.is_more:
                if not follow:
                    return
                time.sleep(_LOOK_SECONDS)

    def _from_files(self, follow: bool) -> Iterator[bytes]:
        try:
            lines = lines_of(self._state, self.id, follow=follow)
            yield from (line for line in lines if is_about(self.id, line))
        except OSError as error:
            raise self._state.unusable(error) from None


@dataclass(frozen=True)
class StartedSandbox(Sandbox):
    """A sandbox from `start`."""

    process: subprocess.Popen[bytes]  # `gatekeeper run`, which passes on the command's streams, signals and status


@dataclass(frozen=True)
class AttachedSandbox(Sandbox):
    """A sandbox from `attach`, with what its programs must be given."""

    env: dict[str, str]  # the placeholders
    trust_bundle: bytes = field(repr=False)  # PEM
