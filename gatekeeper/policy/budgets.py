"""Budgets over sliding windows, and a token bucket. The caller supplies the time."""

import math
from collections import deque
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple

from gatekeeper.core.text import span
from gatekeeper.policy import schema

type Measure = Literal["requests", "bytes"]

_SLOTS = 64


class BudgetQuota(NamedTuple):
    """An amount for each interval. Without an interval, it is for the sandbox's whole life."""

    amount: int
    seconds: float = math.inf

    @staticmethod
    def of(canonical: str, scale: int = 1) -> "BudgetQuota":
        """`scale` makes a fractional amount whole."""
        amount, _, seconds = canonical.partition("/")
        return BudgetQuota(int(Decimal(amount) * scale), float(seconds.removesuffix("s") or math.inf))


class Window:
    """Counts spending, so that no stretch of the quota's length holds more than its amount.

    Spending lapses up to a slot late.
    """

    def __init__(self, quota: BudgetQuota, spent: Iterable[tuple[float, int]] = ()) -> None:
        self.quota = quota
        self.spent = deque(spent)  # when each amount lapses
        self._total = sum(amount for _, amount in self.spent)

    def under(self, quota: BudgetQuota, now: float) -> "Window":
        """This window under another quota. What was spent stays spent, for at most that quota's interval."""
        latest = now + quota.seconds + quota.seconds / _SLOTS
        return Window(quota, ((min(lapses, latest), amount) for lapses, amount in self.spent))

    def wait_for(self, amount: int, now: float) -> float:
        """How long until this much fits: 0 if it does, and infinity if it never will."""
        while self.spent and self.spent[0][0] <= now:
            self._total -= self.spent.popleft()[1]
        excess = self._total + amount - self.quota.amount
        if excess <= 0 or not amount:
            return 0
        for lapses, freed in self.spent:
            if (excess := excess - freed) <= 0:
                return lapses - now
        return math.inf

    def spend(self, amount: int, now: float) -> None:
        lapses = now + self.quota.seconds
        self._total += amount
        if self.spent and self.spent[-1][0] >= lapses:
            self.spent[-1] = self.spent[-1][0], self.spent[-1][1] + amount
        else:
            self.spent.append((lapses + self.quota.seconds / _SLOTS, amount))


class Overrun(NamedTuple):
    """A budget that a request would exceed, and how long until it would fit."""

    rule: str
    reason: str
    wait: float


class Budgets:
    """What one sandbox has spent under each rule's budget."""

    def __init__(self) -> None:
        self.windows: dict[tuple[str, Measure], Window] = {}
        self.earlier: dict[tuple[str, str], list[tuple[float, int]]] = {}  # spent under another process

    def overrun(self, rules: Iterable[schema.Rule], requests: int, size: int, now: float) -> Overrun | None:
        """Of the budgets that this much would exceed, the one that takes longest to clear."""
        found = []
        for rule, measure, window, amount in self._charges(rules, requests, size, now):
            if wait := window.wait_for(amount, now):
                most, seconds = window.quota
                interval = "" if seconds == math.inf else f" in {span(seconds)}"
                found.append(Overrun(rule, f"past the budget of rule '{rule}': {most} {measure}{interval}", wait))
        return max(found, key=lambda overrun: overrun.wait, default=None)

    def spend(self, rules: Iterable[schema.Rule], requests: int, size: int, now: float) -> None:
        for _, _, window, amount in self._charges(rules, requests, size, now):
            window.spend(amount, now)

    def _charges(
        self, rules: Iterable[schema.Rule], requests: int, size: int, now: float
    ) -> list[tuple[str, Measure, Window, int]]:
        charges = []
        amounts: dict[Measure, int] = {"requests": requests, "bytes": size}
        for rule in rules:
            for measure, amount in amounts.items():
                if amount and (written := getattr(rule.budget, measure, None)):
                    charges.append((rule.name, measure, self._window((rule.name, measure), written, now), amount))
        return charges

    def _window(self, key: tuple[str, Measure], written: str, now: float) -> Window:
        quota, window = BudgetQuota.of(written), self.windows.get(key)
        if window is None or window.quota != quota:  # a reload may have changed it
            self.windows[key] = (window or Window(quota, self.earlier.get(key, ()))).under(quota, now)
        return self.windows[key]


class Bucket:
    """A token bucket."""

    def __init__(self, capacity: float, per_second: float, now: float) -> None:
        self._capacity = capacity
        self._per_second = per_second
        self._level = capacity
        self._time = now

    def resize(self, capacity: float, per_second: float) -> None:
        """Change the capacity and rate. What has been spent stays spent."""
        self._level += capacity - self._capacity
        self._capacity, self._per_second = capacity, per_second

    def take(self, amount: float, now: float) -> bool:
        """Take the whole amount, or nothing."""
        if now > self._time:
            self._level = min(self._capacity, self._level + (now - self._time) * self._per_second)
            self._time = now
        if amount > self._level:
            return False
        self._level -= amount
        return True
