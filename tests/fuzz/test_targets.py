"""The fuzz targets without atheris, so that they keep up with the parsers."""

import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_target_accepts_its_seeds_and_survives_their_mutants(name):
    target, chance = targets.load(name), random.Random(7)
    for seed in target.SEEDS:
        target.check(seed)
    for seed in chance.choices(target.SEEDS, k=100):
        targets.run(target, target.mutate(seed, chance) or seed)
