"""A request's body. It streams, unless something has to see it before it leaves."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.pacing import aside
from gatekeeper.http.exchange import NO_TRAILERS, Body, BodyFilter, Exchange, whole_body
from gatekeeper.http.transfer import CONTINUE
from gatekeeper.net.fairness import input_timeout
from gatekeeper.net.quotas import Quota
from gatekeeper.policy.content import Content
from gatekeeper.policy.form_overrides import stated_length
from gatekeeper.policy.inspectors import BodyNeeded, without_encoding
from gatekeeper.policy.inspectors.method_field import FormOverrides
from gatekeeper.policy.model import Refused, Request, Verdict
from gatekeeper.policy.unpacking import reads_as_form, unpacked


class Need(NamedTuple):
    """Why a body is kept back. `purpose` continues the words "a body that"."""

    purpose: str
    limit: int
    cure: str
    rules: tuple[str, ...] = ()

    def unmet(self, how: str, cure: str | None = None) -> Refused:
        reason = f"a body that {self.purpose} {how}"
        return Refused(Verdict("deny", reason, self.rules, severity="high", next=cure or self.cure))


class Upload(Struct):
    """A request's body, and as much of it as has been read ahead. That counts against a quota until `release`."""

    _exchange: Exchange
    _memory: Quota
    kept: bytearray = bytearray()  # msgspec makes a new one each time
    content: Content | None = None  # once the request has been judged
    _borrowed: int = 0
    _deadline: float | None = None

    @property
    def uninvited(self) -> bool:
        """Whether the client waits for a 100 before it sends the body."""
        return self._exchange.head.expects_continue and self._deadline is None

    @property
    def is_whole(self) -> bool:
        return self._exchange.body.done

    @property
    def digest(self) -> str:
        return aside(partial(hashlib.sha256, self.kept), limits.MIB).hexdigest()

    def content_of(self, request: Request) -> Content:
        """The request as the rules see it. One that has no body is whole from the start, and so is judged only once."""
        if self.content is None:
            self.content = Content(request, bytes(self.kept) if self._exchange.body.done else None)
        return self.content

    async def keep_whole(self, need: Need) -> None:
        """Read the whole body. Raises Refused if it is too large or too slow."""
        headers = self._exchange.head.headers
        declared = next((int(value) for name, value in headers if name.lower() == b"content-length"), 0)
        if declared <= need.limit:
            await self.keep(need.limit + 1, need)
        if max(declared, len(self.kept)) > need.limit:
            raise need.unmet(f"may be at most {need.limit} bytes")

    async def keep(self, size: int, need: Need) -> None:
        """Read until at least so much is kept, or the body ends. Raises Refused."""
        body, clock = self._exchange.body, asyncio.get_running_loop().time
        if self.uninvited and not body.done:
            await self._exchange.send_interim(CONTINUE)
        self._deadline = self._deadline or clock() + limits.KEPT_BODY_SECONDS
        kept = self.kept
        while len(kept) < size and not body.done:
            data = body.take()
            kept += data
            if not self.borrow(len(data)):
                raise need.unmet("finds no room: the sandbox has too many of them waiting", "Send fewer at once.")
            if len(kept) >= size or body.done:
                break
            try:
                async with input_timeout(min(self._deadline - clock(), limits.KEPT_BODY_PAUSE_SECONDS)):
                    await body.wait()
            except TimeoutError:
                raise need.unmet(
                    f"must end within {limits.KEPT_BODY_SECONDS:g} seconds, "
                    f"and may not pause for {limits.KEPT_BODY_PAUSE_SECONDS:g}",
                    "Send the whole body at once. A streaming call needs a rule that allows it unread.",
                ) from None

    async def supply(self, content: Content, needed: BodyNeeded, limit: int) -> None:
        """Give the rules more of the body, or the reason why there is no more."""
        need = Need("a rule reads", limit, "Send less, or raise `max_parsed_body`.")
        try:
            await (self.keep_whole(need) if needed.whole else self.keep(len(self.kept) + 1, need))
        except Refused as refused:
            content.problem = f"{refused.verdict.reason} ({refused.verdict.next})"
        content.body, content.is_whole = self.kept, self.is_whole and content.problem is None
        content.borrow = self.borrow

    def unpack_form(self, request: Request) -> Request:
        """Unpack a form that a rule has read, if a server could find other fields in it. Gives the head to send."""
        if self.content is None or self.content.unpacked is None or not reads_as_form(request, self.kept):
            return request
        # An approval may have replaced what the rule read.
        self.kept = bytearray(unpacked(bytes(self.kept), request.values_of(b"content-encoding")).content)
        plain = without_encoding(request)
        length = [(b"content-length", b"%d" % len(self.kept))] if request.values_of(b"content-length") else []
        return replace(plain, headers=plain.headers + length)

    def body(self) -> Body:
        """The whole of it, from its first byte."""
        source = self._exchange.body
        if self._deadline is None:
            return source
        if not source.done:
            return _Resumed(bytes(self.kept), source)
        whole: Body
        if len(self.kept) > limits.STREAM_BUFFER_BYTES:
            whole = _InPieces(self.kept, self._on_sent, sized=source.sized)
        else:
            whole = whole_body(bytes(self.kept), sized=source.sized)
        whole.trailers = source.trailers
        return whole

    def _on_sent(self) -> None:
        """A model's reply can take minutes, for which its prompt need not take up room."""
        if self.content is not None and self.content.forget_body():
            self.kept = bytearray()
            self.give_back()

    def release(self) -> None:
        self.content = None
        if self.kept or self._borrowed:
            self.kept = bytearray()
            self.give_back()

    def give_back(self, keeping: int = 0) -> None:
        self._memory.give_back(max(0, self._borrowed - keeping))
        self._borrowed = min(keeping, self._borrowed)

    def borrow(self, size: int) -> bool:
        """Take room until `release`, if there is any left."""
        has_room = self._memory.borrow(size)
        self._borrowed += size * has_room
        return has_room


def next_piece(data: memoryview) -> tuple[bytes, memoryview]:
    """As much of a large buffer as leaves in one turn, and the rest."""
    piece, rest = data[: limits.STREAM_BUFFER_BYTES], data[limits.STREAM_BUFFER_BYTES :]
    return bytes(piece), rest or memoryview(b"")  # an empty view would keep the buffer in memory


class _InPieces:
    """A large body that was kept. It leaves a piece at a time, so that others get a turn between them."""

    def __init__(self, data: bytearray, on_end: Callable[[], None], *, sized: bool) -> None:
        self.sized, self.done, self.trailers = sized, False, NO_TRAILERS
        self._rest = memoryview(data)
        self._on_end = on_end

    def take(self) -> bytes:
        data, self._rest = next_piece(self._rest)
        if not (self._rest or self.done):
            self.done = True
            self._on_end()
        return data

    async def wait(self) -> None:
        await asyncio.sleep(0)


class _Resumed(BodyFilter):
    """A body whose start was read ahead."""

    def __init__(self, kept: bytes, rest: Body) -> None:
        super().__init__(rest)
        self._kept = kept

    def take(self) -> bytes:
        data, self._kept = self._kept + super().take(), b""
        return data

    async def wait(self) -> None:
        if not self._kept:
            await self.source.wait()


class WatchedForm(BodyFilter):
    """A form that has `check` judge each method override before the piece that completes it is taken.

    It is not searched if it `is_checked` already when its first piece is taken.
    """

    def __init__(
        self, source: Body, request: Request, check: Callable[[str], None], is_checked: Callable[[], bool]
    ) -> None:
        super().__init__(source)
        self._request = request
        self._left = stated_length(request)  # over HTTP/2, the end of the stream may come after the last byte
        self._check = check
        self._is_checked = is_checked

    @cached_property
    def _overrides(self) -> FormOverrides | None:
        return None if self._is_checked() else FormOverrides(self._request)

    def take(self) -> bytes:
        data = super().take()
        self._left -= len(data)
        if (overrides := self._overrides) is not None:
            for method in overrides.feed(data, is_last=self.done or (bool(data) and self._left == 0)):
                self._check(method)
        return data


class MeteredBody(BodyFilter):
    """A body each piece of which is paid for before it can be taken. Its trailers are dropped."""

    def __init__(self, source: Body, pay: Callable[[int], Awaitable[None]]) -> None:
        super().__init__(source)
        self.trailers = []
        self._pay = pay
        self._paid = b""

    def take(self) -> bytes:
        data, self._paid, self.done = self._paid, b"", self.source.done
        return data

    async def wait(self) -> None:
        if not (data := self.source.take()) and not self.source.done:
            await self.source.wait()
            data = self.source.take()
        if data:
            await self._pay(len(data))
            self._paid = data


class Replay(BodyFilter):
    """A body that can start again, in case a server says that it did not take the request. It keeps only so much."""

    def __init__(self, source: Body, memory: Quota) -> None:
        super().__init__(source)
        self._memory = memory
        self._kept: bytearray | None = bytearray()
        self._again = b""

    def take(self) -> bytes:
        again, self._again = self._again, b""
        data = b"" if self.source.done else self.source.take()
        self.done, self.trailers = self.source.done, self.source.trailers
        if self._kept is not None:
            if len(self._kept) + len(data) <= limits.REPLAY_BYTES and self._memory.borrow(len(data)):
                self._kept += data
            else:
                self.forget()
        return again + data

    async def wait(self) -> None:
        if not self._again:
            await self.source.wait()

    def rewind(self) -> bool:
        """Go back to the first byte. Gives False if not all that was taken could be kept."""
        if self._kept is None:
            return False
        self._again = bytes(self._kept)
        self.done = self.source.done and not self._again
        return True

    def forget(self) -> None:
        if self._kept is not None:
            self._memory.give_back(len(self._kept))
            self._kept = None
