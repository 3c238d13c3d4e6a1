"""What is read of a pod: from its object, from its processes, and by the rule tools."""

import json

import msgspec
import pytest

from gatekeeper.kubernetes.node.processes import container_in
from gatekeeper.kubernetes.node.sandboxes import search_list
from gatekeeper.kubernetes.pods import PodObject, inbound_ports, why_unguardable

UID, ID = "0b1c2d3e-4f50-4162-8374-95a6b7c8d9e0", "ab" * 32
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"


def test_inbound_ports_are_those_declared_and_those_that_the_kubelet_calls():
    main = {
        "ports": [{"containerPort": 80, "name": "web"}, {"containerPort": 53, "protocol": "UDP"}],
        "livenessProbe": {"httpGet": {"port": "web"}},
        "readinessProbe": {"tcpSocket": {"port": 81}},
        "startupProbe": {"grpc": {"port": 82, "service": None}},
        "lifecycle": {"preStop": {"httpGet": {"port": 83}}, "postStart": {"exec": {"command": ["true"]}}},
    }
    sidecar = {"ports": [{"containerPort": 84}], "livenessProbe": {"httpGet": {"port": 85, "host": "other.test"}}}
    pod = msgspec.convert({"metadata": {}, "spec": {"containers": [main], "initContainers": [sidecar]}}, PodObject)
    assert inbound_ports(pod) == (80, 81, 82, 83, 84)


@pytest.mark.parametrize("kind", ["containers", "initContainers", "ephemeralContainers"])
@pytest.mark.parametrize(
    ("security", "expected"),
    [
        ({"privileged": True}, "privileged"),
        *(({"capabilities": {"add": ["KILL", name]}}, "capability") for name in ("ALL", "cap_net_admin", "SYS_ADMIN")),
        ({"privileged": False, "capabilities": {"add": ["NET_RAW"], "drop": ["ALL"]}}, None),
    ],
)
def test_what_gets_round_a_gateway_is_named(kind, security, expected):
    found = why_unguardable(
        msgspec.convert({"metadata": {}, "spec": {kind: [{}, {"securityContext": security}]}}, PodObject)
    )
    assert found is None if expected is None else expected in found


@pytest.mark.parametrize(
    "cgroups",
    [
        f"5:memory:/kubepods/besteffort/pod{UID}/{ID}\n0::/\n",
        f"0::/../../../{SLICE}/cri-containerd-{ID}.scope\n",
        f"0::/kubepods.slice/{SLICE}/crio-{ID}.scope/container\n",
        f"0::/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}\n",
        f"0::/kubepods/pod{UID}/{ID}/pod{UID[::-1]}/{'cd' * 32}\n",
    ],
)
def test_a_cgroup_names_its_pod_and_container(cgroups):
    assert container_in(cgroups) == (UID, ID)
    assert container_in(cgroups.replace("pod", "job")) is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("search own.svc.k.test svc.k.test Corp.Example.", ("agents.svc.k.test", "svc.k.test", "corp.example")),
        ("search own.example .", ("own.example",)),
        ("# search own.svc.k.test", ()),
    ],
)
def test_a_pods_search_list_follows_from_the_daemons_own(line, expected):
    assert search_list(f"nameserver 10.96.0.10\n{line}\noptions ndots:5\n", "own", "agents") == expected


def test_the_rule_tools_take_a_pod(gatekeeper):
    when = 'sandbox.pod.namespace == "ci" && sandbox.pod.service_account == "builder" && sandbox.user == "root"'
    config = gatekeeper.config(f"rules: [{{name: ci, hosts: [a.test], when: '{when}'}}]\n")

    def explain(*flags):
        return gatekeeper("rules", "explain", "-c", config, "GET", "https://a.test/", "--json", *flags)

    for flags, decision in {("--pod=ci/one/builder",): "allow", ("--pod=ci/one",): "deny", (): "deny"}.items():
        assert json.loads(explain(*flags).stdout)["decision"] == decision
    assert "NAMESPACE/NAME" in explain("--pod=one").stderr

    (tests := config.with_suffix(".test.yaml")).write_text("""
        version: 1
        tests:
          - {request: GET https://a.test/, pod: {namespace: ci, name: a, service_account: builder}, expect: allow}
          - {request: GET https://a.test/, pod: {namespace: cd, name: a, service_account: builder}, expect: deny}
    """)
    gatekeeper("rules", "test", "-c", config, tests, check=True)
