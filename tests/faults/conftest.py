import random

import pytest


def pytest_generate_tests(metafunc):
    """A test with a `seed` runs a few times, and ten times as often with --long."""
    if "seed" in metafunc.fixturenames:
        rounds = metafunc.definition.get_closest_marker("rounds").args[0]
        metafunc.parametrize("seed", range(rounds * (10 if metafunc.config.getoption("--long") else 1)))


@pytest.fixture
def chance(seed):
    return random.Random(seed)
