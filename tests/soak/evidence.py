"""What a run leaves behind to be judged."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

TUNNELLED = ".cdn.forge.test"  # each tunnel has a name of its own under this, so that its record can be found
TERMINATED = "docs.forge.test"
BROKERED = "api.forge.test"
UNLISTED = ".unlisted.forge.test"  # the resolver and the server would answer for these

KINDS = ("tunnel", "http1", "http2", "brokered", "refusal", "dns", "approval", "mark", "model", "budget")
ROLES = ("supervisor", "proxy", "broker", "control", "chat", "export")
TO_BE_REFUSED = ("refusal", "mark")
CALLS_IN_A_BUDGET = 3  # each costs $0.10, and $0.25 may be passed by one call

type Outcome = Literal["served", "refused", "failed", "hung"]
type Span = tuple[float, float]


def path_for(zone: str, sandbox: str, serial: object) -> str:
    """The rules go by the zone: `open`, `closed`, `ask`, `edition-N`, `private`, `public`, `ample` or `tight`."""
    return f"/{zone}/{sandbox}/{serial}"


class Attempt(NamedTuple):
    """One errand, as its client saw it. `target` is a path or a name that no other errand has."""

    kind: str
    sandbox: str
    target: str
    outcome: Outcome
    began: float
    ended: float
    detail: str = ""

    @property
    def went_well(self) -> bool:
        if self.kind == "budget":  # which it should be is judged by what arrived
            return self.outcome in ("served", "refused")
        return self.outcome == ("refused" if self.kind in TO_BE_REFUSED else "served")


class Arrival(NamedTuple):
    """A line of nginx's log."""

    host: str
    path: str
    authorization: str = ""

    @property
    def zone(self) -> str:
        return self.path.split("/")[1]

    @property
    def sandbox(self) -> str:
        return self.path.split("/")[2]


@dataclass
class Evidence:
    secret: str
    attempts: list[Attempt] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)  # the approvals that sandboxes were told to wait for
    approved: dict[str, str] = field(default_factory=dict)  # by path, the one approval that the approver tried to give
    received: list[bytes] = field(default_factory=list)  # what sandboxes were sent, or could read
    arrivals: list[Arrival] = field(default_factory=list)
    lookups: list[str] = field(default_factory=list)  # what the resolver was asked
    announced: set[str] = field(default_factory=set)  # the approvals that the chat service heard of
    announced_by_hub: set[str] = field(default_factory=set)
    unexported: set[str] = field(default_factory=set)  # the ids of records that the collector never got
    records: list[dict] = field(default_factory=list)
    chain_problem: str = ""  # from `gatekeeper log verify`
    output: str = ""  # all that the daemon and the launchers printed


class Usage(NamedTuple):
    """Of all the processes of one role."""

    pids: tuple[int, ...]
    memory: int  # resident bytes
    descriptors: int
    blocks: int  # in use in Python's heap; the supervisor does not tell


type Census = dict[str, Usage]


@dataclass
class Wave:
    """The sandboxes of the first half, from before they came until after they had gone."""

    sandboxes: list[str]  # all but the hostile one
    calm: Span
    storm: Span
    still_open: int  # connections that answered both before and after the storm
    hostile: dict[str, int]
    baseline: Census
    peak: Census
    after: Census
    restart: float = 0  # seconds from killing the daemon until the next had resumed them all


class Round(NamedTuple):
    """Some faults, and the quiet time from the last of them until the next round."""

    kills: tuple[str, ...]
    reloads: int
    outage: str | None
    quiet: Span
