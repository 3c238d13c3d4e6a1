"""Control's entry point. `Control.__init__` lists everything that the other processes can ask of it."""

import asyncio
import socket
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gatekeeper.approvals.delivery import Senders
from gatekeeper.approvals.maintenance import Maintenance
from gatekeeper.approvals.service import ApprovalService
from gatekeeper.approvals.store import usage
from gatekeeper.approvals.store.approvals import ApprovalStore
from gatekeeper.approvals.store.database import Database
from gatekeeper.audit.history import RecordHistory
from gatekeeper.audit.recorder import Recorder
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.control.alert_watcher import AlertWatcher
from gatekeeper.daemon.control.corporate_proxy import CorporateProxy
from gatekeeper.daemon.control.dialer import Dialer, ServiceDialer
from gatekeeper.daemon.control.marks import Marks
from gatekeeper.daemon.control.model_spending import Accounting, ModelSpending
from gatekeeper.daemon.control.names import Names
from gatekeeper.daemon.control.operators import Operators
from gatekeeper.daemon.control.sandbox import ControlledSandbox
from gatekeeper.daemon.control.server import ControlServer
from gatekeeper.daemon.control.spending import Spending
from gatekeeper.daemon.worker import Worker, run_worker
from gatekeeper.ipc.channel import Handler, Handlers
from gatekeeper.ipc.messages import traffic
from gatekeeper.ipc.messages.chat import Click, FindApprovals, GetApprovals, GetBody, GetOwner, GetPosted, HubChannels
from gatekeeper.ipc.messages.commands import Cut, ReloadKeys, UnattachedPods
from gatekeeper.ipc.messages.launch import Denial
from gatekeeper.ipc.messages.spending import Reserve, Settle
from gatekeeper.ipc.messages.supervisor import (
    AddSandbox,
    Begin,
    CopyDatabase,
    Finish,
    Link,
    Mark,
    RecordsFailed,
    SecretFile,
    Setup,
    Unrecorded,
)
from gatekeeper.ipc.wire import Done, Message
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import sealed_file
from gatekeeper.linux.ownership import user_name
from gatekeeper.net.lookup import Lookups
from gatekeeper.policy import grants
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.hub import HubChannel
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_DATABASE = Path("/db/state.sqlite")
_LAST_HUB_SECONDS = 3.0


class Control(Worker[ControlledSandbox]):
    """The worker that holds the dialer, the budgets, the approvals and the control socket."""

    numbered = ("proxy", "broker")

    def __init__(self, link: socket.socket) -> None:
        self._hub_channels: list[HubChannel] | None = None
        self._begun, self._hub_known = asyncio.Event(), asyncio.Event()
        self._saved: defaultdict[str, usage.SavedUsage] | None = None
        on, on_looking_up = self._on_sandbox, self._on_looking_up
        from_both: Handlers = {
            Settle: on(lambda sandbox, message: sandbox.models.settle(message)),
            traffic.VetHost: on_looking_up(lambda sandbox, message: sandbox.dialer.vet_host(message)),
            traffic.AddMarks: on(lambda sandbox, message: sandbox.marks.add(message)),
            traffic.GetApproval: on(lambda sandbox, message: sandbox.approvals.status(message.approval)),
            Denial: on(ControlledSandbox.note_denial),
            Unrecorded: self._take_unrecorded,
        }
        from_proxy: Handlers = {
            **from_both,
            traffic.Dial: on_looking_up(ControlledSandbox.dial_for_proxy),
            traffic.Ask: on(ControlledSandbox.ask_for_proxy),
            traffic.Spend: on(lambda sandbox, message: sandbox.spending.spend(message, may_waive=True)),
            Reserve: on(lambda sandbox, message: sandbox.models.reserve(message, "proxy")),
            traffic.Resolve: on(ControlledSandbox.resolve),
            traffic.FindName: on(ControlledSandbox.find_name),
            traffic.FindRecords: on_looking_up(lambda sandbox, message: sandbox.dialer.find_records(message)),
            traffic.GetDenials: on(ControlledSandbox.list_denials),
        }
        from_broker: Handlers = {
            **from_both,
            traffic.Dial: on_looking_up(lambda sandbox, message: sandbox.dialer.dial(message)),
            traffic.Ask: on(ControlledSandbox.ask),
            # Observing never lets a credential be used past a budget.
            traffic.Spend: on(lambda sandbox, message: sandbox.spending.spend(message, may_waive=False)),
            Reserve: on(lambda sandbox, message: sandbox.models.reserve(message, "broker")),
            traffic.DialService: lambda message: self._services.dial(message),
        }
        from_chat: Handlers = {
            Click: lambda message: self._approvals.click(message),
            GetApprovals: lambda message: self._approvals.get_for_page(message),
            FindApprovals: lambda message: self._approvals.find(message),
            GetBody: lambda message: self._approvals.get_body(message),
            GetOwner: lambda message: self._approvals.check_owner(message),
            HubChannels: self._take_hub_channels,
            GetPosted: lambda message: self._approvals.get_posted(message),
            **Operators(lambda: self.supervisor, lambda: self.policy.config).handlers(),
        }
        from_supervisor: Handlers = {
            Begin: self._begin,
            CopyDatabase: self._copy_database,
            Finish: self._finish,
            Denial: on(ControlledSandbox.note_denial),
            RecordsFailed: self._alert_records_failed,
            Unrecorded: self._take_unrecorded,
        }
        super().__init__(link, {"proxy": from_proxy, "broker": from_broker, "chat": from_chat}, from_supervisor)

    async def start(self, setup: Setup) -> None:
        if setup.listener is None:
            raise GatekeeperError("control was not given its socket")
        self._listener, self._owner = setup.listener.into_socket(), setup.owner
        keys, self._database = await self._read_keys(), await Database.open(_DATABASE)
        store = ApprovalStore(self._database, setup.daemon, keys)
        self._approvals = ApprovalService(store, user_name(setup.owner), self.record_writer, self._approvals_changed)
        self._maintenance, self._senders = Maintenance(self._approvals), Senders(store, self.peers["chat"])
        self._alerts = AlertWatcher(self.record_writer, store, self.sandboxes, self._cut_off)
        self._accounting = Accounting(self._database, setup.daemon)
        self._history = RecordHistory(self.record_writer)
        self._database.on_disk_failure = self._alerts.records_failed
        self._database.on_reopened = self._save_all
        self._configure()
        if setup.metrics is not None:
            from gatekeeper.daemon.control.metrics import MetricsServer  # its libraries are slow to import

            listener = setup.metrics.into_socket()
            self._metrics = MetricsServer(listener, self.supervisor, self._accounting, store, self._pods)

    async def _save_all(self) -> None:
        for sandbox in list(self.sandboxes.values()):
            await sandbox.save_all()

    async def _copy_database(self, _: CopyDatabase) -> SecretFile:
        return SecretFile(sealed_file(await self._database.copy()))

    def _pods(self) -> UnattachedPods | None:
        return self._server.pods if self._begun.is_set() else None

    def adopt(self, previous: Policy) -> None:
        self._configure(previous)
        self._senders.update()
        self._maintenance.reconfigured()

    async def open_sandbox(self, policy: SandboxPolicy, message: AddSandbox) -> ControlledSandbox:
        recorder = Recorder(self.record_writer, policy.sandbox)
        names, spending = Names(policy, self._database), Spending(policy, self._database)
        models = ModelSpending(policy, recorder, self._accounting)
        if not message.is_new:
            saved = await self._saved_usage(policy.sandbox.id)
            for part in (names, spending, models):
                part.restore(saved)
        self._history.add(policy.sandbox, message.first_record, self.sandboxes)
        dialer = Dialer(policy, recorder, names, self._lookups, self._corporate)
        return ControlledSandbox(
            self._approvals,
            self._approvals.add_sandbox(policy, recorder),
            names,
            spending,
            models,
            dialer,
            Marks(policy, self.supervisor),
        )

    async def _saved_usage(self, sandbox: str) -> usage.SavedUsage:
        """The sandboxes that were running already all come before Begin, so one reading serves them."""
        if self._saved is None:
            async with self._database.transaction():
                self._saved = await usage.load_all(self._database)
        return self._saved[sandbox]

    async def mark(self, message: Mark) -> None:
        await super().mark(message)
        self._maintenance.reconfigured()  # which cancels the approvals that were asked for without these marks

    async def _link(self, link: Link) -> None:
        """A worker that is linked again has replaced one that died, whose calls to models nobody will settle."""
        for name, sandbox in self.sandboxes.items():
            if self._proxy_numbers.get(name) == link.number:
                sandbox.models.abandon(link.role)
        await super()._link(link)

    def unrecorded(self, alert: Alert) -> None:
        self._alerts.take_unrecorded(alert)

    def _on_sandbox(self, handle: Callable[[ControlledSandbox, Any], Awaitable[Message | None]]) -> Handler:
        """A handler that is also given the sandbox that its message names."""
        return lambda message: handle(self.sandbox(message.sandbox), message)

    def _on_looking_up(self, handle: Callable[[ControlledSandbox, Any], Awaitable[Message | None]]) -> Handler:
        """The same for one that may record a look-up, which must not wait for the records' lock in the event loop."""

        async def when_free(message: Any) -> Message | None:
            await self.record_writer.until_free()
            return await handle(self.sandbox(message.sandbox), message)

        return when_free

    def _configure(self, previous: Policy | None = None) -> None:
        config = self.policy.config
        if previous is None or previous.config.upstream != config.upstream:
            self._lookups, proxy = Lookups(config.upstream.nameservers), config.upstream.proxy
            self._corporate = CorporateProxy(proxy, self._lookups, self.supervisor) if proxy else None
        self._services = ServiceDialer(self.policy, self._lookups, self._corporate)
        for sandbox in self.sandboxes.values():
            sandbox.dialer.use(self._lookups, self._corporate)
        if previous is not None and previous.config.hub != config.hub:
            self._hub_channels = None
            self._hub_known.clear()
        self._approvals.configure(config, self._hub_channels)
        self._alerts.thresholds = config.cut

    async def _begin(self, message: Begin) -> None:
        self._saved = None
        await self._maintenance.start(message)
        self._alerts.start()
        self._senders.update()
        self._begun.set()
        self._server = ControlServer(
            self._listener, self._owner, self, self._approvals, self._history, self._accounting, self._reload_keys
        )

    async def _take_hub_channels(self, message: HubChannels) -> None:
        await self._begun.wait()
        if self.policy.config.hub is not None and message.channels != self._hub_channels:
            self._hub_channels = message.channels
            self._hub_known.set()
            self._approvals.configure(self.policy.config, message.channels)
            self._senders.update()
            self._maintenance.reconfigured()

    async def _await_hub(self) -> None:
        """A short run can end before it has reached the hub, and there may be no later daemon to send its alerts."""
        if self.policy.config.hub is None:
            return
        with suppress(GatekeeperError, TimeoutError):
            async with asyncio.timeout(_LAST_HUB_SECONDS):
                async with self._database.transaction():
                    _, waiting, _ = await self._approvals.store.backlog()
                if waiting:
                    await self._hub_known.wait()
                    await self._maintenance.review()

    async def _finish(self, _: Finish) -> None:
        async def send_last_notices() -> None:
            await self._maintenance.finish()
            await self._alerts.finish()
            await self._await_hub()
            await self._senders.flush()

        saving = [each for box in self.sandboxes.values() for each in (box.spending.save(), box.models.save())]
        await asyncio.gather(send_last_notices(), *saving)
        await self.record_writer.flushed()

    async def _take_unrecorded(self, message: Unrecorded) -> None:
        if message.alert.sandbox == message.sandbox:  # a proxy speaks only for its own
            self.unrecorded(message.alert)

    async def _alert_records_failed(self, message: RecordsFailed) -> None:
        self._alerts.records_failed(message.cause)

    async def _read_keys(self) -> list[bytes]:
        opened = await self.supervisor.call(ReloadKeys(), SecretFile)
        if not (keys := grants.read_keys(opened.file.read_all())):
            raise GatekeeperError("keys/grant.key in the state directory is damaged. Delete it to get a new key.")
        return keys

    async def _reload_keys(self) -> None:
        keys = await self._read_keys()
        async with self._database.transaction():
            await self._approvals.store.use_keys(keys)

    def _approvals_changed(self, sandbox: str) -> None:
        self.proxy_of(sandbox).notify(traffic.ApprovalsChanged(sandbox))
        self.broker_of(sandbox).notify(traffic.ApprovalsChanged(sandbox))

    async def _cut_off(self, sandbox: str, why: str) -> None:
        await self.supervisor.call(Cut(sandbox, True, f"cut off, because {why}"), Done)


def _confine() -> None:
    seccomp.library()
    confine.confine("control", network=True, writable={sys.argv[1]: str(_DATABASE.parent)})
    seccomp.restrict_networked()


if __name__ == "__main__":
    run_worker(_confine, Control)
