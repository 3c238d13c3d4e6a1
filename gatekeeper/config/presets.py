"""Presets: files of rules with `${parameter}` in them.

A rule that mentions a parameter with no value is left out, and so is a `credential` key with none.
"""

import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Literal

import yaml
from msgspec import field
from msgspec.structs import replace

from gatekeeper.config import schema
from gatekeeper.config.files import read_nodes, typed
from gatekeeper.config.reader import KeyPath, Reader, nearest

_BUILT_IN = Path(__file__).parent / "built_in"
_REFERENCE = re.compile(r"\$\{(?!labels\.)(\w+)(\.encoded)?\}")
_MOST_VALUES = 10_000

type _Values = Mapping[str, tuple[str, ...]]


class Parameter(schema.Section, frozen=True):
    description: schema.Text
    required: bool = False
    default: tuple[schema.Text, ...] = ()
    needs: tuple[schema.Name, ...] = ()  # others that must be given with it


class Head(schema.Section, frozen=True):
    description: schema.Text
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
    if name.endswith((".yaml", ".yml")):
        return folder / name
    known = built_in()
    if name.lower() not in known:
        close = nearest(name, known)
        hint = f"did you mean '{close}'?" if close else f"the presets are {', '.join(known)}"
        raise BadUse(f"there is no preset '{name}'; {hint}", "use")
    return known[name.lower()]


def read(file: Path) -> tuple[Head, list[yaml.Node]]:
    """Raises UsageError."""
    root = read_nodes(file, "the preset")
    rules: list[yaml.Node] = []
    if isinstance(root, yaml.MappingNode):
        lists = [pair for pair in root.value if pair[0].value == "rules" and isinstance(pair[1], yaml.SequenceNode)][:1]
        rules = [node for _, listed in lists for node in listed.value]
        root = yaml.MappingNode(root.tag, [pair for pair in root.value if pair not in lists], root.start_mark)
    return typed(file, root, Head)[0], rules


def expand(file: Path, use: schema.Preset, prefix: str) -> list[schema.Rule]:
    """Raises BadUse, or UsageError if the file itself is wrong."""
    head, nodes = read(file)
    values = {**_values(head, use), "credential": (use.credential,) if use.credential else ()}
    rules = []
    for node in nodes:
        try:
            [filled] = _filled(node, values, 0)
        except _Unset:
            continue
        reader = Reader()
        if (rule := reader.read(filled, schema.Rule)) is None:
            raise BadUse(f"in {file.name}, line {reader.problems[0].line}: {reader.problems[0].cause}", "with")
        rule = replace(
            rule, name=f"{prefix}/{rule.name}", labels=rule.labels | use.labels, users=use.users or rule.users
        )
        rule = replace(rule, mode=use.mode or rule.mode, expires=use.expires or rule.expires)
        if rule.action != "deny":
            rule = replace(rule, private=rule.private + use.private, budget=use.budget or rule.budget)
        rules.append(rule)
    if use.credential and all(rule.credential != use.credential for rule in rules):
        raise BadUse("this preset uses no credential", "credential")
    return rules


def _values(head: Head, use: schema.Preset) -> _Values:
    given = {name: found for name, found in use.parameters.items() if found}
    for name in use.parameters.keys() - head.parameters.keys():
        close = nearest(name, head.parameters)
        hint = f"did you mean '{close}'?" if close else f"it has {', '.join(head.parameters) or 'none'}"
        raise BadUse(f"the preset has no parameter '{name}'; {hint}", "with", name)
    for name, parameter in head.parameters.items():
        if parameter.required and name not in given:
            raise BadUse(f"the preset needs the parameter '{name}': {parameter.description}")
        for other in parameter.needs if name in given else ():
            if other not in given:
                raise BadUse(f"the parameter '{name}' needs '{other}' too", "with", name)
    return {name: given.get(name, parameter.default) for name, parameter in head.parameters.items()}


def _filled(node: yaml.Node, values: _Values, depth: int) -> list[yaml.Node]:
    """A scalar becomes one for each value of its parameters."""
    if depth > 4:
        raise BadUse("a rule of the preset is nested too deep", "use")
    if isinstance(node, yaml.ScalarNode):
        return [yaml.ScalarNode(node.tag, text, node.start_mark) for text in _texts(node.value, values)]
    if isinstance(node, yaml.SequenceNode):
        items = [item for child in node.value for item in _filled(child, values, depth + 1)]
        return [yaml.SequenceNode(node.tag, items, node.start_mark)]
    pairs = []
    for key, child in node.value:
        if key.value == "when" and _REFERENCE.search(str(child.value)):
            raise BadUse("a parameter cannot be used in `when`, where its value could change the expression", "use")
        if key.value != "credential" or child.value != "${credential}" or values["credential"]:
            found = _filled(child, values, depth + 1)
            pairs.append((key, found[0] if len(found) == 1 else yaml.SequenceNode("", found, child.start_mark)))
    return [yaml.MappingNode(node.tag, pairs, node.start_mark)]


def _texts(template: str, values: _Values) -> list[str]:
    names = list(dict.fromkeys(name for name, _ in _REFERENCE.findall(template)))
    for name in names:
        if name not in values:
            raise BadUse(f"the preset uses a parameter '{name}' that it does not declare", "use")
        if not values[name]:
            raise _Unset
    texts: list[str] = []
    for choice in product(*(values[name] for name in names)):
        if len(texts) > _MOST_VALUES:
            raise BadUse(f"the parameters give more than {_MOST_VALUES} combinations", "with")
        texts.append(_substituted(template, dict(zip(names, choice, strict=True))))
    return texts


def _substituted(template: str, chosen: Mapping[str, str]) -> str:
    return _REFERENCE.sub(lambda found: chosen[found[1]].replace("/", "%2F" if found[2] else "/"), template)
