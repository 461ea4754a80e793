"""The frozen archives of grouped arrays hold the rows below, which `write` was given with `rows="grouped"`."""

import ml_dtypes
import numpy as np
import pytest

import nra_writer
from tests.promises.frozen import FIXTURES


def row(number):
    return {
        "__key__": f"row-{number}",
        "ids": np.arange(6, dtype="int64") * 1000 + number,
        "ragged": np.arange(-number, number, dtype="int32").reshape(-1, 2),
        "vector": np.full(3, number / 4, ml_dtypes.bfloat16) if number % 3 else None,
        "label": number % 2,
    }


@pytest.mark.parametrize(("name", "count"), [("arrays-plain", 5), ("arrays-encrypted-volumes", 300)])
def test_frozen_arrays(name, count):
    path = FIXTURES / f"format-3/{name}.nra"
    key = None if "plain" in name else path.with_name("test.key")
    nra_writer.verify(path, key=key).require()
    data = nra_writer.open(path, key=key)
    assert (data.info.format_version, len(data)) == (3, count)
    for number, sample in enumerate(data):
        assert sample.keys() == row(number).keys()
        for field, value in row(number).items():
            np.testing.assert_array_equal(sample[field], value, strict=True)
    assert data["row-4"]["ids"][0] == 4
