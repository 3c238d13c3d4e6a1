"""One sandbox's budgets. They are kept here, so that proxy and broker draw on the same ones.

What is spent is saved before it is used, so that a kill refills no budget. While a sandbox is busy, a little more
than it has spent is saved, which spares most of its requests the wait. The exact amount follows once it pauses.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from contextlib import suppress

import msgspec

from gatekeeper.approvals.store import spending, usage
from gatekeeper.approvals.store.database import Database
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.ipc.messages.traffic import Spend, Spent
from gatekeeper.policy.budgets import Budgets, Measure, Overrun
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.spending import accounts
from gatekeeper.policy.spending.accounts import OF_TRAFFIC, Account

_log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.25
_AHEAD_SHARE = 64  # at most this fraction of a budget, and of what was spent, is saved ahead
_WAIT_SECONDS = 2.0  # for the database; after that, budgets are kept in memory until it works again

type _Key = tuple[str, Measure]
type _Saved = list[tuple[tuple[str, str], list[tuple[float, int]]]]


class Spending:
    """Charges one sandbox's budgets, and keeps the database up to date with them."""

    def __init__(self, policy: SandboxPolicy, database: Database) -> None:
        self._policy = policy
        self._database = database
        self._budgets = Budgets()
        self._spent = Counter[_Key]()  # in all, under this process
        self._covered = Counter[_Key]()  # how far that may go before the database knows too little
        self._last_spent: dict[_Key, float] = {}
        self._saver: asyncio.Task[None] | None = None
        self._tasks = Tasks(essential=True)
        self._is_awaited, self._attempt_ended = asyncio.Event(), asyncio.Event()
        self._is_failing = False
        self._turn = asyncio.Lock()  # so that the sandbox has one place in the queue for the database

    async def spend(self, message: Spend, *, may_waive: bool) -> Spent:
        """Charges the named rules' budgets. Raises Refused. With `may_waive`, an observed budget refuses nothing."""
        host_rules = self._policy.for_host(message.host, message.port)
        rules = host_rules.named(message.rules)
        if len(rules) != len(message.rules):
            raise Refused(refusal("a rule with a budget no longer applies", "Send it again."))
        own = [rule for rule in rules if rule.spec.budget is None or rule.spec.budget.per == "sandbox"]
        shared = host_rules.accounts([rule.name for rule in rules if rule not in own], OF_TRAFFIC)
        if shared:
            async with self._turn, self._database.transaction():
                waived = await self._spend_shared(shared, own, message, may_waive)
        else:
            waived = self._spend_own(own, message, may_waive)
        await self._until_saved()
        return Spent(waived)

    async def _spend_shared(
        self, shared: list[Account], own: list[Rule], message: Spend, may_waive: bool
    ) -> Verdict | None:
        """Shared budgets are in the database alone, since other daemons draw on them too."""
        amounts, now, waived = {"requests": message.requests, "bytes": message.size}, time.time(), None
        for account in shared:
            entries = await spending.entries(self._database, account, now)
            if past := accounts.overrun(account, entries, amounts[account.measure], now):
                if not (may_waive and account.is_observed):
                    raise Refused(past)
                waived = past
        waived = self._spend_own(own, message, may_waive) or waived
        for account in () if message.trial else shared:
            await spending.spend(self._database, account, amounts[account.measure], now)
        return waived

    def _spend_own(self, rules: list[Rule], message: Spend, may_waive: bool) -> Verdict | None:
        """Gives the refusal that observing set aside, if any."""
        amounts = message.requests, message.size, time.time()
        binding = [rule.spec for rule in rules if not (may_waive and rule.observed)]
        if overrun := self._budgets.overrun(binding, *amounts):
            raise Refused(_past(overrun))
        overrun = self._budgets.overrun((rule.spec for rule in rules), *amounts)
        if not message.trial:
            self._budgets.spend((rule.spec for rule in rules), *amounts)
            for rule in rules:
                self._note((rule.name, "requests"), message.requests)
                self._note((rule.name, "bytes"), message.size)
        return overrun and _past(overrun)

    async def _until_saved(self) -> None:
        """Wait until the database covers all that has been spent, unless it is failing."""
        if self._is_failing or self._spent <= self._covered:
            return
        spent = self._spent.copy()
        self._is_awaited.set()
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while not (self._is_failing or spent <= self._covered):
                    await self._attempt_ended.wait()
        except TimeoutError:
            self._is_failing = True

    def restore(self, saved: usage.SavedUsage) -> None:
        if saved.budgets:
            self._budgets.earlier = dict(msgspec.msgpack.decode(saved.budgets, type=_Saved))

    async def save(self) -> None:
        """Save the exact amounts, as the daemon stops."""
        self._last_spent.clear()
        try:
            if self._spent != self._covered:
                await self._write()
        except GatekeeperError as error:
            _log.error("the budgets of sandbox %s are not saved: %s", self._policy.sandbox.id, error)

    async def save_all(self) -> None:
        """Inside a transaction."""
        if self._spent or self._budgets.earlier:
            await usage.save_budgets(
                self._database, self._policy.sandbox.id, self._encoded(self._covered - self._spent)
            )

    async def stop_saving(self) -> None:
        await self._tasks.stop()

    def _note(self, key: _Key, amount: int) -> None:
        if amount and key in self._budgets.windows:
            self._spent[key] += amount
            self._last_spent[key] = time.monotonic()
            if self._saver is None or self._saver.done():
                self._saver = self._tasks.start(self._save_until_exact())

    async def _save_until_exact(self) -> None:
        while True:
            self._is_awaited.clear()
            await retry("saving budgets", self._write)
            if self._spent == self._covered:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_awaited.wait(), _PAUSE_SECONDS)

    async def _write(self) -> None:
        try:
            async with self._database.transaction():
                ahead = self._ahead()
                covered = self._spent + ahead
                self._covered &= covered
                await usage.save_budgets(self._database, self._policy.sandbox.id, self._encoded(ahead))
            self._covered, self._is_failing = covered, False
        except GatekeeperError:
            self._is_failing = True
            raise
        finally:
            self._attempt_ended.set()
            self._attempt_ended.clear()

    def _ahead(self) -> Counter[_Key]:
        windows, since = self._budgets.windows, time.monotonic() - _PAUSE_SECONDS
        busy = (key for key, when in self._last_spent.items() if when > since)
        return Counter({key: min(windows[key].quota.amount, self._spent[key]) // _AHEAD_SHARE for key in busy})

    def _encoded(self, ahead: Counter[_Key]) -> bytes:
        amounts = dict(self._budgets.earlier)
        for key, window in self._budgets.windows.items():
            amounts[key] = list(window.spent)
            if ahead[key] and window.spent:
                amounts[key].append((window.spent[-1][0], ahead[key]))
        return msgspec.msgpack.encode(list(amounts.items()))


def _past(overrun: Overrun) -> Verdict:
    advice = "Send less, or raise the rule's `budget`."
    if overrun.wait < math.inf:
        advice = "Wait for the budget to refill, or raise the rule's `budget`."
    return Verdict("deny", overrun.reason, (overrun.rule,), severity="high", next=advice, retry_after=overrun.wait)
