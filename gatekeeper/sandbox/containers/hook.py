"""The OCI hook. The runtime calls it once the namespaces exist, and starts the command only if it succeeds.

Which daemon it asks is fixed where it is installed. A container's own settings choose nothing but the ticket, and
the ports that are published with it.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.core.text import printable
from gatekeeper.ipc.messages.launch import Attach, Attached, Claims, Container
from gatekeeper.linux import beneath
from gatekeeper.linux.files import replace_whole
from gatekeeper.sandbox import publishing
from gatekeeper.sandbox.containers import trust_store
from gatekeeper.sandbox.environment import TRUST_BUNDLE
from gatekeeper.sandbox.foreign import attachment

ANNOTATION = "gatekeeper.ticket"

_PERMIT = "gatekeeper-permit"
_PERMIT_BYTES = 32 * 1024


class _State(msgspec.Struct):
    """What a runtime tells a hook about its container."""

    pid: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    bundle: str
    id: str = ""
    annotations: dict[str, str] = {}


class _Process(msgspec.Struct):
    """The `process` of an OCI configuration."""

    args: list[str] = []


class _Root(msgspec.Struct):
    """The `root` of an OCI configuration."""

    path: str = ""
    readonly: bool = False


class _Mount(msgspec.Struct):
    """One of the `mounts` of an OCI configuration."""

    destination: str = ""


class _Linux(msgspec.Struct, rename="camel"):
    """The `linux` of an OCI configuration."""

    mount_label: str = ""


class _Config(msgspec.Struct):
    """The part of an OCI configuration that is read."""

    process: _Process = msgspec.field(default_factory=_Process)
    root: _Root = msgspec.field(default_factory=_Root)
    mounts: list[_Mount] | None = None
    linux: _Linux = msgspec.field(default_factory=_Linux)


def definition(state: StateDir) -> dict[str, Any]:
    """The file for a hooks directory, naming this installation and this state directory."""
    found: dict[str, Any] = json.loads(Path(__file__).with_name("oci-hook.json").read_bytes())
    # -P, because the runtime chooses the working directory, and nothing may be imported from there.
    words = [sys.executable, "-P", "-m", "gatekeeper", "hook", "--state-dir", str(state.path)]
    found["hook"] |= {"path": sys.executable, "args": words}
    return found


def annotation(ticket: str, publish: Sequence[str]) -> str:
    """The ports are in the ticket's annotation, since an image could add another one."""
    return "+".join([ticket, *publish])


def run_hook(runtime_state: bytes, attach: Callable[[Attach], Attached], daemon: Path) -> None:
    """Has a container attached, given what the runtime writes to a hook's standard input."""
    try:
        container = msgspec.json.decode(runtime_state, type=_State)
    except ValueError as error:
        raise UsageError(f"standard input is not the state of a container that is being created: {error}") from None
    ticket, *publish = container.annotations.get(ANNOTATION, "").split("+")
    if not re.fullmatch(r"[0-9a-f]{1,64}", ticket):
        raise GatekeeperError(
            f"the container has no ticket in its annotation {ANNOTATION}; `gatekeeper container-args` gives one"
        )
    path = Path(container.bundle, "config.json")
    try:  # the process itself is still the runtime's
        config = msgspec.json.decode(path.read_bytes(), type=_Config)
    except (OSError, ValueError, RecursionError) as error:
        raise GatekeeperError(f"cannot read the container's command from {path}: {error}") from None
    try:
        ports = publishing.port_map(publish)
    except ValueError as error:
        raise GatekeeperError(f"the annotation {ANNOTATION} has a bad port: {printable(str(error))}") from None
    request = attachment(Claims(None, {}), pid=container.pid, ticket=ticket, command=config.process.args)
    request = replace(request, launch=replace(request.launch, published=ports, container=container.id[:256] or None))
    namespace, process = request.namespace.copy(), request.process and request.process.copy()
    with publishing.listening(ports) as listeners:  # first, so that a port in use does not cost the ticket
        sandbox = _attach_with_permit(request, container, ticket, attach)
        if listeners and process:
            publishing.start_publisher(listeners, namespace, sandbox, daemon, process)
    mounted = [mount.destination for mount in config.mounts or ()]
    # Under SELinux the container could not read a layer that lacks its label.
    if TRUST_BUNDLE in mounted and not (config.root.readonly or config.linux.mount_label):
        with suppress(OSError, ValueError):  # its clients are served by the mounted bundle all the same
            trust_store.make_replaceable(container.pid, Path(container.bundle, config.root.path).absolute(), mounted)


def _attach_with_permit(request: Attach, container: _State, ticket: str, attach: Callable[[Attach], Attached]) -> str:
    """Attach a container, and give its sandbox's id. Its permit lies in its bundle, which lasts as long as it does."""
    bundle, kept = Path(container.bundle).resolve(), b""
    name = hashlib.sha256(json.dumps([container.id, str(bundle)]).encode()).hexdigest()
    with suppress(OSError):
        file = beneath.open_file(beneath.absolute(bundle), _PERMIT)
        kept = os.read(file.fileno(), _PERMIT_BYTES)
    used, _, permit = kept.decode(errors="replace").partition("\n")
    attached = attach(replace(request, container=Container(name, permit if used == ticket else None)))
    if used != ticket and attached.permit:
        with suppress(OSError):  # it then starts only this once
            replace_whole(bundle / _PERMIT, f"{ticket}\n{attached.permit}".encode(), 0o600)
    return attached.sandbox
