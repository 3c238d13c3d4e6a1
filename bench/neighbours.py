"""How late one sandbox's streamed events are while another sends costly input: `python -m bench.neighbours`, as root.

The daemon has one core. The events are brokered, 200 a second. Arguments choose among the kinds of input.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from bench import costly, subjects
from bench.indexes import npm_document
from bench.stage import LOAD_CORE, NAME, NGINX_HTTP, Stage, Subject, listening, running, start

# The seconds for each.
KINDS = {"none": 2, "json": 5, "nul": 5, "mcp": 5, "graphql": 4, "form": 4, "git": 4, "cel": 4, "images": 5, "gzip": 4}
KINDS |= {"index": 4, "resets": 4, "tls": 4, "dns": 4, "keys": 5}

_PYTHON = "/usr/bin/python3"  # a sandbox sees the system's
_SINK_PORT = 8444
_SINK = f"""
http {{
    {NGINX_HTTP} access_log off; client_max_body_size 0;
    server {{ listen 127.0.0.1:{_SINK_PORT} ssl; return 200; }}
}}
"""
_TO_SINK = f'credential: key, connect_to: "127.0.0.1:{_SINK_PORT}"'
_RULE = "methods: GET, paths: [/keyed, /small], credential: key, http2: true"
_READING = {
    "/read/json": "request.json.ok == true",
    "/read/mcp": 'mcp.tool == "read"',
    "/read/graphql": 'graphql.operation == "query"',
    "/read/form": '"a" in request.form',
    "/read/cel": "request.json.x.all(each, !request.json.y.contains(each))",
    "/v1/messages": "size(model.server_tools) == 0",
}
_MORE = "".join(
    f"- {{name: read{n}, hosts: {NAME}, methods: POST, paths: {path}, {_TO_SINK}, when: '{condition}'}}\n"
    for n, (path, condition) in enumerate(_READING.items())
)
_MORE += f"""\
- {{name: push, hosts: {NAME}, git: {{repos: a, push: "b*"}}, {_TO_SINK}}}
- {{name: events, hosts: {NAME}, paths: /events, connect_to: "127.0.0.1:{costly.EVENTS_PORT}", credential: key}}
presets: [{{use: npm, with: {{hosts: {NAME}, path: /npm/main, min_age: 1d}}}}]
"""


def _row(daemon: Subject, kind: str, events: Path) -> str:
    done = daemon.client("nice", "-n19", _PYTHON, str(daemon.files / "costly.py"), kind, str(KINDS[kind]))
    if not done.stdout:
        sys.exit(f"{kind}: {done.stderr}")
    title, began, ended, outcomes = json.loads(done.stdout)
    while not (seen := _events(events)) or seen[-1][0] < ended:
        if time.monotonic() > ended + 30:
            sys.exit(f"{kind}: the events have stopped")
        time.sleep(0.1)
    delays = sorted(delay for sent, delay in seen if began <= sent <= ended)
    figures = " | ".join(f"{delays[int(share * (len(delays) - 1))] * 1e3:.1f}" for share in (0.5, 0.99, 1))
    return f"| {title} | {figures} | {', '.join(f'{what}: {count}' for what, count in outcomes.items())} |"


def _events(path: Path) -> list[tuple[float, ...]]:
    return [tuple(map(float, line.split())) for line in path.read_text().split("\n")[:-1]]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="gatekeeper-bench-") as folder:
        stage, events = Stage(Path(folder)), Path(folder, "events")
        program = str(shutil.copy(costly.__file__, stage.folder / "files"))
        (stage.folder / "files/npm/main").mkdir(parents=True)
        (stage.folder / "files/npm/main/large").write_bytes(npm_document(3000, 100))
        source = start([*LOAD_CORE, _PYTHON, program, "serve", str(stage.folder / "server.pem")])
        sink = start([*LOAD_CORE, *stage.nginx_command("sink", _SINK)])
        with (
            running(source, lambda: listening("127.0.0.1", costly.EVENTS_PORT)),
            running(sink, lambda: listening("127.0.0.1", _SINK_PORT)),
            stage.server(),
            subjects.gatekeeper(stage, _RULE, sandboxes=1, more=_MORE) as daemon,
            events.open("w") as output,
        ):
            listener = start([*LOAD_CORE, *daemon.prefix, _PYTHON, program, "listen"], output.fileno())
            with running(listener, lambda: bool(_events(events))):
                print("| The other sandbox sends | Median, ms | 99th percentile | Worst | It was answered |")
                print("|---" * 5 + "|")
                for kind in sys.argv[1:] or KINDS:
                    print(_row(daemon, kind, events), flush=True)


if __name__ == "__main__":
    main()
