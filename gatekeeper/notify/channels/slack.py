"""Slack: an app, whose messages have buttons and are edited in place, and a plain incoming webhook."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

import aiohttp
import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import OUTAGE_SECONDS, Job, Tasks
from gatekeeper.ipc.messages.fields import Id
from gatekeeper.notify import alerts, signatures
from gatekeeper.notify.card import Card
from gatekeeper.notify.channels import slack_blocks
from gatekeeper.notify.channels.base import BADLY_SIGNED, Channel, Notification, Payload, Reference
from gatekeeper.notify.channels.incoming import IncomingWebhook
from gatekeeper.notify.client import Client, ReadSecret, Undelivered, describe
from gatekeeper.notify.control import ControlClient
from gatekeeper.policy import schema
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.approval import Decision
from gatekeeper.policy.names import is_loopback

_log = logging.getLogger(__name__)
_API = "https://slack.com/api"
_ABOUT_ONE_MESSAGE = (
    "invalid_blocks",
    "invalid_blocks_format",
    "msg_too_long",
    "msg_blocks_too_long",
    "invalid_arguments",
)
_MESSAGE_GONE = ("message_not_found", "cant_update_message", "edit_window_closed")
_CLICKS_AT_ONCE = 256
_ANSWER_SECONDS = 2.0  # Slack waits three
_MALFORMED = (ValueError, RecursionError, LookupError)


class _Named(msgspec.Struct):
    """A user or a channel in an interaction."""

    id: Id


class _Action(msgspec.Struct):
    """The button that was clicked."""

    action_id: Literal["approve", "allow", "deny"]
    value: Reference
    block_id: str = ""  # the name of the channel that posted the button


class _Interaction(msgspec.Struct):
    """The fields of a click that are used."""

    type: Literal["block_actions"]
    user: _Named
    actions: tuple[_Action]
    channel: _Named | None = None


class _Envelope(msgspec.Struct):
    """One message of Socket Mode."""

    type: str
    envelope_id: str | None = None
    payload: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Refused(Undelivered):
    """Slack's API answered with an error code."""

    def __init__(self, error: object) -> None:
        self.code = error if isinstance(error, str) and re.fullmatch(r"[a-z_]{1,64}", error) else "an unknown error"
        super().__init__(f"Slack answered {self.code}", channel_wide=self.code not in _ABOUT_ONE_MESSAGE)


def _app_of(channel: schema.Channel) -> tuple[str | None, ...]:
    return channel.type, channel.api_url, channel.signing_secret, channel.app_token


class Slack(Channel):
    """A channel of a Slack app, which takes clicks by callback or Socket Mode.

    An app has one address or socket for all its clicks, so any of its channels takes those of the others.
    """

    def __init__(self, index: int, config: schema.Config, client: Client, read_secret: ReadSecret) -> None:
        super().__init__(index, config, client, read_secret)
        self._same_app = [other.title for other in config.notify if _app_of(other) == _app_of(self.spec)]
        self._clicks, self._answers = Tasks(), Tasks()

    async def deliver(self, notification: Notification) -> str:
        buttons = self.spec.title if self.spec.has_buttons else None
        payload = slack_blocks.layout(
            notification.card, notification.link, buttons=buttons, value=notification.reference
        )
        if notification.handle is not None:
            channel, _, stamp = notification.handle.partition(" ")
            content = {key: payload[key] for key in ("text", "blocks", "parse")}
            try:
                await self._call("chat.update", {"channel": channel, "ts": stamp, **content})
                return notification.handle
            except _Refused as refused:
                if refused.code not in _MESSAGE_GONE:
                    raise
        posted = await self._call("chat.postMessage", {"channel": self.spec.channel, **payload})
        return f"{posted.get('channel')} {posted.get('ts')}"[:256]

    async def alert(self, notice: str, alert: Alert) -> None:
        payload = slack_blocks.of_lines(alerts.lines_of(alert))
        await self._call("chat.postMessage", {"channel": self.spec.channel, **payload})

    async def called_back(self, headers: Mapping[str, str], body: bytes, control: ControlClient) -> tuple[int, object]:
        if self.spec.signing_secret is None:
            return await super().called_back(headers, body, control)
        if not signatures.is_signed_by_slack(await self.secret("signing_secret"), headers, body, time.time()):
            return BADLY_SIGNED
        with suppress(*_MALFORMED):
            await self._passed_on(self._clicked(parse_qs(body.decode())["payload"][0].encode(), control))
        return 200, None

    async def listen(self, control: ControlClient) -> None:
        if self.spec.app_token is None or self.spec.title != self._same_app[0]:
            return
        failures = 0
        with Job(f"Socket Mode of channel '{self.spec.title}'", OUTAGE_SECONDS) as job:
            while True:
                began = time.monotonic()
                try:
                    await self._take_envelopes(control, job)
                    wait = 0.0
                except (GatekeeperError, aiohttp.ClientError, OSError, *_MALFORMED) as error:
                    _log.error("channel '%s': Socket Mode: %s", self.spec.title, describe(error))
                    job.failed(describe(error))
                    wait = error.retry_after if isinstance(error, Undelivered) else 0
                failures = 0 if time.monotonic() - began > 60 else min(failures + 1, 8)
                await asyncio.sleep(max(wait, 0.25 * 2**failures))

    async def check_listening(self) -> None:
        try:
            if self.spec.app_token is not None:
                await self._socket_url()
        except GatekeeperError as error:
            raise Undelivered(f"Socket Mode fails: {error}") from None

    async def _socket_url(self) -> str:
        url = str((await self._call("apps.connections.open", {}, "app_token")).get("url"))
        if not url.startswith("wss://") and not is_loopback(urlsplit(url).hostname or ""):
            raise Undelivered("Slack gave a socket that is not encrypted")
        return url

    async def _take_envelopes(self, control: ControlClient, job: Job) -> None:
        async with await self.client.open_websocket(await self._socket_url()) as socket:
            job.succeeded()
            async for message in socket:
                if message.type != aiohttp.WSMsgType.TEXT:
                    return
                envelope = msgspec.json.decode(message.data, type=_Envelope)
                if envelope.type == "disconnect":
                    return
                deciding = None
                if envelope.type == "interactive":
                    with suppress(*_MALFORMED):
                        deciding = self._clicked(bytes(envelope.payload), control)
                if envelope.envelope_id is not None and deciding is not None:
                    self._answers.start(self._acknowledge(socket, envelope.envelope_id, deciding))
                elif envelope.envelope_id is not None:
                    await self._acknowledge(socket, envelope.envelope_id, None)

    async def _acknowledge(
        self, socket: aiohttp.ClientWebSocketResponse, envelope: str, deciding: asyncio.Task[None] | None
    ) -> None:
        await self._passed_on(deciding)
        with suppress(aiohttp.ClientError, OSError):  # whoever reads the socket finds that it has ended
            await socket.send_json({"envelope_id": envelope})

    async def _passed_on(self, deciding: asyncio.Task[None] | None) -> None:
        """On the hub, Slack is answered once the host has, so that it shows an error if the hub dies with a click."""
        if deciding is not None and self.is_on_hub:
            await asyncio.wait([deciding], timeout=_ANSWER_SECONDS)

    def _clicked(self, payload: bytes, control: ControlClient) -> asyncio.Task[None] | None:
        interaction = msgspec.json.decode(payload, type=_Interaction)
        [action] = interaction.actions
        if action.action_id == "allow":  # a button that gives no count has announced no other request
            approval, seconds, others = [*action.value.split(" "), "0"][:3]
            decision = Decision(approval, True, allow_for=float(seconds), made_for="pending", others=int(others))
        else:
            decision = Decision(action.value, action.action_id == "approve", made_for="pending")
        if len(self._clicks) >= _CLICKS_AT_ONCE:
            return None
        return self._clicks.start(self._decide(interaction, decision, control))

    async def _decide(self, interaction: _Interaction, decision: Decision, control: ControlClient) -> None:
        [action], who = interaction.actions, interaction.user.id
        posted_by = action.block_id if action.block_id in self._same_app else self.spec.title
        try:
            await control.click(decision, who, posted_by, slack_blocks.fitted)
        except GatekeeperError as error:
            channel = interaction.channel.id if interaction.channel else self.spec.channel
            text = slack_blocks.escaped(f"Nothing was changed: {error}.")
            with suppress(GatekeeperError):
                await self._call("chat.postEphemeral", {"channel": channel, "user": who, "text": text})

    async def _call(self, method: str, content: Payload, token: str = "token") -> dict[str, Any]:
        url = f"{(self.spec.api_url or _API).rstrip('/')}/{method}"
        headers = {"Authorization": f"Bearer {await self.token(token)}"}
        reply = (await self.client.send("POST", url, msgspec.json.encode(content), headers)).check()
        if reply.content.get("ok") is not True:
            raise _Refused(reply.content.get("error"))
        return reply.content


class SlackWebhook(IncomingWebhook):
    """Slack's incoming webhook, whose messages have no buttons."""

    @staticmethod
    def message(lines: list[str], link: str | None) -> Payload:
        return slack_blocks.of_lines(lines)

    @classmethod
    def layout(cls, card: Card, link: str | None, *, brief: bool) -> Payload:
        return slack_blocks.layout(card, link, buttons=None, brief=brief)
