"""What a condition compares each variable with, followed through macros, lists and changes of case.

A subject is a variable, or a part of one: `[]` stands for an item or a map's value, and `{}` for a map's key. So in
`git.updates.exists(u, u.ref == "main")`, the subject `git.updates[].ref` is compared with "main".
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gatekeeper.policy.cel.syntax import Node, chain
from gatekeeper.policy.cel.variables import CHOICES, MAPS, VARIABLES

type Test = Literal["whole", "start", "end", "part", "regex"]

_TESTS: dict[str, Test] = {
    "startsWith": "start",
    "endsWith": "end",
    "contains": "part",
    "indexOf": "part",
    "matches": "regex",
}
_UNCHANGING = ("dyn", "string", "trim", "value", "orValue", "optional.of")
_MOST_LITERALS = 1024


class Subject(NamedTuple):
    """A variable or a part of one. `case` is lowerAscii or upperAscii, if one was applied."""

    name: str
    case: str = ""


class Comparison(NamedTuple):
    """A test of a subject against one literal.

    `helps` says whether its being true works towards the condition's being true. None is either way.
    """

    subject: Subject
    test: Test
    literal: str | int
    helps: bool | None


class Junction(NamedTuple):
    """A whole chain of && or of ||."""

    operator: str
    parts: list[Node]
    helps: bool | None
    scope: "Scope"


class _Literals(NamedTuple):
    """One of these values."""

    values: tuple[str | int, ...]


class _List(NamedTuple):
    """A list, each of whose items is this value."""

    item: "_Value"


type _Value = Subject | _Literals | _List | None
type Scope = Mapping[str, _Value]


def comparisons(tree: Node) -> list[Comparison]:
    return [found for node, helps, scope in _walk(tree, True, {}) for found in _compared(node, helps, scope)]


def junctions(tree: Node) -> Iterator[Junction]:
    for node, helps, scope in _walk(tree, True, {}):
        if node.is_call("_&&_", "_||_"):
            yield Junction(node.text, chain(node, node.text), helps, scope)


def orderings(tree: Node) -> Iterator[Junction]:
    """Each <, <=, > and >=, as a chain of one."""
    for node, helps, scope in _walk(tree, True, {}):
        if node.is_call("_<_", "_<=_", "_>_", "_>=_"):
            yield Junction("", [node], helps, scope)


def subject_of(node: Node, scope: Scope) -> Subject | None:
    return value if isinstance(value := _value(node, scope), Subject) else None


def _walk(node: Node, helps: bool | None, scope: Scope) -> Iterator[tuple[Node, bool | None, Scope]]:
    yield node, helps, scope
    if node.kind == "loop":
        over, step, result = node.children[0], node.children[3], node.children[4]
        is_quantifier = step.is_call("_&&_", "_||_")  # all() or exists()
        yield from _walk(over, None, scope)
        yield from _walk(node.children[1], None, scope)
        yield from _walk(step, helps if is_quantifier else None, {**scope, node.text: _item(_value(over, scope))})
        yield from _walk(result, None, scope)
    elif node.is_call("_&&_", "_||_"):
        for part in chain(node, node.text):
            yield from _walk(part, helps, scope)
    elif node.is_call("!_"):
        yield from _walk(node.children[0], None if helps is None else not helps, scope)
    else:
        for position, child in enumerate(node.children):
            yield from _walk(child, helps if node.is_call("_?_:_") and position else None, scope)


def _compared(node: Node, helps: bool | None, scope: Scope) -> Iterator[Comparison]:
    if node.is_lookup:
        holder = _value(node.children[0], scope)
        if isinstance(holder, Subject) and holder.name in MAPS:
            key = _Literals((node.text,)) if node.kind == "field" else _value(node.children[1], scope)
            yield from _paired(_item(holder), "whole", key, helps)
    elif node.kind == "call" and len(node.children) == 2 and node.text in ("_==_", "_!=_", "@in", *_TESTS):
        left, right = (_value(child, scope) for child in node.children)
        if node.text in _TESTS:
            yield from _paired(left, _TESTS[node.text], right, helps)
            return
        right = _item(right) if node.text == "@in" else right
        if isinstance(left, _List) or isinstance(right, _List):
            left, right = _item(left), _item(right)
        helps = not helps if node.text == "_!=_" and helps is not None else helps
        yield from _paired(left, "whole", right, helps)
        yield from _paired(right, "whole", left, helps)


def _paired(subject: _Value, test: Test, literals: _Value, helps: bool | None) -> Iterator[Comparison]:
    if isinstance(subject, Subject) and isinstance(literals, _Literals):
        yield from (Comparison(subject, test, literal, helps) for literal in literals.values)


def _item(value: _Value) -> _Value:
    """What `in` and a macro go over: a list's items, or a map's keys."""
    if isinstance(value, Subject):
        return Subject(value.name + ("{}" if value.name in MAPS else "[]"))
    return value.item if isinstance(value, _List) else None


def _value(node: Node, scope: Scope) -> _Value:
    if node.kind in ("string", "int"):
        return _Literals((int(node.text) if node.kind == "int" else node.text,))
    if node.kind == "name":
        return scope.get(node.text, Subject(node.text) if node.text in VARIABLES else None)
    if node.kind in ("list", "map"):
        items = [_value(child, scope) for child in node.children[:: 2 if node.kind == "map" else 1]]
        literals = tuple(value for item in items if isinstance(item, _Literals) for value in item.values)
        return _List(_Literals(literals) if literals else items[0] if len(items) == 1 else None)
    if node.kind == "loop":
        return _collected(node, scope)
    first = _value(node.children[0], scope) if node.children else None
    if node.is_lookup:
        if isinstance(first, Subject):
            field = f"{first.name}.{node.key()}"
            return Subject(field if first.name + "{}" in CHOICES or field + "[]" in CHOICES else f"{first.name}[]")
        return first.item if isinstance(first, _List) and isinstance(first.item, Subject) else None
    if node.is_call("_+_") and isinstance(first, _Literals):
        return _joined(first, _value(node.children[1], scope))
    if node.kind != "call" or not isinstance(first, Subject):
        return None
    if node.is_call("lowerAscii", "upperAscii"):
        return first._replace(case=node.text)
    if first.name == "now" and node.text.startswith("get"):
        return Subject(f"now.{node.text}()")
    return first if node.text in _UNCHANGING else None


def _collected(loop: Node, scope: Scope) -> _Value:
    """The list that map() or filter() makes."""
    step = loop.children[3]
    step = step.children[1] if step.is_call("_?_:_") else step
    if not (step.is_call("_+_") and step.children[1].kind == "list"):
        return None
    return _value(step.children[1], {**scope, loop.text: _item(_value(loop.children[0], scope))})


def _joined(starts: _Literals, ends: _Value) -> _Value:
    if not isinstance(ends, _Literals) or len(starts.values) * len(ends.values) > _MOST_LITERALS:
        return None
    return _Literals(
        tuple(a + b for a in starts.values for b in ends.values if isinstance(a, str) and isinstance(b, str))
    )
