"""The forker's entry point."""

import gc
import importlib
import os
import runpy
import select
import socket
import sys

from gatekeeper.daemon.forker import COMMON, Fork, Forked
from gatekeeper.ipc.wire import Packet
from gatekeeper.linux import seccomp, syscalls
from gatekeeper.linux.files import Descriptor


def _until_forked() -> Fork:
    """Returns only in a fork."""
    requests = socket.socket(fileno=os.dup(0))
    while packet := Packet.receive(requests):
        request: Fork = packet.open(Fork)
        if (pid := os.fork()) == 0:
            requests.close()
            return request
        request.link.close()
        request.output.close()
        Packet.of("reply", packet.serial, Forked(pid)).send(requests)
    os._exit(0)


def _main() -> None:
    gc.disable()
    for name in COMMON:
        importlib.import_module(name)
    seccomp.library()
    gc.freeze()  # a collection would write to every page, and so end their sharing
    forker = Descriptor(syscalls.pidfd_open(os.getpid()))
    request = _until_forked()
    os.setsid()
    for number, source in enumerate((request.link, request.output, request.output)):
        os.dup2(source.fileno(), number)
    select.select([forker], [], [])  # from then on its parent is the supervisor, whose death is to kill it
    for descriptor in (forker, request.link, request.output):
        descriptor.close()
    sys.argv[1:] = request.arguments
    runpy.run_module(request.module, run_name="__main__")


if __name__ == "__main__":
    _main()
