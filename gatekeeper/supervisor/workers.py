"""The worker processes as a team: starting them, linking them, and replacing one that dies."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from gatekeeper import limits
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages import Role
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.linux.files import socket_pair
from gatekeeper.supervisor.children import Child, say

_START_ATTEMPTS = 5


class Job(NamedTuple):
    """`briefing` is what a new worker is told before it is linked to the others, and `begin` what comes after."""

    arguments: Sequence[str]
    handlers: Handlers
    briefing: Callable[[], Sequence[Message]]
    begin: Callable[[], Awaitable[Message]] | None = None


class Workers:
    def __init__(self, jobs: Mapping[Role, Job]) -> None:
        self.wiring = asyncio.Lock()  # held while the workers' lists of sandboxes could differ
        self.roles = tuple(jobs)
        self._jobs = jobs
        self._children: dict[Role, Child] = {}

    def ready(self, roles: Sequence[Role] | None = None) -> list[Child]:
        found = (self._children.get(role) for role in roles or self.roles)
        return [child for child in found if child and child.ready]

    async def start(self) -> None:
        async with self.wiring:
            for child in [self._spawn(role) for role in self.roles]:
                await self._introduce(child)

    async def stop(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._children.values()))

    async def keep_running(self, role: Role) -> None:
        """Returns only if the worker cannot be set up again."""
        failures = 0
        while failures < _START_ATTEMPTS:
            await self._children[role].channel.closed.wait()
            status = await self._children[role].stop()
            say(f"the {role} process ended with status {status}; starting another")
            await asyncio.sleep(0.2 * (2**failures - 1))
            try:
                child = self._spawn(role)
                async with self.wiring:
                    await self._introduce(child)
                failures = 0
            except (GatekeeperError, OSError) as error:
                say(str(error))
                self._children[role].channel.close()
                failures += 1

    def _spawn(self, role: Role) -> Child:
        job = self._jobs[role]
        child = self._children[role] = Child(role, job.arguments, job.handlers)
        return child

    async def _introduce(self, child: Child) -> None:
        job = self._jobs[child.role]
        try:
            for message in job.briefing():
                await child.channel.call(message, Done, limits.START_SECONDS)
            for other in self.ready():
                if _may_talk(child.role, other.role):
                    near, far = socket_pair(socket.SOCK_SEQPACKET)
                    await child.channel.call(messages.Link(other.role, near), Done)
                    await tell(other, messages.Link(child.role, far))
            if job.begin is not None:
                await child.channel.call(await job.begin(), Done, limits.START_SECONDS)
        except CallFailed as error:
            raise GatekeeperError(f"the {child.role} process did not start: {error}") from None
        child.ready = True


async def tell(child: Child, message: Message) -> None:
    """A worker that does not take an instruction is replaced by one that is told everything afresh."""
    try:
        await child.channel.call(message, Done)
    except CallFailed:
        child.channel.close()


def _may_talk(*roles: Role) -> bool:
    return "control" in roles or "chat" not in roles
