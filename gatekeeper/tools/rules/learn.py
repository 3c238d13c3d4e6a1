"""`rules learn`: the narrowest rules that allow what a log shows. Each is simulated before it is offered."""

import re
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_address, ip_network
from itertools import count
from typing import NamedTuple

import msgspec
import yaml
from msgspec.structs import replace

from gatekeeper.core.text import clipped
from gatekeeper.daemon.proxy.dns import is_reverse
from gatekeeper.policy import addresses, marks, rule_values, schema
from gatekeeper.policy.addresses import AddressClass
from gatekeeper.policy.cel.conditions import ConditionError, checked
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.inspectors.kubernetes import advice_for
from gatekeeper.policy.inspectors.variable import cel_list
from gatekeeper.policy.mistakes.rules import mistakes
from gatekeeper.policy.model import DEFAULT_RULE, Decision
from gatekeeper.policy.name_caps import cap_exceeded
from gatekeeper.policy.names import INTERNAL_NAME, LOCALHOST, is_address, is_canonical, is_metadata_name
from gatekeeper.policy.patterns.globs import Globs
from gatekeeper.policy.readings import AmbiguousPath, readings
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.tools.rules.recorded import RecordedCrossing
from gatekeeper.tools.rules.rule_set import rule_key
from gatekeeper.tools.rules.simulator import Simulator

_ENCODED = re.compile(r"(?=[a-z]*[0-9])[a-z0-9]{24}|[a-z]{40}")  # longer than words, as hex and base32 are
_METHOD = re.compile(r"[A-Z][A-Z_-]*")
_MOST_LEFT_OUT = 200


class LearnedRules(NamedTuple):
    """The rules with their notes, and the crossings that got none with the reason for each."""

    rules: list[tuple[schema.Rule, list[str]]]
    left_out: list[tuple[RecordedCrossing, str]]


class _NoRule(Exception):
    """A crossing gets no rule. The message says why."""


def learn_rules(
    found: Iterable[RecordedCrossing],
    current: schema.Config | None,
    labels: Mapping[str, str],
    now: float,
    *,
    everything: bool,
) -> LearnedRules:
    """Rules for the recorded crossings.

    `current` is the configuration that the rules will be added to, and `labels` are put on each rule.
    """
    wanted = [seen for seen in found if everything or seen.is_refusal]
    base = current or schema.Config()
    simulator, names = Simulator(Policy(replace(base, mode="enforce"))), {seen.host for seen in wanted}
    drafts, left_out = [], []
    for seen in wanted:
        try:
            _vet(seen, base, names)
            if current is None or everything or _is_still_refused(seen, simulator, now):
                drafts.append((seen, _loadable(_draft(seen, base, labels))))
        except _NoRule as why_not:
            left_out.append((seen, str(why_not)))
    drafts = list(_most_specific(drafts))
    while True:
        rules = _merged(drafts, {rule.name for rule in base.rules})
        kept = () if everything else base.rules
        extended = Simulator(Policy(replace(base, mode="enforce", rules=(*kept, *(rule for rule, _ in rules)))))
        refused = {id(seen): reason for seen, _ in drafts if (reason := _refusal(seen, extended, now))}
        if not refused:
            return LearnedRules(rules, left_out)
        left_out += [(seen, f"a rule would not help: {refused[id(seen)]}") for seen, _ in drafts if id(seen) in refused]
        drafts = [draft for draft in drafts if id(draft[0]) not in refused]


def _vet(seen: RecordedCrossing, config: schema.Config, names: set[str]) -> None:
    host, metadata = seen.host, addresses.networks(config.upstream.metadata)
    if not is_canonical(host):
        raise _NoRule("it is not a host name")
    labels = host.split(".")
    stems = [".".join(labels[:length]) for length in range(2, len(labels))]
    aims = [ip_address(text) for text in (seen.address, host if is_address(host) else None) if text]
    if any(map(is_metadata_name, [host, *stems])) or any(
        addresses.classify(aim, metadata) is AddressClass.METADATA for aim in aims
    ):
        raise _NoRule("cloud metadata is never allowed")
    if seen.is_refusal and (seen.rule != DEFAULT_RULE or seen.severity == "critical"):
        raise _NoRule(f"it was not refused for want of a rule: {seen.reason}")
    if seen.kubernetes is not None:  # a rule for its path would have no credential, and cover every name in a list
        raise _NoRule(f"it is a call to a cluster. {advice_for(seen.kubernetes)}")
    if seen.marks:
        raise _NoRule(f"its sandbox was marked {marks.quoted(seen.marks)}, and a rule would open it to any sandbox")
    if is_address(host):
        address = ip_address(host)
        if address.is_loopback or address.is_link_local or address in ip_network(config.dns.pool):
            raise _NoRule("the address is local to the sandbox or its host")
    elif host == INTERNAL_NAME or labels[-1] == LOCALHOST:
        raise _NoRule("the name is local to the sandbox")
    elif cap_exceeded(".".join(labels[:-2]), config.dns) or _ENCODED.search(host):
        raise _NoRule("the name may carry data")
    elif seen.kind == "dns" and (seen.severity == "low" or is_reverse(host) or not names.isdisjoint(stems)):
        raise _NoRule("it looks like a search-list, service or reverse look-up")
    if seen.login is not None:
        raise _NoRule("a rule for PostgreSQL needs a credential, which only you can choose")
    if seen.kind != "dns" and seen.port == 53:
        raise _NoRule("port 53 is always answered by gatekeeper")
    if seen.is_cut or (seen.kind == "http" and not _METHOD.fullmatch(seen.method or "")):
        raise _NoRule("the record does not hold all of it")


def _is_still_refused(seen: RecordedCrossing, simulator: Simulator, now: float) -> bool:
    verdict = simulator.outcome(seen.probe(now)).verdict
    verdict = verdict.waived or verdict
    if verdict.reason.rpartition(": ")[2].startswith("denied by rule"):
        raise _NoRule(verdict.reason)
    return verdict.decision == "deny"


def _refusal(seen: RecordedCrossing, simulator: Simulator, now: float) -> str | None:
    probe = seen.probe(now)
    verdict, lane, host_rules = simulator.outcome(probe)
    if probe.request is None and lane == "terminated" and host_rules is not None and not host_rules.barred:
        return None  # its requests are judged one by one
    verdict = verdict.waived or verdict
    return verdict.reason if verdict.decision == "deny" else None


def _draft(seen: RecordedCrossing, config: schema.Config, labels: Mapping[str, str]) -> schema.Rule:
    action: Decision = "ask" if seen.decision == "ask" or seen.approval else "allow"
    port = 443 if seen.kind == "dns" or seen.port is None else seen.port
    rule = schema.Rule("", (seen.host,), (port,), action=action, labels=dict(labels), private=_private(seen, config))
    if seen.request is None:
        return rule if seen.probe(0).tls else replace(rule, protocol="tcp")
    path, method = seen.request.path, seen.request.method
    if seen.repository and (seen.refs or seen.service == git.FETCH):
        if any(c in name for name in (seen.repository, *seen.refs) for c in "*$"):
            raise _NoRule("the repository or ref would be read as a pattern")
        try:
            repos = (rule_values.repository_glob(seen.repository),)
            refs = tuple(sorted(map(rule_values.ref_glob, seen.refs)))
        except ValueError:
            raise _NoRule("the repository or ref cannot be written in a rule") from None
        return replace(rule, git=schema.Git(repos, fetch=not refs, push=refs or None))
    try:
        spellings = readings(path)
    except AmbiguousPath as error:
        raise _NoRule(str(error)) from None
    rule = replace(rule, methods=(method,), websocket=seen.websocket, allow_body=seen.has_unusual_body)
    about_body = " || ".join(test for each in seen.rebuilt for test in each.conditions) or None
    if _is_literal(path, spellings):
        return replace(rule, paths=(path,), when=_checked(about_body))
    if about_body:
        raise _NoRule("its path would be read as a pattern")
    return replace(rule, when=_checked(f"request.path in {cel_list(spellings)}"))


def _loadable(rule: schema.Rule) -> schema.Rule:
    for mistake in mistakes(Rule(rule), only_opening=True):
        raise _NoRule(f"its rule would not load: {mistake.cause}")
    return rule


def _private(seen: RecordedCrossing, config: schema.Config) -> tuple[str, ...]:
    text = seen.host if is_address(seen.host) else seen.address
    if text is None or addresses.classify(address := addresses.plain(ip_address(text))) is AddressClass.PUBLIC:
        return ()
    return () if addresses.within(address, addresses.networks(config.upstream.private)) else (str(address),)


def _is_literal(path: str, spellings: list[str]) -> bool:
    """Whether, as a pattern, it matches itself and nothing else."""
    try:
        if any("*" in each or "${" in each for each in spellings) or rule_values.path_glob(path) != path:
            return False
    except ValueError:
        return False
    pattern = Globs([path], "path", loose=False)
    return all(pattern.match(each, {}) for each in spellings)


def _checked(source: str | None) -> str | None:
    try:
        return source and checked(source)
    except ConditionError:
        raise _NoRule("it is too long for a rule") from None


def _most_specific(
    drafts: list[tuple[RecordedCrossing, schema.Rule]],
) -> Iterator[tuple[RecordedCrossing, schema.Rule]]:
    """The drafts less those for a look-up or connection that a later connection or request describes better."""
    connected = {seen.host for seen, _ in drafts if seen.kind != "dns"}
    requested = {(seen.host, seen.port) for seen, _ in drafts if seen.request}
    spoken = requested | {(seen.host, seen.port) for seen, rule in drafts if rule.protocol == "http"}
    pushed = {(seen.host, seen.port, seen.repository) for seen, _ in drafts if seen.refs}
    for seen, rule in drafts:
        place = (seen.host, seen.port)
        if seen.kind == "dns":
            is_vague = seen.host in connected
        elif rule.protocol == "tcp":
            is_vague = place in spoken  # and the two could not be loaded together
        elif seen.request is None:
            is_vague = seen.decision == "deny" and place in requested
        else:
            is_vague = seen.service == git.PUSH and not seen.refs and (*place, seen.repository) in pushed
        if not is_vague:
            yield seen, rule


def _merged(drafts: list[tuple[RecordedCrossing, schema.Rule]], taken: set[str]) -> list[tuple[schema.Rule, list[str]]]:
    """The drafts as named rules. Two become one only if they differ in one list, so nothing new is allowed."""
    rules = [(rule, set(_notes(seen, rule))) for seen, rule in drafts]
    for key in ("paths", "methods", "private", "ports"):
        groups: dict[tuple[bytes, bool], tuple[schema.Rule, set[object], set[str]]] = {}
        for rule, notes in rules:
            listed = getattr(rule, key)
            group = groups.setdefault((rule_key(replace(rule, **{key: ()})), listed is None), (rule, set(), set()))
            group[1].update(listed or ())
            group[2].update(notes)
        rules = [
            (replace(rule, **{key: tuple(sorted(values, key=str))}) if values else rule, notes)
            for rule, values, notes in groups.values()
        ]
    named, numbers = [], dict[str, Iterator[int]]()
    for rule, notes in sorted(rules, key=lambda pair: (pair[0].hosts, rule_key(pair[0]))):
        stem = f"learned/{rule.hosts[0][-100:]}"
        options = (stem if n == 1 else f"{stem}/{n}" for n in numbers.setdefault(stem, count(1)))
        named.append((replace(rule, name=next(name for name in options if name not in taken)), sorted(notes)))
    return named


def _notes(seen: RecordedCrossing, rule: schema.Rule) -> Iterator[str]:
    if seen.kind == "dns":
        yield "Only its look-up was seen, so the port is a guess."
    if seen.request is None and rule.protocol == "http":
        yield "No request was seen, so any is allowed. To learn them, run once with this rule and use --all."
    if seen.kind == "tls" and not seen.is_refusal:
        yield "It was a tunnel, and this rule opens its TLS. If that fails, add `tls: passthrough`."
    if rule.allow_body:
        yield "This lets a GET or HEAD carry a body."
    if seen.credential:
        yield f"It was sent with a credential. To keep that, add `credential: {seen.credential}`."
    if rule.private:
        yield "This opens a private address."
    if rule.git is None and (seen.path or "").endswith(f"/{git.PUSH}"):
        yield "The refs were not recorded, so this allows a push to any branch. Prefer `git.push`."


def as_yaml(learned: LearnedRules) -> str:
    """The rules as a file that can be loaded or included. It is all printable ASCII."""
    lines = ["# Learned from what sandboxes tried, which may not be what they should do. Read each rule.", "version: 1"]
    lines.append("rules:" if learned.rules else "rules: []")
    for rule, notes in learned.rules:
        lines += [f"  # {_comment(note)}" for note in notes]
        fields = {key: value for key, value in msgspec.json.decode(msgspec.json.encode(rule)).items() if value}
        text = yaml.safe_dump([fields], sort_keys=False, default_flow_style=None, width=110)
        lines += [f"  {line}" for line in text.splitlines()]
    left_out = list(dict.fromkeys(f"#   {_comment(str(seen))}: {_comment(why)}" for seen, why in learned.left_out))
    if left_out:
        lines += ["", "# No rule for:", *left_out[:_MOST_LEFT_OUT]]
    if len(left_out) > _MOST_LEFT_OUT:
        lines.append(f"#   and {len(left_out) - _MOST_LEFT_OUT} more")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return clipped(text, 300).encode("unicode_escape").decode()
