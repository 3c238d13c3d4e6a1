"""One approval, as the database holds it and as chat and the commands show it."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from gatekeeper.policy.grants import Terms
from gatekeeper.policy.model import Identity
from gatekeeper.policy.names import join_authority

State = Literal["pending", "approved", "denied", "used", "expired", "cancelled"]
# What a grant covers of a body: its bytes, an MCP message less its id, or a push's updates, which the preview lists.
BodyKind = Literal["bytes", "mcp", "push"]
LIVE: tuple[State, ...] = ("pending", "approved")


class Subject(msgspec.Struct, frozen=True):
    """What the approver is shown. `host`, and everything from `method` on, is the sandbox's own text."""

    node: str
    user: str
    principal: str
    labels: dict[str, str]
    why: str
    host: str
    port: int
    host_listed: bool = False  # a rule spells the host out, so it is the operator's text after all
    allow_for: float | None = None  # the longest for which the whole host may be allowed instead
    method: str | None = None
    url: str | None = None
    headers: list[tuple[str, str]] = []
    body_kind: BodyKind = "bytes"
    body_bytes: int = 0
    body_sha256: str | None = None
    body_preview: str = ""
    body_cut: bool = False
    recent: list[str] = []  # the sandbox's last crossings

    @property
    def request_line(self) -> str:
        if self.method is None:
            return f"one TCP connection to {join_authority(self.host, self.port)}"
        return f"{self.method} {self.url}"


class Approval(msgspec.Struct):
    """The fields are the table's columns, in order. The seal covers those before it."""

    id: str
    sandbox: str
    rule: str
    credential: str | None
    host: str
    fingerprint: str
    state: State
    standing: int  # 1 if it lets through all that its rule asks about on its host, until it expires
    created: float
    expires: int
    approver: str | None
    reason: str | None
    subject: str  # a Subject, as JSON
    seal: str = ""
    daemon: str = ""
    announced: int = 0

    @property
    def sealed_values(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)[: self.__struct_fields__.index("seal")]

    @property
    def terms(self) -> Terms:
        approver = self.approver or ""
        return Terms(self.id, self.sandbox, self.rule, self.credential, self.fingerprint, approver, self.expires)

    def read_subject(self) -> Subject:
        return msgspec.json.decode(self.subject, type=Subject)

    def read_identity(self) -> Identity:
        subject = self.read_subject()
        return Identity(self.sandbox, subject.user, subject.principal, subject.labels)

    def state_at(self, now: float) -> State:
        return "expired" if self.state in LIVE and now >= self.expires else self.state

    def as_shown(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state,
            "standing": bool(self.standing),
            "sandbox": self.sandbox,
            "rule": self.rule,
            "credential": self.credential,
            "created": timestamp(self.created),
            "expires": timestamp(self.expires),
            "approver": self.approver,
            "reason": self.reason,
            **msgspec.structs.asdict(self.read_subject()),
        }


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
