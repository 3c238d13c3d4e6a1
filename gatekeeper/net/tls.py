"""One end of a TLS connection, over memory buffers. No I/O.

asyncio's transport cannot start from a ClientHello that has been read already, and closes both directions
when the peer closes one.
"""

import ssl
from contextlib import suppress

_RECORD_BYTES = 1 << 14
_HANDSHAKE, _ENCRYPTED = 22, 23  # types of record
RENEGOTIATED = "the server asked to renegotiate TLS, as one does that wants a client certificate"
_NO_CERTIFICATE = b"\x0b\0\0\x03\0\0\0"  # TLS 1.2's Certificate message, with an empty list


class Tls:
    """A TLS session: a client's if given a name to verify, else a server's."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        self.ended = False  # nothing more can be read
        self.failure: str | None = None
        self._may_be_renegotiated = False
        self.keeps_ticket = False  # it may, until `ticket` is called
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    @property
    def protocol(self) -> str | None:
        return self._session.selected_alpn_protocol()

    @property
    def session(self) -> ssl.SSLObject:
        """For binding an authentication to this connection."""
        return self._session

    def shake_hands(self, received: bytes) -> bool:
        """Advance the handshake. If that gives True, send `last_flight`; if not, or if it raises, send `output`."""
        self._incoming.write(received)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        self._may_be_renegotiated = not self._session.server_side and self._session.version() == "TLSv1.2"
        return True

    def output(self) -> bytes:
        return self._outgoing.read()

    def last_flight(self) -> bytes:
        """A session ticket is kept to leave with the reply, if the client has already sent more."""
        is_ticket = self._session.server_side and self._session.version() == "TLSv1.3"
        self.keeps_ticket = is_ticket and bool(self._incoming.pending)
        return b"" if self.keeps_ticket else self._outgoing.read()

    def ticket(self) -> bytes:
        """Give the session ticket that was kept, or nothing if it has left with a reply."""
        self.keeps_ticket = False
        return self._outgoing.read()

    def encrypt(self, data: bytes) -> bytes:
        """Give the records for some data. Raises ssl.SSLError."""
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, received: bytes) -> bytes:
        """What the whole records so far hold, up to an end or a failure."""
        incoming, read, pieces = self._incoming, self._session.read, []
        incoming.write(received)
        try:
            while incoming.pending:
                if not (piece := read(_RECORD_BYTES)):
                    self.ended = True
                    break
                pieces.append(piece)
        except ssl.SSLWantReadError:
            if self._may_be_renegotiated and self._outgoing.pending:  # the alert that declines it
                self.failure, self.ended = RENEGOTIATED, True
        except ssl.SSLZeroReturnError:
            self.ended = True
        except ssl.SSLError as error:
            self.failure, self.ended = describe_error(error), True
        return b"".join(pieces)

    def close_notify(self) -> bytes:
        """End the sending side. Reading can go on."""
        unread = self._incoming.read()  # `unwrap` would take application data for an error
        with suppress(ssl.SSLError):
            self._session.unwrap()
        self._incoming.write(unread)
        return self._outgoing.read()


def declines_certificate(flight: bytes) -> bool:
    """Whether these records of a client's handshake answer a request for its certificate.

    The ssl module does not say that the server asked. But a client then sends a Certificate message, if an empty
    one: in TLS 1.2 in the clear, and in TLS 1.3 as a second encrypted record beside its Finished.
    """
    offset = encrypted = 0
    while offset < len(flight):
        kind, start = flight[offset], offset + 5
        offset = start + int.from_bytes(flight[start - 2 : start])
        if kind == _HANDSHAKE and flight.startswith(_NO_CERTIFICATE, start):
            return True
        encrypted += kind == _ENCRYPTED
    return encrypted > 1


def describe_error(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate was not accepted: {error.verify_message}"
    return f"TLS failed: {(getattr(error, 'reason', None) or 'unknown error').lower().replace('_', ' ')}"
