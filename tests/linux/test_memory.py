"""A worker gives back what it has freed, with the allocator that it is really given."""

import subprocess
import sys

from gatekeeper.daemon.supervisor.spawning import allocator_settings

PROGRAM = """
from gatekeeper.linux.memory import give_back

def resident():
    return int(open("/proc/self/statm").read().split()[1])

before, dropped, kept = resident(), [], []
for number in range(6000):
    dropped.append(b"x" * (100, 3000, 20_000, 65_000)[number % 4])
    if number % 300 == 0:
        kept.append(b"k" * (5000 + 20 * number))
peak = resident()
del dropped
give_back()
print((resident() - before) / (peak - before), all(set(each) == set(b"k") for each in kept))
"""


def test_freed_memory_goes_back_and_what_lives_among_it_is_untouched():
    share, is_intact = subprocess.check_output([sys.executable, "-c", PROGRAM], env=allocator_settings()).split()
    assert (float(share) < 0.3, is_intact) == (True, b"True"), share
