"""The rules for PostgreSQL."""

import math

import pytest

from gatekeeper.config.load import load
from gatekeeper.core.errors import UsageError
from gatekeeper.credentials.sources import mistakes
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.policy import schema
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.content import Content
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Identity, Request
from gatekeeper.policy.sandbox_policy import SandboxPolicy

CREDENTIALS = """
credentials:
  ro: {type: postgres, username: reader, from: env:A, hosts: [db.test], ports: [5432, 6432]}
  rw: {type: postgres, username: owner, from: env:B, hosts: [db.test]}
  web: {from: env:C, hosts: [db.test]}
"""
READ, OWN = "protocol: postgres, credential: ro", "protocol: postgres, credential: rw"
GET = Request("GET", "https", "db.test", 443, "/", [(b"Authorization", b"own")])


@pytest.fixture
def policy_of(tmp_path):
    def make(*rules, top=CREDENTIALS, marks=()):
        listed = "".join(f"  - {{name: r{at}, hosts: [db.test], {rule}}}\n" for at, rule in enumerate(rules))
        (tmp_path / "c.yaml").write_text(f"{top}rules:\n{listed}")
        return SandboxPolicy(Policy(load(tmp_path / "c.yaml")), Identity("0", "ada", "ada", {}, marks=marks))

    return make


def outcome(policy, user, database="app", port=5432):
    verdict = policy.for_host("db.test", port).judge_login(Login(database, user), 0)
    return verdict.decision if verdict.decision == "deny" else f"{verdict.decision} {verdict.credential}"


@pytest.mark.parametrize(
    ("others", "reader", "owner"),
    [
        ([], "allow ro", "deny"),
        ([f"{OWN}, action: ask"], "allow ro", "ask rw"),
        ([f"{OWN}, when: 'postgres.database == \"App\"'"], "allow ro", "deny"),
        ([OWN, "protocol: postgres, action: deny, when: 'postgres.user != \"reader\"'"], "allow ro", "deny"),
        (["action: ask"], "ask ro", "deny"),
        (["action: ask, credential: web"], "ask ro", "deny"),
        (["action: deny, when: 'request.port == 5432'"], "deny", "deny"),
        (["action: deny, methods: [POST]", "ports: [5432]"], "allow ro", "deny"),
        (['action: deny, when: \'sandbox.labels["absent"] == "a"\''], "deny", "deny"),
        (["action: deny, mode: observe"], "deny", "deny"),
    ],
)
def test_a_rule_matches_only_the_role_of_its_credential(policy_of, others, reader, owner):
    for rules in ([READ, *others], [*others, READ]):
        policy = policy_of(*rules)
        assert (outcome(policy, "reader"), outcome(policy, "owner")) == (reader, owner)


def test_an_ask_follows_to_another_port_but_a_credential_does_not(policy_of):
    policy = policy_of(f"{READ}, ports: [6432]", f"{READ}, action: ask", f"{OWN}, ports: [6432]")
    assert (outcome(policy, "reader", port=6432), outcome(policy, "owner", port=6432)) == ("ask ro", "deny")
    assert policy.compiled.config.credentials["rw"].ports == (5432,)


def test_a_session_may_be_silent_for_ever_unless_its_rule_says_otherwise(policy_of):
    rules = policy_of(READ, f"{OWN}, idle_timeout: 1m").for_host("db.test", 5432)
    verdicts = [rules.judge_login(Login("app", user), 0) for user in ("reader", "owner")]
    assert list(map(rules.idle_timeout, verdicts)) == [math.inf, 60]


def test_observing_gives_no_credential(policy_of):
    policy = policy_of(READ, top=CREDENTIALS + "mode: observe\n")
    assert (outcome(policy, "reader"), outcome(policy, "owner")) == ("allow ro", "deny")


def test_a_login_sets_the_marks_of_its_own_role(policy_of):
    rules = policy_of(f"{READ}, marks: [data]", OWN).for_host("db.test", 5432)
    assert [rules.judge_login(Login("app", user), 0).marks for user in ("reader", "owner")] == [("data",), ()]


def test_http_and_postgres_on_one_host_leave_each_other_alone(policy_of):
    deny = "protocol: postgres, action: deny, when: 'postgres.database == \"hr\"'"
    policy = policy_of(READ, f"{OWN}, action: ask", deny, "methods: [GET]")
    web, database = policy.for_host("db.test", 443), policy.for_host("db.test", 5432)
    assert web.judge_request(Content(GET, b""), 0).decision == "allow"
    assert not web.binding.scrubs(GET) and web.binding.without_own_keys(GET, None) == GET
    assert [outcome(policy, "reader", *where) for where in (["app"], ["hr"], ["app", 443])] == [
        "allow ro",
        "deny",
        "deny",
    ]
    for verdict in (database.judge_request(Content(GET, b""), 0), database.judge_connection(0)):
        assert (verdict.decision, verdict.credential) == ("deny", None)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (["protocol: postgres"], "needs a `credential`"),
        (["protocol: postgres, credential: web"], "needs `type: postgres`"),
        (["credential: ro"], "needs a rule with `protocol: postgres`"),
        (["action: deny, when: 'postgres.user == \"a\"'"], "only a rule with `protocol: postgres`"),
        ([f"{READ}, methods: [GET]"], "sees no HTTP request"),
        ([f"{READ}, tls: passthrough"], "sees no HTTP request"),
        ([f"{READ}, when: 'request.path == \"/\"'"], "can read only `postgres`"),
        ([f"{READ}, when: 'postgres.databse == \"a\"'"], "did you mean 'postgres.database'"),
        ([f"{READ}, action: ask, when: 'postgres.user == \"owner\"'"], "never true for 'reader'"),
        (["protocol: postgres, action: deny, when: 'postgres.database == \"prod*\"'"], "no wildcard"),
        ([READ, "protocol: tcp, ports: [5432]"], "would bypass rule 'r0', which needs to see logins"),
    ],
)
def test_a_rule_that_cannot_work_is_an_error(policy_of, rules, cause):
    with pytest.raises(UsageError, match=cause):
        policy_of(*rules)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [("", "needs `username`"), (f"username: {'a' * 64}", "longer than 63"), ("username: a, env: DB_URL", "whole URL")],
)
def test_a_credential_that_cannot_work_is_an_error(policy_of, keys, cause):
    with pytest.raises(UsageError, match=cause):
        policy_of(READ, top=f"credentials:\n  ro: {{type: postgres, from: env:A, hosts: [db.test], {keys}}}\n")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://a:{}@db.test:5432/app",
        "postgres://db.test:5432/app?user=a&password={}",
        "host=db.test password = {} user=a",
        "Host=db.test;Password={};Username=a",
    ],
)
def test_a_placeholder_must_not_hold_a_real_password(policy_of, url):
    top = "credentials:\n  ro: {type: postgres, username: a, from: env:A, hosts: [db.test], "
    top += "env: DB_URL, placeholder: '%s'}\n"
    assert outcome(policy_of(READ, top=top % url.format("gk-placeholder")), "a") == "allow ro"
    with pytest.raises(UsageError, match="has a password") as raised:
        policy_of(READ, top=top % url.format("s3cr/et"))
    assert "s3cr" not in str(raised.value)


def test_a_source_holds_the_password_alone():
    spec = schema.Credential("env:A", ("db.test",), type="postgres", username="a")
    for password in (b"correct horse, battery", b"a:b=c#d;", b"12:34:56:78:90"):
        mistakes.check(("credentials", "ro", "from"), password, spec)
    for text in (b"postgresql://a:b@db.test/c", b"host=db.test password=b", b"db.test:5432:c:a:b", b"PGPASSWORD=b"):
        with pytest.raises(SecretUnavailable, match="the secret alone"):
            mistakes.check(("credentials", "ro", "from"), text, spec)
