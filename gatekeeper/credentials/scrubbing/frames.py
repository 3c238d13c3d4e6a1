"""Scrubbing the WebSocket frames that a server sends (RFC 6455 section 5.2). No I/O.

A message is passed on in fragments as it arrives, so none is held whole, and a secret is found even
if the server splits it between frames.
"""

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.core.websocket import CONTROL, FINAL, MASKED, RESERVED, frame_sizes
from gatekeeper.credentials.scrubbing.scrubber import Scrubber

_FRAMES_AT_ONCE = 1024


class FrameScrubber:
    """Scrubs a stream of frames. `backlog` says that `feed` has more to give, even without new input."""

    def __init__(self, scrubber: Scrubber) -> None:
        self.backlog = False
        self._scrubber = scrubber
        self._unread = b""
        self._remaining: int | None = None  # of the data frame being read
        self._final = False
        self._opcode = 0  # for the next fragment written

    def feed(self, data: bytes, *, last: bool) -> bytes:
        """Fragments that arrive together are scrubbed as one, so that many tiny ones cost little."""
        view, written, gathered = memoryview(self._unread + data), [], bytearray()
        self.backlog = False
        for _ in range(_FRAMES_AT_ONCE):
            if self._remaining is None:
                _check_header(view)
                if (sizes := frame_sizes(view)) is None:
                    break
                size, length = sizes
                if view[0] & CONTROL:
                    if len(view) < size + length:
                        break
                    written.append(self._fragment(gathered, ends_message=False))
                    written.append(_frame(view[0], self._scrubber.whole(bytes(view[size : size + length]))))
                    view = view[size + length :]
                    continue
                self._opcode = view[0] & 0x0F or self._opcode
                self._final, self._remaining, view = bool(view[0] & FINAL), length, view[size:]
            payload, view = view[: self._remaining], view[self._remaining :]
            self._remaining -= len(payload)
            gathered += payload
            if self._final and not self._remaining:
                written.append(self._fragment(gathered, ends_message=True))
            if self._remaining:
                break
            self._remaining = None
        else:
            self.backlog = True
        self._unread = bytes(view)
        return b"".join([*written, self._fragment(gathered, ends_message=False)])

    def _fragment(self, gathered: bytearray, *, ends_message: bool) -> bytes:
        payload = self._scrubber.feed(bytes(gathered), last=ends_message) if gathered or ends_message else b""
        gathered.clear()
        if not (payload or ends_message):
            return b""
        opcode, self._opcode = self._opcode, 0
        return _frame(opcode | (FINAL if ends_message else 0), payload)


def _check_header(data: memoryview) -> None:
    if len(data) >= 2 and (data[0] & RESERVED or data[1] & MASKED or (data[0] & CONTROL and data[1] > 125)):
        raise UpstreamFailed("the server sent a WebSocket frame that cannot be checked for the credential")


def _frame(first_byte: int, payload: bytes) -> bytes:
    length = len(payload)
    if length < 126:
        return bytes([first_byte, length]) + payload
    if length < 1 << 16:
        return bytes([first_byte, 126]) + length.to_bytes(2) + payload
    return bytes([first_byte, 127]) + length.to_bytes(8) + payload
