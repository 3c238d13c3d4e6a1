"""nginx in a sealed network, and how programs are run there. Proxies get one core; clients and the server another."""

import ctypes
import gzip
import os
import random
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from bench import events, mirror
from gatekeeper.linux import seccomp
from gatekeeper.pki.certificates import Authority, new_authority
from gatekeeper.tools.lab.dns import NameServer
from gatekeeper.tools.lab.network import Network

SMALL_BYTES = 1 << 10
LARGE_BYTES = 1 << 30
TEXT_BYTES = 1 << 28

TOKEN = "bench-0123456789abcdef0123456789abcdef"
NAME = "bench.test"
SERVER = "203.0.113.10"
NAME_SERVER = "203.0.113.53"
PROXY_CORE, LOAD_CORE = (["taskset", "--cpu-list", str(core)] for core in sorted(os.sched_getaffinity(0))[:2])

NGINX_HTTP = """
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    keepalive_requests 100000000; ssl_protocols TLSv1.2 TLSv1.3;
    ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
"""
_SERVER_BLOCK = f"""
http {{
    {NGINX_HTTP} access_log off; root {{folder}}/files; map_hash_bucket_size 128;
    map $http_authorization $keyed {{ "Bearer {TOKEN}" yes; default no; }}
    client_max_body_size 0;
    server {{ listen unix:{{folder}}/sink.sock; return 200; }}
    server {{
        listen {SERVER}:443 ssl http2 backlog=4096; add_header Served-Over $server_protocol;
        location = /keyed {{ return 200 $keyed; }}
        location = {events.PATH} {{ proxy_pass http://unix:{{folder}}/events.sock; proxy_buffering off; }}
        location = /gzip/text {{ alias {{folder}}/files/text; gzip_static always; }}
        location /mirror/simple/ {{ types {{ text/html html; }} }}
        location /mirror/npm/ {{ try_files $uri/index.json $uri =404; types {{ application/json json; }} }}
        location ~ ^/(v1/messages|upload)$ {{  # it answers only once it has the whole body
            proxy_pass http://unix:{{folder}}/sink.sock; client_body_buffer_size 1m;
            proxy_pass_request_body off; proxy_set_header Content-Length "";
        }}
        location /small/ {{ rewrite ^ /small break; }}
    }}
}}
"""
_PATIENCE_SECONDS = 300
_BLOCK_BYTES = 1 << 24


@dataclass
class Subject:
    """A running proxy. A client's command goes behind `prefix`, is aimed at `url`, and can read `files`."""

    pids: list[int]
    url: str
    files: Path
    prefix: Sequence[str] = ()
    records: Path | None = None

    def client(self, *command: str) -> subprocess.CompletedProcess[str]:
        """With OpenSSL's own defaults, so that the choice of key exchange is the same on every machine."""
        return subprocess.run(
            [*LOAD_CORE, *self.prefix, "env", "OPENSSL_CONF=/dev/null", *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
            env={"PATH": os.environ["PATH"]},
        )

    def expect_key(self, *, added: bool) -> None:
        answer = self.client("curl", "-sSk", "--http1.1", f"{self.url}/keyed")
        if answer.stdout != ("yes" if added else "no"):
            sys.exit(f"asked whether it got the key, the server said: {answer.stdout}{answer.stderr}")

    def cpu_seconds(self) -> float:
        """Of all its processes' threads."""
        threads = (path for pid in self.pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def memory_mib(self, field: str, file: str = "status") -> float:
        texts = (Path(f"/proc/{pid}/{file}").read_text() for pid in self.pids)
        return sum(int(find(rf"{field}:\s+(\d+) kB", text)) for text in texts) / 1024

    def forget_peak(self) -> float:
        """Gives its resident size now."""
        for pid in self.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        return self.memory_mib("VmRSS")


class Launch(NamedTuple):
    """A command that makes a sandbox and runs `true` in it."""

    command: list[str]
    folder: str = "/"


class Stage:
    """Making one moves this process into the sealed network for good."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.serials = count()  # so that proxies that run together have ports and files of their own
        self._network = Network()
        self._network.add_address(SERVER)
        NameServer(self._network, NAME_SERVER).zone[NAME] = [SERVER]
        authority = Authority(new_authority("bench"))
        folder.chmod(0o755)  # Squid runs as another user
        (folder / "root.pem").write_bytes(authority.pem)
        (folder / "server.pem").write_bytes(authority.issue([NAME, SERVER], time.time()))
        (folder / "files").mkdir()
        (folder / "files/small").write_bytes(bytes(SMALL_BYTES))
        shutil.copy(Path(__file__).with_name("requests.lua"), folder / "files")
        shutil.copy(events.__file__, folder / "files")

    def add_large_files(self) -> None:
        """Random bytes, as in an archive, and text both plain and compressed."""
        files, noise, text = self.folder / "files", random.Random(0).randbytes(_BLOCK_BYTES), mirror.source_text()
        text_block = (text.encode() * (_BLOCK_BYTES // len(text) + 1))[:_BLOCK_BYTES]
        blocks = {"large": noise, "text": text_block, "text.gz": gzip.compress(text_block, 6)}
        for name, block in blocks.items():
            with (files / name).open("wb") as file:
                file.writelines([block] * ((LARGE_BYTES if name == "large" else TEXT_BYTES) // _BLOCK_BYTES))

    def write(self, name: str, template: str, port: int = 0) -> str:
        (self.folder / name).write_text(template.replace("{folder}", str(self.folder)).replace("{port}", str(port)))
        return str(self.folder / name)

    def nginx_command(self, name: str, blocks: str, modules: str = "", port: int = 0) -> list[str]:
        start = f"{modules} daemon off; master_process off; pid {{folder}}/{name}.pid;"
        start += " events { worker_connections 4096; }"
        return [program("nginx"), "-e", "stderr", "-c", self.write(f"{name}.conf", start + blocks, port)]

    @contextmanager
    def server(self) -> Iterator[None]:
        with self._network.in_world():
            process = start([*LOAD_CORE, *self.nginx_command("server", _SERVER_BLOCK)])
        source = start([*LOAD_CORE, sys.executable, events.__file__, "serve", str(self.folder / "events.sock")])
        with running(source, (self.folder / "events.sock").exists), running(process, lambda: listening(SERVER, 443)):
            yield


def cpu_seconds_of(action: Callable[[], object]) -> float:
    """The CPU time of an action and of every process that it starts. `getrusage` would miss those nobody waits for."""
    software, task_clock, inherited = 1, 1, 0x2  # see perf_event_open(2)
    event = struct.pack("IIQ24xQ16x", software, 64, task_clock, inherited)
    arguments = map(ctypes.c_long, (0, -1, -1, 0))
    counter = ctypes.CDLL(None).syscall(ctypes.c_long(seccomp.call_number("perf_event_open")), event, *arguments)
    if counter < 0:
        sys.exit("the kernel gives no counter of CPU time")
    with os.fdopen(counter, "rb", buffering=0) as file:
        action()
        return int.from_bytes(file.read(8), sys.byteorder) / 1e9


def program(name: str) -> str:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"{name} is not installed")


def find(pattern: str, text: str) -> str:
    match = re.search(pattern, text) or sys.exit(f"expected {pattern} in:\n{text}")
    return match[1]


def start(command: Sequence[str], output: int | None = None, **variables: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, env={"PATH": os.environ["PATH"], **variables}
    )


@contextmanager
def running(process: subprocess.Popen[bytes], ready: Callable[[], bool]) -> Iterator[None]:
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


def listening(address: str, port: int) -> bool:
    with socket.socket() as sock:
        sock.settimeout(1)
        return sock.connect_ex((address, port)) == 0
