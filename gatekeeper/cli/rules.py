from pathlib import Path

import click

from gatekeeper.cli.options import config_option, state_option
from gatekeeper.config.load import load
from gatekeeper.policy.judge import Policy
from gatekeeper.state import StateDir
from gatekeeper.text import counted


@click.group()
def rules() -> None:
    """Work with a configuration, without a daemon."""


@rules.command()
@config_option(required=True)
@state_option
def check(config_file: Path, state: StateDir) -> None:
    """Check a configuration. Needs no root, and does not read its secrets or CA files."""
    config = load(config_file, check_sources=False)
    counts = f"{counted(len(config.rules), 'rule')}, {counted(len(config.credentials), 'credential')}"
    click.echo(f"valid: {counts}, policy {Policy(config).digest}")
