"""An imagined crossing, taken through the policy in the order that the proxy and the dialer follow."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Literal, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from gatekeeper.daemon.proxy import dns
from gatekeeper.policy import form_overrides
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.content import Content
from gatekeeper.policy.host_rules import ONLY_POSTGRES, HostRules
from gatekeeper.policy.inspectors import Unreadable
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Identity, Refused, Request, Verdict, refusal
from gatekeeper.policy.names import INTERNAL_NAME, LOCALHOST, is_address, split_authority
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.spending.checks import size_of, unpriced
from gatekeeper.policy.spending.costs import Pricing
from gatekeeper.tools.rules.package_terms import after_package_check

Lane = Literal["dns", "tunnelled", "terminated", "http", "tcp", "postgres"]


class Probe(NamedTuple):
    """An imagined crossing.

    With no port it is a look-up. With no request it is a connection, which speaks TLS or else anything but HTTP,
    unless it has a `login` to PostgreSQL.

    `address` is what the name resolves to. `then` is the time that conditions see, if it is not `now`.
    `disagreement` is the refusal of a request whose head names another host or protocol, if the proxy gets to see it.
    `age` is its package's. `may_be_redirected`: a registry may have sent the client there.
    """

    sandbox: Identity
    now: float
    host: str
    port: int | None = None
    request: Request | None = None
    body: bytes = b""
    tls: bool = False
    address: str | None = None
    then: float | None = None
    disagreement: Verdict | None = None
    age: float | None = None
    may_be_redirected: bool = False
    login: Login | None = None

    @property
    def moment(self) -> float:
        return self.now if self.then is None else self.then


class Outcome(NamedTuple):
    """The verdict on a probe, and the lane that it would take."""

    verdict: Verdict
    lane: Lane
    host_rules: HostRules | None = None


class Simulator:
    """Gives the outcomes of probes. It keeps each sandbox's policy, which costs more to build than a verdict."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._policies = LRUCache[tuple[object, ...], SandboxPolicy](256)
        self._now = 0.0

    def policy_for(self, probe: Probe) -> SandboxPolicy:
        who, self._now = probe.sandbox, probe.now
        # A SandboxPolicy forgets expired rules only as its clock advances, and probes come in any order.
        labels = sorted(who.labels.items())
        key = (
            who.id,
            who.user,
            who.sudo_user,
            who.principal,
            who.pod,
            who.marks,
            *labels,
            self.policy.next_lapse(probe.now),
        )
        if key not in self._policies:
            self._policies[key] = SandboxPolicy(self.policy, who, lambda: self._now)
        return self._policies[key]

    def outcome(self, probe: Probe) -> Outcome:
        sandbox_policy = self.policy_for(probe)
        looked_up = _look_up(sandbox_policy, probe.host)
        if probe.port is None:
            return Outcome(looked_up, "dns")
        host_rules = sandbox_policy.for_host(probe.host, probe.port)
        if looked_up.decision == "deny" and not is_address(probe.host):
            return Outcome(looked_up, "dns", host_rules)
        lane = _lane(host_rules, probe)
        verdict = self._verdict(host_rules, lane, probe)
        if verdict.decision != "deny":
            verdict = _refused_address(sandbox_policy, host_rules, verdict, probe.address) or verdict
        return Outcome(verdict, lane, host_rules)

    def _verdict(self, host_rules: HostRules, lane: Lane, probe: Probe) -> Verdict:
        if host_rules.host == INTERNAL_NAME:
            is_plain = lane == "http"
            return Verdict("allow", "gatekeeper answers it") if is_plain else refusal("it speaks only plain HTTP")
        if host_rules.barred and lane != "http":
            return host_rules.barred
        if lane == "postgres":
            return ONLY_POSTGRES if probe.login is None else host_rules.judge_login(probe.login, probe.moment)
        if lane == "tcp" and not host_rules.is_raw(probe.moment):
            return refusal("the rules for this host and port take only HTTP and TLS", "Add a rule with protocol: tcp.")
        if probe.request is None and lane == "terminated" and not host_rules.needs_requests:
            # No rule tells one request from another, so any stands for all that the connection carries.
            anything = Request("GET", "https", host_rules.host, host_rules.port, "/", [])
            return host_rules.judge_request(Content(anything, b""), probe.moment)
        if probe.request is None or lane in ("tcp", "tunnelled"):
            return host_rules.judge_connection(probe.moment)
        if probe.disagreement is not None:
            return probe.disagreement
        content = Content(probe.request, probe.body)
        verdict = host_rules.judge_request(content, probe.moment)
        if verdict.decision != "deny" and form_overrides.may_override(host_rules, probe.request):
            try:
                form_overrides.check_kept(host_rules, content, verdict, probe.body, probe.moment)
            except Refused as refused:
                return refused.verdict
        verdict = self._priced(host_rules, verdict, content, probe.moment)
        if verdict.decision == "deny":
            return verdict
        return after_package_check(verdict, content, probe.moment, probe.age, may_be_redirected=probe.may_be_redirected)

    def _priced(self, host_rules: HostRules, verdict: Verdict, content: Content, now: float) -> Verdict:
        """The verdict once control has looked for the model's price. Nothing that is spent is counted here."""
        drawn_on = host_rules.accounts(verdict.budgets, ("usd",)) if verdict.decision != "deny" else []
        with suppress(Unreadable):  # under a budget that is only observed
            if drawn_on and (call := content.model_call()) and not call.is_free:
                pricing, size = Pricing(host_rules.host, self.policy.config.prices, now), size_of(call)
                binding = [account for account in drawn_on if verdict.credential or not account.is_observed]
                waived = verdict.waived or unpriced(drawn_on, pricing, size)
                return unpriced(binding, pricing, size) or replace(verdict, waived=waived)
        return verdict


def _look_up(sandbox_policy: SandboxPolicy, name: str) -> Verdict:
    if name == INTERNAL_NAME or name.rpartition(".")[2] == LOCALHOST:
        return Verdict("allow", "gatekeeper answers it")
    if dns.is_reverse(name):
        return refusal("reverse look-ups are not answered", severity="low")
    try:
        sandbox_policy.price_name(name)
    except Refused as refused:
        return dns.graded(refused.verdict, name, sandbox_policy)
    return Verdict("allow", "the name resolves")


def _lane(host_rules: HostRules, probe: Probe) -> Lane:
    if not host_rules.barred and host_rules.is_raw(probe.moment):
        return "tcp"
    if probe.login is not None or host_rules.is_postgres:
        return "postgres"
    if probe.request is not None and probe.request.scheme == "http":
        return "http"
    if probe.request is None and not probe.tls:
        return "tcp"
    return "tunnelled" if host_rules.is_passed_through(probe.moment) else "terminated"


def _refused_address(
    sandbox_policy: SandboxPolicy, host_rules: HostRules, verdict: Verdict, address: str | None
) -> Verdict | None:
    rules, port = host_rules.deciding(verdict), host_rules.port
    address = host_rules.host if is_address(host_rules.host) else address
    if fixed := {rule.spec.connect_to for rule in rules if rule.spec.connect_to}:
        if len(fixed) > 1:
            return Verdict("deny", "the matching rules give different `connect_to`", verdict.rules)
        host, fixed_port = split_authority(fixed.pop())
        address, port = "127.0.0.1" if host == LOCALHOST else host, fixed_port or port
    if not address:
        return None
    refused = sandbox_policy.vet_address(ip_address(address), port, rules, is_own=False, host=host_rules.host)
    return refused and replace(refused, rules=refused.rules or verdict.rules)
