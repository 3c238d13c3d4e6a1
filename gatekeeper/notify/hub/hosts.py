"""The hub's side of the links: admitting hosts, and finding the one that a click is for."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Sequence

from aiohttp import hdrs, web
from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages.chat import Click, GetOwner, GetPosted, Posted
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.net.web_server import keep_open
from gatekeeper.notify.hub import protocol
from gatekeeper.notify.hub.link import FRAME_BYTES, Link, new_rate_limit
from gatekeeper.notify.hub.posting import Posting
from gatekeeper.notify.hub.tokens import NODE, BadToken, TokenCheck, is_listed
from gatekeeper.policy import schema
from gatekeeper.policy.budgets import Bucket
from gatekeeper.policy.hub import HubChannel

_log = logging.getLogger(__name__)
_RECHECK_SECONDS = 60.0
_RETURN_SECONDS = 6.0  # for which a click waits for a host that is connecting again
_OWNER_SECONDS = 5.0


class HostLink(Link):
    """The hub's link to one daemon. `node` has been proved; `daemon` and `release` are the host's word."""

    def __init__(
        self,
        socket: web.WebSocketResponse,
        node: str,
        handlers: Handlers,
        version: int,
        config: schema.Config,
        rate_limit: Bucket,
    ) -> None:
        # For each channel, a stored notice and an alert from memory; and a few tests and replies.
        backlog = 2 * len(config.notify) + 8
        super().__init__(socket, f"host {node}", handlers, backlog, version, rate_limit)
        self.node = node
        self.daemon = ""
        self.since = time.time()
        self._people = config.people

    async def call[R: Message](self, message: Message, reply: type[R], timeout: float = limits.CALL_SECONDS) -> R:
        return await super().call(self._named(message) if isinstance(message, Click) else message, reply, timeout)

    def _named(self, click: Click) -> Click:
        """Adds who the hub takes the person to be. Whether they may decide is for the host to say."""
        for name, person in self._people.items():
            if click.who == name if click.channel is None else click.who in person.chat:
                aliases = tuple(filter(None, (person.user, person.principal, person.sso)))
                return replace(click, person=name, aliases=aliases)
        return click


class Hosts:
    """The hosts that are connected to this replica."""

    def __init__(self, config: schema.Config, posting: Posting, checks: Sequence[TokenCheck]) -> None:
        self.last_seen = LRUCache[str, float](limits.HUB_LINKS)  # when each host's last link began or ended
        self._config = config
        self._posting = posting
        self._checks = checks
        self._welcome = protocol.Welcome(secrets.token_hex(8), __version__, list(map(HubChannel.of, config.notify)))
        self._links: dict[str, list[HostLink]] = {}
        self._rate_limits = LRUCache[str, Bucket](limits.HUB_LINKS)  # for all of a host's links, now and later
        self._count = 0
        self._arrived = asyncio.Event()
        self._logged = TTLCache[str, None](64, 60)

    def routes(self) -> list[web.RouteDef]:
        return [web.get(protocol.PATH, self._connect), web.get("/healthz", _healthy)]

    def links_of(self, node: str) -> list[HostLink]:
        """A host's links: those of `serve` before those of private daemons, and the newest first."""
        return sorted(self._links.get(node, ()), key=lambda link: (not link.daemon.startswith("serve-"), -link.since))

    def connected(self) -> dict[str, list[HostLink]]:
        return {node: self.links_of(node) for node in self._links}

    async def owner_of(self, node: str, approval: str) -> HostLink:
        """The link to the daemon that has an approval. Raises GatekeeperError if the host is not connected."""
        try:
            async with asyncio.timeout(_RETURN_SECONDS):
                while node not in self._links:
                    await self._arrived.wait()
        except TimeoutError:
            raise CallFailed(
                f"host {node} is not connected to the hub; try again, or decide at that host's terminal"
            ) from None
        if len(links := self.links_of(node)) > 1:
            asked = (link.call(GetOwner(approval), Done, _OWNER_SECONDS) for link in links)
            outcomes = await asyncio.gather(*asked, return_exceptions=True)
            links = [link for link, outcome in zip(links, outcomes, strict=True) if isinstance(outcome, Done)] or links
        return links[0]

    async def call[R: Message](self, message: Message, reply: type[R], timeout: float = limits.CALL_SECONDS) -> R:
        """Passes on a channel's call about an approval, which is named as ID@NODE."""
        if not isinstance(message, Click | GetPosted):
            raise CallFailed("the call is for no host in particular")
        reference = message.decision.approval if isinstance(message, Click) else message.approval
        approval, _, node = reference.partition("@")
        if not NODE.fullmatch(node):
            raise CallFailed("the id names no host; the hub's messages give it as ID@HOST")
        link = await self.owner_of(node, approval)
        if isinstance(message, Click):
            decision = replace(message.decision, approval=approval)
            return await link.call(replace(message, decision=decision), reply, timeout)
        answer = await link.call(replace(message, approval=approval), reply, timeout)
        if isinstance(answer, Posted):  # as it was posted, since its length decides what a message could show
            return replace(answer, approval=Posted.of(protocol.read_stamped(answer, node)[0], None).approval)
        return answer

    async def _connect(self, request: web.Request) -> web.StreamResponse:
        release, daemon = (_word(request, name) for name in (protocol.RELEASE_HEADER, protocol.DAEMON_HEADER))
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            version = protocol.agreed_version(request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, ""), release)
        except GatekeeperError as error:
            return self._refuse(request, 426, str(error))
        try:
            node = await self._identify(token)
        except BadToken as error:
            return self._refuse(request, 401, str(error))
        except GatekeeperError as error:
            return self._refuse(request, 503, f"the hub cannot check tokens now: {error}")
        if self._count >= limits.HUB_LINKS and node not in self._links:
            return self._refuse(request, 503, f"the hub has {limits.HUB_LINKS} links already")
        socket = web.WebSocketResponse(
            protocols=[protocol.subprotocol(version)],
            heartbeat=limits.HUB_HEARTBEAT_SECONDS,
            autoping=False,
            compress=False,
            max_msg_size=FRAME_BYTES,
        )
        await socket.prepare(request)
        keep_open(request)
        rate_limit = self._rate_limits.setdefault(node, new_rate_limit())
        link = HostLink(socket, node, self._posting.handlers(node), version, self._config, rate_limit)
        link.release, link.daemon = release, daemon
        transport = request.transport
        try:
            await self._serve(link, token)
            await link.hang_up()
        finally:
            if transport is not None:
                transport.abort()  # nothing else would end a connection that is not read from
        return socket

    async def _serve(self, link: HostLink, token: str) -> None:
        link.notify(self._welcome)
        (links := self._links.setdefault(link.node, [])).append(link)
        self._count += 1
        self.last_seen[link.node] = link.since
        if len(links) > limits.HUB_HOST_LINKS:
            self.links_of(link.node)[-1].close()
        self._arrived.set()
        self._arrived = asyncio.Event()
        checking = asyncio.create_task(self._keep_checking(link, token))
        try:
            if not (why := await link.run()).startswith("the connection"):
                self._log_once(f"dropped host {link.node}: {why}")
        finally:
            checking.cancel()
            links.remove(link)
            self._count -= 1
            self.last_seen[link.node] = time.time()
            if not links:
                del self._links[link.node]

    async def _identify(self, token: str) -> str:
        for check in self._checks:
            if (node := await check(token)) is not None:
                if is_listed(node, self._config.revoked):
                    raise BadToken(f"host {node} is revoked")
                return node
        raise BadToken("the token is not one of this hub's; make one with `gatekeeper hub token`")

    async def _keep_checking(self, link: HostLink, token: str) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            try:
                await self._identify(token)
            except GatekeeperError as error:
                if isinstance(error, BadToken):  # an outage of whoever checks tokens ends no link
                    link.close()

    def _refuse(self, request: web.Request, status: int, why: str) -> web.Response:
        self._log_once(f"refused a host at {request.remote}: {why}")
        return web.Response(status=status, text=f"{why}\n", headers={protocol.PROBLEM_HEADER: " ".join(why.split())})

    def _log_once(self, text: str) -> None:
        """Anyone can be refused, so only so many lines are written in a minute."""
        if text not in self._logged and len(self._logged) < self._logged.maxsize:
            self._logged[text] = None
            _log.error("%s", text)


async def _healthy(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def _word(request: web.Request, header: str) -> str:
    text = request.headers.get(header, "")
    return text if re.fullmatch(r"[A-Za-z0-9_.+-]{1,64}", text) else "unknown"
