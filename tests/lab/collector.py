"""An OTLP collector that decodes with OpenTelemetry's own protobuf classes."""

import gzip
import json
from collections import deque
from typing import NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from gatekeeper.audit.archive import RecordFile
from gatekeeper.config.state_dir import StateDir

PROTOBUF = {"Content-Type": "application/x-protobuf"}
URL = "https://otel.other.test"


class Log(NamedTuple):
    body: str
    resource: dict
    attributes: dict
    severity: int
    time: int


def _values(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class Collector:
    """Each request gets the next of `answers`, or else what `refuse(logs)` gives; None accepts it."""

    def __init__(self, server, path="/v1/logs"):
        self.logs, self.accepted, self.headers = [], [], []
        self.answers = deque()
        self.refuse = lambda logs: None
        server.routes[path] = self._take

    def lines(self):
        return [log.body for log in self.logs]

    def _take(self, request):
        assert request.headers["Content-Type"] == PROTOBUF["Content-Type"]
        assert request.headers["Content-Encoding"] == "gzip"
        message = ExportLogsServiceRequest.FromString(gzip.decompress(request.read_body()))
        logs = [
            Log(
                log.body.string_value,
                _values(resource.resource.attributes),
                _values(log.attributes),
                log.severity_number,
                log.time_unix_nano,
            )
            for resource in message.resource_logs
            for scope in resource.scope_logs
            for log in scope.log_records
        ]
        self.headers.append(request.headers)
        if answer := self.answers.popleft() if self.answers else self.refuse(logs):
            return request.reply(*answer)
        self.accepted.append(message)
        self.logs += logs
        return request.reply(b"", 200, PROTOBUF)


def written(gatekeeper):
    files = map(RecordFile.open, [*(state := StateDir(gatekeeper.state)).archives_of(state.audit), state.audit])
    return [line for file in files for line in file.read(file.size(), 0).decode().splitlines()]


def exports(daemon):
    processes = json.loads(daemon.command("status", "--json").stdout)["processes"]
    return {state["name"]: state for process in processes for state in process.get("exports", ())}


def verified(gatekeeper, key, copy):
    """The exit status of `log verify` for a copy, away from the state directory."""
    (path := gatekeeper.folder / "auditors-copy").write_text(copy)
    elsewhere = {"GATEKEEPER_STATE_DIR": str(gatekeeper.folder / "elsewhere")}
    return gatekeeper("log", "verify", "--public-key", key, path, env=elsewhere).returncode
