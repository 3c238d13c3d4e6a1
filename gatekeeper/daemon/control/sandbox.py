"""One sandbox in control, and the calls that the proxy and the broker make about it."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import asdict

from gatekeeper.approvals.requests import SandboxApprovals
from gatekeeper.approvals.service import ApprovalService
from gatekeeper.approvals.store import usage
from gatekeeper.core import limits
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.daemon.control.dialer import Dialer
from gatekeeper.daemon.control.marks import Marks
from gatekeeper.daemon.control.model_spending import ModelSpending
from gatekeeper.daemon.control.names import Names
from gatekeeper.daemon.control.spending import Spending
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.messages.commands import Listing
from gatekeeper.ipc.messages.launch import Denial
from gatekeeper.ipc.messages.traffic import Answer, Ask, Dial, Dialled, FindName, GetDenials, PoolEntry, Resolve
from gatekeeper.policy.alert import Tally
from gatekeeper.policy.model import Refused, refusal

_DATABASE_SECONDS = 5.0  # how long the end of a sandbox waits for a write, which then goes on in the background


class ControlledSandbox:
    """What control keeps for one sandbox."""

    def __init__(
        self,
        service: ApprovalService,
        approvals: SandboxApprovals,
        names: Names,
        spending: Spending,
        models: ModelSpending,
        dialer: Dialer,
        marks: Marks,
    ) -> None:
        self.policy = approvals.policy
        self.approvals = approvals
        self.spending = spending
        self.models = models
        self.dialer = dialer
        self.marks = marks
        self.tally = Tally()
        self.watcher: Channel | None = None  # its launcher's connection
        self.exec_server: Channel | None = None  # that of the launcher's process for `exec` and `stop`
        self._service = service
        self._names = names
        self._denials: deque[Denial] = deque(maxlen=limits.REMEMBERED_DENIALS)
        self._tasks = Tasks(essential=True)

    async def resolve(self, message: Resolve) -> PoolEntry:
        return PoolEntry(message.name, await self._names.admit(message.name))

    async def find_name(self, message: FindName) -> PoolEntry:
        return PoolEntry(self._names.name_at(message.address), message.address)

    async def dial_for_proxy(self, message: Dial) -> Dialled:
        if message.forwarded:  # whoever holds that connection can ask for any host
            raise Refused(refusal("only the broker may talk to the corporate proxy", severity="critical"))
        if message.cancels_at is not None:
            raise Refused(refusal("only the broker may connect to cancel a query", severity="critical"))
        return await self.dialer.dial(message)

    async def ask(self, message: Ask) -> Answer:
        answer = await self.approvals.ask(message)
        if answer.state == "granted":
            self.dialer.permit_once(message.host, message.port)
        return answer

    async def ask_for_proxy(self, message: Ask) -> Answer:
        # Otherwise a faulty proxy could show the approver one body and have the broker send another.
        if message.credential is not None:
            raise Refused(refusal("only the broker may ask for the use of a credential", severity="critical"))
        return await self.ask(message)

    async def note_denial(self, denial: Denial) -> None:
        if denial.decision != "allow" and denial.severity != "low":
            self._denials.append(denial)
        if self.watcher is not None:
            self.watcher.notify(denial, is_urgent=denial.is_change)

    async def list_denials(self, _: GetDenials) -> Listing:
        return Listing.of([{k: v for k, v in asdict(denial).items() if v is not None} for denial in self._denials])

    async def save_all(self) -> None:
        """Writes what it has used to a database that may lack it, inside a transaction."""
        for part in (self._names, self.spending, self.models):
            await part.save_all()

    def review(self) -> None:
        self._names.review()
        self.approvals.cancel_if_cut()
        if self.policy.is_cut:
            self.tally = Tally()

    async def marked(self, added: Sequence[str]) -> None:
        self.approvals.recorder.sandbox = self.policy.sandbox

    async def close(self, drain: float) -> None:
        self.dialer.close()
        self.models.close()
        del self._service.sandboxes[self.policy.sandbox.id]
        self._tasks.start(retry("clearing up after a sandbox", self._clear_up))
        await self._tasks.wait(_DATABASE_SECONDS)

    async def _clear_up(self) -> None:
        await self.approvals.cancel()
        await self.spending.stop_saving()
        await self.models.until_saved()
        async with self._service.store.transaction():
            await usage.forget(self._service.store.database, self.policy.sandbox.id)
