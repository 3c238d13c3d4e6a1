"""How long sandboxes wait for their network after a restart of the daemon. Run it as root."""

import argparse
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from dnslib import DNSRecord

from bench.stage import NAME, Stage, Subject, running, start
from bench.subjects import GATEKEEPER
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import GetStatus, Status
from gatekeeper.ipc.messages.launch import Attached, Claims
from gatekeeper.linux import namespaces
from gatekeeper.sandbox.foreign import attachment

_QUERY = DNSRecord.question(NAME).pack()
_PAUSE_SECONDS = 0.1
_PATIENCE_SECONDS = 300


class Restart(NamedTuple):
    """Seconds from the start of `serve`, and the CPU seconds that it and its children had used by the end."""

    first: float
    all: float
    ready: float
    cpu: float


class Probe:
    """A socket in one sandbox. The sandbox has a network once the daemon answers a query with an address."""

    def __init__(self, pid: int) -> None:
        with Path("/proc/self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
            namespaces.enter_network(theirs.fileno())
            try:
                self.socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            finally:
                namespaces.enter_network(ours.fileno())
        self.socket.connect(("127.0.0.1", 53))
        self._is_waiting = False

    def is_served(self) -> bool:
        """Asks again only if the last query was turned away, so that none piles up."""
        try:
            if not self._is_waiting:
                self.socket.send(_QUERY)
            is_answered = bool(DNSRecord.parse(self.socket.recv(512)).rr)
        except (BlockingIOError, ConnectionRefusedError) as error:
            self._is_waiting = isinstance(error, BlockingIOError)
            return False
        self._is_waiting = False
        return is_answered


def moments_served(probes: Sequence[Probe]) -> Iterator[float]:
    waiting, deadline = list(probes), time.monotonic() + _PATIENCE_SECONDS
    while waiting := [probe for probe in waiting if not probe.is_served()]:
        if len(waiting) < len(probes):
            yield time.monotonic()
        if time.monotonic() > deadline:
            raise SystemExit(f"{len(waiting)} sandboxes got no network")
        time.sleep(_PAUSE_SECONDS)
    yield time.monotonic()


@contextmanager
def serving(config: str, state: Path) -> Iterator[subprocess.Popen[bytes]]:
    with running(process := start([*GATEKEEPER, "serve", "-c", config, "--state-dir", str(state)]), lambda: True):
        yield process


def status_of(state: Path) -> Status:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(NoDaemon), Client(state / "control.sock") as client:
            return client.call(GetStatus(), Status)
        time.sleep(_PAUSE_SECONDS)
    raise SystemExit("the daemon did not start")


def restart(config: str, state: Path, probes: Sequence[Probe]) -> Restart:
    began = time.monotonic()
    with serving(config, state) as process:
        moments = list(moments_served(probes))
        pids, ready = [each.pid for each in status_of(state).processes], time.monotonic()
        ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[13:15]
        cpu = Subject(pids, "", state).cpu_seconds() + sum(map(int, ticks)) / 100
    return Restart(moments[0] - began, moments[-1] - began, ready - began, cpu)


def attach_idle(stack: ExitStack, client: Client) -> Probe:
    words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if holder.stdout is not None:
        holder.stdout.readline()
    client.call(attachment(Claims(None, {}), pid=holder.pid), Attached)
    probe = Probe(holder.pid)
    stack.enter_context(probe.socket)
    return probe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandboxes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder, ExitStack() as stack:
        stage, state = Stage(Path(folder)), Path(folder, "state")
        config = stage.write("resume.yaml", f"rules: [{{name: files, hosts: {NAME}}}]\n")
        with serving(config, state):
            status_of(state)
            with Client(state / "control.sock") as client:
                probes = [attach_idle(stack, client) for _ in range(options.sandboxes)]
            list(moments_served(probes))  # so that each has a name to be restored
        rounds = [restart(config, state, probes) for _ in range(options.rounds)]

    print(f"| Seconds after a restart, with {options.sandboxes:,} sandboxes | Median | Range |\n|---|---|---|")
    titles = "The first has its network", "All have", "`status` answers", "CPU time of the daemon"
    for title, values in zip(titles, zip(*rounds, strict=True), strict=True):
        print(f"| {title} | {median(values):.1f} | {min(values):.1f} to {max(values):.1f} |")


if __name__ == "__main__":
    main()
