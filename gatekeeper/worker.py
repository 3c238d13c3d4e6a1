"""What proxy, broker and control share: start-up, the link to the supervisor, and their sandboxes."""

import logging
import os
import socket
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import msgspec
import uvloop

from gatekeeper.config.schema import Config
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel, Handlers, Peer
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.policy.judge import Policy
from gatekeeper.records.journal import Journal


class Closable(Protocol):
    async def close(self) -> None: ...


class Worker[S: Closable](ABC):
    """`S` is what the worker keeps for each sandbox."""

    policy: Policy
    journal: Journal

    def __init__(self, link: socket.socket, peers: dict[messages.Role, Handlers], own: Handlers | None = None) -> None:
        """`own` is what this worker alone takes from the supervisor."""
        self.sandboxes: dict[str, S] = {}
        self.peers = {role: Peer(role, handlers) for role, handlers in peers.items()}
        self.supervisor = Channel(
            link,
            "supervisor",
            {
                messages.Setup: self._setup,
                messages.Link: self._link,
                messages.AddSandbox: self._add_sandbox,
                messages.RemoveSandbox: self._remove_sandbox,
                **(own or {}),
            },
        )

    @abstractmethod
    async def start(self, setup: messages.Setup) -> None: ...

    @abstractmethod
    async def open_sandbox(self, message: messages.AddSandbox) -> S: ...

    def sandbox(self, sandbox_id: str) -> S:
        try:
            return self.sandboxes[sandbox_id]
        except KeyError:
            raise CallFailed("the sandbox has ended") from None

    async def _setup(self, setup: messages.Setup) -> None:
        self.policy = Policy(msgspec.msgpack.decode(setup.config.read_all(), type=Config))
        if setup.records is not None:
            self.journal = Journal(*setup.records, setup.node, self.policy.digest)
        await self.start(setup)

    async def _link(self, link: messages.Link) -> None:
        self.peers[link.role].connect(link.socket.into_socket())

    async def _add_sandbox(self, message: messages.AddSandbox) -> None:
        self.sandboxes[message.sandbox.id] = await self.open_sandbox(message)

    async def _remove_sandbox(self, message: messages.RemoveSandbox) -> None:
        if sandbox := self.sandboxes.pop(message.sandbox, None):
            await sandbox.close()


class _Discreet(logging.Formatter):
    """An exception's own text can quote what it choked on, which may be a secret. Only its place is shown."""

    def format(self, record: logging.LogRecord) -> str:
        # asyncio's messages go on, after their first line, to quote tasks and their arguments.
        message = record.getMessage().partition("\n")[0]
        if not record.exc_info or (error := record.exc_info[1]) is None:
            return message
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{message}\nTraceback (most recent call last):\n{frames}{type(error).__name__}"


def run_worker[S: Closable](confine: Callable[[], None], build: Callable[[socket.socket], Worker[S]]) -> None:
    """Confine this process, then serve until the supervisor, on standard input, goes away."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Discreet())
    logging.basicConfig(handlers=[handler])
    link = socket.socket(fileno=sys.stdin.fileno())
    try:
        confine()
    except (OSError, GatekeeperError) as error:
        sys.exit(f"cannot confine itself: {error}")

    async def serve() -> None:
        await build(link).supervisor.closed.wait()
        os._exit(0)  # at once: nothing may be relayed without a supervisor

    uvloop.run(serve())
