import base64
import json
from urllib.parse import quote, quote_plus

import markupsafe
import pytest
import yarl
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.credentials.scrubbing import scrubber as scrubbing
from gatekeeper.credentials.scrubbing.scrubber import Field, Scrubber, spellings
from gatekeeper.credentials.types.static import Basic, issued_keys
from gatekeeper.policy.model import Request
from tests.splits import pieces_of, splits

SECRET = 'tok/en+A=b "c"<&>~!*\'(é)?>>>z'
ECHOES = {
    "hex": SECRET.encode().hex(),
    "hex, upper case": SECRET.encode().hex().upper(),
    "plain": SECRET,
    "percent, path": quote(SECRET),
    "percent, component": quote(SECRET, safe=""),
    "percent, form": quote_plus(SECRET),
    "percent, every byte": "".join(f"%{byte:02x}" for byte in SECRET.encode()),
    "percent, encodeURIComponent": "tok%2Fen%2BA%3Db%20%22c%22%3C%26%3E~!*'(%C3%A9)%3F%3E%3E%3Ez",
    "percent, URLSearchParams": "tok%2Fen%2BA%3Db+%22c%22%3C%26%3E%7E%21*%27%28%C3%A9%29%3F%3E%3E%3Ez",
    "percent, aiohttp": yarl.URL.build(query={"k": SECRET}).raw_query_string[2:],
    "html, Jinja": str(markupsafe.escape(SECRET)),
    "html, Rails": "tok/en+A=b &quot;c&quot;&lt;&amp;&gt;~!*&#39;(é)?&gt;&gt;&gt;z",
    "html, PHP": "tok/en+A=b &quot;c&quot;&lt;&amp;&gt;~!*&#039;(é)?&gt;&gt;&gt;z",
    "percent, twice": quote_plus(quote(SECRET, safe="")),
    "json, ASCII": json.dumps(SECRET)[1:-1],
    "json, UTF-8": json.dumps(SECRET, ensure_ascii=False)[1:-1],
    "json, PHP": json.dumps(SECRET)[1:-1].replace("/", "\\/"),
    "json, Go": 'tok/en+A=b \\"c\\"\\u003c\\u0026\\u003e~!*\'(é)?\\u003e\\u003e\\u003ez',
}


@pytest.fixture(autouse=True, scope="module", params=[0, 2**62], ids=["compiled", "one by one"])
def each_way_to_search(request):
    scrubbing._search.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scrubbing, "_WORTH_COMPILING_BYTES", request.param)
        yield
    scrubbing._search.cache_clear()


def scrub(pieces, secrets=None):
    """What is passed on, and whether a secret was reported."""
    found = []
    scrubber = Scrubber(secrets or spellings(SECRET.encode()), lambda: found.append(True))
    passed = [scrubber.feed(piece, last=False) for piece in pieces]
    return b"".join(passed) + scrubber.feed(b"", last=True), bool(found)


@pytest.mark.parametrize("form", ECHOES)
def test_an_echo_is_masked_wherever_it_is_split(form):
    echo = ECHOES[form].encode()
    data = b"[" + echo + b"]"
    for pieces in (pieces_of(data, 1), *([data[:cut], data[cut:]] for cut in range(len(data)))):
        assert scrub(pieces) == (b"[" + b"*" * len(echo) + b"]", True)
    near_miss = data[:-2] + b"#]"
    assert scrub(pieces_of(near_miss, 1)) == (near_miss, False)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", range(3))
@pytest.mark.parametrize("after", range(3))
def test_base64_is_masked_at_every_alignment(encode, before, after):
    data = encode(b"\xff" * before + SECRET.encode() + b"\xff" * after)
    passed, found = scrub(pieces_of(data, 1))
    assert (len(passed), found) == (len(data), True)
    assert passed.count(b"*") >= len(SECRET.encode()) * 8 // 6 - 1  # all but the characters shared with a neighbour


@given(st.lists(st.sampled_from([*ECHOES.values(), SECRET[:9], "t", "%", " "]), max_size=5), st.data())
def test_the_result_does_not_depend_on_the_split(parts, data):
    text = "".join(parts).encode()
    masked = b"".join(b"*" * len(p.encode()) if p in ECHOES.values() else p.encode() for p in parts)
    assert scrub(data.draw(splits(text)))[0] == masked


@given(st.text("ab", min_size=2, max_size=6), st.text("ab", max_size=30), st.data())
def test_a_secret_that_overlaps_itself_never_gets_through(secret, text, data):
    passed, found = scrub(data.draw(splits(text.encode())), [secret.encode()])
    assert secret.encode() not in passed
    assert (len(passed), found) == (len(text), secret in text)


@pytest.mark.parametrize("username", [None, "a", "ab", "abc"])
def test_a_basic_header_is_masked(username):
    secret = b"0123456789abcdefg"
    watched = (*Basic(secret, username).apply(Request.to("GET", "https://a.test"), None).derived, *spellings(secret))
    token = base64.b64encode(f"{username}:0123456789abcdefg".encode() if username else b"0123456789abcdefg:")
    assert scrub([token], watched) == (b"*" * len(token), True)
    # In pieces, the secret's own part is found first, so the characters that it shares with its neighbours stay.
    assert b"*" * 21 in scrub(pieces_of(token, 1), watched)[0]


def test_only_what_could_begin_a_secret_is_held_back():
    scrubber = Scrubber(spellings(SECRET.encode()), pytest.fail)
    assert scrubber.feed(b"data: one\n\n", last=False) == b"data: one\n\n"
    assert scrubber.feed(b"data: tok/", last=False) == b"data: "
    assert scrubber.feed(b"x\n\n", last=False) == b"tok/x\n\n"


@pytest.mark.parametrize(
    "secret", [b"canary-0123456789", b"canary-" + bytes(range(48, 123)) * 2], ids=["short", "long"]
)
@pytest.mark.parametrize(("width", "newline"), [(60, b"\\n"), (64, b"\n    "), (76, b"\r\n"), (76, b"\\r\\n")])
def test_base64_is_masked_wherever_its_lines_break(secret, width, newline):
    for before in range(width):
        plain = base64.b64encode(b"." * before + secret + b"...")
        data = newline.join(pieces_of(plain, width))
        for size in (1, 7, len(data)):
            passed, found = scrub(pieces_of(data, size), spellings(secret))
            assert (len(passed), passed.count(newline), found) == (len(data), data.count(newline), True)
            assert passed.count(b"*") >= len(secret) * 8 // 6 - 4
        near_miss = newline.join(pieces_of(base64.b64encode(b"." * before + secret[:-2] + b"..."), width))
        assert scrub(pieces_of(near_miss, 7), spellings(secret)) == (near_miss, False)


def test_a_line_that_ends_as_a_secrets_base64_begins_is_not_held_back():
    scrubber = Scrubber(spellings(SECRET.encode()), pytest.fail)
    line = b"one " + base64.b64encode(SECRET.encode())[:1] + b"\n"
    assert [scrubber.feed(line, last=False) for _ in range(3)] == [line] * 3


@pytest.mark.parametrize(
    ("path", "is_masked"),
    [("/repos/a/b", True), ("/api/v3/repos/a/b/pulls/1", True), ("/repos/a/b/contents/c.json", False), ("/a", False)],
)
def test_a_clone_token_in_githubs_records_is_masked_without_a_violation(path, is_masked):
    data = b'[{"temp_clone_token": "ABC123", "a": "b"}, {"temp_clone_token":""}, {"temp_clone_token": null}]'
    watched = (*issued_keys(Request.to("GET", f"https://a.test{path}")), b"canary-0123")
    for size in (1, 5, len(data)):
        assert scrub(pieces_of(data, size), watched) == (
            data.replace(b"ABC123", b"******") if is_masked else data,
            False,
        )


def test_the_text_of_an_xml_field_is_masked_however_it_is_split():
    data = b"<a><Key>new/key</Key><KeyId>id</KeyId><Key></Key></a>"
    for size in (1, 5, len(data)):
        assert scrub(pieces_of(data, size), [Field(b"<Key>")]) == (data.replace(b"new/key", b"*******"), False)


def test_each_of_many_secrets_is_masked():
    secrets = [b"secret-%04d-0123456789" % number for number in range(40)]
    known = sum(map(spellings, secrets), ())
    for secret in secrets:
        assert scrub([b"<" + secret.hex().encode() + b">"], known) == (b"<" + b"*" * 2 * len(secret) + b">", True)


def test_nothing_passes_unsearched_after_the_search_could_not_be_compiled(monkeypatch):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr(scrubbing, "_WORTH_COMPILING_BYTES", 0)
    scrubbing._search.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(scrubbing, "_compile", fail)
        scrub([b"the only secret"], [b"the only secret"])
    assert scrub([b"the only secret"], [b"the only secret"]) == (b"*" * 15, True)


@pytest.mark.parametrize(
    "longer", [b"head-inner-secret-i-private", b"inner-secret-i-private", b"private-inner-secret-i"]
)
def test_a_secret_that_holds_another_is_masked_wherever_it_is_split(longer):
    inner = b"inner-secret-i"  # it ends as it begins
    watched, data = (*spellings(inner), *spellings(longer)), b"<%b> <%b> %b" % (longer, inner, inner)
    expected = b"<%b> <%b> %b" % (b"*" * len(longer), b"*" * len(inner), b"*" * len(inner))
    for pieces in [pieces_of(data, 1), *([data[:at], data[at:]] for at in range(len(data)))]:
        assert scrub(pieces, watched) == (expected, True)
