"""The JSON reader against Python's own, and the parts of a body that a condition is given."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.core import limits
from gatekeeper.policy.cel.conditions import Condition
from gatekeeper.policy.inspectors import Unreadable, json_pieces, strict_json

AWKWARD = st.text(st.sampled_from('\\"[]{},:u0dD8c \ud83d\ude00\0é'), max_size=12)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | AWKWARD,
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\",[{a', max_size=4), inner),
)


def count(value):
    children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else max(len(children), 1) + sum(map(count, children))


@given(VALUES)
def test_it_reads_what_python_does_apart_from_half_a_pair(value):
    text = json.dumps(value)
    wanted = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(json.loads(text), ensure_ascii=False))
    assert json.dumps(strict_json.parse(text), ensure_ascii=False) == wanted


@given(VALUES, st.integers(1, 9), st.booleans())
def test_values_are_counted_exactly_however_the_text_is_cut_up(value, window, is_counted_first):
    text = json.dumps(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "_WINDOW_BYTES", window)
        patch.setattr(limits, "JSON_VALUES", count(value))
        read = (lambda data: list(json_pieces.cuts(data))) if is_counted_first else strict_json._parsed
        read(text.encode())
        patch.setattr(limits, "JSON_VALUES", count(value) - 1)
        with pytest.raises(Unreadable, match="more than"):
            read(text.encode())


def outcome(text):
    try:
        return json.dumps(strict_json.parse(text))
    except Unreadable:
        return None


def in_pieces(text, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "_WINDOW_BYTES", window)
        patch.setattr(strict_json, "_AT_ONCE_BYTES", 0)
        return outcome(text)


@given(
    VALUES,
    st.integers(1, 9),
    st.integers(0, 999),
    st.sampled_from(["", "", *'[]{},:"\\', '"a":0,', "],["]),
    st.booleans(),
)
def test_a_text_reads_the_same_in_pieces_even_if_it_is_damaged(value, window, place, damage, replaces):
    text = json.dumps(value)
    place %= len(text)
    text = text[:place] + damage + text[place + replaces :]
    assert in_pieces(text, window) == outcome(text)


@pytest.mark.parametrize("window", range(1, 8))
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('{"a":1,"b":[2,3],"c":4}', '{"a":1,"b":[2,3],"a":4}'),
        ('[[{"a":[1,2],"b":3}]]', '[[{"a":[1,2],"\\u0061":3}]]'),
        ("[[ 0 ,1]]", "[[   ,1]]"),
        ('[{"b":0,"a":1}]', '[{     ,"a":1}]'),
        ("[1,0,2]", "[1, ,2]"),
        ("[[1],[2]]", "[1],[2]"),
        ("[" * 64 + "1,2" + "]" * 64, "[" * 65 + "1,2" + "]" * 65),
    ],
)
def test_no_cut_hides_a_fault(good, bad, window):
    assert (in_pieces(good, window), in_pieces(bad, window)) == (json.dumps(json.loads(good)), None)


def test_a_large_text_may_have_any_number_of_commas_in_its_strings_but_no_half_pair():
    text = '\\",[{' * limits.MIB
    assert strict_json.parse(json.dumps([text])) == [text]
    with pytest.raises(Unreadable, match="half a surrogate pair"):
        strict_json.parse(json.dumps([text, "\ud800"]))


@pytest.mark.parametrize(
    "source",
    [
        'request.json.a == 1 && request.json["b"].c == 2',
        'has(request.json.a) && "b" in request.json && request.json.?d.orValue(0) == 3 && !("e" in request.json)',
        "request.json.a == 1 && size(request.json) == 3",
        'request.json.a == 1 && request.json.exists(key, key == "d")',
        "request.json.a == 1 && request.json[request.method] == 3",
        "request.json.a == 1 && [request.json][0].d == 3",
    ],
)
def test_a_condition_is_given_every_part_of_the_body_that_it_uses(source):
    facts = {"request.json": {"a": 1, "b": {"c": 2}, "d": 3}, "request.method": "d"}
    assert Condition(source).holds(facts)
