"""Standard Webhooks: signed events out, signed decisions back."""

import json
import time
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources import forms
from gatekeeper.display.body import view_of
from gatekeeper.display.masking import Mask
from gatekeeper.display.request import headers_of
from gatekeeper.notify import alerts, signatures
from gatekeeper.notify.card import READ_BYTES, Card
from gatekeeper.notify.channels.base import BADLY_SIGNED, Channel, Notification, Reference
from gatekeeper.notify.control import ControlClient
from gatekeeper.policy import values
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.approval import Decision, Subject, timestamp

WEBHOOK_CHARACTERS = 32_000


class _Decision(msgspec.Struct, forbid_unknown_fields=True):
    """The data of a callback."""

    id: Reference
    decision: Literal["approve", "deny"]
    approver: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    reason: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    allow_for: str | None = None
    others: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None


class _Callback(msgspec.Struct):
    """The body of a callback."""

    type: Literal["approval.decision"]  # no event has this type, so none can be sent back as a decision
    data: _Decision


def _fitted(card: Card) -> Card:
    return card.fitted(lambda part: len("\n".join(part.lines(None))) <= WEBHOOK_CHARACTERS)


def _masked(subject: Subject, body: bytes | None) -> dict[str, object]:
    """The fields that can hold a secret. A body is given as it was sent, if it is text with nothing to hide."""
    mask = Mask()
    view = view_of(subject, body, mask, READ_BYTES)
    is_packed = any(name.lower() == "content-encoding" for name, _ in subject.headers)
    is_plain = view.is_whole and not (mask.hidden or is_packed or subject.body_cut)
    text = subject.body_preview if is_plain else "\n".join(view.lines)
    return {
        "url": subject.url and Mask().target(subject.url),
        "headers": headers_of(subject, Mask()),
        "labels": Mask().labels(subject.labels),
        "body_preview": text[:WEBHOOK_CHARACTERS],
        "body_cut": not view.is_whole or len(text) > WEBHOOK_CHARACTERS,
        "body_sha256": None if mask.hidden else subject.body_sha256,  # a password could be guessed from it
    }


class Webhook(Channel):
    """A program that gets every event, and may send decisions back."""

    async def deliver(self, notification: Notification) -> str:
        subject, card = notification.approval.read_subject(), _fitted(notification.card)
        data = notification.approval.as_shown() | _masked(subject, notification.body)
        data |= {"whole": not card.gaps, "link": notification.link, "text": "\n".join(card.lines(notification.link))}
        data["id"] = notification.reference
        del data["recent"], data["host_listed"]
        await self._send(notification.id, f"approval.{notification.state}", timestamp(notification.time), data)
        return "posted"

    async def alert(self, notice: str, alert: Alert) -> None:
        data = alerts.fields_of(alert) | {"text": "\n".join(alerts.lines_of(alert))}
        await self._send(notice, "violation", alert.time, data)

    async def _send(self, notice: str, kind: str, when: str, data: object) -> None:
        body = json.dumps({"type": kind, "timestamp": when, "data": data}).encode()
        headers = signatures.webhook_headers(await self._key(), notice, time.time(), body)
        (await self.client.send("POST", await self.url(), body, headers)).check()

    async def called_back(self, headers: Mapping[str, str], body: bytes, control: ControlClient) -> tuple[int, object]:
        if not signatures.is_signed_webhook(await self._key(), headers, body, time.time()):
            return BADLY_SIGNED
        try:
            data = msgspec.json.decode(body, type=_Callback).data
            seconds = None if data.allow_for is None else values.duration(data.allow_for)
        except (ValueError, RecursionError) as error:
            return 400, {"error": str(error)[:200]}
        decision = Decision(data.id, data.decision == "approve", data.reason, seconds, "pending", data.others)
        try:
            await control.click(decision, data.approver, self.spec.title, _fitted)
        except GatekeeperError as error:
            return 409, {"error": str(error)}
        return 200, {"id": data.id, "state": "approved" if decision.approve else "denied"}

    async def _key(self) -> bytes:
        return forms.webhook_key(await self.secret("secret"))
