"""Passing a response's body on."""

import asyncio
from types import SimpleNamespace

from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.http.exchange import Response
from gatekeeper.http.http1.bodies import PlainSink, SizedBody
from gatekeeper.http.transfer import Transfer
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.filters.rewriting import rewritten_json
from tests.net.sockets import pair, receive, turns


async def test_a_rewritten_body_that_arrives_after_its_head_is_sent_once():
    (inner, server), (outer, client) = pair(), pair()
    source, target = await Stream.over(inner, UpstreamFailed), await Stream.over(outer, ClientFailed)
    _, body = rewritten_json(Response.of(200, b"OK", []), SizedBody(source.reader, 7), bytes.upper)
    transfer = Transfer(None, None, SimpleNamespace(bytes_received=0), False, (), None, None, 0)
    passing = asyncio.create_task(transfer._pass_on(body, PlainSink(target.writer)))
    with server, client:
        await turns(5)
        server.send(b'{"a":1}')
        await passing
        target.close(), source.close()
        assert await receive(client) + await receive(client) == b'{"A":1}'
