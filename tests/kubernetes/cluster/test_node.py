"""The DaemonSet on a real node: who a pod is, changes to the policy and the Secrets, and a primary's rewrite."""

import base64
import json
import urllib.request

from tests.kubernetes.harness import release
from tests.kubernetes.harness.pods import until
from tests.lab.daemon import TOKEN

POLICY = f"""
credentials:
  forge: {{from: "{release.TOKEN_SOURCE}", hosts: [api.forge.test], env: FORGE_TOKEN}}
rules:
  - {{name: forge, hosts: [api.forge.test], credential: forge}}
  - {{name: team, hosts: [team.other.test], labels: {{team: infra}}}}
  - name: builder
    hosts: [build.other.test]
    when: sandbox.pod.namespace == "agents" && sandbox.pod.service_account == "builder"
"""


def reaches(pod, host) -> bool:
    return pod.run("curl", "-fsS", "--max-time", "30", f"https://{host}/").returncode == 0


def status(guarded) -> dict:
    return json.loads(guarded.gatekeeper("status", "--json").stdout)


def edit_policy(cluster, text):
    """Applies it as Helm does, or the next upgrade would find a conflict."""
    found = cluster.get("configmap", "gatekeeper-policy", "--namespace", release.NAMESPACE)
    found["data"]["gatekeeper.yaml"] = text
    cluster.kubectl("apply", "--server-side", "--field-manager=helm", "--filename=-", input=json.dumps(found))


def last_policy(cluster) -> str:
    found = cluster.get("configmap", "gatekeeper-last-policy", "--namespace", release.NAMESPACE)
    return base64.b64decode(found.get("binaryData", {}).get("gatekeeper.yaml", "")).decode()


def test_a_pod_is_who_the_api_server_said_when_it_started(cluster, guarded, world):
    cluster.apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "builder", "namespace": "agents"}}
    )
    builder = cluster.pod("builder", labels={"team": "infra", "empty": ""}, serviceAccountName="builder", wait=False)
    other = cluster.pod("other")
    builder.wait()
    other.kubectl("label", "pod/other", "team=infra")
    hosts = ("team.other.test", "build.other.test")
    assert [reaches(pod, host) for pod in (builder, other) for host in hosts] == [True, True, False, False]
    assert len(world.other.requests) == 2
    (record,) = guarded.crossings(rule="builder", kind="http", decision="allow")
    assert record["pod"] == {"namespace": "agents", "name": "builder", "service_account": "builder"}
    assert record["labels"] == {"team": "infra", "empty": ""} and record["node"] == "node"


def test_the_policy_and_a_secret_change_without_a_restart_and_a_bad_policy_changes_nothing(cluster, guarded, world):
    pod, daemon, policy = cluster.pod("agent"), guarded.daemon(), guarded.values(POLICY)["policy"]
    first = status(guarded)
    assert not reaches(pod, "new.other.test") and not world.other.requests
    try:
        edit_policy(cluster, policy.replace("rules:\n", "rules:\n  - {name: new, hosts: [new.other.test]}\n"))
        guarded.set_secret("the-second-token-0123456789")
        until(lambda: "PolicyLoaded" in daemon.events() and reaches(pod, "new.other.test"))
        until(lambda: reaches(pod, "api.forge.test") and "second" in world.forge.requests[-1].headers["Authorization"])
        assert status(guarded)["daemon"] == first["daemon"]
        until(lambda: "new.other.test" in last_policy(cluster))  # the webhook's volume is updated on its own

        edit_policy(cluster, "rules: [{name: new, hots: [new.other.test]}]")
        for is_replaced in (False, True):
            if is_replaced:
                daemon.delete()
                daemon = guarded.daemon()
            until(lambda daemon=daemon: "PolicyRefused" in daemon.events())
            assert "hots" in daemon.events() and "hots" in status(guarded)["reload_problem"]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://{daemon.address}:9464/metrics", timeout=60
            ) as metrics:
                assert b"\ngatekeeper_reload_failed 1" in metrics.read()
            assert reaches(pod, "new.other.test")

        until(lambda: "new.other.test" in last_policy(cluster) and "hots" not in last_policy(cluster))
        cluster.kubectl("delete", "pods", "-n", release.NAMESPACE, "-l", "app.kubernetes.io/component=webhook")
        guarded.wait_for_admission()
        assert "gk-placeholder" in cluster.pod("later").sh("echo $FORGE_TOKEN").stdout
    finally:
        edit_policy(cluster, policy)
        guarded.set_secret(TOKEN)
        until(lambda: (found := status(guarded))["policy"] == first["policy"] and not found["reload_problem"])
        until(lambda: guarded.daemon().run("cat", release.TOKEN_SOURCE.removeprefix("file:")).stdout == TOKEN)


def test_the_plugin_is_put_back_when_the_primary_rewrites_its_file(cluster, guarded):
    cluster.write_primary_plugin()
    until(lambda: "gatekeeper" in cluster.path("/etc/cni/net.d/10-primary.conflist").read_text())
    until(lambda: "PluginRestored" in guarded.daemon().events())
    pod = cluster.pod("agent")
    assert reaches(pod, "api.forge.test") and not reaches(pod, "other.test")


def test_the_daemon_runs_under_its_seccomp_profile(guarded):
    script = "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.ptrace(0, 0, 0, 0); print(ctypes.get_errno())"
    assert guarded.daemon().run("python3", "-c", script).stdout == "38\n"  # ENOSYS, although it has the capability


def test_a_pod_that_was_attached_late_outlives_the_daemon(cluster, guarded):
    """Its gateway must be mounted on the node, and not in the daemon's container."""
    guarded.install(POLICY, node={"nodeSelector": {"absent": "label"}})
    until(lambda: not cluster.get("pods", "-n", release.NAMESPACE, "-l", "app.kubernetes.io/component=node")["items"])
    cluster.write_primary_plugin()
    pod = cluster.pod("early", wait=False)
    until(lambda: pod.get()["status"].get("podIP"))
    guarded.install(POLICY)
    assert reaches(pod.wait(), "api.forge.test")
    until(lambda: "PodGuardedLate" in guarded.daemon().events())
    guarded.daemon().delete()
    guarded.daemon()
    assert reaches(pod, "api.forge.test") and not reaches(pod, "other.test")
    pod.delete()
    until(lambda: not list(cluster.path("/run/netns").glob("gatekeeper-*")))
