"""git's requests, as the rules read them."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import Unreadable, git
from gatekeeper.policy.model import Request
from tests.memory import allocating_under
from tests.policy.judging import on_request, policy_of
from tests.splits import damaged

OLD, NEW = "1" * 40, "2" * 40
REQUEST = Request("POST", "https", "a.test", 443, "/acme/x.git/git-receive-pack", [])
CREDENTIALS = "credentials: {usual: {from: env:A, hosts: a.test}, strong: {from: env:B, hosts: a.test}}"


def packets(*lines):
    return b"".join(b"0000" if line is None else b"%04x%b" % (len(line.encode()) + 4, line.encode()) for line in lines)


def push(policy, *refs, path=REQUEST.target):
    return on_request(policy, "POST", path, body=packets(*(f"{OLD} {NEW} refs/{ref}" for ref in refs), None) + b"PACK")


def discover(policy, service, repository="acme/x.git"):
    return on_request(policy, target=f"/{repository}/info/refs?service=git-{service}-pack")


WHOLE = packets(
    f"shallow {OLD}",
    f"{OLD} {NEW} refs/heads/a\0 push-options agent=git/2",
    f"{OLD} {NEW} refs/tags/b\n",
    None,
    "ci.skip",
    None,
)


@given(st.sets(st.integers(0, len(WHOLE) - 1)))
def test_a_push_reads_the_same_however_it_arrives(cuts):
    reader = git.PushReader(REQUEST)
    assert [reader.read(WHOLE[:cut]) for cut in sorted(cuts)] == [None] * len(cuts)
    updates = (("refs/heads/a", OLD, NEW), ("refs/tags/b", OLD, NEW))
    assert reader.read(WHOLE + b"PACK") == (updates, ("ci.skip",), {"push-options", "agent"})


@given(damaged(WHOLE))
def test_a_damaged_push_is_refused_or_names_refs_that_it_holds(body):
    with contextlib.suppress(Unreadable):
        found = git.PushReader(REQUEST).read(body)
        assert found is None or all(update.ref.encode() in body for update in found.updates)


@pytest.mark.parametrize(
    "body",
    [
        packets("push-cert\0 report-status", "certificate version 0.1\n"),
        packets(f"{OLD} {NEW} refs/heads/a", f"{OLD} {NEW} refs/heads/b\0 push-options"),
        packets(f"{OLD} {NEW} refs/heads/a\n{OLD} {NEW} refs/heads/main"),
        packets(f"{OLD} {NEW} HEAD"),
        packets(f"{OLD} {NEW} refs/heads//main"),
        b"0001",
        b"+0x4",
        packets(*[f"{OLD} {NEW} refs/heads/a"] * 11_000),
    ],
    ids=range(8),
)
def test_what_a_server_could_read_otherwise_is_unreadable(body):
    with pytest.raises(Unreadable):
        git.PushReader(REQUEST).read(body + b"0000")


def test_a_push_stays_unreadable_when_it_is_read_again():
    body = packets(f"{OLD} {NEW} refs/heads/a", f"{OLD} {NEW} refs/heads/a/../main") + b"0000"
    content = Content(REQUEST, body)
    for _ in range(2):
        with pytest.raises(Unreadable, match="not valid"):
            content.inspector(git.GitInspector.name).items(content, git.PUSH_VARIABLES)
        content.forget_parsed()


def test_discovery_and_the_probe_need_no_approval_and_one_credential():
    work = "name: work, hosts: a.test, git: {repos: acme/x, push: 'agent/*'}, credential: usual"
    main = "name: main, hosts: a.test, git: {repos: acme/x, push: main}, action: ask, credential: strong"
    for rules, credential in [((work, main), "usual"), ((main,), "strong")]:
        policy = policy_of(*rules, settings=CREDENTIALS)
        for verdict in (discover(policy, "receive"), push(policy)):
            assert (verdict.decision, verdict.credential) == ("allow", credential)
        assert (push(policy, "heads/main").decision, push(policy, "heads/main").credential) == ("ask", "strong")
        for verdict in (
            discover(policy, "upload"),
            discover(policy, "receive", "acme/y"),
            push(policy, "heads/main", "heads/x"),
        ):
            assert verdict.decision == "deny"


def test_a_condition_on_updates_applies_only_to_pushes():
    condition = """when: 'git.updates.all(u, u.ref == "refs/heads/a")'"""
    alone = policy_of(f"name: r, hosts: a.test, {condition}")
    verdicts = [
        push(alone, "heads/a"),
        push(alone, "heads/a", "heads/b"),
        push(alone),
        discover(alone, "receive"),
        on_request(alone),
    ]
    assert [verdict.decision for verdict in verdicts] == ["allow", "deny", "deny", "deny", "deny"]
    keyed = policy_of(f"name: r, hosts: a.test, git: {{repos: acme/x, push: '*'}}, {condition}")
    verdicts = [push(keyed, "heads/a"), push(keyed), discover(keyed, "receive"), push(keyed, "heads/b")]
    assert [verdict.decision for verdict in verdicts] == ["allow", "allow", "allow", "deny"]


@pytest.mark.parametrize(
    "path",
    [
        *("/acme/x/git-receive-pack", "/ACME/X.git/git-receive-pack", "/acme/x.GIT/git-receive-pack"),
        *("/acme/x/.git/git-receive-pack", "/acme//x.git/git-receive-pack", "/acme/%78.git/git-receive-pack"),
        *("/acme/x.git/git-receive-pack/", "/acme/x.git/git-receive-pack.json", "/acme/x.git/git-receive-%70ack"),
        *("/acme/x.git/git-receive-pack?a", "/acme/x.git.git/git-receive-pack", "/acme/x.git/GIT-RECEIVE-PACK"),
    ],
)
def test_no_spelling_takes_a_push_past_a_deny(path):
    policy = policy_of(
        "name: all, hosts: a.test", "name: no, hosts: a.test, git: {repos: acme/x, push: main}, action: deny"
    )
    assert push(policy, "heads/a", "heads/main", path=path).decision == "deny"
    assert [push(policy, "heads/a").decision, discover(policy, "receive").decision] == ["allow", "allow"]


def test_many_capabilities_are_not_copied_for_each_command():
    first = packets(f"{OLD} {NEW} refs/heads/a\0" + " ".join(map(str, range(10_000))))
    whole, reader = first + packets(f"{OLD} {NEW} refs/heads/b", None), git.PushReader(REQUEST)
    assert reader.read(first) is None
    with allocating_under(16 * 1024):
        assert len(reader.read(whole).capabilities) == 10_000


def test_a_ref_may_have_1024_characters():
    policy = policy_of("name: r, hosts: a.test, git: {repos: acme/x, push: '*'}")
    assert push(policy, "heads/" + "x" * 1013).decision == "allow"
    assert "longer than 1024" in push(policy, "heads/" + "x" * 1014).reason
