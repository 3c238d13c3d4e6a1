"""One configuration's rules, indexed for comparison with another's."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product

import msgspec
from msgspec.structs import replace

from gatekeeper.policy import ports, schema
from gatekeeper.policy.patterns.hosts import pattern_network
from gatekeeper.policy.rules.matcher import BODILESS_METHODS
from gatekeeper.policy.rules.rule import WEB_PORTS, Rule
from gatekeeper.tools.rules.coverage import Coverage, common_scope, outline, reaches


def rule_key(spec: schema.Rule) -> bytes:
    """The same for two rules that differ only in name and description."""
    return msgspec.json.encode(replace(spec, name="", description=None), order="deterministic")


class RuleSet:
    """The rules in force, each with what it inherits from the top level."""

    def __init__(self, config: schema.Config, mode: schema.Mode, now: float) -> None:
        self.asks_by_default = config.default == "ask"
        self.private = config.upstream.private
        self.observes = mode == "observe"
        self.credentials = config.credentials
        every = (Rule(_inheriting(spec, config, mode)) for spec in config.rules)
        self.named = {rule.name: rule for rule in every if now < rule.lapses}
        written = list(self.named.values())
        self.rules = {
            rule: rule_key(rule.spec) for rule in (*written, *_on_other_ports(written), *_on_addresses(written))
        }

    def missing_from(self, other: "RuleSet") -> list[Rule]:
        kept = set(other.rules.values())
        return [rule for rule, found in self.rules.items() if found not in kept]

    @cached_property
    def grants(self) -> Coverage:
        return Coverage(rule for rule in self.rules if rule.action != "deny")

    @cached_property
    def denies(self) -> Coverage:
        return Coverage(rule for rule in self.rules if rule.action == "deny")

    @cached_property
    def minds_bodies(self) -> Coverage:
        """Where the denies and asks refuse a body on GET."""
        return Coverage(filter(None, map(bodies_refused_by, self.rules)))

    @cached_property
    def terminated(self) -> Coverage:
        return _outlines(rule for rule in self.rules if rule.terminates)

    @cached_property
    def listed(self) -> Coverage:
        """The hosts that some rule lists, whatever the port."""
        grants = (outline(rule).spec for rule in self.rules if rule.action != "deny")
        return _outlines(Rule(replace(spec, ports=None)) for spec in grants)


def _on_addresses(rules: list[Rule]) -> Iterator[Rule]:
    """Each ask for "*", as it applies to the addresses that other rules open. See `rules_for_address`."""
    asks = [rule for rule in rules if rule.action == "ask" and "*" in rule.spec.hosts]
    for ask, opener in product(asks, (rule for rule in rules if rule.action != "deny")):
        hosts = tuple(filter(pattern_network, opener.spec.hosts))
        opened = ports.shared(opener.ports or (), ask.spec.ports or ports.EVERY)
        scope = common_scope(replace(ask.spec, hosts=hosts, ports=opened), opener.spec)
        if opened and scope is not None and (ask.can_judge_raw_tcp or not opener.raw):
            yield Rule(scope).for_raw_tcp if opener.raw else Rule(scope)


def _on_other_ports(rules: list[Rule]) -> Iterator[Rule]:
    """Each ask without `ports`, as it applies where another rule opens one. See `rules_for_port`."""
    asks = Coverage(Rule(replace(rule.spec, ports=ports.EVERY)) for rule in rules if rule.follows_ports)
    for opener in rules:
        if opener.action == "deny" or not (opened := ports.outside(opener.ports or (), WEB_PORTS)):
            continue
        shape = outline(opener)
        for ask in dict.fromkeys(ask for reach in reaches(shape) for ask in asks.meeting(shape, reach)):
            scope = common_scope(ask.spec, opener.spec) if opener.is_postgres or not ask.is_postgres else None
            if scope is not None and (ask.can_judge_raw_tcp or not opener.raw):
                following = Rule(replace(scope, ports=opened))
                yield following.for_raw_tcp if opener.raw else following


def bodies_refused_by(rule: Rule) -> Rule | None:
    """A deny for the requests whose body a deny or an ask refuses because it reads the method."""
    if rule.action == "allow" or not rule.refuses_body or (rule.observed and rule.action == "deny"):
        return None
    return Rule(
        replace(outline(rule).spec, action="deny", ports=rule.ports, methods=BODILESS_METHODS, paths=rule.spec.paths)
    )


def _inheriting(spec: schema.Rule, config: schema.Config, mode: schema.Mode) -> schema.Rule:
    spec = replace(spec, mode=spec.mode or mode)
    if spec.action != "ask":
        return spec
    own = config.self_approval if spec.self_approval is None else spec.self_approval
    return replace(spec, approvers=spec.approvers or config.approvers, self_approval=own)


def _outlines(rules: Iterable[Rule]) -> Coverage:
    return Coverage({rule_key(shape.spec): shape for shape in map(outline, rules)}.values())
