"""Sandboxes of both sorts: made by `gatekeeper run`, or attached as a container is."""

import contextlib
import functools
import socket
import ssl

from dnslib import DNSRecord

from gatekeeper import client
from tests.lab.processes import waiting_in_namespace
from tests.lab.sandbox import PATIENCE, Namespace

_QUERY_SECONDS = 1  # then it asks again, as a resolver does
_READABLE = """
    env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
    find /etc/ssl /run /tmp "$HOME" -type f ! -name .out -exec cat {} +
"""


class Box(Namespace):
    def __init__(self, name, pid, trust_bundle):
        self.name, self.pid, self.trust_bundle = name, pid, trust_bundle

    def tls_context(self, protocols=()):
        return _context(self.trust_bundle, tuple(protocols))

    def query(self, name, kind="A", server="127.0.0.1") -> DNSRecord:
        with self.socket(kind=socket.SOCK_DGRAM) as sock:
            sock.settimeout(_QUERY_SECONDS)
            sock.connect((server, 53))
            for _ in range(PATIENCE // _QUERY_SECONDS):
                sock.send(DNSRecord.question(name, kind).pack())
                with contextlib.suppress(TimeoutError):
                    return DNSRecord.parse(sock.recv(4096))
        raise TimeoutError

    def connect(self, host, port):
        if (address := self.resolve(host)) is None:
            raise ConnectionError(f"{host} does not resolve")
        return super().connect(address, port)


@contextlib.contextmanager
def launched(command, name, evidence):
    """As it ends, all that it can read of its environment, processes and files goes into the evidence."""
    sandbox = command.sandbox("--principal", name)
    yield Box(name, sandbox.pid, sandbox.trust_bundle)
    readable = sandbox.sh(_READABLE).stdout
    assert "FORGE_TOKEN=gk-placeholder" in readable
    evidence.received.append(readable.encode())
    assert sandbox.end() == 0


@contextlib.contextmanager
def attached(command, name, evidence):
    with (
        waiting_in_namespace() as process,
        client.attach(pid=process.pid, principal=name, state_dir=command.state) as sandbox,
    ):
        evidence.received.append(str(sandbox.env).encode())
        yield Box(name, process.pid, _shared(sandbox.trust_bundle))


@functools.cache
def _shared(bundle: bytes) -> str:
    return bundle.decode()


@functools.cache
def _context(bundle, protocols):
    context = ssl.create_default_context(cadata=bundle)
    if protocols:
        context.set_alpn_protocols(protocols)
    return context
