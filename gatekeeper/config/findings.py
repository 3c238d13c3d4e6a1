"""Saying where in a configuration a mistake is, and what may have been meant."""

import difflib
from collections.abc import Iterable, Iterator

type KeyPath = tuple[str | int, ...]
type Findings = Iterator[tuple[KeyPath, str]]


def describe(path: KeyPath) -> str:
    """A prefix such as `rules[2].hosts: `."""
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{text[1:]}: " if path else ""


def hint(word: str, choices: Iterable[str], otherwise: str) -> str:
    return f"did you mean '{close}'?" if (close := nearest(word, choices)) else otherwise


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.55)
    return matches[0] if matches else None
