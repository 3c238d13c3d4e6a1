"""The host's loopback from a sandbox, and a sandbox's loopback from the host."""

import contextlib
import socket
import threading

import pytest

from tests.lab.sandbox import read_to_end
from tests.lab.waiting import eventually


@contextlib.contextmanager
def answering(listener, address, answer):
    """Give each connection an answer. Yields the port and the list of connections."""
    accepted = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    accepted.append(connection.recv(65536))
                    connection.sendall(answer)

    with listener:
        listener.settimeout(None)
        listener.bind(address)
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], accepted
        listener.shutdown(socket.SHUT_RDWR)


def on_the_host(answer, family=socket.AF_INET):
    return answering(socket.socket(family), ("127.0.0.1" if family == socket.AF_INET else "::1", 0), answer)


def talk(sock):
    with sock:
        sock.sendall(b"ping")
        return read_to_end(sock)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_host_port_opens_that_port_and_no_other(gatekeeper, family):
    with on_the_host(b"database", family) as (port, _), on_the_host(b"private") as (other, reached):
        box = gatekeeper.sandbox("--host-port", port)
        assert talk(box.connect("127.0.0.1", port)) == b"database"
        with pytest.raises(ConnectionRefusedError):
            box.connect("127.0.0.1", other)
        assert not reached
    (record,) = gatekeeper.crossings()
    assert (record["host"], record["port"], record["rule"]) == ("localhost", port, f"--host-port {port}")


def test_connect_to_leads_a_name_to_the_hosts_loopback_under_the_rules(serve, world):
    with on_the_host(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nmodel") as (port, reached):
        daemon = serve(f"""
            rules:
              - {{name: model, hosts: [model.test], methods: [POST], connect_to: "127.0.0.1:{port}"}}
              - {{name: never, hosts: [sly.test], connect_to: "{world.cloud.address}"}}
        """)
        box = daemon.sandbox()
        assert box.request("POST", "http://model.test/generate").body == b"model"
        assert box.request("DELETE", "http://model.test/").status == 403
        assert box.get("http://sly.test/").status == 403
    assert [request.split()[:2] for request in reached] == [[b"POST", b"/generate"]]
    assert (world.dns.asked, world.cloud.connections) == ([], [])
    assert daemon.crossings(decision="allow")[0]["address"] == "127.0.0.1"
    assert daemon.violations(host="sly.test", severity="critical")


@pytest.mark.parametrize("inside", [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_publish_shows_a_port_on_the_hosts_loopback_only(serve, inside):
    daemon, outer = serve("rules: []"), free_port()
    box = daemon.sandbox("--publish", f"{outer}:3000")
    assert talk_or_nothing(outer) == b""  # nothing listens yet
    with answering(box.socket(inside[0]), (inside[1], 3000), b"dev server"):
        assert talk(socket.create_connection(("127.0.0.1", outer))) == b"dev server"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("192.0.2.1", outer))  # the host's address in the lab
    (outcome,) = eventually(daemon.outcomes)
    assert (outcome["kind"], outcome["port"], outcome["bytes_sent"]) == ("publish", 3000, 10)
    assert daemon.records(kind="start")[0]["published"] == {str(outer): 3000}
    box.end()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", outer))


def talk_or_nothing(port):
    with contextlib.suppress(ConnectionError):
        return talk(socket.create_connection(("127.0.0.1", port)))
    return b""


def test_ports_that_cannot_work_are_refused_with_the_cause(gatekeeper):
    with on_the_host(b"") as (taken, _):
        for flags, status, cause in [
            (["--publish", f"{free_port()}:3128"], 125, "gatekeeper's own listeners"),
            (["--publish", taken], 125, "already in use"),
            (["--publish", "web"], 2, "expected a port"),
            (["--host-port", 3128], 2, "sandbox.proxy_port"),
            (["--allow", "localhost"], 2, "--host-port"),
            (["--publish", free_port()], 0, ""),
        ]:
            done = gatekeeper("run", "--allow", "forge.test", *flags, "--", "echo", "ran")
            assert (done.returncode, done.stdout, cause in done.stderr) == (status, "" if status else "ran\n", True)
