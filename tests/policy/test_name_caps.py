import string

import pytest

from gatekeeper.policy.budgets import Bucket
from gatekeeper.policy.model import Refused
from gatekeeper.policy.name_caps import entropy_bits
from tests.policy.judging import on_tunnel, policy_of

WILDCARD = "name: w, hosts: '*.a.test'"
VARIED = string.ascii_lowercase + string.digits


@pytest.mark.parametrize(("text", "bits"), [("", 0), ("aaaa", 0), ("abab", 4), ("0123456789abcdef", 64)])
def test_entropy(text, bits):
    assert entropy_bits(text) == pytest.approx(bits)


@pytest.mark.parametrize(("covered", "bits"), [("x", 43), ("x.y", 54), ("x" * 63, 373)])
def test_a_name_costs_by_the_length_under_the_wildcard(covered, bits):
    assert policy_of(WILDCARD).price_name(f"{covered}.a.test") == bits


@pytest.mark.parametrize(
    ("pattern", "name", "bits"),
    [("build-*.a.test", "build-x.a.test", 43), ("*.s3-*.a.test", "x.s3-y.a.test", 54), ("b*.a.test", "b.a.test", 0)],
)
def test_a_name_costs_only_what_inner_wildcards_cover(pattern, name, bits):
    assert policy_of(WILDCARD, f"name: inner, hosts: '{pattern}'").price_name(name) == bits


def test_the_caps_count_what_all_of_a_patterns_wildcards_cover():
    policy = policy_of("name: w, hosts: 'b-*.c-*.a.test'", settings="dns: {max_length: 5}")
    assert policy.price_name("b-12.c-34.a.test") > 0
    with pytest.raises(Refused, match="6 characters"):
        policy.price_name("b-123.c-45.a.test")


def test_the_closest_rule_sets_the_cost():
    policy = policy_of(WILDCARD, "name: near, hosts: ['*.b.a.test', c.a.test]")
    assert [policy.price_name(name) for name in ("x.b.a.test", "c.a.test")] == [43, 0]


@pytest.mark.parametrize(
    ("dns", "within", "past", "setting"),
    [
        ("", "a" * 48 + "." + "a" * 47, "a" * 48 + "." + "a" * 48, "max_length"),
        ("", VARIED + "." + VARIED, VARIED + "." + VARIED + "-", "max_bits"),
        ("max_bits_per_character: 4", VARIED[:16], VARIED[:17], "max_bits_per_character"),
    ],
)
def test_a_name_past_a_cap_is_refused_unless_it_is_listed(dns, within, past, setting):
    settings = f"dns: {{{dns}}}"
    policy = policy_of(WILDCARD, settings=settings)
    assert policy.price_name(f"{within}.a.test") > 0
    with pytest.raises(Refused) as refused:
        policy.price_name(f"{past}.a.test")
    assert f"`dns.{setting}`" in refused.value.verdict.next
    assert on_tunnel(policy, f"{past}.a.test") == refused.value.verdict
    assert policy_of(WILDCARD, f"name: n, hosts: {past}.a.test", settings=settings).price_name(f"{past}.a.test") == 0


ANY = "name: any, hosts: '*'"
STOP = "name: stop, hosts: '*', action:"
PROXY = "upstream: {proxy: {url: 'http://proxy.test:3128', bypass: b.test, lookup: %s}}"


@pytest.mark.parametrize(
    ("rules", "settings", "is_lifted"),
    [
        ([ANY], "", True),
        ([f"{ANY}, methods: GET, budget: {{bytes: 1M/h}}"], "", True),
        ([f"{ANY}, tls: passthrough"], "", True),
        ([f"{ANY}, protocol: tcp, ports: 22"], "", True),
        ([ANY, f"{STOP} ask, methods: POST", "name: no, hosts: '*.paste.test', action: deny"], "", True),
        ([WILDCARD], "mode: observe", True),
        ([WILDCARD], "", False),
        ([f"{ANY}, protocol: tcp, ports: 22, budget: {{bytes: 1M/h}}"], "", False),
        ([WILDCARD, "name: odd, hosts: '*.invalid'"], "", False),
        ([WILDCARD], "default: ask", False),
        ([WILDCARD], "default: ask\nmode: observe", False),
        ([f"{ANY}, action: ask"], "", False),
        ([ANY, f"{STOP} ask"], "", False),
        ([ANY, f"""{STOP} deny, when: '!request.host.endsWith(".a.test")'"""], "", False),
        ([f"""{ANY}, when: 'request.host.endsWith(".a.test")'"""], "", False),
        ([f"{ANY}, connect_to: 10.0.0.1"], "", False),
        ([f"{ANY}, users: someone"], "", False),
        ([f"{ANY}, expires: 2020-01-01"], "", False),
    ],
)
def test_where_any_host_may_be_reached(rules, settings, is_lifted):
    assert policy_of(*rules, settings=settings).reaches_any_host() == is_lifted


@pytest.mark.parametrize(
    ("rules", "settings", "is_fetched"),
    [
        (["hosts: a.test"], "", True),
        (["hosts: a.test, protocol: tcp, ports: 27017"], "", True),
        (["hosts: a.test", "hosts: a.test, action: ask, methods: POST"], "", True),
        (["hosts: a.test"], PROXY % "local", True),
        (["hosts: a.test"], PROXY % "proxy", False),
        (["hosts: '*'"], "", False),
        (["hosts: b.test"], "mode: observe", False),
        (["hosts: a.test, action: ask"], "", False),
        (["hosts: a.test", "hosts: '*.test', action: ask"], "", False),
        (["hosts: a.test", "hosts: '*.test', action: deny"], "", False),
        (["hosts: a.test, connect_to: 10.0.0.1"], "", False),
        (["hosts: a.test, users: someone"], "", False),
    ],
)
def test_whose_records_are_fetched(rules, settings, is_fetched):
    policy = policy_of(*(f"name: r{number}, {rule}" for number, rule in enumerate(rules)), settings=settings)
    assert policy.may_look_up("a.test", "TXT") == policy.may_look_up("_mongodb._tcp.a.test", "SRV") == is_fetched
    assert not policy.may_look_up("_mongodb._tcp._mongodb._tcp.a.test", "SRV")


def test_a_rule_can_spell_out_another_service_or_deny_a_known_one():
    policy = policy_of("name: a, hosts: [a.test, _own._udp.a.test]", "name: d, hosts: _ldap._tcp.a.test, action: deny")
    services = ["_own._udp", "_mongodb._tcp", "_other._udp", "_ldap._tcp"]
    assert [policy.may_look_up(f"{each}.a.test", "SRV") for each in services] == [True, True, False, False]


def test_a_budget_refills_up_to_its_capacity_and_never_backwards():
    bucket = Bucket(100, 10, now=0)
    steps = [(60, 0, True), (60, 0, False), (40, 0, True), (1, -50, False), (11, 1, False), (10, 1, True)]
    steps += [(101, 1000, False), (100, 1000, True)]
    assert [(amount, now, bucket.take(amount, now)) for amount, now, _ in steps] == steps
