"""Among others, a request takes several turns of the loop to leave. Here a review comes in each of them."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvloop

from gatekeeper.ipc import messages
from gatekeeper.lanes.exchange import Origin
from gatekeeper.lanes.http1 import server
from gatekeeper.lanes.stream import ClientFailed, Stream
from gatekeeper.lanes.turns import CROWD_MEMORY, current_turn
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.linux.files import Descriptor
from gatekeeper.proxy.relay import ProxyRelay
from gatekeeper.records.recorder import Recorder
from tests.policy.judging import judge_of
from tests.records.test_journal import Book

POST = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\n\r\nhi"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


def arrived(sock):
    with contextlib.suppress(BlockingIOError, ConnectionResetError):
        return sock.recv(65536)
    return b""


async def receive(sock):
    return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(sock, 65536), 20)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def second_request(folder, crowded):
    """One request has been answered, so the relay has a connection to the server. The client has just sent another."""
    (inner, client), (outer, origin) = socket.socketpair(), socket.socketpair()
    for sock in (inner, client, outer, origin):
        sock.setblocking(False)

    async def dial(*_):
        return messages.Dialled(Descriptor(outer.detach()), None)

    book, judge = Book(folder), judge_of("name: api, hosts: a.test")
    control, recorder = SimpleNamespace(call=dial), Recorder(book.journal, judge.sandbox)
    relay = ProxyRelay(judge, recorder, control, None, Upstreams(control, "box-1", recorder, None))
    stream = await Stream.over(inner, ClientFailed)
    serving = asyncio.create_task(
        server.serve(stream, lambda exchange: relay.handle(exchange, Origin("http", "a.test", 80)), print)
    )
    with client, origin:
        try:
            client.send(POST)
            assert await receive(origin) == POST
            origin.send(OK)
            assert await receive(client) == OK
            current_turn().crowded = crowded
            client.send(POST)
            yield SimpleNamespace(origin=origin, relay=relay, book=book)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            await relay.close()


@pytest.mark.parametrize("count", range(1, 15))
@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize("crowded", [0, CROWD_MEMORY])
def test_nothing_leaves_once_a_review_has_ended_the_request(tmp_path, count, is_cut, crowded):
    async def play():
        async with second_request(tmp_path, crowded) as scene:
            await turns(count)
            scene.relay.judge.revise(scene.relay.judge.policy, is_cut=is_cut)
            scene.relay.passages.review()
            before = arrived(scene.origin)
            await turns(20)
            return before, arrived(scene.origin), scene.book.read()[0]

    before, after, records = uvloop.run(play())
    if is_cut:
        assert after == b""
    else:
        assert before + after == POST
    assert [record["decision"] for record in records].count("deny") == is_cut


def test_a_crowd_is_woken_together_and_a_lone_reader_at_once():
    async def play():
        turn, loop = current_turn(), asyncio.get_running_loop()
        first, second, cancelled, late = readers = [loop.create_future() for _ in range(4)]
        for reader in readers[:3]:
            turn.wake(reader)
        cancelled.cancel()
        await turns(2)
        turn.wake(late)
        early = [first.done(), second.done(), late.done()]
        await second
        together, alone = late.done(), []
        for _ in range(CROWD_MEMORY + 1):
            turn.woken = 0
            turn.wake(reader := loop.create_future())
            alone.append(reader.done())
            await reader
        return early, together, alone[0], alone[-1]

    assert uvloop.run(play()) == ([True, False, False], True, False, True)
