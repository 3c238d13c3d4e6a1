"""Long computations in steps, and what may happen between them."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from gatekeeper.core import limits
from gatekeeper.core.pacing import aside, pause
from gatekeeper.net import stepping
from gatekeeper.net.stepping import Computations, Overdue
from gatekeeper.pipeline.request import RequestCrossing
from tests.net.sockets import receive, turns
from tests.pipeline.test_run import connected, server
from tests.policy.judging import policy_of

LARGE = limits.MIB


@pytest.fixture(autouse=True)
def every_pause_ends_a_step(monkeypatch):
    monkeypatch.setattr(limits, "CPU_STEP_SECONDS", 0)
    monkeypatch.setattr(stepping, "_RECHECK_SECONDS", 0.001)


def computations(has_neighbours=False, is_overdue=bool):
    return Computations(SimpleNamespace(has_neighbours=has_neighbours), is_overdue)


@pytest.mark.parametrize(
    ("size", "is_shared", "order"), [(0, True, "abab"), (LARGE, False, "abab"), (LARGE, True, "aabb")]
)
async def test_computations_take_turns_apart_from_one_sandboxs_large_ones(size, is_shared, order):
    def work(name):
        for _ in range(2):
            steps.append(name)
            pause()
        return name

    steps, first = [], computations()
    second = first if is_shared else computations()
    assert await asyncio.gather(first.run(lambda: work("a"), size), second.run(lambda: work("b"), size)) == ["a", "b"]
    assert ("".join(steps), gc.isenabled()) == (order, True)


async def test_further_work_on_an_input_does_not_queue_behind_new_ones():
    async def request(name):
        await own.run(lambda: (pause(), steps.append(name)), LARGE)
        await own.run(lambda: steps.append(name.upper()), LARGE, is_further=True)

    own, steps = computations(), []
    await asyncio.gather(*map(request, "abc"))
    assert "".join(steps) == "aAbBcC"


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_one_that_is_cancelled_or_overdue_is_unwound(is_cancelled):
    def work():
        try:
            while True:
                pause()
        finally:
            unwound.append(True)

    unwound, overdue = [], []
    task = asyncio.create_task(computations(is_overdue=lambda: bool(overdue)).run(work, LARGE))
    await turns(20)
    task.cancel() if is_cancelled else overdue.append(True)
    with pytest.raises(asyncio.CancelledError if is_cancelled else Overdue):
        await task
    assert unwound == [True]


async def test_a_call_aside_leaves_the_loop_free_and_giving_it_up_buys_no_second_thread():
    own, release = computations(), threading.Event()
    first = asyncio.create_task(own.run(lambda: aside(release.wait), LARGE))
    await turns(5)
    first.cancel()
    second = asyncio.create_task(own.run(lambda: aside(lambda: 1 / 0), LARGE))
    await asyncio.wait([second], timeout=0.02)
    was_done = second.done()
    release.set()
    with pytest.raises(ZeroDivisionError):
        await second
    assert not was_done


@pytest.mark.parametrize(
    ("seconds", "has_neighbours", "rests"), [(0.1, True, True), (0.1, False, False), (0.02, True, False)]
)
async def test_a_step_that_could_not_be_split_is_followed_by_a_rest(monkeypatch, seconds, has_neighbours, rests):
    def work():
        clock.now += seconds

    clock, own = SimpleNamespace(now=0), computations(has_neighbours)
    fake = SimpleNamespace(perf_counter=time.perf_counter, thread_time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(stepping, "time", fake)
    await own.run(work, LARGE)
    following = asyncio.create_task(own.run(lambda: "large", LARGE))
    assert await own.run(lambda: "small", 0) == "small"
    await turns(20)
    assert following.done() != rests
    clock.now += 8
    assert await following == "large"


@pytest.mark.parametrize("is_still_allowed", [True, False])
async def test_rules_that_change_between_two_steps_decide(tmp_path, monkeypatch, is_still_allowed):
    def judge_and_reload(crossing):
        verdict = judge(crossing)
        if crossing.policy.compiled is not changed:
            crossing.policy.revise(changed, is_cut=False)
        return verdict

    rule, judge = "name: api, hosts: a.test, when: request.json.a == %d", RequestCrossing.judge
    changed = policy_of(rule % (1 if is_still_allowed else 2)).compiled
    monkeypatch.setattr(RequestCrossing, "judge", judge_and_reload)
    async with connected(tmp_path, rule % 1) as scene:
        scene.client.send(b'POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 7\r\n\r\n{"a":1}')
        if is_still_allowed:
            assert (await receive(await server(scene, 0))).startswith(b"POST / ")
        else:
            assert ((await receive(scene.client))[9:12], scene.servers) == (b"403", [])


def test_the_proxys_filter_allows_a_thread_which_it_binds_too_and_no_process():
    script = """
import os, socket
from concurrent.futures import ThreadPoolExecutor
from gatekeeper.linux.seccomp import restrict_to_moving_bytes
restrict_to_moving_bytes()
for call in (int, socket.socket, os.fork):
    print(type(ThreadPoolExecutor().submit(call).exception()).__name__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["NoneType", "PermissionError", "PermissionError"]
