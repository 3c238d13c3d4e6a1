"""Reading the kernel's log of rejected packets. These are built in memory and never sent."""

import struct
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.daemon.proxy.rejections import Destination, explain, read_packet
from gatekeeper.linux.netlink import logged_packets
from tests.policy.judging import policy_of
from tests.splits import damaged

V4, V6 = "203.0.113.7", "2001:db8::7"
PORTS = struct.pack("!HH", 40000, 443)


def ipv4(protocol, payload=PORTS, options=b""):
    start = bytes([0x45 + len(options) // 4]) + bytes(8) + bytes([protocol]) + bytes(6)
    return start + ip_address(V4).packed + options + payload


def ipv6(protocol):
    return b"\x60" + bytes(5) + bytes([protocol]) + bytes(17) + ip_address(V6).packed + PORTS


def logged(packet, kind=0x400):
    def attribute(name, value):
        return struct.pack("=HH", 4 + len(value), name) + value + bytes(-len(value) % 4)

    body = bytes(4) + attribute(10, b"note\0") + attribute(9, packet)
    return struct.pack("=IHHII", 16 + len(body), kind, 0, 0, 0) + body


@pytest.mark.parametrize(
    ("packet", "attempt"),
    [
        (ipv4(6), ("tcp", V4, 443)),
        (ipv4(17, options=bytes(8)), ("udp", V4, 443)),
        (ipv4(17, PORTS[:3]), ("udp", V4, None)),
        (ipv4(17)[:6] + b"\x20\x00" + ipv4(17)[8:], ("udp", V4, 443)),  # the first fragment
        (ipv4(17)[:6] + b"\x00\x01" + ipv4(17)[8:], ("udp", V4, None)),  # a later one
        (ipv4(1), ("icmp", V4, None)),
        (ipv4(132), ("ip", V4, None)),
        (ipv6(6), ("tcp", V6, 443)),
        (ipv6(58), ("icmp", V6, None)),
        *((short, None) for short in (b"", ipv4(6)[:19], ipv6(6)[:39], bytes(60))),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_a_packet_tells_where_it_was_going(packet, attempt):
    assert read_packet(packet) == attempt


@given(st.lists(st.binary(max_size=50), max_size=4), st.binary(max_size=15))
def test_every_packet_in_a_datagram_is_found(packets, surplus):
    datagram = logged(b"not a packet", kind=3) + b"".join(map(logged, packets)) + surplus
    assert list(logged_packets(datagram)) == packets


@given(st.binary() | damaged(logged(ipv4(6)) + logged(ipv6(17))))
def test_garbage_gives_only_what_it_holds(datagram):
    for packet in logged_packets(datagram):
        assert packet in datagram
        attempt = read_packet(packet)
        assert attempt is None or ip_address(attempt.address).packed in packet


@pytest.mark.parametrize(
    ("attempt", "host", "severity"),
    [
        (Destination("udp", "198.18.0.2", 443), "a.test", "low"),
        (Destination("udp", "198.18.0.2", 80), "a.test", "high"),
        (Destination("udp", V4, 443), V4, "high"),
        (Destination("tcp", V6, 443), V6, "high"),
        (Destination("icmp", "203.0.113.99", None), "203.0.113.99", "critical"),
    ],
)
def test_severity(attempt, host, severity):
    verdict = explain(attempt, host, policy_of("name: a, hosts: a.test", settings="upstream: {metadata: 203.0.113.99}"))
    assert (verdict.decision, verdict.severity) == ("deny", severity)
