import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from nra_reader.training import Shuffle
from nra_reader.training.schedule import BatchSchedule
from nra_reader.training.shuffle import ShuffleOrder


@pytest.mark.parametrize("length", [0, 1, 2, 3, 255, 256, 257, 1000, 4097])
def test_a_shuffle_is_a_permutation(length):
    shuffle = Shuffle(length, seed=3)
    assert sorted(shuffle) == list(range(length))
    with pytest.raises(IndexError):
        shuffle[length]


def test_the_order_is_fixed_for_ever_since_saved_states_rest_on_it():
    assert list(Shuffle(10)) == [4, 1, 0, 6, 2, 8, 9, 5, 7, 3]
    assert [Shuffle(23_000_000, seed=7, epoch=2)[place] for place in (0, 1, 22_999_999)] == [4337887, 10901519, 9988639]


@pytest.mark.parametrize("length", [1, 17, 1025, 5000, 23_000_000, 1 << 56])
def test_a_loader_works_out_the_same_order_many_places_at_a_time(length):
    shuffle, order = Shuffle(length, 7, 2), ShuffleOrder(length, 7, 2)
    for start, count in [(0, 32), (32, 32), (1000, 32), (500, 2000), (length - 5, 5), (0, 1)]:
        places = range(length)[max(start, 0) : start + count]
        assert order.at(places).positions == [shuffle[place] for place in places]


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [list(Shuffle(2000, seed, epoch)) for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1)]]
    correlations = np.corrcoef([*orders, range(2000)])
    assert np.abs(correlations - np.eye(5)).max() < 0.08


def test_every_order_of_a_few_is_as_likely():
    counts = Counter(tuple(Shuffle(3, seed)) for seed in range(1200))
    # Chi-squared with 5 degrees of freedom passes 20.5 once in a thousand times.
    assert sum((counts[order] - 200) ** 2 / 200 for order in itertools.permutations(range(3))) < 20.5


def test_23_million_are_mixed_globally_in_constant_memory():
    tracemalloc.start()
    shuffle = Shuffle(23_000_000, seed=1)
    assert shuffle[22_999_999] < 23_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    tenths = [shuffle[place] // 2_300_000 for place in range(10_001)]
    # Neighbours in the order fall evenly on all 100 pairs of tenths. The bound is chi-squared's for one in a thousand.
    pairs = np.bincount([10 * one + other for one, other in itertools.pairwise(tenths)], minlength=100)
    assert ((pairs - 100) ** 2 / 100).sum() < 148


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_rule_for_every_small_case(drop_last):
    for samples, start, batch_size, ranks in itertools.product(range(30), (0, 5), (1, 2, 3, 8), (1, 2, 3, 5)):
        if start > samples:
            continue
        schedule = BatchSchedule(samples, start, batch_size, ranks, drop_last)
        seen = []
        for step in range(len(schedule)):
            batches = [schedule.places(step, rank) for rank in range(ranks)]
            sizes = list(map(len, batches))
            assert 1 <= min(sizes) <= max(sizes) <= min(batch_size, min(sizes) + 1)
            assert min(sizes) == batch_size or (not drop_last and step >= len(schedule) - 2)
            seen += itertools.chain(*batches)
            assert set(seen) == set(range(start, schedule.consumed(step + 1)))
            # Resuming on the same ranks changes nothing.
            resumed = BatchSchedule(samples, schedule.consumed(step), batch_size, ranks, drop_last)
            assert (len(resumed), resumed.places(0, 0)) == (len(schedule) - step, batches[0])

        left = samples - start
        if drop_last:
            assert seen == list(range(start, samples - left % (batch_size * ranks)))
        elif batch_size > 1 and left >= ranks:
            assert seen == list(range(start, samples))
        else:
            assert set(seen) == set(range(start, samples))
            assert len(seen) - left < ranks
