"""The listener for /metrics and /healthz. No label of a metric comes from a sandbox, so none can grow."""

import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gatekeeper.approvals.store.approvals import ApprovalStore
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks
from gatekeeper.daemon.control.model_spending import Accounting
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.messages.commands import GetStatus, Status, UnattachedPods
from gatekeeper.ipc.messages.export import ExportState
from gatekeeper.net.web_server import WebServer

_CONNECTIONS = 32
_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Server": "gatekeeper"}
# What the workers count, by the first word of its key; the rest are its labels' values.
COUNTERS = {
    "crossings": ("Attempts to get out", ("kind", "decision")),
    "violations": ("Violations", ("severity",)),
    "failures": ("Allowed crossings that did not get through", ()),
    "bytes": ("Bytes of finished crossings, from and to the sandboxes", ("direction",)),
    "record_failures": ("Records that could not be written", ()),
    "restarts": ("Workers that were replaced", ()),
    "task_failures": ("Tasks, callbacks and threads that failed with an internal error", ()),
}
_DATABASE_SECONDS = 2.0  # after that, the gauges that come from it are left out
_KINDS = (
    "http",
    "tls",
    "tcp",
    "dns",
    "connect",
    "udp",
    "icmp",
    "ip",
    "lost",
    "publish",
    "inbound",
    "scrub",
    "budget",
    "postgres",
)
_VALUES = {
    "kind": _KINDS,
    "decision": ("allow", "ask", "deny"),
    "severity": ("low", "high", "critical"),
    "direction": ("sent", "received"),
}
_SERIES = {
    (name, *values)
    for name, (_, labels) in COUNTERS.items()
    for values in product(*(_VALUES[label] for label in labels))
}


class MetricsServer:
    """Serves the daemon's health, and its metrics in Prometheus's text format."""

    def __init__(
        self,
        listener: socket.socket,
        supervisor: Channel,
        accounting: Accounting,
        store: ApprovalStore,
        pods: Callable[[], UnattachedPods | None],
    ) -> None:
        self._pods = pods
        self._supervisor = supervisor
        self._accounting = accounting
        self._store = store
        self._by_process: dict[int, dict[tuple[str, ...], int]] = {}
        self._totals = Counter[tuple[str, ...]]()
        self._queue_gauges: dict[str, tuple[str, float]] = {}
        self._tasks = Tasks()
        self._server = WebServer(listener, web.Server(self._handle), _CONNECTIONS)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        status, body = await self._page(request.path)
        response = web.Response(status=status, body=body, headers=_HEADERS)
        response.force_close()
        return response

    async def _page(self, path: str) -> tuple[int, bytes]:
        if path not in ("/metrics", "/healthz"):
            return 404, b"the pages are /metrics and /healthz\n"
        with suppress(GatekeeperError):
            status = await self._supervisor.call(GetStatus(), Status)
            if path == "/metrics":
                self._add_up(status)
                await self._update_queue_gauges()
                self._status = status
                return 200, generate_latest(self)
            if status.ready:
                return 200, b"ok\n"
            # Anyone may read this, and the rest of a cause may name files and services.
            subjects = [
                f"{each.role}: {text.partition(': ')[0]}" for each in status.processes for text in each.problems
            ]
            return 503, "\n".join([*dict.fromkeys(subjects), "not healthy: see `gatekeeper status`\n"]).encode()
        return 503, b"the supervisor does not answer\n"

    def collect(self) -> Iterator[Metric]:
        """The metrics as of the last status. `generate_latest` calls this."""
        status, pods = self._status, self._pods() or UnattachedPods()
        gauges = {
            "healthy": ("1 if every process answers, and none has a problem", status.ready),
            "sandboxes": ("Sandboxes attached", status.sandboxes),
            "disk_low": ("1 if the state directory's disk is nearly full", status.disk_warning is not None),
            "observing": ("1 if any refusal is only observed", status.warning is not None),
            "reload_failed": ("1 if the last reload failed", status.reload_problem is not None),
            "pods_unguarded": ("Pods of guarded namespaces that run with no gateway to hold them", pods.unguarded),
            "pods_waiting": ("Pods of guarded namespaces that cannot be attached, and so do not start", pods.waiting),
            **self._queue_gauges,
        }
        if status.hub_replicas is not None:
            gauges["hub_replicas"] = "The replicas of the hub that are connected", status.hub_replicas
        yield from (GaugeMetricFamily(f"gatekeeper_{name}", *gauge) for name, gauge in gauges.items())
        info = GaugeMetricFamily("gatekeeper_info", "What is running", labels=["version", "policy"])
        info.add_metric([status.version, status.policy], 1)
        heap = GaugeMetricFamily("gatekeeper_heap_blocks", "Python's blocks in use", labels=["role"])
        problems = GaugeMetricFamily("gatekeeper_problems", "The problems that `status` lists", labels=["role"])
        for role in dict.fromkeys(process.role for process in status.processes):
            processes = [process for process in status.processes if process.role == role]
            problems.add_metric([role], sum(len(process.problems) for process in processes))
            if blocks := sum(dict(process.counts).get(("heap_blocks",), 0) for process in processes):
                heap.add_metric([role], blocks)
        yield from (info, heap, problems)
        yield from _of_exports([state for process in status.processes for state in process.exports])
        yield from _of_models(self._accounting)
        for name, (about, labels) in COUNTERS.items():
            counter = CounterMetricFamily(f"gatekeeper_{name}", about, labels=labels)
            for values in product(*(_VALUES[label] for label in labels)):
                counter.add_metric(values, self._totals[name, *values])
            yield counter

    def _add_up(self, status: Status) -> None:
        """Adds each process's new counts to the totals, so that none falls when a worker is replaced."""
        for process in status.processes:
            before = self._by_process.get(process.pid, {})
            counts = self._by_process[process.pid] = {key: count for key, count in process.counts if key in _SERIES}
            self._totals.update({key: max(0, count - before.get(key, 0)) for key, count in counts.items()})
        if status.ready:
            self._by_process = {process.pid: self._by_process[process.pid] for process in status.processes}

    async def _update_queue_gauges(self) -> None:
        """Leaves them out if the database fails or is slow, since that is when the other metrics matter most."""
        if not self._tasks:
            self._queue_gauges = {}
            self._tasks.start(self._read_queues())
        await self._tasks.wait(_DATABASE_SECONDS)

    async def _read_queues(self) -> None:
        with suppress(GatekeeperError):
            async with self._store.transaction():
                pending, waiting, oldest = await self._store.backlog()
            self._queue_gauges = {
                "approvals_pending": ("Requests that wait for a person", pending),
                "outbox_messages": ("Messages not yet delivered to a channel", waiting),
                "outbox_oldest_seconds": ("The age of the oldest of them", time.time() - oldest if oldest else 0),
            }


def _of_models(accounting: Accounting) -> Iterator[Metric]:
    labels = ["principal", "model"]
    calls = CounterMetricFamily("gatekeeper_model_calls", "Calls to models that have ended", labels=labels)
    tokens = CounterMetricFamily("gatekeeper_model_tokens", "Their tokens", labels=[*labels, "direction"])
    cost = CounterMetricFamily("gatekeeper_model_cost_usd", "Their cost in US dollars", labels=labels)
    for key, counts in accounting.counts.items():
        calls.add_metric(key, counts["calls"])
        cost.add_metric(key, counts["usd"] / 1e6)
        for direction in ("input", "output"):
            tokens.add_metric([*key, direction], counts[direction])
    yield from (calls, tokens, cost)


def _of_exports(states: list[ExportState]) -> Iterator[Metric]:
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    families: list[tuple[Callable[..., Any], str, str, Callable[[ExportState], float]]] = [
        (gauge, "up", "0 if the last attempt to export failed", lambda state: state.problem is None),
        (gauge, "backlog_bytes", "Bytes of records that wait to be exported", lambda state: state.backlog),
        (gauge, "lag_seconds", "The age of the oldest of them", lambda state: state.lag),
        (counter, "records", "Records that the destination accepted", lambda state: state.sent),
        (counter, "rejected_records", "Records that it refused for good", lambda state: state.rejected),
        (counter, "failures", "Attempts to export that failed", lambda state: state.failures),
    ]
    for kind, name, about, value_of in families:
        family = kind(f"gatekeeper_export_{name}", about, labels=["destination"])
        for state in states:
            family.add_metric([state.name], value_of(state))
        yield family
