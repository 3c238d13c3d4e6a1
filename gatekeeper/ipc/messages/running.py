"""For `exec` and `stop`. The daemon checks and records each, and then connects its caller to the sandbox's `run`."""

from typing import Annotated

from msgspec import Meta

from gatekeeper.ipc.messages.fields import Id, Name
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor

# To the daemon.


class TakeCallers(Message, frozen=True):
    """Asks for a sandbox's NewCaller calls on this connection."""

    sandbox: Id


class Exec(Message, frozen=True):
    """Asks for a Connection over which to start one command."""

    sandbox: Id
    command: Annotated[list[Annotated[str, Meta(max_length=1024)]], Meta(max_length=128)]  # for the record
    sudo_user: Name | None = None  # believed only of root
    by: Name | None = None  # control fills it in


class Stop(Message, frozen=True):
    """Asks for a Connection over which to end the run."""

    sandbox: Id
    sudo_user: Name | None = None  # believed only of root
    by: Name | None = None  # control fills it in


# From the daemon.


class Connection(Message, frozen=True):
    """The caller's end of a socket."""

    socket: Descriptor


class NewCaller(Message, frozen=True):
    """The run's end of that socket, and which of the two was recorded."""

    socket: Descriptor
    is_exec: bool


# Between the caller and the run. They have the control socket's version, since a run can outlive an upgrade.


class OpenTerminal(Message, frozen=True):
    """Asks for a Terminal."""


class Terminal(Message, frozen=True):
    """One of the sandbox's own pseudo-terminals."""

    master: Descriptor
    slave: Descriptor


class Start(Message, frozen=True):
    """Starts the command. It is answered twice: with Done, and at its end with Exited."""

    words: Descriptor  # a msgpack list, which may be larger than a message
    variables: dict[bytes, bytes]  # in place of the sandbox's own
    streams: Annotated[list[Descriptor], Meta(min_length=4, max_length=4)]  # its descriptors from 0 on


class Exited(Message, frozen=True):
    """The command's exit status."""

    status: Annotated[int, Meta(ge=0, le=255)]


class End(Message, frozen=True):
    """Has the sandbox's command asked to end, and everything killed after some seconds."""

    seconds: float


class RunProcess(Message, frozen=True):
    """The reply to End: the process of `run`, for the caller to wait for."""

    pidfd: Descriptor
