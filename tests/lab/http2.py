"""A blocking HTTP/2 client that will send whatever it is told to, and a server to match."""

import http.client
from collections import defaultdict
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.lab.sandbox import Reply


@dataclass
class Received:
    interim: list[int] = field(default_factory=list)
    headers: list = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    trailers: dict = field(default_factory=dict)
    ended: bool = False
    reset: int | None = None


class Http2Client:
    def __init__(self, sock, authority, scheme="https"):
        lax = dict.fromkeys(["validate_outbound_headers", "normalize_outbound_headers"], False)
        self.protocol = H2Connection(H2Configuration(header_encoding="latin-1", **lax))
        self.streams = defaultdict(Received)
        self.closed = False
        self.acknowledging = True  # False makes it a reader that has stalled
        self.sock, self._authority, self._scheme = sock, authority, scheme
        self.protocol.initiate_connection()
        self.flush()

    @classmethod
    def to(cls, box, host, port=443):
        sock = box.tls(host, port, context=box.tls_context(["h2"]))
        assert sock.selected_alpn_protocol() == "h2"
        return cls(sock, host if port == 443 else f"{host}:{port}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def flush(self):
        self.sock.sendall(self.protocol.data_to_send())

    def start(self, method, path, headers=(), *, end=True, **pseudo) -> int:
        number = self.protocol.get_next_available_stream_id()
        pseudo = {"method": method, "scheme": self._scheme, "authority": self._authority, "path": path} | pseudo
        self.protocol.send_headers(number, [*((f":{k}", v) for k, v in pseudo.items()), *headers], end_stream=end)
        self.flush()
        return number

    def send(self, number, data, *, end=True):
        view = memoryview(data)
        while view:
            self.until(lambda: self.protocol.local_flow_control_window(number) > 0)
            size = min(self.protocol.local_flow_control_window(number), self.protocol.max_outbound_frame_size)
            self.protocol.send_data(number, bytes(view[:size]))
            view = view[size:]
            self.flush()
        if end:
            self.protocol.end_stream(number)
            self.flush()

    def until(self, condition):
        while not condition():
            assert not self.closed, "the connection was closed"
            self.receive()

    def finish(self, number) -> Received:
        stream = self.streams[number]
        self.until(lambda: stream.ended or stream.reset is not None)
        return stream

    def request(self, method, path, headers=(), body=None, **pseudo) -> Reply:
        number = self.start(method, path, headers, end=body is None, **pseudo)
        if body is not None:
            self.send(number, body)
        stream = self.finish(number)
        assert stream.ended, f"reset with {stream.reset}"
        message = http.client.HTTPMessage()
        for name, value in stream.headers[1:]:
            message[name] = value
        return Reply(int(stream.headers[0][1]), message, bytes(stream.body))

    def receive(self):
        data = self.sock.recv(1 << 16)
        self.closed = not data
        for event in self.protocol.receive_data(data):
            match event:
                case events.InformationalResponseReceived():
                    self.streams[event.stream_id].interim.append(int(event.headers[0][1]))
                case events.ResponseReceived():
                    self.streams[event.stream_id].headers = event.headers
                case events.DataReceived():
                    self.streams[event.stream_id].body += event.data
                    if self.acknowledging:
                        self.protocol.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case events.TrailersReceived():
                    self.streams[event.stream_id].trailers = dict(event.headers)
                case events.StreamEnded():
                    self.streams[event.stream_id].ended = True
                case events.StreamReset():
                    self.streams[event.stream_id].reset = event.error_code
                case events.ConnectionTerminated():
                    self.closed = True
        if not self.closed:
            self.flush()


def serve_http2(sock, respond):
    """Call `respond(protocol, stream number, body)` for each whole request, until the client closes."""
    protocol, bodies = H2Connection(H2Configuration(client_side=False)), defaultdict(bytearray)
    protocol.initiate_connection()
    while data := sock.recv(1 << 16):
        for event in protocol.receive_data(data):
            match event:
                case events.DataReceived():
                    bodies[event.stream_id] += event.data
                    protocol.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case events.StreamEnded():
                    respond(protocol, event.stream_id, bytes(bodies.pop(event.stream_id, b"")))
        sock.sendall(protocol.data_to_send())
