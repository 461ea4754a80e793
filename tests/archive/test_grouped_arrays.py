"""Arrays in groups are binary, and read as the same arrays do that are stored as files."""

import io
import random
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import nra_reader
import nra_writer
from nra_reader import training
from nra_reader.errors import DamagedArchiveError, UsageError
from nra_reader.format import array_groups
from nra_writer.pipeline.tasks import grouping
from nra_writer.sources import python
from tests.support.archives import flip
from tests.support.servers import serve_folder

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", ">i4", ml_dtypes.bfloat16]
EDGES = [0, 1, -1, 127, 128, -128, -129, 255, 256, 32767, 32768, -32769, 65535, 65536, 2**31, -(2**31) - 1, 2**32]


def tokens(count, length=64):
    ids = np.random.default_rng(0).integers(50_000, size=(count, length))
    return [{"input_ids": row, "label": number % 3} for number, row in enumerate(ids)]


def exactly(sample):
    """Return a sample in a form that compares arrays by their type, their shape and their bytes."""
    return {
        name: (value.dtype.str, value.dtype.name, value.shape, value.tobytes())
        if isinstance(value, np.ndarray)
        else value
        for name, value in sample.items()
    }


def random_array(draw, dtype, shape):
    if np.dtype(dtype).kind not in "iu":
        return np.array([draw.random() - 0.5 for _ in range(int(np.prod(shape)))]).reshape(shape).astype(dtype)
    limits = np.iinfo(dtype)
    edges = [edge for edge in (*EDGES, limits.min, limits.max) if limits.min <= edge <= limits.max]
    choices = [0, draw.choice(edges)]
    return np.array(draw.choices(choices, k=int(np.prod(shape))), dtype).reshape(shape)


def random_rows(draw):
    """Return rows whose fields of arrays are regular, ragged, sometimes missing, or of several types."""
    fields = {
        name: (draw.choice(TYPES), draw.choice([(), (0,), (5,), (700,), (2, 3), (4, 0)]), draw.random())
        for name in draw.sample(["ids", "mask", 'a"b\\', "é😀", "$odd", "a/b", "x:y"], draw.randint(1, 3))
    }
    rows = []
    for number in range(draw.choice([1, 40, 300])):
        row = {"label": draw.choice([0, 1, None]), "text": draw.choice(["", "a\nb", "é"])}
        for name, (dtype, shape, oddness) in fields.items():
            if oddness > 0.4:
                shape = tuple(draw.randint(0, side) for side in shape)
            if oddness > 0.9 and number % 7 == 0:
                dtype, shape = draw.choice(TYPES), (3,)
            row[name] = random_array(draw, dtype, shape)
            if 0.7 < oddness < 0.9 and draw.random() < 0.3:
                row[name] = None
                if draw.random() < 0.5:
                    del row[name]
        rows.append(row)
    return rows + rows[:2]


@pytest.mark.parametrize("seed", range(30))
def test_groups_hold_the_arrays_that_files_do(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    rows = random_rows(draw)
    expected = nra_writer.write(rows, tmp_path / "files.nra")
    summary = nra_writer.write(iter(rows), tmp_path / "grouped.nra", rows="grouped", verify=True)
    files, grouped = (nra_reader.open(tmp_path / name) for name in ("files.nra", "grouped.nra"))
    samples = list(map(exactly, files))
    assert list(map(exactly, grouped)) == samples
    assert (grouped.features, summary.missing, summary.quality) == (files.features, expected.missing, expected.quality)
    positions = draw.choices(range(len(rows)), k=20)
    assert list(map(exactly, grouped.get_batch(positions))) == [samples[position] for position in positions]
    assert exactly(grouped[samples[-1]["__key__"]]) == samples[-1]
    for name in grouped.features:
        assert [exactly({name: value}) for value in grouped.column(name)] == [{name: row[name]} for row in samples]

    monkeypatch.setattr(grouping, "can_batch", lambda context, task: False)
    nra_writer.write(rows, tmp_path / "singly.nra", rows="grouped")
    singly = nra_reader.open(tmp_path / "singly.nra")
    assert list(map(singly.read_file, singly.file_ids())) == list(map(grouped.read_file, grouped.file_ids()))


def test_the_stock_client_and_numpy_read_each_group(stock, tmp_path):
    rows = tokens(300)
    nra_writer.write(rows, tmp_path / "a.nra", rows="grouped", opaque_names=False)
    data = nra_reader.open(tmp_path / "a.nra")
    theirs = stock.BetaArchive(str(tmp_path / "a.nra"))
    assert list(theirs.file_ids()) == data.file_ids() == ["000000000.npy", "000000204.npy"]
    groups = [np.load(io.BytesIO(bytes(theirs.read_file(name)))) for name in theirs.file_ids()]
    stored = np.concatenate([group["input_ids"] for group in groups])
    np.testing.assert_array_equal(stored, np.array([row["input_ids"] for row in rows], "uint16"), strict=True)
    assert groups[0]["$lines"].item().startswith(b'{"__key__":"000000000","label":0}\n')
    assert data.info.format_version == 3


def test_a_generator_may_reuse_its_array_and_give_tensors_and_keys(tmp_path):
    def reusing():
        buffer = torch.zeros(4, dtype=torch.int64)
        for number in range(300):
            buffer += 1
            yield {"__key__": number if number % 2 else None, "ids": buffer, "label": np.int8(number % 2)}

    nra_writer.write(reusing(), tmp_path / "a.nra", rows="grouped")
    data = nra_reader.open(tmp_path / "a.nra")
    assert [sample["ids"][3] for sample in data] == list(range(1, 301))
    assert data.column("__key__")[:4] == ["000000000", "1", "000000002", "3"]
    assert data.column("label")[:2] == [0, 1]


def test_batches_pass_the_checks_that_single_rows_do(tmp_path):
    labels = [0, "dog", 1.0, 7] + [1] * 300
    rows = [{"ids": np.arange(3), "label": label, "__key__": f"k{n % 303}"} for n, label in enumerate(labels)]
    summary = nra_writer.write(rows, tmp_path / "a.nra", rows="grouped", label_names=["cat", "dog"])
    data = nra_reader.open(tmp_path / "a.nra")
    assert (data.column("label")[:4], summary.rejected) == ([0, 1, 1, 1], 2)
    with_splits = [{"ids": np.arange(3), "__split__": "test" if n % 2 else "train"} for n in range(10)]
    assert nra_writer.write(with_splits, tmp_path / "b.nra", rows="grouped").splits == {"train": 5, "test": 5}


def test_an_array_that_was_read_is_the_readers_own(tmp_path):
    nra_writer.write([{"vector": np.ones(4, "f4")}] * 3, tmp_path / "a.nra", rows="grouped")
    data = nra_reader.open(tmp_path / "a.nra")
    first, again = data.get_batch([0, 0])
    first["vector"] += 1
    assert again["vector"].tolist() == data[0]["vector"].tolist() == [1] * 4


def test_lists_of_numbers_in_parquet(tmp_path):
    ids = [list(range(number % 9)) for number in range(500)]
    pq.write_table(pa.table({"ids": ids, "label": [0, 1] * 250}), tmp_path / "a.parquet")
    for rows in ("files", "grouped"):
        nra_writer.pack(tmp_path / "a.parquet", tmp_path / f"{rows}.nra", rows=rows)
    files, grouped = (nra_reader.open(tmp_path / f"{rows}.nra") for rows in ("files", "grouped"))
    assert list(map(exactly, grouped)) == list(map(exactly, files))
    assert list(grouped.describe()) == list(files.describe())
    assert grouped.column("ids.bytes") == files.column("ids.bytes")


@pytest.mark.parametrize("run_length", [1, 16])
@pytest.mark.parametrize("ragged", [False, True])
def test_an_epoch_of_a_view_over_volumes_from_a_server(run_length, ragged, tmp_path, monkeypatch):
    monkeypatch.setattr(python, "SHARD_SAMPLES", 128)
    rows = tokens(700)
    for number, row in enumerate(rows if ragged else ()):
        row["input_ids"] = row["input_ids"][: number % 64]
    assert (
        nra_writer.write(
            {"test": rows[:5], "train": rows}, tmp_path / "a.nra", rows="grouped", volume_size=20_000
        ).volumes
        > 1
    )
    with serve_folder(tmp_path) as server, nra_reader.open(f"{server.url}/a.nra", split="train") as data:
        assert data.info.format_version == 3
        view = data.select(range(50, 700))
        collate = training.Collate(pad=True, pad_value=-100)
        seen = []
        for batch in training.Loader(view, 32, run_length=run_length, collate_fn=collate):
            assert batch["input_ids"].dtype == torch.int64
            for key, ids, length in zip(batch["__key__"], batch["input_ids"], batch["input_ids_lengths"], strict=True):
                seen.append(int(key.removeprefix("train/")))
                assert ids[:length].tolist() == rows[seen[-1]]["input_ids"].tolist()
                assert set(ids[length:].tolist()) <= {-100}
    assert sorted(seen) == list(range(50, 700))


@pytest.mark.parametrize("pad", [False, True])
def test_a_batch_takes_no_python_for_each_row(pad, tmp_path):
    nra_writer.write(tokens(100, length=8), tmp_path / "a.nra", rows="grouped")
    data = nra_reader.open(tmp_path / "a.nra")
    collate = training.Collate(pad=pad)

    def lines_run(count):
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            collate(data.get_batch(range(count)))
        finally:
            sys.settrace(earlier)
        return len(events)

    lines_run(20)
    assert lines_run(90) == lines_run(20)


def test_a_mixture_and_edits_of_grouped_arrays(tmp_path):
    rows = tokens(200)
    for name in ("a", "b"):
        nra_writer.write(rows, tmp_path / f"{name}.nra", rows="grouped")
    update = {"000000003": {"input_ids": np.arange(2)}, "000000004": {"label": 9}}
    nra_writer.edit(tmp_path / "b.nra", update=update, drop=["000000000"])
    rows_of_b = [dict(row) for row in rows]
    rows_of_b[3]["input_ids"] = np.arange(2)
    rows_of_b[4]["label"] = 9
    for _ in ("with layers", "compacted"):
        mixed = training.mix([nra_reader.open(tmp_path / f"{name}.nra") for name in ("a", "b")])
        found = sorted((sample["input_ids"].tolist(), sample["label"]) for sample in mixed)
        assert found == sorted((row["input_ids"].tolist(), row["label"]) for row in rows + rows_of_b[1:])
        nra_writer.compact(tmp_path / "b.nra")


def test_damage_costs_one_group_and_is_named(tmp_path):
    nra_writer.write(tokens(300), tmp_path / "a.nra", rows="grouped")
    flip(tmp_path / "a.nra", 200)
    assert nra_reader.verify(tmp_path / "a.nra").damaged_samples == ["000000000.npy"]
    data = nra_reader.open(tmp_path / "a.nra")
    with pytest.raises(DamagedArchiveError, match=r"000000000\.npy"):
        data[1]
    assert data[-1]["label"] == 299 % 3


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"|u1",[2,3]', b'"|O8",[2,3]'), (b"[2,3]", b"[3,2]"), (b"[2,3]", b"[2,9]"), (b":int64:", b":int99:")],
)
def test_a_header_that_does_not_fit_its_group_is_refused(old, new):
    content = array_groups.encode(b"{}\n{}\n", {"ids": [np.arange(3)] * 2})
    assert old in content
    with pytest.raises(ValueError, match=r"member|type"):
        array_groups.decode(content.replace(old, new), 2)


def test_an_array_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="a grouped row holds"):
        nra_writer.write([{"vector": np.zeros(5_000_000, "f4")}], tmp_path / "a.nra", rows="grouped")


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_a_label_may_be_a_tensor_with_no_axis(rows, tmp_path):
    samples = [{"vector": torch.ones(2), "label": label} for label in (*torch.arange(3), torch.arange(2))]
    nra_writer.write(samples, tmp_path / "a.nra", rows=rows, label_names=["a", "b", "c"])
    data = nra_reader.open(tmp_path / "a.nra")
    assert repr(data.column("label")) == "[0, 1, 2]"
    assert ["Put several labels in another field" in reason for *_, reason in data.rejects()] == [True]
