"""The caller's side of `exec` and `stop`."""

import os
import select
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gatekeeper.ipc.client import Client
from gatekeeper.ipc.messages import running
from gatekeeper.ipc.messages.launch import recorded_command
from gatekeeper.ipc.wire import COMMAND_VERSION, CallFailed, Done
from gatekeeper.linux.files import sealed_file
from gatekeeper.linux.ownership import sudo_user
from gatekeeper.sandbox.bubblewrap import util_linux_program
from gatekeeper.sandbox.command import Command
from gatekeeper.sandbox.relay import Relay
from gatekeeper.sandbox.terminal import Terminals

_OF_THE_TERMINAL = (b"TERM", b"COLORTERM")


def execute(daemon: Path, sandbox: str, words: Sequence[str]) -> int:
    """Run a command in a running sandbox, and give its exit status."""
    with _connect(daemon, running.Exec(sandbox, recorded_command(words), sudo_user())) as run:

        def open_terminal() -> tuple[int, int]:
            opened = run.call(running.OpenTerminal(), running.Terminal)
            return opened.master.detach(), opened.slave.detach()

        terminals = Terminals(open_terminal)
        command = Command(terminals.slaves)
        line = msgspec.msgpack.encode(list(map(os.fsencode, command.words(util_linux_program("setsid"), words))))
        variables = {name: os.environb[name] for name in _OF_THE_TERMINAL if terminals.slaves and name in os.environb}
        run.call(running.Start(sealed_file(line), variables, command.take_descriptors()), Done)
        try:
            command.wait_until_ready("the command could not be started")
            with terminals.relaying():
                Relay(command, terminals).run([run.fileno()])
        finally:
            terminals.show_remaining_output()
        try:
            return run.receive().reply(running.Exited).status
        except CallFailed:
            raise CallFailed("the process that waited for the command was killed") from None


def stop(daemon: Path, sandbox: str, seconds: float) -> None:
    """End a run, and wait until it has finished with its workspace and gone."""
    with _connect(daemon, running.Stop(sandbox, sudo_user())) as run:
        select.select([run.call(running.End(seconds), running.RunProcess).pidfd], [], [])


def _connect(daemon: Path, message: running.Exec | running.Stop) -> Client:
    with Client(daemon) as client:
        return Client(client.call(message, running.Connection).socket.into_socket(), version=COMMAND_VERSION)
