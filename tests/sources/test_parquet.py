import datetime
import io
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nra_reader.errors import DamagedShardError, SourceError, UsageError
from nra_writer.sources import list_source, read_shard
from nra_writer.sources.detection.candidate import UNCLAIMED
from nra_writer.sources.table import arrow_rows, named_media
from nra_writer.sources.table import source as table
from tests.support.hub_datasets import parquet
from tests.support.sources import build, listed, manifest_for, picture, read, write


def plain(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def test_media_is_found_without_metadata_and_a_bad_value_in_it_is_rejected(tmp_path, made_data):
    clip = (made_data / "speech" / "0_voice_0.wav").read_bytes()
    columns = {
        "photo": [b"corrupt", picture(1, "PNG"), None, picture(2)],
        "sound": [{"bytes": clip, "path": "a.wav"}] * 4,
        "digest": [b"\0\1"] * 4,
        "label": [5, 6, 7, 8],
    }
    archive, _ = build(tmp_path / "out.nra", write(tmp_path, {"train.parquet": plain(columns)}) / "train.parquet")
    assert [archive.features[name]["type"] for name in ("photo", "sound")] == ["image", "audio"]
    key = "train/6/00000-000001"
    assert archive[0] == {"__key__": key, "photo": picture(1, "PNG"), "sound": clip, "digest": b"\0\1", "label": 6}
    assert archive.file_ids()[:3] == [f"{key}.png", f"{key}.sound.wav", f"{key}.json"]
    assert archive[1]["photo"] is None
    assert [key for key, *_ in archive.rejects()] == ["train/5/00000-000000"]


@pytest.mark.parametrize("as_cell", [lambda path: {"bytes": None, "path": path}, str], ids=["struct", "string"])
def test_paths_are_followed_inside_the_source_only(tmp_path, as_cell):
    source = tmp_path / "in"
    paths = ["images/1.jpg", str(source / "images/2.jpg"), "../secret.jpg", str(tmp_path / "secret.jpg")]
    paths += ["link.jpg", "images/gone.jpg", "http://127.0.0.1/x.jpg?signature=1"]
    write(tmp_path, {"secret.jpg": picture(9), "in/images/1.jpg": picture(1), "in/images/2.jpg": picture(2)})
    write(source, {"a.parquet": plain({"image": list(map(as_cell, paths))})})
    (source / "link.jpg").symlink_to(tmp_path / "secret.jpg")
    result = read(source / "a.parquet")
    assert [row["image"] for row in result.rows] == [picture(1), picture(2)]
    reasons = list(result.rejected.values())
    assert ["outside the source" in reason for reason in reasons] == [True, True, True, False, False]
    assert not any(str(tmp_path) in reason or "signature" in reason for reason in reasons)


def test_a_table_of_paths_is_cut_by_its_media_and_follows_their_edits(tmp_path, monkeypatch):
    monkeypatch.setattr(named_media, "SHARD_BYTES", len(picture()) * 3 // 2)
    write(tmp_path, {f"{n}.jpg": picture(n) for n in range(6)})
    write(tmp_path, {"list.csv": "file_name,label\n" + "".join(f"{n}.jpg,cat\n\n" for n in range(5))})
    result = read(tmp_path, kind="table")
    assert result.values == {
        f"cat/00000-00000{n}": {"file_name": f"{n}.jpg", "label": "cat", "image": picture(n)} for n in range(5)
    }
    assert [key for key, rule in result.skipped if rule == UNCLAIMED] == ["5.jpg"]
    write(tmp_path, {"2.jpg": picture(2) + b"more"})
    pairs = zip(result.listing.shards, listed(tmp_path, kind="table").shards, strict=True)
    assert [before.version == after.version for before, after in pairs] == [True, False, True]


def test_a_column_over_two_gigabytes_is_read_in_small_batches(tmp_path):
    value = random.Random(0).randbytes(1 << 20)
    # One value repeated, which the footer counts once.
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 2100, pa.int32()), pa.array([value]))
    write(tmp_path, {"a.parquet": plain({"blob": column}, store_schema=False, dictionary_pagesize_limit=1 << 22)})
    source = manifest_for(tmp_path).source
    (shard,) = list_source(source).shards
    before, peak, count = pa.total_allocated_bytes(), 0, 0
    for sample in read_shard(shard, source, {}):
        peak = max(peak, pa.total_allocated_bytes() - before)
        count += sample.fields["blob"].content == value
    assert count == 2100
    assert peak < 8 * arrow_rows._BATCH_BYTES


def test_nested_lists_come_back_with_their_type_and_shape(tmp_path):
    columns = {
        "cube": pa.array(
            [np.arange(12).reshape(2, 3, 2).tolist(), [[[0.5]]]], pa.list_(pa.list_(pa.list_(pa.float32())))
        ),
        "ragged": pa.array([[[1, 2], [3]], []], pa.large_list(pa.list_(pa.int16()))),
        "fixed": pa.array([[True, False], [False, False]], pa.list_(pa.bool_(), 2)),
        "gaps": pa.array([[1, None], None], pa.list_(pa.uint8())),
        "words": [[["a"], []], [["b", "c"]]],
    }
    archive, _ = build(tmp_path / "out.nra", write(tmp_path, {"a.parquet": plain(columns)}) / "a.parquet")
    first, second = archive
    for found, expected in (
        (first["cube"], np.arange(12, dtype=np.float32).reshape(2, 3, 2)),
        (second["cube"], np.array([[[0.5]]], np.float32)),
        (first["ragged"][0], np.array([1, 2], np.int16)),
        (first["ragged"][1], np.array([3], np.int16)),
        (first["fixed"], np.array([True, False])),
    ):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert (len(second["ragged"]), first["gaps"], second["gaps"]) == (0, [1, None], None)
    assert [first["words"], second["words"]] == columns["words"]


def test_other_types_come_back(tmp_path):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.UTC)
    row = {"when": moment, "day": moment.date(), "price": Decimal("1.10"), "id": "007", "inner": {"a": [1], "b": b"\0"}}
    columns = {name: [value] for name, value in row.items()}
    columns |= {"exact": pa.array([1], pa.timestamp("ns")), "round": pa.array([moment], pa.timestamp("ns", "UTC"))}
    columns |= {"kind": pa.array(["x"]).dictionary_encode(), "__key__": ["theirs"]}
    archive, _ = build(tmp_path / "out.nra", write(tmp_path, {"a.parquet": plain(columns)}) / "a.parquet")
    more = {"exact": "1970-01-01 00:00:00.000000001", "round": moment, "kind": "x", "source_key": "theirs"}
    assert archive[0] == {"__key__": "00000-000000", **row, **more}


def test_a_string_that_is_not_utf8_costs_only_its_row(tmp_path):
    column = pa.array([b"good", b"\xff", b"fine"]).view(pa.string())
    result = read(write(tmp_path, {"a.parquet": plain({"text": column})}))
    assert (result.rows, list(result.rejected)) == ([{"text": "good"}, {"text": "fine"}], ["00000-000001"])


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_are_read(tmp_path, writer):
    rows = pa.table({"text": ["a", "b"]})
    with writer(tmp_path / "data.arrow", rows.schema) as file:
        file.write(rows)
    assert read(write(tmp_path, {"state.json": "{}"})).rows == rows.to_pylist()


def test_a_large_file_is_cut_at_row_groups_with_the_same_keys(tmp_path, monkeypatch):
    noise = random.Random(0)
    write(
        tmp_path,
        {f"{n}.parquet": plain({"x": [noise.randbytes(500) for _ in range(90)]}, row_group_size=7) for n in "ab"},
    )
    whole = read(tmp_path)
    monkeypatch.setattr(table, "SHARD_BYTES", 5000)
    monkeypatch.setattr(table, "_PARQUET_PIECE_BYTES", 10_000)
    pieces = read(tmp_path)
    assert len(pieces.listing.shards) > 8
    assert list(pieces.values.items()) == list(whole.values.items())
    assert list(whole.values)[-1] == "00001-000089"


def test_files_that_number_their_classes_differently_agree_by_name(tmp_path):
    def labelled(names, *labels):
        return parquet([{"label": label} for label in labels], {"label": names})

    write(tmp_path, {"train.parquet": labelled(["dog", "cat"], 0, 1), "test.parquet": labelled(["cat"], 0, -1, 5)})
    result = read(tmp_path)
    assert {key: row["label"] for key, row in result.values.items()} == {
        "train/dog/00000-000000": 0,
        "train/cat/00000-000001": 1,
        "test/cat/00000-000000": 1,
        "test/00000-000001": -1,
    }
    assert list(result.rejected) == ["test/00000-000002"]
    write(tmp_path, {"test.parquet": labelled(["emu"], 0)})
    with pytest.raises(UsageError, match=r'test\.parquet has the class "emu"'):
        read(tmp_path)
    assert [row["label"] for row in read(tmp_path, label_names=["cat", "dog", "emu"]).rows] == [1, 0, 2]


def test_a_number_beyond_a_files_own_classes_is_not_given_another_files_class(tmp_path):
    write(tmp_path, {"train.parquet": parquet([{"label": 0}], {"label": ["dog", "cat"]})})
    write(tmp_path, {"test.parquet": parquet([{"label": 1}], {"label": ["cat"]})})
    assert list(read(tmp_path).rejected) == ["test/00000-000000"]


def test_a_key_column_and_chosen_fields(tmp_path):
    write(tmp_path, {"a.parquet": plain({"id": ["x", None, "y"], "text": ["1", "2", "3"], "other": [1, 2, 3]})})
    result = read(tmp_path, key="id", fields=["text"], rename={"text": "caption"})
    assert (result.values, len(result.rejected)) == ({"x": {"caption": "1"}, "y": {"caption": "3"}}, 1)
    with pytest.raises(UsageError, match=r'(?s)no column "txt" \(it has: id, text, other\).*source\.fields'):
        listed(tmp_path, fields=["txt"])


def test_damage_names_the_file_and_does_not_stop_the_listing(tmp_path):
    content = plain(
        {"text": [f"row {n}" for n in range(100)]}, row_group_size=50, write_page_checksum=True, compression="none"
    )
    write(tmp_path, {"a.parquet": content[:-20], "b.parquet": content.replace(b"row 77", b"row 7X")})
    assert len(listed(tmp_path).shards) == 2
    with pytest.raises(DamagedShardError, match=r"a\.parquet is damaged in its footer"):
        read(tmp_path)
    result = read(tmp_path, salvage=True)
    assert len(result.rows) == 50
    assert "b.parquet is damaged at row 50" in result.rejected["b.parquet"]
    assert str(tmp_path) not in str(result.rejected)


def test_random_damage_gives_rows_or_a_clear_error(tmp_path):
    content, noise = plain({"a": [[[1.5]], [[2.0, 3.0]]], "label": ["x", "y"]}, store_schema=False), random.Random(0)
    outcomes = set()
    for _ in range(400):
        spoilt = bytearray(content)
        spoilt[noise.randrange(len(content))] = noise.choice([0, 1, 2, 4, 255, noise.randrange(256)])
        try:
            result = read(write(tmp_path, {"a.parquet": bytes(spoilt)}))
            outcomes.add(len(result.samples) + len(result.rejected))
        except SourceError:
            outcomes.add("damaged")
    assert outcomes == {2, "damaged"}
