"""Budgets and expiry, by a clock that the test turns."""

import math

from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.policy.budgets import BudgetQuota, Window
from tests.policy.judging import NOON, on_request, on_tunnel, policy_of


@given(st.lists(st.tuples(st.floats(0, 30), st.integers(1, 12)), max_size=60))
def test_no_interval_holds_more_than_the_quota_and_waiting_helps(steps):
    window, now, passed = Window(BudgetQuota(10, 60)), 0.0, []
    for pause, amount in steps:
        now += pause
        wait = window.wait_for(amount, now)
        assert (wait == math.inf) == (amount > 10)
        if 0 < wait < math.inf:
            assert sum(size for time, size in passed if time > now - 61) + amount > 10
            now += wait + 1e-9
            assert window.wait_for(amount, now) == 0
        if wait < math.inf:
            window.spend(amount, now)
            passed.append((now, amount))
            assert sum(size for time, size in passed if time > now - 60) <= 10


def test_every_matching_budget_counts():
    policy = policy_of(
        "name: all, hosts: a.test, budget: {bytes: 1M}",
        "name: asks, hosts: a.test, methods: POST, action: ask, budget: {requests: 5/m}",
    )
    assert [on_request(policy, method).budgets for method in ("GET", "POST")] == [("all",), ("all", "asks")]


def test_a_rule_that_expires_takes_its_lane_and_its_name_with_it():
    now = [NOON]
    policy = policy_of(
        "name: all, hosts: a.test, expires: 2027-01-16",
        "name: freeze, hosts: a.test, methods: POST, action: deny, expires: 2027-01-15T13:00:00+00:00",
        clock=lambda: now[0],
    )
    assert (on_request(policy, "POST").rule, on_tunnel(policy).decision) == ("freeze", "deny")
    now[0] += 3600
    assert (on_request(policy, "POST").rule, on_tunnel(policy).decision) == ("all", "allow")
    now[0] = NOON + 36 * 3600 - 2
    assert on_tunnel(policy).decision == "allow"
    now[0] += 2
    assert (on_tunnel(policy).decision, policy.is_listed("a.test")) == ("deny", False)
