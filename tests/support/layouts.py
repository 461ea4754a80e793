"""What a source's samples hold, in a form that a test can write down."""

import numpy as np


def table_of(result):
    """Return each sample's split and fields by its key, with files as their text and labels as their names."""
    names = result.listing.features.get("label", {}).get("names")

    def plain(field, value):
        if field == "label" and names and value is not None:
            return names[value]
        if isinstance(value, np.ndarray):
            return value.tolist()
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    splits = {key: sample.split for key, sample in result.samples.items()}
    return {
        key: (splits[key], {field: plain(field, value) for field, value in values.items()})
        for key, values in result.values.items()
    }
