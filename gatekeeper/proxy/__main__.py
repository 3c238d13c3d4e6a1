import socket
from weakref import WeakValueDictionary

from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.linux import confine, seccomp
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.judge import Judge
from gatekeeper.proxy.leaves import Leaves
from gatekeeper.proxy.sandbox import ProxiedSandbox
from gatekeeper.records.recorder import Recorder
from gatekeeper.worker import Worker, run_worker


class Proxy(Worker[ProxiedSandbox]):
    def __init__(self, link: socket.socket) -> None:
        from_control: Handlers = {messages.Visit: self._visit, messages.ApprovalsChanged: self._changed}
        super().__init__(link, {"control": from_control, "broker": {}})
        self._leaves = WeakValueDictionary[str, Leaves]()  # by authority

    async def start(self, setup: messages.Setup) -> None:
        return

    def adopt(self, previous: Policy) -> None:
        for sandbox in self.sandboxes.values():
            sandbox.relay.upstreams.roots = self.roots

    async def open_sandbox(self, judge: Judge, message: messages.AddSandbox) -> ProxiedSandbox:
        if message.listeners is None:
            raise GatekeeperError("the sandbox came without its listeners")
        control, broker = self.peers["control"], self.peers["broker"]
        recorder = Recorder(self.journal, message.sandbox, control.notify)
        self._latest = leaves = self._leaves.setdefault(message.authority, Leaves(broker))  # kept for the next sandbox
        return ProxiedSandbox(message.listeners, judge, recorder, control, broker, self.roots, leaves)

    async def _changed(self, message: messages.ApprovalsChanged) -> None:
        self.sandbox(message.sandbox).relay.asker.changed()

    async def _visit(self, message: messages.Visit) -> None:
        self.sandbox(message.sandbox).visit(message)


def _confine() -> None:
    seccomp.library()
    confine.confine("proxy", network=False)
    seccomp.restrict_to_moving_bytes()


if __name__ == "__main__":
    run_worker(_confine, Proxy)
