"""Reserving for calls to models, and settling them: their budgets, their records and their totals."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache
from msgspec.structs import asdict

from gatekeeper.approvals.store import spending
from gatekeeper.approvals.store.database import Database
from gatekeeper.approvals.store.usage import SavedUsage
from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.ipc.messages.launch import GetTotals, Totals
from gatekeeper.ipc.messages.spending import AboutCall, Reserve, Reserved, Settle
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.spending import accounts, checks, prices
from gatekeeper.policy.spending.accounts import OF_MODELS, Account
from gatekeeper.policy.spending.costs import Pricing, Used
from gatekeeper.policy.spending.estimates import CallEnding

_log = logging.getLogger(__name__)
OTHER = "(other)"
_CROWDED_RETRY_SECONDS = 10
_ENDING_SECONDS = 5.0  # how long a launcher waits for the last calls of its sandbox
_REMEMBERED = 1024  # sandboxes that have ended


class Accounting:
    """What all of a daemon's sandboxes share: the prices, and the counts for the metrics."""

    def __init__(self, database: Database, daemon: str) -> None:
        self.database = database
        self.daemon = daemon
        self.counts: dict[tuple[str, str], Counter[str]] = {}  # by principal and model
        self.running: dict[str, ModelSpending] = {}
        self.ended = FIFOCache[str, Totals](_REMEMBERED)
        self._loading: asyncio.Task[object] | None = None

    async def load_prices(self) -> None:
        """In a thread, so that the other sandboxes' dials go on meanwhile."""
        self._loading = self._loading or asyncio.create_task(asyncio.to_thread(prices.load))
        await asyncio.shield(self._loading)

    def count(self, principal: str, used: Used) -> None:
        """A model is counted under the name of its price, which a sandbox cannot make up."""
        key = principal, used.priced_as or OTHER
        if key not in self.counts and len(self.counts) >= limits.SPENDING_SERIES:
            key = OTHER, OTHER
        amounts = {"calls": 1, "input": used.usage.input, "output": used.usage.output, "usd": used.usd or 0}
        self.counts.setdefault(key, Counter()).update(amounts)

    async def totals(self, message: GetTotals) -> Totals:
        if (sandbox := self.running.get(message.sandbox)) is None:
            return self.ended.get(message.sandbox, Totals())
        with suppress(TimeoutError):  # the daemon may have noticed the end before the launcher said so
            await asyncio.wait_for(sandbox.is_closed.wait(), _ENDING_SECONDS)
        return sandbox.totals


class _Charge(NamedTuple):
    """A settlement that the database is yet to be told of."""

    call: str | None  # whose reservation it replaces
    accounts: Sequence[Account]  # to be charged, if there was none
    amounts: dict[str, int]


class ModelSpending:
    """One sandbox's calls to models. It has one transaction at a time, so it cannot fill the database's queue."""

    def __init__(self, policy: SandboxPolicy, recorder: Recorder, accounting: Accounting) -> None:
        self.totals = Totals()
        self.is_closed = asyncio.Event()
        self._policy = policy
        self._recorder = recorder
        self._accounting = accounting
        self._database = accounting.database
        self._turn = asyncio.Lock()
        self._reserving: set[str] = set()
        self._open: dict[str, tuple[str, Reserve]] = {}  # with the role of the worker that has each
        self._unsaved: list[_Charge] = []
        self._saved_totals = self.totals
        self._tasks = Tasks(essential=True)
        self._saver: asyncio.Task[None] | None = None
        accounting.running[policy.sandbox.id] = self

    def restore(self, saved: SavedUsage) -> None:
        if saved.model_totals:
            self.totals = self._saved_totals = msgspec.msgpack.decode(saved.model_totals, type=Totals)

    async def save_all(self) -> None:
        """Inside a transaction."""
        if self.totals != Totals():
            encoded = msgspec.msgpack.encode(self.totals)
            await spending.save_totals(self._database, self._policy.sandbox.id, encoded, time.time())

    async def reserve(self, message: Reserve, worker: str) -> Reserved:
        """Raises Refused. For the proxy, whose requests have no credential, an observed budget refuses nothing."""
        self._reserving.add(message.call)
        try:
            async with self._turn:
                await self._accounting.load_prices()
                async with self._database.transaction():
                    saved = await self._write_unsaved()
                    answer = await self._admit(message, may_waive=worker == "proxy")
                del self._unsaved[:saved]
                if isinstance(answer, Verdict):
                    raise Refused(answer)
                if not (answer.crowded or message.trial):
                    self._open[message.call] = worker, message
                return answer
        finally:
            self._reserving.discard(message.call)

    async def settle(self, message: Settle) -> None:
        if message.call in self._reserving:  # its client left while it was being reserved
            async with self._turn:
                pass
        await self._accounting.load_prices()
        self._settle(message)

    def abandon(self, worker: str | None = None) -> None:
        """Charge in full the open calls of a worker that has died, or of all."""
        for holder, reserve in list(self._open.values()):
            if worker in (None, holder):
                about = {name: getattr(reserve, name) for name in AboutCall.__struct_fields__}
                self._settle(Settle(**about, ending=CallEnding("unknown"), is_reserved=True))

    def close(self) -> None:
        self.abandon()
        sandbox = self._policy.sandbox.id
        self._accounting.running.pop(sandbox, None)
        if self.totals.calls:
            self._accounting.ended[sandbox] = self.totals
        self.is_closed.set()

    async def until_saved(self) -> None:
        await self._tasks.wait()

    async def save(self) -> None:
        """Give the last settlements a moment to reach the database, as the daemon stops."""
        self.abandon()
        await self._tasks.wait(_ENDING_SECONDS)

    async def _admit(self, message: Reserve, *, may_waive: bool) -> Reserved | Verdict:
        host_rules, now = self._policy.for_host(message.host, message.port), time.time()
        if self.is_closed.is_set() or len(host_rules.named(message.rules)) != len(message.rules):
            return refusal("a rule with a budget no longer applies", "Send it again.")
        if len(self._open) >= limits.OPEN_CALLS:
            return refusal(f"the sandbox has {limits.OPEN_CALLS} calls to models open", "Send fewer at once.")
        pricing, drawn_on = self._pricing(message), host_rules.accounts(message.rules, OF_MODELS)
        least, most = pricing.least(message.size)._asdict(), pricing.most(message.size)._asdict()
        refusals, waived, crowded = [], None, None
        for account in drawn_on:
            entries, needed = await spending.entries(self._database, account, now), least[account.measure]
            past = checks.unpriced([account], pricing, message.size) or accounts.overrun(account, entries, needed, now)
            if may_waive and account.is_observed:
                waived = waived or past
            elif past:
                refusals.append(past)
            elif accounts.is_crowded(account, entries, needed, now):
                reason = f"calls that are under way have reserved all that is left of {account.title}"
                crowded = account.refusal(reason, "Send it again once they have ended.", _CROWDED_RETRY_SECONDS)
        if refusals:
            return max(refusals, key=lambda verdict: (verdict.retry_after is None, verdict.retry_after))
        for account in () if crowded or message.trial else drawn_on:
            call, daemon = self._key(message), self._accounting.daemon
            await spending.reserve(self._database, account, call, most[account.measure], daemon, now)
        return Reserved(crowded, waived, most["usd"] or most["tokens"])

    def _settle(self, message: Settle) -> None:
        self._open.pop(message.call, None)
        drawn_on: list[Account] = []
        if not message.is_reserved:
            with suppress(Refused):
                drawn_on = self._policy.for_host(message.host, message.port).accounts(message.rules, OF_MODELS)
        may_estimate = message.is_reserved or bool(drawn_on and message.size.models)
        parts = self._pricing(message).used(message.size, message.ending, may_estimate=may_estimate)
        amounts = {"tokens": sum(used.usage.tokens for used in parts), "usd": sum(used.usd or 0 for used in parts)}
        if message.is_reserved or drawn_on:
            self._unsaved.append(_Charge(self._key(message) if message.is_reserved else None, drawn_on, amounts))
        doubt = None if message.ending.how == "reported" else "estimated" if may_estimate else "incomplete"
        for used in parts:
            self._note(message, used, doubt)
        if self._saver is None or self._saver.done():
            self._saver = self._tasks.start(retry("saving what models have cost", self._save))

    def _note(self, message: Settle, used: Used, doubt: str | None) -> None:
        usage, doubts = used.usage, {doubt: True} if doubt else {}
        tokens = {"input_tokens": usage.input, "output_tokens": usage.output}
        sums = Counter(asdict(self.totals))
        sums.update({"calls": 1, **tokens, "usd": used.usd or 0, "unpriced": int(used.usd is None), **doubts})
        self.totals = Totals(**{key: min(value, 2**62) for key, value in sums.items()})
        self._accounting.count(self._policy.sandbox.principal, used)
        fields = {
            "about": message.crossing,
            "host": message.host,
            "port": message.port,
            "model": used.model,
            **tokens,
            "cache_read_tokens": usage.cache_read or None,
            "cache_write_tokens": usage.cache_write or None,
            "usd": None if used.usd is None else used.usd / 1e6,
            **doubts,
        }
        self._recorder.event_soon("usage", **{key: value for key, value in fields.items() if value is not None})

    async def _save(self) -> None:
        while self._unsaved or self.totals != self._saved_totals:
            async with self._turn:
                totals = self.totals
                async with self._database.transaction():
                    saved, encoded = await self._write_unsaved(), msgspec.msgpack.encode(totals)
                    await spending.save_totals(self._database, self._policy.sandbox.id, encoded, time.time())
                del self._unsaved[:saved]
                self._saved_totals = totals

    async def _write_unsaved(self) -> int:
        """Gives how many settlements it wrote. They are done with only once the transaction is committed."""
        charges, now = list(self._unsaved), time.time()
        for call, drawn_on, amounts in charges:
            if call is not None:
                await spending.settle(self._database, call, amounts, now)
            for account in drawn_on:
                await spending.spend(self._database, account, amounts[account.measure], now)
        return len(charges)

    def _key(self, message: AboutCall) -> str:
        """A worker can settle only the calls of the sandbox that it names."""
        return f"{self._policy.sandbox.id}/{message.call}"

    def _pricing(self, message: AboutCall) -> Pricing:
        return Pricing(message.host, self._policy.compiled.config.prices, time.time())
