"""`gatekeeper notify test`, through a daemon and from a file."""

import json

import pytest

from gatekeeper.certificates import Authority, new_authority
from gatekeeper.lab.web import server_context
from tests.chat.setting import config
from tests.lab.chat import SECRETS, SLACK, WEBHOOK

APP = f"{SLACK}, channel: '#ops', app_token: env:SLACK_APP_TOKEN"


@pytest.mark.parametrize("through", ["daemon", "file"])
def test_each_channel_is_tried(gatekeeper, chat, through):
    text = config(APP, WEBHOOK, *(service.setting for service in chat.incoming.values()))
    flags = ["-c", gatekeeper.config(text)] if through == "file" else []
    if through == "daemon":
        assert "give -c FILE" in gatekeeper("notify", "test").stderr
        gatekeeper.serve(text)
    done = gatekeeper("notify", "test", *flags)
    names = ["slack", "webhook", *chat.incoming]
    assert (done.returncode, done.stdout, done.stderr) == (0, "".join(f"{name}: delivered\n" for name in names), "")
    for service in (chat.slack, *chat.incoming.values()):
        assert service.showing("Test message").buttons == {}
    assert chat.webhook.types("test") == ["test"]

    chat.incoming["teams"].outage = 403, {}, SECRETS["TEAMS_URL"]
    done = gatekeeper("notify", "test", "teams", "webhook", "--json", *flags)
    assert (done.returncode, json.loads(done.stdout)) == (
        1,
        [
            {"channel": "teams", "ok": False, "problem": "the service answered 403"},
            {"channel": "webhook", "ok": True, "problem": None},
        ],
    )
    assert gatekeeper("notify", "test", "nowhere", *flags).returncode == 2
    assert len(chat.slack.messages) == 1


def test_a_failure_is_explained_without_its_secret(gatekeeper, chat, world):
    stranger = server_context(Authority(new_authority("stranger")), ["raw.forge.test"])
    received = []
    world.tcp_server(lambda peer: received.append(peer.recv(1)), 443, tls=stranger)
    world.tcp_server(lambda peer: peer.sendall(peer.recv(200)), 444, tls=world.tls)
    world.other.routes["/canary"] = lambda request: request.reply(b"", 307, {"Location": "https://forge.test/"})
    cases = {
        "https://nowhere.example/canary": "cannot be resolved",
        "https://chat.other.test:9/canary": "Connection refused",
        "https://raw.forge.test/canary": "certificate was not accepted",
        "https://raw.forge.test:444/canary": "the call to the service failed",
        "https://chat.other.test/canary": "answered 307",
        "https://cloud.test/canary": "metadata address",
        f"https://{world.cloud.address}/canary": "metadata address",
        "http://chat.other.test/canary": "does not hold an https URL",
        "": "is empty",
    }
    env = {f"URL{number}": url for number, url in enumerate(cases)}
    channels = [f"type: teams, name: {name}, url: env:{name}" for name in env]
    path = gatekeeper.config(config(*channels, APP))
    done = gatekeeper("notify", "test", "-c", path, env=env | {"SLACK_APP_TOKEN": "xapp-canary-revoked"})
    wanted = [*cases.values(), "Socket Mode fails: Slack answered invalid_auth"]
    for line, problem in zip(done.stdout.splitlines(), wanted, strict=True):
        assert ("FAILED" in line, problem in line, "canary" in line) == (True, True, False), line
    assert (done.returncode, done.stderr) == (1, "")
    assert (world.cloud.connections, world.forge.connections, any(received)) == ([], [], False)
