"""The websockets library at both ends."""

import sys
import threading

import pytest
from websockets.sync.server import serve

from tests.clients.bench import CONFIG, host, python_mounts
from tests.lab.daemon import TOKEN
from tests.lab.world import SPARE


@pytest.fixture
def handshakes(world):
    """Those accepted by a server that greets and then echoes, and that has every name under forge.test."""
    accepted = []

    def converse(client):
        accepted.append(client.request)
        client.send("welcome")
        for message in client:
            client.send(message)

    world.dns.zone["*.forge.test"] = [SPARE]
    with world.network.in_world():
        server = serve(converse, SPARE, 443, ssl=world.tls)
    with server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield accepted
    thread.join()


def converse_with(lane: str) -> str:
    return f"{sys.prefix}/bin/python /programs/converse.py wss://{host(lane)}/chat"


@pytest.mark.parametrize("lane", ["tunnelled", "terminated", "brokered"])
def test_messages_flow_both_ways_until_a_clean_close(bench, handshakes, lane):
    sandbox = bench(*python_mounts())
    assert sandbox.succeeds(converse_with(lane)).stdout.split() == ["welcome", "True", "True", "1000"]
    (handshake,) = handshakes
    assert handshake.path == "/chat"
    assert handshake.headers.get("Authorization") == (f"Bearer {TOKEN}" if lane == "brokered" else None)
    sandbox.assert_went_by(lane)


def test_a_rule_that_allows_get_does_not_allow_an_upgrade(bench, handshakes):
    sandbox = bench(*python_mounts(), config=CONFIG.replace("[OPTIONS]", "[GET]"))
    assert "HTTP 403" in sandbox.fails(converse_with("refused")).stderr
    assert handshakes == []
    sandbox.assert_refused()
