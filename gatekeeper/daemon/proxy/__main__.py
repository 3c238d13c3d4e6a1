"""The proxy process: its start-up, and the messages that it takes."""

import socket
from weakref import WeakValueDictionary

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.proxy.leaves import LeafCache
from gatekeeper.daemon.proxy.sandbox import ProxiedSandbox
from gatekeeper.daemon.worker import Worker, run_worker
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages.launch import Visit
from gatekeeper.ipc.messages.supervisor import AddSandbox, Setup
from gatekeeper.ipc.messages.traffic import ApprovalsChanged
from gatekeeper.linux import confine, seccomp
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class Proxy(Worker[ProxiedSandbox]):
    """The proxy process."""

    def __init__(self, link: socket.socket) -> None:
        from_control: Handlers = {Visit: self._visit, ApprovalsChanged: self._changed}
        super().__init__(link, {"control": from_control, "broker": {}})
        self._leaves = WeakValueDictionary[str, LeafCache]()  # by authority

    async def start(self, setup: Setup) -> None:
        return

    def adopt(self, previous: Policy) -> None:
        for sandbox in self.sandboxes.values():
            sandbox.pipeline.pool.roots = self.roots

    async def open_sandbox(self, policy: SandboxPolicy, message: AddSandbox) -> ProxiedSandbox:
        if message.listeners is None:
            raise GatekeeperError("the sandbox came without its listeners")
        control, broker = self.peers["control"], self.peers["broker"]
        recorder = Recorder(self.record_writer, message.sandbox, control.notify)
        leaves = self._leaves.setdefault(message.authority, LeafCache(broker))
        self._latest_leaves = leaves  # so that its certificates outlive this sandbox, for the next
        return ProxiedSandbox(message.listeners, policy, recorder, control, broker, self.roots, leaves)

    async def _changed(self, message: ApprovalsChanged) -> None:
        self.sandbox(message.sandbox).pipeline.approvals.changed()

    async def _visit(self, message: Visit) -> None:
        self.sandbox(message.sandbox).visit(message)


def _confine() -> None:
    seccomp.library()
    confine.confine("proxy", network=False)
    seccomp.restrict_to_moving_bytes()


if __name__ == "__main__":
    run_worker(_confine, Proxy)
