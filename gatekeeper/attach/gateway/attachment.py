"""A gateway's life in the supervisor."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gatekeeper.attach import wiring
from gatekeeper.attach.batches import batches
from gatekeeper.attach.gateway import rulesets
from gatekeeper.attach.lingering import once_free
from gatekeeper.attach.liveness import POLL_SECONDS, Entry, ExitWatcher, this_boot
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import until_first
from gatekeeper.ipc.forking import KEPT, in_child
from gatekeeper.ipc.messages.gateway import Gateway
from gatekeeper.ipc.messages.launch import Attach
from gatekeeper.ipc.messages.supervisor import Listeners
from gatekeeper.ipc.wire import Done, Message
from gatekeeper.linux import namespaces, netlink, nftables, ownership
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.names import is_address, is_canonical
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_AT_ONCE = 8  # children that work on links; the kernel has one lock for them all
_SANDBOX, _GATEWAY = KEPT, KEPT + 1  # the namespaces, in a child that keeps both


class _Opened(Message, frozen=True):
    """The child's reply: the socket that owns the table in gate.nft."""

    gate: Descriptor


@dataclass
class _Running:
    """What is held of one gateway."""

    settings: Gateway
    namespace: Descriptor
    gate: Descriptor | None = None
    should_be_open: bool = False
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)


class Gateways:
    """The attachment for a namespace with an interface: the ruleset and the listeners lie out of its reach."""

    def __init__(self) -> None:
        self._exit_watcher = ExitWatcher()
        self._running: dict[str, _Running] = {}  # by sandbox
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def accepts(self, request: Attach) -> bool:
        return request.gateway is not None

    async def attach(self, request: Attach, policy: SandboxPolicy) -> tuple[Listeners, int]:
        from gatekeeper.attach.gateway import links  # slow to import

        settings = _vetted(request, policy)
        gateway = _open(settings)
        if gateway is None:
            raise GatekeeperError(f"the daemon sees no network namespace at {settings.path}")
        if any(_is_same(gateway, other.namespace) for other in self._running.values()):
            raise GatekeeperError(f"{settings.path} is another sandbox's gateway")

        def work() -> wiring.Wired:
            interface = links.read_interface(settings.interface)
            with _in_gateway():
                if wiring.interfaces():
                    raise GatekeeperError(f"{settings.path} is not a new namespace")
            listeners = _listen(policy, settings)  # first, so that a clash leaves the sandbox as it was
            nftables.load(rulesets.workload(interface.index))
            links.move_out(interface, _GATEWAY)
            with _in_gateway():
                links.add_stand_in(interface, _SANDBOX)
                nftables.load(rulesets.gateway(policy, settings))
                links.route_gateway(interface)
            links.route_sandbox(interface)
            return wiring.Wired(listeners, namespaces.network_cookie())

        self._running[policy.sandbox.id] = _Running(settings, gateway)
        try:
            async with self._turns:
                wired = await wiring.inside(request.namespace, None, work, wiring.Wired, gateway)
        except BaseException:
            del self._running[policy.sandbox.id]
            raise
        return wired.listeners, wired.cookie

    async def resume(
        self, entry: Entry, namespace: Descriptor, policy: SandboxPolicy, free_by: float
    ) -> Listeners | None:
        settings = entry.gateway
        if settings is None or (gateway := _open(settings)) is None:
            return None

        def work() -> wiring.Rewired:
            if namespaces.network_cookie() != entry.cookie:
                return wiring.Rewired(None)
            with _in_gateway():
                if not {rulesets.UPLINK, rulesets.WORKLOAD}.issubset(wiring.interfaces()):
                    return wiring.Rewired(None)
                nftables.load(rulesets.gateway(policy, settings))
            return wiring.Rewired(once_free(lambda: _listen(policy, settings), free_by))

        listeners = (await wiring.inside(namespace, None, work, wiring.Rewired, gateway, is_one_of_many=True)).listeners
        if listeners is not None:
            self._running[entry.sandbox.id] = _Running(settings, gateway)
        return listeners

    async def update(self, namespace: Descriptor, old: SandboxPolicy, new: SandboxPolicy) -> None:
        if running := self._running.get(new.sandbox.id):
            settings = running.settings
            await wiring.change(running.namespace, rulesets.gateway(old, settings), rulesets.gateway(new, settings))

    async def set_inbound(self, entry: Entry, *, is_open: bool) -> None:
        def work() -> _Opened:
            namespaces.enter_network(KEPT)
            return _Opened(nftables.load_owned(rulesets.gate()))

        running = self._running.get(entry.sandbox.id)
        if running is None or not running.settings.inbound:
            return
        running.should_be_open = is_open
        if is_open:
            async with running.opening:
                if running.gate is None:
                    running.gate = (await batches.in_child(work, _Opened, running.namespace)).gate
        if not running.should_be_open and running.gate is not None:
            running.gate.close()
            running.gate = None

    async def release(self, entry: Entry, namespace: Descriptor | None) -> None:
        from gatekeeper.attach.gateway import links  # slow to import

        def work() -> Done:
            namespaces.enter_network(KEPT)
            links.take_down(KEPT + 1 if namespace else None)
            if namespace:
                namespaces.enter_network(KEPT + 1)
                links.unroute_sandbox()
            return Done()

        if running := self._running.pop(entry.sandbox.id, None):
            gateway: Descriptor | None = running.namespace
        else:
            gateway = _open(entry.gateway) if entry.gateway and entry.boot == this_boot() else None
        if gateway is not None:
            async with self._turns:
                await in_child(work, Done, limits.CALL_SECONDS, *filter(None, (gateway, namespace)))

    async def until_gone(self, entry: Entry, process: Descriptor | None) -> None:
        await until_first(self._exit_watcher.until_gone(entry, process), self._until_unpinned(entry.sandbox.id))

    async def _until_unpinned(self, sandbox: str) -> None:
        with suppress(OSError):
            while (running := self._running.get(sandbox)) and os.path.samestat(
                Path(running.settings.path).stat(), os.fstat(running.namespace.fileno())
            ):
                await asyncio.sleep(POLL_SECONDS)


def _vetted(request: Attach, policy: SandboxPolicy) -> Gateway:
    settings = request.gateway
    # Anyone else could name an interface that the host depends on, or open ports on the host's network.
    if settings is None or not request.caller.is_owner:
        raise GatekeeperError("only the daemon's owner may ask for a gateway, not a launcher")
    if not namespaces.is_real_root():
        raise GatekeeperError("a gateway needs a daemon that runs as root")
    for port in {policy.compiled.config.sandbox.proxy_port, *policy.local_ports()}.intersection(settings.inbound):
        raise GatekeeperError(f"inbound port {port} is taken in the sandbox by one of gatekeeper's own listeners")
    for domain in settings.search:
        if not is_canonical(domain) or is_address(domain):
            raise GatekeeperError(f"the search domain {domain!r} is not a name in lower case with no final dot")
    return settings


def _open(settings: Gateway) -> Descriptor | None:
    """The gateway's namespace, if its path names one that is not the daemon's own."""
    try:
        found = Descriptor(os.open(settings.path, os.O_RDONLY | os.O_NONBLOCK))
    except (OSError, ValueError):
        return None
    return found if ownership.is_network(found.fileno()) and not wiring.is_hosts(found.fileno()) else None


def _is_same(one: Descriptor, other: Descriptor) -> bool:
    return os.path.sameopenfile(one.fileno(), other.fileno())


@contextmanager
def _in_gateway() -> Iterator[None]:
    namespaces.enter_network(_GATEWAY)
    yield
    namespaces.enter_network(_SANDBOX)


def _listen(policy: SandboxPolicy, settings: Gateway) -> Listeners:
    """Those that clients look for on their own loopback are in the sandbox, and the rest in the gateway."""
    proxy, local = wiring.loopback_listeners(policy)
    with _in_gateway():
        diverted = wiring.diverted_listeners()
        inbound = netlink.open_packet_log(rulesets.INBOUND_LOG_GROUP) if settings.inbound else None
    return Listeners(*diverted, proxy, local, Descriptor(inbound.detach()) if inbound else None)
