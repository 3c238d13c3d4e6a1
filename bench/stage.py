"""nginx in a sealed network, and the proxies that can stand in front of it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gatekeeper.certificates import Authority, new_authority
from gatekeeper.lab.dns import NameServer
from gatekeeper.lab.network import Network

SMALL_BYTES = 1 << 10
LARGE_BYTES = 256 << 20

_NAME = "bench.test"
_SERVER = "203.0.113.10"
_NAME_SERVER = "203.0.113.53"
_MITMPROXY_PORT = 8443
_PATIENCE_SECONDS = 300

_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    access_log off; keepalive_requests 100000000;
    server {{
        listen {server}:443 ssl http2;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        root {folder}/files; add_header Served-Over $server_protocol;
    }}
}}
"""
_GATEKEEPER = """
version: 1
upstream: {{nameservers: [{name_server}], ca_files: [root.pem], private: [{server}/32]}}
rules:
  - name: files
    hosts: [{name}]
    when: request.method == "GET" && request.path.startsWith("/")
    http2: true
"""


@dataclass
class Subject:
    """A running proxy. A client's command goes behind `prefix`, and is aimed at `url`."""

    pids: list[int]
    url: str
    prefix: Sequence[str] = ()

    def client(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.prefix, *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
            env={"PATH": os.environ["PATH"]},
        )


class Stage:
    """Making one moves this process into the sealed network for good."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._network = Network()
        self._network.add_address(_SERVER)
        NameServer(self._network, _NAME_SERVER).zone[_NAME] = [_SERVER]
        authority = Authority(new_authority("bench"))
        (folder / "root.pem").write_bytes(authority.pem)
        (folder / "server.pem").write_bytes(authority.issue([_NAME, _SERVER], time.time()))
        (folder / "files").mkdir()
        (folder / "files/small").write_bytes(bytes(SMALL_BYTES))
        with (folder / "files/large").open("wb") as file:
            file.truncate(LARGE_BYTES)

    @contextmanager
    def nginx(self) -> Iterator[None]:
        config = self._folder / "nginx.conf"
        config.write_text(_NGINX.format(folder=self._folder, server=_SERVER))
        with self._network.in_world():
            process = _start([program("nginx"), "-e", "stderr", "-c", str(config)])
        with _running(process, lambda: _listening(_SERVER, 443)):
            yield

    @contextmanager
    def gatekeeper(self) -> Iterator[Subject]:
        config = self._folder / "gatekeeper.yaml"
        config.write_text(_GATEKEEPER.format(name=_NAME, server=_SERVER, name_server=_NAME_SERVER))
        command, state = [sys.executable, "-m", "gatekeeper"], ["--state-dir", str(self._folder / "state")]

        def status() -> subprocess.CompletedProcess[bytes]:
            return subprocess.run([*command, "status", "--json", *state], capture_output=True)

        with _running(_start([*command, "serve", "-c", str(config), *state]), lambda: status().returncode == 0):
            pids = [process["pid"] for process in json.loads(status().stdout)["processes"]]
            yield Subject(pids, f"https://{_NAME}", [*command, "run", *state, "--"])

    @contextmanager
    def mitmproxy(self, mitmdump: str) -> Iterator[Subject]:
        options = {
            "confdir": self._folder / "mitmproxy",
            "stream_large_bodies": 1,
            "ssl_verify_upstream_trusted_ca": self._folder / "root.pem",
        }
        mode = f"reverse:https://{_SERVER}@127.0.0.1:{_MITMPROXY_PORT}"
        process = _start([mitmdump, "--quiet", "--mode", mode, *(f"--set={k}={v}" for k, v in options.items())])
        with _running(process, lambda: _listening("127.0.0.1", _MITMPROXY_PORT)):
            yield Subject([process.pid], f"https://127.0.0.1:{_MITMPROXY_PORT}")


def program(name: str) -> str:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"{name} is not installed")


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})


@contextmanager
def _running(process: subprocess.Popen[bytes], ready: Callable[[], bool]) -> Iterator[None]:
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{process.args!r} did not start")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def _listening(address: str, port: int) -> bool:
    with socket.socket() as sock:
        sock.settimeout(1)
        return sock.connect_ex((address, port)) == 0
