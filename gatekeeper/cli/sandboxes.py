"""`ps`, `exec`, `stop`, `cut` and `detach`: the running sandboxes of every daemon in a state directory."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from gatekeeper.cli import options
from gatekeeper.cli.options import checked, print_json
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError, RunFailed, UsageError
from gatekeeper.core.text import printable
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import Cut, GetSandboxes, Listing, SandboxRow
from gatekeeper.ipc.messages.launch import Detach
from gatekeeper.ipc.wire import CallFailed, Done
from gatekeeper.linux.ownership import sudo_user
from gatekeeper.policy import values
from gatekeeper.policy.approval import timestamp


@click.command()
@options.json_and_state
def ps(as_json: bool, state: StateDir) -> None:
    """List the running sandboxes, oldest first. Other commands take the start of an id."""
    rows = [row for _, row in running(state)]
    if as_json:
        print_json(list(map(_as_json, rows)))
        return
    table = [["ID", "STARTED", "NETWORK", "USER", "PRINCIPAL", "LABELS", "MARKS", "COMMAND"]]
    for row in rows:
        box = row.sandbox
        user = f"{box.user}({box.sudo_user})" if box.sudo_user else box.user
        labels = ",".join(f"{key}={value}" for key, value in box.labels.items())
        command = f"pod {box.pod}" if box.pod else row.command
        cells = [box.id, timestamp(row.created), "cut" if row.cut else "on", user, box.principal]
        cells += [labels, ",".join(box.marks), command]
        table.append([printable(cell) or "-" for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        click.echo("  ".join(map(str.ljust, cells, widths)).rstrip())


@click.command(context_settings={"allow_interspersed_args": False})
@options.state_dir
@click.argument("sandbox")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(sandbox: str, command: tuple[str, ...], state: StateDir) -> None:  # noqa: A001
    """Run another command in a running sandbox, under the same confinement, and record it.

    Signals and the exit status are passed on, as by `run`. It ends when the sandbox does.
    """
    from gatekeeper.sandbox import exec_client  # slow to import

    command = command[1:] if command[0] == "--" else command
    if not command or command[0].startswith("-"):
        raise UsageError("expected: gatekeeper exec [OPTIONS] SANDBOX -- COMMAND...")
    try:
        status = exec_client.execute(*_find_run(state, sandbox, "exec"), command)
    except (GatekeeperError, OSError) as error:
        raise RunFailed(str(error)) from None
    sys.exit(status)


@click.command()
@click.argument("sandbox")
@click.option("--grace", metavar="TIME", default="10s", help="Kill what still runs after this long. Default: 10s.")
@options.state_dir
def stop(sandbox: str, grace: str, state: StateDir) -> None:
    """End a run: send its command SIGTERM, and wait until the workspace's changes are kept."""
    from gatekeeper.sandbox import exec_client  # slow to import

    seconds = 0 if grace in ("0", "0s") else checked("--grace", values.duration, grace)
    path, sandbox_id = _find_run(state, sandbox, "stop")
    exec_client.stop(path, sandbox_id, seconds)
    click.echo(f"stopped {sandbox_id}")


@click.command()
@click.argument("sandbox")
@click.option("--reason", metavar="TEXT", help="For the record and the alert.")
@click.option("--undo", is_flag=True, help="Give it its network back.")
@options.state_dir
def cut(sandbox: str, reason: str | None, undo: bool, state: StateDir) -> None:
    """End a sandbox's connections at once, and refuse all new ones. Its processes keep running."""
    reason = checked("--reason", values.plain_text, reason) if reason else ""
    path, row = find(state, sandbox)
    sandbox_id = row.sandbox.id
    with Client(path) as client:
        client.call(Cut(sandbox_id, not undo, reason, sudo_user()), Done)
    click.echo(f"{'restored' if undo else 'cut off'} {sandbox_id}")


@click.command()
@click.argument("sandbox")
@options.state_dir
def detach(sandbox: str, state: StateDir) -> None:
    """Release a sandbox. Its processes keep running, with no network."""
    path, row = find(state, sandbox)
    sandbox_id = row.sandbox.id
    with Client(path) as client:
        client.call(Detach(sandbox_id, sudo_user=sudo_user()), Done)
    click.echo(f"detached {sandbox_id}")


def listed(client: Client) -> list[SandboxRow]:
    """Those of one daemon's sandboxes that the caller may see."""
    return msgspec.json.decode(client.call(GetSandboxes(), Listing).rows.read_all(), type=list[SandboxRow])


def running(state: StateDir) -> list[tuple[Path, SandboxRow]]:
    """The sandboxes that the caller may see, oldest first, each with its daemon's socket."""
    found = []
    for path in (state.joined().serve_socket, *state.private_sockets()):
        try:
            with suppress(NoDaemon), Client(path) as client:
                found += [(path, row) for row in listed(client)]
        except CallFailed:
            if path.exists():  # otherwise that daemon has just stopped, as each private one does with its run
                raise
    return sorted(found, key=lambda pair: pair[1].created)


def find(state: StateDir, start: str) -> tuple[Path, SandboxRow]:
    """The daemon's socket and the row of the one sandbox whose id starts so."""
    found = [(path, row) for path, row in running(state) if start and row.sandbox.id.startswith(start)]
    if len(found) != 1:
        how_many = "more than one running sandbox has" if found else "no running sandbox has"
        raise GatekeeperError(f"{how_many} an id that starts with '{start}'; `gatekeeper ps` lists them")
    return found[0]


def _find_run(state: StateDir, start: str, verb: str) -> tuple[Path, str]:
    path, row = find(state, start)
    if row.attached:
        raise GatekeeperError(
            f"sandbox {row.sandbox.id} is attached: gatekeeper guards its network, and whatever made it confines its "
            f"processes. Use that, as in `podman {verb}`. `gatekeeper cut` ends its network."
        )
    return path, row.sandbox.id


def _as_json(row: SandboxRow) -> dict[str, Any]:
    identity = {name: value for name, value in msgspec.to_builtins(row.sandbox).items() if name != "invoker"}
    facts = {name: getattr(row, name) for name in ("command", "pid", "attached", "cut")}
    return identity | {"started": timestamp(row.created)} | facts
