"""Whose budget a crossing draws on, and whether an amount fits in it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gatekeeper.core.text import clipped, dollars, span
from gatekeeper.policy import schema
from gatekeeper.policy.budgets import BudgetQuota, Window
from gatekeeper.policy.model import Identity, Refused, Verdict

FLAG = "--max-spend"  # the name of its budget, which no rule in a file can have
OF_TRAFFIC = ("requests", "bytes")
OF_MODELS = ("tokens", "usd")
_SLOTS = 64
_ENDLESS_SLOT_SECONDS = 3600


class Account(NamedTuple):
    """One measure of one budget, for one owner. The first three fields name it in the database."""

    owner: str
    budget: str
    measure: str
    quota: BudgetQuota
    rule: str | None = None
    is_observed: bool = False

    @property
    def title(self) -> str:
        if self.rule is None:
            return f"the run's {FLAG}"
        kind, _, owner = self.owner.partition(":")
        whose = "" if kind == "sandbox" else f" for {kind} {clipped(owner, 100)}"
        return f"the budget of {'rule' if self.budget == self.rule else 'preset'} '{self.budget}'{whose}"

    def refusal(self, reason: str, advice: str, retry_after: float | None = None) -> Verdict:
        rules = () if self.rule is None else (self.rule,)
        return Verdict("deny", reason, rules, severity="high", next=advice, retry_after=retry_after)


class Entry(NamedTuple):
    """An amount that was spent by some time, or is reserved for a call that is still open."""

    time: float
    amount: int
    is_open: bool = False


def owner_of_sandbox(sandbox: str) -> str:
    return f"sandbox:{sandbox}"


def amount_text(measure: str, amount: int) -> str:
    return dollars(amount) if measure == "usd" else f"{amount} {measure}"


def limit_text(measure: str, quota: BudgetQuota) -> str:
    return amount_text(measure, quota.amount) + ("" if quota.seconds == math.inf else f" in {span(quota.seconds)}")


def accounts_of(rule: schema.Rule, sandbox: Identity, measures: Iterable[str], *, is_observed: bool) -> list[Account]:
    """Raises Refused if the budget is shared by a label that the sandbox lacks."""
    if (budget := rule.budget) is None:
        return []
    kind, _, label = budget.per.partition(":")
    if kind == "label" and label not in sandbox.labels:
        reason = f"the budget of rule '{rule.name}' is shared by the label '{label}', which the sandbox lacks"
        raise Refused(
            Verdict("deny", reason, (rule.name,), severity="high", next="Start the sandbox with that --label.")
        )
    owner = {"sandbox": sandbox.id, "principal": sandbox.principal, "label": f"{label}={sandbox.labels.get(label)}"}[
        kind
    ]
    return [
        Account(f"{kind}:{owner}", name_of(rule, measure), measure, quota, rule.name, is_observed)
        for measure in measures
        if (quota := quota_of(budget, measure))
    ]


def name_of(rule: schema.Rule, measure: str) -> str:
    """A preset's rules have one budget of tokens and money between them, since several lead to the same models."""
    return (measure in OF_MODELS and rule.budget and rule.budget.preset) or rule.name


def quota_of(budget: schema.Budget | None, measure: str) -> BudgetQuota | None:
    written = getattr(budget, measure, None)
    return None if written is None else BudgetQuota.of(written, 1_000_000 if measure == "usd" else 1)


def account_of_flag(sandbox: str, max_spend: str) -> Account:
    return Account(owner_of_sandbox(sandbox), FLAG, "usd", BudgetQuota.of(max_spend, 1_000_000))


def slot_of(seconds: float, now: float) -> float:
    """The time under which spending is noted. It is rounded up, so that an account has few entries."""
    length = _ENDLESS_SLOT_SECONDS if seconds == math.inf else seconds / _SLOTS
    return math.ceil(now / length) * length


def overrun(account: Account, entries: Sequence[Entry], amount: int, now: float) -> Verdict | None:
    """The refusal of an amount that does not fit beside what is spent."""
    most, seconds = account.quota
    window = Window(account.quota, sorted((time + seconds, spent) for time, spent, is_open in entries if not is_open))
    if not (wait := window.wait_for(amount, now)):
        return None
    reason = f"past {account.title}: {limit_text(account.measure, account.quota)}"
    if account.measure in OF_MODELS:
        spent = sum(each for _, each in window.spent)
        reason += f", with {amount_text(account.measure, spent)} spent"
        reason += f", and this call needs {amount_text(account.measure, amount)}" if spent < most else ""
    cure = f"start a run with a higher {FLAG}" if account.rule is None else "raise the `budget`"
    if wait < math.inf:
        return account.refusal(reason, f"Wait {_roughly(wait)} for it to refill, or {cure}.", wait)
    return account.refusal(reason, f"Do not retry. To go on, {cure}.", wait)


def is_crowded(account: Account, entries: Sequence[Entry], amount: int, now: float) -> bool:
    """Whether an amount must wait for open calls to give back what they have reserved."""
    counted = (spent for time, spent, is_open in entries if is_open or time + account.quota.seconds > now)
    return bool(amount) and sum(counted) + amount > account.quota.amount


def _roughly(seconds: float) -> str:
    unit = 3600 if seconds > 7200 else 60 if seconds > 120 else 1
    return span(math.ceil(seconds / unit) * unit)
