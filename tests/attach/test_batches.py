"""Jobs that share a child are kept apart."""

import asyncio
import os
from pathlib import Path

import pytest

from gatekeeper.attach.batches import Batches
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.forking import KEPT
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import sealed_file

pytestmark = pytest.mark.system
JOBS = 40


class Seen(Message, frozen=True):
    pid: int
    namespace: int
    contents: list[bytes]


def namespace():
    return Path("/proc/self/ns/net").stat().st_ino


def outcomes(special):
    def job(number):
        files = [sealed_file(b"%d.%d" % (number, place)) for place in range(1 + number % 3)]

        def work():
            seen = Seen(os.getpid(), namespace(), [os.pread(KEPT + place, 9, 0) for place in range(len(files))])
            special.get(number, lambda: None)()
            return seen

        return batches.in_child(work, Seen, *files)

    async def run_all():
        return await asyncio.gather(*map(job, range(JOBS)), return_exceptions=True)

    batches = Batches()
    return asyncio.run(run_all())


def test_each_job_has_its_own_descriptors_and_starts_in_the_daemons_namespace():
    found = outcomes({1: lambda: os.unshare(os.CLONE_NEWNET)})
    assert [each.contents for each in found] == [[b"%d.%d" % (n, i) for i in range(1 + n % 3)] for n in range(JOBS)]
    assert found[1].pid == found[2].pid
    assert {each.namespace for each in found} == {namespace()}


def test_a_job_that_fails_or_kills_its_child_takes_no_other_with_it():
    found = outcomes({1: lambda: os.close(-1), 3: lambda: os._exit(1)})
    failures = {number: str(each) for number, each in enumerate(found) if isinstance(each, GatekeeperError)}
    assert failures == {1: "[Errno 9] Bad file descriptor", 3: "a step of the daemon's did not finish"}
    assert [each.contents[0] for each in found[4:]] == [b"%d.0" % n for n in range(4, JOBS)]
