"""What all attachments do: enter a namespace, open the listeners, and give a ruleset its addresses."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterable
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path

from gatekeeper.attach.batches import batches
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.forking import KEPT, in_child
from gatekeeper.ipc.messages.supervisor import Listeners
from gatekeeper.ipc.wire import Done, Message
from gatekeeper.linux import namespaces, netlink, nftables, ownership
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy import addresses
from gatekeeper.policy.sandbox_policy import SandboxPolicy

# As in the rulesets.
LISTENER_PORT = 1  # below 1024, so the sandbox cannot take it, and no server of its own wants it
LOG_GROUP = 1

NO_IPV6 = (errno.EAFNOSUPPORT, errno.ENOTSUP, errno.EACCES)  # what a route meets where IPv6 is off

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# With a tunnel module loaded, the kernel puts its fallback device in every namespace. It leads nowhere.
_INERT_INTERFACES = frozenset(
    {"lo", "erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"}
)


class Wired(Message, frozen=True):
    """The child's reply, for a new sandbox."""

    listeners: Listeners
    cookie: int


class Rewired(Message, frozen=True):
    """The child's reply, for a resumed sandbox."""

    listeners: Listeners | None


async def inside[R: Message](
    namespace: Descriptor,
    owner: int | None,
    work: Callable[[], R],
    reply: type[R],
    *also_kept: Descriptor,
    is_one_of_many: bool = False,
) -> R:
    """Does the work in a child inside the namespace, since entering a user namespace cannot be undone.

    With an `owner`, anyone else's namespace is refused. Work that `is_one_of_many` may share its child.
    """

    def enter_and_work() -> R:
        if not ownership.is_network(KEPT):
            raise GatekeeperError("that is not a network namespace")
        if is_hosts(KEPT):
            raise GatekeeperError("that is the host's own network namespace")
        if owner is not None and ownership.creator_of(KEPT) != owner:
            raise GatekeeperError("that namespace is not in a user namespace of the caller's")
        namespaces.enter_network(KEPT)
        return work()

    try:
        if is_one_of_many:
            return await batches.in_child(enter_and_work, reply, namespace, *also_kept)
        return await in_child(enter_and_work, reply, limits.CALL_SECONDS, namespace, *also_kept)
    except GatekeeperError as error:
        raise GatekeeperError(f"cannot set up the sandbox's network: {error}") from None


async def change(namespace: Descriptor, old: str, new: str) -> None:
    """Replaces a namespace's ruleset, if it differs."""

    def work() -> Done:
        namespaces.enter_network(KEPT)
        nftables.load(new)
        return Done()

    if new != old:
        await in_child(work, Done, limits.CALL_SECONDS, namespace)


def is_hosts(namespace: int) -> bool:
    return os.path.samestat(os.fstat(namespace), Path("/proc/self/ns/net").stat())


def interfaces() -> list[str]:
    """Those of this namespace that could lead somewhere."""
    return [name for _, name in socket.if_nameindex() if name not in _INERT_INTERFACES]


def diverted_listeners() -> tuple[Descriptor, Descriptor, Descriptor, Descriptor]:
    """The first four of Listeners. They take what is aimed at any address, and answer from that address."""
    _raise_loopback()
    tcp, dns_tcp, dns_udp = socket.socket(), socket.socket(), socket.socket(type=socket.SOCK_DGRAM)
    for sock in (tcp, dns_tcp, dns_udp):
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for sock, address, backlog in (
        (tcp, ("127.0.0.1", LISTENER_PORT), limits.CONNECTIONS),
        (dns_tcp, ("0.0.0.0", 53), 128),
    ):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier daemon's connections may linger
        sock.bind(address)
        sock.listen(backlog)
    dns_udp.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
    dns_udp.bind(("0.0.0.0", 53))
    rejections = netlink.open_packet_log(LOG_GROUP)
    return (
        Descriptor(tcp.detach()),
        Descriptor(dns_udp.detach()),
        Descriptor(dns_tcp.detach()),
        Descriptor(rejections.detach()),
    )


def loopback_listeners(policy: SandboxPolicy) -> tuple[Descriptor | None, list[Descriptor]]:
    """The explicit proxy, and the ports of localhost that lead to the host."""
    _raise_loopback()
    proxy_port = policy.compiled.config.sandbox.proxy_port
    return _loopback_listener(proxy_port) if proxy_port else None, list(map(_loopback_listener, policy.local_ports()))


def _loopback_listener(port: int) -> Descriptor:
    listener = socket.create_server(("127.0.0.1", port), backlog=limits.CONNECTIONS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Descriptor(listener.detach())


def _raise_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def address_sets(policy: SandboxPolicy) -> dict[str, str]:
    """The values of a ruleset's $reachable and $metadata."""
    return {
        "reachable": _ipv4_set([policy.pool, *policy.named_networks()]),
        "metadata": _ipv4_set([*addresses.METADATA, *policy.compiled.metadata]),
    }


def defining(**variables: object) -> str:
    return "".join(f"define {name} = {value}\n" for name, value in variables.items())


def _ipv4_set(networks: Iterable[addresses.Network]) -> str:
    merged = collapse_addresses(network for network in networks if isinstance(network, IPv4Network))
    return "{ " + ", ".join(map(str, merged)) + " }"
