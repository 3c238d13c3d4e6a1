"""Which rules match all, or some, of what another one does. Look-ups do not grow with the number of rules."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple

from msgspec.structs import replace

from gatekeeper.policy import ports, schema
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.patterns.globs import LABEL, Globs, Kind, beginning
from gatekeeper.policy.patterns.hosts import HostIndex
from gatekeeper.policy.patterns.segments import Key, SegmentTree
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules import changes

FETCH = "(fetch)"
MOST_COMPARED = 16  # of the rules that share one reach
_MARKED_LABEL = re.compile("\0[0-9a-f]*\1")


class Reach(NamedTuple):
    """One choice from each of a rule's lists. None is any. `ref` is a pattern for a push, or FETCH."""

    host: str
    port: ports.Item | None
    user: str | None
    method: str | None
    path: str | None
    repository: str | None
    ref: str | None

    @property
    def any_request(self) -> "Reach":
        """The same host, port and user, whatever is asked of the host."""
        return self._replace(method=None, path=None, repository=None, ref=None)

    def __str__(self) -> str:
        where = self.host if self.port is None else f"{join_authority(self.host)}:{self.port}"
        words = [self.method, where + (self.path or "")]
        if self.repository is not None:
            words += ["fetch of" if self.ref == FETCH else f"push to {self.ref} of", self.repository]
        return " ".join(filter(None, [*words, self.user and f"for {self.user}"]))


def reaches(rule: Rule, *against: "Coverage") -> Iterator[Reach]:
    """Every combination of one item from each of a rule's lists.

    A range of ports is split where the rules of `against` start and end, since several may cover it together.
    """
    spec, repositories = rule.spec, rule.repositories and rule.repositories.patterns
    lists = (rule.ports, spec.users, spec.methods, spec.paths, repositories, _refs(rule))
    for reach in map(Reach._make, product(spec.hosts, *(found or (None,) for found in lists))):
        if not isinstance(reach.port, str):
            yield reach
            continue
        edges = {item for rules in against for other in rules.meeting(rule, reach) for item in other.ports or ()}
        yield from (reach._replace(port=piece) for piece in ports.split(reach.port, edges))


def outline(rule: Rule) -> Rule:
    """The rule's hosts, ports and sandboxes, whatever the request."""
    spec = rule.spec
    kept = {key: getattr(spec, key) for key in ("ports", "action", "labels", "users", "expires")}
    if rule.is_postgres:
        kept["ports"] = rule.ports
    return Rule(schema.Rule(spec.name, spec.hosts, **kept))


def common_scope(spec: schema.Rule, other: schema.Rule) -> schema.Rule | None:
    """One rule, kept to the hosts, sandboxes and time that it shares with another. None if it shares none."""
    theirs = HostIndex([(other.hosts, True)])
    hosts = [both for host in spec.hosts for _, both in theirs.meeting(host)]
    users = tuple(user for user in spec.users or other.users or () if user in (other.users or (user,)))
    labels = other.labels | spec.labels
    if not hosts or (spec.users and not users) or not other.labels.items() <= labels.items():
        return None
    expires = min(filter(None, (spec.expires, other.expires)), default=None)
    return replace(spec, hosts=tuple(dict.fromkeys(hosts)), users=users or None, labels=labels, expires=expires)


def gaps(outer: Rule, inner: Rule, reach: Reach) -> Iterator[str]:
    """The keys, hosts aside, that keep one rule from matching all of a reach of another."""
    spec, loose = outer.spec, outer.action != "allow"
    if outer.ports is not None and ports.outside((reach.port,) if reach.port else ports.EVERY, outer.ports):
        yield "ports"
    if outer.is_postgres != inner.is_postgres and (outer.is_postgres or outer.action == "allow"):
        yield "protocol"
    elif outer.is_postgres and spec.role != inner.spec.role:
        yield "role"
    if spec.users is not None and reach.user not in spec.users:
        yield "users"
    if not spec.labels.items() <= inner.spec.labels.items():
        yield "labels"
    if spec.methods is not None and reach.method not in spec.methods:
        yield "methods"
    if outer.paths is not None and not any_contains(outer.paths, reach.path or "/**", "path", loose=loose):
        yield "paths"
    if outer.repositories is not None and not (
        reach.repository is not None
        and any_contains(outer.repositories, reach.repository, "repository", loose=loose)
        and _covers_ref(outer, reach.ref or FETCH)
    ):
        yield "git"
    if spec.when is not None and spec.when != inner.spec.when:
        yield "when"
    yield from changes.unclassified(spec, inner.spec)


class Coverage:
    """Rules indexed by host, sandbox, condition and path."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._trees: dict[str, SegmentTree[Rule]] = {}
        self._meetings: dict[str, SegmentTree[Rule]] = {}
        self._hosts = HostIndex[str]()
        for rule in rules:
            label = min(filter(None, _labels(rule)), default=None)
            for host in rule.spec.hosts:
                if host not in self._trees:
                    self._trees[host], self._meetings[host] = SegmentTree(), SegmentTree()
                    self._hosts.add([host], host)
                for user, place in product(rule.spec.users or (None,), _places(rule)):
                    self._trees[host].add((label, user, rule.spec.when, *place), rule)
                for place in _loose_places(rule):
                    self._meetings[host].add(place, rule)

    def covering(self, rule: Rule, reach: Reach) -> Iterator[Rule]:
        """The rules that match all of a reach."""
        places = [("path", *key_of(reach.path or "/**"))]
        if reach.repository is not None:
            places.append(("git", *key_of(reach.repository)))
        for host, label, place in product(self._hosts.containing(reach.host), _labels(rule) or [None], places):
            for other in self._trees[host].find((label, reach.user, rule.spec.when, *place)):
                if other is not rule and not any(gaps(other, rule, reach)):
                    yield other

    def meeting(self, rule: Rule, reach: Reach) -> Iterator[Rule]:
        """The rules that may match some of a reach."""
        places = [
            ("path", *beginning(reach.path or "/**", "path")),
            ("git", *beginning(reach.repository or "**", "repository")),
        ]
        for host in dict(self._hosts.meeting(reach.host)):
            for other in chain.from_iterable(map(self._meetings[host].meeting, places)):
                if other is not rule and _may_meet(other, rule, reach):
                    yield other


def _refs(rule: Rule) -> tuple[str, ...]:
    git = rule.spec.git
    if git is None:
        return ()
    if not (git.fetch or git.push):
        return FETCH, "refs/*"
    return (FETCH,) * git.fetch + (rule.refs.patterns if rule.refs else ())


def _covers_ref(rule: Rule, ref: str) -> bool:
    if ref == FETCH or rule.refs is None:
        return ("refs/*" if ref != FETCH else FETCH) in _refs(rule)
    return any_contains(rule.refs, ref, "ref", loose=rule.action != "allow")


def _labels(rule: Rule) -> list[str | None]:
    return [f"{name}={value}" for name, value in rule.spec.labels.items()]


def _places(rule: Rule) -> set[Key]:
    if rule.repositories is not None:
        return {("git", *key_of(pattern)) for pattern in rule.repositories.patterns}
    return {("path", *key_of(pattern)) for pattern in rule.spec.paths or ()} or {()}


def _loose_places(rule: Rule) -> set[Key]:
    """As `_places`, but only so far as a pattern has one spelling."""
    globs = rule.repositories or rule.paths
    return {("git" if rule.repositories else "path", *key) for key in (globs.beginnings() if globs else [()])}


def _may_meet(other: Rule, rule: Rule, reach: Reach) -> bool:
    spec, roles = other.spec, None if other.spec.role is None else (other.spec.role,)
    if reach.port is not None and other.ports is not None and not ports.shared((reach.port,), other.ports):
        return False
    for chosen, listed in ((reach.user, spec.users), (reach.method, spec.methods), (rule.spec.role, roles)):
        if chosen is not None and listed is not None and chosen not in listed:
            return False
    if any(rule.spec.labels.get(name, value) != value for name, value in spec.labels.items()):
        return False
    return reach.ref is None or spec.git is None or any(_refs_may_meet(reach.ref, ref) for ref in _refs(other))


def _refs_may_meet(*refs: str) -> bool:
    shorter, longer = sorted((ref.casefold().replace("$", "*").partition("*")[0] for ref in refs), key=len)
    return longer.startswith(shorter)


def contains(outer: str, inner: str, kind: Kind, *, loose: bool) -> bool:
    """Whether one pattern matches all that another does. A yes is certain; a no may only mean "not shown".

    `loose` is of the outer pattern. A label is taken as text that may have slashes in it.
    """
    if outer == inner:
        return True
    if kind == "ref":
        return _within(_marked(outer, kind, loose), _marked(inner, kind, loose))
    wanted = _marked(inner, kind, loose).split("/")
    reached = {0}
    for segment in _marked(outer, kind, loose).split("/"):
        if segment == "**":
            reached = set(range(min(reached), len(wanted) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(wanted) and _segment_contains(segment, wanted[at])}
        if not reached:
            return False
    return len(wanted) in reached


def any_contains(globs: Globs, inner: str, kind: Kind, *, loose: bool) -> bool:
    near = globs.patterns if kind == "ref" or len(globs.patterns) < 8 else _filed(globs).find(key_of(inner))
    return any(contains(outer, inner, kind, loose=loose) for outer in near)


def key_of(pattern: str) -> tuple[str | None, ...]:
    """A pattern's key in a SegmentTree: what all its matches start with, as it is spelt."""
    key: list[str | None] = []
    for segment in pattern.casefold().removesuffix("/").split("/"):
        if segment == "**" or "${" in segment:
            break
        key.append(None if "*" in segment else segment)
    return tuple(key)


@lru_cache(maxsize=256)
def _filed(globs: Globs) -> SegmentTree[str]:
    tree = SegmentTree[str]()
    for pattern in globs.patterns:
        tree.add(key_of(pattern), pattern)
    return tree


def _marked(pattern: str, kind: Kind, loose: bool) -> str:
    text = LABEL.sub(lambda label: f"\0{label[1].encode().hex()}\1", pattern)
    return text.casefold().removesuffix("/" if kind == "path" else "") if loose else text


def _segment_contains(outer: str, inner: str) -> bool:
    if outer == inner:
        return True
    # A star beside an escape could take a slash in another reading of the path.
    return inner != "**" and "\0" not in inner and "%" not in inner and _within(outer, inner)


def _within(outer: str, inner: str) -> bool:
    """Containment within one segment. The inner pattern's stars and labels match only a star, or the same label."""
    labels = {mark: chr(0xF0000 + number) for number, mark in enumerate(_MARKED_LABEL.findall(outer + inner))}
    outer, inner = (_MARKED_LABEL.sub(lambda mark: labels[mark[0]], text) for text in (outer, inner))
    return Globs([outer], "ref", loose=False).match(inner, {}) if "*" in outer else outer == inner
