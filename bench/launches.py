"""The memory of `run` while its command only waits: joined, and with a daemon of its own."""

import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from bench import subjects
from bench.stage import Stage, find

JOINED_RUNS = 10
_WAITING = ("sh", "-c", "echo; exec cat")
_SETTLING_SECONDS = 3


def family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def memory_of_each(prefix: Sequence[str], runs: int) -> dict[str, float]:
    """MiB of PSS by process name, averaged over runs that wait together. All but the command count."""
    found = Counter[str]()
    with ExitStack() as stack:
        processes = []
        for _ in range(runs):
            process = subprocess.Popen(
                [*prefix, *_WAITING], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": os.environ["PATH"]}
            )
            processes.append(stack.enter_context(process))
            if process.stdout is None or not process.stdout.readline():
                raise SystemExit("the sandbox did not start")
        time.sleep(_SETTLING_SECONDS)
        for pid in (each for process in processes for each in family(process.pid)):
            name = Path(f"/proc/{pid}/comm").read_text().strip()
            found[name] += int(find(r"Pss:\s+(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
    return {name: kibibytes / 1024 / runs for name, kibibytes in found.items() if name != "cat"}


def joined_memory(stage: Stage) -> dict[str, float]:
    with subjects.joined_run(stage, ()) as launch:
        return memory_of_each(launch.command, JOINED_RUNS)


def private_memory(stage: Stage) -> dict[str, float]:
    return memory_of_each(subjects.private_run(stage).command[:-1], 1)


def lines(stage: Stage) -> Iterator[str]:
    """The stage's server must be running, and no other daemon: PSS divides a shared page among all who map it."""
    yield "| `run`, waiting | MiB (PSS) | By process |\n|---|---|---|"
    for title, measure in ((f"Each of {JOINED_RUNS} joined", joined_memory), ("A private one", private_memory)):
        sizes = measure(stage)
        parts = ", ".join(f"{name} {size:.1f}" for name, size in sizes.items())
        yield f"| {title} | {sum(sizes.values()):.1f} | {parts} |"
