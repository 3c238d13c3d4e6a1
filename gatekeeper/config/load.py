"""Reading a configuration file."""

import os
import ssl
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from gatekeeper import limits, secret_sources, trust
from gatekeeper.config import checks, document, schema
from gatekeeper.config.document import Problem
from gatekeeper.config.reader import Reader, describe
from gatekeeper.errors import UsageError
from gatekeeper.text import clipped, printable

_MAX_FILE_BYTES = 16 * limits.MIB
_MAX_PROBLEMS = 20


def load(path: Path, *, check_sources: bool = True) -> schema.Config:
    """Raises UsageError with a line per problem. Paths in the result are absolute."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the configuration: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path}: the configuration is larger than {_MAX_FILE_BYTES // limits.MIB} MiB")

    reader = Reader()
    try:
        root = document.parse(data)
        config = schema.Config() if root is None else reader.read(root, schema.Config)
    except Problem as problem:
        raise _report(path, [problem]) from None
    if config is None:
        raise _report(path, reader.problems)

    config = _anchor_paths(config, path.absolute().parent)
    findings = [*checks.check(config), *(_check_sources(config) if check_sources else ())]
    if findings:
        raise _report(path, [Problem(reader.line(key), describe(key) + cause) for key, cause in findings])
    return config


def _anchor_paths(config: schema.Config, folder: Path) -> schema.Config:
    def anchored(text: str) -> str:
        return str(folder / os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user

    def source(text: str) -> str:
        return "file:" + anchored(text[5:]) if text.startswith("file:") else text

    credentials = {name: replace(spec, source=source(spec.source)) for name, spec in config.credentials.items()}
    proxy = config.upstream.proxy
    if proxy is not None and proxy.password is not None:
        proxy = replace(proxy, password=source(proxy.password))
    upstream = replace(config.upstream, ca_files=tuple(map(anchored, config.upstream.ca_files)), proxy=proxy)
    return replace(config, upstream=upstream, credentials=credentials)


def _check_sources(config: schema.Config) -> checks.Findings:
    for index, name in enumerate(config.upstream.ca_files):
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
                cadata="".join(trust.certificates_in(Path(name)))
            )
        except (ssl.SSLError, ValueError):
            yield ("upstream", "ca_files", index), f"{name} does not hold PEM certificates"
        except OSError as error:
            yield ("upstream", "ca_files", index), f"cannot read {name}: {error.strerror}"
    for key, source in config.sources().items():
        try:
            secret_sources.read_from(secret_sources.open_source(source))
        except secret_sources.SecretUnavailable as error:
            yield key, f"{source} {error}"


def _report(path: Path, problems: Iterable[Problem]) -> UsageError:
    ordered = sorted(problems, key=lambda problem: problem.line)
    lines = list(dict.fromkeys(f"{path}:{p.line}: {printable(clipped(p.cause, 600))}" for p in ordered))
    if len(lines) > _MAX_PROBLEMS:
        lines[_MAX_PROBLEMS:] = [f"{path}: and {len(lines) - _MAX_PROBLEMS} more problems"]
    return UsageError("\n".join(lines))
