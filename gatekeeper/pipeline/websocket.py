"""Reading the frames that a client sends on a WebSocket whose messages must each be judged."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from websockets.exceptions import PayloadTooBig
from websockets.frames import DATA_OPCODES, Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed
from gatekeeper.core.text import printable
from gatekeeper.http import replies
from gatekeeper.http.exchange import Body, BodyFilter, Sink
from gatekeeper.pipeline.crossing import INTERNAL_ERROR, Crossing, is_expected
from gatekeeper.pipeline.messages import MessageCrossing
from gatekeeper.pipeline.refusing import status_of
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.pipeline.upload import next_piece
from gatekeeper.policy.content import Content
from gatekeeper.policy.inspectors import without_encoding
from gatekeeper.policy.model import Refused, refusal

_PARSED_AT_ONCE = 16 * limits.KIB  # a few thousand of the smallest frames
_CLOSING_SECONDS = 1.0


class JudgedMessages(BodyFilter):
    """What the client sends after a 101. A message is kept until it is whole, and goes on only if `run` allows it.

    The frames are written anew, so the server reads just what was judged. A refusal ends the WebSocket.
    """

    def __init__(
        self, run: Callable[[Crossing], Awaitable[None]], upgrade: RequestCrossing, source: Body, to_client: Sink
    ) -> None:
        super().__init__(source)
        self._run = run
        self._upgrade = upgrade
        self._to_client = to_client
        self._most = max(limits.MODEL_BODY_BYTES, upgrade.policy.compiled.config.max_parsed_body)
        self._parser = Protocol(Side.SERVER, state=State.OPEN, max_size=self._most)
        self._unparsed = memoryview(b"")
        self._frames: deque[Frame] = deque()
        self._message, self._opcode = bytearray(), Opcode.TEXT
        self._ready = memoryview(b"")
        self._model = ""  # of the last call
        plain = without_encoding(upgrade.request)
        headers = [header for header in plain.headers if header[0].lower() != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        self._as_post = replace(plain, method="POST", headers=headers, upgrade=None)

    def take(self) -> bytes:
        data, self._ready = next_piece(self._ready)
        return data

    async def wait(self) -> None:
        if not (self._ready or self._frames):
            self._upgrade.upload.give_back(keeping=len(self._message) + len(self._parser.reader.buffer))
        try:
            while not (self._ready or self.done):
                await (self._handle(self._frames.popleft()) if self._frames else self._parse_more())
        except Refused as refused:
            await self._tell(Content(self._as_post, b""), refused)
            raise

    async def _parse_more(self) -> None:
        if self._parser.parser_exc is not None:
            if isinstance(self._parser.parser_exc, PayloadTooBig):
                raise Refused(refusal(f"a message to a model may be at most {self._most} bytes", "Send less."))
            raise Refused(refusal("a WebSocket's frame is malformed or compressed, so it cannot be judged"))
        if not (self._unparsed or (data := self.source.take())):
            self.done = self.source.done
            await (asyncio.sleep(0) if self.done else self.source.wait())
            return
        unparsed = self._unparsed or memoryview(data)
        piece, self._unparsed = unparsed[:_PARSED_AT_ONCE], unparsed[_PARSED_AT_ONCE:]
        if not self._upgrade.upload.borrow(len(piece)):
            raise Refused(refusal("a message finds no room: the sandbox has too many waiting", "Send fewer at once."))
        self._parser.receive_data(bytes(piece))
        self._parser.data_to_send()  # the server answers pings
        self._frames.extend(frame for frame in self._parser.events_received() if isinstance(frame, Frame))
        if len(self._frames) > 1:
            await asyncio.sleep(0)

    async def _handle(self, frame: Frame) -> None:
        if frame.opcode in DATA_OPCODES:
            self._opcode = self._opcode if frame.opcode is Opcode.CONT else frame.opcode
            if self._message or not frame.fin:
                self._message += frame.data
            if not frame.fin:
                return
            frame, self._message = Frame(self._opcode, bytes(self._message or frame.data)), bytearray()
            await self._judge(bytes(frame.data))
        self._ready = memoryview(frame.serialize(mask=True))

    async def _judge(self, data: bytes) -> None:
        upgrade, content = self._upgrade, Content(self._as_post, data)
        content.model.earlier_name = self._model
        where = upgrade.kind, upgrade.host, upgrade.port, "POST", upgrade.path, upgrade.scheme
        crossing = MessageCrossing(
            *where, policy=upgrade.policy, host_rules=upgrade.current_rules(), upgrade=upgrade, message=content
        )
        await self._run(crossing)
        if not crossing.is_sent:
            await self._tell(content, crossing.stopped_by or RuntimeError())
            raise ClientFailed("one of its messages was stopped")
        if (call := content.model.call) and call.names:
            self._model = call.names[0]

    async def _tell(self, content: Content, error: Exception) -> None:
        """Send the client the event that the API has for an error, and then a close."""
        if isinstance(error, Refused):
            verdict = error.verdict
            reason, advice = printable(f"gatekeeper: {verdict.reason}"), printable(replies.next_step(verdict))
            found = content.refusal(reason, advice)
            status = found.status or status_of(verdict, content)
            details = found.members.get("error", {"message": f"{reason}. {advice}"})
        else:
            status, details = 503, {"message": f"gatekeeper: {error if is_expected(error) else INTERNAL_ERROR}"}
        event = {"type": "error", "status": status, "error": details}
        close = Close(CloseCode.POLICY_VIOLATION, "refused by gatekeeper").serialize()
        for frame in Frame(Opcode.TEXT, msgspec.json.encode(event)), Frame(Opcode.CLOSE, close):
            self._to_client.write(frame.serialize(mask=False))
        with suppress(ClientFailed, TimeoutError):
            await self._to_client.flush()
            async with asyncio.timeout(_CLOSING_SECONDS):  # a client that cannot answer the close may drop the event
                while not self.source.done:
                    self.source.take()
                    await self.source.wait()
