"""Mistakes that involve more than one key."""

from collections.abc import Iterator
from ipaddress import ip_network

from gatekeeper.config.chat_checks import check_chat
from gatekeeper.config.credential_checks import check_credentials
from gatekeeper.config.export_checks import check_export
from gatekeeper.config.hub_checks import check_hub
from gatekeeper.config.package_checks import check_packages
from gatekeeper.config.postgres_checks import check_postgres_credentials, check_postgres_rule
from gatekeeper.config.problems import Findings, hint
from gatekeeper.core import limits
from gatekeeper.policy import ports, schema
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.mistakes.rules import mistakes
from gatekeeper.policy.model import DEFAULT_RULE
from gatekeeper.policy.names import INTERNAL_NAME, LOCALHOST
from gatekeeper.policy.patterns.hosts import HostIndex, pattern_network
from gatekeeper.policy.rules.rule import Rule


def check(config: schema.Config) -> Findings:
    rules = [Rule(spec) for spec in config.rules]
    names: set[str] = set()
    for index, rule in enumerate(rules):
        if rule.name in names:
            yield ("rules", index, "name"), f"another rule is already named '{rule.name}'"
        names.add(rule.name)
        found = list(_check_rule(rule, config)) or [each[:2] for each in mistakes(rule, only_opening=True)]
        for key, cause in found:
            yield ("rules", index, key), cause
    yield from check_credentials(config)
    yield from check_postgres_credentials(config)
    yield from check_packages(rules)
    yield from check_chat(config)
    yield from check_hub(config)
    yield from check_export(config)
    yield from _check_raw_overlaps(rules)
    yield from _check_local_ports(rules, config.sandbox.proxy_port)
    proxy = config.upstream.proxy
    if proxy is not None and (proxy.username is None) != (proxy.password is None):
        yield ("upstream", "proxy"), "give both `username` and `password`, or neither"


def _check_local_ports(rules: list[Rule], proxy_port: int) -> Findings:
    """gatekeeper's listeners on a sandbox's loopback must not collide."""
    reserved = {1: "gatekeeper's own listener", 53: "the sandbox's resolver"}
    if proxy_port in reserved:
        yield ("sandbox", "proxy_port"), f"port {proxy_port} is taken by {reserved[proxy_port]}"
    reserved[proxy_port] = "the sandbox's proxy; move that with `sandbox.proxy_port`"
    local: set[int] = set()
    for index, rule in enumerate(rules):
        if LOCALHOST not in rule.spec.hosts or rule.action == "deny":
            continue
        if rule.spec.connect_to is None:
            yield (
                ("rules", index, "hosts"),
                "localhost is the sandbox's own; to reach a port of the host's, use --host-port or `connect_to`",
            )
        for port in filter(rule.covers_port, reserved):
            yield ("rules", index, "ports"), f"port {port} of localhost is taken by {reserved[port]}"
        local.update(ports.each(rule.ports or ()))
        if len(local) > limits.LOCAL_PORTS:
            yield ("rules", index, "ports"), f"at most {limits.LOCAL_PORTS} ports of localhost can be led to the host"
            return


def _check_rule(rule: Rule, config: schema.Config) -> Iterator[tuple[str, str]]:
    spec = rule.spec
    if spec.name == DEFAULT_RULE:
        yield "name", f"'{DEFAULT_RULE}' is the name that records give when no rule matched; choose another"
    if spec.credential is not None and spec.credential not in config.credentials:
        cure = hint(spec.credential, config.credentials, "define it under `credentials`")
        yield "credential", f"there is no credential '{spec.credential}'; {cure}"
    if spec.severity is not None and spec.action != "deny":
        yield "severity", "only a rule with `action: deny` has a severity"
    if spec.action == "deny":
        for key in (
            "credential",
            "private",
            "allow_body",
            "websocket",
            "http2",
            "connect_to",
            "connect_timeout",
            "idle_timeout",
            "budget",
            "marks",
        ):
            if getattr(spec, key):
                yield key, "has no effect on a rule with `action: deny`"
    yield from check_postgres_rule(rule, config)
    if spec.protocol == "tcp":
        if rule.raw and spec.ports is None:
            yield "protocol", "a raw TCP rule needs `ports`"
        for key in ("methods", "paths", "git", "credential", "tls", "allow_body", "websocket", "http2"):
            if getattr(spec, key):
                yield key, "a raw TCP rule sees no request, so this cannot apply"
        if rule.counts_models:
            yield "budget", "a raw TCP rule sees no request, so `tokens` and `usd` cannot apply"
        if rule.looks_at_request and not (spec.methods or spec.paths or spec.git):
            yield "when", "a raw TCP rule sees no request; its `when` can read only `sandbox` and `now`"
    elif spec.protocol == "http" and spec.tls == "passthrough":
        yield from _check_passthrough(rule)
    if spec.budget is not None and not (spec.budget.requests or spec.budget.bytes or rule.counts_models):
        yield "budget", "give `requests`, `bytes`, `tokens` or `usd`"
    if spec.git is not None and spec.action != "deny" and not (spec.git.fetch or spec.git.push):
        yield "git", "give `fetch: true`, a list of branches under `push`, or both"
    if spec.git is not None and spec.git.options and not (spec.git.push and spec.action == "allow"):
        yield "git", "`options` applies only beside `push`, on an allow rule"
    if spec.git is not None and spec.git.fetch and (read := rule.reads & git.PUSH_VARIABLES):
        yield "when", f"it reads `{max(read)}`, so the rule applies only to pushes; give `fetch` a rule of its own"
    if spec.pull_requests is not None and spec.action != "allow":
        yield "pull_requests", "applies only to an allow"
    if spec.pull_requests is not None and spec.websocket:
        yield "websocket", "its messages are not seen, so `pull_requests` cannot apply; give it a rule of its own"
    if rule.is_for_git and rule.reads_whole_body:
        yield "when", "a request of git's has no JSON, GraphQL or MCP in it, and no form, so this can match nothing"
    if spec.action != "deny" and 53 in (spec.ports or ()):
        yield "ports", "port 53 is always answered by gatekeeper's own resolver, so this can match nothing"
    if (spec.connect_timeout or 0) > limits.LONGEST_CONNECT_SECONDS:
        yield "connect_timeout", f"may be at most {limits.LONGEST_CONNECT_SECONDS:g}s"
    pool = ip_network(config.dns.pool)
    for pattern in spec.hosts:
        if pattern == INTERNAL_NAME:
            yield "hosts", f"{INTERNAL_NAME} is answered by gatekeeper itself and needs no rule"
        network = pattern_network(pattern)
        if network and spec.action != "deny" and network[0] in pool and network[-1] in pool:
            yield "hosts", f"{pattern} lies in the pool of made-up addresses; move `dns.pool`"


def _check_passthrough(rule: Rule) -> Iterator[tuple[str, str]]:
    spec = rule.spec
    if spec.action != "allow":
        yield "tls", f"only an allow can pass TLS through; leave `tls` out of a rule with `action: {spec.action}`"
        return
    needs = [key for key in ("methods", "paths", "git", "credential", "allow_body") if getattr(spec, key)]
    needs += ["when"] * (rule.looks_at_request and not (spec.methods or spec.paths or spec.git))
    needs += [f"budget.{key}" for key in ("requests", "tokens", "usd") if getattr(spec.budget, key, None)]
    for key in needs:
        yield "tls", f"with `passthrough` no request is seen, so `{key}` cannot apply; leave out one of the two"


def _check_raw_overlaps(rules: list[Rule]) -> Findings:
    raw = [(index, rule) for index, rule in enumerate(rules) if rule.raw]
    if not raw:
        return
    terminating = HostIndex((rule.spec.hosts, at) for at, rule in enumerate(rules) if not rule.raw and rule.terminates)
    pairs = {(at, other) for at, rule in raw for host in rule.spec.hosts for other, _ in terminating.meeting(host)}
    for raw_index, other_index in sorted(pairs):
        rule, other = rules[raw_index], rules[other_index]
        shared = ports.shared(rule.ports or (), other.ports or ports.EVERY)
        if shared and _scopes_overlap(rule.spec, other.spec):
            seen = "logins" if other.spec.protocol == "postgres" else "requests"
            yield (
                ("rules", raw_index, "protocol"),
                f"raw TCP on port {shared[0]} would bypass rule '{other.name}', which needs to see {seen} "
                "to the same host; give the two rules different `ports` or `hosts`",
            )


def _scopes_overlap(a: schema.Rule, b: schema.Rule) -> bool:
    if a.users is not None and b.users is not None and set(a.users).isdisjoint(b.users):
        return False
    return all(b.labels.get(key, value) == value for key, value in a.labels.items())
