"""Between the supervisor and the workers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gatekeeper.core import limits
from gatekeeper.ipc.messages.export import ExportState
from gatekeeper.ipc.messages.fields import Counts, Host, Id, Marks, Place
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.advice import ConfigOrigin
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.model import Identity

Role = Literal["proxy", "broker", "control", "chat", "export"]

PROBLEMS, PROBLEM_CHARACTERS = 4, 300  # of each process, so that the status of many fits in one message

_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Problem = Annotated[str, Meta(max_length=PROBLEM_CHARACTERS)]


# Supervisor to workers.


class ConfigFiles(Struct, frozen=True):
    """The configuration and the trusted roots, in sealed files."""

    config: Descriptor
    roots: Descriptor
    origin: ConfigOrigin | None = None


class WriterHandle(Struct, frozen=True):
    """What one process needs to add to the chain of records."""

    writer: str
    key: bytes
    head: Descriptor


class Setup(Message, frozen=True):
    """A worker's first message."""

    daemon: str
    node: str
    config_files: ConfigFiles
    blocking: Descriptor  # to the supervisor, for calls that block
    writer_handle: WriterHandle | None  # not for chat or export
    key: Descriptor | None = None  # the CA, for the broker to check
    listener: Descriptor | None = None  # the control socket for control, the web listener for chat
    metrics: Descriptor | None = None  # a listener, for control
    owner: int = 0


class Stage(Message, frozen=True):
    """Get a new policy ready."""

    config_files: ConfigFiles
    key: Descriptor | None = None  # the CA, for the broker to check


class Commit(Message, frozen=True):
    """Changes to the policy that was staged."""


class Ping(Message, frozen=True):
    """The health check."""


class Pong(Message, frozen=True):
    """A worker's counters and problems."""

    counts: Counts
    problems: Annotated[list[_Problem], Meta(max_length=PROBLEMS)]
    is_broken: bool  # something in it has died, which the first problem names
    exports: Annotated[tuple[ExportState, ...], Meta(max_length=limits.EXPORTS)] = ()


class Begin(Message, frozen=True):
    """Starts control, once it knows every sandbox. `running` are the other daemons that were alive at `as_of`."""

    running: list[str]
    as_of: float


class CopyDatabase(Message, frozen=True):
    """Asks control for what its database holds, after its folder was deleted. The reply is a SecretFile."""


class Finish(Message, frozen=True):
    """Has control, export or a broker send and save what it still can, before the daemon stops."""


class Link(Message, frozen=True):
    """Gives a worker its socket to another."""

    role: Role
    number: int
    socket: Descriptor


class Listeners(Struct, frozen=True):
    """Opened inside a sandbox's namespace, or its gateway. Whatever arrives on them is that sandbox's."""

    tcp: Descriptor
    dns_udp: Descriptor
    dns_tcp: Descriptor
    rejections: Descriptor
    proxy: Descriptor | None
    local: list[Descriptor]  # one for each port of localhost that leads to the host
    inbound: Descriptor | None = None  # a gateway's log of the connections that it lets in

    def copy(self) -> "Listeners":
        fixed = self.tcp.copy(), self.dns_udp.copy(), self.dns_tcp.copy(), self.rejections.copy()
        local = [listener.copy() for listener in self.local]
        return Listeners(*fixed, self.proxy and self.proxy.copy(), local, self.inbound and self.inbound.copy())


class AddSandbox(Message, frozen=True):
    """Tells a worker of a sandbox."""

    sandbox: Identity
    proxy: int  # the number of the proxy and the broker that serve it
    is_cut: bool
    authority: Id
    first_record: Place
    listeners: Listeners | None  # for the proxy
    key: Descriptor | None  # the authority itself, for the broker
    is_new: bool = False  # so the database has nothing of it, and need not be waited for
    pool: str | None = None  # of made-up addresses
    search: tuple[str, ...] = ()
    max_spend: str | None = None


class Mark(Message, frozen=True):
    """Adds to a sandbox's marks. Control sends it to the supervisor, which passes it on to the workers."""

    sandbox: Id
    marks: Marks
    host: Host  # of the crossing that sets them
    record: Id | None  # likewise


class RemoveSandbox(Message, frozen=True):
    """Has a worker release a sandbox."""

    sandbox: Id
    drain: float = 0  # how long what is under way may take


# Workers to supervisor.


class OpenRecords(Message, frozen=True):
    """Asks for the current record files."""


class OpenedRecords(Message, frozen=True):
    """The current record files, open for appending."""

    generation: int
    audit: Descriptor
    violations: Descriptor
    readable: list[Descriptor]  # the same two, for control


class RecordsFailed(Message, frozen=True):
    """A process cannot write its records. The supervisor passes this on to control."""

    cause: _Problem


class Unrecorded(Message, frozen=True):
    """A violation whose record could not be written. It goes straight to control."""

    sandbox: Id
    alert: Alert


class Arrived(Message, frozen=True):
    """A worker is ready to change its policy. It is answered once every worker is."""


class OpenSyslog(Message, frozen=True):
    """Asks for a connection to a channel's local syslog socket."""

    channel: int


class OpenSecret(Message, frozen=True):
    """Asks for one of the configuration's secrets."""

    key: tuple[str | int, ...]  # where the configuration names its source


class SecretFile(Message, frozen=True):
    """A descriptor that the worker could not have opened itself."""

    file: Descriptor


class OpenTokenFile(Message, frozen=True):
    """Asks for a file that the brokers share: in the state directory, or in memory. It is made if it is missing."""

    name: _Digest
    is_stored: bool


class OpenedTokenFile(Message, frozen=True):
    """A token file, open for reading and writing. There is none in memory for a broker that is alone."""

    file: Descriptor | None


class SyncTokenFile(Message, frozen=True):
    """Has a stored token file written to the disk."""

    name: _Digest
