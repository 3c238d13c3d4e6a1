"""gatekeeper beside its peers, in one run. Run it as root, or through `make bench`."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from bench import agent_loads, launches, loads, mirror, prompts, report, subjects
from bench.chart import chart
from bench.stage import NAME, Stage

# Each load, and who takes it. Those that are compared stand side by side, so that a busy spell falls on both.
SPEEDS: list[tuple[str, Callable[[Any], float], list[str]]] = [
    ("events", agent_loads.cpu_per_event, ["model calls", "nginx"]),
    ("delay", agent_loads.event_delay, ["model calls", "direct", "nginx"]),
    ("prompt", agent_loads.cpu_per_prompt, ["model calls", "nginx"]),
    ("download", loads.cpu_per_gibibyte, ["terminated", "nginx", "brokered"]),
    ("upload", agent_loads.cpu_per_upload, ["plain rule", "nginx"]),
    ("gzip", agent_loads.cpu_per_text, ["compressed", "brokered"]),
    ("handshakes", agent_loads.cpu_of_connections, ["brokered", "nginx"]),
    ("npm", agent_loads.npm_install, ["plain rule", "direct"]),
    ("uv", agent_loads.uv_sync, ["plain rule", "direct"]),
    (
        "rate",
        loads.requests_per_second,
        ["Squid", "terminated", "mitmproxy", "nginx", "brokered", "mitmproxy with an add-on"],
    ),
    ("scale", loads.requests_per_second, ["10,000 rules", "ten of each", "250 sandboxes"]),
    ("latency", loads.median_latency, ["terminated", "nginx"]),
    ("bulk", loads.cpu_per_gibibyte, ["tunnelled", "nginx stream"]),
    ("connections", loads.connections_per_second, ["tunnelled", "nginx stream", "terminated", "nginx"]),
    ("http2", loads.http2_requests_per_second, ["terminated", "mitmproxy"]),
    ("answers", loads.answers_per_second, ["tunnelled", "dnsmasq"]),
    ("start", loads.start_time, ["joined", "sandbox-runtime", "private"]),
    ("gvisor-start", loads.start_time, ["gVisor joined", "joined"]),
    ("gvisor-start-cpu", loads.run_cpu, ["gVisor joined", "joined"]),
    ("gvisor-rate", loads.requests_per_second, ["gVisor terminated", "terminated"]),
    ("gvisor-bulk", loads.download_rate, ["gVisor tunnelled", "tunnelled"]),
    ("gvisor-bulk-cpu", loads.sandbox_cpu_per_gibibyte, ["gVisor tunnelled", "tunnelled"]),
    ("gvisor-files-cpu", loads.run_cpu, ["gVisor files", "files"]),
]
# Each of these has a fresh proxy and the machine to itself: PSS divides a shared page among all who map it.
SIZES: list[tuple[str, Callable[[Any], float], list[str]]] = [
    ("memory", loads.idle_memory, ["ten of each", "250 sandboxes"]),
    ("growth", loads.growth_in_transfer, ["tunnelled", "terminated", "brokered"]),
    ("window", loads.growth_behind_small_window, ["terminated", "mitmproxy"]),
]


def setups(stage: Stage) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
    ours = partial(subjects.gatekeeper, stage)
    return {
        "terminated": partial(ours, subjects.TERMINATED),
        "brokered": partial(ours, subjects.BROKERED),
        "plain rule": partial(ours, "methods: [GET, PUT], credential: key"),
        "model calls": partial(ours, subjects.MODEL_CALLS),
        "compressed": partial(subjects.compressing, stage),
        "direct": partial(nullcontext, subjects.direct(stage)),
        "tunnelled": partial(ours, subjects.TUNNELLED),
        "ten of each": partial(ours, subjects.TERMINATED, rules=10),
        "10,000 rules": partial(ours, subjects.TERMINATED, rules=10_000),
        "250 sandboxes": partial(ours, subjects.TERMINATED, rules=10, sandboxes=250),
        "Squid": partial(subjects.squid, stage),
        "nginx": partial(subjects.nginx, stage, terminating=True),
        "nginx stream": partial(subjects.nginx, stage, terminating=False),
        "mitmproxy": partial(subjects.mitmproxy, stage),
        "mitmproxy with an add-on": partial(subjects.mitmproxy, stage, adding_header=True),
        "dnsmasq": partial(subjects.dnsmasq, stage),
        "joined": partial(subjects.joined_run, stage),
        "files": partial(subjects.joined_run, stage, subjects.FILE_WORK),
        "gVisor joined": partial(subjects.joined_run, stage, runtime="gvisor"),
        "gVisor files": partial(subjects.joined_run, stage, subjects.FILE_WORK, "gvisor"),
        "gVisor terminated": partial(ours, subjects.TERMINATED, runtime="gvisor"),
        "gVisor tunnelled": partial(ours, subjects.TUNNELLED, runtime="gvisor"),
        "private": partial(nullcontext, subjects.private_run(stage)),
        "sandbox-runtime": partial(nullcontext, subjects.sandbox_runtime(stage)),
    }


def add_files(stage: Stage) -> None:
    files = stage.folder / "files"
    stage.add_large_files()
    mirror.write_mirror(files, f"https://{NAME}/mirror")
    (files / "prompt").write_bytes(prompts.conversation(150, 500_000))
    shutil.copy(subjects.PEERS / "uv/bin/uv", files)


def measure(stage: Stage, rounds: int, only: list[str] | None) -> report.Results:
    results: report.Results = defaultdict(list)
    begin = setups(stage)

    def note(name: str, figure: str, value: float) -> None:
        results[name, figure].append(value)
        print(f"{name} {figure}: {value:,.1f}", file=sys.stderr)

    for figure, load, names in SPEEDS:
        if figure in (only or [figure]):
            with ExitStack() as stack:
                running = [(name, stack.enter_context(begin[name]())) for name in names]
                for _, subject in running:
                    load(subject)  # to warm up
                for number in range(rounds):
                    for name, subject in running[:: -1 if number % 2 else 1]:
                        note(name, figure, load(subject))
    for figure, load, names in SIZES:
        for name in names if figure in (only or [figure]) else ():
            with begin[name]() as subject:
                note(name, figure, load(subject))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=[*(figure for figure, _, _ in SPEEDS + SIZES), "launches"])
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the request rates, as SVG")
    options = parser.parse_args()
    os.environ["PATH"] = f"{subjects.RUNSC_FOLDER}:{os.environ['PATH']}"

    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder, (stage := Stage(Path(folder))).server():
        add_files(stage)
        results = dict(measure(stage, options.rounds, options.only))
        print("\n".join(report.lines(results)))
        if "launches" in (options.only or ["launches"]):
            print("", *launches.lines(stage), sep="\n")
    if options.chart:
        options.chart.write_text(chart("HTTPS requests a second, on one core", report.rates(results)))


if __name__ == "__main__":
    main()
