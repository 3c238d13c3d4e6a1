"""gatekeeper beside its peers, in one run. Run it as root, or through `make bench`."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from bench import loads, subjects
from bench.stage import Stage

type Setup = tuple[str, Callable[[], AbstractContextManager[Any]], dict[str, Callable[[Any], float]]]

# What is measured, of ours and of a peer; and the target for ours divided by theirs.
ROWS = [
    ("Terminated, requests/s", "terminated rate", "Squid rate", "at least 1"),
    ("", "terminated rate", "mitmproxy rate", "at least 12"),
    ("", "terminated rate", "nginx rate", ""),
    ("Brokered, requests/s", "brokered rate", "mitmproxy with an add-on rate", "at least 6"),
    ("Median latency, µs", "terminated latency", "nginx latency", "at most 2"),
    ("Tunnel, CPU ms per GiB", "tunnelled bulk", "nginx stream bulk", "at most 1"),
    ("New connections/s, tunnelled", "tunnelled connections", "nginx stream connections", "at least 0.5"),
    ("New connections/s, terminated", "terminated connections", "nginx connections", "at least 0.5"),
    ("HTTP/2, requests/s", "terminated http2", "mitmproxy http2", "at least 1"),
    ("HTTP/2 behind a small window, MiB", "terminated window", "mitmproxy window", ""),
    ("DNS answers/s", "tunnelled answers", "dnsmasq answers", "at least 0.25"),
    ("`run -- true` joined, ms", "tunnelled start", "sandbox-runtime start", "at most 0.5"),
    ("`run -- true` private, ms", "private start", "sandbox-runtime start", "at most 2"),
    ("10,000 rules, requests/s", "10,000 rules rate", "10 rules rate", "at least 0.9"),
    ("250 sandboxes, requests/s", "250 sandboxes rate", "10 sandboxes rate", "at least 0.9"),
]


def setups(stage: Stage) -> list[Setup]:
    ours, rate = partial(subjects.gatekeeper, stage), {"rate": loads.requests_per_second}
    new, memory = {"connections": loads.connections_per_second}, {"memory": loads.idle_memory}
    terminating = {**rate, "latency": loads.median_latency, **new}
    tunnelling = {"bulk": loads.cpu_per_gibibyte, **new}
    http2 = {"http2": loads.http2_requests_per_second, "window": loads.growth_behind_small_window}
    return [
        ("terminated", partial(ours, subjects.TERMINATED), {**memory, **terminating, **http2}),
        ("Squid", partial(subjects.squid, stage), {**rate}),
        ("nginx", partial(subjects.nginx, stage, terminating=True), {**terminating}),
        ("mitmproxy", partial(subjects.mitmproxy, stage), {**rate, **http2}),
        ("brokered", partial(ours, subjects.BROKERED), {**rate, "growth": loads.growth_in_transfer}),
        ("mitmproxy with an add-on", partial(subjects.mitmproxy, stage, adding_header=True), {**rate}),
        (
            "tunnelled",
            partial(ours, subjects.TUNNELLED),
            {**tunnelling, "answers": loads.answers_per_second, "start": loads.joined_start},
        ),
        ("nginx stream", partial(subjects.nginx, stage, terminating=False), {**tunnelling}),
        ("dnsmasq", partial(subjects.dnsmasq, stage), {"answers": loads.answers_per_second}),
        ("private", partial(nullcontext, stage), {"start": loads.private_start}),
        ("sandbox-runtime", partial(nullcontext, stage), {"start": loads.sandbox_runtime_start}),
        ("10,000 rules", partial(ours, subjects.TERMINATED, rules=10_000), {**rate}),
        ("250 sandboxes", partial(ours, subjects.TERMINATED, sandboxes=250), {**memory, **rate}),
    ]


def table(medians: dict[str, float]) -> Iterator[str]:
    medians |= {f"10 {what} rate": medians["terminated rate"] for what in ("rules", "sandboxes")}
    yield "| Work | gatekeeper | Beside | Theirs | Ratio | Target | Met |\n|---|---|---|---|---|---|---|"
    for work, ours, theirs, target in ROWS:
        ratio, bound = medians[ours] / medians[theirs], float(target.split()[-1]) if target else 0
        met = "" if not target else "yes" if (ratio >= bound if "least" in target else ratio <= bound) else "no"
        figures = f"{medians[ours]:,.0f} | {theirs.rpartition(' ')[0]} | {medians[theirs]:,.0f}"
        yield f"| {work} | {figures} | {ratio:.2f} | {target} | {met} |"
    each = (medians["250 sandboxes memory"] - medians["terminated memory"]) / 240
    yield f"\nIdle, all processes: {medians['terminated memory']:.0f} MiB (PSS); {each:.2f} MiB for each idle sandbox."
    yield f"Growth through a brokered 1 GiB download: {medians['brokered growth']:.1f} MiB."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", action="append", metavar="SET-UP", help="measure only this; prints no table")
    options = parser.parse_args()

    results: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder, (stage := Stage(Path(folder))).server():
        for _ in range(options.runs):  # they take turns, so that a busy spell falls on all
            for name, begin, measures in setups(stage):
                with begin() if name in (options.only or [name]) else nullcontext() as subject:
                    for figure, measure in measures.items() if subject else ():
                        results[f"{name} {figure}"].append(value := measure(subject))
                        print(f"{name} {figure}: {value:,.1f}", file=sys.stderr)
    if not options.only:
        print("\n".join(table({name: statistics.median(values) for name, values in results.items()})))


if __name__ == "__main__":
    main()
