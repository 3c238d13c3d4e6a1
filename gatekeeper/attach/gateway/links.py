"""Moving a sandbox's interface into its gateway, and the routes on both sides.

Each function works on the namespace that the process is in. Only this module imports pyroute2, which is slow to load.
"""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from gatekeeper.attach import wiring
from gatekeeper.attach.gateway.rulesets import FORWARDED, UPLINK, WORKLOAD
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import netlink

ALIAS = "gatekeeper"  # of the stand-in, by which a sandbox can tell that it is guarded

_LOOPBACK = 1
_MAIN, _LOCAL, _TO_LISTENERS, _FOR_ARP = 254, 255, 100, 101  # routing tables
_LINK_SCOPE, _HOST_SCOPE = 253, 254
_UNICAST, _ON_LINK = 1, 0x4
_NO_DAD, _NO_PREFIX_ROUTE = 0x2, 0x200
_EVERYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}

# A new namespace inherits the host's settings, and for most the kernel takes the greater of `all` and the interface's.
_SETTINGS = {
    "forwarding": 1,
    "accept_local": 1,  # the sandbox's address is also the uplink's
    "src_valid_mark": 1,  # so that a strict rp_filter finds the way back
    "arp_ignore": 4,  # answers as 0 does, and is greater than kube-proxy's 1
}


@dataclass(frozen=True)
class Interface:
    """A sandbox's interface, as it was set up. Addresses and routes are arguments for pyroute2."""

    name: str
    index: int
    peer_index: int
    mac: str
    mtu: int
    ipv4: str
    addresses: list[dict[str, Any]]
    routes: list[dict[str, Any]]


@contextmanager
def _routing() -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as routing:
            yield routing
    except NetlinkError as error:
        raise OSError(error.code, f"the kernel refused a link or a route: {os.strerror(error.code)}") from None


def read_interface(wanted: str | None) -> Interface:
    """The one interface of this namespace. Raises GatekeeperError unless a gateway can take it."""
    names = wiring.interfaces()
    if not names:
        raise GatekeeperError("it has no interface but loopback, so it needs no gateway")
    if wanted is not None and wanted not in names:
        raise GatekeeperError(f"it has no interface {wanted}")
    if len(names) > 1:
        raise GatekeeperError(f"a gateway takes one interface, and it has {', '.join(names)}")
    [name] = names
    index = socket.if_nametoindex(name)
    with _routing() as routing:
        [link] = routing.link("get", index=index)
        found = [each for each in routing.addr("dump") if each["index"] == index]
        routes = [_route(each) for family in _EVERYWHERE for each in _routes_through(routing, family, index)]
    if link.get("ifalias") == ALIAS:
        raise GatekeeperError(f"its {name} leads to a gateway already")
    if link.get(("linkinfo", "kind")) != "veth":
        raise GatekeeperError(f"a gateway takes only a veth, and {name} is not one")
    ipv4 = [each.get("local") for each in found if each["family"] == socket.AF_INET]
    if len(ipv4) != 1:
        raise GatekeeperError(f"its {name} must have one IPv4 address, and has {len(ipv4)}")
    addresses = [
        {"address": each.get("local") or each.get("address"), "prefixlen": each["prefixlen"]}
        for each in found
        if each["family"] == socket.AF_INET or each["scope"] != _LINK_SCOPE  # the kernel makes that one again
    ]
    routes.sort(key=lambda route: "gateway" in route)  # a next hop must be reachable first
    return Interface(name, index, link.get("link"), link.get("address"), link.get("mtu"), ipv4[0], addresses, routes)


def _routes_through(routing: Any, family: int, index: int) -> list[Any]:
    return [
        route
        for route in routing.route("dump", family=family)
        if route.get("oif") == index and route["type"] == _UNICAST and route.get("dst") != "fe80::"
    ]


def _route(route: Any) -> dict[str, Any]:
    family = route["family"]
    copied = {name: route.get(name) for name in ("table", "gateway", "priority", "scope", "proto")}
    if family == socket.AF_INET:  # an IPv6 address cannot be a source until the kernel has got round to it
        copied["prefsrc"] = route.get("prefsrc")
    if metrics := route.get("metrics"):
        copied["metrics"] = {"attrs": [(name, value) for name, value in metrics["attrs"]]}
    return {name: value for name, value in copied.items() if value is not None} | {
        "family": family,
        "dst": f"{route.get('dst') or _EVERYWHERE[family]}/{route['dst_len']}",
        "flags": route["flags"] & _ON_LINK,
    }


def move_out(interface: Interface, gateway: int) -> None:
    """Gives the interface to the gateway. From here on the sandbox has no way out, whatever fails."""
    with _routing() as routing:
        routing.link("set", index=interface.index, net_ns_fd=gateway, ifname=UPLINK)
    if others := wiring.interfaces():  # one that it made meanwhile, such as a macvlan, could lead out
        raise GatekeeperError(f"it gained an interface while it was being attached: {', '.join(others)}")


def add_stand_in(interface: Interface, sandbox: int) -> None:
    """In the gateway: makes the veth to the sandbox.

    A CNI plugin's CHECK compares the indexes of the two ends with the host's, so they are kept where they are free.
    Both ends have one MAC address, so neither needs ARP or neighbour discovery.
    """
    taken = {index for index, _ in socket.if_nameindex()}
    own_index = max(taken) + 1 if interface.peer_index in taken else interface.peer_index
    same = [("IFLA_ADDRESS", interface.mac), ("IFLA_MTU", interface.mtu)]
    far = {"index": interface.index, "attrs": [("IFLA_IFNAME", interface.name), ("IFLA_NET_NS_FD", sandbox), *same]}
    veth = {"attrs": [("IFLA_INFO_KIND", "veth"), ("IFLA_INFO_DATA", {"attrs": [("VETH_INFO_PEER", far)]})]}
    with _routing() as routing:
        routing.link("add", index=own_index, ifname=WORKLOAD, IFLA_LINKINFO=veth, **dict(same))


def route_gateway(interface: Interface) -> None:
    """In the gateway, once it has its ruleset: what is marked goes through, and the rest goes no further."""
    uplink, workload = socket.if_nametoindex(UPLINK), socket.if_nametoindex(WORKLOAD)
    own = f"{interface.ipv4}/32"
    local = {"type": "local", "scope": _HOST_SCOPE}
    for index in (uplink, workload):
        netlink.configure_ipv4(index, _SETTINGS)
    with _routing() as routing:
        routing.rule("add", priority=1, fwmark=FORWARDED, table=_MAIN)
        routing.rule("add", priority=2, iifname=WORKLOAD, table=_TO_LISTENERS)
        routing.route("add", table=_TO_LISTENERS, dst="0.0.0.0/0", oif=_LOOPBACK, **local)
        # The kernel answers ARP at once for an address that is routed to itself. Proxy ARP would wait.
        routing.rule("add", priority=3, iifname=UPLINK, table=_FOR_ARP)
        routing.route("add", table=_FOR_ARP, dst=own, oif=_LOOPBACK, **local)

        routing.link("set", index=workload, state="up", arp=False)
        routing.link("set", index=uplink, state="up")
        # The uplink has the address only as the source of its own ARP requests.
        routing.addr("add", index=uplink, address=interface.ipv4, prefixlen=32)
        routing.route("del", table=_LOCAL, dst=own, oif=uplink, **local)
        routing.route("add", dst=own, oif=workload, scope=_LINK_SCOPE)
        for route in interface.routes:
            if route["family"] == socket.AF_INET and route["table"] == _MAIN and route["dst"] != own:
                routing.route("append", oif=uplink, **{name: route[name] for name in route.keys() - {"prefsrc"}})


def route_sandbox(interface: Interface) -> None:
    """In the sandbox: gives the stand-in what the interface had, and default routes so that every attempt is seen."""
    index = interface.index
    with _routing() as routing:
        routing.link("set", index=index, state="up", arp=False)
        for address in interface.addresses:
            routing.addr("add", index=index, flags=_NO_DAD | _NO_PREFIX_ROUTE, **address)
        for route in interface.routes:
            routing.route("append", oif=index, **route)
        routed = {route["dst"] for route in interface.routes if route["table"] == _MAIN}
        for family, anywhere in _EVERYWHERE.items():
            if (default := f"{anywhere}/0") not in routed:
                try:
                    routing.route("append", family=family, dst=default, oif=index)
                except NetlinkError as error:
                    if family == socket.AF_INET or error.code not in wiring.NO_IPV6:
                        raise
        routing.link("set", index=index, ifalias=ALIAS)


def take_down(sandbox: int | None) -> None:
    """In the gateway: deletes the uplink. The sandbox, if it is given, gets the stand-in's other end.

    Its interface then leads nowhere but still has its addresses, which a CNI plugin's DEL reads.
    """
    indexes = {name: index for index, name in socket.if_nameindex()}
    with _routing() as routing:
        if UPLINK in indexes:
            try:
                routing.link("del", index=indexes[UPLINK])
            except NetlinkError as error:
                if error.code != errno.ENODEV:  # the host's end was deleted first
                    raise
        if sandbox is not None and WORKLOAD in indexes:
            with suppress(NetlinkError):  # then the stand-in goes with the gateway
                routing.link("set", index=indexes[WORKLOAD], net_ns_fd=sandbox, ifname="detached")


def unroute_sandbox() -> None:
    """In a sandbox whose gateway has gone: a connection then fails at once, where it would time out."""
    with _routing() as routing:
        for link in (each for each in list(routing.link("dump")) if each.get("ifalias") == ALIAS):
            for family in _EVERYWHERE:
                for route in _routes_through(routing, family, link["index"]):
                    with suppress(NetlinkError):  # it has gone with another
                        routing.route("del", oif=link["index"], **_route(route))
