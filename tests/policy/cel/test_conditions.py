"""Conditions: the mistakes that are caught at load, and their evaluation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gatekeeper.policy.cel.conditions import Condition, ConditionError, MissingLabel, checked


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('request.path.matches("(")', "missing )"),
        ('matches(request.path, r"(?=a)")', "not a regular expression"),
        ('false && graphql.fields.all(f, [f].exists(g, g.matches("*")))', "not a regular expression"),
        ('{"a": request.path.matches("[")}["a"]', "not a regular expression"),
        ('git.updates.all(u, u.rf == "x")', "no field 'rf'"),
        ('git.updates.exists(u, u["branch"] == "x")', "no field 'branch'"),
        ('git.updates[0].name == "x"', "no field 'name'"),
        ('git.updates.filter(u, u.old != "").all(v, v.neww == "")', "no field 'neww'"),
    ],
)
def test_it_is_refused(source, cause):
    with pytest.raises(ConditionError) as raised:
        checked(source)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    "source",
    [
        r'request.path.matches(r"^/\pL+\(")',
        'request.path == ".matches(\\"(\\")" && 1.5 > 1.0',
        '"(".matches(request.path)',
        'git.updates.all(u, u.ref != u.old && u["new"] != "")',
        'git.updates.all(u, [{"x": 1}].all(u, u.x == 1))',
        'git.updates.map(u, {"x": u.ref}).all(u, u.x == "")',
    ],
)
def test_its_neighbour_is_accepted(source):
    assert checked(source) == source


@pytest.mark.parametrize(
    ("source", "is_about_label"),
    [
        ('sandbox.labels.task == "a"', True),
        ('sandbox.labels["task"] == "a"', True),
        ('has(sandbox.labels.task) || request.json.other == "a"', False),
        ("sandbox.labels.team == request.json.team", False),
    ],
)
def test_a_missing_label_is_told_from_another_missing_key(source, is_about_label):
    with pytest.raises(ConditionError) as raised:
        Condition(source).holds({"sandbox.labels": {"team": "a"}, "request.json": {}})
    assert isinstance(raised.value, MissingLabel) == is_about_label


def test_threads_may_evaluate_one_condition_at_once_from_its_first_use():
    def outcomes(condition, own):
        together.wait()
        lists = ([f"k{number}" for number in range(length)] for length in range(10))
        return [condition.holds({"request.json": {"keys": keys, "own": own}}) for keys in lists]

    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            fresh = Condition('request.json["keys"].exists(key, key.matches("^k" + string(request.json.own) + "$"))')
            found = list(threads.map(outcomes, [fresh] * 8, range(8)))
            assert found == [[own < length for length in range(10)] for own in range(8)]
