"""Whether a crossing that is under way may go on, now that the policy has changed or time has passed."""

from ipaddress import ip_address

from gatekeeper.policy.content import Content
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Verdict, refusal
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.policy.sandbox_policy import SandboxPolicy


def objection(
    policy: SandboxPolicy,
    before: HostRules,
    verdict: Verdict,
    content: Content | None,
    address: str | None,
    now: float,
    cause: str,
    login: Login | None = None,
) -> Verdict | None:
    """Why a crossing must end now, if it must.

    `verdict` is what `before` said; `content` is None for a tunnel, and for a connection to PostgreSQL, which has a
    `login`. `cause` says what has changed.
    """
    host_rules = policy.for_host(before.host, before.port)
    try:
        if content is not None:
            new = host_rules.judge_request(content.afresh(), now)
        else:
            new = host_rules.judge_connection(now) if login is None else host_rules.judge_login(login, now)
    except BodyNeeded:
        return _changed(cause, "a rule now needs its body")
    if new.decision == "deny":
        return new
    if new.decision == "ask" and (verdict.decision, verdict.rules) != ("ask", new.rules):
        return _changed(cause, "it now needs an approval")
    if content is None and before.is_raw(now) and not host_rules.is_raw(now):
        return _changed(cause, "raw TCP is no longer allowed there")
    if content and host_rules.judges_messages(content.request) and not before.judges_messages(content.request):
        return _changed(cause, "a rule now needs its messages")
    if verdict.credential not in (None, new.credential) or not set(new.budgets) <= set(verdict.budgets):
        return _changed(cause, "its credential or budget is another")
    if not set(new.marks) <= {*verdict.marks, *policy.sandbox.marks}:
        return _changed(cause, "it would now mark the sandbox")
    rules = host_rules.deciding(new)
    if _destinations(rules) != _destinations(before.deciding(verdict)):
        return _changed(cause, "its host leads elsewhere")
    if not address:
        return None
    return policy.vet_address(ip_address(address), host_rules.port, rules, is_own=False, host=host_rules.host)


def _destinations(rules: list[Rule]) -> set[str]:
    return {rule.spec.connect_to for rule in rules if rule.spec.connect_to is not None}


def _changed(cause: str, how: str) -> Verdict:
    return refusal(f"{cause}, and {how}", "Connect again.", "low")
