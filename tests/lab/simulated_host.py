"""A host with no daemon behind it, which speaks the hub's protocol and says whatever it is told to."""

import asyncio
import secrets
import time

import aiohttp
import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages import chat
from gatekeeper.ipc.messages.chat import Click, Deliver, Delivery, GetOwner, GetPosted, Posted
from gatekeeper.ipc.messages.commands import Listing
from gatekeeper.linux.files import sealed_file
from gatekeeper.notify.hub import protocol
from gatekeeper.notify.hub.link import Link
from gatekeeper.policy.approval import Approval, Subject


class SimulatedHost:
    """It takes every click. `heard` has all that the hub has asked, and `decided` when each click came."""

    def __init__(self, session: aiohttp.ClientSession, url: str, token: str):
        self.approvals: dict[str, tuple[Approval, bytes | None]] = {}
        self.heard = []
        self.decided: dict[str, float] = {}
        self._session, self._url, self._token = session, url, token

    async def connect(self, versions=(1,), daemon="serve-1") -> "SimulatedHost":
        headers = {"Authorization": f"Bearer {self._token}"}
        headers |= {protocol.DAEMON_HEADER: daemon, protocol.RELEASE_HEADER: "9.9"}
        url, offered = self._url + protocol.PATH, list(map(protocol.subprotocol, versions))
        self.socket = await self._session.ws_connect(url, headers=headers, protocols=offered, autoping=False)
        welcomed = asyncio.get_running_loop().create_future()

        async def welcome(message):
            welcomed.set_result(message)

        handlers = {protocol.Welcome: welcome, **dict.fromkeys((Click, GetPosted, GetOwner), self._answer)}
        handlers |= self.more_handlers()
        self.link = Link(self.socket, "the hub", handlers, 256, 1)
        self.running = asyncio.create_task(self.link.run())
        self.welcome = await asyncio.wait_for(welcomed, 60)
        return self

    def more_handlers(self) -> dict:
        return {}

    def ask(self, path="/deploy", body: bytes | None = None, subject=None, **fields) -> Approval:
        host, now = "api.forge.test", time.time()
        shown = Subject(
            "unproved", "root", "root", {}, "it asks", host, 443, True, None, "POST", f"https://{host}{path}"
        )
        shown = msgspec.structs.replace(shown, body_bytes=len(body or b""), stored_sha256="0", **subject or {})
        approval = Approval(
            *(secrets.token_hex(6), "0123456789ab", "deploys", None, host, "", "pending", 0, now, int(now) + 3600),
            *(None, None, msgspec.json.encode(shown).decode()),
        )
        approval = msgspec.structs.replace(approval, **fields)
        self.approvals[approval.id] = approval, body
        return approval

    async def offer(self, channel: str, approval: Approval, handle=None, state="pending", notice=None) -> Delivery:
        notice, content = notice or f"msg_{secrets.token_hex(12)}", Posted.of(*self.approvals[approval.id])
        return await self.link.call(Deliver(channel, notice, state, time.time(), content, handle), Delivery, 90)

    async def hand_over(self, *arguments, **options) -> Delivery:
        """Offers a message until it has had its turn, as a host does."""
        while (delivery := await self.offer(*arguments, **options)).is_untried:
            await asyncio.sleep(delivery.retry_after)
        return delivery

    async def _answer(self, message):
        self.heard.append(message)
        approval = message.decision.approval if isinstance(message, Click) else message.approval
        if approval not in self.approvals:
            raise GatekeeperError("there is no such approval")
        if isinstance(message, Click):
            self.decided[approval] = time.monotonic()
        return Posted.of(*self.approvals[approval]) if isinstance(message, GetPosted) else None


class ListedHost(SimulatedHost):
    """It also answers the page, for anyone, while `is_awake` is set. `rows` replaces its list's JSON."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.policy, self.rows, self.is_awake = "0123456789abcdef", None, asyncio.Event()
        self.is_awake.set()

    def more_handlers(self) -> dict:
        return {chat.FindApprovals: self._find, chat.GetOverview: self._overview, chat.GetApprovals: self._get}

    async def _find(self, wanted):
        await self.is_awake.wait()
        found = [approval for approval, _ in self.approvals.values()]
        rows = self.rows or msgspec.json.encode(found[wanted.offset :][: wanted.limit])
        return chat.FoundApprovals(sealed_file(rows), len(found), len(found))

    async def _overview(self, _):
        await self.is_awake.wait()
        return chat.Overview(self.policy, True, 3, [])

    async def _get(self, wanted):
        return Listing.of([(approval, None) for approval, _ in self.approvals.values()][:1])
