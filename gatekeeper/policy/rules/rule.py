"""A configured rule, ready to be matched."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import cast

from msgspec.structs import replace

from gatekeeper.policy import logins, marks, ports, schema
from gatekeeper.policy.cel.conditions import Absent, Condition, ConditionError, compiled
from gatekeeper.policy.cel.spelling import FOLDED_VARIABLES, Folding, words_of
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.inspectors.git import PUSH_VARIABLES, REF
from gatekeeper.policy.inspectors.model.inspector import OPENS_MODEL_WEBSOCKET
from gatekeeper.policy.inspectors.registry import INSPECTED, INSPECTOR_OF
from gatekeeper.policy.inspectors.variable import Words
from gatekeeper.policy.model import Decision, Identity, Pod
from gatekeeper.policy.patterns.globs import Globs

WEB_PORTS = (80, 443)


def in_scope(scoped: schema.Rule | schema.Credential | schema.Channel, sandbox: Identity) -> bool:
    if scoped.users is not None and sandbox.user not in scoped.users:
        # Whoever a deny or an ask names stays under it when they launch through sudo.
        stops = isinstance(scoped, schema.Rule) and scoped.action != "allow"
        if not (stops and sandbox.sudo_user in scoped.users):
            return False
    return all(sandbox.labels.get(key) == value for key, value in scoped.labels.items())


def sandbox_facts(sandbox: Identity) -> dict[str, object]:
    pod = sandbox.pod or Pod("", "", "")
    return {
        "sandbox.id": sandbox.id,
        "sandbox.user": sandbox.user,
        "sandbox.principal": sandbox.principal,
        "sandbox.labels": sandbox.labels,
        "sandbox.marks": list(sandbox.marks),
        "sandbox.pod.namespace": pod.namespace,
        "sandbox.pod.name": pod.name,
        "sandbox.pod.service_account": pod.service_account,
    }


def rules_for_port(rules: Iterable["Rule"], sandbox: Identity, host: str, port: int) -> list["Rule"]:
    """Those of one host's rules that apply on a port. An ask without `ports` applies wherever another opens one."""
    rules = list(dict.fromkeys(rules))
    covering = [rule for rule in rules if rule.covers_port(port)]
    opening = [rule for rule in covering if rule.action != "deny"]
    following = [rule for rule in rules if opening and rule.follows_ports and not rule.covers_port(port)]
    if all(rule.raw for rule in opening):
        following = list(_on_raw_tcp(following, sandbox, host))
    return covering + following


def rules_for_address(
    own: list["Rule"], everywhere: Iterable["Rule"], sandbox: Identity, host: str, port: int
) -> list["Rule"]:
    """An address's own rules for a port and, if they open it, the denies and asks for the host "*"."""
    opening = [rule for rule in own if rule.action != "deny"]
    added = [rule for rule in everywhere if opening and (rule.follows_ports or rule.covers_port(port))]
    if all(rule.raw for rule in opening):
        added = list(_on_raw_tcp(added, sandbox, host))
    return own + added


def rules_for_protocol(rules: list["Rule"], port: int) -> list["Rule"]:
    """Those of a port's rules that fit what is spoken there. A rule that opens it for PostgreSQL makes it that."""
    if not any(rule.is_postgres and rule.covers_port(port) for rule in rules):
        return [rule for rule in rules if not (rule.is_postgres or rule.reads_login)]
    stopping = (rule for rule in rules if not rule.is_postgres and rule.action != "allow" and rule.can_judge_login)
    return [*(rule for rule in rules if rule.is_postgres), *(rule.for_postgres for rule in stopping)]


def _on_raw_tcp(rules: Iterable["Rule"], sandbox: Identity, host: str) -> Iterator["Rule"]:
    """Denies and asks as they apply to raw TCP. It has no request, so a condition on the host is settled here."""
    for rule in rules:
        if not rule.can_judge_raw_tcp:
            continue
        if rule.looks_at_request:
            with suppress(ConditionError):  # one whose condition fails applies
                if not rule.holds({**sandbox_facts(sandbox), "request.host": host}):
                    continue
            rule = rule.without_condition
        yield rule.for_raw_tcp if rule.action == "ask" else rule


class Rule:
    """A rule with its patterns and condition compiled on first use.

    `mode` is the policy's. A rule with a `parent` is that ask rule's `handshake`.
    """

    def __init__(self, spec: schema.Rule, mode: schema.Mode = "enforce", parent: "Rule | None" = None) -> None:
        self.spec = spec
        self.name = spec.name
        self.action = spec.action
        self.parent = parent
        self.raw = spec.protocol == "tcp" and spec.action != "deny"
        self.is_postgres = spec.protocol == "postgres" and spec.action != "deny"
        self.mode = spec.mode or mode
        self.observed = self.mode == "observe"
        self.lapses = datetime.fromisoformat(spec.expires).timestamp() if spec.expires else math.inf
        # None is every port: a deny must not be escaped by moving to another.
        self.ports = spec.ports or (None if spec.action == "deny" else logins.PORTS if self.is_postgres else WEB_PORTS)
        if spec.ports and spec.action != "deny":  # port 53 is the resolver's, also where a range spans it
            self.ports = ports.outside(spec.ports, (53,))
        self.follows_ports = spec.ports is None and (parent or self).action == "ask"

    @cached_property
    def for_raw_tcp(self) -> "Rule":
        """This ask as it applies on a port that other rules open for raw TCP."""
        return Rule(replace(self.spec, protocol="tcp", credential=None, tls=None), self.mode)

    @cached_property
    def for_postgres(self) -> "Rule":
        """This deny or ask as it applies on a port that other rules open for PostgreSQL."""
        if self.spec.credential is None and not self.raw:
            return self
        return Rule(replace(self.spec, protocol="http", credential=None), self.mode)

    @cached_property
    def as_deny(self) -> "Rule":
        """A deny with this rule's tests, which reads them more widely than an allow does."""
        return Rule(replace(self.spec, action="deny", mode="enforce"))

    @cached_property
    def without_condition(self) -> "Rule":
        return Rule(replace(self.spec, when=None), self.mode, self.parent)

    @property
    def may_read_marks(self) -> bool:
        """Whether its condition may read `sandbox.marks`. That is told without compiling it."""
        return "marks" in (self.spec.when or "")

    def handshake(self) -> "Rule | None":
        """An allow for what git sends ahead of a push that this rule asks about. Those requests change nothing."""
        if self.action != "ask" or self.spec.git is None or self.spec.git.push is None:
            return None
        pushes = replace(self.spec.git, fetch=False)
        return Rule(
            replace(self.spec, name=f"{self.name} (discovery)", action="allow", git=pushes, mode="enforce"), parent=self
        )

    @cached_property
    def condition(self) -> Condition | None:
        # Compiled on first use. Loading the configuration has already checked it.
        return None if self.spec.when is None else compiled(self.spec.when)

    @cached_property
    def paths(self) -> Globs | None:
        return Globs(self.spec.paths, "path", loose=self.action != "allow") if self.spec.paths else None

    @cached_property
    def repositories(self) -> Globs | None:
        if self.spec.git is None:
            return None
        loose = (self.parent or self).action != "allow"
        patterns = [_whole_repositories(name, (self.parent or self).action) for name in self.spec.git.repos]
        return Globs(patterns, "repository", loose=loose)

    @cached_property
    def refs(self) -> Globs | None:
        if self.spec.git is None or self.spec.git.push is None:
            return None
        full = [ref for name in self.spec.git.push for ref in _whole_refs(name, self.action)]
        return Globs(full, "ref", loose=self.action != "allow")

    @cached_property
    def options(self) -> Globs:
        return Globs(self.spec.git.options if self.spec.git else (), "ref", loose=False)

    def covers_pull_request(self, repository: str, branch: str, labels: Mapping[str, str]) -> bool:
        """Whether its `pull_requests` lists one from this branch. Raises BadLabel."""
        if (spec := self.spec.pull_requests) is None:
            return False
        refs = Globs([ref for name in spec.branches for ref in _whole_refs(name, "allow")], "ref", loose=False)
        is_listed = Globs(spec.repos, "repository", loose=False).match(repository, labels)
        return is_listed and refs.match(f"refs/heads/{branch}", labels)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The CEL variables that the rule's outcome depends on."""
        variables = set(self.condition.reads if self.condition else ())
        if self.spec.git is not None:
            variables.add("git.repository")
        if self.spec.pull_requests is not None:  # the broker reads the body
            variables.add("request.json")
        if self.spec.packages is not None and self.spec.packages.restricts:
            variables.add("package.name")
        # An inspector reads the head once for each reading of the method and path.
        is_routed = any(name.startswith("git.") for name in variables) or bool(_inspected(variables, "head"))
        if self.spec.methods or is_routed:
            variables.add("request.method")
        if self.spec.paths or is_routed:
            variables.add("request.path")
        return frozenset(variables)

    @cached_property
    def is_for_git(self) -> bool:
        return any(name.startswith("git.") for name in self.reads)

    @cached_property
    def head_parts(self) -> frozenset[str]:
        """The inspectors that it needs for the head."""
        names = {INSPECTOR_OF[name] for name in _inspected(self.reads, "head")}
        return frozenset(names | {"push"} if self.is_for_git else names)

    @cached_property
    def body_reads(self) -> frozenset[str]:
        """The variables that it needs from the body."""
        return _inspected(self.reads, "body") | ({"git.updates"} if self.refs else set())

    @cached_property
    def body_parts(self) -> frozenset[str]:
        """The inspectors that it needs for the body."""
        return frozenset(INSPECTOR_OF[name] for name in self.body_reads)

    @cached_property
    def reads_whole_body(self) -> bool:
        """Whether it reads a body other than the commands of a push."""
        return bool(self.body_reads - PUSH_VARIABLES)

    def waits_for_body(self, target: git.Target | None) -> bool:
        return self.reads_whole_body or bool(self.body_reads and target and target.may_update)

    @cached_property
    def words(self) -> Words:
        return words_of(self.condition.tree) if self.condition and self.reads_whole_body else Words()

    @cached_property
    def looks_at_request(self) -> bool:
        return any(name != "now" and not name.startswith("sandbox.") for name in self.reads)

    @cached_property
    def can_judge_raw_tcp(self) -> bool:
        """Whether it needs no request. A deny or an ask that reads marks may also read the host."""
        others = {name for name in self.reads if not name.startswith("sandbox.")}
        is_by_marks = self.action != "allow" and marks.VARIABLE in self.reads and others == {"request.host"}
        return (is_by_marks or not self.looks_at_request) and not self.is_postgres

    @cached_property
    def reads_login(self) -> bool:
        return "postgres" in (self.spec.when or "") and not self.reads.isdisjoint(logins.VARIABLES)

    @cached_property
    def can_judge_login(self) -> bool:
        """Whether it reads only what a connection to PostgreSQL has."""
        known = ("postgres.", "sandbox.", "now", "request.host", "request.port")
        return all(name.startswith(known) for name in self.reads)

    @cached_property
    def expects_body(self) -> bool:
        """Whether it says that a GET or a HEAD may have a body, or reads that body."""
        return self.spec.allow_body or self.reads_whole_body

    @cached_property
    def refuses_body(self) -> bool:
        """Whether it reads the method, and so relies on a GET or a HEAD having no body."""
        is_stated = self.spec.methods is not None or bool(self.condition and "request.method" in self.condition.reads)
        is_implied = self.is_for_git and self.action == "allow"
        return (is_stated or is_implied) and not self.expects_body

    @property
    def passes_through(self) -> bool:
        return self.action == "allow" and self.spec.tls == "passthrough"

    @property
    def counts_models(self) -> bool:
        return self.spec.budget is not None and bool(self.spec.budget.tokens or self.spec.budget.usd)

    @cached_property
    def terminates(self) -> bool:
        """Whether it must see each request, which rules out a tunnel."""
        spec = self.spec
        counts = self.counts_models or bool(spec.budget and spec.budget.requests)
        per_request = not self.raw and (spec.action == "ask" or counts)
        return self.looks_at_request or per_request or spec.credential is not None or spec.tls == "terminate"

    @property
    def unconditional(self) -> bool:
        spec = self.spec
        is_open = spec.when is None and spec.role is None
        return is_open and spec.methods is None and spec.paths is None and spec.git is None

    @property
    def why(self) -> str:
        """The rule's description, or else its tests in words, for an approver."""
        spec = self.spec
        tests = [
            " or ".join(spec.methods or ()),
            " or ".join(spec.paths or ()),
            f"a push to {' or '.join(spec.git.push)}" if spec.git and spec.git.push else "git" if spec.git else "",
            f"logins as {spec.role}" if spec.role else "",
            f"{'those' if spec.role else 'requests'} where {spec.when}" if spec.when else "",
        ]
        return spec.description or f"it asks about {', '.join(filter(None, tests)) or 'this host'}"

    def covers_port(self, port: int) -> bool:
        return self.ports is None or ports.covers(self.ports, port)

    def mismatch(self, method: str, path: str, target: git.Target | None, labels: Mapping[str, str]) -> str | None:
        """The key that keeps it from applying to a request, if any does. Raises BadLabel."""
        if self.spec.methods is not None and method not in self.spec.methods:
            return "methods"
        if self.paths is not None and not self.paths.match(path, labels):
            return "paths"
        if self.spec.pull_requests is not None and self.spec.credential is None:
            return "pull_requests"  # the request would not reach the broker, which checks that key
        if not self.is_for_git:
            return None
        if (key := self.service_mismatch(target)) or target is None or self.repositories is None:
            return key
        return None if self.repositories.match(target.repository, labels) else "git.repos"

    def service_mismatch(self, target: git.Target | None) -> str | None:
        """The key that keeps a rule for git from applying to this kind of request, if any does."""
        if (spec := self.spec.git) is None:
            return None if target and (target.may_update or "push" not in self.body_parts) else "when"
        if target is None:
            return "git"
        if target.service == git.FETCH and (self.reads & PUSH_VARIABLES or (spec.push and not spec.fetch)):
            return "git.fetch"
        return "git.push" if target.service == git.PUSH and spec.fetch and not spec.push else None

    def covers_ref(self, facts: Mapping[str, object], labels: Mapping[str, str]) -> bool:
        """Whether it applies to one ref of a push, or to a request that comes ahead of one. Raises BadLabel."""
        if facts.get("git.service") != git.PUSH or "push" not in self.body_parts:
            return True
        if REF not in facts:
            return self.refs is not None and self.action == "allow"
        if self.refs is None or self.spec.git is None:
            return True
        return self.parent is None and self.refs.match(cast(str, facts[REF]), labels)

    def covers_options(self, facts: Mapping[str, object], labels: Mapping[str, str]) -> bool:
        """Whether an allow lists all of a push's options. One can tell a forge to merge, or to skip its checks."""
        if self.action != "allow" or self.refs is None:
            return True
        return all(self.options.match(option, labels) for option in cast(list[str], facts.get("git.options", ())))

    def holds(self, facts: Mapping[str, object]) -> bool:
        """Whether its `when` is true. Raises ConditionError."""
        if self.condition is None:
            return True
        try:
            held = self.condition.holds(facts)
            if held == (self.action == "allow") and (respelt := self.respelt(facts)):
                return self.condition.holds(respelt)
            return held
        except Absent:
            if OPENS_MODEL_WEBSOCKET in facts and self.body_parts == {"model"}:
                return self.action == "allow"  # it turns on the messages, which will be judged when they come
            if self.refs is not None and facts.get("git.service") == git.PUSH and REF not in facts:
                return True  # it turns on the updates, which will be judged when they come
            raise

    def respelt(self, facts: Mapping[str, object]) -> Mapping[str, object] | None:
        """The facts once more, if the request differs only in case from text by which `when` stops requests."""
        return None if self._folding is None else self._folding.respelt(facts)

    @cached_property
    def _folding(self) -> Folding | None:
        if self.condition is None or self.condition.reads.isdisjoint(FOLDED_VARIABLES):
            return None
        return Folding(self.condition.tree, stops=self.action != "allow")

    def stops_address(self, sandbox: Identity, now: float, *, was_matched: bool) -> bool:
        """Whether this deny on an address forbids dialling it.

        `was_matched` says that the sandbox asked for the address itself, so the rule had its part in the verdict.
        Behind a name the address is known only after the verdict, so a rule that reads the request stops them all.
        """
        if self.looks_at_request:
            return self.observed or not was_matched
        try:
            return self.holds({**sandbox_facts(sandbox), "now": datetime.fromtimestamp(now, UTC)})
        except ConditionError:
            return True

    @property
    def permits_upgrade(self) -> bool:
        return self.spec.websocket or not self.looks_at_request


def _inspected(names: Iterable[str], source: str) -> frozenset[str]:
    return frozenset(name for name in names if name in INSPECTED and INSPECTED[name].source == source)


def _whole_repositories(name: str, action: Decision) -> str:
    """The pattern that one item of `git.repos` stands for. In a deny, a lone word is an owner, a group or a name."""
    if action != "allow" and name in ("*", "**"):
        return "**"
    return f"**/{name}/**" if action == "deny" and "/" not in name and "${" not in name else name


def _whole_refs(name: str, action: Decision) -> list[str]:
    """The patterns that one item of `git.push` stands for."""
    if name.startswith("refs/"):
        return [name]
    if action != "allow" and not name.strip("*"):
        return ["refs/*"]
    return [f"refs/{kind}/{name}" for kind in (("heads", "tags") if action == "deny" else ("heads",))]
