"""Adding the rules and credentials of a private run's flags to its configuration, at the start and at each reload."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gatekeeper.config import checks
from gatekeeper.core.errors import UsageError
from gatekeeper.credentials.sources.checks import source_problem
from gatekeeper.ipc.messages.commands import Flag
from gatekeeper.policy import schema, values
from gatekeeper.policy.names import LOCALHOST
from gatekeeper.policy.path_keys import KEY, key_path
from gatekeeper.policy.patterns.hosts import canonical_pattern, canonical_range
from gatekeeper.sandbox.flags import secret_flags

if TYPE_CHECKING:
    from gatekeeper.sandbox.flags.preset_flags import Expanded


def base(config_file: Path | None) -> schema.Config:
    """The configuration of `-c`, to which the other flags add."""
    if config_file is None:
        return schema.Config()
    from gatekeeper.config.load import load  # slow to import
    from gatekeeper.credentials.sources.checks import check_sources

    return load(config_file, check_sources)


def for_run(
    config: schema.Config, uses: Sequence[str], workspace: str | None, **flags: Any
) -> Callable[[schema.Config, Sequence[Flag]], schema.Config]:
    """The function that adds a run's flags, and any that `reload` gives, to its configuration.

    Every reload calls it again, so it reads no file: the sandbox may have written to it by then.
    A `--secret` that the file's rules confine does not come to allow its whole host when they are deleted.
    """
    presets = _expanded(uses, workspace or config.sandbox.workspace)
    secrets = map(_secret, flags.get("secrets", ()))
    confined = {secret.flag for secret in secrets if secret_flags.is_confined(secret, config.rules)}

    def add(config: schema.Config, later: Sequence[Flag]) -> schema.Config:
        given = dict(flags)
        for name, value in later:
            given[name] = (*given.get(name, ()), value)
        config = with_flags(config, presets=presets, **given)
        return replace(config, rules=tuple(rule for rule in config.rules if rule.name not in confined))

    return add


def with_flags(
    config: schema.Config,
    allow: Sequence[str] = (),
    private: Sequence[str] = (),
    host_ports: Sequence[int | str] = (),
    secrets: Sequence[str] = (),
    passthrough: Sequence[str] = (),
    presets: "Expanded | None" = None,
) -> schema.Config:
    try:
        ranges = tuple(canonical_range(text) for text in private)
    except ValueError as error:
        raise UsageError(f"--private: {error}") from None
    listed = [
        *(_allow_rule("--allow", text) for text in allow),
        *(replace(_allow_rule("--passthrough", text), tls="passthrough") for text in passthrough),
        *map(_host_port_rule, host_ports),
    ]
    added = {rule.name: rule for rule in listed}
    from_presets, mirrors, of_presets = presets or ([], [], {})
    for name, spec in of_presets.items():
        if config.credentials.get(name, spec) != spec:
            raise UsageError(f"--preset {name}: the configuration already has a credential named '{name}'")
    config = replace(config, credentials=config.credentials | of_presets)
    config = replace(config, sandbox=replace(config.sandbox, env=(*mirrors, *config.sandbox.env)))
    added |= {rule.name: rule for rule in from_presets}
    brokered = list(map(_secret, secrets))
    credentials = secret_flags.credentials_for(brokered)
    for name in credentials.keys() & config.credentials.keys():
        raise UsageError(f"--secret: the configuration already has a credential named '{name}'")
    config = replace(config, credentials=config.credentials | credentials)
    upstream = replace(config.upstream, private=config.upstream.private + ranges)
    rules = secret_flags.rules_with(brokered, [*config.rules, *added.values()])
    config = replace(config, upstream=upstream, rules=tuple(rules))
    for key, cause in checks.check(config) if added or brokered else ():
        flag = config.rules[int(key[1])].name if key[0] == "rules" else f"--secret {key[1]}"
        raise UsageError(f"{flag}: {cause}")
    for key, source in config.sources().items():
        if key[0] == "credentials" and key[1] in credentials and (problem := source_problem(config, key, source)):
            raise UsageError(f"--secret: {problem.removeprefix('env:')}")
        if key[0] == "credentials" and key[1] in of_presets and (problem := source_problem(config, key, source)):
            raise UsageError(f"--preset {key[1]}: {problem.removeprefix('file:')}")
    return config


def _expanded(uses: Sequence[str], workspace: str | None) -> "Expanded | None":
    if not uses:
        return None
    from gatekeeper.sandbox.flags import preset_flags  # slow to import

    return preset_flags.expand(uses, workspace)


def _secret(setting: str) -> secret_flags.Secret:
    variable, header, place = secret_flags.split(setting)
    authority, _, path = place.partition("/")
    is_in_path = KEY in path or path[:1].isalpha()  # and not the rest of a range or a URL
    try:
        in_path = key_path(f"/{path}") if is_in_path else None
    except ValueError as error:
        raise UsageError(f"--secret: {error}") from None
    host, port = _host_and_port("--secret", authority if is_in_path else place)
    return secret_flags.Secret(variable, header, host, port or 443, in_path)


def _host_and_port(flag: str, text: str) -> tuple[str, int | str | None]:
    """Read a host pattern and its port, which may be a range."""
    host, colon, port = text.rpartition(":")
    has_port = colon and port[:1].isdigit() and (":" not in host or host.endswith("]"))
    try:
        pattern = canonical_pattern((host if has_port else text).strip("[]"))
        return pattern, values.port_range(port.lstrip("0") or port) if has_port else None
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _allow_rule(flag: str, text: str) -> schema.Rule:
    pattern, port = _host_and_port(flag, text)
    if port is not None:
        return schema.Rule(name=f"{flag} {pattern}:{port}", hosts=(pattern,), ports=(port,))
    return schema.Rule(name=f"{flag} {pattern}", hosts=(pattern,))


def _host_port_rule(port: int | str) -> schema.Rule:
    return schema.Rule(f"--host-port {port}", (LOCALHOST,), ports=(port,), protocol="tcp", connect_to=LOCALHOST)
