"""Turning one fuzzer's input into the several things that a target needs."""

import itertools
import random
import zlib

SEPARATOR = b"\n--\n"


def fields(data: bytes, count: int) -> list[bytes]:
    """Exactly so many. The last takes the rest."""
    found = data.split(SEPARATOR, count - 1)
    return found + [b""] * (count - len(found))


def joined(*parts: bytes | str) -> bytes:
    return SEPARATOR.join(part if isinstance(part, bytes) else part.encode() for part in parts)


def splits(data: bytes) -> list[list[bytes]]:
    """The data whole, and cut in two other ways that depend on it alone."""
    dice = random.Random(zlib.crc32(data))
    start = dice.randrange(max(1, len(data) - 48))
    cuts = [[], dice.choices(range(len(data) + 1), k=dice.randint(1, 6)), range(start, min(len(data), start + 48))]
    return [[data[a:b] for a, b in itertools.pairwise(sorted({0, len(data), *places}))] or [b""] for places in cuts]


def attempt(function, *arguments, refusal):
    """The result; or None if it raises the one exception that stands for a refusal."""
    try:
        return function(*arguments)
    except refusal:
        return None
