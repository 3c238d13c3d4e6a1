"""The Codex CLI, from npm, against a mock of the Responses API."""

import json

import pytest

from tests.clients.bench import CHECKOUT, heavy
from tests.lab.callers import WAYS, Caller, tree
from tests.lab.daemon import TOKEN

pytestmark = heavy

CODEX = CHECKOUT / "build/codex/node_modules"  # made by scripts/install-clients
CONFIG = f"""
    credentials:
      model: {{from: env:FORGE_TOKEN, hosts: [models.forge.test], env: OPENAI_API_KEY}}
    rules:
      - {{name: model, hosts: [models.forge.test], paths: [/v1/responses, /v1/models], credential: model}}
    sandbox:
      ro: ["{CODEX}:/opt/node_modules"]
      copy: [~/.codex/config.toml]
"""
SETTINGS = """
model = "mock"
model_provider = "brokered"
analytics.enabled = false
features.plugins = false

[model_providers.brokered]
name = "brokered"
base_url = "https://models.forge.test/v1"
env_key = "OPENAI_API_KEY"
"""


def model(request):
    """It asks for one command, and then repeats that command's output."""
    outputs = [item["output"] for item in json.loads(request.read_body())["input"] if "output" in item]
    if outputs:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": str(outputs[0])}]}
    else:
        arguments = json.dumps({"cmd": 'echo hello >greeting; echo "key: $OPENAI_API_KEY"'})
        item = {"type": "function_call", "call_id": "call-1", "name": "exec_command", "arguments": arguments}
    events = [
        {"type": "response.created", "response": {"id": "response-1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "response-1"}},
    ]
    stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    request.reply(stream.encode(), 200, {"Content-Type": "text/event-stream"})


@pytest.mark.parametrize("way", WAYS)
def test_codex_completes_a_turn_without_its_key(gatekeeper, world, as_user, way):
    assert CODEX.exists(), f"{CODEX} is missing: run `make test-clients`"
    world.forge.routes["/v1/responses"] = model
    world.forge.routes["/v1/models"] = lambda request: request.reply(b'{"models": []}')
    caller = Caller(way, gatekeeper, as_user)
    caller.write({".codex/config.toml": SETTINGS}, caller.home)

    codex = ["/opt/node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    flags = ["-c", gatekeeper.config(CONFIG), "--workspace", caller.project, "--review"]
    done = caller("run", *flags, "--", *codex, "Write a greeting")

    assert done.returncode == 0, done.stderr
    assert "key: gk-placeholder-model" in done.stdout, done.stderr
    assert TOKEN not in done.stdout + done.stderr
    assert [seen.target for seen in world.forge.requests].count("/v1/responses") == 2
    assert {tuple(seen.headers.get_all("Authorization")) for seen in world.forge.requests} == {(f"Bearer {TOKEN}",)}
    assert {record["credential"] for record in gatekeeper.crossings(kind="http")} == {"model"}
    assert gatekeeper.violations() == []
    assert tree(caller.project) == {}
    assert caller("changes", "apply").returncode == 0
    assert tree(caller.project) == {"greeting": "hello\n"}
