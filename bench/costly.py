"""The programs that `bench.neighbours` runs in sandboxes and as its server. They need only the standard library.

costly.py serve PEM             streams events that hold the time at which they were sent
costly.py listen                prints when each event was sent, and how late it is
costly.py KIND SECONDS          sends one kind of costly input, and prints when, and what was answered
"""

import gzip
import http.client
import json
import socket
import ssl
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

NAME = "bench.test"
EVENTS_PORT = 8443
_EVENT_SECONDS = 0.005
_JSON = {"Content-Type": "application/json"}

Volley = Callable[[], object]


def serve(pem: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with socket.create_server(("127.0.0.1", EVENTS_PORT)) as listener:
        while True:
            with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.recv(65536)
                sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
                while True:
                    sock.sendall(b"data: %f\n\n" % time.monotonic())
                    time.sleep(_EVENT_SECONDS)


def listen() -> None:
    connection = http.client.HTTPSConnection(NAME)
    connection.request("GET", "/events")
    for line in connection.getresponse():
        if line.strip():
            print(sent := float(line.split()[1]), time.monotonic() - sent, flush=True)


def _request(path: str, body: bytes | None, headers: dict[str, str] = _JSON) -> Volley:
    context = ssl.create_default_context()

    def send() -> int:
        connection = http.client.HTTPSConnection(NAME, context=context, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            response.read()
        connection.close()
        return response.status

    return send


def _json(path: str, value: object) -> Volley:
    return _request(path, json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def _prompt(blocks: list[object]) -> Volley:
    return _json("/v1/messages", {"model": "small", "messages": [{"role": "user", "content": blocks}]})


def _push() -> Volley:
    lines = [b"%b %b refs/heads/b%d" % (b"0" * 40, b"1" * 40, n) for n in range(8000)]
    body = b"".join(b"%04x%b" % (len(line) + 4, line) for line in lines) + b"0000"
    return _request("/a.git/git-receive-pack", body, {"Content-Type": "application/x-git-receive-pack-request"})


def _resets() -> Volley:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["h2"])

    def frame(kind: int, flags: int, stream: int, data: bytes) -> bytes:
        return len(data).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + data

    head = b"\x82\x87\x04\x06/small\x01%c%b" % (len(NAME), NAME.encode())
    pairs = b"".join(frame(1, 5, n, head) + frame(3, 0, n, struct.pack(">I", 8)) for n in range(1, 1100, 2))

    def send() -> str:
        with context.wrap_socket(socket.create_connection((NAME, 443), 60), server_hostname=NAME) as sock:
            sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + pairs)
            while sock.recv(65536):
                pass
            return "closed"

    return send


def _handshakes() -> Volley:
    """The same hello on many connections, which costs the client next to nothing."""
    outgoing, address = ssl.MemoryBIO(), socket.gethostbyname(NAME)
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=NAME).do_handshake()
    hello = outgoing.read()

    def send() -> str:
        socks = [socket.create_connection((address, 443), 60) for _ in range(100)]
        for sock in socks:
            sock.sendall(hello)
        for sock in socks:
            with sock:
                sock.recv(65536)
        return "100 answered"

    return send


def _queries() -> Volley:
    with open("/etc/resolv.conf") as file:  # noqa: PTH123
        server = next(line.split()[1] for line in file if line.startswith("nameserver"))

    def send() -> str:
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            for _ in range(1000):
                name = b"\x14%020d\x05other\x04test\0" % time.monotonic_ns()
                sock.sendto(b"\0\1\1\0\0\1" + bytes(6) + name + b"\0\1\0\1", (server, 53))
        return "1,000 sent"

    return send


def _kinds() -> dict[str, tuple[str, Callable[[], Volley]]]:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 4_000_000}}
    values = {"ok": True, "list": [{"a": ["x" * 45]}] * 66_000}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read", "arguments": values}}
    form = b"a=" + b"%41bcde" * 490_000, {"Content-Type": "application/x-www-form-urlencoded"}
    packed = gzip.compress(b'{"model":"small","system":"%b"}' % (b"a" * 32_000_000), 1)
    keys = {"ok": True} | {f"k{n}": 0 for n in range(199_000)}
    return {
        "none": ("Nothing", lambda: partial(time.sleep, 0.1)),
        "json": ("JSON of 3.7 MB and 200,000 values", partial(_json, "/read/json", values)),
        "nul": ("The same with a NUL", partial(_json, "/read/json", values | {"b": "\0"})),
        "keys": ("JSON with 199,000 keys in one object", partial(_json, "/read/json", keys)),
        "mcp": ("An MCP call of 200,000 values", partial(_json, "/read/mcp", call)),
        "graphql": ("GraphQL of 19,000 tokens", partial(_json, "/read/graphql", {"query": "{" + "a " * 19_000 + "}"})),
        "form": ("A form with 490,000 escapes", partial(_request, "/read/form", *form)),
        "git": ("A push of 8,000 refs", _push),
        "cel": (
            "CEL that loops for a third of a second",
            partial(_json, "/read/cel", {"x": ["ab"] * 500, "y": "a" * 100_000}),
        ),
        "images": ("A prompt of 32 MB, in images", partial(_prompt, [image] * 8)),
        "gzip": (
            "A prompt that unpacks to 32 MB",
            partial(_request, "/v1/messages", packed, {"Content-Encoding": "gzip"}),
        ),
        "index": ("An npm index of 3,000 versions", partial(_request, "/npm/main/large", None, {})),
        "resets": ("HTTP/2 rapid resets", _resets),
        "tls": ("TLS handshakes, 400 at once", _handshakes),
        "dns": ("DNS queries for refused names", _queries),
    }


def flood(kind: str, seconds: float) -> None:
    """Four threads send it again and again. What is still under way at the end is given up."""
    title, make = _kinds()[kind]
    volley, outcomes = make(), Counter[str]()

    def repeat() -> None:
        while True:
            try:
                outcomes[str(volley())] += 1
            except OSError as error:
                outcomes[type(error).__name__] += 1

    if kind == "graphql":
        _json("/read/graphql", {"query": "{a}"})()  # the daemon imports its parser once
    began = time.monotonic()
    for _ in range(4):
        threading.Thread(target=repeat, daemon=True).start()
    time.sleep(seconds)
    print(json.dumps([title, began, time.monotonic(), dict(outcomes)]))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    elif sys.argv[1] == "listen":
        listen()
    else:
        flood(sys.argv[1], float(sys.argv[2]))
