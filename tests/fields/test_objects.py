"""Each format of annotation gives `objects`, which stay on what they mark."""

import base64
import json
import random

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import nra_writer
from nra_reader.errors import SourceError, UsageError
from nra_reader.media.picture_shape import Size
from nra_reader.media.run_lengths import decode_mask, encode_mask
from nra_writer.sources.folder.annotations.coco import object_of
from tests.support.drawings import (
    BOX,
    FORMATS,
    SIZE,
    box_in,
    coco,
    dataset,
    decoded,
    labelme,
    mask_of,
    names_in,
    outline,
    photo,
    upright,
    voc,
)
from tests.support.sources import encoded, remarks_of, write

# pycocotools calls NumPy in a way that NumPy 2 warns of.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.mark.parametrize("max_side", [None, 100])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_boxes_on_their_objects(tmp_path, format, max_side):
    data, _ = decoded(dataset(tmp_path / "set", format), max_side and {"max_side": max_side})
    marked, empty = data
    assert marked["image"].width == (max_side or 400)
    assert marked["objects"]["boxes"][0].tolist() == box_in(marked["image"])
    assert (data.features["objects"]["names"], names_in(data, marked)) == (["__background__", "kite"], ["kite"])
    for sample, count in ((marked, 1), (empty, 0)):
        boxes, labels = sample["objects"]["boxes"], sample["objects"]["labels"]
        assert (boxes.dtype, boxes.shape, labels.dtype, labels.shape) == ("float32", (count, 4), "int64", (count,))
        assert "masks" not in sample["objects"]
    # Only YOLO's own annotation, which is in shares, is still true of a smaller photo.
    annotations = [name for name, feature in data.features.items() if feature.get("role") == "annotation"]
    assert len(annotations) == (max_side is None or format == "yolo")
    if format == "coco":
        assert (marked["width"], marked["height"]) == marked["image"].size


@pytest.mark.parametrize("format", ["coco", "yolo", "labelme"])
def test_masks_are_resized_with_their_photo(tmp_path, format):
    marked, empty = decoded(dataset(tmp_path / "set", format, masks=True), {"max_side": 100})[0]
    assert (marked["objects"]["masks"].shape, empty["objects"]["masks"].shape) == ((1, 50, 100), (0, 50, 100))
    assert np.array_equal(marked["objects"]["masks"][0], mask_of((60, 20, 80, 40), (100, 50)))


@pytest.mark.parametrize("images", [None, {"upright": True}, {"max_side": 100}])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_objects_fit_a_photo_that_exif_turns(tmp_path, orientation, drawn_on, images):
    canvas = mask_of() if drawn_on == "stored" else upright(mask_of(), orientation)
    box = tuple(map(int, box_in(canvas).expected))
    source = dataset(tmp_path / "set", "coco", orientation=orientation, box=box, size=canvas.shape[::-1], masks=True)
    # Only a quarter turn shows in the stated size.
    sample = decoded(source, images, drawn_on=None if orientation > 4 else drawn_on)[0][0]
    assert sample["objects"]["boxes"][0].tolist() == box_in(sample["image"])
    assert sample["objects"]["boxes"][0].tolist() == box_in(sample["objects"]["masks"][0])
    assert ("annotations" in sample and sample["annotations"] is not None) == (images is None)


@pytest.mark.parametrize(("format", "orientation"), [("yolo", 6), ("voc", 3), ("coco", 2), ("labelme", 4)])
def test_a_turn_that_nothing_decides_is_refused_with_the_setting(tmp_path, format, orientation):
    source = dataset(tmp_path / "set", format, orientation=orientation)
    with pytest.raises(UsageError, match=r"(?s)a\.jpg is turned by its EXIF.*source\.drawn_on is --drawn-on"):
        nra_writer.pack(source, tmp_path / "a.nra")
    nra_writer.pack(source, tmp_path / "a.nra", drawn_on="stored")
    sample = nra_writer.open(tmp_path / "a.nra", decode=True)[0]
    assert sample["objects"]["boxes"][0].tolist() == box_in(sample["image"])


def test_an_annotation_of_another_size_is_rejected_unless_the_settings_say_what_it_means(tmp_path):
    source = dataset(tmp_path / "set", "voc", box=(480, 160, 640, 320), size=(800, 400))
    data, summary = decoded(source)
    assert (len(data), summary.rejected) == (1, 1)
    assert "800 by 400 pixels, and JPEGImages/a.jpg has 400 by 200" in next(data.rejects())[2]
    for other_size, expected in (("scale", list(BOX)), ("ignore", [480, 160, 640, 320])):
        data, _ = decoded(source, objects={"format": "voc", "field": "annotations", "other_size": other_size})
        assert data[0]["objects"]["boxes"].tolist() == [expected]


@pytest.mark.parametrize("seed", range(4))
def test_polygons_and_run_lengths_have_the_pixels_that_pycocotools_gives(seed):
    chance = random.Random(seed)
    for _ in range(60):
        size = Size(chance.randint(1, 90), chance.randint(1, 90))
        digits = chance.choice([0, 2])
        polygons = [
            [round(chance.uniform(-9, size[axis % 2] + 9), digits) for axis in range(2 * chance.randint(3, 9))]
            for _ in range(chance.randint(1, 3))
        ]
        theirs = coco_masks.merge(coco_masks.frPyObjects(polygons, size.height, size.width))
        expected = coco_masks.decode(theirs)
        compressed = {"size": theirs["size"], "counts": theirs["counts"].decode()}
        plain = {"size": theirs["size"], "counts": encode_mask(expected)}
        for segmentation in (polygons, compressed, plain):
            counts = object_of({"bbox": [0, 0, 1, 1], "segmentation": segmentation}).draw_mask(size)
            assert np.array_equal(decode_mask(counts, size), expected)


def coco_set(folder, rows, images=(("a.jpg", SIZE),), **options):
    files = {f"images/{name}": photo() for name, _ in images}
    return write(folder, files | {"annotations.json": coco(images, rows, **options)})


def test_coco_keeps_its_ids_its_crowds_and_its_keypoints(tmp_path):
    rows = [{"bbox": [240, 80, 80, 80], "category_id": 4, "iscrowd": 1, "keypoints": [280, 120, 2, 0, 0, 0]}]
    source = coco_set(tmp_path / "set", rows, (("a.jpg", SIZE), ("b.jpg", SIZE)), categories="xy", first_id=3)
    data, _ = decoded(source, {"max_side": 100})
    assert data.features["objects"]["names"] == ["__background__", "", "", "x", "y"]
    objects = data[0]["objects"]
    assert (objects["labels"].tolist(), objects["crowd"].tolist()) == ([4], [True])
    assert objects["keypoints"].tolist() == [[[70, 30, 2], [0, 0, 0]]]
    assert data[1]["objects"]["keypoints"].shape == (0, 2, 3)


@pytest.mark.parametrize("first_id", [0, 5_000_000])
def test_no_object_has_the_backgrounds_number(tmp_path, first_id):
    rows = [{"bbox": [1, 1, 5, 5], "category_id": first_id + offset} for offset in (1, 0)]
    data, _ = decoded(coco_set(tmp_path / "set", rows, categories=("x", "y"), first_id=first_id))
    assert (data[0]["objects"]["labels"].tolist(), names_in(data, data[0])) == ([2, 1], ["y", "x"])


@pytest.mark.parametrize(
    ("section", "column", "message"),
    [
        ("images", "id", "two images with the id 1"),
        ("images", "file_name", "two images with the file_name a.jpg"),
        ("annotations", "id", "two annotations with the id 0"),
        ("categories", "id", "call the class 1 both 'x' and 'y'"),
    ],
)
def test_repeated_ids_are_refused(tmp_path, section, column, message):
    rows = [{"bbox": [1, 1, 5, 5]}] * 2
    source = coco_set(tmp_path / "set", rows, (("a.jpg", SIZE), ("b.jpg", SIZE)), categories="xy")
    document = json.loads((source / "annotations.json").read_text())
    document[section][1][column] = document[section][0][column]
    if column == "file_name":
        (source / "images/b.jpg").unlink()
    write(source, {"annotations.json": json.dumps(document)})
    with pytest.raises(SourceError, match=message):
        decoded(source)


@pytest.mark.parametrize(
    ("format", "path", "content", "reason"),
    [
        ("yolo", "labels/b.txt", "7 0.5 0.5 0.1 0.1", "the class '7' is none of"),
        ("yolo", "labels/b.txt", "0 50 50 10 10", "coordinates in pixels"),
        ("yolo", "labels/b.txt", "0 0.5 nan 0.1 0.1", "no list of numbers"),
        ("voc", "Annotations/b.xml", "<annotation><object>", "no valid XML"),
        ("voc", "Annotations/b.xml", voc([("kite", (1, 2, "x", 4))]), "no list of numbers"),
        ("labelme", "images/b.json", labelme([{"label": "kite", "points": [[1]]}]), "points that do not make one"),
    ],
)
def test_a_bad_annotation_rejects_its_sample_by_name(tmp_path, format, path, content, reason):
    data, _ = decoded(write(dataset(tmp_path / "set", format), {path: content}))
    ((_, _, recorded),) = data.rejects()
    assert (len(data), recorded.startswith(f"{path}: "), reason in recorded) == (1, True, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", ["voc", "yolo", "labelme"])
def test_annotations_as_windows_saves_them(tmp_path, format, encoding):
    source = dataset(tmp_path / "set", format)
    for path in [path for path in source.rglob("*.*") if path.suffix != ".jpg"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    data, _ = decoded(source)
    assert (data[0]["objects"]["boxes"].tolist(), names_in(data, data[0])) == ([list(BOX)], ["kite"])


def test_annotations_that_lie_beside_their_photos(tmp_path):
    photos = {f"{name}.jpg": photo() for name in "abc"}
    as_xml = write(tmp_path / "xml", photos | {f"{name}.xml": voc([("kite", BOX)]) for name in "ab"})
    lines = {f"{name}.txt": "1 0.7 0.6 0.2 0.4" for name in "ab"}
    as_text = write(tmp_path / "text", photos | lines | {"classes.txt": "truck\nkite\n"})
    for source in (as_xml, as_text):
        data, _ = decoded(source)
        assert [names_in(data, sample) for sample in data] == [["kite"], ["kite"], []]
        assert data[0]["objects"]["boxes"][0].tolist() == pytest.approx(BOX)


def test_captions_and_lists_of_classes_are_no_objects(tmp_path):
    for number, text in enumerate(("A kite, 3 of 4.", "0 1 1 0 1")):
        files = {f"{name}.jpg": photo() for name in "ab"} | {f"{name}.txt": text for name in "ab"}
        assert "objects" not in decoded(write(tmp_path / str(number), files))[0].features


def test_yolo_poses(tmp_path):
    source = dataset(tmp_path / "set", "yolo")
    # Without kpt_shape, this line would be a polygon.
    line = "0 0.7 0.6 0.2 0.4 0.7 0.5 0 0"
    write(source, {"data.yaml": "names: {0: kite}\nkpt_shape: [2, 2]", "labels/a.txt": line})
    objects = decoded(source)[0][0]["objects"]
    assert (objects["keypoints"].tolist(), "masks" in objects) == ([[[280, 100, 2], [0, 0, 0]]], False)


def test_labelmes_groups_circles_points_and_bitmaps(tmp_path):
    bitmap = base64.b64encode(encoded(Image.new("L", (4, 3), 1))).decode()
    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[30, 30], [10, 10]], "group_id": 7},
        {"label": "ball", "shape_type": "circle", "points": [[100, 100], [100, 120]]},
        {"label": "cat", "points": np.reshape(outline((50, 10, 60, 20)), (-1, 2)).tolist(), "group_id": 7},
        {"label": "nose", "shape_type": "point", "points": [[300, 15]], "group_id": 7},
        {"label": "nose", "shape_type": "point", "points": [[390, 190]]},
        {"label": "dust", "shape_type": "mask", "points": [[200, 50], [203, 52]], "mask": bitmap},
    ]
    data, summary = decoded(write(dataset(tmp_path / "set", "labelme"), {"images/a.json": labelme(shapes)}))
    objects = data[0]["objects"]
    assert names_in(data, data[0]) == ["cat", "ball", "dust"]
    assert objects["boxes"].tolist() == [[10, 10, 60, 30], [80, 80, 120, 120], [200, 50, 203, 52]]
    assert objects["masks"].sum(axis=(1, 2)).tolist() == [
        21 * 21 + 11 * 11,
        pytest.approx(3.14 * 20.5**2, rel=0.02),
        12,
    ]
    assert objects["keypoints"][:, 0].tolist() == [[300, 15, 2], [0, 0, 0], [0, 0, 0]]
    assert (data.features["objects"]["keypoint_names"], sum(summary.notices.values())) == (["nose"], 1)


def test_vocs_image_of_instances_gives_the_masks(tmp_path):
    instances = Image.fromarray(mask_of()).convert("P")
    source = write(dataset(tmp_path / "set", "voc"), {"SegmentationObject/a.png": encoded(instances)})
    assert np.array_equal(decoded(source)[0][0]["objects"]["masks"], [mask_of()])


def test_a_new_class_leaves_the_others_their_numbers(tmp_path):
    source = dataset(tmp_path / "set", "voc")
    decoded(source)
    write(source, {"Annotations/b.xml": voc([("ant", BOX)])})
    data, summary = decoded(source)
    assert (data.features["objects"]["names"], summary.new_labels) == (["__background__", "kite", "ant"], {"ant": 2})


def test_an_archive_keeps_its_objects_when_it_is_resized_again(tmp_path):
    decoded(dataset(tmp_path / "set", "coco", masks=True))
    (tmp_path / "set.nra").rename(tmp_path / "first.archive")
    data, _ = decoded(tmp_path / "first.archive", {"max_side": 100}, kind="archive")
    assert (data[0]["objects"]["boxes"].tolist(), names_in(data, data[0])) == ([[60, 20, 80, 40]], ["kite"])
    assert (data[0]["objects"]["masks"].shape, "annotations" in data.features) == ((1, 50, 100), False)


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": '{"file_name": "a.jpg", "marks": {"bbox": [[240, 80, 80, 80]], "category": [0]}}'},
        {"metadata.csv": "file_name,xmin,xmax\na.jpg,240,320\n"},
        {"a.txt": "Car 0.00 0 1.85 240.0 80.0 320.0 160.0\n"},
    ],
)
def test_pixels_in_a_form_that_no_type_knows_are_not_left_behind_by_a_resize(tmp_path, files):
    source = write(tmp_path / "set", {"a.jpg": photo()} | files)
    data, _ = decoded(source, {"max_side": 400})
    with pytest.raises(UsageError, match=r"seems to be in pixels of its image.*normalize\.images\.unmoved"):
        decoded(source, {"max_side": 100})
    assert decoded(source, {"max_side": 100, "unmoved": list(data.features)})[0][0]["image"].width == 100


def shrink(sample):
    return sample | {"image": Image.new("RGB", (100, 50))}


def test_a_transform_that_resizes_a_photo_must_move_its_objects(tmp_path):
    source = dataset(tmp_path / "set", "coco")
    with pytest.raises(UsageError, match=r'from 400 by 200 to 100 by 50 pixels, and left its "objects"'):
        nra_writer.pack(source, tmp_path / "a.nra", transform=shrink, workers=1)

    def shrink_all(sample):
        sample["objects"]["boxes"] /= 4
        return shrink(sample)

    nra_writer.pack(source, tmp_path / "a.nra", transform=shrink_all, workers=1)
    data = nra_writer.open(tmp_path / "a.nra")
    assert (data[0]["objects"]["boxes"].tolist(), "annotations" in data.features) == ([[60, 20, 80, 40]], False)


def test_write_takes_objects_and_checks_them(tmp_path):
    good = {"boxes": [BOX], "labels": ["kite"], "masks": mask_of()[None].astype(bool)}
    bad = [{"boxes": [[240, 80, 80, 80]]}, {"labels": [2]}, {"labels": [1, 1]}, {"masks": np.full((1, 2, 2), [1, 2])}]
    samples = [{"image": photo(), "objects": good | change} for change in ({}, *bad)]
    names = {"objects": ["__background__", "kite"]}
    summary = nra_writer.write(samples, tmp_path / "a.nra", class_names=names, max_rejected=9)
    data = nra_writer.open(tmp_path / "a.nra", decode=True)
    assert (summary.rejected, data.features["objects"]["type"], names_in(data, data[0])) == (4, "objects", ["kite"])
    assert np.array_equal(data[0]["objects"]["masks"], [mask_of()])
    reasons = " ".join(line["reason"] for line in remarks_of(tmp_path / "a.nra"))
    for words in ("ends before it starts", "none of the 2 classes", "1 boxes and 2 labels", "only 0 and 1"):
        assert words in reasons


@pytest.mark.parametrize(
    ("stated", "split"),
    [("val: test/images", "validation"), ("val: test/images\ntest: test/images", "test"), ("", "test")],
)
def test_data_yaml_says_what_a_folder_named_test_is_for(tmp_path, stated, split):
    files = {"data.yaml": f"train: train/images\n{stated}\nnames: [kite]"}
    for folder in ("train", "test"):
        files |= {f"{folder}/images/{folder}.jpg": photo(), f"{folder}/labels/{folder}.txt": "0 0.7 0.6 0.2 0.4"}
    data, _ = decoded(write(tmp_path / "set", files))
    assert dict(zip(data.column("__key__"), data.column("__split__"), strict=True)) == {
        "train/images/train": "train",
        "test/images/test": split,
    }


@pytest.mark.parametrize(("drawn_on", "stays"), [("upright", True), ("stored", False)])
def test_yolos_own_labels_outlast_a_turn_if_they_are_of_the_upright_photo(tmp_path, drawn_on, stays):
    data, _ = decoded(dataset(tmp_path / "set", "yolo", orientation=6), {"max_side": 100}, drawn_on=drawn_on)
    assert (data[0]["labels"] is not None) == stays


@pytest.mark.parametrize("settings", [{}, {"join": "annotations.json"}])
def test_a_detectors_results_beside_coco_are_left_out(tmp_path, settings):
    results = [{"bbox": [1, 2, 3, 4], "category_id": 1, "image_id": 1, "score": 0.9}]
    source = write(dataset(tmp_path / "set", "coco"), {"test_det_AP_40.json": json.dumps(results)})
    data, _ = decoded(source, **settings)
    assert [sample["objects"]["boxes"].tolist() for sample in data] == [[list(BOX)], []]


def test_cocos_panoptic_rows_find_their_photos_past_the_masks_beside_them(tmp_path):
    segments = [{"id": 7, "category_id": 1, "bbox": [1, 2, 3, 4]}]
    document = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in (1, 2)],
        "annotations": [{"image_id": n, "file_name": f"{n}.png", "segments_info": segments} for n in (1, 2)],
        "categories": [{"id": 1, "name": "kite"}],
    }
    files = {"annotations/panoptic_val2017.json": json.dumps(document)}
    for number in (1, 2):
        files[f"val2017/{number}.jpg"] = photo()
        files[f"annotations/panoptic_val2017/{number}.png"] = encoded(Image.new("RGB", SIZE, (number, 0, 0)))
    summary = nra_writer.pack(write(tmp_path / "in", files), tmp_path / "a.nra")
    data = nra_writer.open(tmp_path / "a.nra")
    assert (summary.rejected, [sample["panoptic"][0]["segments_info"] for sample in data]) == (0, [segments] * 2)
    assert (data.features["panoptic"]["names"], data.features["annotations"]) == (["", "kite"], {"type": "image"})
