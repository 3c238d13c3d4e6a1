"""The flags of `gatekeeper run` that add to a configuration."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gatekeeper import discovery
from gatekeeper.config import checks, presets, schema, values
from gatekeeper.config.load import source_problem
from gatekeeper.discovery.findings import Findings
from gatekeeper.discovery.machine import Machine
from gatekeeper.errors import UsageError
from gatekeeper.launcher.notices import tell
from gatekeeper.policy.names import LOCALHOST
from gatekeeper.policy.patterns import canonical_pattern, canonical_range
from gatekeeper.text import printable


def with_flags(
    config: schema.Config,
    allow: Sequence[str] = (),
    private: Sequence[str] = (),
    host_ports: Sequence[int] = (),
    secrets: Sequence[str] = (),
    uses: Sequence[str] = (),
    found: Mapping[str, Findings] | None = None,
) -> schema.Config:
    """`found` is from `registries`, for a caller that needs it too."""
    try:
        ranges = tuple(canonical_range(text) for text in private)
    except ValueError as error:
        raise UsageError(f"--private: {error}") from None
    added = {rule.name: rule for rule in (*map(_allow_rule, allow), *map(_host_port_rule, host_ports))}
    from_presets = list(_preset_rules(uses, registries(uses) if found is None else found))
    added |= {rule.name: rule for rule in from_presets}
    credentials, brokering = _secrets(secrets)
    # Where a preset places the secret, --secret must not open the rest of the host.
    placed = {rule.credential for rule in from_presets}
    added |= {rule.name: rule for rule in brokering if rule.credential not in placed}
    for name in credentials.keys() & config.credentials.keys():
        raise UsageError(f"--secret: the configuration already has a credential named '{name}'")
    config = replace(config, credentials=config.credentials | credentials)
    upstream = replace(config.upstream, private=config.upstream.private + ranges)
    config = replace(config, upstream=upstream, rules=(*config.rules, *added.values()))
    for key, cause in checks.check(config) if added else ():
        flag = config.rules[int(key[1])].name if key[0] == "rules" else f"--secret {key[1]}"
        raise UsageError(f"{flag}: {cause}")
    for key, source in config.sources().items():
        if key[0] == "credentials" and key[1] in credentials and (problem := source_problem(config, key, source)):
            raise UsageError(f"--secret: {problem.removeprefix('env:')}")
    return config


def registries(uses: Sequence[str], workspace: Path | None = None) -> dict[str, Findings]:
    """This machine's, for each registry preset that is given no `hosts`. Its notes go to standard error."""
    wanted = [use.use.lower() for use in map(_use, uses) if "hosts" not in use.parameters]
    found = {}
    for name in dict.fromkeys(name for name in wanted if name in discovery.FINDERS):
        found[name] = discovery.discover(name, Machine.of_caller(workspace))
        for note in found[name].notes:
            tell(printable(f"--preset {name}: {note}"))
    return found


def _use(text: str) -> schema.Preset:
    """From `NAME` or `NAME:KEY=VALUE,KEY=VALUE`. A key that is repeated makes a list."""
    name, _, settings = text.partition(":")
    given: dict[str, tuple[str, ...]] = {}
    for setting in filter(None, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (equals and value):
            cure = f"; for a list, repeat the key: {list(given)[-1]}={setting}" if given and not equals else ""
            raise UsageError(f"--preset {name}: expected KEY=VALUE after the colon, found '{setting}'{cure}")
        given[key] = (*given.get(key, ()), value)
    credential = given.pop("credential", (None,))[-1]
    return schema.Preset(name, given, credential=credential)


def _preset_rules(uses: Sequence[str], found: Mapping[str, Findings]) -> Iterator[schema.Rule]:
    counts = Counter[str]()
    for written in map(_use, uses):
        try:
            file = presets.find(written.use, Path())
            for use in _completed(written, found):
                counts[file.stem] += 1
                suffix = f"-{counts[file.stem]}" if counts[file.stem] > 1 else ""
                yield from presets.expand(file, use, f"--preset {file.stem}{suffix}")
        except presets.BadUse as error:
            raise UsageError(f"--preset {written.use}: {error}") from None


def _completed(use: schema.Preset, found: Mapping[str, Findings]) -> list[schema.Preset]:
    """With the machine's registries, to which the flag's own parameters are added."""
    name = use.use.lower()
    if name not in found or "hosts" in use.parameters:
        return [use]
    if not (bases := found[name].uses(name)):
        raise presets.BadUse(f"no registry was found on this machine; name one, as in --preset {name}:hosts=HOST")
    if use.credential and len(hosts := {place.host for place in found[name].places["hosts"]}) > 1:
        raise presets.BadUse(f"say which of {', '.join(sorted(hosts))} gets the credential, with hosts=HOST")
    completed = []
    for base in bases:
        added = {key: base.parameters.get(key, ()) + more for key, more in use.parameters.items()}
        completed.append(replace(base, parameters=base.parameters | added, credential=use.credential))
    return completed


def _secrets(settings: Sequence[str]) -> tuple[dict[str, schema.Credential], list[schema.Rule]]:
    places: dict[tuple[str, int], str] = {}
    for setting in settings:
        variable, at, where = setting.rpartition("@")
        try:
            values.variable(variable if at else "")
        except ValueError:  # not quoted: the caller's shell may have put the secret itself there
            raise UsageError("--secret: expected VARIABLE@HOST, with the variable's name and no '$'") from None
        pattern, port = _host_and_port("--secret", where)
        if (other := places.setdefault((pattern, port or 443), variable)) != variable:
            raise UsageError(f"--secret: a request carries one credential, but {other} and {variable} are for {where}")
    credentials, rules = {}, []
    for variable in dict.fromkeys(places.values()):
        if variable not in os.environ and not re.fullmatch(r"[A-Z0-9_]*_[A-Z0-9_]*", variable):
            raise UsageError("--secret: the variable is not set; write its name, with no '$'")
        own = [place for place, owner in places.items() if owner == variable]
        hosts, ports = tuple(dict.fromkeys(host for host, _ in own)), tuple(dict.fromkeys(port for _, port in own))
        credentials[variable] = schema.Credential(f"env:{variable}", hosts, ports, "substitute", env=variable)
        for host, port in own:
            name = f"--secret {variable}@{host}" + ("" if port == 443 else f":{port}")
            rules.append(schema.Rule(name, (host,), ports=(port,), credential=variable))
    return credentials, rules


def _host_and_port(flag: str, text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    has_port = colon and port.isascii() and port.isdigit() and (":" not in host or host.endswith("]"))
    if has_port and not (len(port) <= 5 and 0 < int(port) < 65536):
        raise UsageError(f"{flag}: port {port} is not between 1 and 65535")
    try:
        pattern = canonical_pattern((host if has_port else text).strip("[]"))
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    return pattern, int(port) if has_port else None


def _allow_rule(text: str) -> schema.Rule:
    pattern, port = _host_and_port("--allow", text)
    if port is not None:
        return schema.Rule(name=f"--allow {pattern}:{port}", hosts=(pattern,), ports=(port,))
    return schema.Rule(name=f"--allow {pattern}", hosts=(pattern,))


def _host_port_rule(port: int) -> schema.Rule:
    return schema.Rule(f"--host-port {port}", (LOCALHOST,), ports=(port,), protocol="tcp", connect_to=LOCALHOST)
