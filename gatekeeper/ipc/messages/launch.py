"""Between a launcher and control, which passes some on to the supervisor, saying who called."""

from collections.abc import Sequence

from msgspec import Struct

from gatekeeper.core.text import clipped
from gatekeeper.ipc.messages.fields import Dollars, Id, Name, Port
from gatekeeper.ipc.messages.gateway import Gateway
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.cluster_schema import Cluster
from gatekeeper.policy.model import Decision as Outcome
from gatekeeper.policy.model import Identity, Pod, Severity
from gatekeeper.policy.sandbox_schema import Sandbox

REDACTED_BYTES = 256 * 1024  # the largest file in which secrets are replaced

_COMMAND_WORDS = 64
_FORCED_PATHS = 32
_CHARACTERS = 512


class Launch(Struct, frozen=True):
    """What a sandbox was started with, for its `start` record."""

    command: list[str] = []
    mounts: list[str] = []
    copies: list[str] = []
    review: bool = False
    exceptions: list[str] = []  # of unreviewed-workspace, writable-mount, kept-home and forced-mount
    forced: list[str] = []  # the sockets and credentials that were shown to it
    limits: dict[str, float] = {}
    unenforced: list[str] = []  # default limits that this host could not apply
    published: dict[int, int] = {}  # from a port on the host to one in the sandbox
    writable: dict[bytes, bool] = {}  # the host's paths that it can change, and which is a workspace; not recorded
    runtime: str | None = None  # `run --runtime`; None for a sandbox that something else made
    image: str | None = None  # `run --image`
    image_id: str | None = None
    container: Name | None = None  # the runtime's id, from the OCI hook


def recorded_command(words: Sequence[str]) -> list[str]:
    return _shortened(words, _COMMAND_WORDS, "more arguments")


def recorded_paths(paths: Sequence[object]) -> list[str]:
    return _shortened(paths, _FORCED_PATHS, "more")


def as_utf8(text: str) -> str:
    """An argument need not be UTF-8, but a record must be."""
    return text.encode(errors="backslashreplace").decode()


def _shortened(items: Sequence[object], most: int, rest: str) -> list[str]:
    kept = [clipped(as_utf8(str(item)), _CHARACTERS) for item in items[:most]]
    return [*kept, f"[{len(items) - most} {rest}]"] if len(items) > most else kept


class Caller(Struct, frozen=True, omit_defaults=True):
    """Who is on the control socket. Control fills it in from the kernel."""

    user: str = ""
    uid: int = -1
    is_owner: bool = False
    max_sandboxes: int = 1 << 16
    groups: tuple[str, ...] = ()  # those of the caller's that `launchers` name


class Claims(Struct, frozen=True):
    """What a launcher says about a sandbox."""

    principal: str | None
    labels: dict[str, str]
    sudo_user: str | None = None  # believed only of root
    invoker: str | None = None  # taken from anyone, since it only keeps that person from approving
    pod: Pod | None = None  # refused from any but the daemon's owner
    marks: tuple[str, ...] = ()


class Prepare(Message, frozen=True, omit_defaults=True):
    """Asks for the Provisions of a sandbox that is about to be made."""

    claims: Claims
    for_ticket: bool = False
    caller: Caller = Caller()
    # Those claimed, to be checked. An older daemon refuses this field, but would ignore the one in `claims`.
    marks: tuple[str, ...] = ()


class Provisions(Message, frozen=True, omit_defaults=True):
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
    page: str | None = None  # the approval page's address
    git_hosts: tuple[str, ...] = ()  # whose SSH remotes git is to reach over HTTPS
    clusters: tuple[Cluster, ...] = ()  # for its kubeconfig


class Container(Struct, frozen=True):
    """The container for which a hook presents a ticket."""

    name: Id  # a digest of its id and its bundle's path
    permit: str | None = None  # from its first start, in place of the ticket's use


class Attach(Message, frozen=True, omit_defaults=True):
    """Asks for a network namespace to be wired to the daemon."""

    claims: Claims
    namespace: Descriptor
    process: Descriptor | None  # a pidfd; the sandbox is released when that process ends
    launch: Launch
    authority: Id | None = None  # the one that it was given to trust
    is_foreign: bool = False  # it lasts while any process is in it, or while `path` names it
    path: str | None = None
    ticket: Id | None = None  # in place of the claims and the caller
    caller: Caller = Caller()
    gateway: Gateway | None = None
    container: Container | None = None
    max_spend: Dollars | None = None


class Attached(Message, frozen=True, omit_defaults=True):
    """The id of the new sandbox."""

    sandbox: Id
    permit: str | None = None  # with which its container can start again


class Watch(Message, frozen=True):
    """Asks for a sandbox's refusals on this connection."""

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

    @property
    def is_change(self) -> bool:
        """Whether it tells what became of the whole sandbox."""
        return self.kind in ("cut", "restore", "stop", "mark")


class Visit(Message, frozen=True):
    """A connection to a published port, and one to the sandbox's server. Control passes it to the proxy."""

    sandbox: Id
    port: Port
    visitor: Descriptor
    server: Descriptor


class Detach(Message, frozen=True, omit_defaults=True):
    """Releases a sandbox."""

    sandbox: Id
    exit_status: int | None = None
    sudo_user: str | None = None  # believed only of root
    by: str | None = None  # control fills it in


class GetTotals(Message, frozen=True):
    """Asks what a sandbox has spent. It is answered for some time after the sandbox has ended."""

    sandbox: Id


class Totals(Message, frozen=True):
    """What a sandbox's calls to models have come to."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: int = 0  # in millionths
    estimated: int = 0  # calls
    incomplete: int = 0
    unpriced: int = 0


class Redact(Message, frozen=True):
    """Asks for a copy of a file with placeholders in place of secrets."""

    claims: Claims
    file: Descriptor  # made by `sealed_file`
    caller: Caller = Caller()


class Redacted(Message, frozen=True):
    """The copy of a file with its secrets replaced."""

    file: Descriptor | None  # None if there was nothing to replace
    unread: tuple[str, ...] = ()  # the sandbox's credentials whose sources gave no secret in time


class RedactFor(Message, frozen=True):
    """Passes a Redact on to the broker, which cannot make a file. It writes to `output`, and replies with that."""

    sandbox: Identity
    file: Descriptor
    output: Descriptor
    is_owner: bool
