"""The control socket, which `run`, `status` and `approvals` talk to."""

import pwd
import socket
import struct
from collections.abc import Callable

from msgspec.structs import replace

from gatekeeper.control.desk import Desk
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel, Handlers, Peer
from gatekeeper.ipc.wire import Done
from gatekeeper.policy.people import Decider


class Caller:
    """One connection. Who is calling comes from the kernel, never from a message.

    `anonymous` handles the calls for which that does not matter.
    """

    def __init__(
        self,
        sock: socket.socket,
        uid: int,
        supervisor: Channel,
        proxy: Peer,
        desk: Desk,
        sandbox: Callable[[str], ControlledSandbox],
        anonymous: Handlers,
    ) -> None:
        self._uid = uid
        self._user = user_name(uid)
        self._supervisor = supervisor
        self._proxy = proxy
        self._desk = desk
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
                **anonymous,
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
        user = (message.sudo_user if self._uid == 0 else None) or self._user  # root could become anyone anyway
        return await self._desk.decide(message.decision, Decider("command", user, owns=True))


def peer_uid(sock: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
