"""A sandbox cannot keep the proxy waiting for long, or for many things. The limits are lowered for these tests."""

import contextlib
import json
import socket
import sys
import threading
from pathlib import Path

import pytest
from dnslib import DNSRecord

from tests.lab.http2 import Http2Client
from tests.lab.processes import stopped
from tests.lab.sandbox import PATIENCE, read_reply, read_to_end
from tests.lab.waiting import eventually

RULES = """
    daemon: {proxies: 1}
    rules:
      - {name: docs, hosts: ["*.forge.test"], paths: ["/**"]}
      - {name: json, hosts: ["*.forge.test"], paths: [/json], when: request.json.bad, action: deny}
"""
HOST = "docs.forge.test"
HEAD = b"GET / HTTP/1.1\r\nHost: docs.forge.test\r\n"
POST = b"POST /json HTTP/1.1\r\nHost: docs.forge.test\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def serve_with(gatekeeper):
    def start(more="", **limits):
        real = gatekeeper.program
        gatekeeper.program = [sys.executable, "-P", "-m", "tests.lab.other_proxy", json.dumps(limits)]
        daemon = gatekeeper.serve(RULES + more, env={"PYTHONPATH": str(Path(__file__).parents[2])})
        gatekeeper.program = real
        return daemon, daemon.sandbox()

    return start


def test_a_connection_that_never_begins_is_closed(serve_with, world):
    daemon, box = serve_with(HANDSHAKE_SECONDS=2)
    beginnings = [
        (HOST, 443, b""),
        (HOST, 443, b"\x16\x03\x01\x02\x00\x01"),
        ("127.0.0.1", 3128, b"CONNECT docs.forge.test:443 HTTP/1.1\r\n"),
        ("127.0.0.1", 53, b"\0\x20"),
    ]
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(box.connect(host, port)) for host, port, _ in beginnings]
        for sock, (_, _, data) in zip(socks, beginnings, strict=True):
            sock.sendall(data)
        for sock in socks:
            with contextlib.suppress(ConnectionResetError):
                assert len(read_to_end(sock)) <= 7  # at most an alert
    reasons = sorted(violation["reason"] for violation in daemon.violations())
    assert reasons == ["the TLS ClientHello cannot be judged: it was never finished", "the client sent nothing"]
    assert world.forge.connections == []
    assert box.get(f"https://{HOST}/").status == 200


def test_an_idle_connection_is_closed_and_an_unfinished_head_counts_as_idle(serve_with, world):
    _, box = serve_with(KEEP_ALIVE_SECONDS=2)
    with box.connect(HOST, 80) as idle, box.connect(HOST, 80) as unfinished, Http2Client.to(box, HOST) as http2:
        idle.sendall(HEAD + b"\r\n")
        unfinished.sendall(HEAD)
        assert (read_reply(idle).status, http2.request("GET", "/").status) == (200, 200)
        assert (read_to_end(idle), read_to_end(unfinished)) == (b"", b"")
        http2.until(lambda: http2.closed)
    assert len(world.forge.requests) == 2


def test_a_head_that_has_begun_must_end_sooner_than_an_idle_connection(serve_with, world):
    _, box = serve_with(HEAD_SECONDS=1)
    with (
        box.connect(HOST, 80) as idle,
        box.connect(HOST, 80) as plain,
        box.tls(HOST, context=box.tls_context(["http/1.1"])) as undecided,
        Http2Client.to(box, HOST) as http2,
        Http2Client.to(box, HOST) as idle_http2,
    ):
        idle.sendall(HEAD + b"\r\n\r\n")  # some clients end a request with a spare line
        assert (read_reply(idle).status, idle_http2.request("GET", "/").status) == (200, 200)
        plain.sendall(HEAD)
        undecided.sendall(b"G")
        http2.sock.sendall(b"\0\0\1\1\0\0\0\0\1\x82")  # HEADERS, to be continued
        assert read_to_end(plain) == b""
        with contextlib.suppress(ConnectionResetError):
            assert b" 200 " not in read_to_end(undecided)
        http2.until(lambda: http2.closed)
        idle.sendall(HEAD + b"\r\n")
        assert (read_reply(idle).status, idle_http2.request("GET", "/").status) == (200, 200)
    assert len(world.forge.requests) == 4


@pytest.mark.parametrize("limit", ["KEPT_BODY_SECONDS", "KEPT_BODY_PAUSE_SECONDS"])
def test_a_body_that_a_rule_reads_must_arrive_in_time(serve_with, world, limit):
    _, box = serve_with(**{"KEPT_BODY_PAUSE_SECONDS": 120, limit: 1})
    body = b'{"bad": false}'
    with box.connect(HOST, 80) as sock:
        sock.sendall(POST % (len(body) + 1) + body)
        assert "must end within" in read_reply(sock).json["reason"]
    assert world.forge.connections == []
    assert box.request("POST", f"http://{HOST}/json", body=body).status == 200


def test_requests_in_progress_are_counted_over_all_streams(serve_with, world):
    released = threading.Event()
    world.forge.routes["/held"] = lambda request: (released.wait(PATIENCE), request.reply(b""))
    daemon, box = serve_with("    limits: {connections: 4}", REQUESTS=4)
    with Http2Client.to(box, HOST) as client:
        held = [client.start("GET", "/held") for _ in range(4)]
        eventually(lambda: len(world.forge.requests) == 4)
        assert "already has 4 requests in progress" in client.request("GET", "/fifth").json["reason"]
        assert daemon.sandbox().get(f"https://{HOST}/neighbour").status == 200
        released.set()
        assert [client.finish(number).ended for number in held] == [True] * 4
        assert client.request("GET", "/later").status == 200
    assert [request.target for request in world.forge.requests[4:]] == ["/neighbour", "/later"]


def test_cancelled_requests_that_still_connect_are_counted(serve_with, world):
    daemon, box = serve_with(ABANDONED_DIALS=2)
    control = daemon.pids()["control"]
    with Http2Client.to(box, HOST) as client:
        with stopped(control):  # it does the dialling
            for _ in range(2):
                number = client.start("GET", "/cancelled")
                assert client.request("POST", "/json", body=b'{"bad": true}').status == 403  # so the first has begun
                client.protocol.reset_stream(number)
                assert client.request("POST", "/json", body=b'{"bad": true}').status == 403
            assert "2 requests that are still connecting" in client.request("GET", "/third").json["reason"]
        eventually(lambda: len(daemon.crossings(path="/cancelled")) == 2)
        assert client.request("GET", "/later").status == 200
    assert [request.target for request in world.forge.requests] == ["/later"]


def test_queries_past_those_in_progress_are_dropped(serve_with):
    daemon, box = serve_with(PENDING_QUERIES=3)
    assert box.resolve(HOST)

    def ask(name):
        sock.send(DNSRecord.question(name).pack())

    def answered():
        return str(DNSRecord.parse(sock.recv(512)).q.qname).removesuffix(".")

    names, control = [f"{letter}.forge.test" for letter in "abcde"], daemon.pids()["control"]
    with box.socket(kind=socket.SOCK_DGRAM) as sock:
        sock.connect(("127.0.0.1", 53))
        with stopped(control):  # it gives new names their addresses
            for name in (*names, HOST):
                ask(name)
            assert answered() == HOST
        assert sorted(answered() for _ in range(3)) == names[:3]
        ask("f.forge.test")
        assert answered() == "f.forge.test"
