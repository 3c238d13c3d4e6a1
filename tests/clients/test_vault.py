"""The `vault:` source, against a real `vault server -dev` on the daemon's loopback."""

import json
import os
import shutil
import subprocess
import time
import urllib.request

import pytest

from tests.clients.bench import CHECKOUT, heavy
from tests.lab.waiting import eventually

pytestmark = heavy

API = "https://api.forge.test/"
ADDRESS = "http://127.0.0.1:8200"
POLICY = 'path "secret/data/team/*" { capabilities = ["read"] }'


def vault_api(path, content=None, method=None):
    data = None if content is None else json.dumps(content).encode()
    request = urllib.request.Request(f"{ADDRESS}/v1/{path}", data, {"X-Vault-Token": "root"}, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return json.loads(response.read() or "null")


def store(value):
    return vault_api("secret/data/team/forge", {"data": {"token": value}})


@pytest.fixture
def vault(world, tmp_path):
    program = shutil.which("vault", path=f"{CHECKOUT}/.vault/bin:{os.environ['PATH']}")
    assert program, "vault is missing: run `make test-clients`"
    arguments = [
        "server",
        "-dev",
        "-dev-root-token-id=root",
        "-dev-no-store-token",
        "-dev-listen-address=127.0.0.1:8200",
    ]
    with subprocess.Popen([program, *arguments], env={"HOME": str(tmp_path)}, stdout=subprocess.DEVNULL) as process:

        def ready():
            assert process.poll() is None
            try:
                return store("canary-first")
            except OSError:
                return None

        try:
            eventually(ready, 60)
            vault_api("sys/policies/acl/team", {"policy": POLICY})
            yield process
        finally:
            process.kill()


def config(auth, source="secret/team/forge#token"):
    return f"""
        vault: {{address: "{ADDRESS}", {auth}}}
        credentials:
          forge: {{from: "vault:{source}", cache: 500ms, hosts: [api.forge.test]}}
        rules: [{{name: api, hosts: [api.forge.test], credential: forge}}]
    """


def new_token(**options):
    return vault_api("auth/token/create", {"policies": ["team"], **options})["auth"]["client_token"]


def new_role(**options):
    vault_api("sys/auth/machines", {"type": "approle"})
    vault_api("auth/machines/role/r", {"token_policies": ["team"], **options})
    role_id = vault_api("auth/machines/role/r/role-id")["data"]["role_id"]
    secret_id = vault_api("auth/machines/role/r/secret-id", {})["data"]["secret_id"]
    return f"approle: {{mount: machines, role_id: {role_id}, secret_id: env:PROOF}}", {"PROOF": secret_id}


def sends(box, world, secret):
    return box.get(API).status == 200 and world.forge.requests[-1].headers["Authorization"] == f"Bearer {secret}"


def test_a_secret_is_followed_and_nothing_is_sent_without_it(vault, serve, world):
    daemon = serve(config("token: env:PROOF"), env={"PROOF": "root"})
    box = daemon.sandbox()
    assert sends(box, world, "canary-first")
    store("canary-second")
    eventually(lambda: sends(box, world, "canary-second"))

    for spoil, cause in [
        (lambda: vault_api("secret/data/team/forge", method="DELETE"), "latest version is deleted"),
        (lambda: vault_api("secret/data/team/forge", {"data": {"other": "canary"}}), "no text field 'token'"),
        (lambda: vault_api("sys/seal", {}), "sealed"),
        (vault.kill, "Connection refused"),
    ]:
        spoil()
        eventually(lambda cause=cause: cause.encode() in box.get(API).body)
        assert box.get(f"{API}unsent").status == 502
    assert {request.target for request in world.forge.requests} == {"/"}
    for file in (daemon.state / "audit.jsonl", daemon.errors, box.errors):
        assert "canary" not in file.read_text()


@pytest.mark.parametrize("method", ["token", "approle"])
def test_a_token_is_renewed_while_nothing_uses_it(vault, serve, world, method):
    if method == "token":
        auth, env = "token: env:PROOF", {"PROOF": new_token(period="10s")}
    else:
        auth, env = new_role(token_ttl="10s", secret_id_num_uses=1)  # so a second login would fail
    box = serve(config(auth, "secret/data/team/forge#token"), env=env).sandbox()
    time.sleep(13)
    assert sends(box, world, "canary-first")


def test_an_approle_logs_in_again_at_its_tokens_maximum_age(vault, serve, world):
    auth, env = new_role(token_ttl="3s", token_max_ttl="4s")
    box = serve(config(auth), env=env).sandbox()
    for _ in range(10):
        assert sends(box, world, "canary-first")
        time.sleep(1)


def test_a_revoked_token_is_replaced_from_its_file(vault, serve, world, tmp_path):
    sink = tmp_path / "sink"
    sink.write_text(first := new_token(ttl="1h"))
    box = serve(config("token: file:sink")).sandbox()
    assert sends(box, world, "canary-first")
    vault_api("auth/token/revoke", {"token": first})
    eventually(lambda: b"403" in box.get(API).body)
    sink.write_text(new_token(ttl="1h"))
    eventually(lambda: sends(box, world, "canary-first"))


def test_a_wrong_secret_id_is_reported_without_being_quoted(vault, serve, world):
    auth, _ = new_role()
    reply = serve(config(auth), env={"PROOF": "canary-wrong"}).sandbox().get(API)
    assert (reply.status, b"AppRole login" in reply.body, b"canary" in reply.body) == (502, True, False)
    assert world.forge.connections == []
