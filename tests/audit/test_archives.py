"""Compressed files, and reading less than everything."""

import itertools
import json
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.audit import archive, compressing, reader
from gatekeeper.audit.archive import RecordFile, zstd
from gatekeeper.audit.cursors import Cursors, check_of
from gatekeeper.audit.selection import Filter
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.export import Cursor
from gatekeeper.policy.schema import Records
from tests.audit.test_checkpoints import RELEASED, Host, run
from tests.lab.examples import examples


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(archive, "BLOCK_BYTES", 2000)


def compress(host):
    for _ in compressing.steps(host.state, time.time() + 1):
        pass
    return host.state.archives_of(host.state.audit)


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    for sandbox in ("a" * 16, "ab" * 8, "c" * 16):
        host.write(sandbox=sandbox, kind="start", command=["agent"])
        host.write(sandbox=sandbox, kind="usage", model="m", usd=0.000001, input_tokens=1, output_tokens=2)
        host.cross(10)
        host.write(sandbox=sandbox, decision="deny", severity="high")
        host.rotate()
    host.cross(1)
    return host


def outputs(state):
    commands = [
        [],
        ["--json"],
        ["--violations"],
        ["verify"],
        ["summary"],
        ["summary", "--spending"],
        ["--sandbox", "a"],
    ]
    return [(done := run(*words, "--state-dir", state)).stdout + done.stderr for words in commands]


@pytest.mark.parametrize("is_released", [False, True])
def test_compressing_changes_no_commands_output(host, tmp_path, is_released):
    if is_released:
        shutil.copytree(RELEASED, tmp_path / "old/state")
        host = Host(tmp_path / "old")
    plain = {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in host.state.archive.iterdir()}
    before = outputs(host.state.path)
    compress(host)
    packed = {
        path.name: (zstd.decompress(path.read_bytes()), path.stat().st_mtime_ns)
        for path in host.state.archive.iterdir()
    }
    assert packed == {f"{name}.zst": found for name, found in plain.items()}
    assert (outputs(host.state.path), before[3].startswith("intact")) == (before, True)
    host.sign()
    files = [*compress(host), host.state.audit]
    assert run("verify", "--public-key", host.key, *files).stdout.startswith("intact")
    assert [each for path in files for each in reader.read_records(path, pytest.fail)] == [
        *map(json.loads, host.copy())
    ]


def test_a_file_is_left_alone_at_first_and_a_kill_loses_nothing(host):
    before = host.copy()
    assert list(compressing.steps(host.state, time.time() - 60)) == []
    work = compressing.steps(host.state, time.time() + 1)
    next(work)
    assert (list(compressing.steps(host.state, time.time() + 1)), host.copy()) == ([], before)  # another daemon's turn
    work.close()
    first = host.state.archives_of(host.state.audit)[0]
    text = first.read_bytes()
    compress(host)
    assert RecordFile.open(first).read(len(text) + 1, 0) == text
    first.write_bytes(text)
    assert host.copy() == before
    assert [path.suffix for path in compress(host)] == [".zst"] * 3 and not first.exists()


def test_compressed_files_are_pruned_and_carry_the_chain_on(host, tmp_path):
    host.rotate()
    compress(host)
    host.state.records_head.unlink()
    again = Host(tmp_path)
    again.rotate(Records(keep_size=1))
    assert (again.check().first, [*host.state.archive.glob("*.zst")]) == (72, [])


def test_an_export_goes_on_where_it_was_in_a_file_that_was_compressed(host):
    cursors = Cursors(host.state)
    unsent = cursors.advance("d", None)
    text = unsent.file.read_all()
    offset = text.index(b"\n", 3000) + 1
    sent = Cursor(0, offset, check_of(RecordFile(unsent.file), offset))
    backlog = cursors.advance("d", sent).backlog
    compress(host)
    unsent = cursors.advance("d", None)
    assert (unsent.cursor, unsent.backlog) == (sent, backlog)
    assert reader.whole_lines(RecordFile(unsent.file), offset) == (text[offset:].splitlines(), len(text))


def test_a_follower_misses_and_repeats_nothing(host):
    follower = reader.batches(host.state, host.state.audit, pytest.fail, reader.Wanted(), follow=True)
    numbers = (record["seq"] for batch in follower for record in batch)
    assert list(itertools.islice(numbers, 71)) == list(range(1, 72))
    for _ in range(2):
        host.cross(1), host.rotate(), compress(host)
    host.cross(1)
    assert list(itertools.islice(numbers, 6)) == list(range(72, 78))


def test_no_byte_of_a_compressed_file_can_change_unseen(host):
    path = compress(host)[1]
    whole, records = path.read_bytes(), host.copy()
    for changed in (whole[:-1], whole[:100], whole + zstd.compress(b"{}\n"), zstd.compress(zstd.decompress(whole))):
        path.write_bytes(changed)
        assert host.fault()[::2] == (path.name, "altered")
        with pytest.raises(GatekeeperError, match="zstd -d"):
            host.copy()
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert run("verify", "--state-dir", host.state.path).exit_code == 1 or host.copy() == records
    path.write_bytes(whole.replace(b'"abababababababab":[', b'"dbababababababab":['))
    assert "its index does not match" in run("verify", "--state-dir", host.state.path).stdout


def test_a_damaged_file_hides_no_other(host):
    compress(host)[1].write_bytes(zstd.compress(b"no index"))
    numbers = []
    with pytest.raises(GatekeeperError, match="index is damaged"):
        for record in reader.read_all(host.state, host.state.audit, pytest.fail):
            numbers.append(record["seq"])
    assert numbers == [*range(1, 24), *range(47, 72)]


def test_what_is_not_asked_for_is_not_unpacked(host, monkeypatch):
    compress(host)
    host.write(sandbox="d" * 16, kind="start", time="2999-01-01T00:00:00.000Z")
    monkeypatch.setattr(archive, "unpacked", None)
    assert len(host.copy("--since", "2998-01-01")) == len(host.copy("--sandbox", "d")) == 1
    assert "d" * 16 in run("summary", "--state-dir", host.state.path).stdout


def test_a_summary_is_of_one_run(host):
    compress(host)
    found = json.loads(run("summary", "--json", "ab", "--state-dir", host.state.path).stdout)
    assert (found["sandbox"], found["spent"][0]["calls"], found["refused"][0]["count"]) == ("ab" * 8, 1, 1)
    for start, count in (("a", 2), ("e", 0)):
        with pytest.raises(GatekeeperError, match=f"{count} runs"):
            run("summary", start, "--state-dir", host.state.path)


@examples(30)
@given(data=st.data())
def test_skipping_gives_what_reading_everything_does_even_if_the_clock_was_set_back(tmp_path_factory, data):
    host, times = Host(tmp_path_factory.mktemp("host")), st.integers(8, 21).map("2027-01-01T00:00:{:02}.000".format)
    for _ in range(data.draw(st.integers(1, 25))):
        fields = {"time": data.draw(times) + "Z", "sandbox": data.draw(st.sampled_from(["aa", "ab", "c", None]))}
        host.write(**fields, path="x" * 600)
        if data.draw(st.integers(0, 5)) == 0:
            host.rotate()
            data.draw(st.booleans()) and compress(host)
    wanted = Filter(data.draw(st.sampled_from([(), ("a",), ("ab", "c"), ("",)])), since=data.draw(times))
    found = [
        [
            each
            for batch in wanted.select(reader.batches(host.state, host.state.audit, pytest.fail, part))
            for each in batch
        ]
        for part in (reader.Wanted(wanted.since, wanted.sandboxes), reader.Wanted())
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize("is_cut_short", [True, False])
def test_a_bad_plain_copy_never_replaces_the_compressed_file(host, is_cut_short):
    before, first = host.copy(), compress(host)[0]
    packed, text = first.read_bytes(), zstd.decompress(first.read_bytes())
    first.with_suffix("").write_bytes(text[:4096] if is_cut_short else text.replace(b"b.test", b"c.test"))
    host.rotate()
    with pytest.raises(GatekeeperError, match=f"{first.name} has records that {first.stem} lacks"):
        compress(host)
    assert first.read_bytes() == packed
    first.with_suffix("").unlink()
    assert ([path.suffix for path in host.state.archives_of(host.state.audit)], host.copy()) == ([".zst"] * 4, before)


def test_a_restored_plain_copy_replaces_a_damaged_compressed_file(host):
    first = compress(host)[0]
    packed = first.read_bytes()
    first.with_suffix("").write_bytes(zstd.decompress(packed))
    first.write_bytes(packed[: len(packed) // 2])
    assert (compress(host)[0], first.read_bytes()) == (first, packed)


def test_a_reader_misses_no_file_that_is_unpacked_before_its_turn(host):
    second, records = compress(host)[1], reader.read_all(host.state, host.state.audit, pytest.fail)
    next(records)
    second.with_suffix("").write_bytes(zstd.decompress(second.read_bytes()))
    second.unlink()
    assert [record["seq"] for record in records] == list(range(2, 72))


def test_a_follower_misses_nothing_that_is_written_to_an_emptied_file(host):
    follower = reader.batches(host.state, host.state.audit, pytest.fail, reader.Wanted(), follow=True)
    numbers = (record["seq"] for batch in follower for record in batch)
    assert list(itertools.islice(numbers, 71))[-1] == 71
    host.rotate()
    host.cross(1)
    assert list(itertools.islice(numbers, 2)) == [72, 73]
    host.state.audit.write_bytes(b"")
    host.cross(2)
    assert list(itertools.islice(numbers, 2)) == [74, 75]
