"""What a call costs in memory, which unlike its time is the same on every machine."""

import contextlib
import tracemalloc


@contextlib.contextmanager
def allocating_under(size):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size
