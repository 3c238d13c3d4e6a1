"""Every message between processes. Each receiver's table of handlers says which it takes, and from whom."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gatekeeper.alert import Alert
from gatekeeper.approval import BodyKind, State
from gatekeeper.config.sandbox_schema import Sandbox
from gatekeeper.ipc.wire import Message
from gatekeeper.launcher.launch import Launch
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.model import Decision as Outcome
from gatekeeper.policy.model import Identity, Request, Scheme, Severity, Verdict

Role = Literal["proxy", "broker", "control", "chat"]
AnswerState = Literal["granted", "pending", "denied"]
Host = Annotated[str, Meta(max_length=253)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Id = Annotated[str, Meta(max_length=64)]


# Supervisor to workers.


class Terms(Struct, frozen=True):
    config: Descriptor
    roots: Descriptor


class Pen(Struct, frozen=True):
    """What one process needs to add to the chain of records."""

    writer: str
    key: bytes
    head: Descriptor


class Setup(Message, frozen=True):
    daemon: str
    node: str
    terms: Terms
    line: Descriptor  # to the supervisor, for calls that block
    pen: Pen | None  # not for chat
    key: Descriptor | None = None  # the CA, for the broker to check
    listener: Descriptor | None = None  # the control socket for control, the web listener for chat
    metrics: Descriptor | None = None  # a listener, for control
    owner: int = 0


class Stage(Message, frozen=True):
    """Get a new policy ready."""

    terms: Terms
    key: Descriptor | None = None  # the CA, for the broker to check


class Commit(Message, frozen=True):
    pass


class Ping(Message, frozen=True):
    pass


type Counts = Annotated[list[tuple[tuple[Id, ...], int]], Meta(max_length=256)]


class Pong(Message, frozen=True):
    counts: Counts


class Begin(Message, frozen=True):
    """To control, once it knows every sandbox. `running` are the other daemons that were alive at that time."""

    running: list[str]
    as_of: float


class Finish(Message, frozen=True):
    """To control, before the daemon stops: send what can still be sent."""


class Link(Message, frozen=True):
    role: Role
    number: int
    socket: Descriptor


class Listeners(Struct, frozen=True):
    """Opened inside a sandbox's namespace. Whatever arrives on them is that sandbox's."""

    tcp: Descriptor
    dns_udp: Descriptor
    dns_tcp: Descriptor
    rejections: Descriptor
    proxy: Descriptor | None
    local: list[Descriptor]  # one for each port of localhost that leads to the host

    def copy(self) -> "Listeners":
        fixed = self.tcp.copy(), self.dns_udp.copy(), self.dns_tcp.copy(), self.rejections.copy()
        return Listeners(*fixed, self.proxy and self.proxy.copy(), [listener.copy() for listener in self.local])


class AddSandbox(Message, frozen=True):
    sandbox: Identity
    proxy: int  # the one that serves it
    is_cut: bool
    authority: Id
    first_record: "Place"
    listeners: Listeners | None  # for the proxy
    key: Descriptor | None  # the authority itself, for the broker


class RemoveSandbox(Message, frozen=True):
    sandbox: Id
    drain: float = 0  # how long what is under way may take


# Launchers and other commands to control, which passes some on to the supervisor, saying who called.


class Caller(Struct, frozen=True):
    user: str = ""
    uid: int = -1
    is_owner: bool = False
    max_sandboxes: int = 1 << 16


class Claims(Struct, frozen=True):
    principal: str | None
    labels: dict[str, str]


class Prepare(Message, frozen=True):
    claims: Claims
    for_ticket: bool = False
    caller: Caller = Caller()


class Provisions(Message, frozen=True):
    """What a launcher must put into a sandbox, and keep out of it."""

    trust_bundle: Descriptor
    placeholders: dict[str, str]
    hidden_paths: list[str]
    read_only_paths: list[str]
    code_paths: list[str]  # what the daemon's `exec:` sources may run
    defaults: Sandbox
    authority: Id = ""
    ticket: Id | None = None
    warning: str | None = None


class Attach(Message, frozen=True):
    claims: Claims
    namespace: Descriptor
    process: Descriptor | None  # a pidfd; the sandbox is released when that process ends
    launch: Launch
    authority: Id | None = None  # the one that it was given to trust
    is_foreign: bool = False  # it lasts while any process is in it, or while `path` names it
    path: str | None = None
    ticket: Id | None = None  # in place of the claims and the caller
    caller: Caller = Caller()


class Attached(Message, frozen=True):
    sandbox: Id


class Watch(Message, frozen=True):
    """Asks for a sandbox's refusals on this connection."""

    sandbox: Id


class Visit(Message, frozen=True):
    """A connection to a published port, and one to the sandbox's server. Control passes it to the proxy."""

    sandbox: Id
    port: Port
    visitor: Descriptor
    server: Descriptor


class Detach(Message, frozen=True):
    sandbox: Id
    exit_status: int | None = None


class Cut(Message, frozen=True):
    sandbox: Id
    is_cut: bool
    reason: Annotated[str, Meta(max_length=1000)]


class GetSandboxes(Message, frozen=True):
    pass


class SandboxRow(Struct, frozen=True):
    sandbox: Identity
    created: float
    command: str
    pid: int | None
    attached: bool
    cut: bool


class ListApprovals(Message, frozen=True):
    pass


class Listing(Message, frozen=True):
    rows: Descriptor  # a JSON array


type Place = tuple[
    Annotated[int, Meta(ge=0, le=2**62)], Annotated[int, Meta(ge=0, le=2**62)]
]  # a file's generation, and an offset


class ReadRecords(Message, frozen=True):
    sandbox: Id
    after: Place | None = None


class Records(Message, frozen=True):
    lines: Descriptor
    after: Place
    is_more: bool


class Reload(Message, frozen=True):
    by: Annotated[str, Meta(max_length=256)] = ""


class Reloaded(Message, frozen=True):
    policy: str
    is_loaded: bool
    note: str | None


class GetStatus(Message, frozen=True):
    pass


class Process(Struct, frozen=True, omit_defaults=True):
    role: str
    pid: int
    counts: Counts = []


class Status(Message, frozen=True):
    ready: bool
    daemon: str
    version: str
    node: str
    policy: str
    sandboxes: int
    processes: list[Process]
    warning: str | None = None
    reload_problem: str | None = None


class Decision(Struct, frozen=True):
    approval: Id
    approve: bool
    reason: Annotated[str, Meta(max_length=1000)] | None = None
    allow_for: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # seconds, for the whole host


class Decide(Message, frozen=True):
    decision: Decision
    sudo_user: Annotated[str, Meta(max_length=256)] | None = None  # believed only of root


class ReloadKeys(Message, frozen=True):
    pass


class TestChannel(Message, frozen=True):
    channel: str


class GetChannels(Message, frozen=True):
    pass


class Channels(Message, frozen=True):
    names: list[str]


class Decided(Message, frozen=True):
    grant: str | None
    expires: int


# Workers to supervisor.


class OpenRecords(Message, frozen=True):
    pass


class RecordFiles(Message, frozen=True):
    generation: int
    audit: Descriptor
    violations: Descriptor
    readable: list[Descriptor]  # the same two, for control


class Arrived(Message, frozen=True):
    """Answered once every worker is ready to change its policy."""


class OpenSyslog(Message, frozen=True):
    channel: int


class OpenSecret(Message, frozen=True):
    key: tuple[str | int, ...]  # where the configuration names its source


class SecretFile(Message, frozen=True):
    file: Descriptor


# Proxy to broker.


class IssueLeaf(Message, frozen=True):
    sandbox: Id
    host: Host
    port: Port


class Leaf(Message, frozen=True):
    pem: bytes  # the certificate, the CA's certificate and the leaf's own key
    issued_at: float


class OpenLane(Message, frozen=True):
    """The socket carries, unencrypted, the requests that the sandbox sent to this origin."""

    sandbox: Id
    scheme: Scheme
    host: Host
    port: Port
    http2: bool
    socket: Descriptor


# Proxy and broker to control.


class Resolve(Message, frozen=True):
    sandbox: Id
    name: Host


class FindName(Message, frozen=True):
    sandbox: Id
    address: Host


class PoolEntry(Message, frozen=True):
    name: str | None
    address: str


class Dial(Message, frozen=True):
    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]  # those that allowed it; their `private` and `connect_to` apply
    forwarded: bool = False  # to the corporate proxy itself; only for the broker


class DialService(Message, frozen=True):
    """To a server that the configuration names for gatekeeper's own use, such as Vault."""

    host: Host
    port: Port


class Dialled(Message, frozen=True):
    socket: Descriptor
    address: str | None  # None if the corporate proxy chooses it


class Ask(Message, frozen=True):
    """Spend this request's grants if it has them all; otherwise ask for those that it lacks."""

    sandbox: Id
    host: Host
    port: Port
    rules: Annotated[tuple[str, ...], Meta(min_length=1)]
    credential: str | None = None
    request: Request | None = None  # None for a raw TCP connection
    body_kind: BodyKind = "bytes"
    body_digest: Id = ""
    body_bytes: int = 0
    body_preview: bytes = b""
    grants: tuple[str, ...] = ()
    standing_only: bool = False  # before the body is read: is the whole host allowed?


class Spend(Message, frozen=True):
    """Charge the budgets of some of a site's rules: all of them, or none. A trial charges nothing."""

    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]
    requests: Annotated[int, Meta(ge=0, le=1)]
    size: Annotated[int, Meta(ge=0, le=2**62)]
    trial: bool = False


class Spent(Message, frozen=True):
    waived: Verdict | None = None  # the refusal that an observed budget would have made


class Answer(Message, frozen=True):
    state: AnswerState
    approvals: list[str]
    approvers: list[str]
    rule: str
    reason: str | None = None


class GetApproval(Message, frozen=True):
    sandbox: Id
    approval: Id


class ApprovalStatus(Message, frozen=True):
    state: State | None  # None if this sandbox has no such approval
    grant: str | None = None
    reason: str | None = None


class ApprovalsChanged(Message, frozen=True):
    """From control, for requests that are being held."""

    sandbox: Id


class Denial(Message, frozen=True):
    """Something that was not let through, for the sandbox's launcher and for the agent."""

    sandbox: Id
    time: Id
    kind: Id
    host: str
    port: int | None
    decision: Outcome
    rule: str | None
    reason: str
    next: str | None = None
    severity: Severity | None = None
    method: str | None = None
    path: str | None = None
    approval: Id | None = None
    would: Outcome | None = None


class GetDenials(Message, frozen=True):
    sandbox: Id


class Denials(Message, frozen=True):
    denials: Descriptor  # a JSON array


# Control to chat.


class Deliver(Message, frozen=True):
    channel: str
    notice: Id
    state: str  # at the time of the notice; the approval may have moved on
    time: float
    approval: Descriptor  # an Approval, as JSON
    handle: str | None  # from the last delivery of this approval to this channel


class DeliverAlert(Message, frozen=True):
    channel: str
    notice: Id
    alert: Alert


class Delivery(Message, frozen=True):
    handle: Annotated[str, Meta(max_length=256)] | None = None
    problem: Annotated[str, Meta(max_length=1000)] | None = None
    channel_wide: bool = False  # other messages would fail too
    retry_after: Annotated[float, Meta(ge=0)] = 0


# Chat to control.


class Click(Message, frozen=True):
    """`who` is a chat id if it came through a channel, and otherwise a person signed in to the page."""

    decision: Decision
    who: Annotated[str, Meta(max_length=256)]
    channel: str | None = None


class GetApprovals(Message, frozen=True):
    person: str
    approval: Id | None = None
