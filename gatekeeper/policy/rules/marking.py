"""Which marks a crossing sets, and what a sandbox's marks settle before any request is seen."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gatekeeper.policy import marks
from gatekeeper.policy.cel.conditions import ConditionError
from gatekeeper.policy.content import Content
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import DEFAULT_RULE, Identity, Refused, Verdict, refusal
from gatekeeper.policy.rules.matcher import RuleMatcher
from gatekeeper.policy.rules.rule import Rule, sandbox_facts

_UNMATCHED = Verdict("allow", "", (DEFAULT_RULE,))


class Marker:
    """Finds the marks that one host's rules set.

    An allow matches only one spelling of a path or a repository, and a wider allow may let the others through. So for
    its marks, each rule is also matched as a deny would be: in any case, in any reading, and if it fails.
    """

    def __init__(self, sandbox: Identity, host: str, port: int, rules: Sequence[Rule]) -> None:
        self._marks_of = {rule.name: rule.spec.marks for rule in rules}
        groups: dict[tuple[str, ...], list[Rule]] = {}
        for rule in rules:
            if rule.spec.marks and rule.parent is None:
                groups.setdefault(rule.spec.marks, []).append(rule.as_deny)
        self._matchers = {names: RuleMatcher(sandbox, host, port, group, _UNMATCHED) for names, group in groups.items()}

    def of_connection(self, verdict: Verdict, now: float) -> Verdict:
        """The verdict on a tunnel, with its marks."""
        return self._marked(verdict, lambda matcher: matcher.connection(now))

    def of_login(self, verdict: Verdict, login: Login, now: float) -> Verdict:
        """The verdict on a login to PostgreSQL, with its marks."""
        return self._marked(verdict, lambda matcher: matcher.login(login, now))

    def of_request(self, verdict: Verdict, content: Content, now: float) -> Verdict:
        """The verdict on a request, with its marks. Raises BodyNeeded."""
        return self._marked(verdict, lambda matcher: matcher.request(content, now))

    def _marked(self, verdict: Verdict, match: Callable[[RuleMatcher], Verdict]) -> Verdict:
        if verdict.decision == "deny":
            return verdict
        found = {mark for name in verdict.rules for mark in self._marks_of.get(name, ())}
        for names, matcher in self._matchers.items():
            if not found.issuperset(names) and match(matcher).rule not in (None, DEFAULT_RULE):
                found.update(names)
        return replace(verdict, marks=marks.joined(found)) if found else verdict


def settled(rule: Rule, sandbox: Identity, host: str) -> Rule | None:
    """A rule whose condition reads marks, as it stands for one sandbox and host.

    That is None if the condition is false for every request, and the rule without it if it is true for every one.
    """
    if rule.condition is None or marks.VARIABLE not in rule.reads or (rule.observed and rule.action != "ask"):
        return rule
    facts = {**sandbox_facts(sandbox), "request.host": host}
    try:
        if not rule.condition.holds(facts):
            return None
    except ConditionError:  # it turns on the request
        return rule
    return rule.without_condition if rule.condition.reads <= facts.keys() else rule


def all_settled(rules: Iterable[Rule], sandbox: Identity, host: str) -> Iterator[Rule]:
    return filter(None, (settled(rule, sandbox, host) for rule in rules))


def still_allowing(named: Sequence[Rule], every: Sequence[Rule], sandbox: Identity, host: str) -> list[Rule]:
    """Those of the rules named for a dial that the sandbox's marks leave in force. Raises Refused if they forbid it.

    `every` is all of the rules for that host and port.
    """
    kept = [rule for rule in named if settled(rule, sandbox, host)]
    by_marks = all_settled((rule for rule in every if marks.VARIABLE in rule.reads), sandbox, host)
    actions = {rule.action for rule in by_marks if rule.unconditional}
    if not kept or "deny" in actions or ("ask" in actions and all(rule.action != "ask" for rule in kept)):
        raise Refused(refusal("the sandbox's marks do not allow it under the rules named", "Connect again.", "low"))
    return kept
