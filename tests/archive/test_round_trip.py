"""Arbitrary files, names and values come back as they went in."""

import datetime
import io
import math
import pickle
import random
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import nra_writer
from nra_reader.format import values
from nra_writer.pipeline.tasks import convert
from nra_writer.sample import Blob, Sample
from tests.support.archives import pack, photo, stock_manifest, write_files
from tests.support.clips import reference_sound

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)
names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=30)
contents = st.one_of(
    st.binary(max_size=200),
    st.builds(
        lambda seed, size: random.Random(seed).randbytes(size),
        st.integers(0, 2),
        st.sampled_from([16383, 16384, 70000]),
    ),
)
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.dates(),
    st.times(), st.datetimes(), st.timedeltas(), st.decimals(allow_nan=False),
)  # fmt: skip
plain_values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.sampled_from(["$bytes", "$map"]) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


def pack_samples(samples, folder, **sections):
    """Through the whole build, with these samples in the place of what a source would give."""
    write_files(folder / "source", {"stand-in.bin": b"x"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "read_shard", lambda *_: iter(samples))
        return pack(folder / "source", folder / "a.nra", **sections)


@SEEDED
@given(
    st.dictionaries(names, st.tuples(st.sampled_from(["image", "binary"]), contents), min_size=1, max_size=12),
    st.booleans(),
)
def test_any_files_under_any_names(stock, files, encrypt):
    samples = [
        Sample(f"k{row}", None, {"f": Blob(kind, name, body)}) for row, (name, (kind, body)) in enumerate(files.items())
    ]
    expected = {name: content for name, (_, content) in files.items()}
    with tempfile.TemporaryDirectory() as folder:
        pack_samples(samples, Path(folder), archive={"encrypt": encrypt, "opaque_names": False})
        theirs = stock.BetaArchive(f"{folder}/a.nra")
        assert {name: bytes(theirs.read_file(name)) for name in theirs.file_ids()} == expected
        with nra_writer.open(f"{folder}/a.nra") as ours:
            assert {name: ours.read_file(name) for name in ours.file_ids()} == expected
            assert [sample["f"] for sample in ours] == list(expected.values())


@SEEDED
@given(
    st.dictionaries(
        names, st.fixed_dictionaries({"a": plain_values}, optional={"b": st.text()}), min_size=1, max_size=6
    )
)
def test_any_values_under_any_keys(rows):
    with tempfile.TemporaryDirectory() as folder:
        pack_samples([Sample(key, None, dict(fields)) for key, fields in rows.items()], Path(folder))
        with nra_writer.open(f"{folder}/a.nra") as archive:
            blank = dict.fromkeys(archive.features)
            for key, fields in rows.items():
                assert archive[key] == {"__key__": key} | blank | fields
                assert type(archive[key]["a"]) is type(fields["a"])


@pytest.mark.parametrize(
    "value",
    [
        "\ufeffmarked",
        "\0\0",
        "lone \udc80",
        "007",
        "",
        1.0,
        -0.0,
        10**30,
        Decimal("1.50"),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    ],
    ids=ascii,
)
def test_values_that_a_careless_encoding_would_change(value, tmp_path):
    pack_samples([Sample("k", None, {"v": value})], tmp_path)
    assert repr(nra_writer.open(tmp_path / "a.nra")[0]["v"]) == repr(value)


def test_arrays_keep_their_type_and_shape(tmp_path):
    grid = np.arange(6, dtype="float16").reshape(2, 3).T
    ragged = [np.array([1, 2], "int8"), np.array([], "int8"), np.array([math.nan, 0.1], "float32")]
    pack_samples([Sample("k", None, {"grid": grid, "ragged": ragged})], tmp_path)
    sample = nra_writer.open(tmp_path / "a.nra")[0]
    for found, original in zip([sample["grid"], *sample["ragged"]], [grid, *ragged], strict=True):
        np.testing.assert_array_equal(found, original, strict=True)
    assert sample["grid"].flags.writeable


def test_an_array_of_objects_is_never_unpickled():
    file = io.BytesIO()
    np.save(file, np.array([{"a": 1}], dtype=object), allow_pickle=True)
    with pytest.raises(ValueError, match="OBJECT"):
        values.decode_array(file.getvalue())


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        (Sample("caf\udce9", None, {"v": 1}), r"key 'caf\udce9' is not valid UTF-8"),
        (Sample("k", None, {"f": Blob("binary", "x" * 5000, b"1")}), "file name has 5,000 bytes"),
        (Sample("", None, {"v": 1}), "key has 0 bytes"),
        (Sample("good", None, {"v": 2}), "an earlier sample has the same key"),
        (Sample("k", None, {"f": Blob("binary", "good.json", b"1")}), "same name as an earlier one"),
        (Sample("k", None, {"v": object()}), "a value of type object cannot be stored"),
        (Sample("k", None, {"__key__": "other"}), "__key__ is kept for the key"),
    ],
)
def test_what_the_format_cannot_hold_is_rejected_by_name(sample, reason, tmp_path):
    summary = pack_samples([Sample("good", None, {"v": 1}), sample], tmp_path)
    ((key, _, found),) = nra_writer.open(tmp_path / "a.nra").rejects()
    assert (summary.samples, summary.rejected) == (1, 1)
    assert key == sample.key.encode(errors="backslashreplace").decode()
    assert reason in found


def test_a_file_name_that_is_not_utf8_is_rejected_by_name(tmp_path):
    write_files(tmp_path / "in", {"fine.bin": b"1", "caf\udce9.bin": b"2"})
    assert pack(tmp_path / "in", tmp_path / "a.nra").rejected == 1
    assert r"caf\\xe9" in (tmp_path / ".a.nra.work/remarks.jsonl").read_text()


def test_small_fields_follow_their_photo_and_rows_share_blocks(tmp_path):
    pairs = [
        Sample(f"p{n}", None, {"image": Blob("image", f"p{n}.jpg", photo(n)), "caption": "same"}) for n in range(3)
    ]
    rows = [Sample(f"r{n}", None, {"caption": f"{n % 500:0100}"}) for n in range(1000)]
    summary = pack_samples(pairs + rows, tmp_path)
    entries = list(nra_writer.open(tmp_path / "a.nra").entries())
    for entry in entries[:3]:
        image, caption = (file.extents[0] for file in entry.files)
        assert caption.offset == image.offset + image.stored_size
    assert len({entry.files[0].extents[0].offset for entry in entries[3:]}) == math.ceil(500 * 100 / 16400)
    assert summary.duplicates == 500


def test_a_file_of_values_never_takes_the_name_of_a_source_file(tmp_path):
    pack_samples([Sample("k", None, {"meta": Blob("json", "k.json", b"[1]"), "a": 1, "b": None})], tmp_path)
    archive = nra_writer.open(tmp_path / "a.nra")
    assert archive.file_ids() == ["k.json", "k.fields.json"]
    assert archive[0] == {"__key__": "k", "meta": [1], "a": 1, "b": None}


def test_with_a_key_column_the_stock_client_still_finds_split_and_label(tmp_path, stock):
    write_files(tmp_path / "in", {"train.jsonl": b'{"id": "x1", "text": "hello", "label": "warm"}\n'})
    pack(
        tmp_path / "in",
        tmp_path / "a.nra",
        source_keys={"key": "id", "label": "label"},
        archive={"opaque_names": False},
    )
    theirs = stock.BetaArchive(str(tmp_path / "a.nra"))
    assert theirs.file_ids() == ["train/x1.json"]
    assert b'"label":' in bytes(theirs.read_file("train/x1.json"))
    assert nra_writer.open(tmp_path / "a.nra")["x1"]["text"] == "hello"


def test_a_large_file_is_cut_by_content_so_a_shifted_copy_costs_little(tmp_path, stock):
    body = random.Random(1).randbytes(20_000_000)
    files = {"a.bin": body, "b.bin": b"a new beginning" + body, "small.bin": body[:3_000_000]}
    summary = pack(write_files(tmp_path / "in", files), tmp_path / "a.nra", archive={"opaque_names": False})
    assert summary.archive_bytes < 25_000_000
    chunks = stock_manifest((tmp_path / "a.nra").read_bytes())[2]
    assert 700_000 < sum(chunk[3] for chunk in chunks) / len(chunks) < 1_500_000
    assert {name: nra_writer.open(tmp_path / "a.nra").read_file(name) for name in files} == files
    assert bytes(stock.BetaArchive(str(tmp_path / "a.nra")).read_file("small.bin")) == files["small.bin"]


def test_decoded_images_are_upright(data, tmp_path):
    pack(data / "odd-images/exif-orientation", tmp_path / "a.nra")
    for sample in nra_writer.open(tmp_path / "a.nra", decode=True):
        (original,) = data.glob(f"odd-images/exif-orientation/{sample['__key__']}.*")
        upright = ImageOps.exif_transpose(Image.open(original))
        assert sample["image"].tobytes() == upright.tobytes() == ImageOps.exif_transpose(sample["image"]).tobytes()


def test_decoded_audio_is_float32_with_its_rate(data, tmp_path):
    pack(data / "audio-encodings", tmp_path / "a.nra")
    archive = nra_writer.open(tmp_path / "a.nra", decode=True)
    for entry, sample in zip(archive.entries(), archive, strict=True):
        expected, rate = reference_sound((data / "audio-encodings" / entry.files[0].id(entry.key)).read_bytes())
        sent_to_a_worker = pickle.loads(pickle.dumps(sample["audio"]))
        np.testing.assert_allclose(sent_to_a_worker, expected, atol=1e-6)
        assert (sent_to_a_worker.sampling_rate, sent_to_a_worker.dtype) == (rate, "float32")


def test_an_unchecked_bad_image_fails_by_name_when_decoded(tmp_path):
    pack(write_files(tmp_path / "in", {"bad.jpg": photo(1)}), tmp_path / "a.nra")
    with pytest.raises(nra_writer.ArchiveError, match=r"'bad\.jpg' is not valid image"):
        nra_writer.open(tmp_path / "a.nra", decode=True)[0]
