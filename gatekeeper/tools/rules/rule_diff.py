"""How one set of rules lets more out than another. Names and order play no part in the answer.

A new allow or ask must lie within old ones, on terms that are no looser. An old deny, ask, budget or
termination must still hold wherever a new rule lets something out.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from gatekeeper.core.text import span
from gatekeeper.policy import ports, schema
from gatekeeper.policy.budgets import BudgetQuota
from gatekeeper.policy.cel.variables import MAPS
from gatekeeper.policy.patterns.hosts import HostIndex, pattern_network
from gatekeeper.policy.rules.combining import SEVERITY_ORDER
from gatekeeper.policy.rules.matcher import BODILESS_METHODS
from gatekeeper.policy.rules.rule import WEB_PORTS, Rule
from gatekeeper.policy.spending.accounts import OF_MODELS, OF_TRAFFIC, quota_of
from gatekeeper.tools.rules import changes
from gatekeeper.tools.rules.changes import Details, Widening, added, listing, outside_ranges
from gatekeeper.tools.rules.coverage import (
    MOST_COMPARED,
    Coverage,
    Reach,
    any_contains,
    common_scope,
    gaps,
    outline,
    reaches,
)
from gatekeeper.tools.rules.package_diff import looser_terms, package_widenings
from gatekeeper.tools.rules.rule_set import RuleSet, bodies_refused_by, rule_key
from gatekeeper.tools.rules.server_tool_diff import added_kinds


def widenings(old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    for rule in new.missing_from(old):
        if rule.action != "deny":
            yield from _granted(rule, old, new)
    seen = set()
    for rule in old.missing_from(new):
        lost = _lost_deny if rule.action == "deny" else _lost_terms
        found = [each for reach in reaches(rule, new.denies, new.grants) for each in lost(rule, reach, new)]
        yield from found or _lost_refusal_of_bodies(rule, new)
        if rule.spec.budget is not None and not rule.observed:
            yield from _lost_budget(rule, new)
        if rule.action != "deny":
            yield from _lost_refusals(rule, new)
        shape = outline(rule)
        if (key := (rule_key(shape.spec), rule.terminates, rule.unconditional)) not in seen:
            seen.add(key)
            yield from _lost_host(rule, shape, old, new)
    yield from _lost_brokering(old, new)
    yield from package_widenings(old, new)


def _granted(rule: Rule, old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    subject, same_name = f"rule '{rule.name}'", old.named.get(rule.name)
    verb = "allows" if rule.action == "allow" else "lets a person approve"
    for reach in reaches(rule, new.denies, old.grants):
        if _is_denied(rule, reach, new):
            continue
        fewest: list[tuple[str, str]] | None = None
        for other in old.grants.covering(rule, reach):
            looser = list(_looser(other, rule, old))
            if fewest is None or len(looser) < len(fewest):
                fewest = looser
            if not fewest:
                break
        if fewest is not None:
            yield from (Widening(subject, key, detail) for key, detail in fewest)
        elif same_name is not None and same_name.action != "deny":
            for key in _gaps(same_name, rule, reach):
                if key == "when" and (kinds := added_kinds(same_name, rule)) is not None:
                    yield from (Widening(subject, "server_tools", f"adds {kind}") for kind in kinds)
                else:
                    yield _gap(subject, key, same_name, rule, f"now {verb} {reach}", is_lifted=rule.spec.when is None)
            yield from (Widening(subject, key, detail) for key, detail in _looser(same_name, rule, old))
        else:
            yield Widening(subject, "new", f"{verb} {reach}{_terms(rule)}")


def _lost_deny(rule: Rule, reach: Reach, new: RuleSet) -> Iterator[Widening]:
    if not _binds(rule, reach):
        return
    subject, successors = f"rule '{rule.name}'", list(new.denies.covering(rule, reach))
    binding = [successor for successor in successors if _binds(successor, reach)]
    lasting = [successor for successor in binding if successor.lapses >= rule.lapses]
    if lasting:
        if min(SEVERITY_ORDER[successor.spec.severity] for successor in lasting) > SEVERITY_ORDER[rule.spec.severity]:
            yield Widening(subject, "severity", f"is lowered to {lasting[0].spec.severity or 'high'}")
    elif binding:
        yield Widening(subject, "expires", f"the deny now ends at {binding[0].spec.expires}")
    elif successors:
        yield Widening(subject, "mode", f"only observes {reach}")
    else:
        yield from _narrowed(rule, reach, new, f"no longer denies {reach}")


def _lost_terms(rule: Rule, reach: Reach, new: RuleSet) -> Iterator[Widening]:
    """How the loss of an ask widens. It does so only where something else lets the request out more easily."""
    if rule.action != "ask":
        return

    def is_as_strict(other: Rule) -> bool:
        return other.action == "ask" and not any(_easier_approval(rule, other))

    successors = [*(deny for deny in new.denies.covering(rule, reach) if _binds(deny, reach))]
    successors += islice((ask for ask in new.grants.covering(rule, reach) if is_as_strict(ask)), MOST_COMPARED)
    if any(successor.lapses >= rule.lapses for successor in successors):
        return
    easier = next((other for other in new.grants.meeting(rule, reach) if not is_as_strict(other)), None)
    same_name = new.named.get(rule.name)
    if easier is None:
        yield from _observed_instead(rule, reach, new)
    elif successors:
        yield Widening(f"rule '{rule.name}'", "expires", f"the ask now ends at {successors[0].spec.expires}")
    elif same_name is not None and not any(_gaps(same_name, rule, reach)):
        yield from (Widening(f"rule '{rule.name}'", *change) for change in _easier_approval(rule, same_name))
    else:
        yield from _narrowed(rule, reach, new, f"no longer asks about {reach}, which '{easier.name}' may let out")


def _observed_instead(rule: Rule, reach: Reach, new: RuleSet) -> Iterator[Widening]:
    """How the loss of an ask widens where the rules only observe, so that what no rule matches passes."""
    met = new.grants.meeting(rule, reach.any_request)
    if rule.observed or any(other.observed and other.action == "allow" for other in met):
        yield from _narrowed(rule, reach, new, f"no longer asks about {reach}, which is only observed")


def _narrowed(rule: Rule, reach: Reach, new: RuleSet, loss: str) -> Iterator[Widening]:
    subject, same_name = f"rule '{rule.name}'", new.named.get(rule.name)
    if same_name is None or same_name.action != rule.action:
        yield Widening(subject, rule.action, loss)
        return
    for key in _gaps(same_name, rule, reach):
        yield _gap(subject, key, rule, same_name, loss, is_lifted=rule.spec.when is None)


def _gaps(outer: Rule, inner: Rule, reach: Reach) -> list[str]:
    return list(gaps(outer, inner, reach)) if any(_hosts_of(outer).containing(reach.host)) else ["hosts"]


@lru_cache(maxsize=16)
def _hosts_of(rule: Rule) -> HostIndex[bool]:
    return HostIndex([(rule.spec.hosts, True)])


def _gap(subject: str, key: str, old: Rule, new: Rule, detail: str, *, is_lifted: bool) -> Widening:
    """The widening for one key. `is_lifted`: the wider of the two rules has no condition at all."""
    if key == "when":
        change = f"was {old.spec.when or 'absent'}, is {new.spec.when or 'absent'}"
        return Widening(subject, key, change, certain=is_lifted)
    if key == "role":
        return Widening(subject, "credential", f"its role was {old.spec.role}, is {new.spec.role}")
    if key == "labels":
        return Widening(subject, key, f"were {_labels(old)}, are {_labels(new)}")
    is_known = key in changes.COMPARED[schema.Rule]
    return Widening(subject, key, detail if is_known else "changed", certain=is_known)


def _lost_budget(rule: Rule, new: RuleSet) -> Iterator[Widening]:
    """How the loss of a budget widens. Each rule has its own, so one must cover all of the old one's reach."""

    def holds(other: Rule) -> bool:
        return not other.observed and not any(_larger_budget(rule, other))

    subject, holders = f"rule '{rule.name}'", None
    for reach in reaches(rule, new.grants):
        found = {other for other in new.grants.covering(rule, reach) if holds(other) and other.lapses >= rule.lapses}
        if not found:
            met = list(islice(new.grants.meeting(rule, reach), MOST_COMPARED))
            if loose := [other for other in met if not holds(other)]:
                details = list(_larger_budget(rule, loose[0])) or [("budget", "is only observed")]
                yield from (Widening(subject, key, detail) for key, detail in details)
                continue
            if not met:
                continue
            found = set(met) if len(set(met)) == 1 else set()
        holders = found if holders is None else holders & found
    if holders is not None and not holders:
        yield Widening(subject, "budget", "is now counted apart by several rules")


def _lost_refusal_of_bodies(rule: Rule, new: RuleSet) -> Iterator[Widening]:
    if (shape := bodies_refused_by(rule)) is None:
        return
    for reach in reaches(shape, new.minds_bodies, new.denies, new.grants):
        successors = [*new.minds_bodies.covering(shape, reach), *new.denies.covering(shape, reach)]
        if any(successor.lapses >= rule.lapses and not successor.observed for successor in successors):
            continue
        others = (other for other in new.grants.meeting(shape, reach) if not (other.refuses_body or other.expects_body))
        if any(others) or (new.asks_by_default and not any(new.listed.covering(shape, reach._replace(port=443)))):
            yield Widening(f"rule '{rule.name}'", "allow_body", f"no longer refuses a body with {reach}")


def _lost_refusals(rule: Rule, new: RuleSet) -> Iterator[Widening]:
    """How the loss of a credential, or of a condition whose errors denied, widens where another rule matches."""
    may_fail = _may_fail(rule)
    if rule.spec.credential is None and not may_fail:
        return
    for reach in reaches(rule, new.grants):
        if _is_denied(rule, reach, new):
            continue
        successors = [other for other in new.grants.covering(rule, reach) if other.lapses >= rule.lapses]
        successors += _with_other_server_tools(rule, reach, new)
        if rule.spec.credential is not None and all(
            successor.spec.credential != rule.spec.credential for successor in successors
        ):
            allows = (other for other in new.grants.meeting(rule, reach) if other.action in ("allow", rule.action))
            if other := next((other for other in allows if other.spec.credential != rule.spec.credential), None):
                detail = f"'{other.name}' lets {reach} out without {rule.spec.credential}"
                yield Widening(f"rule '{rule.name}'", "credential", detail)
        fails_alike = (each.spec.when == rule.spec.when or added_kinds(rule, each) is not None for each in successors)
        if may_fail and not any(fails_alike):
            others = (other for other in new.grants.meeting(rule, reach) if other.spec.when != rule.spec.when)
            if other := next(others, None):
                detail = f"what its condition could not read was denied, and '{other.name}' may now let it out"
                yield Widening(f"rule '{rule.name}'", "when", detail, certain=False)


def _with_other_server_tools(rule: Rule, reach: Reach, new: RuleSet) -> list[Rule]:
    """The rule's new self, if that only adds kinds of server tool, or drops kinds that no other rule could let out."""
    same_name = new.named.get(rule.name)
    if same_name is None or same_name.action != rule.action or same_name.lapses < rule.lapses:
        return []
    dropped = added_kinds(same_name, rule)
    if dropped is None or _gaps(same_name, rule, reach) != ["when"]:
        return []
    return [] if dropped and any(other is not same_name for other in new.grants.meeting(rule, reach)) else [same_name]


def _may_fail(rule: Rule) -> bool:
    """Whether its condition reads a body, or looks up a key that may be absent."""
    if rule.condition is None:
        return False
    has_maps = not rule.condition.reads.isdisjoint(MAPS)
    looks_up = any(node.kind == "field" or node.is_call("_[_]") for node in rule.condition.tree.walk())
    return rule.reads_whole_body or (has_maps and looks_up)


def _lost_host(rule: Rule, shape: Rule, old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    def is_kept(coverage: Coverage, reach: Reach) -> bool:
        return any(other.lapses >= rule.lapses for other in coverage.covering(shape, reach))

    def tunnels(other: Rule) -> bool:
        return other.raw or other.passes_through

    for reach in reaches(shape, new.terminated, new.grants):
        is_open = rule.terminates and not is_kept(new.terminated, reach)
        if is_open and (tunnel := next(filter(tunnels, new.grants.meeting(shape, reach)), None)):
            detail = f"{reach} is no longer terminated, and '{tunnel.name}' tunnels it"
            yield Widening(f"rule '{rule.name}'", "tls", detail)
        was_wide_open = rule.unconditional and not ports.outside(WEB_PORTS, rule.ports or ())
        could_fall = old.asks_by_default and new.asks_by_default and rule.action != "deny" and not was_wide_open
        if could_fall and not pattern_network(reach.host) and not is_kept(new.listed, reach._replace(port=443)):
            detail = f"{reach.host} is no longer listed, so a person can approve any request to it"
            yield Widening(f"rule '{rule.name}'", "default", detail)


def _looser(old: Rule, new: Rule, former: RuleSet) -> Details:
    """How a new rule's terms are looser than an old one's, for what both match."""
    before, after = old.spec, new.spec
    if after.credential not in (None, before.credential):
        yield "credential", f"now sends {after.credential}"
    if new.raw and not old.raw:
        yield "protocol", "is now raw TCP"
    if new.passes_through and not (old.passes_through or old.raw):
        yield "tls", "is now passed through, so only the server's name is checked"
    if _admits_body(old, new, former):
        yield "allow_body", "now allows a body on a GET or HEAD"
    if new.permits_upgrade and not old.permits_upgrade:
        yield "websocket", "now allows a WebSocket"
    if after.connect_to != before.connect_to:
        yield "connect_to", f"now leads to {after.connect_to or 'the host itself'}"
    if after.private:
        yield from listing("private", "adds", outside_ranges((*former.private, *before.private), after.private))
    if new.lapses > old.lapses:
        yield "expires", f"was {before.expires}, is {after.expires or 'never'}"
    if new.observed and not old.observed and new.action == "allow":
        yield "mode", "is now observe"
    if before.git is not None and after.git is not None:
        options = [each for each in after.git.options if not any_contains(old.options, each, "ref", loose=False)]
        yield from listing("git", "adds the push options", options if old.action == "allow" else ())
    if old.action == "ask":
        yield from _easier_approval(old, new)
    yield from _larger_budget(old, new)
    yield from looser_terms(old, new)


def _admits_body(old: Rule, new: Rule, former: RuleSet) -> bool:
    """Whether a GET may now have a body. A rule that expects one also lifts a deny's or an ask's refusal of it."""
    if new.action == "allow" and set(BODILESS_METHODS).isdisjoint(new.spec.methods or BODILESS_METHODS):
        return False
    if old.refuses_body:
        return not new.refuses_body
    shape = outline(new)
    is_lifting = new.expects_body and not old.expects_body
    return is_lifting and any(any(former.minds_bodies.meeting(shape, reach)) for reach in reaches(shape))


def _easier_approval(old: Rule, new: Rule) -> Details:
    before, after = old.spec, new.spec
    if new.action != "ask":
        yield "action", "no longer needs approval"
        return
    yield from more_approvers(before.approvers, after.approvers)
    if after.self_approval and not before.self_approval:
        yield "self_approval", "people may now approve their own requests"
    yield from longer_allowance(before.allow_for, after.allow_for)


def more_approvers(old: tuple[str, ...] | None, new: tuple[str, ...] | None) -> Details:
    owner = ("the daemon's user",)
    return listing("approvers", "adds", added(old or owner, new or owner))


def longer_allowance(old: float | None, new: float | None) -> Details:
    if new is not None and new > (old or 0):
        yield "allow_for", f"a person may now allow the whole host for {span(new)}"


def _larger_budget(old: Rule, new: Rule) -> Details:
    was, now = old.spec.budget, new.spec.budget
    for key in (*OF_TRAFFIC, *OF_MODELS):
        before, after = quota_of(was, key), quota_of(now, key)
        if before is not None and (after is None or _most(after, before) > before.amount):
            yield "budget", f"{key} were {getattr(was, key)}, are {getattr(now, key, None) or 'unlimited'}"
    if was is not None and now is not None:
        if was.per not in ("sandbox", now.per):
            yield "budget", f"was per {was.per}, is per {now.per}"
        if was.preset and not now.preset and new.counts_models:
            yield "budget", f"is no longer shared by the rules of '{was.preset}'"


def _most(quota: BudgetQuota, within: BudgetQuota) -> float:
    """How much one quota lets through in the interval of another."""
    if quota.seconds >= within.seconds or quota.amount == 0:
        return quota.amount
    return math.inf if within.seconds == math.inf else quota.amount * math.ceil(within.seconds / quota.seconds)


def _is_denied(rule: Rule, reach: Reach, rules: RuleSet) -> bool:
    """Whether a deny refuses all of a rule's reach, for as long as the rule lasts."""
    return any(_binds(deny, reach) and deny.lapses >= rule.lapses for deny in rules.denies.covering(rule, reach))


def _binds(deny: Rule, reach: Reach) -> bool:
    return not deny.observed or pattern_network(reach.host) is not None


def _labels(rule: Rule) -> str:
    return ", ".join(f"{name}={value}" for name, value in rule.spec.labels.items()) or "any"


def _terms(rule: Rule) -> str:
    spec = rule.spec
    terms = [
        rule.raw and "as raw TCP",
        spec.role and f"as PostgreSQL's role {spec.role}",
        spec.credential and f"with credential {spec.credential}",
        spec.connect_to and f"at {spec.connect_to}",
        spec.private and f"also at {' or '.join(spec.private)}",
        rule.passes_through and "with its TLS unopened",
        spec.allow_body and "with a body on GET",
        spec.websocket and "with WebSockets",
        rule.observed and rule.action == "allow" and "observing the rest of the host",
        spec.when and "under a condition",
    ]
    return "".join(f" {term}" for term in terms if term)


def _lost_brokering(old: RuleSet, new: RuleSet) -> Iterator[Widening]:
    """Where an agent's own keys now pass.

    They are removed from requests to a host only while one of the sandbox's rules for that host, on any port, names a
    credential that lists the host and is for that sandbox.
    """
    kept = Coverage(shape for _, shape in _brokered(new))
    passes_unlisted = new.asks_by_default or new.observes
    for rule, shape in _brokered(old):
        for reach in reaches(shape):
            if any(other.lapses >= shape.lapses for other in kept.covering(shape, reach)):
                continue
            if passes_unlisted or any(new.grants.meeting(shape, reach)):
                detail = f"{reach} is no longer brokered with {rule.spec.credential}, so the agent's own keys pass"
                yield Widening(f"rule '{rule.name}'", "credential", detail)


def _brokered(rules: RuleSet) -> Iterator[tuple[Rule, Rule]]:
    """Each rule with a credential, and a rule for the hosts and sandboxes that it has in common with that."""
    for rule in rules.rules:
        if (credential := rules.credentials.get(rule.spec.credential or "")) is None or rule.is_postgres:
            continue
        bound = schema.Rule("", credential.hosts, users=credential.users, labels=credential.labels)
        if (scope := common_scope(rule.spec, bound)) is not None:
            shape = schema.Rule("", scope.hosts, users=scope.users, labels=scope.labels, expires=scope.expires)
            yield rule, Rule(replace(shape, action="deny"))  # which is for every port
