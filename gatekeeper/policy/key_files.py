"""How the keys for grants and for records are stored."""

import re


def key_file(*keys: bytes) -> bytes:
    """A line for each key, the current one first: the format's version, a colon, and the key in hexadecimal."""
    return b"".join(b"1:%b\n" % key.hex().encode() for key in keys)


def read_keys(stored: bytes) -> list[bytes]:
    """None at all if the file is damaged."""
    lines = stored.split()
    intact = all(re.fullmatch(rb"1:[0-9a-f]{64}", line) for line in lines)
    return [bytes.fromhex(line[2:].decode()) for line in lines] if intact else []
