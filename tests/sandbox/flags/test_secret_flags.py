"""Which requests are allowed, and which get the credential, when `--secret` stands beside other rules."""

import pytest

from gatekeeper.config.load import load
from gatekeeper.core.errors import UsageError
from gatekeeper.credentials.sources.checks import check_sources
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.content import Content
from gatekeeper.policy.model import Identity, Request
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.sandbox.flags.additions import with_flags
from gatekeeper.sandbox.flags.preset_flags import expand

OWN = "credentials: {own: {from: env:B_KEY, hosts: a.x.test}}\n"
READ = "{name: read, hosts: a.x.test, methods: GET}"


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.setenv("A_KEY", "0123456789")
    monkeypatch.setenv("B_KEY", "9876543210")

    def configure(text, secrets, uses=(), **flags):
        (tmp_path / "main.yaml").write_text(text or "version: 1")
        config = load(tmp_path / "main.yaml", check_sources)
        return with_flags(config, secrets=secrets.split(), presets=expand(uses, config.sandbox.workspace), **flags)

    return configure


def outcome(config, line):
    request = Request.to(*line.split())
    host_rules = SandboxPolicy(Policy(config), Identity("s", "me", "me", {})).for_host(request.host, request.port)
    verdict = host_rules.judge_request(Content(request, b""), 1.8e9)
    return "deny" if verdict.decision == "deny" else f"{verdict.decision} {verdict.credential}"


CASES = {
    "no rule": ("", "A_KEY@a.x.test", {"POST https://a.x.test/": "allow A_KEY", "GET http://a.x.test/": "deny"}),
    "a narrow rule": (
        f"rules: [{READ}]",
        "A_KEY@a.x.test",
        {
            "GET https://a.x.test/": "allow A_KEY",
            "POST https://a.x.test/": "deny",
            "GET http://a.x.test/": "allow None",
        },
    ),
    "wildcards that share some hosts": (
        "rules: [{name: read, hosts: 'a-*.x.test', methods: GET}]",
        "A_KEY@*-eu.x.test",
        {
            "GET https://a-eu.x.test/": "allow A_KEY",
            "POST https://a-eu.x.test/": "deny",
            "GET https://a-us.x.test/": "allow None",
            "GET https://b-eu.x.test/": "deny",
        },
    ),
    "a wildcard in the rule": (
        "rules: [{name: read, hosts: '*.x.test', methods: GET, ports: [443, 8443]}]",
        "A_KEY@a.x.test B_KEY@b.x.test:8443",
        {
            "GET https://a.x.test/": "allow A_KEY",
            "POST https://a.x.test/": "deny",
            "GET https://a.x.test:8443/": "allow None",
            "GET https://b.x.test:8443/": "allow B_KEY",
            "GET https://c.x.test/": "allow None",
        },
    ),
    "a wildcard in the secret": (
        f"rules: [{READ}]",
        "A_KEY@*.x.test",
        {"GET https://a.x.test/": "allow A_KEY", "POST https://a.x.test/": "deny", "GET https://b.x.test/": "deny"},
    ),
    "one host with a rule and one without": (
        f"rules: [{READ}]",
        "A_KEY@a.x.test A_KEY@b.x.test",
        {"POST https://a.x.test/": "deny", "POST https://b.x.test/": "allow A_KEY"},
    ),
    "an ask": (
        "rules: [{name: write, hosts: '*', methods: POST, action: ask}]",
        "A_KEY@a.x.test",
        {"POST https://a.x.test/": "ask A_KEY", "PUT https://a.x.test/": "deny", "POST https://b.x.test/": "ask None"},
    ),
    "an ask without ports": (
        "rules: [{name: a, hosts: a.x.test, ports: 8443}, {name: b, hosts: a.x.test, methods: POST, action: ask}]",
        "A_KEY@a.x.test:8443",
        {"POST https://a.x.test:8443/": "ask A_KEY", "POST https://a.x.test/": "ask None"},
    ),
    "only a deny": (
        "rules: [{name: keep, hosts: a.x.test, methods: DELETE, action: deny}]",
        "A_KEY@a.x.test",
        {"POST https://a.x.test/": "allow A_KEY", "DELETE https://a.x.test/": "deny"},
    ),
    "asking by default": (
        f"default: ask\nrules: [{READ}]",
        "A_KEY@a.x.test A_KEY@b.x.test",
        {"POST https://a.x.test/": "deny", "GET https://b.x.test/": "allow A_KEY", "GET https://c.x.test/": "ask None"},
    ),
    "a rule that has expired": (
        "rules: [{name: old, hosts: a.x.test, expires: 2020-01-01}]",
        "A_KEY@a.x.test",
        {"GET https://a.x.test/": "deny"},
    ),
    "a rule for other sandboxes": (
        "rules: [{name: theirs, hosts: a.x.test, labels: {team: b}}]",
        "A_KEY@a.x.test",
        {"GET https://a.x.test/": "deny"},
    ),
    "a rule with its own credential": (
        f"{OWN}rules: [{READ}, {{name: own, hosts: a.x.test, paths: /own, credential: own}}]",
        "A_KEY@a.x.test",
        {"GET https://a.x.test/": "allow A_KEY", "GET https://a.x.test/own": "allow own"},
    ),
    "a preset in the file": (
        "presets: [{use: anthropic, with: {host: a.x.test}}]",
        "A_KEY@a.x.test",
        {
            "POST https://a.x.test/v1/messages": "allow A_KEY",
            "GET https://a.x.test/api/hello": "allow None",
            "POST https://a.x.test/v1/files": "deny",
        },
    ),
    "a preset's download hosts": (
        "presets: [{use: python, with: {hosts: a.x.test, download_hosts: b.x.test}}]",
        "A_KEY@*.x.test",
        {"GET https://a.x.test/simple/a/": "allow A_KEY", "GET https://b.x.test/a-1.whl": "allow None"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rules_get_the_credential_and_nothing_more_is_allowed(configured, case):
    text, secrets, wanted = CASES[case]
    config = configured(text, secrets)
    assert {line: outcome(config, line) for line in wanted} == wanted


def test_allow_opens_the_rest_of_a_presets_host(configured):
    config = configured("", "A_KEY@a.x.test", uses=["anthropic:host=a.x.test"], allow=["a.x.test"])
    assert outcome(config, "POST https://a.x.test/v1/files") == "allow A_KEY"


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", {"uses": ["github:host=a.x.test"]}, "needs the parameter 'repo'"),
        ("presets: [{use: gitlab, with: {host: a.x.test}}]", {}, "needs the parameter 'repo'"),
        ("", {"uses": ["huggingface:hosts=a.x.test"]}, "needs the parameter 'repo'"),
        ("", {"uses": ["npm:hosts=b.x.test,download_hosts=a.x.test"]}, "never sends a credential"),
        ("", {"uses": ["containers:hosts=a.x.test,auth_hosts=b.x.test"]}, "never sends a credential"),
        ("", {"uses": ["apt:hosts=a.x.test"]}, "credential=VARIABLE"),
        ("", {"allow": ["a.x.test:8443"]}, "not on port 443.*--allow a.x.test:443"),
        ("", {"passthrough": ["*.x.test"]}, "unread"),
        (OWN + "rules: [{name: a, hosts: a.x.test, credential: own}]", {}, "it has the credential 'own'"),
    ],
)
def test_a_secret_that_no_rule_can_carry_says_what_is_missing(configured, text, flags, cause):
    with pytest.raises(UsageError, match=cause):
        configured(text, "A_KEY@a.x.test", **flags)
