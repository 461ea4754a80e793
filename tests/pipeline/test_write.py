"""`write`: samples from a program."""

import dataclasses
import datetime
import io
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import nra_writer
from nra_writer import UsageError, UserCodeError
from nra_writer.sources import python
from tests.support.archives import files_of
from tests.support.made_data import clip, picture


@pytest.fixture
def written(tmp_path):
    def written(samples, decode=False, **options):
        written.summary = nra_writer.write(samples, tmp_path / "a.nra", verify=True, **options)
        return nra_writer.open(tmp_path / "a.nra", decode=decode)

    return written


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(python, "SHARD_SAMPLES", 7)


class Squares:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, n):
        return {"n": n, "square": np.full(3, n * n, np.int16)}


FORMS = {"list": list, "generator": iter, "indexable": lambda rows: Wrapped(rows)}


class Wrapped:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, n):
        return self.rows[n]


@pytest.mark.parametrize("form", FORMS)
def test_plain_values_come_back_as_they_were(written, form):
    row = {
        "text": "naïve\r\n",
        "empty": "",
        "small": b"\0\xff",
        "large": bytes(5000),
        "numbers": [1, 2.5, 2**70, float("inf"), True, None],
        "nested": {"a": [{"b": (1, "c")}], 3: b"x", "$bytes": "no tag"},
        "when": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    }
    assert written(FORMS[form]([row]))[0] == {"__key__": "000000000"} | row


@pytest.mark.parametrize("dtype", ["bool", ">i2", "uint64", "float16", "complex64", "M8[ns]", "U3", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_an_array_keeps_its_dtype_and_shape(written, dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape).T
    sample = written([{"alone": array, "inside": {"list": [array]}}])[0]
    for found in (sample["alone"], sample["inside"]["list"][0]):
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_tensors_come_back_as_arrays_of_their_dtype(written, form):
    torch = pytest.importorskip("torch")
    row = {"half": torch.tensor([[1.5, -2]], dtype=torch.bfloat16), "view": torch.arange(6).reshape(2, 3)[:, 1]}
    sample = written(FORMS[form]([row | {"grad": torch.ones(2, requires_grad=True)}]))[0]
    assert (sample["half"].dtype, sample["half"].tolist()) == (ml_dtypes.bfloat16, [[1.5, -2]])
    assert (sample["view"].dtype, sample["view"].tolist(), sample["grad"].tolist()) == (np.int64, [1, 4], [1, 1])


@pytest.mark.parametrize("form", ["list", "generator"])
def test_encoded_media_keeps_its_bytes_and_decodes(written, tmp_path, form):
    (path := tmp_path / "1.jpg").write_bytes(photo := picture(1))
    (loaded := Image.open(path)).load()
    row = {"bytes": photo, "path": path, "opened": Image.open(io.BytesIO(photo)), "loaded": loaded, "clip": clip(0)}
    data = written(FORMS[form]([row]))
    assert [data[0][name] for name in row] == [photo] * 4 + [clip(0)]
    decoded = nra_writer.open(data.address, decode=True)[0]
    assert (decoded["path"].size, decoded["loaded"].size, decoded["clip"].sampling_rate) == ((96, 72), (96, 72), 8000)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_an_image_that_was_made_or_drawn_on_keeps_its_pixels(written, tmp_path, mode):
    (path := tmp_path / "1.jpg").write_bytes(picture(1))
    (drawn := Image.open(path)).putpixel((0, 0), (1, 2, 3))
    made = Image.open(path).convert("L").convert(mode)
    sample = written([{"drawn": drawn, "made": made}], decode=True)[0]
    assert sample["drawn"].tobytes() == drawn.tobytes()
    assert (sample["made"].mode, sample["made"].tobytes()) == (mode, made.tobytes())


def test_a_generator_may_reuse_its_array_and_its_file(written, tmp_path):
    def samples():
        array, path = np.zeros(2), tmp_path / "scratch.txt"
        for n in range(3):
            array[:] = n
            path.write_text(str(n))
            yield {"array": array, "text": path}
        path.unlink()

    assert [(one["array"][0], one["text"]) for one in written(samples())] == [(0, "0"), (1, "1"), (2, "2")]
    with pytest.raises(nra_writer.SourceError, match=r"scratch\.txt was changed or removed"):
        written(samples(), transform=dict)


def test_keys_splits_and_labels(written):
    splits = {
        "train": [{"__key__": "a/b", "label": "dog"}, {"label": np.int8(0)}],
        "test": iter([{"label": "eel"}] * 2),
    }
    data = written(splits, label_names=["cat", "dog"])
    assert [(one["__key__"], one["label"]) for one in data] == [("a/b", 1), ("train/000000001", 0)]
    assert (data.features["label"], written.summary.rejected) == ({"type": "label", "names": ["cat", "dog"]}, 2)
    assert data.file_ids()[0].startswith("train/")


@pytest.mark.slow
@pytest.mark.parametrize("transform", [None, lambda row: row | {"width": row["image"].width}], ids=["as is", "changed"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_dataset_dict_keeps_its_splits_its_images_and_its_class_names(written, transform, streamed):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "kind": datasets.ClassLabel(names=["z", "a"])})
    photos = [picture(n) for n in range(4)]
    whole = datasets.Dataset.from_dict({"image": [{"bytes": one} for one in photos], "kind": [0, 1, 1, 0]}, features)
    splits = {"train": whole.select([2, 0, 1]).map(lambda row: {"ids": [1, 2]}), "test": whole.select([3])}
    splits = {name: part.to_iterable_dataset() for name, part in splits.items()} if streamed else splits
    data = written(datasets.DatasetDict(splits), transform=transform)
    assert (data.splits, data.info.label_field) == ({"train": 3, "test": 1}, "kind")
    assert data.features["kind"] == {"type": "label", "names": ["z", "a"]}
    assert [(one["image"], one["kind"]) for one in data] == [(photos[n], [0, 1, 1, 0][n]) for n in (2, 0, 1, 3)]
    assert (data[0]["ids"], data[0].get("width")) == ([1, 2], transform and 96)


def test_tables_and_records_of_other_kinds(written):
    point = dataclasses.make_dataclass("Point", ["x"])
    table = pa.table({"x": [1, 2]})
    for samples in (table, table.to_pandas(), [point(1), point(2)]):
        assert [one["x"] for one in written(samples)] == [1, 2]


def test_the_checks_counts_and_report_are_those_of_pack(written):
    data = written({"train": [{"image": picture(0)}, {"image": picture(1)[:400]}], "test": [{"image": picture(0)}]})
    summary = written.summary
    assert (summary.samples, summary.rejected, summary.duplicates, summary.quality["leaks"]) == (2, 1, 1, 1)
    assert [key for key, *_ in data.rejects()] == ["train/000000001"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [{1}, object(), [threading.Lock()], np.array([None])], ids=lambda one: repr(one)[:6])
def test_a_value_that_cannot_be_stored_is_refused_with_its_field_and_type(tmp_path, form, value):
    kind = type(value[0] if isinstance(value, list) else value).__name__
    with pytest.raises(UsageError, match=f"'odd' of the sample '000000001' cannot be stored: .*type {kind}"):
        nra_writer.write(FORMS[form]([{"n": 0}, {"n": 1, "odd": value}]), tmp_path / "a.nra")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        (iter(()), "no samples"),
        ("photos", "go to `pack`"),
        (lambda: iter([]), "calling a generator"),
        ([(1, 2)], "tuple"),
    ],
)
def test_what_is_no_samples_is_refused(tmp_path, samples, message):
    with pytest.raises(UsageError, match=message):
        nra_writer.write(samples, tmp_path / "a.nra")


def test_a_stream_in_volumes_gives_the_bytes_of_a_list_with_any_workers(tmp_path, small_shards):
    rows = [Squares(0)[n] for n in range(63)]
    made = []
    for number, (samples, workers) in enumerate([(rows, 1), (iter(rows), 1), (iter(rows), 2)]):
        nra_writer.write(samples, tmp_path / f"{number}.nra", workers=workers, volume_size=600)
        made.append(files_of(tmp_path / f"{number}.nra"))
    assert made[0] == made[1] == made[2]
    assert len(made[0]) > 3
    assert [one["n"] for one in nra_writer.open(tmp_path / "2.nra")] == list(range(63))


def test_a_stream_is_read_only_a_window_ahead(tmp_path, small_shards):
    def samples():
        for n in range(400):
            waiting.append(n - 7 * len(list(tmp_path.glob(".a.nra.work/parts/*.receipt"))))
            yield {"n": n}

    waiting = []
    assert nra_writer.write(samples(), tmp_path / "a.nra", workers=1).samples == 400
    assert max(waiting) <= 7 * 7


def test_a_generator_that_raises_leaves_the_old_archive_and_nothing_else(tmp_path, small_shards):
    def samples():
        yield from (Squares(0)[n] for n in range(90))
        raise OSError("the sensor is off")

    nra_writer.write(Squares(40), tmp_path / "a.nra", volume_size=300, workers=1)
    before = files_of(tmp_path / "a.nra")
    with pytest.raises(UserCodeError, match=r"(?s)sample '000000090'.*in samples.*the sensor is off") as caught:
        nra_writer.write(samples(), tmp_path / "a.nra", volume_size=300, workers=1)
    assert isinstance(caught.value.__cause__, OSError)
    assert files_of(tmp_path / "a.nra") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.nra", "a.volumes"]


def test_a_dataset_that_cannot_be_pickled_is_read_here_and_says_so(written):
    (dataset := Squares(5)).lock = threading.Lock()
    assert len(written(dataset)) == 5
    assert "cannot be pickled" in str(written.summary)


SCRIPT = """
import glob, os, signal, sys, time, nra_writer

class Rows:
    def __len__(self):
        return 200
    def __getitem__(self, n):
        with open("calls", "a") as log:
            print(n, os.getpid(), file=log)
        if n == 150 and os.environ.get("KILL"):
            # A kill loses the parts that are still in memory. Sample 40 is in the third part.
            while len(glob.glob(".a.nra.work/parts/*.pieces")) < 3 and sys.platform == "linux":
                time.sleep(0.01)
            os.killpg(0, signal.SIGKILL)
        return {"n": n * FACTOR}

FACTOR = int(sys.argv[2])
nra_writer.write(Rows(), sys.argv[1], workers=2)
"""


@pytest.mark.parametrize("factor", [1, 2], ids=["the same code", "changed code"])
def test_something_indexable_is_read_in_workers_and_resumes_unless_it_changed(tmp_path, monkeypatch, factor):
    def run(name, factor):
        (tmp_path / "calls").write_text("")
        command = [sys.executable, "-c", SCRIPT, name, str(factor)]
        status = subprocess.run(command, cwd=tmp_path, start_new_session=True).returncode
        return status, [tuple(map(int, line.split())) for line in (tmp_path / "calls").read_text().splitlines()]

    with monkeypatch.context() as patch:
        patch.setenv("KILL", "1")
        assert run("a.nra", 1)[0] == -9
    assert not (tmp_path / "a.nra").exists()
    status, calls = run("a.nra", factor)
    assert (status, 40 in dict(calls)) == (0, factor == 2)
    assert dict(calls)[199] != calls[0][1]
    run("fresh.nra", factor)
    assert files_of(tmp_path / "a.nra") == files_of(tmp_path / "fresh.nra")
