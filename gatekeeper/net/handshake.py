"""What a credential changes in the TLS handshake with its server."""

import ssl
from collections.abc import Callable

from gatekeeper.net.roots import Roots


class Handshake:
    """Connections are shared only among requests that have the same instance.

    `ca` takes the place of the usual roots, and `server_name` that of the host. `present` loads a client certificate.
    """

    def __init__(
        self, ca: str | None, server_name: str | None, present: Callable[[ssl.SSLContext], object] | None
    ) -> None:
        self.server_name = server_name
        self.has_certificate = present is not None
        self._own_roots = None if ca is None else Roots(ca)
        self._present = present
        self._contexts: dict[bool, tuple[Roots, ssl.SSLContext]] = {}

    def context(self, usual: Roots, *, http2: bool) -> ssl.SSLContext:
        roots = self._own_roots or usual
        if http2 not in self._contexts or self._contexts[http2][0] is not roots:  # a reload replaces the usual ones
            context = roots.new_context()
            context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            if self._present is not None:
                self._present(context)
            self._contexts[http2] = roots, context
        return self._contexts[http2][1]
