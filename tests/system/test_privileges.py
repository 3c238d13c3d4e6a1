"""What each process holds, and what happens when something that gatekeeper needs is missing."""

import contextlib
import os
import re
import resource
import shutil
import signal
from array import array
from itertools import groupby
from pathlib import Path

import pytest

import gatekeeper as package
from gatekeeper.config.load import load
from gatekeeper.config.state_dir import StateDir
from gatekeeper.credentials.sources.checks import check_sources
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.daemon.supervisor.daemon import Supervisor
from gatekeeper.daemon.supervisor.workers import WorkerId
from gatekeeper.ipc.messages.supervisor import OpenSecret, OpenSyslog
from gatekeeper.linux import syscalls
from tests.lab.chat import SECRETS, SLACK, Slack
from tests.lab.collector import URL, Collector
from tests.lab.daemon import TOKEN
from tests.lab.processes import descendants, is_running, status_of, stopped
from tests.lab.users import USER
from tests.lab.waiting import eventually

pytestmark = pytest.mark.exec("serve", "run")  # these look into the processes' memory and environment

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: docs, hosts: [docs.forge.test]}
      - {name: api, hosts: [api.forge.test], credential: forge}
      - {name: deploys, hosts: [deploy.forge.test], action: ask}
"""
WORKERS = ("proxy", "broker", "control")
MOST_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, MOST_FILES))


def memory_holds(pid, wanted: bytes) -> bool:
    """The process is stopped meanwhile, or it could unmap what is about to be read."""
    with stopped(pid), Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        return any(wanted in os.pread(memory.fileno(), size, start) for start, size in writable_memory(pid))


def writable_memory(pid):
    """The start and size of each stretch. The many anonymous pages that were never used are left out."""
    page = os.sysconf("SC_PAGE_SIZE")
    with Path(f"/proc/{pid}/pagemap").open("rb") as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, permissions, _, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in span.split("-"))
            if not permissions.startswith("rw"):
                continue
            entries = array("Q", os.pread(pagemap.fileno(), (end - start) // page * 8, start // page * 8))
            for is_used, pages in groupby(inode != "0" or entry >> 62 > 0 for entry in entries):  # present or swapped
                size = len(list(pages)) * page
                if is_used:
                    yield start, size
                start += size


def capabilities(pid):
    return {int(value, 16) for name, value in status_of(pid).items() if name.startswith("Cap")}


def open_files(pid) -> list[Path]:
    opened = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened.append(descriptor.readlink())
    return opened


def namespace(pid, kind):
    return Path(f"/proc/{pid}/ns/{kind}").readlink()


def test_each_worker_holds_only_what_it_needs(serve, world):
    daemon = serve(CONFIG)
    box, pids = daemon.sandbox(), daemon.pids()
    world.forge.routes["/"] = lambda request: request.reply(TOKEN.encode(), 200, {"X-Echo": TOKEN})
    assert box.get("https://api.forge.test/").status == 200
    assert world.forge.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"

    users = [set(status_of(pids[role])["Uid"].split()) for role in WORKERS]
    assert len(set.union(*users) - {"0"}) == sum(map(len, users)) == len(WORKERS)
    for role in WORKERS:
        status, root = status_of(pids[role]), Path(f"/proc/{pids[role]}/root")
        assert (capabilities(pids[role]), status["NoNewPrivs"], status["Seccomp"]) == ({0}, "1", "2")
        assert "0" not in f"{status['Gid']} {status['Groups']}".split()
        assert b"FORGE_TOKEN" not in Path(f"/proc/{pids[role]}/environ").read_bytes()
        assert not (root / daemon.state.relative_to("/")).exists()
        assert (root / Path(package.__file__).relative_to("/")).exists()

    assert len({namespace(pid, "net") for pid in (pids["proxy"], pids["broker"], pids["control"], box.pid)}) == 4
    for role in ("proxy", "broker"):
        assert Path(f"/proc/{pids[role]}/net/route").read_text().splitlines()[1:] == []
        assert "world" not in Path(f"/proc/{pids[role]}/net/dev").read_text()

    ca_key = (daemon.state / "keys/ca.pem").read_bytes().partition(b"PRIVATE KEY-----\n")[2].split()[1]
    grant_key = bytes.fromhex((daemon.state / "keys/grant.key").read_text().partition(":")[2])
    assert [role for role in WORKERS if memory_holds(pids[role], TOKEN.encode())] == ["broker"]
    assert [role for role in WORKERS if memory_holds(pids[role], grant_key)] == ["control"]
    assert not any(memory_holds(pids[role], ca_key) for role in ("proxy", "control"))
    signing_key = bytes.fromhex((daemon.state / "keys/checkpoints.key").read_text().partition(":")[2])
    assert [role for role in ("supervisor", *WORKERS) if memory_holds(pids[role], signing_key)] == ["supervisor"]
    opened = {path.name for path in open_files(pids["proxy"]) if path.is_relative_to(daemon.state)}
    assert opened == {"audit.jsonl", "violations.jsonl", "records.head"}


def test_a_private_runs_forked_workers_share_no_secret_and_die_with_the_supervisor(gatekeeper, world):
    box = gatekeeper.sandbox("-c", gatekeeper.config(CONFIG), preexec_fn=with_few_files)
    assert box.get("https://api.forge.test/").status == 200
    assert world.forge.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    named = {status_of(pid)["Name"]: pid for pid in descendants(box.process.pid)}
    pids = {role: named[f"gk-{role}"] for role in WORKERS}
    [supervisor] = {int(status_of(pid)["PPid"]) for pid in pids.values()}
    assert int(status_of(supervisor)["PPid"]) == box.process.pid

    grant_key = bytes.fromhex((gatekeeper.state / "keys/grant.key").read_text().partition(":")[2])
    assert [role for role in WORKERS if memory_holds(pids[role], TOKEN.encode())] == ["broker"]
    assert [role for role in WORKERS if memory_holds(pids[role], grant_key)] == ["control"]
    links = [Path(f"/proc/{pid}/fd/0").readlink() for pid in pids.values()]
    for link, pid in zip(links, pids.values(), strict=True):
        assert (capabilities(pid), status_of(pid)["Seccomp"], status_of(pid)["Umask"]) == ({0}, "2", "0077")
        assert re.search(rf"Max open files +{MOST_FILES} ", Path(f"/proc/{pid}/limits").read_text())
        assert set(links) & set(open_files(pid)) == {link}
    assert [pid for pid in (supervisor, *pids.values()) if box.errors in open_files(pid)] == [supervisor]

    os.kill(pids["broker"], signal.SIGKILL)
    eventually(lambda: "the broker process ended with status -9" in box.errors.read_text())
    eventually(lambda: box.curl("--fail", "https://api.forge.test/").status == 0)
    os.kill(pids["proxy"], signal.SIGSTOP)  # so it cannot end itself
    os.kill(supervisor, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids.values())))


@pytest.mark.parametrize("rootless", [False, True])
def test_the_chat_process_is_confined_and_holds_only_its_own_secrets(serve, world, as_user, rootless):
    slack = Slack(world)
    channel = f"    notify: [{{{SLACK}, channel: ops}}]\n"
    daemon = serve(CONFIG + channel, env=SECRETS, preexec_fn=as_user if rootless else None)
    box, pids = daemon.sandbox(preexec_fn=as_user if rootless else None), daemon.pids()
    assert box.get("https://api.forge.test/").status == 200
    assert box.get("https://deploy.forge.test/").status == 403
    slack.showing("Approval needed")

    chat = pids["chat"]
    status, root = status_of(chat), Path(f"/proc/{chat}/root")
    assert (capabilities(chat), status["NoNewPrivs"], status["Seccomp"]) == ({0}, "1", "2")
    assert "0" not in f"{status['Uid']} {status['Gid']} {status['Groups']}".split()
    assert rootless or status["Uid"] not in [status_of(pids[role])["Uid"] for role in WORKERS]
    assert b"canary" not in Path(f"/proc/{chat}/environ").read_bytes()
    assert not any((root / path).exists() for path in (daemon.state.relative_to("/"), "db", "proc"))
    assert [path for path in open_files(chat) if path.is_relative_to(daemon.state)] == []

    ca_key = (daemon.state / "keys/ca.pem").read_bytes().partition(b"PRIVATE KEY-----\n")[2].split()[1]
    grant_key = bytes.fromhex((daemon.state / "keys/grant.key").read_text().partition(":")[2])
    assert not any(memory_holds(chat, secret) for secret in (TOKEN.encode(), ca_key, grant_key))
    token = SECRETS["SLACK_TOKEN"].encode()
    assert [role for role in (*WORKERS, "chat") if memory_holds(pids[role], token)] == ["chat"]


async def test_the_supervisor_opens_no_credential_for_chat(gatekeeper, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", TOKEN)
    monkeypatch.setenv("SLACK_TOKEN", SECRETS["SLACK_TOKEN"])
    config = load(gatekeeper.config(CONFIG + f"    notify: [{{{SLACK}, channel: ops}}]\n"), check_sources)
    supervisor = Supervisor(config, None, StateDir(gatekeeper.state), "host", private=True)
    keys = {"chat": ("notify", 0, "token"), "broker": ("credentials", "forge", "from")}
    assert list(supervisor.handlers(WorkerId("chat"))) == [OpenSecret, OpenSyslog]
    for role, other in [("chat", "broker"), ("broker", "chat")]:
        open_secret = supervisor.handlers(WorkerId(role))[OpenSecret]
        assert b"canary" in (await open_secret(OpenSecret(keys[role]))).file.read_all()
        with pytest.raises(SecretUnavailable):
            await open_secret(OpenSecret(keys[other]))


def test_a_missing_bubblewrap_is_named_with_its_cure(gatekeeper, tmp_path):
    (tmp_path / "bin").mkdir()
    arguments, env = ["run", "--allow", "docs.forge.test", "--", "echo", "ran"], {"PATH": str(tmp_path / "bin")}
    done = gatekeeper(*arguments, env=env)
    assert (done.returncode, done.stdout) == (125, "")
    assert "apt install bubblewrap" in done.stderr
    assert not gatekeeper.state.exists()
    (tmp_path / "bin/bwrap").symlink_to(shutil.which("bwrap"))
    assert gatekeeper(*arguments, env=env).stdout == "ran\n"


@pytest.mark.parametrize("capability", ["CAP_NET_ADMIN", "CAP_SYS_ADMIN"])
def test_a_missing_capability_is_named_with_its_cure(gatekeeper, capability):
    def drop():
        syscalls.prctl(syscalls.PR_CAPBSET_DROP, getattr(syscalls, capability))

    config = gatekeeper.config(CONFIG)
    for arguments, status in [(["serve", "-c", config], 1), (["run", "-c", config, "echo", "ran"], 125)]:
        done = gatekeeper(*arguments, preexec_fn=drop)
        assert (done.returncode, done.stdout) == (status, "")
        assert f"lacks {capability}" in done.stderr
        assert "sudo" in done.stderr
    assert not gatekeeper.state.exists()


def test_a_user_who_may_not_make_namespaces_is_told_the_cure(gatekeeper, as_user):
    def without_namespaces():
        as_user()
        os.unshare(os.CLONE_NEWUSER)  # a user with no id in its namespace may not make another

    done = gatekeeper("run", "--allow", "docs.forge.test", "--", "echo", "ran", preexec_fn=without_namespaces)
    assert (done.returncode, done.stdout) == (125, ""), done.stderr
    assert "user namespaces" in done.stderr
    assert not gatekeeper.state.exists()


@pytest.mark.parametrize("mode", ["private", "joined"])
def test_everything_works_without_root(gatekeeper, world, as_user, mode):
    flags = ["-c", gatekeeper.config(CONFIG)] if mode == "private" else []
    if mode == "joined":
        gatekeeper.serve(CONFIG, preexec_fn=as_user)
    box = gatekeeper.sandbox(*flags, preexec_fn=as_user)
    assert (box.sh("id -u").stdout, status_of(box.pid)["CapEff"].strip("0")) == (f"{USER}\n", "")
    assert "canary" not in box.sh("cat /proc/[0-9]*/environ").stdout
    assert box.curl("https://docs.forge.test/").stdout == "hello from docs.forge.test\n"
    assert box.curl("https://api.forge.test/").status == 0
    assert world.forge.requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"
    assert box.curl("https://other.test/").status != 0
    assert box.curl(f"http://{world.other.address}/").status != 0
    assert eventually(lambda: gatekeeper.violations(host=world.other.address))[0]["user"] == str(USER)
    assert world.other.connections == []

    approval = box.get("https://deploy.forge.test/").json["approval"]["id"]
    assert gatekeeper("approvals", "approve", approval, preexec_fn=as_user).returncode == 0
    assert box.get("https://deploy.forge.test/").status == 200
    started = descendants(box.process.pid)
    box.process.kill()
    eventually(lambda: not any(map(is_running, started)))


def test_root_can_use_an_ordinary_users_daemon(serve, as_user):
    daemon = serve(CONFIG, preexec_fn=as_user)
    for caller in (as_user, None):
        done = daemon.command("status", preexec_fn=caller)
        assert done.returncode == 0, done.stderr


def test_another_user_cannot_use_roots_daemon(serve, as_user):
    daemon = serve(CONFIG)
    approval = daemon.sandbox().get("https://deploy.forge.test/").json["approval"]["id"]
    for arguments in (["status"], ["log"], ["approvals", "list"], ["approvals", "approve", approval], ["run", "true"]):
        done = daemon.command(*arguments, preexec_fn=as_user)
        assert (done.returncode, done.stdout) == (125 if "run" in arguments else 1, "")
        assert "sudo" in done.stderr
    assert [found["state"] for found in daemon.approvals()] == ["pending"]


def test_a_command_run_as_root_cannot_leave_a_setuid_file_or_change_what_root_owns(gatekeeper, tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    box = gatekeeper.sandbox("--allow", "forge.test", "--workspace", workspace)
    assert box.sh("cp /bin/true tool && chmod 750 tool && ./tool > /dev/null").status == 0
    # The device's mode is the one that it has already, so nothing would change even if this were let through.
    for refused in ("chmod u+s tool", "chmod g+s tool", "chmod 666 /dev/null", "unshare --user true"):
        assert box.sh(refused).status != 0, refused
    box.end()
    assert (workspace / "tool").stat().st_mode & 0o7777 == 0o750


def test_the_export_process_is_confined_and_holds_only_its_own_secrets(serve, gatekeeper, world):
    gatekeeper.environment["OTEL_TOKEN"] = "canary-otel"
    collector = Collector(world.other)
    daemon = serve(CONFIG + f"    export: [{{type: otlp, url: '{URL}', token: env:OTEL_TOKEN}}]")
    daemon.sandbox()
    eventually(lambda: collector.logs, 60)
    pids = daemon.pids()
    del pids["supervisor"]
    status = status_of(pids["export"])
    assert (int(status["CapEff"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert len({status_of(pid)["Uid"] for pid in pids.values()}) == len(pids)
    assert not Path(f"/proc/{pids['export']}/root/{gatekeeper.state}").exists()
    assert [role for role, pid in pids.items() if memory_holds(pid, b"canary-otel")] == ["export"]
    assert not memory_holds(pids["export"], TOKEN.encode())
