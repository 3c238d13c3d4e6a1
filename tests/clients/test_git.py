"""git against git http-backend."""

import base64
import os
import subprocess

import pytest

from tests.clients.bench import CONFIG, both_lanes, url
from tests.lab.daemon import TOKEN

MIB = 1 << 20
GIT = "git -c user.name=Agent -c user.email=agent@forge.test"
BASIC_CONFIG = CONFIG.replace("from: env:FORGE_TOKEN,", "from: env:FORGE_TOKEN, type: basic, username: agent,")
AUTHORIZATION = "Basic " + base64.b64encode(f"agent:{TOKEN}".encode()).decode()


class Forge:
    """One repository, with one commit."""

    def __init__(self, folder, server):
        self.folder = folder
        self.authorization = None  # if set, every request needs it
        self.environment = {"PATH": os.environ["PATH"], "GIT_DIR": str(folder / "project.git")}
        self.git("init", "--bare", "--initial-branch=main")
        self.git("config", "http.receivepack", "true")
        history = "commit refs/heads/main\ncommitter A <a@forge.test> 0 +0000\ndata 0\nM 644 inline README\ndata 2\nhi"
        self.git("fast-import", input=history)
        for path in ("info/refs", "git-upload-pack", "git-receive-pack"):
            server.routes[f"/project.git/{path}"] = self.answer

    def git(self, *arguments, **options) -> str:
        options |= {"env": self.environment, "check": True, "capture_output": True, "text": True}
        return subprocess.run(["git", *arguments], **options).stdout

    def answer(self, request):
        body = request.read_body()
        if self.authorization and request.headers["Authorization"] != self.authorization:
            request.reply(b"", 401, {"WWW-Authenticate": "Basic"})
            return
        path, _, query = request.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": request.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=variables, stdout=subprocess.PIPE).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        request.reply(content, int(headers.pop("Status", "200")[:3]), headers)


@pytest.fixture
def forge(world, tmp_path):
    return Forge(tmp_path, world.forge)


def clone_and_commit(sandbox, lane, size) -> str:
    assert sandbox.succeeds(f"git clone -q {url(lane, '/project.git')} && cat project/README").stdout == "hi"
    sandbox.succeeds(f"cd project && head -c {size} /dev/urandom >data && git add data && {GIT} commit -qm Data")
    return sandbox.succeeds("git -C project rev-parse HEAD").stdout


@both_lanes
def test_clone_and_push(bench, forge, lane):
    sandbox = bench()
    commit = clone_and_commit(sandbox, lane, 1000)
    sandbox.succeeds("git -C project push")
    assert forge.git("rev-parse", "main") == commit
    sandbox.assert_went_by(lane)


def test_a_50_mib_push_carries_a_credential_that_the_sandbox_never_has(bench, forge, world):
    forge.authorization = AUTHORIZATION
    sandbox = bench(config=BASIC_CONFIG)
    assert "Username" in sandbox.fails(f"git ls-remote {url('terminated', '/project.git')}").stderr

    commit = clone_and_commit(sandbox, "brokered", 50 * MIB)
    sandbox.succeeds("git -C project push")
    assert forge.git("rev-parse", "main") == commit
    upload = world.forge.requests[-1]
    assert upload.headers["Transfer-Encoding"] == "chunked"
    assert len(upload.body) > 50 * MIB
    assert sandbox.daemon.crossings(method="POST", path="/project.git/git-receive-pack", credential="forge")
    sandbox.assert_went_by("brokered")


def test_a_rule_can_allow_cloning_and_refuse_pushing(bench, forge, world):
    rule = """
        rules:
          - name: clone
            hosts: [terminated.forge.test]
            when: request.method == "GET" || request.path.endsWith("/git-upload-pack")
    """
    sandbox = bench(config=rule)
    before = forge.git("rev-parse", "main")
    clone_and_commit(sandbox, "terminated", 2 * MIB)
    assert "403" in sandbox.fails("git -C project push").stderr
    assert forge.git("rev-parse", "main") == before
    assert "/project.git/git-receive-pack" not in [seen.target for seen in world.forge.requests]
    assert sandbox.daemon.crossings(path="/project.git/git-receive-pack", decision="deny")
