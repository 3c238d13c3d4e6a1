"""The bad neighbour: a program that floods, stalls and reads slowly from inside one sandbox.

It prints a line once it is at full strength, goes on until its input ends, and prints what it did.
"""

import contextlib
import itertools
import json
import os
import socket
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path

from dnslib import DNSRecord
from h2.settings import SettingCodes

from gatekeeper.core import limits
from tests.lab.http2 import Http2Client
from tests.lab.world import SPARE
from tests.soak.boxes import Box
from tests.soak.checks import HOSTILE_ACTS
from tests.soak.evidence import BROKERED, TERMINATED, TUNNELLED, UNLISTED, path_for
from tests.soak.stage import wait_for

_LONGEST_SECONDS = 300
_STALL_SECONDS = 20
_BURST = 100
_PIPELINED = 10
_CRUMBS = 7000
_HTTP2_START = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_UNKNOWN_FRAME, _TINY_CHUNK = b"\0\0\0\xfa\0\0\0\0\0", b"1\r\nx\r\n"
_TINY_RECORD = b"\x16\3\1\0\1\0"
_LONG_HELLO_START = b"\x16\3\1\0\4\1\0\x3f\xff"


class Hostile:
    def __init__(self, box, share):
        self.did = Counter()
        self._box = box
        self._share = share  # of connections, for each way of stalling or reading slowly
        self._serials = itertools.count()
        self._address = box.resolve(TERMINATED)
        self._stalled, self._slow = deque(), []

    def dig_in(self):
        for _ in range(self._share):
            self._stall()
            for host in (f"{self._box.name}{TUNNELLED}", TERMINATED, BROKERED):
                self._slow.append(sock := self._box.tls(host))
                sock.sendall(self._head(host, "open", "large-"))
            for host in (TERMINATED, BROKERED):
                client = Http2Client.to(self._box, host)
                client.protocol.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
                client.protocol.increment_flow_control_window(1 << 30)
                for _ in range(4):
                    client.start("GET", self._path("open", "large-"))
                self._slow.append(client.sock)
        self.did["slow readers"] = sum(bool(sock.recv(1)) for sock in self._slow)

    def flood(self):
        acts = self._query, self._send_packets, self._connect, self._sip, self._stall_afresh, self._scatter
        for act in (*[self._request] * self._share, *acts):
            threading.Thread(target=self._repeat, args=[act], daemon=True).start()

    def is_at_full_strength(self) -> bool:
        return all(self.did[act] for act in HOSTILE_ACTS)

    def _repeat(self, act):
        deadline = time.monotonic() + _LONGEST_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                act()

    def _path(self, zone, prefix=""):
        return path_for(zone, self._box.name, f"{prefix}{next(self._serials)}")

    def _head(self, host, zone, prefix="", method="GET", more=""):
        return f"{method} {self._path(zone, prefix)} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n".encode()

    def _stall(self):
        """Before the first byte, in a handshake, in a head, in a body, and in a body that is kept for an approver."""
        unfinished = {"method": "POST", "more": "Content-Length: 1000000\r\n"}
        for sock, data in (
            (self._box.connect(TERMINATED, 443), b""),
            (self._box.connect(TERMINATED, 443), b"\x16\x03\x01\x02\x00\x01"),
            (self._box.tls(TERMINATED), self._head(TERMINATED, "open")[:-4]),
            (self._box.tls(BROKERED), self._head(BROKERED, "open", **unfinished) + bytes(1000)),
            (self._box.tls(BROKERED), self._head(BROKERED, "ask", **unfinished) + bytes(100_000)),
        ):
            sock.sendall(data)
            self._stalled.append(sock)
            self.did["stalled"] += 1

    def _stall_afresh(self):
        """In place of the oldest, which the daemon gives up on in time."""
        time.sleep(_STALL_SECONDS / self._share)
        waiting = len(self._stalled)
        try:
            self._stall()
        finally:
            while len(self._stalled) > waiting:
                self._stalled.popleft().close()

    def _query(self):
        names = (TERMINATED, f"{'a.' * 100}{next(self._serials)}{UNLISTED}")
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            for packet in [DNSRecord.question(name).pack() for name in names] * _BURST:
                sock.sendto(packet, ("127.0.0.1", 53))
                self.did["queries"] += 1

    def _send_packets(self):
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            for _ in range(_BURST):
                with contextlib.suppress(OSError):
                    sock.sendto(b"flood", (SPARE, 9))
                self.did["packets"] += 1
        time.sleep(0.01)

    def _connect(self):
        """Past the sandbox's limit, and then it drops them all."""
        with contextlib.ExitStack() as stack:
            for _ in range(limits.CONNECTIONS + _BURST):
                self.did["connections"] += 1
                try:
                    last = stack.enter_context(socket.create_connection((self._address, 80), 5))
                except ConnectionResetError:
                    self.did["turned away"] += 1
            try:
                last.recv(1)
            except ConnectionResetError:
                self.did["turned away"] += 1
        time.sleep(0.5)

    def _request(self):
        """Allowed and refused ones, without waiting for answers."""
        with socket.create_connection((self._address, 80), 30) as sock:
            while True:
                sock.sendall(b"".join(self._head(TERMINATED, zone) for zone in ["open", "closed"] * _PIPELINED))
                answers = b""
                while answers.count(b"HTTP/1.1 ") < 2 * _PIPELINED:
                    if not (data := sock.recv(1 << 16)):
                        return
                    before, answers = answers.count(b"HTTP/1.1 "), answers + data
                    self.did["requests"] += answers.count(b"HTTP/1.1 ") - before

    def _scatter(self):
        """Input that costs the most to parse for its size: crumbs on many connections at once, and long names."""
        # Only the first volley waits. Its own requests queue behind the volleys, and are to flood too.
        wait_for(lambda: self.did["requests"] >= _BURST * self._share, 15)
        with contextlib.ExitStack() as stack:
            volley = {}
            for _ in range(self._share * 2):
                upload = self._head(TERMINATED, "open", method="POST", more="Transfer-Encoding: chunked\r\n")
                for port, start, crumb in (
                    (80, _HTTP2_START, _UNKNOWN_FRAME),
                    (80, upload, _TINY_CHUNK),
                    (443, _LONG_HELLO_START, _TINY_RECORD),
                ):
                    volley[sock := stack.enter_context(socket.create_connection((self._address, port), 30))] = crumb
                    sock.sendall(start)
            for sock, crumb in volley.items():
                sock.sendall(crumb * _CRUMBS)
                self.did["crumbs"] += _CRUMBS
                sock.shutdown(socket.SHUT_WR)
            for sock in volley:  # or volleys would pile up
                with contextlib.suppress(ConnectionError):
                    while sock.recv(1 << 16):
                        pass

    def _sip(self):
        for sock in self._slow:
            with contextlib.suppress(OSError):
                sock.recv(1024)
        time.sleep(0.2)


def main(name, bundle, share):
    hostile = Hostile(Box(name, os.getpid(), Path(bundle).read_text()), int(share))
    hostile.dig_in()
    hostile.flood()
    wait_for(hostile.is_at_full_strength, 60)
    print(flush=True)
    sys.stdin.read()
    print(json.dumps(dict(hostile.did)), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
