"""What the streams of one event loop have in common within a turn of it.

When several requests are ready at once, each step is done for all of them before the next, which keeps its code
in the CPU's cache. A request that is alone has nothing to wait for.
"""

import asyncio
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from gatekeeper.lanes.stream import Stream

CROWD_MEMORY = 16  # readers that are woken alone, one after another, before requests stop waiting for others


class Turn:
    def __init__(self) -> None:
        self.woken = 0  # readers, since one of them last ran
        self.crowded = 0  # above zero while readers have lately been woken together
        self.departures: list[Stream] = []  # they send at its end


_turns = WeakKeyDictionary[asyncio.AbstractEventLoop, Turn]()


def current_turn() -> Turn:
    loop = asyncio.get_running_loop()
    return _turns.get(loop) or _turns.setdefault(loop, Turn())
