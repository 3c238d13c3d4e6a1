"""A sandbox sends input that is costly to read on many connections at once. Its neighbour does not wait for it all."""

import contextlib
import socket
import ssl
from pathlib import Path

import hpack
import pytest
from hyperframe.frame import HeadersFrame, SettingsFrame

from tests.lab.processes import stopped
from tests.lab.sandbox import read_reply
from tests.lab.waiting import eventually
from tests.proxy.test_dns import packet

CONFIG = """
    daemon: {proxies: 1}
    rules:
      - {name: docs, hosts: [docs.forge.test], paths: [/open]}
"""
CONNECTIONS = 250
ERRANDS = 20  # each takes a turn of the proxy's loop, and together more turns than any of the inputs
HEAD = b"GET /closed HTTP/1.1\r\nHost: docs.forge.test\r\n"
LONG_QUERY = packet(*[b"a"] * 120)


def client_hello():
    sent = ssl.MemoryBIO()
    session = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, False, "docs.forge.test")
    with contextlib.suppress(ssl.SSLWantReadError):
        session.do_handshake()
    return sent.read()


def compressed_heads():
    encoder = hpack.Encoder()
    fields = [(":method", "GET"), (":scheme", "http"), (":authority", "docs.forge.test"), (":path", "/closed")]
    fields += [("x", "y" * 3000)] * 18
    heads = (HeadersFrame(2 * n + 1, encoder.encode(fields), flags=["END_HEADERS", "END_STREAM"]) for n in range(250))
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(frame.serialize() for frame in (SettingsFrame(), *heads))


INPUTS = {  # the port, and what is sent on each connection; all of it makes so many refusals
    "handshakes": (443, [client_hello()] * CONNECTIONS),
    "hellos in crumbs": (443, [b"".join(b"\x16\3\1\0\1%c" % c for c in b"\1\0\x3f\xff" + bytes(3000))] * CONNECTIONS),
    "usual fields": (80, [HEAD + b"a: b\r\n" * 10000 + b"\r\n"] * CONNECTIONS),
    "tokens": (80, [HEAD + b"Connection: " + b"a," * 10000 + b"\r\n\r\n"] * CONNECTIONS),
    "path": (80, [HEAD.replace(b"/closed", b"/a/%2e%2e" * 1000) + b"\r\n"] * CONNECTIONS),
    "compressed heads": (80, [compressed_heads()]),
    "CONNECT": (3128, [b"CONNECT a.test:1 HTTP/1.1\r\n" + b"a:b\r\n" * 6000 + b"\r\n"] * CONNECTIONS),
    "DNS": (53, [len(LONG_QUERY).to_bytes(2) + LONG_QUERY] * CONNECTIONS),
}


@pytest.mark.parametrize(("port", "sent"), INPUTS.values(), ids=INPUTS)
def test_a_neighbours_requests_are_judged_before_the_last_of_it(daemon, world, port, sent):
    busy, neighbour, proxy = daemon.sandbox(), daemon.sandbox(), daemon.pids()["proxy"]
    assert busy.get("https://docs.forge.test/open").status == 200
    address = busy.resolve("docs.forge.test") if port in (80, 443) else "127.0.0.1"
    with contextlib.ExitStack() as stack:
        errands = stack.enter_context(neighbour.open("http://docs.forge.test"))
        socks = [stack.enter_context(busy.connect(address, port)) for _ in sent]
        eventually(lambda: len(list(Path(f"/proc/{proxy}/fd").iterdir())) > len(socks))
        with stopped(proxy):
            for sock, data in zip(socks, sent, strict=True):
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
            errands.sendall((HEAD.replace(b"closed", b"errand") + b"\r\n") * ERRANDS)
        assert [read_reply(errands).status for _ in range(ERRANDS)] == [403] * ERRANDS
        eventually(lambda: len(daemon.violations()) == CONNECTIONS + ERRANDS, 120)
    is_errand = [violation.get("path") == "/errand" for violation in daemon.violations()]
    assert is_errand[-CONNECTIONS // 4 :].count(True) == 0
    assert [request.target for request in world.forge.requests] == ["/open"]
