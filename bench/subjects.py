"""gatekeeper and its peers, each set up to do the same job and to log it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from bench.stage import (
    NAME,
    NAME_SERVER,
    NGINX_HTTP,
    PROXY_CORE,
    SERVER,
    TOKEN,
    Launch,
    Stage,
    Subject,
    listening,
    program,
    running,
    start,
)
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import GetStatus, Status
from gatekeeper.ipc.messages.launch import Attached, Claims
from gatekeeper.sandbox.foreign import attachment

PEERS = Path(__file__).parents[1] / ".peers"
RUNSC_FOLDER = Path(__file__).parents[1] / "build/gvisor/usr/bin"
GATEKEEPER = [str(Path(sys.executable).with_name("gatekeeper"))]

TUNNELLED = "tls: passthrough"
TERMINATED = """when: 'request.method == "GET" && request.path.startsWith("/")', http2: true"""
BROKERED = f"{TERMINATED}, credential: key"
MODEL_CALLS = "when: size(model.server_tools) == 0, credential: key"
FILE_WORK = (
    "sh",
    "-ec",
    "exec >/dev/null; for n in $(seq 2000); do echo $n >$n; done; grep -r 0 .; for n in $(seq 200); do cat $n; done",
)

_FIRST_PORT = 8443
_CONFIG = f"""
upstream: {{nameservers: [{NAME_SERVER}], ca_files: [root.pem], private: [{SERVER}]}}
credentials: {{key: {{from: env:KEY, hosts: [{NAME}]}}}}
limits: {{crossings_per_second: 1000000, queries_per_second: 1000000}}
rules:
"""
_NGINX_PROXY = f"""
http {{
    {NGINX_HTTP} access_log {{folder}}/nginx.log;
    upstream origin {{ server {SERVER}:443; keepalive 64; keepalive_requests 100000000; }}
    server {{
        listen 127.0.0.1:{{port}} ssl backlog=4096;
        location / {{
            proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_ssl_verify on; proxy_ssl_trusted_certificate {{folder}}/root.pem; proxy_ssl_name {NAME};
            proxy_ssl_protocols TLSv1.3; proxy_set_header Authorization "Bearer {TOKEN}";
            proxy_buffering off; proxy_buffer_size 16k; proxy_buffers 4 16k;
            proxy_request_buffering off; client_max_body_size 0;
        }}
    }}
}}
"""
_NGINX_STREAM = f"""
stream {{
    log_format plain '$ssl_preread_server_name $bytes_sent'; access_log {{folder}}/nginx.log plain;
    server {{ listen 127.0.0.1:{{port}} backlog=4096; ssl_preread on; proxy_pass {SERVER}:443; }}
}}
"""
_SQUID = f"""
https_port 127.0.0.1:{{port}} accel defaultsite={NAME} no-vhost tls-cert={{folder}}/server.pem
cache_peer {SERVER} parent 443 0 no-query no-digest no-netdb-exchange originserver \\
    tls tls-cafile={{folder}}/root.pem ssldomain={NAME}
acl reading method GET
http_access allow reading
never_direct allow all
cache deny all
access_log stdio:{{folder}}/squid/access.log
cache_log {{folder}}/squid/cache.log
dns_nameservers {NAME_SERVER}
pid_filename none
pinger_enable off
shutdown_lifetime 0 seconds
visible_hostname proxy.test
"""
_ADDON = f"def request(flow):\n    flow.request.headers['Authorization'] = 'Bearer {TOKEN}'\n"


@contextmanager
def gatekeeper(
    stage: Stage, rule: str, *, rules: int = 1, sandboxes: int = 10, runtime: str = "native", more: str = ""
) -> Iterator[Subject]:
    """Half of the further `rules` are for the client's host. `sandboxes` counts the client's; the others are idle."""
    hosts = (NAME if n % 2 else f"h{n}.{NAME}" for n in range(rules - 1))
    others = "".join(
        f"- {{name: r{n}, hosts: {host}, methods: GET, paths: /r{n}/**}}\n" for n, host in enumerate(hosts)
    )
    state, files = stage.folder / f"state{next(stage.serials)}", stage.folder / "files"
    config = stage.write(f"{state.name}.yaml", f"{_CONFIG}{others}- {{name: files, hosts: {NAME}, {rule}}}\n{more}")
    process = start([*PROXY_CORE, *GATEKEEPER, "serve", "-c", config, "--state-dir", str(state)], KEY=TOKEN)

    def is_up() -> bool:
        try:
            Client(state / "control.sock").close()
        except NoDaemon:
            return False
        return True

    with running(process, is_up), Client(state / "control.sock") as client, ExitStack() as idle:
        pids = [each.pid for each in client.call(GetStatus(), Status).processes]
        for _ in range(sandboxes - 1):
            words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = idle.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if holder.stdout is not None:
                holder.stdout.readline()
            client.call(attachment(Claims(None, {}), pid=holder.pid), Attached)
        prefix = [*GATEKEEPER, "run", "--state-dir", str(state), f"--ro={files}", f"--runtime={runtime}", "--"]
        subject = Subject(pids, f"https://{NAME}", files, prefix, state / "audit.jsonl")
        subject.expect_key(added="credential:" in rule)
        yield subject
    shutil.rmtree(state)


@contextmanager
def joined_run(stage: Stage, command: Sequence[str] = ("true",), runtime: str = "native") -> Iterator[Launch]:
    with gatekeeper(stage, TUNNELLED, runtime=runtime) as subject:
        yield Launch([*subject.prefix, *command])


@contextmanager
def compressing(stage: Stage) -> Iterator[Subject]:
    """gatekeeper, before a server that compresses its replies."""
    with gatekeeper(stage, BROKERED) as subject:
        yield replace(subject, url=f"{subject.url}/gzip")


def direct(stage: Stage) -> Subject:
    """No proxy and no sandbox."""
    trust = [
        f"{name}={stage.folder}/root.pem" for name in ("NODE_EXTRA_CA_CERTS", "npm_config_cafile", "SSL_CERT_FILE")
    ]
    naming = f'mount --bind {stage.write("hosts", f"{SERVER} {NAME}")} /etc/hosts && exec env "$@"'
    return Subject([], f"https://{NAME}", stage.folder / "files", ["unshare", "-m", "sh", "-c", naming, "sh", *trust])


def private_run(stage: Stage) -> Launch:
    return Launch([*GATEKEEPER, "run", "--state-dir", str(stage.folder / "private"), "--allow", NAME, "--", "true"])


def sandbox_runtime(stage: Stage) -> Launch:
    """Without its filter for Unix sockets, which cannot start as root. That can only make it faster."""
    network = {"allowedDomains": [NAME], "deniedDomains": [], "allowAllUnixSockets": True}
    settings = json.dumps({"network": network, "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []}})
    command = [str(PEERS / "node_modules/.bin/srt"), "--settings", stage.write("srt.json", settings), "true"]
    return Launch(command, str(stage.folder / "files"))


def nginx(stage: Stage, *, terminating: bool) -> AbstractContextManager[Subject]:
    port, module = _free_port(stage), "" if terminating else "load_module /usr/lib/nginx/modules/ngx_stream_module.so;"
    blocks = _NGINX_PROXY if terminating else _NGINX_STREAM
    return _peer(stage, stage.nginx_command(f"proxy{port}", blocks, module, port), port)


def squid(stage: Stage) -> AbstractContextManager[Subject]:
    port = _free_port(stage)
    (stage.folder / "squid").mkdir(exist_ok=True)
    (stage.folder / "squid").chmod(0o777)
    command = [program("squid"), "-N", "-n", f"bench{os.getpid()}", "-f", stage.write("squid.conf", _SQUID, port)]
    return _peer(stage, command, port)


@contextmanager
def mitmproxy(stage: Stage, *, adding_header: bool = False) -> Iterator[Subject]:
    port = _free_port(stage)
    options = {
        "confdir": stage.folder / "mitmproxy",
        "stream_large_bodies": "1m",
        "ssl_verify_upstream_trusted_ca": stage.folder / "root.pem",
    }
    command = [str(PEERS / "mitmproxy/bin/mitmdump"), "--mode", f"reverse:https://{SERVER}@127.0.0.1:{port}"]
    command += [f"--set={key}={value}" for key, value in options.items()]
    command += ["--scripts", stage.write("addon.py", _ADDON)] if adding_header else []
    with (stage.folder / f"mitmproxy{port}.log").open("w") as log, _peer(stage, command, port, log.fileno()) as subject:
        subject.expect_key(added=adding_header)
        yield subject


def dnsmasq(stage: Stage) -> AbstractContextManager[Subject]:
    options = "--keep-in-foreground --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --log-queries"
    places = [f"--log-facility={stage.folder}/dnsmasq.log", f"--pid-file={stage.folder}/dnsmasq.pid", "--user=root"]
    answers = ["--listen-address=127.0.0.1", f"--address=/{NAME}/{SERVER}"]
    return _peer(stage, [program("dnsmasq"), *options.split(), *places, *answers], 53)


def _free_port(stage: Stage) -> int:
    return _FIRST_PORT + next(stage.serials)


@contextmanager
def _peer(stage: Stage, command: Sequence[str], port: int, output: int | None = None) -> Iterator[Subject]:
    process = start([*PROXY_CORE, *command], output)
    with running(process, lambda: listening("127.0.0.1", port)):
        yield Subject([process.pid], f"https://127.0.0.1:{port}", stage.folder / "files")
