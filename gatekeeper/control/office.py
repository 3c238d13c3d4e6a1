"""All in control that involves a person: approvals, alerts, and the outbox that carries both."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from gatekeeper import limits
from gatekeeper.config.schema import Config
from gatekeeper.control.courier import Courier
from gatekeeper.control.desk import Desk
from gatekeeper.control.ledger import Ledger
from gatekeeper.control.outbox import Outbox
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.sentry import Sentry
from gatekeeper.control.store import RETRY_SECONDS, Store
from gatekeeper.control.upkeep import Upkeep
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Peer
from gatekeeper.policy.people import People
from gatekeeper.records.journal import Journal
from gatekeeper.tasks import Tasks

_log = logging.getLogger(__name__)


class Office:
    """`changed` is told of a sandbox whose approvals have; `cut` cuts one off, for a reason."""

    desk: Desk

    def __init__(
        self,
        daemon: str,
        owner: str,
        keys: list[bytes],
        store: Store,
        journal: Journal,
        chat: Peer,
        sandboxes: dict[str, ControlledSandbox],
        changed: Callable[[str], None],
        cut: Callable[[str, str], Coroutine[Any, Any, None]],
    ) -> None:
        self._owner = owner
        self._store = store
        self._chat = chat
        self._sandboxes = sandboxes
        self._changed = changed
        self._outbox = Outbox(daemon)
        self.ledger = Ledger(keys, daemon, self._outbox)
        self.upkeep = Upkeep(store, self.ledger, self._outbox, changed)
        self._sentry = Sentry(journal, store, self._outbox, sandboxes, cut)
        self._couriers: dict[str, tuple[Courier, asyncio.Task[None]]] = {}
        self._tasks = Tasks()

    def configure(self, config: Config) -> None:
        self.desk = Desk(config, People(config, self._owner), self._store, self.ledger, self._sandboxes, self._changed)
        self.ledger.most_announced = config.approvals.max_announced
        self.upkeep.keep = config.approvals.keep
        self._sentry.thresholds = config.cut
        self._outbox.configure(config.notify)

    async def open(self, begin: messages.Begin) -> None:
        if len(self.ledger.keys) > 1 and self.ledger.daemon.startswith("serve-"):
            await self.upkeep.use_keys(self.ledger.keys)  # in case they were rotated while none ran
        if not await self._take_over(begin):
            self._tasks.start(self._take_over_later(begin))
        self._tasks.start(self.upkeep.run())
        self._tasks.start(self._sentry.run())
        self._hire_couriers()

    async def _take_over(self, begin: messages.Begin) -> bool:
        """It only tidies, so a full disk need not keep control from starting."""
        try:
            await self.upkeep.take_over(begin, self._sandboxes)
        except GatekeeperError as error:
            _log.error("%s", error)
            return False
        return True

    async def _take_over_later(self, begin: messages.Begin) -> None:
        while not await self._take_over(begin):
            await asyncio.sleep(RETRY_SECONDS)
        for queued in self._outbox.queued.values():  # it may have adopted messages
            queued.set()

    def reconfigure(self, config: Config) -> None:
        self.configure(config)
        if self._hire_couriers():
            self._tasks.start(self.upkeep.tell_new_channels(list(self._sandboxes)))

    async def close(self) -> None:
        """Send what can still be sent."""
        if self._sentry.is_wanted:
            await self._sentry.look(is_last=True)
        for courier, _ in self._couriers.values():
            courier.hurry()
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.FAREWELL_SECONDS):
                for courier, _ in self._couriers.values():
                    await courier.idle.wait()

    def _hire_couriers(self) -> bool:
        for key in self._couriers.keys() - self._outbox.channels.keys():
            self._couriers.pop(key)[1].cancel()
        for key in self._outbox.channels.keys() - self._couriers.keys():
            courier = Courier(key, self._outbox, self.ledger, self._store, self._chat)
            self._couriers[key] = courier, self._tasks.start(courier.run())
        return bool(self._couriers)
