"""`rules check`: what is valid in a configuration, but probably not meant."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from publicsuffixlist import PSLFILE, PublicSuffixList

from gatekeeper.config.problems import KeyPath
from gatekeeper.policy import addresses, logins, mark_uses, ports, schema
from gatekeeper.policy.addresses import AddressClass
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.mistakes.possibility import Possibilities
from gatekeeper.policy.mistakes.rules import mistakes
from gatekeeper.policy.names import is_metadata_name
from gatekeeper.policy.patterns import wildcards
from gatekeeper.policy.patterns.hosts import pattern_network
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.coverage import Coverage, outline, reaches
from gatekeeper.tools.rules.slowness import crowded_hosts, searches_in_a_loop

Code = Literal[
    "shadowed",
    "expired",
    "never-true",
    "unreachable",
    "credential",
    "no-effect",
    "public-suffix",
    "unlimited-upload",
    "observe",
    "unset-mark",
    "slow",
]

_READING = ("GET", "HEAD", "OPTIONS")
_WRITING = ("POST", "PUT", "PATCH", "DELETE")

type _Found = Iterator[tuple[Code, str, str]]


class ConfigWarning(NamedTuple):
    """One warning, with the key that it is about."""

    code: Code
    key: KeyPath
    cause: str


def config_warnings(policy: Policy, now: float) -> Iterator[ConfigWarning]:
    config, review = policy.config, _RuleChecker(policy, now)
    if policy.observes:
        yield ConfigWarning("observe", ("mode",), "what the rules would refuse is let through, and only recorded")
    for index, rule in enumerate(policy.rules):
        for code, key, cause in review.of(rule):
            yield ConfigWarning(code, ("rules", index, key), cause)
    yield from _unset_marks(policy)
    yield from _unmarked_tunnels(policy)
    yield from _slow(policy, now)
    used = {rule.credential for rule in config.rules}
    for name, credential in config.credentials.items():
        if name not in used:
            yield ConfigWarning(
                "no-effect", ("credentials", name), "no rule names this credential, so it is never sent"
            )
        for host in credential.hosts:
            if suffix := open_suffix(host):
                cause = f"anyone can have a name under {suffix}, so {host} could take the credential to a stranger"
                yield ConfigWarning("public-suffix", ("credentials", name, "hosts"), cause)


def _unset_marks(policy: Policy) -> Iterator[ConfigWarning]:
    """A condition on a mark that nothing sets. In a deny or an ask, such a misspelling stops nothing."""
    known = mark_uses.set_by(policy.config)
    for index, rule in enumerate(policy.rules):
        for mark in dict.fromkeys(test.mark for test in mark_uses.tests_in(rule)):
            if mark is not None and mark not in known:
                cure = mark_uses.suggestion(mark, known) or "only `--mark` can give it"
                yield ConfigWarning("unset-mark", ("rules", index, "when"), f"no rule sets the mark '{mark}'; {cure}")


def _slow(policy: Policy, now: float) -> Iterator[ConfigWarning]:
    live = {rule: index for index, rule in enumerate(policy.rules) if now < rule.lapses}
    for host, first, count in crowded_hosts(list(live)):
        cure = 'give each `paths`, or a `when` with request.path.startsWith("/a/"), or join them into one'
        cause = f"a request to {host} may have to try {count:,} rules in turn; {cure}"
        yield ConfigWarning("slow", ("rules", live[first], "hosts"), cause)
    for rule in filter(searches_in_a_loop, live):
        cause = "it searches the request once for each item of a list, so a large request can take seconds"
        yield ConfigWarning("slow", ("rules", live[rule], "when"), cause)


def _unmarked_tunnels(policy: Policy) -> Iterator[ConfigWarning]:
    """Raw TCP that stays open beside a rule which seems to close every host by a mark."""
    closing = (rule for rule in policy.stopping_everywhere if mark_uses.tests_in(rule) and not rule.can_judge_raw_tcp)
    if (rule := next((each for each in closing if each.spec.ports is None), None)) is None:
        return
    for index, raw in enumerate(policy.rules):
        is_open = raw.raw or (raw.is_postgres and not rule.can_judge_login)
        if is_open and raw.action == "allow" and not mark_uses.tests_in(raw):
            what = "raw TCP" if raw.raw else "database"
            cause = f"rule '{rule.name}' reads the request, so it leaves this {what} open to a marked sandbox"
            yield ConfigWarning("no-effect", ("rules", index, "protocol"), f"{cause}; test `sandbox.marks` here too")


class _RuleChecker:
    """Finds the warnings for each rule, in the light of the others."""

    def __init__(self, policy: Policy, now: float) -> None:
        self._policy, self._now = policy, now
        live = [rule for rule in policy.rules if now < rule.lapses]
        self._denies = Coverage(rule for rule in live if rule.action == "deny" and not rule.observed)
        self._asks = Coverage(rule for rule in live if rule.action == "ask")
        self._bounds = Coverage(rule for rule in live if _bounds_bytes(rule))
        self._terminating = Coverage(outline(rule) for rule in live if rule.terminates)
        self._databases = Coverage(rule for rule in live if rule.is_postgres)
        keyed = [rule for rule in live if rule.spec.credential]
        self._keyed = Coverage(keyed if len({rule.spec.credential for rule in keyed}) > 1 else ())

    def of(self, rule: Rule) -> _Found:
        if rule.lapses <= self._now:
            yield "expired", "expires", f"rule '{rule.name}' expired at {rule.spec.expires}, and is as if absent"
            return
        if found := mistakes(rule):
            yield from (("never-true", each.key, each.cause) for each in found)
            return
        if dead := next(self._shadowed(rule), None):
            yield dead
            return
        if rule.spec.websocket and rule.spec.methods and "GET" not in rule.spec.methods:
            yield "no-effect", "websocket", "a WebSocket starts with a GET, which `methods` leaves out"
            return
        yield from _observing(rule)
        if rule.action == "deny":
            if rule.looks_at_request and not rule.spec.cluster and any(map(pattern_network, rule.spec.hosts)):
                cause = "behind a name, a deny on an address refuses every request, whatever it says about requests"
                yield "no-effect", "hosts", cause
            if rule.reads_login and not any(any(self._databases.meeting(rule, reach)) for reach in reaches(rule)):
                yield (
                    "no-effect",
                    "when",
                    "no rule with `protocol: postgres` opens its hosts, so no login is read there",
                )
            return
        yield from self._hosts(rule)
        if rule.passes_through and (over := _all_covered(outline(rule), self._terminating)):
            yield "no-effect", "tls", f"TLS is still opened, since {over} needs to see the requests"
        if rule.spec.credential is not None:
            yield from self._credential(rule, rule.spec.credential)
        if rule.action == "allow" and (how := _upload(rule)) and not _all_covered(rule, self._bounds):
            cure = "bound it with `budget: {bytes: 10M/h}`"
            if not (rule.raw or rule.looks_at_request):
                cure += ", or allow only `methods: [GET, HEAD]`"
            yield "unlimited-upload", "name", f"rule '{rule.name}' lets any amount of data out {how}; {cure}"

    def _shadowed(self, rule: Rule) -> _Found:
        if rule.action == "deny":
            return
        stronger = [self._denies]
        # Beside an ask, an allow can still count a budget or admit a WebSocket.
        if rule.action == "allow" and not (rule.spec.budget or rule.spec.websocket):
            stronger.append(self._asks)
        if over := _all_covered(rule, *stronger):
            yield "shadowed", "name", f"rule '{rule.name}' never decides: all that it matches falls under {over}"
        elif rule.spec.credential and not rule.refs:

            def clashes(other: Rule) -> bool:
                return other.action == rule.action and other.spec.credential != rule.spec.credential

            if over := _all_covered(rule, self._keyed, only=clashes):
                yield "credential", "credential", f"all that it matches is denied: {over} names another credential"

    def _hosts(self, rule: Rule) -> _Found:
        spec = rule.spec
        for host in spec.hosts:
            network = pattern_network(host)
            if host == "*" or (network and network.prefixlen == 0):
                yield "public-suffix", "hosts", f"{host} covers servers that anyone can set up; list the hosts"
            elif suffix := open_suffix(host):
                yield "public-suffix", "hosts", f"{host} covers names under {suffix}, which anyone can have; list them"
            ends = [network[0], network[-1]] if network else []
            kinds = {addresses.classify(end, self._policy.metadata) for end in ends}
            if is_metadata_name(host) or (kinds == {AddressClass.METADATA} and ends[0] == ends[1]):
                yield "unreachable", "hosts", f"{host} serves cloud metadata, which no rule can allow"
            elif network and network.prefixlen and kinds == {AddressClass.SPECIAL} and spec.connect_to is None:
                opened = (*self._policy.private, *addresses.networks(spec.private))
                if not any(other[0] in network or network[0] in other for other in opened):
                    yield "unreachable", "hosts", f"{host} is private or special; list it under `private` too"

    def _credential(self, rule: Rule, name: str) -> _Found:
        credential, spec = self._policy.config.credentials[name], rule.spec
        start = f"credential '{name}' is"
        for host in spec.hosts:
            if name not in self._policy.credential_index.containing(host):
                yield "credential", "credential", f"{start} not bound to {'all of ' * ('*' in host)}{host}"
        usual = () if ports.shared((80, 443), credential.ports) else (443,)
        needed = spec.ports or (logins.PORTS if rule.is_postgres else usual)
        for port in ports.outside(needed, credential.ports):
            yield "credential", "credential", f"{start} not bound to port {port}"
        if spec.users and credential.users and set(spec.users).isdisjoint(credential.users):
            yield "credential", "credential", f"{start} for none of this rule's `users`"
        for label, value in spec.labels.items():
            if credential.labels.get(label, value) != value:
                yield "credential", "credential", f"{start} only for sandboxes with {label}={credential.labels[label]}"


def _all_covered(rule: Rule, *coverages: Coverage, only: Callable[[Rule], bool] = lambda _: True) -> str | None:
    """The rules that between them match all that this one does, for as long as it lasts."""
    over: dict[str, None] = {}
    for reach in reaches(rule, *coverages):
        others = (other for coverage in coverages for other in coverage.covering(rule, reach))
        if (other := next((each for each in others if each.lapses >= rule.lapses and only(each)), None)) is None:
            return None
        over[f"{other.action} rule '{other.name}'"] = None
    return " and ".join(list(over)[:4]) + " and others" * (len(over) > 4)


def _observing(rule: Rule) -> _Found:
    if rule.spec.mode != "observe":
        return
    if rule.action == "ask":
        yield "no-effect", "mode", "observing never skips an approval, so this rule still asks"
    elif rule.spec.protocol == "postgres":
        yield "no-effect", "mode", "observing lifts no refusal of a login, since that would get no credential"
    elif rule.action == "deny" and all(map(pattern_network, rule.spec.hosts)):
        yield "no-effect", "mode", "observing never lifts a deny on an address"
    else:
        what = "what it matches" if rule.action == "deny" else "whatever no rule matches on its hosts"
        yield "observe", "mode", f"rule '{rule.name}' only records {what}, and refuses nothing"


def _bounds_bytes(rule: Rule) -> bool:
    return (rule.spec.budget or schema.Budget()).bytes is not None


def _upload(rule: Rule) -> str | None:
    """How an allow without a budget lets bulk data out, if it does."""
    spec = rule.spec
    if _bounds_bytes(rule) or rule.is_postgres:  # there the role says what can be written
        return None
    if spec.git is not None:
        return "in a push" if spec.git.push else None
    if rule.raw or spec.websocket:
        return "over raw TCP" if rule.raw else "over a WebSocket"
    writing = [method for method in spec.methods or _WRITING if method not in _READING]
    if not (writing and Possibilities(rule).can_hold(writing)):
        return None
    return f"with {', '.join(writing)}" if spec.methods else "in request bodies"


def open_suffix(pattern: str) -> str | None:
    """A public suffix that a wildcard covers the names under."""
    if pattern == "*" or "*" not in pattern:
        return None
    name = wildcards.domain(pattern)
    listed, beneath = _suffixes()
    return name if listed.is_public(name) else beneath.get(name)


@cache
def _suffixes() -> tuple[PublicSuffixList, dict[str, str]]:
    lines = Path(PSLFILE).read_text(encoding="utf-8").splitlines()
    beneath: dict[str, str] = {}
    for suffix in (line.strip().removeprefix("*.") for line in lines if line and not line.startswith(("//", "!"))):
        labels = suffix.split(".")
        for start in range(len(labels)):
            beneath.setdefault(".".join(labels[start:]), suffix)
    return PublicSuffixList(lines), beneath
