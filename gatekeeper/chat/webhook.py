"""Standard Webhooks: signed events out, signed decisions back."""

import json
import time
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from gatekeeper.alert import Alert
from gatekeeper.approval import timestamp
from gatekeeper.chat import alerts, layouts, signatures
from gatekeeper.chat.card import card_of, notable_headers
from gatekeeper.chat.channel import BADLY_SIGNED, Channel, Decide, News
from gatekeeper.config import values
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.sources import forms

_PREVIEW_CHARACTERS = 2048


class _Decision(msgspec.Struct, forbid_unknown_fields=True):
    id: messages.Id
    decision: Literal["approve", "deny"]
    approver: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    reason: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    allow_for: str | None = None


class _Callback(msgspec.Struct):
    type: Literal["approval.decision"]  # no event has this type, so none can be sent back as a decision
    data: _Decision


class Webhook(Channel):
    async def deliver(self, news: News) -> str:
        approval, subject = news.approval, news.approval.read_subject()
        data = approval.as_shown() | {
            "headers": notable_headers(subject),
            "body_preview": subject.body_preview[:_PREVIEW_CHARACTERS],
            "body_cut": subject.body_cut or len(subject.body_preview) > _PREVIEW_CHARACTERS,
            "link": news.link,
            "text": "\n".join(layouts.plain(card_of(approval), approval, news.link)),
        }
        del data["recent"], data["host_listed"]
        await self._send(news.id, f"approval.{news.state}", timestamp(news.time), data)
        return "posted"

    async def alert(self, notice: str, alert: Alert) -> None:
        data = alerts.fields_of(alert) | {"text": "\n".join(alerts.lines_of(alert))}
        await self._send(notice, "violation", alert.time, data)

    async def _send(self, notice: str, kind: str, when: str, data: object) -> None:
        body = json.dumps({"type": kind, "timestamp": when, "data": data}).encode()
        headers = signatures.webhook_headers(await self._key(), notice, time.time(), body)
        (await self.client.send("POST", await self.url(), body, headers)).check()

    async def called_back(self, headers: Mapping[str, str], body: bytes, decide: Decide) -> tuple[int, object]:
        if not signatures.is_signed_webhook(await self._key(), headers, body, time.time()):
            return BADLY_SIGNED
        try:
            data = msgspec.json.decode(body, type=_Callback).data
            seconds = None if data.allow_for is None else values.duration(data.allow_for)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return 400, {"error": str(error)[:200]}
        decision = messages.Decision(data.id, data.decision == "approve", data.reason, seconds)
        try:
            await decide(messages.Click(decision, data.approver, self.spec.title))
        except GatekeeperError as error:
            return 409, {"error": str(error)}
        return 200, {"id": data.id, "state": "approved" if decision.approve else "denied"}

    async def _key(self) -> bytes:
        return forms.webhook_key(await self.secret("secret"))
