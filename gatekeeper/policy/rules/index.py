"""Finding the few of a host's many rules that could fit a path or a repository."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from gatekeeper.policy.cel.syntax import Node, chain
from gatekeeper.policy.patterns.segments import Key, SegmentTree
from gatekeeper.policy.rules.rule import Rule

_FEW = 2  # a look in the tree costs about as much as trying one rule
_PATH = Node("name", "request.path")


class RuleIndex:
    """Rules indexed by how their paths and repositories start. They are given, and found, in order of name."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._trees = _trees(tuple(rules)) if len(rules) > _FEW else None

    def find(self, path: str, repository: str | None) -> Iterable[Rule]:
        if self._trees is None:
            return self._rules
        by_path, by_repository = self._trees
        found = by_path.find(path.casefold().split("/"))
        if repository:
            found += by_repository.find(repository.casefold().split("/"))
        return [self._rules[position] for position in sorted(set(found))]


@lru_cache(maxsize=64)  # most sandboxes meet the same rules
def _trees(rules: tuple[Rule, ...]) -> tuple[SegmentTree[int], SegmentTree[int]]:
    by_path, by_repository = SegmentTree[int](), SegmentTree[int]()
    for position, rule in enumerate(rules):
        for key in keys_of(rule):
            (by_repository if rule.repositories else by_path).add(key, position)
    return by_path, by_repository


def keys_of(rule: Rule) -> Iterable[Key]:
    """How a path or a repository must start for a rule to be tried."""
    globs = rule.repositories or rule.paths
    return globs.beginnings() if globs else [_demanded_by_condition(rule)]


def _demanded_by_condition(rule: Rule) -> Key:
    """The segments without which `when` is false. In CEL, false && an error is false.

    An unreadable body and too long a loop deny whatever the rest says, so rules with those are always tried.
    """
    if rule.condition is None or rule.body_parts or "request.path" not in rule.reads:
        return ()
    tree = rule.condition.tree
    if any(node.kind == "loop" for node in tree.walk()):
        return ()
    for part in chain(tree, "_&&_"):
        if part.is_call("_==_", "startsWith") and part.children[0] == _PATH and part.children[1].kind == "string":
            text = part.children[1].text.partition("\0")[0].casefold()
            return tuple(text.removesuffix("/").split("/") if part.text == "_==_" else text.split("/")[:-1])
    return ()
