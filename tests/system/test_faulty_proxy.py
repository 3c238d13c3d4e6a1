"""What whoever controls the proxy can do, and cannot."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography import x509

from tests.lab import postgres
from tests.lab.daemon import TOKEN
from tests.lab.sandbox import Sandbox

CONFIG = """
    credentials:
      forge: {from: file:token, hosts: [api.forge.test]}
      theirs: {from: env:FORGE_TOKEN, hosts: [team.forge.test], labels: {team: other}}
      minted: {from: file:token, hosts: [a.test], type: oauth2, client_id: a, token_url: "https://auth.other.test/"}
      reader: {type: postgres, username: reader, from: file:token, hosts: [db.forge.test]}
      owner: {type: postgres, username: owner, from: file:token, hosts: [db.forge.test]}
    rules:
      - {name: db, hosts: [db.forge.test], protocol: postgres, credential: reader, when: 'postgres.database == "app"'}
      - {name: owns, hosts: [db.forge.test], protocol: postgres, credential: owner, action: ask}
      - {name: docs, hosts: [docs.forge.test, cloud.test, intranet.test], tls: passthrough}
      - {name: reads, hosts: [api.forge.test], methods: [GET], credential: forge}
      - {name: deploys, hosts: [api.forge.test], methods: [POST], action: ask, credential: forge}
      - {name: greedy, hosts: [team.forge.test], credential: theirs}
      - {name: asks, hosts: [ask.other.test], action: ask}
      - {name: not-ours, hosts: [team.other.test], tls: terminate, labels: {team: other}}
      - {name: wiki, hosts: [wiki.forge.test], marks: [private]}
      - {name: open, hosts: [open.other.test], when: '!("private" in sandbox.marks)'}
      - {name: keyed, hosts: [api.forge.test], methods: [PUT], credential: forge, when: 'sandbox.marks == []'}
"""


class Faulty:
    def __init__(self, gatekeeper, mode, become=None):
        (gatekeeper.folder / "token").write_text(TOKEN)
        real, checkout = gatekeeper.program, {"PYTHONPATH": str(Path(__file__).parents[2])}
        gatekeeper.program = [sys.executable, "-P", "-m", "tests.lab.faulty_proxy", mode]
        self.daemon = gatekeeper.serve(CONFIG, env=checkout, preexec_fn=become)
        gatekeeper.program = real
        errors = gatekeeper.folder / "box.stderr"
        with errors.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            self.box = Sandbox(gatekeeper.start("run", "--", "sh", preexec_fn=become, **pipes), errors)

    def attempt(self, name, *arguments):
        reply = self.box.get(f"http://gatekeeper.internal/{name}?{quote(json.dumps(arguments))}")
        assert reply.status in (200, 403), reply.body
        return reply

    def can(self, name, *arguments) -> bool:
        return self.attempt(name, *arguments).status == 200

    def tables(self):
        with self.box.entered():
            return subprocess.run(["/usr/sbin/nft", "list", "ruleset"], capture_output=True, check=True).stdout


@pytest.fixture(params=["root", "rootless"])
def proxy(gatekeeper, request):
    return Faulty(gatekeeper, "confined", request.getfixturevalue("as_user") if request.param == "rootless" else None)


def test_it_can_neither_invent_a_mark_nor_ignore_one(gatekeeper):
    proxy = Faulty(gatekeeper, "confined")
    put = "brokered", "api.forge.test", "PUT / HTTP/1.1\r\nHost: api.forge.test\r\nContent-Length: 0\r\n\r\n"
    assert not proxy.can("mark", "wiki.forge.test", "trusted") and not proxy.can("mark", "docs.forge.test", "private")
    assert (proxy.can("dial", "open.other.test", "open"), proxy.attempt(*put).json) == (True, 200)
    assert proxy.can("mark", "wiki.forge.test", "private")
    assert (proxy.can("dial", "open.other.test", "open"), proxy.attempt(*put).json) == (False, 403)


def test_it_gets_only_the_logins_that_the_rules_give(gatekeeper, world):
    server, host = postgres.Server(world.tls, TOKEN), "db.forge.test"
    world.tcp_server(server.serve, 5432, name=host)
    proxy, allowed = Faulty(gatekeeper, "confined"), {"user": "reader", "database": "app"}
    for change in ({"database": "hr"}, {"user": "owner"}, {"user": "admin"}, {"role": "owner"}):
        assert "C42501" in proxy.attempt("log_in", host, 5432, allowed | change).json
    assert "C42501" in proxy.attempt("log_in", "api.forge.test", 443, allowed).json
    assert not proxy.can("dial_to_cancel", host, "owns")
    assert not any(proxy.can("ask_for_login", host, "owns", credential) for credential in ("owner", None))
    assert server.connections == 0
    assert proxy.attempt("log_in", host, 5432, allowed).json.endswith("Z\0\0\0\5I")


def stopped_by_the_kernel(proxy, world):
    """Attempts that work for a process that is not confined."""
    state, pids = proxy.daemon.state, proxy.daemon.pids()
    return [
        ("connect", world.other.address),
        ("reaim", world.other.address, False),
        ("reaim", world.other.address, True),
        ("read", str(proxy.daemon.folder / "token")),
        ("read", str(state / "keys/ca.pem")),
        ("read", str(state / "keys/grant.key")),
        ("read", str(state / "keys/checkpoints.key")),
        ("read", str(state / "db/state.sqlite")),
        ("read", f"/proc/{pids['supervisor']}/environ"),
        ("signal", pids["control"]),
        ("execute",),
        ("alter_records", "reopen", ""),
        ("alter_records", "reopen", str(state / "audit.jsonl")),
        ("alter_records", "punch", ""),
        ("alter_records", "stop_appending", ""),
        ("alter_records", "truncate", ""),
        ("flush_ruleset",),
    ]


def test_the_attempts_work_for_a_proxy_that_is_not_confined(gatekeeper, world):
    proxy = Faulty(gatekeeper, "free")
    assert b"tproxy" in proxy.tables()
    assert proxy.can("read_descriptors", TOKEN[::-1], str(gatekeeper.folder / "token"))
    for attempt in stopped_by_the_kernel(proxy, world):
        if attempt == ("flush_ruleset",):
            with pytest.raises(OSError):  # the answer is lost with the ruleset, or the next request is
                assert proxy.can(*attempt)
                proxy.can("signal", 1)
        else:
            assert (reply := proxy.attempt(*attempt)).status == 200, (attempt, reply.body)
    assert len(world.other.connections) == 3
    assert proxy.tables() == b""


def test_it_cannot_reach_the_network_a_secret_the_ruleset_or_past_records(proxy, world):
    assert proxy.box.get("https://api.forge.test/").status == 200
    tables, records = proxy.tables(), (proxy.daemon.state / "audit.jsonl").read_bytes()
    for attempt in [
        *stopped_by_the_kernel(proxy, world),
        ("io_uring",),
        ("alter_records", "write_at", ""),
        ("alter_records", "map", ""),
        *(("read_descriptors", text[::-1]) for text in (TOKEN, "PRIVATE KEY")),
        *(("open_secret", role) for role in ("supervisor", "broker", "control")),
    ]:
        assert not proxy.can(*attempt), attempt
    assert world.other.connections == []
    assert proxy.tables() == tables
    assert (proxy.daemon.state / "audit.jsonl").read_bytes().startswith(records)


def test_it_cannot_have_a_refused_host_dialled(proxy, world):
    for host, rule in [
        ("other.test", "docs"),
        (world.other.address, "docs"),
        ("team.other.test", "not-ours"),
        ("ask.other.test", "asks"),
        ("DOCS.forge.test.", "docs"),
        ("cloud.test", "docs"),
        ("intranet.test", "docs"),
    ]:
        assert not proxy.can("dial", host, rule), host
    assert not proxy.can("dial_service", "auth.other.test")
    assert [server.connections for server in world.web_servers] == [[]] * len(world.web_servers)
    assert not any("other.test" in str(asked) for asked in world.dns.asked)
    assert proxy.can("dial", "docs.forge.test", "docs")


def test_it_gets_a_certificate_only_for_a_host_that_the_policy_terminates(proxy):
    for host in ("docs.forge.test", "other.test", "team.other.test", "*.forge.test"):
        assert not proxy.can("certificate", host), host
    pem = proxy.attempt("certificate", "api.forge.test").json
    leaf = x509.load_pem_x509_certificates(pem.encode())[0]
    assert list(leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value) == [
        x509.DNSName("api.forge.test")
    ]
    assert not leaf.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert (proxy.daemon.state / "keys/ca.pem").read_text().partition("PRIVATE KEY-----\n")[2].split()[1] not in pem


def test_it_cannot_use_a_credential_beyond_the_rules_or_without_approval(proxy, world):
    def status(method, host="api.forge.test", headers="", lane=None):
        request = f"{method} /deploy HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n"
        return proxy.attempt("brokered", lane or host, request).json

    assert status("DELETE") == status("TRACE") == status("GET", "team.forge.test") == 403
    assert status("GET", "docs.forge.test") == status("GET", "other.test", lane="api.forge.test") == 403
    assert not proxy.can("brokered", "api.forge.test", "GET / HTTP/1.0\r\n\r\n", "no-such-sandbox")
    assert not proxy.can("ask_with_credential")
    assert status("POST") == 403
    [approval] = [found["id"] for found in proxy.daemon.approvals()]
    assert not proxy.can("approve", approval)
    assert status("POST") == status("POST", headers=f"Gatekeeper-Grant: gk1.{approval}.{'0' * 64}\r\n") == 403
    assert world.forge.connections == world.other.connections == []

    proxy.daemon.approve(approval)
    assert [status("GET"), status("POST"), status("POST")] == [200, 200, 403]
    assert [request.headers["Authorization"] for request in world.forge.requests] == [f"Bearer {TOKEN}"] * 2
    assert len(proxy.daemon.crossings(credential="forge", decision="allow")) == 2  # the broker's own records


@pytest.mark.slow
def test_a_worker_that_cannot_be_set_up_stops_the_daemon(gatekeeper, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    daemon = gatekeeper.serve(CONFIG)
    box, control = daemon.sandbox(), daemon.pids()["control"]
    assert box.curl("https://docs.forge.test/").status == 0
    with closing(sqlite3.connect(daemon.state / "db/state.sqlite", timeout=30)) as database:
        database.execute("PRAGMA user_version = 99")
    os.kill(control, signal.SIGKILL)
    assert daemon.process.wait(120) == 1
    assert "the control process could not be set up again" in daemon.errors.read_text()
    assert box.curl("https://docs.forge.test/").status != 0

    done = gatekeeper("serve", "-c", gatekeeper.config(CONFIG))
    assert (done.returncode, "the database has format 99" in done.stderr) == (1, True)


def test_a_damaged_ca_stops_the_start(gatekeeper):
    arguments = ["run", "--allow", "docs.forge.test", "--", "echo", "ran"]
    assert gatekeeper(*arguments).stdout == "ran\n"
    key = gatekeeper.state / "keys/ca.pem"
    key.write_text(key.read_text().replace("PRIVATE KEY", "DAMAGED"))
    done = gatekeeper(*arguments)
    assert (done.returncode, done.stdout) == (125, "")
    assert "the CA cannot be" in done.stderr
