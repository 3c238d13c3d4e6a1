"""Calls to models: reserving before one leaves, and settling once it has ended."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from cachetools import LRUCache
from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed
from gatekeeper.core.tasks import Tasks
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.spending import Reserve, Reserved, Settle
from gatekeeper.ipc.wire import CallFailed, Done
from gatekeeper.pipeline.control_calls import LimitedCalls
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.messages import MessageCrossing
from gatekeeper.pipeline.model_meters import Call, MessageMeter, RequestMeter, SocketMeter
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import BodyNeeded, Unreadable
from gatekeeper.policy.inspectors.model.reading import ModelCall
from gatekeeper.policy.inspectors.model.routes import route_of
from gatekeeper.policy.model import Refused
from gatekeeper.policy.readings import method_readings
from gatekeeper.policy.spending.accounts import OF_MODELS
from gatekeeper.policy.spending.checks import READING, size_of
from gatekeeper.policy.spending.estimates import CallEnding, CallSize

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5  # another process's calls end unannounced
_REMEMBERED_RESPONSES = 256


class ModelCalls:
    """One sandbox's calls to models, in one process."""

    def __init__(self, control: Peer, limited: LimitedCalls, recorder: Recorder) -> None:
        self._control = control
        self._limited = limited
        self._recorder = recorder
        self._stored = LRUCache[str, int](_REMEMBERED_RESPONSES)  # the tokens in each
        self._settling = Tasks()
        self._one_settled = asyncio.Event()
        self._waiting = 0

    async def check(self, crossing: Crossing) -> None:
        """Raise Refused if a request is past a budget, and reserve nothing."""
        if _is_budgeted(crossing, crossing.verdict.budgets) and (read := _read(crossing.content)) and not read.is_free:
            await self._ask(crossing, self._call_for(read, crossing.verdict.budgets), trial=True)

    async def begin(self, crossing: Crossing) -> None:
        """Give a crossing its meter if it calls a model, and reserve for it. Raises Refused."""
        if isinstance(crossing, RequestCrossing):
            meter = self._meter_request
            is_unread = crossing.upload.kept and not (crossing.content and crossing.content.has_call())
            call = await crossing.in_steps(partial(meter, crossing)) if is_unread else meter(crossing)
        else:
            call = self._meter_message(crossing) if isinstance(crossing, MessageCrossing) else None
        if call is not None and call.read is not None and _is_budgeted(crossing, call.rules):
            await self._reserve(crossing, call)

    def _settle(self, crossing: Crossing, call: Call, ending: CallEnding) -> None:
        if (report := ending.report) and report.response:
            self._stored[report.response] = report.usage.tokens
        if call.is_reserved or report or (ending.how != "free" and _is_budgeted(crossing, call.rules)):
            message = Settle(*_about(crossing, call), ending, call.is_reserved, call.record or crossing.record)
            self._settling.start(self._send(message))

    async def close(self) -> None:
        await self._settling.stop(limits.RESTART_SECONDS)

    def _meter_request(self, crossing: RequestCrossing) -> Call | None:
        request, route = crossing.request, None
        if request.method in READING and not (request.upgrade or crossing.upload.kept):
            has_budget = crossing.verdict.budgets or crossing.policy.max_spend is not None
            if not has_budget or READING.issuperset(method_readings(request)):
                return None
        with suppress(Unreadable):  # which a budget has refused
            route = route_of(request)
        if route is None or route.is_free:
            return None
        if request.upgrade is not None:
            crossing.model_meter = SocketMeter(partial(self._settle, crossing), crossing.verdict.budgets)
            return None
        call = self._call_for(_read(crossing.content), crossing.verdict.budgets)
        crossing.model_meter = RequestMeter(partial(self._settle, crossing), crossing, route.api, call)
        return call

    def _meter_message(self, crossing: MessageCrossing) -> Call | None:
        """A message also draws on the budgets of the rules that allowed its WebSocket."""
        rules = tuple(dict.fromkeys((*crossing.verdict.budgets, *crossing.upgrade.verdict.budgets)))
        rules = tuple(rule.name for rule in crossing.host_rules.named(rules))
        verdict = crossing.host_rules.unless_uncountable(replace(crossing.verdict, budgets=rules), crossing.content)
        if verdict.decision == "deny":
            raise Refused(verdict)
        socket = crossing.upgrade.model_meter
        if not isinstance(socket, SocketMeter) or not (read := _read(crossing.content)):
            return None
        if read.is_steering:
            call = Call(read, socket.steered_size().steered(size_of(read, stored=0)), rules)
        else:
            call = self._call_for(read, rules)
        crossing.model_meter = MessageMeter(socket, crossing, call)
        return call

    def _call_for(self, read: ModelCall | None, rules: tuple[str, ...]) -> Call:
        return Call(read, size_of(read, self._stored.get(read.previous or "")) if read else CallSize(()), rules)

    async def _reserve(self, crossing: Crossing, call: Call) -> None:
        call.is_reserved = True
        if (answer := await self._ask(crossing, call)).crowded and self._waiting < limits.WAITING_CALLS:
            self._waiting += 1
            try:
                answer = await self._wait_for_room(crossing, call)
            finally:
                self._waiting -= 1
        if answer.crowded:
            raise Refused(replace(answer.crowded, severity="low"))
        call.weight, call.start = answer.weight, time.monotonic()
        if answer.waived is not None:
            self._recorder.observed(crossing, answer.waived)

    async def _wait_for_room(self, crossing: Crossing, call: Call) -> Reserved:
        deadline = time.monotonic() + limits.RESERVATION_WAIT_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._one_settled.wait(), _POLL_SECONDS)
            if (crossing.upgrade if isinstance(crossing, MessageCrossing) else crossing).has_left():
                raise ClientFailed("it left while its call waited for room in a budget")
            if not (answer := await self._ask(crossing, call)).crowded or time.monotonic() > deadline:
                return answer

    async def _ask(self, crossing: Crossing, call: Call, *, trial: bool = False) -> Reserved:
        try:
            return await self._limited.call(Reserve(*_about(crossing, call), trial), Reserved)
        except Refused:
            call.is_reserved = False
            raise

    async def _send(self, message: Settle) -> None:
        """Control may be being replaced. If it is never told, the reservation stands."""
        for tries_left in (1, 0):
            try:
                await self._control.call(message, Done)
                break
            except CallFailed as error:
                if not tries_left:
                    _log.error("a call to a model was not settled: %s", error)
        self._one_settled.set()
        self._one_settled.clear()


def _about(crossing: Crossing, call: Call) -> tuple[str, str, int, tuple[str, ...], str, CallSize]:
    host_rules = crossing.host_rules
    return crossing.policy.sandbox.id, host_rules.host, host_rules.port, call.rules, call.id, call.size


def _is_budgeted(crossing: Crossing, rules: tuple[str, ...]) -> bool:
    try:
        return bool(crossing.current_rules().accounts(rules, OF_MODELS))
    except Refused:  # since a reload, which ends the crossing
        return True


def _read(content: Content | None) -> ModelCall | None:
    """A budget that binds has had the body read, and has refused one that cannot be."""
    with suppress(BodyNeeded, Unreadable):
        return content.model_call() if content else None
    return None
