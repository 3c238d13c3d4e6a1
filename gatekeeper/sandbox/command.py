"""A command inside a sandbox, as seen from outside. A shell holds it at its start, and talks over descriptor 3."""

import os
import signal
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor

SOCKET = 3
STAND_IN_READY = b"stand-in\n"  # from a process that passes signals on to a command under another kernel

# It waits for an explicit word. If the launcher dies first, the read fails and the command never runs.
_SHIM = """
read -r word </proc/self/stat
echo "ready ${word%% *}" >&3 && read -r word <&3 && [ "$word" = go ] || exit 125
exec 3>&-
command -v -- "$1" >/dev/null || [ -e "$1" ] || {
    printf 'gatekeeper: %s: not found in the sandbox\\n' "$1" >&2
    exit 127
}
exec "$@"
"""

# The kernel discards SIGTSTP for the leader of a session, and only a parent learns that a process has stopped. So an
# interactive command is the job of a shell, which reports each stop and resumes the job when it is answered.
# The function calls itself because bash leaves every loop when a job stops.
_JOB = f"""
trap : HUP INT QUIT TERM
exec 2>/dev/null
(exec 2>&4 4>&-; {_SHIM})
set -- $?
resume() {{
    while kill -0 %1; do
        echo stopped >&3 && read -r word <&3 || exit 125
        fg >/dev/null
        set -- $?
    done
    kill -0 %1 || exit "$1"
    resume
}}
resume "$1"
"""
_WITH_JOB_CONTROL = 'exec /bin/sh -m -c "$@" 4>&2 2>&0'  # bash finds its terminal on standard error


def status_of(child: int) -> int:
    """Wait for a child, and give its exit status as a shell would."""
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


def in_a_session(words: Sequence[bytes]) -> Sequence[bytes]:
    """`Command.words`, for a process that has its own session and terminal already."""
    return words[words.index(b"/bin/sh") :]


def is_job(words: Sequence[bytes]) -> bool:
    return in_a_session(words)[2] == _WITH_JOB_CONTROL.encode()


class Command:
    """One command. `terminals` has a pseudo-terminal for each of its streams that needs one."""

    def __init__(self, terminals: Mapping[int, int]) -> None:
        self.terminals = terminals
        self._is_stand_in = False
        self.is_job = 0 in terminals and terminals[0] == terminals.get(1)
        self._socket, self.far = socket.socketpair()  # the second becomes its descriptor 3
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)

    def words(self, setsid: str, command: Sequence[str]) -> list[str]:
        """What to execute. In a session of its own, it cannot signal the caller's jobs or type into their terminal."""
        script = [_WITH_JOB_CONTROL, "gatekeeper", _JOB] if self.is_job else [_SHIM]
        return [setsid, *(["--ctty"] if 0 in self.terminals else []), "/bin/sh", "-c", *script, "gatekeeper", *command]

    def take_descriptors(self) -> list[Descriptor]:
        """Its descriptors from 0 to 3, for another process to start it with. This gives `far` away."""
        streams = [Descriptor(os.dup(self.terminals.get(stream, stream))) for stream in (0, 1, 2)]
        return [*streams, Descriptor(self.far.detach())]

    def wait_until_ready(self, failure: str) -> None:
        """Wait until it is held at its start, and set `pid` and `process`."""
        self._socket.settimeout(limits.START_SECONDS)
        try:
            data, ancillary, _, _ = self._socket.recvmsg(16, socket.CMSG_SPACE(12))
        except OSError:
            data = b""
        if not data:
            raise GatekeeperError(failure)
        self._is_stand_in = data == STAND_IN_READY
        # The kernel reports the sender's pid as this process sees it.
        self.pid: int = struct.unpack("iII", ancillary[0][2])[0]
        self.process = Descriptor(syscalls.pidfd_open(self.pid))

    def release(self) -> None:
        """Let it start, or go on after a stop."""
        with suppress(OSError):  # it has been killed, which its exit status will say
            self._socket.send(b"go\n", socket.MSG_DONTWAIT)

    def interests(self) -> list[int]:
        """The descriptor on which a stop would be reported."""
        return [self._socket.fileno()] if self.is_job and self._socket.fileno() >= 0 else []

    def has_stopped(self) -> bool:
        """Read a report, once there is something to read."""
        with suppress(OSError):
            self._socket.setblocking(False)
            if self._socket.recv(4096):
                return True
        self._socket.close()
        return False

    def send_signal(self, number: int, *, to_group: bool) -> None:
        if self._is_stand_in:  # it knows which are for the group, and could not catch SIGSTOP
            number, to_group = signal.SIGTSTP if number == signal.SIGSTOP else number, False
        with suppress(ProcessLookupError):
            # Through the pidfd first: it fails if the command is gone and its pid could be another's.
            syscalls.pidfd_send_signal(self.process.fileno(), 0 if to_group else number)
            if to_group:
                os.killpg(self.pid, number)
