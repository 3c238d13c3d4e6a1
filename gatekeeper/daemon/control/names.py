"""The names that one sandbox has used: their made-up addresses, and what they cost of its budget."""

import secrets
import time
from ipaddress import ip_address

from gatekeeper.approvals.store import usage
from gatekeeper.approvals.store.database import Database
from gatekeeper.policy.budgets import Bucket
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.names import INTERNAL_NAME
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class Names:
    """Gives each name that one sandbox uses an address from the pool, and charges for it."""

    def __init__(self, policy: SandboxPolicy, database: Database) -> None:
        dns = policy.compiled.config.dns
        self._policy = policy
        self._database = database
        self._pool = policy.pool
        self._budget = Bucket(dns.budget_bits, dns.refill_bits_per_hour / 3600, 0)
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._unsaved: set[str] = set()
        self._rows: dict[str, tuple[str, int, float]] = {}
        self._next = 1

    def restore(self, saved: usage.SavedUsage) -> None:
        """Take up what an earlier control process gave out, so that a restart refills no budget."""
        for name, address, cost, created in saved.names:
            self._budget.take(cost, created)
            self._addresses[name], self._names[address] = address, name
            self._rows[name] = address, cost, created
            self._next = int(ip_address(address)) - int(self._pool[0])
        if not self._rows:  # the database may have been lost, and the sandbox may remember any of the first addresses
            self._next = self._pool.num_addresses // 2 + secrets.randbelow(max(1, self._pool.num_addresses // 4))

    async def save_all(self) -> None:
        """Inside a transaction."""
        for name, row in list(self._rows.items()):
            await usage.save_name(self._database, self._policy.sandbox.id, name, *row)

    def review(self) -> None:
        dns = self._policy.compiled.config.dns
        self._budget.resize(dns.budget_bits, dns.refill_bits_per_hour / 3600)

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    async def admit(self, name: str) -> str:
        """A name's address. It is charged the first time only. Raises Refused."""
        if name not in self._addresses:
            self._allocate(name)
        if name in self._unsaved:  # or the next control process would give its address to another name
            async with self._database.transaction():
                await usage.save_name(self._database, self._policy.sandbox.id, name, *self._rows[name])
            self._unsaved.discard(name)
        return self._addresses[name]

    def _allocate(self, name: str) -> None:
        cost, now = 0 if name == INTERNAL_NAME else self._policy.price_name(name), time.time()
        if cost and self._policy.reaches_any_host():
            cost = 0
        address = self._free_address()
        if not self._budget.take(cost, now):
            advice = "Wait for it to refill, list the name itself in a rule, or raise `dns.budget_bits`."
            raise Refused(refusal("the sandbox has spent its budget for new names under wildcards", advice))
        self._addresses[name], self._names[address] = address, name
        self._rows[name] = address, cost, now
        self._unsaved.add(name)

    def _free_address(self) -> str:
        usable = self._pool.num_addresses - 2
        for _ in range(usable if len(self._names) < usable else 0):
            if 1 <= self._next <= usable and (address := str(self._pool[self._next])) not in self._names:
                return address
            self._next = self._next % usable + 1
        raise Refused(refusal("the sandbox has used every address in the pool", "Widen `dns.pool`."))
