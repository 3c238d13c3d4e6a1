import socket
import time
from contextlib import suppress
from functools import partial

from gatekeeper import limits
from gatekeeper.broker.keyring import Keyring
from gatekeeper.broker.relay import BrokerRelay
from gatekeeper.broker.services import Services
from gatekeeper.certificates import Authority
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers, Peer
from gatekeeper.ipc.wire import Done
from gatekeeper.lanes.exchange import Origin
from gatekeeper.lanes.http1 import server as http1_server
from gatekeeper.lanes.http2 import server as http2_server
from gatekeeper.lanes.roots import Roots
from gatekeeper.lanes.stream import ClientFailed, Stream
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.linux import confine, seccomp
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.records.recorder import Crossing, Recorder
from gatekeeper.tasks import Tasks
from gatekeeper.worker import Worker, run_worker


class BrokeredSandbox:
    def __init__(self, relay: BrokerRelay, control: Peer) -> None:
        self.relay = relay
        self._control = control
        self._lanes = Tasks()

    def open_lane(self, sock: socket.socket, origin: Origin, *, http2: bool) -> None:
        if len(self._lanes) >= 2 * limits.CONNECTIONS:
            sock.close()
            raise GatekeeperError("the sandbox has too many brokered requests in progress")
        self._lanes.start(self._serve(sock, origin, http2=http2))

    async def close(self) -> None:
        await self._lanes.stop()
        await self.relay.upstreams.close()
        self.relay.recorder.flush()
        with suppress(GatekeeperError):
            await self._control.call(Done(), Done)  # control has now had every notice

    async def _serve(self, sock: socket.socket, origin: Origin, *, http2: bool) -> None:
        with sock:
            stream = await Stream.over(sock, ClientFailed)
            on_malformed = partial(self.relay.recorder.refused, Crossing("http", origin.host, origin.port))
            handle = partial(self.relay.handle, origin=origin)
            if http2:
                # The proxy limits each client's resets; this socket carries those of many clients.
                await http2_server.serve(
                    stream, origin.scheme, handle, on_malformed, self.relay.upstreams.allowance, limit_resets=False
                )
            else:
                await http1_server.serve(stream, handle, on_malformed, can_reset=False)


class Broker(Worker[BrokeredSandbox]):
    def __init__(self, link: socket.socket) -> None:
        from_proxy: Handlers = {messages.IssueLeaf: self._issue_leaf, messages.OpenLane: self._open_lane}
        super().__init__(link, {"control": {messages.ApprovalsChanged: self._changed}, "proxy": from_proxy})

    async def start(self, setup: messages.Setup) -> None:
        cure = "Restore keys/ca.pem in the state directory, or delete it to get a new CA."
        try:
            self._authority = Authority(setup.key.read_all() if setup.key else b"")
        except (ValueError, TypeError):
            raise GatekeeperError(f"the CA cannot be read. {cure}") from None
        if self._authority.expires.timestamp() < time.time():
            raise GatekeeperError(f"the CA has expired. {cure}")
        self._roots = Roots(setup.roots.read_all().decode())
        self._keyring = Keyring(self.policy.config, self.supervisor, Services(self.peers["control"], self._roots))

    async def open_sandbox(self, message: messages.AddSandbox) -> BrokeredSandbox:
        control, sandbox = self.peers["control"], message.sandbox
        recorder = Recorder(self.journal, sandbox, control.notify)
        upstreams = Upstreams(control, sandbox.id, recorder, self._roots)
        return BrokeredSandbox(
            BrokerRelay(Judge(self.policy, sandbox), recorder, control, upstreams, self._keyring), control
        )

    async def _changed(self, message: messages.ApprovalsChanged) -> None:
        self.sandbox(message.sandbox).relay.asker.changed()

    async def _issue_leaf(self, message: messages.IssueLeaf) -> messages.Leaf:
        site = self.sandbox(message.sandbox).relay.judge.site(message.host, message.port)
        if site.barred or not site.terminated:
            raise Refused(site.barred or refusal("the policy does not terminate this host"))
        now = time.time()
        return messages.Leaf(self._authority.issue([message.host], now), now)

    async def _open_lane(self, message: messages.OpenLane) -> None:
        sock = message.socket.into_socket()
        if sock.family != socket.AF_UNIX or sock.type != socket.SOCK_STREAM:
            sock.close()
            raise GatekeeperError("a lane must be a Unix stream socket")
        self.sandbox(message.sandbox).open_lane(
            sock, Origin(message.scheme, message.host, message.port), http2=message.http2
        )


def _confine() -> None:
    seccomp.library()
    confine.confine("broker", network=False)
    seccomp.restrict_to_moving_bytes()


if __name__ == "__main__":
    run_worker(_confine, Broker)
