"""What a chat message says about an approval, whatever the service. Every text in a Card is safe to post."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gatekeeper.core.limits import KIB
from gatekeeper.display.body import View, unseen_traffic, view_of
from gatekeeper.display.masking import Mask
from gatekeeper.display.request import (
    destination_of,
    headers_of,
    is_routine,
    listed,
    login_of,
    on_behalf_of,
    target_of,
    verb_of,
)
from gatekeeper.display.status import clock, status_of
from gatekeeper.notify.defusing import defused, excerpt, in_pieces, shortened, unmarked
from gatekeeper.policy.approval import Approval, Subject

READ_BYTES = 128 * KIB  # of a body; no service takes as much
LINK_TEXT = "Open the request"

_MOST_CHARACTERS = 40_000  # no service takes as many
_METHOD_CHARACTERS = 20
_CUT_HEAD_CHARACTERS = 300  # of the target and of each header, if the request does not fit
_TIGHT_CHARACTERS = 60
_SAYS_NOTHING = re.compile(
    r"accept: \*/\*|content-length: \d{1,10}|accept-encoding: ((gzip|deflate|br|zstd)(, ?)?){1,4}"
)
_TOO_LONG = "The request is cut here."


class Card(NamedTuple):
    """The parts of a message about an approval.

    Each line of `head` and `body` is the sandbox's, and is marked so that it cannot pass for gatekeeper's.
    """

    id: str
    status: str
    action: str  # the method and the host
    head: list[str]  # the target and the headers
    body: list[str]
    summary: str | None  # of the body, or of the connection that follows
    gaps: list[str]  # why this is not enough to approve from
    facts: list[tuple[str, str]]
    pending: bool
    allowance: tuple[float, int] | None  # for how long, and how many other pending requests it would let through

    @property
    def request(self) -> list[str]:
        return [*self.head, *["|"] * bool(self.body), *self.body]

    @property
    def note(self) -> str | None:
        if not self.gaps:
            return f"{self.summary}. That is the whole request." if self.summary and self.body else self.summary
        advice = ["It cannot be approved from chat."] * self.pending
        return " ".join([*([f"{self.summary}."] if self.summary else []), *self.gaps, *advice])

    def lines(self, link: str | None, *, brief: bool = False) -> list[str]:
        """The card as plain text. `brief` is for a follow-up to a message that cannot be edited."""
        request = self.head[:1] if brief else [*self.request, *filter(None, [self.note])]
        last = self.footer(says_how=self.pending and link is None)
        return [f"{self.status}: {self.action}", *request, *self.fact_lines(brief=brief), last]

    def fact_lines(self, *, brief: bool) -> list[str]:
        return [f"{name}: {value}" for name, value in self.facts if not brief or name in ("For", "Reason")]

    def footer(self, *, says_how: bool) -> str:
        return f"To decide, on that host: gatekeeper approvals show {self.id}" if says_how else f"Approval {self.id}"

    def fitted(self, fits: Callable[["Card"], bool]) -> "Card":
        """As much of the card as a service takes."""
        if fits(self):
            return self
        card = self._replace(head=[shortened(line, _CUT_HEAD_CHARACTERS) for line in self.head if line[:2] != "|+"])
        if not fits(card._cut(_CUT_HEAD_CHARACTERS)):
            facts = [(name, shortened(value, _TIGHT_CHARACTERS)) for name, value in self.facts]
            card = card._replace(facts=facts, action=shortened(self.action, 2 * _TIGHT_CHARACTERS))
        too_much = bisect_left(range(_MOST_CHARACTERS), True, key=lambda room: not fits(card._cut(room)))
        return card._cut(too_much - 1)

    def _cut(self, room: int) -> "Card":
        head = list(_within(self.head, room))
        body = list(_within(self.body, room - sum(map(len, self.head))))
        return self._replace(head=head, body=body, gaps=[_TOO_LONG])


def card_of(approval: Approval, body: bytes | None = None) -> Card:
    """The card of an approval. Without `body`, it shows the preview."""
    subject, mask = approval.read_subject(), Mask()
    where = destination_of(subject)
    action = f"{excerpt(verb_of(subject), _METHOD_CHARACTERS)} to {where if subject.host_listed else defused(where)}"
    view = view_of(subject, body, mask, READ_BYTES)
    head, lines = _marked(_head(subject, mask)), _marked(view.lines)
    gaps = [*view.gaps, *filter(None, [mask.gap])]
    is_cut = sum(map(len, head + lines)) >= _MOST_CHARACTERS or len(verb_of(subject)) > _METHOD_CHARACTERS
    return Card(
        *(approval.id, unmarked(status_of(approval)), action, head, lines, _summary(subject, view)),
        gaps=[_TOO_LONG] if is_cut else gaps,
        facts=[fact for fact in _facts(approval, subject) if fact[1]],
        pending=approval.state == "pending",
        allowance=(subject.allow_for, approval.others) if subject.allow_for else None,
    )


def _facts(approval: Approval, subject: Subject) -> list[tuple[str, str]]:
    return [
        ("For", excerpt(on_behalf_of(subject), 100)),
        ("Sandbox", f"{approval.sandbox[:8]} on {shortened(unmarked(subject.node), 64)}"),
        ("Pod", excerpt(str(subject.pod or ""), 130)),
        ("Labels", excerpt(listed(Mask().labels(subject.labels)), 200)),
        ("Marks", excerpt(", ".join(subject.marks), 200)),
        ("Rule", shortened(unmarked(f"{approval.rule}: {subject.why}"), 260)),
        ("Credential", shortened(approval.credential or "none", 130)),
        ("Reason", excerpt(approval.reason or "", 200)),
        ("Expires", clock(approval.expires) if approval.state == "pending" else ""),
    ]


def _summary(subject: Subject, view: View) -> str | None:
    return view.summary if subject.body_bytes else unseen_traffic(subject)


def _head(subject: Subject, mask: Mask) -> list[str]:
    """The target and the headers. The headers that most clients send come last."""
    if subject.url is None:
        return login_of(subject)
    headers = sorted(headers_of(subject, mask), key=lambda header: is_routine(*header))
    lines = (f"{name}: {value}" for name, value in headers)
    return [target_of(subject.url, mask), *(line for line in lines if not _SAYS_NOTHING.fullmatch(line.lower()))]


def _marked(lines: list[str]) -> list[str]:
    """The lines with their marks, up to the most that any service takes. `|+` continues a line that is too long."""
    marked, size = [], 0
    for line in lines:
        for number, piece in enumerate(in_pieces(line)):
            marked.append(f"|{'+' if number else ' '}{piece}" if piece else "|")
            if (size := size + len(marked[-1])) >= _MOST_CHARACTERS:
                return marked
    return marked


def _within(lines: list[str], room: int) -> Iterator[str]:
    for line in lines:
        if room > 0:
            yield shortened(line, room)
        room -= len(line)
