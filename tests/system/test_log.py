"""`gatekeeper log`: filters, following, summaries and the chain, on a real daemon's records."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import threading
from functools import partial

import pytest

from tests.lab.approvals import held
from tests.lab.waiting import eventually

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: docs, hosts: [docs.forge.test]}
      - {name: api, hosts: [api.forge.test], credential: forge}
      - {name: deploys, hosts: [api.forge.test], methods: [POST], action: ask, credential: forge}
      - {name: keys, hosts: [api.forge.test], paths: [/keys], action: deny, severity: critical}
"""
API = "https://api.forge.test"


def logged(daemon, *flags, checkpoints=False):
    done = daemon.command("log", "--json", *flags)
    assert done.returncode == 0, done.stderr
    return [each for each in map(json.loads, done.stdout.splitlines()) if checkpoints or each["kind"] != "checkpoint"]


def size_of_headers(seen):
    """Of those that the client chose, apart from Host."""
    return sum(
        len(f"{name}: {value}\r\n") for name, value in seen.headers.items() if name not in ("Host", "Authorization")
    )


def test_filters_and_the_summary(serve, world):
    daemon = serve(CONFIG)
    first = daemon.sandbox("--label", "team=web", "--principal", "pager")
    first.get("https://docs.forge.test/"), first.resolve("other.test")
    first.end()
    second = daemon.sandbox("--label", "team=infra")
    daemon.approve(approval := held(second.request("POST", API, body=b"12345")))
    second.request("POST", API, body=b"12345"), second.get(API), second.get(f"{API}/keys")
    second.end()
    one, two = daemon.records(kind="start")
    of_one, of_two = (daemon.records(sandbox=start["sandbox"]) for start in (one, two))

    for flags in (
        ["--sandbox", one["sandbox"][:6]],
        ["--label", "team=web"],
        ["--principal", "pager"],
        ["--until", two["time"]],
    ):
        assert logged(daemon, *flags) == of_one
    assert logged(daemon, "--since", two["time"]) == of_two
    assert (logged(daemon, "--since", "10m"), logged(daemon, "--until", "2020-01-01")) == (daemon.records(), [])
    assert logged(daemon, "--host", "*.FORGE.test", "--decision", "deny") == daemon.violations(rule="keys")
    assert logged(daemon, "--decision", "allow") == daemon.records(decision="allow")
    assert [len(logged(daemon, "--severity", each)) for each in ("high", "critical")] == [2, 1]
    posted, fetched = (
        [first, *daemon.outcomes(id=first["id"])] for first in daemon.crossings(decision="allow", credential="forge")
    )
    [asked], [decided] = daemon.crossings(decision="ask"), daemon.records(kind="approval")
    assert logged(daemon, "--rule", "keys") == logged(daemon, "--path", "/k*") == daemon.violations(rule="keys")
    assert logged(daemon, "--method", "post") == [asked, *posted]
    assert logged(daemon, "--approver", "root") == [decided, *posted]
    assert logged(daemon, "--credential", "forge", "--method", "GET", "--status", "2XX") == fetched
    assert logged(daemon, "--status", "404") == logged(daemon, "--credential", "forg") == []
    for flags in (
        ["--status", "ok"],
        ["--method", "GET,POST"],
        ["--path", "keys"],
        ["--path", "/${labels.team}"],
        ["--format", "text", "--json"],
        ["--since", "yesterday"],
        ["--label", "team"],
        ["--host", "https://a.test/"],
        ["verify", "--expect", "7"],
    ):
        assert daemon.command("log", *flags).returncode == 2

    summary = json.loads(daemon.command("log", "summary", "--json").stdout)
    [reached] = summary["reached"]
    assert (summary["sandbox"], summary["exit_status"]) == (two["sandbox"], 0)
    assert [reached[key] for key in ("host", "crossings", "bytes_sent", "credentials", "approvers")] == [
        "api.forge.test:443",
        2,
        sum(len(f"{seen.method}{API}/") + size_of_headers(seen) + len(seen.body) for seen in world.forge.requests[1:]),
        ["forge"],
        ["root"],
    ]
    assert f"{approval} approved by root" in daemon.command("log", "summary").stdout
    assert "other.test: no rule allows" in daemon.command("log", "summary", one["sandbox"][:8]).stdout
    assert daemon.command("log", "summary", "none").returncode == 1
    kept = (daemon.state / "policies" / f"{one['policy']}.json").read_bytes()
    assert (hashlib.sha256(kept).hexdigest()[:32], json.loads(kept)["rules"][0]["name"]) == (one["policy"], "docs")


def test_the_chain_and_a_follower_span_rotation_restart_and_other_daemons(serve):
    config = CONFIG + "    records: {rotate_size: 2K, compress: false}"
    daemon = serve(config)
    follower = daemon.start("log", "--follow", "--json", stdout=subprocess.PIPE)
    boxes = [daemon.sandbox(), daemon.sandbox("-c", daemon.config(config))]
    archives = daemon.state / "archive"

    def rotated(times):
        return all(box.get(f"{API}/keys") and box.get(API) for box in boxes) and len([*archives.iterdir()]) >= 2 * times

    for rotations in (2, 4):
        eventually(partial(rotated, rotations), 60)
        daemon.stop()
        daemon = serve(config)
    for box in boxes:
        box.end()
    daemon.stop()
    records = logged(daemon, checkpoints=True)
    assert [record["seq"] for record in records] == list(range(1, len(records) + 1))
    assert [json.loads(follower.stdout.readline()) for _ in records] == records
    assert logged(daemon, "--violations") == [record for record in records if "severity" in record]

    intact = daemon.command("log", "verify")
    assert (intact.returncode, f"through {len(records)}:{records[-1]['mac']}" in intact.stdout) == (0, True)
    key, copy = daemon.command("log", "key").stdout, daemon.command("log", "--json").stdout
    assert daemon.command("log", "verify", "--public-key", key, "-", input=copy).returncode == 0
    archive = sorted(daemon.state.glob("archive/audit*"))[1]
    archive.write_text(archive.read_text().replace('"time":"2', '"time":"1', 1))
    broken = daemon.command("log", "verify")
    assert (broken.returncode, broken.stdout.startswith(f"{archive}:1: altered")) == (1, True)


def test_old_records_are_pruned(serve):
    daemon = serve(CONFIG + "    records: {rotate_after: 1s, keep: 1s}")
    daemon.sandbox().end()
    eventually(lambda: json.loads(daemon.command("log", "verify", "--json").stdout)["first"] > 1, 60)
    assert "start" not in [record["kind"] for record in logged(daemon)]


@pytest.mark.parametrize("role", ["proxy", "broker", "control", "supervisor"])
@pytest.mark.slow
def test_whatever_is_killed_every_request_that_arrived_has_its_record(serve, world, role, request):
    daemon = serve(CONFIG)
    box, victim, done = daemon.sandbox(), daemon.pids()[role], threading.Event()
    box.get(API)

    def send(origin):
        for number in range(100_000):
            with contextlib.suppress(Exception):
                box.get(f"{origin}/{number}")
            if done.wait(0.002):
                return

    senders = [threading.Thread(target=send, args=[origin]) for origin in (API, "http://docs.forge.test")]
    request.addfinalizer(done.set)
    for sender in senders:
        sender.start()
    eventually(lambda: len(world.forge.requests) > 40, 60)
    os.kill(victim, signal.SIGKILL)
    if role == "supervisor":
        daemon.process.wait()
        daemon = serve(CONFIG)
    arrived = len(world.forge.requests)
    eventually(lambda: daemon.pids().get(role, victim) != victim and len(world.forge.requests) > arrived + 20, 90)
    done.set()
    for sender in senders:
        sender.join()
    recorded = {(each["host"], each.get("path")) for each in logged(daemon, "--decision", "allow")}  # past a torn line
    assert {(seen.headers["Host"], seen.target) for seen in world.forge.requests} <= recorded
    assert daemon.command("log", "verify").returncode == 0


def test_a_reload_is_described(serve):
    daemon = serve(CONFIG)
    assert daemon.reload("rules: []").returncode == 0
    [record] = daemon.records(kind="reload")
    assert f"reload loaded, at the request of root; the policy is {record['policy']}" in daemon.command("log").stdout


def test_a_time_before_the_first_year_is_refused(gatekeeper):
    done = gatekeeper("log", "--since", "0001-01-01T00:00+05:00")
    assert (done.returncode, done.stderr.startswith("gatekeeper: --since: ")) == (2, True)
    assert "no records" in gatekeeper("log", "--since", "0001-01-01T05:00+05:00").stderr


def test_the_summary_counts_crossings_that_failed(serve):
    daemon = serve("rules: [{name: two, hosts: [docs.forge.test], ports: [80, 9]}]")
    box = daemon.sandbox()
    assert [box.get(f"http://docs.forge.test:{port}/").status for port in (80, 9)] == [200, 502]
    box.end()
    reached = json.loads(daemon.command("log", "summary", "--json").stdout)["reached"]
    assert {entry["host"]: entry["failed"] for entry in reached} == {"docs.forge.test:80": 0, "docs.forge.test:9": 1}
    assert "docs.forge.test:9: 1 crossing (1 failed)" in daemon.command("log", "summary").stdout
