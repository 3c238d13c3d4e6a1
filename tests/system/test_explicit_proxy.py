"""The HTTP proxy on 127.0.0.1:3128 inside a sandbox."""

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.sandbox import read_reply, read_to_end

CONFIG = """
    dns: {budget_bits: 100, refill_bits_per_hour: 0}
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: docs, hosts: [docs.forge.test, "*.cdn.forge.test", intranet.test]}
      - {name: api, hosts: [api.forge.test], methods: [GET], credential: forge}
      - {name: raw, hosts: [raw.forge.test], ports: [2525], protocol: tcp}
"""
PROXY = ("--proxy", "http://127.0.0.1:3128")


def ask_proxy(box, text):
    with box.connect("127.0.0.1", 3128) as sock:
        sock.sendall(text.encode())
        return read_reply(sock)


def test_curl_meets_the_same_rules_through_it(serve, world):
    box = serve(CONFIG).sandbox()
    for url in ("https://docs.forge.test/a", "http://docs.forge.test/b", "https://api.forge.test/c"):
        assert box.curl(*PROXY, url).stdout.startswith("hello")
    assert '"deny"' in box.curl(*PROXY, "-X", "DELETE", "https://api.forge.test/").stdout
    assert '"deny"' in box.curl(*PROXY, "http://www.other.test/").stdout
    assert '"deny"' in box.curl(*PROXY, "http://intranet.test/").stdout
    assert "403" in box.curl(*PROXY, "https://www.other.test/").stderr
    assert "403" in box.curl(*PROXY, "https://docs.forge.test:8443/").stderr
    assert '"rules"' in box.curl(*PROXY, "http://gatekeeper.internal/").stdout

    seen = [(request.target, request.headers["Authorization"]) for request in world.forge.requests]
    assert seen == [("/a", None), ("/b", None), ("/c", f"Bearer {TOKEN}")]
    assert not world.other.connections and not world.intranet.connections
    assert "www.other.test" not in world.dns.asked


def test_the_forms_that_older_clients_send(serve, world):
    box = serve(CONFIG).sandbox()
    assert ask_proxy(box, "GET http://docs.forge.test HTTP/1.0\r\n\r\n").body == b"hello from docs.forge.test\n"
    assert (
        ask_proxy(
            box,
            "GET https://api.forge.test/x HTTP/1.1\r\nHost: api.forge.test\r\nProxy-Authorization: Basic eA==\r\n\r\n",
        ).status
        == 200
    )
    assert [(r.target, r.headers["Proxy-Authorization"]) for r in world.forge.requests] == [("/", None), ("/x", None)]

    world.tcp_server(lambda connection: connection.sendall(b"got " + connection.recv(100)), 2525)
    for target in (
        "raw.forge.test:2525 HTTP/1.0",
        "RAW.forge.test.:2525 HTTP/1.1",
        f"{box.resolve('raw.forge.test')}:2525 HTTP/1.0",
    ):
        with box.connect("127.0.0.1", 3128) as sock:
            sock.sendall(f"CONNECT {target}\r\n\r\nearly".encode())
            assert read_to_end(sock) == b"HTTP/1.1 200 Connection established\r\n\r\ngot early"


def test_every_name_in_a_request_must_agree(serve, world):
    box = serve(CONFIG).sandbox()
    for text, status in [
        ("GET http://docs.forge.test/ HTTP/1.1\r\nHost: www.other.test", 403),
        ("GET http://docs.forge.test@www.other.test/ HTTP/1.1\r\nHost: docs.forge.test", 400),
        ("GET / HTTP/1.1\r\nHost: docs.forge.test", 400),
        ("CONNECT docs.forge.test HTTP/1.0", 400),
        ("CONNECT 3405803786:80 HTTP/1.0", 400),
        (f"CONNECT {world.forge.address}:80 HTTP/1.0", 403),
        ("CONNECT 127.0.0.1:3128 HTTP/1.0", 403),
    ]:
        assert ask_proxy(box, text + "\r\n\r\n").status == status, text
    for server_name, works in [("www.other.test", False), ("docs.forge.test", True)]:
        assert not world.forge.connections
        with box.connect("127.0.0.1", 3128) as sock:
            sock.sendall(b"CONNECT docs.forge.test:443 HTTP/1.0\r\n\r\n")
            assert b" 200 " in sock.recv(100)
            if works:
                box.tls_context().wrap_socket(sock, server_hostname=server_name).close()
            else:
                with pytest.raises(OSError, match="ACCESS_DENIED"):
                    box.tls_context().wrap_socket(sock, server_hostname=server_name)


def test_it_spends_the_same_name_budget_as_the_resolver(serve, world):
    box = serve(CONFIG).sandbox()
    assert box.resolve("a.cdn.forge.test")  # each costs 43 bits of the 100
    assert box.curl(*PROXY, "http://b.cdn.forge.test/").stdout.startswith("hello")
    assert "budget" in box.curl(*PROXY, "http://c.cdn.forge.test/").stdout
    assert "403" in box.curl(*PROXY, "https://d.cdn.forge.test/").stderr
    assert box.resolve("e.cdn.forge.test") is None
    assert box.curl(*PROXY, "https://a.cdn.forge.test/").stdout.startswith("hello")
    assert set(world.dns.asked) == {"a.cdn.forge.test", "b.cdn.forge.test"}


@pytest.mark.parametrize("setting", ["8118", "off", "null"])
def test_it_can_be_moved_or_switched_off(gatekeeper, setting):
    box = gatekeeper.sandbox("-c", gatekeeper.config(f"{CONFIG}    sandbox: {{proxy_port: {setting}}}"))
    assert box.curl(*PROXY, "http://docs.forge.test/").status == 7
    assert box.curl("--proxy", "127.0.0.1:8118", "http://docs.forge.test/").status == (0 if setting == "8118" else 7)
