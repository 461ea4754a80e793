import datetime
import io
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import nra_writer
from nra_reader.errors import StorageError, UsageError
from nra_reader.reading import arrow, parquet
from tests.support.archives import stock_archive_of
from tests.support.commands import run_json
from tests.support.made_data import clip


@pytest.fixture
def load(tmp_path):
    import datasets

    return lambda folder: datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))


@pytest.mark.slow
def test_datasets_opens_the_folder_with_the_same_splits_features_and_names(url, packed, tmp_path, load):
    done = run_json("extract", url, "-o", tmp_path / "out", "--format", "parquet")
    assert done["splits"] == {"train": 103, "validation": 20}
    loaded = load(tmp_path / "out")
    assert {name: len(split) for name, split in loaded.items()} == done["splits"]
    for split in loaded.values():
        names = split.features["label"].names
        assert names == ["cat", "dog", "eel"]
        for row in split:
            assert row["image"].tobytes() == Image.open(io.BytesIO(packed[1][row["__key__"]])).tobytes()
            assert names[row["label"]] == row["__key__"].split("/")[1]


def test_values_keep_their_types_across_files(tmp_path, load, monkeypatch):
    columns = {
        "late": [None, None, 3],
        "number": [1, 2, 0.5],
        "large": [0, 2**63, 2**64 - 1],
        "flag": [True, None, False],
        "when": [datetime.datetime(1, 1, 1), datetime.datetime(2020, 1, 2, 3, 4, 5, 6), None],
        "aware": [datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))] * 3,
        "day": [datetime.date(2020, 1, 2)] * 3,
        "price": [Decimal("1.5"), Decimal("100.25"), None],
        "words": [[], ["a"], ["b", None]],
        "boxes": [{"at": [1], "name": None}, {"at": [0.5], "name": "b"}, None],
        "raw": [b"\0\1", None, b""],
        "nothing": [None] * 3,
        "either": [1, "1", True],
        "loose": [{"a": 1}, {"b": [2]}, {}],
    }
    arrays = [np.arange(2 * n + 2, dtype=">f4").reshape(-1, 2) for n in range(3)]
    rows = [{name: values[n] for name, values in columns.items()} for n in range(3)]
    written = [row | {"grid": arrays[n], "audio": clip(n)} for n, row in enumerate(rows)]
    nra_writer.write(written, tmp_path / "a.nra", workers=1)
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 1)
    monkeypatch.setattr(parquet, "FILE_BYTES", 1)
    monkeypatch.setattr(arrow, "_ROWS_A_BATCH", 1)
    data = nra_writer.open(tmp_path / "a.nra", decode=True, transform=len)
    summary = data.to_parquet(tmp_path / "out")
    assert (summary.files, summary.json_fields) == (3, ["either", "loose"])
    loaded = load(tmp_path / "out")["train"]
    assert list(loaded.select_columns(list(columns))) == rows
    assert list(loaded["grid"]) == [array.tolist() for array in arrays]
    assert (loaded.features["grid"].feature.feature.dtype, loaded.features["audio"]._type) == ("float32", "Audio")
    assert [cell["bytes"] for cell in loaded.data["audio"].to_pylist()] == [clip(n) for n in range(3)]
    table = data.to_arrow()
    assert (table["late"].type, table["number"].to_pylist()) == (pa.int64(), [1, 2, 0.5])
    assert table["either"].to_pylist() == ["1", '"1"', "true"]


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 0.5],
        [-1, 2**63],
        [2**64],
        [True, 1],
        ["\ud800"],
        [datetime.date.min, datetime.datetime.min],
        [{1: 2}],
    ],
)
def test_values_that_arrow_would_change_become_json(values):
    found = arrow.ColumnType({})
    found.add(values)
    assert found.type == arrow.JSON
    assert len(arrow.array_of(values, found.type)) == len(values)


@pytest.mark.parametrize(
    "array",
    [np.full((2, 1), 1.5, ml_dtypes.bfloat16), np.array(3), np.array(["a", "bc"]), np.eye(3, 2, order="F", dtype=bool)],
)
def test_arrays_become_lists(array):
    found = arrow.ColumnType({})
    found.add([array, None])
    assert arrow.array_of([array, None], found.type).to_pylist() == [array.tolist(), None]


def test_names_of_splits_that_datasets_refuses_or_misreads(tmp_path, load):
    names = ["test-clean", "test_clean", "all", "no", "2024", "dev", "train.100"]
    nra_writer.write({name: [{"text": name}] for name in names}, tmp_path / "a.nra", workers=1)
    summary = nra_writer.open(tmp_path / "a.nra").to_parquet(tmp_path / "out")
    assert summary.renamed == {"test-clean": "test_clean_", "all": "all_"}
    loaded = {name: list(split["text"]) for name, split in load(tmp_path / "out").items()}
    assert loaded == {summary.renamed.get(name, name): [name] for name in names}


def test_a_view_with_some_fields_and_a_stock_archive(url, tmp_path):
    view = nra_writer.open(url, fields="label").select([122, 1, 121, 0])
    assert view.to_parquet(tmp_path / "view").splits == {"train": 2, "validation": 2}
    assert pq.read_table(tmp_path / "view/data/train-00000.parquet").to_pylist() == view[1::2]
    (tmp_path / "a.nra").write_bytes(stock_archive_of([("a.jpg", b"one"), ("train/b.txt", b"two")]))
    assert nra_writer.open(tmp_path / "a.nra").to_parquet(tmp_path / "stock").splits == {"unsplit": 1, "train": 1}
    assert pq.read_table(tmp_path / "stock/data")["data"].to_pylist() == [b"two", b"one"]


def test_a_broken_run_leaves_nothing_that_loads_and_can_be_repeated(url, server, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 10)
    monkeypatch.setattr(parquet, "FILE_BYTES", 1)
    monkeypatch.setattr("nra_reader.reading.archive_access.BATCH_SAMPLES", 10)
    data = nra_writer.open(url)
    with pytest.raises(StorageError):
        data.to_parquet(tmp_path, on_progress=lambda _: server.fail(404, times=None))
    assert [path.name for path in tmp_path.iterdir()] == [".data.partial"]
    server.heal()
    data.to_parquet(tmp_path)
    assert pq.read_table(tmp_path / "data").num_rows == 123
    with pytest.raises(UsageError, match="empty folder"):
        data.to_parquet(tmp_path)
