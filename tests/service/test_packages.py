"""Each way of installing with pip gives a working command, with no dependency but those that it declares."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.lab import daemon

CHECKOUT = Path(__file__).parents[2]
WHEELS = CHECKOUT / "build/wheels"

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def wheel(_):
    (found,) = WHEELS.glob("gatekeeper-*.whl")
    return found


def source_archive(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder], cwd=CHECKOUT, check=True)
    (found,) = folder.glob("*.tar.gz")
    return found


def git_url(folder):
    """Of the files as they are now, committed or not."""
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test@forge.test"]
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    for words in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--message=Everything"]):
        subprocess.run([*git, f"--work-tree={CHECKOUT}", *words], cwd=CHECKOUT, check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("package", [wheel, source_archive, git_url])
def test_it_installs_and_runs_the_demo(package, gatekeeper, monkeypatch, tmp_path):
    (source := tmp_path / "source").mkdir()
    venv.create(tmp_path / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--isolated", "--python", tmp_path / "venv/bin/python"]
    offline = ["--no-index", "--no-cache-dir", "--no-compile", "--find-links", WHEELS]
    subprocess.run([*pip, "install", *offline, package(source)], check=True)
    shutil.rmtree(source)

    (installed,) = tmp_path.glob("venv/lib/*/site-packages/gatekeeper")
    expected = {
        (folder / name).relative_to(CHECKOUT / "gatekeeper")
        for folder, _, names in (CHECKOUT / "gatekeeper").walk(follow_symlinks=True)
        for name in names
        if folder.name != "__pycache__"
    }
    assert [path for path in expected if not (installed / path).is_file()] == []

    monkeypatch.setattr(daemon, "COMMAND", str(tmp_path / "venv/bin/gatekeeper"))
    monkeypatch.chdir(tmp_path)
    done = gatekeeper("demo")
    assert (done.returncode, "   ok: " in done.stdout) == (0, True), done.stdout + done.stderr
