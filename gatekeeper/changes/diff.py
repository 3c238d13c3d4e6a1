"""Changes as a person reads them. Every line of a sandbox's text is prefixed and escaped."""

import difflib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gatekeeper.changes import limits
from gatekeeper.changes.flags import flags
from gatekeeper.changes.model import Change, Stamp
from gatekeeper.changes.reading import Trees
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor
from gatekeeper.text import visible


@dataclass
class Entry:
    """Also the form of `--json`."""

    path: str
    action: str
    kind: str
    flags: list[str]
    old_mode: str | None
    new_mode: str | None
    conflict: str | None
    left_out: str | None
    target: str | None = None  # of a link
    diff: str = ""
    not_shown: str | None = None


def entry_of(change: Change) -> Entry:
    old, new = (stamp and stat.filemode(stamp.mode) for stamp in (change.old, change.new))
    return Entry(change.path, change.action, change.kind, flags(change), old, new, change.conflict, change.left_out)


def entries(trees: Trees, changes: Sequence[Change]) -> list[Entry]:
    found = [entry_of(change) for change in changes]
    room = limits.DIFF_BYTES
    # Flagged files first, so that a heap of harmless ones cannot crowd them out.
    for change, entry in sorted(zip(changes, found, strict=True), key=lambda pair: not pair[1].flags):
        if "symlink" in entry.flags:
            entry.target = beneath.link_target(trees.upper, change.path)
        sizes = [stamp.size for stamp in (change.old, change.new) if stamp and stamp.kind == "file"]
        if change.left_out or not sizes:
            continue
        if max(sizes) > limits.DIFF_FILE_BYTES:
            entry.not_shown = f"larger than {limits.DIFF_FILE_BYTES >> 20} MiB"
        elif sum(sizes) > room:
            entry.not_shown = f"the diff is past {limits.DIFF_BYTES >> 20} MiB"
        else:
            old, new = _read(trees.workspace, change.path, change.old), _read(trees.upper, change.path, change.new)
            if b"\0" in old or b"\0" in new:
                entry.not_shown = "binary"
            elif old and new and max(old.count(b"\n"), new.count(b"\n")) > limits.DIFF_FILE_LINES:
                entry.not_shown = f"longer than {limits.DIFF_FILE_LINES:,} lines"
            else:
                entry.diff = "".join(f"{line}\n" for line in _hunks(old, new))
                room -= sum(sizes)
    return found


def headline(entry: Entry) -> str:
    notes = [f"[{flag}]" for flag in entry.flags]
    if entry.old_mode and entry.new_mode and entry.old_mode != entry.new_mode:
        notes.append(f"[{entry.old_mode} to {entry.new_mode}]")
    reasons = {"CONFLICT": entry.conflict, "left out": entry.left_out, "not shown": entry.not_shown}
    notes += (f"[{label}: {reason}]" for label, reason in reasons.items() if reason)
    # The sandbox's words come last and in quotes, so that a name cannot pass for a note.
    name = quoted(entry.path + "/" * (entry.kind == "folder"))
    return " ".join([f"{entry.action:<8}", *notes, name, *(["->", quoted(entry.target)] if entry.target else [])])


def text(found: Sequence[Entry]) -> Iterator[str]:
    yield from map(headline, found)
    for entry in found:
        if entry.diff:
            yield from ("", f"=== {headline(entry)}", entry.diff.removesuffix("\n"))


def quoted(name: str) -> str:
    return '"' + visible(name.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _read(top: Descriptor, path: str, stamp: Stamp | None) -> bytes:
    if stamp is None or stamp.kind != "file":
        return b""
    file = beneath.open_file(top, path)
    return os.read(file.fileno(), stamp.size)


def _hunks(old: bytes, new: bytes) -> Iterator[str]:
    for line in list(difflib.unified_diff(_lines(old), _lines(new)))[2:]:
        yield "\t".join(map(visible, line.removesuffix("\n").split("\t")))
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _lines(data: bytes) -> list[str]:
    """Only a line feed ends a line."""
    *whole, rest = data.decode(errors="surrogateescape").split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)
