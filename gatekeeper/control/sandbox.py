"""One sandbox in control."""

from collections import deque
from contextlib import suppress

from gatekeeper import limits
from gatekeeper.alert import Tally
from gatekeeper.control.approvals import Approvals
from gatekeeper.control.dialer import Dialer
from gatekeeper.control.names import Names
from gatekeeper.control.spending import Spending
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.records.recorder import Recorder
from gatekeeper.tasks import Tasks


class ControlledSandbox:
    def __init__(
        self, judge: Judge, recorder: Recorder, names: Names, dialer: Dialer, approvals: Approvals, spending: Spending
    ) -> None:
        self.judge = judge
        self.recorder = recorder
        self.names = names
        self.dialer = dialer
        self.denials: deque[messages.Denial] = deque(maxlen=limits.REMEMBERED_DENIALS)
        self.watcher: Channel | None = None
        self.approvals = approvals
        self.spending = spending
        self.tally = Tally()
        self._cancelling = Tasks()

    def note(self, denial: messages.Denial) -> None:
        if denial.decision != "allow" and denial.severity != "low":
            self.denials.append(denial)
        if self.watcher is not None:
            self.watcher.notify(denial)

    async def ask(self, ask: messages.Ask) -> messages.Answer:
        site = self.judge.site(ask.host, ask.port)
        asking = {rule.name: rule for rule in site.named(ask.rules) if rule.action == "ask"}
        shown = (ask.request.host, ask.request.port) if ask.request else (ask.host, ask.port) if site.raw else None
        if site.barred or not asking.keys() >= set(ask.rules) or shown != (ask.host, ask.port):
            raise Refused(site.barred or refusal("no rule asks about this"))
        answer = await self.approvals.ask(ask, [asking[name] for name in ask.rules])
        if answer.state == "granted":
            self.dialer.permit_once(ask.host, ask.port)
        return answer

    def review(self) -> None:
        self.names.review()
        if self.judge.is_cut:
            self.tally = Tally()
            self._cancelling.start(self._cancel_approvals())

    async def _cancel_approvals(self) -> None:
        with suppress(GatekeeperError):  # nothing can use them while it is cut off
            await self.approvals.cancel()

    async def close(self, drain: float) -> None:
        self.dialer.close()
        try:
            await self.approvals.cancel()
            await self.names.forget()
            await self.spending.forget()
        except GatekeeperError:
            return  # the rows are harmless: nothing can use them once their sandbox is gone
