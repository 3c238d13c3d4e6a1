"""Refresh tokens and Google service accounts, with the real daemon."""

import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import TimeoutExpired

import pytest

from tests.lab.credentials import API, config, sent
from tests.lab.disk import filled, small_disk
from tests.lab.issuers import TOKEN_URL, RotatingIssuer, key_file, service_account_issuer
from tests.lab.processes import kill_together
from tests.lab.waiting import eventually
from tests.system.test_privileges import memory_holds

SUPPLIED, ANOTHER = "canary-supplied-token", "canary-another-token"
REFRESH = f"type: oauth2, grant: refresh_token, from: file:refresh, client_id: robot, token_url: '{TOKEN_URL}'"
ACCOUNT = f"type: oauth2, grant: google_service_account, from: file:key.json, token_url: '{TOKEN_URL}'"


@pytest.fixture
def issuer(world, tmp_path):
    (tmp_path / "refresh").write_text(SUPPLIED + "\n")
    issuer = RotatingIssuer(world.other, SUPPLIED, ANOTHER)
    yield issuer
    issuer.open.set()
    assert issuer.replayed == []


def refreshing(scope="a", proxies=1):
    """An access token is for its scopes, so other scopes need a refresh."""
    return config(f"{REFRESH}, scopes: [{scope}]").rstrip() + f"\n        daemon: {{proxies: {proxies}}}\n"


def chain(length):
    return [SUPPLIED, *(f"canary-refresh-{number}" for number in range(1, length))]


def begin_request(box):
    sock = box.tls("api.forge.test")
    sock.sendall(b"GET / HTTP/1.1\r\nHost: api.forge.test\r\n\r\n")
    return sock


def replace_broker(daemon):
    os.kill(old := daemon.pids()["broker"], signal.SIGKILL)
    eventually(lambda: daemon.pids().get("broker", old) != old, 60)


def test_the_latest_token_outlasts_a_reload_a_crash_and_a_restart(serve, issuer, world):
    daemon = serve(refreshing("a"))
    box = daemon.sandbox()
    assert box.get(API).status == 200
    replace_broker(daemon)
    assert box.get(API).status == 200
    assert daemon.reload(refreshing("b")).returncode == 0
    assert box.get(API).status == 200
    kill_together(*daemon.pids().values())
    daemon.process.wait()
    serve(refreshing("c"))
    assert box.get(API).status == 200
    assert (issuer.used, issuer.clients) == (chain(3), ["robot"] * 3)
    assert sent(world) == [f"Bearer canary-access-{number}" for number in (1, 1, 2, 3)]

    [file] = (daemon.state / "keys/refresh-tokens").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert not any(b"canary" in path.read_bytes() for path in daemon.state.rglob("*") if path.is_file())


@pytest.mark.slow
def test_brokers_and_daemons_refresh_one_at_a_time(serve, issuer, world):
    daemon = serve(refreshing("a", proxies=2))
    private = [daemon.sandbox("-c", daemon.config(refreshing(scope))) for scope in "ab"]
    boxes = [daemon.sandbox(), daemon.sandbox(), *private]
    assert all(box.trust_bundle for box in boxes)
    with ThreadPoolExecutor(9) as pool:
        assert {reply.status for reply in pool.map(lambda box: box.get(API), boxes[:3] * 3)} == {200}
    assert (issuer.used, set(sent(world))) == (chain(1), {"Bearer canary-access-1"})
    assert (boxes[3].get(API).status, issuer.used) == (200, chain(2))


@pytest.mark.slow
def test_an_expired_access_token_is_refreshed_and_a_newly_supplied_token_wins(serve, issuer, world, tmp_path):
    issuer.lifetime = 1
    box = serve(refreshing()).sandbox()
    eventually(lambda: box.get(API).status == 200 and len(issuer.used) >= 2)
    issuer.lifetime = 3600
    (tmp_path / "refresh").write_text(ANOTHER)
    eventually(lambda: box.get(API).status == 200 and ANOTHER in issuer.used)
    latest = f"Bearer canary-access-{issuer.used.index(ANOTHER) + 1}"
    assert (box.get(API).status, sent(world)[-1]) == (200, latest)
    (tmp_path / "refresh").write_text(SUPPLIED)  # long spent: its successor is used
    eventually(lambda: box.get(API).status == 200 and sent(world)[-1] != latest)
    assert issuer.used.count(SUPPLIED) == 1


@pytest.mark.parametrize("has_grace", [True, False])
def test_a_token_whose_answer_was_lost_is_sent_again(serve, issuer, tmp_path, has_grace):
    daemon = serve(refreshing())
    box = daemon.sandbox()
    issuer.open.clear()
    with begin_request(box):
        eventually(lambda: issuer.used)
        replace_broker(daemon)
    issuer.open.set()
    if has_grace:
        issuer.valid.add(SUPPLIED)
    reply = box.get(API)
    if not has_grace:
        assert (reply.status, "was lost" in reply.json["reason"]) == (502, True)
        (tmp_path / "refresh").write_text(ANOTHER)
        reply = eventually(lambda: (reply := box.get(API)).status == 200 and reply)
        assert set(issuer.replayed) == {SUPPLIED}
        issuer.replayed.clear()
    assert (reply.status, issuer.used) == (200, [SUPPLIED, SUPPLIED if has_grace else ANOTHER])


@pytest.mark.slow
def test_a_daemon_that_stops_waits_for_the_next_token(serve, issuer):
    daemon = serve(refreshing("a").replace("proxies: 1", "drain: 1ms"))
    box = daemon.sandbox()
    issuer.open.clear()
    with begin_request(box) as sock:
        eventually(lambda: issuer.used)
        daemon.process.terminate()
        with suppress(OSError):
            while sock.recv(4096):
                pass
    with pytest.raises(TimeoutExpired):
        daemon.process.wait(1)
    issuer.open.set()
    assert daemon.process.wait(30) == 0
    serve(refreshing("b"))
    assert (box.get(API).status, issuer.used) == (200, chain(2))


def test_an_issuer_that_is_down_costs_no_token(serve, issuer, world):
    daemon = serve(refreshing().replace("test/token", "test:444/token"))
    box = daemon.sandbox()
    assert "Connection refused" in box.get(API).json["reason"]
    world.other.routes["/token"] = lambda request: (request.read_body(), request.reply(b"", 503))
    daemon.reload(refreshing())
    assert "answered 503" in box.get(API).json["reason"]
    assert world.forge.connections == []
    world.other.routes["/token"] = issuer.answer
    eventually(lambda: box.get(API).status == 200)
    assert issuer.used == chain(1)


def test_a_damaged_file_is_named_and_nothing_is_replayed(serve, issuer):
    daemon = serve(refreshing("a"))
    box = daemon.sandbox()
    assert box.get(API).status == 200
    [file] = (daemon.state / "keys/refresh-tokens").iterdir()
    whole = file.read_bytes()
    for scope, damaged, cause in [
        ("b", b"", "is damaged"),
        ("c", whole.replace(b"gktoken1", b"gktoken2", 1), "a newer gatekeeper's"),
    ]:
        file.write_bytes(damaged)
        daemon.reload(refreshing(scope))
        assert cause in box.get(API).json["reason"]
    file.write_bytes(whole)
    eventually(lambda: box.get(API).status == 200)
    assert issuer.used == chain(2)


@pytest.mark.slow
def test_a_token_is_kept_though_the_disk_fills_while_it_is_refreshed(gatekeeper, serve, issuer):
    with small_disk(gatekeeper.state, "4m"):
        daemon = serve(refreshing("a"))
        box = daemon.sandbox()
        issuer.open.clear()
        with begin_request(box) as sock:
            eventually(lambda: issuer.used)
            with filled(gatekeeper.state):
                issuer.open.set()
                assert sock.recv(4096)
        replace_broker(daemon)
        daemon.reload(refreshing("b"))
        eventually(lambda: box.get(API).status == 200)
        assert issuer.used == chain(2)
        gatekeeper.stop_all()


def holders(daemon, secret):
    """Among the workers. The supervisor checks each source at its start, and may have pieces in freed memory."""
    processes = json.loads(daemon.command("status", "--json").stdout)["processes"]
    workers = [process for process in processes if process["role"] != "supervisor"]
    return sorted({process["role"] for process in workers if memory_holds(process["pid"], secret.encode())})


@pytest.mark.exec("serve")
def test_only_the_broker_has_a_refresh_token_or_the_clients_secret(serve, issuer, tmp_path):
    (tmp_path / "client").write_text("canary-client-secret")
    daemon = serve(refreshing(proxies=2).replace("scopes:", "client_secret: file:client, scopes:"))
    boxes = [daemon.sandbox(), daemon.sandbox()]
    assert [box.get(API).status for box in boxes] == [200, 200]
    assert issuer.clients == ["robot:canary-client-secret"]
    for secret in (SUPPLIED, "canary-client-secret", "canary-access-1"):
        assert holders(daemon, secret) == ["broker"]
    assert set(holders(daemon, "canary-refresh-1")) <= {"broker"}  # it reads that from the file for each use


@pytest.mark.exec("serve")
def test_a_service_account_signs_for_a_token_and_only_the_broker_has_its_key(serve, world, tmp_path):
    accepted = service_account_issuer(world.other)
    (tmp_path / "key.json").write_text(json.dumps(key_file(), indent=2))
    daemon = serve(config(f"{ACCOUNT}, scopes: [read, write], subject: ann@corp.test"))
    box = daemon.sandbox()
    assert [box.get(API).status for _ in range(2)] == [200, 200]
    assert [(request.target, request.headers["Authorization"]) for request in world.forge.requests] == [
        ("/", "Bearer canary-account-token")
    ] * 2
    assert [(claims["scope"], claims["sub"]) for claims in accepted] == [("read write", "ann@corp.test")]
    for secret in (key_file()["private_key"].split("\n")[10], "canary-account-token"):
        assert holders(daemon, secret) == ["broker"]
