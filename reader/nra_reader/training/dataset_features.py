"""The `datasets` features of an archive's fields, and each sample in the form that those features take."""

from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from nra_reader.errors import UsageError
from nra_reader.field_types import type_named, type_of
from nra_reader.format.records import KEY_FIELD
from nra_reader.format.values import decode_json_cell, is_array
from nra_reader.media.decode import decode_audio, decode_image
from nra_reader.reading import arrow
from nra_reader.reading.arrow_stream import fixed_type
from nra_reader.reading.samples import Samples

# The types of lists and arrays are found from this many stretches of samples, spread evenly over the data.
_STRETCHES = 16
_STRETCH_SAMPLES = 16


class ArchiveImage(datasets.Image):  # type: ignore[misc]
    """The `Image` feature, decoded as `decode=True` decodes. A decoded image is never encoded again on its way."""

    def encode_example(self, value: Any) -> Any:
        return value if self.decode else super().encode_example(value)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        if isinstance(value, dict):
            return super().decode_example(value, token_per_repo_id)
        return decode_image(value) if isinstance(value, bytes) else value


class ArchiveAudio(datasets.Audio):  # type: ignore[misc]
    """The `Audio` feature, decoded by our own decoders into `array` and `sampling_rate`. It needs no torchcodec."""

    def encode_example(self, value: Any) -> Any:
        return {"bytes": value, "path": None} if isinstance(value, bytes) else value

    def decode_example(self, value: dict[str, Any], token_per_repo_id: Any = None) -> dict[str, Any]:
        if "array" in value:
            return value
        return _as_clip(decode_audio(value["bytes"], self.sampling_rate))


class ArchiveJson(datasets.Json):  # type: ignore[misc]
    """The `Json` feature, with our own parser. The library's rounds floats, and takes the text "12" for a number."""

    def encode_example(self, example_data: Any) -> str:
        return arrow.json_of(example_data)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return decode_json_cell(example_data)


class DatasetForm:
    """The features of some data, and the step that gives its samples their form."""

    def __init__(self, data: Samples, given: "datasets.Features | None") -> None:
        """`given` has the user's own features for some of the fields."""
        given = given or {}
        self._name = data.access.name
        for name in given:
            if name != KEY_FIELD and name not in data.features:
                raise UsageError(f"{self._name} has no field {name!r}. It has: {', '.join(data.features)}.")
        types = {KEY_FIELD: pa.string()}
        files = {}
        # The types that were found from some of the samples only. Every sample is checked against them.
        self._sampled: dict[str, arrow.ColumnType] = {}
        for name, feature in data.features.items():
            file_feature = type_named(feature["type"]).datasets_file_feature
            if file_feature:
                files[name] = _file_feature(file_feature)
            known_type = fixed_type(feature)
            if file_feature or name in given or feature["type"] in ("binary", "weights"):
                known_type = pa.binary()
            types[name] = known_type
            if known_type is None:
                self._sampled[name] = arrow.ColumnType(feature)
        types |= self._find_types(data)
        json_features = {name: ArchiveJson() for name, kind in types.items() if kind == arrow.JSON}
        self._audio_fields = {name for name, feature in files.items() if isinstance(feature, ArchiveAudio)}
        found = datasets.Features.from_arrow_schema(arrow.schema_of(types, data.features, {}))
        self.features = datasets.Features({**found, **json_features, **files, **given})

    def example(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Return a sample as its features take it. Raise if one of them would change a value, as int64 would 0.5."""
        for name, column_type in self._sampled.items():
            if not column_type.holds(sample[name]):
                raise UsageError(
                    f"{self._name}: the {name!r} of {sample[KEY_FIELD]!r} does not fit {column_type.type}, the type "
                    f"of the samples that were looked at. Name a type for all: to_datasets(features={{{name!r}: ...}})."
                )
        return {name: self._value(name, value) for name, value in sample.items()}

    def _value(self, name: str, value: Any) -> Any:
        if value is None:
            return None
        if name in self._audio_fields and not isinstance(value, bytes):
            return _as_clip(value)
        return _with_lists(value)

    def _find_types(self, data: Samples) -> dict[str, pa.DataType]:
        """Return the types of the fields that have no fixed one, from a spread of samples."""
        if not self._sampled:
            return {}
        is_whole = len(data) <= _STRETCHES * _STRETCH_SAMPLES
        if not is_whole:
            starts = [number * (len(data) - _STRETCH_SAMPLES) // (_STRETCHES - 1) for number in range(_STRETCHES)]
            data = data.select([start + offset for start in starts for offset in range(_STRETCH_SAMPLES)])
        for row in data.access.scan(list(self._sampled)):
            for name, column_type in self._sampled.items():
                column_type.add([row[name]])
        types = {name: column_type.type for name, column_type in self._sampled.items()}
        for name, kind in types.items():
            # Other samples may have more members, as a chat with a tool call has. JSON holds whatever they have.
            is_open = _is_open(kind) and not type_of(data.features[name]).has_optional_members
            if is_open and not is_whole:
                types[name] = arrow.JSON
            if types[name] == arrow.JSON:
                del self._sampled[name]
        return types


def _file_feature(name: str) -> Any:
    """Return the feature of this name. Files that `decode=True` leaves as bytes, such as videos, are not decoded."""
    decoding = {"Image": ArchiveImage, "Audio": ArchiveAudio}
    return decoding[name]() if name in decoding else getattr(datasets, name)(decode=False)


def _as_clip(sound: Any) -> dict[str, Any]:
    """Return decoded sound as `datasets` has it, with the channels first."""
    return {"array": np.asarray(sound).T, "sampling_rate": sound.sampling_rate}


def _is_open(kind: pa.DataType) -> bool:
    """Return whether a type has members, or is that of values which were all missing or empty."""
    while pa.types.is_list(kind):
        kind = kind.value_type
    return bool(pa.types.is_struct(kind) or pa.types.is_null(kind))


def _with_lists(value: Any) -> Any:
    """Return a value with its arrays as lists, as `datasets` gives them."""
    if isinstance(value, dict):
        return {name: _with_lists(member) for name, member in value.items()}
    return value.tolist() if is_array(value) else value
