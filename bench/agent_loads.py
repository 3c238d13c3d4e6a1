"""The measurements of what agents do. As in `loads`, each stops the benchmark if its work was not done in full."""

import json
import os
import subprocess
import sys
import time

from bench import events, mirror
from bench.stage import LARGE_BYTES, TEXT_BYTES, Subject, find

STREAMS = 200
PROMPTS = 200
CONNECTIONS = 500

_QUIET = ("curl", "-sSk", "--http1.1", "-o/dev/null")
# Each starts with an empty cache, in memory on both sides.
_IN_A_COPY = """
export HOME="$(mktemp -d -p /dev/shm)"
trap 'rm -r "$HOME"' EXIT
cp -r "$0/project" "$HOME"
cd "$HOME/project"
"""


def cpu_per_event(subject: Subject) -> float:
    """In microseconds, with the streams' handshakes and records."""
    before, metered = subject.cpu_seconds(), _metered_tokens(subject)
    _read_events(subject)
    spent = subject.cpu_seconds() - before
    deadline = time.monotonic() + 10
    while subject.records and _metered_tokens(subject) - metered < STREAMS * events.EVENTS:
        if time.monotonic() > deadline:
            sys.exit("the streams' usage was not recorded")
        time.sleep(0.2)
    return spent * 1e6 / STREAMS / events.EVENTS


def event_delay(subject: Subject) -> float:
    """The median, in microseconds."""
    return _read_events(subject) * 1000


def cpu_per_prompt(subject: Subject) -> float:
    """In microseconds."""
    body = "-HContent-Type: application/json", "-HExpect:", "--data-binary", f"@{subject.files}/prompt"
    return _cpu_of_requests(subject, "/v1/messages", PROMPTS, *body) * 1e6 / PROMPTS


def cpu_of_connections(subject: Subject) -> float:
    """In milliseconds. Each has a full handshake, and 50 are under way at once."""
    burst = "--parallel", "--parallel-immediate", "--parallel-max", "50", "--no-sessionid", "-HConnection: close"
    return _cpu_of_requests(subject, "/small", CONNECTIONS, *burst) * 1000


def cpu_per_upload(subject: Subject) -> float:
    """In milliseconds for a GiB."""
    before = subject.cpu_seconds()
    words = "-w%{http_code} %{size_upload}", "-HExpect:", f"-T{subject.files}/large", f"{subject.url}/upload"
    if (done := subject.client(*_QUIET, *words)).stdout != f"200 {LARGE_BYTES}":
        sys.exit(f"the upload was cut short: {done.stdout} {done.stderr}")
    return (subject.cpu_seconds() - before) * 1000 * (1 << 30) / LARGE_BYTES


def cpu_per_text(subject: Subject) -> float:
    """In milliseconds for a GiB of text, which the server sends compressed if the subject's URL says so."""
    before = subject.cpu_seconds()
    done = subject.client(*_QUIET, "-w%{size_download}", "-HAccept-Encoding: gzip", f"{subject.url}/text")
    if done.stdout != str(TEXT_BYTES):
        sys.exit(f"expected the whole text, inflated: {done.stdout} {done.stderr}")
    return (subject.cpu_seconds() - before) * 1000 * (1 << 30) / TEXT_BYTES


def npm_install(subject: Subject) -> float:
    install = "npm install --loglevel=error --no-audit --no-update-notifier --fetch-retries=0"
    install += f" --registry {subject.url}/mirror/npm/"
    return _install(subject, install, "node_modules/package*/m0.js")


def uv_sync(subject: Subject) -> float:
    sync = f'"$0/uv" sync -q --no-config --python /usr/bin/python3 --default-index {subject.url}/mirror/simple/'
    return _install(subject, sync, ".venv/lib/*/site-packages/package*/m0.py")


def _install(subject: Subject, command: str, installed: str) -> float:
    """The wall time in milliseconds, on both cores, with the sandbox's start and end."""
    script = f"{_IN_A_COPY}{command} >&2; ls {installed} | wc -l"
    words = [*subject.prefix, "sh", "-ec", script, str(subject.files)]
    began = time.perf_counter()
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
    )
    if done.returncode or done.stdout.strip() != str(mirror.PACKAGES):
        sys.exit(f"not every package was installed: {done.stdout}{done.stderr}")
    return (time.perf_counter() - began) * 1000


def _cpu_of_requests(subject: Subject, path: str, count: int, *options: str) -> float:
    before = subject.cpu_seconds()
    done = subject.client(*_QUIET, "-w%{http_code}\n", *options, f"{subject.url}{path}?[1-{count}]")
    if done.stdout.split() != ["200"] * count:
        sys.exit(f"not every request passed: {done.stdout[-200:]}{done.stderr}")
    return subject.cpu_seconds() - before


def _read_events(subject: Subject) -> float:
    done = subject.client("/usr/bin/python3", f"{subject.files}/events.py", "read", subject.url, str(STREAMS))
    return float(find(rf"^{STREAMS * events.EVENTS} (\S+)", done.stdout + done.stderr))


def _metered_tokens(subject: Subject) -> int:
    lines = subject.records.read_bytes().splitlines() if subject.records else []
    return sum(json.loads(line)["output_tokens"] for line in lines if b'"output_tokens"' in line)
