"""Reading a configuration file."""

import operator
import os
import shlex
import ssl
from collections.abc import Iterable
from functools import reduce
from pathlib import Path

import msgspec

from gatekeeper import limits, trust
from gatekeeper.config import checks, document, schema
from gatekeeper.config.document import Problem
from gatekeeper.config.reader import Findings, Reader, describe
from gatekeeper.errors import UsageError
from gatekeeper.sources import files, forms
from gatekeeper.sources.commands import Command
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
        kind, _, where = text.partition(":")
        if kind != "exec":
            return f"file:{anchored(where)}" if kind == "file" else text
        program, *words = shlex.split(where)
        words = [anchored(word) if word.startswith(("./", "../", "~/")) else word for word in words]
        return "exec:" + shlex.join([anchored(program) if "/" in program else program, *words])

    tree = msgspec.to_builtins(config)
    for (*parents, key), found in config.sources().items():
        reduce(operator.getitem, parents, tree)[key] = source(found.text)
    if config.upstream.ca_files:
        tree["upstream"]["ca_files"] = list(map(anchored, config.upstream.ca_files))
    return msgspec.convert(tree, schema.Config)


def _check_sources(config: schema.Config) -> Findings:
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
        if cause := source_problem(config, key, source):
            yield key, cause


def source_problem(config: schema.Config, key: schema.SourceKey, source: schema.Source) -> str | None:
    """What can be told without running a command or calling a service."""
    try:
        if source.kind == "exec":
            Command(source.text).program()
        elif source.kind != "vault":
            secret = files.read_from(files.open_source(source.text))
            _check_form(config, key, secret)
    except files.SecretUnavailable as error:
        return f"{'the command' if source.kind == 'exec' else source.text} {error}"
    return None


def _check_form(config: schema.Config, key: schema.SourceKey, secret: bytes) -> None:
    match key:
        case ("credentials", str(name), _) if config.credentials[name].type in ("github_app", "aws_sigv4"):
            return
        case ("web", "tls"):
            forms.server_context(secret)
        case ("notify", _, "url"):
            forms.webhook_url(secret)
        case ("notify", _, "secret"):
            forms.webhook_key(secret)
        case ("people", _, "password") | ("web", "sso_secret"):
            forms.password(secret)
        case _:
            files.one_line(secret)


def _report(path: Path, problems: Iterable[Problem]) -> UsageError:
    ordered = sorted(problems, key=lambda problem: problem.line)
    lines = list(dict.fromkeys(f"{path}:{p.line}: {printable(clipped(p.cause, 600))}" for p in ordered))
    if len(lines) > _MAX_PROBLEMS:
        lines[_MAX_PROBLEMS:] = [f"{path}: and {len(lines) - _MAX_PROBLEMS} more problems"]
    return UsageError("\n".join(lines))
