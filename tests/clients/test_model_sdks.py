"""The OpenAI and Anthropic SDKs, streaming from a mock."""

import json
import threading

import pytest

from tests.clients.bench import CLIENTS, CONFIG, heavy, python_mounts, url
from tests.lab.daemon import TOKEN

pytestmark = heavy

WORDS = ["one", "two", "three"]
KEY_HEADERS = ("authorization", "x-api-key")


def openai_events():
    """Each event, and whether it carries a word."""
    for word in WORDS:
        chunk = {"id": "1", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": word}}]}
        yield f"data: {json.dumps(chunk)}\n\n", True
    yield "data: [DONE]\n\n", False


def anthropic_events():
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n", kind == "content_block_delta"

    usage = {"input_tokens": 1, "output_tokens": 3}
    yield event("message_start", message={"id": "1", "role": "assistant", "content": [], "usage": usage})
    yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for word in WORDS:
        yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
    yield event("content_block_stop", index=0)
    yield event("message_stop")


# The path, the events, the credential's settings, and the header that the broker puts the key in.
SDKS = {
    "openai": ("/v1/chat/completions", openai_events, "type: bearer", "authorization"),
    "anthropic": ("/v1/messages", anthropic_events, "type: header, header: x-api-key", "x-api-key"),
}


@pytest.mark.parametrize("lane", ["tunnelled", "terminated", "brokered"])
@pytest.mark.parametrize("sdk", SDKS)
def test_each_word_arrives_before_the_next_is_sent(bench, world, sdk, lane):
    path, events, settings, header = SDKS[sdk]
    received, in_step = threading.Semaphore(0), []

    def stream(request):
        request.read_body()
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for text, has_word in events():
            request.wfile.write(b"%x\r\n%b\r\n" % (len(text), text.encode()))
            if has_word:
                in_step.append(received.acquire(timeout=30))
        request.wfile.write(b"0\r\n\r\n")

    def acknowledge(request):
        received.release()
        request.reply(b"")

    world.forge.routes |= {path: stream, "/received": acknowledge}
    variable = f"{sdk.upper()}_API_KEY"
    if lane == "brokered":
        config = CONFIG.replace("from: env:FORGE_TOKEN,", f"from: env:FORGE_TOKEN, env: {variable}, {settings},")
        sandbox = bench(*python_mounts(CLIENTS), config=config)
    else:  # a placeholder would be refused at a host that its credential does not list
        sandbox = bench(*python_mounts(CLIENTS), f"--env={variable}=the-agents-own")

    assert sandbox.succeeds(f"{CLIENTS}/bin/python /programs/chat.py {sdk} {url(lane, '')}").stdout.split() == WORDS
    assert in_step == [True] * len(WORDS)
    held = sandbox.succeeds(f"printenv {variable}").stdout.strip()
    assert held != TOKEN
    (call,) = [seen for seen in world.forge.requests if seen.target == path]
    keys = [(name, value.removeprefix("Bearer ")) for name in KEY_HEADERS for value in call.headers.get_all(name, [])]
    if lane == "brokered":
        assert keys == [(header, TOKEN)]
    else:
        assert [key for _, key in keys] == [held]
    sandbox.assert_went_by(lane)
