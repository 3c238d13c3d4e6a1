"""Reading an index, and writing it without its young versions."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.core import limits
from gatekeeper.policy.packages import npm_index, python_index
from gatekeeper.policy.packages.documents import BadIndex, in_chunks, moment_of

OLD, YOUNG = "2020-01-01T00:00:00.000Z", "2026-01-01T00:00:00Z"
JSON = "application/vnd.pypi.simple.v1+json"


def filtered(module, page, accept=JSON):
    index = module.read(bytearray(page if isinstance(page, bytes) else json.dumps(page).encode()))
    document = index.rewritten(lambda date: date is not None and date < moment_of(YOUNG), accept)
    text = b"".join(in_chunks(document.pieces, 7))
    return text.decode() if document.media_type else json.loads(text)


def file(name, time, **more):
    return {"filename": name, "url": f"../../{name}", "upload-time": time, **more}


def test_each_file_has_its_own_date_and_a_version_goes_with_its_last():
    files = [file("a-1.0.tar.gz", OLD), file("a-1.0-py3-none-any.whl", YOUNG), file("a-2.0.tar.gz", YOUNG)]
    page = {
        "meta": {"tracks": ["x"]},
        "files": [*files, file("a-3.0.zip", None)],
        "versions": ["0.1", "1.0", "2.0", "3.0"],
    }
    assert filtered(python_index, page) == {"meta": page["meta"], "files": files[:1], "versions": ["0.1", "1.0"]}


def test_a_file_that_is_listed_twice_has_the_later_date():
    assert filtered(python_index, {"files": [file("a-1.zip", YOUNG), file("a-1.zip", OLD)]}) == {"files": []}


@pytest.mark.parametrize("accept", ["", "*/*", "text/html", f"{JSON};q=0, text/html"])
def test_json_becomes_html_with_all_that_an_installer_reads(accept):
    more = {"hashes": {"md5": "0", "sha256": "1"}, "requires-python": ">=3", "yanked": '"<b>', "core-metadata": True}
    assert (
        f'<a href="../../a-1.zip#sha256=1" data-requires-python="&gt;=3" data-upload-time="{OLD}" '
        'data-yanked="&quot;&lt;b&gt;" data-core-metadata="true" data-dist-info-metadata="true">a-1.zip</a>'
    ) in filtered(python_index, {"files": [file("a-1.zip", OLD, **more)]}, accept)


def test_html_keeps_its_base_its_old_files_and_its_other_links():
    page = f"""<BASE href=/x/><meta name="pypi:repository-version" content=1.1><a href="../">up</a>
        <A HREF='a-1%2Bcpu.zip#sha256=1' data-yanked data-upload-time={OLD}>a</A>
        <a href=a-2.zip data-upload-time={YOUNG}>
        <a href="a-3.zip">a-1.zip</a><!-- <a href="a-4.zip"> --><script><a href="a-5.zip"></script>"""
    assert filtered(python_index, page.encode()).splitlines()[1:-1] == [
        '<html><head><base href="/x/"><meta name="pypi:repository-version" content="1.1"></head><body>',
        '<a href="../">../</a><br>',
        f'<a href="a-1%2Bcpu.zip#sha256=1" data-yanked data-upload-time="{OLD}">a-1+cpu.zip</a><br>',
    ]


def test_the_older_json_api_loses_its_young_releases():
    old, young = ({"url": f"/a-{n}.zip", "upload_time_iso_8601": time} for n, time in ((1, OLD), (2, YOUNG)))
    page = {"info": {"name": "a"}, "releases": {"1": [old], "2": [young]}, "urls": [young]}
    assert filtered(python_index, page) == {"info": {"name": "a"}, "releases": {"1": [old]}, "urls": []}


@pytest.mark.parametrize(
    ("old", "named", "latest", "other"),
    [
        ("1.9.0 1.10.0 2.0.0-rc.1", "2.0.0", "1.10.0", None),
        ("2.0.0 2.1.0 3.0.0", "2.2.0", "2.1.0", "2.1.0"),
        ("1.0.0 2.0.0-beta.2 2.0.0-beta.10 2.0.0-canary.1", "2.0.0-beta.11", "2.0.0-beta.10", "2.0.0-beta.10"),
        ("1.0.0 2.0.0-alpha.1", "2.0.0-beta.1", "1.0.0", None),
        ("1.0.0-rc.1", "1.0.0", "1.0.0-rc.1", None),
        ("3.0.0", "2.0.0", "3.0.0", None),
    ],
)
def test_a_tag_moves_back_to_the_nearest_version_of_its_kind(old, named, latest, other):
    times = dict.fromkeys(old.split(), OLD) | {named: YOUNG}
    tags = {"other": named, "latest": named, "first": old.split()[0]}
    page = {"name": "a", "dist-tags": tags, "versions": {key: {"n": key} for key in times}, "time": times}
    assert filtered(npm_index, page) == {
        "name": "a",
        "dist-tags": {"latest": latest, "first": tags["first"]} | ({"other": other} if other else {}),
        "versions": {key: {"n": key} for key in old.split()},
        "time": dict.fromkeys(old.split(), OLD),
    }


@pytest.mark.parametrize(("modified", "date"), [(OLD, moment_of(OLD)), (None, None)])
def test_an_abbreviated_document_is_as_old_as_its_last_change(modified, date):
    page = json.dumps({"modified": modified, "versions": {"1.0.0": {}}}).encode()
    assert npm_index.read(bytearray(page)).dates == {"1.0.0": date}


@given(st.lists(st.sampled_from(["\\", "ud83d", "\ud83d", "\ude00", "\U0001f600", "a"])), st.integers(16300, 16390))
def test_half_an_emoji_in_a_manifest_does_not_spoil_the_document(pieces, padding):
    page = {"_": " " * padding, "versions": {"1.0.0": "".join(pieces)}, "time": {"1.0.0": OLD}}
    as_javascript_writes_it = "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    assert filtered(npm_index, page)["versions"] == {"1.0.0": as_javascript_writes_it}


@pytest.mark.parametrize("text", ["0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z", "soon", "", 5, None])
def test_what_stands_for_an_unknown_date_is_none(text):
    assert moment_of(text) is None


@pytest.mark.parametrize(
    ("module", "page", "cause"),
    [
        (npm_index, b'{"versions": []}', "is not JSON"),
        (npm_index, b'{"a":' + b"[" * 100_000, "is not JSON"),
        (npm_index, b'{"time": {%b"":0}}' % (b'"":0,' * limits.INDEX_ENTRIES), "more than 100000"),
        (python_index, {"files": [{"url": "a" * limits.INDEX_TAG_CHARACTERS}]}, "for one file"),
        (python_index, b"{}", "no list of files"),
        (python_index, b'{"files": [%b0]}' % (b"0," * limits.INDEX_ENTRIES), "more than 100000"),
        (python_index, b'<a href="' + b"a" * 2 * limits.INDEX_TAG_CHARACTERS, "has a tag"),
    ],
    ids=range(7),
)
def test_an_index_that_cannot_be_read_says_why(module, page, cause):
    with pytest.raises(BadIndex, match=cause):
        filtered(module, page)


def test_the_files_of_all_releases_are_counted_together(monkeypatch):
    monkeypatch.setattr(limits, "INDEX_ENTRIES", 6)
    page = {"urls": [], "releases": {str(n): [file("a-1.zip", OLD)] * 2 for n in range(3)}}
    assert filtered(python_index, page) == page
    page["releases"]["3"] = [file("a-1.zip", OLD)]
    with pytest.raises(BadIndex, match="more than 6 files"):
        filtered(python_index, page)


@pytest.mark.parametrize(
    "page_of",
    [lambda url: {"files": [{"url": url, "upload-time": OLD}] * 50}, lambda url: f'<a href="{url}">'.encode() * 50],
    ids=["json", "html"],
)
def test_escaping_cannot_multiply_an_index(page_of):
    assert filtered(python_index, page_of("a" * 1000), "text/html").count("<a ") == 50
    with pytest.raises(BadIndex, match="4 times as large"):
        filtered(python_index, page_of("'" * 1000), "text/html")


_WORDS = st.sampled_from(
    ["files", "urls", "releases", "url", "upload-time", "versions", "time", "dist-tags", "latest", "1.0.0", YOUNG]
)


@given(st.dictionaries(_WORDS, st.recursive(_WORDS | st.none(), lambda c: st.lists(c) | st.dictionaries(_WORDS, c))))
def test_any_json_is_refused_or_keeps_no_version_without_an_old_date(page):
    for module, key in ((npm_index, "versions"), (python_index, "files")):
        try:
            left = filtered(module, page)
        except BadIndex:
            continue
        assert not left.get(key)
