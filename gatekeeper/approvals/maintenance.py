"""Expires and deletes old approvals, and cancels those of a dead daemon or a changed rule."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial

from gatekeeper.approvals.service import ApprovalService
from gatekeeper.approvals.store import spending, usage
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.ipc.messages.supervisor import Begin
from gatekeeper.policy.approval import SANDBOX_ENDED

_log = logging.getLogger(__name__)
_SWEEP_SECONDS = 1.0
_PRUNE_SECONDS = 3600.0


class Maintenance:
    """The background work on one daemon's approvals. What fails is tried again."""

    def __init__(self, service: ApprovalService) -> None:
        self._service = service
        self._store = service.store
        self._tasks = Tasks(essential=True)

    async def start(self, begin: Begin) -> None:
        """Takes over from earlier daemons and starts to sweep. A full disk delays the first, but stops no start."""
        try:
            await self._take_over(begin)
        except GatekeeperError:
            self._tasks.start(retry("taking over from earlier daemons", partial(self._take_over, begin)))
        self._tasks.start(self._sweep())

    def reconfigured(self) -> None:
        self._tasks.start(retry("applying a reload to the approvals", self.review))

    async def finish(self) -> None:
        with suppress(GatekeeperError):  # the next daemon writes over the log
            await self.erase_bodies()

    async def review(self) -> None:
        """Brings this daemon's approvals in line with a new configuration."""
        async with self._store.transaction():
            await self._store.outbox.distribute(self._store.get_intact)
            own = {name for _, name in await self._store.unfinished(math.inf)} & self._service.sandboxes.keys()
            for name in own:
                await self._review(name)
        for name in own:
            self._service.changed(name)

    async def erase_bodies(self) -> None:
        """Removes the last copies of the bodies that were deleted, or leaves that to the next sweep."""
        if self._store.has_deleted_bodies:
            self._store.has_deleted_bodies = not await self._store.database.empty_log()

    async def _take_over(self, begin: Begin) -> None:
        """Adopts or ends what dead daemons, and this one's earlier control process, left behind."""
        store, sandboxes = self._store, self._service.sandboxes
        is_serving = store.daemon.startswith("serve-")
        async with store.transaction():
            if is_serving and len(store.keys) > 1:  # in case they were rotated while none ran
                await store.use_keys(store.keys)
            if is_serving and not begin.running:  # so it knows every sandbox that there is
                await usage.forget_others(store.database, sandboxes, begin.as_of)
            await spending.take_over(store.database, [store.daemon, *begin.running], begin.as_of)
            for daemon, sandbox in await store.unfinished(begin.as_of):
                # A `serve` that is down may yet come back for its sandboxes.
                if daemon in begin.running or (daemon.startswith("serve-") and not is_serving):
                    continue
                if sandbox in sandboxes:
                    await store.adopt(sandbox)
                    await self._review(sandbox)
                else:
                    await store.cancel_all(sandbox, SANDBOX_ENDED)
                    await usage.forget(store.database, sandbox)
                await store.outbox.adopt(daemon)
            await store.outbox.distribute(store.get_intact)

    async def _review(self, name: str) -> None:
        """Cancels what a sandbox's rules no longer support, and tells any new channel what is pending."""
        live = await self._store.live(name)
        if (sandbox := self._service.sandboxes.get(name)) is not None:
            await self._store.cancel_outdated(live, sandbox.policy)
        for approval in live:
            if approval.state == "pending" and approval.announced and self._store.is_intact(approval):
                await self._store.outbox.announce(approval)
        await self._store.announce(name)

    async def _sweep(self) -> None:
        pruned = 0.0
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await retry("expiring approvals", self._expire)
            if time.time() - pruned > _PRUNE_SECONDS:
                pruned = time.time()
                await retry("deleting old approvals", self._prune)
            await retry("erasing the bodies of ended approvals", self.erase_bodies)

    async def _expire(self) -> None:
        async with self._store.transaction():
            sandboxes = await self._store.expire_due()
            for sandbox in sandboxes:
                await self._store.announce(sandbox)
        for sandbox in sandboxes:
            self._service.changed(sandbox)

    async def _prune(self) -> None:
        async with self._store.transaction():
            if dropped := await self._store.outbox.prune():
                _log.error("gave up on %d chat messages that could not be delivered in three days", dropped)
            await self._store.prune(self._service.settings.keep)
