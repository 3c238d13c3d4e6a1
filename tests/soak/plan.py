"""Which faults come when. The seed decides."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tests.soak.evidence import ROLES

OUTAGES = ("disk", "resolver", "chat")


@dataclass(frozen=True)
class Faults:
    kills: int = 200
    outages: int = 3  # of each sort
    silences: int = 1  # of them, how many times the resolver and the chat fail with no error, so that callers time out
    sandboxes: int = 8  # half of them by `gatekeeper run`


class Blow(NamedTuple):
    what: str  # a role to kill, `reload` or `hang-up`
    is_hasty: bool  # it does not wait for the daemon to recover from the last, or to finish a reload
    pause: float  # seconds


@dataclass
class Volley:
    blows: list[Blow] = field(default_factory=list)
    outage: str | None = None  # which lasts until the daemon has met it, and then through the blows
    is_silent: bool = False


def volleys(faults: Faults, chance) -> list[Volley]:
    """Every role is killed equally often."""
    roles = [ROLES[number % len(ROLES)] for number in range(faults.kills)]
    chance.shuffle(roles)
    planned = []
    while roles:
        blows = [roles.pop() for _ in range(min(len(roles), chance.randint(1, 4)))]
        if chance.random() < 0.4:
            blows.insert(chance.randrange(len(blows)), "hang-up")
        if not planned or chance.random() < 0.4:
            blows.insert(0, "reload")
        hasty = [before == "hang-up" or chance.random() < 0.25 for before in ["", *blows[:-1]]]
        planned.append(Volley([Blow(*each, chance.uniform(0, 0.3)) for each in zip(blows, hasty, strict=True)]))
    outages = OUTAGES * faults.outages
    planned += [Volley() for _ in range(len(outages) + 1 - len(planned))]
    for number, volley in enumerate(chance.sample(planned[1:], len(outages))):
        volley.outage, volley.is_silent = outages[number], number < faults.silences * len(OUTAGES)
    return planned
