"""Whatever a sandbox writes, each service accepts the message and finds nothing in it to act on."""

import json
import re
from typing import get_args

import pytest
from hypothesis import given

from gatekeeper.notify.card import card_of
from gatekeeper.notify.channels import slack_blocks
from gatekeeper.notify.channels.registry import TYPES
from gatekeeper.policy import schema
from tests.lab import chat_formats
from tests.lab.examples import examples
from tests.notify.hostile import approval_of, approvals, unseen

LINK = "https://approvals.corp.test/approvals/3f9c2a71b0de"
FETCHABLE = re.compile(r":/|\w[.\u3002]([a-z]{2}|\u092d)|\d+\.\d+\.\d+\.\d+", re.IGNORECASE)
MENTION = re.compile(r"(?<!\[)@|<")
OWN_LINE = re.compile(
    r"Approval |Approved by |Denied by |Expired|Task ended|(For|Sandbox|Labels|Marks|Rule|Credential|Reason|Expires): "
    r"|(Text|JSON|Binary data), [\d,]+ byte|The request is cut|One connection|\S+( \[cut\]| connection)? to |$"
)


def check_inert(text):
    assert (unseen(text), FETCHABLE.findall(text), MENTION.findall(text)) == ([], [], [])
    assert "`" not in text
    assert "{{" not in text
    assert [line for line in text.split("\n") if not line.startswith("|") and not OWN_LINE.match(line)] == []
    assert len(re.findall("^Credential: ", text, re.MULTILINE)) <= 1


def test_the_approver_sees_the_sandboxs_marks():
    assert ("Marks", "hr, private") in card_of(approval_of(marks=("hr", "private"))).facts
    assert "Marks" not in dict(card_of(approval_of()).facts)


@examples(100)
@given(approvals())
def test_every_layout_keeps_hostile_text_inert(approval):
    card = card_of(approval)
    for brief in (False, True):
        for kind in ("mattermost", "discord", "google_chat"):
            [text] = chat_formats.INCOMING[kind](TYPES[kind].layout(card, LINK, brief=brief))
            before, quoted, after = text.split("```")
            assert (before, LINK in after, after.count("\n")) == ("", True, 1)
            check_inert(quoted)

        payload = TYPES["teams"].layout(card, LINK, brief=brief)
        *lines, link = chat_formats.teams(payload)
        assert {found["type"] for found in chat_formats.objects(payload) if "text" in found} == {"TextRun"}
        assert link == LINK
        check_inert("\n".join(lines))

    payload = slack_blocks.layout(card, LINK, buttons="slack")
    own = f"<{LINK}|Open the request>"
    shown = [text for text in chat_formats.slack(payload) if text not in (own, "Approve once", "Deny")]
    check_inert("\n".join(text for text in [*shown, payload["text"]] if text != "Allow host for 1h"))
    assert [found["text"] for found in chat_formats.objects(payload) if found.get("type") == "mrkdwn"] == [own]
    assert (payload["mrkdwn"], payload["unfurl_links"], payload["unfurl_media"]) == (False, False, False)


def test_the_longest_of_everything_fits():
    long = "&@" * 40000
    approval = approval_of(
        "denied",
        long,
        **dict.fromkeys(("node", "principal", "why", "method", "body_preview"), long),
        host="ab." * 82 + "example",
        url=f"https://a/{long}",
        headers=[("x", "&" * 999)] * 256,
        labels={"team": long},
        body_bytes=1 << 26,
    )
    card = card_of(approval)
    for kind, check in chat_formats.INCOMING.items():
        assert "The request is cut here" in "\n".join(check(TYPES[kind].layout(card, LINK * 3, brief=False)))
    assert TYPES["discord"].layout(card, None, brief=False)["allowed_mentions"] == {"parse": []}


def card_with(body: str, **shown):
    return card_of(approval_of(body_preview=body[:100], body_bytes=len(body.encode()), **shown), body.encode())


def buttons(card):
    blocks = slack_blocks.layout(card, LINK, buttons="slack")["blocks"]
    return [button["action_id"] for block in blocks if block["type"] == "actions" for button in block["elements"]]


@pytest.mark.parametrize(
    ("kind", "size"),
    [("discord", 1500), ("slack_webhook", 10_000), ("mattermost", 15_500), ("teams", 24_000), ("google_chat", 30_000)],
)
def test_a_message_shows_as_much_as_its_service_takes(kind, size):
    for length, is_whole in ((size, True), (size * 3 // 2, False)):
        payload = TYPES[kind].layout(card_with("q" * length + "end"), LINK, brief=False)
        text = "\n".join(chat_formats.INCOMING[kind](payload))
        assert text.count("q") >= size
        assert ("qend" in text, "That is the whole request" in text, "cut here" not in text) == (is_whole,) * 3


@pytest.mark.parametrize("padding", ["x", " ", "\n", "\u200b", "&", "\u05d0 a"])
@pytest.mark.parametrize("count", [200, 200_000])
def test_approve_is_offered_only_if_the_text_behind_padding_is_shown(padding, count):
    text = f"start{padding * count}end"
    for card in (
        card_with(text),
        card_with("", headers=[("User-Agent", text.encode().decode("latin-1"))]),
        card_with("", url=f"https://api.forge.test/{text}"),
    ):
        shown = "\n".join(chat_formats.slack(slack_blocks.layout(card, LINK, buttons="slack")))
        assert ("end" in shown, unseen(shown)) == ("approve" in buttons(card), [])
        assert "end" in shown or count > 200


@pytest.mark.parametrize("body", ["\0", json.dumps({"token": "x" * 300}), "x" * 13_000])
def test_a_request_that_is_not_all_shown_has_only_deny_and_the_link(body):
    card = card_with(body, allow_for=60)
    assert (buttons(card), buttons(card_with("x", allow_for=60))) == (["deny"], ["approve", "allow", "deny"])
    shown = "\n".join(chat_formats.slack(slack_blocks.layout(card, LINK, buttons="slack")))
    assert ("It cannot be approved from chat." in shown, LINK in shown) == (True, True)


def test_a_message_says_when_an_approval_covers_a_whole_connection():
    assert card_of(approval_of(method=None, url=None)).note == "One connection, whatever it carries."
    assert card_of(approval_of(upgrade="websocket")).note == "One WebSocket connection, whatever it carries."
    assert card_of(approval_of(upgrade="spdy/3.1")).note == "One SPDY connection, whatever it carries."
    assert card_of(approval_of()).note is None


def test_ordinary_text_is_left_alone():
    headers = [("Accept", "*/*"), ("User-Agent", "curl/8"), ("X-Note", "a")]
    card = card_with("version 1.2, caf\u00e9 \u65e5\u672c\n", host_listed=True, headers=headers)
    assert card.action == "POST to api.forge.test"
    plain = approval_of(host_listed=True, url="http://api.forge.test:443/")
    assert card_of(plain).action == "POST to api.forge.test:443, unencrypted"
    assert card.request == ["| /", "| X-Note: a", "| User-Agent: curl/8", "|", "| version 1.2, caf\u00e9 \u65e5\u672c"]
    assert card.note == "Text, 26 bytes. That is the whole request."


def test_the_registry_has_every_type_that_a_configuration_may_name():
    assert set(TYPES) == set(get_args(schema.Channel.__annotations__["type"]))
