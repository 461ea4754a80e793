"""An archive as a dataset: `open`, and the methods that a user calls on what it returns."""

import copy
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, SupportsIndex

from nra_reader.errors import ArchiveError, UsageError
from nra_reader.extras import require
from nra_reader.field_types.base import DecodeOptions
from nra_reader.files import user_path
from nra_reader.format.described import Described, Info
from nra_reader.format.head import identity_of
from nra_reader.format.keys import KeyLike
from nra_reader.format.records import Entry
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.reading import columns
from nra_reader.reading.archive_access import BATCH_BYTES, ArchiveAccess, Fetched, in_batches
from nra_reader.reading.grouped_access import GroupedAccess
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.index import Index
from nra_reader.reading.opening import open_index
from nra_reader.reading.samples import Samples, Transform
from nra_reader.storage import Storage, open_storage

if TYPE_CHECKING:
    from nra_reader.reading.parquet import ParquetSummary
    from nra_reader.reading.selection import Selection
    from nra_reader.reading.tensors import Tensors

__all__ = ["Archive", "Fetched", "in_batches", "open", "stored_entries"]
_LOWEST_RATE = 1000
_HIGHEST_RATE = 384_000


def open(
    address: str | os.PathLike[str],
    *,
    split: str | None = None,
    fields: str | Iterable[str] | None = None,
    key: KeyLike | None = None,
    decode: bool = False,
    sampling_rate: int | None = None,
    transform: Transform | None = None,
    allow_unauthenticated: bool = False,
    require_encrypted: bool = False,
    token: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
) -> "Archive":
    """Open a path, an http(s):// URL or hf://datasets/ORG/REPO[@REVISION]/PATH.

    `fields` are the only ones that are fetched.
    `key` is 64 hex digits, a key's name or a key file; by default the environment and the key folder are searched.
    `decode` gives PIL images and audio arrays, and `transform` is then applied to each sample.
    `sampling_rate` resamples each clip to that rate as it is decoded.
    `cache_dir` keeps what is fetched from a server on disk, as it is stored.
    """
    options = _decode_options(decode, sampling_rate)
    storage = open_storage(address, token=token, cache_dir=cache_dir, cache_size=cache_size, pin_by=identity_of)
    try:
        return Archive(
            storage, split, key, decode, transform, allow_unauthenticated, require_encrypted, fields, options
        )
    except BaseException:
        storage.close()
        raise


def _decode_options(decode: bool, sampling_rate: int | None) -> DecodeOptions:
    """Return the options for decoding that `open` was given. Raise a UsageError if they cannot be followed."""
    if sampling_rate is None:
        return DecodeOptions()
    if not decode:
        raise UsageError("sampling_rate resamples clips as they are decoded. Pass decode=True too.")
    if not (hasattr(sampling_rate, "__index__") and _LOWEST_RATE <= sampling_rate <= _HIGHEST_RATE):
        raise UsageError(
            f"sampling_rate must be a whole number from {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}, not {sampling_rate!r}."
        )
    require("soxr", "Resampling audio")
    return DecodeOptions(sampling_rate=int(sampling_rate))


class Archive(Samples):
    """An archive, one of its splits, or a view of either. Made by `nra_reader.open`."""

    access: ArchiveAccess

    def __init__(
        self,
        storage: Storage,
        split: str | None,
        key: KeyLike | None,
        decode: bool,
        transform: Transform | None,
        allow_unauthenticated: bool,
        require_encrypted: bool,
        fields: str | Iterable[str] | None = None,
        decode_options: DecodeOptions | None = None,
    ) -> None:
        self.address = storage.address
        self.split = split
        self.transform = transform
        self._encryption_key = key
        self._allow_unauthenticated = allow_unauthenticated
        self._require_encrypted = require_encrypted
        self.index: Index = open_index(storage, key, allow_unauthenticated, require_encrypted)
        self.splits = self.index.contents.splits
        access_class = GroupedAccess if isinstance(self.index, GroupedIndex) else ArchiveAccess
        self.access = access_class(storage, self.index, split, fields, decode)
        self.access.decode_options = decode_options or DecodeOptions()
        self.features = self.access.features

    def __iter__(self) -> Iterator[Any]:
        for batch in self.access.fetch_in_order():
            yield from self.present(batch)

    @property
    def decode(self) -> bool:
        """Whether images and audio are decoded, as given to `open`."""
        return self.access.decode

    @decode.setter
    def decode(self, decode: bool) -> None:
        self.access.decode = decode

    def entries(self) -> Iterator[Entry]:
        """Return each sample's key, label and files, in order, from the index alone."""
        return self.access.entries()

    def fetch_entries(self, entries: Sequence[Entry]) -> list[Fetched]:
        """Read the files of these entries side by side, and return each entry with its files' content.

        A segment is cut out, and its entry then names a WAV or an MP4 file.
        """
        return list(map(self.access.cut_out, self.access.fetch_entries(entries)))

    def file_ids(self) -> list[str]:
        """Return the name of every stored file. These are the real names, even with `opaque_names`."""
        return [file.id(entry.key) for entry in stored_entries(self) for file in entry.files]

    def read_file(self, file_id: str) -> bytes:
        """Return the bytes of one file. Raise KeyError if no sample of this split or view has it.

        The file of a segment is its whole recording.
        """
        match = self.index.find_file(file_id)
        if match is None or not self._includes_file_of(match[0]):
            raise KeyError(f"{self.access.name} has no file {file_id!r}")
        _, file = match
        if file.size > BATCH_BYTES:
            return b"".join(self.index.content.stream(file.extents))
        return b"".join(self.index.content.read(file.extents))

    def open_file(
        self, which: SupportsIndex | str, field: str | None = None, *, whole: bool = False
    ) -> io.BufferedIOBase:
        """Open a field of the sample at a key or position as a binary file. Only what is read is fetched.

        `field` may be left out if the sample has just one file of media, or just one file.
        A segment is cut out as a file of its own, unless `whole` asks for its whole recording.
        """
        from nra_reader.reading.field_files import open_field

        (place,) = self.access.places([which])
        return open_field(self.access, place, field, whole)

    @property
    def tensors(self) -> "Tensors":
        """The tensors of its safetensors files, by name. Reading one reads only its own blocks."""
        return self.access.tensors()

    @property
    def info(self) -> Info:
        """The counts, sizes and settings of the whole archive, whichever split or view this is."""
        return self.index.info()

    def describe(self) -> Iterator[Described]:
        """Return each sample's key, split, label and files once, in the order in which they are stored."""
        in_split = (sample for sample in self.index.describe() if self.split in (None, sample.split))
        return (sample for place, sample in enumerate(in_split) if self.access.includes(place))

    def rejects(self) -> Iterator[tuple[str, str, str]]:
        """Return the key, shard and reason of each record that the build set aside."""
        return ((reject.key, reject.shard, reject.reason) for reject in self.index.rejects())

    def to_parquet(
        self, folder: str | os.PathLike[str], *, on_progress: OnProgress = ignore_progress
    ) -> "ParquetSummary":
        """Write a folder that `datasets.load_dataset` opens. It has the stored bytes, in clear, with no transform."""
        columns.require_arrow("Writing Parquet")
        from nra_reader.reading.parquet import write_parquet

        if not len(self):
            raise UsageError(f"{self.access.name} has no samples, so there is nothing to write.")
        undecoded = copy.copy(self.access)
        undecoded.decode = undecoded.leaves_videos = False

        def scan(names: Sequence[str]) -> Iterator[tuple[dict[str, Any], int]]:
            for places in undecoded.place_batches():
                yield from undecoded.sized_rows(places, names, media=True)

        info = self.info
        estimated_bytes = info.file_bytes * len(self) // info.samples
        return write_parquet(scan, self.features, list(self.splits), estimated_bytes, user_path(folder), on_progress)

    def prepare(self) -> None:
        """Resolve every volume's address now, so that worker processes inherit the result."""
        self.access.storage.prepare(list(self.index.content.files.values()))

    def __repr__(self) -> str:
        return f"<Archive {self.access.name}: {len(self):,} samples of {', '.join(self.features)}>"

    def _repr_html_(self) -> str:
        from nra_reader.reading.notebook import summary_html

        undecoded = copy.copy(self.access)
        undecoded.decode = False
        is_whole = self.split is None and self.access.selection is None
        return summary_html(undecoded, self.splits if is_whole else {})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arguments that open the archive again, and not its index or its connections."""
        # An encryption key that was found rather than given is found again, and so stays out of the pickle.
        arguments = (
            self.access.storage,
            self.split,
            self._encryption_key,
            self.decode,
            self.transform,
            self._allow_unauthenticated,
            self._require_encrypted,
            self.access.fields,
            self.access.decode_options,
        )
        return _reopen, (self.index.identity, self.access.selection, self.access.leaves_videos, *arguments)

    def _includes_file_of(self, stored_position: int) -> bool:
        """Return whether this split or view has that sample or, where rows are grouped, any row of its group."""
        if isinstance(self.index, GroupedIndex):
            return any(map(self.access.includes_stored, self.index.group_at(stored_position).positions))
        return self.access.includes_stored(stored_position)


def stored_entries(archive: Archive) -> Iterator[Entry]:
    """Return the archive's entries as the stock client sees them.

    Where rows are grouped, those are the entries of the groups that hold the archive's samples.
    """
    index = archive.index
    access = archive.access
    if not isinstance(index, GroupedIndex):
        return archive.entries()
    if access.selection is None:
        return chain.from_iterable(index.stored_entries(span.start, span.stop) for span in access.spans)
    group_batches = chain.from_iterable(index.windows(span.start, span.stop) for span in access.spans)
    group_spans = (group.positions for group in chain.from_iterable(group_batches))
    spans_in_view = (span for span in group_spans if any(map(access.includes_stored, span)))
    return chain.from_iterable(index.stored_entries(span.start, span.stop) for span in spans_in_view)


def _reopen(identity: str, selection: "Selection | None", leaves_videos: bool, *arguments: Any) -> Archive:
    """Unpickle an archive or a view. Raise if its address holds another archive than the one that was pickled."""
    archive = Archive(*arguments)
    if archive.index.identity != identity:
        raise ArchiveError(f"{archive.address} was replaced after it was opened. Open it again.")
    archive.access.selection = selection
    archive.access.leaves_videos = leaves_videos
    return archive
