"""What we rely on in PyTorch that it does not promise. A failure here names what a new version has changed."""

import sys
import tempfile

import pytest

from nra_reader import training

torch = pytest.importorskip("torch")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_untyped_storage_new_shared_fd_cpu_maps_a_file_as_shared_memory():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.write(b"abcd")
        file.flush()
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), 4)
    assert (storage.is_shared(), bytes(storage.tolist())) == (True, b"abcd")


def test_untyped_storage_new_shared_allocates_shared_memory():
    storage = torch.UntypedStorage._new_shared(12)
    assert (storage.is_shared(), storage.nbytes()) == (True, 12)


@pytest.mark.parametrize("gone", [["_storage_from_descriptor"], ["_storage_from_descriptor", "_new_shared_storage"]])
def test_a_worker_makes_the_same_batches_without_those_constructors(train, monkeypatch, gone):
    for name in gone:
        monkeypatch.setattr(f"nra_reader.training.shared_memory.{name}", None)
    options = {"collate_fn": training.ImageBatches(8), "multiprocessing_context": "fork"}
    alone, in_a_worker = (
        [
            batch["image"].tolist()
            for batch in training.Loader(train.select(range(5)), 2, num_workers=workers, **options)
        ]
        for workers in (0, 1)
    )
    assert in_a_worker == alone


def test_a_dataloader_keeps_its_batch_sampler_in_its_instance_dict(train):
    from nra_reader.training.samplers import DealtBatchSampler, RankSampler

    loader = training.DataLoader(train, 8)
    assert (type(loader.sampler), type(loader.batch_sampler)) == (RankSampler, DealtBatchSampler)


def test_a_distributed_sampler_has_no_attribute_that_ours_lacks(train):
    """Ours does not call the base class's `__init__`. Lightning and accelerate work without these four."""
    theirs = set(vars(torch.utils.data.DistributedSampler(train, 1, 0)))
    ours = training.DataLoader(train, 8).sampler
    assert {name for name in theirs if not hasattr(ours, name)} == {"dataset", "drop_last", "num_samples", "total_size"}


class Batch(list):
    pass


class Witness(torch.utils.data.Dataset):
    def __getitems__(self, batch):
        return [torch.utils.data.get_worker_info().id, type(batch) is Batch]


def test_a_dataloader_hands_each_batch_unchanged_to_its_workers_in_turn():
    options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": tuple}
    loader = torch.utils.data.DataLoader(Witness(), batch_sampler=[Batch([0])] * 7, **options)
    assert list(loader) == [(step % 2, True) for step in range(7)]
