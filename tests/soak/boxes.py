"""Sandboxes of each sort: made by `gatekeeper run`, attached as a container is, or behind a gateway as a pod is."""

import contextlib
import functools
import socket
import ssl
import threading

from dnslib import DNSRecord
from msgspec.structs import replace

from gatekeeper import client
from gatekeeper.attach.gateway import pins
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.gateway import Gateway
from gatekeeper.ipc.messages.launch import Attached, Claims, Detach, Prepare, Provisions
from gatekeeper.ipc.wire import Done
from gatekeeper.sandbox.foreign import attachment
from tests.lab.pods import CLUSTER_DNS, Pod
from tests.lab.processes import waiting_in_namespace
from tests.lab.sandbox import PATIENCE, Namespace

_QUERY_SECONDS = 1  # then it asks again, as a resolver does
_READABLE = """
    env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
    find /etc/ssl /run /tmp "$HOME" -type f ! -name .out -exec cat {} +
"""


class Box(Namespace):
    resolver = "127.0.0.1"

    def __init__(self, name, pid, trust_bundle):
        self.name, self.pid, self.trust_bundle = name, pid, trust_bundle
        self.is_marked = None  # False once it may be
        self.marking = threading.Lock()

    def tls_context(self, protocols=()):
        return _context(self.trust_bundle, tuple(protocols))

    def query(self, name, kind="A", server=None) -> DNSRecord:
        with self.socket(kind=socket.SOCK_DGRAM) as sock:
            sock.settimeout(_QUERY_SECONDS)
            sock.connect((server or self.resolver, 53))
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


@contextlib.contextmanager
def behind_gateway(command, name, evidence):
    socket_path, claims = command.state / "control.sock", Claims(name, {})
    with waiting_in_namespace() as process, contextlib.closing(Pod(command.folder, "ptp", of_process=process.pid)):
        with Client(socket_path) as daemon:
            provisions = daemon.call(Prepare(claims), Provisions)
            pins.pin(path := command.state / "gateways" / name)
            request = attachment(claims, pid=process.pid, authority=provisions.authority)
            sandbox = daemon.call(replace(request, gateway=Gateway(str(path), inbound=(8080,))), Attached).sandbox
        evidence.received.append(str(provisions.placeholders).encode())
        box = Box(name, process.pid, _shared(provisions.trust_bundle.read_all()))
        box.resolver = CLUSTER_DNS
        yield box
        with Client(socket_path) as daemon:
            daemon.call(Detach(sandbox), Done)


@functools.cache
def _shared(bundle: bytes) -> str:
    return bundle.decode()


@functools.cache
def _context(bundle, protocols):
    context = ssl.create_default_context(cadata=bundle)
    if protocols:
        context.set_alpn_protocols(protocols)
    return context
