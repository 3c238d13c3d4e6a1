"""Two brokers' views of one value, over the supervisor's real files."""

import asyncio
from itertools import count

import pytest

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.credentials.sources.shared import SharedValue
from gatekeeper.credentials.sources.token_files import TokenFiles
from gatekeeper.daemon.supervisor.token_files import TokenFileStore


class Brokers:
    def __init__(self, folder):
        self.now, self._serials, self._store = 0.0, count(1), TokenFileStore(StateDir(folder), 2)

    async def call(self, message, reply):
        return await self._store.open(message)

    async def fetch(self):
        await asyncio.sleep(0)
        return Lease(next(self._serials), 100)

    def view(self, settings="a", fetch=None):
        shared = SharedValue(lambda: TokenFiles(self, settings).in_memory("token"), int)
        return Renewing(fetch or self.fetch, lambda: self.now, shared)


@pytest.fixture
def brokers(tmp_path):
    return Brokers(tmp_path)


async def test_one_fetch_serves_both_and_each_knows_the_last_few(brokers):
    one, other = brokers.view(), brokers.view()
    assert await asyncio.gather(one.get(), other.get()) == [1, 1]
    for expected in (2, 3, 4):
        brokers.now += 100
        assert await one.get() == expected
    assert (await other.shared_values(), await other.get()) == ([2, 3, 4], 4)
    brokers.now += 10
    other.doubt()
    assert (await other.get(), await one.get()) == (5, 5)
    assert await brokers.view("other settings").get() == 6


async def test_a_broker_that_is_stuck_in_a_fetch_does_not_stop_another(brokers, monkeypatch):
    monkeypatch.setattr(limits, "SHARED_FETCH_SECONDS", 0.01)
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def stuck():
        has_begun.set()
        await may_end.wait()
        return Lease(9, 100)

    waiting, other = asyncio.create_task(brokers.view(fetch=stuck).get()), brokers.view()
    await has_begun.wait()
    assert await other.get() == 1
    may_end.set()
    assert (await waiting, await other.shared_values()) == (9, [1, 9])
