"""Asking hosts for what the page shows. Any of them may be slow, gone or lying, which must affect no other."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks
from gatekeeper.ipc.messages.chat import FindApprovals, FoundApprovals, GetOverview, Overview
from gatekeeper.notify.control import ControlClient, Found
from gatekeeper.notify.hub import protocol
from gatekeeper.notify.hub.hosts import HostLink, Hosts
from gatekeeper.policy.approval import Approval

ROWS_OF_A_HOST = 10  # in the list of all hosts' approvals

_ANSWER_SECONDS = 5.0
_QUIET_SECONDS = 1.0  # with no further answer, after which a list is shown without the rest
_GRACE_SECONDS = 0.25  # for a host that failed the last time, once all others have answered
_FINDING_SECONDS = 60.0
_ROW_BYTES = 512 * limits.KIB  # on average, in a list
_LATEST_TIME = 2**36


class HostClient(ControlClient):
    """The page's calls to one host. What it answers is checked, and bears the name that it has proved."""

    def __init__(self, link: HostLink) -> None:
        super().__init__(link)
        self._node = link.node

    async def find(self, wanted: FindApprovals) -> Found:
        found = await self._peer.call(wanted, FoundApprovals)
        with suppress(*protocol.UNDECODABLE):
            if found.rows.size() <= wanted.limit * _ROW_BYTES and 0 <= found.pending <= found.total < 2**31:
                rows = msgspec.json.decode(found.rows.read_all(), type=list[Approval])[: wanted.limit]
                return Found(list(map(self._checked, rows)), found.total, found.pending)
        raise protocol.MalformedApproval(self._node)

    async def approval(self, person: str, approval_id: str) -> tuple[Approval | None, str | None]:
        with suppress(*protocol.UNDECODABLE):
            approval, barred = await super().approval(person, approval_id)
            if approval is None or approval.id == approval_id:
                return approval and self._checked(approval), barred
        raise protocol.MalformedApproval(self._node)

    def _checked(self, approval: Approval) -> Approval:
        approval = protocol.stamped(approval, self._node)
        times = approval.created, approval.expires, *(step.time or 0 for step in approval.read_history())
        if not all(0 <= each < _LATEST_TIME for each in times):
            raise protocol.MalformedApproval(self._node)
        return approval


class Pending(NamedTuple):
    """What waits for a person on all hosts."""

    approvals: list[Approval]
    more: dict[str, int]  # how many are left out, by host
    silent: list[str]  # connected hosts that gave no usable answer
    absent: int  # hosts that were connected once, and are not now
    is_new: bool  # this replica is, so hosts may not have found it yet


class HostRow(NamedTuple):
    """One line of the list of hosts. Without an overview, the host is absent or did not answer."""

    node: str
    version: str
    overview: Overview | None
    is_connected: bool
    last_seen: float
    sandboxes: int = 0  # of all its daemons
    differs: bool = False

    @property
    def health(self) -> str:
        if self.overview is None:
            return "not answering" if self.is_connected else "not connected"
        return "healthy" if self.overview.is_ready and not self.overview.problems else "unhealthy"


class Survey:
    """Asks many hosts at once. It remembers only which of them failed the last time, so as not to wait again."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._failing = WeakSet[HostLink]()
        self._calls = Tasks()
        self._started = time.monotonic()

    async def ask[R](
        self, links: Iterable[HostLink], question: Callable[[HostLink], Awaitable[R]], *, is_patient: bool = False
    ) -> dict[HostLink, R]:
        """The answers that came in time. With `is_patient`, every host has its full time."""
        answers: dict[HostLink, R] = {}

        async def ask_one(link: HostLink) -> None:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answers[link] = await question(link)
                self._failing.discard(link)
            except (GatekeeperError, TimeoutError):
                self._failing.add(link)

        calls = {link: self._calls.start(ask_one(link)) for link in links}
        awaited = {call for link, call in calls.items() if is_patient or link not in self._failing}
        while awaited:
            done, awaited = await asyncio.wait(awaited, timeout=None if is_patient else _QUIET_SECONDS)
            if not done:
                break
        if calls:
            await asyncio.wait(calls.values(), timeout=_GRACE_SECONDS)
        return dict(answers)

    async def pending(self, wanted: FindApprovals) -> Pending:
        """Every host's newest comes before any host's second, so that none can push another's off the page."""
        wanted = msgspec.structs.replace(wanted, state="pending", offset=0, limit=ROWS_OF_A_HOST)
        links = self._hosts.connected()
        answers = await self.ask(_all(links), lambda link: HostClient(link).find(wanted))
        ranked: list[tuple[int, Approval]] = []
        more = {}
        for node, own in links.items():
            found = [answers[link] for link in own if link in answers]
            # A host's daemons may share a database.
            rows = {row.id: row for each in found for row in each.approvals if row.state == "pending"}
            ranked += enumerate(shown := list(rows.values())[:ROWS_OF_A_HOST])
            if left_out := max([len(rows), *(each.pending for each in found)]) - len(shown):
                more[node] = left_out
        ranked.sort(key=lambda each: (each[0], -each[1].created))
        silent = sorted({link.node for link in _all(links) if link not in answers})
        absent = len(self._hosts.last_seen.keys() - links.keys())
        is_new = time.monotonic() - self._started < _FINDING_SECONDS
        return Pending([row for _, row in ranked], more, silent, absent, is_new)

    async def hosts(self) -> tuple[list[HostRow], str | None]:
        """Every host, those that need attention first; and the policy that more of them have than any other."""
        links = self._hosts.connected()
        answers = await self.ask(_all(links), lambda link: link.call(GetOverview(), Overview))
        counted = Counter(answers[own[0]].policy for own in links.values() if own[0] in answers).most_common(2)
        usual = counted[0][0] if counted and (len(counted) == 1 or counted[0][1] > counted[1][1]) else None
        rows = [
            HostRow(node, "", None, False, seen) for node, seen in self._hosts.last_seen.items() if node not in links
        ]
        for node, own in links.items():
            overview = answers.get(own[0])
            sandboxes = sum(answers[link].sandboxes for link in own if link in answers)
            differs = overview is not None and overview.policy != usual
            rows.append(HostRow(node, own[0].release, overview, True, own[0].heard, sandboxes, differs))
        return sorted(rows, key=lambda row: (row.health == "healthy", not row.differs, row.node)), usual


def _all(links: dict[str, list[HostLink]]) -> list[HostLink]:
    return [link for own in links.values() for link in own]
