"""How the rules spell the keys of a body, for judging it as a server would that matches keys in any case."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gatekeeper.policy.syntax import Node


class Words(NamedTuple):
    """Of one condition, by their folded form: the keys that it looks up, and other text that a key may be held to."""

    keys: dict[str, str]
    others: dict[str, str]


def words_of(tree: Node) -> Words:
    keys, others = [], []
    for node in tree.walk():
        if (key := node.key()) is not None:
            keys.append(key)
        elif node.kind == "string":
            others += [node.text, *re.findall(r"\w+", node.text), *re.findall(r"[\w$-]+", node.text)]
        elif node.is_call("@in") and node.children[0].kind == "string":
            keys.append(node.children[0].text)
    return Words({key.casefold(): key for key in keys}, {word.casefold(): word for word in others})


def merged(words: Sequence[Words]) -> dict[str, str]:
    """One spelling of each. A key's wins over other text, and otherwise the last wins."""
    spellings: dict[str, str] = {}
    for each in [*(each.others for each in words), *(each.keys for each in words)]:
        spellings |= each
    return spellings
