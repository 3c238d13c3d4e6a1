"""The crossings in a log, with repeats merged. A record is a sandbox's text, and may be damaged."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from ipaddress import ip_address
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Recorded, git
from gatekeeper.policy.inspectors.kubernetes import headers_for, query_for
from gatekeeper.policy.inspectors.registry import INSPECTED, INSPECTORS
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import DEFAULT_PORTS, Decision, Identity, Pod, Request, Scheme
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.rules.matcher import WITH_BODY
from gatekeeper.tools.rules.simulator import Probe

KINDS = ("http", "tls", "tcp", "dns", "connect", "postgres")

_CLIPPED = re.compile(r"\.\.\.\[[0-9]+ more characters\]\Z")
_NEVER_RECORDED = frozenset({"request.query", "request.headers"})
_FIELDS = [field for inspector in INSPECTORS.values() for field in inspector.record_fields]


class RecordedCrossing(Struct, frozen=True):
    """A crossing's first record, with the number of its repeats. `websocket` is inferred."""

    kind: str
    host: str
    decision: Decision
    reason: str
    port: int | None = None
    rule: str | None = None
    severity: str | None = None
    would: str | None = None
    time: datetime | None = None
    sandbox: str = ""
    user: str = ""
    sudo_user: str | None = None
    principal: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    pod: Pod | None = None
    marks: tuple[str, ...] = ()
    address: str | None = None
    scheme: Scheme | None = None
    method: str | None = None
    path: str | None = None
    credential: str | None = None
    approval: str | None = None
    repository: str | None = None
    service: str | None = None
    database: str | None = None
    role: str | None = None
    inspected: dict[str, tuple[str, ...]] = field(default_factory=lambda: dict.fromkeys(_FIELDS, ()))
    kubernetes: dict[str, str] | None = None
    cut: bool = False
    websocket: bool = False
    count: int = 1

    def __str__(self) -> str:
        if self.kind == "dns":
            return f"resolve {self.host}"
        if self.login is not None:
            return f"connect postgres://{self.role}@{join_authority(self.host, self.port)}/{self.database}"
        if (request := self.request) is None:
            return f"connect {join_authority(self.host, self.port)}"
        items = ", ".join(name for each in self.rebuilt for name in each.names)
        return f"{request.method} {request.url}" + (f" ({items})" if items else "")

    @property
    def login(self) -> Login | None:
        return Login(self.database, self.role) if self.database and self.role else None

    @property
    def refs(self) -> tuple[str, ...]:
        return self.inspected["refs"]

    @property
    def rebuilt(self) -> list[Recorded]:
        """What each inspector can make of its fields."""
        return [found for inspector in INSPECTORS.values() if (found := inspector().from_record(self.inspected))]

    @property
    def is_refusal(self) -> bool:
        return self.decision == "deny" or self.would == "deny"

    @property
    def has_unusual_body(self) -> bool:
        """Whether it was refused as a GET or a HEAD with a body."""
        return WITH_BODY in self.reason

    @property
    def is_cut(self) -> bool:
        names = (self.path or "", self.repository or "", *chain.from_iterable(self.inspected.values()))
        return self.cut or any(map(_CLIPPED.search, names))

    @property
    def request(self) -> Request | None:
        if self.method is None or self.path is None or self.port is None:
            return None
        scheme = self.scheme or ("http" if self.port == DEFAULT_PORTS["http"] else "https")
        query = f"?service={self.service}" if self.service and self.path.endswith("/info/refs") else ""
        query = query or query_for(self.kubernetes or {})
        upgrade = "websocket" if self.websocket else None
        return Request(
            self.method, scheme, self.host, self.port, self.path + query, headers_for(self.kubernetes or {}), upgrade
        )

    @property
    def unknown(self) -> frozenset[str]:
        """The CEL variables, and `push`, that the record says nothing reliable about."""
        missing = {"push"} if self.is_cut or not self.refs else set()
        for name, variable in INSPECTED.items():
            if variable.source == "body" and (self.is_cut or not self.inspected.get(variable.recorded_in or "")):
                missing.add(name)
        if self.service is None and (self.path or "").endswith("/info/refs"):
            missing.update(("git.service", "git.repository"))
        if _CLIPPED.search(self.path or ""):
            missing.add("request.path")
        return _NEVER_RECORDED | missing

    def probe(self, now: float) -> Probe:
        """The crossing again, with a body that has what the record says of it."""
        sandbox = Identity(
            self.sandbox, self.user, self.principal, self.labels, self.sudo_user, pod=self.pod, marks=self.marks
        )
        may_be_tls = self.kind != "tcp" or (self.decision == "deny" and self.port in DEFAULT_PORTS.values())
        port = None if self.kind == "dns" else self.port
        unlisted = git.push_body(()) if self.service == git.PUSH else b"{}" * self.has_unusual_body
        body = next((each.body for each in self.rebuilt), unlisted)
        return Probe(sandbox, now, self.host, port, self.request, body, may_be_tls, self.address, login=self.login)


def recorded_crossings(
    records: Iterable[dict[str, Any]], *, by_sandbox: bool, by_time: bool
) -> tuple[list[RecordedCrossing], int]:
    """The distinct crossings, and how many were not understood. The flags keep apart what differs only in that."""
    firsts: dict[bytes, RecordedCrossing] = {}
    counts, unreadable = Counter[bytes](), 0
    open_gets: dict[object, bytes] = {}  # only its second line shows that a request became a WebSocket

    def note(seen: RecordedCrossing, count: int) -> bytes:
        alike = replace(seen, time=seen.time if by_time else None, sandbox=seen.sandbox * by_sandbox, count=1)
        key = msgspec.json.encode(alike, order="deterministic")
        firsts.setdefault(key, alike)
        counts[key] += count
        return key

    for record in records:
        if record.get("kind") not in KINDS or record.get("host") in ("", None):
            continue
        if record["kind"] == "postgres" and ("role" not in record or "about" in record):
            continue  # it is no login
        if "bytes_sent" in record:
            if (key := open_gets.pop(str(record.get("id")), None)) and record.get("status") == 101:
                counts[key] -= 1
                note(replace(firsts[key], websocket=True), 1)
            continue
        try:
            inspected = {name: [found] if isinstance(found := record.get(name, ()), str) else found for name in _FIELDS}
            seen = msgspec.convert(record | {"inspected": inspected}, RecordedCrossing)
            if seen.address is not None:
                ip_address(seen.address)
            if record.get("format") != 1 or (seen.kind != "dns" and not 0 < (seen.port or 0) < 65536):
                raise ValueError
            key = note(replace(seen, websocket=seen.reason.endswith("allows a WebSocket")), seen.count)
        except (msgspec.ValidationError, ValueError):
            unreadable += 1
            continue
        if seen.method == "GET" and seen.decision == "allow" and len(open_gets) < 64 * limits.REQUESTS:
            open_gets[str(record.get("id"))] = key
    return [replace(seen, count=counts[key]) for key, seen in firsts.items() if counts[key]], unreadable
