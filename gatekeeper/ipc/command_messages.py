"""From the commands that look at a daemon or steer it, to control."""

from typing import Annotated

from msgspec import Meta, Struct, json

from gatekeeper.ipc.fields import Counts, Id, Place
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.policy.model import Identity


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

    @staticmethod
    def of(rows: object) -> "Listing":
        return Listing(sealed_file(json.encode(rows)))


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


class Decided(Message, frozen=True):
    grant: str | None
    expires: int


class ReloadKeys(Message, frozen=True):
    pass


class TestChannel(Message, frozen=True):
    channel: str


class GetChannels(Message, frozen=True):
    pass


class Channels(Message, frozen=True):
    names: list[str]
