"""Run one target under atheris: `python -m tests.fuzz.worker TARGET [libFuzzer's arguments]`."""

import resource
import sys
import time

import atheris

from tests.fuzz import targets

# For one input, with the oracle. libFuzzer's own limits catch one that never returns.
CPU_SECONDS = 2
GROWTH_KIB = 64 * 1024


def main():
    name = sys.argv.pop(1)
    with atheris.instrument_imports(include=["gatekeeper", "dnslib"]):
        target = targets.load(name)
    for seed in target.seeds():  # so that late imports and caches count against no input
        target.check(seed)

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def one(data):
        started, before = time.process_time(), peak()
        target.check(data)
        assert time.process_time() - started < CPU_SECONDS, "the input took too long"
        assert peak() - before < GROWTH_KIB, "the input took too much memory"

    atheris.Setup(sys.argv, one)
    atheris.Fuzz()


main()
