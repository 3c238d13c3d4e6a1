"""Java's trust store, wherever a JDK keeps it. test_fetching.py has the packaged JDK."""

import subprocess

import pytest

from tests.clients.bench import PROGRAMS, heavy, url

pytestmark = heavy


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """One that carries a store of its own, as a JDK from an archive does, with its program beside it."""
    folder = tmp_path_factory.mktemp("java")
    folder.chmod(0o755)
    subprocess.run(["javac", "-d", folder, PROGRAMS / "Fetch.java"], check=True)
    modules = "java.net.http,jdk.crypto.ec"
    subprocess.run(["jlink", "--add-modules", modules, "--output", folder / "runtime"], check=True)
    return folder


def test_the_store_of_a_mounted_jdk_is_covered_and_not_changed(bench, world, runtime):
    store = runtime / "runtime/lib/security/cacerts"
    assert not store.is_symlink()
    before = store.read_bytes()
    sandbox = bench(*[f"--ro={runtime}:/opt/java"] * 2)
    for lane in ("tunnelled", "terminated"):
        sandbox.succeeds(f"/opt/java/runtime/bin/java -cp /opt/java Fetch {url(lane)}")
        sandbox.assert_went_by(lane)
    assert len(world.forge.requests) == 2
    assert store.read_bytes() == before


def test_keytool_finds_the_whole_bundle_under_the_usual_password(bench):
    sandbox = bench()
    listing = sandbox.succeeds("keytool -list -cacerts -storepass changeit").stdout
    assert listing.count("trustedCertEntry") == sandbox.box.trust_bundle.count("BEGIN CERTIFICATE")
