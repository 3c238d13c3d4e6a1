"""How servers are verified."""

import ssl


class Roots:
    """The TLS contexts for servers. Each is built on first use, since parsing the system's roots is slow."""

    def __init__(self, pem: str) -> None:
        self._pem = pem
        self._contexts: dict[bool, ssl.SSLContext] = {}
        self._others: dict[str, ssl.SSLContext] = {}

    def context(self, *, http2: bool) -> ssl.SSLContext:
        if http2 not in self._contexts:
            context = self.new_context()
            context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            self._contexts[http2] = context
        return self._contexts[http2]

    def context_for(self, protocol: str) -> ssl.SSLContext:
        """The context for a protocol other than HTTP, by its name in ALPN."""
        if protocol not in self._others:
            self._others[protocol] = self.new_context()
            self._others[protocol].set_alpn_protocols([protocol])
        return self._others[protocol]

    def new_context(self) -> ssl.SSLContext:
        """A context of the caller's own, which names no protocol."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self._pem:
            context.load_verify_locations(cadata=self._pem)
        return context
