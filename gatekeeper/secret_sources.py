"""A credential's source. The supervisor opens it; the broker reads the descriptor."""

import os
import re
import stat

from gatekeeper import limits
from gatekeeper.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor, sealed_file

_CONTROL_BYTES = re.compile(rb"[\x00-\x1f\x7f]")


class SecretUnavailable(GatekeeperError):
    """The message continues a sentence about the source, and never quotes what it holds."""


def open_source(source: str) -> Descriptor:
    kind, _, where = source.partition(":")
    if kind == "env":
        value = os.environb.get(where.encode())
        if value is None:
            hint = f"; under sudo, use --preserve-env={where}" if "SUDO_UID" in os.environ else ""
            raise SecretUnavailable(f"is not set{hint}")
        return sealed_file(value)
    try:
        descriptor = Descriptor(os.open(where, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    except OSError as error:
        raise SecretUnavailable(f"cannot be read: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor.fileno()).st_mode):
        raise SecretUnavailable("is not a regular file")
    return descriptor


def read_from(descriptor: Descriptor) -> bytes:
    """The secret, less a byte-order mark and surrounding white space."""
    try:
        data = os.pread(descriptor.fileno(), limits.SECRET_BYTES + 1, 0)
    except OSError as error:
        raise SecretUnavailable(f"cannot be read: {error.strerror}") from None
    if len(data) > limits.SECRET_BYTES:
        raise SecretUnavailable(f"is longer than {limits.SECRET_BYTES} bytes")
    secret = data.removeprefix(b"\xef\xbb\xbf").strip()
    if not secret:
        raise SecretUnavailable("is empty")
    if _CONTROL_BYTES.search(secret):
        raise SecretUnavailable("has a line break or control character, which a header cannot carry")
    return secret
