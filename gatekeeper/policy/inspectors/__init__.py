"""Request inspectors: what a request means in a protocol that rides on HTTP. No I/O.

An inspector refuses whatever a server could read in another way. `registry.py` lists them all, and everything else
learns their variables from there.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from msgspec.structs import replace

from gatekeeper.policy.inspectors.variable import Variable, Words
from gatekeeper.policy.model import Request

type Facts = dict[str, object]  # the values of CEL variables, by name


class Unreadable(ValueError):
    """A request cannot be read in just one way. The message says why, and never quotes a value."""


class BodyNeeded(Exception):
    """The answer must wait for more of the body: all of it, or else its next bytes."""

    def __init__(self, *, whole: bool) -> None:
        self.whole = whole


class Item(NamedTuple):
    """One ref, operation or message, which gets a verdict of its own."""

    name: str
    facts: Facts


NO_ITEM = Item("", {})  # stands for a request that has no body, or no message


class Covered(NamedTuple):
    """What a grant binds of a body."""

    digest: str  # equal for two tries of one request
    content: bytes  # as the approval holds it
    kind: str = "bytes"  # or the name of the inspector that binds it
    repository: str | None = None
    length: int | None = None  # of the start of the body that is bound, if that may not be all of it
    has_rest: bool = False  # more follows that start, and streams unread


class Refusal(NamedTuple):
    """A refusal in a protocol's own form. With no `media_type`, it is gatekeeper's JSON with `members` added."""

    media_type: bytes | None = None
    body: bytes = b""
    status: int | None = None  # None for the usual 403 or 429
    members: Mapping[str, object] = {}
    after_upload: bool = False  # the client reads no answer until it has sent its whole body
    problem: str | None = None  # for the status line of that JSON, which is then a problem as in RFC 9457


class Recorded(NamedTuple):
    """What the rule tools can rebuild from an inspector's fields in a record."""

    names: Sequence[str]  # of its items, for a person
    body: bytes  # has those items
    conditions: Sequence[str] = ()  # between them, they allow just those items


class Body:
    """A request's head, and as much of its body as has arrived."""

    problem: str | None = None  # why no more of the body will be read

    def __init__(self, request: Request, body: bytes | None = None) -> None:
        self.request = request
        self.body: bytes | bytearray = body or b""
        self.is_whole = body is not None
        self._outcomes: dict[object, tuple[Any, str | None]] = {}

    def whole(self) -> bytes:
        """All of the body. Raises BodyNeeded or Unreadable."""
        if not self.is_whole:
            raise Unreadable(self.problem) if self.problem else BodyNeeded(whole=True)
        self.body = data = bytes(self.body)
        return data

    def has_parsed(self, key: object) -> bool:
        return key in self._outcomes

    def once[T](self, key: object, parse: Callable[[], T]) -> T:
        """Call `parse` only the first time for a key. If it raises Unreadable, that is remembered too."""
        if key not in self._outcomes:
            try:
                self._outcomes[key] = parse(), None
            except Unreadable as error:
                self._outcomes[key] = None, str(error)
        value: T
        value, problem = self._outcomes[key]
        if problem is not None:
            raise Unreadable(problem)
        return value


class Inspector(Protocol):
    """Reads one protocol. There is an instance for each request that needs one, and each method has a default."""

    name: ClassVar[str]
    variables: ClassVar[Mapping[str, Variable]]
    record_fields: ClassVar[tuple[str, ...]] = ()  # those from which `from_record` rebuilds a body
    most_bytes: ClassVar[int] = 0  # of a body that only it reads, if that is more than `max_parsed_body`

    def head(self, request: Request, method: str, path: str) -> Facts:
        """The variables that come from the head, for one reading of its method and path. Raises Unreadable."""
        return {}

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        """The body's items, for each way in which servers read it, with the usual way last.

        `reads` are all the variables that the rules want of this body. Raises BodyNeeded or Unreadable.
        """
        return [[NO_ITEM]]

    def of_upgrade(self, body: Body) -> Facts:
        """What is known of a WebSocket's upgrade, which has no items. Raises Unreadable."""
        return {}

    def respelt(self, value: Any, words: Words) -> Any:
        """A variable with `has_client_keys`, as a server that matches keys loosely sees it; or the same object."""
        return value

    def cost(self, size: int, items: int) -> int:
        """The work of matching the rules against a body's items, in bytes."""
        return size * items

    def forget_parsed(self) -> None:
        """Drop the body's values, which only `items` needs."""
        return

    def advice(self) -> str | None:
        """What to do about a request that no rule matches, if what has been read suggests something."""
        return None

    def record(self) -> Mapping[str, str | list[str] | dict[str, str]]:
        """The record's fields for what has been read. They hold names, and never a value."""
        return {}

    def covered(self, request: Request, data: bytes) -> Covered | None:
        """What a grant binds in place of the body's bytes, if anything. Raises Unreadable."""
        return None

    def to_send(self, shown: bytes, retry: bytes) -> bytes:
        """The body that leaves when a retry has the same digest as the body that was approved."""
        return shown

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        """The answer that makes this protocol's client show a reason, if the request is from one. Raises BodyNeeded."""
        return None

    def failure(self, status: int, message: str) -> Mapping[str, object]:
        """The members that make this protocol's client show why its request could not be sent."""
        return {}

    def from_record(self, fields: Mapping[str, Sequence[str]]) -> Recorded | None:
        """The inverse of `record`, for `rules diff` and `rules learn`."""
        return None


def is_packed(request: Request) -> bool:
    return any(value != "identity" for value in request.values_of(b"content-encoding"))


def without_encoding(request: Request) -> Request:
    """The head that goes with a request's unpacked body."""
    left_out = (b"content-encoding", b"content-length")
    return replace(request, headers=[header for header in request.headers if header[0].lower() not in left_out])


def check_plain(request: Request) -> str:
    """The Content-Type in lower case, if the headers leave no doubt about the body's format. Raises Unreadable."""
    if is_packed(request):
        raise Unreadable("the body is compressed")
    kinds = request.values_of(b"content-type")
    if len(kinds) > 1:
        raise Unreadable("the request has more than one Content-Type")
    return "".join(kinds)
