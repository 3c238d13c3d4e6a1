"""One approval, as the database holds it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from gatekeeper.ipc.messages import ApprovalState
from gatekeeper.policy.grants import Terms


class Subject(msgspec.Struct, frozen=True):
    """What the approver is shown. Everything from `method` on is the sandbox's own text."""

    user: str
    principal: str
    labels: dict[str, str]
    host: str
    port: int
    method: str | None = None
    url: str | None = None
    headers: list[tuple[str, str]] = []
    body_bytes: int = 0
    body_sha256: str | None = None
    body_preview: str = ""


class Approval(msgspec.Struct):
    """The fields are the table's columns, in order."""

    id: str
    daemon: str
    sandbox: str
    rule: str
    credential: str | None
    fingerprint: str
    state: ApprovalState
    created: float
    expires: int
    approver: str | None
    reason: str | None
    grant: str | None
    subject: str  # a Subject, as JSON

    @staticmethod
    def from_row(row: Iterable[Any]) -> "Approval":
        return Approval(*row)

    @property
    def terms(self) -> Terms:
        return Terms(
            self.id,
            self.sandbox,
            self.rule,
            self.credential,
            self.fingerprint,
            self.approver or "",
            self.expires,
        )

    def state_at(self, now: float) -> ApprovalState:
        return "expired" if self.state in ("pending", "approved") and now >= self.expires else self.state
