"""Watching a request or a WebSocket, to say how each of its calls to a model ended."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gatekeeper.core import limits
from gatekeeper.http.exchange import Body, BodyFilter, Response
from gatekeeper.pipeline.messages import MessageCrossing
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy.inspectors.model.reading import ModelCall
from gatekeeper.policy.spending.estimates import CallEnding, CallSize, shown_tokens
from gatekeeper.policy.spending.replies import EARLY_EVENTS, FrameReader, ReplyReader, Unpacker
from gatekeeper.policy.spending.usage import ReplyDocument, Report, report_of

_GAVE_UP_WAITING = (408, 504, 524)  # a gateway's statuses, behind which the provider may go on
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


@dataclass(eq=False)
class Call:
    """One call, from its reservation to its settlement."""

    read: ModelCall | None  # None if nothing needed its body
    size: CallSize
    rules: tuple[str, ...]  # those with a budget
    id: str = field(default_factory=partial(secrets.token_hex, 8))
    is_reserved: bool = False
    weight: int = 0
    record: str | None = None  # that of its message
    start: float = field(default_factory=time.monotonic)
    shown_before: tuple[int, int] = (0, 0)  # the bytes and the events that its WebSocket had carried


type Settler = Callable[[Call, CallEnding], None]


def _unreported(call: Call, report: Report | None, size: int, events: int, *, has_stopped: bool) -> CallEnding:
    if not has_stopped or (call.read is not None and call.read.is_background):
        return CallEnding("unknown", report)
    if call.read is not None and call.read.api == "responses":  # its first two events repeat parts of the request
        size -= 2 * call.size.text_bytes
    return CallEnding("stopped", report, time.monotonic() - call.start, shown_tokens(size, events))


class _Watched(BodyFilter):
    """A body that is passed on as it is, and shown to a reader."""

    def __init__(self, source: Body, see: Callable[[bytes], None]) -> None:
        super().__init__(source)
        self._see = see

    def take(self) -> bytes:
        if data := super().take():
            self._see(data)
        return data


class RequestMeter:
    """The meter of a request that is one call."""

    def __init__(self, settle: Settler, crossing: RequestCrossing, api: str, call: Call) -> None:
        self._settle = settle
        self._crossing = crossing
        self._api = api
        self._call = call
        self._reader = ReplyReader(api)
        self._unpacker: Unpacker | None = None
        self._status: int | None = None
        self._body: Body | None = None

    def watch(self, response: Response, body: Body) -> tuple[Response, Body]:
        if response.status < 200:
            return response, body
        self._status = response.status
        if response.status >= 300:
            return response, body
        listed = b",".join(value for name, value in response.headers if name.lower() == b"content-encoding")
        if (encoding := listed.decode("latin-1").lower()) not in ("", "identity"):
            self._unpacker = Unpacker(encoding)
        self._body = _Watched(body, self._see)
        return response, self._body

    def _see(self, data: bytes) -> None:
        self._reader.feed(self._unpacker.feed(data) if self._unpacker else data)

    def finish(self) -> None:
        self._settle(self._call, self._ending())
        self._body = None

    def _ending(self) -> CallEnding:
        call, reader, status = self._call, self._reader, self._status
        if status is None and not self._crossing.bytes_sent:
            return CallEnding("free")
        if status is not None and status >= 300:
            return CallEnding("unknown" if status in _GAVE_UP_WAITING else "free")
        is_garbled = self._unpacker is not None and self._unpacker.has_failed
        report, is_whole = reader.report(), self._body is not None and self._body.done and not is_garbled
        if report and ((report.is_final and call.size.choices == 1) or (is_whole and self._api != "anthropic")):
            return CallEnding("reported", report)
        if report is None and reader.failed_at_once():
            return CallEnding("free")
        # Google's SDK says that a cancelled call runs on, and is billed. The others end a stream with its client.
        ends_with_client = call.read is not None and call.read.is_stream and self._api != "gemini"
        has_stopped = is_whole or (ends_with_client and not is_garbled)
        return _unreported(call, report, reader.size, reader.events, has_stopped=has_stopped)


class SocketMeter:
    """The meter of a WebSocket, each of whose messages may be a call.

    Nothing in a response says which message it answers. Where that is in doubt, the smallest reservation is given back.

    A `response.steer` has the provider start a further response, so it keeps its reservation for that one. Several can
    share a response, and one that fails, or is left for the client's next message, gets none.
    """

    def __init__(self, settle: Settler, rules: tuple[str, ...]) -> None:
        self._settle = settle
        self._reader = FrameReader()
        self._open: list[Call] = []
        self._latest = Call(None, CallSize(()), rules)
        self._steering: list[Call] = []  # sent, and with no response yet
        self._accepted = 0  # how many of the first of those the provider has queued
        self._running = 0  # responses that have begun and not ended
        self._messages = 0  # since no call was open

    def watch(self, response: Response, body: Body) -> tuple[Response, Body]:
        return response, _Watched(body, self._see) if response.status == 101 else body

    def steered_size(self) -> CallSize:
        """The size of the call that a `response.steer` would add to. Of several, it is the dearest."""
        return max(self._open, key=lambda call: call.weight, default=self._latest).size

    def take_call(self, call: Call, *, is_sent: bool) -> None:
        """Take over a message's call, just before that leaves."""
        self._messages = self._messages * bool(self._open or self._steering) + is_sent
        if not is_sent:
            self._end(call, CallEnding("free"))
        elif not (call.read and call.read.is_steering):
            self._latest = call
            self._add(call)
        elif call.is_reserved:
            self._steering.append(call)

    def finish(self) -> None:
        if self._steering:  # its response may have begun
            self._add(self._successor())
        self._release_steering(len(self._steering))
        for call in list(self._open):
            self._end_unreported(call)

    def _successor(self) -> Call:
        """The call for a response that no `response.create` asked for. It takes in all steering that is queued."""
        if not self._steering:
            return Call(None, self._latest.size, self._latest.rules)
        self._release_steering(max(0, self._accepted - 1))
        self._accepted, call = 0, self._steering.pop(0)
        return call

    def _release_steering(self, count: int) -> None:
        for call in self._steering[:count]:
            self._settle(call, CallEnding("free"))
        del self._steering[:count]
        self._accepted = max(0, self._accepted - count)

    def _add(self, call: Call) -> None:
        call.shown_before = self._reader.size, self._reader.events
        self._open.append(call)

    def _see(self, data: bytes) -> None:
        for event in self._reader.feed(data):
            report = report_of("responses", event) if event.response else None
            if event.type == "response.created":
                self._running += 1
                if self._running > len(self._open) and len(self._open) < limits.OPEN_CALLS:
                    self._add(self._successor())
            elif report is not None or event.type in _ENDINGS:
                self._running = max(0, self._running - 1)
                self._take_ending(event, report)
            elif event.type == "response.steer.accepted":
                self._accepted = min(self._accepted + 1, len(self._steering))
            elif event.type == "response.steer.pending":
                self._release_steering(self._accepted)
            elif event.type == "response.steer.failed" or (event.type == "error" and not self._open):
                if self._steering:
                    self._settle(self._steering.pop(), CallEnding("free"))
                self._accepted = min(self._accepted, len(self._steering))
            elif event.type == "error" and self._messages == len(self._open) == 1:
                self._running = 0
                self._take_ending(event, None)

    def _take_ending(self, event: ReplyDocument, report: Report | None) -> None:
        def rank(call: Call) -> tuple[bool, int]:
            return not (report and report.model and report.model.startswith(call.size.models)), call.weight

        call = min(self._open, key=rank, default=None) or self._successor()
        if report is not None:
            self._end(call, CallEnding("reported", report))
        elif event.is_failure and self._reader.events - call.shown_before[1] <= EARLY_EVENTS:
            self._end(call, CallEnding("free"))
        else:
            self._end_unreported(call)

    def _end_unreported(self, call: Call) -> None:
        size, events = self._reader.size - call.shown_before[0], self._reader.events - call.shown_before[1]
        self._end(call, _unreported(call, None, size, events, has_stopped=True))

    def _end(self, call: Call, ending: CallEnding) -> None:
        if call in self._open:
            self._open.remove(call)
        self._settle(call, ending)


class MessageMeter:
    """Hands a message's call to its WebSocket's meter, whether or not the message gets to leave."""

    def __init__(self, socket: SocketMeter, crossing: MessageCrossing, call: Call) -> None:
        self._socket = socket
        self._crossing = crossing
        self._call = call

    def watch(self, response: Response, body: Body) -> tuple[Response, Body]:
        return response, body

    def finish(self) -> None:
        self._call.record = self._crossing.record
        self._socket.take_call(self._call, is_sent=self._crossing.is_sent)
