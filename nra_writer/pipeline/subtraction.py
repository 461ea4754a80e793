"""Writing an archive again without some samples. It is a build that keeps each volume which need not change."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from nra_reader.errors import BuildError, UsageError
from nra_reader.limits import MAX_VOLUMES
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.reading.archive import Archive
from nra_reader.reading.paged_index import PagedIndex
from nra_writer.pipeline.erased import Erased, key_hash
from nra_writer.pipeline.interfaces import Built, VolumeFile, VolumeStore
from nra_writer.pipeline.plan import Plan, SourceVolume, without_erased
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.rekey import manifest_of_copy
from nra_writer.pipeline.run import build_here
from nra_writer.sample import Reject
from nra_writer.sources.archive import listing_of, open_archive, shards_of_archive, shards_of_volume
from nra_writer.sources.base import Listing


def without_samples(
    address: str,
    keys: Collection[str],
    store: VolumeStore,
    work: Path,
    *,
    name: str = "copy",
    checksums: Mapping[str, str] | None = None,
    workers: int | None = None,
    on_progress: OnProgress = ignore_progress,
) -> tuple[Plan, Built]:
    """Build the archive at `address` without the samples that have these `keys`, in its format and under its key.

    A volume that need not change is kept if `store` holds it. The other volumes go to `store`, and the root file stays
    in `work`, whose lock the caller holds. Nothing is deleted from `store`. `name` is the archive's name in messages.
    `checksums` has the SHA-256 of the archive's volumes by name. A kept volume that it lacks gets an empty one.
    """
    sample_keys = frozenset(keys)
    with open_archive(address) as archive:
        info = archive.info
        encryption_key = archive.index.content.crypto.key
        listing, volumes = _list_without(archive, address, sample_keys, checksums or {})
        manifest = manifest_of_copy(address, archive)
    settings = replace(manifest.archive, encrypt=info.encrypted)
    manifest = replace(manifest, name=name, archive=settings, run=replace(manifest.run, workers=workers))
    plan = replace(plan_build(manifest, work, encryption_key, listing=listing), source_volumes=volumes)
    plan = without_erased(plan, Erased(hashes=frozenset(map(key_hash, sample_keys))))
    built = build_here(plan, store, key=encryption_key, on_progress=on_progress)
    samples = built.summary.samples
    expected_samples = info.samples - len(sample_keys)
    if samples != expected_samples:
        raise BuildError(
            f"{archive.address} came out with {samples:,} samples, not {expected_samples:,}, and is left as it was."
        )
    # These receipts stand for shards of the old archive, so no later build could use them.
    return plan, replace(built, volumes=[replace(volume, receipt=None) for volume in built.volumes])


def _list_without(
    archive: Archive, address: str, keys: frozenset[str], checksums: Mapping[str, str]
) -> tuple[Listing, list[SourceVolume]]:
    """Return the archive's listing, and those of its volumes that outlast the samples. One file has no volumes."""
    index = archive.index
    positions = _positions_of(archive, keys)
    volumes: list[SourceVolume] = []
    if isinstance(index, PagedIndex) and index.head.volumes:
        listing = listing_of(archive, address, [])
        volumes = _follow_volumes(listing, index, address, keys, positions, checksums)
    else:
        listing = listing_of(archive, address, shards_of_archive(archive, address, room=None))
    # A record that was rejected under a sample's key would still show that key, so it counts as dropped.
    other_remarks = [remark for remark in listing.remarks if remark.key not in keys]
    listing.dropped += len(listing.remarks) - len(other_remarks)
    listing.remarks = other_remarks
    return listing, volumes


def _positions_of(archive: Archive, keys: frozenset[str]) -> list[int]:
    """Return the positions of the samples with these keys. Raise if one is missing, or if no other sample is left."""
    ordered_keys = sorted(keys)
    positions = []
    for key, position in zip(ordered_keys, archive.index.find_keys(ordered_keys), strict=True):
        if position is None:
            raise UsageError(f"No sample of {archive.address} has the key {key!r}. Check the key.")
        positions.append(position)
    if len(positions) == archive.info.samples:
        raise UsageError(f"{archive.address} would be left with no samples. Remove the whole archive instead.")
    return positions


def _follow_volumes(
    listing: Listing,
    index: PagedIndex,
    address: str,
    keys: frozenset[str],
    positions: list[int],
    checksums: Mapping[str, str],
) -> list[SourceVolume]:
    """Fill the listing with the shards of each volume that does not lose all its samples, and return those volumes.

    Such a volume goes on counting its own rejects and dropped samples. The listing is left with all the others.
    """
    losses = Counter(index.members_at(positions))
    listing.remarks = [Reject(reject.key, reject.reason) for reject in index.own_rejects()]
    volumes: list[SourceVolume] = []
    for member in index.members:
        rejects = [Reject(reject.key, reject.reason) for reject in index.own_rejects(member)]
        if losses[member] and losses[member] == member.volume.samples:
            listing.remarks += rejects
            listing.dropped += losses[member]
            continue
        contents = index.of_volume(member).contents
        listing.dropped -= contents.totals.dropped
        first_shard = len(listing.shards)
        listing.shards += shards_of_volume(index, address, member, contents)
        # Volumes that were filled in turn are numbered by position, so they change when an earlier one goes.
        number = member.number if member.number >= MAX_VOLUMES else len(volumes)
        shows_a_key = losses[member] or any(reject.key in keys for reject in rejects)
        file = None
        if number == member.number and not shows_a_key:
            file = VolumeFile(member.file, member.volume.size, checksums.get(member.file, ""))
        volumes.append(SourceVolume(number, range(first_shard, len(listing.shards)), file))
    return volumes
