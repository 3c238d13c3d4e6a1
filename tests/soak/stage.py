"""What both halves stand on: the servers, the daemon, and the gathering of the evidence."""

import contextlib
import random
import time

from tests.lab.daemon import TOKEN, Gatekeeper
from tests.soak.evidence import Evidence
from tests.soak.servers import Servers
from tests.soak.service import Service

PATIENCE = 90  # seconds for the daemon to get over something; only so that a failing run ends


class Stage:
    def __init__(self, world, folder, seed, settings):
        self.folder = folder
        self.chance = random.Random(seed)
        self.evidence = Evidence(TOKEN)
        self.command = Gatekeeper(world, folder)
        self.servers = Servers(world, folder)
        self.service = Service(self.command, settings, self.servers.hub.token)
        self._world = world

    def close(self):
        with contextlib.closing(self.servers):
            self.command.stop_all()

    def let_chat_catch_up(self):
        wait_for(lambda: self.evidence.asked <= self.servers.announced() & self.servers.announced(by_hub=True))

    def gather(self):
        """This stops the daemon and the servers."""
        evidence = self.evidence
        due = {record["id"] for record in self.service.records()}
        wait_for(lambda: due <= self.servers.exported(), pause=0.5)
        evidence.unexported = due - self.servers.exported()
        self.service.stop()
        evidence.arrivals = self.servers.arrivals()
        evidence.lookups = list(self._world.dns.asked)
        evidence.announced = self.servers.announced()
        evidence.announced_by_hub = self.servers.announced(by_hub=True)
        evidence.records = self.service.records()
        evidence.chain_problem = self.service.chain_problem()
        evidence.output = "".join(path.read_text() for path in sorted(self.folder.glob("*.stderr")))


def wait_for(look, seconds=PATIENCE, pause=0.05):
    """The first true value of `look()`, or else its last. The checks say what follows from that."""
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(pause)
    return found
