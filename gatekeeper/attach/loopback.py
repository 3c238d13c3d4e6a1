"""The loopback attachment: a route, a ruleset and the listeners, all in the sandbox's own namespace."""

import socket
from collections.abc import Callable
from importlib import resources
from ipaddress import ip_interface

from gatekeeper.attach import wiring
from gatekeeper.attach.lingering import once_free
from gatekeeper.attach.liveness import Entry, ExitWatcher
from gatekeeper.attach.wiring import LISTENER_PORT, Rewired, Wired
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.launch import Attach
from gatekeeper.ipc.messages.supervisor import Listeners
from gatekeeper.linux import namespaces, netlink, nftables
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_TEMPLATE = resources.files(__package__).joinpath("sandbox.nft").read_text()
# With AI_ADDRCONFIG, glibc gives addresses only of a family in which an interface has one besides 127.0.0.1 and ::1.
_SECOND_IPV4, _SECOND_IPV6 = ip_interface("127.0.0.2/8"), ip_interface("fe80::1/128")


class Loopback:
    """The attachment for a namespace with no way out: the ruleset and the listeners lie inside it."""

    def __init__(self) -> None:
        self._exit_watcher = ExitWatcher()

    def accepts(self, request: Attach) -> bool:
        return True

    async def attach(self, request: Attach, policy: SandboxPolicy) -> tuple[Listeners, int]:
        # Publishing one of these would lend the sandbox's authority to the whole host.
        own = {LISTENER_PORT, 53, policy.compiled.config.sandbox.proxy_port, *policy.local_ports()}
        for port in own.intersection(request.launch.published.values()):
            raise GatekeeperError(f"--publish: port {port} in the sandbox is one of gatekeeper's own listeners")
        owner = None if request.caller.is_owner else request.caller.uid
        wired = await wiring.inside(
            request.namespace,
            owner,
            lambda: Wired(_wire(policy, nftables.load_before_exit), namespaces.network_cookie()),
            Wired,
        )
        return wired.listeners, wired.cookie

    async def resume(
        self, entry: Entry, namespace: Descriptor, policy: SandboxPolicy, free_by: float
    ) -> Listeners | None:
        def work() -> Rewired:
            is_same = namespaces.network_cookie() == entry.cookie
            return Rewired(once_free(lambda: _wire(policy), free_by) if is_same else None)

        return (await wiring.inside(namespace, None, work, Rewired, is_one_of_many=True)).listeners

    async def update(self, namespace: Descriptor, old: SandboxPolicy, new: SandboxPolicy) -> None:
        await wiring.change(namespace, render(old), render(new))  # it has the addresses that the rules name

    async def set_inbound(self, entry: Entry, *, is_open: bool) -> None:
        """Nothing can arrive."""

    async def release(self, entry: Entry, namespace: Descriptor | None) -> None:
        """Everything ends with the namespace."""

    async def until_gone(self, entry: Entry, process: Descriptor | None) -> None:
        await self._exit_watcher.until_gone(entry, process)


def _wire(policy: SandboxPolicy, load: Callable[[str], None] = nftables.load) -> Listeners:
    if others := wiring.interfaces():
        raise GatekeeperError(f"it has an interface other than loopback: {', '.join(others)} (see `attach --gateway`)")

    # Every port is taken before anything is changed, so that a clash leaves the namespace as it was.
    listeners = Listeners(*wiring.diverted_listeners(), *wiring.loopback_listeners(policy))
    load(render(policy))
    netlink.add_local_default_route(socket.AF_INET)
    netlink.add_loopback_address(_SECOND_IPV4)
    try:
        # Without a route, an IPv6 attempt would fail before the ruleset could log it.
        netlink.add_local_default_route(socket.AF_INET6)
        netlink.add_loopback_address(_SECOND_IPV6)
    except OSError as error:
        if error.errno not in wiring.NO_IPV6:
            raise
    return listeners


def render(policy: SandboxPolicy) -> str:
    """The text of a sandbox's nftables ruleset."""
    return wiring.defining(**wiring.address_sets(policy)) + _TEMPLATE
