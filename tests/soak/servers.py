"""The other side: nginx, the resolver, a chat service, the hub and a collector. Each keeps its own log."""

import contextlib
import gzip
import json
import os
import queue
import shutil
import socket
import subprocess
import time

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tests.lab.chat import Receiver
from tests.lab.collector import PROTOBUF
from tests.lab.usage import whole_reply
from tests.lab.waiting import eventually
from tests.lab.world import CERTIFIED, NAME_SERVER, SPARE
from tests.soak.evidence import Arrival
from tests.soak.hub import Hub

# It answers any path on any name, and echoes the credential in a header and in the body.
_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid;
events {{ worker_connections 16000; }}
http {{
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    keepalive_requests 100000000; keepalive_timeout 1h; send_timeout 1h; client_body_timeout 1h;
    ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem; ssl_protocols TLSv1.3;
    log_format arrival escape=json '["$host", "$request_uri", "$http_authorization"]';
    access_log {folder}/access.log arrival;
    server {{
        listen {address}:80 backlog=4096;
        listen {address}:443 ssl http2 backlog=4096;
        location ~ /large- {{ root {folder}; try_files /large =404; }}
        location ~ /completions$ {{ default_type application/json; return 200 '{reply}'; }}
        location / {{ add_header Echo $http_authorization; return 200 "$request_uri $http_authorization"; }}
    }}
}}
"""


class Servers:
    def __init__(self, world, folder):
        world.reset()
        world.dns.zone["*.forge.test"] = [SPARE]
        self.chat = Receiver(world)
        self.hub = Hub(world, folder)
        self._batches, self._exported = queue.SimpleQueue(), set()
        world.other.routes["/v1/logs"] = self._collect
        self._world = world
        self._log = folder / "access.log"
        (folder / "server.pem").write_bytes(world.authority.issue(CERTIFIED, time.time()))
        (folder / "nginx.conf").write_text(
            _NGINX.format(folder=folder, address=SPARE, reply=json.dumps(whole_reply("chat")))
        )
        with (folder / "large").open("wb") as file:
            file.truncate(1 << 30)
        with world.network.in_world():
            self._nginx = subprocess.Popen(
                [_program("nginx"), "-e", folder / "nginx.errors", "-c", folder / "nginx.conf"]
            )
        eventually(_is_listening)

    def close(self):
        self.hub.close()
        self._nginx.terminate()
        self._nginx.wait(30)

    def arrivals(self) -> list[Arrival]:
        """nginx logs a request as it ends, so this is whole once the daemon has gone. It stops nginx."""
        eventually(self._is_idle)
        self.close()
        found = (Arrival(*json.loads(line)) for line in self._log.read_text().splitlines())
        return [arrival for arrival in found if arrival.path]

    def announced(self, *, by_hub=False) -> set[str]:
        events = list((self.hub if by_hub else self).chat.events)
        return {event["data"]["id"].partition("@")[0] for event in events if event["type"].startswith("approval.")}

    def exported(self) -> set[str]:
        """The ids of the records that the collector has. They are decoded only now, to leave the daemon the cores."""
        while not self._batches.empty():
            with contextlib.suppress(EOFError):  # its sender was killed
                message = ExportLogsServiceRequest.FromString(gzip.decompress(self._batches.get()))
                scopes = (scope for resource in message.resource_logs for scope in resource.scope_logs)
                self._exported |= {json.loads(log.body.string_value)["id"] for s in scopes for log in s.log_records}
        return self._exported

    def _collect(self, request):
        self._batches.put(request.read_body())
        request.reply(b"", 200, PROTOBUF)

    @contextlib.contextmanager
    def dead(self, service, *, is_silent):
        """The `resolver` or the `chat` drops every packet, or refuses it."""
        address = {"resolver": NAME_SERVER, "chat": self._world.other.address}[service]
        verdicts = ["drop"] if is_silent else ["meta l4proto tcp reject with tcp reset", "reject"]
        rules = "".join(f"ip daddr {address} {verdict}; " for verdict in verdicts)
        self._nft(f"table ip dead {{ chain input {{ type filter hook input priority 0; {rules}}}; }}")
        try:
            yield
        finally:
            self._nft("delete table ip dead")

    def _nft(self, command):
        with self._world.network.in_world():
            subprocess.run([_program("nft"), command], check=True)

    def _is_idle(self) -> bool:
        with self._world.network.in_world():
            words = ["ss", "-Htn", "state", "established", "state", "close-wait", "src", SPARE]
            return not subprocess.run(words, capture_output=True, check=True).stdout


def _is_listening() -> bool:
    with socket.socket() as sock:
        return sock.connect_ex((SPARE, 443)) == 0


def _program(name) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is not installed"
    return found
