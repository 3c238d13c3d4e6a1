"""One approval, as the database holds it and as chat and the commands show it, and the table of its states."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Identity, Pod
from gatekeeper.policy.names import join_authority

State = Literal["pending", "approved", "denied", "used", "expired", "cancelled"]
# What a grant covers of a body: its bytes, an MCP message less its id, or a push's updates, which the preview lists.
BodyKind = Literal["bytes", "mcp", "push"]
Action = Literal["approve", "allow_host", "deny", "withdraw", "use", "expire", "cancel"]
LIVE: tuple[State, ...] = ("pending", "approved")
SANDBOX_ENDED = "its sandbox has ended"

# Every change of state. Only `Approval.advance` applies one.
# No state is entered twice, so a decision that was made for one cannot apply later.
TRANSITIONS: dict[tuple[State, Action], State] = {
    ("pending", "approve"): "approved",
    ("pending", "allow_host"): "approved",
    ("pending", "deny"): "denied",
    ("pending", "expire"): "expired",
    ("pending", "cancel"): "cancelled",
    ("approved", "withdraw"): "denied",
    ("approved", "use"): "used",
    ("approved", "expire"): "expired",
    ("approved", "cancel"): "cancelled",
}
_DECIDED: dict[Action, str] = {
    "approve": "approved",
    "allow_host": "approved for the whole host",
    "deny": "denied",
    "withdraw": "withdrawn",
}
_PRIVATE_FIELDS = ("history", "rule_digest", "approvers", "stored_sha256", "repository")


class Decision(msgspec.Struct, frozen=True):
    """What a person chose. `made_for` and `others` are what their form showed; a typed command has no form."""

    approval: Annotated[str, Meta(max_length=64)]
    approve: bool
    reason: Annotated[str, Meta(max_length=1000)] | None = None
    allow_for: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # seconds, for the whole host
    made_for: State | None = None
    others: Annotated[int, Meta(ge=0)] | None = None

    @staticmethod
    def withdrawal(approval: str, reason: str | None = None) -> "Decision":
        return Decision(approval, False, reason, made_for="approved")

    @property
    def action(self) -> Action:
        if self.approve:
            return "approve" if self.allow_for is None else "allow_host"
        return "withdraw" if self.made_for == "approved" else "deny"


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One change of an approval's state. `time` is None for a decision that database format 1 stored."""

    action: Action
    time: float | None
    by: str | None = None
    via: str | None = None  # command, chat or page
    note: str | None = None  # why it was cancelled, or with which other approval it was decided

    def __str__(self) -> str:
        """The step in words, such as "approved by lead at 2026-01-05T09:00:00Z"."""
        what = _DECIDED.get(self.action) or TRANSITIONS["approved", self.action]
        who, when = f" by {self.by}" if self.by else "", f" at {timestamp(self.time)}" if self.time else ""
        return f"{what}{who}{when}" + (f" ({self.note})" if self.note else "")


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
    sudo_user: str | None = None
    repository: str | None = None  # of a push
    stored_sha256: str | None = None  # of the stored body, which the seal covers in this way; None in format 1
    rule_digest: str | None = None  # of what the rule meant when it asked; None in format 1
    approvers: list[str] = []  # those whom the configuration listed when it asked
    history: list[Step] = []
    upgrade: str | None = None  # the protocol that the connection then switches to
    pod: Pod | None = None
    marks: tuple[str, ...] = ()  # the sandbox's, when it asked
    database: str | None = None  # of a login to PostgreSQL
    role: str | None = None

    @property
    def login(self) -> Login | None:
        return None if self.database is None or self.role is None else Login(self.database, self.role)

    @property
    def is_partial(self) -> bool:
        """Whether only the start of the body was ever stored, as in format 1. Such a request cannot be approved."""
        return self.body_cut and self.stored_sha256 is None

    @property
    def request_line(self) -> str:
        if self.login is not None:
            return f"one PostgreSQL connection to {join_authority(self.host, self.port)}, as {self.login}"
        if self.method is None:
            return f"one TCP connection to {join_authority(self.host, self.port)}"
        return f"{self.method} {self.url}"


class Approval(msgspec.Struct):
    """A request for a person's consent, and its state.

    The fields up to `announced` are the table's columns, in order. The seal covers those before `seal`.
    """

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
    others: int = 0  # how many other pending requests allowing the host would let through

    @property
    def sealed_values(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)[: self.__struct_fields__.index("seal")]

    def read_subject(self) -> Subject:
        return msgspec.json.decode(self.subject, type=Subject)

    def read_identity(self) -> Identity:
        subject = self.read_subject()
        return Identity(
            self.sandbox,
            subject.user,
            subject.principal,
            subject.labels,
            subject.sudo_user,
            pod=subject.pod,
            marks=subject.marks,
        )

    def read_history(self) -> list[Step]:
        """Every change of state so far, oldest first."""
        history = self.read_subject().history
        if history or self.approver is None:
            return history
        action: Action = "deny" if self.state == "denied" else "allow_host" if self.standing else "approve"
        return [Step(action, None, self.approver)]

    def last_decision(self) -> Step | None:
        return next((step for step in reversed(self.read_history()) if step.action in _DECIDED), None)

    def why_cancelled(self) -> str | None:
        if self.state != "cancelled":
            return None
        notes = [step.note for step in self.read_history() if step.action == "cancel"]
        if notes:
            return notes[0]
        return self.reason if self.reason and not self.seal else SANDBOX_ENDED  # a void row has no seal

    def outcome(self) -> str:
        """A sentence that gives the state, and says who decided what and when."""
        decisions = ", then ".join(str(step) for step in self.read_history() if step.action in _DECIDED)
        state = f"cancelled: {self.why_cancelled()}" if self.state == "cancelled" else f"already {self.state}"
        state = "still pending" if self.state == "pending" else state
        return f"approval {self.id} is {state}" + (f"; it was {decisions}" if decisions else "")

    def advance(self, step: Step) -> None:
        """Changes the state by TRANSITIONS and adds the step to the history, or raises GatekeeperError."""
        if (self.state, step.action) not in TRANSITIONS:
            raise GatekeeperError(self.outcome())
        history = [*self.read_history(), step]
        self.state = TRANSITIONS[self.state, step.action]
        self.subject = msgspec.json.encode(msgspec.structs.replace(self.read_subject(), history=history)).decode()

    def state_at(self, now: float) -> State:
        return "expired" if self.state in LIVE and now >= self.expires else self.state

    def as_shown(self) -> dict[str, Any]:
        subject, decision = msgspec.structs.asdict(self.read_subject()), self.last_decision()
        subject["pod"] = msgspec.to_builtins(subject["pod"])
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
            "decided": timestamp(decision.time) if decision and decision.time else None,
            "others": self.others,
            **{name: value for name, value in subject.items() if name not in _PRIVATE_FIELDS},
            "history": [
                {**msgspec.structs.asdict(step), "time": timestamp(step.time) if step.time else None}
                for step in self.read_history()
            ],
        }


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
