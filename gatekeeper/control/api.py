"""The control socket, which `run`, `status` and `approvals` talk to."""

import pwd
import socket
import struct
from collections.abc import Callable

from msgspec.structs import replace

from gatekeeper.control.approvals import Approvals
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel, Peer
from gatekeeper.ipc.wire import Done


class Caller:
    """One connection. Who is calling comes from the kernel, never from a message."""

    def __init__(
        self,
        sock: socket.socket,
        uid: int,
        supervisor: Channel,
        proxy: Peer,
        approvals: Approvals,
        sandbox: Callable[[str], ControlledSandbox],
    ) -> None:
        self._user = _user_name(uid)
        self._supervisor = supervisor
        self._proxy = proxy
        self._approvals = approvals
        self._sandbox = sandbox
        self.channel = Channel(
            sock,
            "command",
            {
                messages.Prepare: self._prepare,
                messages.Attach: self._attach,
                messages.Watch: self._watch,
                messages.Visit: self._visit,
                messages.Detach: self._detach,
                messages.GetStatus: self._status,
                messages.Decide: self._decide,
            },
        )

    async def _prepare(self, message: messages.Prepare) -> messages.Provisions:
        return await self._supervisor.call(replace(message, user=self._user), messages.Provisions)

    async def _attach(self, message: messages.Attach) -> messages.Attached:
        return await self._supervisor.call(replace(message, user=self._user), messages.Attached)

    async def _watch(self, message: messages.Watch) -> None:
        self._sandbox(message.sandbox).watcher = self.channel

    async def _visit(self, message: messages.Visit) -> Done:
        return await self._proxy.call(message, Done)

    async def _detach(self, message: messages.Detach) -> Done:
        return await self._supervisor.call(message, Done)

    async def _status(self, message: messages.GetStatus) -> messages.Status:
        return await self._supervisor.call(message, messages.Status)

    async def _decide(self, message: messages.Decide) -> messages.Decided:
        approval = await self._approvals.find(message.approval)
        if approval is None:
            raise GatekeeperError(f"there is no approval {message.approval}")
        return await self._approvals.decide(message, self._user, self._sandbox(approval.sandbox).recorder)


def peer_uid(sock: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
