"""From a kubeconfig to the rules and the credential of the `kubernetes` preset."""

import pytest

from gatekeeper.core.errors import UsageError
from gatekeeper.policy.clusters import clusters_of
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.content import Content
from gatekeeper.policy.model import Identity, Request
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.schema import Config
from tests.config.flags import with_presets

TOKEN = "token-0123456789"
ALIASES = "a0: &a0 {b: c}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25))
KUBECONFIG = f"""\
apiVersion: v1
kind: Config
current-context: 1.30
clusters:
- name: kind
  cluster:
    server: https://127.0.0.1:36443
contexts:
- name: 1.30
  context: {{cluster: kind, user: me, namespace: web}}
users:
- name: me
  user:
    token: {TOKEN}
"""


@pytest.fixture
def expand(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/first:{tmp_path}/config")

    def expanded(text=KUBECONFIG, *uses):
        (tmp_path / "config").write_text(text)
        return with_presets(Config(), uses=[f"kubernetes:{each}" for each in uses or [""]])

    return expanded


@pytest.mark.parametrize(
    ("server", "host", "connect_to", "private"),
    [
        ("127.0.0.1:36443", "kubernetes.internal", "127.0.0.1", ()),
        ("0.0.0.0:36443", "kubernetes.internal", "localhost", ()),
        ("192.168.49.2:36443", "192.168.49.2", None, ("192.168.49.2",)),
    ],
)
def test_the_way_to_a_cluster_is_on_its_rules_alone(expand, server, host, connect_to, private):
    config = expand(KUBECONFIG.replace("127.0.0.1:36443", server))
    allows = {(r.hosts, r.ports, r.connect_to, r.private, r.credential) for r in config.rules if r.action == "allow"}
    assert allows == {((host,), (36443,), connect_to, private, "kubernetes")}
    assert (config.upstream, TOKEN in repr(config)) == (Config().upstream, False)


def test_files_are_merged_and_two_uses_of_a_context_share_its_credential(expand, tmp_path):
    assert expand().rules[0].cluster.namespace == "web"
    assert expand("\ufeff" + KUBECONFIG.replace("\n", "\r\n")) == expand()
    (tmp_path / "first").write_text("users: null\ncontexts: [{name: '1.30', context: {cluster: kind, user: me}}]")
    config = expand(KUBECONFIG, "", "namespaces=a,write=pods")
    assert (config.rules[0].cluster.namespace, list(config.credentials)) == ("default", ["kubernetes"])


@pytest.mark.parametrize(
    ("old", "new", "use", "cause"),
    [
        ("", "", "context=1.3", "has no context '1.3'"),
        ("", "", "ask=deploy", "write deployments"),
        ("", "", "write=secrets", "write_sensitive"),
        ("", "", "namespaces=Dev", "is not a namespace"),
        ("", "", "context=1.30,server=https://other.test", "the rules are for https://other.test"),
        ("https", "http", "", "only over TLS"),
        ("    server", "    insecure-skip-tls-verify: true\n    server", "", "only to a verified server"),
        ("token:", "password:", "", "has no token, client certificate or exec plugin"),
        ("token:", "client-key:", "", "needs both"),
        ("token:", "client-key-data:", "", "client-key-data that is not base64"),
        ("token:", "tokenFile: absent\n    old:", "", "names a file that is missing"),
        ("token: ", 'token: "', "", "this is not valid YAML"),
        ("token: ", "token:", "", "is not a kubeconfig"),
        pytest.param("kind: Config", "kind: " + "[" * 20_000, "", "nested more than 32 deep", id="nesting"),
        pytest.param("kind: Config", ALIASES, "", "through its aliases the file expands", id="aliases"),
    ],
)
def test_a_mistake_is_named_without_the_secret(expand, old, new, use, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        expand(KUBECONFIG.replace(old, new), use)
    assert TOKEN not in str(raised.value)


def test_only_a_lone_wildcard_reads_across_namespaces(expand):
    def decision(namespaces, label, path):
        policy = Policy(expand(KUBECONFIG, f"namespaces={namespaces}"))
        rules = SandboxPolicy(policy, Identity("a", "u", "u", {"team": label})).for_host("kubernetes.internal", 36443)
        request = Request.to("GET", f"https://kubernetes.internal:36443/api/v1/{path}")
        return rules.judge_request(Content(request, b""), 0).decision

    assert decision("${labels.team}", "web", "namespaces/web/pods") == decision("*", "", "pods") == "allow"
    assert decision("${labels.team}", "", "pods") == decision("${labels.team}", "*", "pods") == "deny"
    assert decision("*", "", "secrets") == "deny"


def test_two_clusters_whose_contexts_have_one_name_are_both_listed(expand, tmp_path):
    (tmp_path / "other").write_text(KUBECONFIG.replace("36443", "6443"))
    policy = Policy(expand(KUBECONFIG, "", "write=pods", f"kubeconfig={tmp_path}/other"))
    assert [
        (each.context, each.server) for each in clusters_of(SandboxPolicy(policy, Identity("a", "u", "u", {})))
    ] == [
        ("1.30", "https://kubernetes.internal:36443"),
        ("1.30-2", "https://kubernetes.internal:6443"),
    ]


MANAGED = """\
apiVersion: v1
clusters:
- cluster:
    certificate-authority-data: LS0tLS1CRUdJTg==
    server: {server}
  name: {name}
contexts:
- context:
    cluster: {name}
    user: {name}
  name: {name}
current-context: {name}
kind: Config
preferences: {{}}
users:
- name: {name}
  user:
    exec:
      apiVersion: client.authentication.k8s.io/v1beta1
      command: sh
      {plugin}
"""


@pytest.mark.parametrize(
    ("name", "server", "plugin"),
    [
        (
            "arn:aws:eks:eu-west-1:111122223333:cluster/web",
            "https://0A1B2C.gr7.eu-west-1.eks.test",
            ["args: [--region, eu-west-1, eks, get-token]", "env: [{name: AWS_PROFILE, value: 2027}]"],
        ),
        (
            "gke_shop_europe-west1_web",
            "https://203.0.113.7",
            ["args: null", "installHint: Install it", "  by following a page", "provideClusterInfo: true"],
        ),
        (
            "web",
            "https://web-dns-1a2b.hcp.westeurope.aks.test:443",
            ["args: [get-token, --login, azurecli]", "env: null", "interactiveMode: IfAvailable"],
        ),
    ],
)
def test_a_managed_clusters_kubeconfig_is_read(expand, name, server, plugin):
    config = expand(MANAGED.format(name=name, server=server, plugin="\n      ".join(plugin)), f"context={name}")
    rule, host = config.rules[0], server.lower().removeprefix("https://").removesuffix(":443")
    assert (rule.hosts, rule.ports, rule.cluster.context) == ((host,), (443,), name)
