import random
import threading
from itertools import islice

import pytest

import nra_writer
from nra_reader.errors import StorageError
from nra_reader.training import Loader
from tests.support.hub import HubStandIn

torch = pytest.importorskip("torch")


def keys(batches):
    return [sample["__key__"] for batch in batches for sample in batch]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_open_archive_works_as_it_is_in_a_dataloader(url, photos, method):
    data = nra_writer.open(url, split="train")
    assert data[0]["image"] in photos.values()
    workers = 2 if method == "fork" else 1
    loader = torch.utils.data.DataLoader(
        data, batch_size=32, shuffle=True, num_workers=workers, multiprocessing_context=method
    )
    batches = list(loader)
    assert sorted(pair for batch in batches for pair in zip(batch["__key__"], batch["image"], strict=True)) == sorted(
        photos.items()
    )
    names = data.features["label"]["names"]
    assert [names[label] for label in batches[0]["label"]] == [key.split("/")[1] for key in batches[0]["__key__"]]


def test_a_dataloaders_batch_is_fetched_side_by_side(url, server):
    data = nra_writer.open(url, split="train")
    data[:]
    together = threading.Barrier(32, timeout=60)
    server.on_request = lambda request: together.wait() and None
    (batch,) = torch.utils.data.DataLoader(data, batch_size=32, sampler=range(0, 96, 3))
    assert len(batch["image"]) == 32
    assert not together.broken


def test_workers_change_nothing_in_the_order_or_the_resume(url, train):
    data, seen, state = nra_writer.open(url, split="train"), [], Loader(train, 5, seed=2).state_dict()
    for workers, method, steps in [(2, "fork", 5), (1, "spawn", 4), (0, None, 1), (2, "fork", None)]:
        loader = Loader(data, 5, num_workers=workers, multiprocessing_context=method)
        loader.load_state_dict(state)
        seen += keys(islice(loader, steps))
        state = loader.state_dict()
    assert seen == keys(Loader(train, 5, seed=2))


def test_workers_draw_anew_for_each_epoch_and_rank_and_repeat_with_the_seed(url):
    data = nra_writer.open(url, split="validation", transform=lambda sample: (random.random(), torch.rand(()).item()))

    def draws(rank, epoch):
        loader = Loader(data, 5, num_workers=2, multiprocessing_context="fork", rank=rank, world_size=2)
        loader.set_epoch(epoch)
        return [number for batch in loader for sample in batch for number in sample]

    first = draws(0, 0)
    assert draws(0, 0) == first
    assert len({*first, *draws(1, 0), *draws(0, 1)}) == 60


def test_a_workers_error_reaches_the_loop(url, server, monkeypatch, raises_in_a_worker):
    # The server has granted ranges before, so each worker goes through all of its retries: half a minute of waiting.
    monkeypatch.setattr("nra_reader.storage.retry.FIRST_WAIT", 0.001)
    loader = Loader(nra_writer.open(url), 8, num_workers=2, multiprocessing_context="fork")
    server.fail("ignore-range", times=None, after=30)
    with raises_in_a_worker(StorageError, match="ignores the Range header"):
        list(loader)


def test_a_rank_resolves_once_for_all_its_workers_and_epochs(packed, tmp_path, monkeypatch):
    with HubStandIn(tmp_path) as hub:
        hub.patch(monkeypatch)
        hub.add_repo("me/photos", {"photos.enc.nra": packed[0] / "photos.enc.nra"}, private=True)
        loader = Loader(nra_writer.open("hf://datasets/me/photos/photos.enc.nra"), 16, num_workers=2)
        assert sorted(keys(loader)) == sorted(keys(loader)) == sorted(packed[1])
        assert len(hub.seen("resolve")) == 1
