"""What the page makes of an approval. Whatever a sandbox writes, it has only its own elements."""

import asyncio
import gzip
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.notify.card import card_of
from gatekeeper.notify.control import ControlClient, Found
from gatekeeper.notify.page.body import body_of, gist_of, in_parts
from gatekeeper.notify.page.forms import BodyQuery
from gatekeeper.notify.page.rendering import roughly
from gatekeeper.notify.page.routes import Page
from gatekeeper.notify.page.sign_in import SignIn
from gatekeeper.policy import schema
from tests.approvals.approving import approving
from tests.approvals.format1.requests import RULES
from tests.lab.examples import examples
from tests.notify.hostile import approval_of, approvals, subject_with, unseen

WEB = schema.Web("127.0.0.1:8470", page="sso")
OWN_TAGS = {
    *("html", "head", "meta", "title", "link", "body", "header", "main", "a", "span", "p", "h1", "h2", "div", "strong"),
    *("dl", "dt", "dd", "form", "input", "button", "select", "option", "ul", "li", "code", "small"),
    *("section", "details", "summary", "ol", "nav"),
}
OWN_TARGET = re.compile(r"(/(style\.css|approvals/3f9c2a71b0de(/withdraw)?)?(\?[\w=&%.]+)?)?(#[a-z]+)?")


class SignedIn(SignIn):
    async def person(self, request):
        return "lead"


class Contents(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.targets, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.targets |= {value for name, value in attrs if name in ("href", "src", "action")}

    def handle_data(self, data):
        self.text += data


class OneApproval(ControlClient):
    def __init__(self):
        self.shown = None

    async def find(self, wanted):
        return Found([self.shown], 1, 1)

    async def approval(self, person, approval_id):
        return self.shown, None

    async def body(self, person, approval_id):
        return None


def test_the_approver_sees_the_sandboxs_marks():
    control = OneApproval()
    page = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), control)
    [view] = (route.handler for route in page.routes() if route.method == "GET" and route.path.endswith("}"))
    for marks in (("hr", "private"), ()):
        control.shown = approval_of(marks=marks)
        text = Contents(asyncio.run(view(make_mocked_request("GET", "/", match_info={"id": "3f9c2a71b0de"}))).text).text
        assert ("Markshr, private" in text, "Marks" in text) == (bool(marks), bool(marks))


def test_the_approver_sees_the_role_and_the_database_of_a_login():
    control = OneApproval()
    control.shown = approval_of(method=None, url=None, port=5432, role="owner", database="<b>\u0430pp")
    page = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), control)
    request = make_mocked_request("GET", "/", match_info={"id": "3f9c2a71b0de"})
    views = [route.handler for route in page.routes() if route.method == "GET" and route.path.endswith("}")]
    views += [route.handler for route in page.routes() if route.path == "/"]
    texts = [Contents(asyncio.run(view(request)).text).text for view in views]
    for text in (*texts, "\n".join(card_of(control.shown).lines(None))):
        assert all(words in text for words in ("PostgreSQL login", "role: owner", r"b>\u0430pp")), text
    assert len(texts) == 2


def test_hostile_text_stays_text():
    control = OneApproval()
    page = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), control)
    views = [route.handler for route in page.routes() if route.method == "GET" and route.path != "/style.css"]
    requests = [make_mocked_request("GET", path, match_info={"id": "3f9c2a71b0de"}) for path in ("/", "/?view=sent")]

    @examples(100)
    @given(approvals(), st.sampled_from(requests))
    def check(approval, request):
        control.shown = approval
        for view in views:
            contents = Contents(asyncio.run(view(request)).text)
            assert set(contents.tags) <= OWN_TAGS
            assert [target for target in contents.targets if not OWN_TARGET.fullmatch(target)] == []
            assert (unseen(contents.text), "deploys" in contents.text) == ([], True)

    assert len(views) == 3
    check()


async def test_what_the_release_stored_opens_and_a_partial_body_cannot_be_approved(tmp_path):
    files, control = Path(__file__).parents[1] / "approvals/format1", OneApproval()
    (tmp_path / "db").write_bytes(gzip.decompress((files / "state.sqlite.gz").read_bytes()))
    page = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), control)
    rows, pages = page.routes()[0].handler, page.routes()[1].handler
    texts = {}
    async with approving(tmp_path / "db", *RULES) as stored:
        for name, listed in json.loads(gzip.decompress((files / "listed.json.gz").read_bytes())).items():
            control.shown = await stored.row(listed["id"])
            request = make_mocked_request("GET", "/", match_info={"id": listed["id"]})
            assert listed["host"] in (await rows(request)).text
            texts[name] = (await pages(request)).text
    assert [name for name, text in texts.items() if "Approve once" in text] == ["pending"]
    assert "The sandbox's next try asks again" in texts["partial"]
    assert "Task ended, after approval by root" in texts["cancelled"]
    assert ("tool = deploy" in texts["mcp"], "acme/x" in texts["push"]) == (True, True)


@pytest.mark.parametrize(
    ("shown", "words"),
    [({"method": None, "url": None}, "One connection"), ({"upgrade": "websocket"}, "One WebSocket connection")],
)
async def test_an_approval_of_a_whole_connection_says_so_before_the_buttons(shown, words):
    control = OneApproval()
    control.shown = approval_of(**shown)
    show = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), control).routes()[1].handler
    reply = await show(make_mocked_request("GET", "/", match_info={"id": control.shown.id}))
    assert f"{words}, whatever it carries." in reply.text.partition("Approve once")[0]


@given(st.lists(st.text("ab", max_size=25)))
def test_parts_lose_nothing_and_keep_their_bounds(lines):
    parts = in_parts(lines, 10, 3)
    assert all(len(part) <= 3 and len("".join(part)) <= 10 for part in parts)
    pieces = [piece for part in parts for piece in part]
    assert "".join(pieces) == "".join(lines)
    assert pieces == lines or max(map(len, lines)) > 10


@pytest.mark.parametrize(
    ("body", "gist"),
    [
        (b'{"a":[1]}', '{ "a": [ 1 ] }'),
        (b"cd /tmp\nrm -r x\n", "cd /tmp ↵ rm -r x"),
        (b"ls" + b" " * 900 + b"; rm x", "ls" + " " * 298 + "…"),
        (b"ls" + b" " * 9000 + b"; rm x", "ls…"),
        (b"\0", "Binary data, 1 byte"),
    ],
)
def test_a_row_gives_the_start_of_a_body_and_says_if_there_is_more(body, gist):
    assert gist_of(subject_with(body)) == gist


def test_long_blanks_are_counted_unless_the_body_is_shown_as_sent():
    body = b"a\n\nb" + b" " * 500 + b"c\n" + b" \n" * 40 + b"d"
    readable, as_sent = (body_of(subject_with(body), body, BodyQuery(view)).lines for view in ("readable", "sent"))
    assert readable == ["a", "", "b [500 spaces] c", "[40 blank lines]", "d"]
    assert "\n".join(as_sent).encode() == body


def test_a_duration_is_rounded_down():
    seconds = -1, 59.9, 60, 7199, 7200, 172_799, 172_800
    assert [*map(roughly, seconds)] == ["0 s", "59 s", "1 min", "119 min", "2 h", "47 h", "2 days"]
