"""Two real CPU ranks, over HTTP from an encrypted archive of 103 photos, which no batch size here divides."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pytest

import nra_writer
from nra_reader.training import Loader
from tests.support.docs import PROJECT
from tests.support.servers import serve_folder
from tests.training import stock_trainers

pytestmark = pytest.mark.slow


def launch(launcher, name, needs, site, folder):
    if missing := [module for module in needs if not find_spec(module)]:
        pytest.skip(f"{missing[0]} is not installed")
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")])),
    }
    with serve_folder(site) as server:
        script = [Path(__file__).with_name("two_ranks.py"), name, f"{server.url}/photos.enc.nra"]
        process = subprocess.Popen([sys.executable, *launcher, *script], cwd=folder, env=env, start_new_session=True)
        try:
            assert process.wait(timeout=400) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    logs = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [log.get(name) for log in logs] for name in logs[0]}


def seen(ranks):
    return sorted(chain.from_iterable(chain(*ranks)))


def assert_epochs(epochs, keys):
    for ranks in epochs:
        assert seen(ranks) == sorted(keys)
        assert len(ranks[0]) == len(ranks[1])
    assert len({json.dumps(ranks) for ranks in epochs}) == len(epochs) > 1


def assert_example(log, name, train):
    """Gives each rank's six training batches."""
    kept, held = (set(view.column("__key__")) for view in train.random_split([0.8, 0.2], stratify="label"))
    ranks = [[batch for batch in rank if batch[0] in kept] for rank in log[name]]
    assert_epochs([[rank[:3] for rank in ranks], [rank[3:] for rank in ranks]], kept)
    assert set(re.findall(r"\d right of (\d+)", log[f"{name} printed"][0])) == {str(len(held))}
    return ranks, kept


def assert_resumed_example(log, name, train):
    whole, kept = assert_example(log, name, train)
    assert [[batch for batch in rank if batch[0] in kept] for rank in log[f"{name} resumed"]] == [
        rank[4:] for rank in whole
    ]


def test_lightning(packed, photos, train, tmp_path):
    log = launch([], "lightning", ["lightning"], packed[0], tmp_path)
    for kind in ("Loader", "DataLoader"):
        epochs = [log[f"{kind} {epoch}"] for epoch in range(3)]
        assert_epochs(epochs, photos)
        assert [seen(log[f"{kind} validation {epoch}"]) for epoch in range(3)] == [sorted(photos)] * 3
        # An epoch has seven steps.
        assert log[f"{kind} from step=10 1"] == [rank[3:] for rank in epochs[1]]
        for saved in ("step=10", "step=14", "epoch=1"):
            assert log[f"{kind} from {saved} 2"] == epochs[2]
        assert not {f"{kind} from step=14 1", f"{kind} from epoch=1 1"} & set(log)
    assert seen(log["predicted"]) == seen(log["predicted by a hook"]) == sorted(photos)
    assert_resumed_example(log, "lightning", train)


@pytest.fixture(scope="module")
def under_torchrun(packed, tmp_path_factory):
    """The ranks' log, and the folder that they worked in."""
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    site = shutil.copytree(packed[0], folder / "site")
    stock_trainers.write_inputs(site, folder)
    return launch(torchrun, "torchrun", ["accelerate", "transformers", "trl"], site, folder), folder


def test_an_epoch_stopped_on_two_gloo_ranks_and_resumed_on_one_sees_each_sample_once(under_torchrun, url, photos):
    import torch

    log, folder = under_torchrun
    # A whole epoch in lockstep: a rank with one batch more would have hung in its all-reduce.
    assert [list(map(len, batches)) for batches in log["whole"]] == [[3] * 16 + [2, 1], [3] * 17 + [1]]
    assert seen(log["whole"]) == sorted(photos)

    loader = Loader(nra_writer.open(url, split="train"), 10, num_workers=2)
    loader.load_state_dict(torch.load(folder / "loader.pt"))
    before = seen(log["stopped"])
    assert (loader.epoch, len(before)) == (1, 2 * 7 * 3)
    assert sorted(before + [sample["__key__"] for batch in loader for sample in batch]) == sorted(photos)


def test_torchrun_accelerate_and_the_trainer(under_torchrun, photos, train):
    log, _ = under_torchrun
    assert_example(log, "torchrun", train)

    assert_example(log, "accelerate", train)
    for name in ("accelerate workers", "accelerate buckets"):
        *epochs, lengths = zip(*log[name], strict=True)
        assert_epochs(epochs, photos)
        assert lengths == (7, 7)
    assert log["accelerate resumed"] == [rank[1][3:] for rank in log["accelerate workers"]]
    assert log["accelerate dropped"] == [rank[0][:6] for rank in log["accelerate workers"]]
    assert log["accelerate gathered"] == [train.column("__key__")] * 2

    assert_resumed_example(log, "transformers", train)
    assert set(seen(log["plain trainer"])) == set(photos)
    assert "right of 21" in log["plain trainer printed"][0]


def epochs_of(ranks, steps):
    return [[rank[start : start + steps] for rank in ranks] for start in range(0, len(ranks[0]), steps)]


def test_the_stock_trainer_and_trl_see_each_sample_once_an_epoch(under_torchrun):
    log, _ = under_torchrun
    for name in ("stock trainer", "stock trainer on stored tokens"):
        assert_epochs(epochs_of(log[name], 2), range(stock_trainers.TEXTS))
    for name, shares, steps in (("trl", (23, 22), 3), ("trl with accumulation", (17, 16), 6)):
        assert [list(map(len, rank)) for rank in log[name]] == [[8] * steps] * 2
        first_epoch = [list(chain(*rank))[:share] for rank, share in zip(log[name], shares, strict=True)]
        assert sorted(chain(*first_epoch)) == list(range(sum(shares)))
    assert_epochs(epochs_of(log["trl for two epochs"], 3), range(stock_trainers.CHATS))
    first_loss, second_loss = log["trl evaluation"]
    assert 0 < first_loss == second_loss
