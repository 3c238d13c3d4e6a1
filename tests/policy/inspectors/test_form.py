"""`request.form`: the fields that rules see, and the forms that servers could read in another way."""

import contextlib
import io
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from python_multipart import parse_form
from urllib3 import encode_multipart_formdata

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Unreadable, form
from gatekeeper.policy.inspectors.method_field import FormOverrides
from gatekeeper.policy.model import Refused, Request
from tests.policy.judging import on_request, policy_of
from tests.policy.test_mistakes import refusal, when
from tests.splits import damaged

FORM, PARTS = "application/x-www-form-urlencoded", "multipart/form-data; boundary=XyZ"
POLICY = policy_of(
    """name: general, hosts: a.test, when: 'request.form.channel == ["general"]'""",
    """name: no-admin, hosts: a.test, when: '"is_admin" in request.form', action: deny""",
    """name: no-rm, hosts: a.test, when: 'request.form.?run.orValue([]) == ["rm"]', action: deny""",
)
FIELDS = st.dictionaries(
    st.from_regex(r"[a-z][a-z0-9-]{0,6}", fullmatch=True),
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12),
    min_size=1,
    max_size=5,
)


def post(kind, target="/"):
    return Request("POST", "https", "a.test", 443, target, [(b"Content-Type", kind.encode())])


def verdict(body, kind=FORM, target="/", method="POST", policy=POLICY, more=()):
    headers = [(b"Content-Type", kind.encode()), *more] if kind else more
    return on_request(policy, method, target, headers=headers, body=body.encode("latin-1"))


def part(head, value="1"):
    return f"--XyZ\r\nContent-Disposition: form-data; {head}\r\n\r\n{value}\r\n"


CHANNEL, END = part('name="channel"', "general"), "--XyZ--\r\n"


@given(FIELDS)
def test_both_encodings_give_the_fields_that_a_client_put_in(fields):
    expected = [{name: [value] for name, value in fields.items()}]
    assert form.readings(post(FORM), urlencode(fields).encode()) == expected
    body, kind = encode_multipart_formdata(fields, "0123456789abcdef")
    assert form.readings(post(kind), body) == expected


@pytest.mark.parametrize(
    "rest",
    ["", "&", "&text=a+b%3B%26is_admin%3D1", "&flag", "&to[]=a&to[]=b", "&m[a]=1&m[b]=2", "&x=%00", "&_charset_=UTF-8"],
)
def test_a_plain_form_is_allowed(rest):
    assert verdict(f"channel=g%65neral{rest}", f"{FORM}; charset=UTF-8", "/?page=2").decision == "allow"


@pytest.mark.parametrize(
    "rest",
    [
        *("channel=general", "Channel=x", "channel[]=x", "channel[a]=x", "+channel=x", "[channel]=x", "channel%00=x"),
        *("is_admin", "IS_ADMIN=1", "is.admin=1", "is+admin=1", "is[admin=1", "is[admin]=1", "is_admin[]=1"),
        *("is_admin[a][b]=1", "is_admin]=1", "%69s_admin=1", "%2569s_admin=1", "%u0069s_admin=1", "a=1;is_admin=1"),
        *("run=rm%00x", "run=rm\n", "a=%ff", "a=%", "=1", "a[]=1&a[0]=2", "a[]=1&A[]=2", "_charset_=utf-7"),
        "x" * (limits.FORM_NAME_CHARACTERS + 1),
        "&" * limits.FORM_FIELDS,
        "a=" + "%20" * (limits.FORM_ESCAPES + 1),
    ],
    ids=lambda text: text[:30],
)
def test_a_field_that_a_server_could_read_otherwise_is_denied(rest):
    assert verdict(f"channel=general&{rest}").decision == "deny"


def test_the_head_must_leave_no_doubt():
    body = "channel=general"
    for kind in ("", "application/json", "text/plain", f"{FORM}; charset=utf-16", f"{FORM}, text/plain", PARTS):
        assert "cannot read" in verdict(body, kind).reason
    for header in ((b"Content-Encoding", b"gzip"), (b"Content-Type", FORM.encode()), (b"Content_Type", b"a/b")):
        assert "cannot read" in verdict(body, more=[header]).reason
    for query in ("channel=x", "a=1;CHANNEL=x", "channel[]=x", "+%63hannel%00=x"):
        assert "query too" in verdict(body, target=f"/?{query}").reason
    assert [verdict(body, method=method).decision for method in ("GET", "PUT")] == ["deny", "allow"]
    assert verdict("").decision == "deny"


def test_json_cannot_pass_for_a_form_without_the_field():
    policy = policy_of(
        "name: all, hosts: a.test", """name: no, hosts: a.test, when: '"a" in request.form', action: deny"""
    )
    assert [verdict(body, policy=policy).decision for body in ('{"a": "=1"}', "b=1")] == ["deny", "allow"]


def test_a_list_of_names_can_allow_lists_and_maps():
    listed = """request.form.all(k, k in ["expand[]", "user.name"] || k.startsWith("metadata["))"""
    policy = policy_of(f"name: r, hosts: a.test, when: '{listed}'")
    assert verdict("expand[]=a&expand[]=b&metadata[a]=1&user.name=x", policy=policy).decision == "allow"
    assert verdict("expand[]=a&user_name=x", policy=policy).decision == "deny"


@pytest.mark.parametrize(
    "rest",
    [
        part('name="file"; filename="a b.png"\r\nContent-Type: image/png', "\x89PNG\0\xff\r\n--other"),
        part("name=file; filename=a.txt; filename*=utf-8''a.txt"),
        part('name="a"\r\nContent-Length: 1\r\nContent-Transfer-Encoding: 8bit\r\nContent-Type: a/b; charset=UTF-8'),
    ],
)
def test_the_parts_that_clients_send_are_allowed(rest):
    assert verdict(CHANNEL + rest + END, PARTS).decision == "allow"


@pytest.mark.parametrize(
    "body",
    [
        *(
            CHANNEL + part(head) + END
            for head in (
                *('name="is.admin"', "name='is_admin'", 'name="is_\\admin"', 'name="a"; name="is_admin"'),
                *("name*=utf-8''is_admin", 'name="a"; filename="; name=is_admin"', 'name="is_admin"; filename="a"'),
                *('name="a"\r\n ; name="is_admin"', 'name="a"\r\nContent-ID: is_admin', 'name="channel"', 'name=""'),
                'name="a"\r\nContent-Disposition: form-data; name="is_admin"',
                'name="a"\r\nContent-Transfer-Encoding: base64',
                'name="a"\r\nContent-Type: text/plain; charset=utf-16',
                'name="a"\r\nContent-Type: multipart/mixed',
                'name="a"\r\nContent-Length: 0',
                f'name="a"; filename="{"x" * limits.FORM_PART_HEAD_BYTES}"',
            )
        ),
        CHANNEL + part('name="run"; filename="a"', "rm") + END,
        part('name="channel"; filename="a"', "general") + END,
        CHANNEL + part('name="a"', "1\n" + part('name="is_admin"')) + END,
        CHANNEL + END + part('name="is_admin"') + END,
        "preamble\r\n" + CHANNEL + END,
        CHANNEL + END + "epilogue",
        CHANNEL,
        CHANNEL + part('name="a[]"') * limits.FORM_FIELDS + END,
    ],
    ids=lambda body: repr(body[95:160]),
)
def test_parts_that_a_server_could_read_otherwise_are_denied(body):
    assert verdict(body, PARTS).decision == "deny"


@given(damaged((CHANNEL + part('name="b"', "2") + END).encode()))
def test_whatever_is_accepted_another_parser_reads_alike(body):
    with contextlib.suppress(Unreadable):
        ours, theirs = form.readings(post(PARTS), body)[-1], {}

        def keep(field):
            theirs[field.field_name.decode()] = [field.value.decode().replace("\0", "\ufffd")]

        parse_form({"Content-Type": PARTS}, io.BytesIO(body), keep, None)
        assert ours == theirs


@given(st.sampled_from(["_method", "_METHOD", ".method", "_method[]"]), st.booleans(), FIELDS)
def test_the_search_for_an_override_misses_none_that_a_rule_can_read(name, is_multipart, others):
    fields = others | {name: "delete"}
    body, kind = encode_multipart_formdata(fields, "0123abcd") if is_multipart else (urlencode(fields).encode(), FORM)
    assert form.readings(post(kind), body)[-1][name] == ["delete"]
    with contextlib.suppress(Refused):
        assert FormOverrides(post(kind)).feed(body, is_last=True) == {"DELETE"}


def test_a_key_that_no_form_can_have_stops_the_load():
    assert 'write "to[]"' in refusal("action: deny, " + when('"to%5B%5D" in request.form'))
    assert 'write "admin"' in refusal("action: deny, " + when('"admin=1" in request.form'))
    assert refusal("action: deny, " + when('"user[admin]" in request.form')) == ""


@pytest.mark.parametrize(
    ("denied", "other", "stopped", "passing"),
    [
        ('"user" in request.form', '"user[name]" in request.form', "user[role]=x", "name=x"),
        ('"user" in request.form', 'request.form[?"user[role]"].orValue([]) == ["y"]', "user[role]=x", "role=x"),
        ('"user" in request.form', '"a" in request.form', "user.role=x", "users.role=x"),
        ('"a" in request.form.?to.orValue([])', '"b" in request.form[?"to[]"].orValue([])', "to[]=a", "to[]=c"),
        ('"a" in request.form.?To.orValue([])', '"b" in request.form.?to.orValue([])', "to=a", "to=c"),
        ('request.form.exists(k, k.startsWith("admin_"))', '"a" in request.form', "ADMIN.x=1", "administer=1"),
    ],
)
def test_a_deny_holds_in_each_spelling_whatever_another_rule_looks_up(denied, other, stopped, passing):
    denies = [f"name: d{n}, hosts: a.test, action: deny, when: '{each}'" for n, each in enumerate((denied, other))]
    policy = policy_of("name: all, hosts: a.test", *denies)
    assert [verdict(body, policy=policy).decision for body in (stopped, passing)] == ["deny", "allow"]


@pytest.mark.parametrize("condition", ['"dry_run" in request.form', 'request.form.dry_run == ["true"]'])
@pytest.mark.parametrize(
    ("more", "decision"),
    [("", "allow"), ('; filename="x"', "deny"), ("\r\nContent-Type: application/octet-stream", "deny")],
)
def test_an_allow_does_not_rest_on_a_part_that_a_server_takes_for_a_file(condition, more, decision):
    policy = policy_of(f"name: trial, hosts: a.test, when: '{condition}'")
    assert verdict(part(f'name="dry_run"{more}', "true") + END, PARTS, policy=policy).decision == decision
