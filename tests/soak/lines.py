"""A client's connection to a server, over either version of HTTP."""

import http.client

from h2.exceptions import H2Error

from tests.lab.http2 import Http2Client
from tests.lab.sandbox import Reply

BROKEN = (OSError, http.client.HTTPException, H2Error)


class Line:
    """`protocol` is `plain`, `http/1.1` or `h2`. Whatever it is sent, even in part, is added to `received`."""

    def __init__(self, box, host, protocol, received):
        self.box, self._host = box, host
        self._sock = (
            box.connect(host, 80) if protocol == "plain" else box.tls(host, context=box.tls_context([protocol]))
        )
        self._received = received
        try:
            assert protocol == "plain" or self._sock.selected_alpn_protocol() == protocol
            self._http2 = Http2Client(self._sock, host) if protocol == "h2" else None
        except OSError:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._sock.close()

    def request(self, path, body=None) -> Reply:
        """Raises one of BROKEN."""
        method = "GET" if body is None else "POST"
        return self._over_http2(method, path, body) if self._http2 else self._over_http1(method, path, body or b"")

    def _over_http1(self, method, path, body) -> Reply:
        length = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
        self._sock.sendall(f"{method} {path} HTTP/1.1\r\nHost: {self._host}\r\n{length}\r\n".encode() + body)
        with http.client.HTTPResponse(self._sock) as response:
            response.begin()
            self._received.append(str(response.headers).encode())
            try:
                self._received.append(content := response.read())
            except http.client.IncompleteRead as error:
                self._received.append(error.partial)
                raise
            return Reply(response.status, response.headers, content)

    def _over_http2(self, method, path, body) -> Reply:
        try:
            return self._http2.request(method, path, [("content-type", "application/json")] if body else (), body=body)
        except AssertionError as error:  # how the lab's client reports a reset or a close
            raise ConnectionError(str(error)) from None
        finally:
            while self._http2.streams:
                self._received.append(repr(self._http2.streams.popitem()).encode())
