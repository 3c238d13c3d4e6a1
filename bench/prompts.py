"""What a long prompt costs, and what it does to another sandbox: `python -m bench.prompts`, as root."""

import base64
import json
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench import subjects
from bench.mirror import source_text
from bench.stage import Stage, Subject

ROUNDS = 5
REQUESTS = 60
READERS = {
    "Nothing": "methods: [GET, POST]",
    "`model.server_tools`, as the presets do": "when: size(model.server_tools) == 0",
    "`request.json.model`": """when: 'request.method == "GET" || request.json.model == "small"'""",
}


def conversation(turns: int, size: int) -> bytes:
    """An agent's prompt of about so many bytes, in which each turn reads a piece of this project's source."""
    source = source_text()
    messages: list[object] = []
    each = int((size / turns - 270) / 1.05)  # a turn's own keys, and the escapes
    for turn in range(turns):
        use = {"type": "tool_use", "id": f"toolu_{turn}", "name": "Read", "input": {"file_path": f"/src/{turn}.py"}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": source[turn * each : (turn + 1) * each]}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "Let me read that."}, use]})
        messages.append({"role": "user", "content": [result]})
    return json.dumps({"model": "small", "max_tokens": 1000, "messages": messages}, ensure_ascii=False).encode()


def images(count: int, size: int) -> bytes:
    data = base64.b64encode(random.Random(0).randbytes(size * 3 // 4 // count)).decode()
    blocks = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}] * count
    return json.dumps({"model": "small", "messages": [{"role": "user", "content": blocks}]}).encode()


def timed(subject: Subject, path: str, count: int, *options: str) -> list[float]:
    """The seconds that each of some requests on one connection takes."""
    words = ["-sS", "--http1.1", "-o/dev/null", "-w%{http_code} %{time_total}\n", *options]
    done = subject.client("curl", *words, f"{subject.url}{path}?[1-{count}]")
    answers = [line.split() for line in done.stdout.splitlines()]
    if [status for status, _ in answers] != ["200"] * count:
        sys.exit(f"not every request passed: {done.stdout[-200:]}{done.stderr}")
    return [float(seconds) for _, seconds in answers]


def post(subject: Subject, name: str, count: int) -> float:
    """The daemon's CPU seconds for each request."""
    before = subject.cpu_seconds()
    body = ["-HContent-Type: application/json", "-HExpect:", "--data-binary", f"@{subject.files / name}"]
    timed(subject, "/v1/messages", count, *body)
    return (subject.cpu_seconds() - before) / count


def costs(stage: Stage, lane: str, names: list[str]) -> list[str]:
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(subjects.gatekeeper(stage, each + lane, sandboxes=1)) for each in READERS.values()
        ]
        found = []
        for name in names:
            rounds = [[post(daemon, name, REQUESTS) for daemon in daemons] for _ in range(ROUNDS)]
            ratios = (statistics.median(each[at] / each[0] for each in rounds) for at in range(1, len(daemons)))
            unread = statistics.median(each[0] for each in rounds)
            found.append(" | ".join([f"{unread * 1e3:.2f} ms", *(f"{ratio:.2f}" for ratio in ratios)]))
        return found


def delay(stage: Stage, rule: str, name: str) -> float:
    """The longest that one sandbox's small request takes while another sends a prompt again and again."""
    with subjects.gatekeeper(stage, rule, sandboxes=1) as daemon, ThreadPoolExecutor() as pool:
        sending, worst = pool.submit(post, daemon, name, 20), 0.0
        while not sending.done():
            worst = max(worst, *timed(daemon, "/small", 200, "--rate", "100/s")[1:])  # the first has a handshake
        sending.result()
        return worst


def main() -> None:
    shapes = {"one text": conversation(1, 500_000), "150 turns": conversation(150, 500_000)}
    shapes["1,000 turns"] = conversation(1000, 500_000)
    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder:
        stage = Stage(Path(folder))
        for name, body in {**shapes, "images": images(8, 32_000_000)}.items():
            (stage.folder / "files" / name).write_bytes(body)
        with stage.server():
            print("| Lane | 500 KB as |", " | ".join(READERS), "|")
            print("|---" * (len(READERS) + 2) + "|")
            for lane, keys in ("Terminated", ""), ("Brokered", ", credential: key"):
                for name, row in zip(shapes, costs(stage, keys, list(shapes)), strict=True):
                    print(f"| {lane} | {name} | {row} |", flush=True)
            for reader, rule in list(READERS.items())[:2]:
                worst = delay(stage, f"{rule}, credential: key", "images")
                print(f"Beside prompts of 32 MB, of which a rule reads {reader}: at most {worst * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
