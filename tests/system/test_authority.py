"""The CA can be the operator's, and can be rotated under running sandboxes."""

import subprocess

import pytest

RULES = "rules: [{name: docs, hosts: ['*.forge.test'], tls: terminate}]\n"
USAGE = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]


def make_ca(folder, name, *options, extensions=USAGE):
    added = [word for extension in extensions for word in ("-addext", extension)]
    words = [
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        f"/CN={name}",
        "-keyout",
        f"{name}.key",
        "-out",
        f"{name}.crt",
    ]
    subprocess.run(["openssl", "req", *words, *added, *options], cwd=folder, check=True, capture_output=True)
    parts = [f"{name}.crt", *options[1:2], f"{name}.key"]
    (folder / f"{name}.pem").write_text("".join((folder / part).read_text() for part in parts))


def issuer_for(box, host):
    assert box.curl(f"https://{host}.forge.test/").status == 0
    with box.tls(f"{host}.forge.test") as sock:
        return sock.getpeercert()["issuer"][0][0][1]


def test_rotating_breaks_no_running_sandbox_even_across_a_restart(serve):
    daemon = serve(RULES)
    old = daemon.sandbox()
    before = issuer_for(old, "a")
    assert daemon.command("ca", "rotate").returncode == 0
    new = daemon.sandbox()
    after = issuer_for(new, "a")
    assert (after != before, (daemon.state / "ca.crt").read_text() in new.trust_bundle) == (True, True)
    assert issuer_for(old, "b") == before

    daemon.stop()
    daemon = serve(RULES)
    assert (issuer_for(old, "c"), issuer_for(new, "c")) == (before, after)
    old.end()
    daemon.stop()
    serve(RULES)
    assert list(daemon.state.glob("keys/ca-*")) == []


def test_the_operators_own_ca_may_be_an_intermediate_and_is_rotated_by_a_reload(serve, tmp_path):
    make_ca(tmp_path, "root")
    for name in ("first", "second"):
        make_ca(tmp_path, name, "-CA", "root.crt", "-CAkey", "root.key")
    daemon = serve(RULES + "daemon: {ca: 'file:first.pem'}\n")
    old = daemon.sandbox()
    assert "PRIVATE" not in old.trust_bundle
    assert daemon.reload(RULES + "daemon: {ca: ['file:second.pem', 'file:first.pem']}\n").returncode == 0
    assert (issuer_for(old, "a"), issuer_for(daemon.sandbox(), "a")) == ("first", "second")
    assert list(daemon.state.glob("keys/ca*")) == []


@pytest.mark.parametrize(("file", "cause"), [("ca.crt", "unencrypted key"), ("ca.pem", "keyUsage=keyCertSign")])
def test_an_unusable_ca_is_named(gatekeeper, tmp_path, file, cause):
    make_ca(tmp_path, "ca", extensions=USAGE[:1])
    done = gatekeeper("serve", "-c", gatekeeper.config(RULES + f"daemon: {{ca: 'file:{file}'}}\n"))
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_a_reload_refuses_a_damaged_ca(serve):
    daemon = serve(RULES)
    key = daemon.state / "keys/ca.pem"
    whole = key.read_text()
    key.write_text((daemon.state / "ca.crt").read_text())
    done = daemon.command("reload")
    assert (done.returncode, "the CA cannot be used" in done.stderr) == (2, True), done.stderr
    assert issuer_for(daemon.sandbox(), "a")
    key.write_text(whole)
    assert daemon.command("reload").returncode == 0
