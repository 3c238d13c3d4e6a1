"""`log verify` of a copy: which of its records the checkpoints prove. No I/O.

A copy may mix several chains and repeat records. Each record goes to the chain whose checkpoints name its writer.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from gatekeeper.audit import chain, checkpoint
from gatekeeper.audit.checking import Broken, Line, missing_in
from gatekeeper.audit.checkpoint import Checkpoint
from gatekeeper.audit.copies import Copied


class Span(NamedTuple):
    """Consecutive records, by `seq`."""

    first: int
    last: int


class Proven(NamedTuple):
    """What a copy shows of one key's chain. `unproven` is at its two ends. `signed` is the last signature's time.

    `nodes` are all the names that the key has signed, in its checkpoints or in the records that they cover.
    """

    key: str
    nodes: list[str]
    first: int
    proven: Span | None
    unproven: list[Span]
    signed: str
    repeats: int

    def vouches_for(self, seq: int) -> bool:
        """Whether a record of this chain is proven, or is a checkpoint with nothing unproven before it."""
        if self.proven is None or seq < self.proven.first:
            return False
        return not any(self.proven.last < span.first <= seq for span in self.unproven)


class Proof(NamedTuple):
    """The result for a copy in which nothing is out of place."""

    chains: list[Proven]
    absent_keys: list[str]  # given, but the copy has no checkpoint of theirs
    other_keys: dict[str, str]  # not given, each with the node that its checkpoints name
    strays: int  # lines that belong to no given key's chain
    first_stray: Line | None
    torn: int  # lines that look cut short. Nobody has signed their text.
    first_torn: Line | None
    is_wrapped: bool
    missing: int  # records that could not be written, as the copy's gaps count them

    @property
    def has_proven(self) -> bool:
        return any(each.proven for each in self.chains)

    @property
    def is_whole(self) -> bool:
        is_open = any(each.unproven or not each.proven for each in self.chains)
        return not (self.absent_keys or self.strays or self.torn or is_open)


class _Entry(msgspec.Struct, gc=False):
    """What is kept of each record."""

    path: Path
    number: int
    seq: int
    hash: bytes
    expected: chain.Link | None
    writer: str
    node: str | None
    sandbox: str | None
    signs: Checkpoint | None

    def place(self) -> Line:
        return Line(self.path, self.number, b"")

    def broken(self, kind: str, detail: str) -> Broken:
        return Broken(self.place(), kind, detail)


@dataclass
class _Chain:
    entries: list[_Entry] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)


def prove(
    copy: Iterable[Copied], keys: Collection[str], expected: Sequence[chain.Link] = (), *, any_order: bool = False
) -> Proof:
    """Checks a copy against public keys. `expected` are records that it must prove. Raises Broken."""
    entries: list[_Entry] = []
    torn: list[Line] = []
    gaps: dict[tuple[object, ...], int] = {}
    missing, is_wrapped, place = {link[:2]: link for link in expected}, False, Line(Path(), 0, b"")
    for place, record, wrapped in copy:
        if record is None or (link := chain.link_of(place.text)) is None:
            torn.append(place)
            continue
        entries.append(_entry(place, record, link, missing.get(link[:2])))
        is_wrapped |= wrapped
        if count := missing_in(record):
            gaps[link[:2]] = count
    chains, strays = _sorted_into_chains(entries)
    proven = [_check(key, chains[key], any_order) for key in keys if key in chains]
    for result in proven:
        for entry in chains[result.key].entries:
            if entry.expected and result.vouches_for(entry.seq):
                missing.pop(entry.expected[:2], None)
    if missing:
        detail = f"the record {min(missing.values())} is gone, or no checkpoint in the copy covers it"
        raise Broken(place._replace(number=place.number + 1), "cut", detail)
    others = {key: found for key, found in chains.items() if key not in keys}
    given = {id(entry) for key in keys if key in chains for entry in chains[key].entries} if others else ()
    strays += {id(each): each for found in others.values() for each in found.entries if id(each) not in given}.values()
    return Proof(
        proven,
        [key for key in keys if key not in chains],
        {key: min(found.nodes) for key, found in others.items()},
        len(strays),
        min((entry.place() for entry in strays), default=None),
        len(torn),
        min(torn, default=None),
        is_wrapped,
        sum(gaps.values()),
    )


def _entry(place: Line, record: dict[str, object], link: chain.Link, expected: chain.Link | None) -> _Entry:
    try:
        signs = checkpoint.opened(record) if record.get("kind") == checkpoint.KIND else None
    except ValueError as error:
        raise Broken(place, "altered", str(error)) from None
    node, sandbox = (sys.intern(str(record[name])) if name in record else None for name in ("node", "sandbox"))
    writer = sys.intern(chain.writer_in(place.text) or "")
    digest = checkpoint.line_hash(place.text[:-1])
    return _Entry(place.path, place.number, link.seq, digest, expected, writer, node, sandbox, signs)


def _sorted_into_chains(entries: list[_Entry]) -> tuple[dict[str, _Chain], list[_Entry]]:
    """The chain of each key that signed a checkpoint, and the records that belong to none."""
    chains = defaultdict[str, _Chain](_Chain)
    by_writer, by_node = defaultdict[str, set[str]](set), defaultdict[str | None, set[str]](set)
    node_of = {entry.sandbox: entry.node for entry in entries if entry.sandbox and entry.node}
    for entry in entries:
        if (signs := entry.signs) is not None:
            chains[signs.key].nodes.add(signs.node)
            by_node[signs.node].add(signs.key)
            for writer in (entry.writer, *signs.writers):
                by_writer[writer].add(signs.key)
    strays = []
    for entry in entries:
        of_node = by_node[entry.node or node_of.get(entry.sandbox or "")]
        if owners := by_writer[entry.writer]:
            if len(owners) > 1:  # two hosts' writers have one name, or two keys signed one chain
                owners = owners & of_node or owners
        elif len(of_node) == 1:  # its writer began after the last checkpoint
            owners = of_node
        for key in owners:
            chains[key].entries.append(entry)
        if not owners:
            strays.append(entry)
    return dict(chains), strays


def _check(key: str, found: _Chain, any_order: bool) -> Proven:
    records = _by_number(found.entries)
    numbers = sorted(records)
    own = {each.seq: each.signs for each in records.values() if each.signs is not None and each.signs.key == key}
    for before, after in pairwise(numbers):
        if after != before + 1:
            raise records[after].broken("removed", f"{named(Span(before + 1, after - 1))} should come before this")
    if not any_order:
        _check_order(found.entries, records, Span(numbers[0], numbers[-1]))
    covered = set[int]()
    signatures = set[str]()
    for seq, signs in sorted(own.items()):
        if signs.signature in signatures or signs.last >= seq:
            raise records[seq].broken("inserted", "this checkpoint has a number that it was not written with")
        signatures.add(signs.signature)
        if signs.first >= numbers[0]:  # or the copy starts inside its range
            span = range(signs.first, signs.last + 1)
            if checkpoint.digest_of(records[number].hash for number in span) != signs.digest:
                where = f"the checkpoint at {records[seq].path}:{records[seq].number}"
                what = named(Span(signs.first, signs.last))
                raise records[signs.first].broken("altered", f"{where} signed other text for {what}, from here on")
            covered.update(span)
    proven = Span(min(covered), max(covered)) if covered else None
    # A checkpoint does not sign its own number, so any old one could fill a gap. Only the last need no later one.
    closing = {seq for seq, signs in own.items() if proven and seq > proven.last and signs.first >= numbers[0]}
    unproven = [number for number in numbers if number not in covered and number not in closing]
    for number in unproven:
        if proven is not None and number < proven.last and (proven.first < number or numbers[0] == 1):
            detail = f"later records are signed, but record {number} is not: the host found it changed or out of place"
            raise records[number].broken("altered", detail)
    signed = max((signs.time for signs in own.values()), default="")
    ends = (list(end) for _, end in groupby(unproven, lambda number: proven is not None and number > proven.last))
    spans = [Span(end[0], end[-1]) for end in ends]
    nodes = found.nodes.union(filter(None, (records[number].node for number in covered)))
    return Proven(key, sorted(nodes), numbers[0], proven, spans, signed, len(found.entries) - len(records))


def _by_number(entries: list[_Entry]) -> dict[int, _Entry]:
    records: dict[int, _Entry] = {}
    for entry in entries:
        if (other := records.setdefault(entry.seq, entry)).hash != entry.hash:
            raise entry.broken("inserted", f"{other.path}:{other.number} has another record {entry.seq}")
    return records


def _check_order(entries: list[_Entry], records: dict[int, _Entry], span: Span) -> None:
    """Each record must come somewhere after the one before it. A batch that was sent again passes this."""
    wanted = span.first
    for entry in entries:
        wanted += entry.seq == wanted
    if wanted <= span.last:
        detail = f"record {wanted - 1} comes after it. If a log store sorted the lines, give --any-order"
        raise records[wanted].broken("reordered", detail)


def named(span: Span) -> str:
    return f"record {span.first}" if span.first == span.last else f"records {span.first} to {span.last}"
