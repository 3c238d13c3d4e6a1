"""Sending one stream from inside a sandbox."""

import contextlib
import socket
import ssl
import time

from tests.fuzz.streams.generator import Stream
from tests.lab.sandbox import reset_on_close

_PAUSE = 0.001  # between writes, so that most are read apart


def send(box, context: ssl.SSLContext, address: str, stream: Stream) -> bytes:
    """Write it, close the sending side, and return all that comes back. Raises TimeoutError if that never ends."""
    with box.connect(address, stream.site.port) as sock:
        tls = None if stream.site.lane == "plain" else _Tls(sock, context, stream.site.host)
        received = []
        with contextlib.suppress(ConnectionError):
            for piece in tls.records(stream.pieces, close=not stream.resets) if tls else stream.pieces:
                sock.sendall(piece)
                time.sleep(_PAUSE)
        if stream.resets:
            reset_on_close(sock)
            return b""
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            while data := sock.recv(65536):
                received.append(data)
        return tls.opened(b"".join(received)) if tls else b"".join(received)


class _Tls:
    """Over memory buffers, since an SSLSocket cannot close one direction and go on reading the other."""

    def __init__(self, sock, context, host):
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                sock.sendall(self._outgoing.read())
                data = sock.recv(65536)
                assert data, "the handshake was broken off"
                self._incoming.write(data)

    def records(self, pieces, *, close):
        written = []
        for piece in pieces:
            self._tls.write(piece)
            written.append(self._outgoing.read())
        if close:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.unwrap()
        return [*written, self._outgoing.read()]

    def opened(self, data):
        self._incoming.write(data)
        plain = []
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while piece := self._tls.read(65536):
                plain.append(piece)
        return b"".join(plain)
