"""The process that a private daemon's first workers are forked from, so that they import their common code once.

It is executed afresh, with a worker's environment. It is given only each worker's name and empty channels, and has
ended before any of them is told anything. So they share code, and no secret.
"""

from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor

COMMON = ("gatekeeper.daemon.worker", "gatekeeper.pipeline.run")  # the proxy has both, so it gains no code by this


class Fork(Message, frozen=True):
    """Asks for a process that runs a module, with its standard input and its output."""

    module: str
    arguments: list[str]
    link: Descriptor
    output: Descriptor


class Forked(Message, frozen=True):
    """The reply to Fork."""

    pid: int
