import socket

from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.lanes.roots import Roots
from gatekeeper.linux import confine, seccomp
from gatekeeper.policy.judge import Judge
from gatekeeper.proxy.leaves import Leaves
from gatekeeper.proxy.sandbox import ProxiedSandbox
from gatekeeper.records.recorder import Recorder
from gatekeeper.worker import Worker, run_worker


class Proxy(Worker[ProxiedSandbox]):
    def __init__(self, link: socket.socket) -> None:
        from_control: Handlers = {messages.Visit: self._visit, messages.ApprovalsChanged: self._changed}
        super().__init__(link, {"control": from_control, "broker": {}})
        self._leaves = Leaves(self.peers["broker"])

    async def start(self, setup: messages.Setup) -> None:
        self._roots = Roots(setup.roots.read_all().decode())

    async def open_sandbox(self, message: messages.AddSandbox) -> ProxiedSandbox:
        if message.listeners is None:
            raise GatekeeperError("the sandbox came without its listeners")
        control, broker = self.peers["control"], self.peers["broker"]
        judge, recorder = (
            Judge(self.policy, message.sandbox),
            Recorder(self.journal, message.sandbox, control.notify),
        )
        return ProxiedSandbox(message.listeners, judge, recorder, control, broker, self._roots, self._leaves)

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
