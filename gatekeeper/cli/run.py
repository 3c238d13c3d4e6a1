"""`run`: a command in a fresh sandbox. Its imports are kept light, since every sandbox waits for them."""

import os
import pwd
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from gatekeeper.cli import options
from gatekeeper.cli.options import checked, parse_labels, parse_marks
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import imports
from gatekeeper.core.errors import GatekeeperError, RunFailed, UsageError
from gatekeeper.ipc.client import NoDaemon
from gatekeeper.linux import namespaces
from gatekeeper.policy import sandbox_schema, values
from gatekeeper.sandbox import run as launcher
from gatekeeper.sandbox import runtimes
from gatekeeper.sandbox.notices import InfoReport
from gatekeeper.sandbox.request import RunRequest
from gatekeeper.sandbox.spec import WORKSPACE, Account

if TYPE_CHECKING:
    from gatekeeper.daemon.supervisor.loaded_config import AddFlags
    from gatekeeper.policy.schema import Config


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--agent", metavar="NAME", help="Run claude, codex, gemini, opencode, aider, or a profile's agent.")
@click.option("--image", metavar="IMAGE", help="Run it in a podman container of this image.")
@click.option(
    "--runtime", type=click.Choice(runtimes.NAMES), default="native", help="With gvisor, it runs on gVisor's kernel."
)
@options.config()
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Allow a host or *.domain, on 80 and 443.")
@click.option("--passthrough", multiple=True, metavar="HOST[:PORT]", help="Allow a host, and leave its TLS unopened.")
@click.option("--preset", "uses", multiple=True, metavar="NAME[:K=V,...]", help="Add a ready-made set of rules.")
@click.option(
    "--secret", "secrets", multiple=True, metavar="VAR[:HEADER]@HOST[:PORT][/PATH]", help="Broker a variable."
)
@click.option("--host-port", "host_ports", multiple=True, metavar="N", help="Lead localhost:N to the host's own.")
@options.publish
@click.option("--private", multiple=True, metavar="RANGE", help="Let allowed hosts be in a private range.")
@click.option("--workspace", metavar="DIR", help="Work in this folder, holding back what could run code here.")
@click.option("--git/--no-git", default=None, help="Add the workspace's repository, even one around it; or add none.")
@click.option("--toolchains/--no-toolchains", default=None, help="Show the toolchains on your PATH. On by default.")
@click.option("--review/--no-review", default=None, help="Hold changes to the workspace for `gatekeeper changes`.")
@click.option("--ro", multiple=True, metavar="SRC[:DEST]", help="Mount a path read-only.")
@click.option("--rw", multiple=True, metavar="SRC[:DEST]", help="Mount a path writable, with nothing held back.")
@click.option("--copy", multiple=True, metavar="SRC[:DEST]", help="Give it a copy of a path, gone after the run.")
@click.option("--home", metavar="DIR", help="Keep its home in this folder.")
@click.option("--force-mount", multiple=True, metavar="PATH", help="Accept sockets and credentials at or in this path.")
@click.option("--env", multiple=True, metavar="K[=V]", help="Set a variable or pass on yours. A placeholder wins.")
@options.label
@options.principal
@options.mark
@click.option("--memory", metavar="SIZE", help="Limit its memory, as in 512M.")
@click.option("--pids", metavar="N", help="Limit its processes and threads.")
@click.option("--cpus", metavar="N", help="Limit its CPU time, as in 0.5 or 2.")
@options.cgroup_parent
@click.option("--timeout", metavar="TIME", help="End the command after this long, as in 10m; exit 124.")
@click.option("--max-spend", metavar="USD", help="Refuse its calls to models once they have cost this much.")
@click.option("--info-fd", metavar="N", type=click.IntRange(3, 2**31 - 1), help="Write its id there, as JSON.")
@options.state_dir
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(info_fd: int | None, **given: Any) -> None:
    """Run a command in a fresh sandbox.

    With -c, --allow, --passthrough, --preset, --secret, --host-port or --private it starts a daemon of its own.
    With none of them it joins the one that serves the state directory. Signals are passed on.

    --agent works in the current folder, and needs no command. If no daemon serves, it starts one of its own too.

    --image takes an image that podman has already. With no command, it runs the image's own.

    Each distinct refusal is told once on standard error, or at a terminal summed up at exit. Those of low severity are
    left out, but for a client that may have rejected the certificate.
    """
    if not given["command"] and given["agent"] is None and given["image"] is None:
        raise click.UsageError("Missing argument 'COMMAND...'.")
    report = InfoReport(info_fd)
    try:
        status = _run(report, **given)
    except GatekeeperError as error:
        report.failed(str(error))
        raise
    os._exit(status)  # all is released and nothing is buffered, so the caller need not wait for Python to tidy up


def _run(report: InfoReport, config_file: Path | None, state: StateDir, command: tuple[str, ...], **given: Any) -> int:
    rules = {name: given.pop(name) for name in ("allow", "passthrough", "uses", "secrets", "host_ports", "private")}
    name, runtime, image = (given.pop(key) for key in ("agent", "runtime", "image"))
    chosen = runtimes.chosen(runtime, image is not None)
    most = _max_spend(given.pop("max_spend"))
    request = RunRequest(command, Account.of_caller(), _sandbox_flags(**given), runtime, max_spend=most)
    if image is not None:
        request = _in_image(request, image, has_agent=name is not None)
    is_private = bool(config_file or any(rules.values()))
    direct = (text.rpartition(":")[0] for text in request.flags.rw if text.endswith(f":{WORKSPACE}"))
    workspace = request.flags.workspace or next(direct, None)
    agent = None
    if name is not None:
        with imports.lasting():
            from gatekeeper.sandbox.agents.launch import Agent

        agent, workspace = Agent(name, request, workspace), workspace or "."
        request, rules["uses"] = agent.request, (*agent.profile.presets, *rules["uses"])
        is_private = is_private or not os.access(state.joined().serve_socket, os.F_OK)
    request.check()

    def configure() -> "tuple[Config, AddFlags]":
        from gatekeeper.sandbox.flags import additions  # only a private daemon waits for this

        base = additions.base(config_file)
        rules["host_ports"] = [checked("--host-port", values.port_range, text) for text in rules["host_ports"]]
        add_flags = additions.for_run(base, workspace=workspace, **rules)
        add_flags = agent.wrap_flags(add_flags, base) if agent else add_flags
        return add_flags(base, ()), add_flags

    try:
        try:
            chosen.check_requirements()
        except GatekeeperError:
            if is_private:
                configure()  # a mistake in the flags or the file is reported before what the host lacks
            raise
        if not is_private:
            state = state.joined()
            _refuse_an_ordinary_users_daemon(state)
            return launcher.run(
                agent.request_for(state.serve_socket) if agent else request, state.serve_socket, state, report
            )
        from gatekeeper.sandbox.private import private_daemon

        with private_daemon(configure, config_file, state) as socket:
            return launcher.run(agent.request_for(socket) if agent else request, socket, state, report)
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
        return 130


def _max_spend(text: str | None) -> str | None:
    if text is None:
        return None
    from gatekeeper.policy.rule_values import money

    return checked("--max-spend", money, text)


def _in_image(request: RunRequest, name: str, *, has_agent: bool) -> RunRequest:
    from gatekeeper.sandbox.containers import podman

    try:
        image = podman.inspect(name)
    except UsageError:
        raise
    except GatekeeperError as error:
        raise RunFailed(str(error)) from None
    if not (has_agent or request.command or image.command):
        raise UsageError(f"the image {name} has no command of its own, so give one after --")
    return replace(request, image=image, command=request.command or (() if has_agent else image.command))


def _refuse_an_ordinary_users_daemon(state: StateDir) -> None:
    """Stop root from joining a daemon that has no right to set up the network of root's sandboxes."""
    if not namespaces.is_real_root() or not state.serve_socket.exists():
        return
    if owner := state.serve_socket.stat().st_uid:
        try:
            name = pwd.getpwuid(owner).pw_name
        except KeyError:
            name = f"user {owner}"
        raise GatekeeperError(
            f"the daemon of {state.path} belongs to {name}, and cannot serve a sandbox of root's. "
            "Run this as that user, without sudo."
        )


def _sandbox_flags(label: Sequence[str], mark: Sequence[str], **given: Any) -> sandbox_schema.Sandbox:
    switches = {key: given.pop(key) for key in ("review", "git", "toolchains")}
    paths = "cgroup_parent", "workspace", "home", "ro", "rw", "copy", "force_mount"
    checks = {
        **sandbox_schema.BOUNDS,
        **dict.fromkeys(paths, sandbox_schema.path),
        "env": sandbox_schema.variable_setting,
        "publish": sandbox_schema.port_pair,
        "principal": values.plain_text,
    }
    found: dict[str, Any] = {}
    for key, value in given.items():
        check = partial(checked, f"--{key.replace('_', '-')}", checks[key])
        if value is not None:
            found[key] = tuple(map(check, value)) if isinstance(value, tuple) else check(value)
    return sandbox_schema.Sandbox(labels=parse_labels(label), marks=parse_marks(mark), **switches, **found)
