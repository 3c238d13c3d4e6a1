"""gatekeeper's terminated HTTP/2 lane beside plain mitmproxy. Run as root: python -m bench.http2 MITMDUMP"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from bench.stage import LARGE_BYTES, SMALL_BYTES, Stage, Subject, program

CONNECTIONS = 4
STREAMS = 16  # at once, on each connection
WARM_UP_REQUESTS = 500
SLOW_BYTES_PER_SECOND = 1 << 20
SMALL_WINDOW_BITS = 10
SLOW_SECONDS = 8

type Figures = dict[str, float]


def cpu_seconds(subject: Subject) -> float:
    """User and system time of all the proxy's processes."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in subject.pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in fields) / os.sysconf("SC_CLK_TCK")


def memory_mib(subject: Subject, field: str) -> float:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in subject.pids)
    return sum(int(_find(rf"{field}:\s+(\d+) kB", status)) for status in statuses) / 1024


def check_protocols(subject: Subject) -> None:
    """Both hops must be HTTP/2, or the figures would be about something else."""
    report = "%{http_code} %{http_version} %header{served-over}"
    done = subject.client("curl", "-sSk", "--http2", "-o", "/dev/null", "-w", report, f"{subject.url}/small")
    if done.stdout != "200 2 HTTP/2.0":
        sys.exit(f"expected HTTP/2 on both hops: {done.stdout} {done.stderr}")


def load(subject: Subject, requests: int) -> float:
    """Requests per second. Every one must succeed, with its whole body."""
    done = subject.client("h2load", f"-n{requests}", f"-c{CONNECTIONS}", f"-m{STREAMS}", f"{subject.url}/small")
    output = done.stdout + done.stderr
    counts = int(_find(r"status codes: (\d+) 2xx", output)), int(_find(r"\((\d+)\) data", output))
    if counts != (requests, requests * SMALL_BYTES):
        sys.exit(f"some requests failed:\n{output}")
    return float(_find(r"finished in \S+ ([\d.]+) req/s", output))


def small_replies(subject: Subject, requests: int) -> Figures:
    load(subject, WARM_UP_REQUESTS)
    before = cpu_seconds(subject)
    rate = load(subject, requests)
    return {"requests/s": rate, "CPU per request, µs": (cpu_seconds(subject) - before) / requests * 1e6}


def slow_socket(subject: Subject) -> Figures:
    """The reader's window is large, and it is slow to empty its socket."""
    before = _forget_peak(subject)
    pace = ["--limit-rate", str(SLOW_BYTES_PER_SECOND), "--max-time", str(SLOW_SECONDS)]
    done = subject.client(
        "curl", "-sk", "--http2", *pace, "-o", "/dev/null", "-w", "%{size_download}", f"{subject.url}/large"
    )
    _check_partial(int(done.stdout))
    return {"memory growth, slow socket, MiB": memory_mib(subject, "VmHWM") - before}


def small_window(subject: Subject) -> Figures:
    """The reader empties its socket at once, and is slow to reopen the stream's window."""
    before = _forget_peak(subject)
    done = subject.client("h2load", f"-w{SMALL_WINDOW_BITS}", f"-D{SLOW_SECONDS}", f"{subject.url}/large")
    _check_partial(int(_find(r"\((\d+)\) data", done.stdout)))
    return {"memory growth, small window, MiB": memory_mib(subject, "VmHWM") - before}


def _forget_peak(subject: Subject) -> float:
    for pid in subject.pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory_mib(subject, "VmRSS")


def _check_partial(received: int) -> None:
    if not 0 < received < LARGE_BYTES:
        sys.exit(f"the slow download should have been under way when it was stopped, but got {received} bytes")


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text) or sys.exit(f"expected {pattern} in:\n{text}")
    return match[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mitmdump", help="the program, from a virtual environment of its own")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=5000, help="in each run")
    options = parser.parse_args()
    for name in ("nginx", "h2load", "curl", options.mitmdump):
        program(name)

    results: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder:
        stage = Stage(Path(folder))
        subjects: dict[str, Callable[[], AbstractContextManager[Subject]]] = {
            "gatekeeper": stage.gatekeeper,
            "mitmproxy": partial(stage.mitmproxy, options.mitmdump),
        }
        with stage.nginx():
            for _ in range(options.runs):  # they take turns, so that a busy spell falls on both
                for name, start in subjects.items():
                    for measure in (partial(small_replies, requests=options.requests), slow_socket, small_window):
                        with start() as subject:
                            check_protocols(subject)
                            for figure, value in measure(subject).items():
                                results[figure, name].append(value)

    print(f"Medians of {options.runs} runs (lowest to highest)")
    for (figure, name), values in sorted(results.items()):
        print(f"{figure:40}{name:12}{statistics.median(values):10,.1f}  ({min(values):,.1f} to {max(values):,.1f})")


if __name__ == "__main__":
    main()
