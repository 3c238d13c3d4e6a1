"""The verdict on one connection or request, from the rules for its sandbox, host and port."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.policy.advice import Advice
from gatekeeper.policy.cel.conditions import ConditionError
from gatekeeper.policy.content import Content
from gatekeeper.policy.credentials.binding import Binding
from gatekeeper.policy.inspectors import Unreadable
from gatekeeper.policy.inspectors.kubernetes import SPDY
from gatekeeper.policy.inspectors.model.routes import carries_calls
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import DEFAULT_RULE, Identity, Refused, Request, Verdict, refusal
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.readings import method_readings
from gatekeeper.policy.rules.marking import Marker
from gatekeeper.policy.rules.matcher import RuleMatcher
from gatekeeper.policy.rules.rule import WEB_PORTS, Rule
from gatekeeper.policy.spending.accounts import OF_MODELS, Account, account_of_flag, accounts_of
from gatekeeper.policy.spending.checks import uncountable

_FEW_RULES = 16
ECHOING_METHODS = frozenset({"TRACE", "TRACK"})
ONLY_POSTGRES = refusal("the rules for this host and port take only PostgreSQL")


class HostRules:
    """The rules that apply to one sandbox, host and port.

    `barred` is a refusal that no request can escape; it is known before any byte is read.

    `catch_all` allows what no rule matches, where that is only observed; `unlisted` is then what would
    have barred the host.

    `needs_requests` says that a rule must see each request, which rules out any tunnel. `terminated` says that
    TLS is opened, at least while the `when` of every raw or passthrough rule is false. `is_postgres` says that
    the port takes logins to PostgreSQL, and nothing else.
    """

    def __init__(
        self,
        sandbox: Identity,
        host: str,
        port: int,
        rules: Sequence[Rule],
        barred: Verdict | None,
        binding: Binding,
        catch_all: Rule | None,
        unlisted: Verdict | None,
        advice: Advice,
        max_parsed_body: int,
        max_spend: str | None = None,
    ) -> None:
        self._max_parsed_body = max_parsed_body
        self._of_flag = [] if max_spend is None else [account_of_flag(sandbox.id, max_spend)]
        self._advice = advice
        self.sandbox = sandbox
        self.host = host
        self.port = port
        self.barred = barred
        self.binding = binding
        written = sorted(rules, key=lambda rule: rule.name)
        self.rules = [*written, catch_all] if catch_all else written
        self.is_postgres = any(rule.is_postgres for rule in rules)
        self.needs_requests = any(rule.terminates for rule in rules)
        self.raw = not self.needs_requests and any(rule.raw for rule in self.rules)
        self._passing = [] if self.needs_requests else [rule for rule in written if rule.passes_through]
        tunnelling = [rule for rule in self.rules if rule.raw or rule in self._passing]
        self.terminated = self.needs_requests or (
            any(rule.action != "deny" and rule not in tunnelling for rule in self.rules)
            and not any(rule.unconditional for rule in tunnelling)
        )
        # Where no rule needs requests, a client gets the HTTP/2 that it could have had from the server itself.
        self.prefers_http2 = not self.needs_requests or any(rule.spec.http2 for rule in rules)
        self._named = {rule.name: rule for rule in self.rules}
        self._timeouts = {rule.name: rule.spec.idle_timeout for rule in rules if rule.spec.idle_timeout}

        listed = ", ".join([rule.name for rule in written if rule.action != "deny" and not rule.parent][:8])
        cure = f"Widen one of the rules for this host ({listed}), or add another."
        reason = f"no rule for {join_authority(host, port)} matches"
        unmatched = unlisted or Verdict("deny", reason, (DEFAULT_RULE,), None, "high", cure)
        self.matcher = RuleMatcher(sandbox, host, port, written, unmatched)
        self.reads_headers = "request.headers" in self.matcher.reads
        self.reads_models = any(name.startswith("model.") for name in self.matcher.reads)
        self.is_quick = len(rules) <= _FEW_RULES and not any(rule.body_reads for rule in rules)  # to judge a short head
        self.reads_time = "now" in self.matcher.reads
        self.changes_with_time = self.reads_time or any(rule.lapses < math.inf for rule in rules)
        binding_rules = [rule for rule in self.rules if not (rule.observed and rule.action == "deny")]
        observes = catch_all is not None or len(binding_rules) < len(self.rules)
        self._lenient = RuleMatcher(sandbox, host, port, binding_rules, unmatched, lenient=True) if observes else None
        self._marker = Marker(sandbox, host, port, written) if any(rule.spec.marks for rule in written) else None

    def is_raw(self, now: float) -> bool:
        """Whether a raw TCP rule applies. If its condition fails, the host's other rules still need TLS or HTTP."""
        if not self.raw or all(rule.raw or rule.action == "deny" for rule in self.rules):
            return self.raw
        try:
            return any(rule.raw and rule.holds(self.matcher.facts(now)) for rule in self.rules)
        except ConditionError:
            return True  # and the verdict then denies

    def is_passed_through(self, now: float) -> bool:
        """Whether TLS is left unopened. If no passthrough rule's condition holds, the host's other rules open it."""
        if not self.terminated:
            return bool(self._passing)
        try:
            return any(rule.holds(self.matcher.facts(now)) for rule in self._passing)
        except ConditionError:
            return False  # and the verdict on each request then denies

    def judge_connection(self, now: float) -> Verdict:
        """The verdict on a tunnel."""
        if self.barred:
            return self.barred
        if self.is_postgres:
            return ONLY_POSTGRES
        if self.needs_requests:
            return refusal("the rules for this host need to see each request, so it cannot be tunnelled")
        is_raw = self.is_raw(now)
        if not (is_raw or self.is_passed_through(now)):
            return refusal("no rule with `tls: passthrough` applies to this host, so it cannot be tunnelled")
        verdict = self.matcher.connection(now)
        if verdict.decision == "deny" and self._lenient is not None:
            verdict = _waived(verdict, self._lenient.connection(now))
        verdict = self.unless_uncountable(verdict, None)
        if self._marker is not None:
            verdict = self._marker.of_connection(verdict, now)
        return verdict if is_raw or verdict.decision != "allow" else self._naming_passthrough(verdict)

    def judge_login(self, login: Login, now: float) -> Verdict:
        """The verdict on a login to PostgreSQL. Observing lifts no refusal, since none works without a credential."""
        if self.barred or not self.is_postgres:
            return self.barred or self.without_postgres()
        verdict = self.matcher.login(login, now)
        if verdict.rule == DEFAULT_RULE:
            roles = sorted({rule.spec.role for rule in self.rules if rule.spec.role})
            advice = verdict.next if login.user in roles else f"Connect as {' or '.join(roles[:8])}."
            return replace(verdict, reason=f"{verdict.reason} {login}", next=advice)
        verdict = self.unless_uncountable(verdict, None)
        if verdict.decision != "deny" and (refused := self.binding.refusal(verdict.credential or "")):
            return replace(refused, rules=verdict.rules)
        return verdict if self._marker is None else self._marker.of_login(verdict, login, now)

    def without_postgres(self) -> Verdict:
        """The refusal of a PostgreSQL client on a port that is open for something else."""
        reason = f"no rule for {join_authority(self.host, self.port)} takes PostgreSQL"
        return refusal(reason, "Give the rule `protocol: postgres` and a credential, or `protocol: tcp`.")

    def _naming_passthrough(self, verdict: Verdict) -> Verdict:
        """The verdict with a passthrough rule first, since the record names the first."""
        names = sorted(verdict.rules, key=lambda name: self._named[name] not in self._passing)
        return replace(verdict, reason=f"allowed by rule '{names[0]}'", rules=tuple(names))

    def judge_request(self, content: Content, now: float) -> Verdict:
        """The verdict on a request. Raises BodyNeeded, unless the content is whole."""
        request, content.most_unpacked = content.request, self._max_parsed_body
        if stray := self.binding.stray_placeholder(request):
            return stray
        if self.barred:
            return self.barred
        if self.is_postgres:
            return ONLY_POSTGRES
        if request.upgrade == SPDY and "kubernetes" not in self.matcher.head_parts:
            return refusal(f"an upgrade to {SPDY} cannot be judged", "Only rules that read `kubernetes` allow one.")
        verdict = self.matcher.request(content, now)
        if content.is_inspected and verdict.rule == DEFAULT_RULE and (advice := content.advice()):
            verdict = replace(verdict, next=advice)
        if verdict.decision == "deny" and self._lenient is not None:
            verdict = _waived(verdict, self._lenient.request(content, now))
        if self.binding.in_paths and verdict.decision != "deny" and (own := self.binding.own_key_in_path(request)):
            return own
        if self._marker is not None:
            verdict = self._marker.of_request(verdict, content, now)
        if verdict.budgets or self._of_flag:
            verdict = self.unless_uncountable(verdict, content)
        if verdict.credential is None:
            return verdict
        if request.scheme != "https":
            reason = f"credential '{verdict.credential}' is sent only over TLS"
            return Verdict("deny", reason, verdict.rules, severity="high", next="Use https.")
        if not ECHOING_METHODS.isdisjoint(method_readings(request)):
            reason = f"TRACE would echo credential '{verdict.credential}'"
            return Verdict("deny", reason, verdict.rules, severity="high")
        if refused := self.binding.refusal(verdict.credential):
            return Verdict("deny", refused.reason, verdict.rules, None, refused.severity, refused.next)
        return verdict

    def judges_messages(self, upgrade: Request) -> bool:
        """Whether each message on the WebSocket that a request opens needs a verdict, as a call to a model."""
        try:
            counts = self._of_flag or any(rule.counts_models for rule in self.rules)
            return bool(self.reads_models or counts) and carries_calls(upgrade)
        except Unreadable:
            return True

    def accounts(self, names: Sequence[str], measures: Sequence[str]) -> list[Account]:
        """What the named rules' budgets and --max-spend draw on, each once. Raises Refused."""
        found = [
            account
            for rule in self.named(names)
            for account in accounts_of(rule.spec, self.sandbox, measures, is_observed=rule.observed)
        ]
        found += self._of_flag if "usd" in measures else ()
        return list({account[:3]: account for account in found}.values())

    def unless_uncountable(self, verdict: Verdict, content: Content | None) -> Verdict:
        """The verdict, unless one of its budgets could not count the crossing. Raises BodyNeeded."""
        if verdict.decision == "deny":
            return verdict
        try:
            drawn_on = self.accounts(verdict.budgets, OF_MODELS)
        except Refused as refused:
            return refused.verdict
        binding = [account for account in drawn_on if verdict.credential or not account.is_observed]
        if refused_by := uncountable(binding, self.host, content):
            return refused_by
        observed = len(binding) < len(drawn_on) and uncountable(drawn_on, self.host, content)
        return replace(verdict, waived=verdict.waived or observed) if observed else verdict

    def refusal_unread(self, request: Request, reason: str) -> Verdict:
        """The refusal of a request that there is no time to judge, as severe as any rule could have made it."""
        if known := self.binding.stray_placeholder(request) or self.barred:
            return known
        is_critical = any(rule.spec.severity == "critical" for rule in self.rules)
        return refusal(reason, severity="critical" if is_critical else "high")

    def with_passthrough_advice(self, problem: str) -> str:
        """The words for a failure that comes of opening this host's TLS, followed by how to leave it unopened."""
        where = join_authority(self.host, None if self.port in WEB_PORTS else self.port)
        flag = f"--passthrough {where}"
        if needy := next((rule for rule in self.rules if rule.terminates), None):
            return (
                f"{problem}. `tls: passthrough` and {flag} leave TLS unopened, "
                f"but not while rule '{needy.name}' needs to see this host's requests"
            )
        cure = self._advice.either(flag, f"give the rule for {where} `tls: passthrough`")
        return f"{problem}. To leave this host's TLS unopened, {cure}"

    def deciding(self, verdict: Verdict) -> list[Rule]:
        return self.named(verdict.rules)

    def named(self, names: Sequence[str]) -> list[Rule]:
        return [self._named[name] for name in names if name in self._named]

    def idle_timeout(self, verdict: Verdict) -> float:
        """How long a server may say nothing: the longest that a deciding rule allows."""
        default = math.inf if self.is_postgres else limits.IDLE_SECONDS  # LISTEN and pools wait for days
        if not self._timeouts:
            return default
        return max(self._timeouts.get(name, default) for name in verdict.rules)


def _waived(refused: Verdict, otherwise: Verdict) -> Verdict:
    """What would have been refused never gets a credential."""
    return refused if otherwise.decision == "deny" else replace(otherwise, credential=None, waived=refused)
