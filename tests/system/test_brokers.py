"""Several brokers, each with its own proxy and sandboxes."""

import json
import os
import signal

import pytest

from tests.lab.approvals import next_pending
from tests.lab.credentials import API, config, sent
from tests.lab.daemon import TOKEN
from tests.lab.metrics import METRICS, metrics
from tests.lab.processes import stopped
from tests.lab.sandbox import read_reply
from tests.lab.waiting import eventually
from tests.system.test_tokens import SECRET, TokenEndpoint

CONFIG = f"""
    credentials:
      forge: {{from: env:FORGE_TOKEN, hosts: ["*.forge.test"]}}
    rules:
      - {{name: api, hosts: [api.forge.test], credential: forge, when: '!("private" in sandbox.marks)'}}
      - {{name: wiki, hosts: [wiki.forge.test], credential: forge, marks: [private]}}
      - {{name: deploy, hosts: [deploy.forge.test], credential: forge, action: ask, hold: 2m}}
    daemon: {{proxies: 2, metrics: "{METRICS}"}}
"""


def brokers(daemon):
    processes = json.loads(daemon.command("status", "--json").stdout)["processes"]
    return [process["pid"] for process in processes if process["role"] == "broker"]


def issued_token(box, world):
    body = json.dumps({"token": "canary-issued-by-the-server"}).encode()
    world.forge.routes["/login"] = lambda request: request.reply(body, 200, {"Content-Type": "application/json"})
    return {"Authorization": f"Bearer {box.request('POST', f'{API}login', body=b'').json['token']}"}


def test_a_broker_that_stops_or_dies_affects_only_its_own_sandboxes(serve, world):
    daemon = serve(CONFIG)
    first, second = daemon.sandbox(), daemon.sandbox()
    doomed, other = brokers(daemon)
    token = issued_token(second, world)
    assert first.get(API).status == 200
    assert metrics()["crossings_total", "allow", "http"] == 2

    with second.tls("deploy.forge.test") as held:
        held.sendall(b"GET / HTTP/1.1\r\nHost: deploy.forge.test\r\n\r\n")
        approval = next_pending(daemon)
        with stopped(doomed):
            assert second.get(API).status == 200
        os.kill(doomed, signal.SIGKILL)
        eventually(lambda: len(now := brokers(daemon)) == 2 and doomed not in now, 60)
        daemon.approve(approval)
        assert read_reply(held).status == 200
    assert brokers(daemon)[1] == other
    assert (first.get(API).status, second.get(API, token).status) == (200, 200)
    assert sent(world)[-2:] == [f"Bearer {TOKEN}", "Bearer canary-issued-by-the-server"]
    after = metrics()
    assert (after["crossings_total", "allow", "http"], after["restarts_total",]) == (len(sent(world)), 1)


def test_marks_and_reloads_reach_each_broker(serve, world):
    daemon = serve(CONFIG)
    boxes = [daemon.sandbox(), daemon.sandbox()]
    assert daemon.reload(CONFIG.replace("FORGE_TOKEN,", "FORGE_TOKEN, type: header, header: X-Key,")).returncode == 0
    assert [box.get(API).status for box in boxes] == [200, 200]
    assert [request.headers["X-Key"] for request in world.forge.requests] == [TOKEN, TOKEN]
    assert boxes[1].get("https://wiki.forge.test/").status == 200
    assert (boxes[0].get(API).status, boxes[1].resolve("api.forge.test")) == (200, None)
    assert len(world.forge.requests) == 4


@pytest.mark.parametrize(("kind", "rootless"), [("token", False), ("command", True)])
def test_brokers_fetch_a_secret_once_and_each_scrubs_it(serve, world, as_user, kind, rootless):
    user = {"preexec_fn": as_user if rootless else None}
    endpoint = TokenEndpoint(world.other)
    settings = {
        "token": "from: env:SECRET, type: oauth2, client_id: 'robot:1', token_url: 'https://other.test/token'",
        "command": """from: 'exec:sh -c "echo canary-made-by-$$"'""",
    }
    text = config(settings[kind]).replace("credential: forge}", "credential: forge, paths: [/]}, BARE")
    text = text.replace("BARE", "{name: bare, hosts: [api.forge.test], paths: [/log]}")
    daemon = serve(f"{text.rstrip()}\n        daemon: {{proxies: 2}}", env={"SECRET": SECRET}, **user)
    first, second = daemon.sandbox(**user), daemon.sandbox(**user)
    world.forge.routes["/log"] = lambda request: request.reply(sent(world)[0].encode())
    assert first.get(API).status == 200
    secret = sent(world)[0].removeprefix("Bearer ")
    assert second.get(f"{API}log").body.decode() == "Bearer " + "*" * len(secret)
    assert second.get(API).status == 200
    assert sent(world) == [f"Bearer {secret}", None, f"Bearer {secret}"]
    assert len(endpoint.forms) == (kind == "token")
