"""The broker process: its start-up, and the messages that it takes."""

import os
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, GatekeeperError
from gatekeeper.core.tasks import Tasks
from gatekeeper.credentials.issued import IssuedTokens
from gatekeeper.credentials.keyring import Keyring
from gatekeeper.credentials.redaction import redacted
from gatekeeper.credentials.types.refresh_tokens import exchanges
from gatekeeper.daemon.broker.authentication import authentication_for
from gatekeeper.daemon.broker.postgres import PostgresSessions
from gatekeeper.daemon.broker.services import ServiceClient
from gatekeeper.daemon.worker import Worker, run_worker
from gatekeeper.http.exchange import Origin
from gatekeeper.http.http1.server import Http1Server
from gatekeeper.http.http2.server import Http2Server
from gatekeeper.ipc.channel import Handlers, Peer
from gatekeeper.ipc.messages.launch import Redacted, RedactFor
from gatekeeper.ipc.messages.supervisor import AddSandbox, Finish, Setup
from gatekeeper.ipc.messages.traffic import ApprovalsChanged, IssueLeaf, Leaf, OpenLane, OpenPostgres
from gatekeeper.ipc.wire import Done
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import Descriptor
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.pki.certificates import Authority
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_authority = lru_cache(maxsize=8)(Authority)


class BrokeredSandbox:
    """One sandbox in the broker: its pipeline, and the lanes on which the proxy hands requests over."""

    def __init__(self, pipeline: Pipeline, control: Peer, authority: Authority, postgres: PostgresSessions) -> None:
        self.pipeline = pipeline
        self.policy = pipeline.policy
        self.authority = authority
        self._control = control
        self._postgres = postgres
        self._lanes = Tasks()

    def open_lane(self, sock: socket.socket, origin: Origin, *, http2: bool) -> None:
        self._start(sock, partial(self._serve, sock, origin, http2=http2))

    def open_postgres(self, sock: socket.socket, host: str, port: int) -> None:
        self._start(sock, partial(self._postgres.serve, sock, host, port))

    def _start(self, sock: socket.socket, serve: Callable[[], Coroutine[None, None, None]]) -> None:
        if sock.family != socket.AF_UNIX or sock.type != socket.SOCK_STREAM:
            sock.close()
            raise GatekeeperError("a lane must be a Unix stream socket")
        if len(self._lanes) >= 2 * max(limits.CONNECTIONS, self.policy.compiled.config.limits.connections):
            sock.close()
            raise GatekeeperError("the sandbox has too many brokered requests in progress")
        self._lanes.start(self.pipeline.quotas.cpu.run(serve()))

    def review(self) -> None:
        self.pipeline.active.review()

    async def marked(self, added: Sequence[str]) -> None:
        await self.pipeline.marked(added)

    async def close(self, drain: float) -> None:
        self.pipeline.quotas.end()
        await self._lanes.stop()
        await self.pipeline.close()
        with suppress(GatekeeperError):
            await self._control.call(Done(), Done)  # control has now had every notice

    async def _serve(self, sock: socket.socket, origin: Origin, *, http2: bool) -> None:
        with sock:
            stream = await Stream.over(sock, ClientFailed, quotas=self.pipeline.quotas)
            on_malformed = partial(self.pipeline.recorder.refused, Attempt("http", origin.host, origin.port))
            handle = partial(self.pipeline.handle, origin)
            if http2:  # the proxy limits each client's resets; this socket carries those of many clients
                await Http2Server(stream, origin.scheme, handle, on_malformed, limit_resets=False).serve()
            else:
                await Http1Server(stream, handle, on_malformed, can_reset=False).serve()


class Broker(Worker[BrokeredSandbox]):
    """The broker process."""

    def __init__(self, link: socket.socket) -> None:
        from_proxy: Handlers = {
            IssueLeaf: self._issue_leaf,
            OpenLane: self._open_lane,
            OpenPostgres: self._open_postgres,
        }
        from_control: Handlers = {ApprovalsChanged: self._changed}
        super().__init__(
            link, {"control": from_control, "proxy": from_proxy}, {RedactFor: self._redact, Finish: self._finish}
        )

    async def start(self, setup: Setup) -> None:
        if setup.key is None:
            raise GatekeeperError("the broker was not given the CA")
        self.check_authority(setup.key)
        self._keyring = self._new_keyring()

    def check_authority(self, key: Descriptor) -> None:
        try:
            _authority(key.read_all()).check(time.time())
        except ValueError as error:
            cure = "Restore keys/ca.pem in the state directory, or delete it to get a new CA."
            raise GatekeeperError(f"the CA cannot be used: {error}. {cure}") from None

    def adopt(self, previous: Policy) -> None:
        if previous.config.credential_settings != self.policy.config.credential_settings:
            former, self._keyring = self._keyring, self._new_keyring()
            self._keyring.inherit(former)
            former.close()
        for sandbox in self.sandboxes.values():
            sandbox.pipeline.pool.roots = self.roots

    def _new_keyring(self) -> Keyring:
        return Keyring(self.policy.config, self.supervisor, ServiceClient(self.peers["control"], self.roots))

    async def open_sandbox(self, policy: SandboxPolicy, message: AddSandbox) -> BrokeredSandbox:
        control = self.peers["control"]
        pipeline = Pipeline(policy, Recorder(self.record_writer, policy.sandbox, control.notify), control, self.roots)
        pipeline.authentication_for = partial(
            authentication_for, lambda: self._keyring, IssuedTokens(), pipeline.recorder
        )
        authority = _authority(message.key.read_all() if message.key else b"")
        return BrokeredSandbox(pipeline, control, authority, PostgresSessions(pipeline, lambda: self._keyring))

    async def _changed(self, message: ApprovalsChanged) -> None:
        self.sandbox(message.sandbox).pipeline.approvals.changed()

    async def _finish(self, _: Finish) -> None:
        await exchanges.finish()

    async def _redact(self, message: RedactFor) -> Redacted:
        policy = SandboxPolicy(self.policy, message.sandbox)
        replacements = await self._keyring.replacements(policy.placeholders)
        unread = tuple(name for name in policy.credentials if replacements[name].secrets is None)
        data = redacted(message.file.read_all(), list(replacements.values()), is_owner=message.is_owner)
        if data is None:
            return Redacted(None, unread)
        if os.write(message.output.fileno(), data) != len(data):
            raise GatekeeperError("there is no memory for the redacted file")
        return Redacted(message.output, unread)

    async def _issue_leaf(self, message: IssueLeaf) -> Leaf:
        sandbox = self.sandbox(message.sandbox)
        host_rules = sandbox.policy.for_host(message.host, message.port)
        if host_rules.barred or not host_rules.terminated:
            raise Refused(host_rules.barred or refusal("the policy does not terminate this host"))
        if message.short_name and not sandbox.policy.search.is_short_for(message.short_name, message.host):
            raise Refused(refusal("that is no short name of the host"))
        now = time.time()
        return Leaf(sandbox.authority.issue([message.short_name or message.host], now), now)

    async def _open_lane(self, message: OpenLane) -> None:
        origin = Origin(message.scheme, message.host, message.port)
        self.sandbox(message.sandbox).open_lane(message.socket.into_socket(), origin, http2=message.http2)

    async def _open_postgres(self, message: OpenPostgres) -> None:
        self.sandbox(message.sandbox).open_postgres(message.socket.into_socket(), message.host, message.port)


def _confine() -> None:
    seccomp.library()
    confine.confine("broker", network=False)
    seccomp.restrict_to_moving_bytes()


if __name__ == "__main__":
    run_worker(_confine, Broker)
