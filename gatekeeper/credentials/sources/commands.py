"""The `exec:` source: a command of the operator's, whose output is the secret. The supervisor runs it."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

from gatekeeper.core import limits
from gatekeeper.core.tasks import until_readable
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import Descriptor, sealed_file


class Command:
    """An `exec:` source's command."""

    def __init__(self, source: str) -> None:
        self._words = shlex.split(source.removeprefix("exec:"))

    def program(self) -> str:
        found = shutil.which(self._words[0])
        if found is None:
            raise SecretUnavailable(f"names a program that is missing or not executable: {self._words[0]}")
        return found

    def code_paths(self) -> list[str]:
        """Whoever can change one of these can make the daemon run something else."""
        named = (word for word in self._words if word.startswith("/") and os.path.isfile(word))  # noqa: PTH113
        found = filter(None, [shutil.which(self._words[0])])  # it may be a link that leads off the PATH
        return [*named, *found, *(folder for folder in os.get_exec_path() if folder.startswith("/"))]

    def data_files(self) -> list[str]:
        """The arguments that may hold the secret, as in `exec:cat /etc/token`."""
        files = filter(os.path.isfile, self.code_paths())  # Path's raises for a closed folder
        return [path for path in files if not os.access(path, os.X_OK)]

    async def output(self, seconds: float) -> Descriptor:
        """What it wrote. Its standard error is discarded, since that may quote the secret too."""
        reader, writer = map(Descriptor, os.pipe())
        try:
            process = subprocess.Popen(
                [self.program(), *self._words[1:]],
                stdin=subprocess.DEVNULL,
                stdout=writer.fileno(),
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise SecretUnavailable(f"cannot be run: {error.strerror}") from None
        writer.close()
        ended = Descriptor(syscalls.pidfd_open(process.pid))
        try:
            # A pipe holds more than the longest secret, so it need not be read before the command has ended.
            await asyncio.wait_for(until_readable(ended.fileno()), seconds)
        except BaseException as error:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await until_readable(ended.fileno())
            process.wait()
            if isinstance(error, TimeoutError):
                raise SecretUnavailable(f"did not finish within its `timeout` of {seconds:g}s") from None
            raise
        if status := process.wait():
            raise SecretUnavailable(f"failed with status {status}; run it by hand to see why")
        os.set_blocking(reader.fileno(), False)  # an agent that it started may keep the pipe open
        try:
            return sealed_file(os.read(reader.fileno(), limits.SECRET_BYTES + 1))
        except BlockingIOError:
            return sealed_file(b"")
