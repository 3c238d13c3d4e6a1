"""Raw TCP rules, and IPv6 servers."""

import socket

import pytest

from gatekeeper.core import limits
from tests.lab.sandbox import read_to_end
from tests.lab.waiting import eventually
from tests.lab.world import NAME_SERVER, SPARE


def greet(connection):
    connection.sendall(b"220 ready\r\n")
    connection.sendall(read_to_end(connection).upper())


def converse(box, host, port):
    with box.connect(host, port) as sock:
        banner = sock.recv(100)  # before the client has sent anything
        sock.sendall(b"quit")
        sock.shutdown(socket.SHUT_WR)
        return banner + read_to_end(sock)


@pytest.mark.parametrize(
    ("listed", "used"), [("raw.forge.test", "raw.forge.test"), (SPARE, SPARE), ("203.0.113.16/28", SPARE)]
)
def test_by_name_address_or_range_on_the_listed_port_only(serve, world, listed, used):
    allowed, other = world.tcp_server(greet, 2525), world.tcp_server(greet, 2526)
    daemon = serve(f"rules: [{{name: mail, hosts: [{listed}], ports: [2525], protocol: tcp}}]")
    box = daemon.sandbox()

    assert converse(box, used, 2525) == b"220 ready\r\nQUIT"
    (outcome,) = eventually(daemon.outcomes)
    assert (outcome["kind"], outcome["host"], outcome["bytes_sent"], outcome["bytes_received"]) == ("tcp", used, 4, 15)

    with pytest.raises(ConnectionError):
        converse(box, used, 2526)
    with pytest.raises(ConnectionError):
        converse(box, world.other.address, 2525)
    assert (len(allowed), other) == (1, [])
    eventually(lambda: [record["port"] for record in daemon.violations()] == [2526, 2525])


def test_an_approval_covers_one_connection(serve, world):
    accepted = world.tcp_server(greet, 2525)
    daemon = serve("rules: [{name: mail, hosts: [raw.forge.test], ports: [2525], protocol: tcp, action: ask}]")
    box = daemon.sandbox()
    with pytest.raises(ConnectionError):
        converse(box, "raw.forge.test", 2525)
    assert (accepted, world.dns.asked) == ([], [])
    daemon.approve(daemon.approvals()[0]["id"])
    assert converse(box, "raw.forge.test", 2525) == b"220 ready\r\nQUIT"
    with pytest.raises(ConnectionError):
        converse(box, "raw.forge.test", 2525)
    assert len(accepted) == 1


def test_a_client_that_waits_for_a_banner_is_refused_without_a_raw_rule(serve, world):
    raw, web = world.tcp_server(greet, 2525), world.tcp_server(greet, 2526)
    daemon = serve("""
        rules:
          - {name: raw, hosts: [raw.forge.test], ports: [2525], protocol: tcp}
          - {name: web, hosts: [raw.forge.test], ports: [2526]}
    """)
    box = daemon.sandbox()
    with box.connect("raw.forge.test", 2526) as sock:
        sock.settimeout(limits.HANDSHAKE_SECONDS - 1)  # it is not given as long as a client on a web port
        with pytest.raises(ConnectionResetError):
            sock.recv(100)
    (violation,) = daemon.violations()
    assert (violation["port"], violation["reason"]) == (2526, "the client sent nothing")
    assert converse(box, "raw.forge.test", 2525) == b"220 ready\r\nQUIT"
    assert (len(raw), web) == (1, [])


def test_without_a_raw_rule_another_protocol_is_refused_with_a_reason(serve, world):
    accepted = world.tcp_server(greet, 2525)
    daemon = serve("rules: [{name: web, hosts: [raw.forge.test], ports: [2525]}]")
    box = daemon.sandbox()
    openings = [b"SSH-2.0-client\r\n", b"AMQP\0\0\x09\x01", b"PING\r\n", b""]
    for opening in openings:
        with box.connect("raw.forge.test", 2525) as sock:
            sock.sendall(opening)
            if opening:
                assert b" 400 " in read_to_end(sock)
            else:  # a client that waits for the server to speak
                sock.settimeout(2 * limits.HANDSHAKE_SECONDS)
                with pytest.raises(ConnectionError):
                    sock.recv(1)
    assert len(daemon.violations()) == len(openings)
    assert "protocol: tcp" in daemon.violations()[0]["reason"]
    assert not accepted
    box.connect("raw.forge.test", 2525).sendall(b"GET / HTTP/1.1\r\nHost: raw.forge.test\r\n\r\n")
    eventually(lambda: accepted)


def test_an_ipv6_server_is_reached_by_name_in_every_lane(serve, world):
    daemon = serve(f"""
        upstream: {{nameservers: [{NAME_SERVER}], ca_files: [{world.root_file}]}}
        rules:
          - {{name: tunnelled, hosts: [v6.test], ports: [443], private: ["2001:db8::/64"], tls: passthrough}}
          - {{name: terminated, hosts: [v6.test], ports: [8443], tls: terminate, private: ["2001:db8::/64"]}}
          - {{name: raw, hosts: [v6.test], ports: [8080], protocol: tcp, private: ["2001:db8::/64"]}}
          - {{name: not-opened, hosts: [v6.test], ports: [80]}}
    """)
    box = daemon.sandbox()
    urls = ["https://v6.test/", "https://v6.test:8443/", "http://v6.test:8080/", "http://v6.test/"]
    assert [box.get(url).status for url in urls] == [200, 200, 200, 403]
    assert world.v6.connections == [443, 8443, 8080]
    assert {record["address"] for record in daemon.crossings()} == {world.v6.address}


@pytest.mark.parametrize("closes", [False, True])
def test_urgent_data_neither_stalls_a_tunnel_nor_ends_it(serve, world, closes):
    def echo(connection):
        while data := connection.recv(100):
            connection.sendall(data)

    world.tcp_server(echo, 2525)
    box = serve("rules: [{name: echo, hosts: [raw.forge.test], ports: [2525], protocol: tcp}]").sandbox()
    with box.connect("raw.forge.test", 2525) as sock, sock.makefile("rb") as file:
        sock.sendall(b"before ")
        sock.send(b"!", socket.MSG_OOB)
        sock.sendall(b"after")
        if closes:
            sock.shutdown(socket.SHUT_WR)
        assert file.read(12) == b"before after"
