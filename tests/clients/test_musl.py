"""musl's resolver, which asks for A and AAAA at once. test_python_packages.py has a musl program with TLS."""

import subprocess

from tests.clients.bench import PROGRAMS, host


def test_a_static_program_resolves_and_fetches(bench, world, tmp_path):
    subprocess.run(["musl-gcc", "-static", "-o", tmp_path / "fetch", PROGRAMS / "fetch.c"], check=True)
    sandbox = bench(f"--ro={tmp_path / 'fetch'}:/built/fetch")

    assert sandbox.succeeds(f"/built/fetch {host('refused')}").stdout.startswith("HTTP/1.1 403 ")
    sandbox.assert_refused()
    assert sandbox.fails("/built/fetch other.test").stderr == "Name does not resolve\n"

    assert sandbox.succeeds(f"/built/fetch {host('plain')}").stdout.endswith(f"hello from {host('plain')}\n")
    assert [seen.headers["Host"] for seen in world.forge.requests] == [host("plain")]
    sandbox.assert_went_by("plain")
