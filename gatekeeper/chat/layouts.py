"""A card in each service's own format. No I/O."""

from typing import Any

from gatekeeper.approval import Approval
from gatekeeper.chat.card import Card, allowance_label, card_of

type Payload = dict[str, Any]

_SLACK_SECTION_CHARACTERS = 3000
_DISCORD_CHARACTERS = 2000
_DISCORD_NO_EMBEDS = 4
_OPEN = "Open the request"


def _footer(approval: Approval, *, says_how: bool) -> str:
    return (
        f"To decide, on that host: gatekeeper approvals show {approval.id}" if says_how else f"Approval {approval.id}"
    )


def plain(card: Card, approval: Approval, link: str | None, *, brief: bool = False) -> list[str]:
    """`brief` is for news of a message that cannot be edited."""
    request = card.request[:1] if brief else [*card.request, *filter(None, [card.note])]
    last = _footer(approval, says_how=card.pending and link is None)
    return [f"{card.status}: {card.action}", *request, *_facts(card, brief), last]


def _facts(card: Card, brief: bool) -> list[str]:
    return [f"{name}: {value}" for name, value in card.facts if not brief or name in ("For", "Reason")]


def slack(approval: Approval, link: str | None, *, buttons: str | None, brief: bool = False) -> Payload:
    """`buttons` is the name of the channel that takes the clicks, if one does."""
    card = card_of(approval)
    blocks: list[Payload] = [
        {"type": "header", "text": _slack_text(card.status[:140])},
        {"type": "section", "text": _slack_text("\n".join([card.action, *card.request[:1]]))},
    ]
    if not brief:
        blocks += [{"type": "section", "text": _slack_text(text)} for text in _slack_sections(card.request[1:])]
    if card.note and not brief:
        blocks.append({"type": "context", "elements": [_slack_text(card.note)]})
    blocks.append({"type": "section", "fields": [_slack_text(fact) for fact in _facts(card, brief)]})
    if card.pending and buttons:
        elements = [_button("approve", "Approve once", approval.id) | {"style": "primary"}]
        if card.allow_for:
            elements.append(_button("allow", allowance_label(card.allow_for), f"{approval.id} {card.allow_for}"))
        elements.append(_button("deny", "Deny", approval.id) | {"style": "danger"})
        blocks.append({"type": "actions", "block_id": buttons, "elements": elements})
    footer = [_slack_text(_footer(approval, says_how=card.pending and not (link or buttons)))]
    if link is not None:
        footer.insert(0, {"type": "mrkdwn", "text": f"<{slack_escaped(link)}|{_OPEN}>", "verbatim": True})
    return _slack_message(f"{card.status}: {card.action}", [*blocks, {"type": "context", "elements": footer}])


def of_lines(kind: str, lines: list[str]) -> Payload:
    """Lines that are safe to post and short, in the format of a type of channel."""
    if kind.startswith("slack"):
        sections = [lines[0], *_slack_sections(lines[1:])]
        return _slack_message(lines[0], [{"type": "section", "text": _slack_text(text)} for text in sections])
    if kind == "teams":
        return _teams_message(lines, None)
    return _discord_message(_fenced(lines, None)) if kind == "discord" else {"text": _fenced(lines, None)}


def _slack_message(headline: str, blocks: list[Payload]) -> Payload:
    return {
        "text": slack_escaped(headline),  # for the phone's notification
        "blocks": blocks,
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
    }


def slack_webhook(approval: Approval, link: str | None, *, brief: bool) -> Payload:
    return slack(approval, link, buttons=None, brief=brief)


def mattermost(approval: Approval, link: str | None, *, brief: bool) -> Payload:
    text = _fenced(plain(card_of(approval), approval, link, brief=brief), link and f"[{_OPEN}]({link})")
    return {"text": text}  # without the prop `unsafe_links`, which would disable the link to the page too


def google_chat(approval: Approval, link: str | None, *, brief: bool) -> Payload:
    return {"text": _fenced(plain(card_of(approval), approval, link, brief=brief), link and f"<{link}|{_OPEN}>")}


def discord(approval: Approval, link: str | None, *, brief: bool) -> Payload:
    for scale in (1, 0.7, 0.5, 0.3, 0.1):
        text = _fenced(plain(card_of(approval, scale), approval, link, brief=brief), link and f"[{_OPEN}](<{link}>)")
        if len(text.encode("utf-16-le")) // 2 <= _DISCORD_CHARACTERS:
            break
    return _discord_message(text)


def _discord_message(text: str) -> Payload:
    return {"content": text, "allowed_mentions": {"parse": []}, "flags": _DISCORD_NO_EMBEDS}


def teams(approval: Approval, link: str | None, *, brief: bool) -> Payload:
    return _teams_message(plain(card_of(approval), approval, link, brief=brief), link)


def _teams_message(lines: list[str], link: str | None) -> Payload:
    body = []
    for number, line in enumerate(lines):
        style = {"weight": "Bolder"} if number == 0 else {"fontType": "Monospace"} if line.startswith("|") else {}
        # Unlike a TextBlock, a TextRun is not read as Markdown.
        body.append(
            {"type": "RichTextBlock", "spacing": "None", "inlines": [{"type": "TextRun", "text": line, **style}]}
        )
    actions = [{"type": "Action.OpenUrl", "title": _OPEN, "url": link}] if link else []
    content = {"type": "AdaptiveCard", "version": "1.2", "body": body, "actions": actions}
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": content}],
    }


def _fenced(lines: list[str], link: str | None) -> str:
    return "\n".join(["```", *lines, "```", *filter(None, [link])])


def slack_escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _slack_sections(lines: list[str]) -> list[str]:
    """Split between lines only, so that each keeps its mark."""
    sections: list[str] = []
    for line in lines:
        if sections and len(slack_escaped(f"{sections[-1]}\n{line}")) <= _SLACK_SECTION_CHARACTERS:
            sections[-1] += f"\n{line}"
        else:
            sections.append(line)
    return sections


def _slack_text(text: str) -> Payload:
    return {"type": "plain_text", "text": slack_escaped(text), "emoji": False}


def _button(action: str, label: str, value: str) -> Payload:
    return {"type": "button", "action_id": action, "text": _slack_text(label), "value": value}
