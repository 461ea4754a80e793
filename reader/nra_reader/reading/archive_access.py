"""From places in an archive to entries, bytes, samples and rows.

A *stored position* is the index's own number for a sample, which counts through every split.
"""

import copy
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from typing import TYPE_CHECKING, Any, Self

from nra_reader.batching import batched_by_size
from nra_reader.errors import ArchiveError, DamagedArchiveError, NraError, UsageError
from nra_reader.field_types import type_named
from nra_reader.field_types.base import DecodeOptions
from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD, ONE_VALUE, VALUES, Entry, Facts, File
from nra_reader.limits import MiB
from nra_reader.reading import columns, recordings
from nra_reader.reading.access import Adjust, SampleAccess
from nra_reader.reading.content import DamagedBlockError, StockContent
from nra_reader.reading.index import Index
from nra_reader.storage import Storage

if TYPE_CHECKING:
    from nra_reader.reading.tensors import Tensors

# A sample whose bytes have arrived and passed their checks: its entry, and the content of each of its files.
Fetched = tuple[Entry, list[bytes]]
# Going through data in order fetches at most about this much at once.
BATCH_BYTES = 16 * MiB
BATCH_SAMPLES = 1024


class ArchiveAccess(SampleAccess):
    """The samples of one archive, narrowed to a split and to some fields if those are given."""

    def __init__(
        self, storage: Storage, index: Index, split: str | None, fields: str | Iterable[str] | None, decode: bool
    ) -> None:
        self.storage = storage
        self.index = index
        self.split = split
        self.decode = decode
        self.decode_options = DecodeOptions()
        contents = index.contents
        if split is not None and split not in contents.splits:
            advice = f"It has: {', '.join(contents.splits)}." if contents.splits else "It has none: leave `split` out."
            raise UsageError(f"{storage.address} has no split {split!r}. {advice}")

        # The archive is a sequence of spans, each of one split. A split may have several spans.
        self._span_starts = list(accumulate((length for _, length in contents.runs), initial=0))
        # The stored positions of the spans that are read, and the first place of each.
        self.spans = [
            range(start, start + length)
            for start, (name, length) in zip(self._span_starts, contents.runs, strict=False)
            if split in (None, name)
        ]
        *self._first_places, self.place_count = accumulate(map(len, self.spans), initial=0)

        declared = index.features
        self.features = {name: {"type": kind} | declared.get(name, {}) for name, (kind, _) in contents.fields.items()}
        # The only fields that are fetched, or None for all.
        self.fields: list[str] | None = None
        if fields is not None:
            self.fields = [name for name in columns.listed(fields) if name != KEY_FIELD]
            for name in self.fields:
                if name not in self.features:
                    raise UsageError(f"{storage.address} has no field {name!r}. It has: {', '.join(self.features)}.")
            self.features = {name: self.features[name] for name in self.fields}
        self._index_of_fields = index if self.fields is None else index.for_fields(self.fields)
        # The fields whose values are more than their JSON, although they have no files of their own.
        types = {name: type_named(feature["type"]) for name, feature in self.features.items()}
        self.loaded_types = {name: kind for name, kind in types.items() if kind.is_loaded}
        self._may_have_maps = sum(kind.is_media for kind in types.values()) > 1
        self.blank_sample: dict[str, Any] = dict.fromkeys([KEY_FIELD, *self.features])
        self.cached_tensors: Tensors | None = None
        # Whether a video is given as a `StoredVideo`, and not fetched with its sample.
        self.leaves_videos = False

    @property
    def name(self) -> str:
        """The address, followed in brackets by the split and by whether this is a view."""
        notes = []
        if self.split:
            notes.append(self.split)
        if self.selection is not None:
            notes.append("a view")
        return f"{self.storage.address} ({', '.join(notes)})" if notes else self.storage.address

    def storages(self) -> list[Storage]:
        return [self.storage]

    def versions(self) -> list[str]:
        return [self.index.identity]

    def has_stock_blocks(self) -> bool:
        return isinstance(self.index.content, StockContent)

    def whole_identity(self) -> dict[str, Any]:
        return {"archive": self.index.identity, "split": self.split}

    def find(self, sample_keys: Sequence[str]) -> list[list[int]]:
        """Return, for each key, a list with its place, or an empty list if this split lacks it."""
        return [self._places_of(stored_position) for stored_position in self.index.find_keys(sample_keys)]

    def sizes(self, places: Sequence[int]) -> list[int]:
        return [_size(entry, self.leaves_videos) for entry in self._entries_at(places)]

    def fetch(self, places: Sequence[int]) -> list[Any]:
        """Return a `Fetched` for each place."""
        return self.fetch_entries(self._entries_at(places))

    def fetch_in_order(self) -> Iterator[list[Any]]:
        """Return what `fetch` gives for every position, in batches of a bounded size."""
        return map(self.fetch_entries, in_batches(self.entries()))

    def parse(self, fetched: Any, adjust: Adjust | None) -> dict[str, Any]:
        """Turn a fetched entry into a sample with only the chosen fields, and apply `adjust` to it."""
        sample = self.sample_of(*fetched)
        if self.fields is not None:
            sample = {name: sample[name] for name in self.blank_sample}
        if adjust:
            adjust(sample)
        return sample

    def rows(self, places: Sequence[int], names: Sequence[str], media: bool) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self.sized_rows(places, names, media))

    def view_of(self, places: Any) -> Self:
        """Return a copy that lists only these places. It lists its tensors anew, since it may have fewer files."""
        view = super().view_of(places)
        view.cached_tensors = None
        return view

    def entries(self) -> Iterator[Entry]:
        """Return the entry at every position, in order, with only the files that the chosen fields need."""
        if self.selection is not None:
            return chain.from_iterable(map(self._entries_at, self.place_batches()))
        entries = chain.from_iterable(self._index_of_fields.scan(span.start, span.stop) for span in self.spans)
        if self.fields is None:
            return entries
        return (self._narrowed(entry, self.features) for entry in entries)

    def fetch_entries(self, entries: Sequence[Entry]) -> list[Fetched]:
        """Read the files of these entries side by side. A damaged block raises with the key of a sample in it."""
        leaves_videos = self.leaves_videos
        wanted = [
            (entry, [recordings.extents_to_fetch(file, leaves_videos) for file in entry.files]) for entry in entries
        ]
        try:
            chunks = iter(self.index.content.read([extent for _, files in wanted for file in files for extent in file]))
        except DamagedBlockError as error:
            key = next(entry.key for entry, files in wanted if any(error.extent in extents for extents in files))
            raise DamagedArchiveError(f"Sample {key!r} cannot be read. {error}") from None
        return [(entry, [b"".join(islice(chunks, len(extents))) for extents in files]) for entry, files in wanted]

    def cut_out(self, fetched: Fetched) -> Fetched:
        """Return a fetched sample with each segment as a file of its own, WAV or MP4, as exports write it."""
        entry, contents = fetched
        if not any(file.segment for file in entry.files):
            return fetched
        undecoded = copy.copy(self)
        undecoded.decode = undecoded.leaves_videos = False
        files = list(entry.files)
        contents = list(contents)
        for number, file in enumerate(entry.files):
            if file.segment:
                sample = undecoded.sample_of(Entry(entry.key, None, [file]), [contents[number]])
                files[number] = recordings.as_cut_out(file)
                contents[number] = sample[file.field]
        return Entry(entry.key, entry.label, files), contents

    def with_stored_videos(self) -> Self:
        other = copy.copy(self)
        other.leaves_videos = True
        return other

    def sized_rows(
        self, places: Sequence[int], names: Sequence[str], media: bool
    ) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield for each place a row with the named columns, and the bytes that were fetched for it.

        A name is a field, an origin column, or a recorded fact such as `image.width`. Only fields cost a fetch.
        """
        fields = {name for name in names if name in self.features}
        facts = {name: name.rpartition(".") for name in names if name not in fields and name not in self.origin_columns}
        wants_split = columns.SPLIT in names and columns.SPLIT not in fields
        stored_positions = self.stored_positions(places)
        index = self.index.for_fields([*fields, *(field for field, _, _ in facts.values())])
        entries = index.entries(stored_positions)
        # A file's size is in its entry. Any other fact is in a table of its own.
        all_facts: Iterable[list[Facts]] = repeat([])
        if any(fact != columns.BYTES for _, _, fact in facts.values()):
            all_facts = index.facts_at(stored_positions)
        batches = in_batches(self._narrowed(entry, fields, media) for entry in entries)
        fetched = chain.from_iterable(map(self.fetch_entries, batches))
        for stored_position, entry, file_facts, (narrowed_entry, contents) in zip(
            stored_positions, entries, all_facts, fetched, strict=False
        ):
            row = self.sample_of(narrowed_entry, contents)
            if wants_split:
                span_number = bisect_right(self._span_starts, stored_position) - 1
                row[columns.SPLIT], _ = self.index.contents.runs[span_number]
            for name, (field, _, fact) in facts.items():
                row[name] = _fact(entry, file_facts, field, fact)
            yield row, _size(narrowed_entry)

    def tensors(self) -> "Tensors":
        """Return the tensors of the safetensors files, by name. The files are listed on the first call."""
        if self.cached_tensors is None:
            from nra_reader.reading.tensors import Tensors

            # The fields' kinds spare most archives a scan of the whole index.
            may_have_weights = any(kind in ("weights", "mixed") for kind, _ in self.index.contents.fields.values())
            entries = self.entries() if may_have_weights else ()
            files = ((file.id(entry.key), file) for entry in entries for file in entry.files)
            self.cached_tensors = Tensors(self.index.content, files)
        return self.cached_tensors

    def entry_at(self, place: int) -> Entry:
        """Return the entry at one place, with only the files that the chosen fields need."""
        return self._entries_at([place])[0]

    def includes_stored(self, stored_position: int) -> bool:
        """Return whether the sample at a stored position is in this split and this view."""
        return any(map(self.includes, self._places_of(stored_position)))

    def stored_positions(self, places: Sequence[int]) -> list[int]:
        """Return the index's own position for each place. The index counts through every split."""
        if self.split is None:
            return list(places)
        if len(self.spans) == 1:
            return list(map(self.spans[0].start.__add__, places))
        span_numbers = (bisect_right(self._first_places, place) - 1 for place in places)
        return [
            self.spans[number].start + place - self._first_places[number]
            for number, place in zip(span_numbers, places, strict=True)
        ]

    def _places_of(self, stored_position: int | None) -> list[int]:
        """Return a list with the place of a stored position. It is empty for None, or for another split's sample."""
        if stored_position is None:
            return []
        return [
            first_place + stored_position - span.start
            for span, first_place in zip(self.spans, self._first_places, strict=True)
            if stored_position in span
        ]

    def _entries_at(self, places: Sequence[int]) -> list[Entry]:
        """Return the entry at each place, with only the files that the chosen fields need."""
        entries = self._index_of_fields.entries(self.stored_positions(places))
        if self.fields is None:
            return entries
        return [self._narrowed(entry, self.features) for entry in entries]

    def _narrowed(self, entry: Entry, fields: Collection[str], media: bool = True) -> Entry:
        """Return a copy of the entry with only the files that these fields need.

        Without `media`, files of media are left out too, except for an array of labels.
        """
        # A field that is neither a file nor the label lies in the sample's one file of values.
        outside_values = {file.field for file in entry.files if file.field != VALUES}
        if entry.label is not None and self.index.label_field is not None:
            outside_values.add(self.index.label_field)
        needs_values = not outside_values.issuperset(fields)
        files = []
        for file in entry.files:
            is_needed = needs_values if file.field == VALUES else file.field in fields
            if not is_needed:
                continue
            if media or not columns.is_media(file.kind) or columns.holds_labels(self.features[file.field]):
                files.append(file)
        return Entry(entry.key, entry.label, files)

    def sample_of(self, entry: Entry, contents: list[bytes]) -> dict[str, Any]:
        """Build a sample from an entry and the content of each of its files. A field that it lacks is None."""
        sample = self.blank_sample.copy()
        if entry.label is not None and self.index.label_field is not None:
            sample[self.index.label_field] = entry.label
        for file, content in zip(entry.files, contents, strict=True):
            try:
                if file.field == VALUES or file.kind == ONE_VALUE:
                    sample.update(values.decode_values(content))
                    if self.loaded_types:
                        self.load_values(sample)
                else:
                    sample[file.field] = self._value(entry.key, file, content)
            except (ImportError, MemoryError, NraError):
                raise
            except Exception as error:
                raise self.not_valid(file.id(entry.key), file.kind, error) from error
        if self.decode and self._may_have_maps and len(entry.files) > 1:
            from nra_reader.field_types.pictures import turn_maps_with_picture

            files = zip(entry.files, contents, strict=True)
            turn_maps_with_picture(sample, {file.field: content for file, content in files if file.kind == "image"})
        sample[KEY_FIELD] = entry.key
        return sample

    def not_valid(self, file_id: str, kind: str, error: Exception) -> ArchiveError:
        """Return the error for bytes that passed their checksum and do not parse, so the fault was in the source."""
        return ArchiveError(
            f"{self.storage.address}: {file_id!r} is not valid {kind}: {error}. read_file gives its bytes, and a "
            "build with `--check decode` sets such samples aside."
        )

    def load_values(self, sample: dict[str, Any]) -> None:
        """Give each typed value of the sample's file of values its type's form, in place."""
        for name, kind in self.loaded_types.items():
            if sample[name] is not None:
                value = kind.load(sample[name])
                sample[name] = kind.decode(value, self.decode_options) if self.decode else value

    def _value(self, sample_key: str, file: File, content: bytes) -> Any:
        """Return a file's value. Text, JSON and arrays are always parsed, and media and `.gz` only with `decode`."""
        if self.leaves_videos and recordings.is_video(file):
            return recordings.StoredVideo(self.index.content, sample_key, file)
        if file.segment:
            options = self.decode_options if self.decode else None
            return recordings.value_of_segment(self.index.content, sample_key, file, content, options)
        kind = type_named(file.kind)
        value = kind.parse(content)
        if not self.decode:
            return value
        if file.kind == "binary" and file.id(sample_key).lower().endswith(".gz"):
            from nra_reader.field_types.gzipped import decode_gzipped

            return decode_gzipped(file.id(sample_key), content, self.decode_options)
        return kind.decode(value, self.decode_options)


def in_batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """Cut a stream of entries into batches that are small enough to fetch at once."""
    return batched_by_size(entries, _size, BATCH_BYTES, BATCH_SAMPLES)


def _size(entry: Entry, leaves_videos: bool = False) -> int:
    return sum(recordings.size_in_memory(file, leaves_videos) for file in entry.files)


def _fact(entry: Entry, file_facts: list[Facts], field: str, fact: str) -> Any:
    """Return one recorded fact, such as `width`, of the entry's file for `field`. Return None if there is none.

    `file_facts` runs parallel to the entry's files, and may be shorter.
    """
    for file, facts in zip(entry.files, chain(file_facts, repeat(None)), strict=False):
        if file.field == field and file.kind != ONE_VALUE:
            if fact == columns.BYTES:
                return recordings.size_in_memory(file, leaves_videos=False) if file.kind == "audio" else file.size
            return facts.get(fact) if facts else None
    return None
