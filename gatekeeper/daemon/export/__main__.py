"""The export process's entry point."""

import logging
import socket
from functools import partial

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.tasks import Tasks
from gatekeeper.credentials.sources.supervised import renewing_secrets
from gatekeeper.daemon.worker import Worker, WorkerSandbox, run_worker
from gatekeeper.export.otlp import Otlp
from gatekeeper.export.sender import Sender
from gatekeeper.export.syslog import Syslog
from gatekeeper.ipc.messages.export import Cursor, OpenUnsent, Unsent
from gatekeeper.ipc.messages.supervisor import AddSandbox, Finish, Ping, Pong, Setup
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import Descriptor
from gatekeeper.notify.client import Client
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_TYPES = {"otlp": Otlp, "syslog": Syslog}

_log = logging.getLogger("gatekeeper.export")


class Exporter(Worker[WorkerSandbox]):
    """The worker that holds the destinations' secrets. It talks to no other worker."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__(link, {}, {Finish: self._finish})
        self._senders: list[Sender] = []
        self._sending = Tasks(essential=True)

    async def start(self, setup: Setup) -> None:
        config = self.policy.config
        secrets = renewing_secrets(self.supervisor, config)
        client = Client(self.policy, self.roots, lambda key: secrets[key].get())
        for index, spec in enumerate(config.export):
            destination = _TYPES[spec.type](index, spec, setup.node, client, lambda key: secrets[key].get())
            self._senders.append(Sender(destination, partial(self._advance, spec.identity)))
            self._sending.start(self._senders[-1].run())

    async def open_sandbox(self, policy: SandboxPolicy, message: AddSandbox) -> WorkerSandbox:
        raise CallFailed("export is told of no sandbox")

    async def _advance(self, destination: str, sent: Cursor | None, origins: Descriptor | None) -> Unsent:
        return await self.supervisor.call(OpenUnsent(destination, sent, origins), Unsent)

    async def _ping(self, ping: Ping) -> Pong:
        return replace(await super()._ping(ping), exports=tuple(sender.state() for sender in self._senders))

    async def _finish(self, _: Finish) -> None:
        for sender in self._senders:
            sender.finish()
        await self._sending.wait(limits.EXPORT_FINISH_SECONDS)
        for state in (sender.state() for sender in self._senders):
            if state.backlog or state.problem:
                cause = state.problem or "there was no time to send them"
                _log.error("records for '%s' wait for the next start: %s", state.name, cause)


def _confine() -> None:
    seccomp.library()
    confine.confine("export", network=True)
    seccomp.restrict_networked()


if __name__ == "__main__":
    run_worker(_confine, Exporter)
