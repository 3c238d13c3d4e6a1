"""pip and uv against a simple index."""

import io
import sys
import zipfile

import pytest

from tests.clients.bench import CLIENTS, both_lanes, heavy, python_mounts, url

WHEEL = "greeting-1.0-py3-none-any.whl"
INSTALLERS = {
    "pip": (sys.prefix, f"{sys.prefix}/bin/python -m pip --disable-pip-version-check install"),
    "uv": (CLIENTS, f"{CLIENTS}/bin/uv pip install --python {CLIENTS}/bin/python"),
    "uv-musl": (CLIENTS, f"{CLIENTS}/musl/bin/uv pip install --python {CLIENTS}/bin/python"),
}


def wheel() -> bytes:
    files = {
        "greeting.py": "TEXT = 'hello'\n",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "greeting-1.0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@both_lanes
@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=heavy), pytest.param("uv-musl", marks=heavy)])
def test_a_package_is_installed(bench, world, installer, lane):
    page, content = f'<!DOCTYPE html><a href="/{WHEEL}">{WHEEL}</a>'.encode(), wheel()
    world.forge.routes["/simple/greeting/"] = lambda request: request.reply(page, 200, {"Content-Type": "text/html"})
    world.forge.routes[f"/{WHEEL}"] = lambda request: request.reply(content)
    environment, install = INSTALLERS[installer]
    sandbox = bench(*python_mounts(environment))

    sandbox.fails(f"{install} --target site --index-url {url('refused', '/simple')} greeting")
    sandbox.assert_refused()

    sandbox.succeeds(f"{install} --target site --index-url {url(lane, '/simple')} greeting")
    assert sandbox.succeeds("cat site/greeting.py").stdout == "TEXT = 'hello'\n"
    assert {seen.target for seen in world.forge.requests} == {"/simple/greeting/", f"/{WHEEL}"}
    sandbox.assert_went_by(lane)
