"""Each kind of record, as an event that OCSF's published schema accepts."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.audit.ocsf import event_of
from gatekeeper.audit.writer import encoded
from tests.lab.ocsf import check_event

CHECKOUT = Path(__file__).parents[2]
START = {"format": 1, "id": "s.0.1-1", "time": "2027-03-31T18:00:00.007Z"}
END = {"seq": 9, "mac": "0" * 32}
HOST = {"node": "a.test"}
WHO = HOST | {"sandbox": "f" * 16, "user": "dev", "principal": "dev", "labels": {}, "policy": "1" * 32}
DENY = WHO | {"host": "b.test", "port": 443, "decision": "deny", "rule": None, "reason": "no", "severity": "high"}
ALLOW = WHO | {"host": "b.test", "port": 443, "decision": "allow", "rule": "api", "reason": "yes", "address": "::1"}
DONE = {"sandbox": "f" * 16, "host": "b.test", "port": 443, "decision": "allow", "bytes_sent": 5, "bytes_received": 7}
GET = {"scheme": "https", "method": "GET", "path": "/a"}
NOWHERE = {"host": "", "port": None}
POD = {"pod": {"namespace": "team", "name": "agent", "service_account": "default"}}

CASES = [
    ("http", ALLOW | GET | POD | {"credential": "forge", "refs": ["refs/heads/main"]}, 400203),
    ("http", ALLOW | GET | {"method": "PATCH", "would": "deny", "severity": "low"}, 400209),
    ("http", ALLOW | GET | {"method": "PROPFIND", "decision": "ask"}, 400299),
    ("http", DENY | NOWHERE, 400105),
    ("http", DONE | {"status": 200}, 400200),
    ("http", DONE | {"error": "reset"}, 400104),
    ("tls", ALLOW, 400101),
    ("tcp", DONE, 400102),
    ("postgres", ALLOW | {"database": "app", "role": "reader", "credential": "reader"}, 400101),
    ("postgres", DONE | {"seconds": 1.5}, 400102),
    ("tcp", DENY | {"host": "192.0.2.1", "severity": "critical", "count": 4}, 400105),
    *((kind, DENY, 400105) for kind in ("connect", "udp", "icmp", "ip")),
    *(("dns", DENY | {"host": name}, 400301) for name in ("b.test", "", "_a.\\032!.test")),
    ("lost", DENY | NOWHERE, 400199),
    ("publish", ALLOW | {"host": "localhost"}, 400101),
    ("inbound", ALLOW | {"host": "localhost", "address": "192.0.2.1"}, 400101),
    ("budget", ALLOW | {"would": "deny", "about": "s.0.1-0"}, 400199),
    ("package", ALLOW | GET | {"would": "deny", "package": {"ecosystem": "npm", "name": "a"}}, 400203),
    ("usage", WHO | {"host": "b.test", "port": 443, "model": "small", "input_tokens": 5, "usd": 0.1}, 99),
    ("scrub", DENY | GET | {"about": "s.0.1-0"}, 400203),
    ("cut", DENY | NOWHERE | {"by": "root"}, 300412),
    ("restore", WHO | {"note": "checked", "by": "root"}, 300413),
    ("start", WHO | {"command": ["sh", "-c", "a b"], "limits": {"cpus": 2.0}}, 100701),
    ("start", WHO | {"command": [], "image": None}, 100701),
    ("mark", WHO | {"marks": ["private"], "added": ["private"], "host": "a.test", "about": "s.0.1-0"}, 300403),
    ("resume", WHO, 100799),
    ("exec", WHO | {"command": ["ls"], "by": "root"}, 100701),
    ("stop", WHO | {"by": "root"}, 100799),
    *(("end", WHO | {"exit_status": status}, 100702) for status in (0, None)),
    *(
        ("changes", HOST | {"sandbox": "f", "action": action, "by": "dev", "workspace": "/w", "count": 0}, uid)
        for action, uid in (("apply", 300403), ("discard", 300499))
    ),
    ("reload", HOST | {"by": "SIGHUP", "state": "refused", "previous": "1", "policy": "1"}, 300403),
    ("lookup", WHO | {"name": "_a._tcp.b.test", "type": "SRV"}, 400301),
    *(
        ("approval", WHO | {"approval": "a1", "state": state, "approver": "lead", "rule": "api"}, 300403)
        for state in ("approved", "denied", "refused")
    ),
    ("gap", HOST | {"count": 3, "since": START["time"], "note": "the disk is full"}, 99),
    ("prune", HOST | {"file": "audit-1.jsonl", "through": "1:0"}, 99),
    ("checkpoint", HOST | {"version": 1, "first": 1, "last": 8, "writers": ["s.0.1"]}, 99),
]


def record_of(kind, fields):
    return START | {"kind": kind} | fields | END


@pytest.mark.parametrize(("kind", "fields", "type_uid"), CASES)
def test_each_kind_is_valid_and_has_its_class(kind, fields, type_uid):
    check_event(event := event_of(record := record_of(kind, fields)))
    assert (event["type_uid"], event["time"], json.loads(event["raw_data"])) == (type_uid, 1806516000007, record)


def test_every_kind_in_the_manual_is_tried():
    tables = re.findall(r"^\| `kind` \| What.*?\n\n", (CHECKOUT / "docs/reference/records.md").read_text(), re.M | re.S)
    listed = {kind for cell in re.findall(r"^\| (.*?) \|", "".join(tables), re.M) for kind in re.findall(r"\w+", cell)}
    assert {"http", "start"} < listed - {"kind"} <= {kind for kind, _, _ in CASES}


def test_a_request_and_its_outcome():
    request, outcome = (event_of(record_of(*CASES[number][:2])) for number in (0, 4))
    url = {"scheme": "https", "hostname": "b.test", "port": 443, "path": "/a"}
    assert request["http_request"] == {"http_method": "GET", "url": url}
    assert request["dst_endpoint"] == {"hostname": "b.test", "ip": "::1", "port": 443}
    assert request["src_endpoint"] == {"uid": "f" * 16, "name": "team/agent"}
    assert (request["action"], request["firewall_rule"], request["actor"]["user"]) == (
        "Allowed",
        {"name": "api"},
        {"name": "dev"},
    )
    assert request["unmapped"]["credential"] == "forge"
    assert request["metadata"]["correlation_uid"] == outcome["metadata"]["correlation_uid"]
    assert (outcome["http_response"], outcome["traffic"]) == (
        {"code": 200},
        {"bytes_out": 5, "bytes_in": 7, "bytes": 12},
    )


def test_the_validator_refuses_what_the_schema_does():
    event = event_of(record_of("tcp", DENY))
    assert (event["disposition"], event["severity_id"], event["is_alert"]) == ("Blocked", 4, True)
    for change in ({"unknown": 1}, {"severity_id": 42}, {"dst_endpoint": {"port": 1}}, {"disposition": "Dropped"}):
        with pytest.raises(AssertionError):
            check_event(event | change)


@given(st.sampled_from(CASES), st.data(), st.none() | st.integers() | st.text() | st.lists(st.integers(), max_size=1))
def test_a_damaged_record_still_gives_an_event(case, data, value):
    record = record_of(*case[:2])
    record[data.draw(st.sampled_from(list(record)))] = value
    assert event_of(record)["raw_data"].encode() == encoded(record)
