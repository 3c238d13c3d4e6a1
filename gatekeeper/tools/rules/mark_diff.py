"""How a change of the marks that rules set lets more out: by a mark that is lost, or by one that opens something."""

from collections.abc import Iterator

from gatekeeper.policy.mark_uses import tests_in
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.changes import Widening
from gatekeeper.tools.rules.coverage import Reach, reaches
from gatekeeper.tools.rules.rule_set import RuleSet


def widenings(old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    for rule in old.missing_from(new):
        for mark, reach in _not_set_in(new, rule):
            if _may_pass(rule, reach, new):
                yield Widening(f"rule '{rule.name}'", "marks", f"{reach} no longer marks the sandbox '{mark}'")
    for rule in new.missing_from(old):
        for mark in dict.fromkeys(mark for mark, _ in _not_set_in(old, rule)):
            if opened := next((other for other in new.rules if _is_opened_by(other, mark)), None):
                detail = f"now sets '{mark}', with which rule '{opened.name}' may let more out"
                yield Widening(f"rule '{rule.name}'", "marks", detail, certain=False)


def _not_set_in(rules: RuleSet, rule: Rule) -> Iterator[tuple[str, Reach]]:
    """Each of a rule's marks, with each part of its reach for which some rules do not set that mark as long."""
    for reach in reaches(rule, rules.grants) if rule.spec.marks else ():
        lasting = (other for other in rules.grants.covering(rule, reach) if other.lapses >= rule.lapses)
        kept = {mark for other in lasting for mark in other.spec.marks}
        yield from ((mark, reach) for mark in rule.spec.marks if mark not in kept)


def _may_pass(rule: Rule, reach: Reach, rules: RuleSet) -> bool:
    """Whether some of a reach may be let out: by a rule, by a person, or because its host is only observed."""
    is_observed = rules.observes or any(other.observed for other in rules.grants.meeting(rule, reach.any_request))
    return is_observed or rules.asks_by_default or any(rules.grants.meeting(rule, reach))


def _is_opened_by(rule: Rule, mark: str) -> bool:
    """Whether a mark can make an allow or an ask match, or keep a deny or an ask from matching."""
    only_closing = {"allow": (False,), "ask": (), "deny": (True,)}[rule.action]
    return any(test.mark in (None, mark) and test.helps not in only_closing for test in tests_in(rule))
