"""A record as an event of the Open Cybersecurity Schema Framework. No I/O.

`log verify` makes each event of a copy again from its `raw_data`, and compares the two. So an event depends on its
record alone, and a change to what a record gives needs a new MAPPING, with the old one kept for older copies.
"""

import ipaddress
import shlex
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from gatekeeper.audit.writer import encoded

type Fields = dict[str, Any]

VERSION = "1.8.0"
MAPPING = "1"


class _Class(NamedTuple):
    uid: int
    name: str
    category: str


_BASE = _Class(0, "Base Event", "Uncategorized")
_PROCESS = _Class(1007, "Process Activity", "System Activity")
_ENTITY = _Class(3004, "Entity Management", "Identity & Access Management")
_NETWORK = _Class(4001, "Network Activity", "Network Activity")
_HTTP = _Class(4002, "HTTP Activity", "Network Activity")
_DNS = _Class(4003, "DNS Activity", "Network Activity")

type _Activity = tuple[int, str]

_OTHER = 99
_METHODS = {"CONNECT": 1, "DELETE": 2, "GET": 3, "HEAD": 4, "OPTIONS": 5, "POST": 6, "PUT": 7, "TRACE": 8, "PATCH": 9}
_SEVERITIES = {"low": (2, "Low"), "high": (4, "High"), "critical": (5, "Critical")}
_ALLOWED = {"action_id": 1, "action": "Allowed", "disposition_id": 1, "disposition": "Allowed"}
_DECISIONS = {
    "allow": _ALLOWED,
    "deny": {"action_id": 2, "action": "Denied", "disposition_id": 2, "disposition": "Blocked"},
    "ask": {"action_id": 2, "action": "Denied", "disposition_id": 14, "disposition": "Delayed"},
}
_OBSERVED = {"action_id": 3, "action": "Observed", "disposition_id": 15, "disposition": "Detected"}
_APPROVED = _ALLOWED | {"disposition_id": 8, "disposition": "Approved"}
_SUCCESS, _FAILURE = {"status_id": 1, "status": "Success"}, {"status_id": 2, "status": "Failure"}
_PROTOCOLS = {"tls": "tcp", "tcp": "tcp", "connect": "tcp", "publish": "tcp", "udp": "udp", "icmp": "icmp"}
_PROTOCOLS |= {"postgres": "tcp"}
_ACTS: dict[str, _Activity] = {"start": (1, "Launch"), "exec": (1, "Launch"), "end": (2, "Terminate")}
# The fields that every event has a place for. The others are also under `unmapped`.
_MAPPED = {"format", "id", "time", "node", "kind", "seq", "mac", "severity", "reason", "policy", "user", "count"}
_MAPPED_IN_CROSSINGS = _MAPPED | {"host", "port", "decision", "rule", "bytes_sent", "bytes_received", "error"}


def event_of(record: Fields) -> Fields:
    """The event for a record. One of an unknown kind, or with a field of the wrong type, is a Base Event."""
    try:
        event_class, activity, own = _classified(record)
        own = _context(record) | own
    except (KeyError, TypeError, ValueError, AttributeError):
        event_class, activity, own = _BASE, (0, "Unknown"), {}
    severity = _SEVERITIES.get(str(record.get("severity")), (1, "Informational"))
    mapped = _MAPPED_IN_CROSSINGS if event_class in (_NETWORK, _HTTP, _DNS) else _MAPPED
    metadata = {
        "version": VERSION,
        "product": {"name": "gatekeeper", "vendor_name": "gatekeeper"},
        "profiles": ["host", "security_control"],
        "log_name": "audit",
        "log_version": MAPPING,
        "event_code": record.get("kind"),
        "uid": record.get("mac"),
        "correlation_uid": record.get("about") or record.get("id"),
        "sequence": record.get("seq"),
    }
    return {
        "class_uid": event_class.uid,
        "class_name": event_class.name,
        "category_uid": event_class.uid // 1000,
        "category_name": event_class.category,
        "activity_id": activity[0],
        "activity_name": activity[1],
        "type_uid": event_class.uid * 100 + activity[0],
        "time": _milliseconds(record.get("time")),
        "severity_id": severity[0],
        "severity": severity[1],
        "metadata": _present(metadata),
        **_present(own),
        "unmapped": _present({name: value for name, value in record.items() if name not in mapped}),
        "raw_data": encoded(record).decode(),
    }


def _context(record: Fields) -> Fields:
    """Who acted, where, and under which policy."""
    user = record.get("by") or (record.get("approver") if record["kind"] == "approval" else record.get("user"))
    sandbox = record.get("sandbox")
    actor = _present({"user": user and {"name": user}, "session": sandbox and {"uid": sandbox}})
    return {
        "message": record.get("reason") or record.get("note"),
        "count": record.get("count") if record["kind"] != "changes" else None,
        "device": {"type_id": 0, "name": record["node"]} if "node" in record else None,
        "actor": actor or None,
        "policy": {"uid": record["policy"]} if "policy" in record else None,
        "is_alert": True if "severity" in record else None,
    }


def _classified(record: Fields) -> tuple[_Class, _Activity, Fields]:
    kind = record["kind"]
    if kind in ("cut", "restore"):
        entity = {"type": "Sandbox", "uid": record["sandbox"]}
        return _ENTITY, (12, "Suspend") if kind == "cut" else (13, "Resume"), {"entity": entity}
    if kind == "mark":
        entity = {"type": "Sandbox", "uid": record["sandbox"], "data": {"marks": record.get("marks")}}
        return _ENTITY, (3, "Update"), {"entity": entity}
    if "decision" in record:
        return _crossing(record)
    if kind == "lookup":
        return _DNS, (1, "Query"), _query(record, record["name"]) | _ALLOWED
    if kind in ("start", "exec", "end", "stop", "resume"):
        process = {"uid": record["sandbox"], "cmd_line": shlex.join(record.get("command") or ()) or None}
        fields = {"process": _present(process), "exit_code": record.get("exit_status")}
        return _PROCESS, _ACTS.get(kind, (_OTHER, kind)), fields
    if kind in ("approval", "reload"):
        name, uid = ("Approval", record["approval"]) if kind == "approval" else ("Policy", record["policy"])
        status = _FAILURE if record["state"] == "refused" else _SUCCESS
        decision = {"approved": _APPROVED, "denied": _DECISIONS["deny"]}.get(record["state"], {})
        return _ENTITY, (3, "Update"), {"entity": {"type": name, "uid": uid}} | status | decision
    if kind == "changes":
        entity = {"type": "Workspace", "name": record["workspace"], "data": {"count": record.get("count")}}
        return _ENTITY, (3, "Update") if record["action"] == "apply" else (_OTHER, "discard"), {"entity": entity}
    return _BASE, (_OTHER, kind), {}


def _crossing(record: Fields) -> tuple[_Class, _Activity, Fields]:
    kind, is_outcome = record["kind"], "bytes_sent" in record
    fields: Fields = dict(_OBSERVED if "would" in record else _DECISIONS[record["decision"]])
    if record.get("rule"):
        fields["firewall_rule"] = {"name": record["rule"]}
    if kind == "dns":
        return _DNS, (1, "Query"), fields | _query(record, record["host"])
    is_inbound = kind in ("inbound", "publish")
    near, far = _sandbox(record), _endpoint(record["host"], record["port"], record.get("address"))
    if is_inbound:
        near, far = _endpoint("", None, record.get("address")), near | _present({"port": record["port"]})
    direction = {"direction_id": 1 if is_inbound else 2, "protocol_name": _PROTOCOLS.get(kind)}
    fields |= {"src_endpoint": near, "dst_endpoint": far, "connection_info": _present(direction)}
    if kind == "postgres":
        fields |= {
            "app_name": "PostgreSQL",
            "duration": round(record["seconds"] * 1000) if "seconds" in record else None,
        }
    if is_outcome:
        sent, received = record["bytes_sent"], record["bytes_received"]
        out, back = (received, sent) if is_inbound else (sent, received)
        fields["traffic"] = {"bytes_out": out, "bytes_in": back, "bytes": out + back}
        fields |= _FAILURE | {"status_detail": record["error"]} if "error" in record else _SUCCESS
        if "status" in record:
            return _HTTP, (0, "Unknown"), fields | {"http_response": {"code": record["status"]}}
        return _NETWORK, (4, "Fail") if "error" in record else (2, "Close"), fields
    if "method" in record:
        method = record["method"]
        url = {"scheme": record.get("scheme"), "hostname": far.get("hostname"), "port": record["port"]}
        url["path"] = record.get("path", "")
        fields["http_request"] = _present({"http_method": method if method in _METHODS else None, "url": _present(url)})
        return _HTTP, (_METHODS[method], method.title()) if method in _METHODS else (_OTHER, method), fields
    if kind in ("budget", "package", "scrub", "lost"):
        return _NETWORK, (_OTHER, kind), fields
    return _NETWORK, (1, "Open") if record["decision"] == "allow" else (5, "Refuse"), fields


def _query(record: Fields, name: str) -> Fields:
    return {"query": _present({"hostname": name, "type": record.get("type")}), "src_endpoint": _sandbox(record)}


def _sandbox(record: Fields) -> Fields:
    pod = record.get("pod")
    return _present({"uid": record["sandbox"], "name": pod and f"{pod['namespace']}/{pod['name']}"})


def _endpoint(host: str, port: int | None, address: str | None) -> Fields:
    literal = _ip(host)
    found = _present({"hostname": None if literal else host or None, "ip": _ip(address) or literal})
    return (found or {"name": "unknown"}) | _present({"port": port})


def _ip(text: str | None) -> str | None:
    try:
        ipaddress.ip_address(text or "")
    except ValueError:
        return None
    return text


def _milliseconds(time: object) -> int:
    with suppress(ValueError, OverflowError):
        return round(datetime.fromisoformat(str(time)).timestamp() * 1000)
    return 0


def _present(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
