"""A daemon for one run. It ends when the run does, however that happens."""

import os
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import imports
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.ipc.wire import Failure, Message, Packet
from gatekeeper.linux.files import Descriptor, sealed_file

if TYPE_CHECKING:
    from gatekeeper.daemon.supervisor.loaded_config import AddFlags
    from gatekeeper.policy.schema import Config

type Configure = Callable[[], tuple[Config, AddFlags]]


class _Started(Message, frozen=True):
    """The daemon's word: its control socket's path, or what is wrong with the flags or the configuration."""

    socket: bytes = b""
    mistake: Descriptor | None = None  # its text, which may be long and may quote a word that is not UTF-8


@contextmanager
def private_daemon(configure: Configure, config_file: Path | None, state: StateDir) -> Iterator[Path]:
    """Start a daemon, and give its control socket.

    The daemon calls `configure` while its workers start. That gives its configuration, and the function that at a
    reload adds to what the file then says.
    """
    lifeline, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid == 0:
        lifeline.close()
        _serve(configure, config_file and config_file.absolute(), state, far)
    far.close()
    try:
        packet = Packet.receive(lifeline)
        if packet is None:
            raise GatekeeperError("the daemon ended before it was ready")
        if (started := packet.reply(_Started)).mistake is not None:
            raise UsageError(started.mistake.read_all().decode(errors="surrogatepass"))
        yield Path(os.fsdecode(started.socket))
    finally:
        lifeline.close()
        os.waitpid(pid, 0)


def _serve(configure: Configure, config_file: Path | None, state: StateDir, lifeline: socket.socket) -> NoReturn:
    def announce(path: Path) -> None:
        Packet.of("reply", 0, _Started(os.fsencode(path))).send(lifeline)

    try:
        try:
            with imports.lasting():
                from gatekeeper.daemon.supervisor.spawning import Forker

                forker = Forker()
                try:
                    config, add_flags = configure()
                except UsageError as error:
                    forker.close()
                    mistake = sealed_file(str(error).encode(errors="surrogatepass"))
                    Packet.of("reply", 0, _Started(mistake=mistake)).send(lifeline)
                    os._exit(0)
                from gatekeeper.daemon.supervisor.daemon import run_daemon
                from gatekeeper.daemon.supervisor.loaded_config import Source
            os.setsid()  # Ctrl-C is for the command
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            run_daemon(config, Source(config_file, add_flags), state, announce, lifeline.fileno(), forker=forker)
        except GatekeeperError as error:
            Packet.of("failure", 0, Failure.of(error)).send(lifeline)
    except (BrokenPipeError, KeyboardInterrupt):
        pass  # the run has gone already
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
