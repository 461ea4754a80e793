"""What changed between two archives, from their indexes."""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from blake3 import blake3
from msgspec import Struct, field

from nra_reader.format.described import Described
from nra_reader.format.records import ONE_VALUE, VALUES, Entry, Label
from nra_reader.format.values import as_text_file, decode_values, encode_array, encode_values, is_array
from nra_reader.limits import MiB
from nra_reader.reading.archive import Archive, in_batches
from nra_reader.reading.columns import SPLIT, is_media
from nra_reader.reading.paged_index import PagedIndex

_KEYS_A_READ = 4096
_HASH_BYTES = 12
_FILE_OUTLINE = struct.Struct(f"<I{_HASH_BYTES}s")
# Plain values are read up to this size whatever the limit, since only they tell which of their fields has changed.
_VALUES_ALWAYS_READ = 16 * MiB
_UNREAD_VALUES = "(plain values)"


class LabelChanges(Struct):
    """How the list of label names changed."""

    # Each name with its number.
    added: dict[str, int] = field(default_factory=dict)
    removed: dict[str, int] = field(default_factory=dict)
    # The old number and the new.
    renumbered: dict[str, tuple[int, int]] = field(default_factory=dict)


class Difference(Struct):
    """The keys of the samples that were added, removed and changed, and what else differs between two archives."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    # The changed samples by each field that differs.
    fields: dict[str, list[str]] = field(default_factory=dict)
    # Samples whose sizes, labels and facts are equal, and whose bytes were not compared.
    uncompared: int = 0
    labels: LabelChanges = field(default_factory=LabelChanges)
    # Only those that differ, each as it was and as it is: a split's samples, and a field's description or None.
    splits: dict[str, tuple[int, int]] = field(default_factory=dict)
    features: dict[str, tuple[dict[str, Any] | None, dict[str, Any] | None]] = field(default_factory=dict)
    shared_volumes: int = 0


def difference(old: Archive, new: Archive, read_limit: int) -> Difference:
    """Compare two archives sample by sample, passing over the volumes that they share.

    Files are compared by their digests. Digests made under two encryption keys cannot be compared, so the samples that
    look alike are then read, if that takes at most `read_limit` bytes. Otherwise they count as `uncompared`.
    """
    old_names = _label_names(old)
    new_names = _label_names(new)
    splits = {name: (old.splits.get(name, 0), new.splits.get(name, 0)) for name in old.splits | new.splits}
    features = {name: (_feature(old, name), _feature(new, name)) for name in old.features | new.features}
    shared_volumes = _volume_digests(old) & _volume_digests(new)
    result = Difference(
        labels=_label_changes(old_names, new_names),
        splits={name: (before, after) for name, (before, after) in splits.items() if before != after},
        features={name: (before, after) for name, (before, after) in features.items() if before != after},
        shared_volumes=len(shared_volumes),
    )
    by_digest = (old.info.layout, old.info.key_fingerprint) == (new.info.layout, new.info.key_fingerprint)
    # Whether an archive has fingerprints among its facts depends on how much its build checked.
    by_fingerprint = not by_digest and _has_fingerprints(old) and _has_fingerprints(new)
    outliner = _Outliner(by_digest, by_fingerprint)
    old_samples = {
        sample.key: (outliner.outline_of(sample), sample.label, sample.split)
        for sample in _samples(old, shared_volumes)
    }
    changes: defaultdict[str, set[str]] = defaultdict(set)
    # The samples whose plain values are stored otherwise, and those that only look alike, each with its bytes to read.
    other_values: dict[str, int] = {}
    lookalikes: dict[str, int] = {}
    for sample in _samples(new, shared_volumes):
        if sample.key not in old_samples:
            result.added.append(sample.key)
            continue
        old_outline, old_label, old_split = old_samples.pop(sample.key)
        if old_label != sample.label and _named(old_label, old_names) != _named(sample.label, new_names):
            changes[sample.key].add(new.index.label_field or old.index.label_field or "label")
        if old_split != sample.split:
            changes[sample.key].add(SPLIT)
        for name, holds_plain_values in outliner.differences(old_outline, outliner.outline_of(sample)):
            if holds_plain_values:
                other_values[sample.key] = sum(file.size for file in sample.files if not is_media(file.kind))
            else:
                changes[sample.key].add(name)
        if not by_digest and sample.key not in changes:
            lookalikes[sample.key] = sum(file.size for file in sample.files)
    result.removed = list(old_samples)

    # A sample is read from both archives.
    if 2 * sum(lookalikes.values()) <= read_limit:
        _compare_values(old, new, list(lookalikes), changes, media=True)
    else:
        result.uncompared = len(lookalikes.keys() - other_values.keys())
    if 2 * sum(other_values.values()) <= max(read_limit, _VALUES_ALWAYS_READ):
        _compare_values(old, new, list(other_values), changes, media=False)
    else:
        for key in other_values:
            changes[key].add(_UNREAD_VALUES)
    result.changed = sorted(changes)
    for key in result.changed:
        for name in sorted(changes[key]):
            result.fields.setdefault(name, []).append(key)
    result.added.sort()
    result.removed.sort()
    return result


class _Outliner:
    """Sums up each sample's files in a few bytes, by which those of another archive's sample can be compared."""

    def __init__(self, by_digest: bool, by_fingerprint: bool) -> None:
        """The flags say whether the two archives' digests and fingerprints are comparable."""
        self._by_digest = by_digest
        self._by_fingerprint = by_fingerprint
        # A number for each field, and for whether its file holds plain values.
        self._numbers: dict[tuple[str, bool], int] = {}

    def outline_of(self, sample: Described) -> bytes:
        """Return, for each file, the number of its field and a hash of its kind, size, and digest or fingerprint."""
        outlines = []
        for file in sample.files:
            number = self._numbers.setdefault((file.field, not is_media(file.kind)), len(self._numbers))
            digest = file.own_digest if self._by_digest else b""
            fingerprint = (file.facts or {}).get("fingerprint") if self._by_fingerprint else None
            file_hash = blake3(ascii((file.kind, file.size, digest, fingerprint)).encode()).digest(_HASH_BYTES)
            outlines.append(_FILE_OUTLINE.pack(number, file_hash))
        return b"".join(sorted(outlines))

    def differences(self, old: bytes, new: bytes) -> list[tuple[str, bool]]:
        """Return the field of each file that differs between two outlines, and whether it holds plain values."""
        if old == new:
            return []
        fields = list(self._numbers)
        differing = set(_FILE_OUTLINE.iter_unpack(old)) ^ set(_FILE_OUTLINE.iter_unpack(new))
        return [fields[number] for number, _ in differing]


def _volume_digests(archive: Archive) -> set[bytes]:
    """Return the digest of each of the archive's volumes. A stock archive has none."""
    if not isinstance(archive.index, PagedIndex):
        return set()
    return {member.volume.digest for member in archive.index.members}


def _samples(archive: Archive, skipped_volumes: Collection[bytes]) -> Iterator[Described]:
    """Yield the archive's samples, except those in the volumes that have these digests."""
    index = archive.index
    if not skipped_volumes or not isinstance(index, PagedIndex):
        yield from index.describe()
        return
    for member in index.members:
        if member.volume.digest not in skipped_volumes:
            yield from index.of_volume(member).describe()


def _has_fingerprints(archive: Archive) -> bool:
    """Return whether the build recorded fingerprints of its media, judging by the first sample."""
    if not len(archive):
        return False
    (file_facts,) = archive.index.facts_at([0])
    return any("fingerprint" in facts for facts in file_facts if facts)


def _compare_values(
    old: Archive, new: Archive, keys: Sequence[str], changes: defaultdict[str, set[str]], media: bool
) -> None:
    """Read these samples from both archives, and add to `changes` the fields whose values differ.

    One value may be stored in several ways, as it is before and after compacting, so the values are compared.
    """
    for start in range(0, len(keys), _KEYS_A_READ):
        batch = keys[start : start + _KEYS_A_READ]
        pairs = zip(_value_hashes(old, batch, media), _value_hashes(new, batch, media), strict=True)
        for key, (before, after) in zip(batch, pairs, strict=True):
            for name in before.keys() | after.keys():
                if before.get(name) != after.get(name):
                    changes[key].add(name)


def _value_hashes(archive: Archive, keys: Sequence[str], media: bool) -> Iterator[dict[str, bytes]]:
    """Read these samples, and yield for each the unkeyed hash of each value. A label in the index is left out."""
    label_field = archive.index.label_field
    positions = [position for position in archive.index.find_keys(keys) if position is not None]
    entries = (
        Entry(entry.key, entry.label, [file for file in entry.files if media or not is_media(file.kind)])
        for entry in archive.index.entries(positions)
    )
    for batch in in_batches(entries):
        for entry, contents in archive.fetch_entries(batch):
            encoded: dict[str, bytes] = {}
            for file, content in zip(entry.files, contents, strict=True):
                if file.field == VALUES or file.kind == ONE_VALUE:
                    values = decode_values(content)
                    encoded |= {name: _as_file(value) for name, value in values.items() if value is not None}
                else:
                    encoded[file.field] = content
            if label_field and entry.label is not None:
                encoded.pop(label_field, None)
            yield {name: blake3(content).digest() for name, content in encoded.items()}


def _as_file(value: Any) -> bytes:
    """Return the bytes that a plain value would have in a file of its own."""
    if is_array(value):
        return encode_array(value)
    if isinstance(value, bytes):
        return value
    return as_text_file("text", value) or encode_values({"": value})


def _label_names(archive: Archive) -> list[str]:
    return list(archive.index.features.get(archive.index.label_field or "", {}).get("names", ()))


def _named(label: Label, names: list[str]) -> Label:
    """Return the name of a label's number, or the label itself if it has no name."""
    return names[label] if isinstance(label, int) and 0 <= label < len(names) else label


def _feature(archive: Archive, name: str) -> dict[str, Any] | None:
    """Return a field's description, or None if there is no such field. The label's names are reported apart."""
    feature = archive.features.get(name)
    if feature is None or name != archive.index.label_field:
        return feature
    return {key: value for key, value in feature.items() if key != "names"}


def _label_changes(old_names: list[str], new_names: list[str]) -> LabelChanges:
    """Return the label names that were added, removed or given another number."""
    old = {name: number for number, name in enumerate(old_names)}
    new = {name: number for number, name in enumerate(new_names)}
    return LabelChanges(
        added={name: number for name, number in new.items() if name not in old},
        removed={name: number for name, number in old.items() if name not in new},
        renumbered={name: (number, new[name]) for name, number in old.items() if new.get(name, number) != number},
    )
