"""From YAML nodes to the schema's types, collecting every problem with its line.

A scalar is read as the type that its key expects, so `no` stays a word and `1.10` a version.
"""

import types
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml

from gatekeeper.config.document import Problem, odd_space
from gatekeeper.config.findings import KeyPath, describe, nearest
from gatekeeper.config.values import port_or_off

type _Entries = dict[str, tuple[yaml.Node, yaml.Node]]

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_MERGE_DEPTH = 4
_MAX_VALUES = 2_000_000  # aliases can multiply a small file


class _Incomplete(Exception):
    """Part of a value was wrong, and its problem has been noted."""


class Reader:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._lines: dict[KeyPath, int] = {}
        self._merged: dict[yaml.Node, _Entries] = {}  # each is expanded once, however often it is merged

    def read[T](self, node: yaml.Node, kind: type[T]) -> T | None:
        """The value, or None after noting its problems."""
        try:
            value: T = self._value(node, kind, ())
        except _Incomplete:
            return None
        return None if self.problems else value

    def line(self, path: KeyPath) -> int:
        """The line of a key, or of the closest enclosing one that the file has."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def keys_at_top(self) -> list[str | int]:
        return [path[0] for path in self._lines if len(path) == 1]

    def _note(self, node: yaml.Node, path: KeyPath, cause: str) -> _Incomplete:
        self.problems.append(Problem(node.start_mark.line + 1, f"{describe(path)}{cause}"))
        return _Incomplete()

    def _value(self, node: yaml.Node, kind: Any, path: KeyPath) -> Any:
        self._lines.setdefault(path, node.start_mark.line + 1)
        if len(self._lines) > _MAX_VALUES:
            raise Problem(node.start_mark.line + 1, f"the file expands to more than {_MAX_VALUES} values")
        kind, extras = _unwrap(kind)
        if kind is yaml.Node:  # left for the caller to read
            return node
        origin = get_origin(kind)
        if origin is tuple:
            items = self._list(node, get_args(kind)[0], path)
            if extras and not items:
                raise self._note(node, path, "the list is empty, so nothing could match")
            return items
        if origin is dict:
            return self._map(node, kind, path)
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
            return self._struct(node, kind, path)
        if not isinstance(node, yaml.ScalarNode):
            raise self._note(node, path, f"expected a single value, found a {_noun(node)}")
        if node.tag == _NULL and not (node.value and port_or_off in extras):
            raise self._note(node, path, "has no value")
        if "\0" in node.value:  # CEL and the kernel would cut the text there
            raise self._note(node, path, "has a NUL character")
        try:
            return _scalar(node.value, kind, extras)
        except ValueError as error:
            raise self._note(node, path, str(error)) from None

    def _all(self, wanted: Iterable[tuple[yaml.Node, Any, KeyPath]]) -> list[Any]:
        values, complete = [], True
        for node, kind, path in wanted:
            try:
                values.append(self._value(node, kind, path))
            except _Incomplete:
                complete = False
        if not complete:
            raise _Incomplete
        return values

    def _list(self, node: yaml.Node, item: Any, path: KeyPath) -> tuple[Any, ...]:
        if node.tag == _NULL:
            return ()
        if isinstance(node, yaml.MappingNode):
            raise self._note(node, path, "expected a list, found a mapping; start each item with '- '")
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(self._all((child, item, (*path, index)) for index, child in enumerate(nodes)))

    def _map(self, node: yaml.Node, kind: Any, path: KeyPath) -> dict[Any, Any]:
        key_kind, value_kind = get_args(kind)
        entries = self._entries(node, path)
        keys = self._all((key, key_kind, (*path, name)) for name, (key, _) in entries.items())
        values = self._all((value, value_kind, (*path, name)) for name, (_, value) in entries.items())
        return dict(zip(keys, values, strict=True))

    def _struct(self, node: yaml.Node, kind: type[msgspec.Struct], path: KeyPath) -> msgspec.Struct:
        fields, entries = _fields(kind), self._entries(node, path)
        meant = set(entries)
        for name, (key, _) in entries.items():
            self._lines[(*path, name)] = key.start_mark.line + 1
            if name not in fields:
                close = nearest(name, fields)
                meant.add(close or "")
                hint = f"did you mean '{close}'?" if close else f"the keys here are {', '.join(fields)}"
                self._note(key, path, f"unknown key '{name}'; {hint}")
        required = [name for name, field in fields.items() if field.required]
        for name in required:
            if name not in meant:
                self._note(node, path, f"the key '{name}' is missing")
        given = [name for name in entries if name in fields]
        values = self._all((entries[name][1], fields[name].type, (*path, name)) for name in given)
        if not set(required) <= set(given):
            raise _Incomplete
        return kind(**{fields[name].name: value for name, value in zip(given, values, strict=True)})

    def _entries(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> _Entries:
        if node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._note(node, path, f"expected keys and values, found a {_noun(node)}")
        entries: _Entries = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._note(key, path, f"expected a key, found a {_noun(key)}")
            if key.value[:1].isspace() and not key.style:
                raise self._note(key, (), odd_space(key.value[0]))
            if key.value in entries:
                first = entries[key.value][0].start_mark.line + 1
                self._note(key, path, f"repeated key '{key.value}'; it is first given on line {first}")
            entries.setdefault(key.value, (key, value))
        if "<<" in entries and entries["<<"][0].tag == _MERGE:
            key, merged = entries.pop("<<")
            if depth >= _MAX_MERGE_DEPTH:
                raise self._note(key, path, f"'<<' is nested more than {_MAX_MERGE_DEPTH} deep")
            for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                if other not in self._merged:
                    self._merged[other] = self._entries(other, path, depth + 1)
                entries = self._merged[other] | entries
        return entries


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}


@cache
def _unwrap(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """Strip `| None` and `Annotated`, giving the type and its annotations."""
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is Annotated:
        return get_args(kind)[0], get_args(kind)[1:]
    return kind, ()


def _scalar(text: str, kind: Any, extras: tuple[Any, ...]) -> Any:
    if get_origin(kind) is Literal or kind is bool:
        choices = _BOOLEANS if kind is bool else {str(choice): choice for choice in get_args(kind)}
        if text.lower() in choices:
            return choices[text.lower()]
        hint = f"; did you mean '{close}'?" if (close := nearest(text, choices)) else ""
        raise ValueError(f"expected {'true or false' if kind is bool else ' or '.join(choices)}, found '{text}'{hint}")
    value: Any = text
    for extra in extras:
        if not isinstance(extra, msgspec.Meta):
            value = extra(value)
            continue
        try:
            value = msgspec.convert(value, Annotated[kind, extra], strict=False)
        except msgspec.ValidationError:
            number = "a whole number" if kind is int else "a number"
            raise ValueError(f"expected {number} from {extra.ge or 0} to {extra.le}, found '{text}'") from None
    return value


def _noun(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return "single value"
    return "list" if isinstance(node, yaml.SequenceNode) else "mapping"
