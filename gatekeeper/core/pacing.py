"""The places at which a long computation may be suspended.

Code with no I/O marks them, and knows nothing of who runs it. They do nothing unless `net/stepping.py` does.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from itertools import batched, chain
from typing import Protocol

_AT_ONCE = 1024  # items that each take a microsecond or so


class Pacer(Protocol):
    """Whatever runs a computation in steps."""

    def pause(self) -> None: ...

    def aside[T](self, call: Callable[[], T], least_bytes: int) -> T: ...


PACER = ContextVar[Pacer | None]("pacer", default=None)


def pause() -> None:
    """Other work may run here, and the computation may be given up. So what it shares must be in order."""
    if (pacer := PACER.get()) is not None:
        pacer.pause()


def aside[T](call: Callable[[], T], least_bytes: int = 0) -> T:
    """Make a call that releases the GIL. It may be made on another thread, if the input has at least so many bytes."""
    return call() if (pacer := PACER.get()) is None else pacer.aside(call, least_bytes)


def batches[T](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Cheap items, some at a time, with a pause before each batch."""
    for batch in batched(items, _AT_ONCE):
        pause()
        yield batch


def paced[T](items: Collection[T]) -> Iterable[T]:
    """Cheap items, with pauses among them if they are many."""
    return items if len(items) <= _AT_ONCE else chain.from_iterable(batches(items))
