"""A deny or an ask that cannot match fails at load with the right spelling, and that spelling stops the request."""

import json

import pytest

from gatekeeper.config import checks, document
from gatekeeper.config.reader import Reader
from gatekeeper.http.http1 import heads
from gatekeeper.policy import schema
from gatekeeper.policy.cel import variables
from gatekeeper.policy.cel.variables import VARIABLES
from gatekeeper.policy.mistakes.rules import mistakes
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.simulator import Simulator
from gatekeeper.tools.rules.specs import CrossingSpec, McpCall, probe_of
from tests.policy.judging import NOON, on_request, on_tunnel, policy_of

STOPPING = pytest.mark.parametrize("action", ["deny", "ask"])


def read(keys):
    hosts = "" if "hosts:" in keys else "hosts: a.test, "
    reader = Reader()
    return reader.read(document.parse(f"rules: [{{name: r, {hosts}{keys}}}]".encode()), schema.Config), reader.problems


def refusal(keys):
    """What stops the load, or nothing."""
    config, problems = read(keys)
    return "\n".join([each.cause for each in problems] if problems else [cause for _, cause in checks.check(config)])


def warnings(keys):
    return "\n".join(each.cause for each in mistakes(Rule(read(keys)[0].rules[0])))


def when(source):
    return f"when: {json.dumps(source)}"


def decision(rule, **asked):
    """Beside an allow for everything."""
    policy = policy_of("name: all, hosts: a.test, ports: [80, 443, 8443]", f"name: r, hosts: a.test, {rule}")
    return Simulator(policy.compiled).outcome(probe_of(CrossingSpec(**asked), NOON)).verdict.decision


def get(target, method="GET", **more):
    return {"request": f"{method} https://a.test{target}", **more}


def push(ref, repository="acme/x", **more):
    return get(f"/{repository}.git/git-receive-pack", "POST", push=(ref,), **more)


def call(tool):
    return get("/mcp", "POST", mcp=McpCall(tool=tool))


def refs(pattern):
    return f"git: {{repos: acme/x, push: {pattern}}}"


def repos(pattern):
    return f"git: {{repos: {pattern}, push: '*'}}"


@STOPPING
@pytest.mark.parametrize(
    ("wrong", "advice", "right", "stopped", "twin"),
    [
        ("methods: [DELTE]", "did you mean DELETE?", "methods: [delete]", get("/", "DELETE"), get("/")),
        ("methods: [PUT, PSOT]", "did you mean POST?", "methods: [PUT, POST]", get("/", "POST"), get("/")),
        ("methods: [ANY], paths: /a", "leave `methods` out", "paths: /a", get("/a", "PUT"), get("/b")),
        (
            "methods: [ZAP]",
            'request.method.matches("^ZAP$")',
            when('request.method.matches("^ZAP$")'),
            get("/", "ZAP"),
            get("/"),
        ),
        ("paths: ['/{a,b}']", '["/a", "/b"]', "paths: [/a, /b]", get("/b"), get("/c")),
        ("paths: ['/x/(a|b)/**']", '["/x/a/**", "/x/b/**"]', "paths: ['/x/b/**']", get("/x/b/c"), get("/x/c")),
        ("paths: ['/a/{user-id}']", "write *", "paths: ['/a/*']", get("/a/7"), get("/a")),
        ("paths: ['/a/<id>']", "write *", "paths: ['/a/*']", get("/a/7"), get("/a")),
        ("paths: ['/v[12]']", "write %5B", "paths: ['/v%5B12%5D']", get("/v[12]"), get("/v1")),
        ("paths: ['/a/.*']", "write /a/**", "paths: ['/a/**']", get("/a/b/c"), get("/b")),
        ("paths: ['/a/.*']", "or /a/%2E*", "paths: ['/a/%2E*']", get("/a/.env"), get("/a/env")),
        ("paths: ['/a/...']", "write /a/**", "paths: ['/a/**']", get("/a/b/c"), get("/b")),
        (refs("['!agent/*']"), "allow only 'agent/*'", refs("main"), push("main"), push("agent/a")),
        (refs("['{main,next}']"), '["main", "next"]', refs("[main, next]"), push("next"), push("a")),
        (refs("origin/main"), "write refs/heads/main", refs("refs/heads/main"), push("main"), push("a")),
        (refs("refs/main"), "write refs/heads/main", refs("refs/heads/main"), push("main"), push("a")),
        (refs("refs/head/main"), "write refs/heads/main", refs("main"), push("main"), push("a")),
        (refs("+main"), "write refs/heads/main", refs("main"), push("main"), push("a")),
        (refs("'tags/*'"), "write refs/tags/*", refs("'refs/tags/*'"), push("refs/tags/v1"), push("a")),
        (refs("refs/tags"), "write refs/tags/*", refs("'refs/tags/*'"), push("refs/tags/v1"), push("a")),
        (refs("'release-.*'"), "not a regular", refs("'release-*'"), push("release-1"), push("a")),
        (repos("a.test/acme/x"), "without its host: acme/x", repos("acme/x"), push("a"), push("a", "acme/y")),
        (repos("'acme/{x,z}'"), '["acme/x", "acme/z"]', repos("[acme/x]"), push("a"), push("a", "acme/y")),
        ("users: ['*'], paths: /a", "leave `users` out", "paths: /a", get("/a"), get("/b")),
    ],
)
def test_a_key(wrong, advice, right, stopped, twin, action):
    assert advice in refusal(f"action: {action}, {wrong}")
    assert [decision(f"action: {action}, {right}", **asked) for asked in (stopped, twin)] == [action, "allow"]


@STOPPING
@pytest.mark.parametrize(
    ("form", "wrong", "right", "stopped", "twin"),
    [
        ("git.updates.exists(u, u.ref == %s)", "main", "refs/heads/main", push("main"), push("a")),
        ('git.updates.exists(u, u["ref"] in [%s])', "heads/main", "refs/heads/main", push("main"), push("a")),
        ("%s in git.updates.map(u, u.ref)", "main", "refs/heads/main", push("main"), push("a")),
        ("git.updates[0].ref.startsWith(%s)", "rel/", "refs/heads/rel/", push("rel/1"), push("a")),
        ("[%s].exists(b, git.updates.exists(u, b == u.ref))", "main", "refs/heads/main", push("main"), push("a")),
        ("git.updates.filter(u, u.ref == %s).size() > 0", "tags/v", "refs/tags/v", push("refs/tags/v"), push("v")),
        ("git.service == %s", "push", "git-receive-pack", push("a"), get("/")),
        ("git.repository == %s", "/acme/x.git", "acme/x", push("a"), push("a", "acme/y")),
        ("request.method == %s", "delete", "DELETE", get("/", "DELETE"), get("/")),
        ("%s == .request.method", "DELTE", "DELETE", get("/", "DELETE"), get("/")),
        ("request.method in {%s: 1}", "Put", "PUT", get("/", "PUT"), get("/")),
        ("request.method.lowerAscii() == %s", "PUT", "put", get("/", "PUT"), get("/")),
        ('request.path == "/x" || request.path.startsWith(%s)', "admin", "/admin", get("/admin"), get("/")),
        ("request.path == %s", "https://a.test/admin", "/admin", get("/admin"), get("/")),
        ("request.path.lowerAscii().contains(%s)", "Keys", "keys", get("/KEYS"), get("/")),
        ('request.host == %s && request.path == "/a"', "https://A.test:443/", "a.test", get("/a"), get("/")),
        ('request.host.endsWith(%s) && request.path == "/a"', ".test.", ".test", get("/a"), get("/")),
        ("request.scheme == %s", "HTTPS", "https", get("/"), {"request": "GET http://a.test/"}),
        ("%s in request.headers", "X-Admin", "x-admin", get("/", headers={"x-admin": ("1",)}), get("/")),
        ("request.headers[?%s].hasValue()", "x_admin", "x-admin", get("/", headers={"x-admin": ("1",)}), get("/")),
        ("request.headers.exists(h, h.startsWith(%s))", "X-", "x-", get("/", headers={"x-a": ("1",)}), get("/")),
        ("%s in request.query", "force=true", "force", get("/?force=true"), get("/?a")),
        ('%s in request.query["a"]', "b%2Fc", "b/c", get("/?a=b%2Fc"), get("/?a=b")),
        (
            "graphql.operation == %s",
            "Mutation",
            "mutation",
            *(get("/", "POST", graphql=document) for document in ("mutation {a}", "{a}")),
        ),
        (
            "%s in graphql.fields",
            "mutation.wipe",
            "wipe",
            *(get("/", "POST", graphql=document) for document in ("mutation {wipe}", "{a}")),
        ),
        ("mcp.method == %s", "tool/call", "tools/call", call("a"), get("/mcp", "POST", mcp=McpCall("ping"))),
        ("mcp.tool == %s", "mcp__mail__send", "send", call("send"), call("read")),
        ("%s in sandbox.labels", "team=a", "team", get("/", labels={"team": "a"}), get("/")),
    ],
)
def test_a_literal_in_a_condition(form, wrong, right, stopped, twin, action):
    assert refusal(f"action: {action}, {when(form % json.dumps(wrong))}").endswith(f'write "{right}"')
    rule = f"action: {action}, {when(form % json.dumps(right))}"
    assert [decision(rule, **asked) for asked in (stopped, twin)] == [action, "allow"]


NEVER_TRUE = [
    ('request.path.contains("?force")', "request.query"),
    ('request.path.contains("force=true")', "request.query"),
    ('request.path == "/admin/*"', "no wildcard"),
    ('request.path.startsWith("/repos/${labels.repo}")', "braces"),
    ('request.host == "*.test"', "no wildcard"),
    ('mcp.tool in ["delete_*"]', "no wildcard"),
    ('mcp.method == "send_mail"', "`mcp.tool`"),
    ('"transfer-encoding" in request.headers', "one hop"),
    ("has(request.headers.user_agent)", '"user-agent"'),
    ('git.updates.exists(u, u.new == "")', 'matches("^0+$")'),
    ('git.updates.exists(u, u.old == "0000000")', 'matches("^0+$")'),
    ('git.updates.exists(u, "forced" in u)', "one of ref, old, new"),
    ('"--force" in git.options', "are not sent"),
    ('"repository.issues" in graphql.fields', "root fields"),
    ('"owner/login" in graphql.leaves', '"owner.login"'),
    ('"$owner" in graphql.variables', '"owner"'),
    ('"mutation" in graphql.fields', "`graphql.operation`"),
    ('mcp.tool == "send, delete"', "one name"),
    ('request.method in ["PUT, POST"]', "one word"),
    ('request.headers["upgrade"] == ["WebSocket"]', '"websocket"'),
    ('request.path.matches("^/v1/*/keys")', '"^/v1/[^/]+/keys"'),
    ('request.path.matches("(?i)^Admin")', '"/admin"'),
    ('sandbox.id == "ci"', "label"),
    ('sandbox.user == "ci-*"', "no wildcard"),
    ('git.updates.exists(u, u.ref.matches("^(main|master)$"))', '"refs/heads/main"'),
    ('git.updates.exists(u, u.ref.matches("^release/.+"))', '"refs/heads/release/"'),
    ('request.path.matches("^admin/")', '"/admin/"'),
    ('request.path.matches("/^\\\\/admin/")', "no slashes around it"),
    ('request.path.matches(r"/a\\?b=")', "request.query"),
    ('request.path.matches("\\badmin")', "backspace"),
    ('request.method.matches("put|post")', "upper case"),
    ('graphql.operation.matches("^Mut")', "one of query"),
    ("now.getDayOfWeek() in [6, 7]", "from 0 to 6"),
    ("now.getMonth() == 12", "from 0 to 11"),
    ("now.getHours() >= 24", "from 0 to 23"),
    ("request.port == 80443", "from 1 to 65535"),
    ('now.getHours("Europe/Paris") >= 22 && now.getHours("Europe/Paris") < 6', "did you mean ||"),
    ('request.method == "PUT" && request.json.a && request.method == "POST"', "did you mean ||"),
    ('request.path.startsWith("/a") && request.path.startsWith("/b")', "did you mean ||"),
]


@pytest.mark.parametrize(("source", "advice"), NEVER_TRUE)
def test_what_is_never_true_stops_the_load_only_where_it_would_let_more_through(source, advice):
    for action, condition in (("deny", source), ("ask", source), ("allow", f"!({source})")):
        assert advice in refusal(f"action: {action}, {when(condition)}")
    assert refusal(when(source)) == ""
    assert advice in warnings(when(source))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        (refs("['*', '!main']"), "put 'main' in a rule with `action: deny`"),
        (repos("['acme/*', '!acme/secret']"), "put 'acme/secret' in a rule"),
        (when('git.updates.all(u, u.ref != "main")'), '"refs/heads/main"'),
        (when('request.method != "PUT" || request.method != "DELETE"'), "did you mean &&"),
        (when('request.method == "delete" ? false : true'), '"DELETE"'),
        (when("now.getHours() >= 8 || now.getHours() < 18"), "did you mean &&"),
        ("action: deny, methods: GET, " + when('request.method == "PUT"'), "never true with the rule's"),
        ("action: deny, paths: '/a/**', " + when('request.path == "/b"'), "never true with the rule's"),
        ("action: deny, " + when('request.host == "b.test"'), "never true with the rule's"),
        ("action: deny, methods: PUT, " + refs("main"), "a push is a POST"),
        ("action: deny, paths: /acme/x.git, " + refs("main"), "`git.repos` in place of `paths`"),
        ("action: deny, " + when('request.method == "DELETE" || git.repository == "a/b"'), "a rule of its own"),
        ("action: deny, " + when('git.repository == "a/b" || size(git.options) > 0'), "to pushes"),
        ("action: deny, " + refs("HEAD"), "never HEAD"),
        ("action: deny, " + refs("all"), 'write "*"'),
        ("action: deny, " + refs("'main,next'"), "[main, next]"),
        ("action: deny, " + refs("main.lock"), "no such name"),
        ("action: deny, paths: ['/a,/b']", "an item of its own"),
        ("action: deny, paths: ['/a$']", "no special meaning"),
        ("action: deny, paths: ['/!(public)/**']", "no special meaning"),
        ("action: deny, users: ['!ada']", "allow only 'ada'"),
        ("action: deny, users: ['@staff']", "list each user"),
        ("action: deny, labels: {team: '*'}", "sandbox.labels"),
        ("action: deny, users: [1000]", "the name of user 1000"),
        ("action: deny, paths: ['*.zip']", "as in /**/*.zip"),
        ("action: deny, paths: ['!/public/**']", "a list has no '!'"),
        ("action: deny, paths: ['/r/$labels.repo/**']", "${labels.NAME}"),
        ("action: deny, " + refs("--force"), "does not send flags"),
        ("action: deny, " + refs("tags"), "refs/tags/*"),
        ("action: deny, hosts: github.com, " + repos("'acme/x/*'"), "OWNER/NAME"),
        ("action: deny, " + when('mcp.method == "tools/list" && mcp.tool == "a"'), "never true"),
        ("action: deny, hosts: any", 'write "*"'),
        ("action: deny, hosts: 0.0.0.0", "0.0.0.0/0"),
        ("action: ask, hosts: github.com, " + repos("widgets"), '"*/widgets"'),
    ],
)
def test_other_open_doors(keys, advice):
    assert advice in refusal(keys)


@pytest.mark.parametrize("keys", ["methods: [GET, DELTE]", "paths: ['/{a,b}']", refs("origin/main"), "users: '*'"])
def test_an_allow_that_only_refuses_too_much_loads_with_a_warning(keys):
    assert (refusal(keys), bool(warnings(keys))) == ("", True)


@pytest.mark.parametrize("action", ["allow", "ask", "deny"])
@pytest.mark.parametrize(
    "keys",
    [
        "methods: [PROPFIND, PURGE, LIST, m-search]",
        "paths: ['/**/.*', '/a.*', '/$batch', '/Users(1)', '/a,b', '/v1/*:run', '/my file', '/${labels.repo}/**']",
        refs("['v1.*', 'release/**', 'refs/for/*', 'refs/*', 'refs/remotes/*', 'upstream/main', '${labels.b}', 'c++']"),
        repos("['acme/.github', '~ada/x', 'scm/**', '${labels.repo}', 'org/p/_git/*']"),
        "users: ['ada@corp.test', 'CORP\\ada', 'build$'], labels: {repo: a/b, note: 'a, b'}",
        "paths: '/acme/**', methods: POST, " + refs("main"),
        when('git.updates.exists(u, u.ref in ["main", "refs/heads/main"])'),
        when(
            'git.updates.exists(u, u.ref.endsWith("/main") || u.ref.startsWith("refs/tags") || u.ref.matches("main$"))'
        ),
        when('["main"].exists(b, git.updates.exists(u, u.ref == "refs/heads/" + b))'),
        when('git.updates.exists(u, u.new.matches("^0+$") || u.ref.matches("^refs/(heads|tags)/v"))'),
        when('git.updates.exists(u, u.ref == "refs/heads/a") && git.updates.exists(u, u.ref == "refs/heads/b")'),
        when('[{"method": "get"}].exists(request, request.method == "get")'),
        when('request.method.matches("(?i)^put$") || request.method.lowerAscii() in ["post"]'),
        when('request.path.matches("^/?admin") || request.path.matches("^a?/b") || request.path.matches("a|^/b")'),
        when('request.path.contains("/year=2020")'),
        when('request.path.startsWith("/a") && request.path.startsWith("/a/b") && !request.path.endsWith("/")'),
        when('request.json.method == "get" && request.json.path == "a?*" && "A" in request.json'),
        when("request.json.n > 1 && request.json.n < 2"),
        when('"api_key" in request.headers || "upgrade" in request.headers || "a[]" in request.query'),
        when('mcp.method in ["", "acme/sync", "notifications/x"] || mcp.method.lowerAscii() == "logging/setlevel"'),
        when("now.getHours() >= 22 || now.getHours() < 6 || now.getHours() >= 8 && now.getHours() < 24"),
        when('request.host.endsWith(".test") && request.host != "b.test" && request.host != "2001:db8::1"'),
    ],
)
def test_what_can_match_is_left_alone(keys, action):
    assert (refusal(f"action: {action}, {keys}"), warnings(f"action: {action}, {keys}")) == ("", "")


def test_a_deny_can_be_switched_off():
    for source in ("false", 'false && request.path == "/a"'):
        assert (refusal(f"action: deny, {when(source)}"), warnings(when(source))) == ("", "the condition is never true")


@STOPPING
@pytest.mark.parametrize(
    ("keys", "stopped", "twin"),
    [
        ("git: {repos: ['*'], push: main}", push("main", "group/sub/x"), push("a")),
        (refs("'*'"), push("refs/tags/v1"), push("a", "acme/y")),
        ("methods: POST", {"request": "POST https://a.test:8443/"}, {"request": "GET https://a.test:8443/"}),
        (when("request.port == 8443"), {"request": "GET https://a.test:8443/"}, get("/")),
        (when('request.path.startsWith("/admin")'), get("/Admin/x"), get("/x/admin")),
        (when('request.path in ["/a", "/b/"]'), get("/A/"), get("/a/b")),
        (when('request.path.contains("/keys") && request.path.endsWith(".pem")'), get("/KEYS/a.PEM"), get("/KEYS")),
        (when('!request.path.startsWith("/Repos/")'), get("/repos/a"), get("/Repos/a")),
        (when('git.repository == "acme/x"'), push("a", "Acme/X"), push("a", "acme/y")),
        *(
            ("git: {repos: acme/x, fetch: true}", get(f"/acme/x{end}"), get(f"/acme/y{end}"))
            for end in (
                ".git/info/refs",
                f"/objects/ab/{'c' * 38}",
                ".git/info/lfs/objects/batch",
                "/git-upload-archive",
            )
        ),
        (when('"git.service" in request.query'), get("/?git.service"), get("/")),
    ],
)
def test_it_does_what_was_plainly_meant(keys, stopped, twin, action):
    assert [decision(f"action: {action}, {keys}", **asked) for asked in (stopped, twin)] == [action, "allow"]


@STOPPING
def test_every_host_includes_the_addresses_that_other_rules_open(action):
    web, raw = "name: web, hosts: 11.0.0.1, ports: 8443", "name: raw, hosts: 11.0.0.1, ports: 22, protocol: tcp"
    policy = policy_of(web, raw, f"name: r, hosts: '*', methods: DELETE, action: {action}")
    asked = [("DELETE", 8443), ("GET", 8443), ("DELETE", 443)]
    found = [on_request(policy, method, host="11.0.0.1", port=port).decision for method, port in asked]
    assert found == [action, "allow", "deny"]
    assert on_tunnel(policy, "11.0.0.1", 22).decision == "allow"
    for team, expected in (("web", action), ("data", "allow")):
        policy = policy_of(raw, f"name: r, hosts: '*', labels: {{team: web}}, action: {action}", labels={"team": team})
        assert on_tunnel(policy, "11.0.0.1", 22).decision == expected


def test_what_an_allow_rules_out_is_ruled_out_in_any_case():
    source = 'request.path.startsWith("/a") && !request.path.contains("/keys")'
    policy = policy_of(f"name: r, hosts: a.test, {when(source)}")
    assert [on_request(policy, target=path).decision for path in ("/a/B", "/a/Keys", "/A/b")] == [
        "allow",
        "deny",
        "deny",
    ]


@pytest.mark.parametrize("keys", ["", "action: ask, "])
def test_no_git_rule_opens_the_dumb_protocol(keys):
    policy = policy_of(f"name: r, hosts: a.test, {keys}git: {{repos: acme/x, fetch: true}}")
    assert on_request(policy, target="/acme/x.git/info/refs").decision == "deny"
    assert on_request(policy, target="/acme/x.git/info/refs?service=git-upload-pack").decision != "deny"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        *(
            (key, f"`{key.partition(':')[0]}` cannot apply")
            for key in ("methods: GET", "paths: /a", "allow_body: true")
        ),
        ("git: {repos: a/b, fetch: true}", "`git` cannot apply"),
        ("credential: k", "`credential` cannot apply"),
        (when('request.path == "/a"'), "`when` cannot apply"),
        ("budget: {requests: 1/m}", "`budget.requests` cannot apply"),
        ("action: ask", "only an allow"),
        ("action: deny", "only an allow"),
        ("protocol: tcp, ports: 22", "raw TCP"),
    ],
)
def test_passthrough_is_refused_beside_a_key_that_needs_a_request(keys, cause):
    assert cause in refusal(f"tls: passthrough, {keys}")
    assert refusal("tls: passthrough, budget: {bytes: 1M}, " + when('sandbox.user == "ada"')) == ""


@pytest.mark.parametrize("word", ["acme", "x", "ac*"])
def test_a_lone_word_in_a_deny_is_an_owner_or_a_name(word):
    rule = f"action: deny, git: {{repos: '{word}'}}"
    assert [decision(rule, **push("a", name)) for name in ("acme/x", "other/y")] == ["deny", "allow"]


def test_the_tables_cover_what_the_proxy_hides_and_every_variable_with_a_form():
    assert {name.decode() for name in heads.NOT_FORWARDED if b"_" not in name} - {"host", "upgrade"} == (
        variables.UNSEEN_HEADERS
    )
    unchecked = {
        name for name in VARIABLES if not any(each.startswith(name) for each in {*variables.CHECKS, *variables.RANGES})
    }
    assert {name for name in unchecked if VARIABLES[name].type != "bool"} == {"request.json", "mcp.arguments"}
