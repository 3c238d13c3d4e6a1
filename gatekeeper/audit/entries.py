"""The two records that a crossing leaves. A field at its default is left out. See docs/reference/records.md."""

from msgspec import Struct

from gatekeeper.policy.model import Pod, Severity


class VerdictRecord(Struct, omit_defaults=True, gc=False):
    """The record of a verdict."""

    format: int
    id: str
    time: str
    node: str
    sandbox: str
    user: str
    principal: str
    labels: dict[str, str]
    kind: str
    host: str
    port: int | None
    decision: str
    rule: str | None
    reason: str
    policy: str
    address: str | None = None
    scheme: str | None = None
    method: str | None = None
    path: str | None = None
    credential: str | None = None
    approval: str | None = None
    approver: str | None = None
    sudo_user: str | None = None
    pod: Pod | None = None
    marks: tuple[str, ...] | None = None
    refs: list[str] | None = None
    mcp_methods: list[str] | None = None
    tools: list[str] | None = None
    graphql: list[str] | None = None
    model: str | None = None
    other_models: list[str] | None = None
    server_tools: list[str] | None = None
    upgrade: str | None = None
    cut: bool | None = None
    repository: str | None = None
    service: str | None = None
    package: dict[str, str] | None = None
    kubernetes: dict[str, str] | None = None
    database: str | None = None
    role: str | None = None
    would: str | None = None
    severity: Severity | None = None
    about: str | None = None
    count: int | None = None


class OutcomeRecord(Struct, omit_defaults=True, gc=False):
    """The record of an outcome. It has the id of the record that allowed the crossing."""

    format: int
    id: str
    time: str
    sandbox: str
    kind: str
    host: str
    port: int | None
    decision: str
    bytes_sent: int
    bytes_received: int
    status: int | None = None
    error: str | None = None
    seconds: float | None = None
