import socket
import sys
import time
from pathlib import Path

import msgspec

from gatekeeper.control.api import Caller, peer_uid
from gatekeeper.control.approvals import Approvals
from gatekeeper.control.chaining import CorporateProxy
from gatekeeper.control.dialer import Dialer
from gatekeeper.control.lookup import Lookups
from gatekeeper.control.names import Names
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.services import ServiceDialer
from gatekeeper.control.store import Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import sealed_file
from gatekeeper.policy import grants
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.records.recorder import Recorder
from gatekeeper.tasks import Acceptor
from gatekeeper.worker import Worker, run_worker

_DATABASE = Path("/db/state.sqlite")
# What the host's own name resolution and user look-ups read or talk to.
_NAME_SERVICES = ("/etc", "/run/nscd", "/var/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb")


class Control(Worker[ControlledSandbox]):
    def __init__(self, link: socket.socket) -> None:
        from_broker: Handlers = {
            messages.Dial: self._dial,
            messages.DialService: self._dial_service,
            messages.Denial: self._denial,
            messages.Ask: self._ask,
        }
        from_proxy: Handlers = {
            messages.Dial: self._dial_to_server,
            messages.Denial: self._denial,
            messages.Ask: self._ask_without_credential,
            messages.Resolve: self._resolve,
            messages.FindName: self._find_name,
            messages.GetApproval: self._get_approval,
            messages.GetDenials: self._get_denials,
        }
        super().__init__(link, {"proxy": from_proxy, "broker": from_broker})

    async def start(self, setup: messages.Setup) -> None:
        key = grants.read_key(setup.key.read_all() if setup.key else b"")
        if key is None or setup.listener is None:
            raise GatekeeperError("keys/grant.key in the state directory is damaged. Delete it to get a new key.")
        self._owner = setup.owner
        self._store = await Store.open(_DATABASE)
        self._approvals = Approvals(self._store, key, setup.daemon, self.policy.config.approvals)
        self._lookups = Lookups(self.policy.config.upstream.nameservers)
        proxy = self.policy.config.upstream.proxy
        self._corporate = CorporateProxy(proxy, self._lookups, self.supervisor) if proxy else None
        self._services = ServiceDialer(self.policy, self._lookups, self._corporate)
        self._acceptor = Acceptor(setup.listener.into_socket(), self._accepted)

    async def open_sandbox(self, message: messages.AddSandbox) -> ControlledSandbox:
        judge, recorder = Judge(self.policy, message.sandbox), Recorder(self.journal, message.sandbox)
        names = Names(judge, self._store)
        await names.restore()
        dialer = Dialer(judge, recorder, names, self._lookups, self._corporate)
        return ControlledSandbox(judge, recorder, names, dialer, self._approvals)

    def _accepted(self, sock: socket.socket) -> None:
        uid = peer_uid(sock)
        # Root has no id in a rootless daemon's user namespace. The socket's mode keeps everyone else out.
        if uid == self._owner or self._owner != 0:
            Caller(
                sock,
                uid if uid == self._owner else 0,
                self.supervisor,
                self.peers["proxy"],
                self._approvals,
                self.sandbox,
            )
        else:
            sock.close()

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

    async def _get_approval(self, message: messages.GetApproval) -> messages.ApprovalStatus:
        approval = await self._approvals.find(message.approval)
        if approval is None or approval.sandbox != message.sandbox:
            return messages.ApprovalStatus(None)
        state = approval.state_at(time.time())
        return messages.ApprovalStatus(state, approval.grant if state == "approved" else None, approval.reason)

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
    # resolv.conf is often a link to a file that its manager replaces.
    resolver = Path("/etc/resolv.conf").resolve()
    beside_resolver = str(resolver.parent if len(resolver.parts) > 3 else resolver)
    confine.confine(
        "control",
        network=True,
        readable=[*_NAME_SERVICES, beside_resolver],
        writable={sys.argv[1]: str(_DATABASE.parent)},
    )
    seccomp.restrict_control()


if __name__ == "__main__":
    run_worker(_confine, Control)
