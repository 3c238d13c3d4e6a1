"""Presets: files of rules with `${parameter}` in them.

A rule that mentions a parameter with no value is left out, and so is a `credential` key with none,
or a key under `packages`.
`only_with` and `only_without` keep a rule or leave it out by a parameter that it does not otherwise use,
or by one value of it.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from itertools import product, takewhile
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import yaml
from msgspec import field
from msgspec.structs import replace

from gatekeeper.config.document import Problem, items
from gatekeeper.config.problems import Findings, KeyPath, Located, describe, hint, report
from gatekeeper.config.reader import Reader, read_nodes, typed
from gatekeeper.core.text import printable
from gatekeeper.policy import marks, schema
from gatekeeper.policy.patterns.globs import LABEL
from gatekeeper.policy.section import Section

_BUILT_IN = Path(__file__).parent / "built_in"
_REFERENCE = re.compile(r"\$\{(?!labels\.)([\w-]+)(\.encoded|\.regex|\.folder)?\}")
_IN_CONDITIONS = (".regex", ".folder")
_SWITCHES = {"only_with": True, "only_without": False}
_NOWHERE = yaml.Mark("", 0, 0, 0, None, 0)
_MOST_VALUES = 10_000

type _Values = Mapping[str, tuple[str, ...]]


def _prose(text: str) -> str:
    return printable(" ".join(text.split()))


class Parameter(Section, frozen=True):
    """One parameter that a preset declares."""

    description: Annotated[str, _prose]
    required: bool = False
    not_empty: bool = False  # it restricts, so giving it no value is a mistake
    default: tuple[schema.Text, ...] = ()
    choices: tuple[schema.Text, ...] = ()  # if it has any, each value must match one; * is a wildcard
    pattern: str | None = None  # a regular expression for each value that is given; the description explains it
    needs: tuple[schema.Name, ...] = ()  # others that must be given with it
    default_unless: schema.Name | None = None  # once that one is given, this has no default
    default_from: schema.Name | None = None  # once that one is given, it is this one's default


class Head(Section, frozen=True):
    """A preset's file without its rules."""

    description: Annotated[str, _prose]
    version: Literal[1] = 1
    parameters: dict[schema.Name, Parameter] = field(default_factory=dict)


class BadUse(ValueError):
    """A use of a preset is wrong. `key` says where in that use."""

    def __init__(self, cause: str, *key: str) -> None:
        super().__init__(cause)
        self.key: KeyPath = key


class _Unset(Exception):
    """A rule mentions a parameter that has no value, so it is left out."""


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
    """A preset's head, and the nodes of its rules. Raises UsageError."""
    root = read_nodes(file, "the preset")
    listed = _entry(root, "rules")
    head, reader = typed(file, _without(root, "rules"), Head)
    if not (isinstance(listed, yaml.SequenceNode) and listed.value):
        cause = "a preset needs `rules`: a list, with '- ' before each rule"
        raise report([Located(file, (listed or root).start_mark.line + 1, cause)])
    if problems := [Located(file, reader.line(key), describe(key) + cause) for key, cause in _check(head)]:
        raise report(problems)
    try:
        return head, list(items(listed))
    except Problem as problem:
        raise report([Located(file, problem.line, problem.cause)]) from None


def _check(head: Head) -> Findings:
    for name, parameter in head.parameters.items():
        named = {"default_unless": (parameter.default_unless,), "default_from": (parameter.default_from,)}
        for key, others in {"needs": parameter.needs, **named}.items():
            for other in others:
                if other and other not in head.parameters:
                    yield ("parameters", name, key), f"there is no parameter '{other}'; {_hint(other, head.parameters)}"
        for other in (found[1] for text in parameter.default for found in _REFERENCE.finditer(text)):
            if other not in takewhile(name.__ne__, head.parameters):
                yield ("parameters", name, "default"), f"there is no parameter '{other}' before this one"
        try:
            re.compile(parameter.pattern or "")
        except re.error as error:
            yield ("parameters", name, "pattern"), f"is no regular expression: {error}"
        if parameter.default and (parameter.required or name == "credential"):
            yield ("parameters", name, "default"), "a required parameter, or `credential`, cannot have a default"


def _hint(name: str, known: Collection[str]) -> str:
    return hint(name, known, f"it has {', '.join(known) or 'none'}")


def _entry(node: yaml.Node, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for key, value in pairs if key.value == name), None)


def _without(node: yaml.Node, name: str) -> yaml.Node:
    """A mapping less one key. Only the first of a repeated key goes, so that the reader reports the other."""
    if not isinstance(node, yaml.MappingNode):
        return node
    first = next((pair for pair in node.value if pair[0].value == name), None)
    return yaml.MappingNode(node.tag, [pair for pair in node.value if pair is not first], node.start_mark)


def expand(file: Path, use: schema.Preset, prefix: str) -> list[schema.Rule]:
    """The rules for one use of a preset. Raises BadUse, or UsageError if the file itself is wrong."""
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
            rule = replace(rule, no_secret=None if rule.credential else _no_secret(node, nodes, head, use))
            rule = replace(rule, private=rule.private + use.private, budget=use.budget or rule.budget)
            if use.budget and (use.budget.tokens or use.budget.usd):
                rule = replace(rule, budget=replace(use.budget, preset=prefix))
            rule = replace(rule, marks=marks.joined(rule.marks, use.marks))
        rules.append(rule)
    if use.credential and all(rule.credential != use.credential for rule in rules):
        raise BadUse("this preset uses no credential", "credential")
    if not rules:
        raise BadUse(f"each of the preset's rules needs a parameter; it has {', '.join(head.parameters)}", "with")
    return _with_token_hosts(rules, prefix) if values.get("auth_hosts") else rules


def _with_token_hosts(rules: list[schema.Rule], prefix: str) -> list[schema.Rule]:
    """Tell the rule for a container registry which token service the user gave for it."""
    hosts = tuple(host for rule in rules if rule.name == f"{prefix}/token" for host in rule.hosts)
    return [replace(rule, token_hosts=hosts) if rule.name == f"{prefix}/pull" else rule for rule in rules]


def _no_secret(node: yaml.Node, nodes: list[yaml.Node], head: Head, use: schema.Preset) -> str | None:
    """Why `--secret` must not give a rule a credential. It may go wherever the preset's own would."""
    if (slot := _entry(node, "credential")) is not None:
        parameters = (head.parameters.get(name) for name, _ in _REFERENCE.findall(str(slot.value)))
        missing = (other for each in parameters if each for other in each.needs if not use.parameters.get(other))
        return next(
            (f"a credential needs the parameter '{name}': {head.parameters[name].description}" for name in missing),
            None,
        )
    if all(_entry(other, "credential") is None for other in nodes):
        return None  # the preset says nothing about credentials
    if (switch := _entry(node, "only_without")) is not None and switch.value == "credential":
        return "the preset has narrower rules for a credential; give it the parameter credential=VARIABLE"
    return "the preset never sends a credential with it"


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
        for value in given.get(name, ()) if parameter.choices else ():
            if not any(fnmatchcase(value, choice) for choice in parameter.choices):
                cure = hint(value, parameter.choices, f"the choices are {', '.join(parameter.choices)}")
                raise BadUse(f"the parameter '{name}' cannot be '{value}'; {cure}", "with", name)
        for value in given.get(name, ()):
            if parameter.pattern is not None and not re.fullmatch(parameter.pattern, value):
                raise BadUse(f"the parameter '{name}' cannot be '{value}'; it is {parameter.description}", "with", name)
        if parameter.not_empty and name in use.parameters and name not in given:
            raise BadUse(f"the parameter '{name}' has no value; give it one, or leave it out", "with", name)
        for other in parameter.needs if name in given else ():
            if other not in given:
                raise BadUse(f"the parameter '{name}' needs '{other}' too", "with", name)
        values[name] = () if parameter.default_unless in given else _defaults(parameter, values | given)
        values[name] = _inherited(given.get(parameter.default_from or "", ())) or values[name]
    return values | given


def _defaults(parameter: Parameter, values: _Values) -> tuple[str, ...]:
    """A default that mentions a parameter with no value is left out."""
    found: list[str] = []
    for text in parameter.default:
        try:
            found += _texts(yaml.ScalarNode("", text, _NOWHERE), values)
        except _Unset:
            continue
        except Problem as problem:
            raise BadUse(f"in the default '{text}': {problem.cause}", "with") from None
    return tuple(found)


def _inherited(given: tuple[str, ...]) -> tuple[str, ...]:
    """The folders that `default_from` passes on. `/**` or the root would make a narrow pattern match too much."""
    folders = (re.sub(r"/\*\*(?=/|$)", "", value) for value in given)
    return tuple(folder for folder in folders if folder.strip("/"))


def _rule(node: yaml.Node, values: _Values) -> schema.Rule:
    """One rule with its parameters filled in. Raises _Unset if it is left out, or Problem."""
    for key, wanted in _SWITCHES.items():
        if (switch := _entry(node, key)) is not None:
            if not isinstance(switch, yaml.ScalarNode):
                raise Problem.at(switch, f"{key}: expected the name of one parameter")
            name, is_by_value, value = switch.value.partition("=")
            given = _value(name, switch, values)
            if (value in given if is_by_value else bool(given)) != wanted:
                raise _Unset
            node = _without(node, key)
    reader = Reader()
    if (rule := reader.read(_filled(node, values, 0)[0], schema.Rule)) is None:
        raise reader.problems[0]
    return rule


def _filled(node: yaml.Node, values: _Values, depth: int, *, has_optional_keys: bool = False) -> list[yaml.Node]:
    """A node with its parameters filled in. A scalar becomes one for each value of its parameters."""
    if depth > 6:
        raise Problem.at(node, "the rule is nested too deep")
    if isinstance(node, yaml.ScalarNode):
        return [_scalar(node, text) for text in _texts(node, values)]
    if isinstance(node, yaml.SequenceNode):
        items = [item for child in node.value for item in _filled(child, values, depth + 1)]
        return [yaml.SequenceNode(node.tag, items, node.start_mark)]
    pairs: list[tuple[yaml.Node, yaml.Node]] = []
    for key, child in node.value:
        if key.value == "when" and isinstance(child.value, str):
            pairs.append((key, _scalar(child, _condition(child, values))))
            continue
        try:
            found = _filled(child, values, depth + 1, has_optional_keys=key.value == "packages")
        except _Unset:
            if key.value == "credential" or has_optional_keys:
                continue
            raise
        pairs.append((key, found[0] if len(found) == 1 else yaml.SequenceNode("", found, child.start_mark)))
    return [yaml.MappingNode(node.tag, pairs, node.start_mark)]


def _scalar(node: yaml.Node, text: str) -> yaml.Node:
    """A scalar with new text. The reader looks at its quoting, and a parameter's value counts as quoted."""
    style = getattr(node, "style", None) or (None if text == node.value else "'")
    return yaml.ScalarNode(node.tag, text, node.start_mark, node.end_mark, style)


def _condition(node: yaml.Node, values: _Values) -> str:
    """A `when` in which each reference has become an expression for a string. No value can end a literal."""

    def expression(reference: re.Match[str]) -> str:
        if reference[2] not in _IN_CONDITIONS:
            cause = "a parameter cannot be used in `when`, where its value could change the expression"
            raise Problem.at(node, f"{cause}; match against ${{{reference[1]}.regex}}")
        if not (patterns := _value(reference[1], node, values)):
            raise _Unset
        if reference[2] == ".folder":
            patterns = tuple(f"{folder.strip('/')}/".removeprefix("/") for folder in patterns)
        parts = LABEL.split(f"(?:{'|'.join(map(_regex, patterns))})")
        terms = [_label_regex(part) if index % 2 else json.dumps(part) for index, part in enumerate(parts)]
        return f"({' + '.join(terms)})"

    return _REFERENCE.sub(expression, node.value)


def _regex(pattern: str) -> str:
    """The regular expression for a pattern as under `paths`. A reference to a label is left as it is."""
    wildcards = {"**": ".*", "**/": "(?:.*/)?", "/**": "(?:/.*)?", "*": "[^/]*"}
    pieces = re.split(r"(\$\{labels\.[^}]*\}|^\*\*/|/\*\*(?=/|$)|^\*\*$|\*)", pattern)
    return "".join(piece if LABEL.fullmatch(piece) else wildcards.get(piece, re.escape(piece)) for piece in pieces)


def _label_regex(name: str) -> str:
    """A CEL expression for a label's value as a regular expression. RE2 takes a quoted stretch literally.

    A value with an empty segment fails as a missing label does: to a server that merges slashes, `runs//` is `runs/`.
    """
    label = f'sandbox.labels["{name}"]'
    checked = f'{{true: {label}}}[{label}.matches("^[^/]+(/[^/]+)*$")]'
    return rf'"\\Q" + {checked}.replace("\\", " ") + "\\E"'


def _texts(node: yaml.ScalarNode, values: _Values) -> list[str]:
    for _, form in _REFERENCE.findall(node.value):
        if form in _IN_CONDITIONS:
            raise Problem.at(node, f"`{form}` applies only in `when`")
    used = {name: _value(name, node, values) for name, _ in _REFERENCE.findall(node.value)}
    if not all(used.values()):
        raise _Unset
    if prod(map(len, used.values())) > _MOST_VALUES:
        raise Problem.at(node, f"the parameters give more than {_MOST_VALUES} combinations")
    return [_substituted(node.value, dict(zip(used, choice, strict=True))) for choice in product(*used.values())]


def _value(name: str, node: yaml.Node, values: _Values) -> tuple[str, ...]:
    if name not in values:
        raise Problem.at(node, f"the preset does not declare a parameter '{name}'; {_hint(name, values)}")
    return values[name]


def _substituted(template: str, chosen: Mapping[str, str]) -> str:
    def value(reference: re.Match[str]) -> str:
        text = chosen[reference[1]]
        if template.startswith("/", reference.end()):
            text = text.removesuffix("/")
        elif text.endswith("/**") and template.startswith(".", reference.end()) and not reference[2]:
            text += "/*"  # ** must be a whole segment, also in ${repo}.git
        return text.replace("/", "%2F").replace("**", "*") if reference[2] else text

    return _REFERENCE.sub(value, template)
