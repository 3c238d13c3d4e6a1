"""What the `kubernetes` preset carries to a kubelet and back: logs, exec and port-forward."""

import shutil

import pytest

from tests.kubernetes.harness import pods
from tests.kubernetes.harness.api_server import CLIENTS
from tests.kubernetes.harness.pods import UNGUARDED, until

TRANSPORTS = {"websocket": "true", "spdy/3.1": "false"}


@pytest.fixture
def run(gatekeeper, cluster, tmp_path):
    kubeconfig = shutil.copy(cluster.environment["KUBECONFIG"], tmp_path)  # no owner can be told through /proc

    def start(parameters):
        use = f"kubernetes:namespaces={UNGUARDED},{parameters}"
        return gatekeeper.sandbox("--preset", use, *CLIENTS, env={"KUBECONFIG": kubeconfig})

    return start


def test_logs_exec_and_port_forward(run, cluster, gatekeeper):
    pod = cluster.pod("web", UNGUARDED, **pods.WEB_SERVER)
    reader, box = run(""), run("exec=allow,port_forward=allow")
    reader.sh("kubectl logs -f web >/tmp/log 2>&1 &")
    for word in ("first", "second"):
        pod.sh(f"echo {word} >/proc/1/fd/1", check=True)
        until(lambda word=word: word in reader.sh("cat /tmp/log").stdout)

    for port, (upgrade, switch) in enumerate(TRANSPORTS.items(), 8001):
        kubectl = f"KUBECTL_REMOTE_COMMAND_WEBSOCKETS={switch} KUBECTL_PORT_FORWARD_WEBSOCKETS={switch} kubectl"
        for command in ("exec web -- touch /tmp/refused", "port-forward web :8080"):
            assert "preset allows that with its parameter" in reader.sh(f"{kubectl} {command}").stderr

        before = len(gatekeeper.crossings())
        copied = f"head -c 3000000 /dev/urandom >/tmp/in; {kubectl} exec -i web -- cat </tmp/in | cmp - /tmp/in"
        assert (done := box.sh(copied)).status == 0, done
        assert box.sh(f"{kubectl} exec web -- sh -c 'exit 7'").status == 7
        # The scrubber must not hold back the end of a prompt, though that could begin the token.
        box.sh(f"{kubectl} exec web -- sh -c 'printf \"$0\"; sleep 600' {token_of(cluster)[:4]} >/tmp/prompt &")
        until(lambda: box.sh("cat /tmp/prompt").stdout == token_of(cluster)[:4])
        pod.sh(f"echo {token_of(cluster)} >/tmp/token", check=True)
        assert set(box.sh(f"{kubectl} exec web -- cat /tmp/token").stdout) == set("*\n")
        box.sh(f"{kubectl} port-forward web {port}:8080 >/dev/null 2>&1 &")
        until(lambda port=port: box.curl(f"http://127.0.0.1:{port}/").status == 0)
        streams = [each for each in gatekeeper.crossings()[before:] if "subresource" in each.get("kubernetes", ())]
        assert {each["method"] for each in streams} == {"GET" if upgrade == "websocket" else "POST"}
    assert pod.sh("ls /tmp/refused").returncode != 0


def token_of(cluster):
    return cluster.kubectl("config", "view", "--raw", "--output=jsonpath={.users[0].user.token}").stdout
