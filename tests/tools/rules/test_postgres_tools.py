"""The rule tools on rules for PostgreSQL. The cookbook has `rules test`."""

import json

import pytest

from tests.tools.rules.samples import config, record

KEYS = """
credentials:
  ro: {type: postgres, username: reader, from: env:A, hosts: a.test}
  rw: {type: postgres, username: owner, from: env:B, hosts: a.test}
"""
READ = "name: read, protocol: postgres, credential: ro"
OWN = "name: own, protocol: postgres, credential: rw"
ASK, ONLY_APP = f"{OWN}, action: ask", f"{READ}, when: postgres.database == 'app'"
NOT_HR = "name: hr, protocol: postgres, action: deny, when: postgres.database == 'hr'"


def test_explain_gives_the_role_and_the_condition_of_each_rule(rules, write):
    write("c.yaml", config(ONLY_APP, ASK, "name: web", settings=KEYS))
    lines = rules("explain", "-c", "c.yaml", "connect", "postgresql://reader:x@A.test/my%20db").out.splitlines()
    assert lines[0] == "deny: no rule for a.test:5432 matches role 'reader' in database 'my db'"
    assert {
        "  held   credential: ro, for role reader",
        "  failed when: postgres.database == 'app'",
        "  failed credential: rw, for role owner",
        "  failed protocol: http",
    } <= set(lines)
    assert rules("explain", "-c", "c.yaml", "connect", "postgres://reader@a.test/app").out.startswith("allow")
    assert "take only PostgreSQL" in rules("explain", "-c", "c.yaml", "connect", "a.test:5432").out
    assert "postgres://ROLE@HOST" in rules("explain", "-c", "c.yaml", "connect", "postgres://a.test/app").err


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ([READ, ASK, NOT_HR], []),
        ([READ, ASK, f"{NOT_HR}, hosts: b.test"], ["no-effect"]),
        ([READ, ASK, f"{NOT_HR}, mode: observe"], ["no-effect"]),
        ([READ, f"{READ.replace('read', 'other', 1)}, action: ask", OWN], ["shadowed"]),
        ([f"{READ}, ports: 6432", OWN], ["credential"]),
        ([f"{READ}, when: postgres.user == 'owner'", OWN], ["never-true"]),
    ],
)
def test_check_tells_roles_apart(rules, write, monkeypatch, listed, codes):
    monkeypatch.setenv("A", "password-a")
    monkeypatch.setenv("B", "password-b")
    found = rules("check", "-c", write("c.yaml", config(*listed, settings=KEYS)), "--json").json
    assert [warning["code"] for warning in found["warnings"]] == codes


@pytest.mark.parametrize(
    ("old", "new", "widened"),
    [
        ([READ, ASK], [READ], None),
        ([READ, OWN], [READ, ASK], None),
        ([READ, "name: web"], ["name: web"], None),
        ([READ, ASK], [READ, ASK, NOT_HR], None),
        ([READ, NOT_HR], [READ], "no longer denies"),
        ([READ], [READ, ASK], "lets a person approve a.test:5432 as PostgreSQL's role owner"),
        ([READ, ASK], [READ, OWN], "no longer needs approval"),
        ([ONLY_APP], [READ], "was postgres.database == 'app', is absent"),
        ([READ], [READ.replace(": ro", ": rw")], "its role was reader, is owner"),
        ([READ], ["name: read, protocol: tcp, ports: 5432"], "is now raw TCP"),
        (["name: read, ports: 5432"], [READ], "now sends ro"),
    ],
)
def test_diff_says_what_widens(rules, write, old, new, widened):
    ran = rules("diff", write("old.yaml", config(*old, settings=KEYS)), write("new.yaml", config(*new, settings=KEYS)))
    assert (widened or "nothing widened") in ran.out


def test_an_ask_for_postgres_does_not_follow_to_a_port_for_http(rules, write):
    old, new = config(ASK, settings=KEYS), config(ASK, "name: web, ports: 8080", settings=KEYS)
    assert rules("diff", write("old.yaml", old), write("new.yaml", new)).out.count("widened") == 1


def test_diff_replays_a_recorded_login_and_learn_proposes_no_rule_for_it(rules, write):
    login = {"kind": "postgres", "port": 5432, "role": "reader", "database": "hr"}
    write("log.jsonl", json.dumps(json.loads(record("tcp a.test")) | login) + "\n")
    old, new = write("old.yaml", config(ONLY_APP, settings=KEYS)), write("new.yaml", config(READ, settings=KEYS))
    changed = "deny -> allow with ro: connect postgres://reader@a.test:5432/hr"
    assert changed in rules("diff", old, new, "--log", "log.jsonl").out
    learnt = rules("learn", "-c", old, "--log", "log.jsonl")
    assert "needs a credential" in learnt.out + learnt.err and "protocol" not in learnt.out
