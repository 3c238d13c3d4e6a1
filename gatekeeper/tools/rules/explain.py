"""`rules explain`: for each rule that lists a host, which of its clauses a crossing meets."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, cast

from msgspec import Struct, field
from msgspec.structs import replace

from gatekeeper.policy.cel.conditions import Absent, ConditionError, compiled
from gatekeeper.policy.cel.reserved import TOKEN
from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import NO_ITEM, Facts, Unreadable, git
from gatekeeper.policy.inspectors.git import REF
from gatekeeper.policy.inspectors.model.inspector import OPENS_MODEL_WEBSOCKET
from gatekeeper.policy.inspectors.package import PACKAGE
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Verdict
from gatekeeper.policy.patterns.globs import BadLabel
from gatekeeper.policy.readings import AmbiguousPath
from gatekeeper.policy.rules.matcher import BODILESS_METHODS, WITH_BODY, RuleMatcher
from gatekeeper.policy.rules.rule import Rule, in_scope
from gatekeeper.tools.rules.package_terms import package_clauses
from gatekeeper.tools.rules.simulator import Outcome, Probe, Simulator

type Result = Literal["held", "failed", "error", "later"]

_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Operand(NamedTuple):
    """A part of a condition that is an expression itself."""

    source: str
    operator: Literal["||", "&&", "!"] | None = None
    parts: tuple["Operand", ...] = ()


class Clause(Struct, frozen=True):
    """One test of a rule, with its result.

    `later` is for what a push's updates, a WebSocket's messages or a forge will settle. An operand's key is the
    operator that joins it.
    """

    key: str
    text: str
    result: Result
    note: str | None = None
    operands: tuple["Clause", ...] = ()


class Evaluation(Struct, frozen=True):
    """A rule against one reading of the request, or one of its items."""

    of: str
    result: Result
    clauses: tuple[Clause, ...]


class Candidate(Struct, frozen=True):
    """A rule that lists the host, with how it fared."""

    rule: str
    action: str
    observed: bool
    evaluations: list[Evaluation] = field(name="trials")

    @property
    def is_relevant(self) -> bool:
        return any(evaluation.result != "failed" for evaluation in self.evaluations)


def candidates(simulator: Simulator, probe: Probe, outcome: Outcome) -> list[Candidate]:
    """The rules that list a probe's host. Those that matched or went wrong come first."""
    listing = {rule: None for rule, _ in simulator.policy.index.find(probe.host)}
    in_force = outcome.host_rules.rules if outcome.host_rules else []
    listing |= {rule: None for rule in in_force if rule is simulator.policy.fallback}
    listing |= {rule: None for rule in simulator.policy.stopping_everywhere if rule.name in {r.name for r in in_force}}
    is_judged = probe.request is not None and outcome.lane != "tcp"
    nothing = Verdict("deny", "")
    matcher = RuleMatcher(probe.sandbox, probe.host, probe.port or 0, in_force, nothing)
    found, usable = [], set(in_force)
    for rule in listing:
        scope = tuple(_scope(rule, probe, is_in_force=any(each.name == rule.name for each in in_force)))
        own = matcher if rule in usable else RuleMatcher(probe.sandbox, probe.host, probe.port or 0, [rule], nothing)
        facts = own.facts(probe.now) | {"request.host": probe.host}
        if outcome.lane == "postgres" or rule.is_postgres or rule.reads_login:
            views = [("", tuple(_for_login(rule, facts, probe.login if outcome.lane == "postgres" else None)))]
        elif is_judged:
            views = _views(rule, probe, own, outcome)
        else:
            views = [("", tuple(_without_request(rule, facts)))]
        evaluations = [Evaluation(of, _overall(scope, clauses), scope + clauses) for of, clauses in views]
        if len({evaluation.clauses for evaluation in evaluations}) == 1:
            evaluations = [Evaluation("", evaluations[0].result, evaluations[0].clauses)]
        candidate = Candidate(rule.name, rule.action, rule.observed, list(dict.fromkeys(evaluations)))
        if rule.parent is None or candidate.is_relevant:
            found.append(candidate)
    return sorted(found, key=lambda each: (each.rule not in outcome.verdict.rules, not each.is_relevant, each.rule))


def evaluated(operand: Operand, facts: Facts, key: str = "when") -> Clause:
    parts = tuple(evaluated(part, facts, operand.operator or "") for part in operand.parts)
    try:
        return Clause(key, operand.source, "held" if compiled(operand.source).holds(facts) else "failed", None, parts)
    except ConditionError as error:
        is_early = isinstance(error, Absent) and facts.get("git.service") == git.PUSH and REF not in facts
        return Clause(key, operand.source, "later" if is_early else "error", None if is_early else str(error), parts)


def _overall(*groups: tuple[Clause, ...]) -> Result:
    """The result of the first clause that does not hold. The matcher goes through them in the same order."""
    return next((each.result for group in groups for each in group if each.result in ("failed", "error")), "held")


def _clause(key: str, listed: object, test: bool | Callable[[], bool]) -> Clause:
    text = ", ".join(map(str, listed)) if isinstance(listed, tuple) else str(listed)
    try:
        return Clause(key, text, "held" if (test() if callable(test) else test) else "failed")
    except BadLabel as error:
        return Clause(key, text, "error", str(error))


def _scope(rule: Rule, probe: Probe, *, is_in_force: bool) -> Iterator[Clause]:
    spec = rule.spec
    yield _clause("hosts", spec.hosts, True)
    if probe.port is not None and rule.follows_ports and is_in_force and not rule.covers_port(probe.port):
        yield _clause("ports", f"{probe.port}, which another rule opens", True)
    elif probe.port is not None and rule.ports is not None:
        yield _clause("ports", rule.ports, rule.covers_port(probe.port))
    if spec.users is not None:
        yield _clause("users", spec.users, in_scope(replace(spec, labels={}), probe.sandbox))
    for name, value in spec.labels.items():
        yield _clause("labels", f"{name}={value}", probe.sandbox.labels.get(name) == value)
    if spec.expires is not None:
        yield _clause("expires", spec.expires, probe.now < rule.lapses)


def _without_request(rule: Rule, facts: Facts) -> Iterator[Clause]:
    if not rule.can_judge_raw_tcp:
        yield Clause("request", "the rule needs an HTTP request", "failed")
    elif rule.spec.when is not None:
        yield evaluated(split(rule.spec.when), facts)


def _for_login(rule: Rule, facts: Facts, login: Login | None) -> Iterator[Clause]:
    spec = rule.spec
    if login is None or not (rule.is_postgres or (rule.action != "allow" and rule.can_judge_login)):
        yield Clause("protocol", spec.protocol, "failed")
        return
    if spec.role is not None:
        yield _clause("credential", f"{spec.credential}, for role {spec.role}", spec.role == login.user)
    if spec.when is not None:
        yield evaluated(split(spec.when), facts | login.facts)


def _views(rule: Rule, probe: Probe, matcher: RuleMatcher, outcome: Outcome) -> list[tuple[str, tuple[Clause, ...]]]:
    if (request := probe.request) is None:
        return []
    try:
        readings = matcher.readings(request, probe.now)
    except AmbiguousPath as error:
        return [("", (Clause("request", request.target, "error", str(error)),))]
    if rule.action != "allow" and rule.name in outcome.verdict.rules and WITH_BODY in outcome.verdict.reason:
        return [("", (Clause("allow_body", "false", "error", f"it reads the method, and this is {WITH_BODY}"),))]
    views = []
    for facts in readings:
        method, path = cast(str, facts.get("request.method", request.method)), cast(str, facts.get("request.path", ""))
        reading = f"read as {method} {path}".strip() if len(readings) > 1 else ""
        content, head, items = Content(request, probe.body), [], [NO_ITEM]
        try:
            for part in rule.head_parts:
                facts = facts | content.inspector(part).head(request, method, path)
            target = cast("git.Target | None", facts.get(git.TARGET))
            stops = rule.action == "deny" or (rule.action == "ask" and rule.name in outcome.verdict.rules)
            if target is None and rule.is_for_git and stops and (target := git.other_fetch(path)):
                facts = facts | target.facts
            head = list(_head(rule, probe, method, path, target))
            if rule.waits_for_body(target):
                with suppress(*[Unreadable] * (_overall(tuple(head)) != "held")):
                    items = content.items(rule.body_reads, rule.words)
        except Unreadable as error:
            views.append((reading, (*head, Clause("request", "it cannot be read", "error", str(error)))))
            continue
        terms = [Clause(*each) for each in package_clauses(rule, facts.get(PACKAGE), probe.age)]
        for item in items:
            rest = _item(rule, facts | item.facts, probe.sandbox.labels)
            views.append((", ".join(filter(None, [reading, item.name])), (*head, *rest, *terms)))
    return views


def _head(rule: Rule, probe: Probe, method: str, path: str, target: git.Target | None) -> Iterator[Clause]:
    spec, labels = rule.spec, probe.sandbox.labels
    if probe.request and probe.request.upgrade is not None and rule.action == "allow":
        yield _clause("websocket", str(spec.websocket).lower(), rule.permits_upgrade)
    if spec.methods is not None:
        yield _clause("methods", spec.methods, method in spec.methods)
    if probe.body and method in BODILESS_METHODS and rule.refuses_body and rule.action == "allow":
        yield _clause("allow_body", "false", False)
    if rule.paths is not None:
        yield _clause("paths", spec.paths, partial(rule.paths.match, path, labels))
    if spec.pull_requests is not None:
        listed = f"from {', '.join(spec.pull_requests.branches)} in {', '.join(spec.pull_requests.repos)}"
        if spec.credential is None:
            yield Clause("pull_requests", listed, "failed", "it needs a credential, with which to ask the forge")
        else:
            yield Clause("pull_requests", listed, "later", "the broker asks the forge")
    if rule.is_for_git:
        mismatch = rule.service_mismatch(target)
        wanted = {None: "a request of git's that the rule is for", "git.fetch": "a push", "git.push": "a fetch"}
        other = "a push with updates" if target else "a request of git's"
        yield _clause("git", wanted.get(mismatch, other), mismatch is None)
    if target is not None and rule.repositories is not None:
        yield _clause(
            "git.repos", rule.repositories.patterns, partial(rule.repositories.match, target.repository, labels)
        )


def _item(rule: Rule, facts: Facts, labels: dict[str, str]) -> Iterator[Clause]:
    if facts.get("git.service") == git.PUSH and "push" in rule.body_parts:
        if rule.refs is None or rule.parent is not None or REF not in facts:
            if not rule.covers_ref(facts, labels):
                yield Clause("git", "what comes ahead of a push" if REF in facts else "a push with updates", "failed")
            elif rule.refs is not None:
                yield Clause("git.push", ", ".join(rule.refs.patterns), "later")
        else:
            yield _clause("git.push", rule.refs.patterns, partial(rule.refs.match, cast(str, facts[REF]), labels))
            for option in cast(list[str], facts["git.options"]) if rule.action == "allow" else ():
                yield _clause("git.options", f"lists {option}", partial(rule.options.match, option, labels))
    if rule.spec.when is not None:
        clause = evaluated(split(rule.spec.when), facts)
        is_passing = clause.result == ("held" if rule.action == "allow" else "failed")
        if is_passing and (respelt := rule.respelt(facts)):
            clause = evaluated(split(rule.spec.when), dict(respelt))
        if clause.result == "error" and OPENS_MODEL_WEBSOCKET in facts and rule.body_parts == {"model"}:
            with suppress(ConditionError):
                holds = rule.holds(facts)
                clause = Clause("when", clause.text, "later" if holds else "failed", "each message is judged as a POST")
        yield clause


def split(source: str) -> Operand:
    """Split an expression that compiles at its `||`, `&&` and `!`. Comments are dropped."""
    return _split([" " if token["space"] else token[0] for token in TOKEN.finditer(source)])


def _split(tokens: list[str]) -> Operand:
    tokens = _trimmed(tokens)
    while _is_bracketed(tokens):
        tokens = _trimmed(tokens[1:-1])
    source, outer = "".join(tokens), _outermost(tokens)
    if any(tokens[at] == "?" and "".join(tokens[:at]).rstrip()[-1:] != "." for at in outer):
        return Operand(source)  # a conditional binds more loosely than either
    for operator in ("||", "&&"):
        if cuts := [at for at in outer if tokens[at] == operator]:
            spans = zip([-1, *cuts], [*cuts, len(tokens)], strict=True)
            return Operand(source, operator, tuple(_split(tokens[start + 1 : end]) for start, end in spans))
    if tokens[0] == "!" and _is_bracketed(_trimmed(tokens[1:])) and (inner := _split(tokens[1:])).parts:
        return Operand(source, "!", (inner,))
    return Operand(source)


def _trimmed(tokens: list[str]) -> list[str]:
    return tokens[tokens[0] == " " : len(tokens) - (tokens[-1] == " ")]


def _is_bracketed(tokens: list[str]) -> bool:
    return tokens[0] == "(" and _outermost(tokens) == [len(tokens) - 1]


def _outermost(tokens: list[str]) -> list[int]:
    """The positions after which no bracket is open."""
    depth, found = 0, []
    for at, token in enumerate(tokens):
        depth += _DEPTH.get(token, 0)
        if depth == 0:
            found.append(at)
    return found
