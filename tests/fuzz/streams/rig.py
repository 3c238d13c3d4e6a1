"""A daemon, a sandbox and the servers, taking streams a round at a time."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.streams import client, generator, http2
from tests.fuzz.streams.ledger import Ledger
from tests.fuzz.streams.servers import Lines, servers
from tests.fuzz.streams.sites import CONFIG, SITES
from tests.lab.sandbox import PATIENCE

ROUND = 168  # streams
_HTTP2 = 48  # of them
_AT_ONCE = 8  # so that they share connections to the servers


def round_of(seed: int, number: int) -> list[generator.Stream]:
    kinds = [generator] * (ROUND - _HTTP2) + [http2] * _HTTP2
    return [kind.stream(seed, number * ROUND + place) for place, kind in enumerate(kinds)]


class Rig:
    def __init__(self, daemon, sightings):
        self.ledger = Ledger()
        self._sightings = sightings
        self._records = Lines(daemon.state / "audit.jsonl")
        self._errors = daemon.errors
        self._box = daemon.sandbox()
        self._contexts = {False: self._box.tls_context(), True: self._box.tls_context(["h2"])}
        self._addresses = {site: self._box.resolve(site.host) for site in SITES}

    def run(self, streams: list[generator.Stream]) -> list[str]:
        """Send them, and return every disagreement."""
        problems = []

        def send(stream):
            try:
                return stream, client.send(
                    self._box, self._contexts[stream.is_http2], self._addresses[stream.site], stream
                )
            except TimeoutError:
                problems.append(f"{stream.name} was neither answered nor closed")
                return stream, b""

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            replies = list(pool.map(send, streams))
        deadline = time.monotonic() + PATIENCE
        while True:
            time.sleep(0.05)
            self.ledger.add(self._sightings(), [json.loads(line) for line in self._records()])
            if not self.ledger.outstanding() or time.monotonic() > deadline:
                break
        if "Traceback" in (errors := self._errors.read_text()):
            problems.append(errors)
        return problems + self.ledger.close_round(replies)


@contextlib.contextmanager
def rig(gatekeeper):
    with servers(gatekeeper.world, gatekeeper.folder) as sightings:
        yield Rig(gatekeeper.serve(CONFIG), sightings)
