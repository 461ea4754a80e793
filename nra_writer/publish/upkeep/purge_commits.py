"""The commits by which a purge puts a rewritten version, its record and its report in place."""

from msgspec.structs import replace

import nra_reader
from nra_reader.errors import PublishError, TransientError, UsageError
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.slots import SlotSet
from nra_writer.publish.builds import report_page
from nra_writer.publish.catalogue.inventory import has_file, read_catalogue
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, ReleaseRecord
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.commit import require_volumes
from nra_writer.publish.targets.base import Change, Snapshot, Upload, Writable, report_name
from nra_writer.publish.upkeep.rewriting import is_thorough, purged_once_more
from nra_writer.publish.upkeep.search import Version


def require_rewritable(version: Version, snapshot: Snapshot) -> None:
    """Raise if a version cannot be rewritten: it would be left empty, or its root file is not the listed one."""
    if len(version.purged) >= version.info.samples and _loses_every_sample(version):
        raise UsageError(
            f"{version.address} would be left with no samples. Take it off with `nra-pipeline remove {version.file}`, "
            "or under a tag delete the tag, and purge again."
        )
    if version.entry and not has_file(snapshot, version.file, version.entry.size, version.entry.sha256):
        # Writing it again would make a swapped file pass the audit.
        raise PublishError(f"{version.address} is not what its catalogue lists. Run the audit, and mend that first.")


def _loses_every_sample(version: Version) -> bool:
    """Return whether all that a version's readers see is purged. Some of the purged samples may have been dropped."""
    with version.open() as archive:
        index = archive.index
        dropped = index.dropped if isinstance(index, LayeredIndex) else SlotSet([])
    return sum(not dropped.find(slot) for slot in version.purged) == version.info.samples


def note_in_release(version: Version, entry: CatalogueEntry, snapshot: Snapshot) -> Change:
    """Return the change that puts the rewritten version's `entry` in its release's record, in the main catalogue."""
    record = _altered_release(read_catalogue(snapshot), version, entry)
    texts = texts_with(snapshot, {}, altered=record) if record else {}
    return Change(f"Note that a purge alters {version.location.name}", texts=texts)


def replace_version(version: Version, entry: CatalogueEntry, root: Upload, snapshot: Snapshot) -> Change:
    """Return the change that replaces a version by its rewritten root file, whose catalogue entry is `entry`.

    The change is empty if that has happened already. Raise if someone else has replaced the version meanwhile. A
    version that no catalogue lists, as in `previous/`, has only its root file replaced.
    """
    file = version.file
    catalogue = read_catalogue(snapshot)
    listed_entry = catalogue.archives.get(file)
    if listed_entry:
        is_done = listed_entry.sha256 == entry.sha256
    else:
        is_done = has_file(snapshot, file, entry.size, entry.sha256)
    if is_done:
        return Change("")
    if listed_entry != version.entry or (listed_entry is None and not _is_unchanged(version, snapshot)):
        raise TransientError(f"{snapshot.address(file)} was replaced during the purge. Run it again.")
    require_volumes(snapshot, file, entry)
    change = Change(f"Purge samples from {file}", [root])
    if listed_entry:
        in_tag = version.location.kind == "tag" and not snapshot.repo
        record = _altered_release(catalogue, version, entry)
        change.texts = texts_with(snapshot, {file: entry}, altered=record, in_tag=in_tag)
        # The old report may show the purged samples. `restore_report` makes a new one.
        if listed_entry.report and report_name(file) in snapshot.sizes():
            change.removals.append(report_name(file))
    return change


def _is_unchanged(version: Version, snapshot: Snapshot) -> bool:
    """Return whether the snapshot's file of the version's name is still that same archive, by its identity."""
    if version.file not in snapshot.sizes():
        return False
    with nra_reader.open(snapshot.address(version.file)) as archive:
        return archive.info.identity == version.info.identity


def _altered_release(catalogue: Catalogue, version: Version, entry: CatalogueEntry) -> ReleaseRecord | None:
    """Return the record of the version's release, updated to the rewritten archive's `entry`.

    Return None if the version is in no release, or if the record is up to date. The record may be ahead of the
    version, if an earlier purge was interrupted. A record that never had the version's checksum also gives None, and
    is left for the audit to report.
    """
    record = catalogue.release(version.location.name) if version.location.kind == "tag" else None
    if record is None or version.entry is None:
        return None
    old = record.archives.get(version.file)
    if old is None or old.sha256 == entry.sha256:
        return None
    hashes_before_purges = old.purged.was if old.purged else []
    if version.entry.sha256 not in (old.sha256, *hashes_before_purges):
        return None
    new = replace(
        old,
        size=entry.total_size,
        sha256=entry.sha256,
        first_volume=entry.first_volume,
        samples=entry.counts.samples,
        file_bytes=entry.counts.file_bytes,
        unique_bytes=entry.counts.unique_bytes,
        purged=purged_once_more(old.purged or None, old.sha256, old.samples - entry.counts.samples),
    )
    return replace(record, archives=record.archives | {version.file: new})


def lacks_report(snapshot: Snapshot, file: str) -> bool:
    """Return whether a purge has removed the archive's report and has not yet written the new one."""
    entry = read_catalogue(snapshot).archives.get(file)
    return bool(entry and entry.report and entry.purged and report_name(file) not in snapshot.sizes())


def restore_report(place: Writable, file: str) -> None:
    """Make and commit a new report for an archive whose report a purge has removed."""
    snapshot = place.snapshot()
    if not lacks_report(snapshot, file):
        return
    entry = read_catalogue(snapshot).archives[file]
    page = report_page(snapshot.address(file), is_thorough(entry))

    def change(latest: Snapshot) -> Change:
        # Another publisher may have replaced the archive, or added a report, while this one was made.
        is_still_needed = lacks_report(latest, file) and read_catalogue(latest).archives[file] == entry
        texts = {report_name(file): page} if is_still_needed else {}
        return Change(f"Describe {file}", texts=texts)

    place.commit(change)
