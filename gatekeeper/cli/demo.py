import tempfile
from pathlib import Path

import click

from gatekeeper.cli.options import state_option
from gatekeeper.demo.scenes import play
from gatekeeper.demo.stage import staged
from gatekeeper.launcher import bubblewrap
from gatekeeper.linux import nftables
from gatekeeper.state import StateDir


@click.command()
@state_option
@click.pass_context
def demo(context: click.Context, state: StateDir) -> None:
    """Show gatekeeper at work, offline, against local servers in a sealed network.

    Its records and keys are thrown away, unless --state-dir is given.
    """
    bubblewrap.check_requirements()
    bubblewrap.find_program("curl", "curl", "/usr/local/bin:/usr/bin:/bin")
    nftables.library()
    keep = context.get_parameter_source("state") == click.core.ParameterSource.COMMANDLINE or context.obj
    click.echo("One sandbox, the real daemon and real curl. The servers are local; nothing leaves this machine.")
    with tempfile.TemporaryDirectory(prefix="gatekeeper-demo-") as name:
        folder = Path(name)
        with staged(folder, state.path if keep else folder / "state") as stage:
            play(stage)
