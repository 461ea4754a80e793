"""Media with the tables and trees that describe it."""

import json

import pytest

from nra_writer import SourceError
from nra_writer.sources import decided_and_listed
from tests.support.made_data import clip
from tests.support.sources import manifest_for, picture, read, write

A, B, MASK = picture(1), picture(2), picture(3, "PNG")
BOX = "0 0.5 0.5 0.2 0.2\n"
CLIP = clip(1)


def coco(name, number):
    images, boxes = [{"id": number, "file_name": name}], [{"image_id": number, "category_id": 1}]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]})


def found(result):
    """Return each sample's split and values, with its objects as lists."""
    samples = {key: (result.samples[key].split, dict(values)) for key, values in result.values.items()}
    for _, values in samples.values():
        if "objects" in values:
            values["objects"] = {name: item.astype(float).round(1).tolist() for name, item in values["objects"].items()}
    return samples


YOLO_OBJECTS = {"boxes": [[9.6, 6.4, 14.4, 9.6]], "labels": [1]}
LAYOUTS = {
    "by name": (
        {"img/1.jpg": A, "img/2.jpg": B, "labels.csv": "Filename;Kind\r\n2.JPG;dog\r\n\r\n1.jpg;cat\r\n"},
        {"img/1": (None, {"image": A, "kind": "cat"}), "img/2": (None, {"image": B, "kind": "dog"})},
    ),
    "by number, with a table for each split": (
        {"img/007.jpg": A, "img/008.jpg": B, "train.csv": "id,label\n7,cat\n", "test.csv": "id,label\n8,dog\n"},
        {
            "img/007": ("train", {"image": A, "id": "7", "label": "cat"}),
            "img/008": ("test", {"image": B, "id": "8", "label": "dog"}),
        },
    ),
    "another Unicode form": (
        {"cafe\u0301.jpg": A, "metadata.csv": "file_name,text\ncaf\xe9.jpg,hot\n"},
        {"cafe\u0301": (None, {"image": A, "text": "hot"})},
    ),
    "two files a row": (
        {"a.jpg": A, "b.jpg": B, "metadata.csv": "left_file_name,right_file_name,same\na.jpg,b.jpg,no\n"},
        {"a": (None, {"left": A, "right": B, "same": "no"})},
    ),
    "among a project's files": (
        {
            "images/1.jpg": A,
            "data/boxes.csv": "filename,xmin\n1.jpg,4\n1.jpg,5\n",
            "data/x.record": b"\0",
            "run.py": "",
        },
        {"images/1": (None, {"image": A, "annotations": [{"xmin": "4"}, {"xmin": "5"}]})},
    ),
    "masks": (
        {"train/images/1.jpg": A, "train/masks/1.png": MASK, "val/images/1.jpg": B, "val/masks/1.png": A},
        {
            "train/images/1": ("train", {"image": A, "mask": MASK}),
            "val/images/1": ("validation", {"image": B, "mask": A}),
        },
    ),
    "masks by suffix": ({"1.jpg": A, "1_mask.png": MASK}, {"1": (None, {"image": A, "mask": MASK})}),
    "COCO": (
        {"val2017/9.jpg": A, "annotations/instances_val2017.json": coco("9.jpg", 4)},
        {"val2017/9": ("validation", {"image": A, "id": 4, "annotations": [{"image_id": 4, "category_id": 1}]})},
    ),
    "YOLO": (
        {"images/train/1.jpg": A, "labels/train/1.txt": BOX, "data.yaml": "names: [cat]"},
        {"images/train/1": ("train", {"image": A, "labels": BOX.encode(), "objects": YOLO_OBJECTS})},
    ),
    "Pascal VOC": (
        {
            "JPEGImages/1.jpg": A,
            "Annotations/1.xml": "<a/>",
            "ImageSets/Main/val.txt": "1\n",
            "ImageSets/Main/trainval.txt": "1\n",
        },
        {"JPEGImages/1": ("validation", {"image": A, "annotations": b"<a/>"})},
    ),
    "LJSpeech": (
        {"wavs/LJ1.wav": CLIP, "metadata.csv": 'LJ1|"Dr. No|"Doctor No\n'},
        {"wavs/LJ1": (None, {"audio": CLIP, "id": "LJ1", "text": '"Dr. No', "normalized_text": '"Doctor No'})},
    ),
    "Common Voice": (
        {
            "clips/a.wav": CLIP,
            **dict.fromkeys(["dev.tsv", "validated.tsv"], 'client_id\tpath\tsentence\nx\ta.wav\t"Hi\n'),
        },
        {"clips/a": ("validation", {"audio": CLIP, "client_id": "x", "path": "a.wav", "sentence": '"Hi'})},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_found_and_its_manifest_reads_it_the_same(tmp_path, name):
    files, expected = LAYOUTS[name]
    result = read(write(tmp_path, files))
    assert (found(result), result.rejected) == (expected, {})
    assert found(read(**decided_and_listed(manifest_for(tmp_path).source).candidate.as_manifest())) == expected


def test_files_without_a_row_and_rows_without_a_file_are_counted(tmp_path):
    result = read(write(tmp_path, {"1.jpg": A, "2.jpg": B, "labels.csv": "image,label\n1.jpg,cat\n3.jpg,dog\n"}))
    assert (list(result.samples), list(result.noticed), list(result.rejected)) == (["1", "2"], ["2"], ["3.jpg"])


@pytest.mark.parametrize(
    ("files", "remedy", "samples"),
    [
        ({"input/1.jpg": A, "target/1.jpg": B}, {"join": "target"}, 1),
        ({"input/1.jpg": A, "target/1.jpg": B}, {"join": False}, 2),
        ({"1.jpg": A, "labels.csv": "who,label\nx,cat\n"}, {"join": False}, 1),
        ({"a.jpg": A, "b.jpg": B, "t.csv": "one,two\na,b\nb,a\n"}, {"join": {"table": "t.csv", "column": "two"}}, 2),
    ],
)
def test_two_readings_are_refused_and_a_key_picks_one(tmp_path, files, remedy, samples):
    with pytest.raises(SourceError) as refusal:
        read(write(tmp_path, files))
    assert samples in [len(read(**reading).samples) for reading in refusal.value.readings]
    assert len(read(tmp_path, **remedy).samples) == samples


@pytest.mark.parametrize("source", ["", "rows.csv"])
def test_a_cell_means_the_same_file_whether_its_table_is_joined_or_named_alone(tmp_path, source):
    write(tmp_path, {"img/cafe\u0301.jpg": A, "rows.csv": "photo,taste\nimg\\caf\xe9.jpg,hot\n"})
    (row,) = read(tmp_path / source).rows
    assert (A in row.values(), row["taste"]) == (True, "hot")


@pytest.mark.parametrize(
    "cell",
    [
        "images/{name}",
        "./images/{name}",
        "images\\{name}",
        " images/{name} ",
        "/home/someone/photos/images/{name}",
        "C:\\Users\\someone\\photos\\images\\{name}",
    ],
)
def test_a_table_alone_and_its_folder_join_the_same_rows_to_the_same_files(tmp_path, cell):
    photos = {f"caf\u00e9 {number}.jpg": picture(number) for number in range(12)}
    # The rows spell the accent apart, as macOS does. The last one names a file that is not there.
    names = [name.replace("\u00e9", "e\u0301") for name in (*photos, "gone.jpg")]
    rows = "".join(f"{cell.format(name=name)},about {number}\n" for number, name in enumerate(names))
    write(
        tmp_path, {f"images/{name}": photo for name, photo in photos.items()} | {"list.csv": f"file_name,text\n{rows}"}
    )
    expected = {f"about {number}": photo for number, photo in enumerate(photos.values())}
    for source in (tmp_path, tmp_path / "list.csv"):
        result = read(source)
        assert {row["text"]: row["image"] for row in result.rows} == expected
        assert len(result.rejected) == 1
        assert "someone" not in str(list(result.rejected.values()))


def test_a_path_from_another_machine_reaches_no_file_by_its_bare_name_or_out_of_the_source(tmp_path):
    paths = ["/x/set/1.jpg", "/x/other/1.jpg", "/x/../../2.jpg", "/x/set/.hidden/3.jpg"]
    files = {"set/1.jpg": picture(1), "2.jpg": picture(2), "set/.hidden/3.jpg": picture(3)}
    write(tmp_path, files | {"set/list.csv": "\n".join(["file_name", *paths])})
    result = read(tmp_path / "set/list.csv")
    assert [row["image"] for row in result.rows] == [picture(1)]
    assert len(result.rejected) == 3
