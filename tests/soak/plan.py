"""Which faults come when. The seed decides."""

from dataclasses import dataclass, field
from typing import NamedTuple

OUTAGES = ("disk", "resolver", "chat")
# Each one's share of the kills. The supervisor takes all its workers with it, which are not counted.
VICTIMS = {"supervisor": 1, "proxy": 5, "broker": 5, "control": 4, "chat": 2, "export": 2, "hub": 1}
_OF_ONE_ROLE = 3  # in a volley; the daemon gives up on a worker that fails to start five times in a row


@dataclass(frozen=True)
class Faults:
    kills: int = 1000
    outages: int = 3  # of each sort
    silences: int = 1  # of them, how many times the resolver and the chat fail with no error, so that callers time out
    sandboxes: int = 9  # a third by `gatekeeper run`, a third attached, and a third behind gateways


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
    """Most kills of a volley overlap, so they also land on processes that are starting."""
    turns = [role for turn in range(max(VICTIMS.values())) for role, share in VICTIMS.items() if turn < share]
    roles = [turns[number % len(turns)] for number in range(faults.kills)]
    chance.shuffle(roles)
    planned = []
    while roles:
        blows, size = [], chance.choice([1, 6, 10, 14, 18])
        for role in roles[:size]:
            if blows.count(role) < _OF_ONE_ROLE:
                blows.append(role)
                roles.remove(role)
        if chance.random() < 0.4:
            blows.insert(chance.randrange(len(blows)), "hang-up")
        if not planned or chance.random() < 0.4:
            blows.insert(0, "reload")
        hasty = [before == "hang-up" or chance.random() < 0.95 for before in ["", *blows[:-1]]]
        planned.append(Volley([Blow(*each, chance.uniform(0, 0.1)) for each in zip(blows, hasty, strict=True)]))
    outages = OUTAGES * faults.outages
    planned += [Volley() for _ in range(len(outages) + 1 - len(planned))]
    for number, volley in enumerate(chance.sample(planned[1:], len(outages))):
        volley.outage, volley.is_silent = outages[number], number < faults.silences * len(OUTAGES)
    return planned
