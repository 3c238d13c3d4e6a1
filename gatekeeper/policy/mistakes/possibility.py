"""Whether a rule's `when` can ever hold, by trying the values that its variables can have."""

import math
from collections.abc import Callable, Sequence
from itertools import islice, product

from gatekeeper.policy import ports
from gatekeeper.policy.cel.conditions import ConditionError
from gatekeeper.policy.cel.syntax import Node
from gatekeeper.policy.cel.variables import CHOICES
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.inspectors.git import PUSH_VARIABLES
from gatekeeper.policy.inspectors.registry import INSPECTED
from gatekeeper.policy.names import is_canonical
from gatekeeper.policy.patterns.globs import BadLabel
from gatekeeper.policy.patterns.hosts import pattern_network
from gatekeeper.policy.rules.rule import Rule

_MOST_TRIES = 512
_OTHER = "\N{REPLACEMENT CHARACTER}OTHER"
_OPEN: dict[str, Callable[[str], bool]] = {
    "request.method": str.isupper,
    "request.path": lambda path: path.startswith("/") or path == "*",
    "request.host": is_canonical,
    **{name: lambda _: True for name, each in INSPECTED.items() if each.type == "string" and not each.choices},
    **dict.fromkeys(("postgres.database", "postgres.user"), lambda _: True),
    **dict.fromkeys(("sandbox.user", "sandbox.principal"), lambda _: True),
    **dict.fromkeys(("sandbox.pod.namespace", "sandbox.pod.name", "sandbox.pod.service_account"), lambda _: True),
}


class Possibilities:
    """Tries one rule's condition on the values that its variables can have."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._nodes = list(rule.condition.tree.walk()) if rule.condition else []

    def can_hold(self, methods: Sequence[str] | None = None, *, anywhere: bool = False) -> bool:
        """Whether the condition may ever be true; False is certain. `anywhere` disregards the rule's other keys."""
        condition = self._rule.condition
        if condition is None:
            return True
        stated = {} if anywhere else self._stated()
        if methods is not None:
            stated["request.method"] = methods
        domains = {name: found for name in condition.reads if (found := stated.get(name) or self._domain(name))}
        if "request.path" in domains and not anywhere:
            domains["request.path"] = [path for path in domains["request.path"] if self._is_under_paths(str(path))]
        while math.prod(map(len, domains.values())) > _MOST_TRIES:
            del domains[max(domains, key=lambda name: len(domains[name]))]
        try:
            tries = (dict(zip(domains, each, strict=True)) for each in product(*domains.values()))
            return any(map(condition.holds, filter(_is_coherent, tries)))
        except ConditionError:  # it turns on something else
            return True

    def _is_under_paths(self, path: str) -> bool:
        try:
            return path == _OTHER or self._rule.paths is None or self._rule.paths.match(path, {})
        except BadLabel:
            return True

    def _stated(self) -> dict[str, Sequence[object]]:
        spec = self._rule.spec
        listed = None if self._rule.follows_ports else self._rule.ports
        are_names = not any("*" in host or pattern_network(host) for host in spec.hosts)
        return {
            "request.method": spec.methods or (),
            "request.port": list(islice(ports.each(listed or ()), _MOST_TRIES + 1)),
            "request.host": spec.hosts if are_names else (),
            "sandbox.user": spec.users or (),
            "postgres.user": (spec.role,) if spec.role else (),
            "git.service": (git.PUSH,) if self._rule.reads & PUSH_VARIABLES else (),
        }

    def _domain(self, name: str) -> Sequence[object]:
        """The values to try: the literals that a variable is compared with, and one other. Empty if unknown."""
        if name not in _OPEN:
            return CHOICES.get(name, ())
        variable, literals = Node("name", name), []
        for node in self._nodes:
            if variable not in node.children:
                continue
            others = [child for child in node.children if child != variable]
            if node.is_call("@in") and others and others[0].kind == "list":
                others = list(others[0].children)
            elif not node.is_call("_==_", "_!=_"):
                return ()
            if any(other.kind != "string" for other in others):
                return ()
            literals += [other.text for other in others]
        literals += [each.implies[name] for each in INSPECTED.values() if name in each.implies]
        literals += [""] if name in INSPECTED and INSPECTED[name].implies else []
        return [*filter(_OPEN[name], dict.fromkeys(literals)), _OTHER]


def _is_coherent(facts: dict[str, object]) -> bool:
    """Whether one request can have all these values."""
    implied = (pair for name, each in INSPECTED.items() if facts.get(name) for pair in each.implies.items())
    return all(facts.get(name, value) == value for name, value in implied)
