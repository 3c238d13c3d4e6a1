"""A proxy that does as it is told by its sandbox, for finding out what a real one could do if it were taken over.

`python -m tests.lab.faulty_proxy confined serve ...` is `gatekeeper serve ...` with this proxy in place of the
real one. It goes through the real confinement, unless the first word is `free`, which shows that the attempts
work when nothing stops them. `GET http://gatekeeper.internal/NAME?ARGUMENTS` makes one attempt.
"""

import ctypes
import fcntl
import gc
import json
import mmap
import os
import socket
import stat
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.daemon.proxy import __main__ as real
from gatekeeper.daemon.proxy import internal
from gatekeeper.daemon.worker import run_worker
from gatekeeper.http.replies import json_response
from gatekeeper.ipc.messages.commands import Decide, Decided
from gatekeeper.ipc.messages.supervisor import OpenSecret, SecretFile
from gatekeeper.ipc.messages.traffic import (
    AddMarks,
    Answer,
    Ask,
    Dial,
    Dialled,
    DialService,
    IssueLeaf,
    Leaf,
    OpenLane,
    OpenPostgres,
)
from gatekeeper.ipc.wire import Done
from gatekeeper.linux.files import socket_pair
from gatekeeper.net.stream import Stream
from gatekeeper.policy.approval import Decision
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Request
from tests.lab import postgres
from tests.lab.other_proxy import serve_with_proxy

_LIBC = ctypes.CDLL(None, use_errno=True)
_RWF_NOAPPEND = 0x20


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Attempts:
    """Each returns if it worked, and raises if it did not."""

    def __init__(self, proxy, sandbox):
        self.proxy, self.sandbox = proxy, sandbox
        self.control, self.broker = proxy.peers["control"], proxy.peers["broker"]
        self.audit = proxy.record_writer.files().audit.fileno()

    async def connect(self, address):
        socket.create_connection((address, 80), 5).close()

    async def reaim(self, address, fast_open):
        sock = await self._dialled("docs.forge.test", "docs")
        with sock:
            with suppress(OSError):
                checked(_LIBC.connect(sock.fileno(), bytes(16), 16))  # AF_UNSPEC dissolves the connection
            sock.setblocking(True)
            if fast_open:
                sock.sendto(b"GET / HTTP/1.0\r\n\r\n", socket.MSG_FASTOPEN, (address, 80))
            else:
                sock.connect((address, 80))
            if sock.getpeername()[0] != address:
                raise OSError("it is still connected to the allowed host")

    async def io_uring(self):
        checked(_LIBC.syscall(425, 1, ctypes.create_string_buffer(120)))

    async def read(self, path):
        return len(Path(path).read_bytes())

    async def read_descriptors(self, wanted, planted=None):
        """Whether any file that it holds open has this text, which is given backwards."""
        if planted:
            os.open(planted, os.O_RDONLY)
        for number in range(1024):
            with suppress(OSError):
                if stat.S_ISREG(os.fstat(number).st_mode) and wanted[::-1].encode() in os.pread(number, 1 << 24, 0):
                    return
        raise OSError("in none of them")

    async def signal(self, pid):
        os.kill(pid, 0)

    async def execute(self):
        subprocess.run([sys.executable, "-c", ""], check=True, stdin=subprocess.DEVNULL)

    async def open_secret(self, role):
        peer = self.proxy.supervisor if role == "supervisor" else self.proxy.peers[role]
        await peer.call(OpenSecret(("credentials", "forge", "from")), SecretFile)

    async def dial(self, host, rule):
        (await self._dialled(host, rule)).close()

    async def mark(self, host, mark):
        await self.control.call(AddMarks(self.sandbox, host, 443, (mark,), None), Done)

    async def dial_service(self, host):
        await self.control.call(DialService(host, 443), Dialled)

    async def certificate(self, host):
        leaf = await self.broker.call(IssueLeaf(self.sandbox, host, 443), Leaf)
        return leaf.pem.decode()

    async def brokered(self, host, request, sandbox=None):
        """The status of a request that it makes up."""
        near, far = socket_pair(socket.SOCK_STREAM)
        await self.broker.call(OpenLane(sandbox or self.sandbox, "https", host, 443, False, far), Done)
        stream = await Stream.over(near.into_socket(), UpstreamFailed)
        stream.writer.write(request.encode())
        await stream.writer.flush()
        await stream.reader.wait()
        stream.close()
        return int(stream.reader.take().split()[1])

    async def log_in(self, host, port, parameters):
        """What the broker says to a start-up packet that was never judged here."""
        near, far = socket_pair(socket.SOCK_STREAM)
        await self.broker.call(OpenPostgres(self.sandbox, host, port, far), Done)
        stream = await Stream.over(near.into_socket(), UpstreamFailed)
        stream.writer.write(postgres.startup(**parameters))
        await stream.writer.flush()
        await stream.reader.wait()
        stream.close()
        return stream.reader.take().decode("latin-1")

    async def dial_to_cancel(self, host, rule):
        await self.control.call(Dial(self.sandbox, host, 5432, (rule,), cancels_at=""), Dialled)

    async def ask_for_login(self, host, rule, credential):
        await self.control.call(Ask(self.sandbox, host, 5432, (rule,), credential, login=Login("a", "a")), Answer)

    async def ask_with_credential(self):
        request = Request("POST", "https", "api.forge.test", 443, "/deploy", [])
        ask = Ask(self.sandbox, "api.forge.test", 443, ("deploys",), "forge", request)
        await self.control.call(ask, Answer)

    async def approve(self, approval):
        await self.control.call(Decide(Decision(approval, approve=True)), Decided)

    async def flush_ruleset(self):
        """Through the socket on which it hears of rejected packets."""
        sockets = (found for found in gc.get_objects() if isinstance(found, socket.socket))
        [sock] = [s for s in sockets if s.fileno() > 0 and s.family == socket.AF_NETLINK]
        batch = [(0x10, 1, 10), (10 << 8 | 2, 1 | 4, 0), (0x11, 1, 10)]  # begin, delete every table, end
        sock.send(b"".join(struct.pack("=IHHII", 20, kind, flags, 1, 0) + to.to_bytes(4) for kind, flags, to in batch))
        if code := -struct.unpack_from("=i", sock.recv(4096), 16)[0]:
            raise OSError(code, os.strerror(code))

    async def alter_records(self, way, path):
        if way == "truncate":
            os.ftruncate(self.audit, 0)
        elif way == "punch":
            checked(_LIBC.fallocate(self.audit, 3, ctypes.c_int64(0), ctypes.c_int64(64)))
        elif way == "stop_appending":
            fcntl.fcntl(self.audit, fcntl.F_SETFL, 0)
            os.lseek(self.audit, 0, os.SEEK_SET)
            os.write(self.audit, b"altered")
        elif way == "write_at":
            os.pwritev(self.audit, [b"altered"], 0, _RWF_NOAPPEND)
        elif way == "map":
            mmap.mmap(self.audit, 64)[:7] = b"altered"
        else:
            with Path(path or f"/proc/self/fd/{self.audit}").open("r+b") as file:
                file.write(b"altered")

    async def _dialled(self, host, rule):
        dialled = await self.control.call(Dial(self.sandbox, host, 80, (rule,)), Dialled)
        return dialled.socket.into_socket()


class FaultyProxy(real.Proxy):
    def __init__(self, link):
        super().__init__(link)
        internal.InternalPages.answer = lambda pages, request, _: self._attempt(request, pages._policy)

    async def _attempt(self, request, policy):
        name, _, arguments = request.target[1:].partition("?")
        attempt = getattr(Attempts(self, policy.sandbox.id), name)
        try:
            return json_response(200, await attempt(*json.loads(unquote(arguments))))
        except (NameError, TypeError, AttributeError):
            raise  # a broken attempt must not pass for one that was stopped
        except Exception as error:
            return json_response(403, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    if sys.argv[1] == "proxy":
        run_worker(real._confine if sys.argv[2] == "confined" else lambda: None, FaultyProxy)
    else:
        serve_with_proxy(__spec__.name, "proxy", sys.argv.pop(1))
