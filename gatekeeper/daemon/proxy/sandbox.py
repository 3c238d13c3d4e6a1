"""One sandbox in the proxy: its listeners and everything that arrived on them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Acceptor, Tasks
from gatekeeper.daemon.proxy.brokering import BrokerClient
from gatekeeper.daemon.proxy.connection import Connection
from gatekeeper.daemon.proxy.explicit import ExplicitProxy
from gatekeeper.daemon.proxy.internal import InternalPages
from gatekeeper.daemon.proxy.leaves import LeafCache
from gatekeeper.daemon.proxy.packages.check import PackageCheck
from gatekeeper.daemon.proxy.pool import AddressPool
from gatekeeper.daemon.proxy.postgres import PostgresBroker
from gatekeeper.daemon.proxy.rejections import InboundLog, RejectionLog
from gatekeeper.daemon.proxy.resolver import Resolver
from gatekeeper.daemon.proxy.unused import UnusedConnections
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.launch import Visit
from gatekeeper.ipc.messages.supervisor import Listeners
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.files import Descriptor
from gatekeeper.net.liveness import reset_on_close
from gatekeeper.net.roots import Roots
from gatekeeper.net.splice import splice
from gatekeeper.pipeline.crossing import ABANDONED
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.names import LOCALHOST
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_LAST_BATCHES = 32  # of connections that were still to be accepted when their sandbox ended

type Service = Callable[[socket.socket], Awaitable[None]]


class ProxiedSandbox:
    """One sandbox's listeners, and the tasks that serve what arrives on them."""

    def __init__(
        self,
        listeners: Listeners,
        policy: SandboxPolicy,
        recorder: Recorder,
        control: Peer,
        broker: Peer,
        roots: Roots,
        leaves: LeafCache,
    ) -> None:
        self.policy = policy
        self._recorder = recorder
        self._control = control
        self._leaves = leaves
        self._pool = AddressPool(policy, control)
        self.pipeline = pipeline = Pipeline(policy, recorder, control, roots)
        pipeline.internal_pages = InternalPages(policy, pipeline.limited_calls, pipeline.approvals)
        pipeline.packages = PackageCheck(pipeline)
        pipeline.broker = self._broker = BrokerClient(broker, policy.sandbox.id, pipeline.quotas)
        pipeline.postgres_broker = PostgresBroker(broker, pipeline.quotas)
        self._connections = Tasks()
        self._closer = ThreadPoolExecutor(1)  # it starts with the first visit
        self._unused = UnusedConnections()
        self._resolver = Resolver(
            listeners.dns_udp.into_socket(), policy, recorder, self._pool, control, pipeline.quotas
        )
        self._rejections = RejectionLog(listeners.rejections.into_socket(), policy, recorder, self._pool)
        self._inbound = InboundLog(listeners.inbound.into_socket(), recorder) if listeners.inbound else None
        services: list[tuple[Descriptor | None, Service]] = [
            (listeners.tcp, self._serve_transparent),
            (listeners.dns_tcp, self._resolver.serve_tcp),
            (listeners.proxy, ExplicitProxy(pipeline, self._pool, self._serve_connection).serve),
            *((listener, self._serve_local) for listener in listeners.local),
        ]
        self._acceptors = [
            Acceptor(listener.into_socket(), partial(self._accepted, service))
            for listener, service in services
            if listener
        ]

    def visit(self, visit: Visit) -> None:
        """The launcher can make the last `close` of these sockets wait, with SO_LINGER. So a thread does that one."""
        copies, visitor = [visit.visitor.copy(), visit.server.copy()], visit.visitor.into_socket()

        def let_go(_: object = None) -> None:
            visitor.close()
            visit.server.close()
            for copy in copies:
                self._closer.submit(copy.close)

        if task := self._accepted(partial(self._serve_visitor, visit.server, visit.port), visitor):
            task.add_done_callback(let_go)
        else:
            let_go()

    def review(self) -> None:
        self._resolver.forget()
        self.pipeline.active.review()
        if self.policy.is_cut:
            self._connections.cancel()

    async def marked(self, added: Sequence[str]) -> None:
        self._resolver.forget()
        await self.pipeline.marked(added)

    async def close(self, drain: float) -> None:
        """Deal with what the sandbox sent last, then let go of everything."""
        for acceptor in self._acceptors:
            for _ in range(_LAST_BATCHES):
                acceptor.accept_waiting()
            acceptor.close()
        self._rejections.close()
        if self._inbound is not None:
            self._inbound.close()
        resolving = asyncio.create_task(self.pipeline.quotas.cpu.run(self._resolver.close()))
        if drain and self._connections:
            await self._connections.wait(limits.DRAIN_SECONDS)  # for those whose request is yet to come
            await self.pipeline.active.drain(drain)
        self.pipeline.quotas.end()
        await self._connections.stop(limits.DRAIN_SECONDS)
        await resolving
        await self._broker.close()
        await self.pipeline.close()
        with suppress(GatekeeperError):
            await self._control.call(Done(), Done)  # control has now had every notice

    def _accepted(self, service: Service, sock: socket.socket) -> asyncio.Task[Any] | None:
        if len(self._connections) < (most := self.policy.compiled.config.limits.connections):
            return self._connections.start(self.pipeline.quotas.cpu.run(self._serve(service, sock)))
        address, port = sock.getsockname()
        reason = f"the sandbox already has {most} connections open"
        host = self._pool.known_name(address) or address
        verdict = self.policy.for_host(host, port).barred
        if verdict is None or verdict.severity != "critical":
            verdict = refusal(reason, "Open fewer at once, or raise `limits.connections`.")
        self._recorder.refused(Attempt("tcp", host, port), verdict)
        reset_on_close(sock)
        sock.close()
        return None

    @staticmethod
    async def _serve(service: Service, sock: socket.socket) -> None:
        with sock:
            await service(sock)

    async def _serve_connection(self, sock: socket.socket, host: str, port: int, first: bytes = b"") -> None:
        crossing = self.pipeline.crossing_for(sock, "tcp", host, port)
        crossing.first = first
        await Connection(crossing, self.pipeline, self._leaves, self._unused).serve()

    async def _serve_local(self, sock: socket.socket) -> None:
        await self._serve_connection(sock, LOCALHOST, sock.getsockname()[1])

    async def _serve_transparent(self, sock: socket.socket) -> None:
        address, port = sock.getsockname()  # a transparent socket keeps the address that the client aimed at
        if (host := self._pool.known_name(address)) is None:
            crossing = self.pipeline.crossing_for(sock, "tcp", address, port)
            crossing.record_if_abandoned(refusal(f"{ABANDONED}, before the name behind {address} was found"))
            async with self.pipeline.finishing(crossing):
                if address.startswith("127.") or (host := await self._pool.host_at(address)) is None:
                    raise Refused(refusal(f"{address} stands for no name that this sandbox has looked up"))
        if host is not None:
            await self._serve_connection(sock, host, port)

    async def _serve_visitor(self, server: Descriptor, port: int, visitor: socket.socket) -> None:
        """Relay a connection to a port that the launcher published. No rule applies to it."""
        crossing = self.pipeline.crossing_for(visitor, "publish", LOCALHOST, port)
        crossing.can_answer = False
        async with self.pipeline.finishing(crossing):
            if self.policy.is_cut:
                raise Refused(refusal("the sandbox has been cut off from the network", severity="low"))
            crossing.server = server.into_socket()
            await self._recorder.allowed(
                crossing, Verdict("allow", "published by the launcher", (f"--publish {port}",))
            )
            await splice(crossing.server, visitor, b"", crossing, limits.IDLE_SECONDS, self.pipeline.quotas)
