"""Columns that code computes: what the code is given, and for which samples it is called."""

import os

import numpy as np
import pytest

import nra_writer
from nra_reader.errors import UsageError, UserCodeError
from nra_writer import Column, compact, edit
from nra_writer.quality.report import make_report
from tests.support.archives import write_files
from tests.support.edits import by_key, embed, info_of, log, read, stored_files, vector_of, write_photos
from tests.support.made_data import picture


def assert_embedded(root):
    for sample in read(root):
        assert sample["embedding"] == ("float32", vector_of(sample["image"]).tolist())


def test_only_new_content_costs_a_call(photos, tmp_path, calls):
    assert edit(photos, columns={"embedding": embed}).computed == {"embedding": 12}
    assert calls.samples() == 12
    assert edit(photos, columns={"embedding": embed}).new_bytes == calls.samples() == 0
    twins = {f"train/cat/{name}.jpg": picture("twin") for name in "ab"}
    twins["test/dog/c.jpg"] = picture("train/cat/0.jpg")
    summary = edit(photos, append=write_files(tmp_path / "day", twins), columns={"embedding": embed})
    assert (calls.samples(), summary.computed, summary.kept) == (1, {"embedding": 1}, {"embedding": 14})
    assert summary.missing == {}
    assert_embedded(photos)

    # Neither a new label nor compacting costs a value.
    edit(photos, update={"train/cat/0": {"label": "dog"}})
    compact(photos)
    edit(photos, append=write_photos(tmp_path / "next", [7], ["test"]), columns={"embedding": embed})
    assert calls.samples() == 2
    assert_embedded(photos)


def test_another_version_of_the_code_replaces_the_column(photos, tmp_path, calls):
    def scaled(factor):
        return lambda samples: [len(sample["image"]) * factor for sample in samples]

    (weights := tmp_path / "weights").write_text("1")
    for factor in (1, 0.5):
        assert edit(photos, columns={"size": scaled(factor)}, depends_on=weights).computed == {"size": 12}
        assert all(sample["size"] == len(sample["image"]) * factor for sample in read(photos))
    assert (info_of(photos).layers, nra_writer.open(photos).features["size"]) == (2, {"type": "float"})
    assert edit(photos, columns={"size": scaled(0.5)}, depends_on=weights).computed == {"size": 0}
    weights.write_text("2")
    assert edit(photos, columns={"size": scaled(0.5)}, depends_on=weights).computed == {"size": 12}
    assert edit(photos, columns={"size": scaled(0.5)}, depends_on=weights, force=True).computed == {"size": 12}
    assert edit(photos, columns={"size": scaled(0.5)}, depends_on=weights).computed == {"size": 0}
    nra_writer.verify(photos, "full").require()


def test_a_function_gets_batches_of_just_its_fields(tmp_path, calls):
    samples = [{"image": picture(n), "caption": f"c{n}", "n": n} for n in range(5)]
    nra_writer.write(samples, root := tmp_path / "a.nra")

    def widths(batch):
        log([list(sample) for sample in batch])
        return [sample["image"].width for sample in batch]

    edit(root, columns={"width": Column(widths, fields="image", batch_size=2, decode=True)}, workers=1)
    assert calls.lines() == [str([["image"]] * size) for size in (2, 2, 1)]
    assert nra_writer.open(root).column("width") == [96] * 5
    with pytest.raises(UserCodeError, match="gets only its `fields`"):
        edit(root, columns={"copy": Column(lambda batch: [sample["n"] for sample in batch], fields=["caption"])})


@pytest.mark.parametrize("name", ["__key__", "label", "__split__"])
@pytest.mark.parametrize("how", ["index", "get", "caught"])
def test_duplicates_share_no_value_that_depends_on_more_than_their_content(tmp_path, name, how):
    source = write_files(tmp_path / "in", dict.fromkeys(["train/cat/0.jpg", "test/dog/1.jpg"], picture(1)))
    nra_writer.pack(write_photos(source, [2]), root := tmp_path / "a.nra")

    def echo(batch):
        if how == "get":
            return [sample.get(name, "unknown") for sample in batch]
        try:
            return [sample[name] for sample in batch]
        except KeyError:
            if how == "caught":
                return ["unknown"] * len(batch)
            raise

    edit(root, columns={"echo": echo})
    with nra_writer.open(root) as archive:
        assert archive.column("echo") == archive.column(name)


def test_a_value_goes_when_its_input_changes(tmp_path):
    nra_writer.write([{"__key__": key, "text": key * 3, "note": ""} for key in "ab"], root := tmp_path / "a.nra")
    columns = {
        "length": Column(lambda batch: [len(sample["text"]) for sample in batch], fields="text"),
        "double": Column(lambda batch: [2 * sample["length"] for sample in batch], fields="length"),
    }
    edit(root, columns=columns)
    summary = edit(root, update={"a": {"text": "longer"}, "b": {"note": "seen"}})
    assert summary.cleared == summary.missing == {"length": 1, "double": 1}
    with pytest.raises(UsageError, match="'double' is computed from 'length'"):
        edit(root, columns={"length": columns["length"]})
    with pytest.raises(UsageError, match="that column is computed"):
        edit(root, update={"b": {"length": 9}})
    assert edit(root, columns=columns).computed == {"length": 1, "double": 1}
    assert [(sample["length"], sample["double"]) for sample in read(root)] == [(6, 12), (3, 6)]


class Model:
    fields = ("image",)
    batch_size = 1

    def __init__(self, device):
        log(f"made {os.getpid()} {device}")

    def __call__(self, samples):
        return embed(samples)

    def decode(self):
        """A method is no setting."""


@pytest.mark.parametrize(("options", "devices"), [({}, {"cpu"}), ({"gpus": 2}, {"cuda:0", "cuda:1"})])
def test_a_class_is_made_once_in_each_worker_and_is_told_its_device(photos, calls, options, devices):
    edit(photos, columns={"embedding": Model}, **options)
    lines = calls.lines()
    made = [line.split()[1:] for line in lines if line.startswith("made")]
    # A worker that starts late may get no shard.
    assert len(made) == len({pid for pid, _ in made}) == len({device for _, device in made})
    assert made
    assert {device for _, device in made} <= devices
    assert lines.count("1") == 12
    assert_embedded(photos)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda batch: [1], UsageError, "gave 1 values for 12 samples"),
        (lambda batch: {"n": [1] * len(batch)}, UsageError, "gave a dict"),
        (lambda batch: None, UsageError, "gave a NoneType"),
        (lambda batch: [object()] * len(batch), UsageError, "cannot be stored"),
        (lambda batch: [picture(1)[:200]] * len(batch), UsageError, "is not valid"),
        (lambda batch: 1 / 0, UserCodeError, "The column 'n', at the batch that starts with"),
        (Column(len, fields="img"), UsageError, "takes the field 'img'"),
        (Column(len, batch_size=0), UsageError, "has 0 as its batch_size"),
    ],
)
def test_bad_code_changes_nothing(photos, function, error, message):
    before = stored_files(photos)
    with pytest.raises(error, match=message):
        edit(photos, columns={"n": function}, drop=[])
    assert stored_files(photos) == before


def test_values_of_every_type(photos):
    import torch

    columns = {
        "vector": lambda batch: torch.ones(len(batch), 2, dtype=torch.float16),
        "score": lambda batch: torch.full([len(batch)], 0.5),
        "rank": lambda batch: np.full(len(batch), 3),
        "caption": lambda batch: ("a photo" for _ in batch),
        "thumbnail": Column(lambda batch: [sample["image"].resize((4, 4)) for sample in batch], decode=True),
        "found": lambda batch: [{"tags": ["a"]}] * len(batch),
        "reviewer": {"train/cat/0": "model"},
    }
    edit(photos, columns=columns)
    for _ in range(2):
        sample = by_key(photos, decode=True)["train/cat/0"]
        assert (sample.pop("thumbnail").size, sample.pop("image").size) == ((4, 4), (96, 72))
        assert sample == {
            "__key__": "train/cat/0",
            "label": 0,
            "vector": ("float16", [1, 1]),
            "score": 0.5,
            "rank": 3,
            "caption": "a photo",
            "found": {"tags": ["a"]},
            "reviewer": "model",
        }
        with nra_writer.open(photos) as archive:
            assert all(archive.read_file(name) for name in archive.file_ids())
            assert len(set(archive.file_ids())) == archive.info.files
        compact(photos)


def test_a_column_that_failed_half_way_resumes(tmp_path, calls, monkeypatch):
    nra_writer.write([{"image": picture(n, (8, 8))} for n in range(40)], root := tmp_path / "a.nra")
    last = picture(39, (8, 8))

    def flaky(batch):
        if "NRA_TEST_FAILS" in os.environ and batch[-1]["image"] == last:
            raise ConnectionError
        return embed(batch)

    monkeypatch.setenv("NRA_TEST_FAILS", "1")
    with pytest.raises(UserCodeError):
        edit(root, columns={"embedding": flaky}, batch_size=1, workers=1)
    assert calls.samples() == 39
    monkeypatch.delenv("NRA_TEST_FAILS")
    progress = []
    edit(root, columns={"embedding": flaky}, batch_size=1, workers=1, on_progress=progress.append)
    assert calls.samples() < 10
    assert progress[-1].fraction == 1
    assert_embedded(root)


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_a_column_hides_no_leak(tmp_path, rows):
    splits = {
        split: [{"__key__": f"{split}{n}", "text": f"{split} {n}"} for n in range(2)] for split in ("train", "test")
    }
    nra_writer.write(splits, root := tmp_path / "a.nra", rows=rows)
    columns = {"length": lambda batch: [len(sample["text"]) for sample in batch], "score": {"test0": 0.5}}
    assert edit(root, columns=columns).quality["leaks"] == 0
    assert edit(root, update={"train1": {"text": "test 0"}}).quality["leaks"] == 1
    assert make_report(nra_writer.open(root), name="a").findings.counts["leaks"] == 1
    assert compact(root).quality["leaks"] == 1
    assert make_report(nra_writer.open(root), name="a").findings.counts["leaks"] == 1
