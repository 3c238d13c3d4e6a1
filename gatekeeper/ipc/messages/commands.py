"""The messages between control and the commands that look at a daemon or steer it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, json, structs

from gatekeeper.ipc.messages.export import ExportState
from gatekeeper.ipc.messages.fields import Counts, Id, Name, Place
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.policy.approval import Decision
from gatekeeper.policy.model import Identity

RECORDED_PATHS = 100
NAMED_PODS = 10

type Flag = tuple[Literal["allow", "passthrough", "private"], str]  # one of `run`'s, and its value

_Paths = Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=RECORDED_PATHS)]
_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Cut(Message, frozen=True, omit_defaults=True):
    """Cuts a sandbox off, or undoes that. The supervisor passes it on to the workers."""

    sandbox: Id
    is_cut: bool
    reason: Annotated[str, Meta(max_length=1000)]
    sudo_user: Name | None = None  # believed only of root
    by: Name | None = None  # control fills it in


class RecordChanges(Message, frozen=True):
    """A reviewed run's changes were applied or discarded. Each field goes into the record under its own name."""

    sandbox: Id
    action: Literal["apply", "discard"]
    workspace: Annotated[str, Meta(max_length=1100)]
    count: _Count
    paths: _Paths
    held_count: _Count
    held: _Paths
    sudo_user: Name | None = None  # believed only of root

    def as_record(self, node: str, by: str) -> dict[str, object]:
        fields = {"node": node, "sandbox": self.sandbox, "kind": "changes", **structs.asdict(self), "by": by}
        return {name: value for name, value in fields.items() if value is not None}


class GetSandboxes(Message, frozen=True):
    """Asks for a Listing of SandboxRow."""


class SandboxRow(Struct, frozen=True):
    """One line of `gatekeeper ps`."""

    sandbox: Identity
    created: float
    command: str
    pid: int | None
    attached: bool
    cut: bool
    gateway: str | None = None  # its path


class ListApprovals(Message, frozen=True):
    """Asks for a Listing of the caller's approvals."""


class Listing(Message, frozen=True):
    """A list that may be larger than a message."""

    rows: Descriptor  # a JSON array

    @staticmethod
    def of(rows: object) -> "Listing":
        return Listing(sealed_file(json.encode(rows)))


class ReadRecords(Message, frozen=True):
    """Asks for a sandbox's records from a place on."""

    sandbox: Id
    after: Place | None = None


class Records(Message, frozen=True):
    """Some records, and the place after them."""

    lines: Descriptor
    after: Place
    is_more: bool


class Reload(Message, frozen=True, omit_defaults=True):
    """Has the daemon read its configuration again. A private one also adds `flags` to those of its run."""

    by: Name = ""  # control fills it in
    sudo_user: Name | None = None  # believed only of root
    flags: tuple[Flag, ...] = ()


class Reloaded(Message, frozen=True):
    """The outcome of a reload."""

    policy: str
    is_loaded: bool
    note: str | None


class Decide(Message, frozen=True):
    """A decision from the terminal."""

    decision: Decision
    sudo_user: Annotated[str, Meta(max_length=256)] | None = None  # believed only of root


class Decided(Message, frozen=True):
    """The outcome of a decision that was taken."""

    grant: str | None
    expires: int
    others: int = 0  # the other pending requests that it let through


class ReloadKeys(Message, frozen=True):
    """Has control read the grant keys again. Control gets their file by passing this on."""


class TestChannel(Message, frozen=True):
    """Has a test message sent to a channel."""

    channel: str


class GetChannels(Message, frozen=True):
    """Asks which channels are configured."""


class Channels(Message, frozen=True):
    """The names of the channels."""

    names: list[str]


class GetStatus(Message, frozen=True):
    """Asks how the daemon is."""


class UnattachedPods(Struct, frozen=True):
    """The pods of a node's guarded namespaces that no gateway holds."""

    unguarded: _Count = 0  # they run all the same
    waiting: _Count = 0
    causes: Annotated[tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=NAMED_PODS)] = ()


class ReportPods(Message, frozen=True):
    """From the agent on a Kubernetes node. It replaces the last report."""

    pods: UnattachedPods


class Process(Struct, frozen=True, omit_defaults=True):
    """The state of one of the daemon's processes."""

    role: str
    pid: int
    counts: Counts = []
    problems: list[str] = []  # why it is not healthy
    page: str | None = None  # the address of the approval page, which chat serves
    hub_replicas: int | None = None  # how many chat is connected to, if there is a hub
    exports: tuple[ExportState, ...] = ()  # the destinations that export sends to
    pods: UnattachedPods | None = None  # control has them, on a Kubernetes node
    disk_warning: str | None = None  # the supervisor's, if the state directory's disk is nearly full


class Status(Message, frozen=True):
    """The daemon's state. A `run` that outlives an upgrade refuses new fields here, and ignores those of `Process`."""

    ready: bool
    daemon: str
    version: str
    node: str
    policy: str
    sandboxes: int
    processes: list[Process]
    warning: str | None = None
    reload_problem: str | None = None

    @property
    def disk_warning(self) -> str | None:
        return next((process.disk_warning for process in self.processes if process.disk_warning), None)

    @property
    def hub_replicas(self) -> int | None:
        """How many replicas of the hub are connected. None without a hub."""
        return next((process.hub_replicas for process in self.processes if process.role == "chat"), None)
