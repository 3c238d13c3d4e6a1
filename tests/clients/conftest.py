import pytest

from tests.clients.bench import CONFIG, Bench


@pytest.fixture
def bench(serve):
    """Start a daemon, and a sandbox with some more flags of `run`."""

    def start(*flags, config=CONFIG, env=None) -> Bench:
        return Bench(serve(config), *flags, env=env)

    return start
