"""The first half: many sandboxes and open connections, and one bad neighbour."""

import contextlib
import json
import queue
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.soak import checks
from tests.soak.boxes import attached, behind_gateway, launched
from tests.soak.evidence import KINDS, Wave
from tests.soak.stage import wait_for
from tests.soak.traffic import HELD, Traffic

_SETTLING_SECONDS = 20
_SWEEP_SECONDS = 1.5  # the workers clear up a second after their sandboxes have gone


@dataclass(frozen=True)
class Load:
    sandboxes: int = 1000
    launched: int = 10  # of them, by `gatekeeper run`
    gateways: int = 100  # of them
    connections: int = 4000
    calm_seconds: float = 10
    storm_seconds: float = 30
    hostile_share: int = 20
    least: int = 50  # errands of each kind that must go well in the storm

    @staticmethod
    def of(sandboxes: int) -> "Load":
        return Load(sandboxes, 1 + sandboxes // 111, min(sandboxes // 10, 250), 4 * sandboxes)


def run(stage, load: Load) -> Wave:
    traffic, service = Traffic(stage), stage.service
    service.start()
    assert wait_for(service.status), "the daemon did not start"
    _warm_up(stage, traffic)
    wave = _wave(stage, traffic, load)
    stage.let_chat_catch_up()

    def is_settled():
        time.sleep(_SWEEP_SECONDS)
        wave.after = service.census()
        return not any(checks.not_given_back(wave))

    wait_for(is_settled, _SETTLING_SECONDS)
    return wave


def _warm_up(stage, traffic):
    """So that the baseline has what each process loads or opens on first use."""
    with (
        attached(stage.command, "first", stage.evidence) as one,
        attached(stage.command, "second", stage.evidence) as two,
    ):
        for kind in KINDS * 4:
            for box in (one, two):
                traffic.run(kind, box, stage.chance)
    stage.let_chat_catch_up()
    stage.service.census()
    time.sleep(_SWEEP_SECONDS)


def _wave(stage, traffic, load) -> Wave:
    baseline = stage.service.census()
    with contextlib.ExitStack() as stack:
        makers = [launched] * load.launched + [behind_gateway] * load.gateways
        hostile, *boxes = stack.enter_context(_crowd(stage, makers + [attached] * (load.sandboxes - len(makers))))
        restart = _restart(stage.service)
        baseline = {role: usage._replace(pids=tuple(stage.service.pids(role))) for role, usage in baseline.items()}
        held = _hold(stack, traffic, boxes, load.connections, stage.chance)
        idle = queue.SimpleQueue()
        for each in stage.chance.sample(held, len(held)):
            idle.put(each)

        def reuse(_):
            traffic.use(*(each := idle.get()))
            idle.put(each)

        def is_everyone_served(since):
            span, attempts = (since, time.monotonic()), list(stage.evidence.attempts)
            served = {each.sandbox for each in checks.successes(attempts, span)}
            return len(served) == len(boxes) and not any(checks.kinds_short_of(load.least, attempts, span))

        with traffic.flowing(boxes, *[reuse] * 4):
            began = time.monotonic()
            time.sleep(load.calm_seconds)
            calm = began, time.monotonic()
            with _raging(stage, hostile, load.hostile_share) as did:
                began = time.monotonic()
                time.sleep(load.storm_seconds)
                wait_for(lambda: is_everyone_served(began), 120, 1)
                storm, peak = (began, time.monotonic()), stage.service.census()
        with ThreadPoolExecutor(8) as pool:
            still_open = sum(pool.map(lambda each: traffic.use(*each).went_well, held))
    return Wave([box.name for box in boxes], calm, storm, still_open, did, baseline, peak, {}, restart)


@contextlib.contextmanager
def _crowd(stage, makers):
    """Several come and go at a time."""
    stacks = [contextlib.ExitStack() for _ in makers]

    def come(number):
        return stacks[number].enter_context(makers[number](stage.command, f"box-{number}", stage.evidence))

    with ThreadPoolExecutor(4) as pool:
        try:
            yield list(pool.map(come, range(len(makers))))
        finally:
            list(pool.map(contextlib.ExitStack.close, stacks))


def _restart(service) -> float:
    """So every sandbox of the storm is one that was resumed."""
    began = time.monotonic()
    service.process.kill()
    service.process.wait()
    service.start()
    assert wait_for(lambda: checks.READY in service.printed()), "the daemon did not start again"
    seconds = time.monotonic() - began
    assert wait_for(service.status), "the daemon is not healthy after its restart"
    return seconds


def _hold(stack, traffic, boxes, count, chance):
    """Connections of every kind in every sandbox, each of which has carried a request."""

    def open_one(number, seed):
        turn, box = divmod(number, len(boxes))
        kind = HELD[turn % len(HELD)]
        line = stack.enter_context(traffic.open(kind, boxes[box], random.Random(seed)))
        traffic.use(kind, line)
        return kind, line

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(open_one, range(count), [chance.random() for _ in range(count)]))


@contextlib.contextmanager
def _raging(stage, box, share):
    """Afterwards, the dictionary has what the hostile program did."""
    words = [sys.executable, "-m", "tests.soak.hostile", box.name, stage.service.state.trust_bundle, str(share)]
    with box.entered():
        process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
    with process:
        assert process.stdout.readline(), "the hostile program failed"
        yield (did := {})
        process.stdin.close()
        did |= json.loads(process.stdout.readline())
