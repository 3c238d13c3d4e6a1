"""The one place where a connection to the outside is made.

It checks the name against the policy itself, charges it, resolves it, vets every address, and connects
to an address that it vetted. Whoever asks, proxy or broker, gets the same treatment.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.daemon.control.connecting import connection
from gatekeeper.daemon.control.corporate_proxy import CorporateProxy
from gatekeeper.daemon.control.names import Names
from gatekeeper.ipc.messages.traffic import Dial, Dialled, DialService, FindRecords, FoundRecords, VetHost
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.linux import netlink
from gatekeeper.linux.files import Descriptor
from gatekeeper.net.lookup import LOOPBACK, Found, Lookups
from gatekeeper.policy.addresses import Address, AddressClass, classify, plain
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.model import Refused, Request, Verdict, refusal
from gatekeeper.policy.names import (
    LOCALHOST,
    is_address,
    is_loopback,
    is_metadata_name,
    join_authority,
    split_authority,
)
from gatekeeper.policy.rules import marking
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class Dialer:
    """Opens one sandbox's connections."""

    def __init__(
        self,
        policy: SandboxPolicy,
        recorder: Recorder,
        names: Names,
        lookups: Lookups,
        corporate: CorporateProxy | None,
    ) -> None:
        self._policy = policy
        self._recorder = recorder
        self._names = names
        self._lookups = lookups
        self._corporate = corporate
        self._lookup_slots = asyncio.Semaphore(limits.SANDBOX_LOOKUPS)
        self._permits: deque[tuple[str, int, float]] = deque(maxlen=limits.CONNECTIONS)
        self._attempts: set[asyncio.Task[Dialled]] = set()
        self._closed = False

    def use(self, lookups: Lookups, corporate: CorporateProxy | None) -> None:
        self._lookups, self._corporate = lookups, corporate

    def permit_once(self, host: str, port: int) -> None:
        """Allows one dial, since a grant was just spent. Until then, a host behind an `ask` is not even looked up."""
        self._permits.append((host, port, time.monotonic() + limits.CALL_SECONDS))

    async def dial(self, message: Dial) -> Dialled:
        rules = self._authorise(message)
        if not is_address(message.host):
            await self._names.admit(message.host)  # not to be cancelled: it writes to the database
        if not self._closed:
            attempt = asyncio.create_task(self._reach(message, rules))
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
            await asyncio.wait([attempt])
            if not attempt.cancelled():
                return attempt.result()
        raise CallFailed("the sandbox has ended")

    async def vet_host(self, message: VetHost) -> None:
        """Checks a host as a dial would, and raises Refused if a dial would. Nothing more is looked up."""
        host, rules = message.host, self._authorise(message)
        is_looked_up_elsewhere = self._corporate and self._corporate.looks_up and self._policy.is_chained(host)
        if any(rule.spec.connect_to for rule in rules):
            return
        if is_address(host):
            self._vet([ip_address(host)], host, message.port, rules)
        elif not is_looked_up_elsewhere:
            await self._names.admit(host)
            if not self._closed and (found := await self._find(host, limits.LOOKUP_TTL_FLOOR_SECONDS)).addresses:
                self._vet(found.addresses, host, message.port, rules)

    async def find_records(self, message: FindRecords) -> FoundRecords:
        """The real SRV or TXT records of a name that a rule spells out. Raises Refused for any other."""
        if self._closed or not self._policy.may_look_up(message.name, message.type):
            raise Refused(refusal(f"no rule spells out {message.name}"))
        record = partial(self._recorder.event, "lookup", name=message.name, type=message.type)
        return FoundRecords(await self._lookups.find_records(message.name, message.type, record, self._lookup_slots))

    def close(self) -> None:
        """Ends the dials in progress. From now on nothing is looked up, connected to or recorded for this sandbox."""
        self._closed = True
        for attempt in self._attempts:
            attempt.cancel()

    async def _reach(self, message: Dial, rules: list[Rule]) -> Dialled:
        host, port = message.host, message.port
        if fixed := {rule.spec.connect_to for rule in rules if rule.spec.connect_to}:
            if len(fixed) > 1:
                raise Refused(Verdict("deny", "the matching rules give different `connect_to`", message.rules))
            address, fixed_port = split_authority(fixed.pop())
            found = LOOPBACK if address == LOCALHOST else [ip_address(address)]
            return await self._connect(found, host, fixed_port or port, rules, None)

        corporate = self._corporate if self._policy.is_chained(host) else None
        if corporate is not None and corporate.looks_up:
            if is_address(host):
                self._vet([ip_address(host)], host, port, rules)
            else:
                self._recorder.event("lookup", name=host)
            target = None if message.forwarded else join_authority(host, port)
            return Dialled(await corporate.open(target, _connect_seconds(rules)), None)
        if is_address(host):
            return await self._connect([ip_address(host)], host, port, rules, corporate)
        if message.cancels_at:  # a name may have several servers, and only the session's own knows its key
            known = (await self._find(host, limits.LOOKUP_TTL_FLOOR_SECONDS)).addresses
            if same := [each for each in known if str(each) == message.cancels_at]:
                return await self._connect(same, host, port, rules, corporate)
        return await self._resolve_and_connect(host, port, rules, corporate)

    async def _resolve_and_connect(
        self, host: str, port: int, rules: list[Rule], corporate: CorporateProxy | None
    ) -> Dialled:
        found = await self._find(host, limits.LOOKUP_TTL_FLOOR_SECONDS)
        try:
            if not found.addresses:
                hint = "; if only the corporate proxy can, set `upstream.proxy.lookup: proxy`" if corporate else ""
                raise UpstreamFailed(f"cannot resolve {host}: {found.failure}{hint}")
            return await self._connect(found.addresses, host, port, rules, corporate)
        except UpstreamFailed:
            # The host may have moved. A name that a rule spells out carries nothing, so it needs no floor.
            if self._policy.price_name(host) or (again := await self._find(host, 1)).addresses in ((), found.addresses):
                raise
        return await self._connect(again.addresses, host, port, rules, corporate)

    async def _find(self, host: str, floor: float) -> Found:
        record = partial(self._recorder.event, "lookup", name=host)
        return await self._lookups.find(host, floor, record, self._lookup_slots)

    def _authorise(self, message: Dial | VetHost) -> list[Rule]:
        host_rules = self._policy.for_host(message.host, message.port)
        if host_rules.barred:
            raise Refused(host_rules.barred)
        rules = [rule for rule in host_rules.named(message.rules) if rule.action != "deny"]
        # It may have been judged just before a reload renamed them.
        if not rules and time.time() - self._policy.revised < limits.CALL_SECONDS:
            rules = [
                rule
                for rule in host_rules.rules
                if rule.action == "allow" and not (rule.spec.private or rule.spec.connect_to)
            ]
        if not rules:
            raise Refused(refusal("none of the rules named to the dialer allows this host and port"))
        if self._policy.compiled.reads_marks:
            rules = marking.still_allowing(rules, host_rules.rules, self._policy.sandbox, message.host)
        is_cancel = isinstance(message, Dial) and message.cancels_at is not None and host_rules.is_postgres
        if any(rule.action == "ask" for rule in rules) and not is_cancel:
            for permit in self._permits:
                if permit[:2] == (message.host, message.port) and time.monotonic() < permit[2]:
                    self._permits.remove(permit)
                    break
            else:
                raise Refused(refusal("the host needs an approval, and no grant was spent"))
        return rules

    def _vet(self, found: Sequence[Address], host: str, port: int, rules: list[Rule]) -> list[Address]:
        vetted, refusals = [], []
        for address in found:
            verdict = self._policy.vet_address(address, port, rules, netlink.is_own_address(plain(address)), host)
            if verdict is None:
                vetted.append(address)
                continue
            named = verdict.rules or tuple(rule.name for rule in rules)
            refusals.append(Refused(replace(verdict, rules=named), str(address)))
            if verdict.severity == "critical":  # no honest name points there, whatever else it points to
                raise refusals[-1]
        if not vetted:
            raise refusals[0]
        return vetted

    async def _connect(
        self, found: Sequence[Address], host: str, port: int, rules: list[Rule], corporate: CorporateProxy | None
    ) -> Dialled:
        vetted, seconds = self._vet(found, host, port, rules), _connect_seconds(rules)
        if corporate is None:
            async with connection(vetted, port, seconds, join_authority(host, port)) as sock:
                address = sock.getpeername()[0]
                return Dialled(Descriptor(sock.detach()), address)
        *others, last = map(str, vetted[:2])
        for address in others:
            with suppress(UpstreamFailed):
                return Dialled(await corporate.open(join_authority(address, port), seconds / 2), address)
        return Dialled(await corporate.open(join_authority(last, port), seconds / len(vetted[:2])), last)


def _connect_seconds(rules: list[Rule]) -> float:
    return max(rule.spec.connect_timeout or limits.CONNECT_SECONDS for rule in rules)


class ServiceDialer:
    """Opens the connections that the broker needs for itself: to Vault, and to token endpoints.

    Their addresses are the operator's choice, so they may be private, but never a metadata address.
    """

    def __init__(self, policy: Policy, lookups: Lookups, corporate: CorporateProxy | None) -> None:
        self._policy = policy
        self._lookups = lookups
        self._corporate = corporate
        named = (Request.to("GET", url) for url in policy.config.credential_services())
        self._services = {(request.host, request.port) for request in named}

    async def dial(self, message: DialService) -> Dialled:
        host, port, seconds = message.host, message.port, limits.CONNECT_SECONDS
        if (host, port) not in self._services:
            raise Refused(refusal("the configuration names no such service", severity="critical"))
        if is_metadata_name(host):
            raise UpstreamFailed(f"{host} is a cloud metadata name")
        corporate = None if is_loopback(host) or any(self._policy.bypassed.find(host)) else self._corporate
        if corporate is not None and corporate.looks_up and not is_address(host):
            return Dialled(await corporate.open(join_authority(host, port), seconds), None)
        found, _, failure = await self._lookups.find_configured(host)
        if not found:
            raise UpstreamFailed(f"cannot resolve {host}: {failure}")
        if any(classify(address, self._policy.metadata) is AddressClass.METADATA for address in found):
            raise UpstreamFailed(f"{host} leads to a cloud metadata address")
        if corporate is not None:
            return Dialled(await corporate.open(join_authority(str(found[0]), port), seconds), None)
        async with connection(found, port, seconds, join_authority(host, port)) as sock:
            return Dialled(Descriptor(sock.detach()), None)
