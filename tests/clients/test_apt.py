"""apt against a flat repository. /usr is read-only, so it keeps its state in the workspace and only downloads."""

import hashlib
import subprocess

import pytest

from tests.clients.bench import heavy, url

pytestmark = heavy

CONTROL = "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: A <a@forge.test>\nDescription: Greets\n"
APT = "apt-get -o Dir=/workspace/apt"
FOLDERS = "etc/apt/apt.conf.d etc/apt/preferences.d etc/apt/sources.list.d var/lib/apt/lists var/cache/apt/archives"


@pytest.fixture
def repository(world, tmp_path):
    control = tmp_path / "package/DEBIAN"
    control.mkdir(parents=True)
    control.chmod(0o755)
    (control / "control").write_text(CONTROL)
    subprocess.run(["dpkg-deb", "--build", control.parent, tmp_path / "greeting.deb"], check=True)
    package = (tmp_path / "greeting.deb").read_bytes()
    index = f"{CONTROL}Filename: greeting.deb\nSize: {len(package)}\nSHA256: {digest(package)}\n".encode()
    release = f"Date: Sat, 01 Jan 2000 00:00:00 UTC\nSHA256:\n {digest(index)} {len(index)} Packages\n".encode()
    for path, content in {"/greeting.deb": package, "/Packages": index, "/Release": release}.items():
        world.forge.routes[path] = lambda request, content=content: request.reply(content)
    for path in ("/InRelease", "/Release.gpg"):
        world.forge.routes[path] = lambda request: request.reply(b"", 404)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def update_from(lane: str) -> str:
    """`trusted` waives the repository's signature. It has no bearing on TLS."""
    return f"echo 'deb [trusted=yes] {url(lane)} /' >apt/etc/apt/sources.list && {APT} update --error-on=any"


@pytest.mark.parametrize("lane", ["plain", "tunnelled", "terminated"])
def test_a_package_is_downloaded(bench, world, repository, lane):
    sandbox = bench()
    sandbox.succeeds(f"mkdir apt && cd apt && mkdir -p {FOLDERS}")

    assert "403" in sandbox.fails(update_from("refused")).stderr
    sandbox.assert_refused()

    sandbox.succeeds(f"{update_from(lane)} && {APT} download greeting")
    assert sandbox.succeeds("dpkg-deb --field greeting_1.0_all.deb Package").stdout == "greeting\n"
    assert {"/Packages", "/greeting.deb"} <= {seen.target for seen in world.forge.requests}
    sandbox.assert_went_by(lane)
