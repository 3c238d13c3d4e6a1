"""A configured rule, ready to be matched."""

import math
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import cast

from msgspec.structs import replace

from gatekeeper.config import schema
from gatekeeper.policy.conditions import Absent, Condition, compiled
from gatekeeper.policy.content import REF
from gatekeeper.policy.globs import Globs
from gatekeeper.policy.model import Identity
from gatekeeper.policy.protocols import git
from gatekeeper.policy.spellings import Words, words_of

WEB_PORTS = (80, 443)

_PUSH_VARIABLES = frozenset({"git.updates", "git.options"})
_BODY_PARTS = {"request.json": "json", "graphql.": "graphql", "mcp.": "mcp"}


def in_scope(scoped: schema.Rule | schema.Credential | schema.Channel, sandbox: Identity) -> bool:
    if scoped.users is not None and sandbox.user not in scoped.users:
        return False
    return all(sandbox.labels.get(key) == value for key, value in scoped.labels.items())


class Rule:
    """`mode` is the policy's. A rule with a `parent` is that ask rule's `handshake`."""

    def __init__(self, spec: schema.Rule, mode: schema.Mode = "enforce", parent: "Rule | None" = None) -> None:
        self.spec = spec
        self.name = spec.name
        self.action = spec.action
        self.parent = parent
        self.raw = spec.protocol == "tcp" and spec.action != "deny"
        self.observed = (spec.mode or mode) == "observe"
        self.lapses = datetime.fromisoformat(spec.expires).timestamp() if spec.expires else math.inf
        # None is every port: a deny must not be escaped by moving to another.
        self.ports = spec.ports or (None if spec.action == "deny" else WEB_PORTS)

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
        return Globs(self.spec.paths, "path", generous=self.action != "allow") if self.spec.paths else None

    @cached_property
    def repositories(self) -> Globs | None:
        generous = (self.parent or self).action != "allow"
        return Globs(self.spec.git.repos, "repository", generous=generous) if self.spec.git else None

    @cached_property
    def refs(self) -> Globs | None:
        if self.spec.git is None or self.spec.git.push is None:
            return None
        full = [name if name.startswith("refs/") else f"refs/heads/{name}" for name in self.spec.git.push]
        return Globs(full, "ref", generous=self.action != "allow")

    @cached_property
    def options(self) -> Globs:
        return Globs(self.spec.git.options if self.spec.git else (), "ref", generous=False)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The CEL variables that the rule's outcome depends on."""
        variables = set(self.condition.reads if self.condition else ())
        if self.spec.git is not None:
            variables.add("git.repository")
        is_for_git = any(name.startswith("git.") for name in variables)
        if self.spec.methods or is_for_git:
            variables.add("request.method")
        if self.spec.paths or is_for_git:
            variables.add("request.path")
        return frozenset(variables)

    @cached_property
    def is_for_git(self) -> bool:
        return any(name.startswith("git.") for name in self.reads)

    @cached_property
    def body_parts(self) -> frozenset[str]:
        """Those of json, graphql, mcp and push that it reads."""
        parts = {part for start, part in _BODY_PARTS.items() if any(name.startswith(start) for name in self.reads)}
        return frozenset(parts | {"push"} if self.refs or self.reads & _PUSH_VARIABLES else parts)

    @cached_property
    def words(self) -> Words:
        return words_of(self.condition.tree()) if self.condition and self.body_parts - {"push"} else Words({}, {})

    @cached_property
    def looks_at_request(self) -> bool:
        return any(name != "now" and not name.startswith("sandbox.") for name in self.reads)

    @cached_property
    def terminates(self) -> bool:
        spec = self.spec
        per_request = not self.raw and (spec.action == "ask" or bool(spec.budget and spec.budget.requests))
        return self.looks_at_request or per_request or spec.credential is not None or spec.tls == "terminate"

    @property
    def unconditional(self) -> bool:
        spec = self.spec
        return spec.when is None and spec.methods is None and spec.paths is None and spec.git is None

    @property
    def why(self) -> str:
        """For an approver."""
        spec = self.spec
        tests = [
            " or ".join(spec.methods or ()),
            " or ".join(spec.paths or ()),
            f"a push to {' or '.join(spec.git.push)}" if spec.git and spec.git.push else "git" if spec.git else "",
            f"requests where {spec.when}" if spec.when else "",
        ]
        return spec.description or f"it asks about {', '.join(filter(None, tests)) or 'this host'}"

    def covers_port(self, port: int) -> bool:
        return self.ports is None or port in self.ports

    def misfit(self, method: str, path: str, target: git.Target | None, labels: Mapping[str, str]) -> str | None:
        """The key that keeps it from applying to a request, if any does. Raises BadLabel."""
        if self.spec.methods is not None and method not in self.spec.methods:
            return "methods"
        if self.paths is not None and not self.paths.match(path, labels):
            return "paths"
        if not self.is_for_git:
            return None
        if (key := self.misfit_service(target)) or target is None or self.repositories is None:
            return key
        return None if self.repositories.match(target.repository, labels) else "git.repos"

    def misfit_service(self, target: git.Target | None) -> str | None:
        """Likewise, for a rule that knows git, by the kind of request alone."""
        if (spec := self.spec.git) is None:
            return None if target and (target.may_update or "push" not in self.body_parts) else "when"
        if target is None:
            return "git"
        if target.service == git.FETCH and (self.reads & _PUSH_VARIABLES or (spec.push and not spec.fetch)):
            return "git.fetch"
        return "git.push" if target.service == git.PUSH and spec.fetch and not spec.push else None

    def covers_ref(self, facts: Mapping[str, object], labels: Mapping[str, str]) -> bool:
        """For one item of a push, or for the requests that come ahead of one. Raises BadLabel."""
        if facts.get("git.service") != git.PUSH or "push" not in self.body_parts:
            return True
        if REF not in facts:
            return self.refs is not None and self.action == "allow"
        if self.refs is None or self.spec.git is None:
            return True
        return self.parent is None and self.refs.match(cast(str, facts[REF]), labels)

    def covers_options(self, facts: Mapping[str, object], labels: Mapping[str, str]) -> bool:
        """A forge can be told to merge or to skip its checks by an option, so an allow must list them."""
        if self.action != "allow" or self.refs is None:
            return True
        return all(self.options.match(option, labels) for option in cast(list[str], facts.get("git.options", ())))

    def holds(self, facts: Mapping[str, object]) -> bool:
        """Its `when`. Raises ConditionError."""
        try:
            return self.condition is None or self.condition.holds(facts)
        except Absent:
            if self.refs is not None and facts.get("git.service") == git.PUSH and REF not in facts:
                return True  # it turns on the updates, which will be judged when they come
            raise

    @property
    def permits_upgrade(self) -> bool:
        return self.spec.websocket or not self.looks_at_request
