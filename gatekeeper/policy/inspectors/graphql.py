"""GraphQL over HTTP: each operation's type, its root fields and their arguments and what they select."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import parse_qsl

from gatekeeper.core import limits
from gatekeeper.core.pacing import paced, pause
from gatekeeper.policy.inspectors import NO_ITEM, Body, Facts, Inspector, Item, Recorded, Unreadable, strict_json
from gatekeeper.policy.inspectors.variable import (
    Extent,
    Misspelling,
    Variable,
    Words,
    cel_list,
    cel_string,
    no_wildcard,
)

_OPERATIONS = ("query", "mutation", "subscription")
_NAME = re.compile(r"[_A-Za-z][_0-9A-Za-z]*")
_UNSET = object()  # the value of a variable that is not sent and has no default
_KEYS = ("query", "variables", "extensions")
_STORED_DOCUMENT_KEYS = ("id", "documentId", "doc_id", "queryId")


class Operation(NamedTuple):
    """One operation of a document, with the variables that were sent beside it."""

    type: str
    name: str
    fields: list[str]
    variables: dict[str, Any]
    declared: Sequence[Any]  # the syntax nodes that define its variables
    selected: Sequence[Any]  # those of its root fields, once for each time that one is selected
    fragments: Mapping[str, Any]  # those of its document, by name

    def item(self) -> Item:
        facts: Facts = {"graphql.operation": self.type, "graphql.name": self.name, "graphql.fields": self.fields}
        return Item(f"{self.type} {', '.join(self.fields)}", facts | {"graphql.variables": self.variables})


def _check_name(text: str, extent: Extent) -> Misspelling | None:
    if _NAME.fullmatch(text if extent in ("whole", "start") else f"_{text}"):
        return None
    names = [name for name in _NAME.findall(text) if name.lower() not in _OPERATIONS]
    fact = "it is one GraphQL name, and only root fields are listed"
    return no_wildcard(text, extent) or Misspelling(fact, names[0] if len(names) == 1 else None)


def _check_field(text: str, extent: Extent) -> Misspelling | None:
    if extent == "whole" and text.lower() == "mutation":
        return Misspelling("an operation's type is in `graphql.operation`")
    return _check_name(text, extent)


def _check_leaf(text: str, extent: Extent) -> Misspelling | None:
    if re.fullmatch(r"[\w.]+", text, re.ASCII):
        return None
    fact = "a leaf is the names that lead to it from the root field, joined by dots"
    return no_wildcard(text, extent) or Misspelling(fact, ".".join(_NAME.findall(text)) or None)


class GraphqlInspector(Inspector):
    """Gives an item for each operation, or for each of its root fields if a rule reads their arguments."""

    name = "graphql"
    variables: ClassVar = {
        "graphql.operation": Variable("string", "body", choices={"": _OPERATIONS}, recorded_in="graphql"),
        "graphql.name": Variable("string", "body", {"": _check_name}),
        "graphql.fields": Variable(
            "list<string>", "body", {"[]": _check_field}, is_open_ended=True, recorded_in="graphql"
        ),
        "graphql.field": Variable("string", "body", {"": _check_field}, is_open_ended=True, recorded_in="graphql"),
        "graphql.arguments": Variable("map<string, dyn>", "body", {"{}": _check_name}, has_client_keys=True),
        "graphql.leaves": Variable("list<string>", "body", {"[]": _check_leaf}),
        "graphql.variables": Variable("map<string, dyn>", "body", {"{}": _check_name}, has_client_keys=True),
    }
    record_fields = ("graphql",)
    operations: Sequence[Operation] = ()

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        found = []
        for reading in _readings(body):
            self.operations = operations(reading)
            if reads.isdisjoint(("graphql.field", "graphql.arguments", "graphql.leaves")):
                found.append([each.item() for each in self.operations])
            else:
                found.append(_Arguments().items(self.operations, with_leaves="graphql.leaves" in reads))
        return found or [[NO_ITEM]]

    def respelt(self, value: Any, words: Words) -> Any:
        return strict_json.respelt(value, words)

    def forget_parsed(self) -> None:
        self.operations = [Operation(each.type, each.name, each.fields, {}, (), (), {}) for each in self.operations]

    def record(self) -> Mapping[str, list[str]]:
        return {"graphql": [f"{each.type} {field}" for each in self.operations for field in each.fields]}

    def from_record(self, fields: Mapping[str, Sequence[str]]) -> Recorded | None:
        by_type: dict[str, list[str]] = {}
        for kind, _, name in (entry.partition(" ") for entry in fields["graphql"]):
            by_type.setdefault(kind, []).append(name)
        batch = [{"query": f"{kind} {{{' '.join(names)}}}"} for kind, names in by_type.items()]
        conditions = [
            f"graphql.operation == {cel_string(kind)} && graphql.fields.all(field, field in {cel_list(sorted(names))})"
            for kind, names in by_type.items()
        ]
        return Recorded(fields["graphql"], json.dumps(batch).encode(), conditions) if batch else None


class _Arguments:
    """Works out the arguments of one request's root fields, as the specification's CoerceArgumentValues does.

    Fragments and variables can be used many times, so what they expand to is bounded.
    """

    def __init__(self) -> None:
        self._allowance = limits.GRAPHQL_ARGUMENT_BYTES
        self._sizes: dict[tuple[int, str], int] = {}  # of the variables that have been used, by message and name
        self._sent: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._undefined: set[str] = set()  # the folded names of those that are sent and not defined

    def items(self, operations: Sequence[Operation], *, with_leaves: bool) -> list[Item]:
        if sum(len(operation.selected) for operation in operations) > limits.GRAPHQL_ROOT_FIELDS:
            raise Unreadable(f"the GraphQL request selects more than {limits.GRAPHQL_ROOT_FIELDS} root fields")
        found = []
        for operation in operations:
            self._sent = operation.variables
            self._defaults = _unique([(node.variable.name.value, node.default_value) for node in operation.declared])
            self._undefined = {name.casefold() for name in paced(self._sent) if name not in self._defaults}
            self._spend(sum(len(name) + 1 for name in paced(self._sent)))
            whole = operation.item().facts
            for node in operation.selected:
                facts = {"graphql.field": node.name.value, "graphql.arguments": self._object(node.arguments, 0)}
                if with_leaves:
                    facts["graphql.leaves"] = self._leaves(node, operation.fragments)
                found.append(Item(f"{operation.type} {node.name.value}", whole | facts))
        return found

    def _leaves(self, root: Any, fragments: Mapping[str, Any]) -> list[str]:
        """The path from a root field to each field that selects no other. A cycle of fragments ends at the bound."""
        found: set[str] = set()
        waiting = [("", root)] if root.selection_set else []
        while waiting:
            path, parent = waiting.pop()
            for node in parent.selection_set.selections:
                inner = f"{path}.{node.name.value}" if node.kind == "field" else path
                self._spend(limits.GRAPHQL_TOKEN_CHARACTERS * 2 + len(inner))
                if node.kind == "fragment_spread":
                    waiting.append((path, _fragment(fragments, node)))
                elif node.selection_set:
                    waiting.append((inner, node))
                else:
                    found.add(inner[1:])
        return sorted(found)

    def _object(self, nodes: Sequence[Any] | None, depth: int) -> dict[str, Any]:
        """Arguments, or the fields of an input object. One whose variable has no value is left out."""
        values = _unique([(node.name.value, self._value(node.value, depth + 1)) for node in nodes or ()])
        self._spend(sum(map(len, values)))
        return {name: value for name, value in values.items() if value is not _UNSET}

    def _value(self, node: Any, depth: int) -> Any:
        if depth > limits.JSON_DEPTH:
            raise Unreadable(f"a GraphQL argument is nested more than {limits.JSON_DEPTH} deep")
        self._spend(limits.GRAPHQL_TOKEN_CHARACTERS + len(str(getattr(node, "value", ""))))
        match node.kind:
            case "variable":
                return self._variable(node.name.value, depth)
            case "object_value":
                return self._object(node.fields, depth)
            case "list_value":
                values = (self._value(item, depth + 1) for item in node.values or ())
                return [None if value is _UNSET else value for value in values]
            case "int_value" | "float_value":
                return strict_json.parse(node.value)
            case "string_value" if "\0" in node.value:  # some servers end it there, and CEL cannot hold it
                raise Unreadable("a string in the GraphQL document has a NUL")
        return getattr(node, "value", None)  # an enum's is its name, and null has none

    def _variable(self, name: str, depth: int) -> Any:
        if name not in self._defaults:
            raise Unreadable("the GraphQL document uses a variable that its operation does not define")
        if name not in self._sent:
            if name.casefold() in self._undefined:
                raise Unreadable("a GraphQL variable is sent in another case than it is defined in")
            return _UNSET if self._defaults[name] is None else self._value(self._defaults[name], depth)
        if (key := (id(self._sent), name)) in self._sizes:
            self._spend(self._sizes[key])
        else:  # the body's own size bounds the first use
            self._sizes[key] = len(json.dumps(self._sent[name]))
        return self._sent[name]

    def _spend(self, size: int) -> None:
        pause()
        self._allowance -= size
        if self._allowance < 0:
            raise Unreadable(f"the GraphQL arguments expand to more than {limits.GRAPHQL_ARGUMENT_BYTES} bytes")


def _fragment(fragments: Mapping[str, Any], spread: Any) -> Any:
    if spread.name.value not in fragments:
        raise Unreadable("the GraphQL document uses a fragment that it does not define")
    return fragments[spread.name.value]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise Unreadable("the GraphQL document repeats an argument, a variable or a field of an input")
    return found


def _readings(body: Body) -> list[Any]:
    """Each reading of the request's message or batch; none if it has no GraphQL."""
    request, data = body.request, body.whole()
    is_document = request.media_type == strict_json.GRAPHQL_DOCUMENT
    in_body = [{"query": strict_json.text_of(request, data)}] if is_document else strict_json.readings_of(body)
    if (in_url := from_url(request.target.partition("?")[2])) is None:
        return in_body
    if in_body:
        raise Unreadable("it has GraphQL parameters in both its URL and its body")
    return strict_json.readings(in_url)


def from_url(query: str) -> dict[str, Any] | None:
    """The message that a URL's query holds, if it has any part of one."""
    known = {key.casefold() for key in (*_KEYS, *_STORED_DOCUMENT_KEYS)}
    pairs = parse_qsl(query, keep_blank_values=True)
    if not any(key.partition("[")[0].casefold() in known for key, _ in parse_qsl(query.replace(";", "&"))):
        return None
    message: dict[str, Any] = dict(pairs)
    if len(message) != len(pairs) or ";" in query or any("[" in key for key in message):
        raise Unreadable("the URL's GraphQL parameters are repeated, or can be split in more than one way")
    for key in ("variables", "extensions"):
        message[key] = strict_json.parse(message.get(key) or "null")
    return message


def operations(body: Any) -> list[Operation]:
    """Every operation that the documents of a message or batch define, whichever `operationName` picks."""
    messages = strict_json.batch(body)
    found = []
    for message in messages:
        pause()
        document, variables, extensions, *stored = strict_json.members(message, *_KEYS, *_STORED_DOCUMENT_KEYS)
        if not isinstance(document, str) or any(key is not None for key in stored):
            raise Unreadable("the message has no GraphQL `query`, or names a stored one")
        if not isinstance(variables, dict | None):
            raise Unreadable("the GraphQL `variables` are not an object")
        if persisted := strict_json.members(extensions or {}, "persistedQuery")[0]:
            [digest] = strict_json.members(persisted, "sha256Hash")
            if digest != hashlib.sha256(document.encode(errors="replace")).hexdigest():
                raise Unreadable("the persisted query's hash is not that of the GraphQL `query`")
        found += _defined_in(document, variables or {}, limits.GRAPHQL_TOKENS // len(messages))
    return strict_json.batch(found)


def _defined_in(source: str, variables: dict[str, Any], tokens: int) -> list[Operation]:
    from graphql import GraphQLError  # slow to import, and few policies need it
    from graphql.language import ast

    from gatekeeper.policy.inspectors.graphql_parser import parse

    longest = limits.GRAPHQL_TOKEN_CHARACTERS * tokens
    # Parsers differ on whether these end a comment.
    if len(source) > longest or any(c in source.replace("\r\n", "\n") for c in "\r\0\x85\u2028\u2029"):
        raise Unreadable(f"the GraphQL document is longer than {longest} characters, or has an odd line break")
    try:
        definitions = parse(source, tokens).definitions
    except RecursionError:
        raise Unreadable("the GraphQL document is nested too deep") from None
    except GraphQLError as error:
        place = "".join(f" at line {each.line}, column {each.column}" for each in error.locations or ())
        is_long = "more than" in error.message  # the message itself may quote the document
        raise Unreadable(
            f"the GraphQL document {f'has over {tokens} tokens' if is_long else 'is not valid'}{place}"
        ) from None
    fragments = {node.name.value: node for node in definitions if isinstance(node, ast.FragmentDefinitionNode)}
    defined = strict_json.batch([node for node in definitions if isinstance(node, ast.OperationDefinitionNode)])
    if len(fragments) + len(defined) != len(definitions):
        raise Unreadable("the GraphQL document repeats a fragment, or defines a schema")

    found = []
    for operation in defined:
        pause()
        fields, spread, selections = [], set(), list(operation.selection_set.selections)
        for node in selections:  # grows as we go
            if isinstance(node, ast.FieldNode):
                fields.append(node)
            elif isinstance(node, ast.InlineFragmentNode):
                selections += node.selection_set.selections
            elif node.name.value not in spread:
                spread.add(node.name.value)
                selections += _fragment(fragments, node).selection_set.selections
        if not fields:
            raise Unreadable("a GraphQL operation selects no field")
        name = operation.name.value if operation.name else ""
        names, declared = list(dict.fromkeys(node.name.value for node in fields)), operation.variable_definitions or ()
        found.append(Operation(operation.operation.value, name, names, variables, declared, fields, fragments))
    return found
