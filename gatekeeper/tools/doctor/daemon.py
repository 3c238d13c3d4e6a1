"""The daemon that serves the state directory, if one does."""

from gatekeeper import __version__
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.client import Client, NoDaemon
from gatekeeper.ipc.messages.commands import GetStatus, Status
from gatekeeper.policy import schema
from gatekeeper.policy.compiled import Policy
from gatekeeper.tools.doctor.check import Check


def check(state: StateDir, config: schema.Config | None) -> Check:
    restart = "Read its standard error or journal, then restart it."
    try:
        with Client(state.joined().serve_socket) as client:
            status = client.call(GetStatus(), Status)
    except NoDaemon:
        cure = "To share one among sandboxes, start `gatekeeper serve -c FILE`."
        return Check("daemon", "skip", "none is running, and `run` with rules of its own needs none", cure)
    except GatekeeperError as error:
        return Check("daemon", "fail", str(error), f"Run as its owner. If it does not answer: {restart.lower()}")
    if problems := [f"{process.role}: {problem}" for process in status.processes for problem in process.problems]:
        return Check("daemon", "fail", "; ".join(problems), "Remove the cause. The daemon then recovers by itself.")
    if not status.ready:
        return Check("daemon", "fail", "it runs, and one of its processes is not ready", restart)
    if status.disk_warning:
        return Check("daemon", "warn", status.disk_warning, "Free some room, or set `records.keep_size`.")
    if status.version != __version__:
        return Check("daemon", "warn", f"it is version {status.version}, and this is {__version__}", "Restart it.")
    if config is not None and status.policy != Policy(config).digest:
        return Check(
            "daemon", "warn", f"it has another policy, {status.policy}", "Reload or restart it with this file."
        )
    if status.warning:
        return Check("daemon", "warn", status.warning, "Change its configuration, unless that is intended.")
    return Check("daemon", "ok", f"ready, with policy {status.policy}")
