"""What changed between two archives, from their indexes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from blake3 import blake3
from msgspec import Struct, field

from nra_reader.format.described import Described
from nra_reader.format.records import Label
from nra_reader.reading.archive import Archive, in_batches
from nra_reader.reading.paged_index import PagedIndex

_KEYS_A_READ = 4096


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
    old_samples = {
        sample.key: (_sample_hash(sample, by_digest, by_fingerprint), sample.label)
        for sample in _samples(old, shared_volumes)
    }
    keys_to_read = []
    bytes_to_read = 0
    for sample in _samples(new, shared_volumes):
        if sample.key not in old_samples:
            result.added.append(sample.key)
            continue
        old_hash, old_label = old_samples.pop(sample.key)
        same_label = old_label == sample.label or _named(old_label, old_names) == _named(sample.label, new_names)
        if not same_label or old_hash != _sample_hash(sample, by_digest, by_fingerprint):
            result.changed.append(sample.key)
        elif not by_digest:
            result.uncompared += 1
            # The sample would be read from both archives.
            bytes_to_read += 2 * sum(file.size for file in sample.files)
            if bytes_to_read <= read_limit:
                keys_to_read.append(sample.key)
    result.removed = list(old_samples)
    if bytes_to_read <= read_limit:
        result.changed += _keys_whose_bytes_differ(old, new, keys_to_read)
        result.uncompared = 0
    for keys in (result.added, result.removed, result.changed):
        keys.sort()
    return result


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


def _sample_hash(sample: Described, by_digest: bool, by_fingerprint: bool) -> bytes:
    """Return a short hash of the sample's split, and of each file's field, kind and size.

    The flags add each file's digest or fingerprint, where the two archives' are comparable.
    """
    files = []
    for file in sample.files:
        digest = file.own_digest if by_digest else b""
        fingerprint = ascii((file.facts or {}).get("fingerprint")) if by_fingerprint else ""
        files.append((file.field, file.kind, file.size, digest, fingerprint))
    return blake3(ascii((sample.split, sorted(files))).encode()).digest(16)


def _keys_whose_bytes_differ(old: Archive, new: Archive, keys: Sequence[str]) -> Iterator[str]:
    """Read these samples from both archives, and yield the keys of those whose files differ."""
    for start in range(0, len(keys), _KEYS_A_READ):
        batch = keys[start : start + _KEYS_A_READ]
        for key, before, after in zip(batch, _content_hashes(old, batch), _content_hashes(new, batch), strict=True):
            if before != after:
                yield key


def _content_hashes(archive: Archive, keys: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Read these samples, and yield for each the unkeyed hash of each of its files, by field."""
    positions = [position for position in archive.index.find_keys(keys) if position is not None]
    for batch in in_batches(iter(archive.index.entries(positions))):
        for entry, contents in archive.fetch_entries(batch):
            yield {file.field: blake3(content).digest() for file, content in zip(entry.files, contents, strict=True)}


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
