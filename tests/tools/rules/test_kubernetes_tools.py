"""The rule tools on calls to the Kubernetes API."""

from tests.tools.rules.samples import record

CONFIG = "presets: [{use: kubernetes, with: {context: c, kubeconfig: absent, server: 'https://k.test', %s}}]"
SECRETS = "/api/v1/namespaces/default/secrets"


def secrets(**call):
    return record(f"GET k.test {SECRETS}", kubernetes={"resource": "secrets", "namespace": "default", **call})


def test_a_recorded_call_is_replayed_with_the_name_that_its_query_gave(rules, write):
    write("audit.jsonl", secrets(verb="watch", name="tls") + secrets(verb="list"))
    ran = rules("diff", write("old.yaml", CONFIG % "exec: ask"), write("new.yaml", CONFIG % "exec: ask, secrets: tls"))
    [changed] = [line for line in ran.out.splitlines() if SECRETS in line]
    assert changed.strip().startswith("deny -> allow")
    assert f"{SECRETS}?watch=true&fieldSelector=metadata.name%3Dtls" in changed


def test_learn_names_the_parameter_and_writes_no_rule(rules, write):
    write("audit.jsonl", secrets(verb="list"))
    ran = rules("learn")
    assert "its parameter `secrets`" in ran.out + ran.err
    assert "hosts:" not in ran.out


def test_a_deny_on_a_name_that_only_kubectl_knows_does_not_load(rules, write):
    rule = "rules: [{name: a, hosts: k.test, when: kubernetes.resource == '%s', action: deny}]"
    assert 'write "secrets"' in rules("check", "-c", write("a.yaml", rule % "secret")).err
    assert rules("check", "-c", write("a.yaml", rule % "secrets")).status == 0
