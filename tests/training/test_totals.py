import random
from itertools import chain, islice

import numpy as np
import pytest

import nra_writer
from nra_reader.errors import UsageError
from nra_reader.training import Loader

LENGTHS = [random.Random(number).randint(0, 60) for number in range(150)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("totals") / "a.nra"
    rows = [{"n": n, "text": "a" * length, "tokens": np.arange(length)} for n, length in enumerate(LENGTHS)]
    nra_writer.write(rows, path, workers=1)
    return nra_writer.open(path, transform=lambda sample: sample["n"])


def ranks_of(data, world_size, state=None, **options):
    options = {"bucket_by": "text", "max_batch_length": 300} | options
    loaders = [Loader(data, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders:
        if state:
            loader.load_state_dict(state)
    return loaders


@pytest.mark.parametrize("seed", range(12))
def test_each_sample_comes_once_in_equal_steps_within_the_total_even_when_resumed_on_other_ranks(data, seed):
    chance = random.Random(seed)
    options = {
        "seed": seed,
        "max_batch_length": chance.choice([200, 300, 1000]),
        "batch_size": chance.choice([None, 9]),
    }
    before = ranks_of(data, chance.randint(1, 4), **options)
    steps = chance.randrange(len(before[0]))
    batches = [batch for loader in before for batch in islice(loader, steps)]
    state = before[0].state_dict()
    after = ranks_of(data, chance.randint(1, 3), state, **options)
    left = after[0].batches_left
    rest = [list(loader) for loader in after]
    assert [len(batches_of_rank) for batches_of_rank in rest] == [left] * len(after)
    batches += chain(*rest)
    assert sorted(chain(*batches)) == list(range(len(LENGTHS)))
    for batch in batches:
        assert 0 < len(batch) <= (options["batch_size"] or len(LENGTHS))
        assert sum(LENGTHS[n] for n in batch) <= options["max_batch_length"]


def test_epochs_differ_but_have_as_many_nearly_full_batches(data):
    (loader,) = ranks_of(data, 1)
    epochs = [list(loader) for _ in range(3)]
    assert {len(batches) for batches in epochs} == {len(loader)}
    assert len(loader) <= 1.2 * sum(LENGTHS) / 300
    assert set(map(frozenset, epochs[0])) != set(map(frozenset, epochs[1]))
    # Saved states depend on this order.
    assert epochs[0][0] == [11, 75, 130, 50, 17, 34, 141, 120, 122]


@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_a_resumed_run_gets_the_batches_that_it_would_have_had(data, world_size):
    expected = list(ranks_of(data, world_size)[-1])
    for steps in range(len(expected)):
        loader = ranks_of(data, world_size)[-1]
        first = list(islice(loader, steps))
        assert first + list(ranks_of(data, world_size, loader.state_dict())[-1]) == expected


def test_too_few_samples_for_the_ranks_are_repeated_dropped_or_dealt_unevenly(data):
    def batches(**options):
        return [list(loader) for loader in ranks_of(data.select([1, 2]), 3, shuffle=False, **options)]

    shorter, longer = sorted([1, 2], key=LENGTHS.__getitem__)
    assert batches() == [[[shorter]], [[longer]], [[shorter]]]
    assert batches(even_steps=False) == [[[shorter]], [[longer]], []]
    assert batches(drop_last=True) == [[], [], []]


def test_the_data_loader_gives_the_same_batches_and_deals_them_to_frameworks(data):
    pytest.importorskip("torch")
    from nra_reader.training import DataLoader

    expected = [list(loader) for loader in ranks_of(data, 2)]
    options = {"bucket_by": "text", "max_batch_length": 300, "rank": 0, "world_size": 2}
    loader = DataLoader(data, shuffle=True, collate_fn=list, **options)
    assert [list(batch) for batch in loader.batch_sampler] == list(chain(*zip(*expected, strict=True)))
    assert list(loader) == expected[0]


def test_arrays_count_by_their_tokens_and_not_by_their_bytes(data):
    assert list(*ranks_of(data, 1, bucket_by="tokens")) == list(*ranks_of(data, 1))


def test_what_cannot_be_followed_is_refused(data):
    with pytest.raises(UsageError, match="have a length outside 0 to max_batch_length, 59, such as 60 at position"):
        ranks_of(data, 1, max_batch_length=59)
    with pytest.raises(UsageError, match="adds up the lengths that bucket_by gives"):
        Loader(data, max_batch_length=10)
    with pytest.raises(UsageError, match="must be a number above 0"):
        ranks_of(data, 1, max_batch_length=float("nan"))
    with pytest.raises(UsageError, match="batch_size"):
        Loader(data)
    (loader,) = ranks_of(data, 1)
    next(iter(loader))
    for other in ({"max_batch_length": 400}, {"max_batch_length": None, "batch_size": 4}):
        with pytest.raises(UsageError, match="the same max_batch_length"):
            ranks_of(data, 1, loader.state_dict(), **other)
