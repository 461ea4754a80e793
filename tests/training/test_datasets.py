"""`to_datasets`: the features, the order, the shares and the saved states of the streaming dataset."""

import inspect
import io
import os
import pickle
import random
from itertools import chain, islice

import datasets
import numpy as np
import pytest
import soundfile
from datasets.distributed import split_dataset_by_node
from PIL import Image

import nra_writer
from nra_reader import UsageError
from nra_reader.training import Loader, mix
from tests.support import drawings


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


def written(folder, samples, **options):
    nra_writer.write(samples, folder / "set.nra")
    return nra_writer.open(folder / "set.nra", **options)


def test_the_librarys_interface_for_sources_is_the_one_that_we_fill_in():
    from datasets.iterable_dataset import _BaseExamplesIterable, shift_ex_examples_rngs

    from nra_reader.training.streaming_dataset import SampleSource

    members = vars(_BaseExamplesIterable).items()
    sources = {name: getattr(member, "fget", member) for name, member in members}
    abstract = {
        n for n, f in sources.items() if inspect.isfunction(f) and "NotImplementedError" in inspect.getsource(f)
    }
    assert {"shuffle_data_sources", "shard_data_sources", "num_shards"} <= abstract <= set(vars(SampleSource))
    assert "shift_rngs(value)" in inspect.getsource(shift_ex_examples_rngs)


def test_it_has_the_features_and_the_samples_and_writes_nothing(url, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    with nra_writer.open(url, split="train") as data:
        dataset = data.to_datasets()
        assert type(dataset) is datasets.IterableDataset
        assert dataset.features["label"] == datasets.ClassLabel(names=data.features["label"]["names"])
        assert isinstance(dataset.features["image"], datasets.Image)
        samples = list(dataset)
        assert sorted(keys_of(samples)) == sorted(photos)
        for sample in samples[:5]:
            assert np.array_equal(sample["image"], Image.open(io.BytesIO(photos[sample["__key__"]])))
            assert dataset.features["label"].int2str(sample["label"]) == sample["__key__"].split("/")[1]
        stored = next(iter(dataset.cast_column("image", datasets.Image(decode=False))))
        assert stored["image"]["bytes"] == photos[stored["__key__"]]
        assert keys_of(pickle.loads(pickle.dumps(dataset))) == keys_of(samples)
    assert os.listdir(tmp_path) == []


def test_each_epoch_has_the_loaders_order(train):
    dataset = train.to_datasets(seed=7).map(lambda sample: {"seen": True})
    loader = Loader(train, 10, seed=7)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert keys_of(dataset) == keys_of(chain.from_iterable(loader))
    in_order = train.to_datasets(shuffle=False)
    in_order.set_epoch(2)
    assert keys_of(in_order) == train.column("__key__")


def test_an_endless_stream_goes_through_the_loaders_epochs_and_resumes(train):
    loader = Loader(train, 10, seed=7)
    epochs = [key for _ in range(3) for key in keys_of(chain.from_iterable(loader))]
    dataset, resumed = (train.to_datasets(seed=7, endless=True) for _ in range(2))
    assert keys_of(islice(dataset, 150)) == epochs[:150]
    resumed.load_state_dict(dataset.state_dict())
    assert keys_of(islice(resumed, 100)) == epochs[150:250]
    assert list(train.select([]).to_datasets(endless=True)) == []


def test_shares_have_every_sample_once_and_the_sizes_that_the_library_gives_its_own(train):
    chance = random.Random(3)
    data = nra_writer.open(train.address, split="train", fields="label")
    for _ in range(8):
        view = data.select(range(chance.randint(1, len(data))))
        count, epoch = chance.randint(1, min(7, len(view))), chance.randint(0, 2)
        keys = view.column("__key__")
        theirs = datasets.Dataset.from_dict({"__key__": keys})
        for contiguous in (True, False):
            shares = [view.to_datasets(shuffle=False).shard(count, index, contiguous) for index in range(count)]
            expected = [list(theirs.shard(count, index, contiguous)["__key__"]) for index in range(count)]
            assert list(map(keys_of, shares)) == expected
        by_node = [split_dataset_by_node(view.to_datasets(), rank, count) for rank in range(count)]
        # Each share gets a seed of its own, and still keeps its samples.
        by_shard = [view.to_datasets().shard(count, index).shuffle(seed=index) for index in range(count)]
        for shares in (by_node, by_shard):
            for share in shares:
                share.set_epoch(epoch)
            assert sorted(chain.from_iterable(map(keys_of, shares))) == sorted(keys)


@pytest.mark.slow
def test_the_workers_of_two_ranks_fetch_each_sample_once(url, server, photos):
    torch = pytest.importorskip("torch")
    seen = []
    with nra_writer.open(url, split="train") as data:
        for rank in range(2):
            share = split_dataset_by_node(data.to_datasets(), rank, 2)
            share.set_epoch(1)
            seen += chain.from_iterable(torch.utils.data.DataLoader(share, 5, num_workers=2, collate_fn=keys_of))
        assert server.bytes_sent < 1.5 * data.info.archive_bytes
        # Three samples make two shards, which are fewer than the workers.
        few = data.select(range(3))
        for shuffle in (True, False):
            loader = torch.utils.data.DataLoader(few.to_datasets(shuffle=shuffle), num_workers=3, collate_fn=keys_of)
            assert sorted(chain.from_iterable(loader)) == sorted(few.column("__key__"))
    assert sorted(seen) == sorted(photos)


def test_a_state_resumes_in_mid_epoch_and_is_refused_for_another_order(train):
    dataset = train.to_datasets(seed=1)
    whole = keys_of(dataset)
    assert keys_of(islice(dataset, 40)) == whole[:40]
    state = dataset.state_dict()
    resumed = train.to_datasets(seed=1)
    resumed.load_state_dict(state)
    assert keys_of(resumed) == whole[40:]
    other = train.to_datasets(seed=2)
    other.load_state_dict(state)
    with pytest.raises(UsageError, match="another order"):
        next(iter(other))


@pytest.mark.parametrize("epoch", [0, 2])
def test_resuming_after_the_librarys_own_shuffle_is_refused_since_its_buffer_would_be_lost(train, epoch):
    def resumed(make):
        first, second = make(), make()
        first.set_epoch(epoch)
        taken = keys_of(islice(first, 17))
        second.load_state_dict(first.state_dict())
        second.set_epoch(epoch)
        return taken + keys_of(second)

    assert sorted(resumed(train.to_datasets)) == sorted(train.column("__key__"))
    with pytest.raises(UsageError, match="would lose the samples in its buffer"):
        resumed(lambda: train.to_datasets().shuffle(seed=3))


def test_a_rare_member_survives_and_a_value_that_would_be_changed_is_refused(tmp_path):
    def sample(number):
        message = {"role": "user", "content": "12"} | ({"tool_calls": [0.1234567890123]} if number == 20 else {})
        return {"messages": [message], "ids": np.arange(3), "scores": [1, 0.5] if number == 20 else [1]}

    with written(tmp_path, map(sample, range(1000))) as data:
        with pytest.raises(UsageError, match=r"'scores' of .* does not fit.*features="):
            list(data.to_datasets())
        dataset = data.to_datasets(shuffle=False, features={"scores": datasets.List(datasets.Value("float64"))})
        assert dataset.features["ids"] == datasets.List(datasets.Value("int64"))
        found = list(dataset.remove_columns("__key__"))
        assert found == [sample(number) | {"ids": [0, 1, 2]} for number in range(1000)]
        few = data.select(range(10)).to_datasets()
        assert few.features["messages"] == datasets.List(dict.fromkeys(["role", "content"], datasets.Value("string")))
        with pytest.raises(UsageError, match="has no field 'score'"):
            data.to_datasets(features={"score": datasets.Value("float64")})


@pytest.mark.parametrize(("options", "rate"), [({}, 8000), ({"decode": True, "sampling_rate": 16_000}, 16_000)])
def test_clips_are_decoded(tmp_path, options, rate):
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/1.wav", np.full((8000, 2), 0.25), 8000)
    nra_writer.pack(tmp_path / "clips", tmp_path / "clips.nra")
    with nra_writer.open(tmp_path / "clips.nra", **options) as data:
        dataset = data.to_datasets()
        assert isinstance(dataset.features["audio"], datasets.Audio)
        (sample,) = dataset
    assert (sample["audio"]["sampling_rate"], sample["audio"]["array"].shape) == (rate, (2, rate))
    assert sample["audio"]["array"][0, 4000] == pytest.approx(0.25, abs=0.001)


def test_objects_keep_their_boxes_and_class_names(tmp_path):
    nra_writer.pack(drawings.dataset(tmp_path / "kites", "coco"), tmp_path / "kites.nra")
    with nra_writer.open(tmp_path / "kites.nra") as data:
        dataset = data.to_datasets()
        objects = next(iter(dataset))["objects"]
    assert objects["boxes"] == [list(drawings.BOX)]
    assert dataset.features["objects"]["labels"].feature.int2str(objects["labels"]) == ["kite"]


def test_a_transform_makes_the_samples_and_a_mixture_moves_on_each_epoch(train):
    view = train.select(range(6))
    view.transform = lambda sample: {"size": len(sample["image"])}
    assert list(view.to_datasets(shuffle=False)) == [{"size": size} for size in view.column("image.bytes")]
    mixed = mix([train], weights=[1], length=30)
    dataset, loader = mixed.to_datasets(), Loader(mixed, 30)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert keys_of(dataset) == keys_of(chain.from_iterable(loader))
