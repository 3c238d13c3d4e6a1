"""The life of one sandboxed command."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import printable, span
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.launch import Prepare, Provisions
from gatekeeper.linux import beneath
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy import sandbox_schema
from gatekeeper.sandbox import environment, missing, runtimes
from gatekeeper.sandbox.bounds import Bounds, bounded
from gatekeeper.sandbox.contents import Contents, prepared
from gatekeeper.sandbox.daemon_link import DaemonLink
from gatekeeper.sandbox.exec_server import serving_exec
from gatekeeper.sandbox.mounts import copying, hiding, mount_points
from gatekeeper.sandbox.mounts.masking import Redactor
from gatekeeper.sandbox.notices import InfoReport, Notices, spent_line, tell
from gatekeeper.sandbox.publishing import published
from gatekeeper.sandbox.relay import Relay
from gatekeeper.sandbox.request import RunRequest
from gatekeeper.sandbox.review.location import store_folder
from gatekeeper.sandbox.runtimes import Sandbox
from gatekeeper.sandbox.spec import Spec
from gatekeeper.sandbox.terminal import Terminals, new_terminal

TIMED_OUT = 124
_FAILED = 125
_NOT_FOUND = 127


def run(request: RunRequest, socket: Path, state: StateDir, report: InfoReport) -> int:
    """Run the command attached to the daemon on this socket, and give its exit status."""
    terminals = Terminals(partial(new_terminal, request.account))
    notices = Notices(state, deferred=terminals.has_screen)
    link = DaemonLink(socket, notices)
    spec, provisions = _prepare(request, link)
    store = store_folder(state)
    hidden = [*provisions.hidden_paths, str(store), *_other_daemons_paths(spec, socket, state)]
    provisions = replace(provisions, hidden_paths=hidden)
    redact = Redactor(socket, spec.claims)
    with prepared(spec, provisions, store, redact) as contents, bounded(spec, provisions.defaults) as bounds:
        redact.tell_of_unread(contents.workspace.unread if contents.workspace else ())
        sandbox = runtimes.chosen(spec.runtime, bool(spec.image)).Sandbox(
            contents, provisions, bounds, terminals.slaves
        )
        announce = partial(report.started, socket=socket, state=state)
        status = _run_to_end(sandbox, contents, bounds, link, terminals, socket, announce)
        notices.finish()
        if bounds.ran_out_of_memory():
            tell(f"a process was killed at the memory limit of {bounds.enforced['memory'] / 2**20:g}M")
        if contents.workspace:
            outcome = contents.workspace.finish()
            redact.tell_of_unread(outcome.unread)
            for message in outcome.messages:
                tell(message)
            status = _FAILED if outcome.failed else status
    if status is None:
        tell(f"the command was ended at its time limit of {span(bounds.enforced['timeout'])}")
    if link.totals is not None and (link.totals.calls or spec.max_spend is not None):
        tell(spent_line(link.totals, spec.max_spend))
    return TIMED_OUT if status is None else status


def _prepare(request: RunRequest, link: DaemonLink) -> tuple[Spec, Provisions]:
    claims = request.claims(sandbox_schema.Sandbox())
    provisions = link.prepare(claims)
    spec = request.spec(provisions.defaults)
    if spec.claims != claims:  # default labels can bring more placeholders
        provisions = link.prepare(spec.claims)
    if provisions.warning:
        tell(provisions.warning)
    if provisions.page:
        tell(f"the approval page is at {provisions.page}")
    return spec, provisions


def _other_daemons_paths(spec: Spec, socket: Path, state: StateDir) -> list[str]:
    """The default state directories, and the secrets of the `serve` whose state directory a private run shares."""
    paths = [os.path.realpath(path) for path in hiding.default_state_folders(spec.account) if os.access(path, os.F_OK)]
    if socket != state.serve_socket and (spec.mounts or spec.copies):
        try:
            with Client(state.serve_socket) as client:
                paths += client.call(Prepare(replace(spec.claims, marks=())), Provisions).hidden_paths
        except NoDaemon:
            pass
        except GatekeeperError as error:
            raise GatekeeperError(f"cannot ask the daemon of {state.path} which files to hide: {error}") from None
    return paths


def _confirm_mounts(sandbox: Sandbox, contents: Contents, root: Descriptor) -> None:
    """Raise if a source was replaced between its check and its mount."""
    spec = contents.spec
    on_top = {mount.target: mount for mount in spec.mounted()}
    whole = tuple(mount for mount in spec.mounts if on_top[mount.target] not in sandbox.views)
    whole = tuple(mount for mount in whole if mount.source not in contents.masked)
    overlays = contents.workspace.views if contents.workspace else {}
    mount_points.confirm(replace(spec, mounts=whole), root, overlays)
    for mount, view in sandbox.views.items():
        if spec.is_overlaid(mount.source):
            continue
        covers = [target for target, other in on_top.items() if other != mount and target.is_relative_to(mount.target)]
        for path in view.entries:
            target = mount.target / path.relative_to(mount.source)
            if not any(map(target.is_relative_to, covers)):
                with suppress(PermissionError):  # the command cannot reach it either
                    if (shown := beneath.status(root, target)) and not stat.S_ISLNK(shown.st_mode):
                        overlaid = mount_points.as_shown(path, overlays) if spec.is_overlaid(path) else None
                        view.confirm(path, shown, overlaid)


def _fill(sandbox: Sandbox, contents: Contents) -> str | None:
    """Check the mounts and make the copies. Gives what to say if the command turns out to be missing."""
    spec, root = contents.spec, sandbox.open_root()
    _confirm_mounts(sandbox, contents, root)
    copying.copy_in(spec, root, contents.hidden, contents.masked)
    if spec.image:  # the host's programs are no cure
        return None
    return missing.explain(spec.command[0], environment.variables(spec, {})["PATH"], root, spec.account)


def _run_to_end(
    sandbox: Sandbox,
    contents: Contents,
    bounds: Bounds,
    link: DaemonLink,
    terminals: Terminals,
    socket: Path,
    announce: Callable[[str], None],
) -> int | None:
    """Attach, release and supervise the command. Gives its exit status, or None if its time ran out."""
    spec, status = contents.spec, None
    try:
        namespace = sandbox.wait_until_ready()
        advice = _fill(sandbox, contents)
        sandbox_id = link.attach(contents, bounds, namespace.copy(), sandbox.open_resident())
        if contents.workspace:
            contents.workspace.begin(sandbox_id, sandbox.open_init())
        with (
            published(spec.published, namespace, sandbox_id, socket),
            serving_exec(sandbox, sandbox_id, socket),
            terminals.relaying(),
        ):
            relay = Relay(sandbox.command, terminals)
            announce(sandbox_id)
            endings = [sandbox.process.fileno(), *([contents.workspace.fileno()] if contents.workspace else [])]
            in_time = relay.run(endings, bounds.start_clock(sandbox.process), link)
        status = sandbox.stop() if in_time else TIMED_OUT
    finally:
        sandbox.stop()
        terminals.show_remaining_output()
        link.detach(status)
    if status == _NOT_FOUND and advice:
        tell(printable(advice))
    return status if in_time else None
