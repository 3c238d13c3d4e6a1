"""A rule's `when`: CEL, checked against declared variables and evaluated so that any error shows."""

import difflib
import re
from collections.abc import Mapping
from functools import cache

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional, ext_strings

_STRING = cel.Type.STRING
_MULTIMAP = cel.Type.Map(_STRING, cel.Type.List(_STRING))

# Declared by dotted name, so that the checker catches a misspelt field.
VARIABLES = {
    "request.method": _STRING,
    "request.scheme": _STRING,
    "request.host": _STRING,
    "request.port": cel.Type.INT,
    "request.path": _STRING,
    "request.query": _MULTIMAP,
    "request.headers": _MULTIMAP,
    "request.json": cel.Type.DYN,
    "git.repository": _STRING,
    "git.service": _STRING,
    "git.updates": cel.Type.List(cel.Type.Map(_STRING, _STRING)),
    "git.options": cel.Type.List(_STRING),
    "graphql.operation": _STRING,
    "graphql.name": _STRING,
    "graphql.fields": cel.Type.List(_STRING),
    "graphql.variables": cel.Type.Map(_STRING, cel.Type.DYN),
    "mcp.method": _STRING,
    "mcp.tool": _STRING,
    "mcp.arguments": cel.Type.Map(_STRING, cel.Type.DYN),
    "sandbox.id": _STRING,
    "sandbox.user": _STRING,
    "sandbox.principal": _STRING,
    "sandbox.labels": cel.Type.Map(_STRING, _STRING),
    "now": cel.Type.TIMESTAMP,
}

_COMPILE_ERROR = re.compile(r"<input>:\d+:(\d+): (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '([^']+)'")


class ConditionError(ValueError):
    """An expression did not compile, or failed when evaluated."""


class Absent(ConditionError):
    """It turned on a variable that this request does not have."""


@cache
def _environment() -> cel.Env:
    return cel.NewEnv(variables=VARIABLES, extensions=[ext_strings.ExtStrings(), ext_optional.ExtOptional()])


class Condition:
    def __init__(self, source: str) -> None:
        try:
            self._expression = _environment().compile(source)
        except RuntimeError as error:
            raise ConditionError(_explain(str(error))) from None
        result = self._expression.return_type()
        if result not in (cel.Type.BOOL, cel.Type.DYN):
            raise ConditionError(f"the expression must be true or false, but its type is {str(result).lower()}")
        # The checked form spells out each variable that it refers to, after the name's length. A
        # string literal that is exactly such a name counts too, which only makes the rule stricter.
        checked = self._expression.serialize()
        self.reads = frozenset(name for name in VARIABLES if bytes([len(name)]) + name.encode() in checked)

    def holds(self, facts: Mapping[str, object]) -> bool:
        try:
            value = self._expression.eval(data=facts).value()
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
            raise ConditionError("it reads a key that is absent; test for it first with `in` or has()")
        if "regular expression" in str(value):
            raise ConditionError("its regular expression is invalid")
        raise ConditionError("a value could not be converted, compared or indexed")


def _explain(message: str) -> str:
    match = _COMPILE_ERROR.search(message)
    if match is None:
        return message.splitlines()[0]
    if undeclared := _UNDECLARED.match(match[2]):
        name = undeclared[1]
        nearest = difflib.get_close_matches(name, VARIABLES, n=1, cutoff=0.8)
        hint = f"did you mean '{nearest[0]}'?" if nearest else f"the variables are {', '.join(VARIABLES)}"
        return f"unknown name '{name}' in the expression; {hint}"
    return f"{match[2]} (column {match[1]} of the expression)"
