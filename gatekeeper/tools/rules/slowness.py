"""Which rules make each request slow to judge."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gatekeeper.policy.cel.conditions import SCANNING, UNBOUNDED, variables_in
from gatekeeper.policy.cel.syntax import Node
from gatekeeper.policy.patterns.hosts import HostIndex
from gatekeeper.policy.rules.index import keys_of
from gatekeeper.policy.rules.rule import Rule

MOST_CONDITIONS = 500  # for one request: about 5 ms
_WITHOUT_CONDITION = 0.1  # what trying any other rule costs, in conditions
_EVERY_REQUEST = (), (), ()


def crowded_hosts(rules: Sequence[Rule]) -> Iterator[tuple[str, Rule, int]]:
    """Each host pattern with too many rules that one request must try: it, its first rule, and how many they are."""
    groups = defaultdict[str, dict[object, list[Rule]]](lambda: defaultdict(list))
    for rule in rules:
        for host in rule.spec.hosts:
            for key in set(keys_of(rule)):
                groups[host][tuple(rule.spec.users or ()), tuple(rule.spec.labels.items()), key].append(rule)
    tried = {host: _worst(found) for host, found in groups.items()}
    costs = Counter({host: _cost(listed) for host, listed in tried.items()})
    index, reported = HostIndex(([host], host) for host in tried), set[str]()
    for host in tried:
        covering = {host, *(other for other, _ in index.find(host.replace("*", "x")))}
        largest = max(sorted(covering), key=costs.__getitem__)
        if sum(costs[each] for each in covering) > MOST_CONDITIONS and largest not in reported:
            reported.add(largest)
            yield host, tried[largest][0], sum(len(tried[each]) for each in covering)


def searches_in_a_loop(rule: Rule) -> bool:
    """Whether its `when` goes through a part of the request once for each item of another."""
    loops = (node for node in rule.condition.tree.walk() if node.kind == "loop") if rule.condition else ()
    return any(_is_large(loop.children[0]) and any(map(_searches, loop.children[3].walk())) for loop in loops)


def _worst(groups: dict[object, list[Rule]]) -> list[Rule]:
    others = (listed for key, listed in groups.items() if key != _EVERY_REQUEST)
    return groups.get(_EVERY_REQUEST, []) + max(others, key=_cost, default=[])


def _cost(rules: list[Rule]) -> float:
    return sum(1 if rule.spec.when else _WITHOUT_CONDITION for rule in rules)


def _is_large(node: Node) -> bool:
    return not UNBOUNDED.isdisjoint(variables_in(node))


def _searches(node: Node) -> bool:
    return node.is_call(*SCANNING) and _is_large(node.children[0])
