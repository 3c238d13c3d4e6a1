"""What the workers share: start-up, the link to the supervisor, reloading, and their sandboxes."""

import gc
import logging
import os
import socket
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
import uvloop

from gatekeeper.audit.outage import ReportingWriter
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import health
from gatekeeper.ipc.channel import Channel, Handler, Handlers, Peer
from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages import supervisor as messages
from gatekeeper.ipc.messages.commands import Cut
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.linux.files import Descriptor
from gatekeeper.linux.memory import MemoryTrimmer
from gatekeeper.net.roots import Roots
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.schema import Config


class WorkerSandbox(Protocol):
    """What a worker keeps for each sandbox."""

    policy: SandboxPolicy

    def review(self) -> None:
        """Ends whatever the sandbox's policy no longer allows, after a reload or a cut."""

    async def marked(self, added: Sequence[str]) -> None:
        """Ends whatever the marks that its policy has just been given forbid."""

    async def close(self, drain: float) -> None: ...


class Worker[S: WorkerSandbox](ABC):
    """The base of the proxy, the broker, control and chat. `S` is what it keeps for each sandbox.

    `peers` has the messages that it takes from each other worker, and `own` those that it alone takes from the
    supervisor. Of the roles in `numbered` there are several, and each may speak only of its own sandboxes.
    """

    numbered: tuple[messages.Role, ...] = ("proxy",)

    policy: Policy
    roots: Roots
    record_writer: RecordWriter

    def __init__(self, link: socket.socket, peers: dict[messages.Role, Handlers], own: Handlers | None = None) -> None:
        self.sandboxes: dict[str, S] = {}
        self.peers = {role: Peer(role, handlers) for role, handlers in peers.items() if role not in self.numbered}
        self._from_peers = peers
        self._numbered_peers: dict[tuple[messages.Role, int], Peer] = {}
        self._proxy_numbers: dict[str, int] = {}
        self._trimmer = MemoryTrimmer()
        self._counts: Mapping[tuple[str, ...], int] = {}
        self.supervisor = Channel(
            link,
            "supervisor",
            {
                messages.Setup: self._setup,
                messages.Link: self._link,
                messages.AddSandbox: self._add_sandbox,
                messages.RemoveSandbox: self._remove_sandbox,
                Cut: self._cut,
                messages.Mark: self.mark,
                messages.Stage: self._stage,
                messages.Commit: self._commit,
                messages.Ping: self._ping,
                **(own or {}),
            },
        )

    @abstractmethod
    async def start(self, setup: messages.Setup) -> None: ...

    @abstractmethod
    async def open_sandbox(self, sandbox_policy: SandboxPolicy, message: messages.AddSandbox) -> S: ...

    def adopt(self, previous: Policy) -> None:
        """Called when a reload has just replaced `policy` and `roots`."""
        return

    def counts(self) -> Mapping[tuple[str, ...], int]:
        """What it reports for `status` and the metrics."""
        return self._counts

    def check_authority(self, key: Descriptor) -> None:
        """Checks that new sandboxes could be given this CA, and raises GatekeeperError if not."""
        return

    def unrecorded(self, alert: Alert) -> None:
        """See that a violation is alerted on, though its record could not be written."""
        self.peers["control"].notify(messages.Unrecorded(alert.sandbox, alert))

    def _records_failed(self, cause: str) -> None:
        self.supervisor.notify(messages.RecordsFailed(cause[: messages.PROBLEM_CHARACTERS]))

    def sandbox(self, sandbox_id: str) -> S:
        try:
            return self.sandboxes[sandbox_id]
        except KeyError:
            raise CallFailed("the sandbox has ended") from None

    def proxy_of(self, sandbox_id: str) -> Peer:
        return self._peer("proxy", self._proxy_numbers.get(sandbox_id, 0))

    def broker_of(self, sandbox_id: str) -> Peer:
        return self._peer("broker", self._proxy_numbers.get(sandbox_id, 0))

    def _peer(self, role: messages.Role, number: int) -> Peer:
        if role not in self.numbered:
            return self.peers[role]
        if (role, number) not in self._numbered_peers:
            handlers = {
                kind: partial(self._for_own, number, handle) if "sandbox" in kind.__struct_fields__ else handle
                for kind, handle in self._from_peers[role].items()
            }
            self._numbered_peers[role, number] = Peer(role, handlers)
        return self._numbered_peers[role, number]

    async def _for_own(self, number: int, handle: Handler, message: Any) -> Message | None:
        """Handles a proxy's or a broker's message, if it was given the sandbox which the message names."""
        if self._proxy_numbers.get(message.sandbox) != number:
            raise CallFailed("the sandbox has ended")
        return await handle(message)

    async def _setup(self, setup: messages.Setup) -> None:
        self.policy, self.roots = _read_config(setup.config_files)
        self._blocking = Client(setup.blocking.into_socket())
        if setup.writer_handle is not None:
            reopen = partial(self._blocking.call, messages.OpenRecords(), messages.OpenedRecords)
            self.record_writer = ReportingWriter(
                setup.writer_handle, reopen, setup.node, self.policy.digest, self._records_failed, self.unrecorded
            )
            self._counts = self.record_writer.counts
        await self.start(setup)
        gc.freeze()  # what start-up made is here to stay, so no collection need look at it

    async def _link(self, link: messages.Link) -> None:
        self._peer(link.role, link.number).connect(link.socket.into_socket())

    async def _add_sandbox(self, message: messages.AddSandbox) -> None:
        sandbox_policy = SandboxPolicy(
            self.policy, message.sandbox, pool=message.pool, search=message.search, max_spend=message.max_spend
        )
        sandbox_policy.revise(self.policy, is_cut=message.is_cut)
        self.sandboxes[message.sandbox.id] = await self.open_sandbox(sandbox_policy, message)
        self._proxy_numbers[message.sandbox.id] = message.proxy

    async def _remove_sandbox(self, message: messages.RemoveSandbox) -> None:
        if sandbox := self.sandboxes.pop(message.sandbox, None):
            del self._proxy_numbers[message.sandbox]
            await sandbox.close(message.drain)
            await self.record_writer.flushed()
            self._trimmer.one_has_gone(len(self.sandboxes))

    async def _cut(self, message: Cut) -> None:
        sandbox = self.sandboxes.get(message.sandbox)
        if sandbox is not None and sandbox.policy.is_cut != message.is_cut:
            sandbox.policy.revise(self.policy, is_cut=message.is_cut)
            sandbox.review()

    async def mark(self, message: messages.Mark) -> None:
        if (sandbox := self.sandboxes.get(message.sandbox)) is not None:
            sandbox.policy.mark(message.marks)
            await sandbox.marked(message.marks)

    async def _stage(self, message: messages.Stage) -> None:
        if message.key is not None:
            self.check_authority(message.key)
        self._staged = _read_config(message.config_files)

    async def _commit(self, _: messages.Commit) -> None:
        # This holds up the whole process until every other has arrived too.
        self._blocking.call(messages.Arrived(), Done)
        previous, (self.policy, self.roots) = self.policy, self._staged
        self.record_writer.policy = self.policy.digest
        for sandbox in self.sandboxes.values():
            sandbox.policy.revise(self.policy, is_cut=sandbox.policy.is_cut)
        self.adopt(previous)
        for sandbox in self.sandboxes.values():
            sandbox.review()

    async def _ping(self, _: messages.Ping) -> messages.Pong:
        own = (("heap_blocks",), sys.getallocatedblocks()), (("task_failures",), health.errors)
        problems = [text[: messages.PROBLEM_CHARACTERS] for text in health.problems()[: messages.PROBLEMS]]
        return messages.Pong([*self.counts().items(), *own], problems, health.fatal is not None)


def _read_config(config_files: messages.ConfigFiles) -> tuple[Policy, Roots]:
    config = msgspec.msgpack.decode(config_files.config.read_all(), type=Config)
    return Policy(config, config_files.origin), Roots(config_files.roots.read_all().decode())


class _RedactingFormatter(logging.Formatter):
    """Logs an exception's type and place without its text, which could quote a secret."""

    def format(self, record: logging.LogRecord) -> str:
        # asyncio's messages go on, after their first line, to quote tasks and their arguments.
        message = record.getMessage().partition("\n")[0]
        if not record.exc_info or (error := record.exc_info[1]) is None:
            return message
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{message}\nTraceback (most recent call last):\n{frames}{type(error).__name__}"


def run_worker[S: WorkerSandbox](confine: Callable[[], None], build: Callable[[socket.socket], Worker[S]]) -> None:
    """Confine this process, then serve until the supervisor, on standard input, goes away."""
    gc.freeze()
    gc.enable()  # the forker leaves it off for the imports
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    logging.basicConfig(handlers=[handler])
    link = socket.socket(fileno=sys.stdin.fileno())
    try:
        confine()
    except (OSError, GatekeeperError) as error:
        sys.exit(f"cannot confine itself: {error}")

    async def serve() -> None:
        health.watch()
        await build(link).supervisor.closed.wait()
        os._exit(0)  # at once: nothing may be relayed without a supervisor

    uvloop.run(serve())
