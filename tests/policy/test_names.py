import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.policy.names import BadName, canonical_host, is_canonical, join_authority, split_authority

LONGEST = ".".join(["a" * 63] * 3 + ["a" * 61])


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("API.Forge.Test.", "api.forge.test"),
        ("_srv.a-b.test", "_srv.a-b.test"),
        ("1.2.3.test", "1.2.3.test"),
        ("0x7f.test", "0x7f.test"),
        (LONGEST + ".", LONGEST),
        ("203.0.113.7", "203.0.113.7"),
        ("2001:DB8:0::1", "2001:db8::1"),
    ],
)
def test_a_host_has_one_form(text, host):
    assert canonical_host(text) == host
    assert is_canonical(host)
    assert is_canonical(text) == (text == host)


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..test", ".a.test", "a.test..", "a" * 64 + ".test", LONGEST + "a"),
        *("a.test\0.b.test", "a.test\n", "a\t.test", "a .test", "a\x7f.test", "a%2e.test", "fe80::1%lo"),
        *("*.a.test", "u@a.test", "a.test/", "a\\.test", "bücher.test", "\u212a.test", "a\u3002test"),
        *("2130706433", "0x7f000001", "0x7f.0.0.1", "0177.0.0.1", "127.1", "127.0.0.01", "127.0.0.0x1", "127.0.0.1."),
    ],
)
def test_what_is_not_a_host_is_refused(text):
    with pytest.raises(BadName):
        canonical_host(text)
    assert not is_canonical(text)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("A.test", ("a.test", None)),
        ("a.test.:65535", ("a.test", 65535)),
        ("a.test:", ("a.test", None)),
        ("[2001:DB8::1]:443", ("2001:db8::1", 443)),
    ],
)
def test_an_authority_is_split_and_joined(text, parts):
    assert split_authority(text) == parts
    assert split_authority(join_authority(*parts)) == parts


@pytest.mark.parametrize(
    "text",
    ["a.test:0", "a.test:65536", "a.test:+1", "a.test:1:2", ":443", "::1", "[a.test]", "[1.2.3.4]", "u:p@a.test"],
)
def test_a_bad_authority_is_refused(text):
    with pytest.raises(BadName):
        split_authority(text)


@given(st.text("aF01x.:-%[]\0\u00b2", max_size=12))
def test_canonicalising_twice_changes_nothing(text):
    try:
        host = canonical_host(text)
    except BadName:
        assert not is_canonical(text)
    else:
        assert canonical_host(host) == host
