"""Matching one sandbox's rules for a host against a request, in each way that a server might read it.

An error in any rule that applies denies.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import product
from typing import cast
from urllib.parse import parse_qs

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.core.text import clipped
from gatekeeper.policy.cel.conditions import ConditionError, MissingLabel
from gatekeeper.policy.cel.spelling import merged
from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import NO_ITEM, BodyNeeded, Facts, Unreadable, git
from gatekeeper.policy.inspectors.git import REF
from gatekeeper.policy.inspectors.package import PACKAGE, facts_of
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Identity, Request, Verdict, refusal
from gatekeeper.policy.packages.paths import Package
from gatekeeper.policy.patterns.globs import BadLabel
from gatekeeper.policy.readings import AmbiguousPath, header_readings, method_readings, readings
from gatekeeper.policy.rules.combining import budgets_of, combined, for_all_items, most_severe, with_one_credential
from gatekeeper.policy.rules.index import RuleIndex
from gatekeeper.policy.rules.registries.terms import Registries, inspector_of, objection
from gatekeeper.policy.rules.rule import Rule, sandbox_facts

BODILESS_METHODS = ("GET", "HEAD")
WITH_BODY = "a GET or HEAD with a body"  # `rules learn` finds these words in a record's reason

type _Combine = Callable[[Sequence[Rule]], Verdict]

_CURES: dict[type | tuple[type, ...], str] = {
    (BadLabel, MissingLabel): "Start the sandbox with that --label.",
    ConditionError: "Mend the rule's `when`.",
    Unreadable: "Send it in a plain form, or narrow the rule with `methods` and `paths`.",
}


class _Failed(Exception):
    """A rule could not be evaluated, which denies the request."""

    def __init__(self, rule: Rule, error: ValueError) -> None:
        how = "cannot read the request" if isinstance(error, Unreadable) else "failed"
        cure = next(cure for kind, cure in _CURES.items() if isinstance(error, kind))
        self.verdict = Verdict("deny", f"rule '{rule.name}' {how}: {error}", (rule.name,), severity="high", next=cure)


class RuleMatcher:
    """Matches a list of rules against connections and requests.

    `unmatched` is the verdict where no rule matches. If `lenient`, an observed allow that fails is passed over.
    """

    def __init__(
        self,
        sandbox: Identity,
        host: str,
        port: int,
        rules: Sequence[Rule],
        unmatched: Verdict,
        *,
        lenient: bool = False,
    ) -> None:
        self._rules = rules
        self.index = RuleIndex(rules)
        self._labels = sandbox.labels
        self._unmatched = unmatched
        self._lenient = lenient
        self._verdict_of = lru_cache(256)(partial(combined, unmatched=unmatched))
        self.reads = frozenset[str]().union(*(rule.reads for rule in rules))
        self.head_parts = sorted({part for rule in rules for part in rule.head_parts})
        self.registries = Registries(rules, sandbox.labels)
        self.judges_packages = "package" in self.head_parts
        # Marks are found with denying copies of some of the rules, which must not change what the verdict left.
        self._leaves_terms = any(rule.action != "deny" for rule in self.registries.terms)
        self._stops_git = any(rule.is_for_git and rule.action != "allow" for rule in rules)
        self._minds_bodies = any(rule.refuses_body for rule in rules)
        constants = {"request.host": host, "request.port": port, **sandbox_facts(sandbox)}
        self._constants = {name: value for name, value in constants.items() if name in self.reads}

    def facts(self, now: float) -> Facts:
        facts = self._constants.copy()
        if "now" in self.reads:
            facts["now"] = datetime.fromtimestamp(now, UTC)
        return facts

    def connection(self, now: float) -> Verdict:
        facts = self.facts(now)
        try:
            return self._combined([rule for rule in self._rules if self._holds(rule, facts)])
        except _Failed as failed:
            return failed.verdict

    def login(self, login: Login, now: float) -> Verdict:
        """The verdict on a login to PostgreSQL. A rule with a credential matches only that credential's role."""
        facts = self.facts(now) | login.facts
        try:
            rules = (rule for rule in self._rules if rule.spec.credential is None or rule.spec.role == login.user)
            matched = [rule for rule in rules if self._holds(rule, facts)]
        except _Failed as failed:
            return failed.verdict
        verdict = self._combined(matched)
        if verdict.decision == "deny" or verdict.credential is not None:
            return verdict
        # An ask that is not for PostgreSQL adds its approval to a rule that is, and opens nothing itself.
        keyed = self._combined([rule for rule in matched if rule.spec.credential])
        return replace(verdict, credential=keyed.credential) if keyed.credential else keyed

    def request(self, content: Content, now: float) -> Verdict:
        """The verdict that holds for every reading of a request. Raises BodyNeeded."""
        verdicts = []
        content.work = 0
        if self._leaves_terms:
            inspector_of(content).begin(self.registries.packages_in(content.request.path)[0])
        try:
            first, *others = self.readings(content.request, now)
            if not others:
                return self._decide(first, content)
            pending = iter((first, *others))
            for facts in pending:
                verdicts.append(self._decide(facts, content))
                if verdicts[-1].decision == "deny":
                    return self._most_severe(verdicts[-1], pending, content)
        except AmbiguousPath as error:
            return refusal(f"{error}, which could take it past a rule", "Send the request in its plain form.")
        except _Failed as failed:
            return failed.verdict
        return self._agreed(verdicts)

    def readings(self, request: Request, now: float) -> list[Facts]:
        """The facts for each way of reading a head, starting with how it was sent. Raises AmbiguousPath."""
        facts, reads = self.facts(now), self.reads
        if "request.scheme" in reads:
            facts["request.scheme"] = request.scheme
        if "request.query" in reads:
            query = request.target.partition("?")[2]
            if "%00" in query:  # CEL would cut the value there
                raise AmbiguousPath("the query has an encoded NUL")
            facts["request.query"] = parse_qs(query, keep_blank_values=True)
        methods = method_readings(request) if "request.method" in reads else [request.method]
        paths = readings(request.path) if "request.path" in reads else [""]
        headers = header_readings(request) if "request.headers" in reads else [{}]
        if len(methods) > 2:
            raise AmbiguousPath("the request's method overrides disagree")
        ways = len(methods) * len(paths) * len(headers)
        if len(paths[0]) * ways > limits.MATCHED_PATH_CHARACTERS:
            raise AmbiguousPath("the path can be read in too many ways for its length")
        if ways == 1 and not self.judges_packages:
            return [self._with_head(facts, methods[0], paths[0], headers[0])]
        found = [self._with_head(facts.copy(), *reading) for reading in product(methods, paths, headers)]
        if not self.judges_packages:
            return found
        packages = {path: self.registries.packages_in(path) for path in paths}
        return [each | facts_of(package) for each in found for package in packages[cast(str, each["request.path"])]]

    def _with_head(self, facts: Facts, method: str, path: str, headers: dict[str, list[str]]) -> Facts:
        """Add a reading to the facts. A variable that no rule is known to read is left out, so reading it fails."""
        reads = self.reads
        if "request.method" in reads:
            facts["request.method"] = method
        if "request.path" in reads:
            facts["request.path"] = path
        if "request.headers" in reads:
            facts["request.headers"] = headers
        return facts

    def _most_severe(self, refused: Verdict, others: Iterable[Facts], content: Content) -> Verdict:
        """The most severe refusal among the readings, so that an escape in the path cannot hide a deny rule."""
        refusals = [refused]
        for facts in others:
            with suppress(BodyNeeded, _Failed):
                refusals.append(self._decide(facts, content))
        return most_severe([verdict for verdict in refusals if verdict.decision == "deny"])

    def _agreed(self, verdicts: list[Verdict]) -> Verdict:
        first = verdicts[0]
        for other in verdicts[1:]:
            same_approvals = first.decision != "ask" or other.rules == first.rules
            same_credential = self._lenient or other.credential == first.credential
            if other.decision != first.decision or not (same_approvals and same_credential):
                return refusal(
                    "the path, method or headers can be read in ways that get different verdicts",
                    "Send the path in its plain form, without a method override or '_' in a header's name.",
                )
        return replace(first, budgets=tuple(dict.fromkeys(name for each in verdicts for name in each.budgets)))

    def _decide(self, facts: Facts, content: Content) -> Verdict:
        method, path = cast(str, facts.get("request.method", "")), cast(str, facts.get("request.path", ""))
        upgrade = content.request.upgrade is not None
        target = self._inspect_head(facts, content, method, path) if self.head_parts else None
        matched, waiting = list[Rule](), list[Rule]()
        binding: list[Rule] = []  # their `packages` hold for an upgrade too, since a server may ignore it
        for rule in self.index.find(path, target and target.repository):
            pause()
            # `methods: [GET]` must mean read-only, and a WebSocket is not. A deny covers it regardless,
            # and so does an ask, or a wider allow would take the upgrade past the approver.
            cannot_allow = upgrade and rule.action == "allow" and not rule.permits_upgrade
            if cannot_allow and not (self.judges_packages and rule in self.registries.terms):
                continue
            try:
                if rule.mismatch(method, path, target, self._labels):
                    continue
            except BadLabel as error:
                self._fail(rule, error)
                continue
            if rule.body_reads and rule.waits_for_body(target):
                waiting.append(rule)
            elif (target is None or rule.covers_ref(facts, self._labels)) and self._holds(rule, facts):
                (binding if cannot_allow else matched).append(rule)
        if target is None and self._stops_git:
            matched += self._stopping_other_fetch(facts, method, path, may_pass=bool(matched or waiting))
        if self.judges_packages and (refused := self._package_refusal(facts, content, matched + binding)):
            return refused
        combine: _Combine = self._combined
        if self._minds_bodies and method in BODILESS_METHODS and content.has_body():
            combine = partial(self._for_unusual_body, path)
        if waiting and all(rule.action != "deny" for rule in matched):  # or else the body need not even be sent
            return self._decide_items(facts, content, matched, waiting, combine)
        if target is not None and target.service == git.PUSH:
            matched = with_one_credential(matched)
        return self._for_upgrade(matched, combine) if upgrade else combine(matched)

    def _package_refusal(self, facts: Facts, content: Content, matched: list[Rule]) -> Verdict | None:
        """What the matching rules' `packages` have against a name. Its age is checked later, by the terms left here."""
        package = cast(Package, facts[PACKAGE])
        applying = self.registries.applying(package, matched)
        if self._leaves_terms:
            inspector_of(content).add(package, applying)
        if any(rule.action == "deny" for rule in matched):
            return None
        return objection(package, [terms for terms in applying if not (self._lenient and terms.rule.observed)])

    def _stopping_other_fetch(self, facts: Facts, method: str, path: str, *, may_pass: bool) -> Iterator[Rule]:
        """A deny or an ask on fetching also holds for git's other ways to fetch. No git rule opens those."""
        if (target := git.other_fetch(path)) is None:
            return
        known = facts | target.facts
        for rule in self.index.find(path, target.repository):
            if rule.is_for_git and (rule.action == "deny" or (rule.action == "ask" and may_pass)):
                try:
                    if not rule.mismatch(method, path, target, self._labels) and self._holds(rule, known):
                        yield rule
                except BadLabel as error:
                    self._fail(rule, error)

    def _decide_items(
        self, facts: Facts, content: Content, matched: list[Rule], waiting: list[Rule], combine: _Combine
    ) -> Verdict:
        words = merged([rule.words for rule in sorted(waiting, key=lambda rule: rule.action != "allow")])
        # Two rules may spell one key in different cases, and neither must switch the other off.
        stopping = (rule.words for rule in waiting if rule.action != "allow")
        displaced = [merged([words, own]) for own in stopping if not own.keys.items() <= words.keys.items()]
        try:
            items = content.items(frozenset[str]().union(*(rule.body_reads for rule in waiting)), words, *displaced)
        except Unreadable as error:
            for rule in waiting:
                self._fail(rule, error)
            items, waiting = [NO_ITEM], []
        of_whole_push: dict[Rule, bool] = {}
        groups: dict[tuple[Rule, ...], str] = {}
        for item in items:
            known, group = facts | item.facts, list(matched)
            for rule in waiting:
                pause()
                try:
                    if not rule.covers_ref(known, self._labels):
                        continue
                    if REF not in known or rule not in of_whole_push:
                        of_whole_push[rule] = rule.covers_options(known, self._labels) and self._holds(rule, known)
                except BadLabel as error:
                    self._fail(rule, error)
                    continue
                if of_whole_push[rule]:
                    group.append(rule)
            group = group if REF in known else with_one_credential(group)
            groups.setdefault(tuple(sorted(group, key=lambda rule: rule.name)), clipped(item.name, 200))
        every = sorted({rule for group in groups for rule in group}, key=lambda rule: rule.name)
        together = self._for_upgrade(every, combine) if content.request.upgrade is not None else combine(every)
        if self._lenient:
            return together if all(groups) else self._unmatched
        return for_all_items([(name, combine(group)) for group, name in groups.items()], together)

    def _inspect_head(self, facts: Facts, content: Content, method: str, path: str) -> git.Target | None:
        """Add the inspectors' variables to the facts of one reading, and give its git target, if it has one."""
        for part in self.head_parts:
            try:
                facts |= content.inspector(part).head(content.request, method, path)
            except Unreadable as error:
                for rule in self._rules:
                    if part in rule.head_parts:
                        self._fail(rule, error)
        return cast("git.Target | None", facts.get(git.TARGET))

    def _holds(self, rule: Rule, facts: Facts) -> bool:
        try:
            return rule.holds(facts)
        except ConditionError as error:
            self._fail(rule, error)
            return False

    def _fail(self, rule: Rule, error: ValueError) -> None:
        if not (self._lenient and rule.observed and rule.action == "allow"):
            raise _Failed(rule, error)

    def _combined(self, matched: Sequence[Rule]) -> Verdict:
        return self._verdict_of(tuple(matched))

    def _for_unusual_body(self, path: str, matched: Sequence[Rule]) -> Verdict:
        """The verdict on a GET or a HEAD that has a body, which could carry out what a POST may not.

        An allow that reads the method does not cover it. A deny or an ask that reads the method refuses it
        anywhere under its `paths`, unless a matching rule expects a body.
        """
        verdict = self._combined(matched)
        if not matched:
            return replace(verdict, reason=f"{verdict.reason} ({WITH_BODY})")
        if any(rule.action == "deny" for rule in matched):
            return verdict
        kept = [rule for rule in matched if rule.action == "ask" or not rule.refuses_body]
        objecting = [rule for rule in self._rules if self._objects_to_body(rule, path)] if kept else matched
        if objecting and not any(rule.expects_body for rule in kept):
            reason = f"rule '{objecting[0].name}' reads the method, and this is {WITH_BODY}"
            advice = "Send it without a body, or add `allow_body: true` to a rule that allows the request."
            return Verdict("deny", reason, tuple(rule.name for rule in objecting), severity="high", next=advice)
        return replace(self._combined(kept), budgets=budgets_of(matched))

    def _objects_to_body(self, rule: Rule, path: str) -> bool:
        if rule.action == "allow" or not rule.refuses_body or (self._lenient and rule.observed):
            return False
        try:
            return rule.paths is None or rule.paths.match(path, self._labels)
        except BadLabel:
            return True

    def _for_upgrade(self, matched: Sequence[Rule], combine: _Combine) -> Verdict:
        verdict = combine(matched)
        if (matched and verdict.decision == "deny") or any(rule.permits_upgrade for rule in matched):
            return verdict
        advice = "Add `websocket: true` to a rule that matches the request."
        return Verdict("deny", "no matching rule allows a WebSocket", verdict.rules, severity="high", next=advice)
