"""A host's uplink, against a hub of another release."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.notify.hub import protocol, uplink
from gatekeeper.notify.hub.link import Link
from gatekeeper.policy import schema


@pytest.mark.parametrize(
    ("spoken", "versions", "ending"),
    [(1, [1], "the connection"), (2, [2], "the connection"), (3, [], "chose no version")],
)
async def test_a_host_speaks_the_version_that_the_hub_chose(monkeypatch, spoken, versions, ending):
    used = []

    def link(*arguments):
        used.append(arguments[-1])
        return Link(*arguments)

    async def greet_and_close(request):
        socket = web.WebSocketResponse(protocols=[protocol.subprotocol(spoken)])
        await socket.prepare(request)
        await socket.close()
        return socket

    monkeypatch.setattr(protocol, "VERSIONS", (1, 2))
    monkeypatch.setattr(uplink, "Link", link)
    hub = web.Application()
    hub.router.add_get(protocol.PATH, greet_and_close)
    async with TestServer(hub) as server, aiohttp.ClientSession() as session:
        client = SimpleNamespace(open_websocket=lambda url, _, **options: session.ws_connect(url, **options))
        settings = schema.Hub(f"http://127.0.0.1:{server.port}", "env:TOKEN")
        host = uplink.Uplink(settings, "serve-1", client, lambda _: asyncio.sleep(0, b"token"), None)
        with pytest.raises(GatekeeperError, match=ending):
            await host._connect(None)
    assert used == versions
