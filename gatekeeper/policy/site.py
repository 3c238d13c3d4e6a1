"""The verdict on one connection or request, from the rules for its sandbox, host and port.

Order never matters: deny beats ask, ask beats allow, and an error in any rule denies.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import product
from urllib.parse import parse_qs

from gatekeeper import limits
from gatekeeper.policy.binding import Binding
from gatekeeper.policy.conditions import ConditionError
from gatekeeper.policy.model import DEFAULT_RULE, Identity, Request, Verdict, refusal
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.paths import AmbiguousPath, readings
from gatekeeper.policy.rules import Rule

# Many frameworks act on these instead of the request's own method.
_METHOD_OVERRIDES = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})
_SEVERITY_ORDER = {"critical": 0, "high": 1, None: 1, "low": 2}
ECHOING_METHODS = frozenset({"TRACE", "TRACK"})


class Site:
    """`barred` is a refusal that no request can escape; it is known before any byte is read."""

    def __init__(
        self,
        sandbox: Identity,
        host: str,
        port: int,
        rules: Sequence[Rule],
        barred: Verdict | None,
        binding: Binding,
    ) -> None:
        self.host = host
        self.port = port
        self.rules = sorted(rules, key=lambda rule: rule.name)
        self.barred = barred
        self.terminated = any(rule.terminates for rule in rules)
        self.raw = not self.terminated and any(rule.raw for rule in rules)
        self.binding = binding
        self._reads = frozenset[str]().union(*(rule.reads for rule in rules))
        self.reads_headers = "request.headers" in self._reads
        self.prefers_http2 = any(rule.spec.http2 for rule in rules)
        self._timeouts = {rule.name: rule.spec.idle_timeout for rule in rules if rule.spec.idle_timeout}
        self._verdicts: dict[tuple[Rule, ...], Verdict] = {}
        constants = {
            "request.host": host,
            "request.port": port,
            "sandbox.id": sandbox.id,
            "sandbox.user": sandbox.user,
            "sandbox.principal": sandbox.principal,
            "sandbox.labels": sandbox.labels,
        }
        self._constants = {name: value for name, value in constants.items() if name in self._reads}

    def is_raw(self, now: float) -> bool:
        """Whether a raw TCP rule applies. If its condition fails, the host's other rules still need TLS or HTTP."""
        if not self.raw or all(rule.raw or rule.action == "deny" for rule in self.rules):
            return self.raw
        try:
            return any(rule.raw and rule.matches(self._facts(now)) for rule in self.rules)
        except ConditionError:
            return True  # and the verdict then denies

    def judge_connection(self, now: float) -> Verdict:
        """The verdict on a tunnel."""
        if self.barred:
            return self.barred
        if self.terminated:
            return refusal("the rules for this host need to see each request, so it cannot be tunnelled")
        return self._decide(self._facts(now))

    def judge_request(self, request: Request, now: float) -> Verdict:
        if stray := self.binding.stray_placeholder(request):
            return stray
        if self.barred:
            return self.barred
        try:
            verdict = self._judge_readings(request, now)
        except AmbiguousPath as error:
            return refusal(f"{error}, which could take it past a rule", "Send the path in its plain form.")
        if verdict.credential is None:
            return verdict
        if request.scheme != "https":
            reason = f"credential '{verdict.credential}' is sent only over TLS"
            return Verdict("deny", reason, verdict.rules, severity="high", next="Use https.")
        if not ECHOING_METHODS.isdisjoint(_methods(request)):
            reason = f"TRACE would echo credential '{verdict.credential}'"
            return Verdict("deny", reason, verdict.rules, severity="high")
        if refused := self.binding.refusal(verdict.credential):
            return Verdict("deny", refused.reason, verdict.rules, None, refused.severity, refused.next)
        return verdict

    def deciding(self, verdict: Verdict) -> list[Rule]:
        return [rule for rule in self.rules if rule.name in verdict.rules]

    def silence(self, verdict: Verdict) -> float:
        """How long a server may say nothing: the longest that a deciding rule allows."""
        if not self._timeouts:
            return limits.SILENCE_SECONDS
        return max(self._timeouts.get(name, limits.SILENCE_SECONDS) for name in verdict.rules)

    def _judge_readings(self, request: Request, now: float) -> Verdict:
        facts, reads = self._facts(now), self._reads
        if "request.scheme" in reads:
            facts["request.scheme"] = request.scheme
        if "request.query" in reads:
            query = request.target.partition("?")[2]
            if "%00" in query:  # CEL would cut the value there
                return refusal("the query has an encoded NUL, which a rule cannot read")
            facts["request.query"] = parse_qs(query, keep_blank_values=True)
        methods = _methods(request) if "request.method" in reads else [request.method]
        paths = readings(request.path) if "request.path" in reads else [""]
        headers = _header_readings(request) if self.reads_headers else [{}]
        if len(methods) > 2:
            return refusal("the request's method-override headers disagree")

        verdicts = []
        for reading in product(methods, paths, headers):
            facts["request.method"], facts["request.path"], facts["request.headers"] = reading
            verdict = self._decide(facts, request.upgrade)
            if verdict.decision == "deny":
                return verdict
            verdicts.append(verdict)
        first = verdicts[0]
        for other in verdicts[1:]:
            same_approvals = first.decision != "ask" or other.rules == first.rules
            if (other.decision, other.credential) != (first.decision, first.credential) or not same_approvals:
                return refusal(
                    "the path, method or headers can be read in ways that get different verdicts",
                    "Send the path in its plain form, without a method-override header or '_' in a header's name.",
                )
        return first

    def _facts(self, now: float) -> dict[str, object]:
        facts = self._constants.copy()
        if "now" in self._reads:
            facts["now"] = datetime.fromtimestamp(now, UTC)
        return facts

    def _decide(self, facts: Mapping[str, object], upgrade: str | None = None) -> Verdict:
        matched = []
        for rule in self.rules:
            try:
                if rule.matches(facts, upgrade):
                    matched.append(rule)
            except ConditionError as error:
                reason = f"rule '{rule.name}' failed: {error}"
                return Verdict("deny", reason, (rule.name,), severity="high", next="Mend the rule's `when`.")
        key = tuple(matched)
        verdict = self._verdicts.get(key)
        if verdict is None:
            if len(self._verdicts) >= 64:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._combine(matched)
        if upgrade is not None and verdict.decision != "deny":
            return verdict if any(rule.permits_upgrade for rule in matched) else _no_upgrade(verdict.rules)
        return _no_upgrade(verdict.rules) if upgrade is not None and not matched else verdict

    def _combine(self, matched: list[Rule]) -> Verdict:
        if denies := [rule for rule in matched if rule.action == "deny"]:
            return denied_by(denies)
        deciding = [rule for rule in matched if rule.action == "ask"] or matched
        if not deciding:
            where = join_authority(self.host, self.port)
            listed = ", ".join(rule.name for rule in self.rules[:8] if rule.action != "deny")
            advice = f"Widen one of the rules for this host ({listed}), or add another."
            return Verdict("deny", f"no rule for {where} matches", (DEFAULT_RULE,), None, "high", advice)
        # The rule that names the credential comes first, since the record names the first.
        deciding.sort(key=lambda rule: rule.spec.credential is None)
        names = tuple(rule.name for rule in deciding)
        credentials = sorted({rule.spec.credential for rule in deciding if rule.spec.credential})
        if len(credentials) > 1:
            reason = f"the matching rules name different credentials: {', '.join(credentials)}"
            return Verdict("deny", reason, names, severity="high", next="Narrow the rules so that one matches.")
        first = deciding[0]
        reason = "needs approval under" if first.action == "ask" else "allowed by"
        return Verdict(first.action, f"{reason} rule '{first.name}'", names, first.spec.credential)


def denied_by(rules: Sequence[Rule]) -> Verdict:
    """The refusal made by some deny rules, at the gravest of their severities."""
    ordered = sorted(rules, key=lambda rule: (_SEVERITY_ORDER[rule.spec.severity], rule.name))
    first = ordered[0]
    return Verdict(
        "deny",
        f"denied by rule '{first.name}'",
        tuple(dict.fromkeys(rule.name for rule in ordered)),
        severity=first.spec.severity or "high",
        next="A deny cannot be approved; only changing that rule lifts it.",
    )


def _no_upgrade(rules: tuple[str, ...]) -> Verdict:
    advice = "Add `websocket: true` to a rule that matches the request."
    return Verdict("deny", "no matching rule allows a WebSocket", rules, severity="high", next=advice)


def _methods(request: Request) -> list[str]:
    methods = [request.method]
    for name, value in request.headers:
        if name[:1] in b"xX" and name.lower().replace(b"_", b"-") in _METHOD_OVERRIDES:
            method = value.decode("latin-1").upper()
            if method not in methods:
                methods.append(method)
    return methods


def _header_readings(request: Request) -> list[dict[str, list[str]]]:
    headers = {"host": [request.authority]}
    if request.upgrade is not None:
        headers["upgrade"] = [request.upgrade]
    for name, value in request.headers:
        headers.setdefault(name.decode().lower(), []).append(value.decode(errors="replace"))
    if not any("_" in name for name in headers):
        return [headers]
    dashed: dict[str, list[str]] = {}  # CGI, and what descends from it, cannot tell '_' from '-'
    for key, values in headers.items():
        dashed.setdefault(key.replace("_", "-"), []).extend(values)
    return [headers, headers | dashed]
