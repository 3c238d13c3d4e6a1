"""The figures as a table."""

from collections.abc import Iterator
from statistics import median

type Results = dict[tuple[str, str], list[float]]  # by set-up and figure; one value for each round

# The work, its figure, our set-up and the one beside it.
_ROWS = [
    ("Event streams, CPU µs per event", "events", "model calls", "nginx"),
    ("The same, median delay, µs", "delay", "model calls", "direct"),
    ("", "delay", "model calls", "nginx"),
    ("A 500 KB prompt that a rule reads, CPU µs", "prompt", "model calls", "nginx"),
    ("Download, terminated, CPU ms per GiB", "download", "terminated", "nginx"),
    ("Download, brokered, CPU ms per GiB", "download", "brokered", "nginx"),
    ("Upload, brokered, CPU ms per GiB", "upload", "plain rule", "nginx"),
    ("A gzip reply, CPU ms per inflated GiB", "gzip", "compressed", "brokered"),
    ("500 new connections, brokered, CPU ms", "handshakes", "brokered", "nginx"),
    ("`npm install`, ms", "npm", "plain rule", "direct"),
    ("`uv sync`, ms", "uv", "plain rule", "direct"),
    ("Terminated, requests/s", "rate", "terminated", "Squid"),
    ("", "rate", "terminated", "mitmproxy"),
    ("", "rate", "terminated", "nginx"),
    ("Brokered, requests/s", "rate", "brokered", "mitmproxy with an add-on"),
    ("Median latency, µs", "latency", "terminated", "nginx"),
    ("Tunnel, CPU ms per GiB", "bulk", "tunnelled", "nginx stream"),
    ("New connections/s, tunnelled", "connections", "tunnelled", "nginx stream"),
    ("New connections/s, terminated", "connections", "terminated", "nginx"),
    ("HTTP/2, requests/s", "http2", "terminated", "mitmproxy"),
    ("HTTP/2 behind a small window, MiB", "window", "terminated", "mitmproxy"),
    ("DNS answers/s", "answers", "tunnelled", "dnsmasq"),
    ("`run -- true` joined, ms", "start", "joined", "sandbox-runtime"),
    ("`run -- true` private, ms", "start", "private", "sandbox-runtime"),
    ("10,000 rules, requests/s", "scale", "10,000 rules", "ten of each"),
    ("250 sandboxes, requests/s", "scale", "250 sandboxes", "ten of each"),
]
_GVISOR_ROWS = [
    ("`run -- true` joined, ms", "gvisor-start", "gVisor joined", "joined"),
    ("The same, CPU ms", "gvisor-start-cpu", "gVisor joined", "joined"),
    ("Terminated, requests/s", "gvisor-rate", "gVisor terminated", "terminated"),
    ("Tunnel, MiB/s", "gvisor-bulk", "gVisor tunnelled", "tunnelled"),
    ("The same, the sandbox's CPU ms per GiB", "gvisor-bulk-cpu", "gVisor tunnelled", "tunnelled"),
    ("Files and processes, CPU ms", "gvisor-files-cpu", "gVisor files", "files"),
]
_OURS = {"terminated": "gatekeeper", "brokered": "gatekeeper, brokered"}


def lines(results: Results) -> Iterator[str]:
    yield "| Work | gatekeeper | Beside | Theirs | Ratio | Range |\n|---|---|---|---|---|---|"
    for work, figure, name, peer in _ROWS:
        if (name, figure) in results:
            ours, *rest = _compared(results[name, figure], results[peer, figure])
            yield f"| {' | '.join([work, ours, peer, *rest])} |"
    if rows := [row for row in _GVISOR_ROWS if (row[2], row[1]) in results]:
        yield "\n| Work | gVisor | The default | Ratio | Range |\n|---|---|---|---|---|"
        for work, figure, name, peer in rows:
            yield f"| {' | '.join([work, *_compared(results[name, figure], results[peer, figure])])} |"
    if ("ten of each", "memory") in results:
        few, many = results["ten of each", "memory"][0], results["250 sandboxes", "memory"][0]
        yield f"\nIdle, all processes: {few:.0f} MiB (PSS); {(many - few) / 240:.2f} MiB for each idle sandbox."
    if grown := [f"{values[0]:.1f} MiB {name}" for (name, figure), values in results.items() if figure == "growth"]:
        yield f"Growth through a download of 1 GiB: {', '.join(grown)}."


def _compared(ours: list[float], theirs: list[float]) -> list[str]:
    """Both medians, the median ratio and its range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    return [f"{median(ours):,.0f}", f"{median(theirs):,.0f}", f"{median(ratios):.2f}", spread]


def rates(results: Results) -> list[tuple[str, float, bool]]:
    """Each proxy's name and median, and whether it is ours."""
    medians = {name: median(values) for (name, figure), values in results.items() if figure == "rate"}
    return [(_OURS.get(name, name), value, name in _OURS) for name, value in medians.items()]
