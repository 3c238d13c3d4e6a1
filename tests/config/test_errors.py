"""A bad file is refused with its name, the line and the cause."""

import pytest
from hypothesis import given

from gatekeeper.config import document
from gatekeeper.config.load import load
from gatekeeper.core.errors import UsageError
from gatekeeper.credentials.sources.checks import check_sources
from gatekeeper.policy.schema import Config
from gatekeeper.sandbox.flags.additions import with_flags
from tests.splits import damaged

RULE = "rules:\n  - name: a\n    hosts: [a.test]\n    "  # the next key is on line 4
CREDENTIAL = "credentials:\n  forge:\n    from: env:FORGE_TOKEN\n    hosts: [a.test]\n    "  # and on line 5
APP = CREDENTIAL + "type: github_app\n    app_id: 1\n    installation_id: 2\n    "  # and on line 8
RAW = RULE + "protocol: tcp\n    ports: [443]\n"

BAD = [
    ("rulez: []", 1, "unknown key 'rulez'; did you mean 'rules'?"),
    ("Rules: []", 1, "did you mean 'rules'?"),
    ("zzz: 1", 1, "the keys here are version, default"),
    ("rules:\n  - name: a\n    host: a.test", 3, "rules[0]: unknown key 'host'; did you mean 'hosts'?"),
    ("rules:\n  - name: a", 2, "the key 'hosts' is missing"),
    ("rules: []\nrules: []", 2, "repeated key 'rules'; it is first given on line 1"),
    (RULE + "hosts: [b.test]", 4, "repeated key 'hosts'; it is first given on line 3"),
    (RULE + "labels: {a: x, a: y}", 4, "repeated key 'a'"),
    ("version: 2", 1, "expected 1, found '2'"),
    ("default: allow", 1, "expected deny or ask"),
    ("- a", 1, "expected keys and values, found a list"),
    ("rules:\n  name: a", 2, "start each item with '- '"),
    ("? [a]\n: b", 1, "expected a key"),
    ("rules: []\n---\nrules: []", 3, "second YAML document"),
    ("rules:\n\t- name: a", 2, "spaces, not tabs"),
    ("version: 1\ndefault:\u00a0deny\nrules: []", 2, "no-break space"),
    ("default:\u00a0deny\nrules: []", 1, "no-break space"),
    ("rules:\n  - name: a\n\u00a0\u00a0\u00a0\u00a0hosts: a.test", 3, "no-break space"),
    ("```yaml\nrules: []\n```", 1, "Markdown fence"),
    ("rules:\n  - name: a\n    hosts: [*.a.test]", 3, "needs quotes"),
    ("rules:\n  - name: a\n    hosts: [a.test\n", 3, "not valid YAML"),
    ("rules: " + "[" * 500 + "]" * 500, 1, "nested more than"),
    ("&a {<<: *a}", 1, "'<<' is nested"),
    ("\n# \x1b", 2, "control character U+001B"),
    ("\r\r# \x1b", 3, "control character U+001B"),
    ("rules: []".encode("utf-32"), 1, "save the file as UTF-8"),
    (b"\n# caf\xe9", 2, "not UTF-8"),
    (b"\xef\xbb\xbf\n\n\xe9", 3, "not UTF-8"),
    ('upstream:\n  ca_files: ["~\\0"]', 2, "NUL"),
    ("rules:\n  - name: a\n    hosts:\n      - a.test\n      - a.*.test", 5, "rules[0].hosts[1]: 'a.*.test' covers"),
    ("rules:\n  - name: a\n    hosts: []", 3, "the list is empty"),
    ("rules:\n  - {name: default, hosts: a.test}", 2, "choose another"),
    ("rules:\n  - {name: a, hosts: 28.198.0.9}", 2, "pool of made-up addresses"),
    (RULE + "ports: [0]", 4, "from 1 to 65535, found '0'"),
    (RULE + "ports: [65536]", 4, "from 1 to 65535"),
    (RULE + "ports: 90-80", 4, "runs backwards"),
    (RULE + "secrets: []", 4, "unknown key 'secrets'"),
    (RULE + "ports: [53]", 4, "can match nothing"),
    (RULE + "users:", 4, "the list is empty"),
    (RULE + "action: alow", 4, "did you mean 'allow'?"),
    (RULE + "action: [deny]", 4, "expected a single value"),
    (RULE + "websocket: maybe", 4, "true or false"),
    (RULE + "methods: GET HEAD", 4, "such as [GET, HEAD]"),
    (RULE + "methods: GET, HEAD", 4, "put several values in brackets"),
    (RULE + "idle_timeout: 10", 4, "not a duration"),
    (RULE + "when:", 4, "has no value"),
    (RULE + 'when: request.methd == "GET"', 4, "did you mean 'request.method'?"),
    (RULE + "when: request.path", 4, "true or false"),
    (RULE + "when: request.path ==", 4, "of the expression"),
    # YAML takes each of these for a tag. Dropping it would turn the condition into its opposite.
    (RULE + 'when: ! request.path.startsWith("/admin")', 4, "put the value in quotes"),
    (RULE + 'when: ! (request.method == "GET")', 4, "put the value in quotes"),
    (RULE + 'when: !request.path.startsWith("/admin")', 4, "put the value in quotes"),
    (RULE + "when: !!(request.port == 80)", 4, "put the value in quotes"),
    (RULE + "when: !(request.port == 80)", 4, "put the value in quotes"),
    (RULE + "credential: forge", 4, "there is no credential 'forge'"),
    (RULE + "severity: low", 4, "only a rule with `action: deny`"),
    (RULE + "protocol: tcp", 4, "needs `ports`"),
    (RULE + "\n  - name: a\n    hosts: b.test", 5, "already named 'a'"),
    (RAW + "    methods: GET", 6, "sees no request"),
    (RAW + "  - {name: b, hosts: '*.test', methods: GET}", 4, "would bypass rule 'b'"),
    (RAW + "  - {name: b, hosts: a.test, methods: PUT, action: deny}", 4, "would bypass rule 'b'"),
    (RAW.replace("a.test", "db-*.a.test") + "  - {name: b, hosts: '*-eu.a.test', methods: GET}", 4, "would bypass"),
    (CREDENTIAL + "type: header", 5, "needs `header`"),
    (CREDENTIAL + "header: Host", 5, "cannot carry a credential"),
    (CREDENTIAL + "username: ada", 5, "only with `type: basic`"),
    (CREDENTIAL + "type: query", 5, "needs `parameter`"),
    (CREDENTIAL + "type: substitute", 5, "needs `env`, the variable that carries its placeholder"),
    (CREDENTIAL + "type: oauth2\n    client_id: a", 5, "needs `token_url`"),
    (CREDENTIAL + "grant: refresh_token", 5, "only with `type: oauth2`"),
    (
        CREDENTIAL.replace("env:FORGE_TOKEN", "exec:true") + "grant: google_service_account\n    type: oauth2",
        5,
        "needs `scopes`",
    ),
    (
        CREDENTIAL + "subject: a\n    type: oauth2\n    client_id: a\n    token_url: https://a.test/",
        5,
        "only with `grant: g",
    ),
    (CREDENTIAL + "token_url: http://auth.test/token", 5, "in the clear"),
    (CREDENTIAL + "token_url: auth.test/token", 5, "is not a URL"),
    (CREDENTIAL + "token_url: https://a:canary@auth.test/", 5, "leave the user and password out"),
    (CREDENTIAL + "cache: 5m", 5, "only to an `exec:` or `vault:` source"),
    (CREDENTIAL + "env: A\n    placeholder: x", 6, "turn up by chance"),
    (APP + "permissions: {}", 8, "all of the installation's"),
    (APP + "repositories: []", 8, "the list is empty"),
    (APP + "repositories: [a/x, b/y]", 8, "one owner"),
    (APP + "permissions: {contents: rw}", 8, "expected read or write or admin"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "vault:secret/a#b"), 3, "needs a `vault` section"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "vault:secret/a"), 3, "vault:MOUNT/PATH#FIELD"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "systemd:../a"), 3, "systemd:NAME"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "exec:cat a|head"), 3, "not run by a shell"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "exec:cat 'a"), 3, "not closed"),
    ("vault: {address: 'https://vault.test'}", 1, "either `token` or `approle`"),
    ("vault: {address: 'https://vault.test', token: 'vault:a/b#c'}", 1, "only a credential can come from Vault"),
    (CREDENTIAL + "placeholder: sk-not-real", 5, "needs `env`"),
    (CREDENTIAL + "\n" + RULE + "credential: froge", 9, "did you mean 'forge'?"),
    (CREDENTIAL.replace("a.test", "'*'"), 4, "list the hosts"),
    (CREDENTIAL.replace("env:FORGE_TOKEN", "file:absent"), 3, "cannot be read"),
    (CREDENTIAL.replace("FORGE_TOKEN", "GATEKEEPER_TEST_UNSET"), 3, "is not set"),
    ("upstream:\n  ca_files: [absent.pem]", 2, "cannot read"),
    ("upstream:\n  ca_files: [rules.yaml]", 2, "does not hold PEM"),
    ("upstream:\n  nameservers: [dns.test]", 2, "not an address"),
    ("upstream:\n  private: [10.0.0.1/8]", 2, "the range is 10.0.0.0/8"),
    ("dns:\n  pool: 127.0.0.0/16", 2, "cannot hold the pool"),
    ("approvals:\n  max_body: 1G", 2, "a size from 0 bytes to 64M, found '1G'"),
    ("limits:\n  connections: 1.000", 2, "write 1 or 1000"),
    ("sandbox: {memory: 16M,5G}", 1, "a comma ends a value"),
    ("sandbox:\n  env: {A: b}", 2, "NAME=value"),
    ("hosts: &h [a.test]", 1, "starts with x-, to hold anchors"),
    (RULE + "x-note: a", 4, "unknown key 'x-note'"),
    (RULE + "users: *nobody", 4, "above the alias, in the same file"),
    (RULE + "users: &u [ada, *u]", 4, "contains itself"),
    (RULE + "<<: [a]", 4, "merges keys and values"),
    (RULE + "<<: {action: ask}\n    <<: {action: deny}", 5, "repeated key '<<'"),
    (RULE + "<<: {action: ask, action: deny}", 4, "repeated key 'action'"),
    (RULE + "users: ada, bob", 4, "several values in brackets"),
    (RULE + "users: ada,bob", 4, "more than one user"),
    (RULE + "users:\n      - ada\n       - bob", 5, "indent every '- '"),
    (RULE + "labels: {team: \u201cweb\u201d}", 4, "curly quotes"),
    (RULE + 'description: "a\\n\\e[2J"', 4, "found U+001B"),
    (RULE + "description: " + "a" * 2001, 4, "1 to 2000"),
    (RULE + "description: Look: money moves", 4, "put a value with ': ' in quotes"),
    (RULE + "description: `rm` is final", 4, "starts with this character"),
    (RULE + 'when: "a" in request.headers', 4, "the whole value in quotes"),
    (RULE + "paths: [/a/{b}]", 4, "needs quotes if it has a bracket"),
    ("rules:\n- name:a\n  hosts: a.test", 2, "a space after the colon"),
    ("rules:\n-name: a\n hosts: a.test", 2, "a space after the dash"),
    ("default:deny", 1, "a space after the colon"),
    ("// ours\nrules: []", 1, "a comment starts with #"),
    ("<<<<<<< HEAD\nrules: []", 1, "merge conflict"),
]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", "a-test-token")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "rules.yaml"


def problems(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    try:
        load(path, check_sources)
    except UsageError as error:
        return str(error).split("\n")
    return []


@pytest.mark.parametrize(("text", "line", "cause"), BAD, ids=[cause for _, _, cause in BAD])
def test_a_mistake_is_reported_once_with_its_line(path, text, line, cause):
    (problem,) = problems(path, text)
    assert problem.startswith(f"{path}:{line}: ")
    assert cause in problem


@pytest.mark.parametrize(
    "text",
    [
        RULE + "ports: [1, 65535]",
        RULE + 'labels: {team: "\u201cweb\u201d"}\n    paths: ["/a, b"]',
        RULE + """when: '! request.path.startsWith("/admin")'""",
        RULE + 'when: request.port == 80 && ! request.path.startsWith("/admin")',
        RULE + "labels: {version: !!str 1}",
        "# a\u00a0comment\n" + RULE,
        CREDENTIAL + "\n" + RULE + "credential: forge",
        RAW + "  - {name: b, hosts: '*.a.test', methods: GET}",
        RAW + "  - {name: b, hosts: a.test, methods: GET, ports: 80}",
        RAW + "    users: ada\n  - {name: b, hosts: a.test, methods: GET, users: bob}",
    ],
)
def test_the_mended_file_loads(path, text):
    assert problems(path, text) == []


def test_problems_are_listed_in_order_up_to_a_limit(path):
    found = problems(path, "".join(f"key{number}: 1\n" for number in range(25)))
    assert [problem.split(":")[1] for problem in found] == [*map(str, range(1, 21)), " and 5 more problems"]


def test_a_pasted_secret_is_not_repeated(path):
    (problem,) = problems(path, CREDENTIAL.replace("env:FORGE_TOKEN", "canary"))
    assert "env:NAME" in problem
    assert "canary" not in problem


def test_merges_cannot_multiply_the_work(path):
    rules = ["- &r0 {name: r0, hosts: a.test}"]
    rules += [f"- &r{n} {{name: r{n}, <<: [{f'*r{n - 1}, ' * 500}]}}" for n in range(1, 5)]
    assert problems(path, "\n".join(["rules:", *rules])) == []


def test_aliased_lists_cannot_multiply_the_work(path):
    lists = ["x-0: &l0 []", *(f"x-{n}: &l{n} [{f'*l{n - 1}, ' * 100}]" for n in range(1, 9))]
    (problem,) = problems(path, "\n".join([*lists, "rules: *l8"]))
    assert "expands to more than" in problem


HOSTS = "x-hosts: &h [" + "a.test, " * 2000 + "]\n"
DOUBLING = "x-0: &l0 [{}]\n" + "".join(f"x-{n}: &l{n} [*l{n - 1}, *l{n - 1}]\n" for n in range(1, 19))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rules: " + "[" * 20_000, "nested more than"),
        (HOSTS + "rules: [" + "{name: a, hosts: *h}, " * 2000 + "]", "expands to more than"),
        ("x-a: &a " + "a" * 50_000 + "\nrules: [" + "*a, " * 2000 + "]", "expands to more than"),
        (DOUBLING + "rules: [" + "{<<: *l18}, " * 2000 + "]", "expands to more than"),
        ("rules: &r [{name: a, hosts: *r}]", "contains itself"),
    ],
    ids=["deep", "wide", "long", "merged", "cycle"],
)
def test_a_file_that_would_take_long_is_refused_before_any_value_is_read(text, cause):
    with pytest.raises(document.TooLarge, match=cause):
        document.parse(text.encode())
    with pytest.raises(ValueError, match=f"{cause}.* at line"):
        document.plain_value(text)


def test_many_rules_may_share_a_long_list():
    text = "x-hosts: &h [" + "a.test, " * 100 + "]\nrules: [" + "{<<: {name: a}, hosts: *h}, " * 1000 + "]"
    assert document.plain_value(text)["rules"] == [{"name": "a", "hosts": ["a.test"] * 100}] * 1000


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_a_file_that_cannot_be_read_stops_start_up(tmp_path, name):
    with pytest.raises(UsageError, match="cannot read the configuration") as refused:
        load(tmp_path / name, check_sources)
    assert str(refused.value).startswith(str(tmp_path / name))


@given(data=damaged((RULE + "ports: &p [443]\n    when: request.port == 443\ndns: {max_bits: 9}\n").encode()))
def test_a_damaged_file_never_gives_a_traceback(path, data):
    for problem in problems(path, data):
        assert problem.startswith(f"{path}:")
        assert problem.isprintable()


@pytest.mark.parametrize(
    ("good", "host", "ports", "bad"),
    [
        ("A.test", "a.test", None, "a.*"),
        ("a.test:22", "a.test", (22,), "a.test:0"),
        ("[2001:db8::1]:8443", "2001:db8::1", (8443,), "[2001:db8::1]:53"),
        ("2001:db8::1", "2001:db8::1", None, "https://a.test"),
    ],
)
def test_allow_flags_are_checked_like_rules(good, host, ports, bad):
    assert [(rule.hosts, rule.ports) for rule in with_flags(Config(), [good], []).rules] == [((host,), ports)]
    with pytest.raises(UsageError, match=r"^--allow"):
        with_flags(Config(), [bad], [])
