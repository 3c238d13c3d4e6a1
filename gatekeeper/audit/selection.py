"""Choosing records, and summing up those of one run. No I/O."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gatekeeper.audit.downloads import Downloads
from gatekeeper.audit.spending import Spending
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.patterns.globs import Globs
from gatekeeper.policy.patterns.hosts import HostIndex

type Record = dict[str, Any]

SEVERITIES = ("low", "high", "critical")

_OPEN_CROSSINGS = 100_000
_OF_ACTS = ("time", "kind", "by", "by_sudo_user", "command")
_OF_CHANGES = ("time", "action", "by", "sudo_user", "workspace", "count", "paths", "held_count", "held")


@dataclass
class Filter:
    """Which records `gatekeeper log` shows.

    Times are in the records' own form. Each kind of test must pass, by any of its values; labels by all.
    """

    sandboxes: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    principals: tuple[str, ...] = ()
    pods: tuple[str, ...] = ()  # each is NAMESPACE or NAMESPACE/NAME
    hosts: tuple[str, ...] = ()
    decisions: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    credentials: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()  # in upper case
    paths: tuple[str, ...] = ()  # patterns, as in a rule
    statuses: tuple[str, ...] = ()  # each is like 404 or 4xx
    approvers: tuple[str, ...] = ()
    severity: str | None = None
    since: str = ""
    until: str | None = None

    def select(self, batches: Iterable[list[Record]]) -> Iterator[list[Record]]:
        """The records that pass. A crossing's second line goes with its first, which waits for it under `statuses`."""
        if self == Filter():
            return iter(batches)
        hosts, paths = HostIndex[None](), Globs(self.paths, "path", loose=True)
        hosts.add(self.hosts, None)
        chosen = OrderedDict[str, Record | None]()  # with the first line, while that awaits a status
        return (list(self._select(batch, chosen, hosts, paths)) for batch in batches)

    def _select(
        self, records: list[Record], chosen: OrderedDict[str, Record | None], hosts: HostIndex[None], paths: Globs
    ) -> Iterator[Record]:
        for record in records:
            if "bytes_sent" not in record:
                if self._passes(record, hosts, paths):
                    if record.get("decision") == "allow":
                        chosen[str(record.get("id"))] = record if self.statuses else None
                        if len(chosen) > _OPEN_CROSSINGS:
                            chosen.popitem(last=False)
                    if not self.statuses:
                        yield record
            elif (crossing := str(record.get("id"))) in chosen:
                first, status = chosen.pop(crossing), str(record.get("status"))
                if first is None:
                    yield record
                elif status in self.statuses or f"{status[0]}xx" in self.statuses:
                    yield from (first, record)

    def _passes(self, record: Record, hosts: HostIndex[None], paths: Globs) -> bool:
        time, labels, severity = str(record.get("time")), record.get("labels"), record.get("severity")
        return (
            (not self.sandboxes or str(record.get("sandbox")).startswith(self.sandboxes))
            and (not self.labels or (isinstance(labels, dict) and self.labels.items() <= labels.items()))
            and (not self.principals or record.get("principal") in self.principals)
            and (not self.pods or _is_pod_among(record.get("pod"), self.pods))
            and (not self.hosts or _is_among(record.get("host") or record.get("name"), hosts))
            and (not self.decisions or record.get("decision") in self.decisions)
            and (not self.rules or record.get("rule") in self.rules)
            and (not self.credentials or record.get("credential") in self.credentials)
            and (not self.methods or str(record.get("method", "")).upper() in self.methods)
            and (not self.paths or ("path" in record and paths.match(str(record["path"]), {})))
            and (not self.approvers or _is_approver_among(record.get("approver"), self.approvers))
            and (self.severity is None or severity in SEVERITIES[SEVERITIES.index(self.severity) :])
            and self.since <= time
            and (self.until is None or time < self.until)
        )


def _is_approver_among(joined: object, wanted: tuple[str, ...]) -> bool:
    return isinstance(joined, str) and any(f",{name}," in f",{joined}," for name in wanted)


def _is_pod_among(pod: object, wanted: tuple[str, ...]) -> bool:
    return isinstance(pod, dict) and (pod.get("namespace") in wanted or pod_name(pod) in wanted)


def pod_name(pod: Record) -> str:
    """A record's `pod`, as NAMESPACE/NAME."""
    return f"{pod.get('namespace')}/{pod.get('name')}"


def _is_among(host: object, hosts: HostIndex[None]) -> bool:
    with suppress(ValueError):
        return isinstance(host, str) and any(hosts.find(host))
    return False


def summary_of(records: Iterable[Record]) -> Record:
    """Sums up one sandbox's records."""
    summary: Record = {"exit_status": None, "ended": None}
    reached: dict[str, Record] = {}
    refused = Counter[tuple[str, str, str]]()
    approvals: dict[str, Record] = {}
    changes: list[Record] = []
    acts: list[Record] = []
    downloads, spent = Downloads(), Spending()
    for record in records:
        downloads.note(record)
        where = join_authority(str(record.get("host")), None if record.get("kind") == "dns" else record.get("port"))
        for name in ("sandbox", "node", "user", "principal", "labels", "pod", "policy"):
            if name in record:
                summary.setdefault(name, record[name])
        if "user" in record and "sudo_user" in record:  # in a `changes` event it is not the launcher
            summary.setdefault("sudo_user", record["sudo_user"])
        if isinstance(record.get("marks"), list):
            summary["marks"] = sorted({*summary.get("marks", ()), *map(str, record["marks"])})
        match record:
            case {"kind": "start"}:
                summary |= {"started": record.get("time"), **{name: record.get(name) for name in ("command", "mounts")}}
            case {"kind": "end"}:
                summary |= {"ended": record.get("time"), "exit_status": record.get("exit_status")}
            case {"kind": "exec" | "stop"}:
                acts.append({name: record[name] for name in _OF_ACTS if name in record})
            case {"kind": "mark"}:
                acts.append({name: record[name] for name in ("kind", "time", "added", "host") if name in record})
            case {"kind": "usage"}:
                spent.add(record)
            case {"kind": "changes"}:
                changes.append({name: record[name] for name in _OF_CHANGES if name in record})
            case {"kind": "approval", "approval": str(approval), "state": "approved" | "denied" as state}:
                who = {name: record.get(name) for name in ("approver", "rule")}
                approvals[approval] = {"id": approval, "state": state, **who}
            case {"decision": "allow", "bytes_sent": int(sent), "bytes_received": int(received)} if where in reached:
                reached[where]["bytes_sent"] += sent
                reached[where]["bytes_received"] += received
                reached[where]["failed"] += "error" in record
            case {"decision": "allow", "reason": _} if "about" not in record and record.get("kind") != "package":
                counts = {"crossings": 0, "failed": 0, "bytes_sent": 0, "bytes_received": 0}
                entry = reached.setdefault(where, {"host": where, **counts, "credentials": [], "approvers": []})
                entry["crossings"] += 1
                for name, listed in (("credential", entry["credentials"]), ("approver", entry["approvers"])):
                    if name in record and record[name] not in listed:
                        listed.append(record[name])
            case {"decision": "deny"}:
                refused[where, str(record.get("severity")), str(record.get("reason"))] += record.get("count", 1)
    gravest = sorted(refused.items(), key=lambda item: ({"critical": 0, "high": 1}.get(item[0][1], 2), -item[1]))
    refusals = [
        {"host": host, "severity": severity, "reason": why, "count": count} for (host, severity, why), count in gravest
    ]
    lists = {"reached": list(reached.values()), "approvals": list(approvals.values()), "changes": changes, "acts": acts}
    return summary | lists | {"packages": downloads.listed(), "spent": spent.rows(), "refused": refusals}
