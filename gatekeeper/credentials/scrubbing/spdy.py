"""Scrubbing the SPDY/3.1 frames that a Kubernetes API server sends. No I/O.

Nothing is held back past the end of a data frame, since a terminal waits for each. Control frames are compressed, and
hold only the streams' own headers.
"""

from gatekeeper.credentials.scrubbing.scrubber import Scrubber

_HEADER_BYTES, _CONTROL = 8, 0x80
_FRAMES_AT_ONCE = 1024


class SpdyScrubber:
    """Scrubs a stream of frames. `backlog` says that `feed` has more to give, even without new input."""

    def __init__(self, scrubber: Scrubber) -> None:
        self.backlog = False
        self._scrubber = scrubber
        self._unread = b""
        self._remaining = 0  # of the frame being read
        self._is_data = False

    def feed(self, data: bytes, *, last: bool) -> bytes:
        view, written = memoryview(self._unread + data), []
        self.backlog = False
        for _ in range(_FRAMES_AT_ONCE):
            if not self._remaining:
                if len(view) < _HEADER_BYTES:
                    break
                header, view = bytes(view[:_HEADER_BYTES]), view[_HEADER_BYTES:]
                self._is_data, self._remaining = not header[0] & _CONTROL, int.from_bytes(header[5:])
                written.append(header)
            payload, view = bytes(view[: self._remaining]), view[self._remaining :]
            self._remaining -= len(payload)
            written.append(self._scrubber.feed(payload, last=not self._remaining) if self._is_data else payload)
            if self._remaining:
                break
        else:
            self.backlog = True
        self._unread = bytes(view)
        return b"".join(written)
