"""Logins to PostgreSQL, between a client and a server that are both written by hand and may both misbehave."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.lab import postgres
from tests.lab.daemon import TOKEN
from tests.lab.postgres import GSS_REQUEST, SERVERS_KEY, SSL_REQUEST, cancel, read, read_login, startup
from tests.lab.sandbox import read_to_end
from tests.lab.waiting import eventually
from tests.lab.world import SPARE

HOST = "db.forge.test"
CONFIG = f"""
    credentials:
      db: {{type: postgres, username: reader, from: env:FORGE_TOKEN, hosts: [{HOST}, db.stranger.test]}}
    rules:
      - {{name: db, hosts: [{HOST}, db.stranger.test], protocol: postgres, credential: db, budget: {{bytes: 100K/h}}}}
      - {{name: web, hosts: [{HOST}], ports: [8080]}}
"""
HELLO = startup(user="reader", database="app")


@pytest.fixture
def server(world):
    server = postgres.Server(world.tls, TOKEN)
    world.tcp_server(server.serve, 5432, name=HOST)
    world.dns.zone["db.stranger.test"] = [SPARE]
    return server


def log_in(box, packet=HELLO, host=HOST, port=5432):
    sock = box.connect(host, port)
    sock.sendall(packet)
    return sock, read_login(sock)


def error_of(box, *arguments, **where):
    sock, said = log_in(box, *arguments, **where)
    with sock:
        assert said.keys() <= {b"R", b"E"} and read_to_end(sock) == b""
    assert said.get(b"R") == (None if b"\0C57P03\0" in said[b"E"] else bytes(4))
    return said[b"E"].decode()


def test_a_server_that_does_not_prove_itself_gets_no_password_and_no_session(server, box):
    faults = {
        "no TLS": "does not offer TLS",
        "text before TLS": "TLS",
        "cleartext": "asks for the password in clear",
        "md5": "asks for an MD5 hash",
        "trust": "asks for no password",
        "costly": "more than 100000 iterations",
        "cheap": "fewer than 4096 iterations",
        "no proof": "left out a step",
        "wrong proof": "is not valid",
        "asks again": "out of place",
        "hangs up after offering binding": "closed during the login",
    }
    for server.fault, reason in faults.items():
        assert reason in error_of(box, HELLO + b"early query")
    assert re.match(rb"SCRAM-SHA-256-PLUS\0.{4}p=tls-server-end-point,", server.received[-1], re.DOTALL)
    server.fault, before = None, len(server.received)
    assert "certificate was not accepted" in error_of(box, host="db.stranger.test")
    assert len(server.received) == before and not any(b"early query" in data for data in server.received)

    sock, said = log_in(box, HELLO + b"early query")
    with sock:
        assert said.keys() == {b"R", b"K", b"Z"} and read(sock, 11) == b"early query"
    assert not any(TOKEN.encode() in data for data in server.received)


def test_a_key_cancels_only_an_open_session_of_its_own_sandbox(server, daemon, box):
    def cancels(sandbox, key, host=HOST):
        before = server.connections
        with sandbox.connect(host, 5432) as sock:
            sock.sendall(cancel(key))
            assert read_to_end(sock) == b""
        return server.connections > before

    session, said = log_in(box)
    with session:
        key = said[b"K"]
        assert key[:4] == SERVERS_KEY[:4] and len(key) == 8
        assert not (
            cancels(box, SERVERS_KEY) or cancels(daemon.sandbox(), key) or cancels(box, key, "db.stranger.test")
        )
        assert cancels(box, key) and server.received[-1] == cancel(SERVERS_KEY)
    [opened, cancelled] = daemon.crossings(kind="postgres", decision="allow")
    assert cancelled["about"] == opened["id"] and "credential" not in cancelled
    eventually(lambda: daemon.outcomes(id=opened["id"]))
    assert not cancels(box, key)
    assert [record["severity"] for record in daemon.violations()] == ["low"] * 4


def test_a_client_is_told_what_is_not_spoken_and_what_its_budget_stops(server, daemon, box):
    assert "takes PostgreSQL" in error_of(box, port=8080)
    assert "not PostgreSQL's" in error_of(box, b"GET / HTTP/1.1\r\n\r\n")
    with pytest.raises(OSError):
        box.tls(HOST, 5432)
    with box.connect(HOST, 5432) as sock:  # what comes ahead of TLS must not pass for what is inside it
        sock.sendall(SSL_REQUEST + HELLO)
        assert b"ClientHello cannot be judged" in read_to_end(sock)
    box.connect(HOST, 5432).close()
    assert server.connections == 0

    with box.connect(HOST, 5432) as plain:
        plain.sendall(GSS_REQUEST)
        assert read(plain, 1) == b"N"
        plain.sendall(SSL_REQUEST)
        assert read(plain, 1) == b"S"
        with box.tls_context().wrap_socket(plain, server_hostname=HOST) as sock:
            for byte in startup(("_pq_.new", "on"), user="reader", minor=9):
                sock.sendall(bytes([byte]))
            assert read_login(sock)[b"v"] == b"\0\3\0\0\0\0\0\1_pq_.new\0"
            assert server.received[0] == startup(user="reader", database="reader", minor=2)
            sock.sendall(bytes(110_000))
            eventually(lambda: daemon.violations(rule="db"))
    assert sum(map(len, server.received)) <= 100 * 1024
    assert len(daemon.violations()) == 5


def test_a_silent_session_is_told_that_its_idle_timeout_ended_it(server, serve):
    daemon = serve(CONFIG.replace("budget:", "idle_timeout: 1s, budget:"))
    sock, _ = log_in(daemon.sandbox())
    with sock:
        assert b"its rule's `idle_timeout`" in read_login(sock)[b"E"] and read_to_end(sock) == b""
    assert "idle_timeout" in eventually(lambda: daemon.outcomes(kind="postgres"))[0]["error"]


def test_a_session_ends_when_its_rule_expires(server, daemon, box):
    sock, _ = log_in(box)
    with sock:
        soon = (datetime.now(UTC) + timedelta(seconds=3)).strftime("%Y-%m-%dT%H:%M:%SZ")
        assert daemon.reload(CONFIG.replace("budget:", f"expires: '{soon}', budget:")).returncode == 0
        assert b"gatekeeper: " in read_login(sock)[b"E"] and read_to_end(sock) == b""
    assert "C42501" in error_of(box) and server.connections == 1


def test_one_approval_lets_one_of_many_logins_at_once_through(server, serve):
    daemon = serve(CONFIG.replace("budget:", "action: ask, budget:"))
    box = daemon.sandbox()
    assert "needs approval" in error_of(box)
    daemon.approve(daemon.approvals()[0]["id"])
    socks = [box.connect(HOST, 5432) for _ in range(8)]
    for sock in socks:
        sock.sendall(HELLO)
    logged_in = [b"Z" in read_login(sock) for sock in socks]
    for sock in socks:
        sock.close()
    assert sum(logged_in) == server.connections == 1
