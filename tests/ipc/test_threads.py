"""The Python API may be called from several threads."""

import socket
from concurrent.futures import ThreadPoolExecutor

from gatekeeper.ipc.wire import Failure, Packet


class Overtaken(socket.socket):
    """Another thread receives a packet just after this one has."""

    def recvmsg_into(self, *arguments):
        result = super().recvmsg_into(*arguments)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(received, "theirs").result() == "theirs"
        return result


def received(text, kind=socket.socket):
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with kind(fileno=near.detach()) as sock, far:
        Packet.of("reply", 1, Failure(text)).send(far)
        return Packet.receive(sock).open(Failure).reason


def test_a_thread_never_reads_anothers_packet():
    assert received("my own", Overtaken) == "my own"
