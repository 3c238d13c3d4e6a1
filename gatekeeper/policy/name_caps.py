"""How much data the part of a name under a wildcard can carry out through a look-up, and the caps on that."""

import math
from collections import Counter

from gatekeeper.policy.schema import Dns

_BITS_PER_CHARACTER = math.log2(40)  # letters, digits, '-', '_', '.' and the end of the name
_BITS_PER_NAME = 32  # for what the choice of suffix and moment can say


def entropy_bits(text: str) -> float:
    """Shannon entropy per character, times length."""
    return sum(count * math.log2(len(text) / count) for count in Counter(text).values())


def cap_exceeded(covered: str, dns: Dns) -> tuple[str, str] | None:
    """Why the part of a name under a wildcard may carry data out through a look-up, and the setting that caps it."""
    if len(covered) > dns.max_length:
        return f"{len(covered)} characters, over the length cap of {dns.max_length}", "max_length"
    bits = entropy_bits(covered)
    if bits > dns.max_bits:
        return f"{math.ceil(bits)} bits, over the entropy cap of {dns.max_bits}", "max_bits"
    if covered and dns.max_bits_per_character is not None:
        each = bits / len(covered)
        if each > dns.max_bits_per_character:
            limit = dns.max_bits_per_character
            return f"{each:.2f} bits a character, over the entropy cap of {limit}", "max_bits_per_character"
    return None


def name_cost(covered: str) -> int:
    """The most that a new name can carry, in bits. A name that a rule spells out carries nothing."""
    return math.ceil((len(covered) + 1) * _BITS_PER_CHARACTER) + _BITS_PER_NAME if covered else 0
