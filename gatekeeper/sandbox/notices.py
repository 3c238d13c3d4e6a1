"""What `run` tells its user and the program that started it."""

import fcntl
import json
import math
import os
import shlex
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

from gatekeeper.config.state_dir import StateDir, default_path
from gatekeeper.core.errors import UsageError
from gatekeeper.core.text import clipped, counted, dollars, inexact_calls_note, printable
from gatekeeper.ipc.messages.launch import Denial, Totals
from gatekeeper.linux.ownership import sudo_user
from gatekeeper.policy.advice import RELOAD
from gatekeeper.policy.names import join_authority

_MAX_DISTINCT = 1000
_MAX_IN_SUMMARY = 20
# A refused client writes its own error at once, curl a byte at a time. A notice written then would cut it in two.
_DELAY_SECONDS = 0.25


class Notices:
    """Tells of each distinct refusal once: just after it, or at the end if the command has the terminal."""

    def __init__(self, state: StateDir, *, deferred: bool) -> None:
        self._deferred = deferred
        self._state_flag = "" if state.path == default_path() else f" --state-dir {shlex.quote(str(state.path))}"
        self._sudo = "sudo " if sudo_user() else ""
        self._seen = dict[str, None]()  # in order
        self._waiting: list[str] = []
        self._due = math.inf
        self._untold = 0
        self._last_words: dict[str, str] = {}  # by kind, or for a mark by itself, to follow whatever the command draws

    def add(self, denial: Denial) -> None:
        if denial.is_change:
            self._tell_of_change(denial)
            return
        # What ordinary clients try by themselves is left out. One that hangs up may have rejected the certificate.
        may_be_pinned = denial.kind == "tls" and "passthrough" in denial.reason
        if denial.severity == "low" and denial.would is None and not may_be_pinned:
            return
        line = self._describe(denial).replace(f"`{RELOAD}", f"`{self._sudo}{RELOAD}{self._state_flag}")
        if line in self._seen:
            return
        if len(self._seen) >= _MAX_DISTINCT:
            self._untold += 1
            return
        self._seen[line] = None
        if not self._deferred:
            self._waiting.append(line)
            self._due = min(self._due, time.monotonic() + _DELAY_SECONDS)

    def tell_due(self, now: float) -> float:
        """Tell of the refusals that have waited long enough, and give the seconds after which to call again."""
        if now >= self._due:
            self._tell_waiting()
        return self._due - now

    def finish(self) -> None:
        self._tell_waiting()
        if self._deferred and self._seen:
            lines = list(self._seen)
            self._untold += len(lines[_MAX_IN_SUMMARY:])
            tell("\n  ".join(["not everything was let through:", *lines[:_MAX_IN_SUMMARY]]))
        if self._untold:
            tell(f"{self._untold} more refusals are in: gatekeeper log --violations{self._state_flag}")
        for line in self._last_words.values():
            tell(line)

    def _tell_waiting(self) -> None:
        for line in self._waiting:
            tell(line)
        self._waiting, self._due = [], math.inf

    def _tell_of_change(self, denial: Denial) -> None:
        self._tell_waiting()
        line = printable(f"the sandbox was {denial.reason}")
        if denial.kind == "cut":
            undo = f"gatekeeper cut --undo {denial.sandbox[:8]}{self._state_flag}"
            tell(f"{line}. It has no network until the daemon's owner runs: {undo}")
        elif denial.kind == "restore":
            self._last_words.pop("cut", None)
            tell(f"{line}. It has its network back.")
        elif denial.kind == "mark":
            line += ". Files that it leaves keep no mark: start a later run on them with --mark."
            if not self._deferred:
                tell(line)
        elif not self._deferred:
            tell(line)
        if self._deferred and denial.kind != "restore":
            self._last_words[line if denial.kind == "mark" else denial.kind] = line

    def _describe(self, denial: Denial) -> str:
        if denial.kind == "dns":
            what = f"the name {denial.host}"
        elif denial.method is not None:
            port = None if denial.port in (80, 443) else denial.port
            what = f"{denial.method} {join_authority(denial.host, port)}{clipped(denial.path or '', 120)}"
        else:
            what = f"{denial.kind.upper()} to {join_authority(denial.host, denial.port)}" if denial.host else "packets"
        if denial.would is not None:
            return printable(f"observed {what}: {denial.reason}. {denial.next or ''}".rstrip())
        if denial.decision == "allow":
            return printable(f"failed {what}: {denial.reason}.")
        if denial.decision == "deny":
            return printable(f"refused {what}: {denial.reason}. {denial.next or ''}".rstrip())
        if denial.approval is None:
            return printable(f"held {what}: {denial.reason}.")
        if self._deferred:
            return printable(f"held {what}: {denial.reason} (approval {denial.approval}).")
        approve = f"gatekeeper approvals approve {denial.approval}{self._state_flag}"
        return printable(f"held {what}: {denial.reason}. To let it through once: {approve}")


def spent_line(totals: Totals, max_spend: str | None) -> str:
    most = "" if max_spend is None else f" of {dollars(round(float(max_spend) * 1e6))}"
    tokens = f"{totals.input_tokens:,} tokens in and {totals.output_tokens:,} out"
    note = inexact_calls_note(totals.estimated, totals.incomplete, totals.unpriced)
    return f"spent {dollars(totals.usd)}{most} on {counted(totals.calls, 'model call')}, with {tokens}{note}"


def tell(text: str) -> None:
    line = f"gatekeeper: {text}\n"
    with suppress(termios.error):
        if not termios.tcgetattr(2)[1] & termios.OPOST:  # it is raw, and the command has left the cursor anywhere
            line = f"\n{line}".replace("\n", "\r\n")
    with suppress(OSError):
        sys.stderr.write(line)
        sys.stderr.flush()


class InfoReport:
    """`--info-fd`: one line of JSON that says which sandbox was started, or why none was."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        if descriptor is None:
            return
        try:
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        except OSError:
            is_writable = False
        if not is_writable:
            raise UsageError(f"--info-fd: descriptor {descriptor} is not open for writing")
        os.set_inheritable(descriptor, False)

    def started(self, sandbox: str, socket: Path, state: StateDir) -> None:
        """Report the sandbox. Raises OSError, so that a command whose starter has gone does not run."""
        self._write({"id": sandbox, "socket": str(socket), "state_dir": str(state.path)})

    def failed(self, cause: str) -> None:
        with suppress(OSError):
            self._write({"error": cause})

    def _write(self, facts: dict[str, str]) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with os.fdopen(descriptor, "w") as file:
                file.write(json.dumps(facts) + "\n")
