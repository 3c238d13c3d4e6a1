"""The `kubernetes` preset, with kubectl and Helm, against a real API server."""

import contextlib
import itertools
import json
import re

import pytest
from websockets.sync.client import connect

from tests.kubernetes.harness.api_server import CLIENTS, PORT, TOKEN, ApiServer
from tests.lab.waiting import eventually

PASSWORD = "hunter2-of-the-database"


@pytest.fixture(scope="module")
def api(sealed_world, tmp_path_factory):
    with contextlib.closing(ApiServer(tmp_path_factory.mktemp("api"))) as server:
        for namespace in ("dev", "prod"):
            server.kubectl("create", "namespace", namespace)
            server.kubectl("-n", namespace, "run", "web", "--image=web.test/web")
            server.kubectl("-n", namespace, "create", "secret", "generic", "db", f"--from-literal=p={PASSWORD}")
        server.kubectl("create", "serviceaccount", "robot")
        yield server


@pytest.fixture
def run(gatekeeper, api):
    def start(parameters="", *flags, kubeconfig=api.agent):
        env = {"KUBECONFIG": str(kubeconfig)}
        return gatekeeper.sandbox("--preset", f"kubernetes:{parameters}", *CLIENTS, *flags, env=env)

    return start


def works(box, script) -> str:
    done = box.sh(script)
    assert done.status == 0, f"{script}: {done.stderr}"
    return done.stdout


def is_refused(box, api, script, wanted="gatekeeper: "):
    """The client prints why, and nothing but reads of the API's own description or of a pod reaches the server."""
    before = len(api.audited())
    done = box.sh(script)
    assert (done.status != 0, wanted in done.stderr) == (True, True), f"{script}: {done.stdout}{done.stderr}"
    arrived = [event for event in api.audited()[before:] if "objectRef" in event]
    assert all((event["verb"], event["objectRef"].get("subresource")) == ("get", None) for event in arrived), script
    assert all(event["objectRef"]["resource"] != "secrets" for event in arrived), script


def test_by_default_it_reads_one_namespace_but_not_its_secrets(run, api, gatekeeper):
    box = run()
    assert works(box, "kubectl get pods -o name") == "pod/web\n"
    for command in ("version", "api-resources", "explain pods", "describe pod web", "get all", "auth can-i get pods"):
        works(box, f"kubectl {command}")
    assert "agent" in works(box, "kubectl auth whoami")
    assert gatekeeper.violations() == []
    assert gatekeeper.crossings(path="/api/v1/namespaces/dev/pods/web")[0]["kubernetes"] == {
        "verb": "get",
        "resource": "pods",
        "namespace": "dev",
        "name": "web",
    }

    is_refused(box, api, "kubectl get secret db", "Error from server (Forbidden): gatekeeper: no rule for")
    for command in (
        *("get secrets", "get pods -n prod", "get pods -A", "get nodes", "delete pod web", "label pod web a=b"),
        *("exec web -- id", "attach web", "get --raw /api/v1/namespaces/dev/pods/web/proxy/"),
        *("get --raw /api/v1/nodes/node/proxy/pods", "get --raw /api/v1/watch/namespaces/dev/secrets"),
        *("get --raw /logs/", "get --raw /debug/pprof/heap", "get --raw /api/v1/namespaces/dev/%73ecrets"),
        *("get pod web --as=admin", "create token robot"),
    ):
        is_refused(box, api, f"kubectl {command}")
    works(box, "kubectl config set-context --current --namespace=prod")
    is_refused(box, api, "kubectl get pods", "(list pods in prod)")


def test_a_kept_home_gets_no_kubeconfig(run, tmp_path):
    assert works(run("", f"--home={tmp_path}/home"), "kubectl get pods -o name") == "pod/web\n"
    assert not (tmp_path / "home/.kube/config").exists()


def test_a_watch_streams_with_a_token(run, api):
    box = run(kubeconfig=api.kubeconfig("token", {"token": TOKEN}))
    works(box, "kubectl get configmaps --watch -o name >/tmp/seen 2>&1 &")
    for name in ("first", "second"):
        api.kubectl("create", "configmap", name)
        eventually(lambda name=name: f"configmap/{name}" in box.sh("cat /tmp/seen").stdout, 60)
    with box.tls("kubernetes.internal", PORT) as tls:
        url = f"ws://kubernetes.internal:{PORT}/api/v1/namespaces/dev/pods?watch=1"
        with connect(url, sock=tls, origin="https://client.test") as socket:
            assert json.loads(socket.recv(60))["object"]["metadata"]["name"] == "web"
    assert TOKEN not in works(box, "kubectl config view --raw; env")


def test_writes_stop_short_of_secrets_and_tokens(run, api):
    box = run("write=*,cluster_resources=nodes,cluster_resources=namespaces")
    works(box, "kubectl create deployment app --image=web.test/app --dry-run=client -o yaml | kubectl apply -f -")
    works(box, "kubectl scale deployment app --replicas=2 && kubectl delete deployment app && kubectl get nodes,ns")
    for command in (
        *("create configmap a -n prod", "label namespace dev a=b", "create serviceaccount mine", "create token robot"),
        *("create rolebinding mine --clusterrole=admin --user=me", "create secret generic mine"),
        """patch secret db -p '{"metadata": {"labels": {"a": "b"}}}'""",
    ):
        is_refused(box, api, f"kubectl {command}")

    box = run("write_sensitive=secrets,write_sensitive=serviceaccounts")
    works(box, "kubectl create secret generic mine && kubectl create serviceaccount mine")
    is_refused(box, api, "kubectl create token robot", "no-tokens")
    token = "kubectl create secret generic token --type=kubernetes.io/service-account-token"
    for script in (token, f"{token} --dry-run=client -o yaml | kubectl apply --server-side -f -"):
        is_refused(box, api, script, "no-token-secrets")
    is_refused(box, api, "kubectl create secret generic t --type=bootstrap.kubernetes.io/token", "no-token-secrets")


def test_a_write_that_a_person_approves_passes_when_kubectl_is_run_again(run, api, gatekeeper):
    box, command = run("ask=configmaps"), "kubectl create configmap asked --from-literal=a=b"
    is_refused(box, api, command, "needs approval")
    [approval] = gatekeeper.approvals()
    assert "Binary data cannot be read as text." in gatekeeper("approvals", "show", approval["id"]).stdout
    gatekeeper.approve(approval["id"])
    works(box, command)
    api.kubectl("get", "configmap", "asked")


def test_helm_reaches_its_releases_and_no_other_secret(run, api, tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: chart, version: 1.0.0}")
    template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: charted}\ndata: {a: '{{ .Values.a }}'}\n"
    (tmp_path / "chart/templates/map.yaml").write_text(template)
    chart = f"--ro={tmp_path}/chart:/chart"
    is_refused(run(), api, "helm list")

    box = run("helm=write,write=configmaps", chart)
    works(box, "helm install app /chart --set a=1 --wait && helm upgrade app /chart --set a=2 && helm rollback app 1")
    assert api.kubectl("get", "configmap", "charted", "-o=jsonpath={.data.a}").stdout == "1"
    for command in ("get secrets", "get secret db", "get secrets -l owner!=helm", "label secret db owner=helm"):
        is_refused(box, api, f"kubectl {command}")
    is_refused(box, api, "kubectl create secret generic registry --type=helm.sh/release.v1")

    reader = run("helm=read")
    assert works(reader, "helm list -q") == "app\n"
    works(reader, "helm status app && helm history app && helm get values app --revision 2")
    assert reader.sh("helm uninstall app").status != 0
    api.kubectl("get", "configmap", "charted")
    works(box, "helm uninstall app")
    assert api.kubectl("get", "configmap", "charted", check=False).returncode == 1


def test_an_http2_connection_with_the_certificate_carries_no_request_without_it(serve, api):
    box = serve(f"""
        presets: [{{use: kubernetes, with: {{kubeconfig: {api.agent}}}}}]
        rules:
          - {{name: bare, hosts: kubernetes.internal, ports: {PORT}, connect_to: 127.0.0.1, paths: /logs, http2: true}}
    """).sandbox()
    urls = " ".join(f"-o /dev/null https://kubernetes.internal:{PORT}/{path}" for path in ("api", "logs", "api"))
    before = len(api.audited())
    replies = works(box, f"curl -s --http2 -w '%{{http_version}} %{{http_code}},' {urls}")
    assert replies == "2 200,2 502,2 200,"  # the second has neither the certificate nor the cluster's CA
    assert [event["requestURI"] for event in api.audited()[before:]] == ["/api", "/api"]


def requests():
    """Methods and targets. Those that change something name what does not exist, or are dry runs."""
    roots = ("/api/v1", "/apis/apps/v1", "/apis/widgets.test/v2")
    rests = [
        *("", "/", "/pods", "/pods/", "/nodes/n", "/nodes/n/status", "/nodes/n/proxy/a/b", "/namespaces"),
        *("/namespaces/x", "/namespaces/x/status", "/namespaces/x/finalize", "/namespaces/x/pods"),
        *("/namespaces/x/pods/a", "/namespaces/x/pods/a/log", "/namespaces/x/pods/a/exec", "/namespaces/x/namespaces"),
        *("/namespaces/x/deployments/a/scale", "/namespaces/x/pods/a/portforward", "/namespaces/x/roles/a%3Ab"),
        *("/namespaces/x/services/https:a:80/proxy/b", "/namespaces/x/%73ecrets/a", "/namespaces/x/pods/watch"),
        *("/proxy/nodes/n/a", "/namespaces/watch/pods", "/namespaces/x/pods/a%2Flog"),
    ]
    for root, rest, method in itertools.product(roots, rests, ("GET", "POST", "PUT", "PATCH", "DELETE")):
        yield method, f"{root}{rest}?dryRun=All"
    queries = [
        *("watch", "watch=", "watch=1", "watch=0", "watch=False", "watch=no", "Watch=1", "w%61tch=true", "limit=1"),
        *(f"fieldSelector={each}" for each in ("metadata.name=a", "metadata.name%3D%3Da", "metadata.name!=a")),
        *(f"fieldSelector={each}" for each in ("a=b,metadata.name=c", "metadata.name=..", "metadata.name=a/b")),
        *("fieldSelector=metadata.namespace=x", "fieldSelector=metadata.name=a&watch=1", "labelSelector=a=b"),
    ]
    paths = ("/namespaces/x/pods", "/pods", "/namespaces", "/namespaces/x/pods/a", "/watch/namespaces/x/pods")
    for path, query in itertools.product((*paths, "/watch/namespaces/x/pods/a"), queries):
        yield "GET", f"/api/v1{path}?{query}&timeoutSeconds=1"
    for path in ("/", "/api", "/apis", "/apis/apps", "/version", "/healthz/ping", "/openapi/v3", "/other/v1/pods"):
        yield from (("GET", path), ("HEAD", path))


def test_each_request_is_read_as_the_servers_audit_log_has_it(serve, api):
    daemon = serve(f"""
        presets: [{{use: kubernetes, with: {{kubeconfig: {api.agent}}}}}]
        rules:
          - {{name: all, hosts: kubernetes.internal, ports: {PORT}, connect_to: 127.0.0.1, credential: kubernetes}}
    """)
    box, before, sent = daemon.sandbox(), len(api.audited()), list(requests())
    for method, target in sent:
        with box.tls("kubernetes.internal", PORT) as tls:  # only the head is read, since a watch goes on
            tls.sendall(f"{method} {target} HTTP/1.1\r\nHost: kubernetes.internal\r\n\r\n".encode())
            assert b"Gatekeeper-Decision" not in tls.recv(4096), (method, target)
    theirs, ours = api.audited()[before:], daemon.crossings(kind="http")
    assert len(theirs) == len(ours) == len(sent) > 400
    differences = []
    for request, event, record in zip(sent, theirs, ours, strict=True):
        reference = event.get("objectRef", {})
        wanted = {"verb": event["verb"], "group": reference.get("apiGroup")}
        wanted |= {key: reference.get(key) for key in ("resource", "subresource", "namespace", "name")}
        if re.fullmatch("exec|attach|portforward|proxy", wanted["subresource"] or ""):  # never a read
            wanted["verb"] = "proxy" if wanted["subresource"] == "proxy" else "create"
        if record["kubernetes"] != {key: value for key, value in wanted.items() if value}:
            differences.append((request, wanted, record["kubernetes"]))
    assert not differences, json.dumps(differences[:20], indent=1)
