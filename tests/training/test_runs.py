import json
import random
from itertools import chain, islice

import pytest

import nra_writer
from nra_reader import training
from nra_reader.errors import UsageError
from nra_reader.training import Loader
from tests.support.servers import serve_folder

SAMPLES, CLASSES, BYTES = 2003, 20, 5000


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Sorted by class, which is the worst order for runs."""
    folder, chance = tmp_path_factory.mktemp("runs"), random.Random(0)
    samples = ({"__key__": str(number), "data": chance.randbytes(BYTES)} for number in range(SAMPLES))
    nra_writer.write(samples, folder / "a.nra", encrypt=False, workers=1)
    return folder


@pytest.fixture(scope="module")
def data(site):
    return nra_writer.open(site / "a.nra", transform=number_of)


def number_of(sample):
    return int(sample["__key__"])


def positions(loader, steps=None):
    """Moves the loader as a loop does, and reads nothing."""
    rest = loader._epochs.rest_of_epoch()
    batches = (plan.positions for plan in rest.plans())
    return list(chain(*islice(loader._epochs.counted(rest, batches), steps)))


def test_each_sample_comes_once_in_an_order_fixed_by_the_seed_and_epoch(data):
    loader = Loader(data, 8, run_length=16, seed=1)
    first, second = list(chain(*loader)), list(chain(*loader))
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert first != second
    assert first == positions(Loader(data, 8, run_length=16, seed=1)) != positions(Loader(data, 8, run_length=16))
    # Saved states rest on this.
    assert first[:6] == [922, 1234, 730, 1902, 514, 667]


def test_a_batch_is_as_mixed_as_one_of_an_exact_shuffle(data):
    def classes(**options):
        loader = Loader(data, 16, window_bytes="1MB", **options)
        orders = [[number * CLASSES // SAMPLES for number in positions(loader)] for _ in range(20)]
        return sum(len(set(order[start : start + 16])) for order in orders for start in range(0, SAMPLES, 16))

    assert classes(run_length=16) >= 0.97 * classes()


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_resumes_again_and_again_on_other_ranks_workers_and_batch_sizes(data, seed):
    chance = random.Random(seed)
    view = data.select(range(chance.choice([1, 15, 16, 17, 700, SAMPLES])))
    options = {
        "run_length": chance.choice([2, 5, 16]),
        "window_bytes": chance.choice([1, 300_000]),
        "even_steps": False,
    }
    seen, state = [], Loader(view, 1, seed=seed, **options).state_dict()
    while not state["epoch"]:
        ranks, batch, workers, steps = (chance.randint(1, most) for most in (4, 9, 3, 40))
        loaders = [Loader(view, batch, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        for loader in loaders:
            loader._epochs.workers = workers
            loader.load_state_dict(state)
            seen += positions(loader, steps)
        state = json.loads(json.dumps(loaders[0].state_dict()))
    assert sorted(seen) == list(range(len(view)))


def test_a_resumed_epoch_goes_on_as_if_it_had_not_stopped(data):
    def resumed(state, batch):
        loader = Loader(data, batch, run_length=4, window_bytes="300KB")
        loader.load_state_dict(state)
        return loader

    loader = Loader(data, 8, run_length=4, window_bytes="300KB")
    whole = positions(resumed(loader.state_dict(), 8))
    start, state = positions(loader, 13), loader.state_dict()
    assert start + positions(resumed(state, 8)) == whole
    for steps in (1, 50):
        other = resumed(state, 5)
        assert positions(other, steps) + positions(resumed(other.state_dict(), 5)) == positions(resumed(state, 5))


@pytest.mark.parametrize(
    ("kind", "ranks", "workers"), [("Loader", 1, 0), ("Loader", 2, 2), ("DataLoader", 2, 0), ("DataLoader", 1, 2)]
)
def test_a_run_is_one_request_however_many_processes_read(site, kind, ranks, workers):
    pytest.importorskip("torch")
    with serve_folder(site) as server:
        data = nra_writer.open(f"{server.url}/a.nra", transform=number_of)
        data.index.entries(range(SAMPLES))
        before = len(server.requests)
        options = {"run_length": 16, "window_bytes": "1MB", "num_workers": workers, "world_size": ranks}
        loaders = (
            getattr(training, kind)(data, 8, shuffle=True, collate_fn=list, rank=r, **options) for r in range(ranks)
        )
        seen = [number for loader in loaders for batch in loader for number in batch]
        assert sorted(seen) == list(range(SAMPLES))
        # Each process fetches its first batch alone, which cuts some runs in two.
        assert len(server.requests) - before <= SAMPLES / 16 + 30 * ranks * max(workers, 1)
        # Samples this small share blocks, and those at the ends of a run come twice.
        assert server.bytes_sent <= 1.6 * SAMPLES * BYTES


def test_a_window_that_is_too_large_is_fetched_in_parts(data, monkeypatch):
    fetch, counts = data.fetch, []
    monkeypatch.setattr(data, "fetch", lambda which: counts.append(len(which)) or fetch(which))
    loader = Loader(data, 8, run_length=16, window_bytes=30 * BYTES)
    assert list(chain(*loader)) == positions(Loader(data, 8, run_length=16, window_bytes=30 * BYTES))
    assert (max(counts), sum(counts)) == (32, SAMPLES)


def test_what_would_repeat_or_lose_samples_is_refused(data):
    exact, runs = Loader(data, 8), Loader(data, 8, run_length=16)
    for loader in (exact, runs):
        positions(loader, 3)
    assert (exact.state_dict()["version"], runs.state_dict()["version"]) == (1, 2)
    for state, options in ((exact, {"run_length": 16}), (runs, {}), (runs, {"run_length": 8})):
        with pytest.raises(UsageError, match="mid-epoch with run_length"):
            Loader(data, 8, **options).load_state_dict(state.state_dict())
    with pytest.raises(UsageError, match="run_layout"):
        runs.load_state_dict(runs.state_dict() | {"run_layout": None})
    for options in ({"run_length": 0}, {"run_length": 2.5}, {"run_length": 4, "bucket_by": [1] * SAMPLES}):
        with pytest.raises(UsageError, match="run_length"):
            Loader(data, 8, **options)
