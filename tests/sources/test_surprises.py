"""Sources that could lose something in silence either keep it or say so."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nra_writer import SourceError, UsageError
from nra_writer.manifest import load_manifest
from nra_writer.sources import list_source
from nra_writer.sources.starter import starter_manifest
from tests.support.hub_datasets import tar
from tests.support.sources import manifest_for, picture, read, write

PHOTO = picture()
ROWS = "text\nhello\n"


@pytest.mark.parametrize(
    ("files", "settings", "key", "words"),
    [
        ({"train/Cat/1.jpg": PHOTO, "val/cat/1.jpg": PHOTO}, {}, "cat", "only in case"),
        ({"train/caf\xe9/1.jpg": PHOTO, "val/cafe\u0301/1.jpg": PHOTO}, {}, "caf\xe9", "Unicode form"),
        ({"a.csv": "file_name,label\n1.jpg,cat\n"}, {}, "a.csv", "only the names are stored"),
        ({"all.tar": tar([("train/cat/1.jpg", PHOTO)])}, {}, "all.tar", "not read as splits"),
        ({"a.tar": tar([("1.cls", b"3")])}, {"label": "class"}, "a.tar", 'no field "class"'),
    ],
)
def test_a_surprise_is_noticed(tmp_path, files, settings, key, words):
    noticed = read(write(tmp_path, files), **settings).noticed
    assert list(noticed) == [key]
    assert words in noticed[key]


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"train_1/1.jpg": PHOTO, "Train_2/1.jpg": PHOTO, "test/1.jpg": PHOTO}, {}),
        ({"eval/1.jpg": PHOTO, "test/1.jpg": PHOTO}, {"split": "all"}),
        ({"test-0.csv": ROWS, "test-1.csv": ROWS}, {}),
        ({"train/a.csv": ROWS, "test/a.csv": ROWS}, {}),
        ({"a.csv": "url,label\nhttps://example.com/1.jpg,cat\n"}, {}),
        ({"notes.txt": "Hello", "rows.csv": ROWS}, {}),
        ({"train.tar": tar([("train/1.cls", b"3"), ("train/2.txt", b"x")])}, {"label": "cls"}),
    ],
)
def test_an_ordinary_source_is_not(tmp_path, files, settings):
    assert read(write(tmp_path, files), **settings).noticed == {}


@pytest.mark.parametrize("name", ["more.7z", "prices.csv", "old.nra"])
def test_a_container_or_a_table_among_photos_is_left_out_by_name(tmp_path, name):
    result = read(write(tmp_path, {"1.jpg": PHOTO, name: "item,cost\ntea,two\n"}))
    assert (list(result.samples), result.listing.read_as[-1]) == (["1"], f"Left out: {name}.")


def test_tables_in_class_folders_are_offered_as_rows_and_whole(tmp_path):
    write(tmp_path, {"run/1.csv": ROWS, "walk/1.csv": ROWS})
    with pytest.raises(SourceError) as refusal:
        read(tmp_path)
    as_rows, whole = refusal.value.readings
    assert [row["subset"] for row in read(**as_rows).rows] == ["run", "walk"]
    assert [row["label"] for row in read(**whole).rows] == [0, 1]
    assert [row["label"] for row in read(tmp_path, unit="file").rows] == [0, 1]


def test_partition_folders_give_their_columns_back(tmp_path):
    rows = [
        {"text": "a", "label": "cat/kitten", "code": "007"},
        {"text": "b", "label": "dog", "code": "8"},
        {"text": "c", "label": "dog", "code": None},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, partition_cols=["label", "code"])
    result = read(tmp_path)
    assert (result.rows, result.listing.label_field, result.noticed) == (rows, "label", {})
    assert [row["code"] for row in read(tmp_path, fields=["code"]).rows] == ["007", "8", None]


@pytest.mark.parametrize(
    "files", [{"a.csv": "label\n1\n2\n3\n0\n"}, {"a.jsonl": "".join(f'{{"label": {n}}}\n' for n in (1, 2, 3, 0))}]
)
def test_classes_named_by_numbers_are_never_taken_for_places(tmp_path, files):
    result = read(write(tmp_path, files), label_names=["1", "2", "3"], header_line=1)
    assert [row["label"] for row in result.rows] == [0, 1, 2]
    assert "none of the 3 classes" in result.rejected["00000-000003"]


def test_media_that_cannot_be_converted_is_noticed(tmp_path):
    write(tmp_path, {"1.heic": b"x", "2.wma": b"y", "3.bin": b"z"})
    assert list(read(tmp_path, {"images": {"format": "jpeg"}}).noticed) == ["1"]
    assert list(read(tmp_path, {"audio": {"rate": 16000}}).noticed) == ["2"]


def test_init_gives_a_manifest_to_settle_an_unclear_csv_in(tmp_path):
    write(tmp_path, {"a.csv": "1,2\n3,4\n"})
    settings = manifest_for(tmp_path / "a.csv").source
    with pytest.raises(SourceError, match="seems to have no header"):
        starter_manifest(settings)
    write(tmp_path, {"a.yaml": starter_manifest(settings, reading=1)})
    source = load_manifest(str(tmp_path / "a.yaml")).source
    assert (source.columns, len(list_source(source).shards)) == (["column_1", "column_2"], 1)


def offered(source):
    with pytest.raises(SourceError) as refusal:
        read(source)
    return [{key: value for key, value in reading.items() if key != "path"} for reading in refusal.value.readings]


@pytest.mark.parametrize(("header", "column"), [("", "column_2"), ("file  score kind\n", "score")])
def test_a_csv_that_is_cut_at_white_space_is_offered_as_columns(tmp_path, header, column):
    rows = "".join(f"images/cell{n}.jpg  {n / 3:<22} {'mono' if n else 'poly'}\n" for n in range(6))
    write(tmp_path, {f"images/cell{n}.jpg": picture(n) for n in range(6)} | {"labels.csv": header + rows})
    result = read(tmp_path / "labels.csv", **offered(tmp_path / "labels.csv")[0])
    assert [row[column] for row in result.rows] == [str(n / 3) for n in range(6)]
    assert all(picture(n) in row.values() for n, row in enumerate(result.rows))


@pytest.mark.parametrize("name", ["metadata.csv", "rows.csv"])
def test_a_first_row_with_a_numbered_name_like_the_rest_is_offered_as_a_row(tmp_path, name):
    write(tmp_path, {name: "clip1|yes\nclip2|no\nclip3|maybe\n"})
    assert len(read(tmp_path / name, **offered(tmp_path / name)[0]).rows) == 3


def test_a_file_of_splits_that_cannot_be_joined_is_not_passed_over(tmp_path):
    write(tmp_path, {f"{n:03}_image.jpg": picture(n) for n in range(1, 5)})
    write(tmp_path, {"train_test_split.yaml": "train: [1, 2, 3]\ntest: [4]\n"})
    with pytest.raises(SourceError, match=r"train_test_split\.yaml seems to give the samples' splits"):
        read(tmp_path)


def test_a_stated_join_that_matches_nothing_stops_the_build(tmp_path):
    write(tmp_path, {"Sprite-1.jpg": PHOTO, "labels.csv": "id,mood\n1,happy\n"})
    with pytest.raises(UsageError, match=r"No row of labels\.csv names one file"):
        read(tmp_path, join=[{"table": "labels.csv", "column": "id"}])


@pytest.mark.parametrize(
    ("name", "line"), [("HousesInfo.txt", "4 2.5 {n}0 85255"), ("pairs.txt", "a/{n}.jpg notes/{n}.txt")]
)
def test_a_lone_text_of_columns_is_offered_as_rows_whatever_its_name(tmp_path, name, line):
    lines = [line.format(n=n) for n in range(9)]
    write(tmp_path, {name: "\n".join(lines)})
    result = read(tmp_path / name, **offered(tmp_path / name)[0])
    assert [" ".join(row.values()) for row in result.rows] == lines


def test_a_few_large_documents_do_not_hide_a_table(tmp_path):
    documents = {name: b"%PDF-1.4" + bytes(9000) for name in ("Guidelines/a.pdf", "Guidelines/b.pdf", "Words/c.pdf")}
    documents |= {"Dataset/download.txt": "See the site.", "annotation.jpg": PHOTO, "target.jpg": PHOTO}
    write(tmp_path, documents | {"Dataset/tweets.csv": "text,target\n" + "hello,yes\n" * 100})
    assert 100 in [len(read(tmp_path, **reading).rows) for reading in offered(tmp_path)]


def test_a_folder_of_one_file_does_not_become_a_split_unasked(tmp_path):
    write(tmp_path, {f"train_97c/{n}.jpg": PHOTO for n in range(60)} | {"train-ocr/13.jpg": PHOTO})
    with pytest.raises(SourceError, match="train-ocr has 1 file, and may be no split"):
        read(tmp_path)


def test_development_is_a_split(tmp_path):
    write(tmp_path, {f"gap-{split}.tsv": ROWS for split in ("development", "validation", "test")})
    assert {sample.split for sample in read(tmp_path).samples.values()} == {"dev", "validation", "test"}


def test_an_offer_that_sets_ambiguous_rows_aside_can_be_built(tmp_path):
    files = {f"{folder}/{n}x.jpg": picture(n) for folder, count in (("talks", 15), ("tales", 25)) for n in range(count)}
    write(tmp_path, files | {"metadata.csv": "file_name,text\n" + "".join(f"{n}x.jpg,about {n}\n" for n in range(25))})
    result = read(tmp_path, **offered(tmp_path)[0])
    assert result.rejected == {}
    assert sum(row.get("text") is not None for row in result.rows) == 10
