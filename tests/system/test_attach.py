"""Namespaces that others made, and launchers who do not own the daemon."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.launch import Attached, Claims
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.foreign import attachment
from tests.lab.processes import waiting_in_namespace
from tests.lab.sandbox import Sandbox
from tests.lab.users import USER
from tests.lab.waiting import eventually

CONFIG = """
    rules:
      - {name: docs, hosts: [docs.forge.test], labels: {team: web}}
      - {name: deploys, hosts: [api.forge.test], action: ask}
"""
LAUNCHERS = f"""
    launchers:
      - {{group: {USER}, labels: {{team: [web], repo: ["acme/*"]}}, fixed_labels: {{tier: guest}}, max_sandboxes: 2}}
"""
FETCH = ["curl", "-sS", "--max-time", "20", "http://docs.forge.test/"]
# Leaves the daemon with the last copy of sockets whose close waits for unsent bytes, and does not let them be sent.
LINGER = """
import socket, struct, sys
from gatekeeper.ipc.messages.launch import Visit
from gatekeeper.ipc.wire import COMMAND_VERSION, Packet
from gatekeeper.linux.files import Descriptor
server, control = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
control.connect(sys.argv[1])
def lingering():
    sock = socket.create_connection(server.getsockname())
    sock.send(bytes(1 << 24), socket.MSG_DONTWAIT)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
    return Descriptor(sock.detach())
if sys.argv[2] == "refused":
    Packet.of("call", 1, Visit("none", 80, lingering(), lingering()), COMMAND_VERSION).send(control)
for _ in range(2 * (sys.argv[2] == "malformed")):  # the second is never read
    sent = lingering()
    socket.send_fds(control, [b"x"], [sent.fileno()])
    sent.close()
print(flush=True)
sys.stdin.read()
"""
CROWD = """
import pathlib, sys
from gatekeeper.ipc import client, wire
from gatekeeper.ipc.messages.commands import GetSandboxes, Listing
answered = 0
for each in [client.Client(pathlib.Path(sys.argv[1])) for _ in range(100)][::-1]:
    try:
        each.call(GetSandboxes(), Listing)
        answered += 1
    except wire.CallFailed as error:
        answered += "in no group" in str(error)
print(answered)
"""


@pytest.fixture
def namespace():
    """Makes processes that each wait in a network namespace of their own."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(waiting_in_namespace(*flags, **options))


def inside(where, *command):
    path = where if isinstance(where, os.PathLike) else f"/proc/{where.pid}/ns/net"
    return subprocess.run(["nsenter", f"--net={path}", *command], capture_output=True, text=True)


def running(daemon, **options):
    return json.loads(daemon.command("ps", "--json", **options).stdout)


def test_attach_by_process_then_detach(serve, world, namespace):
    daemon, process = serve(CONFIG), namespace()
    assert inside(process, *FETCH).returncode != 0
    sandbox = daemon.command(
        "attach", "--pid", process.pid, "--label", "team=web", "--principal", "pager"
    ).stdout.strip()
    assert inside(process, *FETCH).stdout == "hello from docs.forge.test\n"
    assert inside(process, "curl", f"http://{world.other.address}/").returncode == 7
    [row] = running(daemon)
    assert (row["id"], row["principal"], row["labels"], row["pid"], row["command"]) == (
        sandbox,
        "pager",
        {"team": "web"},
        process.pid,
        "cat",
    )
    assert "attached already" in daemon.command("attach", "--pid", process.pid).stderr

    assert daemon.command("detach", sandbox[:8]).returncode == 0
    assert (inside(process, *FETCH).returncode != 0, running(daemon), len(world.forge.requests)) == (True, [], 1)
    assert daemon.command("attach", "--pid", process.pid, "--label", "team=web").returncode == 0
    assert (inside(process, *FETCH).returncode, world.other.connections) == (0, [])


def test_a_client_that_asks_only_for_configured_families_finds_an_address(serve, namespace):
    """`getent ahostsv4` sets AI_ADDRCONFIG."""
    daemon, process = serve(CONFIG), namespace()
    daemon.command("attach", "--pid", process.pid, "--label", "team=web", check=True)
    box = daemon.sandbox("--label", "team=web")
    for words, found in {
        "ahostsv4 docs.forge.test": ["28.198.0.1"],
        "ahosts docs.forge.test": ["28.198.0.1"],
        "ahostsv4 localhost": ["127.0.0.1"],
        "ahosts ::1": ["::1"],
        "ahostsv4 other.test": [],
    }.items():
        for done in (inside(process, "getent", *words.split()), box.sh(f"getent {words}")):
            assert done.stdout.split()[:1] == found, words


def test_a_namespace_with_ipv6_switched_off_is_attached(serve, namespace):
    daemon, process = serve(CONFIG), namespace()
    inside(process, "sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6").check_returncode()
    daemon.command("attach", "--pid", process.pid, "--label", "team=web", check=True)
    assert inside(process, *FETCH).stdout == "hello from docs.forge.test\n"


def test_a_sandbox_lasts_while_any_process_is_in_it(serve, namespace):
    daemon, first = serve(CONFIG), namespace()
    daemon.command("attach", "--pid", first.pid, "--label", "team=web")
    words = ["nsenter", f"--net=/proc/{first.pid}/ns/net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        second.stdout.readline()
        first.communicate()
        eventually(lambda: running(daemon)[0]["pid"] == second.pid)
        daemon.stop()
        daemon = serve(CONFIG)
        assert inside(second, *FETCH).returncode == 0
    eventually(lambda: daemon.records(kind="end"))
    assert running(daemon) == []


def test_a_named_namespace_lasts_while_it_has_its_name(serve, tmp_path):
    daemon, path = serve(CONFIG), tmp_path / "netns"
    path.touch()
    subprocess.run(["unshare", f"--net={path}", "true"], check=True)
    try:
        attached = json.loads(daemon.command("attach", "--netns", path, "--label", "team=web", "--json").stdout)
        daemon.stop()
        daemon = serve(CONFIG)
        assert inside(path, *FETCH).returncode == 0
        secure = inside(path, "curl", "-s", "--cacert", attached["trust_bundle"], "https://api.forge.test/")
        assert json.loads(secure.stdout)["decision"] == "ask"
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
    assert eventually(lambda: daemon.records(kind="end"))[0]["sandbox"] == attached["id"]


def test_the_published_bundle_serves_an_attached_sandbox_after_the_ca_is_rotated(serve, namespace):
    daemon, process = serve(CONFIG), namespace()
    attached = json.loads(daemon.command("attach", "--pid", process.pid, "--json").stdout)
    bundle, old = Path(attached["trust_bundle"]), (daemon.state / "ca.crt").read_text()
    secure = "curl", "-s", "--cacert", bundle, "https://api.forge.test/"
    assert daemon.command("ca", "rotate").returncode == 0
    assert inside(process, *secure).returncode == 0
    daemon.stop()
    daemon = serve(CONFIG)
    assert inside(process, *secure).returncode == 0
    assert (daemon.command("detach", attached["id"]).returncode, daemon.command("reload").returncode) == (0, 0)
    assert old not in bundle.read_text()


def test_what_could_not_be_guarded_is_refused_with_the_reason(serve, namespace, tmp_path):
    daemon, linked = serve(CONFIG), namespace()
    assert inside(linked, "ip", "link", "add", "out", "type", "veth", "peer", "name", "in").returncode == 0
    for flags, cause in [
        (["--pid", os.getpid()], "the host's own network namespace"),
        (["--pid", linked.pid], "an interface other than loopback: in, out"),
        (["--netns", f"/proc/{linked.pid}/ns/mnt"], "not a network namespace"),
        (["--netns", tmp_path], "not a network namespace"),
        (["--netns", tmp_path / "none"], "No such file"),
        (["--pid", 2**22], "No such process"),
    ]:
        done = daemon.command("attach", *flags)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert (daemon.command("attach").returncode, running(daemon), daemon.records()) == (2, [], [])
    assert inside(linked, "nft", "list", "ruleset").stdout == ""


@pytest.mark.parametrize(("field", "cause"), [("namespace", "not a network namespace"), ("process", "not a process")])
def test_a_descriptor_of_another_sort_never_reaches_the_supervisor(serve, namespace, field, cause):
    """Closing one can block: a socket's, with SO_LINGER."""
    daemon, request = serve(CONFIG), attachment(Claims(None, {}), pid=namespace().pid)
    with Client(daemon.state / "control.sock") as client:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(CallFailed, match=cause):
                client.call(replace(request, **{field: Descriptor(socket.socket().detach())}), Attached)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert client.call(request, Attached).sandbox == running(daemon)[0]["id"]


def test_an_interface_added_later_is_no_way_out(serve, namespace):
    daemon, process = serve(CONFIG), namespace()
    daemon.command("attach", "--pid", process.pid)
    script = (
        "ip link add out type veth peer name in; ip addr add 10.9.0.1/24 dev out; ip link set out up; ip link set in up"
    )
    assert inside(process, "sh", "-ec", f"{script}; ip neigh add 10.9.0.2 lladdr 2:0:0:0:0:1 dev out").returncode == 0
    inside(process, "dig", "+tries=1", "+time=1", "@10.9.0.2", "data.paste.example")
    [link] = json.loads(inside(process, "ip", "-j", "-s", "link", "show", "out").stdout)
    assert (link["stats64"]["tx"]["packets"], eventually(lambda: daemon.violations(host="10.9.0.2"))[0]["port"]) == (
        0,
        53,
    )


class TestLaunchers:
    @pytest.fixture
    def daemon(self, serve, as_user, tmp_path):
        daemon = serve(CONFIG + LAUNCHERS)

        def launch(*flags):
            errors = tmp_path / "launcher.stderr"
            with errors.open("a") as file:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
                return Sandbox(daemon.start("run", *flags, "--", "sh", preexec_fn=as_user, **pipes), errors)

        daemon.launch = launch
        daemon.theirs = lambda *words: daemon.command(*words, preexec_fn=as_user)
        return daemon

    def test_they_claim_only_what_they_may(self, daemon):
        for flag in (
            "--label=team=infra",
            "--label=repo=other/x",
            "--label=tier=gold",
            "--label=new=x",
            "--principal=root",
        ):
            done = daemon.theirs("run", flag, "--", "echo", "ran")
            assert (done.returncode, done.stdout, "may not claim" in done.stderr) == (125, "", True), done.stderr
        assert daemon.launch("--label=team=web", "--label=repo=acme/x").get("https://docs.forge.test/").status == 200
        [crossing] = daemon.crossings()
        assert (crossing["user"], crossing["labels"]) == (str(USER), {"team": "web", "repo": "acme/x", "tier": "guest"})
        daemon.launch()
        assert "the most sandboxes allowed: 2" in daemon.theirs("run", "--", "true").stderr

    def test_they_see_and_manage_only_their_own(self, daemon, as_user):
        own, other = daemon.launch(), daemon.sandbox()
        approval, _ = (box.get("https://api.forge.test/").json["approval"]["id"] for box in (own, other))
        theirs, roots = (row["id"] for row in running(daemon))
        assert [row["id"] for row in running(daemon, preexec_fn=as_user)] == [theirs]
        assert [row["id"] for row in json.loads(daemon.theirs("approvals", "list", "--json").stdout)] == [approval]
        for words in (
            ["cut", roots],
            ["detach", roots],
            ["reload"],
            ["approvals", "approve", approval],
            ["log"],
            ["ca", "rotate"],
        ):
            assert daemon.theirs(*words).returncode == 1, words
        for message in (
            f"Decide(Decision('{approval}', True))",
            f"Detach('{roots}')",
            f"ReadRecords('{roots}')",
            "ReloadKeys()",
        ):
            modules = ("client", "messages.commands", "messages.launch")
            imports = "from pathlib import *" + "".join(f"; from gatekeeper.ipc.{name} import *" for name in modules)
            script = f"{imports}; Client(Path('{daemon.state}/control.sock')).call({message}, Message)"
            done = subprocess.run([sys.executable, "-c", script], preexec_fn=as_user, capture_output=True, text=True)
            assert "only the daemon's owner" in done.stderr or "has no sandbox" in done.stderr, done.stderr
        assert [row["state"] for row in daemon.approvals()] == ["pending", "pending"]
        assert (daemon.theirs("cut", theirs).returncode, daemon.theirs("cut", theirs, "--undo").returncode) == (0, 1)
        assert (daemon.theirs("detach", theirs).returncode, [row["id"] for row in running(daemon)]) == (0, [roots])

    def test_they_attach_only_namespaces_of_their_own(self, daemon, namespace, as_user):
        with Path(f"/proc/{namespace().pid}/ns/net").open() as roots:  # anyone can open one under /run/netns too
            flags = "--netns", f"/proc/self/fd/{roots.fileno()}"
            done = daemon.command("attach", *flags, preexec_fn=as_user, pass_fds=[roots.fileno()])
        assert "not in a user namespace of the caller's" in done.stderr
        process = namespace("--user", preexec_fn=as_user)
        assert daemon.theirs("attach", "--pid", process.pid, "--label=team=web").returncode == 0
        assert inside(process, *FETCH).returncode == 0

    @pytest.mark.parametrize(("group", "admitted"), [(str(USER), 100), ("agents", 64)])
    def test_only_launchers_can_hold_many_connections(self, daemon, as_user, group, admitted):
        daemon.reload(CONFIG + LAUNCHERS.replace(str(USER), group))
        done = subprocess.run(
            [sys.executable, "-c", CROWD, daemon.state / "control.sock"], preexec_fn=as_user, capture_output=True
        )
        assert int(done.stdout) == admitted, done.stderr

    @pytest.mark.parametrize("message", ["refused", "malformed"])
    def test_a_descriptor_that_blocks_holds_up_nobody_else(self, daemon, as_user, message):
        words = [sys.executable, "-c", LINGER, daemon.state / "control.sock", message]
        processes = json.loads(daemon.command("status", "--json").stdout)["processes"]
        [control] = [each["pid"] for each in processes if each["role"] == "control"]
        os.kill(control, signal.SIGSTOP)  # so that the sender has closed its own copies
        with subprocess.Popen(words, preexec_fn=as_user, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:
            is_sent = sender.stdout.readline()
            os.kill(control, signal.SIGCONT)
            assert (is_sent, daemon.command("run", "--label=team=web", "--", *FETCH).returncode) == (b"\n", 0)
            assert Path(f"/proc/{control}").exists()
        assert daemon.theirs("status").returncode == 0

    def test_others_are_told_why_not(self, daemon):
        assert daemon.theirs("status").returncode == 0
        daemon.reload(CONFIG + LAUNCHERS.replace(str(USER), "agents"))
        assert "in no group under the daemon's `launchers` (agents)" in daemon.theirs("run", "--", "true").stderr
        daemon.reload(CONFIG)
        assert "Permission denied" in daemon.theirs("run", "--", "true").stderr
