"""Recording the packets that the kernel rejected, and the connections that a gateway let in."""

import errno
import socket
from abc import ABC, abstractmethod
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.daemon.proxy.pool import AddressPool
from gatekeeper.linux import netlink
from gatekeeper.net.readiness import readiness
from gatekeeper.policy.model import DEFAULT_RULE, Verdict, refusal
from gatekeeper.policy.names import LOCALHOST
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_KINDS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp"}


class Destination(NamedTuple):
    """Where a logged packet was going."""

    kind: str
    address: str
    port: int | None


def read_packet(packet: bytes) -> Destination | None:
    """Where an IP packet was going."""
    if len(packet) >= 20 and packet[0] >> 4 == 4:
        protocol, address = packet[9], str(IPv4Address(packet[16:20]))
        is_later_fragment = int.from_bytes(packet[6:8]) & 0x1FFF  # only the first has the ports
        payload = b"" if is_later_fragment else packet[(packet[0] & 0xF) * 4 :]
    elif len(packet) >= 40 and packet[0] >> 4 == 6:
        protocol, address, payload = packet[6], str(IPv6Address(packet[24:40])), packet[40:]
    else:
        return None
    kind = _KINDS.get(protocol, "ip")
    has_port = kind in ("tcp", "udp") and len(payload) >= 4
    return Destination(kind, address, int.from_bytes(payload[2:4]) if has_port else None)


def explain(aim: Destination, host: str, policy: SandboxPolicy) -> Verdict:
    barred = policy.for_host(host, aim.port or 0).barred
    if barred is not None and barred.rule != DEFAULT_RULE:
        return barred
    if ":" in aim.address:
        return refusal("a sandbox has no IPv6", "Connect by name; gatekeeper reaches IPv6 servers for it.")
    if aim.kind == "tcp":
        return barred or refusal("the address is not reachable")
    if aim.kind == "udp" and aim.port == 443 and barred is None:
        return refusal("QUIC cannot be judged; clients fall back to TCP", severity="low")
    return refusal(f"{aim.kind.upper()} cannot leave a sandbox", "Only TCP can be allowed.")


class _PacketLog(ABC):
    """Reads one NFLOG socket."""

    lost: str  # the reason to record when the kernel had no room

    def __init__(self, log: socket.socket, recorder: Recorder) -> None:
        self._log = log
        self._recorder = recorder
        readiness().add_reader(log.fileno(), self._receive)

    @abstractmethod
    def _record(self, packet: bytes) -> None: ...

    def close(self) -> None:
        self._receive(most=4096)
        readiness().remove_reader(self._log.fileno())
        self._log.close()

    def _receive(self, most: int = 64) -> None:
        for _ in range(most):
            try:
                datagram = self._log.recv(65536)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return
                self._recorder.refused(Attempt("lost", "", None), refusal(self.lost))
                continue
            for packet in netlink.logged_packets(datagram):
                self._record(packet)


class RejectionLog(_PacketLog):
    """Records each packet as refused."""

    lost = "packets were rejected faster than they could be recorded, so some have no record"

    def __init__(self, log: socket.socket, policy: SandboxPolicy, recorder: Recorder, pool: AddressPool) -> None:
        super().__init__(log, recorder)
        self._policy = policy
        self._pool = pool

    def _record(self, packet: bytes) -> None:
        if aim := read_packet(packet):
            host = self._pool.known_name(aim.address) or aim.address
            attempt = Attempt(aim.kind, host, aim.port, address=host if host == aim.address else None)
            self._recorder.refused(attempt, explain(aim, host, self._policy))


class InboundLog(_PacketLog):
    """Records each packet as the start of an inbound connection."""

    lost = "inbound connections came faster than they could be recorded, so some have no record"

    def _record(self, packet: bytes) -> None:
        if aim := read_packet(packet):
            attempt = Attempt("inbound", LOCALHOST, aim.port, address=str(IPv4Address(packet[12:16])))
            verdict = Verdict("allow", f"an inbound connection from {attempt.address}", (f"--inbound {aim.port}",))
            self._recorder.allowed_already(attempt, verdict)  # if that fails, the supervisor closes the ports
