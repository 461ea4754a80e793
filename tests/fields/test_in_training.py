"""Objects and maps in batches, mixtures, exports and the report."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import nra_writer
from nra_reader.errors import UsageError
from nra_reader.training import Collate, DataLoader, ImageBatches, for_torchvision, mix
from nra_writer.export.files import extract_files
from nra_writer.export.webdataset import extract_webdataset
from nra_writer.quality.report import make_report, render_html
from tests.support.drawings import BOX, FORMATS, box_in, dataset, decoded, mask_of, names_in, photo
from tests.support.sources import encoded, write


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """An archive of each format, whose one class is named after the format."""
    folder = tmp_path_factory.mktemp("sets")
    return {name: decoded(dataset(folder / name, name, name, masks=name == "coco"))[0] for name in FORMATS}


def assert_fits(image, target):
    assert target["boxes"][0].tolist() == box_in((image[0] > (image.max() + image.min()) / 2).numpy())
    assert target["boxes"][0].tolist() == box_in(target["masks"][0].numpy())
    assert target["boxes"].canvas_size == image.shape[1:] == target["masks"].shape[1:]


@pytest.mark.parametrize("size", [None, 100, (50, 150)])
@pytest.mark.parametrize("workers", [0, 1])
def test_collate_gives_targets_that_fit_their_images(sets, size, workers):
    (batch,) = DataLoader(sets["coco"], batch_size=2, collate_fn=Collate(size=size), num_workers=workers)
    assert isinstance(batch["image"], torch.Tensor if size else list)
    assert (batch["image"][0].min(), batch["image"][0].max()) == (0, 1)
    assert_fits(batch["image"][0], batch["objects"][0])
    assert batch["objects"][1]["boxes"].shape == (0, 4)


def test_a_stated_mean_normalizes_and_a_crop_removes_what_it_cuts_off(sets):
    batch = Collate(size=(200, 20), mean=[0.5] * 3, std=[0.5] * 3)([sets["coco"][0]])
    assert (batch["image"].min(), {len(values) for values in batch["objects"][0].values()}) == (-1, {0})


def test_v2_transforms_move_a_batchs_objects_and_a_samples(sets):
    change = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize(100)])
    batch = Collate()([sets["coco"][0]])
    assert_fits(*change(batch["image"][0], batch["objects"][0]))
    for transform in (v2.Compose([v2.ToImage(), change]), lambda sample: change(for_torchvision(sample))):
        batch = Collate()(nra_writer.open(sets["coco"].address, decode=True, transform=transform)[:2])
        assert batch["objects"][0]["boxes"].tolist() == [[40, 40, 80, 80]]
        assert_fits(batch["image"][0], batch["objects"][0])


def test_a_transform_that_resizes_the_photo_alone_is_refused(sets):
    def first(transform):
        return nra_writer.open(sets["coco"].address, decode=True, transform=transform)[0]

    for change in (v2.Resize(100), v2.Compose([v2.ToImage(), v2.Resize(100)]), lambda image: np.asarray(image)[::2]):
        with pytest.raises(UsageError, match="left the boxes as they were"):
            first(lambda sample, change=change: sample | {"image": change(sample["image"])})
    for change in (v2.ToImage(), np.asarray, lambda image: image.convert("L")):
        first(lambda sample, change=change: sample | {"image": change(sample["image"])})
    padded = first(lambda sample: {"image": sample["image"].crop((0, 0, 416, 224)), "objects": dict(sample["objects"])})
    assert padded["objects"]["boxes"].tolist() == [list(BOX)]


def test_image_batches_crops_and_flips_objects(sets):
    sample = nra_writer.open(sets["coco"].address)[0]
    crops = ImageBatches(64, crop="random", scale=(0.3, 0.6), flip=True)
    lefts = set()
    for epoch in range(12):
        crops.set_epoch(epoch)
        batch = crops([sample])
        boxes = batch["objects"][0]["boxes"]
        if len(boxes) and (boxes[0, 2:] - boxes[0, :2]).min() > 2:
            assert_fits(batch["image"][0], batch["objects"][0])
            lefts.add(int(boxes[0, 0]))
    assert len(lefts) > 4


def test_mask_and_keypoint_detectors_take_the_batch(tmp_path):
    from torchvision.models.detection import KeypointRCNN, MaskRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    boxes = [BOX, (5, 5, 5, 9)]
    objects = {"boxes": boxes, "labels": [1, 1], "masks": [mask_of()] * 2, "keypoints": [[[250, 90, 2]]] * 2}
    nra_writer.write([{"image": photo(), "objects": objects}], tmp_path / "a.nra")
    batch = Collate()(nra_writer.open(tmp_path / "a.nra", decode=True)[:])
    backbone = torch.nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    small = {"min_size": 64, "rpn_anchor_generator": AnchorGenerator(), "box_batch_size_per_image": 4}
    for model, loss in ((MaskRCNN, "loss_mask"), (KeypointRCNN, "loss_keypoint")):
        options = {"num_keypoints": 1} if model is KeypointRCNN else {}
        assert 0 < model(backbone, 2, **small, **options)(batch["image"], batch["objects"])[loss] < 99


def test_collate_keeps_a_depth_and_scales_a_flow():
    sample = {"image": Image.new("RGB", (40, 20)), "depth": Image.fromarray(np.full((20, 40), 1234, "u2"))}
    batch = Collate(size=10)([sample | {"flow": np.full((2, 20, 40), 6, "f4")}])
    assert (batch["depth"].shape, batch["depth"].unique().tolist()) == ((1, 10, 10), [1234])
    assert (batch["flow"].shape, batch["flow"].unique().tolist()) == ((1, 2, 10, 10), [3])


def test_a_union_renumbers_every_class_number(sets, tmp_path):
    other_coco = decoded(dataset(tmp_path / "coco", "coco", "truck"))[0]
    other_yolo = decoded(dataset(tmp_path / "yolo", "yolo", "cat"))[0]
    names = [*FORMATS, "truck", "cat"]
    with pytest.raises(UsageError, match="label names"):
        mix([sets["voc"], sets["yolo"]])
    mixed = mix([mix(sets.values(), labels="union"), other_coco, other_yolo], labels="union")
    assert mixed.features["objects"]["names"] == ["__background__", *names]
    marked = {names_in(mixed, sample)[0]: sample for sample in mixed if len(sample["objects"]["labels"])}
    assert sorted(marked) == sorted(names)
    for name in ("coco", "truck"):
        assert mixed.features["annotations"]["names"][marked[name]["annotations"][0]["category_id"]] == name
    for name in ("yolo", "cat"):
        assert mixed.features["labels"]["names"][int(marked[name]["labels"].split()[0])] == name


@pytest.mark.parametrize("decode", [False, True])
def test_a_union_renumbers_masks_and_refuses_what_it_cannot(tmp_path, decode):
    sources = []
    for name in ("road", "sky"):
        sample = {"mask": Image.fromarray(np.array([[0, 1, 255]], "u1")), "notes": {"kind": 0}}
        names = {"mask": ["void", name], "notes": [name]}
        nra_writer.write([sample], tmp_path / f"{name}.nra", class_names=names)
        sources.append(tmp_path / f"{name}.nra")
    mixed = mix([nra_writer.open(path, decode=decode, fields="mask") for path in sources], labels="union")
    masks = [sample["mask"] if decode else Image.open(io.BytesIO(sample["mask"])) for sample in mixed]
    assert [np.asarray(mask).tolist() for mask in masks] == [[[0, 1, 255]], [[0, 2, 255]]]
    with pytest.raises(UsageError, match=r"'notes' of .* cannot be renumbered"):
        mix(map(nra_writer.open, sources), labels="union")[0]


def test_exports_and_copies_keep_the_names(sets, tmp_path):
    import datasets

    data = nra_writer.open(sets["coco"].address)
    names = ["__background__", "coco"]
    extract_files(data, tmp_path / "files")
    extract_webdataset(data, tmp_path / "tars")
    for folder in ("files", "tars"):
        assert json.loads((tmp_path / folder / "features.json").read_text())["objects"]["names"] == names
    data.to_parquet(tmp_path / "parquet")
    loaded = datasets.load_dataset(str(tmp_path / "parquet"), cache_dir=str(tmp_path / "cache"))["train"]
    assert loaded.features["objects"]["labels"].feature.names == names
    assert loaded[0]["objects"]["boxes"] == [list(BOX)]
    nra_writer.pack(tmp_path / "parquet", tmp_path / "packed.nra")
    nra_writer.write(sets["coco"], tmp_path / "written.nra")
    nra_writer.write(loaded, tmp_path / "loaded.nra")
    for name in ("packed.nra", "written.nra", "loaded.nra"):
        copy = nra_writer.open(tmp_path / name, decode=True)
        assert (copy.features["objects"]["names"], names_in(copy, copy[0])) == (names, ["coco"])
        assert np.array_equal(copy[0]["objects"]["masks"], [mask_of()])
        assert copy[1]["objects"]["boxes"].shape == (0, 4)


def colourful_pixels(preview):
    pixels = np.asarray(Image.open(io.BytesIO(preview.parts[0].image))).astype(int)
    return np.ptp(pixels, axis=2) > 40


def test_the_report_draws_counts_and_lists(tmp_path):
    source = dataset(tmp_path / "set", "coco", "<b>kite", box=(240, 80, 420, 160), masks=True)
    report = make_report(nra_writer.open(decoded(source)[0].address))
    assert report.findings.objects == {"<b>kite": {"": 1}}
    assert [(stray.key, stray.box) for stray in report.findings.boxes_outside] == [("images/a", [240, 80, 420, 160])]
    marked, empty = report.gallery
    # The outline is 2 pixels wide, and JPEG spreads its colour by 2 more.
    assert box_in(colourful_pixels(marked)).expected == pytest.approx([134, 45, 224, 90], abs=4)
    assert not colourful_pixels(empty).any()
    page = render_html(report)
    assert ("&lt;b&gt;kite" in page, "<b>kite" in page, "reach outside" in page) == (True, False, True)


def test_the_report_draws_a_mask_on_its_turned_photo(tmp_path):
    source = write(tmp_path / "set", {"images/a.jpg": photo(6), "masks/a.png": encoded(Image.fromarray(mask_of()))})
    (preview,) = make_report(nra_writer.open(decoded(source)[0].address)).gallery
    assert box_in(colourful_pixels(preview)).expected == pytest.approx([22, 134, 67, 179], abs=2)


@pytest.fixture
def two_objects(tmp_path):
    """A function that collates one sample after some steps. It has a crowd at its edge, and a person in its middle."""
    objects = {
        "boxes": [[0, 0, 10, 10], [45, 10, 55, 30]],
        "labels": [1, 2],
        "crowd": [True, False],
        "keypoints": [[[5, 5, 2], [0, 0, 0]], [[47, 20, 2], [90, 20, 1]]],
    }
    sample = {"image": Image.new("RGB", (100, 40)), "mask": Image.new("L", (100, 40), 3), "objects": objects}
    nra_writer.write([sample | {"flow": np.ones((40, 100, 2), "f4")}], tmp_path / "a.nra")

    def batch_after(*steps, fields=("image", "mask", "objects")):
        return Collate()(
            nra_writer.open(tmp_path / "a.nra", decode=True, fields=fields, transform=v2.Compose(steps))[:]
        )

    return batch_after


@pytest.mark.parametrize("labels_getter", ["default", lambda sample: sample["objects"]["labels"]])
def test_sanitizing_removes_an_object_from_every_member(two_objects, labels_getter):
    batch = two_objects(v2.CenterCrop(40), v2.SanitizeBoundingBoxes(labels_getter=labels_getter))
    assert {member: values.tolist() for member, values in batch["objects"][0].items()} == {
        "boxes": [[15, 10, 25, 30]],
        "labels": [2],
        "crowd": [False],
        "keypoints": [[[17, 20, 2], [0, 0, 0]]],
    }
    assert batch["mask"][0].dtype == torch.int64


def test_what_a_v2_transform_cannot_keep_true_does_not_pass(two_objects):
    with pytest.warns(UserWarning, match="left and right"):
        assert set(two_objects(v2.RandomHorizontalFlip(1))["objects"][0]) == {"boxes", "labels", "crowd"}
    with pytest.raises(UsageError, match='Resize would move "flow"'):
        two_objects(v2.Resize(20), fields=None)
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["objects"]["labels"])
    with pytest.raises(UsageError, match="1 boxes and 2 keypoints"):
        two_objects(v2.CenterCrop(40), v2.RandomApply([sanitize], p=1))


@pytest.mark.parametrize("export", [lambda data, folder: data.to_parquet(folder), extract_webdataset])
def test_objects_with_and_without_masks_come_back_from_an_export(sets, tmp_path, export):
    nra_writer.write(mix([sets["yolo"], sets["coco"]], labels="union"), tmp_path / "mixed.nra")
    export(nra_writer.open(tmp_path / "mixed.nra"), tmp_path / "export")
    nra_writer.pack(tmp_path / "export", tmp_path / "packed.nra")
    copy = nra_writer.open(tmp_path / "packed.nra", decode=True)
    marked = {names_in(copy, sample)[0]: sample["objects"] for sample in copy if len(sample["objects"]["boxes"])}
    assert (set(marked["yolo"]), marked["yolo"]["boxes"].tolist()) == ({"boxes", "labels"}, [list(BOX)])
    assert np.array_equal(marked["coco"]["masks"], [mask_of()])


def test_the_hubs_own_form_of_objects_keeps_its_classes_and_never_goes_stale(tmp_path):
    import datasets

    objects = {"bbox": datasets.List(datasets.List(datasets.Value("float32")))}
    objects["category"] = datasets.List(datasets.ClassLabel(names=["mask", "kite"]))
    rows = {"image": [{"bytes": photo(), "path": None}], "objects": [{"bbox": [[8, 8, 9, 9]], "category": [1]}]}
    features = datasets.Features({"image": datasets.Image(), "objects": objects})
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "train.parquet")
    nra_writer.pack(tmp_path / "train.parquet", root := tmp_path / "a.nra")
    nra_writer.open(root).to_parquet(tmp_path / "out")
    nra_writer.pack(tmp_path / "out", tmp_path / "back.nra")
    assert nra_writer.open(tmp_path / "back.nra").features["objects"]["names"] == ["mask", "kite"]

    shrunk = nra_writer.open(root, decode=True, transform=lambda sample: sample | {"image": sample["image"].reduce(2)})
    for read in (
        lambda: shrunk[0],
        lambda: Collate(size=16)([nra_writer.open(root, decode=True)[0]]),
        lambda: ImageBatches(16)([nra_writer.open(root)[0]]),
    ):
        with pytest.raises(UsageError, match="cannot be moved with it"):
            read()

    def typed(sample):
        boxes = [[x, y, x + width, y + height] for x, y, width, height in sample["objects"]["bbox"]]
        return sample | {"objects": {"boxes": boxes, "labels": sample["objects"]["category"]}}

    nra_writer.pack(tmp_path / "train.parquet", root, transform=typed)
    data = nra_writer.open(root)
    assert names_in(data, data[0]) == ["kite"]


def test_a_mask_keeps_its_classes_through_an_export_and_is_no_plain_field(tmp_path):
    sample = {"image": photo(), "mask": Image.new("L", (320, 160), 1)}
    nra_writer.write([sample], root := tmp_path / "a.nra", class_names={"mask": ["sky", "tree"]})
    data = nra_writer.open(root)
    assert "mask" not in data.to_arrow().column_names
    data.to_parquet(tmp_path / "parquet")
    extract_webdataset(data, tmp_path / "tars")
    for export, field in (("parquet", "mask"), ("tars", "mask.png")):
        nra_writer.pack(tmp_path / export, tmp_path / "back.nra")
        assert nra_writer.open(tmp_path / "back.nra").features[field] == {"type": "image", "names": ["sky", "tree"]}
