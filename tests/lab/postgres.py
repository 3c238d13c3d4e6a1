"""PostgreSQL's protocol by hand: a client's packets, and a server that can be made to misbehave."""

import contextlib
import socket
import ssl
import struct

from scramp import ScramMechanism

SSL_REQUEST, GSS_REQUEST = struct.pack("!iHH", 8, 1234, 5679), struct.pack("!iHH", 8, 1234, 5680)
SERVERS_KEY = struct.pack("!i", 77) + b"real"


def with_length(body):
    return struct.pack("!i", len(body) + 4) + body


def startup(*pairs, minor=0, **named):
    """A start-up packet. Names and values are text or bytes."""
    strings = [each for pair in [*named.items(), *pairs] for each in pair]
    body = b"".join((each if isinstance(each, bytes) else each.encode()) + b"\0" for each in strings)
    return with_length(struct.pack("!HH", 3, minor) + body + b"\0")


def cancel(key):
    return with_length(struct.pack("!HH", 1234, 5678) + key)


def message(kind, body=b""):
    return kind + with_length(body)


def authentication(step, data=b""):
    return message(b"R", struct.pack("!i", step) + data)


def read(sock, size):
    data = b""
    while len(data) < size:
        if not (piece := sock.recv(size - len(data))):
            raise EOFError
        data += piece
    return data


def read_packet(sock):
    return read(sock, int.from_bytes(read(sock, 4)) - 4)


def read_login(sock):
    """The messages up to ReadyForQuery or an error, by their types."""
    found = {}
    while not found.keys() & {b"Z", b"E"}:
        kind = read(sock, 1)
        assert kind not in found
        found[kind] = read_packet(sock)
    return found


class Server:
    """Logs a client in and then echoes. `fault` names what it does wrong, and `received` has all that it was sent."""

    def __init__(self, context, password):
        self.context, self.password = context, password
        self.fault, self.received, self.connections = None, [], 0

    def serve(self, sock: socket.socket):
        self.connections += 1
        with contextlib.suppress(EOFError, OSError, ssl.SSLError), sock:
            assert read(sock, 8) == SSL_REQUEST
            if self.fault in ("no TLS", "text before TLS"):
                sock.sendall(b"N" if self.fault == "no TLS" else b"S" + authentication(0) + message(b"Z", b"I"))
                self.received.append(read(sock, 5))
                return
            sock.sendall(b"S")
            with self.context.wrap_socket(sock, server_side=True) as secure:
                self.session(secure)

    def session(self, sock):
        self.received.append(packet := with_length(read_packet(sock)))
        if packet[4:8] == cancel(b"")[4:8]:
            return
        if packet[7]:
            sock.sendall(message(b"v", struct.pack("!HHi", 3, 0, 0)))
        others = {"cleartext": 3, "md5": 5, "trust": 0}
        if self.fault in others:
            sock.sendall(authentication(others[self.fault]))
        else:
            self._scram(sock)
        again = authentication(3) if self.fault == "asks again" else b""
        sock.sendall(again + message(b"K", SERVERS_KEY) + message(b"Z", b"I"))
        while data := sock.recv(65536):
            self.received.append(data)
            sock.sendall(data)

    def _scram(self, sock):
        mechanism = ScramMechanism()
        scram = mechanism.make_server(lambda _: mechanism.make_auth_info(self.password))
        if self.fault == "hangs up after offering binding":
            sock.sendall(authentication(10, b"SCRAM-SHA-256\0SCRAM-SHA-256-PLUS\0\0"))
            self._response(sock)
            raise EOFError
        sock.sendall(authentication(10, b"SCRAM-SHA-256\0\0"))
        scram.set_client_first(self._response(sock).partition(b"\0")[2][4:].decode())
        first = scram.get_server_first()
        sock.sendall(authentication(11, {"costly": first + "000", "cheap": first[:-1]}.get(self.fault, first).encode()))
        scram.set_client_final(self._response(sock).decode())
        proof = "v=" + "A" * 43 + "=" if self.fault == "wrong proof" else scram.get_server_final()
        sock.sendall((b"" if self.fault == "no proof" else authentication(12, proof.encode())) + authentication(0))

    def _response(self, sock):
        assert read(sock, 1) == b"p"
        self.received.append(body := read_packet(sock))
        return body
