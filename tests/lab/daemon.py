"""Driving the real `gatekeeper` command."""

import itertools
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from gatekeeper.sandbox.environment import PATH
from tests.lab.preloaded import INHERITED, Forked, Template
from tests.lab.sandbox import Sandbox
from tests.lab.waiting import eventually
from tests.lab.world import NAME_SERVER, OPENED, World

COMMAND = str(Path(sys.executable).with_name("gatekeeper"))
TOKEN = "canary-5d41402abc4b2a76b9719d911017c592"  # the daemon's $FORGE_TOKEN
_NOTICE_IN_A_LINE = re.compile(r"(?m)^(?!gatekeeper: )(.+?)(gatekeeper: (?:refused|held|failed|observed) .*\n)")


def untangled(errors: str) -> str:
    """Standard error, with each of `run`'s notices before the line of the command's that it interrupted."""
    while (moved := _NOTICE_IN_A_LINE.sub(r"\2\1", errors)) != errors:
        errors = moved
    return errors


class Gatekeeper:
    """The command, with a state directory in `folder`. Given a template, it is forked from that where it can be."""

    def __init__(self, world: World, folder: Path, template: Template | None = None, afresh=()):
        self.world = world
        self._template = template
        self._afresh = afresh  # the commands that are not to be forked
        self.folder = folder
        self.program = [COMMAND]
        self.state = folder / "state"
        self.environment = {
            "PATH": PATH,  # with none of the toolchains of whoever runs the tests
            "GATEKEEPER_STATE_DIR": str(self.state),
            "FORGE_TOKEN": TOKEN,
            **INHERITED,
        }
        self._processes = []
        self._serials = itertools.count()

    def __call__(
        self, *arguments, capture_output=True, check=False, timeout=120, text=True, **options
    ) -> subprocess.CompletedProcess:
        """Run the command to its end, as `subprocess.run` does."""
        typed = options.pop("input", None)
        options.setdefault("stdin", subprocess.DEVNULL if typed is None else subprocess.PIPE)
        if capture_output:
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self._open(*arguments, text=text, **options) as process:
            try:
                output = process.communicate(typed, timeout)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(process.args, process.returncode, *output)
        if isinstance(done.stderr, str):
            done.stderr = untangled(done.stderr)
        assert not (check and done.returncode), done
        return done

    def start(self, *arguments, **options) -> subprocess.Popen:
        process = self._open(*arguments, **options)
        self._processes.append(process)
        return process

    def _open(self, *arguments, env=None, **options) -> subprocess.Popen:
        words, options["env"] = [*self.program, *map(str, arguments)], self.environment | (env or {})
        if self._template and set(words).isdisjoint(self._afresh) and self._template.can_start(words, **options):
            return Forked(self._template, words, **options)
        return subprocess.Popen(words, **options)

    def config(self, text: str) -> Path:
        """Write a configuration. Unless it has an `upstream` of its own, it gets the lab's."""
        text = textwrap.dedent(text)
        if "upstream:" not in text:
            text += textwrap.dedent(f"""
                upstream:
                  nameservers: [{NAME_SERVER}]
                  ca_files: [{self.world.root_file}]
                  private: [{OPENED}]
                  metadata: [{self.world.cloud.address}]
                """)
        path = self.folder / f"gatekeeper-{next(self._serials)}.yaml"
        path.write_text(text)
        return path

    def serve(self, config: str, env=None, **options) -> "Daemon":
        errors = self.folder / f"serve-{next(self._serials)}.stderr"
        with errors.open("w") as file:
            process = self.start("serve", "-c", self.config(config), env=env, stderr=file, **options)
        eventually(lambda: "gatekeeper: ready" in errors.read_text() or process.poll() is not None, 60)
        assert process.poll() is None, errors.read_text()
        return Daemon(self, process, errors)

    def sandbox(self, *flags, **options) -> Sandbox:
        """A sandbox that stays up. Without -c or --allow among the flags it joins the daemon."""
        errors = self.folder / f"run-{next(self._serials)}.stderr"
        with errors.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            return Sandbox(self.start("run", *flags, "--", "sh", **pipes, **options), errors)

    def records(self, file="audit.jsonl", **wanted) -> list[dict]:
        """The lines that have all the wanted values. Checkpoints come at any time, so they must be asked for."""
        lines = (self.state / file).read_text().split("\n")[:-1]
        lines = [line for line in lines if wanted.get("kind") == "checkpoint" or '"kind":"checkpoint"' not in line]
        return [r for r in map(json.loads, lines) if all(r.get(name) == value for name, value in wanted.items())]

    def crossings(self, **wanted) -> list[dict]:
        """The first line of each crossing: its verdict."""
        return [record for record in self.records(**wanted) if "reason" in record]

    def outcomes(self, **wanted) -> list[dict]:
        """The second line of each crossing. It is written just after the client has its answer."""
        return [record for record in self.records(**wanted) if "bytes_sent" in record]

    def violations(self, **wanted) -> list[dict]:
        return self.records("violations.jsonl", **wanted)

    def approvals(self) -> list[dict]:
        return json.loads(self("approvals", "list", "--json").stdout)

    def approve(self, approval: str):
        done = self("approvals", "approve", approval)
        assert done.returncode == 0, done.stderr

    def stop_all(self):
        for process in reversed(self._processes):
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()
                for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                    pipe.close()

    def close(self):
        self.stop_all()
        # A traceback means that some input reached code that did not expect it.
        for errors in self.folder.glob("*.stderr"):
            assert "Traceback" not in errors.read_text(), errors.read_text()


class Daemon:
    """A running `gatekeeper serve`. It also has every method of the command that started it."""

    def __init__(self, command: Gatekeeper, process: subprocess.Popen, errors: Path):
        self.command = command
        self.process = process
        self.errors = errors

    def __getattr__(self, name):
        return getattr(self.command, name)

    def reload(self, config: str) -> subprocess.CompletedProcess:
        self.command.config(config).replace(self.process.args[-1])
        return self.command("reload")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0

    def pids(self) -> dict[str, int]:
        """Of several proxies or brokers, those that serve the first sandbox."""
        status = json.loads(self.command("status", "--json").stdout)
        return {process["role"]: process["pid"] for process in reversed(status["processes"])}
