"""Small pieces that are taken in a waiting task's place."""

import asyncio

import pytest
import uvloop

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.net.stream import Stream
from tests.net.sockets import pair, turns


def with_reader(scene):
    """Runs `scene(stream, wait)`, where `wait(on_piece)` starts a task that waits."""

    async def main():
        near, far = pair()
        stream = await Stream.over(near, UpstreamFailed)

        async def wait(on_piece):
            task = asyncio.create_task(stream.reader.wait(None, on_piece))
            await turns(2)
            return task

        with far:
            await asyncio.wait_for(scene(stream, wait), 20)
        stream.abort()

    uvloop.run(main())


def test_the_task_sleeps_until_the_callback_has_had_enough():
    async def scene(stream, wait):
        taken = []
        task = await wait(lambda: taken.append(stream.reader.take()) or len(taken) < 3)
        for piece in (b"a", b"b"):
            stream.data_received(piece)
            await turns(8)
            assert not task.done()
        for piece in (b"c", b"d"):
            stream.data_received(piece)
        assert (await task, taken, stream.reader.take()) == (True, [b"a", b"b", b"c"], b"d")

    with_reader(scene)


def test_what_the_callback_raises_reaches_the_task():
    async def scene(stream, wait):
        task = await wait(lambda: 1 / 0)
        stream.data_received(b"a")
        with pytest.raises(ZeroDivisionError):
            await task
        assert await stream.reader.wait()

    with_reader(scene)


def test_nothing_is_taken_for_a_task_that_has_been_cancelled():
    async def scene(stream, wait):
        taken = []
        task = await wait(lambda: taken.append(stream.reader.take()) or True)
        stream.data_received(b"a")
        task.cancel()
        stream.data_received(b"b")
        await asyncio.wait([task])
        assert (task.cancelled(), taken) == (True, [b"a"])

    with_reader(scene)


@pytest.mark.parametrize("size, is_spent", [(100_000, False), (1, True)])
def test_a_large_piece_or_a_spent_slice_is_left_to_the_task(size, is_spent):
    async def scene(stream, wait):
        task = await wait(lambda: 1 / 0)
        stream.quotas.cpu.is_spent = is_spent
        stream.data_received(bytes(size))
        assert (await task, stream.reader.take()) == (True, bytes(size))

    with_reader(scene)


def test_the_end_of_the_stream_ends_the_wait():
    async def scene(stream, wait):
        task = await wait(lambda: bool(stream.reader.take()))
        stream.data_received(b"a")
        stream.eof_received()
        assert await task is False

    with_reader(scene)
