"""Writing the chain of records, and checking it after a mishap or an edit."""

import os
import shutil
import signal
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.audit import chain, checking, head
from gatekeeper.audit.checking import Broken, check
from gatekeeper.audit.files import RecordFiles, read_key
from gatekeeper.audit.head import RecordNotWritten
from gatekeeper.audit.reader import read_all
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.config.state_dir import StateDir
from gatekeeper.policy.schema import Records
from tests.lab.examples import examples

ALWAYS = Records(rotate_size=1)


class Chain:
    def __init__(self, folder):
        self.state = StateDir(folder / "state")
        self.state.create()
        self.record_files = RecordFiles(self.state, "serve-0")
        self.record_writer = self.writer()

    def writer(self):
        return RecordWriter(self.record_files.writer_handle(), self.record_files.open_files, "node", "policy")

    def write(self, record_writer=None, **fields):
        record = (record_writer or self.record_writer).new_record() | fields
        (record_writer or self.record_writer).append(record)
        return record

    def read(self, path=None):
        """The records without their links, and the numbers of the damaged lines."""
        damaged = []
        found = read_all(self.state, path or self.state.audit, lambda _, line: damaged.append(line))
        return [{k: v for k, v in record.items() if k not in ("seq", "mac", "mishaps")} for record in found], damaged

    def check(self, *expected):
        return check(self.state, read_key(self.state.records_key), expected)

    def fault(self, *expected):
        with pytest.raises(Broken) as caught:
            self.check(*expected)
        return caught.value.line.path.name, caught.value.line.number, caught.value.kind

    def edit(self, change, path=None):
        lines = (path or self.state.audit).read_bytes().splitlines(keepends=True)
        change(lines)
        (path or self.state.audit).write_bytes(b"".join(lines))


@pytest.fixture
def files(tmp_path):
    return Chain(tmp_path)


def filled(folder):
    files = Chain(folder)
    writers = [files.writer(), files.writer()]
    for number in range(8):
        files.write(writers[number % 2], host="a.test", **({"severity": "high"} if number % 3 == 1 else {}))
    return files


def test_a_violation_goes_to_both_files(files):
    allowed, refused = files.write(), files.write(files.writer(), severity="high")
    assert (files.read(), files.read(files.state.violations)) == (([allowed, refused], []), ([refused], []))
    assert allowed["id"] != refused["id"]
    assert datetime.fromisoformat(allowed["time"]).tzinfo == UTC
    assert files.check().last.seq == 2


@examples(50)
@given(text=st.text() | st.text('\n\r\x1b\x7f\x9b\u202e\u2028\U0001f512"\\'))
def test_any_text_becomes_one_line_of_printable_ascii(tmp_path_factory, text):
    files = Chain(tmp_path_factory.mktemp("files"))
    record = files.write(path=text, labels={"severity": text, "seq": text})
    assert files.state.audit.read_bytes().decode("ascii").removesuffix("\n").isprintable()
    assert (files.read(), files.check().last.seq) == (([record], []), 1)


@examples(60)
@given(number=st.integers(0, 7), data=st.data())
def test_changing_any_byte_names_its_line(tmp_path_factory, number, data):
    def flip(lines):
        line = bytearray(lines[number])
        line[data.draw(st.integers(0, 1000)) % (len(line) - 1)] ^= data.draw(st.sampled_from([1, 2, 16]))
        lines[number] = bytes(line)

    files = filled(tmp_path_factory.mktemp("files"))
    files.edit(flip)
    assert files.fault()[:2] == ("audit.jsonl", number + 1)


@pytest.mark.parametrize(
    ("change", "line", "kind"),
    [
        (lambda lines: lines.pop(3), 4, "removed"),
        (lambda lines: lines.pop(0), 1, "removed"),
        (lambda lines: lines.pop(), 8, "cut"),
        (lambda lines: lines.clear(), 1, "cut"),
        (lambda lines: lines.insert(5, lines.pop(2)), 3, "reordered"),
        (lambda lines: lines.insert(2, lines.pop(5)), 3, "reordered"),
        (lambda lines: lines.insert(1, lines.pop(0)), 1, "reordered"),
        (lambda lines: lines.insert(4, lines[3]), 5, "inserted"),
        (lambda lines: lines.insert(4, b"\n"), 5, "altered"),
        (lambda lines: lines.append(b'{"format":1,"decision":"allow"}\n'), 9, "altered"),
        (lambda lines: lines.append(b'{"format":1,"decision":"allow"}'), 9, "altered"),
        (lambda lines: lines.append(lines[-1].replace(b'"seq":8', b'"seq":9')), 9, "altered"),
    ],
    ids=range(12),
)
def test_the_first_line_out_of_place_is_named(tmp_path, change, line, kind):
    files = filled(tmp_path)
    assert files.check().last.seq == 8
    files.edit(change)
    assert files.fault() == ("audit.jsonl", line, kind)


@pytest.mark.parametrize(
    ("change", "line", "kind"),
    [
        (lambda lines: lines.pop(1), 2, "removed"),
        (lambda lines: lines.pop(), 3, "removed"),
        (lambda lines: lines.insert(0, lines.pop(0).replace(b"high", b"low")), 1, "altered"),
        (lambda lines: lines.append(lines[0]), 4, "inserted"),
    ],
    ids=range(4),
)
def test_the_violations_are_held_to_the_audit_file(tmp_path, change, line, kind):
    files = filled(tmp_path)
    files.edit(change, files.state.violations)
    assert files.fault() == ("violations.jsonl", line, kind)


def test_a_tail_cut_off_with_its_head_shows_only_against_a_noted_link(tmp_path):
    files = filled(tmp_path)
    files.write()
    noted = files.check().last
    files.edit(lambda lines: lines.pop())
    files.state.records_head.unlink()
    assert files.fault(noted) == ("audit.jsonl", 9, "cut")
    again = Chain(tmp_path)
    again.write(host="another.test")
    assert (again.check().last.seq, again.fault(noted)) == (9, ("audit.jsonl", 9, "altered"))


def test_a_writers_key_cannot_remake_what_came_before_it(files):
    files.write()
    writer_handle, key = files.record_files.writer_handle(), read_key(files.state.records_key)
    for seq, is_accepted in ((1, False), (2, True)):
        text = b'{"format":1,"id":"%b-1","seq":%d' % (writer_handle.writer.encode(), seq)
        line = b'%b,"mac":"%b"}\n' % (text, chain.Signer(writer_handle.key).mac(chain.FIRST, text))
        assert chain.follows(key, chain.FIRST, line, chain.link_of(line)) == is_accepted


@pytest.mark.parametrize("failing", [1, 2], ids=["audit", "violations"])
@pytest.mark.parametrize("kept", [0, 1, 40, -1])
def test_a_write_cut_short_costs_no_other_record(files, monkeypatch, kept, failing):
    before, calls = files.write(severity="low"), []

    def short(descriptor, line):
        calls.append(line)
        return os.write(descriptor, line[:kept] if len(calls) == failing else line)

    with monkeypatch.context() as patch:
        patch.setattr("gatekeeper.audit.writer.os", SimpleNamespace(write=short, fstat=os.fstat))
        with pytest.raises(RecordNotWritten, match="disk is full"):
            files.write(severity="high")
    assert files.check().last.seq == failing
    after = files.write(files.writer(), severity="low", path='{"format":1,"id":"forged"}')
    records, damaged = files.read()
    assert (records[0], records[-1], len(records)) == (before, after, failing + 1)
    assert files.check().torn == len(damaged) == (failing == 1 and kept != 0)
    assert files.read(files.state.violations)[0] == [before, after]


@pytest.mark.parametrize("stored", range(0, 113, 16))
@pytest.mark.parametrize("queued", [1, 2])
def test_a_writer_may_die_while_it_tells_the_head(files, monkeypatch, stored, queued):
    """A copy in memory is several stores, of 16 bytes or more each."""
    whole, calls = head.Head.write, []

    def write(self, *state):
        before = self.bytes[:]
        whole(self, *state)
        calls.append(state)
        if len(calls) == 2:
            rest = slice(head.OPENED.stop + stored, None)
            self.bytes[rest] = before[rest]
            raise SystemExit

    dying = files.writer()
    for _ in range(queued):
        dying.queue(dying.new_record(), False)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(head.Head, "write", write)
        dying.flush()
    assert files.check().last.seq == 1
    files.write()
    assert files.check().last.seq == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_chain_holds_while_writers_are_killed_and_the_files_rotate(files, monkeypatch):
    monkeypatch.setattr("gatekeeper.audit.head._PATIENCE_SECONDS", 120)
    for _ in range(15):
        children = []
        for _ in range(3):
            if (pid := os.fork()) == 0:
                try:
                    own = Chain(files.state.path.parent)
                    for number in range(100_000):
                        own.write(**({"severity": "high"} if number % 2 else {}))
                finally:
                    os._exit(0)
            children.append(pid)
        while files.state.audit.stat().st_size < 30_000:
            os.sched_yield()
        files.record_files.tend(ALWAYS, files.record_writer)
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    assert files.check().last.seq == len(files.read()[0]) > 1500
    assert len(files.state.archives_of(files.state.audit)) == 15


def test_pruning_is_told_from_deleting(tmp_path):
    files = filled(tmp_path)
    for _ in range(3):
        files.record_files.tend(ALWAYS, files.record_writer)
        files.write(severity="high", path="x" * 1000)
    files.record_files.tend(Records(keep_size=5500), files.record_writer)
    oldest, newest = files.state.archives_of(files.state.audit)
    assert (files.check().first, len(files.state.archives_of(files.state.violations))) == (9, 2)
    assert [record["file"] for record in files.read()[0] if "file" in record] == ["audit-000000000000008.jsonl"]

    whole = oldest.read_bytes()
    oldest.write_bytes(whole.replace(b"xxx", b"yyy", 1))
    assert files.fault()[1] == 1
    for path in (oldest, files.state.archives_of(files.state.violations)[0]):
        path.unlink()
    assert files.fault() == (newest.name, 1, "removed")


def test_files_that_someone_else_moved_away_are_begun_again(files):
    files.write()
    files.state.audit.rename(files.state.archived(files.state.audit, 1))
    files.record_files.tend(Records(), files.record_writer)
    files.write()
    assert (files.state.audit.read_text().count("\n"), files.check().last.seq) == (1, 2)


@pytest.mark.parametrize("line", [b"[1]", b"7", b"\xff\xfe", bytes(64), b"[" * 100_000, b'{"format":1,'], ids=len)
def test_a_line_that_is_no_record_is_reported_and_skipped(files, line):
    files.state.audit.write_bytes(b'{"id":"a"}\r\n\n' + line + b'\n{"id":"b"}')
    assert files.read() == ([{"id": "a"}, {"id": "b"}], [3])


def tear(files, monkeypatch):
    with monkeypatch.context() as patch:
        short = SimpleNamespace(write=lambda descriptor, line: os.write(descriptor, line[:40]), fstat=os.fstat)
        patch.setattr("gatekeeper.audit.writer.os", short)
        with pytest.raises(RecordNotWritten):
            files.write()


def test_a_file_with_only_a_torn_line_replaces_no_archive(files, monkeypatch):
    first = files.write(severity="high")
    files.record_files.tend(ALWAYS, files.record_writer)
    tear(files, monkeypatch)
    files.record_files.tend(ALWAYS, files.record_writer)
    second = files.write()
    files.record_files.tend(ALWAYS, files.record_writer)
    assert (files.read()[0], files.check().torn) == ([first, second], 1)
    assert len(files.state.archives_of(files.state.audit)) == 2


def test_a_rotation_that_was_killed_halfway_is_finished(files):
    violation = files.write(severity="high")
    files.state.violations.rename(files.state.archived(files.state.violations, 1))
    for _ in range(2):
        files.record_files.tend(ALWAYS, files.record_writer)
    assert (files.read(files.state.violations)[0], files.check().last.seq) == ([violation], 1)
    assert files.state.audit.read_text() == ""


def test_a_deleted_file_of_violations_is_begun_again(files):
    files.state.violations.unlink()
    files.record_files.tend(Records(), files.record_writer)
    violation = files.write(severity="high")
    assert files.read(files.state.violations)[0] == [violation]


def test_a_torn_line_is_no_cover_for_a_forged_one(files, monkeypatch):
    files.write()
    tear(files, monkeypatch)
    files.write()
    assert files.check().torn == 1
    files.edit(lambda lines: lines.insert(1, b'{"format":1,"decision":"allow"}\n'))
    assert files.fault() == ("audit.jsonl", 2, "altered")


def test_pruning_during_a_check_raises_no_alarm(tmp_path, monkeypatch):
    files, snapshot = filled(tmp_path), checking._snapshot
    files.record_files.tend(ALWAYS, files.record_writer)

    def then_prune(*arguments):
        found = snapshot(*arguments)
        files.record_files.tend(Records(keep_size=1), files.record_writer)
        return found

    monkeypatch.setattr(checking, "_snapshot", then_prune)
    assert files.check().first == 9


@pytest.mark.parametrize("name", ["audit.jsonl", "violations.jsonl"])
@pytest.mark.parametrize("how", ["deleted", "moved", "replaced"])
def test_a_file_that_loses_its_name_loses_no_record(files, name, how):
    written, path, other = [files.write(severity="high")], files.state.path / name, files.writer()
    path.unlink() if how != "moved" else path.rename(path.with_suffix(".1"))
    if how == "replaced":
        path.write_text("another's\n")
    written.append(files.write(other, severity="low"))
    written.append(files.write(files.writer(), severity="low"))  # a new worker must not begin a second file
    written.append(files.write(other, severity="low"))
    assert (files.read(), files.check().last.seq) == ((written, []), 4)
    [(what, missing)] = files.record_files.damage
    assert (what.startswith(f"{name} was"), how in what, missing) == (True, True, 0)
    assert [each.read_text() for each in files.state.path.glob("*.found-*")] == ["another's\n"] * (how == "replaced")


def test_records_that_cannot_be_saved_or_were_cut_off_are_counted(files):
    files.write()
    files.record_files.tend(ALWAYS, files.record_writer)
    for _ in range(3):
        files.write()
    files.edit(lambda lines: lines.pop())
    files.write()
    for _ in range(2):
        files.record_files.tend(Records(), files.record_writer)
    assert (files.record_files.damage, files.fault()[2]) == (
        [("audit.jsonl was cut short, and lost 1 record", 1)],
        "removed",
    )
    files.write(), files.write()
    files.state.audit.unlink()
    shutil.rmtree(files.state.archive)
    files.record_files.tend(Records(), files.record_writer)
    assert files.record_files.damage[1].missing == 2


def test_missing_records_are_counted_once_whoever_writes_the_gap(files):
    files.write()
    files.writer().count_missing(3), files.writer().count_missing(4)
    assert files.check().missing == 7
    for _ in range(2):
        files.writer().write_gap({})
    assert (files.check().missing, [record.get("count") for record in files.read()[0]]) == (7, [None, 7])


def test_a_daemon_that_starts_just_after_a_deletion_does_not_split_the_chain(files, tmp_path, monkeypatch):
    written = [files.write()]
    files.state.audit.unlink()
    monkeypatch.setattr("gatekeeper.audit.files._RESCUE_SECONDS", 600)
    with monkeypatch.context() as patch:  # the first daemon's next look comes while the second waits
        patch.setattr("time.sleep", lambda _: files.record_files.tend(Records(), files.record_writer))
        second = Chain(tmp_path)
    written += [second.write(), files.write()]
    files.record_files.tend(Records(), files.record_writer)
    assert (files.read(), files.check().last.seq) == ((written, []), 3)
