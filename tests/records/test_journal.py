"""Writing records, and reading them back after a write was cut short."""

import os
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.linux.files import Descriptor
from gatekeeper.records.journal import Journal, RecordNotWritten
from gatekeeper.records.reader import read_records


def journal_in(folder, audit="audit"):
    files = (os.open(folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) for name in (audit, "violations"))
    return Journal(*map(Descriptor, files), "node", "policy")


def write(journal, **fields):
    record = journal.new_record() | fields
    journal.append(record)
    return record


def read(path):
    """The records, and the numbers of the damaged lines."""
    damaged = []
    return list(read_records(path, damaged.append)), damaged


def test_a_violation_goes_to_both_files(tmp_path):
    journal = journal_in(tmp_path)
    allowed, refused = write(journal), write(journal, severity="high")
    assert read(tmp_path / "audit") == ([allowed, refused], [])
    assert read(tmp_path / "violations") == ([refused], [])
    assert datetime.fromisoformat(allowed["time"]).tzinfo == UTC


def test_writers_never_share_an_id(tmp_path):
    assert len({write(journal)["id"] for journal in [journal_in(tmp_path), journal_in(tmp_path)] * 3}) == 6


@given(text=st.text() | st.text('\n\r\x1b\x7f\x9b\u202e\u2028\U0001f512"\\'))
def test_any_text_becomes_one_line_of_printable_ascii(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp() / "journal"
    folder.mkdir(exist_ok=True)
    (folder / "audit").write_bytes(b"")
    record = write(journal_in(folder), path=text)
    assert (folder / "audit").read_bytes().decode("ascii").removesuffix("\n").isprintable()
    assert read(folder / "audit") == ([record], [])


def test_a_full_disk_is_an_error_and_the_violation_is_still_tried(tmp_path):
    with pytest.raises(RecordNotWritten, match="No space"):
        write(journal_in(tmp_path, audit="/dev/full"), severity="high", host="a.test")
    assert [record["host"] for record in read(tmp_path / "violations")[0]] == ["a.test"]


@pytest.mark.parametrize("same_writer", [True, False])
@pytest.mark.parametrize("kept", [1, 12, 40, -2])
def test_a_torn_line_costs_no_other_record(tmp_path, monkeypatch, kept, same_writer):
    journal = journal_in(tmp_path)
    before = write(journal)
    with monkeypatch.context() as patch:
        short = SimpleNamespace(write=lambda descriptor, line: os.write(descriptor, line[:kept]))
        patch.setattr("gatekeeper.records.journal.os", short)
        with pytest.raises(RecordNotWritten, match="disk is full"):
            write(journal)
    after = write(journal if same_writer else journal_in(tmp_path), path='{"format":1,"id":"forged"}')
    assert read(tmp_path / "audit") == ([before, after], [2])


@pytest.mark.parametrize("line", [b"[1]", b"7", b"\xff\xfe", bytes(64), b"[" * 100_000, b'{"format":1,'], ids=len)
def test_a_line_that_is_no_record_is_reported_and_skipped(tmp_path, line):
    (tmp_path / "audit").write_bytes(b'{"id":"a"}\r\n\n' + line + b'\n{"id":"b"}')
    assert read(tmp_path / "audit") == ([{"id": "a"}, {"id": "b"}], [3])
