"""Send rounds of streams until the time is up, or one is found wanting."""

import argparse
import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzz.streams.rig import rig, round_of
from tests.lab.daemon import Gatekeeper
from tests.lab.world import World


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--round", type=int, default=0, help="the first")
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz/findings"))
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Gatekeeper(World(Path(folder)), Path(folder))) as gatekeeper,
        rig(gatekeeper) as running,
    ):
        number, deadline = options.round, time.monotonic() + options.seconds
        while not (problems := running.run(streams := round_of(options.seed, number))) and time.monotonic() < deadline:
            number += 1
        for what, count in sorted(running.ledger.tally.items()):
            print(f"{count:>9,} {what}")
        if problems:
            _save("\n".join(problems), streams, number, options)
    return 1 if problems else 0


def _save(report, streams, number, options):
    options.findings.mkdir(parents=True, exist_ok=True)
    (options.findings / f"streams-s{options.seed}.txt").write_text(report + "\n")
    for stream in streams:
        if re.search(rf"{stream.name}(?!\d)", report):
            (options.findings / f"streams-{stream.name}").write_bytes(stream.data)
    print(f"{report}\nSaved in {options.findings}. To send that round again:")
    print(f"  python -m tests.fuzz.streams --seconds 0 --seed {options.seed} --round {number}", flush=True)


sys.exit(main())
