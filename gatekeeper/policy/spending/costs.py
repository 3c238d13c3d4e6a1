"""What one call may cost, and what it did."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gatekeeper.policy import schema
from gatekeeper.policy.spending.estimates import USUAL_WINDOW, CallEnding, CallSize, estimated
from gatekeeper.policy.spending.prices import Price, Rates, price_of
from gatekeeper.policy.spending.usage import Usage


class Cost(NamedTuple):
    """An amount in each measure that calls to models have."""

    tokens: int
    usd: int


class Used(NamedTuple):
    """What one model used for a call. `priced_as` and `usd` are None if it has no price."""

    model: str
    usage: Usage
    priced_as: str | None
    usd: int | None


class Pricing:
    """The prices on one host at one moment."""

    def __init__(self, host: str, own: Mapping[str, schema.Price], now: float) -> None:
        self._host = host
        self._own = own
        self._now = now

    def unpriced(self, size: CallSize) -> str | None:
        """A model of the call that has no price. It is empty if the call names none."""
        return next((model for model in size.models or ("",) if not self._rates(model, 0, None)), None)

    def most(self, size: CallSize) -> Cost:
        """What is reserved for a call: each model that it names may do all of the work."""
        tokens = usd = 0
        for model in size.models or ("",):
            usage = size.most(self._window(model))
            tokens += usage.tokens
            usd += max(rates.most(usage) if rates else 0 for rates in self._either_tier(model, usage, size))
        return Cost(tokens, usd)

    def least(self, size: CallSize) -> Cost:
        """What must be left of a budget for a call to start. Several choices would multiply the overshoot."""
        if size.choices > 1:
            return self.most(size)
        usage = size.likely_input()
        rates = self._rates(next(iter(size.models), ""), usage.input, size.tier)
        return Cost(usage.tokens, rates.cost(usage) if rates else 0)

    def used(self, size: CallSize, ending: CallEnding, *, may_estimate: bool) -> list[Used]:
        report = ending.report
        if ending.how == "free" or (report is None and not may_estimate):
            return []
        asked = next(iter(size.models), "")
        named = (report and report.model) or asked
        tiers = {report.tier} if report and report.tier else {None, size.tier}  # a gateway may ignore a cheaper one
        usage = report.usage if report else Usage()
        if ending.how != "reported" and may_estimate:
            usage = estimated(size, self._window(asked), ending)
        parts = [(named, usage), *(report.others if report else ())]
        return [self._used(model, usage, size, tiers) for model, usage in parts if usage != Usage()]

    def _used(self, model: str, usage: Usage, size: CallSize, tiers: Collection[str | None]) -> Used:
        """A reply may name a model otherwise than its request, as with a date or behind a gateway's alias."""
        candidates = [model]
        if not self._rates(model, 0, None):
            candidates = list(size.models)
        elif len(size.models) == 1 and (asked := self._price(size.models[0])) and asked.own:
            candidates = [size.models[0]]
        costs = [
            (rates.cost(usage), price.name)
            for price in map(self._price, candidates)
            for tier in tiers
            if price and (rates := price.rates(usage.input, tier, self._now))
        ]
        usd, name = max(costs, default=(None, None))
        return Used(model, usage, name, usd)

    def _either_tier(self, model: str, usage: Usage, size: CallSize) -> list[Rates | None]:
        return [self._rates(model, usage.input, tier) for tier in {None, size.tier}]

    def _price(self, model: str) -> Price | None:
        return price_of(model, self._host, self._own) if model else None

    def _rates(self, model: str, input_tokens: int, tier: str | None) -> Rates | None:
        price = self._price(model)
        return price and price.rates(input_tokens, tier, self._now)

    def _window(self, model: str) -> int:
        price = self._price(model)
        return price.window if price else USUAL_WINDOW
