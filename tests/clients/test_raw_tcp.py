"""ssh and psql, against OpenSSH and PostgreSQL, under `protocol: tcp`."""

import contextlib
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.clients.bench import heavy
from tests.lab.waiting import eventually
from tests.lab.world import SPARE

pytestmark = heavy

HOST = "raw.forge.test"
CONFIG = f"""
    rules:
      - {{name: raw, hosts: [{HOST}], ports: [22, 5432], protocol: tcp}}
"""


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((SPARE, port)) == 0


@contextlib.contextmanager
def running(world, command, ports, stop=signal.SIGTERM, **options):
    world.dns.zone[HOST] = [SPARE]
    with world.network.in_world():
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: server.poll() is not None or all(map(is_listening, ports)))
        assert server.poll() is None
        yield
    finally:
        server.send_signal(stop)
        server.wait(30)


@pytest.fixture
def ssh_keys(world, tmp_path):
    """The client's files, for a server on ports 22 and 2222 that only reports what it was asked to run."""
    keys = tmp_path / "keys"
    keys.mkdir()
    for path in (tmp_path / "host", keys / "agent"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    (keys / "known_hosts").write_text(f"{HOST} {(tmp_path / 'host.pub').read_text()}")
    settings = [
        *(f"ListenAddress {SPARE}:{port}" for port in (22, 2222)),
        f"HostKey {tmp_path / 'host'}",
        f"AuthorizedKeysFile {keys / 'agent.pub'}",
        *("AuthenticationMethods publickey", "StrictModes no", "PidFile none", "DisableForwarding yes"),
        "UsePAM yes",  # without it, an account that has no password counts as locked
        'ForceCommand echo "$SSH_ORIGINAL_COMMAND"; wc -c',
    ]
    (tmp_path / "sshd_config").write_text("\n".join(settings))
    # sshd insists on this folder, so it gets a /run of its own.
    script = 'mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && exec /usr/sbin/sshd -D -e -f "$0"'
    with running(world, ["unshare", "--mount", "sh", "-c", script, tmp_path / "sshd_config"], (22, 2222)):
        yield keys


@pytest.fixture
def postgres(world):
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    nobody = pwd.getpwnam("nobody")  # it does not run as root
    account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}
    with tempfile.TemporaryDirectory() as name:
        data, identity = Path(name, "data"), Path(name, "server.pem")
        identity.write_bytes(world.authority.issue([HOST], time.time()))
        identity.chmod(0o600)
        for path in (name, identity):
            shutil.chown(path, nobody.pw_uid)
        initdb = [programs / "initdb", "--no-sync", "--no-locale", "--auth=trust", "--username=agent", data]
        subprocess.run(initdb, check=True, **account)
        (data / "pg_hba.conf").write_text("host all agent all trust\n")
        settings = [f"listen_addresses={SPARE}", "unix_socket_directories=", "fsync=off", "ssl=on"]
        settings += [f"ssl_cert_file={identity}", f"ssl_key_file={identity}"]
        command = [programs / "postgres", "-D", data, *(f"--{setting}" for setting in settings)]
        with running(world, command, [5432], signal.SIGINT, **account):
            eventually(lambda: subprocess.run([programs / "pg_isready", "-h", SPARE]).returncode == 0)
            yield


def test_ssh_runs_a_command_on_the_allowed_port_only(bench, ssh_keys):
    sandbox = bench(f"--ro={ssh_keys}:/keys", config=CONFIG)
    sandbox.succeeds("mkdir ~/.ssh && cp /keys/known_hosts ~/.ssh && install -m 600 /keys/agent ~/.ssh/id_ed25519")

    done = sandbox.succeeds(f"head -c 3000000 /dev/zero | ssh -o BatchMode=yes root@{HOST} count")
    assert done.stdout.split()[-2:] == ["count", "3000000"]
    assert sandbox.verdicts(HOST) == {("tcp", "allow")}

    sandbox.fails(f"ssh -o BatchMode=yes -o HostKeyAlias={HOST} -p 2222 root@{HOST} count")
    eventually(lambda: sandbox.daemon.crossings(host=HOST, port=2222, decision="deny"))


def test_psql_queries_with_and_without_tls(bench, postgres):
    sandbox = bench(config=CONFIG)
    query = "-Atc 'select ssl, inet_server_addr() from pg_stat_ssl where pid = pg_backend_pid()'"
    for mode, encrypted in {"disable": "f", "require": "t"}.items():
        done = sandbox.succeeds(f"psql 'postgresql://agent@{HOST}/postgres?sslmode={mode}' {query}")
        assert (done.stdout, done.stderr) == (f"{encrypted}|{SPARE}\n", "")
    assert sandbox.verdicts(HOST) == {("tcp", "allow")}

    assert "could not translate host name" in sandbox.fails(f"psql postgresql://agent@db.other.test {query}").stderr
