"""A record's fields under the names of OpenTelemetry's semantic conventions. No I/O."""

from typing import Any

type Attributes = dict[str, str | int]

_CONVENTIONAL = {
    "host": "server.address",
    "port": "server.port",
    "scheme": "url.scheme",
    "path": "url.path",
    "status": "http.response.status_code",
    "database": "db.namespace",
    "user": "user.name",
    "rule": "security_rule.name",
    "policy": "security_rule.version",
    "exit_status": "process.exit.code",
}
_OWN = (
    *("id", "seq", "kind", "sandbox", "principal", "decision", "would", "severity"),
    *("credential", "approval", "approver", "bytes_sent", "bytes_received", "role"),
)
_NAMES = _CONVENTIONAL | {name: f"gatekeeper.{name}" for name in _OWN}
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE")
_TRANSPORTS = dict.fromkeys(("http", "tls", "tcp", "connect", "inbound", "postgres"), "tcp") | {"udp": "udp"}


def of_record(record: dict[str, Any]) -> Attributes:
    found: Attributes = {_NAMES[key]: value for key, value in record.items() if key in _NAMES and fits(value)}
    kind = str(record.get("kind"))
    if "mac" in record:  # a crossing's two lines share their `id`
        found["log.record.uid"] = f"{record.get('seq')}:{record['mac']}"
    if method := record.get("method"):
        found["http.request.method"] = method if method in _METHODS else "_OTHER"
        if method not in _METHODS:
            found["http.request.method_original"] = str(method)
    if address := record.get("address"):
        found["client.address" if kind == "inbound" else "network.peer.address"] = str(address)
    if kind in _TRANSPORTS:
        found["network.transport"] = _TRANSPORTS[kind]
    if kind == "dns" and "server.address" in found:
        found["dns.question.name"] = found.pop("server.address")
    if isinstance(marks := record.get("marks"), list):
        found["gatekeeper.marks"] = ",".join(map(str, marks))
    if isinstance(labels := record.get("labels"), dict):
        found |= {f"gatekeeper.label.{name}": str(value) for name, value in labels.items()}
    return found


def fits(value: object) -> bool:
    return value != "" if type(value) is str else type(value) is int and abs(value) < 2**63
