"""`status`, `reload` and `ca`: managing a daemon while it runs."""

import sys
import time
from collections import Counter
from contextlib import suppress
from typing import cast

import click
import msgspec

from gatekeeper.cli import options, sandboxes
from gatekeeper.cli.options import print_json, say, warn
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.core.text import counted
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import Flag, GetStatus, Reload, Reloaded, Status
from gatekeeper.ipc.messages.export import ExportState
from gatekeeper.ipc.messages.launch import as_utf8
from gatekeeper.linux.ownership import sudo_user

_STATUS_SECONDS = 20.0  # less than it takes to replace a silent worker


def connect(state: StateDir) -> Client:
    """A connection to the `serve` that the caller would join."""
    try:
        return Client(state.joined().serve_socket)
    except NoDaemon:
        raise GatekeeperError(f"no daemon serves {state.path}") from None


@click.command()
@options.json_and_state
def status(as_json: bool, state: StateDir) -> None:
    """Say whether the host's daemon is ready, and if not, why. Exits 0 if it is, else 1."""
    try:
        with connect(state) as client:
            found = _status_from(client)
            marks = Counter(sorted(mark for row in sandboxes.listed(client) for mark in row.sandbox.marks))
    except GatekeeperError:
        if as_json:
            print_json({"ready": False, "processes": []})
        raise
    page = next((process.page for process in found.processes if process.page), None)
    replicas = found.hub_replicas
    if as_json:
        fields = {name: value for name, value in msgspec.to_builtins(found).items() if name != "message"}
        print_json(fields | {"page": page, "hub_replicas": replicas, "marks": marks})
    else:
        click.echo(f"{'ready' if found.ready else 'not ready'}: gatekeeper {found.version} on {found.node}")
        click.echo(f"policy      {found.policy}\nsandboxes   {found.sandboxes}")
        if marks:
            say(f"marks       {', '.join(f'{mark} ({count})' for mark, count in marks.items())}")
        if page:
            click.echo(f"approvals   {page}")
        if replicas is not None:
            click.echo(f"hub         {f'connected to {counted(replicas, "replica")}' if replicas else 'not connected'}")
        for export in (export for process in found.processes for export in process.exports):
            say(f"export      {_export_line(export)}")
        for pods in (process.pods for process in found.processes if process.pods):
            say(
                f"pods        {pods.unguarded} unguarded, {pods.waiting} waiting",
                *(f"  {each}" for each in pods.causes),
            )
        if found.warning:
            click.echo(found.warning)
        if found.disk_warning:
            say(f"warning: {found.disk_warning}")
        if found.reload_problem:
            say(f"the last reload failed: {found.reload_problem}")
        for process in found.processes:
            say(f"{process.role:<11} pid {process.pid}", *(f"  {problem}" for problem in process.problems))
    sys.exit(0 if found.ready else 1)


def _status_from(client: Client) -> Status:
    began = time.monotonic()
    try:
        return client.call(GetStatus(), Status, _STATUS_SECONDS)
    except GatekeeperError:
        if time.monotonic() - began < _STATUS_SECONDS:
            raise
    raise GatekeeperError("the daemon's control process or its supervisor does not answer: it is stopped, or stuck")


def _export_line(state: ExportState) -> str:
    if state.is_standby:
        return f"{state.name}: another daemon of this state directory sends to it"
    parts = [
        f"{state.sent} sent",
        state.rejected and f"{state.rejected} rejected",
        state.backlog and f"{state.backlog} bytes wait",
        state.lag >= 1 and f"{state.lag:.0f} s behind",
        state.problem and f"failing: {state.problem}",
    ]
    return f"{state.name}: {', '.join(map(str, filter(None, parts)))}"


@click.command()
@click.argument("sandbox", required=False)
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Allow a host in a private run.")
@click.option("--passthrough", multiple=True, metavar="HOST[:PORT]", help="The same, with its TLS unopened.")
@click.option("--private", multiple=True, metavar="RANGE", help="Let its allowed hosts be in a private range.")
@options.state_dir
def reload(sandbox: str | None, state: StateDir, **given: tuple[str, ...]) -> None:
    """Have a daemon read its configuration again. A bad one changes nothing, and exits 2.

    That is the daemon of SANDBOX. Without one it is `serve`, or that of the only sandbox if flags are given or
    nothing serves. A private run keeps what its own flags and earlier reloads added.
    """
    flags = tuple((name, as_utf8(value)) for name in ("allow", "passthrough", "private") for value in given[name])
    _reload(_chosen(state, sandbox, has_flags=bool(flags)), cast(tuple[Flag, ...], flags))


def _chosen(state: StateDir, sandbox: str | None, *, has_flags: bool) -> Client:
    if sandbox is not None:
        return Client(sandboxes.find(state, sandbox)[0])
    if not has_flags:
        with suppress(NoDaemon):
            return Client(state.joined().serve_socket)
    daemons = {path for path, _ in sandboxes.running(state)}
    if len(daemons) > 1:
        raise UsageError("the running sandboxes have different rules. Name one: `gatekeeper ps` lists them.")
    return Client(daemons.pop()) if daemons else connect(state)


def _reload(client: Client, flags: tuple[Flag, ...] = ()) -> None:
    with client:
        outcome = client.call(Reload(sudo_user=sudo_user(), flags=flags), Reloaded, limits.RELOAD_SECONDS)
    if not outcome.is_loaded:
        raise UsageError(f"not reloaded; the old policy stays in force:\n{outcome.note}")
    click.echo(f"reloaded: policy {outcome.policy}")
    if outcome.note:
        warn(outcome.note)


@click.group()
def ca() -> None:
    """Work with the certificate authority."""


@ca.command()
@options.state_dir
def rotate(state: StateDir) -> None:
    """Make a new CA for new sandboxes, and reload. Running ones keep the CA that they trust."""
    from gatekeeper.daemon.supervisor import authorities  # slow to import

    state.check_format()
    try:
        authorities.rotate(state)
        Client(state.serve_socket).close()
    except FileNotFoundError:
        raise GatekeeperError(f"{state.path} has no CA of its own. To rotate one under `daemon.ca`, reload.") from None
    except OSError as error:
        raise state.unusable(error) from None
    except NoDaemon:
        click.echo("made a new CA")
        return
    click.echo("made a new CA")
    _reload(connect(state))
