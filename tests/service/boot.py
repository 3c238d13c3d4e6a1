"""The installed unit, under a real systemd. `make test-boot` runs this, as root.

The container joins the lab's sealed network, so the daemon in it reaches the lab's servers and nothing else.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.waiting import eventually
from tests.lab.world import NAME_SERVER, OPENED

CHECKOUT = Path(__file__).parents[2]
TOKEN = "a-token-that-only-systemd-hands-over"
CONFIG = f"""
upstream: {{ca_files: [root.pem], private: [{OPENED}]}}
launchers: [{{group: gatekeeper}}]
daemon: {{proxies: 2, metrics: "127.0.0.1:9470"}}
credentials:
  forge: {{from: "systemd:gatekeeper_forge", hosts: [api.forge.test]}}
  other: {{from: "exec:echo a-token-from-a-command", hosts: [api.other.test]}}
notify: [{{type: syslog}}]
rules:
  - {{name: docs, hosts: [docs.forge.test]}}
  - {{name: api, hosts: [api.forge.test], when: 'request.method == "GET"', credential: forge, http2: true}}
  - {{name: other, hosts: [api.other.test], credential: other}}
"""
CURL = "curl -sS --max-time 60"

pytestmark = pytest.mark.timeout(600)


class Host:
    def __init__(self, root, init):
        self.root = root
        self._enter = ["nsenter", f"--target={init}", "--all", "env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]

    def words(self, script, user="root"):
        return [*self._enter, "runuser", "-u", user, "--", "sh", "-c", script]

    def attempt(self, script, user="root"):
        return subprocess.run(self.words(script, user), capture_output=True, text=True, input="")

    def sh(self, script, user="root"):
        done = self.attempt(script, user)
        assert done.returncode == 0, done.stdout + done.stderr + self.attempt("journalctl -n30 -u gatekeeper").stdout
        return done.stdout

    def unit(self, name):
        return self.sh(f"systemctl show --value -p {name} gatekeeper").strip()

    def configure(self, text):
        (self.root / "etc/gatekeeper/gatekeeper.yaml").write_text(text)

    def pids(self):
        return {each["role"]: each["pid"] for each in json.loads(self.sh("gatekeeper status --json"))["processes"]}

    @contextlib.contextmanager
    def sandbox(self, user):
        """Gives a function that fetches a URL from inside."""
        loop = f'while read -r url; do echo "$({CURL} "$url" 2>&1)"; done'
        words = self.words(f"gatekeeper run -- sh -c {shlex.quote(loop)}", user)
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def fetch(url):
                print(url, file=process.stdin, flush=True)
                return process.stdout.readline().strip()

            yield fetch


@contextlib.contextmanager
def own_cgroups():
    """systemd-nspawn and its guest make cgroups beneath the one they start in."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path for _, name, path in lines}
    mounts = {"name=systemd": "systemd", "": "unified"} if "name=systemd" in own else {"": ""}
    folders = [Path(f"/sys/fs/cgroup/{mount}{own[name]}/boot-{os.getpid()}") for name, mount in mounts.items()]
    for folder in folders:
        folder.mkdir()
    try:
        yield folders
    finally:
        for folder in folders:
            for each, _, _ in folder.walk(top_down=False):
                each.rmdir()


@pytest.fixture(scope="module")
def booted(tmp_path_factory, sealed_world):
    root = tmp_path_factory.mktemp("boot") / "root"
    subprocess.run(["cp", "-a", CHECKOUT / "build/boot", root], check=True)
    where = {"DESTDIR": str(root), "PREFIX": "/usr/local"}
    subprocess.run([CHECKOUT / "scripts/install-host"], env=os.environ | where, check=True)
    (root / "etc/resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
    (root / "etc/gatekeeper/root.pem").write_bytes(sealed_world.root_file.read_bytes())
    options = "--quiet --boot --register=no --keep-unit --resolv-conf=off --link-journal=no --console=passive"
    words = ["env", "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1", "systemd-nspawn", *options.split()]
    words += ["--capability=CAP_NET_ADMIN", f"--directory={root}"]
    with own_cgroups() as folders:
        enter = "".join(f"echo $$ >{folder}/cgroup.procs; " for folder in folders)
        with subprocess.Popen(["sh", "-ec", f"{enter}exec {shlex.join(words)}"], stdin=subprocess.DEVNULL) as nspawn:

            def init():
                assert nspawn.poll() is None, "systemd-nspawn ended"
                for pid in Path(f"/proc/{nspawn.pid}/task/{nspawn.pid}/children").read_text().split():
                    with contextlib.suppress(OSError):
                        if (
                            Path(f"/proc/{pid}/root/run/systemd/private").exists()
                            and Path(f"/proc/{pid}/comm").read_text() == "systemd\n"
                        ):
                            return int(pid)
                return None

            try:
                host = Host(root, pid := eventually(init))
            except BaseException:
                nspawn.kill()
                raise
            try:
                host.attempt("systemctl is-system-running --wait")
                host.sh("useradd -m -G gatekeeper launcher && useradd -m stranger")
                host.sh("systemctl enable --now gatekeeper")
                host.sh("gatekeeper run -- true", "launcher")  # with the configuration as installed
                (root / "etc/gatekeeper/credentials/forge").write_text(TOKEN)
                host.configure(CONFIG)
                host.sh("systemctl restart gatekeeper")
                yield host
            finally:
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def host(booted, world):
    yield booted
    booted.configure(CONFIG)
    booted.sh("systemctl reset-failed gatekeeper; systemctl reload-or-restart gatekeeper")


@pytest.mark.parametrize("user", ["root", "launcher"])
def test_a_joined_sandbox_is_guarded(host, world, user):
    with host.sandbox(user) as fetch:
        for name in ("docs.forge.test", "api.forge.test", "api.other.test"):
            assert fetch(f"https://{name}/") == f"hello from {name}"
        assert "Could not resolve" in fetch("https://paste.example/")
    assert world.forge.requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"
    assert world.other.requests[-1].headers["Authorization"] == "Bearer a-token-from-a-command"
    assert json.loads(host.sh("tail -n1 /var/lib/gatekeeper/violations.jsonl"))["user"] == user
    eventually(lambda: "paste.example" in host.sh("journalctl"))


def test_the_workers_take_their_accounts_and_the_supervisor_is_confined(host):
    pids = host.pids()
    supervisor = pids.pop("supervisor")
    owners = {role: host.sh(f"id -nu $(grep ^Uid /proc/{pid}/status | cut -f2)").strip() for role, pid in pids.items()}
    assert owners == {role: f"gatekeeper-{role}" for role in ("proxy", "broker", "control", "chat")}
    own, inits = (dict(re.findall(r"(\w+):\t(.*)", host.sh(f"cat /proc/{pid}/status"))) for pid in (supervisor, 1))
    assert (own["NoNewPrivs"], int(own["CapBnd"], 16).bit_count()) == ("1", 10)
    assert int(own["Seccomp_filters"]) > int(inits["Seccomp_filters"])
    cgroups = f"/proc/{supervisor}/root/sys/fs/cgroup/system.slice"
    host.sh(f"mkdir {cgroups}/gatekeeper.service/child && rmdir {cgroups}/gatekeeper.service/child")
    assert "Read-only" in host.attempt(f"mkdir {cgroups}/sibling").stderr
    assert "Read-only" in host.attempt(f"touch /proc/{supervisor}/root/etc/written").stderr
    assert host.sh(f"{CURL} http://127.0.0.1:9470/healthz") == "ok\n"


def test_only_the_group_may_launch_and_only_root_may_read(host):
    assert "in no group" in host.attempt("gatekeeper run -- true", "stranger").stderr
    for path in ("/var/lib/gatekeeper/audit.jsonl", "/var/lib/gatekeeper/keys/ca.pem", "/etc/gatekeeper/credentials"):
        assert "Permission denied" in host.attempt(f"cat {path}", "launcher").stderr


def test_a_reload_reaches_a_running_sandbox_and_a_bad_one_fails(host):
    pid = host.unit("MainPID")
    with host.sandbox("launcher") as fetch:
        assert "Could not resolve" in fetch("https://other.test/")
        host.configure(CONFIG + "  - {name: more, hosts: [other.test]}\n")
        host.sh("systemctl reload gatekeeper")
        assert fetch("https://other.test/") == "hello from other.test"
        host.configure("rules: [")
        assert host.attempt("systemctl reload gatekeeper").returncode != 0
        assert fetch("https://other.test/") == "hello from other.test"
    assert (host.unit("MainPID"), host.unit("ActiveState")) == (pid, "active")


def test_sandboxes_outlive_a_restart_and_have_no_network_while_it_is_stopped(host):
    url, greeting = "https://api.forge.test/", "hello from api.forge.test"
    with host.sandbox("root") as first, host.sandbox("launcher") as second:
        assert [first(url), second(url)] == [greeting] * 2
        host.sh("systemctl restart gatekeeper")
        assert [first(url), second(url)] == [greeting] * 2
        host.sh("systemctl stop gatekeeper")
        assert host.unit("Result") == "success"
        assert [first(url)[:5], second(url)[:5]] == ["curl:"] * 2
        host.sh("systemctl start gatekeeper")
        assert [first(url), second(url)] == [greeting] * 2


def test_a_namespace_named_after_the_start_is_attached_and_found_again(host):
    host.sh("ip netns add named && gatekeeper attach --netns /run/netns/named && systemctl restart gatekeeper")
    assert host.sh(f"ip netns exec named {CURL} http://docs.forge.test/") == "hello from docs.forge.test\n"


def test_the_watchdog_replaces_a_hung_supervisor(host):
    pid = host.unit("MainPID")
    with host.sandbox("launcher") as fetch:
        assert fetch("https://docs.forge.test/") == "hello from docs.forge.test"
        host.sh(f"kill -STOP {pid}; while kill -0 {pid}; do sleep 1; done")
        eventually(lambda: host.unit("MainPID") not in ("0", pid) and host.unit("ActiveState") == "active")
        assert fetch("https://docs.forge.test/") == "hello from docs.forge.test"
    assert "Watchdog timeout" in host.sh("journalctl -u gatekeeper")
