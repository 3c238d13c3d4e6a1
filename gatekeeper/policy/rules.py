"""A configured rule, ready to be matched."""

from collections.abc import Mapping
from functools import cached_property

from gatekeeper.config import schema
from gatekeeper.policy.conditions import Condition
from gatekeeper.policy.model import Identity

WEB_PORTS = (80, 443)


def in_scope(scoped: schema.Rule | schema.Credential | schema.Channel, sandbox: Identity) -> bool:
    if scoped.users is not None and sandbox.user not in scoped.users:
        return False
    return all(sandbox.labels.get(key) == value for key, value in scoped.labels.items())


class Rule:
    def __init__(self, spec: schema.Rule) -> None:
        self.spec = spec
        self.name = spec.name
        self.action = spec.action
        self.raw = spec.protocol == "tcp" and spec.action != "deny"
        # None is every port: a deny must not be escaped by moving to another.
        self.ports = spec.ports or (None if spec.action == "deny" else WEB_PORTS)

    @cached_property
    def _condition(self) -> Condition | None:
        # Compiled on first use. Loading the configuration has already checked it.
        return None if self.spec.when is None else Condition(self.spec.when)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The CEL variables that the rule's outcome depends on."""
        variables = self._condition.reads if self._condition else frozenset()
        return variables if self.spec.methods is None else variables | {"request.method"}

    @cached_property
    def looks_at_request(self) -> bool:
        return any(name.startswith("request.") for name in self.reads)

    @cached_property
    def terminates(self) -> bool:
        spec = self.spec
        asks = spec.action == "ask" and not self.raw
        return self.looks_at_request or asks or spec.credential is not None or spec.tls == "terminate"

    @property
    def unconditional(self) -> bool:
        return self.spec.when is None and self.spec.methods is None

    @property
    def why(self) -> str:
        """For an approver."""
        spec = self.spec
        tests = [*([" or ".join(spec.methods)] if spec.methods else []), *([spec.when] if spec.when else [])]
        return spec.description or (f"it asks about {', when '.join(tests)}" if tests else "it asks about this host")

    def covers_port(self, port: int) -> bool:
        return self.ports is None or port in self.ports

    def matches(self, facts: Mapping[str, object], upgrade: str | None = None) -> bool:
        """Raises ConditionError."""
        spec = self.spec
        if spec.methods is not None and facts["request.method"] not in spec.methods:
            return False
        if upgrade is not None and not self._covers_upgrade():
            return False
        return self._condition is None or self._condition.holds(facts)

    def _covers_upgrade(self) -> bool:
        # `methods: [GET]` must mean read-only, and a WebSocket is not. A deny covers it regardless,
        # and so does an ask, or a wider allow would take the upgrade past the approver.
        return self.action != "allow" or self.permits_upgrade

    @property
    def permits_upgrade(self) -> bool:
        return self.spec.websocket or not self.looks_at_request
