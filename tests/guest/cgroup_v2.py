"""Bounds under cgroup v2 and systemd. `make test-guest` runs this, as root in a guest that has no network device."""

import contextlib
import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

CGROUPS = Path("/sys/fs/cgroup")
GATEKEEPER = "/opt/venv/bin/python -m gatekeeper"
LIMITS = "cd /sys/fs/cgroup && cat memory.max pids.max cpu.max"
GIVEN, SEEN = "--memory=64M --pids=32 --cpus=0.5", "67108864\n32\n50000 100000\n"


def until(look):
    deadline = time.monotonic() + 180
    while not (found := look()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.2)
    return found


def leftovers():
    return [folder for folder, _, _ in CGROUPS.walk() if folder.name.startswith("gatekeeper-")]


class Caller:
    """Root in a system service, or a user in a login session, with a daemon of their own."""

    def __init__(self, name):
        self.name = name

    def words(self, script):
        return ["sh", "-c", script] if self.name == "root" else ["runuser", "-l", self.name, "-c", script]

    def sh(self, script):
        return subprocess.run(self.words(script), capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def run(self, flags, script, before=""):
        return self.sh(f"{before} {GATEKEEPER} run {flags} -- sh -c {shlex.quote(script)}")


@pytest.fixture(scope="module", params=["root", "tester"])
def caller(request):
    assert [path.name for path in Path("/sys/class/net").iterdir()] == ["lo"], "run this with `make test-guest`"
    assert (CGROUPS / "cgroup.controllers").exists()
    found = Caller(request.param)
    Path("/run/empty.yaml").write_text("rules: []\n")
    words = found.words(f"echo $$; exec {GATEKEEPER} serve -c /run/empty.yaml 2>&1")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as daemon:
        pid = int(daemon.stdout.readline())
        try:
            assert "ready" in (line := daemon.stdout.readline()), line + daemon.stdout.read()
            yield found
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, 15)


def test_limits_are_read_inside_and_nothing_is_left(caller):
    done = caller.run(GIVEN, f"{LIMITS} && ! echo max 2>/dev/null >pids.max")
    assert (done.returncode, done.stdout) == (0, SEEN), done.stderr
    until(lambda: not leftovers())


def test_memory_and_processes_stop_at_their_limits_and_the_sandbox_lives_on(caller):
    hold = "head -c {} /dev/zero | tail -n1 >/dev/null; echo $?"
    forks = "sh -c 'for _ in $(seq 40); do sleep 60 & done'"
    done = caller.run("--memory=32M --pids=20", f"{hold.format('4M')}; {hold.format('64M')}; {forks}; echo alive")
    assert done.stdout == "0\n137\nalive\n", done.stderr
    assert "killed at the memory limit of 32M" in done.stderr
    assert "fork" in done.stderr.lower()


def test_cpu_is_throttled_with_no_memory_limit(caller):
    """The kernel lets a cgroup with processes enable `cpu` and `pids`, after which its children take no process."""
    done = caller.run("--memory=off --cpus=0.2", "timeout 2 sh -c 'while :; do :; done'; cat /sys/fs/cgroup/cpu.stat")
    assert done.returncode == 0, done.stderr
    assert int(dict(map(str.split, done.stdout.splitlines()))["nr_throttled"]) > 0


def test_a_killed_run_leaves_nothing_and_its_scope_adds_no_limit(caller):
    script = f"echo $$; exec {GATEKEEPER} run --pids=20000 -- sh -c 'setsid sleep 600 & echo up; wait'"
    with subprocess.Popen(caller.words(script), stdout=subprocess.PIPE, text=True) as process:
        pid = int(process.stdout.readline())
        try:
            assert process.stdout.readline() == "up\n"
            [scope] = [folder for folder in leftovers() if folder.suffix == ".scope"]
            most = (scope / "pids.max").read_text()
        finally:
            os.kill(pid, 9)
    until(lambda: not leftovers())
    assert most == "max\n"


def test_the_manager_is_found_without_the_sessions_variables(caller):
    done = caller.run(GIVEN, LIMITS, before="env -u XDG_RUNTIME_DIR -u DBUS_SESSION_BUS_ADDRESS")
    assert done.stdout == SEEN, done.stderr


def test_a_delegated_parent_is_used(caller):
    inner = (
        'own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); mkdir "$own/shell"; echo $$ >"$own/shell/cgroup.procs"; '
        f'{GATEKEEPER} run --cgroup-parent "$own" {GIVEN} -- sh -c "{LIMITS}"; '
        f'{GATEKEEPER} run --cgroup-parent "$own/shell" --memory=off --pids=32 -- true'
    )
    Path("/run/inner").write_text(inner)
    manager = "--system" if caller.name == "root" else "--user"
    done = caller.sh(f"systemd-run {manager} --quiet --scope -p Delegate=yes sh /run/inner")
    assert (done.returncode, done.stdout) == (125, SEEN), done.stderr
    assert "has processes of its own" in done.stderr


def test_a_parent_that_the_user_cannot_enter_is_named(caller):
    (parent := CGROUPS / "lent").mkdir()
    try:
        subprocess.run(["chown", "-R", "tester", parent], check=True)
        done = caller.run(f"--cgroup-parent={parent} --pids=32 --cpus=off", "cat /sys/fs/cgroup/pids.max")
    finally:
        parent.rmdir()
    expected = ("32\n", False) if caller.name == "root" else ("", True)
    assert (done.stdout, "may not move a process" in done.stderr) == expected, done.stderr


def test_verify_reads_the_limits(caller):
    skips = " ".join(f"--skip={name}" for name in ("network", "attribution", "detection"))
    done = caller.sh(f"{GATEKEEPER} verify --no-default-targets {skips}")
    assert done.returncode == 0, done.stdout + done.stderr


def test_doctor_finds_all_that_is_needed(caller):
    done = caller.sh(f"{GATEKEEPER} doctor --json")
    states = {check["name"]: check["state"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, states["cgroups"], states["overlay"]) == (0, "ok", "ok"), done.stdout
