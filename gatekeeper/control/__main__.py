import asyncio
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from gatekeeper import limits
from gatekeeper.control.api import Caller, peer_uid, user_name
from gatekeeper.control.approvals import Approvals
from gatekeeper.control.chaining import CorporateProxy
from gatekeeper.control.courier import Courier
from gatekeeper.control.desk import Desk
from gatekeeper.control.dialer import Dialer
from gatekeeper.control.ledger import Ledger
from gatekeeper.control.names import Names
from gatekeeper.control.outbox import Outbox
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.services import ServiceDialer
from gatekeeper.control.spending import Spending
from gatekeeper.control.store import Store
from gatekeeper.control.upkeep import Upkeep
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.lookup import Lookups
from gatekeeper.policy import grants
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.people import Decider, People
from gatekeeper.records.recorder import Recorder
from gatekeeper.tasks import Acceptor, Tasks
from gatekeeper.worker import Worker, run_worker

_DATABASE = Path("/db/state.sqlite")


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
        self._background = Tasks()

    async def start(self, setup: messages.Setup) -> None:
        if setup.listener is None or setup.history is None:
            raise GatekeeperError("control was not given its files")
        config, keys = self.policy.config, await self._read_keys()
        self._history: Descriptor = setup.history
        self._owner = setup.owner
        self._store = await Store.open(_DATABASE)
        outbox = Outbox(config.notify, setup.daemon)
        ledger = self._ledger = Ledger(keys, setup.daemon, outbox, config.approvals.max_announced)
        people = People(config, user_name(setup.owner))
        self._desk = Desk(config, people, self._store, ledger, self.sandboxes, self._changed)
        self._upkeep = Upkeep(self._store, ledger, outbox, config.approvals.keep, self._changed)
        self._couriers = [Courier(key, outbox, ledger, self._store, self.peers["chat"]) for key in outbox.channels]
        self._lookups = Lookups(self.policy.config.upstream.nameservers)
        proxy = self.policy.config.upstream.proxy
        self._corporate = CorporateProxy(proxy, self._lookups, self.supervisor) if proxy else None
        self._services = ServiceDialer(self.policy, self._lookups, self._corporate)
        self._listener = setup.listener.into_socket()

    async def _begin(self, message: messages.Begin) -> None:
        if len(self._ledger.keys) > 1 and self._ledger.daemon.startswith("serve-"):
            await self._upkeep.use_keys(self._ledger.keys)  # in case they were rotated while none ran
        await self._upkeep.take_over(message, self.sandboxes)
        self._background.start(self._upkeep.run())
        for courier in self._couriers:
            self._background.start(courier.run())
        self._acceptor = Acceptor(self._listener, self._accepted)

    async def _finish(self, _: messages.Finish) -> None:
        for sandbox in list(self.sandboxes.values()):
            await sandbox.spending.save()
        for courier in self._couriers:
            courier.hurry()
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.FAREWELL_SECONDS):
                for courier in self._couriers:
                    await courier.idle.wait()

    async def _read_keys(self) -> list[bytes]:
        keys = grants.read_keys(
            (await self.supervisor.call(messages.ReloadKeys(), messages.SecretFile)).file.read_all()
        )
        if not keys:
            raise GatekeeperError("keys/grant.key in the state directory is damaged. Delete it to get a new key.")
        return keys

    async def open_sandbox(self, message: messages.AddSandbox) -> ControlledSandbox:
        judge, recorder = Judge(self.policy, message.sandbox), Recorder(self.journal, message.sandbox)
        names = Names(judge, self._store)
        await names.restore()
        dialer = Dialer(judge, recorder, names, self._lookups, self._corporate)
        approvals = Approvals(judge, self._store, self._ledger, self.journal.node, self._history)
        spending = Spending(judge, self._store)
        await spending.restore()
        return ControlledSandbox(judge, recorder, names, dialer, approvals, spending)

    def _accepted(self, sock: socket.socket) -> None:
        uid = peer_uid(sock)
        # Root has no id in a rootless daemon's user namespace. The socket's mode keeps everyone else out.
        if uid == self._owner or self._owner != 0:
            anonymous: Handlers = {
                messages.ReloadKeys: self._reload_keys,
                messages.GetChannels: self._get_channels,
                messages.TestChannel: self._test_channel,
            }
            uid = uid if uid == self._owner else 0
            Caller(sock, uid, self.supervisor, self.peers["proxy"], self._desk, self.sandbox, anonymous)
        else:
            sock.close()

    def _changed(self, sandbox: str) -> None:
        self.peers["proxy"].notify(messages.ApprovalsChanged(sandbox))
        self.peers["broker"].notify(messages.ApprovalsChanged(sandbox))

    async def _reload_keys(self, _: messages.ReloadKeys) -> None:
        await self._upkeep.use_keys(await self._read_keys())

    async def _get_channels(self, _: messages.GetChannels) -> messages.Channels:
        return messages.Channels([channel.title for channel in self.policy.config.notify])

    async def _test_channel(self, message: messages.TestChannel) -> messages.Delivery:
        return await self.peers["chat"].call(message, messages.Delivery, limits.CALL_SECONDS + limits.SERVICE_SECONDS)

    async def _click(self, message: messages.Click) -> None:
        decider = Decider("page" if message.channel is None else "chat", message.who)
        await self._desk.decide(message.decision, decider, message.channel)

    async def _get_approvals(self, message: messages.GetApprovals) -> messages.ApprovalList:
        found = await self._desk.visible_to(message.person, message.approval)
        return messages.ApprovalList(sealed_file(msgspec.json.encode(found)))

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
