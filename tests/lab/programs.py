"""Real server programs, run in the world namespace."""

import contextlib
import os
import shutil
import subprocess

from tests.lab.waiting import eventually
from tests.lab.world import SPARE


@contextlib.contextmanager
def running(world, port, program, *arguments):
    """Run a program until the block ends. It is ready once it listens on the spare address and this port."""
    path = shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin")
    assert path, f"{program} is not installed"
    with world.network.in_world():
        process = subprocess.Popen([path, *map(str, arguments)])

    def listening():
        assert process.poll() is None
        with world.socket() as sock:
            return sock.connect_ex((SPARE, port)) == 0

    try:
        eventually(listening)
        yield
    finally:
        process.terminate()
        process.wait()
