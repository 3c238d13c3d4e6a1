"""Sandboxes and their grants outlive the daemon, and grants outlive their key."""

import json
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab.approvals import held, page, states
from tests.lab.daemon import Daemon
from tests.lab.processes import kill_together
from tests.lab.waiting import eventually
from tests.soak.boxes import attached
from tests.soak.evidence import Evidence

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: docs, hosts: [docs.forge.test]}
      - {name: api, hosts: [api.forge.test], action: ask, credential: forge}
"""
URL = "https://api.forge.test/deploy"
RELEASED_ENTRY = "sandbox-fe0c19e.json"
PATIENT = """
from gatekeeper import cli
from gatekeeper.attach import lingering
from gatekeeper.core import limits
lingering._LINGER_SECONDS = limits.CALL_SECONDS = 600
cli.main()
"""


def kill_all(daemon):
    kill_together(*daemon.pids().values())


@pytest.mark.parametrize("stop", [Daemon.stop, kill_all])
def test_a_grant_works_once_after_a_restart(serve, world, stop):
    daemon = serve(CONFIG)
    box = daemon.sandbox("--label", "team=infra")
    address = box.resolve("docs.forge.test")
    approved, pending = held(box.get(URL)), held(box.get(f"{URL}/2"))
    daemon.approve(approved)

    stop(daemon)
    assert box.curl(URL).status != 0
    assert states(daemon) == {approved: "approved", pending: "pending"}
    early = daemon.command("approvals", "approve", pending)
    assert (early.returncode, "not running" in early.stderr) == (1, True)
    assert world.forge.connections == []

    daemon = serve(CONFIG)
    assert box.get(URL).status == 200
    assert held(box.get(URL)) != approved
    daemon.approve(pending)
    assert box.get(f"{URL}/2").status == 200
    assert [seen.target for seen in world.forge.requests] == ["/deploy", "/deploy/2"]
    with box.tls(address, server_name="docs.forge.test") as remembered:
        assert remembered.getpeercert()

    eventually(lambda: "the daemon is back" in box.errors.read_text())
    assert box.end() == 0
    [start], [resume], [end] = (daemon.records(kind=kind) for kind in ("start", "resume", "end"))
    assert (resume["sandbox"], resume["labels"], end["exit_status"]) == (start["sandbox"], {"team": "infra"}, 0)
    assert list(daemon.state.glob("sandboxes/*")) == []


def test_a_grant_is_spent_before_its_request_leaves(serve, world):
    daemon = serve(CONFIG)
    box, arrived, killed = daemon.sandbox(), threading.Event(), threading.Event()
    world.forge.routes["/deploy"] = lambda _: (arrived.set(), killed.wait(30))
    approval = held(box.get(URL))
    daemon.approve(approval)
    with box.open(URL) as sock:
        sock.sendall(b"GET /deploy HTTP/1.1\r\nHost: api.forge.test\r\nAccept-Encoding: identity\r\n\r\n")
        assert arrived.wait(30)
        kill_all(daemon)
        killed.set()
    serve(CONFIG)
    assert page(box, approval).json["state"] == "used"
    assert held(box.get(URL)) != approval
    assert len(world.forge.requests) == 1


def test_a_sandbox_that_ended_meanwhile_is_released(serve):
    daemon = serve(CONFIG)
    gone, staying = daemon.sandbox(), daemon.sandbox()
    cancelled, pending = held(gone.get(URL)), held(staying.get(URL))
    kill_all(daemon)
    assert gone.end() == 0
    assert states(daemon) == {cancelled: "cancelled", pending: "pending"}
    daemon = serve(CONFIG)
    assert states(daemon) == {cancelled: "cancelled", pending: "pending"}
    assert [record["exit_status"] for record in daemon.records(kind="end")] == [None]
    assert held(staying.get(URL)) == pending


@pytest.mark.parametrize(
    ("is_from_first_release", "before", "after", "kept", "new"),
    [
        (True, "198.18.0.0/15", None, "198.18.0.", "28.198.0."),  # its default
        (True, "100.64.0.0/16", "100.64.0.0/16", "100.64.0.", "100.64.0."),
        (False, None, "100.64.0.0/16", "28.198.0.", "100.64.0."),
    ],
)
def test_a_resumed_sandbox_keeps_its_pool(serve, is_from_first_release, before, after, kept, new):
    def config(pool, rules=""):
        return CONFIG + rules + (f"    dns: {{pool: {pool}}}\n" if pool else "")

    daemon = serve(config(before))
    box = daemon.sandbox()
    address = box.resolve("docs.forge.test")
    daemon.stop()
    if is_from_first_release:
        [path] = daemon.state.glob("sandboxes/*.json")
        written, live = (json.loads(each.read_text()) for each in (Path(__file__).with_name(RELEASED_ENTRY), path))
        path.write_text(json.dumps({name: live[name] for name in written}))

    daemon = serve(config(after))
    daemon.reload(config(after, "      - {name: more, hosts: [more.forge.test, 203.0.113.10]}\n")).check_returncode()
    remembered = box.curl("--resolve", f"docs.forge.test:443:{address}", "https://docs.forge.test/")
    assert (address, remembered.stdout) == (f"{kept}1", "hello from docs.forge.test\n")
    assert (box.resolve("more.forge.test"), box.get("https://more.forge.test/").status) == (f"{kept}2", 200)
    assert daemon.sandbox().resolve("more.forge.test") == f"{new}1"


def test_a_resumed_sandbox_meets_the_new_rules(serve, world):
    daemon = serve(CONFIG)
    box = daemon.sandbox()
    address = box.resolve("docs.forge.test")
    daemon.stop()
    serve(f"rules: [{{name: other, hosts: [other.test, {world.other.address}]}}]")
    with pytest.raises(OSError):
        box.tls(address, server_name="docs.forge.test")
    assert world.forge.connections == []
    assert [box.get(f"http://{host}/").status for host in ("other.test", world.other.address)] == [200, 200]


def test_many_sandboxes_each_get_their_own_network_back(serve, world):
    daemon = serve('rules: [{name: all, hosts: ["*.forge.test"]}]')
    with ExitStack() as stack:
        boxes = [stack.enter_context(attached(daemon, f"box-{n}", Evidence(""))) for n in range(20)]
        addresses = [box.resolve(f"{box.name}.forge.test") for box in boxes]
        daemon.stop()
        stuck = boxes.pop(7)
        stack.enter_context(stuck.socket(kind=socket.SOCK_DGRAM)).bind(("0.0.0.0", 53))

        daemon = serve(CONFIG)
        assert daemon.errors.read_text().count("stays without a network") == 1
        assert {box.resolve("docs.forge.test") for box in boxes}.isdisjoint([None, *addresses])
        for box in boxes:
            assert box.get(f"http://docs.forge.test/{box.name}").status == 200
        seen = {(record["principal"], record["path"]) for record in daemon.crossings(kind="http")}
        assert seen == {(box.name, f"/{box.name}") for box in boxes}
        assert len(daemon.records(kind="resume")) == len(boxes)


def test_a_sandbox_that_is_slow_to_resume_holds_up_no_other_and_can_be_cut(gatekeeper, serve, world):
    daemon = serve(CONFIG)
    slow, quick = daemon.sandbox("--principal", "slow"), daemon.sandbox()
    [name] = [record["sandbox"] for record in daemon.records(kind="start", principal="slow")]
    kill_all(daemon)
    usual, gatekeeper.program = gatekeeper.program, [sys.executable, "-c", PATIENT]
    with (
        slow.socket(kind=socket.SOCK_DGRAM) as squatter,
        (errors := gatekeeper.folder / "next.stderr").open("w") as file,
    ):
        squatter.bind(("0.0.0.0", 53))
        process = gatekeeper.start("serve", "-c", gatekeeper.config(CONFIG), stderr=file)
        gatekeeper.program = usual
        eventually(lambda: quick.curl("https://docs.forge.test/").status == 0, 60)
        eventually(lambda: "has 1 to go" in gatekeeper("status").stdout)
        assert name in gatekeeper("ps").stdout
        assert gatekeeper("cut", name).returncode == 0
        process.send_signal(signal.SIGHUP)
    eventually(lambda: "gatekeeper: ready" in errors.read_text() and "reloaded: policy" in errors.read_text())
    assert gatekeeper("status").returncode == 0
    assert slow.curl("https://docs.forge.test/slow").status != 0
    assert [seen.target for seen in world.forge.requests] == ["/"]
    assert gatekeeper("cut", "--undo", name).returncode == 0
    assert slow.get("https://docs.forge.test/slow").status == 200


def test_grants_survive_rotation_and_an_old_key_is_dropped(serve, world):
    daemon = serve(CONFIG)
    key = daemon.state / "keys/grant.key"
    boxes = [daemon.sandbox(), daemon.sandbox("-c", daemon.config(CONFIG))]
    first = key.read_text()
    asked = [[held(box.get(f"{URL}/{number}")) for number in range(2)] for box in boxes]
    for approval in (*asked[0], *asked[1]):
        daemon.approve(approval)
    old = [page(boxes[0], approval).json["grant"] for approval in asked[0]]

    assert daemon.command("approvals", "rotate-key").returncode == 0
    assert key.read_text().splitlines()[1:] == first.splitlines()
    assert page(boxes[0], asked[0][0]).json["grant"] != old[0]
    assert boxes[0].get(f"{URL}/0", {"Gatekeeper-Grant": old[0]}).status == 200
    assert boxes[1].get(f"{URL}/0").status == 200
    assert daemon.violations() == []

    assert daemon.command("approvals", "rotate-key").returncode == 0
    assert first not in key.read_text()
    assert key.stat().st_mode & 0o777 == 0o600
    assert boxes[0].get(f"{URL}/1", {"Gatekeeper-Grant": old[1]}).status == 403
    assert [box.get(f"{URL}/1").status for box in boxes] == [200, 200]
    assert len(world.forge.requests) == 4


def test_the_key_can_be_rotated_while_no_daemon_runs(gatekeeper, serve):
    assert "nothing has run" in gatekeeper("approvals", "rotate-key").stderr
    daemon = serve(CONFIG)
    box = daemon.sandbox()
    daemon.approve(held(box.get(URL)))
    for _ in range(2):
        daemon.stop()
        assert gatekeeper("approvals", "rotate-key").returncode == 0
        daemon = serve(CONFIG)
    assert box.get(URL).status == 200
