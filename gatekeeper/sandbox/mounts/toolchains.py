"""Finding the toolchains on the caller's PATH, and which parts of them a sandbox is shown.

A toolchain is known by its layout, and only the parts named here are mounted. So a folder is never shown for being on
PATH, and the settings and caches that lie beside a toolchain's programs stay out.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from gatekeeper.linux.files import trace
from gatekeeper.sandbox.environment import PATH
from gatekeeper.sandbox.mounts import places
from gatekeeper.sandbox.spec import SYSTEM, Mount, Spec, is_in


class Layout(NamedTuple):
    """A kind of installation. Its paths are patterns, from the folder above the one on PATH."""

    marks: str  # it has all of these
    parts: str
    variable: str = ""  # names the installation
    passed: str = ""  # the caller's variables that choose a version


_VERSIONS = "bin libexec shims versions version plugins *env.d completions"
_VENV = Layout("pyvenv.cfg", "bin lib lib64 include share pyvenv.cfg")
_RUSTUP = Layout(
    "toolchains", "toolchains settings.toml update-hashes downloads tmp", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"
)
_LAYOUTS = (
    Layout("versions shims/python3", _VERSIONS, "PYENV_ROOT", "PYENV_VERSION"),
    Layout("versions shims/ruby", _VERSIONS, "RBENV_ROOT", "RBENV_VERSION"),
    Layout(
        "conda-meta",
        "bin sbin condabin lib lib64 libexec include share etc ssl go shell conda-meta compiler_compat *-linux-gnu",
    ),
    _VENV,
    Layout("bin/node lib/node_modules", "bin lib include"),
    Layout("bin/go pkg/tool", "bin pkg src lib api misc VERSION go.env"),
    Layout("bin/java release", "bin lib conf include jmods jre release"),
    Layout("bin/rustc lib/rustlib", "bin lib libexec"),
    Layout("bin/mvn boot", "bin boot lib conf"),
    Layout("bin/gradle lib/plugins", "bin lib"),
    Layout("bin/python3 lib/python3*/os.py", "bin lib lib64 include"),
)
# In any other folder on PATH, these are followed to their installations, or else shown alone.
_LINKED = ("python", "python3", "node", "npm", "npx", "go", "gofmt", "java", "javac", "mvn", "gradle", "conda", "pyenv")
_SINGLE_FILES = ("uv", "uvx", "micromamba", "node", "bun", "deno")
_VERSIONED_PYTHON = re.compile(r"python3\.\d+t?")

# In an installation, these can hold a registry's login or a project's keys.
_SECRETS = """
    pip.conf .condarc condarc condarc.d .mambarc pkgs conda-meta/state etc/odbc.ini etc/pip.conf
    etc/npmrc lib/node_modules/npm/npmrc lib/node_modules/npm/.npmrc bin/postactivate
    conf/management/jmxremote.password jre/lib/management/jmxremote.password
""".split()  # noqa: SIM905
_ACTIVATION = ("bin/activate", "bin/activate.csh", "bin/activate.fish")  # people add `export KEY=...` to a venv's
_CARGO_SETTINGS = ("credentials.toml", "credentials", "config.toml", "config")  # its home may lie in /usr
_URL_WITH_A_LOGIN = re.compile(rb'"url": *"[^"/]*//(?:[^"/]*@|[^"/]*/t/)')
_RECORD_END = 2048  # of a conda package's record, whose keys are sorted

# From the home. A project may name a Python in one of these, even if that is not on PATH.
_MANAGERS = """
    .pyenv/versions .conda/envs miniconda3 miniforge3 anaconda3 micromamba .asdf/installs .local/share/mise/installs
""".split()  # noqa: SIM905
_PROJECT_ENVIRONMENTS = (".venv", "venv")


def added_to(spec: Spec) -> Spec:
    """The spec with the caller's toolchains, and the Python of the workspace's virtual environment."""
    with spec.account.acting():
        return _Search(spec).result()


class _Search:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._home = home = Path(os.path.realpath(spec.account.home))
        self._writable = [mount.source for mount in spec.mounts if mount.writable]
        self._installations: dict[Path, bool] = {}  # each folder that was looked at, and whether it is one
        self._parts: list[Path] = []
        self._links: dict[Path, Path] = {}
        self._secrets: list[Path] = []
        self._emptied: list[Path] = []
        self._variables: dict[str, str] = {}
        self._environments = [spec.workspace / name for name in _PROJECT_ENVIRONMENTS] if spec.workspace else []
        self._uv_pythons = _folder(
            "UV_PYTHON_INSTALL_DIR", _folder("XDG_DATA_HOME", home / ".local/share") / "uv/python"
        )
        self._more_folders: list[Path] = []  # for the end of PATH

    def result(self) -> Spec:
        spec = self._spec
        written = dict.fromkeys(Path(name) for name in os.environ.get("PATH", "").split(":") if name.startswith("/"))
        folders = [folder for folder in written if os.path.isdir(folder)]
        for folder in folders:
            self._search(folder)
        for environment in self._environments:
            self._python_of(environment)
        if self._parts:
            self._lead_to(spec.account.home)
        mounts = list(spec.mounts)
        for part in sorted(set(self._parts)):
            if not _is_shown(part, mounts) and places.is_free(part, mounts, spec.copies, spec.directory):
                mounts.append(Mount(part, PurePosixPath(part), is_toolchain=True))
        links = {link: end for link, end in self._links.items() if places.is_vacant(link, mounts, spec)}
        if java := os.environ.get("JAVA_HOME"):
            self._variables |= (
                {"JAVA_HOME": str(_real(Path(java)))} if _is_shown(_real(Path(java, "bin")), mounts) else {}
            )
        holders = {path.parent for path in (*links, *(mount.source for mount in mounts if mount.is_toolchain))}
        found = [
            real for real in map(_real, [*folders, *self._more_folders]) if real in holders or _is_shown(real, mounts)
        ]
        return replace(
            spec,
            mounts=tuple(mounts),
            links=spec.links | {PurePosixPath(link): PurePosixPath(end) for link, end in links.items()},
            left_out=(*spec.left_out, *self._secrets),
            emptied=tuple(self._emptied),
            environment={"PATH": _search_path(found), **self._variables, **spec.environment},
        )

    def _search(self, folder: Path) -> None:
        """Look at one folder of PATH."""
        if not self._is_trusted(folder):
            self._environments.append(folder.parent)
            return
        real = _real(folder)
        programs = {name for name in (*_LINKED, *_SINGLE_FILES, "rustup") if os.path.exists(real / name)}
        # Where cargo and go install programs.
        own = _folder("CARGO_HOME", self._home / ".cargo") / "bin", _folder("GOPATH", self._home / "go") / "bin"
        if real in own:
            self._parts.append(real)
        if real in own or self._install(real.parent):
            self._lead_to(folder)
        else:
            versioned = () if _is_system(real) else filter(_VERSIONED_PYTHON.fullmatch, _names(real))
            for name in (*programs, *versioned):
                self._program(folder / name)
        if real == own[0] and _is_system(real):
            self._secrets += map(real.with_name, _CARGO_SETTINGS)
        if "rustup" in programs:
            self._install(_folder("RUSTUP_HOME", self._home / ".rustup"), _RUSTUP)
        if "uv" in programs:  # it finds them on PATH, and can still install others in the sandbox's home
            pythons = (self._uv_pythons / name for name in sorted(_names(self._uv_pythons), reverse=True))
            self._more_folders += (python / "bin" for python in pythons if self._install(python))

    def _program(self, path: Path) -> None:
        real = _real(path)
        if (_is_system(real) and not real.is_relative_to("/usr/local")) or not self._is_trusted(path):
            return
        if any(map(self._install, real.parents[1:5])):  # npm's script lies four folders deep
            self._lead_to(path)
        elif real.name in _SINGLE_FILES and os.path.isfile(real):
            self._parts.append(real)
            self._lead_to(path)

    def _python_of(self, environment: Path) -> None:
        """Add the Python that a virtual environment names. A sandbox may have named it, so not any will do."""
        starts = [environment / "bin/python"]
        with suppress(OSError):
            if os.path.isfile(settings := environment / "pyvenv.cfg"):
                with settings.open("rb") as file:
                    homes = re.findall(rb"(?m)^home *= *(/[^\0\n]*?)\s*$", file.read(4096))
                starts += (Path(os.fsdecode(home), "python3") for home in homes[:1])
        known = [folder for folder, is_one in self._installations.items() if is_one]
        managed = [self._uv_pythons, *known, *(_real(self._home / name) for name in _MANAGERS)]
        for start in starts:
            real = _real(start)
            if real.name.startswith(("python", "pypy")) and os.path.isfile(real):
                is_the_systems = real.stat().st_uid == 0 and not is_in(real, self._home)
                if (is_the_systems or any(is_in(real, folder) for folder in managed)) and self._install(
                    real.parent.parent
                ):
                    self._lead_to(start)

    def _install(self, top: Path, *layouts: Layout) -> bool:
        """Add a folder's parts if it is an installation, and say whether it is."""
        if top not in self._installations:
            is_shared = is_in(self._home, top) or top in (self._home / ".local", Path("/usr/local"), *SYSTEM)
            fitting = (each for each in layouts or _LAYOUTS if all(_has(top, mark) for mark in each.marks.split()))
            layout = None if is_shared or os.path.islink(top) or not self._is_trusted(top) else next(fitting, None)
            self._installations[top] = layout is not None
            if layout:
                self._add(top, layout)
        return self._installations[top]

    def _add(self, top: Path, layout: Layout) -> None:
        for name in _names(top):
            if any(fnmatchcase(name, pattern) for pattern in layout.parts.split()):
                if os.path.islink(top / name):
                    self._links[top / name] = _real(top / name)
                else:
                    self._parts.append(top / name)
        if layout.variable:
            self._variables[layout.variable] = str(top)
        if layout.passed in os.environ:
            self._variables[layout.passed] = os.environ[layout.passed]
        if layout is _VENV:
            self._environments.append(top)
        if any(mount.is_in_place and is_in(top, mount.source) for mount in self._spec.mounts):
            return  # the caller gave all of it
        versions = [top / "versions" / name for name in _names(top / "versions")]
        for each in (
            top,
            *versions,
            *(version / "envs" / name for version in versions for name in _names(version / "envs")),
        ):
            self._secrets += _secrets_in(each)
            # Conda needs this file, but not the commands in it.
            self._emptied += filter(os.path.isfile, [each / "conda-meta/history"])

    def _lead_to(self, path: Path) -> None:
        """Make again the links on the way, so that a path which a script spells out leads to the same place."""
        with suppress(OSError):
            self._links |= {link: _real(link) for link in trace(path)[1]}
        if path == self._spec.account.home != self._home:  # /home itself may be the link, and the sandbox has its own
            self._links[path] = self._home

    def _is_trusted(self, path: Path) -> bool:
        """Whether the sandbox has no say in where a path leads."""
        try:
            real, links = trace(path)
        except OSError:
            return False
        return not any(is_in(step, folder) for folder in self._writable for step in (real, *links))


def _secrets_in(top: Path) -> Iterator[Path]:
    names = [*_SECRETS, *(_ACTIVATION if os.path.exists(f"{top}/pyvenv.cfg") else ())]
    names += (f"conf/{name}" for name in _names(top / "conf") if name.startswith("settings"))  # Maven's, and its copies
    for folder in ("etc/conda/activate.d", "etc/conda/deactivate.d"):
        names += (f"{folder}/{name}" for name in _names(top / folder) if not _is_packaged(top, folder, name))
    for name in names:
        with suppress(OSError):
            if os.lstat(f"{top}/{name}").st_size and _real(top / name) == top / name:
                yield top / name
    for name in _names(top / "conda-meta"):
        with suppress(OSError):
            if name.endswith(".json") and os.path.isfile(record := f"{top}/conda-meta/{name}"):
                with open(record, "rb", buffering=0) as file:  # noqa: PTH123
                    file.seek(max(file.seek(0, os.SEEK_END) - _RECORD_END, 0))
                    if _URL_WITH_A_LOGIN.search(file.read()):
                        yield Path(record)


def _is_packaged(top: Path, folder: str, script: str) -> bool:
    """Whether conda installed a script. Only the records of packages that it could be named after are read."""
    near = (name for name in _names(top / "conda-meta") if re.split("[-_]", name.removeprefix("lib"))[0] in script)
    records = filter(os.path.isfile, (top / "conda-meta" / name for name in near))
    with suppress(OSError):
        return any(os.fsencode(f'"{folder}/{script}"') in record.read_bytes() for record in records)
    return False


def _search_path(folders: list[Path]) -> str:
    """The caller's folders in their order, with the sandbox's usual ones in place of the first of those."""
    usual = {_real(Path(name)) for name in PATH.split(":")}
    names = (PATH if folder in usual else str(folder) for folder in folders)
    return ":".join(dict.fromkeys([*names, PATH]))


def _is_shown(path: Path, mounts: list[Mount]) -> bool:
    shown = (mount.source for mount in mounts if mount.is_in_place)
    return _is_system(path) or any(is_in(path, folder) for folder in shown)


def _is_system(path: Path) -> bool:
    return Path(*path.parts[:2]) in SYSTEM


def _has(top: Path, pattern: str) -> bool:
    return any(top.glob(pattern)) if "*" in pattern else os.path.exists(f"{top}/{pattern}")


def _folder(variable: str, default: Path) -> Path:
    return _real(Path(os.environ.get(variable) or default))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
