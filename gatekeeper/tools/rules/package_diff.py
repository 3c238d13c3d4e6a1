"""How a change to the rules' `packages` lets more in."""

from collections.abc import Iterable, Iterator
from itertools import islice

from gatekeeper.core.text import span
from gatekeeper.policy.package_schema import Packages
from gatekeeper.policy.packages.names import Names, normal_pattern
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.changes import Details, Widening, listing
from gatekeeper.tools.rules.coverage import MOST_COMPARED, reaches
from gatekeeper.tools.rules.rule_set import RuleSet


def looser_terms(old: Rule, new: Rule) -> Details:
    """How one rule lets in packages that another did not."""
    if (before := old.spec.packages) is None or not before.restricts:
        return
    after = new.spec.packages
    if after is None or after.ecosystem != before.ecosystem:
        after = Packages(before.ecosystem)
    if before.only is not None:
        added = ["any package"] if after.only is None else _outside(before, before.only, after.only)
        yield from listing("packages", "adds", added)
    yield from listing("packages", "no longer denies", _outside(before, after.deny, before.deny, loose=True))
    if before.min_age is not None and (after.min_age or 0) < before.min_age:
        yield "packages", f"min_age was {span(before.min_age)}, is {span(after.min_age) if after.min_age else 'absent'}"
    elif before.min_age is not None:
        exempt = _outside(before, before.min_age_exempt, after.min_age_exempt)
        yield from listing("packages", "exempts from min_age", exempt)


def package_widenings(old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    """Terms bind every allow that a request matches, and one rule's list adds to another's."""
    is_read = any("package" in rule.head_parts and rule.spec.packages is None for rule in new.rules)
    for rule in old.missing_from(new):
        if rule.spec.packages is not None:
            yield from _lost(rule, rule.spec.packages, new, is_read=is_read)
    for rule in new.missing_from(old):
        if (spec := rule.spec.packages) is None:
            continue
        for reach in reaches(rule, old.grants):
            if any(
                _is_for(spec, other) and not any(looser_terms(other, rule))
                for other in old.grants.covering(rule, reach)
            ):
                continue
            for other in old.grants.meeting(rule, reach):
                if _is_for(spec, other) and other.name != rule.name and other.name in new.named:
                    added = (each for each in looser_terms(other, rule) if each[1].startswith(("adds", "exempts")))
                    yield from (Widening(f"rule '{rule.name}'", *each) for each in added)


def _lost(rule: Rule, spec: Packages, new: RuleSet, *, is_read: bool) -> Iterator[Widening]:
    subject = f"rule '{rule.name}'"
    for reach in reaches(rule, new.grants):
        heirs = [
            each for each in new.grants.covering(rule, reach) if _is_for(spec, each) and each.lapses >= rule.lapses
        ]
        met = list(islice(new.grants.meeting(rule, reach), MOST_COMPARED))
        if not rule.observed and not any(not heir.observed and not any(looser_terms(rule, heir)) for heir in heirs):
            for other in heirs[:1] or met:
                yield from (Widening(subject, *each) for each in looser_terms(rule, other))
        if met and (is_read or spec.restricts) and not any(_reads_alike(spec, heir) for heir in heirs):
            yield Widening(subject, "packages", "its paths may be read as other packages, or as none", certain=False)


def _is_for(spec: Packages, rule: Rule) -> bool:
    return rule.spec.packages is not None and rule.spec.packages.ecosystem == spec.ecosystem


def _reads_alike(spec: Packages, heir: Rule) -> bool:
    """Whether the heir finds every package that was found, and takes dates from no other hosts."""
    theirs = heir.spec.packages or spec
    return set(spec.index_paths) <= set(theirs.index_paths) and set(theirs.index_hosts) <= set(spec.index_hosts)


def _outside(spec: Packages, outer: Iterable[str], inner: Iterable[str], *, loose: bool = False) -> list[str]:
    """The inner patterns that no outer one holds. An inner star is matched only by an outer one."""
    names = Names(spec.ecosystem, outer, loose=loose)
    return [pattern for pattern in inner if normal_pattern(spec.ecosystem, pattern) not in names]
