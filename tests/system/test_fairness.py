"""A sandbox at one of its limits, or a process out of descriptors, stops no other sandbox: C21."""

import contextlib
import socket
import subprocess
import threading
from datetime import datetime
from pathlib import Path

import pytest
from dnslib import DNSRecord

from tests.lab.processes import status_of, stopped
from tests.lab.sandbox import PATIENCE, read_reply
from tests.lab.waiting import eventually

RULES = """
    daemon: {proxies: 1}
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [brokered.forge.test]}
    rules:
      - {name: bare, hosts: [docs.forge.test]}
      - {name: terminated, hosts: [terminated.forge.test], tls: terminate}
      - {name: brokered, hosts: [brokered.forge.test], credential: forge}
"""
DOCS = "http://docs.forge.test/"
GET = b"GET / HTTP/1.1\r\nHost: docs.forge.test\r\n\r\n"


def is_served(box) -> bool:
    with contextlib.suppress(OSError):
        return box.get(DOCS).status == 200
    return False


def test_connections_are_limited_for_each_sandbox(serve):
    daemon = serve(RULES + "    limits: {connections: 5}")
    greedy, neighbour = daemon.sandbox(), daemon.sandbox()
    with contextlib.ExitStack() as stack:
        for sock in [stack.enter_context(greedy.open(DOCS)) for _ in range(5)]:
            sock.sendall(GET)
            assert read_reply(sock).status == 200
        assert (is_served(greedy), is_served(neighbour)) == (False, True)
    assert "already has 5 connections" in daemon.violations()[0]["reason"]
    eventually(lambda: is_served(greedy))


@pytest.mark.parametrize("host", ["docs", "terminated", "brokered"])
def test_unread_replies_are_limited_for_each_sandbox(serve, world, host):
    def endless(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 30))
        for _ in range(4096):
            request.wfile.write(bytes(1 << 18))

    world.forge.routes["/endless"] = endless
    world.forge.routes["/large"] = lambda request: request.reply(bytes(16 << 20))
    daemon = serve(RULES + "    limits: {buffered: 3M}")
    deaf, neighbour, large = daemon.sandbox(), daemon.sandbox(), f"https://{host}.forge.test/large"
    with contextlib.ExitStack() as stack:

        def overflows():
            if len(world.forge.requests) < 200:
                sock = stack.enter_context(deaf.tls(f"{host}.forge.test"))
                sock.sendall(f"GET /endless HTTP/1.1\r\nHost: {host}.forge.test\r\n\r\n".encode())
            return daemon.violations()

        assert "bytes waiting to be read" in eventually(overflows, 90)[0]["reason"]
        assert len(neighbour.get(large).body) == 16 << 20
    eventually(lambda: len(daemon.outcomes()) >= len(daemon.crossings(decision="allow")))
    assert len(deaf.get(large).body) == 16 << 20
    assert len({violation["sandbox"] for violation in daemon.violations()}) == 1


def test_what_waits_in_the_broker_counts_against_its_sandbox(serve, world):
    """The proxy is stopped, so the broker alone holds the replies, and it alone can write a record."""
    size, released = 4 << 20, threading.Event()

    def held(request):
        released.wait(PATIENCE)
        request.reply(bytes(size))

    world.forge.routes["/held"] = held
    daemon = serve(RULES + "    limits: {buffered: 2M}")
    greedy, modest, proxy = daemon.sandbox(), daemon.sandbox(), daemon.pids()["proxy"]
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(box.tls("brokered.forge.test")) for box in [modest] + [greedy] * 30]
        for sock in socks:
            sock.sendall(b"GET /held HTTP/1.1\r\nHost: brokered.forge.test\r\n\r\n")
        eventually(lambda: len(world.forge.requests) == len(socks))
        with stopped(proxy):
            released.set()
            violation = eventually(daemon.violations, 20)[0]
        assert "more than 2097152 bytes waiting to be read" in violation["reason"]
        assert len(read_reply(socks[0]).body) == size
    assert {each["sandbox"] for each in daemon.violations()} == {violation["sandbox"]}
    assert len(daemon.crossings(sandbox=violation["sandbox"], decision="allow")) == 30


def test_crossings_past_the_rate_wait_their_turn(serve):
    daemon = serve(RULES + "    limits: {crossings_per_second: 5}")
    with daemon.sandbox().open(DOCS) as sock:
        sock.sendall(GET * 15)
        assert [read_reply(sock).status for _ in range(15)] == [200] * 15
    records = daemon.records(kind="start") + daemon.crossings()
    began, *_, ended = (datetime.fromisoformat(record["time"]) for record in records)
    assert (ended - began).total_seconds() > 1.9


def test_queries_past_the_rate_wait_while_a_neighbours_are_answered(serve):
    daemon = serve(RULES + "    limits: {queries_per_second: 2}")
    flooder, neighbour = daemon.sandbox(), daemon.sandbox()
    with flooder.socket(kind=socket.SOCK_DGRAM) as sock:
        for _ in range(200):
            sock.sendto(DNSRecord.question("paste.example").pack(), ("127.0.0.1", 53))
        assert sock.recv(512)
        assert neighbour.resolve("docs.forge.test")
        assert 0 < len(daemon.violations()) < 100


def test_running_out_of_descriptors_kills_no_listener(serve):
    daemon = serve(RULES)
    greedy, neighbour, pids = daemon.sandbox(), daemon.sandbox(), daemon.pids()
    address, descriptors = greedy.resolve("docs.forge.test"), Path(f"/proc/{pids['proxy']}/fd")
    most = max(int(entry.name) for entry in descriptors.iterdir()) + 10
    user, group = (int(status_of(pids["proxy"])[key].split()[0]) for key in ("Uid", "Gid"))
    subprocess.run(["prlimit", f"--pid={pids['proxy']}", f"--nofile={most}"], check=True, user=user, group=group)
    with contextlib.ExitStack() as stack:
        for _ in range(most):
            stack.enter_context(greedy.connect(address, 80))
        eventually(lambda: len(list(descriptors.iterdir())) >= most)
    for box in (greedy, neighbour):
        eventually(lambda box=box: is_served(box))
        assert box.get("https://brokered.forge.test/").status == 200
    assert daemon.pids() == pids
