"""The results of `explain` and `diff` as lines of text. The caller makes them safe for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from gatekeeper.core.text import clipped, counted
from gatekeeper.policy.schema import Budget
from gatekeeper.policy.spending.accounts import OF_MODELS, limit_text, quota_of
from gatekeeper.tools.rules.changes import Widening
from gatekeeper.tools.rules.explain import Candidate, Clause
from gatekeeper.tools.rules.replay import VerdictChange
from gatekeeper.tools.rules.simulator import Outcome

_MOST_MISSES = 20
_MOST_DETAILS = 10
_RESULTS = {"held": "matches", "failed": "does not match", "error": "fails, which denies"}
_LANES = {
    "dns": "none; it ends at the look-up",
    "tunnelled": "tunnelled by `tls: passthrough`; only the SNI and port are checked",
    "terminated": "terminated; each request is checked",
    "http": "plain HTTP; each request is checked",
    "tcp": "raw TCP; only the host and port are checked",
    "postgres": "PostgreSQL; the database and the role are checked, and no SQL is",
}


def explanation(outcome: Outcome, candidates: Sequence[Candidate]) -> Iterator[str]:
    verdict = outcome.verdict
    yield f"{verdict.decision}: {verdict.reason}"
    yield f"lane: {_LANES[outcome.lane]}"
    notes = {
        "credential": verdict.decision != "deny" and verdict.credential,
        "budgets": ", ".join(_budgets(outcome)),
        "marks the sandbox": ", ".join(verdict.marks),
        "observed": verdict.waived and f"would be refused: {verdict.waived.reason}",
        "severity": verdict.severity,
        "next": verdict.next,
    }
    yield from (f"{key}: {note}" for key, note in notes.items() if note)
    shown = sum(candidate.is_relevant for candidate in candidates) + _MOST_MISSES
    for candidate in candidates[:shown]:
        yield ""
        for evaluation in candidate.evaluations:
            action = candidate.action + ", observed" * candidate.observed
            yield f"{candidate.rule} ({action}) {_RESULTS[evaluation.result]}" + (
                f": {evaluation.of}" if evaluation.of else ""
            )
            for clause in evaluation.clauses:
                yield from _clause(clause, f"{clause.key}: ", 0)
    if len(candidates) > shown:
        yield from ("", f"{len(candidates) - shown} more do not match; --json lists them")
    if not candidates:
        yield from ("", "No rule lists this host.")


def _budgets(outcome: Outcome) -> Iterator[str]:
    """Each rule's name, and what its budget counts of models or who shares it."""
    for rule in outcome.host_rules.named(outcome.verdict.budgets) if outcome.host_rules else ():
        budget = rule.spec.budget or Budget()
        terms = [limit_text(key, quota) for key in OF_MODELS if (quota := quota_of(budget, key))]
        terms += [f"per {budget.per}"] * (budget.per != "sandbox")
        yield rule.name + (f" ({', '.join(terms)})" if terms else "")


def widened(found: Iterable[Widening]) -> Iterator[str]:
    groups: dict[tuple[bool, str, str], list[str]] = {}
    for each in found:
        groups.setdefault((each.certain, each.subject, each.key), []).append(each.detail)
    for (certain, subject, key), details in sorted(groups.items(), key=lambda group: not group[0][0]):
        start = f"{'widened' if certain else 'cannot tell'}: {subject}: {key}:"
        yield from (f"{start} {detail}" for detail in details[:_MOST_DETAILS])
        if len(details) > _MOST_DETAILS:
            yield f"{start} and {len(details) - _MOST_DETAILS} more; --json lists them"
    if not groups:
        yield "nothing widened"


def changed_verdicts(found: Sequence[VerdictChange], total: int) -> Iterator[str]:
    counts: dict[str, int] = {}
    for seen, old, new, why in found:
        line = f"{old} -> {new}: {clipped(str(seen), 300)}: {why}"
        counts[line] = counts.get(line, 0) + seen.count
    yield f"{sum(counts.values())} of {counted(total, 'recorded crossing')} change verdict, or may"
    yield from (f"  {line}" + f" ({number} times)" * (number > 1) for line, number in counts.items())


def _clause(clause: Clause, label: str, depth: int) -> Iterator[str]:
    note = f" ({clause.note})" if clause.note and not clause.operands else ""
    yield f"  {clause.result:<6} {'  ' * depth}{label}{clipped(clause.text, 400)}{note}"
    for position, operand in enumerate(clause.operands):
        yield from _clause(operand, f"{operand.key if position or operand.key == '!' else '':<2} ", depth + 1)
