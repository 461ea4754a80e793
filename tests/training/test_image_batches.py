import io
import json
import os
import resource
import subprocess
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

from nra_reader import training
from nra_reader.errors import ArchiveError, StorageError, UsageError
from nra_reader.media.decode import decode_image

torch = pytest.importorskip("torch")
ImageBatches = training.ImageBatches
LEVELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
PEERS_PYTHON = Path(os.environ.get("NRA_PEERS_PYTHON") or Path(__file__).parents[2] / ".venv-peers/bin/python")
WITH_TORCHVISION = """
import json, sys, torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional as F

crops = []
for path, (left, top, right, bottom), flip, side in json.load(sys.stdin):
    crop = F.resized_crop(Image.open(path).convert("RGB"), top, left, bottom - top, right - left, [side, side])
    crop = F.to_tensor(F.hflip(crop) if flip else crop)
    crops.append(F.normalize(crop, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
torch.manual_seed(0)
photo = torch.empty(3, 300, 500)
boxes = [transforms.RandomResizedCrop.get_params(photo, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
torch.save([crops, boxes], sys.argv[1])
"""


@pytest.fixture(params=["simplejpeg", "Pillow"])
def decoder(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr("nra_reader.training.cropping.simplejpeg", None)
    else:
        pytest.importorskip("simplejpeg")


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def from_torchvision(data, tmp_path_factory):
    if not PEERS_PYTHON.exists():
        pytest.skip("torchvision is among the peers, which are not installed: make .venv-peers/.peers")
    paths, jobs = sorted((data / "food101").rglob("*.jpg"))[::30], []
    samples = [{"__key__": path.name, "image": path.read_bytes()} for path in paths]
    steps = [ImageBatches(side, crop="random", flip=True) for side in (224, 64)]
    for step in steps:
        step.set_epoch(0)
        stacker = step.stacker
        for path, seed in zip(paths, stacker.crop_seeds(samples, paths), strict=True):
            jobs.append([str(path), stacker.box(seed, *Image.open(path).size), stacker.flips(seed), stacker.sides[0]])
    result = tmp_path_factory.mktemp("torchvision") / "result.pt"
    subprocess.run([PEERS_PYTHON, "-c", WITH_TORCHVISION, result], input=json.dumps(jobs), text=True, check=True)
    return samples, steps, jobs, *torch.load(result)


@pytest.mark.slow
def test_the_crops_are_torchvisions_within_the_stated_tolerance(from_torchvision, decoder):
    samples, steps, jobs, theirs, _ = from_torchvision
    ours = [crop for step in steps for crop in step(samples)["image"]]
    levels = 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    reduced = []
    for (_, box, _, side), our, their in zip(jobs, ours, theirs, strict=True):
        difference = (our - their).abs() * levels
        if box.reduction((side, side)) == 1:
            assert difference.max() <= 2.01
        else:
            reduced.append(float(difference.mean()))
    assert 20 < len(reduced) < len(jobs) - 20
    assert np.mean(reduced) <= 3
    assert max(reduced) <= 5


@pytest.mark.slow
def test_the_boxes_are_spread_as_torchvisions_are(from_torchvision):
    crop, chance = from_torchvision[1][0].stacker.crop_rule, Random(0)
    boxes = [crop.box(500, 300, chance) for _ in range(3000)]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    quantiles = [np.quantile(one, [0.1, 0.5, 0.9], axis=0) for one in (ours, from_torchvision[-1])]
    assert np.abs(quantiles[0] - quantiles[1]).max() < 12


@pytest.mark.parametrize("channels", [1, 3])
def test_it_takes_whatever_decode_takes_and_sees_the_same_picture(data, decoder, channels):
    levels = {name: values[:channels] for name, values in LEVELS.items()}
    compared = 0
    for path in sorted(path for path in (data / "odd-images").rglob("*.*")):
        content = path.read_bytes()
        try:
            image = decode_image(content)
        except Exception:
            with pytest.raises(ArchiveError, match="'image' of sample 'odd' is not a valid image"):
                ImageBatches(32, **levels)([{"__key__": "odd", "image": content}])
            continue
        ours = ImageBatches(32, **levels)([{"image": content}])["image"]
        assert (ours - training.Collate(size=32, **levels)([image])).abs().mean() < 6, path
        compared += 1
    assert compared > 30


@pytest.mark.parametrize("stored", [(1, 1), (1, 300), (300, 1), (7, 9), (65, 63), (513, 71)])
def test_any_size_of_image_gives_any_size_of_crop(decoder, stored):
    content = encoded(Image.new("RGB", stored, (200, 100, 50)))
    for size in (1, (1, 9), (9, 1), 8, 40):
        step = ImageBatches(size, crop="random", flip=True, **LEVELS)
        step.set_epoch(0)
        batch = step([{"__key__": str(number), "image": content} for number in range(8)])["image"]
        assert batch.shape == (8, 3, *np.broadcast_to(size, 2))
        assert (batch - torch.tensor([200, 100, 50])[:, None, None]).abs().max() < 3


def test_a_crop_depends_on_the_sample_and_epoch_and_not_on_who_reads_it(train):
    def crops(*loaders):
        batches = [batch for loader in loaders for batch in loader]
        assert all(batch["label"].dtype == torch.int64 for batch in batches)
        pairs = (zip(batch["__key__"], batch["image"], strict=True) for batch in batches)
        return {key: image.numpy().tobytes() for batch in pairs for key, image in batch}

    step = ImageBatches(8, crop="random", flip=True)
    loader = training.Loader(train, 8, collate_fn=step)
    first, second = crops(loader), crops(loader)
    assert sum(first[key] == second[key] for key in first) < 3
    assert crops(training.Loader(train, 8, collate_fn=step, seed=1)) != first
    ranks = [training.Loader(train, 5, collate_fn=step, rank=rank, world_size=2, run_length=4) for rank in (0, 1)]
    assert crops(*ranks) == first
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    for loader in (
        training.DataLoader(train, 7, collate_fn=step, **workers),
        training.DataLoader(train, 7, sampler=range(len(train)), collate_fn=lambda samples: step(samples)),
    ):
        assert [crops(loader), crops(loader)] == [first, second]
    plain = torch.utils.data.DataLoader(train, 9, collate_fn=step)
    with pytest.warns(UserWarning, match="does not know the epoch"):
        assert crops(plain) == first
    step.set_epoch(1)
    assert crops(plain) == second


def in_a_worker(train, setup):
    data, step = train.select(range(41)), ImageBatches(8)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True, "worker_init_fn": setup}
    return training.DataLoader(data, 2, collate_fn=step), training.DataLoader(data, 2, collate_fn=step, **options)


def share_by_name(worker):
    torch.multiprocessing.set_sharing_strategy("file_system")


@pytest.mark.parametrize("setup", [None, share_by_name])
def test_a_loop_may_keep_every_batch_and_move_it_to_other_memory(train, setup):
    alone, loader = in_a_worker(train, setup)
    kept = [batch["image"] for batch in loader]
    for batch in loader:
        # As a queue does under PyTorch's other sharing strategy.
        batch["image"].untyped_storage()._share_filename_cpu_()
        kept.append(batch["image"])
    assert [batch.tolist() for batch in kept] == [batch["image"].tolist() for batch in alone] * 2


def test_a_batch_that_does_not_fit_in_shared_memory_says_what_to_do(train, raises_in_a_worker):
    def leave_little_room(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with raises_in_a_worker(StorageError, match=r"/dev/shm cannot take a batch.*--shm-size"):
        next(iter(in_a_worker(train, leave_little_room)[1]))


def test_fields_are_found_or_named_and_never_guessed():
    photo = encoded(Image.new("RGB", (20, 10), "red"), "PNG")
    images, labels = ImageBatches(4)([(photo, 1), (decode_image(photo), 2)])
    assert (images.shape, labels.tolist()) == ((2, 3, 4, 4), [1, 2])
    assert torch.equal(ImageBatches(4)([photo, photo]), images)
    pair = [{"photo": photo, "mask": photo}]
    with pytest.raises(UsageError, match="2 fields of bytes"):
        ImageBatches(4)(pair)
    assert ImageBatches(4, images="photo")(pair)["mask"] == [photo]
    with pytest.raises(UsageError, match="does not crop masks"):
        ImageBatches(4, images="photo")([{"photo": photo, "mask": decode_image(photo)}])
    with pytest.raises(UsageError, match="told of the field 'image'"):
        ImageBatches(4, images="image")(pair)
    with pytest.raises(UsageError, match="of sample 'b' is missing"):
        ImageBatches(4)([{"__key__": "a", "image": photo}, {"__key__": "b", "image": None}])


def test_a_photo_that_is_cut_short_is_named(decoder):
    photo = encoded(Image.frombytes("RGB", (64, 64), Random(0).randbytes(64 * 64 * 3)))
    with pytest.raises(ArchiveError, match=r"sample 'half'.*truncated"):
        ImageBatches(8)([{"__key__": "half", "image": photo[: len(photo) // 2]}])


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"crop": "centre"}, {"scale": (1, 0.5)}, {"ratio": 1}, {"crop_fraction": 2}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        ImageBatches(**{"size": 8, "crop": "random"} | options)
