import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from gatekeeper.control.api import Door
from gatekeeper.control.approvals import Approvals
from gatekeeper.control.chaining import CorporateProxy
from gatekeeper.control.dialer import Dialer
from gatekeeper.control.metrics import Metrics
from gatekeeper.control.names import Names
from gatekeeper.control.office import Office
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.services import ServiceDialer
from gatekeeper.control.spending import Spending
from gatekeeper.control.store import Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.wire import Done
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.linux.ownership import user_name
from gatekeeper.lookup import Lookups
from gatekeeper.policy import grants
from gatekeeper.policy.judge import Judge, Policy
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.people import Decider
from gatekeeper.records.recorder import Recorder
from gatekeeper.tasks import Acceptor
from gatekeeper.worker import Worker, run_worker

_DATABASE = Path("/db/state.sqlite")
_REMEMBERED = 1024  # sandboxes that have ended, whose launchers may still read their records


class Control(Worker[ControlledSandbox]):
    def __init__(self, link: socket.socket) -> None:
        from_broker: Handlers = {
            messages.GetApproval: self._get_approval,
            messages.Dial: self._dial,
            messages.DialService: self._dial_service,
            messages.Denial: self._denial,
            messages.Ask: self._ask,
            messages.Spend: partial(self._spend, may_waive=False),
        }
        from_proxy: Handlers = {
            messages.Dial: self._dial_to_server,
            messages.Denial: self._denial,
            messages.Ask: self._ask_without_credential,
            messages.Spend: partial(self._spend, may_waive=True),
            messages.Resolve: self._resolve,
            messages.FindName: self._find_name,
            messages.GetApproval: self._get_approval,
            messages.GetDenials: self._get_denials,
        }
        from_chat: Handlers = {messages.Click: self._click, messages.GetApprovals: self._get_approvals}
        from_supervisor: Handlers = {messages.Begin: self._begin, messages.Finish: self._finish}
        super().__init__(link, {"proxy": from_proxy, "broker": from_broker, "chat": from_chat}, from_supervisor)
        self._audit_files: dict[int, Descriptor] = {}
        self._origins: dict[
            str, tuple[str, messages.Place]
        ] = {}  # of the latest sandboxes: their user, and first record

    async def start(self, setup: messages.Setup) -> None:
        if setup.listener is None:
            raise GatekeeperError("control was not given its socket")
        self._listener, self._door = setup.listener.into_socket(), Door(self, setup.owner)
        keys, self._store = await self._read_keys(), await Store.open(_DATABASE)
        owner, chat = user_name(setup.owner), self.peers["chat"]
        self.office = Office(
            setup.daemon, owner, keys, self._store, self.journal, chat, self.sandboxes, self._changed, self._cut_off
        )
        self.office.configure(self.policy.config)
        self._connect()
        if setup.metrics is not None:
            status = partial(self.supervisor.call, messages.GetStatus(), messages.Status)
            self._metrics = Metrics(setup.metrics.into_socket(), status, self._store, setup.daemon)

    def adopt(self, previous: Policy) -> None:
        self._connect(previous)
        self.office.reconfigure(self.policy.config)

    def _connect(self, previous: Policy | None = None) -> None:
        upstream = self.policy.config.upstream
        if previous is None or previous.config.upstream != upstream:
            self._lookups = Lookups(upstream.nameservers)
            self._corporate = CorporateProxy(upstream.proxy, self._lookups, self.supervisor) if upstream.proxy else None
        self._services = ServiceDialer(self.policy, self._lookups, self._corporate)
        for sandbox in self.sandboxes.values():
            sandbox.dialer.use(self._lookups, self._corporate)

    async def _begin(self, message: messages.Begin) -> None:
        await self.office.open(message)
        self._acceptor = Acceptor(self._listener, self._door.accepted)

    async def _finish(self, _: messages.Finish) -> None:
        for sandbox in list(self.sandboxes.values()):
            await sandbox.spending.save()
        await self.office.close()

    async def _read_keys(self) -> list[bytes]:
        opened = await self.supervisor.call(messages.ReloadKeys(), messages.SecretFile)
        if not (keys := grants.read_keys(opened.file.read_all())):
            raise GatekeeperError("keys/grant.key in the state directory is damaged. Delete it to get a new key.")
        return keys

    async def reload_keys(self, _: messages.ReloadKeys) -> None:
        await self.office.upkeep.use_keys(await self._read_keys())

    async def open_sandbox(self, judge: Judge, message: messages.AddSandbox) -> ControlledSandbox:
        recorder, names, spending = (
            Recorder(self.journal, judge.sandbox),
            Names(judge, self._store),
            Spending(judge, self._store),
        )
        await names.restore()
        await spending.restore()
        self._origins[judge.sandbox.id] = judge.sandbox.user, message.first_record
        for ended in [
            each for each in list(self._origins)[: -len(self.sandboxes) - _REMEMBERED] if each not in self.sandboxes
        ]:
            del self._origins[ended]
        dialer = Dialer(judge, recorder, names, self._lookups, self._corporate)
        approvals = Approvals(judge, self._store, self.office.ledger, self.journal)
        return ControlledSandbox(judge, recorder, names, dialer, approvals, spending)

    def user_of(self, sandbox: str) -> str | None:
        return self._origins.get(sandbox, (None,))[0]

    def first_record_of(self, sandbox: str) -> messages.Place:
        return self._origins.get(sandbox, (None, (0, 0)))[1]

    def audit_files(self) -> dict[int, Descriptor]:
        """The current one and the one before, by generation."""
        files = self.journal.files()
        self._audit_files = dict(sorted({**self._audit_files, files.generation: files.readable[0]}.items())[-2:])
        return self._audit_files

    def _changed(self, sandbox: str) -> None:
        self.proxy_of(sandbox).notify(messages.ApprovalsChanged(sandbox))
        self.peers["broker"].notify(messages.ApprovalsChanged(sandbox))

    async def _cut_off(self, sandbox: str, why: str) -> None:
        with suppress(GatekeeperError):  # it has ended
            await self.supervisor.call(messages.Cut(sandbox, True, f"cut off, because {why}"), Done)

    async def _click(self, message: messages.Click) -> None:
        decider = Decider("page" if message.channel is None else "chat", message.who)
        await self.office.desk.decide(message.decision, decider, message.channel)

    async def _get_approvals(self, message: messages.GetApprovals) -> messages.Listing:
        found = await self.office.desk.visible_to(message.person, message.approval)
        return messages.Listing(sealed_file(msgspec.json.encode(found)))

    async def _resolve(self, message: messages.Resolve) -> messages.PoolEntry:
        return messages.PoolEntry(message.name, await self.sandbox(message.sandbox).names.admit(message.name))

    async def _find_name(self, message: messages.FindName) -> messages.PoolEntry:
        return messages.PoolEntry(self.sandbox(message.sandbox).names.name_at(message.address), message.address)

    async def _dial(self, message: messages.Dial) -> messages.Dialled:
        return await self.sandbox(message.sandbox).dialer.dial(message)

    async def _dial_service(self, message: messages.DialService) -> messages.Dialled:
        return await self._services.dial(message)

    async def _dial_to_server(self, message: messages.Dial) -> messages.Dialled:
        if message.forwarded:  # whoever holds that connection can ask for any host
            raise Refused(refusal("only the broker may talk to the corporate proxy", severity="critical"))
        return await self._dial(message)

    async def _ask(self, message: messages.Ask) -> messages.Answer:
        return await self.sandbox(message.sandbox).ask(message)

    async def _ask_without_credential(self, message: messages.Ask) -> messages.Answer:
        # Otherwise a faulty proxy could show the approver one body and have the broker send another.
        if message.credential is not None:
            raise Refused(refusal("only the broker may ask for the use of a credential", severity="critical"))
        return await self._ask(message)

    async def _spend(self, message: messages.Spend, *, may_waive: bool) -> messages.Spent:
        """Observing never lets a credential be used past a budget."""
        return self.sandbox(message.sandbox).spending.spend(message, may_waive=may_waive)

    async def _get_approval(self, message: messages.GetApproval) -> messages.ApprovalStatus:
        return await self.sandbox(message.sandbox).approvals.status(message.approval)

    async def _denial(self, message: messages.Denial) -> None:
        self.sandbox(message.sandbox).note(message)

    async def _get_denials(self, message: messages.GetDenials) -> messages.Denials:
        denials = [
            {name: value for name, value in msgspec.structs.asdict(denial).items() if value is not None}
            for denial in self.sandbox(message.sandbox).denials
        ]
        return messages.Denials(sealed_file(msgspec.json.encode(denials)))


def _confine() -> None:
    seccomp.library()
    confine.confine("control", network=True, writable={sys.argv[1]: str(_DATABASE.parent)})
    seccomp.restrict_networked()


if __name__ == "__main__":
    run_worker(_confine, Control)
