"""A command in gVisor has no process on the host. A stand-in takes its signals, and exits with its status."""

import ctypes
import json
import mmap
import os
import select
import shlex
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.sandbox import command
from gatekeeper.sandbox.bubblewrap import util_linux_program
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.gvisor import runsc
from gatekeeper.sandbox.gvisor.kernel import ClientSpawner, Log
from gatekeeper.sandbox.gvisor.streams import Streams
from gatekeeper.sandbox.relay import GROUP_SIGNALS, PROCESS_SIGNALS

_SCRIPT, _PROCESS, _FIRST_STREAM = 4, 5, 6  # descriptors, after the command's socket
_FAILED, _KILLED = 125, 128 + signal.SIGKILL
_UNMAPPED = 65534  # the group of a file, as gVisor sees it, if that is not the user's own


class StandIns:
    """Starts commands in gVisor's kernel. `init` is the pipe to its first process."""

    def __init__(
        self, spawner: ClientSpawner, init: Descriptor, contents: Contents, variables: Mapping[str, str]
    ) -> None:
        self._spawner = spawner
        self._init = init
        self._contents = contents
        self._variables = variables
        self.open_terminal = spawner.open_terminal

    def descriptors(self) -> list[int]:
        return [self._init.fileno(), *self._spawner.descriptors()]

    def start(
        self,
        words: Sequence[bytes],
        variables: Mapping[bytes, bytes],
        streams: Sequence[Descriptor],
        sandbox: Descriptor | None = None,
    ) -> int:
        """Start a command's `words`, and give its stand-in's pid. The process `sandbox` is killed when it ends."""
        if pid := os.fork():
            return pid
        status = _FAILED
        try:
            if sandbox:
                syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
            kept = [*(each.fileno() for each in (*streams, sandbox) if each), *self.descriptors()]
            syscalls.detach_helper(b"gk-gvisor", kept)
            syscalls.replace_command_line(b"gk-gvisor")
            status = self._stand_in(words, variables, streams, sandbox)
        except (OSError, GatekeeperError) as error:
            _tell(streams[2], str(error))
        finally:
            os._exit(status)

    def _stand_in(
        self,
        words: Sequence[bytes],
        variables: Mapping[bytes, bytes],
        files: Sequence[Descriptor],
        sandbox: Descriptor | None,
    ) -> int:
        *standard, caller = files
        terminal = next((file for file in standard if os.isatty(file.fileno())), None)
        streams = Streams({n: file for n, file in enumerate(standard) if not _is_same_terminal(file, terminal)})
        log, (near, far) = Log(), socket.socketpair()
        guest = _Guest(near, self._init, is_job=command.is_job(words))
        with far:
            start = partial(self._start_client, terminal, log, far, self._script(words, variables, streams), streams)
            keeper = _fork_keeper(start, log, guest, sandbox)
        for number in self._spawner.descriptors():  # or they would keep the sandbox's mounts
            os.close(number)
        if not guest.wait_until_ready():
            os.waitpid(keeper, 0)
            raise GatekeeperError(f"gVisor could not start the command: {log.text() or 'it was killed'}")
        streams.start()
        guest.relay(socket.socket(fileno=caller.detach()), Descriptor(syscalls.pidfd_open(keeper)))
        status = command.status_of(keeper)
        if error := streams.finish():
            _tell(standard[2], f"cannot write the command's output: {error.strerror}")
            return status or _FAILED
        if status and log.text():
            _tell(standard[2], "gVisor's kernel has ended, and the command with it")
            return _KILLED
        return status

    def _start_client(
        self, terminal: Descriptor | None, log: Log, far: socket.socket, script: bytes, streams: Streams
    ) -> int:
        account, shell = self._contents.spec.account, ["/bin/sh", "-c", f". /proc/self/fd/{_SCRIPT}"]
        # gVisor knows the user as 0. A user namespace inside it gives the command and its files their real ids.
        ids = [util_linux_program("unshare"), f"--map-user={account.uid}", f"--map-group={account.gid}"]
        process = runsc.process([*ids, *shell], ["CAP_SETFCAP"]) if account.uid else runsc.process(shell)
        process["terminal"] = terminal is not None
        if os.geteuid() and set(os.getgroups()) - {account.gid}:
            process["user"]["additionalGids"] = [_UNMAPPED]
        passed = [(n, n) for n in (command.SOCKET, _SCRIPT, *range(_FIRST_STREAM, _FIRST_STREAM + len(streams.given)))]
        passed += [(0, 1), (0, 2)] if terminal else []
        flags = [f"--process=/proc/self/fd/{_PROCESS}", *(f"--pass-fd={host}:{guest}" for host, guest in passed)]
        files = [terminal or Descriptor(os.open(os.devnull, os.O_RDONLY)), log.file, log.file, Descriptor(far.detach())]
        files += [sealed_file(script), sealed_file(json.dumps(process).encode()), *streams.given.values()]
        return self._spawner.start(runsc.command_line(self._contents, "exec", *flags), {}, files)

    def _script(self, words: Sequence[bytes], variables: Mapping[bytes, bytes], streams: Streams) -> bytes:
        """Arguments and variables need not be UTF-8, so they cannot be in runsc's JSON."""
        os.umask(mask := os.umask(0))
        moves = [f"{stream}<&{place} {place}<&-" for place, stream in enumerate(streams.given, _FIRST_STREAM)]
        settings = {**self._variables, **{os.fsdecode(name): os.fsdecode(text) for name, text in variables.items()}}
        line = ["env", "-i", "--", *map("=".join, settings.items()), *map(os.fsdecode, command.in_a_session(words))]
        return os.fsencode(
            f"cd {shlex.quote(str(self._contents.spec.directory))} || exit\n"
            f"umask {mask:o}\n"
            f"exec {shlex.join(line)} {' '.join(moves)} {'2>&1' * streams.is_merged} {_SCRIPT}<&-\n"
        )


class _Guest:
    """The command, from the host. What it says on its socket is believed only of gVisor's own processes."""

    def __init__(self, sock: socket.socket, init: Descriptor, *, is_job: bool) -> None:
        self._socket = sock
        self._init = init
        self._is_job = is_job
        self._pid = ctypes.c_int.from_buffer(mmap.mmap(-1, 4))  # shared with the keeper

    def descriptor(self) -> int:
        """The one that it needs to send a signal."""
        return self._init.fileno()

    def wait_until_ready(self) -> bool:
        with suppress(OSError, ValueError):
            self._pid.value = int(self._socket.recv(64).removeprefix(b"ready"))
            return True
        return False

    def send_signal(self, number: int, *, to_group: bool) -> None:
        with suppress(OSError):  # the kernel has gone
            if pid := self._pid.value:
                os.write(self._init.fileno(), b"%d %d\n" % (number, -pid if to_group else pid))

    def relay(self, caller: socket.socket, keeper: Descriptor) -> None:
        """Pass on signals, and the words between the command and its caller, until the keeper exits."""
        signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for passed in (*GROUP_SIGNALS, *PROCESS_SIGNALS):
            signal.signal(passed, lambda *_: None)
        caller.send(command.STAND_IN_READY)
        others = {caller.fileno(): (caller, self._socket), self._socket.fileno(): (self._socket, caller)}
        while keeper.fileno() not in (ready := select.select([keeper.fileno(), signals, *others], [], [])[0]):
            for number in os.read(signals, 64) if signals in ready else b"":
                is_stop = number == signal.SIGTSTP and not self._is_job
                self.send_signal(signal.SIGSTOP if is_stop else number, to_group=number in GROUP_SIGNALS)
            for descriptor in others.keys() & ready:
                if not _pass_on(*others[descriptor]):
                    del others[descriptor]


def _pass_on(source: socket.socket, sink: socket.socket) -> bool:
    with suppress(OSError):
        if data := source.recv(4096):
            sink.send(data, socket.MSG_DONTWAIT)
            return True
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    return False


def _fork_keeper(start_client: Callable[[], int], log: Log, guest: _Guest, sandbox: Descriptor | None) -> int:
    """Fork the keeper, which waits for runsc's client and exits with its status.

    If the stand-in is killed, it kills the command. It must outlive the client, or the sandbox could not end.
    """
    stand_in = Descriptor(syscalls.pidfd_open(os.getpid()))
    if pid := os.fork():
        return pid
    status = _FAILED
    try:
        os.setsid()
        client = start_client()
        process = Descriptor(syscalls.pidfd_open(client))
        syscalls.close_all_but([guest.descriptor(), *(each.fileno() for each in (stand_in, process, sandbox) if each)])
        ended = select.select([stand_in, process], [], [])[0]
        if sandbox:
            with suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(sandbox.fileno(), signal.SIGKILL)
        elif process not in ended:
            guest.send_signal(signal.SIGKILL, to_group=True)
        status = command.status_of(client)
    except (OSError, GatekeeperError) as error:
        os.write(log.file.fileno(), str(error).encode(errors="replace"))
    finally:
        os._exit(status)


def _is_same_terminal(file: Descriptor, terminal: Descriptor | None) -> bool:
    return terminal is not None and os.path.sameopenfile(file.fileno(), terminal.fileno())


def _tell(stream: Descriptor, message: str) -> None:
    with suppress(OSError):
        os.write(stream.fileno(), f"gatekeeper: {message}\n".encode(errors="replace"))
