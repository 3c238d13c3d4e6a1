"""The policy as one sandbox meets it. Proxy, broker and control all ask this code."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from ipaddress import IPv4Network, ip_address

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.policy import addresses, marks, ports, schema
from gatekeeper.policy.addresses import Address, AddressClass
from gatekeeper.policy.advice import Advice
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.content import Content
from gatekeeper.policy.credentials.binding import Binding
from gatekeeper.policy.credentials.placeholders import Placeholders
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.model import DEFAULT_RULE, Identity, RecordType, Refused, Request, Verdict, refusal
from gatekeeper.policy.name_caps import cap_exceeded, name_cost
from gatekeeper.policy.names import LOCALHOST, is_address, is_canonical, is_metadata_name, join_authority
from gatekeeper.policy.patterns.hosts import HostIndex, pattern_network
from gatekeeper.policy.rules import marking
from gatekeeper.policy.rules.combining import denied_by
from gatekeeper.policy.rules.rule import (
    WEB_PORTS,
    Rule,
    in_scope,
    rules_for_address,
    rules_for_port,
    rules_for_protocol,
)
from gatekeeper.policy.search_list import NO_SEARCH, SearchList

_NEVER = "No rule or approval can allow this."
_ANY_TCP = schema.Rule(DEFAULT_RULE, ("*",), protocol="tcp")
_ANY_NAME = "any.invalid"  # stands for a host that no rule has in mind
_USUAL_SEARCH = SearchList(["svc.cluster.local"])  # for a pod whose search list is not known, as in the rule tools
# Those that clients find by SRV. `_http` and `_https` are left out: apt would follow them to hosts that no rule lists.
_SERVICES = tuple(
    f"_{name}._tcp."
    for name in ("couchbase", "couchbases", "etcd-client", "etcd-client-ssl", "kerberos", "ldap", "mongodb", "mysqlx")
)


class SandboxPolicy:
    """The rules and credentials in scope for one sandbox. `clock` says which rules have expired.

    `pool` is the one that a running sandbox started with, since its clients may remember addresses from it.
    `search` is its DNS search list.
    """

    def __init__(
        self,
        policy: Policy,
        sandbox: Identity,
        clock: Callable[[], float] = time.time,
        pool: str | None = None,
        search: Sequence[str] = (),
        max_spend: str | None = None,
    ) -> None:
        self.compiled = policy
        self.max_spend = max_spend
        self.sandbox = sandbox
        self._advice = Advice(policy.origin, sandbox.id)
        self.pool = IPv4Network(pool or policy.config.dns.pool)
        self.search = SearchList(search) if search else _USUAL_SEARCH if sandbox.pod else NO_SEARCH
        self._hosts = lru_cache(limits.CACHED_HOSTS)(self._build_host_rules)
        self._clock = clock
        self._hosts_until = -math.inf
        self.is_cut = False
        self.revised = -math.inf  # when a reload last changed its policy

    def revise(self, policy: Policy, *, is_cut: bool) -> None:
        if policy is not self.compiled:
            self.revised = self._clock()
        self.compiled, self.is_cut, self._hosts_until = policy, is_cut, -math.inf
        for name in ("credentials", "placeholders", "vets_by_time"):
            self.__dict__.pop(name, None)

    def mark(self, added: Sequence[str]) -> None:
        self.sandbox = replace(self.sandbox, marks=marks.joined(self.sandbox.marks, added))
        self.revise(self.compiled, is_cut=self.is_cut)

    def rules(self) -> list[Rule]:
        now = self._clock()
        return [rule for rule in self.compiled.rules if now < rule.lapses and in_scope(rule.spec, self.sandbox)]

    @cached_property
    def credentials(self) -> dict[str, schema.Credential]:
        credentials = self.compiled.config.credentials
        return {name: spec for name, spec in credentials.items() if in_scope(spec, self.sandbox)}

    @cached_property
    def placeholders(self) -> Placeholders:
        return Placeholders(self.credentials)

    @cached_property
    def vets_by_time(self) -> bool:
        """Whether a deny on an address reads `now`, and so may turn against a connection to any name."""
        denies = (rule for rule in self.rules() if rule.action == "deny" and rule.spec.when)
        return any(any(map(pattern_network, rule.spec.hosts)) and "now" in rule.reads for rule in denies)

    def named_networks(self) -> list[addresses.Network]:
        """The addresses that this sandbox may connect to without a name."""
        patterns = (pattern for rule in self.rules() if rule.action != "deny" for pattern in rule.spec.hosts)
        return [network for pattern in patterns if (network := pattern_network(pattern))]

    def local_ports(self) -> list[int]:
        """The ports of the sandbox's own loopback that a rule leads to the host's."""
        rules = (rule for rule in self.rules() if rule.spec.connect_to and LOCALHOST in rule.spec.hosts)
        return sorted({port for rule in rules for port in ports.each(rule.ports or ())})

    def is_chained(self, host: str) -> bool:
        """Whether a host is reached through the corporate proxy, if no rule gives it a `connect_to`."""
        return self.compiled.config.upstream.proxy is not None and not any(self.compiled.bypassed.find(host))

    def is_forwarded(self, request: Request, verdict: Verdict) -> bool:
        """Whether a request goes to the corporate proxy as a whole URL. Only the broker may send those."""
        proxy = self.compiled.config.upstream.proxy
        if proxy is None or proxy.lookup == "local" or request.scheme != "http" or request.upgrade is not None:
            return False
        deciding = self.for_host(request.host, request.port).deciding(verdict)
        return self.is_chained(request.host) and not any(rule.spec.connect_to for rule in deciding)

    def hold(self, host: str, port: int, verdict: Verdict) -> float:
        """How long a client is kept waiting for an approval."""
        usual = self.compiled.config.approvals.hold or 0
        return max(rule.spec.hold or usual for rule in self.for_host(host, port).deciding(verdict))

    def price_name(self, name: str) -> int:
        """What a name costs of the sandbox's budget. Raises Refused if it must not resolve."""
        found = self._as_marked(name, self._find(name))
        if refused := self._bar_host(name, found):
            raise Refused(refused)
        return name_cost(_least_covered(found))

    def reaches_any_host(self) -> bool:
        """Whether the sandbox may contact a host of its own choosing, so that a look-up can give nothing more away."""
        everywhere = (rule for rule, _ in self._find(_ANY_NAME) if rule.action == "allow" and "*" in rule.spec.hosts)
        return any(self._reaches(_ANY_NAME, next(ports.each(rule.ports or ()), 443)) for rule in everywhere)

    def may_look_up(self, name: str, kind: RecordType) -> bool:
        """Whether a name's real SRV or TXT records may be fetched. An allow must spell the name out.

        For SRV, one of a few known services may stand before it.
        """
        service = _service_in(name) if kind == "SRV" else ""
        if service and any(_bars(rule) for rule, _ in self._find(name)):
            return False
        return self._is_spelt_out(name) or (bool(service) and self._is_spelt_out(name.removeprefix(service)))

    def unspelt_service(self, name: str) -> Verdict | None:
        """Why an SRV query for a known service gets no records, if that is because only a wildcard covers its host."""
        host = name.removeprefix(_service_in(name))
        if host == name or any(host in rule.spec.hosts for rule, _ in self._find(host)):
            return None
        cure = self._advice.either(f"--allow {host}", f"add {host} to a rule's `hosts`")
        return refusal(f"no rule spells out {host}, so its SRV records are not fetched", f"To allow it, {cure}.")

    def is_listed(self, host: str) -> bool:
        """Whether a rule allows or asks about this host, on any port."""
        return any(rule.action != "deny" and rule.name != DEFAULT_RULE for rule, _ in self._find(host))

    def covered_part(self, name: str, *, by_deny: bool = False) -> str | None:
        """What the closest allow or ask, or else deny, leaves of a name to a wildcard. None if none matches."""
        found = (covered for rule, covered in self._find(name) if (rule.action == "deny") == by_deny)
        return min(found, key=len, default=None)

    def for_host(self, host: str, port: int) -> HostRules:
        if (now := self._clock()) >= self._hosts_until:
            self._hosts.cache_clear()
            self._hosts_until = self.compiled.next_lapse(now)
        return self._hosts(host, port)

    def vet_address(
        self, address: Address, port: int, rules: Sequence[Rule], is_own: bool, host: str | None = None
    ) -> Verdict | None:
        """Why an address must not be dialled for these rules.

        `is_own`: it is one of this host's. `host` is what the sandbox asked for.
        """
        kind = addresses.classify(address, self.compiled.metadata)
        if kind is AddressClass.METADATA:
            return refusal(f"{address} is a cloud metadata address", _NEVER, "critical")
        if is_own and (web := self.compiled.config.web) is not None and port == web.address[1]:
            return refusal("that is gatekeeper's own listener", _NEVER, "critical")
        matched = [rule for rule, _ in self._find(host)] if host == str(address) else []
        denies = [
            rule
            for form in addresses.forms(address)
            for rule, _ in self._find(str(form))
            if rule.action == "deny"
            and rule.covers_port(port)
            and rule.stops_address(self.sandbox, self._clock(), was_matched=rule in matched)
        ]
        if denies:
            return denied_by(denies)
        is_special = kind is AddressClass.SPECIAL or addresses.plain(address) in self.pool
        if (is_special or is_own) and not any(rule.spec.connect_to for rule in rules):
            opened = [*self.compiled.private, *addresses.networks(n for r in rules for n in r.spec.private)]
            if host is not None and not is_own and self._is_named_service(host, rules):
                opened += addresses.CLUSTER_RANGES
            if not addresses.within(addresses.plain(address), opened):
                what = "an address of this host" if is_own else "a private or special address"
                cure = self._advice.either(f"--private {address}", f"list {address} under `private`")
                return refusal(f"{address} is {what}", f"To allow it, {cure}.")
        return None

    def _is_named_service(self, host: str, rules: Sequence[Rule]) -> bool:
        """Whether a host is a cluster's Service, and one of these rules has a pattern that matches only Services."""
        patterns = [pattern for rule in rules for pattern in rule.spec.hosts if self.search.is_service(pattern)]
        return any(HostIndex([(patterns, None)]).find(host))

    def _reaches(self, host: str, port: int) -> bool:
        """Whether a plain GET, or else a tunnel, would go to the host's own address with no approval."""
        host_rules, now = self.for_host(host, port), self._clock()
        if host_rules.is_raw(now) or host_rules.is_passed_through(now):
            verdict = host_rules.judge_connection(now)
            if verdict.budgets and host_rules.is_raw(now):  # a raw connection's bytes do not include its name
                return False
        else:
            verdict = host_rules.judge_request(Content(Request("GET", "https", host, port, "/", []), b""), now)
        return verdict.decision == "allow" and not any(rule.spec.connect_to for rule in host_rules.deciding(verdict))

    def _is_spelt_out(self, name: str) -> bool:
        """Whether an allow has this very name, and a connection under that rule would have it looked up here."""
        proxy = self.compiled.config.upstream.proxy
        if proxy is not None and proxy.lookup == "proxy" and self.is_chained(name):
            return False
        found = self._as_marked(name, self._find(name))
        allows = [rule for rule, _ in found if rule.action == "allow" and name in rule.spec.hosts]
        for port in {next(ports.each(rule.ports or ()), 443) for rule in allows if not rule.spec.connect_to}:
            host_rules = self.for_host(name, port)
            rules = marking.all_settled(host_rules.rules, self.sandbox, name)
            if not (host_rules.barred or any(each.action == "ask" and each.unconditional for each in rules)):
                return True
        return False

    def _find(self, host: str) -> list[tuple[Rule, str]]:
        if not is_canonical(host):  # only a faulty process would ask
            return []
        policy, now = self.compiled, self._clock()
        found = [
            match
            for match in policy.index.find(host)
            if now < match[0].lapses and in_scope(match[0].spec, self.sandbox)
        ]
        fallback = policy.fallback or (policy.catch_all if policy.observes else None)
        if fallback and not is_address(host) and all(rule.action == "deny" for rule, _ in found):
            found.append((fallback, host))
        return found

    def _as_marked(self, host: str, found: list[tuple[Rule, str]]) -> list[tuple[Rule, str]]:
        """A host's rules, less the conditions that the sandbox's marks settle, so that those can bar the host."""
        if not self.compiled.reads_marks or self.compiled.observes:
            return found
        return [(now, covered) for rule, covered in found if (now := marking.settled(rule, self.sandbox, host))]

    def _bar_host(self, host: str, found: list[tuple[Rule, str]]) -> Verdict | None:
        """Why a host is refused on every port."""
        if not is_canonical(host):
            return refusal("the host is not in canonical form")
        if self.is_cut:
            return refusal("the sandbox has been cut off from the network", "Only an operator can undo that.", "low")
        if is_address(host):
            if addresses.classify(ip_address(host), self.compiled.metadata) is AddressClass.METADATA:
                return refusal(f"{host} is a cloud metadata address", _NEVER, "critical")
        elif is_metadata_name(host):
            return refusal(f"{host} is a cloud metadata name", _NEVER, "critical")
        denies = [rule for rule, _ in found if _bars(rule)]
        open_ports = {port for rule, _ in found if rule.action != "deny" for port in rule.ports or ()}
        if not open_ports:  # a deny for some ports says nothing about the host
            denies = [rule for rule in denies if rule.ports is None]
        if denies and not ports.outside(open_ports, (port for rule in denies for port in rule.ports or ports.EVERY)):
            return denied_by(denies)
        if not open_ports and self.sandbox.marks and self.is_listed(host):
            reason = f"no rule allows {host} for a sandbox that is marked {marks.quoted(self.sandbox.marks)}"
            return Verdict("deny", reason, (DEFAULT_RULE,), severity="high", next="A mark cannot be taken off.")
        if not open_ports:
            return _unlisted(self._advice, f"no rule allows {host}", host)
        if exceeded := cap_exceeded(_least_covered(found), self.compiled.config.dns):
            measure, setting = exceeded
            return refusal(
                f"the name may carry data: the part under the wildcard has {measure}",
                f"List the name itself in a rule, or raise `dns.{setting}`.",
            )
        return None

    def _build_host_rules(self, host: str, port: int) -> HostRules:
        found = self._find(host)
        listed = dict.fromkeys(rule for rule, _ in found if rule is not self.compiled.catch_all)
        rules = rules_for_port((with_secret(rule, host, port) for rule in listed), self.sandbox, host, port)
        if is_address(host):
            now, everywhere = self._clock(), self.compiled.stopping_everywhere
            in_force = (rule for rule in everywhere if now < rule.lapses and in_scope(rule.spec, self.sandbox))
            rules = rules_for_address(
                rules, (rule for rule in in_force if rule not in listed), self.sandbox, host, port
            )
        rules = rules_for_protocol(rules, port)
        barred, unlisted = self._bar_host(host, self._as_marked(host, found)), None
        if barred is None or barred.rule == DEFAULT_RULE:
            if denies := [rule for rule in rules if _bars(rule)]:
                barred = denied_by(denies)
            elif all(rule.action == "deny" for rule in rules):
                barred = _unlisted(self._advice, f"no rule allows {join_authority(host, port)}", host, port)
                # Another port must not be a way round an approver.
                if self.compiled.observes and not is_address(host) and all(rule.action != "ask" for rule, _ in found):
                    barred, unlisted = None, barred
        bound = {name for name, _ in self.compiled.credential_index.find(host)} if is_canonical(host) else set()
        named = {rule.spec.credential for rule, _ in found if rule.spec.credential}
        named |= {name for rule in listed for _, _, name in rule.spec.secrets}
        token_hosts = [each for rule in rules if rule.spec.hosts == (host,) for each in rule.spec.token_hosts]
        labels = self.sandbox.labels
        binding = Binding(
            host, port, self.credentials, bound, named, self.placeholders, labels, token_hosts=token_hosts
        )
        catch_all = self._catch_all(rules, port, unlisted)
        most = self.compiled.config.max_parsed_body
        return HostRules(
            self.sandbox, host, port, rules, barred, binding, catch_all, unlisted, self._advice, most, self.max_spend
        )

    def _catch_all(self, rules: list[Rule], port: int, unlisted: Verdict | None) -> Rule | None:
        if unlisted is not None and port not in WEB_PORTS:  # nothing says what is spoken there
            return Rule(_ANY_TCP)
        opening = ("allow", "ask") if self.compiled.observes else ("allow",)
        observes = unlisted is not None or any(rule.observed and rule.action in opening for rule in rules)
        if not observes or self.compiled.fallback in rules:
            return None
        return Rule(_ANY_TCP) if any(rule.raw for rule in rules) else self.compiled.catch_all


def _service_in(name: str) -> str:
    return next((each for each in _SERVICES if name.startswith(each)), "")


def _bars(rule: Rule) -> bool:
    return rule.action == "deny" and rule.unconditional and not rule.observed


def _least_covered(found: list[tuple[Rule, str]]) -> str:
    return min((covered for rule, covered in found if rule.action != "deny"), key=len)


def _unlisted(advice: Advice, reason: str, host: str, port: int | None = None) -> Verdict:
    if port is None or port in WEB_PORTS:
        flag, rule = join_authority(host), f"hosts: [{host}]"
    else:
        flag, rule = join_authority(host, port), f"hosts: [{host}], ports: [{port}]"
    cure = f"To allow it, {advice.either(f'--allow {flag}', f'add a rule with {rule}')}."
    if port is not None and port not in WEB_PORTS:
        cure += " Anything but HTTP or TLS needs a rule, with protocol: tcp."
    return Verdict("deny", reason, (DEFAULT_RULE,), severity="high", next=cure)


def with_secret(rule: Rule, host: str, port: int) -> Rule:
    """The rule with the credential that `--secret` gives it on one host and port, if any."""
    if not rule.spec.secrets:
        return rule
    index = HostIndex(([pattern], name) for pattern, listed, name in rule.spec.secrets if ports.covers([listed], port))
    if (closest := next(index.find(host), None)) is None:
        return rule
    return Rule(replace(rule.spec, credential=closest[0]), rule.mode, rule.parent)
