"""`--publish`: showing a sandbox's server on the host's loopback.

A child enters the sandbox's network namespace. For each visitor it connects to the server and gives
both sockets to the daemon, which records the visit and moves the bytes.
"""

import os
import select
import signal
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.launch import Visit
from gatekeeper.ipc.wire import Done
from gatekeeper.linux import namespaces, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.sandbox_schema import published_ports


def port_map(settings: Iterable[str]) -> dict[int, int]:
    """From a port on the host to one in the sandbox, given the values of `--publish`."""
    found: dict[int, int] = {}
    for outer, inner in (pair for setting in settings for pair in published_ports(setting)):
        if found.setdefault(outer, inner) != inner:
            raise UsageError(f"--publish: port {outer} of the host is given twice")
    return found


@contextmanager
def published(ports: Mapping[int, int], namespace: Descriptor, sandbox: str, daemon: Path) -> Iterator[None]:
    """Publish ports while the context lasts. `ports` maps a port on the host to one in the sandbox."""
    if not ports:
        yield
        return
    with listening(ports) as listeners:
        parent = Descriptor(syscalls.pidfd_open(os.getpid()))
        child = start_publisher(listeners, namespace, sandbox, daemon, parent)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@contextmanager
def listening(ports: Mapping[int, int]) -> Iterator[dict[socket.socket, int]]:
    """A listener on the host for each port in the sandbox."""
    with ExitStack() as stack:
        yield {stack.enter_context(_listen(outer)): inner for outer, inner in ports.items()}


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise GatekeeperError(
            f"--publish: cannot listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}"
        ) from None


def start_publisher(
    listeners: dict[socket.socket, int], namespace: Descriptor, sandbox: str, daemon: Path, until: Descriptor
) -> int:
    """Fork the child, which lasts as long as the process of the pidfd `until`. Gives its pid."""
    if child := os.fork():
        return child
    try:
        namespaces.enter_network(namespace.fileno())
        by_number = {listener.fileno(): listener for listener in listeners}
        syscalls.detach_helper(b"gk-publish", [until.fileno(), *by_number])
        poll = select.poll()
        for number in (until.fileno(), *by_number):
            poll.register(number, select.POLLIN)
        while until.fileno() not in (ready := dict(poll.poll())):
            for listener in map(by_number.__getitem__, ready):
                with suppress(OSError, GatekeeperError), listener.accept()[0] as visitor:
                    _hand_over(visitor, listeners[listener], sandbox, daemon)
    finally:
        os._exit(0)


def _hand_over(visitor: socket.socket, port: int, sandbox: str, daemon: Path) -> None:
    try:
        server = socket.create_connection(("127.0.0.1", port), limits.CONNECT_SECONDS)
    except ConnectionRefusedError:
        server = socket.create_connection(("::1", port), limits.CONNECT_SECONDS)  # where Node puts "localhost"
    with server, Client(daemon) as client:
        for sock in (visitor, server):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.call(Visit(sandbox, port, Descriptor(visitor.detach()), Descriptor(server.detach())), Done)
