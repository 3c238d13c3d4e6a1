"""Prices, reservations, estimates and the bound on the overshoot."""

import math
import random
import subprocess
import sys
from datetime import UTC, datetime

import genai_prices
import pytest

from gatekeeper.policy import rule_values
from gatekeeper.policy.budgets import BudgetQuota
from gatekeeper.policy.schema import Price
from gatekeeper.policy.spending import accounts, prices
from gatekeeper.policy.spending.accounts import Account, Entry
from gatekeeper.policy.spending.costs import Pricing
from gatekeeper.policy.spending.estimates import CallEnding, CallSize
from gatekeeper.policy.spending.usage import Report, Usage

NOW = datetime(2027, 1, 1, tzinfo=UTC)
OWN = {"m*": Price("1", "10"), "mine": Price("2", "20", "0.2"), "claude-opus-*": Price("0", "0")}
PRICING = Pricing("gateway.test", OWN, NOW.timestamp())


@pytest.mark.parametrize("maker", ["anthropic", "openai", "google"])
def test_costs_are_the_librarys_and_within_the_reservation(maker):
    chosen = random.Random(maker)
    [provider] = (each for each in prices.load() if each.id == maker)
    compared = 0
    for model in provider.models:
        for tier in (None, "fast", "priority", "flex"):
            read, written, fresh, made = (chosen.randrange(150_000) for _ in range(4))
            usage = Usage(read + written + fresh, made, read, written, written // 2, searches=2)
            if rates := prices.Price(model.id, 0, listed=model).rates(usage.input, tier, NOW.timestamp()):
                theirs = genai_prices.Usage(
                    input_tokens=usage.input,
                    output_tokens=made,
                    cache_read_tokens=read,
                    cache_write_tokens=written,
                    cache_write_1h_tokens=written // 2,
                    web_searches=2,
                )
                context = tier and {"speed": tier, "service_tier": tier}
                found = model.calc_price(theirs, provider, genai_request_timestamp=NOW, price_context=context)
                assert rates.cost(usage) == math.ceil(found.total_price * 10**6), model.id
                assert rates.cost(usage) - 2 * rates.searches <= rates.most(usage)
                compared += 1
    assert compared > 40


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("mine", "mine"),
        ("MINE", "mine"),
        ("mine-2", "m*"),
        ("claude-opus-4-6", "claude-opus-*"),
        ("claude-sonnet-4-5-20250929", "claude-sonnet-4-5"),
        ("text-embedding-3-small", "text-embedding-3-small"),
        ("unheard-of", None),
    ],
)
def test_which_price_a_model_has(model, name):
    price = prices.price_of(model, "gateway.test", OWN)
    assert (price and price.name) == name


@pytest.mark.parametrize(
    ("models", "missing"), [(("mine",), None), (("mine", "x"), "x"), (("whisper-1",), "whisper-1"), ((), "")]
)
def test_unpriced(models, missing):
    assert PRICING.unpriced(CallSize(models)) == missing


def test_no_process_imports_the_prices_as_it_starts():
    modules = "gatekeeper.cli.run, gatekeeper.cli.rules, " + ", ".join(
        f"gatekeeper.daemon.{role}.__main__" for role in ("control", "proxy", "broker")
    )
    code = f"import sys, {modules}; print([name for name in ('genai_prices', 'pydantic') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


SIZE = CallSize(("m",), text_bytes=4000, output=20_000)
BEGUN = Report(Usage(900, 1))


@pytest.mark.parametrize(
    ("ending", "usage"),
    [
        (CallEnding("reported", Report(Usage(900, 7))), Usage(900, 7)),
        (CallEnding("stopped", BEGUN, seconds=3, shown=40), Usage(900, 2540)),
        (CallEnding("stopped", seconds=3), Usage(5000, 2500)),
        (CallEnding("stopped", seconds=300), Usage(5000, 20_000)),
        (CallEnding("unknown", BEGUN), Usage(900, 20_000)),
        (CallEnding("unknown"), Usage(5000, 20_000)),
    ],
)
def test_what_each_ending_is_charged(ending, usage):
    [used] = PRICING.used(SIZE, ending, may_estimate=True)
    assert (used.usage, used.usd) == (usage, usage.input + 10 * usage.output)
    assert used.usd <= PRICING.most(SIZE).usd == 205_000


def test_a_reply_cannot_name_its_way_out_of_a_price():
    def cost(asked, named):
        ending = CallEnding("reported", Report(Usage(0, 1000), named))
        return PRICING.used(CallSize(asked), ending, may_estimate=True)[0].usd

    assert cost(("mine",), "claude-opus-4-6") == 20_000
    assert cost(("m", "mine"), "unheard-of") == 20_000
    assert cost(("m", "mine"), "m") == 10_000
    assert cost((), "unheard-of") is None


def test_what_else_is_reserved():
    assert PRICING.most(CallSize(("m",), more_input=None, output=0)).tokens == 1_000_000
    assert PRICING.most(CallSize(("m", "mine"), output=100)).usd == 2000 + 4000
    assert PRICING.least(SIZE) == (1000, 1000)
    assert PRICING.least(CallSize(("m",), output=100, choices=3)) == (1300, 4000)
    usual, fast = (PRICING.most(CallSize(("gpt-5.5",), tier=tier)).usd for tier in (None, "priority"))
    assert usual == PRICING.most(CallSize(("gpt-5.5",), tier="flex")).usd < fast


@pytest.mark.parametrize("seed", range(30))
def test_a_budget_is_passed_by_at_most_one_call(seed):
    chosen, account = random.Random(seed), Account("o", "b", "usd", BudgetQuota(1000))
    spent, reserved, dearest = [], [], 0
    for _ in range(600):
        if reserved and chosen.random() < 0.3:
            spent.append(chosen.randint(0, reserved.pop(chosen.randrange(len(reserved)))))
            dearest = max(dearest, spent[-1])
        entries = [Entry(0, each) for each in spent] + [Entry(0, each, True) for each in reserved]
        if not (accounts.overrun(account, entries, 1, 0) or accounts.is_crowded(account, entries, 1, 0)):
            reserved.append(chosen.choice([5, 50, 300, 3000]))
    assert not reserved
    assert 1000 <= sum(spent) < 1000 + dearest


def test_spending_lapses_and_the_refusal_says_when():
    account, entries = Account("principal:ann", "r", "usd", BudgetQuota(2_000_000, 86400), "r"), [Entry(0, 1_990_000)]
    verdict = accounts.overrun(account, entries, 20_000, 3600)
    assert verdict.reason == (
        "past the budget of rule 'r' for principal ann: $2.00 in 1d, with $1.99 spent, and this call needs $0.02"
    )
    assert (verdict.retry_after, verdict.next) == (82800, "Wait 23h for it to refill, or raise the `budget`.")
    assert accounts.overrun(account, entries, 10_000, 3600) is accounts.overrun(account, entries, 20_000, 86400) is None


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        *[(text, "20/86400s") for text in ("20/d", "$20/day", "20.00 per day", "USD 20 / 24h", "20 dollars/1d")],
        *[
            (".5", "0.5"),
            ("0.50", "0.5"),
            ("0", "0"),
            ("1,000", "1000"),
            ("$1,200.50", "1200.5"),
            ("2k/w", "2000/604800s"),
        ],
    ],
)
def test_money_as_people_write_it(text, canonical):
    assert rule_values.money_quota(text) == canonical


@pytest.mark.parametrize(
    "text", ["", "-1", "1,50", "€5", "5 cents", "1e3", "nan", "5m", "0.0000001", "5/month", "1000M"]
)
def test_what_is_not_money(text):
    with pytest.raises(ValueError, match="is not a budget such as 20/d"):
        rule_values.money_quota(text)


@pytest.mark.parametrize("text", ["200/m", "$200 per m"])
def test_a_months_money_is_not_given_for_each_minute(text):
    with pytest.raises(ValueError, match="a minute or a month"):
        rule_values.money_quota(text)
    assert rule_values.money_quota("200/min") == "200/60s"


def test_a_cheaper_tier_counts_only_if_the_reply_confirms_it():
    def cost(asked, reported):
        ending = CallEnding("reported", Report(Usage(1000, 1000), tier=reported))
        return PRICING.used(CallSize(("gpt-5.5",), tier=asked), ending, may_estimate=True)[0].usd

    assert cost("flex", "flex") < cost("flex", None) == cost("priority", "default") < cost("priority", None)
