"""Records that are written together, at the end of a turn of the loop."""

import asyncio
import fcntl
import os
from types import SimpleNamespace

import pytest

from gatekeeper.audit.head import RecordNotWritten
from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.policy.model import Identity, Verdict
from tests.audit.test_writer import Chain

ALLOW = Verdict("allow", "a rule allows it", ("api",))


@pytest.fixture
def files(tmp_path):
    return Chain(tmp_path)


@pytest.fixture
def recorder(files):
    return Recorder(files.record_writer, Identity("box-1", "agent", "agent", {}))


@pytest.fixture(autouse=True)
def under_load(monkeypatch):
    monkeypatch.setattr("gatekeeper.audit.recorder.current_batcher", lambda: SimpleNamespace(busy=1))


def crossing(path):
    return Attempt("http", "a.test", 443, "GET", path, "https")


def paths(files):
    return [record.get("path") for record in files.read()[0]]


def test_each_request_goes_on_only_once_its_own_line_is_in_the_file(files, recorder):
    async def cross(path):
        await recorder.allowed(crossing(path), ALLOW)
        return paths(files)

    async def play():
        return await asyncio.gather(*map(cross, ["/a", "/b", "/c"]))

    assert asyncio.run(play()) == [["/a", "/b", "/c"]] * 3
    assert files.check().last.seq == 3


@pytest.mark.parametrize("kept", [0, 40])
def test_a_disk_that_fills_among_them_stops_those_without_a_line(files, recorder, monkeypatch, kept):
    crossings = [crossing(path) for path in ("/a", "/b", "/c")]

    async def play():
        waits = [recorder.allowed(each, ALLOW) for each in crossings]
        return await asyncio.gather(*waits, return_exceptions=True)

    def short(descriptor, line):
        return os.write(descriptor, line[:kept] if b'"/b"' in line else line)

    with monkeypatch.context() as patch:
        patch.setattr("gatekeeper.audit.writer.os", SimpleNamespace(write=short, fstat=os.fstat))
        outcomes = asyncio.run(play())
    assert [type(outcome) for outcome in outcomes] == [type(None), RecordNotWritten, RecordNotWritten]
    assert [each.record is not None for each in crossings] == [True, False, False]
    files.write(files.writer(), path="/later")
    assert (paths(files), files.check().last.seq) == (["/a", "/later"], 2)


def test_a_request_cancelled_while_it_waits_has_its_record_and_its_outcome(files, recorder):
    async def cross(each):
        try:
            asyncio.current_task().cancel()
            await recorder.allowed(each, ALLOW)
        finally:
            recorder.finished(each)

    async def play():
        task = asyncio.create_task(cross(crossing("/a")))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(play())
    first, outcome = files.read()[0]
    assert (first["path"], outcome["id"], outcome["bytes_sent"]) == ("/a", first["id"], 0)


def test_a_refusal_does_not_overtake_an_outcome_that_is_queued(files, recorder):
    async def play():
        recorder.allowed_already(first := crossing("/a"), ALLOW)
        recorder.finished(first)
        recorder.refused(crossing("/b"), Verdict("deny", "no rule"))
        return paths(files)

    assert asyncio.run(play()) == ["/a", None, "/b"]


@pytest.mark.parametrize("is_freed", [True, False])
def test_the_loop_goes_on_while_another_process_keeps_the_lock(files, recorder, monkeypatch, is_freed):
    monkeypatch.setattr("gatekeeper.audit.head._PATIENCE_SECONDS", 600)

    async def play():
        with files.state.records_head.open("rb") as other:
            fcntl.flock(other, fcntl.LOCK_EX)
            recorder.refused(crossing("/a"), Verdict("deny", "no rule"))
            waiting = asyncio.create_task(recorder.allowed(crossing("/b"), ALLOW))
            await asyncio.sleep(0.03)
            assert (waiting.done(), paths(files)) == (False, [])
            if not is_freed:
                monkeypatch.setattr("gatekeeper.audit.head._PATIENCE_SECONDS", 0.02)
                with pytest.raises(RecordNotWritten, match="locked"):
                    await waiting
                return
        await waiting

    asyncio.run(play())
    assert paths(files) == (["/a", "/b"] if is_freed else [])
