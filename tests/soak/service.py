"""The daemon, run as a service manager would run it, and its rules."""

import contextlib
import os
import re
import signal
from pathlib import Path

from gatekeeper.audit.reader import read_all
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages.commands import GetStatus, Reload, Reloaded, Status
from tests.lab.browser import LISTEN
from tests.lab.chat import SECRETS, WEBHOOK
from tests.lab.collector import URL as COLLECTOR
from tests.lab.daemon import Gatekeeper
from tests.lab.metrics import METRICS, metrics
from tests.lab.processes import descendants, is_running, status_of
from tests.soak.evidence import BROKERED, ROLES, TERMINATED, TUNNELLED, Census, Usage
from tests.soak.hub import URL as HUB

APPROVER = "U012LEAD"

_RULES = f"""
    credentials:
      forge: {{from: env:FORGE_TOKEN, hosts: [{BROKERED}], env: FORGE_TOKEN}}
    rules:
      - {{name: tunnels, hosts: ["*{TUNNELLED}"], tls: passthrough}}
      - {{name: docs, hosts: [{TERMINATED}], paths: [/open/**, /edition-EDITION/**], http2: true}}
      - {{name: api, hosts: [{BROKERED}], paths: [/open/**, /edition-EDITION/**], credential: forge}}
      - {{name: ask-docs, hosts: [{TERMINATED}], paths: [/ask/**], action: ask}}
      - {{name: ask-api, hosts: [{BROKERED}], paths: [/ask/**], action: ask, credential: forge}}
      - {{name: private, hosts: [{TERMINATED}, {BROKERED}], paths: [/private/**], marks: [private]}}
      - {{name: public, hosts: [{TERMINATED}, {BROKERED}], paths: [/public/**], when: '!("private" in sandbox.marks)'}}
      - {{name: keyed, hosts: [{BROKERED}], paths: [/private/**, /ample/**, /tight/**], credential: forge}}
      - {{name: ample, hosts: [{TERMINATED}, {BROKERED}], paths: [/ample/**], budget: {{usd: 9999/d, per: principal}}}}
      - {{name: tight, hosts: [{TERMINATED}, {BROKERED}], paths: [/tight/**], budget: {{usd: 0.25}}}}
    prices: {{m: {{input: 100, output: 600, cache_read: 50}}}}
    export: [{{type: otlp, name: store, url: "{COLLECTOR}"}}]
    hub: {{url: "{HUB}", token: env:HUB_TOKEN}}
    dns: {{budget_bits: 10000000}}
    approvals: {{request_ttl: 1m, max_announced: 32}}
    people: {{lead: {{chat: {APPROVER}, user: root}}}}
    approvers: [lead]
    notify: [{{{WEBHOOK}}}]
    web: {{listen: "{LISTEN}"}}
    daemon: {{proxies: 2, drain: 1s, metrics: "{METRICS}"}}
"""


class Service:
    def __init__(self, command: Gatekeeper, settings: str, hub_token: str):
        self.state = StateDir(command.state)
        self.loaded = 1  # of the file. Each allows one zone that the next does not.
        self.in_force = 1  # the daemon has said that it has this edition, or a later one
        self.process = None
        self._command = command
        self._variables = SECRETS | {"HUB_TOKEN": hub_token}
        self._output = command.folder / "serve.stderr"
        self._printed_before = 0
        self._rules = f"{_RULES}    {settings}\n"
        self._file = command.config(self._rules.replace("EDITION", "1"))

    def start(self):
        with self._output.open("a") as output:
            self._printed_before = output.tell()
            self.process = self._command.start("serve", "-c", self._file, env=self._variables, stderr=output)

    def printed(self) -> str:
        """Since the last start."""
        return self._output.read_bytes()[self._printed_before :].decode()

    def lines_with(self, pattern: bytes) -> set[tuple[int, bytes]]:
        """Of its output, with their numbers, and of its current file of records."""
        lines = list(enumerate(self._output.read_bytes().split(b"\n")))
        with contextlib.suppress(FileNotFoundError):
            lines += ((0, line) for line in self.state.audit.read_bytes().split(b"\n")[:-1])
        return {each for each in lines if re.search(pattern, each[1])}

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def call(self, message, reply):
        with Client(self.state.serve_socket) as client:
            return client.call(message, reply)

    def status(self) -> Status | None:
        """None unless every process answers, and the hub is connected."""
        with contextlib.suppress(GatekeeperError):
            if (status := self.call(GetStatus(), Status)).ready and status.hub_replicas:
                return status
        return None

    def edit(self):
        self.loaded += 1
        self._command.config(self._rules.replace("EDITION", str(self.loaded))).replace(self._file)

    def reload(self) -> bool:
        self.edit()
        with contextlib.suppress(GatekeeperError):
            if self.call(Reload(""), Reloaded).is_loaded:
                self.in_force = self.loaded
        return self.in_force == self.loaded

    def pids(self, role) -> list[int]:
        """From the kernel, so that a process which is only just starting is among them."""
        if role == "supervisor":
            return [self.process.pid] if self.process.poll() is None else []
        return [
            pid
            for pid in descendants(self.process.pid)
            if f"gatekeeper.daemon.{role}" in _words(pid) and is_running(pid)
        ]

    def kill(self, pid) -> bool:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            return True
        return False

    def census(self) -> Census:
        scraped = metrics()
        blocks = {role: 0 if role == "supervisor" else int(scraped["heap_blocks", role]) for role in ROLES}
        return {role: _usage(tuple(self.pids(role)), blocks[role]) for role in ROLES}

    def records(self) -> list[dict]:
        return list(read_all(self.state, self.state.audit, lambda *_: None))  # `log verify` judges torn lines

    def chain_problem(self) -> str:
        done = self._command("log", "verify")
        return f"status {done.returncode}: {done.stdout}{done.stderr}" if done.returncode else ""


def _words(pid) -> list[str]:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return []


def _usage(pids, blocks) -> Usage:
    memory = sum(int(status_of(pid)["VmRSS"].split()[0]) << 10 for pid in pids)
    return Usage(pids, memory, sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids), blocks)
