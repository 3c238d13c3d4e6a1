"""gatekeeper splits HTTP/2 frames itself, and reads GOAWAY without h2."""

import asyncio

import pytest
from hpack import Encoder

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.exchange import NO_BODY
from gatekeeper.http.http2.client import SharedConnections
from gatekeeper.net.stream import Stream
from gatekeeper.policy.model import Request
from tests.net.sockets import pair, turns


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


STATUS = Encoder().encode([(":status", "204")])
SETTINGS, WHOLE_HEAD = frame(4, 0, 0), frame(1, 5, 1, STATUS)
GOAWAY = (1).to_bytes(4) + bytes(4)


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize(
    ("frames", "is_answered"),
    [
        (frame(7, 0, 0, GOAWAY) + WHOLE_HEAD, True),
        (frame(7, 0, 1 << 31, GOAWAY) + WHOLE_HEAD, True),
        (frame(1, 1, 1) + frame(9, 4, 1, STATUS), True),
        (frame(1, 1, 1) + frame(7, 0, 0, GOAWAY) + frame(9, 4, 1, STATUS), False),
        (frame(7, 0, 1, GOAWAY) + WHOLE_HEAD, False),
        (frame(7, 0, 0, GOAWAY[:4]) + WHOLE_HEAD, False),
        (frame(0, 0, 1, bytes(20000))[:9], False),
        (frame(12, 0, 0) + frame(16, 0, 0, bytes(4)) + frame(99, 0, 1) + WHOLE_HEAD, True),
        (frame(1, 1, 1) + frame(12, 0, 0) + frame(9, 4, 1, STATUS), False),
    ],
    ids=[
        "after GOAWAY",
        "reserved bit",
        "continued",
        "GOAWAY in a head",
        "on a stream",
        "short",
        "too large",
        "extensions",
        "ORIGIN in a head",
    ],
)
async def test_a_response_arrives_unless_its_frames_break_the_protocol(frames, is_answered, piece):
    (near, far), shared, data = pair(), SharedConnections(), SETTINGS + frames
    call = shared.adopt("key", await Stream.over(near, UpstreamFailed), None)
    await call.start(Request.to("GET", "https://a.test/"), NO_BODY, 20)
    responding = asyncio.create_task(call.response())
    with far:
        for start in range(0, len(data), piece):
            if not responding.done():
                far.send(data[start : start + piece])
                await turns(6)
        await asyncio.wait([responding])
    if is_answered:
        assert responding.result()[0].status == 204
    else:
        assert "broke the HTTP/2 protocol" in str(responding.exception())
    await shared.close()
