"""The syntax tree of a checked CEL expression.

The runtime gives it out only as a serialised `cel.expr.CheckedExpr`, and has no classes for that. So it is read by
field number, as in CEL's checked.proto and syntax.proto.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gatekeeper.policy.cel.reserved import as_written

type _Message = dict[int, list[Any]]


class Node(NamedTuple):
    """One node of the tree.

    `text` is a literal's value, or the name of a variable, field, function or loop variable.

    A method's receiver is its first child. A map's children are its keys and values in turn. A loop's are what it
    goes over, and then its initial value, condition, step and result.
    """

    kind: Literal["string", "int", "name", "field", "call", "list", "map", "loop", "other"]
    text: str = ""
    children: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.text in functions

    @property
    def is_lookup(self) -> bool:
        """Whether it takes a field, a key or an item of its first child."""
        return self.kind == "field" or self.is_call("_[_]", "_[?_]", "_?._")

    def key(self) -> str | None:
        """What it looks up in its first child, if that is written out: the `b` of `a.b`, `a["b"]` or `a.?b`."""
        if self.kind == "field":
            return self.text
        return self.children[1].text if self.is_lookup and self.children[1].kind == "string" else None


def tree_of(serialised: bytes) -> Node:
    checked = _fields(serialised)[2][0]  # inside a google.protobuf.Any
    return _node(_fields(checked)[4][0])


def chain(node: Node, operator: str) -> list[Node]:
    """The operands of `a && b && c`, or of the like with another operator, however they are grouped."""
    return [part for child in node.children for part in chain(child, operator)] if node.is_call(operator) else [node]


def _node(expression: bytes) -> Node:
    for number, [data] in _fields(expression).items():
        inner = _fields(data) if isinstance(data, bytes) else {}
        match number:
            case 3 if 6 in inner:
                return Node("string", _text(inner, 6))
            case 3 if 3 in inner:
                return Node("int", str(int.from_bytes(inner[3][0].to_bytes(8), signed=True)))
            case 4:
                return Node("name", as_written(_text(inner, 1).removeprefix(".")))
            case 5:
                return Node("field", _text(inner, 2), _nodes(inner, 1))
            case 6:
                return Node("call", _text(inner, 2), _nodes(inner, 1, 3))
            case 7:
                return Node("list", "", _nodes(inner, 1))
            case 8:
                entries = map(_fields, inner.get(2, ()))
                return Node("map", "", tuple(node for entry in entries for node in _nodes(entry, 3, 4)))
            case 9:
                return Node("loop", as_written(_text(inner, 1)), _nodes(inner, 2, 4, 5, 6, 7))
    return Node("other")


def _nodes(message: _Message, *numbers: int) -> tuple[Node, ...]:
    return tuple([_node(data) for number in numbers for data in message.get(number, ())])


def _text(message: _Message, number: int) -> str:
    return b"".join(message.get(number, ())).decode(errors="replace")


def _fields(data: bytes) -> _Message:
    """A message's values by field number: bytes for text or a message, and an unsigned integer for a number."""
    from google.protobuf import empty_pb2, unknown_fields  # slow to import, and only conditions need it

    found: _Message = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        found.setdefault(field.field_number, []).append(field.data)
    return found
