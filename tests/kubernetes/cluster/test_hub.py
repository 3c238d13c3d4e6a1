"""The chart's hub, with the daemon's service-account token."""

import base64
import json
import ssl

from tests.kubernetes.harness.pods import until
from tests.kubernetes.harness.release import NAMESPACE, POLICY
from tests.lab.browser import Visitor

PASSWORD = "the password of the lead"
HUB = {
    "enabled": True,
    "config": "people: {lead: {password: 'file:/etc/gatekeeper/secrets/people/lead'}}",
    "web": {"page": "password", "url": "https://approvals.example"},
    "secrets": ["people"],
    "minReadySeconds": 0,
}


def test_a_pods_request_is_approved_through_the_hub_and_no_other_token_is_let_in(cluster, release, world):
    metadata = {"name": "people", "namespace": NAMESPACE}
    cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"lead": PASSWORD}})
    release.install(f"{POLICY}approvers: [lead]\noperators: [lead]\n", hub=HUB)
    until(lambda: json.loads(release.gatekeeper("status", "--json").stdout or "{}").get("hub_replicas") == 2)

    secret = cluster.get("secret", "gatekeeper-hub", "--namespace", NAMESPACE)["data"]
    context = ssl.create_default_context(cadata=base64.b64decode(secret["ca.crt"]).decode())
    context.check_hostname = False  # each replica is called by its address
    replicas = cluster.get("pods", "--namespace", NAMESPACE, "--selector=app.kubernetes.io/component=hub")["items"]
    first, second = (Visitor(source="", tls=context, address=f"{each['status']['podIP']}:8470") for each in replicas)
    second.headers = first.sign_in("lead", PASSWORD).headers

    pod = cluster.pod("asker")
    approval = json.loads(pod.sh("curl -sS https://deploy.forge.test/1").stdout)["approval"]["id"]
    path = f"/hosts/node/approvals/{approval}"
    until(lambda: path in first.read("/"))
    assert world.forge.requests == []
    assert second.post(path, token=first.token(path), decision="approve").status == 303
    pod.sh("curl -sS https://deploy.forge.test/1")
    assert [seen.target for seen in world.forge.requests] == ["/1"]
    assert [each["approver"] for each in release.records(approval=approval, kind="approval", state="approved")] == [
        "lead"
    ]
    until(lambda: "pod agents/asker" in second.read("/hosts/node"))

    def answer_to(account, *flags):
        token = cluster.kubectl("create", "token", account, "--namespace", NAMESPACE, *flags).stdout.strip()
        reply = first.request(
            "GET", "/connect", None, {"Authorization": f"Bearer {token}", "Sec-WebSocket-Protocol": "gatekeeper-hub.1"}
        )
        return f"{reply.status} {reply.body.decode()}"

    audience, bound = "--audience=gatekeeper-hub", "--bound-object-kind=Pod"
    of_daemon, of_hub = (
        f"--bound-object-name={name}" for name in (release.daemon().name, replicas[0]["metadata"]["name"])
    )
    assert "No WebSocket UPGRADE" in answer_to("gatekeeper-node", audience, bound, of_daemon)  # past the token
    assert "401 Kubernetes does not accept" in answer_to("gatekeeper-node", bound, of_daemon)
    assert "401 the token is bound to no node" in answer_to("gatekeeper-node", audience)
    assert "401 the token is not of the service account" in answer_to("gatekeeper-hub", audience, bound, of_hub)
