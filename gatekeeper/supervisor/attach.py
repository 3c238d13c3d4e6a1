"""Wiring a network namespace to the daemon: a route, a ruleset and the listeners."""

import asyncio
import errno
import fcntl
import os
import signal
import socket
from pathlib import Path
from typing import NoReturn

from gatekeeper import limits
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.messages import Listeners
from gatekeeper.ipc.wire import Failure, Message, Packet
from gatekeeper.linux import namespaces, netlink, nftables
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.judge import Judge
from gatekeeper.supervisor.ruleset import LISTENER_PORT, LOG_GROUP, render
from gatekeeper.tasks import until_readable

_REPLY, _NAMESPACE = 3, 4
# With a tunnel module loaded, the kernel puts its fallback device in every namespace. It leads nowhere.
_INERT_INTERFACES = frozenset(
    {"lo", "erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"}
)


class _Wired(Message, frozen=True):
    listeners: Listeners
    cookie: int


async def attach(namespace: Descriptor, judge: Judge, cookie: int | None = None) -> tuple[Listeners, int]:
    """Gives the listeners and the namespace's cookie. With a `cookie`, any other namespace is refused.

    The work is done in a child, since entering a user namespace cannot be undone.
    """
    if os.path.samestat(os.fstat(namespace.fileno()), Path("/proc/self/ns/net").stat()):
        raise GatekeeperError("that is the daemon's own network namespace")
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near:
        with far:
            child = os.fork()
            if child == 0:
                _child(far.fileno(), namespace.fileno(), judge, cookie)
        try:
            await asyncio.wait_for(until_readable(near.fileno()), limits.CALL_SECONDS)
            packet = Packet.receive(near)
        except TimeoutError:
            packet = None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if packet is None:
        raise GatekeeperError("setting up the sandbox's network did not finish")
    wired = packet.reply(_Wired)
    return wired.listeners, wired.cookie


def _child(reply: int, namespace: int, judge: Judge, cookie: int | None) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        # libnftables aborts on a descriptor above 1023, so make room low down.
        reply, namespace = (fcntl.fcntl(fd, fcntl.F_DUPFD, _NAMESPACE + 1) for fd in (reply, namespace))
        os.dup2(reply, _REPLY)
        os.dup2(namespace, _NAMESPACE)
        os.closerange(_NAMESPACE + 1, 2**31 - 1)
        try:
            namespaces.enter_network(_NAMESPACE)
            found = namespaces.network_cookie()
            if cookie not in (None, found):
                raise GatekeeperError("it is no longer the same namespace")
            packet = Packet.of("reply", 0, _Wired(_wire(judge), found))
        except (GatekeeperError, OSError) as error:
            packet = Packet.of("failure", 0, Failure(f"cannot set up the sandbox's network: {error}"))
        packet.send(socket.socket(fileno=_REPLY))
    finally:
        os._exit(0)


def _wire(judge: Judge) -> Listeners:
    if others := [name for _, name in socket.if_nameindex() if name not in _INERT_INTERFACES]:
        raise GatekeeperError(f"it has an interface other than loopback: {', '.join(others)}")

    tcp = socket.socket()
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier daemon's connections may linger
    tcp.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.bind(("127.0.0.1", LISTENER_PORT))
    tcp.listen(limits.CONNECTIONS)
    dns_tcp = socket.create_server(("0.0.0.0", 53), backlog=128)
    dns_udp = socket.socket(type=socket.SOCK_DGRAM)
    dns_udp.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
    dns_udp.bind(("0.0.0.0", 53))
    rejections = netlink.open_packet_log(LOG_GROUP)

    nftables.load(render(judge))
    netlink.add_local_default_route(socket.AF_INET)
    try:
        # Without a route, an IPv6 attempt would fail before the ruleset could log it.
        netlink.add_local_default_route(socket.AF_INET6)
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.ENOTSUP, errno.EACCES):  # IPv6 is off
            raise
    proxy_port = judge.policy.config.sandbox.proxy_port
    return Listeners(
        Descriptor(tcp.detach()),
        Descriptor(dns_udp.detach()),
        Descriptor(dns_tcp.detach()),
        Descriptor(rejections.detach()),
        _loopback_listener(proxy_port) if proxy_port else None,
        [_loopback_listener(port) for port in judge.local_ports()],
    )


def _loopback_listener(port: int) -> Descriptor:
    listener = socket.create_server(("127.0.0.1", port), backlog=limits.CONNECTIONS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Descriptor(listener.detach())
