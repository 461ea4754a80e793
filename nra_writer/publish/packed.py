"""Publishing an archive that `pack` made."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

import nra_reader
from nra_reader.errors import ArchiveError, PublishError, StorageError, UsageError
from nra_reader.files import sha256_of, user_path
from nra_reader.format.described import Info
from nra_reader.format.keys import Key, KeyLike, reading_key
from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import is_remote, public_address
from nra_reader.units import counted, parse_duration
from nra_reader.verification.verifier import verify
from nra_writer.edit_record import record_in
from nra_writer.manifest.base import Name
from nra_writer.manifest.publish import DEFAULT_KEEP
from nra_writer.publish.builds import check_files
from nra_writer.publish.catalogue.entries import Published, counts_of, now, publish_result, with_features
from nra_writer.publish.catalogue.erasures import dataset_of, ids_of, purged_samples_in, purges_of
from nra_writer.publish.catalogue.inventory import has_file
from nra_writer.publish.catalogue.schema import CatalogueEntry, CatalogueVolume
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.guards import Guards
from nra_writer.publish.targets.base import MAX_FILES_A_COMMIT, Snapshot, Target, Upload
from nra_writer.publish.volumes import TargetVolumes
from nra_writer.quality.duplicates.counts import count_among
from nra_writer.quality.duplicates.edited import comparable

# Volumes are committed in batches of about this size, since the Hub may collect uploads that wait too long.
_BYTES_A_COMMIT = 32_000_000_000
_KEYS_COMPARED = 64


def publish_packed(
    path: Path | str,
    target: Target,
    *,
    name: str | None = None,
    public: bool = False,
    replace: bool = False,
    key: KeyLike | None = None,
    on_progress: OnProgress = ignore_progress,
) -> Published:
    """Verify the local archive at `path` in full, and publish it as `<name>.nra` or `<name>.enc.nra`.

    It is refused if it holds purged samples, or if a guard objects. The files are copied and never hard-linked, since
    their owner may write to them again.
    """
    if is_remote(str(path)):
        raise UsageError(f"{public_address(str(path))} is not on this machine. Download it, and publish the file.")
    root = user_path(path)
    with nra_reader.open(root, key=key) as archive:
        info = archive.info
        edits = record_in(archive.index.features).by_hand
    # Opening a plain archive with a key has warned once already, so the key is not passed on.
    key = key if info.encrypted else None
    guards = Guards(_file_name(root, name, info), public=public, replace=replace)
    target.check_access(create=True)
    snapshot = target.snapshot()
    catalogue = check_files(snapshot)
    old = catalogue.archives.get(guards.file)
    guards.check_audience(snapshot)
    encryption_key = reading_key(info.key_fingerprint, key) if info.encrypted else None
    purges = purges_of(catalogue, dataset_of(guards.file), encryption_key)
    purged_keys = list(purged_samples_in(str(root), purges, encryption_key, or_in_doubt=True).values())
    if purged_keys:
        raise PublishError(
            f"{root} holds {counted(len(purged_keys), 'sample')} that a purge erased from {dataset_of(guards.file)} in "
            f"{target.address}, such as {purged_keys[0]!r}. Take each out of the source, and pack it again."
        )

    folder = root.resolve().with_name(volume_folder(root.resolve().name))
    # The files are hashed before they are verified, so that any change during or after that fails the upload.
    entry = with_features(_packed_entry(root, folder, info, encryption_key), root)
    entry = msgspec.structs.replace(entry, edits=edits or msgspec.UNSET)
    if old and old.sha256 != entry.sha256:
        guards.check_edits(snapshot, old, edits)
        guards.check_succession(snapshot, old, entry.key_fingerprint, None)
        guards.check_samples(snapshot, old, info.samples)
        if not replace and _shares_no_sample_key(snapshot, guards.file, root, key):
            guards.refuse(snapshot, "seems to be from another source: the new archive has none of its first samples")
    elif old is None and not has_file(snapshot, guards.file, entry.size, entry.sha256):
        guards.check_succession(snapshot, None, entry.key_fingerprint, None)
    verify(root, "full", key=key, on_progress=on_progress).require()
    with nra_reader.open(root, key=key) as archive:
        counts = msgspec.structs.replace(
            entry.counts, quality=count_among(comparable(archive.index, archive.describe()))
        )
    entry = msgspec.structs.replace(entry, counts=counts)

    _send_volumes(TargetVolumes(target, guards), folder, guards.file, entry, on_progress)
    if old:
        entry = msgspec.structs.replace(entry, description=old.description, license=old.license, credit=old.credit)
    pending = PendingArchive(entry, guards, root, encryption_key, parse_duration(DEFAULT_KEEP), purges=ids_of(purges))
    result = commit_archives(target, [pending], f"Publish {guards.file}")
    return publish_result(
        result.snapshot, guards.file, result.entries[guards.file], encryption_key, changed=bool(result.new)
    )


def _file_name(root: Path, name: str | None, info: Info) -> str:
    """Return the archive's file name at the target, from `name` or else from the local root file's name."""
    if name is None:
        name = root.name
    stem = name.removesuffix(".nra").removesuffix(".enc")
    try:
        msgspec.convert(stem, Name)
    except msgspec.ValidationError:
        raise UsageError(
            f"{stem!r} cannot name a published archive. Give --name up to 100 letters, digits, dots, dashes and "
            "underscores, with a letter or digit first."
        ) from None
    return f"{stem}.enc.nra" if info.encrypted else f"{stem}.nra"


def _packed_entry(root: Path, folder: Path, info: Info, key: Key | None) -> CatalogueEntry:
    """Return the catalogue entry of a packed archive, hashing its root file and its volumes in `folder`."""
    for volume in info.volumes:
        if not (folder / volume.name).is_file():
            raise StorageError(f"{folder / volume.name} is missing. Keep the folder of volumes beside its root file.")
    hiding_key = key if info.opaque_names else None
    return CatalogueEntry(
        size=root.stat().st_size,
        sha256=sha256_of(root),
        volumes=[CatalogueVolume(volume.name, volume.size, sha256_of(folder / volume.name)) for volume in info.volumes],
        encrypted=info.encrypted,
        key_fingerprint=info.key_fingerprint,
        opaque_names=info.opaque_names,
        counts=counts_of(info, hiding_key),
        published=now(),
    )


def _shares_no_sample_key(snapshot: Snapshot, file: str, root: Path, encryption_key: KeyLike | None) -> bool:
    """Return whether the archive at `root` has none of the first sample keys of the published archive `file`.

    A packed archive does not record its source, so this is the sign that the two come from different sources.
    """
    # A published archive that cannot be read is worth replacing, so a failure counts as no objection.
    with suppress(ArchiveError, StorageError), nra_reader.open(snapshot.address(file), key=encryption_key) as old:
        sample_keys = [sample.key for sample in islice(old.describe(), _KEYS_COMPARED)]
        with nra_reader.open(root, key=encryption_key) as new:
            return bool(sample_keys) and not any(sample_key in new for sample_key in sample_keys)
    return False


def _send_volumes(
    store: TargetVolumes, folder: Path, file: str, entry: CatalogueEntry, on_progress: OnProgress
) -> None:
    """Upload the archive's volumes from `folder`, and commit them in batches that are limited in count and bytes."""
    batch: list[Upload] = []
    sent_bytes = committed_bytes = 0
    for number, volume in enumerate(entry.volumes, 1):
        batch.append(Upload(f"{volume_folder(file)}/{volume.name}", folder / volume.name, volume.sha256))
        store.send(batch[-1])
        sent_bytes += volume.size
        on_progress(Progress("publish", sent_bytes, entry.total_size, 0, f"{number} of {len(entry.volumes)} volumes"))
        is_full = len(batch) == MAX_FILES_A_COMMIT or sent_bytes - committed_bytes >= _BYTES_A_COMMIT
        if is_full or number == len(entry.volumes):
            store.commit_uploads(batch)
            batch = []
            committed_bytes = sent_bytes
