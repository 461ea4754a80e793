import pickle
import random
import threading
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import nra_writer
from nra_reader.errors import UsageError
from nra_reader.field_types.base import with_new_numbers
from nra_reader.training import Loader, mix


def keys(samples):
    return [sample["__key__"] for sample in samples]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    for name, names in {"same": ["cat", "dog", "eel"], "other": ["dog", "fox"], "unnamed": None}.items():
        rows = [{"__key__": f"k{n}", "text": f"{name} {n}", "label": n % 2} for n in range(10)]
        nra_writer.write(rows, folder / f"{name}.nra", encrypt=False, label_names=names, workers=1)
    return folder


@pytest.fixture
def small(paths):
    return nra_writer.open(paths / "same.nra")


def test_shares_are_exact_and_no_sample_repeats_before_the_others(url, small):
    mixed = mix([nra_writer.open(url, split="train"), small], weights=[3, 1], length=100)
    samples = list(mixed)
    assert (mixed.counts, Counter(mixed.column("__source__"))) == ((75, 25), {0: 75, 1: 25})
    assert Counter(Counter(keys(samples)).values()) == {1: 75, 2: 5, 3: 5}
    assert samples == mixed[:] == list(pickle.loads(pickle.dumps(mixed)))
    assert keys(samples) == mixed.column("__key__") == mixed.to_arrow()["__key__"].to_pylist()
    assert {(sample["image"] is None, sample["text"] is None) for sample in samples} == {(True, False), (False, True)}
    assert all(sum(sample["image"] is None for sample in samples[at : at + 4]) == 1 for at in range(97))


def test_by_default_no_sample_is_left_out(train, small):
    assert sorted(keys(mix([train, small]))) == sorted(keys(train) + keys(small))
    mixed = mix([train, small], [0.1, 0.3])
    assert (mixed.counts, len(set(mixed.column("__key__")))) == ((103, 309), 113)
    assert len(mix([train, small], length=10**15)) == 10**15


def test_the_draw_is_fixed_for_ever_by_its_seed(small):
    def drawn(seed):
        return "".join(key[1] for key in keys(mix([small, small.select([0, 1])], [2, 1], length=9, seed=seed)))

    assert drawn(0) == "706419200" != drawn(1)


@pytest.mark.parametrize("seed", range(25))
def test_every_key_leads_back_to_its_places(small, seed):
    chance = random.Random(seed)
    sources = [small.select(chance.choices(range(10), k=chance.randint(1, 9))) for _ in range(chance.randint(1, 7))]
    weights = [chance.randint(0, 5) + (not number) for number in range(len(sources))]
    mixed = mix(sources, weights, length=chance.randint(1, 80), seed=seed)
    order, origins = mixed.column("__key__"), mixed.column("__source__")
    for number, weight in enumerate(weights):
        assert abs(origins.count(number) - len(mixed) * weight / sum(weights)) < 1
    for key, places in zip(keys(small), mixed.access.find(keys(small)), strict=True):
        assert sorted(places) == [place for place, found in enumerate(order) if found == key]


def test_a_mixture_is_viewed_and_mixed_again(train, small):
    mixed = mix([train, small], [1, 1], length=40)
    dogs = mixed.filter(lambda row: row["label"] == 1)
    assert dogs[:] == [sample for sample in mixed if sample["label"] == 1]
    assert ("k1" in dogs, "k2" in dogs, dogs["k1"]["text"]) == (True, False, "same 1")
    held = mixed.random_split([0.5, 0.5], stratify="__source__")[1]
    assert Counter(held.column("__source__")) == {0: 10, 1: 10}
    again = mix([dogs, small.select(["k2"])])
    assert sorted(keys(again)) == sorted([*keys(dogs), "k2"])
    assert again["k1"] == dogs["k1"]


def test_ranks_and_a_resume_give_exactly_the_mixture(train, small):
    def mixed(**options):
        return mix([train, small], **{"weights": [2, 1], "length": 50, **options})

    ranks = [Loader(mixed(), 4, rank=rank, world_size=3) for rank in range(3)]
    seen = [sample for loader in ranks for batch in islice(loader, 2) for sample in batch]
    resumed = Loader(mixed(), 7)
    resumed.load_state_dict(ranks[0].state_dict())
    assert sorted(keys([*seen, *chain(*resumed)])) == sorted(keys(mixed()))
    for other in (mixed(seed=1), mixed(weights=[1, 2])):
        with pytest.raises(UsageError, match="for other data"):
            Loader(other, 4).load_state_dict(ranks[0].state_dict())


def test_label_lists_that_differ_are_refused_or_merged_by_name(paths, small):
    other = nra_writer.open(paths / "other.nra", transform=lambda sample: sample | {"seen": sample["label"]})
    with pytest.raises(UsageError, match=r"0 is 'cat' in .*same.nra, and 'dog' in .*other.nra.*union"):
        mix([small, other])
    merged = mix([small, other], labels="union")
    assert merged.features["label"]["names"] == ["cat", "dog", "eel", "fox"]
    assert merged.column("label")[:4] == [sample["label"] for sample in merged[:4]] == [0, 1, 1, 3]
    assert (merged[3]["seen"], other[1]["label"]) == (3, 1)
    kept = mix([small, other], labels="keep")
    assert (kept.column("label")[:4], kept.features["label"]) == ([0, 0, 1, 1], {"type": "int"})
    with pytest.raises(UsageError, match=r"unnamed in .*unnamed\.nra\. Pass labels=\"keep\""):
        mix([small, nra_writer.open(paths / "unnamed.nra")], labels="union")
    with pytest.raises(UsageError, match="2 archives of this mixture have 'k1'"):
        merged["k1"]
    assert with_new_numbers(np.array([1, -1, 0], np.int8), [300, 2]).tolist() == [2, -1, 300]


@pytest.mark.parametrize(
    "options",
    [{"weights": [1]}, {"weights": [1, -1]}, {"weights": [1, float("nan")]}, {"length": 0}, {"labels": "both"}],
)
def test_bad_options_are_named(small, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        mix([small, small], **options)


def test_what_cannot_be_drawn_from_is_refused(small):
    for sources, weights in [(small, None), ([], None), ([[1]], None), ([small], [0]), ([small.select([])], [1])]:
        with pytest.raises(UsageError):
            mix(sources, weights)


def test_remote_sources_are_fetched_side_by_side(url, server):
    mixed = mix([nra_writer.open(url).select([20 * number]) for number in range(5)])
    mixed[:]
    together = threading.Barrier(5, timeout=60)
    server.on_request = lambda request: together.wait() and None
    assert len(mixed[:]) == 5
    assert not together.broken
