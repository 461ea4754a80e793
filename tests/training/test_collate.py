import io
import pickle

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import nra_writer
from nra_reader import training
from nra_reader.errors import UsageError
from nra_reader.media.decode import decode_audio, decode_image
from nra_reader.media.image_array import image_array
from tests.support.made_data import clip, picture

torch = pytest.importorskip("torch")
Collate = training.Collate
UNSCALED = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}


@pytest.mark.parametrize("workers", [0, 1])
def test_images_become_normalized_float32(url, photos, workers):
    data = nra_writer.open(url, split="train", decode=True)
    batch = next(iter(training.Loader(data, 6, collate_fn=Collate(), num_workers=workers)))
    pixels = np.stack([Image.open(io.BytesIO(photos[key])) for key in batch["__key__"]])
    expected = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    assert (batch["image"].dtype, batch["image"].is_contiguous(), batch["label"].dtype) == (
        torch.float32,
        True,
        torch.int64,
    )
    np.testing.assert_allclose(batch["image"], expected, atol=1e-6)


@pytest.mark.parametrize("loader", [training.Loader, torch.utils.data.DataLoader])
def test_workers_send_bytes_and_only_the_training_process_touches_the_device(url, monkeypatch, loader):
    from nra_reader.training.finishing import Finisher

    moved, move = [], Finisher._moved
    monkeypatch.setattr(Finisher, "_moved", lambda self, tensor: moved.append(tensor.dtype) or move(self, tensor))
    data = nra_writer.open(url, split="validation", decode=True)
    # The meta device stands in for a GPU.
    (batch,) = loader(data, 20, collate_fn=Collate("meta"), num_workers=1)
    assert (batch["image"].device.type, batch["image"].shape, batch["label"].device.type) == (
        "meta",
        (20, 3, 16, 24),
        "meta",
    )
    assert torch.uint8 in moved


def test_a_size_covers_and_crops_the_centre():
    wide = Image.new("RGB", (90, 20), "red")
    wide.paste("blue", (20, 0, 70, 20))
    images = Collate(size=(4, 8), **UNSCALED)([wide, Image.new("L", (5, 50), 7)])
    assert images.shape == (2, 3, 4, 8)
    assert images[:, :, 0, 0].round().tolist() == [[0, 0, 255], [7, 7, 7]]


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("I;16", (2, 2), 0x8080), [128, 128, 128]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), [0, 255, 255]),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), [255, 255, 255]),
        (Image.new("1", (2, 2), 1), [255, 255, 255]),
    ],
)
def test_other_modes_are_converted(image, colour):
    assert Collate(**UNSCALED)([image])[0, :, 0, 0].round().tolist() == colour


def test_every_odd_image_collates(data):
    images = [decode_image(path.read_bytes()) for path in (data / "odd-images").glob("*/*")]
    assert len(images) > 50
    assert Collate(size=8, mean=[0], std=[1])(images).shape == (len(images), 1, 8, 8)
    assert Collate(size=8)(images).isfinite().all()


def test_arrays_and_tensors_that_are_named_as_images():
    array = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    sample = {"array": array, "tensor": torch.from_numpy(array).permute(2, 0, 1), "mask": array}
    batch = Collate(images=["array", "tensor"], **UNSCALED)([sample])
    assert batch["array"].round().tolist() == batch["tensor"].round().tolist() == [array.transpose(2, 0, 1).tolist()]
    assert batch["mask"].dtype == torch.uint8


def test_other_fields():
    def sample(number):
        return {
            "text": "007",
            "score": number / 2,
            "huge": 2**63 + number,
            "sometimes": number or None,
            "ragged": np.arange(number + 1, dtype=">i4"),
            "half": np.full(2, number + 0.5, ml_dtypes.bfloat16),
            "pair": (number, "a"),
        }

    batch = Collate()([sample(0), sample(1)])
    assert (batch["text"], batch["sometimes"], batch["huge"]) == (["007"] * 2, [None, 1], [2**63, 2**63 + 1])
    assert batch["score"].tolist() == [0, 0.5]
    assert [row.tolist() for row in batch["ragged"]] == [[0], [0, 1]]
    assert (batch["half"].dtype, batch["half"].tolist()) == (torch.bfloat16, [[0.5, 0.5], [1.5, 1.5]])
    assert (batch["pair"][0].tolist(), batch["pair"][1]) == ([0, 1], ["a", "a"])


@pytest.mark.parametrize(
    ("other", "message"),
    [(Image.new("RGB", (3, 2)), "Give Collate a size"), (None, "is missing"), (b"", "decode=True")],
)
def test_what_cannot_be_stacked_says_what_to_do(other, message):
    with pytest.raises(UsageError, match=message):
        Collate()([{"image": Image.new("RGB", (2, 2))}, {"image": other}])


def test_a_size_that_cannot_be_met_is_refused(train):
    with pytest.raises(UsageError, match="decode=True"):
        Collate(size=8)(train[:2])
    assert Collate(size=8)([{"image": Image.new("RGB", (9, 9)), "raw": b"x"}])["raw"] == [b"x"]
    for size in (0, (8, -1), (3, 8, 8)):
        with pytest.raises(UsageError, match="at least 1 pixel"):
            Collate(size=size)


def ids_and_photo(top):
    ids = np.random.default_rng(0).choice([0, 3, 7, top], (6, 10)).repeat(8, 0).repeat(8, 1)
    return ids, Image.fromarray(np.uint8(255) * (ids == top))


def mask_of(ids, mode):
    mask = Image.fromarray(ids.astype({"I;16": "<u2", "I;16B": ">u2", "I": "i4"}.get(mode, "u1")))
    if mode == "P":
        mask.putpalette(bytes(range(256))[::-1] * 3)
        mask.info["transparency"] = 3
    return mask


@pytest.mark.parametrize(("mode", "top"), [("P", 255), ("L", 255), ("I;16", 65535), ("I;16B", 300), ("I", 2**24 + 1)])
def test_masks_keep_their_ids_and_stay_aligned_with_their_image(mode, top):
    ids, photo = ids_and_photo(top)
    sample = {"image": photo, "seg.png": mask_of(ids, mode)}
    whole = Collate()([sample, sample])["seg.png"]
    assert (whole.dtype, whole.tolist()) == (torch.int64, [ids.tolist()] * 2)
    assert Collate(size=24)([sample])["seg.png"][0].tolist() == ids[::2, 16:64:2].tolist()
    batch = Collate(size=(37, 29), mean=[0], std=[1])([sample])
    assert set(batch["seg.png"].unique().tolist()) == {0, 3, 7, top}
    assert (batch["seg.png"][batch["image"][:, 0] > 0.8] == top).all()
    assert (batch["seg.png"][batch["image"][:, 0] < 0.2] != top).all()


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_array_that_is_named_as_an_image_is_resized_with_its_mask_and_its_boxes(channels, as_tensor):
    ids = np.zeros((48, 80), np.uint8)
    ids[8:24, 32:48] = 255
    array = np.dstack([ids] * channels)
    picture = torch.from_numpy(array).permute(2, 0, 1) if as_tensor else array
    options = {"size": 24, "mean": [0] * channels, "std": [1] * channels}
    batch = Collate(images="image", **options)([{"image": picture, "mask": ids}])
    small = ids[::2, 16:64:2]
    assert batch["mask"].tolist() == [small.tolist()]
    assert (batch["image"] > 0.5).tolist() == [[(small == 255).tolist()] * channels]
    assert Collate(images=0, **options)([(picture, 7)])[0].equal(batch["image"])
    assert Collate(images="inner", **options)([{"outer": {"inner": picture}}])["outer"]["inner"].equal(batch["image"])
    objects = {"boxes": np.array([[32, 8, 48, 24]], np.float32), "labels": np.array([1])}
    detected = Collate(images="image", **options)([{"image": picture, "objects": objects}])
    assert detected["objects"][0]["boxes"].tolist() == [[8, 4, 16, 12]]
    assert detected["image"].shape == (1, channels, 24, 24)


def test_a_mask_is_not_resized_without_the_array_that_it_belongs_to():
    sample = {"photo": np.zeros((12, 16, 3), np.uint8), "seg": np.ones((12, 16), np.uint8)}
    with pytest.raises(UsageError, match="resize the mask 'seg', and not the array 'photo'"):
        Collate(size=8, masks="seg")([sample])


def test_masks_of_other_names_and_forms():
    ids, photo = ids_and_photo(255)
    small, mask = ids[::2, 16:64:2], mask_of(ids, "P")
    assert Collate(size=24, masks=1)([(photo, mask)])[1][0].tolist() == small.tolist()
    sample = {"image": photo, "target": mask, "mask": ids, "gt": torch.from_numpy(ids)[None], "label": photo}
    sample |= {"trimap": photo.convert("1"), "seg": photo.convert("RGB"), "attention_mask": np.ones((5, 5))}
    batch = Collate(size=24, masks="target", images="label")([sample])
    assert batch["target"].tolist() == batch["mask"].tolist() == batch["gt"][0].tolist() == [small.tolist()]
    assert batch["trimap"][0].tolist() == (small == 255).tolist()
    assert batch["seg"][0].tolist() == [(255 * (small == 255)).tolist()] * 3
    assert (batch["attention_mask"].shape, batch["label"].dtype) == ((1, 5, 5), torch.float32)
    for options, other, message in [({}, None, "is missing"), ({"masks": "maks"}, mask, "told of the field 'maks'")]:
        with pytest.raises(UsageError, match=message):
            Collate(**options)([{"mask": mask}, {"mask": other}])


def test_a_photo_under_a_masks_name_stays_a_photo():
    photo = decode_image(picture(0))
    batch = Collate(masks="seg")([{"image": photo, "gt": photo, "instance_image": photo, "seg": photo}])
    assert batch["gt"].tolist() == batch["instance_image"].tolist() == batch["image"].tolist()
    assert batch["seg"].dtype == torch.int64


def test_deep_and_float_images_keep_their_values():
    floats = np.array([[-1000.5, 1e-4], [0.3, 3000]], np.float32)
    deep = np.array([[1, 2], [4095, 65535]], np.uint16)
    images = [Image.fromarray(floats), Image.fromarray(deep), Image.new("L", (2, 2), 51)]
    batch = Collate(mean=[0], std=[1])(images)[:, 0]
    np.testing.assert_allclose(batch, [floats, deep / 65535, np.full((2, 2), 0.2)], rtol=1e-6)
    assert Collate(size=3, mean=[0] * 3, std=[1] * 3)([Image.new("F", (9, 5), -7.5)]).unique().tolist() == [-7.5]


def test_images_that_come_as_arrays():
    bands = np.broadcast_to(np.array([1, 300, 4000, 50_000, 9], np.uint16), (6, 8, 5))
    for count in (4, 5):
        batch = Collate(size=4, mean=[0] * count, std=[1 / 65535] * count)([image_array(bands[..., :count])])
        assert (batch.shape, batch[0, :, 1, 1].round().tolist()) == ((1, count, 4, 4), bands[0, 0, :count].tolist())
        with pytest.raises(UsageError, match=f"'tile' has {count} bands"):
            Collate()([{"tile": image_array(bands[..., :count])}])
    clear = image_array(np.zeros((6, 8, 4), np.uint16), has_alpha=True)
    batch = Collate(**UNSCALED)([pickle.loads(pickle.dumps(clear)), Image.new("RGB", (8, 6), (1, 2, 3))])
    assert batch[:, :, 0, 0].round().tolist() == [[255] * 3, [1, 2, 3]]
    assert Collate()([image_array(bands) / 2])[0, 0, 0].tolist() == (bands[0, 0] / 2).tolist()
    infrared = Image.new("RGBA", (8, 6), (9, 8, 7, 0))
    assert Collate(size=2, mean=[0] * 4, std=[1 / 255] * 4)([infrared])[0, :, 0, 0].round().tolist() == [9, 8, 7, 0]


def test_floats_are_float32_and_a_value_that_would_be_lost_raises():
    for values in ([0.1, 2.5], [float("nan"), float("inf")], [2.0**40, 1]):
        assert Collate()(values).dtype == torch.float32
    for values in ([1_700_000_000.25, 0.1], [2**24 + 1, 0.5], [1e300, 0], [1e-300, 0]):
        rows = [{"time": value} for value in values]
        with pytest.raises(UsageError, match="'time' has the value"):
            Collate()(rows)
        assert Collate(dtypes={"time": torch.float64})(rows)["time"].tolist() == values
    rows = [{"lat": 48.858370123}]
    with pytest.warns(UserWarning, match="rounds 'lat'"):
        assert Collate()(rows)["lat"].dtype == torch.float32
    assert Collate(dtypes={"lat": torch.float64})(rows)["lat"].tolist() == [48.858370123]
    assert Collate(dtypes={"lat": torch.float32})(rows)["lat"].dtype == torch.float32


def test_audio_and_tokens_are_padded_and_their_lengths_given():
    samples = [
        {"audio": decode_audio(clip(n, 3 + n)), "ids": [7] * n, "labels": np.ones(n, "u2"), "words": ["a"], "n": n}
        for n in (2, 0)
    ]
    batch = Collate(pad=True, pad_value={"labels": -100})(samples)
    assert batch["audio"].tolist() == [samples[0]["audio"].tolist(), [*samples[1]["audio"].tolist(), 0, 0]]
    assert (batch["audio"].dtype, batch["audio_lengths"].tolist()) == (torch.float32, [5, 3])
    assert (batch["ids"].dtype, batch["ids"].tolist(), batch["ids_lengths"].tolist()) == (
        torch.int64, [[7, 7], [0, 0]], [2, 0],
    )  # fmt: skip
    assert (batch["labels"].tolist(), batch["words"], batch["n"].tolist()) == (
        [[1, 1], [-100] * 2],
        [["a"]] * 2,
        [2, 0],
    )
    assert Collate(pad=True)(samples[:1])["audio_lengths"].tolist() == [5]
    assert Collate(pad="audio")(samples)["ids"] == [[7, 7], []]
    (values, lengths), _ = Collate(pad=True)([(np.ones((2, 2)), 0), (np.ones((1, 2)), 1)])
    assert (values.sum((1, 2)).tolist(), lengths.tolist()) == ([4, 2], [2, 1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"audio": decode_audio(clip(0, rate=16000))}, "sampling rates"),
        ({"audio": np.zeros((800, 2))}, "only the first axis"),
        ({"audio": None}, "is missing"),
        ({"audio": np.zeros(3), "audio_lengths": 3}, "Rename it"),
    ],
)
def test_what_cannot_be_padded_says_why(other, message):
    with pytest.raises(UsageError, match=message):
        Collate(pad=True)([{"audio": decode_audio(clip(0))}, other])


def column(collate, *values):
    return collate([{"x": value} for value in values])["x"]


def test_a_later_batch_takes_the_type_of_the_first():
    collate = Collate()
    assert column(collate, 2.5, 3).dtype == column(collate, 1, 2).dtype == torch.float32
    collate = Collate()
    assert (column(collate, 1, None), column(collate, 1, 2)) == ([1, None], [1, 2])
    collate = Collate()
    column(collate, np.ones(2), np.ones(3))
    assert [type(one) for one in column(collate, np.ones(2))] == [torch.Tensor]
    assert column(Collate(dtypes={"x": list}), 1, 2) == [1, 2]


@pytest.mark.parametrize(
    ("first", "later"),
    [([1, 2], [1.5]), ([1, 2], [1, None]), ([0.5], [2**24 + 1]), ([np.ones(2, "f4")], [np.ones(2, "f8")])],
)
def test_a_batch_that_cannot_take_that_type_raises(first, later):
    collate = Collate()
    column(collate, *first)
    with pytest.raises(UsageError, match=r"'x' was .* in an earlier batch"):
        column(collate, *later)


def test_workers_agree_on_a_type(raises_in_a_worker):
    """The second worker sees only floats, and the first only whole numbers."""
    collate = Collate()
    assert next(iter(torch.utils.data.DataLoader([{"x": 1}], collate_fn=collate, num_workers=1)))["x"].item() == 1
    with raises_in_a_worker(UsageError, match="in an earlier batch"):
        next(iter(torch.utils.data.DataLoader([{"x": 1.5}], collate_fn=collate, num_workers=1)))


@pytest.mark.parametrize("sample", [{"x": 1}, (1, 2.5)])
def test_a_batch_on_a_device_passes_through_pin_memory(sample):
    from torch.utils.data._utils.pin_memory import pin_memory

    batch = Collate("meta")([sample])
    assert pin_memory(batch) is batch
    assert isinstance(batch, type(sample))


def test_boxes_and_masks_keep_their_classes_when_pinned_for_a_gpu(monkeypatch):
    from nra_reader.training.finishing import _pinned

    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    # Pinning needs a GPU. This copy stands in for it, and drops the class as torchvision 0.19 does.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.as_subclass(torch.Tensor).clone())
    boxes = _pinned(tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(10, 20)))
    assert (type(boxes), boxes.canvas_size, boxes.tolist()) == (tv_tensors.BoundingBoxes, (10, 20), [[1, 2, 3, 4]])
    assert type(_pinned(tv_tensors.Mask(torch.ones(1, 10, 20)))) is tv_tensors.Mask


@pytest.mark.parametrize("value", [40_000, np.array([40_000]), [40_000]])
def test_a_number_that_the_chosen_type_cannot_hold_raises(value):
    with pytest.raises(UsageError, match=r"'x' has the value 40000, which torch\.int16 cannot hold"):
        column(Collate(pad=True, dtypes={"x": torch.int16}), value)


def test_padding_keeps_its_value_among_booleans_and_follows_a_batch_of_empty_rows():
    assert column(Collate(pad=True, pad_value=-100), [True, False], [True]).tolist() == [[1, 0], [1, -100]]
    collate = Collate(pad=True)
    column(collate, [], [])
    assert column(collate, [1, 2], []).tolist() == [[1, 2], [0, 0]]


def test_a_type_that_was_asked_for_must_hold_the_padding():
    rows = [{"ids": np.ones(2, "uint16")}, {"ids": np.ones(1, "uint16")}]
    assert Collate(pad=True, pad_value=-100)(rows)["ids"].tolist() == [[1, 1], [1, -100]]
    with pytest.raises(UsageError, match=r"padded with 70000, which torch\.int16 cannot hold"):
        Collate(pad=True, pad_value=70_000, dtypes={"ids": torch.int16})(rows)


def test_integers_of_two_widths_are_advised_an_integer_type():
    collate = Collate()
    collate([{"ids": np.ones(2, "int32")}])
    with pytest.raises(UsageError, match=r"dtypes=\{'ids': torch\.int64\}"):
        collate([{"ids": np.ones(2, "int64")}])
