"""A name that is read from protobuf is in it, and a second object after it never gives another name."""

from contextlib import suppress

from gatekeeper.policy.inspectors import Body, Unreadable
from gatekeeper.policy.inspectors.kubernetes_objects import name_in
from gatekeeper.policy.model import Request

WORDS = ["k8s\0", "\n", "\x12", "\x1a", "\x38", "\0"]
_REQUEST = Request("POST", "https", "a.test", 443, "/", [(b"Content-Type", b"application/vnd.kubernetes.protobuf")])


def check(data):
    try:
        name = name_in(Body(_REQUEST, data))
    except Unreadable:
        return False
    assert "\ufffd" in name or name.encode() in data
    with suppress(Unreadable):
        longer = name_in(Body(_REQUEST, data + b"\x12\x05\n\x03\n\x01z"))
        assert (name, longer) == ("", "z")
    return True


def seeds():
    kind = b"k8s\0\n\x0f\n\x02v1\x12\tConfigMap"
    yield kind + b'\x12\x1f\n\x15\n\x05asked\x12\0\x1a\0"\0*\x002\x008\0B\0\x12\x06\n\x01a\x12\x01b\x1a\0"\0'
    yield b"k8s\0\x12\x07\n\x05\n\x03web"
    yield b"k8s\0\n\x04\n\x02v1"
    yield b"k8s\0\x12\x0c\n\n\n\x03web\n\x03two"
