"""The flags of `gatekeeper run` that add to a configuration."""

from collections.abc import Sequence

from msgspec.structs import replace

from gatekeeper.config import checks, schema
from gatekeeper.errors import UsageError
from gatekeeper.policy.names import LOCALHOST
from gatekeeper.policy.patterns import canonical_pattern, canonical_range


def with_flags(
    config: schema.Config, allow: Sequence[str] = (), private: Sequence[str] = (), host_ports: Sequence[int] = ()
) -> schema.Config:
    try:
        ranges = tuple(canonical_range(text) for text in private)
    except ValueError as error:
        raise UsageError(f"--private: {error}") from None
    added = {rule.name: rule for rule in (*map(_allow_rule, allow), *map(_host_port_rule, host_ports))}
    upstream = replace(config.upstream, private=config.upstream.private + ranges)
    config = replace(config, upstream=upstream, rules=(*config.rules, *added.values()))
    for key, cause in checks.check(config) if added else ():
        raise UsageError(f"{config.rules[int(key[1])].name}: {cause}")
    return config


def _allow_rule(text: str) -> schema.Rule:
    host, colon, port = text.rpartition(":")
    has_port = colon and port.isascii() and port.isdigit() and (":" not in host or host.endswith("]"))
    if has_port and not (len(port) <= 5 and 0 < int(port) < 65536):
        raise UsageError(f"--allow: port {port} is not between 1 and 65535")
    try:
        pattern = canonical_pattern((host if has_port else text).strip("[]"))
    except ValueError as error:
        raise UsageError(f"--allow: {error}") from None
    if has_port:
        return schema.Rule(name=f"--allow {pattern}:{int(port)}", hosts=(pattern,), ports=(int(port),))
    return schema.Rule(name=f"--allow {pattern}", hosts=(pattern,))


def _host_port_rule(port: int) -> schema.Rule:
    return schema.Rule(f"--host-port {port}", (LOCALHOST,), ports=(port,), protocol="tcp", connect_to=LOCALHOST)
