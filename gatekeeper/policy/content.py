"""One request as the rules see it. Each inspector reads it when a rule first needs that, and only once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import cast

from gatekeeper.core import limits
from gatekeeper.core.pacing import paced
from gatekeeper.core.text import clipped, printable
from gatekeeper.policy.inspectors import (
    Body,
    BodyNeeded,
    Covered,
    Facts,
    Inspector,
    Item,
    Refusal,
    Unreadable,
    git,
    is_packed,
    without_encoding,
)
from gatekeeper.policy.inspectors.kubernetes import KubernetesInspector
from gatekeeper.policy.inspectors.model.inspector import ModelInspector
from gatekeeper.policy.inspectors.model.reading import ModelCall
from gatekeeper.policy.inspectors.model.routes import route_of
from gatekeeper.policy.inspectors.registry import INSPECTED, INSPECTOR_OF, INSPECTORS
from gatekeeper.policy.inspectors.variable import Words

_RECORDED_ITEMS = 32
_RECORDED_CHARACTERS = 256


class Content(Body):
    """A request, with what the inspectors have found in it so far."""

    work = 0  # done for one verdict, in bytes
    most_unpacked = 4 * limits.MIB  # whoever judges it sets this to `max_parsed_body`
    _inspectors_most = 0  # what those that are reading it take, whatever that setting is
    borrow: Callable[[int], bool] | None = None  # takes room for the unpacked body, if there is any left
    unpacked: bytes | None = None  # a compressed body's content, once a rule has needed that
    _inspectors: dict[str, Inspector] | None = None  # most requests need none
    _itemised: frozenset[str] = frozenset()  # the inspectors that have read the body

    def afresh(self) -> "Content":
        """A copy with as much of the body, for other rules."""
        content = Content(self.request)
        content.body, content.is_whole, content.problem = self.body, self.is_whole, self.problem
        content.most_unpacked, content.unpacked = self.most_unpacked, self.unpacked
        if self.has_call():  # that outlasts the body
            content._inspectors = {ModelInspector.name: self.model}
        return content

    @property
    def most_bytes(self) -> int:
        """How large the body may be for what is reading it, both packed and unpacked."""
        return max(self.most_unpacked, self._inspectors_most)

    @property
    def model(self) -> ModelInspector:
        return cast(ModelInspector, self.inspector(ModelInspector.name))

    def model_call(self) -> ModelCall | None:
        """The call to a model that it makes, or None if its path is of no such API. Raises BodyNeeded or Unreadable."""
        if self.request.upgrade is not None or route_of(self.request) is None:
            return None
        self._inspectors_most = ModelInspector.most_bytes
        return self.model.call or self.model.read(self.plain())

    def forget_body(self) -> bool:
        """Drop a body that has been sent, if all that was read of it is a call to a model. Gives True if it has."""
        if self._itemised - {ModelInspector.name} or not self.has_call():
            return False
        self.body, self.unpacked, self.is_whole, self._outcomes = b"", None, False, {}
        return True

    def forget_parsed(self) -> None:
        """Drop the parsed body, which can take far more memory than its bytes. Another verdict would parse it again."""
        self._outcomes = {}
        for inspector in (self._inspectors or {}).values():
            inspector.forget_parsed()

    @property
    def size(self) -> int:
        """How many bytes the rules may have to go through."""
        body = self.most_bytes if self.body and is_packed(self.request) else len(self.body)
        return len(self.request.target) + body

    def advice(self) -> str | None:
        """What would get the request allowed, if an inspector can say more than the rules can."""
        read = self._itemised | (self._inspectors or {}).keys() & {KubernetesInspector.name}  # it needs no items
        return next(filter(None, (each.advice() for each in self._among(read))), None)

    def plain(self) -> Body:
        """The request as inspectors read it: itself, or else unpacked. Raises BodyNeeded or Unreadable."""
        return self.once("unpacked", self._unpack) if is_packed(self.request) else self

    @property
    def is_inspected(self) -> bool:
        return self._inspectors is not None

    def has_body(self) -> bool:
        """Whether the body has at least one byte, or could not be shown to have none. Raises BodyNeeded."""
        if self.body or self.is_whole:
            return bool(self.body)
        if self.problem or any(length.strip("0") for length in self.request.values_of(b"content-length")):
            return True
        raise BodyNeeded(whole=False)

    def inspector(self, name: str) -> Inspector:
        if self._inspectors is None:
            self._inspectors = {}
        if name not in self._inspectors:
            self._inspectors[name] = INSPECTORS[name]()
        return self._inspectors[name]

    def items(self, reads: frozenset[str], *spellings: Words) -> list[Item]:
        """The items that each need a verdict, from rules that read these variables of the body and use these words.

        Raises BodyNeeded or Unreadable.
        """
        inspectors = self._among({INSPECTOR_OF[name] for name in reads})
        if self.request.upgrade is not None and reads.isdisjoint(git.PUSH_VARIABLES):
            self.whole()  # no fact about its messages holds yet
            return [Item("", {key: fact for each in inspectors for key, fact in each.of_upgrade(self).items()})]
        self._inspectors_most = min(inspector.most_bytes for inspector in inspectors)
        if self.is_whole and max(len(self.body), len(self.unpacked or b"")) > self.most_bytes:
            raise Unreadable(f"a body that a rule reads may be at most {self.most_bytes} bytes")
        parsed = self.once(reads, lambda: self._combined(inspectors, reads))
        distinct = {(frozenset(each.keys.values()), frozenset(each.others.values())): each for each in spellings}
        respelt = (item for words in distinct.values() for item in self._respelt(parsed, words))
        items = self.once((reads, *distinct), lambda: [*respelt, *parsed])
        size = len(self.unpacked or self.body)
        self.work += max(inspector.cost(size, len(items)) for inspector in inspectors)
        if self.work > max(limits.INSPECTED_BYTES, 4 * size):
            raise Unreadable("the request has too many items, or ways to be read, for its size")
        return items

    def covered(self, parts: frozenset[str]) -> Covered | None:
        """What a grant binds, for rules that use these inspectors. None if it binds the bytes themselves."""
        for inspector in self._among(parts & self._itemised):
            with suppress(Unreadable):
                plain = self.plain()
                if covered := inspector.covered(plain.request, bytes(plain.body)):
                    return covered
        return None

    def details(self) -> Facts:
        """The inspectors' fields for the record, cut to size."""
        details: Facts = {}
        for inspector in (self._inspectors or {}).values():
            for key, found in inspector.record().items():
                if isinstance(found, str):
                    details[key] = clipped(found, _RECORDED_CHARACTERS)
                elif isinstance(found, dict):
                    details[key] = {name: clipped(text, _RECORDED_CHARACTERS) for name, text in found.items()}
                elif names := list(dict.fromkeys(found)):
                    details[key] = [clipped(name, _RECORDED_CHARACTERS) for name in names[:_RECORDED_ITEMS]]
                    details |= {"cut": True} if len(names) > _RECORDED_ITEMS else {}
        return details

    def refusal(self, reason: str, advice: str) -> Refusal:
        """A refusal in the form of the request's protocol, whether or not a rule reads that. Raises BodyNeeded."""
        body: Body = self
        if self.request.media_type == git.PUSH_REQUEST:  # the answer to a push names its refs
            with suppress(Unreadable):
                body = self.plain()
        found = (self.inspector(name).refusal(body, reason, advice) for name in INSPECTORS)
        return next(filter(None, found), Refusal())

    def failure(self, status: int, message: str) -> dict[str, object]:
        """What to add to gatekeeper's JSON about a failure, so that the request's client shows it."""
        inspectors = (self._inspectors or {}).values()
        return {key: value for each in inspectors for key, value in each.failure(status, printable(message)).items()}

    def has_call(self) -> bool:
        return ModelInspector.name in (self._inspectors or ()) and self.model.call is not None

    def _unpack(self) -> Body:
        from gatekeeper.policy.unpacking import strictly_unpacked  # slow to import; the pipeline has done so already

        if self.unpacked is None:
            content = strictly_unpacked(self.request, self.whole(), self.most_bytes)
            if self.borrow is not None and not self.borrow(len(content)):
                raise Unreadable("the unpacked body finds no room: the sandbox has too many of them waiting")
            self.unpacked = content
        return Body(without_encoding(self.request), self.unpacked)

    def _among(self, names: Iterable[str]) -> list[Inspector]:
        return [self.inspector(name) for name in INSPECTORS if name in names]

    def _combined(self, inspectors: list[Inspector], reads: frozenset[str]) -> list[Item]:
        """For each reading of the body, every combination of one item from each inspector."""
        is_known = self.has_call() and inspectors == [self.model]
        found = [inspector.items(self if is_known else self.plain(), reads) for inspector in inspectors]
        self._itemised |= {inspector.name for inspector in inspectors}
        if len(found) == 1:
            return [item for reading in found[0] for item in reading]
        items = []
        for back in range(max(map(len, found)), 0, -1):
            for parts in product(*(readings[-min(back, len(readings))] for readings in found)):
                name = next((part.name for part in parts if part.name), "")
                items.append(Item(name, {key: value for part in parts for key, value in part.facts.items()}))
        return items

    def _respelt(self, items: list[Item], words: Words) -> Iterator[Item]:
        """Each item once more, if it has a key that a server could take for one of the rules' words."""
        respelt: dict[int, object] = {}  # many items share a value
        for name, facts in paced(items):
            changed = {}
            for key, value in facts.items():
                if key in INSPECTED and INSPECTED[key].has_client_keys:
                    if id(value) not in respelt:
                        respelt[id(value)] = self.inspector(INSPECTOR_OF[key]).respelt(value, words)
                    if respelt[id(value)] is not value:
                        changed[key] = respelt[id(value)]
            if changed:
                yield Item(name, facts | changed)
