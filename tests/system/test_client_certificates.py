"""Credentials that the broker presents in the TLS handshake: `client_certificate`, and a kubeconfig's."""

import json
import os
import ssl
import tempfile
from pathlib import Path

import pytest

from gatekeeper.tools.lab.web import server_context
from tests.lab.client_certificates import PrivateCa, encoded, inline, kubeconfig
from tests.lab.waiting import eventually
from tests.lab.world import NAME_SERVER, SPARE
from tests.system.test_privileges import WORKERS, memory_holds

HOST = "raw.forge.test"
PODS = "/api/v1/namespaces/dev/pods"
CLUSTER_TOKEN = "cluster-token-5f1c0a9e7b2d"
RULES = f"""
    rules:
      - {{name: with, hosts: {HOST}, ports: [443, 7001], paths: /with, credential: robot}}
      - {{name: without, hosts: {HOST}, paths: /without}}
"""
NOTHING_OPENED = f"upstream: {{nameservers: [{NAME_SERVER}]}}\n"


@pytest.fixture
def ca():
    return PrivateCa()


def listen(world, ca, tls=None, port=443, mode=ssl.CERT_OPTIONAL):
    """Gives what arrives: each request's head, the user that its connection proved, and that connection."""
    tls, arrived = tls or world.server_context(), []
    tls.verify_mode = mode
    tls.load_verify_locations(cadata=ca.pem.decode())

    def converse(connection):
        subject = dict(part[0] for part in (connection.getpeercert() or {}).get("subject", ()))
        while head := connection.recv(65536):
            arrived.append((head.decode(), subject.get("commonName"), connection))
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(head), head))

    world.tcp_server(converse, port, tls=tls)
    return arrived


def robot(tmp_path, pair, more=""):
    (tmp_path / "new.pem").write_bytes(pair.key + pair.certificate)
    (tmp_path / "new.pem").replace(tmp_path / "robot.pem")
    return (
        f"""
    credentials:
      robot: {{type: client_certificate, from: "file:{tmp_path}/robot.pem", hosts: {HOST}, ports: [443, 7001]{more}}}
    """.rstrip(" ")
        + RULES.lstrip("\n")
    )


@pytest.mark.exec("serve", "run")
def test_a_certificate_goes_only_with_its_rule_and_is_renewed(serve, world, ca, tmp_path):
    arrived, first = listen(world, ca), ca.client("first")
    daemon = serve(robot(tmp_path, first))
    box = daemon.sandbox()
    for path in ("with", "without") * 3:
        assert box.get(f"https://{HOST}/{path}").status == 200
    assert [user for _, user, _ in arrived] == ["first", None] * 3
    assert len({connection for _, _, connection in arrived}) == 2
    assert [each.get("credential") for each in daemon.crossings(kind="http")] == ["robot", None] * 3

    pids = daemon.pids()
    assert [role for role in WORKERS if memory_holds(pids[role], first.key_line)] == ["broker"]
    assert not memory_holds(box.pid, first.key_line)

    robot(tmp_path, ca.client("second"))
    eventually(lambda: box.get(f"https://{HOST}/with").status == 200 and arrived[-1][1] == "second")
    robot(tmp_path, ca.client("old", days=-1))
    eventually(lambda: box.get(f"https://{HOST}/with").status == 502)
    assert "holds a certificate that expired" in box.get(f"https://{HOST}/with").json["reason"]
    assert "old" not in {user for _, user, _ in arrived}


def test_a_credentials_ca_is_trusted_for_its_requests_alone(serve, world, ca, tmp_path):
    arrived = listen(world, ca, server_context(ca.authority, [HOST]))
    usual = listen(world, ca, port=7001)
    (tmp_path / "ca.pem").write_bytes(ca.pem)
    box = serve(robot(tmp_path, ca.client("robot"), f', ca: "file:{tmp_path}/ca.pem"')).sandbox()
    assert box.get(f"https://{HOST}/with").status == 200
    for url in (f"https://{HOST}/without", f"https://{HOST}:7001/with"):
        assert "certificate was not accepted" in box.get(url).json["reason"]
    assert (len(arrived), usual) == (1, [])


def test_a_certificate_that_the_server_refuses_is_named(serve, world, ca, tmp_path):
    arrived = listen(world, ca, mode=ssl.CERT_REQUIRED)
    box = serve(robot(tmp_path, PrivateCa().client("stranger"))).sandbox()
    reply = box.get(f"https://{HOST}/with")
    assert (reply.status, arrived) == (502, [])
    assert "was given the credential's client certificate" in reply.json["reason"]


def test_a_key_in_a_file_of_its_own_must_be_the_certificates(gatekeeper, world, ca, tmp_path):
    arrived, pair = listen(world, ca), ca.client("robot")
    config = gatekeeper.config(robot(tmp_path, pair, f', certificate: "file:{tmp_path}/robot.crt"'))
    (tmp_path / "robot.pem").write_bytes(pair.key)

    def run(certificate):
        (tmp_path / "robot.crt").write_bytes(certificate)
        return gatekeeper("run", "-c", config, "--", "curl", "-sS", f"https://{HOST}/with")

    assert "holds a key that is not its certificate's" in run(ca.client("other").certificate).stderr
    assert run(pair.certificate.replace(b"\n", b"\r\n")).returncode == 0
    assert [user for _, user, _ in arrived] == ["robot"]


def preset(path):
    return f"presets: [{{use: kubernetes, with: {{kubeconfig: {path}}}}}]\n{NOTHING_OPENED}"


@pytest.mark.exec("serve", "run")
def test_a_clusters_key_token_ca_and_address_stay_with_that_cluster(serve, world, ca, tmp_path):
    pair, tls = ca.client("agent"), server_context(ca.authority, ["inner.test", HOST])
    arrived, beside = listen(world, ca, tls, 6443), listen(world, ca, tls, 7001)
    user = {**inline(pair), "token": CLUSTER_TOKEN, "as": "reader"}
    server = f"https://{SPARE}:6443/k8s/clusters/c-1"
    path = kubeconfig(tmp_path / "config", server, ca.pem, user, cluster={"tls-server-name": "inner.test"})
    others = f"""rules:
      - {{name: closed, hosts: {SPARE}, ports: 7002}}
      - {{name: opened, hosts: {HOST}, ports: 7001, private: {SPARE}}}"""
    daemon = serve(preset(path) + others)
    box = daemon.sandbox()
    given = box.sh("cat $KUBECONFIG").stdout
    assert json.loads(given)["clusters"][0]["cluster"]["server"] == f"https://{SPARE}:6443"
    assert not any(secret in given for secret in (CLUSTER_TOKEN, encoded(pair.key)[:80]))

    reply = box.get(f"https://{SPARE}:6443{PODS}", {"Authorization": "Bearer its-own"})
    [(head, name, _)] = arrived
    assert (reply.status, name, head.split()[1]) == (200, "agent", f"/k8s/clusters/c-1{PODS}")
    assert {f"Authorization: Bearer {CLUSTER_TOKEN}", "Impersonate-User: reader"} <= set(head.splitlines())
    assert "its-own" not in head
    assert CLUSTER_TOKEN.encode() not in reply.body  # the server echoes the head

    assert "private or special address" in box.get(f"https://{SPARE}:7002/").json["reason"]
    assert "certificate was not accepted" in box.get(f"https://{HOST}:7001/").json["reason"]
    assert beside == []

    pids = daemon.pids()
    # Not the supervisor, which parses the kubeconfig at its start, and may have pieces of it in freed memory.
    for secret in (pair.key_line, encoded(pair.key)[44:120].encode(), CLUSTER_TOKEN.encode()):
        assert [role for role in WORKERS if memory_holds(pids[role], secret)] == ["broker"]


def test_a_plugin_runs_as_whoever_can_change_the_kubeconfig_and_again_when_its_token_expires(serve, world, ca):
    arrived = listen(world, ca, server_context(ca.authority, [HOST]), 6443)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        status = '{"status": {"token": "%s", "expirationTimestamp": "2000-01-01T00:00:00Z"}}'
        (folder / "plugin").write_text(
            f"""#!/bin/sh
            echo "$(id -u) $1 $GREETING ${{FORGE_TOKEN:-}} $KUBERNETES_EXEC_INFO" >> {folder}/calls
            [ ! -e {folder}/broken ] && printf '{status}' "token-number-$(wc -l < {folder}/calls)"
            """
        )
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": ["an argument"]}
        plugin |= {"env": [{"name": "GREETING", "value": "hello"}], "provideClusterInfo": True}
        path = kubeconfig(folder / "config", f"https://{HOST}:6443", ca.pem, {"exec": plugin})
        (folder / "plugin").chmod(0o755)
        path.chmod(0o644)
        os.chown(folder, 65534, 65534)  # the file is root's, but this user could swap it for another
        box = serve(preset(path).replace("}}]", f"}}, private: {SPARE}}}]")).sandbox()
        url = f"https://{HOST}:6443{PODS}"
        assert box.get(url).status == 200
        assert "Bearer token-number-1\r\n" in arrived[0][0]
        eventually(lambda: box.get(url).status == 200 and "token-number-1\r" not in arrived[-1][0])
        before, _, request = (folder / "calls").read_text().splitlines()[0].partition("  ")
        assert before == "65534 an argument hello"
        assert json.loads(request)["spec"]["cluster"]["server"] == f"https://{HOST}:6443"

        (folder / "broken").touch()
        eventually(lambda: box.get(url).status == 502)
        failure = box.get(url).json
        assert (failure["kind"], "its exec plugin failed with status 1" in failure["message"]) == ("Status", True)


def test_a_kubeconfig_and_its_key_are_hidden_and_never_go_to_a_new_server(gatekeeper, world, ca, tmp_path):
    arrived, pair = listen(world, ca, server_context(ca.authority, [SPARE]), 6443), ca.client("agent")
    (folder := tmp_path / "minikube").mkdir()
    (folder / "client.crt").write_bytes(pair.certificate)
    (folder / "client.key").write_bytes(pair.key)
    user = {"client-certificate": "client.crt", "client-key": "client.key"}
    path = kubeconfig(folder / "config", f"https://{SPARE}:6443", ca.pem, user)
    box = gatekeeper.sandbox("--preset", "kubernetes", f"--ro={folder}:/given", env={"KUBECONFIG": f"/none:{path}"})
    assert box.sh("cat /given/*").stdout == pair.certificate.decode()
    assert box.get(f"https://{SPARE}:6443{PODS}").status == 200
    assert [user for _, user, _ in arrived] == ["agent"]

    daemon = gatekeeper.serve(preset(path))
    kubeconfig(path, "https://other.test", ca.pem, {"token": CLUSTER_TOKEN})
    reply = daemon.sandbox().get(f"https://{SPARE}:6443{PODS}")
    assert (reply.status, "is for https://other.test" in reply.json["message"], len(arrived)) == (502, True, 1)


def test_a_plugin_that_a_sandbox_could_change_is_never_run(gatekeeper, ca, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / ".env").write_text("KEY=a-value-to-search-for-secrets\n")  # which makes `run` fetch them
    (tmp_path / "bin").mkdir()
    (work / "script").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    (work / "script").chmod(0o755)
    (tmp_path / "bin/on-the-path").symlink_to(work / "script")

    def run(folder=tmp_path, first="/none", **changes):
        plugin = {"apiVersion": "v1", "command": "touch", "args": [f"{tmp_path}/ran"], **changes}
        path = kubeconfig(folder / "config", f"https://{HOST}", ca.pem, {"exec": plugin})
        env = {"KUBECONFIG": f"{first}:{path}", "PATH": f"{tmp_path}/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        done = gatekeeper("run", "--preset=kubernetes", f"--workspace={work}", "--", "true", env=env)
        return done.returncode, "could change it" in done.stderr, (tmp_path / "ran").exists()

    for changes in (
        *({"first": work / "absent"}, {"command": "on-the-path"}, {"args": [f"--reference={work}/settings"]}),
        *({"env": [{"name": "PYTHONPATH", "value": f"/usr/lib:{work}/lib"}]}, {"folder": work}),
    ):
        assert run(**changes) == (2, True, False), changes
    assert run() == (0, False, True)


def test_a_sandbox_cannot_change_the_ca_that_a_kubeconfig_names(gatekeeper, ca, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "ca.crt").write_bytes(ca.pem)
    named = {"certificate-authority": "work/ca.crt"}
    path = kubeconfig(tmp_path / "config", f"https://{HOST}", b"", {"token": CLUSTER_TOKEN}, cluster=named)
    script = "echo mine >/given/ca.crt; echo mine >/given/other"
    gatekeeper("run", f"--preset=kubernetes:kubeconfig={path}", f"--rw={work}:/given", "--", "sh", "-c", script)
    assert ((work / "ca.crt").read_bytes(), (work / "other").read_text()) == (ca.pem, "mine\n")


def test_spdy_needs_a_rule_that_reads_the_kubernetes_api(serve, world):
    box = serve("rules: [{name: all, hosts: api.forge.test}]").sandbox()
    url = f"https://api.forge.test{PODS}/web/exec"
    assert box.request("POST", url, {"Connection": "Upgrade", "Upgrade": "SPDY/3.1"}).status == 403
    assert world.forge.requests == []
    assert box.request("POST", url).status == 200
