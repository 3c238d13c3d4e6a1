"""Every fuzz target, without atheris: on its seeds, and on seeded damage to them."""

import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_target_passes_its_seeds_and_damaged_copies(name):
    target, dice = targets.load(name), random.Random(name)
    seeds = list(target.seeds())
    assert {target.check(seed) for seed in seeds} == {True, False}, "some must reach the oracle, and some be refused"
    words = [word.encode() if isinstance(word, str) else word for word in target.WORDS]
    for seed in dice.choices(seeds, k=100):
        at = dice.randrange(len(seed) + 1)
        target.check(seed[:at] + dice.choice([b"", dice.randbytes(1), *words]) + seed[at + dice.choice([0, 1, 4]) :])
