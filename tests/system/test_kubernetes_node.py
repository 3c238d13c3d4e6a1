"""`gatekeeper kubernetes node` and the plugin, with pods that a real primary plugin has wired."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.metrics import fetch, metrics
from tests.lab.node import PRIMARY, RESULT, Node, call_plugin
from tests.lab.pods import HOST
from tests.lab.users import USER
from tests.lab.waiting import eventually

POLICY = """
    credentials:
      api: {from: "file:../secrets/forge/token", hosts: [api.other.test]}
    rules:
      - {name: api, hosts: [api.other.test], credential: api}
      - {name: team, hosts: [team.other.test], labels: {team: infra}}
      - name: builder
        hosts: [build.other.test]
        when: sandbox.pod.namespace == "agents" && sandbox.pod.service_account == "builder"
      - {name: deploy, hosts: [deploy.other.test], action: ask}
"""
BAD_POLICY = "rules: [{hots: [new.other.test]}]\n"
CLAIM = """
import sys, pathlib
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.launch import Claims, Pod, Prepare, Provisions
claims = Claims(None, {}, pod=Pod(*sys.argv[2:]) if sys.argv[2:] else None)
Client(pathlib.Path(sys.argv[1])).call(Prepare(claims), Provisions)
"""
ENTRY = {"cniVersion": "1.1.0", "name": "pods", "type": "gatekeeper", "namespaces": ["agents"]}


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("cni") / "gatekeeper"
    subprocess.run([Path(__file__).parents[2] / "scripts/build-cni", path], check=True)
    return path


@pytest.fixture
def node(gatekeeper, plugin):
    """Not started yet."""
    with contextlib.closing(Node(gatekeeper, plugin)) as made:
        made.set_policy(POLICY)
        yield made


def works(pod) -> bool:
    return pod.get("https://api.other.test/").status == 200


def cannot_reach_the_node(pod) -> bool:
    with socket.create_server((HOST, 0)) as server, pod.socket() as client:
        client.settimeout(0.5)
        client.connect_ex(server.getsockname())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    return True


def test_a_pod_is_guarded_from_add_to_del(node, world):
    container = {"ports": [{"containerPort": 8080}], "livenessProbe": {"httpGet": {"port": 8081}}}
    pod = node.start().pod("one", containers=[container])
    assert works(pod) and world.other.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert cannot_reach_the_node(pod)
    assert [node.reaches(pod, port) for port in (8080, 8081, 8082)] == [True, True, False]
    assert node.cni("ADD", pod) == (0, RESULT) and len(node.sandboxes()) == 1
    assert node.cni("CHECK", pod) == (0, None)

    for _ in range(2):
        assert node.cni("DEL", pod, namespaces=[]) == (0, None)  # also once its namespace is no longer listed
    assert (node.sandboxes(), node.pins()) == ([], [])
    assert node.cni("CHECK", pod)[1]["code"] == 100


def test_rules_records_and_approvals_know_the_pod_as_the_api_server_does(node, gatekeeper, world):
    labels = {"team": "infra", "empty": "", "x" * 200 + "/long": "y"} | {f"more{n}": "z" for n in range(40)}
    builder, other = node.start().pod("one", labels=labels, serviceAccountName="builder"), node.pod("two")
    node.objects["two"]["metadata"]["labels"] = {"team": "infra"}  # too late
    assert builder.get("https://team.other.test/").status == builder.get("https://build.other.test/").status == 200
    assert other.resolve("team.other.test") is None
    assert other.resolve("build.other.test") is None or other.get("https://build.other.test/").status == 403
    assert len(world.other.requests) == 2

    pod = {"namespace": "agents", "name": "one", "service_account": "builder"}
    who = {"node": "node-1", "pod": pod, "labels": labels, "principal": "system:serviceaccount:agents:builder"}
    assert gatekeeper.crossings(kind="http", rule="builder", **who) and gatekeeper.records(kind="start", **who)
    assert node.sandboxes()[0]["pod"] == pod and "pod agents/one" in gatekeeper("ps").stdout
    for wanted, names in {"agents/one": {"one"}, "agents": {"one", "two"}, "one": set()}.items():
        lines = gatekeeper("log", "--json", "--pod", wanted).stdout.splitlines()
        assert {record["pod"]["name"] for record in map(json.loads, lines) if "pod" in record} == names

    assert builder.get("https://deploy.other.test/").status != 200
    (approval,) = gatekeeper.approvals()
    assert approval["pod"] == pod and "agents/one" in gatekeeper("approvals", "show", approval["id"]).stdout
    gatekeeper.approve(approval["id"])
    assert builder.get("https://deploy.other.test/").status == 200


def test_a_launcher_cannot_claim_to_be_a_pod(serve, as_user):
    daemon = serve(f"launchers: [{{group: {USER}}}]\n")

    def prepare(pod):
        words = [sys.executable, "-c", CLAIM, daemon.state / "control.sock", *pod]
        return subprocess.run(words, preexec_fn=as_user, capture_output=True, text=True)

    assert prepare([]).returncode == 0
    assert "only the daemon's owner may say that a sandbox is a pod" in prepare(["agents", "one"]).stderr


def test_a_pod_that_the_api_server_does_not_vouch_for_does_not_start(node):
    node.start()
    replaced, elsewhere, unasked = node.wire("one"), node.wire("two", nodeName="node-2"), node.wire("three")
    node.declare("one")
    for pod in (replaced, elsewhere):
        status, error = node.cni("ADD", pod)
        assert status == 1 and "another pod, or on another node" in error["msg"]
    (node.folder / "account/token").write_text("expired")
    assert "Unauthorized" in node.cni("ADD", unasked)[1]["msg"]
    assert (node.sandboxes(), node.pins()) == ([], [])
    (node.folder / "account/token").write_text("the-account")
    assert node.cni("ADD", unasked) == (0, RESULT)


def test_a_pod_that_could_get_round_its_gateway_does_not_start(node):
    containers = [{"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}]
    status, error = node.start().cni("ADD", node.wire("one", containers=containers))
    assert status == 1 and "NET_ADMIN" in error["msg"] and node.pins() == []
    assert works(node.pod("two", containers=containers, hostUsers=False))


def test_a_daemon_that_a_restart_would_not_mend_is_unhealthy_and_stays_alive(node, gatekeeper):
    node.start()
    (gatekeeper.state / "keys/records.key").write_text("another key\n")
    eventually(lambda: fetch("/healthz")[0] == 503, 60)
    assert node.probe("/livez") == 200


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_while_the_daemon_is_away_guarded_pods_wait_and_others_start(node, number):
    running, ending = node.start().pod("running"), node.pod("ending")
    node.process.send_signal(number)
    node.process.wait(60)
    eventually(lambda: node.probe("/livez") is None)
    waiting = node.wire("waiting")
    status, error = node.cni("ADD", waiting)
    assert (status, error["code"]) == (1, 11) and "waits until it can be guarded" in error["msg"]
    assert node.cni("ADD", node.wire("free", "default")) == (0, RESULT)
    assert node.cni("STATUS") == node.cni("CHECK", running) == node.cni("DEL", ending) == (0, None)
    assert len(node.pins()) == 1 and cannot_reach_the_node(running)

    node.start()
    assert node.cni("ADD", waiting) == (0, RESULT)
    assert works(running) and works(waiting) and len(node.sandboxes()) == 2


def test_gc_releases_only_what_the_runtime_no_longer_has(node):
    kept, _ = node.start().pod("kept"), node.pod("stale")
    assert node.cni("GC") == (0, None) and len(node.pins()) == 2
    valid = {"cni.dev/valid-attachments": [{"containerID": kept.container, "ifname": "eth0"}]}
    assert node.cni("GC", **valid) == (0, None)
    assert [box["pod"]["name"] for box in node.sandboxes()] == ["kept"] and len(node.pins()) == 1 and works(kept)


@pytest.mark.slow
def test_a_hundred_pods_at_once_leave_nothing_behind(node):
    def descriptors(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return len(os.listdir(f"/proc/{pid}/fd")) + sum(map(descriptors, children))  # noqa: PTH208

    def held():
        with contextlib.suppress(OSError):  # a child has just ended
            return descriptors(node.process.pid)

    node.set_policy(POLICY + "    daemon: {proxies: 1}\n")  # so that the first pod uses every worker
    first = node.start().pod("first")
    assert works(first) and node.cni("DEL", first) == (0, None)
    before, links = eventually(held), len(socket.if_nameindex())
    pods = [node.wire(f"pod-{number}") for number in range(100)]
    with ThreadPoolExecutor(100) as pool:
        assert list(pool.map(lambda pod: node.cni("ADD", pod), pods)) == [(0, RESULT)] * 100
        assert all(map(works, pods[::10]))
        assert list(pool.map(lambda pod: node.cni("DEL", pod), pods)) == [(0, None)] * 100
    assert (node.sandboxes(), node.pins()) == ([], [])
    eventually(lambda: len(socket.if_nameindex()) <= links)
    eventually(lambda: (now := held()) and now <= before, 60)


def test_a_pod_that_started_without_the_plugin_is_guarded_in_place(node):
    early, free = node.wire("early"), node.wire("free", "default")
    node.declare("on-the-node", hostNetwork=True)
    unfinished = node.wire("unfinished")
    del node.objects["unfinished"]["status"]
    for pod in (early, free, unfinished):
        node.show_process(pod)
    node.start()
    node.show_process(late := node.wire("late"))
    eventually(lambda: len(node.events("PodGuardedLate")) == 2, 60)
    assert {box["pod"]["name"] for box in node.sandboxes()} == {"early", "late"}
    assert works(early) and works(late) and cannot_reach_the_node(early) and node.reaches(free, 9)
    (event,) = eventually(lambda: node.events("PodNotGuarded"))
    assert "agents/on-the-node" in event["message"]
    assert node.cni("DEL", early) == (0, None) and len(node.pins()) == len(node.sandboxes()) == 1


@pytest.mark.slow
def test_pods_that_are_not_attached_show_in_the_status_and_the_metrics_until_they_go(node, gatekeeper):
    def report():
        return next(each.get("pods") for each in node.status()["processes"] if each["role"] == "control") or {}

    def counts():
        return metrics()["pods_unguarded",], metrics()["pods_waiting",]

    guard, privileged = [{"name": "gatekeeper-guard"}], [{"securityContext": {"privileged": True}}]
    node.declare("on-the-node", hostNetwork=True)
    node.declare("elsewhere", "default", hostNetwork=True)
    node.show_process(node.wire("held", initContainers=guard, containers=privileged))
    node.show_process(node.wire("late", initContainers=guard))
    for name, fields in {"running": {}, "waiting": {"initContainers": guard}}.items():
        node.show_process(pod := node.wire(name, **fields))
        pod.ip("link add extra type veth peer name other")
    refused = node.start().wire("refused", containers=[{"ports": [{"containerPort": 3128}]}])
    del node.objects["refused"]["status"]
    assert node.cni("ADD", refused)[0] == 1

    expected = {
        "on-the-node runs unguarded": "hostNetwork",
        "running runs unguarded": "takes one interface",
        "held waits": "a privileged container",
        "waiting waits": "takes one interface",
        "refused waits": "port 3128",
    }

    def is_reported():
        lines = report().get("causes", [])
        return all(any(f"/{pod}" in line and cause in line for line in lines) for pod, cause in expected.items())

    eventually(lambda: is_reported() and counts() == (2, 3), 60)
    assert "2 unguarded, 3 waiting" in gatekeeper("status").stdout
    assert [box["pod"]["name"] for box in node.sandboxes()] == ["late"] and node.probe("/readyz") == 200
    eventually(lambda: len(node.events("PodNotGuarded")) == 2, 60)

    node.objects["refused"]["status"] = {"phase": "Failed"}
    node.objects = {name: node.objects[name] for name in ("late", "refused")}
    eventually(lambda: counts() == (0, 0), 60)
    assert report()["causes"] == []


def test_the_plugin_is_added_when_the_primary_appears_and_put_back_when_it_rewrites(node):
    node.network_file.unlink()
    assert node.start().probe("/readyz") == 503
    for version in ("1.0.0", "1.1.0"):
        (draft := node.networks / "draft").write_text(json.dumps(PRIMARY | {"cniVersion": version}))
        draft.replace(node.network_file)
        eventually(node.entry)
        assert json.loads(node.network_file.read_text())["cniVersion"] == version
    assert node.probe("/readyz") == 200 and eventually(lambda: node.events("PluginRestored"))
    assert works(node.pod("one"))


def test_remove_waits_for_the_daemon_and_leaves_the_node_as_it_was(node, gatekeeper):
    pod = node.start().pod("one")
    second = gatekeeper(*node.arguments())
    assert second.returncode == 1 and "another gatekeeper" in second.stderr
    assert "nothing was removed" in gatekeeper("kubernetes", "remove", *node.places, check=True).stderr
    assert node.entry() and works(pod)

    copies = eventually(lambda: list(gatekeeper.state.glob("keys/ca-*.pem")))
    stopping = threading.Thread(target=node.stop)
    stopping.start()
    for _ in range(2):
        gatekeeper("kubernetes", "remove", "--wait=90", *node.places, check=True)
    stopping.join()
    assert json.loads(node.network_file.read_text()) == PRIMARY and node.pins() == []
    assert not any(path.exists() for path in (*copies, gatekeeper.state / "kubernetes/last-policy.json"))
    eventually(lambda: "eth0" not in pod.ip("link"))


def test_the_daemon_does_not_guard_its_own_namespace(node, gatekeeper):
    done = gatekeeper(*node.arguments(["agents", "gatekeeper"]))
    assert done.returncode == 2 and "daemon's own" in done.stderr and node.entry() is None


def test_a_new_policy_and_a_new_secret_take_effect(node, world):
    pod = node.start().pod("one")
    assert pod.resolve("new.other.test") is None
    node.set_policy(POLICY + "      - {name: new, hosts: [new.other.test]}\n")
    (event,) = eventually(lambda: node.events("PolicyLoaded"), 60)
    assert node.status()["policy"] in event["message"] and pod.get("https://new.other.test/").status == 200
    node.mount("secrets/forge", {"token": "the-second-token-0123456789"})
    eventually(lambda: works(pod) and "second" in world.other.requests[-1].headers["Authorization"])


def test_a_bad_policy_keeps_the_old_one_also_through_a_restart(node):
    pod, digest = node.start().pod("one"), node.status()["policy"]
    eventually((node.gatekeeper.state / "kubernetes/last-policy.json").exists)
    node.set_policy(BAD_POLICY)
    for refusals in (1, 2):
        events = eventually(lambda count=refusals: node.events("PolicyRefused")[count - 1 :], 60)
        assert "hots" in events[0]["message"] and events[0]["involvedObject"]["name"] == "daemon-1"
        assert "hots" in node.status()["reload_problem"] and metrics()["reload_failed",] == 1
        assert works(pod) and node.probe("/readyz") == 200
        if refusals == 1:
            node.stop()
            node.start()
    assert works(node.pod("two"))

    node.set_policy(POLICY)
    eventually(lambda: node.events("PolicyLoaded"), 60)
    assert (node.status()["policy"], node.status()["reload_problem"]) == (digest, None)


def test_a_daemon_that_starts_without_a_secret_refuses_only_what_needs_it(node, world):
    pod = node.start().pod("one", labels={"team": "infra"})
    eventually((node.gatekeeper.state / "kubernetes/last-policy.json").exists)
    node.stop()
    node.mount("secrets/forge", {"token": ""})
    node.start()
    assert "is empty" in eventually(lambda: node.events("PolicyRefused"), 60)[0]["message"]
    assert not works(pod) and not world.other.requests
    assert pod.get("https://team.other.test/").status == 200
    node.mount("secrets/forge", {"token": TOKEN})
    eventually(lambda: node.events("PolicyLoaded") and works(pod), 60)


def test_pods_wait_on_a_node_that_never_had_a_good_policy(node):
    node.set_policy(BAD_POLICY)
    pod = node.start().wire("one")
    assert "guarded pods wait" in eventually(lambda: node.events("PolicyRefused"), 60)[0]["message"]
    assert node.probe("/readyz") == 503 and "policy is refused" in node.cni("ADD", pod)[1]["msg"]
    node.set_policy(POLICY)
    eventually(lambda: node.probe("/readyz") == 200, 60)
    assert node.cni("ADD", pod) == (0, RESULT) and works(pod)


def test_a_running_pod_keeps_its_ca_when_the_secret_changes(node):
    old = node.start().pod("old")
    eventually(lambda: list(node.gatekeeper.state.glob("keys/ca-*.pem")))
    node.stop()
    node.set_ca()
    new = node.start().pod("new")
    assert old.trust_bundle != new.trust_bundle and works(old) and works(new)


@pytest.mark.parametrize("version", ["0.2.0", "0.4.0", "1.1.0", "9.0.0"])
@pytest.mark.parametrize("args", ["", "IgnoreUnknown=1;K8S_POD_NAMESPACE=agents-2;K8S_POD_NAME=agents"])
def test_other_pods_need_neither_a_daemon_nor_a_folder(plugin, version, args):
    result = RESULT | {"cniVersion": version}
    config = ENTRY | {"cniVersion": version, "prevResult": result, "socket": "/absent/a", "netnsDir": "/absent"}
    assert call_plugin(plugin, "ADD", config, ARGS=args, CONTAINERID="c") == (0, result)
    for command in ("CHECK", "DEL", "GC", "STATUS"):
        assert call_plugin(plugin, command, config, ARGS=args, CONTAINERID="c") == (0, None)


def test_the_plugin_gives_its_versions(plugin):
    status, answer = call_plugin(plugin, "VERSION", {"cniVersion": "0.4.0"})
    assert (status, answer["cniVersion"]) == (0, "0.4.0") and {"0.3.1", "1.1.0"} < set(answer["supportedVersions"])


@pytest.mark.parametrize(
    ("command", "config", "changes", "code"),
    [
        ("", ENTRY, {}, 4),
        ("START", ENTRY, {}, 4),
        ("ADD", "{", {}, 6),
        ("ADD", ENTRY | {"namespaces": "agents"}, {}, 6),
        ("ADD", ENTRY, {}, 7),
        ("ADD", ENTRY | {"prevResult": RESULT}, {"CONTAINERID": "../c"}, 4),
        ("ADD", ENTRY | {"prevResult": RESULT}, {"ARGS": "K8S_POD_NAMESPACE=agents"}, 4),
    ],
)
def test_a_bad_call_gets_the_specifications_code(plugin, command, config, changes, code):
    variables = {"CONTAINERID": "c", "NETNS": "/n", "IFNAME": "eth0", "ARGS": "K8S_POD_NAMESPACE=agents;K8S_POD_UID=u"}
    status, error = call_plugin(plugin, command, config, **variables | changes)
    assert (status, error["code"]) == (1, code) and error["msg"].startswith("gatekeeper: ")
