"""The format of messages. One message is one SOCK_SEQPACKET packet: a msgpack envelope, with its descriptors alongside.

The envelope gives the version of the messages. Raise the version when a message changes in a way that its last reader
would refuse or misread. The envelope and Failure never change, so that any two builds can tell each other that they
differ.
"""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.model import Refused, Verdict

VERSION = 2  # between the processes of one daemon
COMMAND_VERSION = 1  # on the control socket, which a `run` keeps using across an upgrade of the daemon

_MAX_DESCRIPTORS = 8 + limits.LOCAL_PORTS

Kind = Literal["call", "notice", "reply", "failure"]


class CallFailed(GatekeeperError):
    """The other process could not do what was asked, or could not be reached."""


class BadMessage(CallFailed):
    """A packet was too large, malformed, or not among those that the receiver takes."""


class Message(msgspec.Struct, frozen=True, tag=True, tag_field="message", forbid_unknown_fields=True):
    """The base of all messages. A field of type Descriptor travels as a descriptor, and sending one gives it away."""


class Done(Message, frozen=True):
    """The reply to a call that has no result."""


class Failure(Message, frozen=True):
    """An exception on its way to the caller."""

    reason: str
    upstream: Literal["failed", "timed out"] | None = None
    refusal: Verdict | None = None
    address: str | None = None

    @staticmethod
    def of(error: GatekeeperError | Refused | UpstreamFailed) -> "Failure":
        if isinstance(error, Refused):
            return Failure(str(error), refusal=error.verdict, address=error.address)
        if isinstance(error, UpstreamFailed):
            return Failure(str(error), upstream="timed out" if error.timed_out else "failed")
        return Failure(str(error))

    def exception(self) -> Exception:
        if self.refusal is not None:
            return Refused(self.refusal, self.address)
        if self.upstream is not None:
            return UpstreamFailed(self.reason, timed_out=self.upstream == "timed out")
        return CallFailed(self.reason)


class _Envelope(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """What a packet holds. Version 1 is written by leaving the field out, since its first readers refuse a fourth."""

    kind: Kind
    serial: int
    body: msgspec.Raw
    version: int = 1


class Packet:
    """An encoded message and its descriptors, on their way to or from a socket."""

    def __init__(self, kind: Kind, serial: int, body: bytes, descriptors: Sequence[Descriptor], version: int) -> None:
        self.version = version
        self.kind = kind
        self.serial = serial
        self.body = body
        self.descriptors = descriptors

    @staticmethod
    def of(kind: Kind, serial: int, message: Message, version: int = VERSION) -> "Packet":
        descriptors: list[Descriptor] = []

        def position(descriptor: Descriptor) -> int:
            descriptors.append(descriptor)
            return len(descriptors) - 1

        body = msgspec.msgpack.encode(message, enc_hook=position)
        if len(body) > limits.MESSAGE_BYTES - 64:
            raise BadMessage(f"a {type(message).__name__} message is larger than {limits.MESSAGE_BYTES} bytes")
        return Packet(kind, serial, body, descriptors, version)

    @staticmethod
    def receive(sock: socket.socket, owner: Callable[[int], Descriptor] = Descriptor) -> "Packet | None":
        """Reads one packet. None at the end of the stream."""
        buffer = _buffer.view
        space = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        size, ancillary, flags, _ = sock.recvmsg_into([buffer], space, socket.MSG_CMSG_CLOEXEC)
        rights = (data for _, kind, data in ancillary if kind == socket.SCM_RIGHTS)
        descriptors = [owner(number) for data in rights for number in memoryview(data).cast("i")]
        if size == 0:
            return None
        if flags & socket.MSG_TRUNC:
            raise BadMessage(f"a message is larger than {limits.MESSAGE_BYTES} bytes")
        envelope = _decode(bytes(buffer[:size]), _Envelope)
        return Packet(envelope.kind, envelope.serial, bytes(envelope.body), descriptors, envelope.version)

    def send(self, sock: socket.socket) -> None:
        fields = self.kind, self.serial, msgspec.Raw(self.body), self.version
        data = msgspec.msgpack.encode(fields[:3] if self.version == 1 else fields)
        if self.descriptors:
            socket.send_fds(sock, [data], [descriptor.fileno() for descriptor in self.descriptors])
        else:
            sock.send(data)

    def check_version(self, own: int) -> None:
        if self.version != own:
            raise BadMessage(
                f"a message of version {self.version} reached a gatekeeper process that speaks version {own}. "
                "Use the same build for the daemon and its commands, and restart the daemon after an upgrade."
            )

    def open(self, expected: Any) -> Any:
        """The message, which must be of the expected type or union of types."""
        unclaimed = dict(enumerate(self.descriptors))

        def claim(_: type, position: Any) -> Descriptor:
            if not isinstance(position, int) or position not in unclaimed:
                # The kernel also drops descriptors that the receiver has no room for.
                raise ValueError("a descriptor is missing; the receiver may be at its open-file limit")
            return unclaimed.pop(position)

        return _decode(self.body, expected, dec_hook=claim)

    def reply[R: Message](self, expected: type[R]) -> R:
        if self.kind == "failure":
            raise self.open(Failure).exception()
        reply: R = self.open(expected)
        return reply


class _Buffer(threading.local):
    """Each thread has its own, since the Python API may be called from several."""

    def __init__(self) -> None:
        self.view = memoryview(bytearray(limits.MESSAGE_BYTES))


_buffer = _Buffer()


def _decode(data: bytes, expected: Any, **hooks: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=expected, **hooks)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(f"a bad message: {error}") from None
