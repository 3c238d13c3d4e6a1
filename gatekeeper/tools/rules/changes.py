"""What `rules diff` reports, the comparisons that it shares, and which keys it understands.

A change to a key that is in neither `HARMLESS` nor `COMPARED` is "cannot tell".
"""

from collections.abc import Collection, Iterable, Iterator
from ipaddress import collapse_addresses, ip_network
from typing import NamedTuple

from msgspec import Struct

from gatekeeper.policy import schema
from gatekeeper.policy.package_schema import Packages
from gatekeeper.policy.patterns.hosts import HostIndex
from gatekeeper.policy.sandbox_schema import Sandbox
from gatekeeper.policy.schema import Daemon, Records

type Details = Iterator[tuple[str, str]]  # a key, and how it widened

# Changing one of these lets nothing more out.
HARMLESS: dict[type, set[str]] = {
    schema.Config: {"version", "include", "presets"},
    schema.Rule: {"name", "description", "http2", "hold", "connect_timeout", "idle_timeout"},
    schema.Credential: {"cache", "timeout"},
    schema.Approvals: {"request_ttl", "hold", "max_announced", "keep"},
    Sandbox: {"proxy_port"},
    Daemon: {"proxies", "drain"},
    Records: {"rotate_size", "rotate_after"},
}
# Each of these has code that says whether a change widens.
COMPARED: dict[type, set[str]] = {
    schema.Config: {
        *("default", "mode", "rules", "credentials", "people", "approvers", "self_approval", "notify"),
        *("max_parsed_body", "upstream", "dns", "approvals", "sandbox", "daemon", "records", "prices"),
    },
    schema.Rule: {
        *("hosts", "ports", "protocol", "methods", "paths", "git", "when", "labels", "users", "action", "credential"),
        *("severity", "tls", "allow_body", "websocket", "connect_to", "private", "budget", "expires", "mode"),
        *("allow_for", "approvers", "self_approval", "marks", "packages", "role"),
    },
    Packages: {"ecosystem", "only", "deny", "min_age", "min_age_exempt", "index_paths", "index_hosts"},
    schema.Git: {"repos", "fetch", "push", "options"},
    schema.Budget: {"requests", "bytes", "tokens", "usd", "per", "preset"},
    schema.Credential: {
        *("source", "hosts", "ports", "labels", "users", "scopes", "repositories", "permissions"),
        *("strip_headers", "strip_parameters", "headers", "keep_cookies"),
    },
    schema.Upstream: {"private", "metadata", "ca_files"},
    schema.Dns: {"max_length", "max_bits", "max_bits_per_character", "budget_bits", "refill_bits_per_hour"},
    schema.Approvals: {"grant_ttl", "max_body", "ignore_headers", "allow_for"},
}


class Widening(NamedTuple):
    """One way in which a new configuration lets more out. If it is not `certain`, it only may."""

    subject: str
    key: str
    detail: str
    certain: bool = True


def added[T](old: Collection[T] | None, new: Collection[T] | None) -> list[str]:
    """The items that a list has gained. None stands for any item."""
    if old is None:
        return []
    return ["any"] if new is None else [str(item) for item in new if item not in old]


def outside(old: Iterable[str], new: Iterable[str]) -> list[str]:
    """The new hosts that no old pattern holds."""
    index = HostIndex([(old, True)])
    return [pattern for pattern in new if not any(index.containing(pattern))]


def outside_ranges(old: Iterable[str], new: Iterable[str]) -> list[str]:
    """The new ranges that the old ones, joined where they adjoin, do not hold."""
    networks = list(map(ip_network, old))
    joined = [
        *map(str, collapse_addresses(network for network in networks if network.version == 4)),
        *map(str, collapse_addresses(network for network in networks if network.version == 6)),
    ]
    return outside(joined, new)


def listing(key: str, verb: str, items: Collection[str]) -> Details:
    if items:
        yield key, f"{verb} {', '.join(items)}"


def unclassified[S: Struct](old: S, new: S) -> Iterator[str]:
    """The keys in neither table that differ between two sections, or between the sections inside them."""
    compared, harmless = COMPARED.get(type(old), ()), HARMLESS.get(type(old), ())
    for key in old.__struct_fields__:
        before, after = getattr(old, key), getattr(new, key)
        if before is after or key in harmless:
            continue
        if key not in compared:
            yield from [key] * (before != after)
        elif isinstance(before, Struct) and isinstance(after, Struct):
            yield from (f"{key}.{inner}" for inner in unclassified(before, after))
