"""However costly a request is, little is done between two of the places at which judging can be suspended."""

import gzip
import json
import sys
from contextvars import copy_context

import jiter
import pytest

from gatekeeper.core import limits
from gatekeeper.core.pacing import PACER
from gatekeeper.policy.credentials import token_requests
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.model import Request
from tests.policy.judging import on_request, policy_of

MANY = 30_000
MOST_CALLS = 20_000  # of functions, Python's and built-in: a few milliseconds
FORM = "application/x-www-form-urlencoded"
TOOLS = "when: size(model.server_tools) == 0"


class Counter:
    def __init__(self):
        self.calls = self.most = self.asides = 0

    def count(self, _, event, __):
        self.calls += event.endswith("call")

    def pause(self):
        self.most, self.calls = max(self.most, self.calls), 0

    def aside(self, call, _):
        self.asides += 1
        return call()


def judged(rule, body, target="/v1/messages", media_type="application/json", headers=(), others=()):
    def judge():
        PACER.set(counter)
        sys.setprofile(counter.count)
        try:
            return on_request(
                policy, "POST", target, headers=[(b"content-type", media_type.encode()), *headers], body=body
            )
        finally:
            sys.setprofile(None)

    policy, counter = policy_of(f"name: a, hosts: a.test, {rule}", *others), Counter()
    on_request(policy, "POST", target, body=b'{"query": "{a}"}')  # which imports and compiles
    assert copy_context().run(judge).decision == "allow"
    counter.pause()
    return counter


def text(value):
    return json.dumps(value).encode()


KEYS = {f"k{n}": n for n in range(MANY)}
CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": KEYS} | KEYS}


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        ("when: request.json.ok", {"ok": True, "a": [{"b": "\0"}] * MANY}),
        ("when: request.json.ok", {"ok": True, "OK": True, "a": [2**70] * MANY} | KEYS),
        ("when: mcp.tool == 'a' && mcp.arguments.k1 == 1", CALL),
        ("when: graphql.operation == 'query'", {"query": "{" + "a " * 5000 + "}"}),
        ("when: size(graphql.leaves) == 1", {"query": "{a(b: [" + "1 " * 3000 + "]) {c}}", "variables": KEYS}),
        (TOOLS, {"messages": [{"type": "tool_use", "input": {}}] * MANY} | KEYS),
        (TOOLS, {"tools": [{"type": "function"}] * 5000 + [{"type": "function"} | KEYS]}),
    ],
    ids=["NUL", "respelt", "MCP", "GraphQL", "arguments", "prompt", "tools"],
)
def test_json_of_every_protocol(rule, value):
    assert judged(rule, text(value)).most < MOST_CALLS


def test_a_form():
    assert judged("when: size(request.form) == 1", b"a=" + b"%41" * 100_000, media_type=FORM).most < MOST_CALLS


@pytest.mark.parametrize("place", [0, *range(65_500, 65_540, 7), 200_000])
def test_a_long_form_is_searched_for_a_registrys_scope_in_pieces_that_overlap(place):
    request = Request("POST", "https", "a.test", 443, "/", [(b"content-type", FORM.encode())])
    for scope, is_found in (b"repository", True), (b"other", False):
        assert token_requests.is_for_registry(request, b"a" * place + b"&scope=%b:a" % scope) == is_found


def test_a_push():
    body = git.push_body([f"refs/heads/b{n}" for n in range(3000)])
    assert judged("git: {repos: a, push: 'b*'}", body, "/a.git/git-receive-pack", git.PUSH_REQUEST).most < MOST_CALLS


def test_many_rules():
    others = [f"name: r{n}, hosts: a.test, when: request.path.contains('x')" for n in range(2000)]
    assert judged("methods: POST", b"", others=others).most < MOST_CALLS


def test_the_parser_is_given_a_long_text_in_pieces(monkeypatch):
    sizes, parse = [], jiter.from_json
    monkeypatch.setattr(jiter, "from_json", lambda data, **options: sizes.append(len(data)) or parse(data, **options))
    judged("when: request.json.ok", text({"ok": True, "a": [[1, 2]] * MANY}))
    assert 0 < max(sizes) < 64 * limits.KIB


@pytest.mark.parametrize(
    ("condition", "encoding", "asides"),
    [
        ("request.json.a[0] == 1", b"identity", 0),
        ("request.json.a[0] == 1", b"gzip", 1),
        ("request.json.a.all(each, each == 1)", b"identity", 1),
    ],
)
def test_loops_and_unpacking_are_done_aside(condition, encoding, asides):
    body = (gzip.compress if encoding == b"gzip" else bytes)(text({"a": [1]}))
    assert judged(f"when: '{condition}'", body, headers=[(b"content-encoding", encoding)]).asides == asides
