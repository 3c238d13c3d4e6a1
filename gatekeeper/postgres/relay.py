"""Moving a session's bytes between two streams, unread. Each side is read only as fast as the other takes them."""

import asyncio
from collections.abc import Awaitable, Callable

from gatekeeper.core.errors import PeerFailed, UpstreamFailed
from gatekeeper.net.fairness import spawn
from gatekeeper.net.stream import Counters, Stream
from gatekeeper.postgres.messages import READY, Message

_READY = tuple(bytes(Message(READY, state)) for state in (b"I", b"T", b"E"))


class Relay:
    """Relays a session that has just begun. `pay` is called before each piece goes to the server."""

    def __init__(
        self, client: Stream, server: Stream, counters: Counters, pay: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        self.is_between_messages = True  # the server's last word was that it is ready, so an error could follow
        self._client = client
        self._server = server
        self._counters = counters
        self._pay = pay

    async def run(self, idle: float) -> None:
        """Relay until either side ends, since the protocol has no use for a half-closed connection.

        Raises the fault of a side that fails, or what `pay` raises.
        """
        self._client.timer.seconds = self._server.timer.seconds = idle
        tasks = spawn(self._send()), spawn(self._receive())
        sending, receiving = tasks
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # A server that takes no more may have said why.
            is_over = sending.done() and not isinstance(sending.exception(), UpstreamFailed)
            await (sending if is_over else receiving)
        except PeerFailed as error:
            if error.timed_out:  # whichever side noticed first
                raise UpstreamFailed("the session was silent for longer than its rule's `idle_timeout`") from None
            raise
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log the second side's failure

    async def _send(self) -> None:
        reader, writer = self._client.reader, self._server.writer
        while await reader.wait():
            data = reader.take()
            if self._pay is not None:
                await self._pay(len(data))
            self._counters.bytes_sent += len(data)
            writer.write(data)
            await writer.flush()

    async def _receive(self) -> None:
        reader, writer = self._server.reader, self._client.writer
        while await reader.wait():
            data = reader.take()
            self._counters.bytes_received += len(data)
            self.is_between_messages = data.endswith(_READY)
            writer.write(data)
            await writer.flush()
