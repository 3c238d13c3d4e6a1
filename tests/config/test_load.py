"""`include` and `presets`, and the values of the keys that shape a rule."""

import re
import textwrap

import pytest

from gatekeeper.config.load import load
from gatekeeper.core.errors import UsageError
from gatekeeper.policy.schema import Config
from tests.config.flags import with_presets

PRESET = """
    description: A wiki
    parameters:
      hosts: {description: its hosts, required: true}
      space: {description: a space to read, default: "*"}
      edit: {description: pages to edit, needs: space}
    rules:
      - {name: read, hosts: "${hosts}", paths: ["/${space}/**", "/api/${space.encoded}"], credential: "${credential}"}
      - {name: edit, hosts: "${hosts}", paths: "/${space}/${edit}", methods: PUT}
"""


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(main, others=None):
        for name, text in {"main.yaml": main, "wiki.yaml": PRESET, **(others or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        return load(tmp_path / "main.yaml")

    return write_and_load


def rule(name):
    return f"rules: [{{name: {name}, hosts: {name}.test}}]"


def test_files_and_folders_are_included_once_each(loaded, tmp_path):
    config = loaded(
        "include: [rules.d, rules.d/a.yaml, keys/more.yml]",
        {
            "rules.d/b.yml": rule("b") + "\ninclude: ../keys/more.yml",
            "rules.d/a.yaml": rule("a"),
            **dict.fromkeys(("rules.d/a.test.yaml", "rules.d/.a.yaml", "rules.d/a.yaml~", "rules.d/notes.md"), "]"),
            "keys/more.yml": "credentials: {c: {from: 'file:token', hosts: a.test}}",
        },
    )
    assert [each.name for each in config.rules] == ["a", "b"]
    assert config.credentials["c"].source.endswith("/keys/token")
    assert str(tmp_path / "rules.d") in config.include


@pytest.mark.parametrize(
    ("main", "other", "problem"),
    [
        ("\ninclude: none.yaml", "", "main.yaml:2: include[0]: cannot read"),
        ("include: '*.yaml'", "", "name the folder"),
        ("include: other.yaml", "\n\nrules: [{name: a, host: a.test}]", "other.yaml:3: rules[0]: unknown key 'host'"),
        ("include: other.yaml", "\nmode: observe", "other.yaml:2: mode: belongs in the main file"),
        ("include: other.yaml", "default: deny", "default: belongs in the main file"),
        ("include: other.yaml", "include: main.yaml", "includes itself"),
        (rule("a") + "\ninclude: other.yaml", "\n" + rule("a"), "other.yaml:2: rules[0].name: another rule is already"),
        ("people: {a: {}}\ninclude: other.yaml", "people: {a: {}}", "people.a: is already defined in"),
        ("presets: [{use: githb}]", "", "did you mean 'github'?"),
        ("presets: [{use: wiki.yaml}]", "", "needs the parameter 'hosts': its hosts"),
        ("presets: [{use: wiki.yaml, with: {host: a.test}}]", "", "did you mean 'hosts'?"),
        ("presets: [{use: wiki.yaml, with: {hosts: a.test, edit: x}}]", "", "'edit' needs 'space' too"),
        ("presets: [{use: wiki.yaml, with: {hosts: 'https://a.test/'}}]", "", "write the host alone"),
        (
            "\npresets: [{use: wiki.yaml, with: {hosts: a.test}, credential: c}]",
            "",
            "main.yaml:2: presets[0]: rule 'wiki/read'",
        ),
        (
            "presets: [{use: other.yaml}]",
            "{description: x, rules: [{name: a, hosts: a, when: '${credential}'}]}",
            "cannot be used in `when`",
        ),
    ],
)
def test_a_problem_names_its_own_file_and_line(loaded, main, other, problem):
    with pytest.raises(UsageError, match=re.escape(problem)):
        loaded(main, {"other.yaml": other})


def test_a_preset_becomes_plain_rules(loaded):
    config = loaded("""
        credentials: {c: {from: env:X, hosts: a.test}}
        presets:
          - {use: wiki.yaml, with: {hosts: [a.test, b.test]}}
          - {use: wiki.yaml, with: {hosts: a.test, space: [x/y, "${labels.team}"], edit: home},
             credential: c, labels: {k: v}}
    """)
    assert [(r.name, r.hosts, r.paths, r.credential, r.labels) for r in config.rules] == [
        ("wiki/read", ("a.test", "b.test"), ("/*/**", "/api/*"), None, {}),
        (
            "wiki-2/read",
            ("a.test",),
            ("/x/y/**", "/${labels.team}/**", "/api/x%2Fy", "/api/${labels.team}"),
            "c",
            {"k": "v"},
        ),
        ("wiki-2/edit", ("a.test",), ("/x/y/home", "/${labels.team}/home"), None, {"k": "v"}),
    ]


def test_the_flag_takes_a_presets_parameters():
    rules = with_presets(Config(), uses=["github:repo=acme/x,push=a/*,push=b"]).rules
    assert [rule.git.push for rule in rules if rule.name == "--preset github/push"] == [("a/*", "b")]
    with pytest.raises(UsageError, match="expected KEY=VALUE"):
        with_presets(Config(), uses=["github:acme/x"])


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ("budget: {requests: 5 per minute, bytes: 1MiB/Hour}", "budget: {requests: 5/60s, bytes: 1024K/h}"),
        ("expires: 2027-03-31", "expires: 2027-04-01 01:59:59+02:00"),
        ("git: {repos: /acme/x.git, push: main}", "git: {repos: [acme/x], push: [main]}"),
    ],
)
def test_spellings_of_a_value_mean_the_same(loaded, written, same):
    first, second = (loaded(f"rules: [{{name: a, hosts: a.test, {text}}}]") for text in (written, same))
    assert first == second


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("paths: repos/*", "as in /repos/*"),
        ("paths: 'https://a.test/x/*'", "not a URL: /x/*"),
        ("paths: '/a?b=c'", "request.query"),
        ("paths: /a**", "must stand alone"),
        ("paths: /a/../b", "can match nothing"),
        ("paths: '/repos/{owner}'", "write * for one segment"),
        ("paths: '/${repo}'", "${labels.NAME}"),
        ("paths: [/r/${labels.repo}/**]", "needs quotes"),
        ("git: {repos: 'git@a.test:acme/x.git', fetch: true}", "not a URL: acme/x"),
        ("git: {repos: acme/x}", "give `fetch: true`"),
        ("git: {repos: acme/x, push: true}", "a list of branches"),
        ("budget: {}", "give `requests`"),
        ("budget: {requests: 5/month}", "not a budget such as 100/m"),
        ("budget: {bytes: 1M}, action: deny", "has no effect"),
        ("expires: 03/04/2027", "not a date such as"),
        ("expires: 2027-03-04T10:00:00", "with its zone"),
    ],
)
def test_a_bad_value_shows_its_fix(loaded, written, problem):
    with pytest.raises(UsageError, match=re.escape(problem)):
        loaded(f"rules: [{{name: a, hosts: a.test, {written}}}]")
