"""Both ends of a model's event streams: `serve SOCKET`, and `read URL STREAMS`, which prints what it measured.

The reader runs in a sandbox, under the system's Python, so this file imports nothing of the project's.
"""

import json
import re
import select
import socket
import ssl
import statistics
import sys
import time
from urllib.parse import urlsplit

PATH = "/v1/chat/completions"
PER_SECOND = 50
EVENTS = 300  # in each stream

_TICKS = 20  # in the time between one stream's events. The streams are spread over them.
_PROMPT = json.dumps({"model": "gpt-4o", "stream": True, "messages": [{"role": "user", "content": "Go on."}]}).encode()
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
_START = b'data: {"id":"chatcmpl-0123456789abcdefghijklmnopqrs","object":"chat.completion.chunk","model":"gpt-4o",'
_EVENT = _START + b'"choices":[{"index":0,"delta":{"content":" at=%d."},"finish_reason":null}],"usage":null}\n\n'
_LAST = _START + b'"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":%d}}\n\ndata: [DONE]\n\n' % EVENTS
_STAMP = re.compile(rb" at=(\d+)\.")
_CHUNK_EDGE = re.compile(rb"\r\n[0-9a-f]+\r\n")


def serve(path: str) -> None:
    """Answer each request with events that say when they were sent."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1024)
    groups: list[dict[socket.socket, int]] = [{} for _ in range(_TICKS)]  # how many events each has had
    tick, due = 0, 0.0
    while True:
        is_idle = not any(groups)
        if select.select([listener], [], [], None if is_idle else max(0, due - time.monotonic()))[0]:
            client = listener.accept()[0]
            client.recv(1 << 16)
            client.sendall(_HEAD)
            min(groups, key=len)[client] = 0
            due = time.monotonic() if is_idle else due
            continue
        tick, due = tick + 1, due + 1 / PER_SECOND / _TICKS
        group = groups[tick % _TICKS]
        for client, sent in list(group.items()):
            client.sendall(_EVENT % time.monotonic_ns() if sent < EVENTS else _LAST)
            group[client] += 1
            if sent == EVENTS:
                del group[client]
                client.close()


def read(url: str, count: int) -> None:
    """Print the number of events and their median delay in milliseconds."""
    place, context = urlsplit(url), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    head = f"POST {PATH} HTTP/1.1\r\nHost: {place.netloc}\r\nContent-Type: application/json\r\n"
    streams, poll, delays = {}, select.epoll(), list[int]()
    unfinished: dict[int, bytes] = {}
    for _ in range(count):
        plain = socket.create_connection((place.hostname or "", place.port or 443))
        number = plain.fileno()
        streams[number] = context.wrap_socket(plain, server_hostname=place.hostname)
    for number, stream in streams.items():
        stream.sendall(f"{head}Content-Length: {len(_PROMPT)}\r\n\r\n".encode() + _PROMPT)
        stream.setblocking(False)
        poll.register(number, select.EPOLLIN)
    while streams:
        for number, _ in poll.poll(30) or sys.exit("a stream stopped"):
            try:
                data = streams[number].recv(1 << 14) or sys.exit("a stream was cut short")
            except ssl.SSLWantReadError:
                continue
            now = time.monotonic_ns()
            whole, _, unfinished[number] = (unfinished.get(number, b"") + data).rpartition(b"\n\n")
            delays += [now - int(stamp) for stamp in _STAMP.findall(_CHUNK_EDGE.sub(b"", whole))]
            if unfinished[number].endswith(b"\n0\r\n\r\n"):
                streams.pop(number).close()
    print(len(delays), statistics.median(delays) / 1e6)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        read(sys.argv[2], int(sys.argv[3]))
