"""Between the proxy, the broker and control, about a sandbox's traffic."""

from typing import Annotated, Literal

from msgspec import Meta

from gatekeeper.core import limits
from gatekeeper.ipc.messages.fields import Host, Id, Marks, Port
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.approval import BodyKind, State
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Headers, RecordType, Request, Scheme, Verdict

AnswerState = Literal["granted", "pending", "denied"]


# Proxy to broker.


class IssueLeaf(Message, frozen=True):
    """Asks for a certificate with which to terminate TLS to a host."""

    sandbox: Id
    host: Host
    port: Port
    short_name: Host | None = None  # of a cluster's Service, which the certificate is then for


class Leaf(Message, frozen=True):
    """A leaf certificate."""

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


class OpenPostgres(Message, frozen=True):
    """The socket carries, unencrypted, what the sandbox sends to this server from its start-up packet on."""

    sandbox: Id
    host: Host
    port: Port
    socket: Descriptor


# Proxy and broker to control.


class Resolve(Message, frozen=True):
    """Asks for a name's made-up address."""

    sandbox: Id
    name: Host


class FindName(Message, frozen=True):
    """Asks which name a made-up address stands for."""

    sandbox: Id
    address: Host


class PoolEntry(Message, frozen=True):
    """A name and its made-up address."""

    name: str | None
    address: str


class FindRecords(Message, frozen=True):
    """Asks for a name's real records of one type."""

    sandbox: Id
    name: Host
    type: RecordType


class FoundRecords(Message, frozen=True):
    """The data of each record, as DNS encodes it. None if the look-up failed."""

    data: tuple[bytes, ...] | None


class Dial(Message, frozen=True):
    """Asks for a connection to a host."""

    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]  # those that allowed it; their `private` and `connect_to` apply
    forwarded: bool = False  # to the corporate proxy itself; only for the broker
    # To cancel a query: its session's address, or "" if that is unknown. It needs no grant. Only for the broker.
    cancels_at: str | None = None


class VetHost(Message, frozen=True):
    """Look a host up and check its addresses as a dial would, but connect to none."""

    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]


class DialService(Message, frozen=True):
    """To a server that the configuration names for gatekeeper's own use, such as Vault."""

    host: Host
    port: Port


class Dialled(Message, frozen=True):
    """A connected socket."""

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
    body: bytes = b""  # the start of the body, or of a push's commands
    rest: Descriptor | None = None  # a socket that gives the rest
    rest_bytes: Annotated[int, Meta(ge=0, le=limits.SPOOLED_BYTES)] = 0
    grants: tuple[str, ...] = ()
    standing_only: bool = False  # before the body is read: is the whole host allowed?
    is_too_large: bool = False  # with `standing_only`: no body of this size can have been denied
    login: Login | None = None  # for a connection to PostgreSQL


class Answer(Message, frozen=True):
    """Whether a request that needs approval may go on."""

    state: AnswerState
    approvals: list[str]
    approvers: list[str]
    rule: str
    reason: str | None = None
    headers: Headers | None = None  # to be sent in place of the request's own
    body: Descriptor | None = None  # to be sent in place of an MCP message, or of a push's commands
    until: float | None = None  # when the allowance for the whole host ends, if that is what granted it


class Spend(Message, frozen=True):
    """Charge the budgets of some of a host's rules: all of them, or none. A trial charges nothing."""

    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]
    requests: Annotated[int, Meta(ge=0, le=1)]
    size: Annotated[int, Meta(ge=0, le=2**62)]
    trial: bool = False


class Spent(Message, frozen=True):
    """The budgets were charged."""

    waived: Verdict | None = None  # the refusal that an observed budget would have made


class AddMarks(Message, frozen=True):
    """Asks for marks that a host's rules set. It is answered once they hold in every process."""

    sandbox: Id
    host: Host
    port: Port
    marks: Marks
    record: Id | None  # of the crossing that sets them


class GetApproval(Message, frozen=True):
    """Asks for the state of one of the sandbox's approvals."""

    sandbox: Id
    approval: Id


class ApprovalStatus(Message, frozen=True):
    """An approval's state, as its sandbox may see it."""

    state: State | None  # None if this sandbox has no such approval
    grant: str | None = None
    reason: str | None = None


class ApprovalsChanged(Message, frozen=True):
    """Control's notice that a sandbox's approvals have changed, which wakes the requests that are held."""

    sandbox: Id


class GetDenials(Message, frozen=True):
    """Asks for a Listing of the sandbox's latest refusals."""

    sandbox: Id
