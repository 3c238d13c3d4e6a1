"""Run one target under atheris: `python -m tests.fuzz.worker TARGET TALLY [libFuzzer's arguments]`.

TALLY is a file of eight bytes, which counts the inputs that reached the oracle. libFuzzer exits without telling Python.
"""

import mmap
import random
import resource
import sys
import time
from collections import deque
from pathlib import Path

import atheris

from tests.fuzz import targets

# For one input, with the oracle. libFuzzer's own limits catch one that never returns.
CPU_SECONDS = 2
GROWTH_KIB = 64 * 1024


def main():
    name = sys.argv.pop(1)
    with Path(sys.argv.pop(1)).open("r+b") as file:
        tally = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
    with atheris.instrument_imports(include=["gatekeeper", "dnslib"]):
        target = targets.load(name)
    # Checking them here also keeps late imports and caches from counting against an input.
    seeds = [seed for seed in target.seeds() if target.check(seed)]
    recent = deque(seeds, maxlen=256)

    def mutated(data, longest, number):
        """A regular expression shows no coverage, so half of the time start from an input that got past them."""
        dice = random.Random(number)
        start = dice.choice(dice.choice([[data], [data], seeds, recent]))
        return atheris.Mutate(start[:longest], longest)

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def one(data):
        started, before = time.process_time(), peak()
        if target.check(data):
            tally[0] += 1
            recent.append(data)
        assert time.process_time() - started < CPU_SECONDS, "the input took too long"
        assert peak() - before < GROWTH_KIB, "the input took too much memory"

    atheris.Setup(sys.argv, one, custom_mutator=mutated)
    atheris.Fuzz()


main()
