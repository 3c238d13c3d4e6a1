"""`rules check`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.tools.rules.check import config_warnings
from gatekeeper.tools.rules.simulator import Simulator
from tests.policy.judging import NOON
from tests.tools.rules.samples import KEYS, PROBES, RULES, config, policy_of

GET = "methods: GET"


@pytest.mark.parametrize(
    ("listed", "code"),
    [
        ([GET, "hosts: '*.test', action: deny"], "shadowed"),
        ([GET, "action: deny, expires: 2999-01-01"], None),
        ([GET, "action: deny, labels: {t: x}"], None),
        (["methods: [GET, HEAD]", f"{GET}, action: deny", "methods: HEAD, action: ask"], "shadowed"),
        (["methods: [GET, HEAD]", f"{GET}, action: deny"], None),
        ([f"{GET}, paths: '/A/*/c'", "paths: '/a/**', action: ask"], "shadowed"),
        ([f"{GET}, paths: '/a/**'", "paths: '/a/*', action: ask"], None),
        (["git: {repos: a/b, push: 'x/*'}", "git: {repos: 'a/*'}, action: deny"], "shadowed"),
        (["git: {repos: a/b, fetch: true}", "git: {repos: a/b, push: '*'}, action: deny"], None),
        (["expires: 2020-01-01"], "expired"),
        ([f"{GET}, when: 'false && request.path.size() > 1'"], "never-true"),
        ([f"""{GET}, when: 'request.method == "POST" && request.json.a'"""], "never-true"),
        (["""when: 'request.method == "get"'"""], "never-true"),
        (["""when: 'request.path == "/a" && request.path in ["/b"]'"""], "never-true"),
        ([f"""{GET}, when: 'request.path != "/a" && request.path != "/b"'"""], None),
        ([f"""{GET}, when: '"Accept" in request.headers'"""], "never-true"),
        (["""when: 'graphql.operation == "Query"'"""], "never-true"),
        ([f"{GET}, git: {{repos: a, push: b}}"], "never-true"),
        ([f"{GET}, hosts: 169.254.169.254"], "unreachable"),
        ([f"{GET}, hosts: 10.0.0.1"], "unreachable"),
        ([f"{GET}, hosts: 10.0.0.1, private: 10.0.0.0/8"], None),
        ([f"{GET}, hosts: '*.co.uk'"], "public-suffix"),
        ([f"{GET}, hosts: '*.amazonaws.com'"], "public-suffix"),
        ([f"{GET}, hosts: '*'"], "public-suffix"),
        ([f"{GET}, hosts: '*.forge.test'"], None),
        ([f"{GET}, hosts: 'team-*.github.io'"], "public-suffix"),
        ([f"{GET}, hosts: 's3.*.amazonaws.com'"], "public-suffix"),
        ([f"{GET}, hosts: 'b-*-eu.forge.test'", "hosts: 'b-*.forge.test', action: deny"], "shadowed"),
        ([f"{GET}, hosts: '*-eu.forge.test'", "hosts: 'b-*.forge.test', action: deny"], None),
        ([""], "unlimited-upload"),
        (["methods: PUT, budget: {requests: 1/m}"], "unlimited-upload"),
        (["methods: PUT", "budget: {bytes: 1M}"], None),
        (["""when: 'request.method in ["GET", "HEAD"]'"""], None),
        ([f"{GET}, mode: observe"], "observe"),
        (["tls: passthrough, budget: {bytes: 1M}", "hosts: '*.test', paths: /a, action: deny"], "no-effect"),
        (["tls: passthrough, budget: {bytes: 1M}", "hosts: b.test, paths: /a, action: deny"], None),
        (["methods: [GET, HAED], budget: {bytes: 1M}"], "never-true"),
        (["action: ask, mode: observe"], "no-effect"),
        (["hosts: 11.0.0.1, action: deny, paths: /a"], "no-effect"),
    ],
)
def test_each_warning_and_its_neighbour(listed, code, rules, write):
    ran = rules("check", "-c", write("c.yaml", config(*listed)), "--json", "--strict")
    assert [(each["code"], each["line"]) for each in ran.json["warnings"]] == ([(code, 3)] if code else [])
    assert ran.status == bool(code)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("hosts: b.test", "not bound to b.test"),
        ("ports: 80", "port 80"),
        ("users: two", "`users`"),
        ("labels: {t: y}", "t=x"),
    ],
)
def test_a_credential_that_cannot_be_sent(keys, cause, rules, write):
    settings = "credentials: {k: {from: 'env:K', hosts: a.test, users: one, labels: {t: x}}}"
    ran = rules("check", "-c", write("c.yaml", config(f"{GET}, credential: k, {keys}", settings=settings)))
    [line] = ran.err.splitlines()
    assert line.startswith("c.yaml:3: warning: ") and cause in line
    assert (ran.status, ran.out[:6]) == (0, "valid:")


def test_rules_whose_credentials_always_clash(rules, write):
    write("c.yaml", config(f"{GET}, paths: /a, credential: k", f"{GET}, credential: j", settings=KEYS))
    assert "'r1' names another credential" in rules("check", "-c", "c.yaml").err


def test_a_warning_names_the_included_file_and_can_be_ignored(rules, write):
    write("more.yaml", config(""))
    assert rules("check", "-c", write("c.yaml", "include: more.yaml")).err.startswith("more.yaml:3: ")
    assert rules("check", "-c", "c.yaml", "--strict", "--ignore", "unlimited-upload").status == 0


@given(st.lists(RULES, min_size=2, max_size=5))
def test_a_rule_that_is_called_dead_decides_nothing(listed):
    policy = policy_of(listed)
    dead = {f"r{key[1]}" for code, key, _ in config_warnings(policy, NOON) if code in ("shadowed", "never-true")}
    simulator = Simulator(policy)
    verdicts = [simulator.outcome(probe).verdict for probe in PROBES]
    assert not dead & {name for verdict in verdicts if verdict.decision != "deny" for name in verdict.rules}


CONTAINS = "when: request.path.contains('x{n}')"


@pytest.mark.parametrize(
    ("shapes", "is_slow"),
    [
        ([f"hosts: a.test, {CONTAINS}"] * 6, True),
        ([f"hosts: a.test, {CONTAINS}"] * 5, False),
        ([f"hosts: a.test, {CONTAINS}", f"hosts: '*.test', {CONTAINS}"] * 3, True),
        ([f"hosts: a.test, paths: '/a/**', {CONTAINS}"] * 6, True),
        ([f"hosts: h{{n}}.test, {CONTAINS}"] * 6, False),
        ([f"hosts: a.test, paths: '/a{{n}}/**', {CONTAINS}"] * 6, False),
        ([f"hosts: a.test, labels: {{team: t{{n}}}}, {CONTAINS}"] * 6, False),
        (["hosts: a.test, when: request.path.startsWith('/a{n}/')"] * 6, False),
        (["hosts: a.test, when: 'request.json.a.all(each, request.json.b.contains(each))'"], True),
        (["hosts: a.test, when: 'request.json.a.all(each, each.contains(\"b\"))'"], False),
    ],
)
def test_a_slow_policy(shapes, is_slow, monkeypatch):
    monkeypatch.setattr("gatekeeper.tools.rules.slowness.MOST_CONDITIONS", 5)
    policy = policy_of([shape.replace("{n}", str(n)) for n, shape in enumerate(shapes)])
    assert [each.code for each in config_warnings(policy, NOON)].count("slow") == is_slow
