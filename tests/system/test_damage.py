"""A running daemon whose files are deleted, replaced, cut short or locked, or one of whose workers is stopped."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.lab.approvals import held, states
from tests.lab.disk import filled, small_disk
from tests.lab.metrics import fetch, metrics
from tests.lab.processes import kill_together, stopped
from tests.lab.waiting import eventually
from tests.system.test_health import API, DOCS, RULES, WITH_FAULT, locked, problems, replace_control

pytestmark = pytest.mark.slow

CONFIG = RULES.replace(", budget: {requests: 3}", "")
STOPS_WITH_THE_LOCK = """
import os, signal
from gatekeeper.audit.writer import RecordWriter
write = RecordWriter._write

def hang_and_write(self, lines, state):
    while any(b'"/hang"' in line.text for line in lines):
        print("it has the lock", flush=True)
        __import__("time").sleep(600)
    write(self, lines, state)

RecordWriter._write = hang_and_write
"""


def shows(daemon, cause):
    eventually(lambda: cause in str(problems(daemon)), 60)
    assert (daemon.command("status").returncode, fetch("/healthz")[0]) == (1, 503)


def logged(daemon):
    return [json.loads(line) for line in daemon.command("log", "--json").stdout.splitlines()]


def test_record_files_that_are_deleted_or_replaced_lose_no_record(daemon):
    box, audit = daemon.sandbox(), daemon.state / "audit.jsonl"
    assert box.get(f"{API}/keys").status == 403
    with stopped(daemon.process.pid):  # so that these are written before it can notice
        audit.unlink()
        assert box.get(f"{DOCS}deleted").status == 200
    shows(daemon, "audit.jsonl was deleted")
    box.get(f"{API}/keys/2")
    (daemon.state / "other").write_text("another file\n")
    (daemon.state / "other").replace(daemon.state / "violations.jsonl")
    shows(daemon, "violations.jsonl was replaced")
    assert box.get(f"{DOCS}later").status == 200
    paths = [record["path"] for record in logged(daemon) if "path" in record]
    assert paths == ["/keys", "/deleted", "/keys/2", "/later"]
    assert daemon.command("log", "verify").stdout.startswith("intact")
    assert "audit.jsonl was deleted" in daemon.errors.read_text()

    os.truncate(audit, 0)
    shows(daemon, "audit.jsonl was cut short")
    assert box.get(DOCS).status == 200
    assert eventually(lambda: [each["count"] for each in logged(daemon) if each["kind"] == "gap"])[0] >= 2
    assert daemon.command("log", "verify").returncode == 1


@pytest.mark.parametrize("what", ["file", "folder", "replaced"])
def test_a_lost_database_is_put_back_and_no_address_stands_for_two_names(daemon, what):
    box, database = daemon.sandbox(), daemon.state / "db/state.sqlite"
    approval, address = held(box.request("POST", API)), box.resolve("api.forge.test")
    if what == "replaced":
        (daemon.state / "db/other").touch(0o600)
        os.chown(daemon.state / "db/other", database.stat().st_uid, -1)
        (daemon.state / "db/other").replace(database)
    else:
        database.unlink() if what == "file" else shutil.rmtree(database.parent)
    shows(daemon, "was replaced" if what == "replaced" else "was deleted")
    eventually(lambda: box.request("POST", API).status == 403 and states(daemon), 60)
    assert (approval in states(daemon)) == (what != "replaced")
    replace_control(daemon)
    assert box.resolve("docs.forge.test") not in (address, None)
    assert box.resolve("api.forge.test") == address


def test_a_database_that_is_lost_between_two_daemons_gives_no_old_address_to_a_new_name(serve):
    daemon = serve(CONFIG)
    box = daemon.sandbox()
    address = box.resolve("api.forge.test")
    daemon.stop()
    shutil.rmtree(daemon.state / "db")
    serve(CONFIG)
    assert eventually(lambda: box.resolve("docs.forge.test")) != address


def test_a_name_that_a_locked_database_fails_is_recorded(daemon):
    box = daemon.sandbox()
    with locked(daemon):
        assert box.resolve("docs.forge.test") is None
        shows(daemon, "database is locked")
        assert "control: the database" in fetch("/healthz")[1]
        [record, *_] = eventually(lambda: daemon.records(kind="dns", host="docs.forge.test"), 30)
        assert (record["severity"], "database is locked" in record["reason"]) == ("low", True)
    metrics()
    assert box.get(DOCS).status == 200


def test_the_rest_of_the_directory_is_put_back_and_a_daemon_that_loses_all_of_it_stops(serve):
    daemon = serve(CONFIG)
    box, key = daemon.sandbox(), (daemon.state / "keys/records.key").read_bytes()
    shutil.rmtree(daemon.state / "sandboxes")
    for name in ("keys/records.key", "serve.lock", "control.sock"):
        (daemon.state / name).unlink()
    eventually(lambda: "control.sock" in str(problems(daemon)), 60)
    assert ((daemon.state / "keys/records.key").read_bytes(), len([*daemon.state.glob("sandboxes/*")])) == (key, 1)
    assert "already serves" in daemon.command("serve", "-c", daemon.config(CONFIG)).stderr
    assert box.get(DOCS).status == 200
    with stopped(daemon.process.pid):
        shutil.rmtree(daemon.state)
    assert daemon.process.wait(60) == 1
    assert f"stopped, because the state directory {daemon.state} was deleted" in daemon.errors.read_text()
    assert serve(CONFIG).sandbox().get(DOCS).status == 200


def test_a_disk_is_warned_of_and_a_gap_outlives_the_daemon(gatekeeper, serve):
    with small_disk(gatekeeper.state, "8m"):
        daemon = serve(CONFIG)
        box, free = daemon.sandbox(), shutil.disk_usage(daemon.state).free
        assert (metrics()["disk_low",], box.get(API).status) == (0, 200)
        (daemon.state / "most").write_bytes(bytes(free - 600_000))
        eventually(lambda: metrics()["disk_low",], 60)
        status = daemon.command("status")
        assert (status.returncode, "nearly full" in status.stdout, "nearly full" in daemon.errors.read_text()) == (
            0,
            True,
            True,
        )
        pids = daemon.pids().values()
        with filled(daemon.state):
            eventually(lambda: box.get(API).status != 200)
            for _ in range(20):
                box.get(f"{API}/keys")
            kill_together(*pids)
            missing = json.loads(daemon.command("log", "verify", "--json").stdout)["missing"]
            assert missing >= 20
        daemon = serve(CONFIG)
        eventually(lambda: [each for each in logged(daemon) if each["kind"] == "gap"])
        assert daemon.command("log", "verify").stdout.startswith(f"incomplete: {missing} records could not be written")
        daemon.stop()


def test_a_disk_that_turns_read_only_shows_while_nothing_happens(daemon):
    subprocess.run(["mount", "--bind", "-o", "ro", daemon.state / "archive", daemon.state / "archive"], check=True)
    try:
        shows(daemon, "archive cannot be written")
    finally:
        subprocess.run(["umount", daemon.state / "archive"], check=True)
    assert metrics()["restarts_total",] == 0


def test_a_broker_that_is_stopped_with_the_records_lock_is_replaced_at_once(gatekeeper):
    program, gatekeeper.program = gatekeeper.program, [sys.executable, "-c", WITH_FAULT]
    daemon = gatekeeper.serve(CONFIG, env={"FAULT": STOPS_WITH_THE_LOCK})
    gatekeeper.program = program
    box, broker = daemon.sandbox(), daemon.pids()["broker"]
    box.sh(f"curl -s {API}/hang >/dev/null 2>&1 &")
    eventually(lambda: "it has the lock" in daemon.errors.read_text())
    os.kill(broker, signal.SIGSTOP)
    shows(daemon, "it was stopped while it held the records' lock")
    assert (box.get(DOCS).status, box.get(API).status) == (200, 200)
    assert daemon.command("log", "verify").returncode == 0


def test_a_lock_that_another_program_keeps_refuses_crossings_and_is_named(daemon, world):
    box = daemon.sandbox()
    assert box.get(API).status == 200
    with (daemon.state / "records.head").open("rb") as head:
        fcntl.flock(head, fcntl.LOCK_EX)
        arrived = len(world.forge.requests)
        assert box.get(API).status != 200
        shows(daemon, f"process {os.getpid()} keeps")
        assert len(world.forge.requests) == arrived
    assert metrics()["restarts_total",] == 0
    assert box.get(API).status == 200
    assert daemon.command("log", "verify").stdout.startswith("incomplete")


def test_a_stopped_worker_is_named(daemon):
    with stopped(daemon.pids()["broker"]):
        assert problems(daemon) == ["broker: it does not answer"]
    assert metrics()["restarts_total",] == 0
