"""Which recorded crossings two policies would judge differently."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gatekeeper.policy.cel.conditions import ConditionError
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.inspectors import Unreadable, git
from gatekeeper.policy.inspectors.kubernetes import KubernetesInspector
from gatekeeper.policy.patterns.globs import BadLabel
from gatekeeper.policy.readings import AmbiguousPath
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.recorded import RecordedCrossing
from gatekeeper.tools.rules.rule_set import rule_key
from gatekeeper.tools.rules.simulator import Probe, Simulator

CANNOT_TELL = "cannot tell"


class VerdictChange(NamedTuple):
    """A recorded crossing that the two policies judge differently.

    `old` and `new` are a decision or CANNOT_TELL, and `why` is of the new one unless only the old is unsure.
    """

    seen: RecordedCrossing
    old: str
    new: str
    why: str


class _Reading(NamedTuple):
    """One policy's verdict on a recorded crossing."""

    verdict: str
    why: str
    grounds: object = None  # two unsure readings with the same grounds would agree


def verdict_changes(
    found: Iterable[RecordedCrossing], old: Simulator, new: Simulator, now: float
) -> Iterator[VerdictChange]:
    """Replay crossings under both policies. Rules expire by `now`, while a condition sees the record's time."""
    for seen in found:
        probe = seen.probe(now)._replace(then=seen.time.timestamp() if seen.time else None, may_be_redirected=True)
        before, after = _reading(old, seen, probe), _reading(new, seen, probe)
        if (before.verdict, before.grounds) != (after.verdict, after.grounds):
            why = before.why if before.verdict == CANNOT_TELL != after.verdict else after.why
            yield VerdictChange(seen, before.verdict, after.verdict, why)


def _reading(simulator: Simulator, seen: RecordedCrossing, probe: Probe) -> _Reading:
    verdict, lane, host_rules = simulator.outcome(probe)
    if host_rules is not None and not host_rules.barred and lane in ("terminated", "http"):
        if probe.request is None and host_rules.needs_requests:
            grounds = frozenset((rule_key(rule.spec), rule.observed) for rule in host_rules.rules)
            return _Reading(CANNOT_TELL, "the rules need its requests, which were not recorded", grounds)
        rules = _applying(host_rules, seen, probe)
        blind = {rule: names for rule in rules if (names := _blind_spots(rule, host_rules, seen, probe))}
        is_settled = verdict.decision == "deny" and any(
            rule.action == "deny" and rule not in blind and not rule.observed for rule in host_rules.deciding(verdict)
        )
        if blind and not is_settled:
            rule, names = next(iter(blind.items()))
            why = f"rule '{rule.name}' reads {', '.join(sorted(names))}, which the record lacks"
            grounds = frozenset((rule_key(rule.spec), rule.observed) for rule in rules)
            return _Reading(CANNOT_TELL, why, grounds)
    if verdict.decision == "deny":
        return _Reading("deny", verdict.reason)
    marking = f", marking {' and '.join(verdict.marks)}" if verdict.marks else ""
    if verdict.waived:
        return _Reading(f"{verdict.decision} (observed){marking}", verdict.waived.reason)
    sending = f" with {verdict.credential}" if verdict.credential else ""
    return _Reading(verdict.decision + sending + marking, verdict.reason)


def _applying(host_rules: HostRules, seen: RecordedCrossing, probe: Probe) -> list[Rule]:
    """The rules that apply, or may, by method, path and repository in any reading."""
    if probe.request is None or "request.path" in seen.unknown:
        return host_rules.rules
    is_vague = "git.service" in seen.unknown
    found = dict.fromkeys(rule for rule in host_rules.rules if rule.is_for_git) if is_vague else {}
    with suppress(AmbiguousPath, Unreadable):
        for facts in host_rules.matcher.readings(probe.request, probe.now):
            method, path = probe.request.method, str(facts.get("request.path", probe.request.path))
            target = git.target_of(probe.request, method, path) if "push" in host_rules.matcher.head_parts else None
            for rule in host_rules.matcher.index.find(path, target and target.repository):
                with suppress(BadLabel):
                    if rule.mismatch(method, path, target, probe.sandbox.labels):
                        continue
                found[rule] = None
    return list(found)


def _blind_spots(rule: Rule, host_rules: HostRules, seen: RecordedCrossing, probe: Probe) -> set[str]:
    names = set(rule.reads & seen.unknown)
    if rule.is_for_git and (seen.path or "").endswith(f"/{git.PUSH}"):
        return names | ({"the refs"} if "push" in rule.body_parts & seen.unknown else set())
    if not names or probe.request is None or rule.condition is None or rule.is_for_git or "request.path" in names:
        return names
    try:  # the rest of its condition may settle it
        for facts in host_rules.matcher.readings(probe.request, probe.moment):
            if KubernetesInspector.name in rule.head_parts:
                facts |= KubernetesInspector().head(probe.request, probe.request.method, str(facts["request.path"]))
            rule.condition.holds({name: value for name, value in facts.items() if name not in names})
    except (AmbiguousPath, ConditionError, Unreadable):
        return names
    # Even so, a body that cannot be read would deny.
    return names if rule.body_parts and probe.request.method not in ("GET", "HEAD") else set()
