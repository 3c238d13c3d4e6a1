"""The built-in presets against their own tests, and the format of a user's."""

import json
import re
from pathlib import Path

import pytest

from gatekeeper.config import discovery, presets
from gatekeeper.config.load import load
from gatekeeper.core.errors import UsageError
from gatekeeper.credentials.sources.checks import check_sources
from gatekeeper.policy.schema import Config
from tests.config.flags import with_presets

RULE = "rules: [{name: a, hosts: a.test}]"


@pytest.mark.parametrize("name", presets.built_in())
def test_a_preset_passes_its_own_tests(gatekeeper, name):
    file = presets.built_in()[name]
    done = gatekeeper("rules", "test", "--json", "--fail-on-untested", file.with_suffix(".test.yaml"))
    assert done.returncode == 0, done.stdout + done.stderr
    tests = json.loads(done.stdout)["tests"]
    assert {"allow", "deny"} <= {test["decision"] for test in tests}
    # A rule that the tests' parameters leave out would not be reported as untested.
    written = {f"{name}/{rule}" for rule in re.findall(r"- name: (\S+)", file.read_text())}
    assert written <= {rule for test in tests for rule in test["rules"]}


@pytest.mark.parametrize("name", discovery.FINDERS)
def test_no_registry_has_a_default_host(name):
    head, _ = presets.read(presets.built_in()[name])
    assert head.parameters["hosts"].required
    rules = with_presets(Config(), uses=[f"{name}:hosts=mirror.test"]).rules
    assert {host for rule in rules for host in rule.hosts} == {"mirror.test"}


@pytest.mark.parametrize("name", ["github", "gitlab"])
def test_a_forges_credential_needs_its_repositories_named(name, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", "0123456789")
    flags = {"secrets": ["FORGE_TOKEN@forge.test"]}
    with pytest.raises(UsageError, match="'credential' needs 'repo'"):
        with_presets(Config(), uses=[f"{name}:host=forge.test,credential=FORGE_TOKEN"], **flags)
    config = with_presets(Config(), uses=[f"{name}:host=forge.test,credential=FORGE_TOKEN,repo=acme/x"], **flags)
    assert config.rules[0].credential == "FORGE_TOKEN"


def test_a_secret_that_a_preset_places_opens_nothing_more(monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "0123456789")

    def blanket(use):
        rules = with_presets(Config(), secrets=["MODEL_KEY@model.test"], uses=[use]).rules
        return [rule.name for rule in rules if rule.paths is None]

    assert blanket("openai:host=model.test,credential=MODEL_KEY") == []
    assert blanket("openai:host=model.test") == []
    assert blanket("openai:host=other.test") == ["--secret MODEL_KEY@model.test"]


@pytest.fixture
def expanded(tmp_path):
    def expand(preset, parameters="{}"):
        (tmp_path / "own.yaml").write_text("description: x\n" + preset)
        (tmp_path / "main.yaml").write_text(f"presets: [{{use: own.yaml, with: {parameters}}}]")
        return [(rule.name, *rule.hosts) for rule in load(tmp_path / "main.yaml", check_sources).rules]

    return expand


def test_one_parameter_can_switch_rules_and_defaults(expanded):
    preset = """parameters:
      own-host: {description: x}
      cdn: {description: x, default: cdn.test, default_unless: own-host}\nrules:
      - {name: a, hosts: a.test, only_with: own-host}
      - {name: b, hosts: b.test, only_without: own-host}
      - {name: c, hosts: "${cdn}"}
      - {name: d, hosts: "${own-host}"}
    """
    assert expanded(preset) == [("own/b", "b.test"), ("own/c", "cdn.test")]
    assert expanded(preset, "{own-host: d.test}") == [("own/a", "a.test"), ("own/d", "d.test")]


def test_a_description_is_free_text(tmp_path):
    (tmp_path / "own.yaml").write_text(f"description: |\n  Read\u00a0a\n  wiki {'x' * 300}\n{RULE}")
    assert presets.read(tmp_path / "own.yaml")[0].description == f"Read a wiki {'x' * 300}"


@pytest.mark.parametrize(
    ("preset", "problem"),
    [
        ("", "own.yaml:1: a preset needs `rules`"),
        ("rules: {name: a}", "own.yaml:2: a preset needs `rules`: a list"),
        (f"version: 2\n{RULE}", "version: expected 1"),
        (f"{RULE}\n{RULE}", "own.yaml:3: unknown key 'rules'"),
        (f"parameters: {{a: {{description: x, needs: b}}}}\n{RULE}", "own.yaml:2: parameters.a.needs: there is no"),
        (f"parameters: {{credential: {{description: x, default: c}}}}\n{RULE}", "cannot have a default"),
        ("rules:\n- {name: a, hosts: '${host}'}", "line 3: the preset does not declare a parameter 'host'"),
        ("rules: [{name: a, hosts: a.test, only_with: b}]", "does not declare a parameter 'b'"),
        ("rules: [{name: a, hosts: a.test, only_with: [b]}]", "the name of one parameter"),
        ("rules: [{name: a, hosts: a.test, paths: '/${credential.regex}'}]", "applies only in `when`"),
        ("rules: [a]", "line 2: expected keys and values"),
        ("rules: &a [{name: a, hosts: *a}]", "contains itself"),
        ("parameters: {a: {description: x}}\nrules: [{name: a, hosts: '${a}'}]", "each of the preset's rules needs"),
    ],
)
def test_a_mistake_in_a_preset_is_named(expanded, preset, problem):
    with pytest.raises(UsageError, match=re.escape(problem)):
        expanded(preset)


def test_the_manuals_preset_works_and_its_tables_are_complete(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/presets.md").read_text()
    (tmp_path / "wiki.yaml").write_text(re.search(r"```yaml\n(description:.*?)```", page, re.DOTALL)[1])
    rules = with_presets(Config(), uses=[f"{tmp_path}/wiki.yaml:hosts=wiki.test,space=team,edit=plan"]).rules
    assert [rule.paths for rule in rules] == [("/team/**",), ("/team/plan",)]
    for name, file in presets.built_in().items():
        row = re.search(rf"(?m)^\| `{name}` .*", page)[0]
        own = presets.read(file)[0].parameters.keys() - {"hosts", "ports", "download_hosts", "credential"}
        assert own <= set(re.findall(r"`(\w+)`", row))
