"""A source, a transform and `write` all pass one check, and what is written can be read."""

import datetime
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nra_writer
from nra_writer import Reject, UsageError
from tests.support.archives import files_of, samples_of
from tests.support.sources import build, picture, write

PAGE = b"<!DOCTYPE html><title>404</title>"


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "set", {f"train/{['cat', 'dog'][n % 2]}/{n}.jpg": picture(n) for n in range(12)})


def packed(source, transform, **options):
    output = source.with_suffix(".nra")
    summary = nra_writer.pack(source, output, transform=transform, workers=1, verify=True, **options)
    return nra_writer.open(output), summary


@pytest.mark.parametrize(("label", "stored"), [("dog", 1), (1.0, 1), (np.int8(1), 1), (None, None), (-1, -1)])
def test_a_transform_may_give_a_label_in_any_form(photos, label, stored):
    assert set(packed(photos, lambda sample: sample | {"label": label})[0].column("label")) == {stored}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *(({"label": label}, "is none of the 2 classes") for label in (2, "cow", 0.5, True, [0])),
        *(({"image": content}, 'its "image" is no image') for content in (PAGE, PAGE * 99, b"", PAGE.decode())),
        ({"image": picture()[:200]}, "cannot be decoded"),
    ],
)
def test_what_a_transform_gives_is_checked(photos, change, reason):
    data, _ = packed(photos, lambda sample: sample | change if sample["__key__"] == "train/cat/0" else sample)
    ((key, _, recorded),) = data.rejects()
    assert (key, reason in recorded, len(data), data.features["image"]["type"]) == ("train/cat/0", True, 11, "image")


@pytest.mark.parametrize(("field", "place"), [("image", 0), ("cover_photo", 0), ("x", 1)])
def test_write_and_a_table_reject_a_web_page_among_images(tmp_path, field, place):
    rows = [{field: picture(number), "page": PAGE} for number in range(3)]
    rows[place][field] = PAGE
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    nra_writer.write(rows, tmp_path / "written.nra")
    nra_writer.pack(tmp_path / "rows.parquet", tmp_path / "packed.nra")
    for name in ("written.nra", "packed.nra"):
        data = nra_writer.open(tmp_path / name)
        assert (data.info.rejected, data.features[field]["type"], data[0]["page"]) == (1, "image", PAGE)


def test_a_list_of_labels_is_checked(tmp_path):
    rows = [{"tags": [0, 1]}, {"tags": [2]}, {"tags": np.array([-100, 1])}]
    assert nra_writer.write(rows, tmp_path / "a.nra", class_names={"tags": ["x", "y"]}).rejected == 1


@pytest.mark.parametrize("reject", [lambda key: Reject(key, "it is blurred"), lambda key: Reject("it is blurred")])
def test_a_transform_may_reject(photos, reject):
    data, summary = packed(photos, lambda sample: reject(sample["__key__"]) if sample["label"] else sample)
    assert (summary.samples, summary.rejected, summary.dropped) == (6, 6, 0)
    assert {(key[:9], reason) for key, _, reason in data.rejects()} == {("train/dog", "it is blurred")}


def test_a_generator_may_reject(tmp_path):
    samples = iter([{"n": 1}, Reject("second", "no answer")])
    assert nra_writer.write(samples, tmp_path / "a.nra", transform=dict).rejected == 1


def to_splits(sample):
    number = int(sample["__key__"].rpartition("/")[2])
    return sample | {"__split__": [None, "test", "validation"][number % 3]}


@pytest.mark.parametrize("volume_size", ["1GB", 2000])
def test_a_transform_may_set_the_split(photos, stock, volume_size):
    data, summary = packed(photos, to_splits, volume_size=volume_size, opaque_names=False)
    assert summary.splits == {"train": 4, "test": 4, "validation": 4}
    assert "__split__" not in data.features
    for split, rest in (("train", 0), ("test", 1), ("validation", 2)):
        samples = samples_of(data.address, split=split)
        assert sorted(int(key.rpartition("/")[2]) for key in samples) == list(range(rest, 12, 3))
        assert all(sample["image"] == (photos / f"{key}.jpg").read_bytes() for key, sample in samples.items())
    if volume_size == "1GB":
        folders = {name.partition("/")[0] for name in stock.BetaArchive(data.address).file_ids()}
        assert folders == set(summary.splits)


def test_leaks_are_those_of_the_splits_that_a_transform_sets(tmp_path, monkeypatch):
    write(tmp_path, {"set/train/0.jpg": picture(1), "set/train/1.jpg": picture(1), "set/train/3.jpg": picture(90)})
    monkeypatch.syspath_prepend(".")
    sections = {"transform": "tests.fields.test_checks:to_splits"}
    assert build(tmp_path / "a.nra", tmp_path / "set", sections)[1].quality["leaks"] == 1
    data, summary = build(tmp_path / "b.nra", tmp_path / "set", sections | {"quality": {"leaks": "drop"}})
    assert (summary.quality["leaks"], dict(zip(data.column("__key__"), data.column("__split__"), strict=True))) == (
        0,
        {"train/3": "train", "train/1": "test"},
    )


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_written_samples_may_name_their_splits(tmp_path, rows):
    chance = random.Random(0)
    samples = [{"n": n, "__split__": chance.choice(["train", "test", None])} for n in range(9000)]
    nra_writer.write(samples, tmp_path / "a.nra", rows=rows, verify=True, workers=1)
    nra_writer.write(samples, tmp_path / "b.nra", rows=rows, workers=2)
    data = nra_writer.open(tmp_path / "a.nra")
    found = sorted(zip(data.column("n"), data.column("__split__"), strict=True))
    assert found == [(sample["n"], sample["__split__"]) for sample in samples]
    assert (len(data.index.contents.runs), data["000008999"]["n"]) == (9, 8999)
    assert files_of(tmp_path / "a.nra") == files_of(tmp_path / "b.nra")


def test_a_bad_split_is_refused(tmp_path):
    with pytest.raises(nra_writer.UsageError, match=r"'\.\./x' as its __split__"):
        nra_writer.write([{"n": 1, "__split__": "../x"}], tmp_path / "a.nra")


def test_missing_values_from_pandas_are_none(tmp_path):
    frame = pd.DataFrame(
        {
            "time": pd.to_datetime(["2020-01-02", None]),
            "span": pd.to_timedelta([1, None], "s"),
            "count": pd.array([2**60 + 1, None], "Int64"),
            "score": [0.5, None],
            "text": ["a", None],
            "kind": pd.Categorical(["x", None]),
            "flag": pd.array([True, None], "boolean"),
        }
    )
    nra_writer.write(frame, tmp_path / "a.nra", verify=True)
    first, second = nra_writer.open(tmp_path / "a.nra")
    time, span = datetime.datetime(2020, 1, 2), datetime.timedelta(seconds=1)
    assert [first[name] for name in frame] == [time, span, 2**60 + 1, 0.5, "a", "x", True]
    assert [second[name] for name in frame] == [None] * 7
    nra_writer.write([{"a": pd.NaT, "b": [pd.NA], "c": 1}], tmp_path / "b.nra")
    assert nra_writer.open(tmp_path / "b.nra")[0] == {"__key__": "000000000", "a": None, "b": [None], "c": 1}


def test_json_columns_come_back_as_values(tmp_path):
    values = [{"a": 1}, [1, "x"], "text", {"when": datetime.date(2020, 1, 2)}, None]
    nra_writer.write([{"value": value, "n": 0} for value in values], tmp_path / "a.nra")
    data = nra_writer.open(tmp_path / "a.nra")
    assert data.to_parquet(tmp_path / "export").json_fields == ["value"]
    nra_writer.pack(tmp_path / "export", tmp_path / "packed.nra")
    nra_writer.write(data.to_arrow(), tmp_path / "written.nra")
    for name in ("packed.nra", "written.nra"):
        assert nra_writer.open(tmp_path / name).column("value") == values


def test_an_exception_in_a_readers_transform_names_its_sample(photos):
    from nra_reader.training import mix

    data = nra_writer.open(packed(photos, None)[0].address, transform=lambda sample: sample.clear() or 1 / 0)
    for samples in (data, mix([data])):
        with pytest.raises(ZeroDivisionError, match="at the sample 'train/cat/0'"):
            samples[0]


NEW_TYPE = """
from nra_reader.errors import BadValue
from nra_reader.field_types.base import CheckedFile, FieldType, Preview

class PointsType(FieldType):
    extensions = ("xyz",)
    is_media = True
    facts = {"points": int}

    def check_file(self, content, options):
        if len(content.split()) % 3:
            raise BadValue("it has half a point")
        return CheckedFile({"points": len(content.split()) // 3})

    def decode(self, value, options):
        return list(map(int, value.split()))

    def preview(self, value, feature):
        return Preview("a cloud of points")

TYPE = PointsType()
"""
USES_NEW_TYPE = """
import nra_reader.field_types
nra_reader.field_types.__path__.append("types")
import nra_writer
from nra_writer.quality.report import make_report
summary = nra_writer.pack("set", "a.nra", files={"cloud": "{id}.xyz"})
data = nra_writer.open("a.nra", decode=True)
shown = make_report(nra_writer.open("a.nra")).gallery[0].parts[0].text
print(summary.rejected, data.features, data[0]["cloud"], data.column("points"), shown)
"""


def test_a_new_type_is_one_module(tmp_path):
    write(tmp_path, {"types/points.py": NEW_TYPE, "set/a.xyz": "1 2 3", "set/b.xyz": "1 2"})
    done = subprocess.run([sys.executable, "-c", USES_NEW_TYPE], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1 {'cloud': {'type': 'points'}} [1, 2, 3] [1] a cloud of points\n", done.stderr


def test_numbers_that_are_the_names_of_classes_are_not_taken_for_their_places(tmp_path):
    stars = ["1", "2", "3"]
    with pytest.raises(UsageError, match="is a class's name"):
        nra_writer.write([{"text": "t", "label": n} for n in (1, 2, 3)], tmp_path / "a.nra", label_names=stars)
    # pandas writes a column of whole numbers with a gap like this.
    (tmp_path / "rows.csv").write_text("text,label\none,1.0\nthree,3.0\nnone,\n")
    nra_writer.pack(tmp_path / "rows.csv", tmp_path / "a.nra", label_names=stars)
    assert nra_writer.open(tmp_path / "a.nra").column("label") == [0, 2, None]


def test_names_in_a_field_of_classes_become_their_numbers(tmp_path):
    samples = [{"one": "road", "many": ["road", "car"]}, {"one": 2, "many": [0]}, {"one": "boat"}, {"one": 3}]
    names = ["sky", "road", "car"]
    summary = nra_writer.write(samples, tmp_path / "a.nra", class_names={"one": names, "many": names})
    data = nra_writer.open(tmp_path / "a.nra")
    assert (data.column("one"), data.column("many"), summary.rejected) == ([1, 2], [[1, 2], [0]], 2)
