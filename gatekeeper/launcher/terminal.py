"""A pseudo-terminal for the command, relayed to the caller's own."""

import os
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gatekeeper.launcher.spec import Account
from gatekeeper.linux import namespaces


def caller_has_terminal() -> bool:
    if not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()  # a background job may not change the terminal's mode
    except OSError:
        return True


class Terminal:
    def __init__(self, account: Account) -> None:
        self._master, self.slave = os.openpty()
        self._typed = b""
        self._input_open = True
        os.set_blocking(self._master, False)
        termios.tcsetattr(self.slave, termios.TCSANOW, termios.tcgetattr(0))
        if namespaces.is_real_root():
            os.fchown(self.slave, account.uid, -1)
        self.copy_size()

    def copy_size(self) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self._master, termios.tcgetwinsize(0))

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """Keys go to the command untouched, Ctrl-C among them. The caller's mode is restored afterwards."""
        mode = tty.setraw(0, termios.TCSADRAIN)
        try:
            yield
        finally:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, mode)

    def interests(self) -> dict[int, int]:
        if self._typed:
            return {self._master: select.POLLIN | select.POLLOUT}
        return {self._master: select.POLLIN} | ({0: select.POLLIN} if self._input_open else {})

    def serve(self, ready: dict[int, int]) -> None:
        if 0 in ready:
            try:
                self._typed = os.read(0, 4096)
            except OSError:
                self._typed = b""
            self._input_open = bool(self._typed)
        if self._typed:
            with suppress(BlockingIOError):
                self._typed = self._typed[os.write(self._master, self._typed) :]
        if self._master in ready:
            self.show_output()

    def show_output(self) -> bool:
        """False if there was none."""
        try:
            data = os.read(self._master, 65536)
        except OSError:
            return False
        shown = bool(data)
        with suppress(OSError):  # the caller's terminal has hung up
            while data:
                select.select([], [1], [])
                data = data[os.write(1, data) :]
        return shown
