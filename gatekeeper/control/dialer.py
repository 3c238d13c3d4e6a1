"""The one place where a connection to the outside is made.

It checks the name against the policy itself, charges it, resolves it, vets every address, and connects
to an address that it vetted. Whoever asks, proxy or broker, gets the same treatment.
"""

import asyncio
import os
import socket
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from ipaddress import IPv6Address, ip_address

import aiohappyeyeballs
from msgspec.structs import replace

from gatekeeper import limits
from gatekeeper.control.lookup import Lookups
from gatekeeper.control.names import Names
from gatekeeper.ipc import messages
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.linux import netlink
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.addresses import Address, plain
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.names import is_address, join_authority
from gatekeeper.policy.rules import Rule
from gatekeeper.records.recorder import Recorder

_KEEPALIVE_IDLE_SECONDS = 60  # below the idle limit of common NAT gateways, for a long silent response


class Dialer:
    """One per sandbox."""

    def __init__(self, judge: Judge, recorder: Recorder, names: Names, lookups: Lookups) -> None:
        self._judge = judge
        self._recorder = recorder
        self._names = names
        self._lookups = lookups
        self._permits: deque[tuple[str, int, float]] = deque(maxlen=limits.CONNECTIONS)

    def permit_once(self, host: str, port: int) -> None:
        """A grant was just spent. Until then, a host behind an `ask` is not even looked up."""
        self._permits.append((host, port, time.monotonic() + limits.CALL_SECONDS))

    async def dial(self, message: messages.Dial) -> messages.Dialled:
        host = message.host
        rules = self._authorise(message)
        if is_address(host):
            return await self._connect([ip_address(host)], message, rules)
        await self._names.admit(host)
        find = partial(self._lookups.find, host, before_asking=partial(self._recorder.event, "lookup", name=host))
        found = await find(limits.LOOKUP_TTL_FLOOR_SECONDS)
        try:
            if not found.addresses:
                raise UpstreamFailed(f"cannot resolve {host}: {found.failure}")
            return await self._connect(found.addresses, message, rules)
        except UpstreamFailed:
            # The host may have moved. A name that a rule spells out carries nothing, so it needs no floor.
            if self._judge.price_name(host) or (again := await find(1)).addresses in ((), found.addresses):
                raise
        return await self._connect(again.addresses, message, rules)

    def _authorise(self, message: messages.Dial) -> list[Rule]:
        site = self._judge.site(message.host, message.port)
        if site.barred:
            raise Refused(site.barred)
        rules = [rule for rule in site.rules if rule.name in message.rules and rule.action != "deny"]
        if not rules:
            raise Refused(refusal("none of the rules named to the dialer allows this host and port"))
        if any(rule.action == "ask" for rule in rules):
            for permit in self._permits:
                if permit[:2] == (message.host, message.port) and time.monotonic() < permit[2]:
                    self._permits.remove(permit)
                    break
            else:
                raise Refused(refusal("the host needs an approval, and no grant was spent"))
        return rules

    def _vet(self, found: Sequence[Address], message: messages.Dial, rules: list[Rule]) -> list[Address]:
        vetted, refusals = [], []
        for address in found:
            verdict = self._judge.vet_address(address, message.port, rules, netlink.is_own_address(plain(address)))
            if verdict is None:
                vetted.append((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
                continue
            refusals.append(Refused(replace(verdict, rules=verdict.rules or message.rules), str(address)))
            if verdict.severity == "critical":  # no honest name points there, whatever else it points to
                raise refusals[-1]
        if not vetted:
            raise refusals[0]
        return vetted

    async def _connect(self, found: Sequence[Address], message: messages.Dial, rules: list[Rule]) -> messages.Dialled:
        candidates = [
            (
                socket.AF_INET if address.version == 4 else socket.AF_INET6,
                socket.SOCK_STREAM,
                0,
                "",
                (str(address), message.port),
            )
            for address in self._vet(found, message, rules)
        ]
        where = join_authority(message.host, message.port)
        try:
            async with asyncio.timeout(limits.CONNECT_SECONDS):
                sock = await aiohappyeyeballs.start_connection(
                    candidates, happy_eyeballs_delay=limits.NEXT_ADDRESS_SECONDS
                )
            with sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
                address = sock.getpeername()[0]
                return messages.Dialled(Descriptor(sock.detach()), address)
        except TimeoutError:
            raise UpstreamFailed(f"connecting to {where} timed out", timed_out=True) from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "no address answered"
            raise UpstreamFailed(f"cannot connect to {where}: {cause}") from None
