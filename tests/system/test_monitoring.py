"""Metrics, the health check, and what systemd is told."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.lab.metrics import fetch, metrics
from tests.lab.waiting import eventually

CONFIG = """
    daemon: {metrics: "127.0.0.1:9470"}
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: docs, hosts: [docs.forge.test]}
      - {name: api, hosts: [api.forge.test], credential: forge}
      - {name: deploys, hosts: [api.forge.test], methods: [POST], action: ask}
"""


def test_metrics_count_what_happened_and_no_sandbox_can_add_a_series(serve):
    daemon = serve(CONFIG)
    before, box = metrics(), daemon.sandbox("--label", "team=infra")
    for url in ("http://docs.forge.test/", "https://api.forge.test/"):
        box.get(url)
    box.request("POST", "https://api.forge.test/"), box.resolve("paste.example")
    after = metrics()
    assert after.keys() == before.keys()
    assert all(after["heap_blocks", role] > 0 for role in ("proxy", "broker", "control"))
    varying = "bytes_total", "heap_blocks"
    assert {key: value for key, value in after.items() if value != before[key] and key[0] not in varying} == {
        ("sandboxes",): 1,
        ("approvals_pending",): 1,
        ("crossings_total", "allow", "http"): 2,
        ("crossings_total", "ask", "http"): 1,
        ("crossings_total", "deny", "dns"): 1,
        ("violations_total", "high"): 1,
    }
    os.kill(daemon.pids()["proxy"], signal.SIGKILL)
    eventually(lambda: metrics()["restarts_total",] == 1)
    assert metrics()["crossings_total", "allow", "http"] == 2
    daemon.reload("rules: [")
    assert (metrics()["reload_failed",], fetch("/other")[0]) == (1, 404)


def test_health_needs_an_answer_from_every_process(serve):
    pids = serve(CONFIG).pids()
    for role in ("proxy", "broker"):
        eventually(lambda: fetch("/healthz") == (200, "ok\n"), 60)
        os.kill(pids[role], signal.SIGSTOP)
        assert fetch("/healthz")[0] == 503
        os.kill(pids[role], signal.SIGCONT)


def test_systemd_hears_of_each_stage(serve, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, ThreadPoolExecutor() as pool:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(90)
        # Read all along, since the kernel queues only ten datagrams.
        messages = pool.submit(list, iter(lambda: manager.recv(999), b"STOPPING=1"))
        daemon = serve(CONFIG, env={"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "4000000"})
        daemon.reload(CONFIG)
        daemon.process.terminate()
        heard = [message.split()[0] for message in messages.result()]
    assert b"WATCHDOG=1" in heard
    assert [word for word in heard if word != b"WATCHDOG=1"] == [b"READY=1", b"RELOADING=1", b"READY=1"]
