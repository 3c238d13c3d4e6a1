"""psql, pg_dump, psycopg, asyncpg and node-postgres against a real PostgreSQL, under `protocol: postgres`."""

import json
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.clients.bench import CHECKOUT, CLIENTS, Bench, heavy, python_mounts
from tests.lab.approvals import next_pending
from tests.lab.processes import descendants, peak_memory
from tests.lab.waiting import eventually
from tests.system.test_privileges import memory_holds

pytestmark = heavy

INSTALLED = CHECKOUT / "build/postgres"  # by scripts/install-clients
HOST, ADDRESS = "db.forge.test", "203.0.113.54"
NOBODY = 65534
# SASLprep changes the second and refuses the third, which PostgreSQL then takes as it is.
PASSWORDS = {"reader": "canary-0c1d5e77a9b34f60", "owner": "canary-\u2168-\xe4", "odd": "canary-\U0001f418"}
PASSWORDS |= {"plain": "canary-in-clear", "trusted": "canary-unasked", "stale": "canary-old"}
ACCESS = """
    local all admin trust
    hostssl all plain all password
    hostssl all trusted all trust
    hostssl all all all scram-sha-256
"""
MODES = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
ROOTS = "sslrootcert=/etc/ssl/certs/ca-certificates.crt"
CREDENTIALS = "".join(
    f"      {role}: {{type: postgres, username: {role}, from: 'file:{role}', hosts: [{HOST}], env: PGPASSWORD}}\n"
    for role in PASSWORDS
)
RULES = f"""
    credentials:\n{CREDENTIALS}
    rules:
      - {{name: read, hosts: [{HOST}], protocol: postgres, credential: reader, when: 'postgres.database == "app"'}}
      - {{name: own, hosts: [{HOST}], protocol: postgres, credential: owner, action: ask}}
"""
EVERY_ROLE = RULES + "".join(
    f"      - {{name: {role}, hosts: [{HOST}], protocol: postgres, credential: {role}}}\n"
    for role in ("odd", "plain", "trusted", "stale")
)


class Server:
    def __init__(self, folder):
        self.folder = folder

    def command(self, program, *words):
        """It does not run as root, and another account may not be able to reach the checkout."""
        script = f'mount --bind "$0" {self.folder}/programs && exec setpriv --reuid {NOBODY} --regid {NOBODY} '
        start = ["unshare", "--mount", "sh", "-c", script + '--clear-groups "$@"', INSTALLED]
        return [*start, self.folder / "programs/bin" / program, *words]

    def sql(self, text, database="app"):
        command = [INSTALLED / "bin/psql", "-h", self.folder, "-U", "admin", "-d", database, "-Atc", text]
        done = subprocess.run(command, capture_output=True, text=True, env={"PGCLIENTENCODING": "UTF8"})
        return done.stdout.strip() if done.returncode == 0 else None

    def sessions(self, where="true"):
        return int(self.sql(f"select count(*) from pg_stat_activity where client_addr is not null and {where}"))

    def arrivals(self):
        return (self.folder / "log").read_text().count(" port=")


@pytest.fixture(scope="module")
def running_server(sealed_world):
    assert INSTALLED.exists(), f"{INSTALLED} is missing: run `make test-clients`"
    sealed_world.network.add_address(ADDRESS)
    with tempfile.TemporaryDirectory() as name:
        server, data, identity = Server(Path(name)), Path(name, "data"), Path(name, "server.pem")
        Path(name, "programs").mkdir()
        identity.write_bytes(sealed_world.authority.issue([HOST], time.time()))
        identity.chmod(0o600)
        for path in (name, identity):
            shutil.chown(path, NOBODY)
        initdb = server.command("initdb", "--no-sync", "--no-locale", "-EUTF8", "-Atrust", "-Uadmin", data)
        subprocess.run(initdb, check=True, cwd="/")
        (data / "pg_hba.conf").write_text(ACCESS)
        settings = [f"listen_addresses={ADDRESS}", f"unix_socket_directories={name}", "fsync=off", "ssl=on"]
        settings += [f"ssl_cert_file={identity}", f"ssl_key_file={identity}", "log_connections=on"]
        settings += ["client_connection_check_interval=100"]
        with sealed_world.network.in_world(), Path(name, "log").open("w") as log:
            command = server.command("postgres", "-D", data, *(f"--{setting}" for setting in settings))
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, cwd="/")
        try:
            eventually(lambda: server.sql("select 1", "postgres"))
            for role, password in (PASSWORDS | {"stale": "canary-new"}).items():
                assert server.sql(f"create role {role} login password '{password}'", "postgres")
            assert server.sql("create database app owner owner", "postgres")
            assert server.sql(
                "set role owner; create table notes (text text); insert into notes values ('first');"
                "grant select on notes to reader"
            )
            yield server
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait(30)


@pytest.fixture
def server(running_server, world, gatekeeper):
    world.dns.zone[HOST] = [ADDRESS]
    for role, password in PASSWORDS.items():
        (gatekeeper.folder / role).write_text(password + "\n")
    return running_server


@pytest.fixture
def start(server, serve):
    def start(config=RULES, *flags):
        return Bench(serve(config), f"--ro={INSTALLED}:/pg", *flags)

    return start


def url(role="reader", database="app", query=""):
    return f"'postgresql://{role}@{HOST}/{database}?{query}'"


def psql(sql="select current_user", **where):
    return f'/pg/bin/psql {url(**where)} -Atc "{sql}"'


def test_psql_logs_in_under_each_mode_and_the_server_always_gets_tls(start):
    sandbox = start()
    sql = "select current_user, ssl from pg_stat_ssl where pid = pg_backend_pid()"
    queries = [f"sslmode={mode}&{ROOTS}" for mode in MODES]
    queries += ["sslrootcert=system", "sslmode=require&sslnegotiation=direct", "sslmode=require&sslsni=0"]
    for query in [*queries, "min_protocol_version=3.2&max_protocol_version=3.2"]:
        done = sandbox.succeeds(psql(sql, query=query))
        assert (done.stdout, done.stderr) == ("reader|t\n", ""), query
    assert sandbox.succeeds("echo $PGPASSWORD").stdout.startswith("gk-placeholder-")
    assert sandbox.succeeds(f"unset PGPASSWORD; psql -w {url()} -Atc 'table notes'").stdout == "first\n"  # the system's
    assert "permission denied" in sandbox.fails(psql("delete from notes")).stderr
    assert "channel binding" in sandbox.fails(psql(query="channel_binding=require")).stderr

    first = sandbox.daemon.crossings(kind="postgres")[0]
    wanted = {"decision": "allow", "rule": "read", "credential": "reader", "database": "app", "role": "reader"}
    assert (wanted | {"address": ADDRESS, "port": 5432}).items() <= first.items()
    [outcome] = eventually(lambda: sandbox.daemon.outcomes(id=first["id"]))
    assert outcome["seconds"] > 0 and outcome["bytes_sent"] > len(sql) and outcome["bytes_received"] > 100
    assert "error" not in outcome and sandbox.daemon.violations() == []


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_python_driver_copies_listens_and_cancels_under_each_mode(start, driver):
    sandbox = start(RULES, *python_mounts(CLIENTS))
    program = f"{CLIENTS}/bin/python /programs/database.py {driver}"
    for mode in MODES:
        seen = json.loads(sandbox.succeeds(f"{program} {url(query=f'sslmode={mode}&{ROOTS}')}").stdout)
        assert seen == {"role": "reader", "copied": True, "heard": "hello", "cancelled": "57014"}, mode
    assert sum("about" in record for record in sandbox.daemon.crossings(kind="postgres")) == len(MODES)
    assert sandbox.daemon.violations() == []
    assert "gatekeeper: no rule for" in sandbox.fails(f"{program} {url(database='postgres')}").stderr
    assert len(sandbox.daemon.violations()) == 1


def test_node_postgres_queries_and_listens_under_each_mode(start):
    sandbox = start(RULES, f"--ro={CHECKOUT}/build/node-postgres/node_modules:/node_modules")
    for mode in ("disable", "prefer", "require", "verify-ca", "verify-full", "no-verify"):
        address = f'"postgresql://reader:$PGPASSWORD@{HOST}/app?sslmode={mode}"'
        seen = json.loads(sandbox.succeeds(f"node /programs/database.cjs {address}").stdout)
        assert seen == {"role": "reader", "sum": 2, "heard": "hello"}, mode
    assert "42501 gatekeeper: needs approval" in sandbox.fails(f"node /programs/database.cjs {url('owner')}").stderr


def test_pg_dump_works_under_each_mode_and_in_parallel(start):
    sandbox = start()
    for mode in MODES:
        assert "\nfirst\n" in sandbox.succeeds(f"/pg/bin/pg_dump {url(query=f'sslmode={mode}&{ROOTS}')}").stdout
    sandbox.succeeds(f"/pg/bin/pg_dump -j2 -Fd -f /tmp/dump {url()}")
    assert "\nfirst\n" in sandbox.succeeds("/pg/bin/pg_restore -f - /tmp/dump").stdout


def test_a_server_that_is_down_is_not_ready_and_the_next_host_is_tried(start):
    sandbox = start(RULES.replace(f"hosts: [{HOST}]", f"hosts: [{HOST}], ports: [5432, 5433]"))
    ready = f"/pg/bin/pg_isready -h {HOST} -U reader -d app -p"
    assert "accepting" in sandbox.succeeds(f"{ready} 5432").stdout
    assert "rejecting" in sandbox.fails(f"{ready} 5433").stdout
    assert sandbox.fails(psql(query="port=5433")).stderr.count("Connection refused") == 1
    both = f"postgresql://reader@{HOST}:5433,{HOST}:5432/app -Atc 'table notes'"
    assert sandbox.succeeds(f"/pg/bin/psql {both} && psql {both}").stdout == "first\nfirst\n"


def test_a_refusal_is_printed_once_and_nothing_reaches_the_server(start, server):
    sandbox, before = start(), server.arrivals()
    refusals = {
        psql(database="postgres"): "matches role 'reader' in database 'postgres'",
        psql(role="admin"): "Connect as owner or reader.",
        psql(query="replication=database"): "asks for replication",
        psql(query="options=-c%20role%3Downer"): "sets `role`",
        psql(query="options=--Session-Authorization%3Downer"): "sets `session_authorization`",
        psql(query="port=5433"): f"no rule allows {HOST}:5433",
    }
    for command, reason in refusals.items():
        errors = sandbox.fails(command).stderr
        assert reason in errors and errors.count("FATAL:  gatekeeper: ") == 1, errors
    assert len(eventually(lambda: sandbox.daemon.violations(port=5433))) == 1
    assert (len(sandbox.daemon.violations()), server.arrivals()) == (len(refusals), before)
    options = r"options=-c%20application_name%3Da%5C%20-crole%3Downer%20--work-mem%3D5MB"
    shown = "select current_user, current_setting('work_mem')"
    assert sandbox.succeeds(psql(shown, query=options)).stdout == "reader|5MB\n"
    assert server.arrivals() == before + 1


def test_each_login_as_the_owner_needs_an_approval_of_its_own(start, server):
    sandbox, before = start(RULES.replace("action: ask", "action: ask, allow_for: 5m")), server.arrivals()
    daemon = sandbox.daemon
    errors = sandbox.fails(psql(role="owner")).stderr
    [approval] = daemon.approvals()
    assert f"approve {approval['id']}, then connect again" in errors
    assert (approval["database"], approval["role"], approval["credential"]) == ("app", "owner", "owner")
    assert "as role 'owner' in database 'app'" in daemon.command("approvals", "show", approval["id"]).stdout
    daemon.approve(approval["id"])
    assert "needs approval" in sandbox.fails(psql(role="owner", database="postgres")).stderr
    assert server.arrivals() == before
    assert sandbox.succeeds(psql(role="owner")).stdout == "owner\n"
    assert "needs approval" in sandbox.fails(psql(role="owner")).stderr
    pending = [each["id"] for each in daemon.approvals() if each["state"] == "pending"]
    daemon.command("approvals", "approve", pending[0], "--allow-for", "5m", check=True)
    assert sandbox.succeeds(f"{psql(role='owner')} && {psql(role='owner')}").stdout == "owner\nowner\n"


@pytest.mark.parametrize("version", ["3.0", "3.2"])
def test_a_held_login_goes_on_once_approved_and_can_cancel_its_query(start, server, version):
    sandbox = start(RULES.replace("action: ask", "action: ask, hold: 1m"))
    command = psql("select pg_sleep(100)", role="owner", query=f"max_protocol_version={version}")
    sandbox.succeeds(f"{command} >/tmp/said 2>&1 & echo $! >/tmp/pid")
    sandbox.daemon.approve(next_pending(sandbox.daemon))
    eventually(lambda: server.sessions("wait_event = 'PgSleep'"))
    sandbox.succeeds("kill -INT $(cat /tmp/pid)")
    eventually(lambda: "canceling statement due to user request" in sandbox.succeeds("cat /tmp/said").stdout)
    assert sandbox.daemon.violations() == []


def test_the_broker_logs_in_only_by_scram_and_reads_a_changed_password(start, gatekeeper):
    sandbox = start(EVERY_ROLE)
    assert sandbox.succeeds(psql(role="odd")).stdout == "odd\n"
    assert "asks for the password in clear" in sandbox.fails(psql(role="plain")).stderr
    assert "asks for no password" in sandbox.fails(psql(role="trusted")).stderr
    assert 'database "none" does not exist' in sandbox.fails(psql(role="odd", database="none")).stderr
    assert "password authentication failed" in sandbox.fails(psql(role="stale")).stderr
    (gatekeeper.folder / "stale").write_text("canary-new")
    assert eventually(lambda: sandbox.box.sh(psql(role="stale")).stdout) == "stale\n"


@pytest.mark.parametrize("cause", ["reload", "mark", "cut"])
def test_a_session_ends_once_it_is_no_longer_allowed(start, server, cause):
    config = EVERY_ROLE.replace('== "app"', '== "app" && !("web" in sandbox.marks)')
    config += "      - {name: web, hosts: [docs.forge.test], marks: [web]}\n"
    sandbox = start(config)
    for role in ("reader", "odd"):
        sandbox.succeeds(f"{psql('select pg_sleep(100)', role=role)} >/tmp/{role} 2>&1 &")
    eventually(lambda: server.sessions("wait_event = 'PgSleep'") == 2)
    if cause == "reload":
        assert sandbox.daemon.reload(config.replace('== "app"', '== "other"')).returncode == 0
    elif cause == "mark":
        assert sandbox.box.get("https://docs.forge.test/").status == 200
    else:
        sandbox.daemon.command("cut", sandbox.daemon.crossings()[0]["sandbox"], check=True)
    eventually(lambda: "connection to server was lost" in sandbox.succeeds("cat /tmp/reader").stdout)
    assert cause == "cut" or "FATAL:  gatekeeper: closed: " in sandbox.succeeds("cat /tmp/reader").stdout
    eventually(lambda: not server.sessions("usename = 'reader'"))
    eventually(lambda: server.sessions("usename = 'odd'") == (cause != "cut"))
    sandbox.fails(psql())
    sandbox.box.end()
    eventually(lambda: not server.sessions())
    eventually(lambda: len(sandbox.daemon.outcomes(kind="postgres")) == 2)


def test_a_bulk_copy_runs_in_flat_memory_even_to_a_slow_reader(start):
    sandbox, size = start(), 200_000_000
    sandbox.succeeds(psql())
    pids = [sandbox.daemon.pids()[role] for role in ("proxy", "broker")]
    before = list(map(peak_memory, pids))
    out = psql(f"copy (select repeat('x', 99999) from generate_series(1, {size // 100_000})) to stdout")
    back = psql("create temporary table t (x text)") + " -c 'copy t from stdin where false'"
    sandbox.succeeds(f"{out} | (sleep 1; {back})")
    outcomes = eventually(lambda: found if len(found := sandbox.daemon.outcomes(kind="postgres")) == 3 else None)
    assert min(max(outcome[key] for outcome in outcomes) for key in ("bytes_sent", "bytes_received")) > size
    assert all(peak_memory(pid) - was < size / 10 for pid, was in zip(pids, before, strict=True))


@pytest.mark.exec("serve", "run")
def test_only_the_broker_ever_holds_the_password(start, server):
    sandbox, secret = start(), PASSWORDS["reader"].encode()
    sandbox.succeeds(f"{psql('select pg_sleep(100)')} >/dev/null 2>&1 &")
    eventually(lambda: server.sessions("wait_event = 'PgSleep'"))
    pids = {role: pid for role, pid in sandbox.daemon.pids().items() if role != "supervisor"}  # that opens its file
    assert [role for role, pid in pids.items() if memory_holds(pid, secret)] == ["broker"]
    assert not any(memory_holds(pid, secret) for pid in descendants(sandbox.box.process.pid))
    assert not any(secret in path.read_bytes() for path in sandbox.daemon.state.rglob("*") if path.is_file())
    sandbox.box.end()
    eventually(lambda: not server.sessions())


def test_a_url_in_a_file_or_a_variable_has_a_placeholder_that_works(server, gatekeeper, tmp_path):
    config = RULES.replace("env: PGPASSWORD", f"env: DATABASE_URL, placeholder: {url()}", 1)
    (project := tmp_path / "project").mkdir()
    (project / ".env").write_text(f"DATABASE_URL=postgresql://reader:{PASSWORDS['reader']}@{HOST}/app\n")
    ask = 'psql "$DATABASE_URL" -Atc "table notes"'
    script = f"{ask}; . ./.env; echo $DATABASE_URL; {ask}"
    done = gatekeeper("run", "-c", gatekeeper.config(config), "--workspace", project, "--", "sh", "-c", script)
    assert done.stdout.split() == ["first", f"postgresql://reader:gk-placeholder-reader@{HOST}/app", "first"], done
