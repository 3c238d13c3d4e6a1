"""From the rules that matched to a verdict. Order never matters: deny beats ask, and ask beats allow."""

from collections.abc import Sequence

from msgspec.structs import replace

from gatekeeper.policy.model import DEFAULT_RULE, Verdict
from gatekeeper.policy.rules.rule import Rule

SEVERITY_ORDER = {"critical": 0, "high": 1, None: 1, "low": 2}


def combined(matched: Sequence[Rule], unmatched: Verdict) -> Verdict:
    if denies := [rule for rule in matched if rule.action == "deny"]:
        return denied_by(denies)
    deciding = [rule for rule in matched if rule.action == "ask"] or list(matched)
    if not deciding:
        return unmatched
    # The rule that names the credential comes first, since the record names the first.
    # A rule's own credential wins over one that --secret gave to another rule.
    deciding.sort(key=lambda rule: (rule.spec.credential is None, bool(rule.spec.secrets)))
    alike = [rule for rule in deciding if bool(rule.spec.secrets) == bool(deciding[0].spec.secrets)]
    names = tuple(rule.name for rule in deciding)
    credentials = sorted({rule.spec.credential for rule in alike if rule.spec.credential})
    if len(credentials) > 1:
        reason = f"the matching rules name different credentials: {', '.join(credentials)}"
        return Verdict("deny", reason, names, severity="high", next="Narrow the rules so that one matches.")
    first = deciding[0]
    reason = "needs approval under" if first.action == "ask" else "allowed by"
    budgets = budgets_of(matched)
    return Verdict(first.action, f"{reason} rule '{first.name}'", names, first.spec.credential, budgets=budgets)


def budgets_of(matched: Sequence[Rule]) -> tuple[str, ...]:
    """The names of the rules whose budgets a crossing draws on."""
    return tuple(dict.fromkeys((rule.parent or rule).name for rule in matched if rule.spec.budget))


def for_all_items(named: Sequence[tuple[str, Verdict]], together: Verdict) -> Verdict:
    """The verdict on a body's items. Each needs a rule of its own, and none may use another's credential."""
    for name, verdict in sorted(named, key=lambda pair: _severity_order(pair[1])):
        if verdict.decision == "deny":
            return replace(verdict, reason=f"{name}: {verdict.reason}") if name else verdict
    if len({verdict.credential for _, verdict in named}) > 1:
        reason = "the request's items fall under rules with different credentials"
        return Verdict("deny", reason, together.rules, severity="high", next="Send them one at a time.")
    return together


def most_severe(refusals: Sequence[Verdict]) -> Verdict:
    return min(refusals, key=_severity_order)


def _severity_order(verdict: Verdict) -> tuple[int, bool]:
    return SEVERITY_ORDER[verdict.severity], verdict.rule == DEFAULT_RULE


def with_one_credential(matched: Sequence[Rule]) -> list[Rule]:
    """The rules that match a request ahead of a push, kept to one credential. Any of theirs can list the refs."""
    keyed = [rule for rule in matched if rule.spec.credential]
    first = min(keyed, key=lambda rule: (rule.refs is not None, rule.parent is not None), default=None)
    usable = (None, first and first.spec.credential)
    return [rule for rule in matched if rule.refs is None or rule.spec.credential in usable]


def denied_by(rules: Sequence[Rule]) -> Verdict:
    """The refusal made by some deny rules, at the highest of their severities."""
    ordered = sorted(rules, key=lambda rule: (SEVERITY_ORDER[rule.spec.severity], rule.name))
    first = ordered[0]
    return Verdict(
        "deny",
        f"denied by rule '{first.name}'",
        tuple(dict.fromkeys(rule.name for rule in ordered)),
        severity=first.spec.severity or "high",
        next="A deny cannot be approved; only changing that rule lifts it.",
    )
