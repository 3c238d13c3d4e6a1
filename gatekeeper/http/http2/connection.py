"""One HTTP/2 connection and its streams, for either end.

Memory is bounded by flow control. A stream's window reopens only as its bytes are taken, and they are
taken only once the last ones have been passed on. The connection's window reopens at once, so that a
slow stream does not hold up its neighbours. Windows start small, and a busy stream borrows a larger one
from its sandbox's quota.

Reading goes on while writing is held up: if both ends stopped, as proxy and broker could, neither would
start again. Instead bodies wait for room before they are framed, so only a peer that provokes replies
and never reads them can reach the backlog at which it is no longer read from.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import FrameTooLargeError, H2Error
from h2.settings import SettingCodes, Settings

from gatekeeper.core import limits
from gatekeeper.http.exchange import Http1Required, NotTaken, size_of_fields
from gatekeeper.net.liveness import IdleTimer
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Headers

PREFACE = b"PRI * HTTP/2.0\r\n"

_PREFACE_BYTES, _FRAME_HEADER_BYTES = 24, 9
_GOAWAY, _HEAD_FRAMES = 7, (1, 5, 9)  # types of frame: the latter are HEADERS, PUSH_PROMISE and CONTINUATION
_LAST_CORE_FRAME = 9
_HEADERS = b"\1"
_END_HEADERS, _STREAM_ID_BITS = 4, 0x7FFFFFFF
_CONNECTION_WINDOW = 16 * limits.MIB
_WINDOW_GROWTH = limits.HTTP2_WINDOW_BYTES - limits.HTTP2_FIRST_WINDOW_BYTES
_TURN_BYTES = 128 * limits.KIB  # of one body, framed before other streams get a turn
_FRAME_BATCH_BYTES = 32 * limits.KIB  # parsed before other connections get a turn
_LEAST_FRAME_COST = 1 * limits.KIB  # what the smallest frame counts for in such a batch


class ProtocolBroken(Exception):
    """The peer broke the protocol, or one of its limits."""


class _Protocol(H2Connection):
    """h2's state machine, with less memory."""

    MAX_CLOSED_STREAMS = 8 * limits.HTTP2_STREAMS  # remembered for late frames; h2's 65,536 take megabytes


class Http2Stream:
    """Both directions of one stream: it is the Body that arrives and the Sink that leaves."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self.number = number
        self.heads: deque[tuple[Headers, bool]] = deque()  # each with whether it ended the stream
        self.sized = False
        self.done = False
        self.trailers: Headers = []
        self.timer = IdleTimer()
        self.received_all = False
        self.sent_all = False
        self.began_reply = False  # a final response head has been sent
        self.failure: str | None = None
        self._connection = connection
        self._protocol = connection.protocol
        self._received = bytearray()
        self._untaken = 0  # as flow control counts, padding included
        self._taken = 0
        self._borrowed = 0
        self._heard = False  # a response head, even an interim one
        self._not_taken: type[NotTaken] | None = None
        self._expected: int | None = None
        self._unsent = bytearray()
        self._ending: Headers | None = None
        self._changed = asyncio.Event()

    def expect_body(self, length: int | None, *, ended: bool) -> None:
        self._expected, self.sized, self.done = length, ended or length is not None, ended

    def take(self) -> bytes:
        data = bytes(self._received)
        self._received.clear()
        if self._expected is not None:
            self._expected -= len(data)
            if self._expected < 0 or (self._expected and self.received_all):
                raise self._connection.fault("the body's length is not what its Content-Length says")
        self.done = self.received_all
        if self._untaken and not self.received_all and self.failure is None:
            with suppress(H2Error):
                self._protocol.increment_flow_control_window(self._untaken + self._widen(), self.number)
            self._connection.send_soon()
        self._untaken = 0
        return data

    async def wait(self) -> None:
        await self.until(lambda: bool(self._untaken) or self.received_all)

    def send_head(self, headers: Headers, *, end: bool = False) -> None:
        self._act(self._protocol.send_headers, headers, end_stream=end)
        self.sent_all = end
        self._connection.send_soon()

    def write(self, data: bytes) -> None:
        if not self.sent_all:
            self._unsent += data

    def end(self, trailers: Headers) -> bool:
        self._ending = trailers
        return False

    async def flush(self) -> None:
        while self._unsent:
            await self._connection.wait_for_room()
            room = min(self._window(), len(self._unsent), _TURN_BYTES)
            if room <= 0:
                await self.until(self._may_send)
                continue
            data, size = bytes(self._unsent[:room]), self._protocol.max_outbound_frame_size
            del self._unsent[:room]
            self.sent_all = not self._unsent and self._ending == []
            for start in range(0, room, size):
                last = self.sent_all and start + size >= room
                self._act(self._protocol.send_data, data[start : start + size], end_stream=last)
            self._connection.queue()
        if self._ending is not None and not self.sent_all:
            if self._ending:
                self._act(self._protocol.send_headers, self._ending, end_stream=True)
            else:
                self._act(self._protocol.end_stream)
            self.sent_all = True
        self.timer.last_active = time.monotonic()
        self._connection.queue()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._raise_failure()
            if (remaining := self.timer.remaining()) <= 0:
                raise self._connection.fault("nothing arrived in time", timed_out=True)
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(remaining + 0.005, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def close(self, code: ErrorCodes) -> None:
        """Forget the stream, resetting it with this code unless both directions have finished."""
        if self.failure is None and not (self.sent_all and self.received_all):
            with suppress(H2Error):
                self._protocol.reset_stream(self.number, code)
            self._connection.send_soon()
        self.fail("the stream was closed")
        self._connection.streams.pop(self.number, None)
        self._connection.quotas.window_bytes.give_back(self._borrowed)
        self._borrowed = 0

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.wake()

    def refuse(self, reason: str, kind: type[NotTaken] = NotTaken) -> None:
        """Fail as a request that the server did not act on. That is not believed once it has answered."""
        self._not_taken = None if self._heard else kind
        self.fail(reason)

    def wake(self) -> None:
        self._changed.set()

    def receive(self, event: events.Event) -> None:
        self.timer.last_active = time.monotonic()
        match event:
            case events.DataReceived():
                self._received += event.data
                self._untaken += event.flow_controlled_length
            case events.ResponseReceived():
                self._heard = True
                self.heads.append((list(event.headers), event.stream_ended is not None))
            case events.InformationalResponseReceived() if len(self.heads) <= limits.INTERIM_RESPONSES:
                self._heard = True
                self.heads.append((list(event.headers), False))
            case events.TrailersReceived():
                self.trailers = list(event.headers)
            case events.StreamEnded():
                self.received_all = True
            case events.StreamReset(error_code=ErrorCodes.REFUSED_STREAM) if self._protocol.config.client_side:
                self.refuse("the server did not take the request (REFUSED_STREAM)")
            case events.StreamReset(error_code=ErrorCodes.HTTP_1_1_REQUIRED) if self._protocol.config.client_side:
                self.refuse("the server takes the request only over HTTP/1.1", Http1Required)
            case events.StreamReset():
                self.fail(f"the stream was reset ({getattr(event.error_code, 'name', event.error_code)})")
        self.wake()

    def _raise_failure(self) -> None:
        if self.failure is not None:
            raise (self._not_taken or self._connection.fault)(self.failure)

    def _widen(self) -> int:
        """How much the window grows: once, after half of the first one has been passed on."""
        self._taken += self._untaken
        if self._borrowed or self._taken < limits.HTTP2_FIRST_WINDOW_BYTES // 2:
            return 0
        if self._connection.quotas.window_bytes.borrow(_WINDOW_GROWTH):
            self._borrowed = _WINDOW_GROWTH
        return self._borrowed

    def _may_send(self) -> bool:
        if self.failure is None and self._window() > 0:
            return True
        if self._connection.is_read_closed:
            self.fail("the connection was closed")  # so no window will ever open
        return False

    def _window(self) -> int:
        window: int = self._act(self._protocol.local_flow_control_window)
        return window

    def _act(self, action: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._raise_failure()
        try:
            return action(self.number, *arguments, **options)
        except H2Error:
            raise self._connection.fault("the stream was closed") from None


class Connection:
    """An HTTP/2 connection: it reads frames for its streams, and sends what they write."""

    def __init__(self, stream: Stream, *, client_side: bool) -> None:
        self.quotas = stream.quotas
        self.fault = stream.fault
        self.streams: dict[int, Http2Stream] = {}
        self.reserved = 0  # places for requests that have yet to start
        self.closing = False  # no new streams
        self.is_read_closed = False  # no more frames will be read
        self.protocol = _Protocol(H2Configuration(client_side, validate_outbound_headers=False))
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._send_scheduled = False
        self._write_lock = asyncio.Lock()
        self._unacknowledged = 0
        self._awaits_preface = not client_side
        self._is_in_head = False  # then only CONTINUATION may follow
        self._partial = b""  # the start of a frame
        self._head_deadline = math.inf  # for a request's head that has begun
        settings = {
            SettingCodes.INITIAL_WINDOW_SIZE: limits.HTTP2_FIRST_WINDOW_BYTES,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.HTTP2_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.HTTP_HEAD_BYTES,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.protocol.local_settings = Settings(client_side, settings)
        self.protocol.initiate_connection()
        self.protocol.increment_flow_control_window(_CONNECTION_WINDOW)
        self.send_soon()

    def send_soon(self) -> None:
        """Send at the end of this turn of the loop, so that what many streams write leaves in one piece."""
        if not self._send_scheduled:
            self._send_scheduled = True
            self._loop.call_soon(self._send)

    def queue(self) -> None:
        """Like `send_soon`, but what is waiting counts at once against the room that is left."""
        self._stream.writer.write(self.protocol.data_to_send())
        self.send_soon()

    def probe(self) -> None:
        """Send a frame that asks for no answer."""
        with suppress(H2Error):
            self.protocol.increment_flow_control_window(1)
        self.send_soon()

    async def wait_for_room(self) -> None:
        if self._stream.writer.congested or self._write_lock.locked():
            async with self._write_lock:  # first come, first served
                await self._stream.writer.flush()

    async def run(self, idle_seconds: float, on_event: Callable[[events.Event], None] | None = None) -> None:
        """Read until the connection ends, or has had no stream for a while. Raises ProtocolBroken."""
        reason, is_read_later = "the connection was closed", False
        try:
            while not (self.closing and not self.streams) and await self._arrival(idle_seconds):
                self._read_frames(on_event)
                if self._stream.writer.backlog > limits.HTTP2_UNSENT_BYTES:
                    await self._stream.writer.flush()
        except H2Error as error:
            # Its text can quote a header's value, so only the kind is passed on.
            reason = f"it broke the HTTP/2 protocol ({type(error).__name__})"
            raise ProtocolBroken(reason) from None
        except self.fault as error:
            reason = str(error)
        except asyncio.CancelledError:
            is_read_later = not self.protocol.config.client_side  # by `read_rest`, which may complete some bodies
            raise
        finally:
            self.closing = self.is_read_closed = True
            for stream in () if is_read_later else self.streams.values():
                if not stream.received_all or self._stream.closed or self.protocol.config.client_side:
                    stream.fail(reason)
                stream.wake()

    async def read_rest(self, on_event: Callable[[events.Event], None]) -> bool:
        """Read the frames that had arrived when `run` was broken off. False if the time for that ran out."""
        stream = self._stream
        stream.reader.stop()
        with suppress(H2Error, self.fault):
            while stream.reader.buffered and not self.quotas.is_overdue and await stream.reader.wait():
                self._read_frames(on_event)
        return not (stream.reader.buffered and self.quotas.is_overdue)

    def close(self, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        self.closing = True
        with suppress(H2Error):
            self.protocol.close_connection(code)
        self._send()
        self._stream.close()

    def _read_frames(self, on_event: Callable[[events.Event], None] | None) -> None:
        """Handle a batch of whole frames. A few bytes can stand for a large head, so heads count in full."""
        data, offset, cost = self._partial + self._stream.reader.take(), 0, 0
        self._partial = b""
        try:
            while cost < _FRAME_BATCH_BYTES:
                end = offset + self._frame_size(data[offset : offset + _FRAME_HEADER_BYTES])
                if end > len(data):
                    self._partial, offset = data[offset:], len(data)
                    break
                frame, offset = data[offset:end], end
                for event in self._receive(frame):
                    if headers := getattr(event, "headers", None):
                        cost += size_of_fields(headers)
                        self._head_deadline = math.inf
                    self._dispatch(event)
                    if on_event is not None:
                        on_event(event)
                cost += max(len(frame), _LEAST_FRAME_COST)
        finally:
            self._stream.reader.put_back(data[offset:])
        if self._is_in_head or self._partial[3:4] == _HEADERS:
            self._head_deadline = min(self._head_deadline, self._loop.time() + limits.HEAD_SECONDS)
        else:
            self._head_deadline = math.inf
        self.queue()

    def _frame_size(self, header: bytes) -> int:
        """The size of the next frame. h2 would check it only once it had the whole frame, which may be 16 MiB."""
        if self._awaits_preface:
            return _PREFACE_BYTES
        length = int.from_bytes(header[:3]) if len(header) >= 3 else 0
        if length > self.protocol.max_inbound_frame_size:
            self.protocol.close_connection(ErrorCodes.FRAME_SIZE_ERROR)
            raise FrameTooLargeError
        return _FRAME_HEADER_BYTES + length

    def _receive(self, frame: bytes) -> list[events.Event]:
        """Give a frame to h2, unless it is a GOAWAY. h2 refuses all frames after one, but last responses follow it."""
        is_preface, self._awaits_preface = self._awaits_preface, False
        kind, flags, stream = frame[3], frame[4], int.from_bytes(frame[5:9]) & _STREAM_ID_BITS
        if kind > _LAST_CORE_FRAME and not (is_preface or self._is_in_head):
            return []  # an extension's. h2 fails on those that only its frame library knows, such as PRIORITY_UPDATE.
        is_goaway = kind == _GOAWAY and not stream and len(frame) >= _FRAME_HEADER_BYTES + 8
        if is_preface or self._is_in_head or not is_goaway:
            self._is_in_head = kind in _HEAD_FRAMES and not flags & _END_HEADERS
            return self.protocol.receive_data(frame)
        event = events.ConnectionTerminated()
        event.last_stream_id = int.from_bytes(frame[9:13]) & _STREAM_ID_BITS
        return [event]

    async def _arrival(self, idle_seconds: float) -> bool:
        head_deadline = math.inf if self.protocol.config.client_side else self._head_deadline
        while True:
            was_idle = not self.streams
            try:
                return await self._stream.reader.wait(min(self._loop.time() + idle_seconds, head_deadline))
            except self.fault as error:
                if not error.timed_out or self._loop.time() >= head_deadline:
                    raise
                if was_idle and not self.streams:
                    return False

    def _dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._unacknowledged += event.flow_controlled_length
            if self._unacknowledged >= _CONNECTION_WINDOW // 8:
                self.protocol.increment_flow_control_window(self._unacknowledged)
                self._unacknowledged = 0
        if number := getattr(event, "stream_id", None):
            if stream := self.streams.get(number):
                stream.receive(event)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for stream in self.streams.values():
                stream.wake()
        elif isinstance(event, events.ConnectionTerminated):
            self.closing = True
            for stream in self.streams.values() if self.protocol.config.client_side else ():
                if stream.number > (event.last_stream_id or 0):
                    stream.refuse("the server is closing the connection, and did not take the request")

    def _send(self) -> None:
        self._send_scheduled = False
        self._stream.writer.write(self.protocol.data_to_send())
        with suppress(self.fault):  # `run` hears of it too
            self._stream.writer.send()
