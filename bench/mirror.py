"""A mirror of made-up npm and Python packages as static files, and a project that depends on each kind."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

PACKAGES = 200
MODULES = 20  # in each package
MODULE_BYTES = 8000


def source_text() -> str:
    """This project's source, as text that compresses and escapes as an agent's does."""
    return "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("gatekeeper/**/*.py")))


def write_mirror(files: Path, url: str) -> None:
    """The mirror goes in `mirror`, to be served at `url`, and the project in `project`."""
    text, names = source_text().encode(), [f"package{number}" for number in range(PACKAGES)]
    for number, name in enumerate(names):
        starts = ((number * MODULES + each) * MODULE_BYTES % (len(text) - MODULE_BYTES) for each in range(MODULES))
        modules = [text[start : start + MODULE_BYTES] for start in starts]
        _write_npm(files / "mirror/npm" / name, f"{url}/npm/{name}", name, modules)
        _write_wheel(files / "mirror/simple" / name, name, modules)
    _write(files / "project/package.json", json.dumps({"dependencies": dict.fromkeys(names, "^1.0.0")}).encode())
    project = f'[project]\nname = "project"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = {names}\n'
    _write(files / "project/pyproject.toml", project.encode())


def _write_npm(folder: Path, url: str, name: str, modules: list[bytes]) -> None:
    manifest, packed = {"name": name, "version": "1.0.0"}, io.BytesIO()
    members = {f"m{number}.js": data for number, data in enumerate(modules)}
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for path, data in {"package.json": json.dumps(manifest).encode(), **members}.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    digest = base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
    dist = {"tarball": f"{url}/-/{name}-1.0.0.tgz", "integrity": f"sha512-{digest}"}
    index = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {**manifest, "dist": dist}}}
    _write(folder / f"-/{name}-1.0.0.tgz", packed.getvalue())
    _write(folder / "index.json", json.dumps(index).encode())


def _write_wheel(folder: Path, name: str, modules: list[bytes]) -> None:
    metadata, packed = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n".encode(), io.BytesIO()
    members = {f"{name}/m{number}.py": data for number, data in enumerate(modules)}
    members[f"{name}-1.0.dist-info/METADATA"] = metadata
    members[f"{name}-1.0.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    members[f"{name}-1.0.dist-info/RECORD"] = "".join(f"{path},,\n" for path in members).encode()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in members.items():
            archive.writestr(path, data)
    wheel, digest = f"{name}-1.0-py3-none-any.whl", hashlib.sha256(packed.getvalue()).hexdigest()
    _write(folder / wheel, packed.getvalue())
    _write(folder / f"{wheel}.metadata", metadata)
    _write(folder / "index.html", f'<a href="{wheel}#sha256={digest}" data-core-metadata="true">{wheel}</a>'.encode())


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
