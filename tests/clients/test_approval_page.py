"""The approval page in headless Chromium, at the width of a phone.

To renew the screenshot: SCREENSHOT=docs/approval-page.png make test-clients ARGS="-k approval_page"
"""

import base64
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.chat.setting import PAGE, URL, config
from tests.clients.bench import heavy
from tests.lab.approvals import held, refused, states
from tests.lab.browser import LISTEN
from tests.lab.chat import SECRETS
from tests.lab.waiting import eventually

pytestmark = heavy

# Chromium does not start as root with its own sandbox on.
OPTIONS = "--no-sandbox --disable-gpu --disable-background-networking --remote-debugging-port=0"
WIDTH, HEIGHT = 375, 740


class Tab:
    """Driven through the DevTools protocol."""

    def __init__(self, connection):
        self.log = []
        self._connection = connection
        self._serials = itertools.count()
        self._session = {}
        self._loaded = False
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        self.call("Log.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=WIDTH, height=HEIGHT, deviceScaleFactor=1, mobile=True)

    def call(self, method, **params):
        serial = next(self._serials)
        self._connection.send(json.dumps({"id": serial, "method": method, "params": params, **self._session}))
        while (message := self._receive()).get("id") != serial:
            pass
        assert "error" not in message, message
        return message["result"]

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    @property
    def text(self) -> str:
        return self.value("document.body.innerText")

    def open(self, url):
        self._load("Page.navigate", url=url)

    def type(self, name, text):
        self.value(f"document.querySelector('input[name={name}]').focus()")
        self.call("Input.insertText", text=text)

    def enter(self):
        self._load("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def press(self, selector):
        self._load("Runtime.evaluate", expression=f"document.querySelector('{selector}').click()")

    def _load(self, method, **params):
        self._loaded = False
        self.call(method, **params)
        while not self._loaded:
            self._receive()

    def _receive(self):
        message = json.loads(self._connection.recv(60))
        self._loaded |= message.get("method") == "Page.loadEventFired"
        if message.get("method") == "Log.entryAdded":
            self.log.append(message["params"]["entry"]["text"])
        return message


@pytest.fixture
def tab(tmp_path):
    program, profile = shutil.which("chromium-headless-shell"), tmp_path / "profile"
    assert program, "chromium-headless-shell is not installed"
    command = [program, *OPTIONS.split(), f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0, env={"HOME": str(tmp_path)}) as process:
        try:
            address = profile / "DevToolsActivePort"
            port, path = eventually(lambda: address.exists() and address.read_text().split(), 60)
            with connect(f"ws://127.0.0.1:{port}{path}", proxy=None, max_size=None) as connection:
                yield Tab(connection)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def daemon(serve):
    return serve(config(more=PAGE), env=SECRETS)


def sign_in(tab, approval):
    tab.open(f"http://{LISTEN}/approvals/{approval}")
    tab.type("name", "lead")
    tab.type("password", SECRETS["LEAD_PASSWORD"])
    tab.enter()


def test_an_approver_follows_the_link_and_approves_without_scrolling(daemon, tab):
    box = daemon.sandbox("--label", "team=infra", "--principal", "builder")
    assert box.get("https://docs.forge.test/runbook").status == 200

    def send():
        return box.request("POST", f"{URL}/checkout", body=b'{"version": "4.2.0", "replicas": 3}')

    sign_in(tab, held(send()))
    assert "POST to api.forge.test" in tab.text
    if path := os.environ.get("SCREENSHOT"):
        Path(path).write_bytes(base64.b64decode(tab.call("Page.captureScreenshot")["data"]))
    buttons = tab.value("[...document.querySelectorAll('main button')].map(b => b.getBoundingClientRect().toJSON())")
    assert [(box["bottom"] <= HEIGHT, box["height"] >= 44) for box in buttons] == [(True, True)] * 3

    tab.press("button[value=approve]")
    assert ("Approved by lead" in tab.text, send().status) == (True, 200)
    tab.press("header a")
    assert "Approved by lead, and used" in tab.text
    assert [entry for entry in tab.log if "Content Security Policy" in entry] == []


def test_hostile_text_and_another_site_do_nothing_and_enter_denies(daemon, tab, world):
    box = daemon.sandbox()
    body = b"</div><script>document.title='ran'</script><img src=http://other.test/>" + b" " * 3000 + b"W" * 3000

    def send():
        return box.request("POST", f"{URL}/{'w' * 3000}", {"X-Note": '"><form>'}, body)

    approval = held(send())
    sign_in(tab, approval)
    assert "<script>document.title" in tab.text
    assert tab.value("[document.documentElement.scrollWidth, document.scripts.length]") == [WIDTH, 0]
    tab.value("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert (tab.value("window.ran"), world.other.connections) == (None, [])

    token = tab.value("document.querySelector('[name=token]').value")
    form = f"<form method=post action=http://{LISTEN}/approvals/{approval}><input name=token value={token}>"
    tab.open(f"data:text/html,{form}<button name=decision value=approve>")
    tab.press("button")
    assert states(daemon) == {approval: "pending"}

    tab.open(f"http://{LISTEN}/approvals/{approval}")
    tab.type("reason", "this is no deploy")
    tab.enter()
    reply = send()
    assert (refused(reply), reply.json["reason"]) == (True, "denied by lead: this is no deploy")
    assert world.forge.connections == []
