"""What a chat message says about an approval, whatever the service. Every text in a Card is safe to post."""

import re
from typing import NamedTuple

from gatekeeper.approval import Approval, Subject, timestamp
from gatekeeper.chat.defusing import defused, excerpt, in_ascii, shortened, unmarked
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.own_keys import KEY_HEADERS
from gatekeeper.text import counted, span

_ROUTINE_HEADERS = re.compile(
    r"accept(-.*)?|content-(length|type)|user-agent|cache-control|pragma|sec-.*|x-stainless-.*|amz-sdk-.*|x-amz-date"
    r"|traceparent|tracestate|te|git-protocol"
)
TEST = "test"  # the id in a message from `notify test`

_PATH_CHARACTERS = 300
_SHOWN_HEADERS = 3
_BODY_CHARACTERS = 500
_BODY_LINES = 10


class Card(NamedTuple):
    status: str
    action: str  # the method and the host
    request: list[str]  # the path, unusual headers and the start of the body
    note: str | None  # what was left out of `request`
    facts: list[tuple[str, str]]
    pending: bool
    allow_for: float | None


def status_of(approval: Approval) -> str:
    who = approval.approver
    if approval.id == TEST:
        return "Test message"
    match approval.state:
        case "pending":
            return "Approval needed"
        case "approved" if approval.standing:
            return f"Approved by {who}: the whole host, until {_clock(approval.expires)}"
        case "approved":
            return f"Approved by {who}"
        case "used":
            return f"Approved by {who}, and used"
        case "denied":
            return f"Denied by {who}"
        case "expired":
            return f"Expired, after approval by {who}" if who else "Expired"
    return "Task ended"


def verb_of(subject: Subject) -> str:
    return "git push" if subject.body_kind == "push" else subject.method or "TCP connection"


def destination_of(subject: Subject) -> str:
    secure = subject.url is None or subject.url.startswith("https:")
    usual_port = subject.url is not None and subject.port == (443 if secure else 80)
    return join_authority(subject.host, None if usual_port else subject.port) + ("" if secure else ", unencrypted")


def target_of(url: str) -> str:
    """The path and query."""
    return in_ascii("/" + "".join(url.split("/", 3)[3:]))


def on_behalf_of(principal: str, user: str) -> str:
    return principal if principal == user else f"{principal} (as {user})"


def listed(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def notable_headers(subject: Subject) -> list[tuple[str, str]]:
    """Those that not every client sends. A key of the agent's own is not for a whole channel to see."""
    secret = (*KEY_HEADERS, "cookie")
    found = ((name, value) for name, value in subject.headers if not _ROUTINE_HEADERS.fullmatch(name.lower()))
    return [(name, "[hidden]" if name.lower() in secret else value) for name, value in found]


def card_of(approval: Approval, scale: float = 1) -> Card:
    """`scale` shrinks it, for a service with little room."""

    def cut(text: str, limit: int) -> str:
        return shortened(text, int(limit * scale))

    subject = approval.read_subject()
    method, where = excerpt(verb_of(subject), 20), destination_of(subject)
    action = f"{method} to {where if subject.host_listed else defused(where)}"
    facts = [
        ("For", cut(defused(on_behalf_of(subject.principal, subject.user)), 100)),
        ("Sandbox", f"{approval.sandbox[:8]} on {cut(unmarked(subject.node), 64)}"),
        ("Labels", cut(defused(listed(subject.labels)), 200)),
        ("Rule", cut(unmarked(f"{approval.rule}: {subject.why}"), 260)),
        ("Credential", cut(approval.credential or "none", 130)),
        ("Reason", cut(defused(approval.reason or ""), 200)),
        ("Expires", _clock(approval.expires) if approval.state == "pending" else ""),
    ]
    request, note = _request(subject, scale)
    return Card(
        unmarked(status_of(approval)),
        action,
        request,
        note,
        [fact for fact in facts if fact[1]],
        approval.state == "pending",
        subject.allow_for,
    )


def allowance_label(seconds: float) -> str:
    return f"Allow host for {span(seconds)}"


def _request(subject: Subject, scale: float) -> tuple[list[str], str | None]:
    if subject.url is None:
        return [], "One connection, whatever it carries."
    headers = notable_headers(subject)
    lines = [excerpt(target_of(subject.url), int(_PATH_CHARACTERS * scale))]
    lines += [excerpt(f"{name}: {value}", int(80 * scale)) for name, value in headers[:_SHOWN_HEADERS]]
    notes = [f"{counted(len(headers) - _SHOWN_HEADERS, 'more header')}."] if len(headers) > _SHOWN_HEADERS else []
    if subject.body_bytes:
        text = subject.body_preview.replace("\r\n", "\n").removesuffix("\n")
        whole = "\n".join(map(defused, text[:1000].split("\n")))
        shown = "\n".join(whole[: int(_BODY_CHARACTERS * scale)].split("\n")[:_BODY_LINES])
        lines += ["", *shown.split("\n")]
        is_cut = subject.body_cut or len(text) > 1000 or shown != whole
        if subject.body_kind == "push":
            notes.append("The list of updates is cut here." if is_cut else "Those are all the updates.")
        else:
            size = f"it has {subject.body_bytes:,} bytes"
            notes.append(f"The body is cut here: {size}." if is_cut else "That is the whole body.")
    # Every line of the sandbox's is marked, so that none can pass for one of gatekeeper's.
    return [f"| {line}".rstrip() for line in lines], " ".join(notes) or None


def _clock(seconds: float) -> str:
    return timestamp(seconds)[:16].replace("T", " ") + " UTC"
