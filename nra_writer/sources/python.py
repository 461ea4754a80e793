"""Samples that a program holds: a list, anything with a length and indexing, or an iterable."""

import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from msgspec import Struct

from nra_reader.errors import UsageError
from nra_reader.field_types import objects
from nra_reader.files import write_whole
from nra_reader.format.records import KEY_FIELD
from nra_reader.format.values import decode_json_cell
from nra_reader.limits import MiB
from nra_reader.reading.samples import Samples
from nra_reader.units import counted
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, RawSample, Record, Reject, Rows
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.views import Rekeyed
from nra_writer.usercode.code import LoadedCode, NotPicklableError, UserCode, blamed, prepare, raised_by_user
from nra_writer.usercode.snapshots import snapshot
from nra_writer.usercode.values import key_of, opened_image

# These shards are smaller than a folder's, since a stream's shards are in memory while they wait for a worker.
SHARD_BYTES = 8 * MiB
SHARD_SAMPLES = 4096
# How many of a dataset's first samples are measured to size its shards.
_PROBED = 4
# A dataset is cut into at least this many shards, as long as each keeps this many samples.
_LEAST_SHARDS = 32
_LEAST_SAMPLES = 16
_END = object()


class _Snapshot(NamedTuple):
    """The pickle of one sample or of an ArrayBatch, its size with the files that it names, and its samples."""

    content: bytes
    size: int
    samples: int = 1
    is_batch: bool = False


class _CarriedSamples(Struct):
    """The spec of a shard that carries its samples as pickles. `first` is the position of the first."""

    first: int
    snapshots: Iterable[bytes]
    has_only_batches: bool


class _IndexedSamples(Struct):
    """The spec of a shard whose samples a worker takes from its own copy of the dataset, pickled at `path`."""

    path: str
    # The id of the UserCode in that file.
    code_id: bytes
    needs_new_workers: bool
    positions: range
    # Columns of encoded images that a transform is to get decoded.
    images: list[str]


class _ListSlice:
    """A slice of a list of samples, which becomes a list of their pickles when it is itself pickled.

    The list can be large, so only the slice that a worker needs is copied, and only when it is sent.
    """

    def __init__(self, samples: Sequence[Any], positions: range, in_batches: bool) -> None:
        self._samples = samples
        self._positions = positions
        self._in_batches = in_batches

    def __iter__(self) -> Iterator[bytes]:
        values = map(self._samples.__getitem__, self._positions)
        return (taken.content for taken in _snapshots(values, None, as_stored=False, in_batches=self._in_batches))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def list_samples(splits: Mapping[str | None, Any], scratch: Path, *, is_transformed: bool, is_grouped: bool) -> Listing:
    """List a program's samples as shards. `splits` has each split's list, dataset or iterable.

    A dataset is pickled into `scratch` for the workers. If any split can be read only once, just the first two shards
    are made, and `Listing.stream` gives the rest. `is_transformed` says that a transform of the user's will get each
    sample, and `is_grouped` that the samples are stored in groups.
    """
    in_batches = is_grouped and not is_transformed
    listing = Listing([], "the samples", label_in_ids=False, split_in_ids=False)
    shards_of_splits: list[Iterable[Shard]] = []
    for split, samples in splits.items():
        samples, images = _undecoded(as_rows(samples), listing, is_transformed)
        shards: Iterable[Shard] | None = None
        if type(samples) in (list, tuple):
            shards = list(_shards_of_list(samples, split, in_batches))
        elif _is_indexable(samples):
            shards = _shards_of_indexable(samples, split, scratch / f"{len(shards_of_splits)}.pickle", images, listing)
        if shards is None:
            shards = _shards_of_stream(samples, split, is_transformed, in_batches, images)
        shards_of_splits.append(shards)
    if all(isinstance(split_shards, list) for split_shards in shards_of_splits):
        listing.shards = list(chain.from_iterable(shards_of_splits))
        listing.read_as = [f"Read from Python by position, in {counted(len(listing.shards), 'shard')}"]
    else:
        stream = chain.from_iterable(shards_of_splits)
        listing.shards = list(islice(stream, 2))
        listing.stream = stream if len(listing.shards) > 1 else None
        listing.read_as = ["Read from Python in one pass"]
    if not listing.shards:
        raise UsageError("There are no samples to write. A generator that was read before is empty: make it again.")
    return listing


def read(
    shard: Shard, settings: SourceSettings, local: Mapping[str, Path], in_batches: bool = False
) -> Iterator[Record | Rows]:
    """Yield a shard's samples as raw values: unpickled from the shard, or taken from the dataset by position.

    With `in_batches`, which is for a shard that `has_only_batches`, they come as `Rows`.
    """
    spec = shard.spec
    split = shard.split
    if isinstance(spec, _CarriedSamples):
        yield from _carried(spec, split, in_batches)
        return
    with _loaded_dataset(spec.path, spec.code_id).running(shard.name) as samples:
        for position in spec.positions:
            key = _key(split, position)
            with blamed(f"The dataset, at the sample {key!r},"):
                value = samples[position]
            try:
                yield RawSample(key, split, _decoded(value, spec.images))
            except (OSError, ValueError) as error:
                yield Reject(key, f"its image cannot be decoded: {type(error).__name__}")


def _carried(spec: _CarriedSamples, split: str | None, in_batches: bool) -> Iterator[RawSample | Rows]:
    """Unpickle the samples that a shard carries."""
    from nra_writer.usercode.array_batches import ArrayBatch

    first = spec.first
    for value in map(pickle.loads, spec.snapshots):
        if not isinstance(value, ArrayBatch):
            yield RawSample(_key(split, first), split, value)
            first += 1
            continue
        keys = [_key(split, position) for position in range(first, first + value.length)]
        first += value.length
        if in_batches:
            columns = value.columns()
            if KEY_FIELD in columns:
                own_keys = zip(columns.pop(KEY_FIELD), keys, strict=True)
                keys = [key_of({KEY_FIELD: key}, default) for key, default in own_keys]
            yield Rows(split, "", 0, columns, keys=keys)
        else:
            yield from map(RawSample, keys, repeat(split), value.rows())


def has_only_batches(shard: Shard) -> bool:
    """Tell whether a shard carries nothing but batches of rows with arrays."""
    return isinstance(shard.spec, _CarriedSamples) and shard.spec.has_only_batches


def runs_code(listing: Listing) -> bool:
    """Tell whether the workers call a dataset of the user's, as opposed to being sent its samples."""
    return any(isinstance(shard.spec, _IndexedSamples) for shard in listing.shards)


def needs_new_workers(listing: Listing) -> bool:
    """Tell whether a dataset in the listing must be loaded in newly started worker processes."""
    return any(isinstance(shard.spec, _IndexedSamples) and shard.spec.needs_new_workers for shard in listing.shards)


def first_value(listing: Listing) -> Any:
    """Return the value of the listing's first sample, read in this process, or None if that sample is rejected."""
    record = next(read(listing.shards[0], SourceSettings(), {}))
    _loaded_dataset.cache_clear()
    return record.value if isinstance(record, RawSample) else None


def _key(split: str | None, position: int) -> str:
    return f"{split}/{position:09d}" if split else f"{position:09d}"


def _shard(split: str | None, first: int, size: int, version: str, spec: _CarriedSamples | _IndexedSamples) -> Shard:
    return Shard(f"the samples from {_key(split, first)}", "python", split, size, version, spec)


def _snapshots(values: Iterator[Any], split: str | None, *, as_stored: bool, in_batches: bool) -> Iterator[_Snapshot]:
    """Pickle each sample as it is given. With `in_batches`, consecutive rows of arrays share one pickle."""
    from nra_writer.usercode.array_batches import ArrayBatch, gathered

    position = 0
    for value in gathered(values) if in_batches else values:
        if isinstance(value, ArrayBatch):
            content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            taken = _Snapshot(content, len(content), value.length, is_batch=True)
        else:
            taken = _Snapshot(*snapshot(value, _key(split, position), as_stored=as_stored))
        position += taken.samples
        yield taken


def _cut_into_shards(snapshots: Iterable[_Snapshot]) -> Iterator[tuple[range, int, list[bytes], bool]]:
    """Yield each shard's positions, its size, its pickles, and whether those are all batches."""
    first = end = size = 0
    contents = []
    has_only_batches = True
    for taken in snapshots:
        contents.append(taken.content)
        size += taken.size
        end += taken.samples
        has_only_batches &= taken.is_batch
        if size >= SHARD_BYTES or end - first >= SHARD_SAMPLES:
            yield range(first, end), size, contents, has_only_batches
            first, size, contents, has_only_batches = end, 0, [], True
    if contents:
        yield range(first, end), size, contents, has_only_batches


def _shards_of_list(samples: Sequence[Any], split: str | None, in_batches: bool) -> Iterator[Shard]:
    """Yield the shards of a list or a tuple.

    A shard's version is the hash of its samples, so a killed write resumes.
    """
    snapshots = _snapshots(iter(samples), split, as_stored=False, in_batches=in_batches)
    for positions, size, contents, has_only_batches in _cut_into_shards(snapshots):
        version = blake3(b"".join(contents)).hexdigest(16)
        spec = _CarriedSamples(positions.start, _ListSlice(samples, positions, in_batches), has_only_batches)
        yield _shard(split, positions.start, size, version, spec)


def _shards_of_stream(
    samples: Any, split: str | None, is_transformed: bool, in_batches: bool, images: list[str]
) -> Iterator[Shard]:
    """Yield shards that carry their samples, reading the iterable only as shards are asked for.

    Nothing shows that a second pass would give the same samples, so each shard gets a random version.
    """

    def each_value() -> Iterator[Any]:
        """Yield each sample. An error of the iterable is reported with the sample's key."""
        with blamed("The iterable, at its start,"):
            values = map(samples.__getitem__, range(len(samples))) if _is_indexable(samples) else iter(samples)
        for position in count():
            try:
                value = next(values, _END)
                if value is _END:
                    return
                if images:
                    value = _decoded(value, images)
            except (Exception, SystemExit) as error:
                raise raised_by_user(f"The iterable, at the sample {_key(split, position)!r},", error) from error
            yield value

    snapshots = _snapshots(each_value(), split, as_stored=not is_transformed, in_batches=in_batches)
    for positions, size, contents, has_only_batches in _cut_into_shards(snapshots):
        spec = _CarriedSamples(positions.start, contents, has_only_batches)
        yield _shard(split, positions.start, size, os.urandom(16).hex(), spec)


def _shards_of_indexable(
    samples: Any, split: str | None, path: Path, images: list[str], listing: Listing
) -> list[Shard] | None:
    """Pickle a dataset to `path`, and return shards that are ranges of its positions, sized by its first samples.

    Return None, with a notice in the listing, if the dataset cannot be pickled for the workers.
    """
    try:
        code = prepare(samples, "the dataset")
    except NotPicklableError:
        topic = "a dataset that cannot be pickled, so this process read all of it, and a killed write starts afresh"
        listing.remarks.append(Notice(split or "", topic))
        return None
    write_whole(path, pickle.dumps(code))
    if not code.is_versioned:
        listing.remarks.append(
            Notice(split or "", "a dataset that cannot be versioned, so a killed write starts afresh")
        )
    with blamed("The dataset, at its first samples,"):
        length = len(samples)
    sizes = []
    for position in range(min(length, _PROBED)):
        with blamed(f"The dataset, at the sample {_key(split, position)!r},"):
            value = samples[position]
        with suppress(UsageError):
            sizes.append(snapshot(value, "", as_stored=False)[1])
    mean_bytes = sum(sizes) // len(sizes) if sizes else 1
    # The size is rounded to a power of two, so that samples whose sizes vary a little are cut alike.
    samples_a_shard = min(SHARD_BYTES >> mean_bytes.bit_length() or 1, SHARD_SAMPLES)
    # Making a sample may be slow however small it is, so there are enough shards for many workers.
    samples_a_shard = min(samples_a_shard, max(length // _LEAST_SHARDS, _LEAST_SAMPLES))
    shards = []
    for first in range(0, length, samples_a_shard):
        span = range(first, min(first + samples_a_shard, length))
        spec = _IndexedSamples(str(path), code.id, code.needs_new_workers, span, images)
        shards.append(_shard(split, first, mean_bytes * len(span), f"{code.version} {span}", spec))
    return shards


@lru_cache(1)
def _loaded_dataset(path: str, code_id: bytes) -> LoadedCode:
    """Load the dataset that is pickled at `path`, once in each worker. `code_id` is only part of the cache key."""
    with open(path, "rb") as file:
        code: UserCode = pickle.load(file)
    return code.load()


def _is_indexable(samples: Any) -> bool:
    """Tell whether samples can be read by position. An IterableDataset cannot, though it may have both methods."""
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(samples).__mro__)
    return hasattr(samples, "__len__") and hasattr(samples, "__getitem__") and not is_stream


def as_rows(samples: Any) -> Any:
    """Return an Arrow table or a DataFrame as rows, and other samples as they are. Raise if they cannot be samples.

    Tables have a length and indexing too, but index their columns.
    """
    if hasattr(samples, "to_batches"):
        return (row for batch in samples.to_batches(SHARD_SAMPLES) for row in _rows_of_arrow(batch))
    if hasattr(samples, "iloc") and hasattr(samples, "columns"):
        # pandas marks a missing value with NaN, NaT or NA, by the column's type.
        return samples.astype(object).where(samples.notna(), None).to_dict("records")
    if isinstance(samples, str | bytes | os.PathLike) or not (isinstance(samples, Iterable) or _is_indexable(samples)):
        raise UsageError(
            f"The samples are a {type(samples).__name__}. Give an iterable of dicts, calling a generator function "
            "first, or something with a length and indexing. Files and folders go to `pack`."
        )
    return samples


def _rows_of_arrow(batch: Any) -> list[dict[str, Any]]:
    """Return an Arrow batch's rows, with each column of the JSON type as values."""
    rows: list[dict[str, Any]] = batch.to_pylist()
    for column in batch.schema:
        if getattr(column.type, "extension_name", None) == "arrow.json":
            for row in rows:
                row[column.name] = decode_json_cell(row[column.name])
    return rows


def _undecoded(samples: Any, listing: Listing, is_transformed: bool) -> tuple[Any, list[str]]:
    """Stop a `datasets` dataset from decoding its media, so that it keeps its bytes, and note its class names.

    The class names of any samples that have `features` go into the listing. Return the samples, and the image columns
    that must be decoded after all, because a transform will get them.
    """
    images: list[str] = []
    features = getattr(samples, "features", None)
    if not isinstance(features, Mapping):
        return samples, images
    # If the program has not imported `datasets`, the samples cannot come from it.
    datasets = sys.modules.get("datasets")
    is_hub = datasets is not None and isinstance(samples, datasets.Dataset | datasets.IterableDataset)
    for name, feature in list(features.items()):
        # The feature of a list has the feature of its items inside it.
        inner = getattr(feature, "feature", feature)
        class_names = inner.get("names") if isinstance(inner, dict) else getattr(inner, "names", None)
        if class_names:
            # A list of labels has names too, and is no label itself.
            is_label = feature.get("type", "label") == "label" if isinstance(feature, dict) else inner is feature
            description: dict[str, Any] = {"type": "label"} if is_label else {}
            if isinstance(samples, Samples | Rekeyed) and not is_label:
                # The type of what is written may differ, after the view's transform.
                description = {key: value for key, value in feature.items() if key != "type"}
            description["names"] = list(class_names)
            if listing.features.setdefault(name, description)["names"] != description["names"]:
                raise UsageError(f'The splits have different classes in "{name}". Give them all the same list.')
        elif is_hub and name == objects.FIELD and _class_names_of_objects(feature):
            listing.features.setdefault(name, {"type": "objects", "names": _class_names_of_objects(feature)})
        # A dataset's own transform, which makes its format "custom", expects decoded media.
        elif is_hub and getattr(feature, "decode", False) and getattr(samples, "format", {}).get("type") != "custom":
            samples = samples.cast_column(name, type(feature)(decode=False))
            if is_transformed and type(feature).__name__ == "Image":
                images.append(name)
    return samples, images


def _class_names_of_objects(feature: Any) -> list[str]:
    """Return the class names in a `datasets` feature of boxes and labels, or an empty list for another feature."""
    if not objects.are_objects(objects.FIELD, feature):
        return []
    return list(getattr(getattr(feature["labels"], "feature", None), "names", ()))


def _decoded(row: Any, images: list[str]) -> Any:
    """Return the row, with each of the `images` columns decoded in place from its bytes or its path."""
    for name in images:
        cell = row.get(name)
        if cell:
            content = Path(cell["path"]).read_bytes() if cell["bytes"] is None else cell["bytes"]
            row[name] = opened_image(content, upright=True)
    return row
