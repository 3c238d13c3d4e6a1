"""The hub, run as a service manager would run it, with a channel of its own."""

import secrets
import socket
import ssl
import time

from gatekeeper.notify.hub import tokens
from gatekeeper.tools.lab.network import HOST_ADDRESS
from tests.lab.browser import Visitor
from tests.lab.chat import SECRETS, WEBHOOK, Receiver
from tests.lab.daemon import Gatekeeper
from tests.lab.hub import ADDRESSES, NAME, PORT
from tests.lab.processes import descendants, is_running

URL = f"https://{NAME}:{PORT}"


class Hub:
    def __init__(self, world, folder):
        own_route = world.other.routes["/hook"]
        self.chat = Receiver(world)
        world.other.routes |= {"/hook": own_route, "/hub": world.other.routes["/hook"]}
        world.dns.zone[NAME] = [ADDRESSES[0]]
        world.network.add_address(ADDRESSES[0])
        (home := folder / "hub").mkdir()
        (home / "tls.pem").write_bytes(world.authority.issue([NAME, ADDRESSES[0]], time.time()))
        (home / "key").write_text(key := secrets.token_hex(32))
        self.token = tokens.issue(key.encode(), socket.gethostname())[0]
        self._world, self._output, self._command = world, folder / "hub.stderr", Gatekeeper(world, home)
        self._tls = ssl.create_default_context(cafile=world.root_file)
        self._file = self._command.config(f"""
            secret: file:{home}/key
            web: {{listen: "{ADDRESSES[0]}:{PORT}", tls: "file:{home}/tls.pem"}}
            notify: [{{{WEBHOOK.replace("/hook", "/hub")}}}]
        """)
        self._start()

    def _start(self):
        with self._output.open("a") as output, self._world.network.in_world():
            self._process = self._command.start("hub", "serve", "-c", self._file, env=SECRETS, stderr=output)

    def keep_running(self):
        if self._process.poll() is not None:
            self._start()

    def pids(self) -> list[int]:
        return list(filter(is_running, [self._process.pid, *descendants(self._process.pid)]))

    def decide(self, approval, decision, approver):
        visitor = Visitor(source=HOST_ADDRESS, tls=self._tls, address=f"{ADDRESSES[0]}:{PORT}")
        return self.chat.decide(f"{approval}@{socket.gethostname()}", decision, approver, by=visitor)

    def close(self):
        self._command.stop_all()
