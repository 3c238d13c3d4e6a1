"""A host's side of the hub. It runs in the host's chat process, so that control never parses the hub's stream."""

import asyncio
import hashlib
import logging
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import aiohttp
from cachetools import TTLCache
from msgspec.structs import replace

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import OUTAGE_SECONDS, Job, Tasks, until_first
from gatekeeper.core.text import clipped
from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.ipc.channel import Handler, Peer
from gatekeeper.ipc.messages.chat import Click, Deliver, DeliverAlert, Delivery, GetPosted, HubChannels, Posted
from gatekeeper.ipc.messages.commands import TestChannel
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.notify.client import Client, ReadSecret, describe
from gatekeeper.notify.hub import protocol
from gatekeeper.notify.hub.link import FRAME_BYTES, Link
from gatekeeper.policy import schema
from gatekeeper.policy.hub import PREFIX

_log = logging.getLogger(__name__)
_LOOKUP_SECONDS = 5.0
_LONGEST_REDIAL_SECONDS = 5.0
_REFUSED_SECONDS = 15.0  # before a hub that has refused this host is tried again
_ABSENT_SECONDS = 15.0  # for which a notice waits here for a replica, before control is told
_SHUNNED_SECONDS = 60.0  # for which a replica that failed with a channel is the last choice for it
_CALLS_AT_ONCE = 256


class _Refused(GatekeeperError):
    """The hub has said why it does not serve this host. That lasts until someone acts."""


class Uplink:
    """Keeps a link to every replica of the hub. It hands each notice to one, and relays their calls to control."""

    def __init__(self, hub: schema.Hub, daemon: str, client: Client, read_secret: ReadSecret, control: Peer) -> None:
        self._url = hub.url + protocol.PATH
        self._daemon = daemon
        self._client = client
        self._read_secret = read_secret
        self._control = control
        self._replicas: dict[Link, protocol.Welcome] = {}
        self._addresses: list[str | None] = []  # None leaves the look-up to the corporate proxy
        self._changed = asyncio.Event()  # set, and replaced, when a replica comes or goes
        self._told = asyncio.Event()  # control knows the channels
        self._shunned = TTLCache[str, str](256, _SHUNNED_SECONDS)
        self._problem = "no connection has been made yet"
        self._outage, self._refusal = Job("the hub", OUTAGE_SECONDS), Job("the hub")
        self._tasks = Tasks(essential=True)

    def start(self) -> None:
        self._tasks.start(self._find_replicas())
        self._tasks.start(self._tell_control())

    async def stop(self) -> None:
        await self._tasks.stop()

    def counts(self) -> Mapping[tuple[str, ...], int]:
        return {("hub_replicas",): len({welcome.replica for welcome in self._replicas.values()})}

    async def send(self, message: Deliver | DeliverAlert | TestChannel) -> Delivery:
        """Hands a notice for one of the hub's channels to a replica."""
        name = message.channel.removeprefix(PREFIX)
        if (link := self._choose(name)) is None:
            with suppress(TimeoutError):  # the notice may be out of date by then, so control makes it anew
                await asyncio.wait_for(self._changed.wait(), _ABSENT_SECONDS)
            return Delivery(problem=f"the hub is not connected: {self._problem}", is_untried=True)
        replica = self._replicas[link].replica
        if isinstance(message, Deliver):
            message = replace(message, content=protocol.for_chat(message.content))
        try:
            delivery = await link.call(replace(message, channel=name), Delivery)
        except CallFailed as error:  # this message may be the cause, so it must not stay at the head of the queue
            return Delivery(problem=str(error))
        if delivery.channel_wide and not delivery.retry_after:
            self._shunned[name] = replica
        return delivery

    async def test(self, message: TestChannel) -> Delivery:
        """Like `send`, but it waits for a turn that comes soon, and never for the hub."""
        if not self._replicas:
            return Delivery(problem=f"the hub is not connected: {self._problem}")
        deadline = time.monotonic() + _ABSENT_SECONDS
        while (delivery := await self.send(message)).is_untried and time.monotonic() + delivery.retry_after < deadline:
            await asyncio.sleep(delivery.retry_after)
        return delivery

    def _choose(self, channel: str) -> Link | None:
        """Every host picks the same replica for a channel, so that one replica keeps its pace."""
        ranks = {
            link: (welcome.replica == self._shunned.get(channel), _digest(welcome.replica + channel))
            for link, welcome in self._replicas.items()
            if any(each.name == channel for each in welcome.channels) and not link.closed.is_set()
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    async def _find_replicas(self) -> None:
        dialling: dict[str | None, asyncio.Task[None]] = {}
        while True:
            try:
                found = await self._client.addresses_of(urlsplit(self._url).hostname or "")
                self._addresses = sorted(found, key=str)[: limits.HUB_REPLICAS]
            except GatekeeperError as error:  # the addresses that were known are still tried
                self._failed(error)
            dialling = {address: task for address, task in dialling.items() if not task.done()}
            for address in set(self._addresses) - dialling.keys():
                dialling[address] = self._tasks.start(self._stay_connected(address))
            await asyncio.sleep(_LOOKUP_SECONDS)

    async def _stay_connected(self, address: str | None) -> None:
        """A link outlasts its address in the DNS, since clicks may still land there."""
        wait = 0.25
        while address in self._addresses:
            began = time.monotonic()
            try:
                await self._connect(address)
            except (GatekeeperError, aiohttp.ClientError, OSError, ValueError) as error:
                self._failed(error)
                wait = _REFUSED_SECONDS if isinstance(error, _Refused) else min(2 * wait, _LONGEST_REDIAL_SECONDS)
            if time.monotonic() - began > _REFUSED_SECONDS:
                wait = 0.5
            await asyncio.sleep(wait * random.uniform(0.5, 1))

    async def _connect(self, address: str | None) -> None:
        socket, version = await self._dial(address)

        async def welcomed(welcome: protocol.Welcome) -> None:
            if not link.closed.is_set():
                link.release, self._replicas[link] = welcome.release, welcome
                self._problem = "no replica has this channel"
                self._outage.succeeded()
                self._refusal.succeeded()
                self._note_change()

        handlers: dict[type[Message], Handler] = {protocol.Welcome: welcomed}
        handlers |= {kind: partial(self._relay, reply) for kind, reply in protocol.RELAYED.items()}
        link = Link(socket, "the hub", handlers, _CALLS_AT_ONCE, version)
        try:
            why = await link.run()
        finally:
            self._replicas.pop(link, None)
            self._note_change()
            await link.hang_up()
        raise GatekeeperError(why)

    async def _dial(self, address: str | None) -> tuple[aiohttp.ClientWebSocketResponse, int]:
        """A socket to a replica, and the version of the protocol that it chose."""
        try:
            token = one_line(await self._read_secret(schema.HUB_TOKEN)).decode("latin-1")
        except SecretUnavailable as error:
            raise _Refused(f"the source of `hub.token` {error}") from None
        headers = {
            "Authorization": f"Bearer {token}",
            protocol.RELEASE_HEADER: __version__,
            protocol.DAEMON_HEADER: self._daemon,
        }
        versions = {protocol.subprotocol(version): version for version in protocol.VERSIONS}
        try:
            socket = await self._client.open_websocket(
                self._url,
                address,
                headers=headers,
                protocols=list(versions),
                heartbeat=limits.HUB_HEARTBEAT_SECONDS,
                autoping=False,
                max_msg_size=FRAME_BYTES,
            )
        except aiohttp.WSServerHandshakeError as error:
            if (why := error.headers and error.headers.get(protocol.PROBLEM_HEADER)) is None:
                raise GatekeeperError(f"`hub.url` answered {error.status}, and not as a hub does") from None
            kind = GatekeeperError if error.status == 503 else _Refused
            raise kind(f"it refuses this host: {clipped(str(why), 240)}") from None
        if socket.protocol is None:
            await socket.close()
            raise GatekeeperError("`hub.url` chose no version of the hub's protocol")
        return socket, versions[socket.protocol]

    def _failed(self, error: Exception) -> None:
        if self._replicas:  # one is enough
            return
        if (problem := describe(error)) != self._problem:
            _log.error("the hub: %s", problem)
        self._problem = problem
        self._outage.failed(problem)
        if isinstance(error, _Refused):
            self._refusal.failed(problem)

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _tell_control(self) -> None:
        """Keeps control, and any that replaces it, informed of the channels. They stay while the hub is down."""
        channels: HubChannels | None = None
        while True:
            changed = self._changed
            if self._replicas:
                named = {each.name: each for welcome in self._replicas.values() for each in welcome.channels}
                channels = HubChannels(list(named.values()))
            try:
                control = await self._control.channel()
                if channels is not None:
                    await control.call(channels, Done)
                    self._told.set()
            except CallFailed:
                await asyncio.sleep(1)
                continue
            await until_first(changed.wait(), control.closed.wait())
            if control.closed.is_set():
                self._told.clear()

    async def _relay(self, reply: type[Message], message: Message) -> Message:
        if isinstance(message, Click | GetPosted) and message.channel is not None:
            message = replace(message, channel=PREFIX + message.channel)  # so it cannot be one of the host's own
            with suppress(TimeoutError):
                await asyncio.wait_for(self._told.wait(), limits.RESTART_SECONDS)
        answer = await self._control.call(message, reply)
        return protocol.for_chat(answer) if isinstance(answer, Posted) else answer


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
