"""Whatever a sandbox writes, the page has only its own elements."""

import asyncio
from html.parser import HTMLParser

from aiohttp.test_utils import make_mocked_request
from hypothesis import given, settings

from gatekeeper.chat.page import Page
from gatekeeper.chat.sign_in import SignIn
from gatekeeper.config import schema
from tests.chat.hostile import approvals, unseen

WEB = schema.Web("127.0.0.1:8470", page="sso")
OWN_TAGS = {
    *("html", "head", "meta", "title", "link", "body", "header", "main", "a", "span", "p", "h1", "h2", "div", "strong"),
    *("dl", "dt", "dd", "form", "input", "button", "select", "option", "ul", "li", "code", "small"),
}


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


def test_hostile_text_stays_text():
    shown = []

    async def find(*_):
        return shown

    page = Page(WEB, "build-1", SignedIn(WEB, {}, WEB.base_url(""), None), find, None)
    views = [route.handler for route in page.routes() if route.method == "GET" and route.path != "/style.css"]
    request = make_mocked_request("GET", "/", match_info={"id": "3f9c2a71b0de"})

    @settings(max_examples=100)
    @given(approvals())
    def check(approval):
        shown[:] = [approval]
        for view in views:
            contents = Contents(asyncio.run(view(request)).text)
            assert set(contents.tags) <= OWN_TAGS
            assert contents.targets <= {"/", "/style.css", f"/approvals/{approval.id}"}
            assert (unseen(contents.text), "deploys" in contents.text) == ([], True)

    assert len(views) == 2
    check()
