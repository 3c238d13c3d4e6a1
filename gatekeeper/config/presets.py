"""Presets: files of rules with `${parameter}` in them.

A rule that mentions a parameter with no value is left out, and so is a `credential` key with none.
`only_with` and `only_without` keep a rule or leave it out by a parameter that it does not otherwise use.
"""

import os
import re
from collections.abc import Collection, Mapping
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import yaml
from msgspec import field
from msgspec.structs import replace

from gatekeeper.config import schema
from gatekeeper.config.document import Problem
from gatekeeper.config.files import Located, read_nodes, report, typed
from gatekeeper.config.findings import Findings, KeyPath, describe, hint
from gatekeeper.config.reader import Reader
from gatekeeper.text import printable

_BUILT_IN = Path(__file__).parent / "built_in"
_REFERENCE = re.compile(r"\$\{(?!labels\.)([\w-]+)(\.encoded)?\}")
_SWITCHES = {"only_with": True, "only_without": False}
_MOST_VALUES = 10_000

type _Values = Mapping[str, tuple[str, ...]]


def _prose(text: str) -> str:
    return printable(" ".join(text.split()))


class Parameter(schema.Section, frozen=True):
    description: Annotated[str, _prose]
    required: bool = False
    default: tuple[schema.Text, ...] = ()
    needs: tuple[schema.Name, ...] = ()  # others that must be given with it
    default_unless: schema.Name | None = None  # once that one is given, this has no default


class Head(schema.Section, frozen=True):
    description: Annotated[str, _prose]
    version: Literal[1] = 1
    parameters: dict[schema.Name, Parameter] = field(default_factory=dict)


class BadUse(ValueError):
    def __init__(self, cause: str, *key: str) -> None:
        super().__init__(cause)
        self.key: KeyPath = key


class _Unset(Exception):
    pass


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.yaml")) if "." not in path.stem}


def is_built_in(file: Path) -> bool:
    return file.parent == _BUILT_IN


def find(name: str, folder: Path) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        return folder / os.path.expanduser(name)  # noqa: PTH111 - Path's raises for an unknown user
    known = built_in()
    if name.lower() not in known:
        cure = hint(name, known, f"the presets are {', '.join(known)}")
        raise BadUse(f"there is no preset '{name}'; {cure}", "use")
    return known[name.lower()]


def read(file: Path) -> tuple[Head, list[yaml.Node]]:
    """Raises UsageError."""
    root = read_nodes(file, "the preset")
    listed = _entry(root, "rules")
    head, reader = typed(file, _without(root, "rules"), Head)
    if not (isinstance(listed, yaml.SequenceNode) and listed.value):
        cause = "a preset needs `rules`: a list, with '- ' before each rule"
        raise report([Located(file, (listed or root).start_mark.line + 1, cause)])
    if problems := [Located(file, reader.line(key), describe(key) + cause) for key, cause in _check(head)]:
        raise report(problems)
    return head, listed.value


def _check(head: Head) -> Findings:
    for name, parameter in head.parameters.items():
        for key, others in (("needs", parameter.needs), ("default_unless", (parameter.default_unless,))):
            for other in others:
                if other and other not in head.parameters:
                    yield ("parameters", name, key), f"there is no parameter '{other}'; {_hint(other, head.parameters)}"
        if parameter.default and (parameter.required or name == "credential"):
            yield ("parameters", name, "default"), "a required parameter, or `credential`, cannot have a default"


def _hint(name: str, known: Collection[str]) -> str:
    return hint(name, known, f"it has {', '.join(known) or 'none'}")


def _entry(node: yaml.Node, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for key, value in pairs if key.value == name), None)


def _without(node: yaml.Node, name: str) -> yaml.Node:
    """Only the first of a repeated key goes, so that the reader reports the other."""
    if not isinstance(node, yaml.MappingNode):
        return node
    first = next((pair for pair in node.value if pair[0].value == name), None)
    return yaml.MappingNode(node.tag, [pair for pair in node.value if pair is not first], node.start_mark)


def expand(file: Path, use: schema.Preset, prefix: str) -> list[schema.Rule]:
    """Raises BadUse, or UsageError if the file itself is wrong."""
    head, nodes = read(file)
    values = _values(head, use)
    rules = []
    for node in nodes:
        try:
            rule = _rule(node, values)
        except _Unset:
            continue
        except Problem as problem:
            raise BadUse(f"in {file.name}, line {problem.line}: {problem.cause}", "with") from None
        rule = replace(
            rule, name=f"{prefix}/{rule.name}", labels=rule.labels | use.labels, users=use.users or rule.users
        )
        rule = replace(rule, mode=use.mode or rule.mode, expires=use.expires or rule.expires)
        if rule.action != "deny":
            rule = replace(rule, private=rule.private + use.private, budget=use.budget or rule.budget)
        rules.append(rule)
    if use.credential and all(rule.credential != use.credential for rule in rules):
        raise BadUse("this preset uses no credential", "credential")
    if not rules:
        raise BadUse(f"each of the preset's rules needs a parameter; it has {', '.join(head.parameters)}", "with")
    return rules


def _values(head: Head, use: schema.Preset) -> _Values:
    if "credential" in use.parameters:
        raise BadUse("write `credential` beside `use`, not under `with`", "with", "credential")
    for name in sorted(use.parameters.keys() - head.parameters.keys()):
        raise BadUse(f"the preset has no parameter '{name}'; {_hint(name, head.parameters)}", "with", name)
    given = {name: found for name, found in use.parameters.items() if found}
    given |= {"credential": (use.credential,)} if use.credential else {}
    values: dict[str, tuple[str, ...]] = {"credential": ()}
    for name, parameter in head.parameters.items():
        if parameter.required and name not in given:
            raise BadUse(f"the preset needs the parameter '{name}': {parameter.description}")
        for other in parameter.needs if name in given else ():
            if other not in given:
                raise BadUse(f"the parameter '{name}' needs '{other}' too", "with", name)
        values[name] = () if parameter.default_unless in given else parameter.default
    return values | given


def _rule(node: yaml.Node, values: _Values) -> schema.Rule:
    """Raises _Unset if the rule is left out, or Problem."""
    for key, wanted in _SWITCHES.items():
        if (switch := _entry(node, key)) is not None:
            if not isinstance(switch, yaml.ScalarNode):
                raise _problem(switch, f"{key}: expected the name of one parameter")
            if bool(_value(switch.value, switch, values)) != wanted:
                raise _Unset
            node = _without(node, key)
    reader = Reader()
    if (rule := reader.read(_filled(node, values, 0)[0], schema.Rule)) is None:
        raise reader.problems[0]
    return rule


def _filled(node: yaml.Node, values: _Values, depth: int) -> list[yaml.Node]:
    """A scalar becomes one for each value of its parameters."""
    if depth > 4:
        raise _problem(node, "the rule is nested too deep")
    if isinstance(node, yaml.ScalarNode):
        return [yaml.ScalarNode(node.tag, text, node.start_mark) for text in _texts(node, values)]
    if isinstance(node, yaml.SequenceNode):
        items = [item for child in node.value for item in _filled(child, values, depth + 1)]
        return [yaml.SequenceNode(node.tag, items, node.start_mark)]
    pairs = []
    for key, child in node.value:
        if key.value == "when" and isinstance(child.value, str) and _REFERENCE.search(child.value):
            raise _problem(child, "a parameter cannot be used in `when`, where its value could change the expression")
        try:
            found = _filled(child, values, depth + 1)
        except _Unset:
            if key.value == "credential":
                continue
            raise
        pairs.append((key, found[0] if len(found) == 1 else yaml.SequenceNode("", found, child.start_mark)))
    return [yaml.MappingNode(node.tag, pairs, node.start_mark)]


def _texts(node: yaml.ScalarNode, values: _Values) -> list[str]:
    used = {name: _value(name, node, values) for name, _ in _REFERENCE.findall(node.value)}
    if not all(used.values()):
        raise _Unset
    if prod(map(len, used.values())) > _MOST_VALUES:
        raise _problem(node, f"the parameters give more than {_MOST_VALUES} combinations")
    return [_substituted(node.value, dict(zip(used, choice, strict=True))) for choice in product(*used.values())]


def _value(name: str, node: yaml.Node, values: _Values) -> tuple[str, ...]:
    if name not in values:
        raise _problem(node, f"the preset does not declare a parameter '{name}'; {_hint(name, values)}")
    return values[name]


def _substituted(template: str, chosen: Mapping[str, str]) -> str:
    def value(reference: re.Match[str]) -> str:
        text = chosen[reference[1]]
        return text.replace("/", "%2F").replace("**", "*") if reference[2] else text

    return _REFERENCE.sub(value, template)


def _problem(node: yaml.Node, cause: str) -> Problem:
    return Problem(node.start_mark.line + 1, cause)
