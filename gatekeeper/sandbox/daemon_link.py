"""A run's connection to its daemon, which is made again if the daemon or its control process is replaced."""

from contextlib import suppress
from pathlib import Path

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.commands import GetStatus, Status
from gatekeeper.ipc.messages.launch import (
    Attach,
    Attached,
    Claims,
    Denial,
    Detach,
    GetTotals,
    Launch,
    Prepare,
    Provisions,
    Totals,
    Watch,
    as_utf8,
    recorded_command,
    recorded_paths,
)
from gatekeeper.ipc.wire import CallFailed, Done, Packet
from gatekeeper.linux.files import Descriptor
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.notices import Notices, tell

RECONNECT_SECONDS = 1.0


class DaemonLink:
    """A run's connection to its daemon."""

    def __init__(self, socket: Path, notices: Notices) -> None:
        self._socket = socket
        self.notices = notices
        self._sandbox: str | None = None
        self._client = Client(socket, self._on_notice)
        self.lost = False
        self.totals: Totals | None = None  # once the sandbox is detached, if the daemon can say

    def fileno(self) -> int:
        return self._client.fileno()

    def prepare(self, claims: Claims) -> Provisions:
        provisions = self._client.call(Prepare(claims, marks=claims.marks), Provisions)
        self._authority = provisions.authority
        return provisions

    def attach(self, contents: Contents, bounds: Bounds, namespace: Descriptor, process: Descriptor) -> str:
        """Have the daemon guard a sandbox, and give its id."""
        spec = contents.spec
        writable = sorted((mount for mount in spec.mounts if mount.writable), key=lambda mount: mount.is_direct)
        launch = Launch(
            command=recorded_command(spec.command),
            mounts=[as_utf8(str(mount)) for mount in spec.mounts],
            copies=[
                *(as_utf8(f"{copy.source}:{copy.target}") for copy in spec.copies),
                *(as_utf8(f"{top}:{top}") for top in [spec.enclosing] if top),
            ],
            review=spec.review,
            exceptions=contents.exceptions(),
            forced=recorded_paths(contents.forced),
            limits=bounds.enforced,
            unenforced=bounds.unenforced,
            published=spec.published,
            runtime=spec.runtime,
            image=spec.image.name if spec.image else None,
            image_id=spec.image.id if spec.image else None,
            writable={
                bytes(mount.source): mount.source == spec.workspace and not mount.is_direct for mount in writable
            },
        )
        request = Attach(spec.claims, namespace, process, launch, self._authority, max_spend=spec.max_spend)
        self._sandbox = self._client.call(request, Attached).sandbox
        self._client.call(Watch(self._sandbox), Done)
        return self._sandbox

    def receive(self) -> None:
        try:
            self._client.receive()
        except CallFailed:
            self.reconnect()

    def detach(self, exit_status: int | None) -> None:
        """Have the daemon release the sandbox. When this returns, every refusal has been passed to the notices."""
        if self.lost:
            self.reconnect()
        if self._sandbox is not None and not self.lost:
            with suppress(CallFailed):  # the daemon releases a sandbox whose processes are gone anyway
                self._client.call(Detach(self._sandbox, exit_status), Done)
                self.totals = self._client.call(GetTotals(self._sandbox), Totals)
        self._client.close()

    def reconnect(self) -> None:
        self._client.close()
        try:
            self._client = Client(self._socket, self._on_notice)
            self._client.call(GetStatus(), Status)  # returns once control knows the sandboxes
            self._client.call(Watch(self._sandbox or ""), Done)
        except GatekeeperError:
            if not self.lost:
                tell("the daemon has gone, so the sandbox has no network")
            self.lost = True
        else:
            if self.lost:
                tell("the daemon is back, and is giving the sandbox its network")
            self.lost = False

    def _on_notice(self, packet: Packet) -> None:
        self.notices.add(packet.open(Denial))
