"""A rule's `when`: CEL, checked against declared variables and evaluated so that any error shows."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import cast

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional, ext_strings

from gatekeeper.core import limits
from gatekeeper.core.pacing import aside, pause
from gatekeeper.policy.cel.reserved import as_written, for_runtime
from gatekeeper.policy.cel.syntax import Node, tree_of
from gatekeeper.policy.cel.variables import CHOICES, VARIABLES
from gatekeeper.policy.inspectors.variable import nearest

_JSON, _LABELS = "request.json", "sandbox.labels"
UNBOUNDED = frozenset(  # the variables that a request can make large
    {"request.path", "request.query", "request.headers"}
    | {name for name, variable in VARIABLES.items() if variable.source == "body" and not name.startswith("model.")}
)
SCANNING = ("contains", "matches", "indexOf", "lastIndexOf", "split", "replace", "lowerAscii", "upperAscii", "join")
_LONG_TEXT_BYTES = 128 * limits.KIB
_COMPILE_ERROR = re.compile(r"<input>:\d+:(\d+): (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '([^']+)'")


class ConditionError(ValueError):
    """An expression did not compile, or failed when evaluated."""


class Absent(ConditionError):
    """The outcome depends on a variable that this request does not have."""


class MissingLabel(ConditionError):
    """It looks up a label that the sandbox does not have."""


@cache
def _environment() -> cel.Env:
    types = {for_runtime(name): cel.Type(variable.type) for name, variable in VARIABLES.items()}
    return cel.NewEnv(variables=types, extensions=[ext_strings.ExtStrings(), ext_optional.ExtOptional()])


class Condition:
    """A compiled expression, with its syntax tree and the variables that it reads. Raises ConditionError.

    Several threads may evaluate one at once. The runtime builds its program under a lock, and gives each evaluation
    an arena of its own. It lists arenas by thread, so a result is unwrapped on the thread that made it.
    """

    def __init__(self, source: str) -> None:
        try:
            self._expression = _environment().compile(for_runtime(source))
        except RuntimeError as error:
            raise ConditionError(_explain(as_written(str(error)))) from None
        result = self._expression.return_type()
        if result not in (cel.Type.BOOL, cel.Type.DYN):
            raise ConditionError(f"the expression must be true or false, but its type is {str(result).lower()}")
        self.tree = tree_of(self._expression.serialize())
        # A variable that is missed here is never given to CEL, so reading it is an error, which denies.
        self.reads = variables_in(self.tree)
        self._renamed = {name: for_runtime(name) for name in self.reads if for_runtime(name) != name}
        self._json_keys = _keys_of(self.tree, _JSON) if _JSON in self.reads else None
        self._slow_from = _slow_from(self.tree) if self.reads & UNBOUNDED else None

    def holds(self, facts: Mapping[str, object]) -> bool:
        pause()
        if self._json_keys is not None and isinstance(whole := facts.get(_JSON), dict):  # CEL copies all that it gets
            facts = {**facts, _JSON: {key: whole[key] for key in self._json_keys if key in whole}}
        if self._renamed:
            facts = {self._renamed.get(name, name): value for name, value in facts.items()}
        try:
            if self._slow_from is None:
                value = self._expression.eval(None, facts).value()
            else:
                value = aside(lambda: self._expression.eval(None, facts).value(), self._slow_from)
        except (RuntimeError, ValueError, TypeError) as error:
            if "Iteration budget" in str(error):
                raise ConditionError("it loops over more items than CEL's limit of 10,000") from None
            raise ConditionError("the request could not be given to CEL") from None
        if value is True or value is False:
            return value
        # A failure is returned, not raised, and is truthy. Its text can quote the request, so only
        # the kind of failure is passed on.
        if str(value).startswith("UNKNOWN: No value with name"):
            raise Absent("it reads a body, or a message, that the request does not have; give it `methods`")
        if str(value).startswith("NOT_FOUND"):
            if label := self._missing_label(str(value), facts):
                raise MissingLabel(f"it needs the label '{label}', which the sandbox does not have")
            raise ConditionError("it reads a key that is absent; test for it first with `in` or has()")
        if "regular expression" in str(value):
            raise ConditionError("its regular expression is invalid")
        raise ConditionError("a value could not be converted, compared or indexed")

    def _missing_label(self, failure: str, facts: Mapping[str, object]) -> str | None:
        """The key that was not found, if the expression spells it out as a label and the sandbox lacks that."""
        labels, variable = cast(Mapping[str, str], facts.get(_LABELS, {})), (Node("name", _LABELS),)
        named = (node.key() for node in self.tree.walk() if node.children[:1] == variable)
        return next((name for name in named if name not in labels and failure.endswith(f': "{name}"')), None)


def variables_in(node: Node) -> frozenset[str]:
    """The variables that an expression reads. A macro's variable that hides `request` is not among them."""
    return frozenset(each.text for each in node.walk() if each.kind == "name" and each.text in VARIABLES)


def _slow_from(tree: Node) -> int | None:
    """The size of a request from which an expression can take milliseconds, if it loops or goes through a text."""
    if any(node.kind == "loop" for node in tree.walk()):
        return limits.SMALL_INPUT_BYTES
    return _LONG_TEXT_BYTES if any(node.is_call(*SCANNING) for node in tree.walk()) else None


def _keys_of(tree: Node, name: str) -> frozenset[str] | None:
    """The keys that an expression looks up in a variable, or None if it also uses the variable in another way."""
    variable, keys, uses = Node("name", name), [], 0
    for node in tree.walk():
        uses += node == variable
        if (key := node.key()) is not None and node.children[0] == variable:
            keys.append(key)
        elif node.is_call("@in") and node.children[0].kind == "string" and node.children[1] == variable:
            keys.append(node.children[0].text)
    return frozenset(keys) if len(keys) == uses else None


def checked(source: str) -> str:
    """Compile a condition, and look for mistakes that CEL would notice only at a request. Raises ConditionError."""
    condition = compiled(source)
    for node in condition.tree.walk() if "matches" in source else ():
        if node.is_call("matches") and node.children[-1].kind == "string":
            _check_pattern(node.children[-1].text)
    for name in sorted(condition.reads):
        if fields := CHOICES.get(name + "[]{}"):
            _check_fields(condition.tree, name, fields, frozenset())
    return source


@lru_cache(maxsize=16384)  # loading asks for each several times
def compiled(source: str) -> Condition:
    """The compiled form of an expression. Raises ConditionError."""
    return Condition(source)


@cache
def _regex_test() -> cel.Expression:
    return _environment().compile("request.host.matches(request.path)")


def regex_matches(pattern: str, text: str) -> bool:
    """As CEL's matches(), for a pattern that is known to be valid."""
    return _regex_test().eval(data={"request.host": text, "request.path": pattern}).value() is True


def _check_pattern(pattern: str) -> None:
    outcome = _regex_test().eval(data={"request.host": "", "request.path": pattern}).value()
    if not isinstance(outcome, bool):
        cause = str(outcome).removeprefix("INVALID_ARGUMENT: ").removeprefix("invalid regular expression: ")
        raise ConditionError(f"'{pattern}' is not a regular expression in RE2's syntax: {cause}")


def _check_fields(node: Node, name: str, fields: tuple[str, ...], items: frozenset[str]) -> None:
    """Check the fields read from the items of the list `name`. `items` are the loop variables that stand for one."""
    if (field := node.key()) not in (None, *fields):
        holder = node.children[0]
        is_indexed = holder.is_call("_[_]") and _is_part_of(holder.children[0], name)
        if is_indexed or (holder.kind == "name" and holder.text in items):
            raise ConditionError(f"an item of {name} has no field '{field}'; it has {', '.join(fields)}")
    inner = items
    if node.kind == "loop":
        inner = items | {node.text} if _is_part_of(node.children[0], name) else items - {node.text}
    for position, child in enumerate(node.children):
        _check_fields(child, name, fields, inner if position else items)


def _is_part_of(node: Node, name: str) -> bool:
    """Whether a node is the list `name`, or what filter() keeps of it."""
    if node.kind == "loop":  # filter() appends the item itself, where map() appends something else
        step = node.children[3]
        kept = Node("list", "", (Node("name", node.text),))
        is_filter = step.is_call("_?_:_") and step.children[1].children[1:] == (kept,)
        return is_filter and _is_part_of(node.children[0], name)
    return node == Node("name", name)


def _explain(message: str) -> str:
    match = _COMPILE_ERROR.search(message)
    if match is None:
        return message.splitlines()[0]
    if undeclared := _UNDECLARED.match(match[2]):
        name = undeclared[1]
        meant = nearest(name, list(VARIABLES), 0.8)
        hint = f"did you mean '{meant}'?" if meant else f"the variables are {', '.join(VARIABLES)}"
        return f"unknown name '{name}' in the expression; {hint}"
    return f"{match[2]} (column {match[1]} of the expression)"
