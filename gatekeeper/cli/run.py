import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from gatekeeper.cli.options import checked, config_option, state_option
from gatekeeper.config import sandbox_schema, values
from gatekeeper.errors import GatekeeperError, UsageError
from gatekeeper.ipc.client import NoDaemon
from gatekeeper.ipc.messages import Claims
from gatekeeper.launcher import bubblewrap
from gatekeeper.launcher import run as launcher
from gatekeeper.launcher.private import private_daemon
from gatekeeper.launcher.spec import WORKSPACE, Account, Mount, Spec
from gatekeeper.state import StateDir

_PORT = click.IntRange(1, 65535)


class RunFailed(GatekeeperError):
    """gatekeeper's own failure, told apart from the command's."""

    exit_status = 125


@click.command(context_settings={"allow_interspersed_args": False})
@config_option(required=False)
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Allow a host, or *.domain. May be repeated.")
@click.option("--preset", multiple=True, metavar="NAME[:K=V,...]", help="Add a ready-made set of rules.")
@click.option("--secret", multiple=True, metavar="VAR@HOST[:PORT]", help="Allow a host, and broker a variable for it.")
@click.option("--host-port", multiple=True, metavar="N", type=_PORT, help="Lead localhost:N to the host's own.")
@click.option(
    "--publish", multiple=True, metavar="[HOST_PORT:]N", help="Show a port of the sandbox on the host's loopback."
)
@click.option("--private", multiple=True, metavar="RANGE", help="Let allowed hosts be in a private range.")
@click.option("--workspace", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Mount as /workspace.")
@click.option("--ro", multiple=True, metavar="SRC[:DEST]", help="Mount a path read-only.")
@click.option("--env", multiple=True, metavar="K[=V]", help="Set a variable, or pass on the caller's.")
@click.option("--label", multiple=True, metavar="K=V", help="Label the sandbox, for rules and records.")
@click.option("--principal", metavar="NAME", help="On whose behalf it runs. Default: the user, also under sudo.")
@click.option("--memory", metavar="SIZE", help="Limit its memory, as in 512M.")
@click.option("--pids", metavar="N", help="Limit its processes and threads.")
@click.option("--cpus", metavar="N", help="Limit its CPU time, as in 0.5 or 2.")
@click.option(
    "--cgroup-parent",
    metavar="DIR",
    envvar="GATEKEEPER_CGROUP_PARENT",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A cgroup v2 folder, delegated to you, in which to apply the limits.",
)
@click.option("--timeout", metavar="TIME", help="End the command after this long, as in 10m; exit 124.")
@state_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    config_file: Path | None,
    allow: Sequence[str],
    preset: Sequence[str],
    secret: Sequence[str],
    host_port: Sequence[int],
    publish: Sequence[str],
    private: Sequence[str],
    workspace: Path | None,
    ro: Sequence[str],
    env: Sequence[str],
    label: Sequence[str],
    principal: str | None,
    memory: str | None,
    pids: str | None,
    cpus: str | None,
    cgroup_parent: Path | None,
    timeout: str | None,
    state: StateDir,
    command: tuple[str, ...],
) -> None:
    """Run a command in a fresh sandbox.

    With -c, --allow, --preset, --secret, --host-port or --private it starts a daemon of its own. With none of
    them it joins the one that serves the state directory.
    """
    mounts = [Mount(workspace.resolve(), WORKSPACE, writable=True)] if workspace else []
    spec = Spec(
        command=command,
        claims=_claims(principal, label),
        account=Account.of_caller(),
        mounts=(*mounts, *map(Mount.read_only, ro)),
        environment=_environment(env),
        bounds=_bounds(memory=memory, pids=pids, cpus=cpus, timeout=timeout),
        cgroup_parent=cgroup_parent,
        published=_published(publish),
    )
    config = None
    if config_file or allow or preset or secret or private or host_port:
        from gatekeeper.config import flags, load, schema  # a joined run need not wait for this import

        config = load.load(config_file) if config_file else schema.Config()
        config = flags.with_flags(config, allow, private, host_port, secret, preset)
    try:
        bubblewrap.check_requirements()
        if config is None:
            sys.exit(launcher.run(spec, state.serve_socket, state))
        with private_daemon(config, config_file, state) as socket:
            sys.exit(launcher.run(spec, socket, state))
    except UsageError:
        raise
    except NoDaemon:
        raise RunFailed(
            f"no daemon serves {state.path}. Start one with `gatekeeper serve -c FILE`, "
            "or give this run its own rules with -c FILE or --allow HOST."
        ) from None
    except (GatekeeperError, OSError) as error:
        raise RunFailed(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(130)


def _bounds(**given: str | None) -> dict[str, float]:
    converters: dict[str, Callable[[str], float]] = {
        "memory": sandbox_schema.memory_bound,
        "pids": sandbox_schema.pids_bound,
        "cpus": sandbox_schema.cpus_bound,
        "timeout": sandbox_schema.time_bound,
    }
    return {name: checked(f"--{name}", converters[name], text) for name, text in given.items() if text is not None}


def _published(settings: Sequence[str]) -> dict[int, int]:
    found: dict[int, int] = {}
    for setting in settings:
        ports = setting.split(":")
        if len(ports) > 2 or not all(re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in ports):
            raise UsageError(f"--publish: expected a port, or HOST_PORT:SANDBOX_PORT, found '{setting}'")
        if found.setdefault(int(ports[0]), int(ports[-1])) != int(ports[-1]):
            raise UsageError(f"--publish: port {ports[0]} of the host is given twice")
    return found


def _claims(principal: str | None, labels: Sequence[str]) -> Claims:
    found: dict[str, str] = {}
    for label in labels:
        key, equals, value = label.partition("=")
        if not equals:
            raise UsageError(f"--label: expected KEY=VALUE, found '{label}'")
        if found.setdefault(checked("--label", values.identifier, key), value) != value:
            raise UsageError(f"--label: '{key}' is given two values")
        checked(f"--label {key}", values.plain_text, value)
    if principal is None and os.geteuid() == 0:
        principal = os.environ.get("SUDO_USER") or None
    return Claims(None if principal is None else checked("--principal", values.plain_text, principal), found)


def _environment(settings: Sequence[str]) -> dict[str, str]:
    found = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        checked("--env", values.variable, name)
        if not equals and name not in os.environ:
            raise UsageError(f"--env: {name} is not set here; to give it a value, write {name}=VALUE")
        found[name] = value if equals else os.environ[name]
    return found
