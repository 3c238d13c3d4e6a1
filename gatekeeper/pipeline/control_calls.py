"""What the pipeline asks of control for one sandbox: connections, budgets, and calls that use its database."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import Dial, Dialled, Spend, Spent
from gatekeeper.ipc.wire import CallFailed, Message
from gatekeeper.net.fairness import wait_urgently
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.policy.model import Refused, Verdict, refusal


class DialClient:
    """Has control connect to servers.

    A dial cannot be called back. If its crossing is cancelled it is seen to its end all the same, since it may yet
    reach a server, or turn out to be aimed at an address that is refused.
    """

    def __init__(self, control: Peer) -> None:
        self._control = control
        self._abandoned: set[asyncio.Task[Dialled]] = set()

    async def dial(self, crossing: Crossing, *, forwarded: bool = False, cancels_at: str | None = None) -> Dialled:
        """Connect to the crossing's destination, or raise Refused."""
        if len(self._abandoned) >= limits.ABANDONED_DIALS:
            reason = f"the sandbox has cancelled {limits.ABANDONED_DIALS} requests that are still connecting"
            raise Refused(refusal(reason, "Wait a few seconds."))
        rules = crossing.host_rules
        dial = Dial(crossing.policy.sandbox.id, rules.host, rules.port, crossing.verdict.rules, forwarded, cancels_at)
        crossing.dialling = answer = asyncio.create_task(self._control.call(dial, Dialled, limits.DIAL_SECONDS))
        await wait_urgently(answer)  # the server has seen a connection, so its record must not wait
        crossing.address = answer.result().address
        return answer.result()

    def abandon(self, dialling: asyncio.Task[Dialled], on_end: Callable[[asyncio.Task[Dialled]], None]) -> None:
        self._abandoned.add(dialling)
        dialling.add_done_callback(self._abandoned.discard)
        dialling.add_done_callback(on_end)

    async def close(self) -> None:
        for answer in self._abandoned:
            answer.cancel()
        if self._abandoned:
            await asyncio.wait(self._abandoned)


class Meter:
    """Charges one crossing to its budgets. `observed` is told, once, of a refusal that `mode: observe` set aside."""

    def __init__(self, control: Peer, crossing: Crossing, observed: Callable[[Verdict], None]) -> None:
        rules = crossing.host_rules
        self._control = control
        self._spend = Spend(crossing.policy.sandbox.id, rules.host, rules.port, crossing.verdict.budgets, 0, 0)
        self._observed: Callable[[Verdict], None] | None = observed

    async def check(self, size: int) -> None:
        """Raise Refused if a request of this size would be, and spend nothing."""
        await self._control.call(replace(self._spend, requests=1, size=size, trial=True), Spent)

    async def charge(self, size: int, *, requests: int = 0) -> None:
        """Spend bytes and requests, or raise Refused."""
        spent = await self._control.call(replace(self._spend, requests=requests, size=size), Spent)
        if spent.waived is not None and self._observed is not None:
            self._observed(spent.waived)
            self._observed = None


class Withdrawn(CallFailed):
    """The call was not sent, because its client left while it waited."""


class LimitedCalls:
    """Calls that all sandboxes queue for at control's database, of which one sandbox may make only a few at once.

    A call that was sent keeps its place until it is answered, even if its caller has gone.
    """

    def __init__(self, control: Peer) -> None:
        self._control = control
        self._places = asyncio.Semaphore(limits.RATIONED_CALLS)
        self._under_way: set[asyncio.Task[Message]] = set()

    async def call[R: Message](self, message: Message, reply: type[R], has_left: Callable[[], bool] | None = None) -> R:
        try:
            async with asyncio.timeout(limits.CALL_SECONDS):
                await self._places.acquire()
        except TimeoutError:
            raise CallFailed("too many of the sandbox's requests are waiting for gatekeeper") from None
        try:
            channel = await self._control.channel()
            if has_left is not None and has_left():
                raise Withdrawn("the client has left")
        except BaseException:
            self._places.release()
            raise
        answer = asyncio.create_task(channel.call(message, reply))
        self._under_way.add(answer)
        answer.add_done_callback(self._answered)
        await asyncio.wait([answer])
        return answer.result()

    def _answered(self, answer: asyncio.Task[Message]) -> None:
        self._under_way.remove(answer)
        self._places.release()
        if not answer.cancelled():
            answer.exception()  # or asyncio would log one that nobody is left to hear
