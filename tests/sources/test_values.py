"""Values that a narrower type on the way would change."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import tifffile
from PIL import Image, PngImagePlugin

import nra_writer
from nra_writer import NraError
from tests.support.sources import build, encoded, picture, read, write


def decoded(tmp_path, files, normalize=None):
    _, summary = build(tmp_path / "a.nra", write(tmp_path / "in", files), {"normalize": normalize or {}})
    assert summary.rejected == 0
    return nra_writer.open(tmp_path / "a.nra", decode=True)[0]


@pytest.mark.parametrize(
    ("dtype", "ids", "palette"), [("uint8", [0, 200], 0), ("uint8", [3, 9], 1), ("uint16", [1, 4000], 0)]
)
def test_a_mask_keeps_its_ids_when_it_is_resized(tmp_path, dtype, ids, palette):
    mask = Image.fromarray(np.random.default_rng(0).choice(ids, (30, 30)).astype(dtype))
    if palette:
        mask.putpalette(range(255, 0, -1))
    files = {"images/1.jpg": picture(size=(30, 30)), "masks/1.png": encoded(mask)}
    sample = decoded(tmp_path, files, {"images": {"max_side": 20, "format": "jpeg", "modes": ["RGB"]}})
    assert (sample["mask"].size, sample["mask"].mode, np.unique(sample["mask"]).tolist()) == ((20, 20), mask.mode, ids)


@pytest.mark.parametrize(
    ("dtype", "bands"), [("uint16", 3), ("uint8", 6), ("float32", 3), ("float64", 1), ("int16", 13)]
)
def test_a_deep_tiff_decodes_in_full(tmp_path, dtype, bands):
    pixels = (np.arange(20 * bands).reshape(4, 5, bands) * 100.1).astype(dtype).squeeze()
    layout = {"photometric": "rgb" if bands == 3 else "minisblack", "planarconfig": "contig" if bands > 1 else None}
    tifffile.imwrite(file := io.BytesIO(), pixels, **layout)
    assert np.array_equal(np.squeeze(decoded(tmp_path, {"1.tif": file.getvalue()})["image"]), pixels)


def test_a_png_with_much_text(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 3_000_000, zip=True)
    assert decoded(tmp_path, {"1.png": picture(0, "PNG", pnginfo=text)})["image"].size == (24, 16)


def test_a_flac_with_no_length(tmp_path):
    soundfile.write(file := io.BytesIO(), wave := np.arange(9000, dtype=np.int16), 8000, format="FLAC")
    content = bytearray(file.getvalue())
    content[22:26] = bytes(4)
    assert np.array_equal(decoded(tmp_path, {"1.flac": bytes(content)})["audio"] * 32768, wave)


def test_times_and_doubles_keep_their_values_when_nested(tmp_path):
    times = pa.array([[1_700_000_000_123_456_789]], pa.list_(pa.timestamp("ns")))
    pq.write_table(pa.table({"at": times, "x": [{"y": 0.1 + 1e-15}]}), tmp_path / "a.parquet")
    (row,) = read(tmp_path).rows
    assert (np.datetime64(row["at"][0]).astype("int64"), row["x"]) == (1_700_000_000_123_456_789, {"y": 0.1 + 1e-15})


@pytest.mark.parametrize(
    "drop", [{"archive": {"drop_duplicates": "media"}}, {"archive": {"drop_duplicates": "samples"}}]
)
def test_dropping_duplicates_hides_no_leak(tmp_path, drop):
    write(tmp_path / "in", {"train/1.jpg": picture(1), "test/2.jpg": picture(1)})
    with pytest.raises(NraError, match="leak"):
        build(tmp_path / "a.nra", tmp_path / "in", drop | {"quality": {"leaks": "fail"}})
