import argparse
import contextlib
import resource
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.lab.disk import small_disk
from tests.lab.world import World
from tests.soak import load, report
from tests.soak.faults import Ordeal
from tests.soak.plan import Faults
from tests.soak.stage import Stage

_SMALL_LOAD = load.Load(
    sandboxes=6, launched=1, gateways=2, connections=40, calm_seconds=0.5, storm_seconds=1, hostile_share=2, least=3
)
_SMALL_FAULTS = Faults(kills=7, outages=1, silences=0, sandboxes=3)
_DESCRIPTORS = 16_384


def under_load(stage, options):
    size = _SMALL_LOAD if options.small else load.Load.of(options.sandboxes)
    wave = load.run(stage, size)
    stage.gather()
    return report.of_load(stage.evidence, size, wave)


def under_faults(stage, options):
    size = _SMALL_FAULTS if options.small else Faults(options.kills, options.outages, min(1, options.outages // 2))
    with small_disk(stage.command.state, "256m"):
        ordeal = Ordeal(stage, size)
        ordeal.run()
        stage.gather()
        shutil.copytree(stage.command.state, stage.folder / "disk", ignore=shutil.ignore_patterns("*.sock"))
    return report.of_faults(stage.evidence, size, ordeal.rounds, ordeal.visitors, ordeal.problems)


HALVES = {"load": (under_load, ""), "faults": (under_faults, "records: {rotate_size: 256K}")}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak ARGS=")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32))
    parser.add_argument("--only", choices=HALVES)
    parser.add_argument("--small", action="store_true", help="the miniature that `make test` runs")
    parser.add_argument("--sandboxes", type=int, default=load.Load.sandboxes, help="under load")
    parser.add_argument("--kills", type=int, default=Faults.kills)
    parser.add_argument("--outages", type=int, default=Faults.outages, help="of each sort")
    parser.add_argument("--minutes", type=float, default=20, help="fail if the run takes longer")
    options = parser.parse_args()

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < _DESCRIPTORS and not options.small:
        sys.exit(f"the soak needs {_DESCRIPTORS} open files, and the hard limit is {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"FAILED: not done in {options.minutes:g} minutes"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.alarm(round(60 * options.minutes))

    folder = Path(tempfile.mkdtemp(prefix="gatekeeper-soak-"))
    print(f"seed {options.seed}; the logs are in {folder}, which is kept if the run fails", flush=True)
    world, passed = World(folder), True
    for name in [options.only] if options.only else HALVES:
        began, (run, settings) = time.monotonic(), HALVES[name]
        (folder / name).mkdir()
        with contextlib.closing(Stage(world, folder / name, options.seed, settings)) as stage:
            outcome = run(stage, options)
        print(f"\n{name}, in {time.monotonic() - began:.0f} s\n{outcome}", flush=True)
        passed &= outcome.passed
    print("\npassed" if passed else f"\nFAILED with seed {options.seed}")
    if passed:
        shutil.rmtree(folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
