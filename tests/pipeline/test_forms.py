"""Finding `_method` in a form, however the form is split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.policy.inspectors.method_field import FormOverrides, is_form
from gatekeeper.policy.model import Refused, Request

FORM, PARTS = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
UNCLEAR = "unclear"


def post(*types):
    return Request("POST", "https", "a.test", 443, "/", [(b"Content-Type", each.encode()) for each in types])


def part(head, value="DELETE"):
    return f"--b\r\nContent-Disposition: form-data{head}\r\n\r\n{value}\r\n--b--\r\n"


def found(media_type, pieces):
    overrides = FormOverrides(post(media_type))
    try:
        methods = [method for piece in pieces for method in overrides.feed(piece, is_last=False)]
        return [*methods, *overrides.feed(b"", is_last=True)]
    except Refused:
        return UNCLEAR


CASES = [
    (FORM, "_method=DELETE", ["DELETE"]),
    (FORM, "a=1&_method=delete&b=2", ["DELETE"]),
    (FORM, "a=" + "x" * 600 + "&%5f%4D%65thod=+%44ELETE%00x", ["DELETE"]),
    (FORM, "+%20.method=PUT", ["PUT"]),
    (FORM, "_method=PUT&_method=put&_method=POST&_method=", ["PUT"]),
    (FORM, "_method=PUT&_method=DELETE", UNCLEAR),
    (FORM, "[_method]=DELETE", UNCLEAR),
    (FORM, "_method%5B%5D=DELETE", UNCLEAR),
    (FORM, "+" * 600 + "_method=DELETE", UNCLEAR),
    (FORM, "_method=" + "+" * 600 + "DELETE", UNCLEAR),
    (FORM, "payment_method=card&method=DELETE&_methods=a&note=%26_method%3DDELETE&a=_method=PUT", []),
    (FORM, '{"text": "call(a, _method=1)"}', []),
    (PARTS, part('; name="_method"'), ["DELETE"]),
    (PARTS, part("; name=_method\r\nContent-Type: text/plain; charset=utf-8", "patch"), ["PATCH"]),
    (PARTS, part('; name="_m\\ethod"'), UNCLEAR),
    (PARTS, part(";\r\n" + " " * 600 + "name='_method'"), UNCLEAR),
    (PARTS, part('; name="_method"', " DELETE"), UNCLEAR),
    (PARTS, part("\r\nContent-ID: _method"), UNCLEAR),
    (PARTS, part('; name="_method"', "POST") + part('; name="_method"; a=b'), UNCLEAR),
    (PARTS, part('; name="file"; filename="_method"', '<input name="_method"> /a?b&_method=DELETE'), []),
    ("multipart/form-data", "_method=DELETE", ["DELETE"]),
]


@pytest.mark.parametrize(("media_type", "text", "expected"), CASES, ids=range(len(CASES)))
def test_a_form_whole_and_byte_by_byte(media_type, text, expected):
    data = text.encode()
    assert found(media_type, [data]) == expected
    assert found(media_type, [bytes([byte]) for byte in data]) == expected


@given(st.sampled_from(CASES), st.lists(st.integers(0, 700), max_size=4))
def test_no_split_changes_what_is_found(case, cuts):
    media_type, text, expected = case
    edges = [0, *sorted(cuts), None]
    assert found(media_type, [text.encode()[edges[n] : edges[n + 1]] for n in range(len(cuts) + 1)]) == expected


def test_which_requests_are_forms():
    forms = [(), ("",), (FORM.upper(),), ("multipart/mixed; boundary=b",), ("application/json", FORM)]
    assert [types for types in forms if not is_form(post(*types))] == []
    assert not is_form(post("application/json"))
    assert not is_form(post("application/x-git-receive-pack-request"))
