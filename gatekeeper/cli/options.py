"""Options and output that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path

import click

from gatekeeper.errors import UsageError
from gatekeeper.state import StateDir, default_path


def _state(context: click.Context, _: click.Parameter, value: str | None) -> StateDir:
    if context.get_parameter_source("state") != click.core.ParameterSource.COMMANDLINE:
        value = context.obj or value
    return StateDir(Path(value) if value else default_path())


def state_option[F: Callable[..., object]](command: F) -> F:
    return click.option(
        "--state-dir",
        "state",
        metavar="DIR",
        envvar="GATEKEEPER_STATE_DIR",
        callback=_state,
        help="Keys, records and sockets. Default: /var/lib/gatekeeper for root, else ~/.local/state/gatekeeper.",
    )(command)


def json_option[F: Callable[..., object]](command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def config_option[F: Callable[..., object]](*, required: bool) -> Callable[[F], F]:
    kind = click.Path(path_type=Path, readable=False)
    return click.option(
        "-c", "--config", "config_file", metavar="FILE", type=kind, required=required, help="The rules."
    )


def checked[T](flag: str, convert: Callable[[str], T], text: str) -> T:
    try:
        return convert(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def print_json(value: object) -> None:
    click.echo(json.dumps(value))  # ASCII only, so nothing in it can drive a terminal
