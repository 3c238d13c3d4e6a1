"""npm against a registry. It asks for a scoped package with an encoded slash."""

import base64
import hashlib
import io
import json
import tarfile

from tests.clients.bench import both_lanes, heavy, url

pytestmark = heavy

MANIFEST = {"name": "@scope/greeting", "version": "1.0.0"}
DOCUMENT, TARBALL = "/@scope%2fgreeting", "/@scope/greeting/-/greeting-1.0.0.tgz"
INSTALL = "npm install --no-audit --no-update-notifier @scope/greeting --registry"


def tarball() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(MANIFEST), "index.js": "module.exports = 'hello';"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


@both_lanes
def test_a_scoped_package_is_installed(bench, world, lane):
    content = tarball()
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(content).digest()).decode()
    release = MANIFEST | {"dist": {"tarball": url(lane, TARBALL), "integrity": integrity}}
    document = {"name": MANIFEST["name"], "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    world.forge.routes[DOCUMENT] = lambda request: request.reply(json.dumps(document).encode())
    world.forge.routes[TARBALL] = lambda request: request.reply(content)
    sandbox = bench()

    assert "E403" in sandbox.fails(f"{INSTALL} {url('refused')}").stderr
    sandbox.assert_refused()

    assert sandbox.succeeds(f"{INSTALL} {url(lane)}").stderr == ""
    assert sandbox.succeeds("""node -p 'require("@scope/greeting")'""").stdout == "hello\n"
    assert {seen.target for seen in world.forge.requests} == {DOCUMENT, TARBALL}
    sandbox.assert_went_by(lane)
