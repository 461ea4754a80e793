"""The frozen archive of segments holds a recording of ramps, as WAV and as FLAC, so its sound needs no source."""

import numpy as np

import nra_writer
from tests.promises.frozen import FIXTURES

RAMPS = (np.arange(24_000) % 2000 - 1000).astype(np.int16)


def test_frozen_segments():
    path = FIXTURES / "format-3/segments.nra"
    key = path.with_name("test.key")
    nra_writer.verify(path, key=key).require()
    data = nra_writer.open(path, key=key, decode=True)
    assert data.column("format") == ["FLAC", "FLAC", "WAV", "WAV"]
    for sample in data:
        expected = RAMPS[round(8000 * sample["start"]) : round(8000 * sample["end"])]
        np.testing.assert_array_equal(sample["audio"] * 32768, expected)
