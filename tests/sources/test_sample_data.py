"""`pack` with no other setting, on real files, and the sizes that it reaches."""

import io
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save

import nra_writer
from nra_reader.errors import BuildError
from tests.support.sources import build, picture, remarks_of, write

SHARDS = ["cc12m-train-0000.tar", "compressed.tar", "sample.tgz", *(f"image{number}.tar" for number in range(1, 5))]


def packed(source, tmp_path, **options):
    summary = nra_writer.pack(source, tmp_path / "out.nra", verify=True, workers=1 if options else None, **options)
    assert (summary.rejected, summary.skipped) == (0, 0)
    return nra_writer.open(tmp_path / "out.nra"), summary


@pytest.mark.parametrize(
    ("name", "field"),
    [("speech", "audio"), ("audio-encodings", "audio"), ("odd-images", "image"), ("wikitext", "text")],
)
def test_folders_keep_every_byte(data, tmp_path, name, field):
    # The digits are in the clips' names, and each text holds many samples, so these two need a word.
    options = {"speech": {"label": False}, "wikitext": {"unit": "file"}}.get(name, {})
    archive, _ = packed(data / name, tmp_path, **options)
    files = {str(path.relative_to(data / name)): path.read_bytes() for path in (data / name).rglob("*.*")}
    assert {id: archive.read_file(id) for id in archive.file_ids()} == files
    assert (len(archive), archive.features[field]["type"]) == (len(files), field)
    assert all(sample[field] is not None for sample in nra_writer.open(archive.address, decode=True))


def test_spoken_digits(data, tmp_path):
    source = data / "parquet" / "spoken-digits.parquet"
    archive, _ = packed(source, tmp_path)
    expected = [(row["audio"]["bytes"], row["label"]) for row in pq.read_table(source).to_pylist()]
    assert [(sample["audio"], sample["label"]) for sample in archive] == expected
    assert archive.features["label"]["names"] == list("0123456789")


@pytest.mark.parametrize("name", SHARDS)
def test_each_shard_holds_what_webdataset_reads(data, tmp_path, name):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    path = data / "webdataset" / name
    archive, _ = packed(path, tmp_path)
    theirs = list(group_by_keys(tar_file_expander([{"url": name, "stream": io.BytesIO(path.read_bytes())}])))
    keys = [f"{path.stem}/{sample['__key__']}" for sample in theirs]
    assert [sample["__key__"] for sample in archive] == keys
    assert {id: archive.read_file(id) for id in archive.file_ids()} == {
        f"{key}.{field}": content
        for key, sample in zip(keys, theirs, strict=True)
        for field, content in sample.items()
        if not field.startswith("__")
    }


def test_bad_samples_are_listed_until_there_are_too_many(tmp_path):
    source = write(tmp_path / "in", {f"{n:02d}.jpg": picture(n)[: -40 if n < 10 else None] for n in range(30)})
    archive, summary = build(tmp_path / "out.nra", source)
    assert (len(archive), summary.rejected) == (20, 10)
    first = remarks_of(tmp_path / "out.nra")[0]
    assert (first["key"], first["shard"], "truncated" in first["reason"]) == ("00", "files-00000", True)
    write(source, {"10.jpg": b""})
    with pytest.raises(BuildError, match="11 of the 30 samples"):
        build(tmp_path / "more.nra", source)
    assert build(tmp_path / "more.nra", source, {"max_rejected": "40%"})[1].rejected == 11


def test_photos_take_no_more_than_the_stock_writer_needs(data, tmp_path):
    _, summary = packed(data / "food101", tmp_path, check="decode")
    assert summary.archive_bytes <= 0.99 * summary.source_bytes


@pytest.mark.parametrize(("unit", "count", "target"), [("line", 5352, 2_150_000), ("article", 120, 1_000_000)])
def test_text_meets_its_size_targets(data, tmp_path, unit, count, target):
    text = "".join(path.read_bytes().decode() for path in sorted((data / "wikitext").iterdir()))
    parts = re.split(r"(?m)^(?= = [^=].* = \r\n \r\n)", text) if unit == "article" else text.split("\r\n")
    files = {f"{number:05d}.txt": part for number, part in enumerate(part for part in parts if part.strip())}
    _, whole = packed(write(tmp_path / "in", files), tmp_path)
    split_here = {"normalize": {"text": {"drop_blank": True}}}
    _, split = build(tmp_path / "split.nra", data / "wikitext", split_here, unit=unit)
    assert (whole.samples, split.samples) == (count, count)
    assert max(whole.archive_bytes, split.archive_bytes) <= target


def test_eight_checkpoints_take_a_sixth_of_their_size(tmp_path):
    """In GPT-2's proportions, at a hundredth of its size. Each checkpoint has one layer changed."""
    noise = np.random.default_rng(0)

    def weights(count):
        return noise.normal(0, 0.1, count).astype(np.float32)

    def layer(number):
        sizes = {"attn": 17_700, "attn_proj": 5900, "fc": 23_600, "fc_proj": 23_600}
        return {f"h.{number}.{name}": weights(size) for name, size in sizes.items()}

    model = {"wte": weights(394_000), **{f"h.{n}.mask": np.tril(np.ones((102, 102), np.float32)) for n in range(12)}}
    for number in range(12):
        model |= layer(number)
    files = {f"checkpoint-{n}/model.safetensors": save(model | layer(n)) for n in range(8)}
    archive, summary = packed(write(tmp_path / "in", files), tmp_path, check="decode")
    assert all(archive.read_file(name) == content for name, content in files.items())
    assert summary.archive_bytes <= summary.source_bytes / 6
