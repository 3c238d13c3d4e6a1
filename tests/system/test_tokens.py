"""OAuth2 client credentials and GitHub App tokens, against servers that check what they are sent."""

import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import parse_qs, unquote_plus

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab.credentials import API, config, sent
from tests.lab.waiting import eventually

SECRET = "canary: with+odd&characters"


class TokenEndpoint:
    def __init__(self, server):
        self.forms = []
        self.lifetime = 3600
        self.open = threading.Event()
        self.open.set()
        server.routes["/token"] = self.answer

    def answer(self, request):
        form = {name: value for name, [value] in parse_qs(request.read_body().decode()).items()}
        if header := request.headers["Authorization"]:
            client = [*map(unquote_plus, base64.b64decode(header.removeprefix("Basic ")).decode().split(":"))]
        else:
            client = [form.pop("client_id"), form.pop("client_secret")]
        if client != ["robot:1", SECRET]:
            request.reply(json.dumps({"error": "invalid_client", "error_description": client}).encode(), 401)
            return
        self.forms.append((form, bool(header)))
        self.open.wait(10)
        token = {"access_token": f"canary-token-{len(self.forms)}", "token_type": "Bearer", "expires_in": self.lifetime}
        request.reply(json.dumps(token).encode())


@pytest.fixture
def endpoint(world):
    return TokenEndpoint(world.other)


@pytest.fixture
def oauth(serve):
    def start(more="", url="https://auth.other.test/token", secret=SECRET):
        settings = f'from: env:SECRET, type: oauth2, client_id: "robot:1", token_url: "{url}", {more}'
        return serve(config(settings), env={"SECRET": secret})

    return start


@pytest.mark.parametrize("client_auth", ["basic", "body"])
def test_one_token_serves_many_waiting_requests(oauth, endpoint, world, client_auth):
    box = oauth(f"client_auth: {client_auth}, scopes: [read, write], token_parameters: {{audience: forge}}").sandbox()
    world.forge.routes["/"] = lambda request: request.reply(request.headers["Authorization"].encode())
    endpoint.open.clear()
    threading.Timer(1, endpoint.open.set).start()
    assert box.trust_bundle
    with ThreadPoolExecutor(30) as pool:
        assert {reply.body for reply in pool.map(box.get, [API] * 30)} == {b"Bearer " + b"*" * 14}
    assert sent(world) == ["Bearer canary-token-1"] * 30
    form = {"grant_type": "client_credentials", "scope": "read write", "audience": "forge"}
    assert endpoint.forms == [(form, client_auth == "basic")]
    assert box.resolve("auth.other.test") is None  # the endpoint is the broker's, not the sandbox's


def test_a_token_is_replaced_before_it_expires_and_no_request_waits(oauth, endpoint, world):
    endpoint.lifetime = "8"
    box = oauth().sandbox()
    assert box.get(API).status == 200
    endpoint.open.clear()
    eventually(lambda: box.get(API).status == 200 and len(endpoint.forms) == 2)
    assert set(sent(world)) == {"Bearer canary-token-1"}  # although the second is being made
    endpoint.open.set()
    eventually(lambda: box.get(API).status == 200 and sent(world)[-1] == "Bearer canary-token-2")
    assert len(endpoint.forms) == 2


def test_an_endpoint_that_fails_gives_502_and_nothing_is_sent(oauth, endpoint, world):
    daemon = oauth()
    box = daemon.sandbox()
    for status, body, cause in [
        (503, SECRET, "answered 503"),
        (200, {"error": "invalid_scope", "error_description": SECRET}, "200 (invalid_scope)"),
        (400, {"error": SECRET}, "answered 400"),
        (200, {"access_token": "canary\r\nX-Injected: 1"}, "no usable `access_token`"),
        (200, {"access_token": "canary", "token_type": "DPoP"}, "not a bearer token"),
        (200, "x" * 2_000_000, "larger than"),
        (302, "", "answered 302"),
    ]:
        answer = json.dumps(body).encode(), status, {"Location": "https://docs.forge.test/"}
        world.other.routes["/token"] = lambda request, answer=answer: (request.read_body(), request.reply(*answer))
        reply = eventually(lambda cause=cause: cause in (reply := box.get(API)).json["reason"] and reply)
        assert (reply.status, b"canary" in reply.body) == (502, False)
    assert world.forge.connections == []
    world.other.routes["/token"] = endpoint.answer
    eventually(lambda: box.get(API).status == 200)
    for file in (daemon.state / "audit.jsonl", daemon.errors, box.errors):
        assert "canary" not in file.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"secret": "canary-wrong"}, "401 (invalid_client)"),
        ({"url": "https://cloud.test/token"}, "metadata address"),
        ({"url": "https://a.b.other.test/token"}, "certificate was not accepted"),
        ({"url": "https://auth.other.test:444/token"}, "Connection refused"),
    ],
)
def test_the_secret_goes_only_to_a_verified_endpoint(oauth, endpoint, world, options, cause):
    reply = oauth(**options).sandbox().get(API)
    assert (reply.status, cause in reply.json["reason"], b"canary" in reply.body) == (502, True, False), reply.body
    assert world.forge.connections == world.cloud.connections == endpoint.forms == []


def test_an_endpoint_may_be_private(oauth, world):
    TokenEndpoint(world.intranet)
    assert oauth(url="https://intranet.test/token").sandbox().get(API).status == 200
    assert sent(world) == ["Bearer canary-token-1"]


@pytest.fixture
def app(world, tmp_path):
    """The requests for tokens that GitHub's stand-in accepted."""
    key, asked = rsa.generate_private_key(65537, 2048), []
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (tmp_path / "app.pem").write_bytes(key.private_bytes(*form))

    def issue(request):
        body = json.loads(request.read_body())
        token = request.headers["Authorization"].removeprefix("Bearer ")
        claims = jwt.decode(token, key.public_key(), algorithms=["RS256"], issuer="Iv1.abc")
        assert claims["iat"] <= time.time() - 59 < time.time() < claims["exp"] <= time.time() + 600
        assert request.headers["User-Agent"]
        if "absent" in body.get("repositories", ()):
            request.reply(b"{}", 422)
            return
        asked.append(body)
        expiry = datetime.fromtimestamp(time.time() + 3600, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        request.reply(json.dumps({"token": "ghs_1_canary.a.b", "expires_at": expiry}).encode(), 201)

    world.other.routes["/api/v3/app/installations/42/access_tokens"] = issue
    return asked


APP = "type: github_app, app_id: Iv1.abc, installation_id: 42, api_url: 'https://other.test/api/v3/'"


def test_an_app_token_is_narrowed_and_sent_as_git_and_the_api_each_expect(serve, app, world):
    narrowed = "repositories: [acme/widgets, gears], permissions: {contents: write}"
    box = serve(config(f"from: file:app.pem, {APP}, {narrowed}")).sandbox()
    assert box.get(f"{API}repos/acme/widgets/contents/info/refs").status == 200
    box.sh(f"git ls-remote {API}acme/widgets.git")
    basic = "Basic " + base64.b64encode(b"x-access-token:ghs_1_canary.a.b").decode()
    assert sent(world)[:2] == ["Bearer ghs_1_canary.a.b", basic]
    assert app == [{"repositories": ["widgets", "gears"], "permissions": {"contents": "write"}}]


def test_an_app_that_cannot_get_a_token_says_why(gatekeeper, app, world, tmp_path):
    spelt_out = {"KEY": (tmp_path / "app.pem").read_text().replace("\n", "\\n")}
    for settings, cause in [
        ("from: env:FORGE_TOKEN", "RSA private key"),
        ("from: env:KEY, repositories: [absent]", "lacks one of the `repositories`"),
    ]:
        reply = gatekeeper.sandbox("-c", gatekeeper.config(config(f"{settings}, {APP}")), env=spelt_out).get(API)
        assert (reply.status, cause in reply.json["reason"]) == (502, True), reply.body
    assert world.forge.connections == []
    box = gatekeeper.sandbox("-c", gatekeeper.config(config(f"from: env:KEY, {APP}")), env=spelt_out)
    assert (box.get(API).status, app) == (200, [{}])


def test_a_label_narrows_an_app_token_to_each_task(serve, app, world):
    daemon = serve(config(f"from: file:app.pem, {APP}, repositories: ['${{labels.repo}}']"))
    for flags in ([], ["--label", "repo=acme/*"], ["--label", "repo=a/b/c"]):
        assert daemon.sandbox(*flags).get(API).status == 403
    assert (app, world.forge.connections) == ([], [])
    for name in ("widgets", "gears", "widgets"):
        assert daemon.sandbox("--label", f"repo=acme/{name}").get(API).status == 200
    assert app == [{"repositories": ["widgets"]}, {"repositories": ["gears"]}]
