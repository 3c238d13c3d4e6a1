import time


def eventually(look, seconds=20):
    """The first true value that `look()` gives. The limit only stops a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.02)
    return found
