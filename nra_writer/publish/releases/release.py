"""Making a release: build each archive, publish them in one commit, read them back, and tag."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import UNSET, Struct
from msgspec.structs import replace as copy_with

from nra_reader.format.keys import Key, writing_key
from nra_reader.units import counted, format_size
from nra_writer.manifest import Manifest
from nra_writer.manifest.release import Release
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.edits.stack import BuildOne
from nra_writer.pipeline.reuse import ERRORS_TO_MEND
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.builds import pending_archive, unpinned_if_refused
from nra_writer.publish.catalogue.card import CARD, card_of_tag
from nra_writer.publish.catalogue.entries import entry_of, now, with_card_text, with_features
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.schema import CatalogueEntry, ReleasedArchive, ReleaseRecord, parse, updated
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.edited_builds import build_for
from nra_writer.publish.guards import ReplacementRefusedError
from nra_writer.publish.releases.plan import PlannedArchive, ReleasePlan, plan_release, taken_tag_error
from nra_writer.publish.releases.read_benchmark import measure
from nra_writer.publish.targets.base import CATALOGUE, Snapshot, Target


class Released(Struct):
    """The result of making a release."""

    # The tag's address. `nra_writer.open` takes it with a slash and an archive's file name after it.
    address: str
    commit: str | None
    # False when the tag held exactly this already.
    changed: bool
    # The archives that this run built. The target had the others.
    built: list[str]
    record: ReleaseRecord

    def __str__(self) -> str:
        record = self.record
        if self.changed:
            lines = [f"Released {record.name} as {self.address}."]
        else:
            lines = [f"{self.address} is released already."]
        for file, archive in record.archives.items():
            change = f"; since {record.previous}: {record.changes[file]}" if record.previous else ""
            lines.append(f"  {file}: {counted(archive.samples, 'sample')}, {format_size(archive.size)}{change}")
        lines += [f"  {file}: removed" for file in record.changes if file not in record.archives]
        return "\n".join(lines)


def make_release(
    release: Release,
    tag: str,
    target: Target,
    work: Path,
    build: BuildOne,
    *,
    may_create_key: bool = False,
    replace: bool = False,
    announce: Callable[[str], object] = print,
    exclude: Sequence[Path] = (),
    limit: int | None = None,
) -> Released:
    """Build the release's archives that the target lacks, publish all of them in one commit, and tag it.

    It is safe to repeat after a kill at any point. `work` is this release's own folder. `exclude` and `limit` are as
    for `plan_build`.
    """

    def key_for(manifest: Manifest) -> Key:
        return writing_key(manifest.archive.key, may_create=may_create_key, announce=announce)

    with locked(work):
        planned = plan_release(
            release, tag, target, work, key_for, exclude=exclude, replace=replace, dry_run=False, limit=limit
        )
        tag = planned.tag
        if planned.existing:
            return _released_already(target, planned)
        previous_archives = planned.previous.archives if planned.previous else {}
        batch = []
        archives = {}
        with _failing_together(planned):
            for step in planned.steps:
                pending = _build_if_needed(step, target, build, replace=replace)
                batch.append(pending)
                archives[pending.file] = _released_archive(
                    pending, previous_archives.get(pending.file), target.snapshot()
                )
        repeated = _repeated_release(target, planned, archives)
        if repeated:
            return repeated
        previous_tag = planned.previous.tag if planned.previous else None
        record = ReleaseRecord(
            tag=tag,
            name=release.name,
            description=release.description,
            published=now(),
            archives=archives,
            previous=previous_tag,
            changes=dict(_changes(previous_archives, archives)),
            reader_url=release.reader_url or UNSET,
        )
        result = commit_archives(target, batch, f"Release {release.name} {tag}", record)
        _tag_release(target, result.snapshot, record, result.entries)
        for step in planned.steps:
            clean_up(step.plan)
    built = [step.plan.file_name for step in planned.steps if step.current is None]
    return Released(_address_of(target, planned), result.snapshot.commit, True, built, record)


def _address_of(target: Target, planned: ReleasePlan) -> str:
    """Return the address of the release's tag, which is a revision on the Hub and a subfolder elsewhere."""
    separator = "@" if planned.snapshot.repo else "/"
    return f"{target.address}{separator}{planned.tag}"


def _released_already(target: Target, planned: ReleasePlan) -> Released:
    """Return the result for a release that the target has already, so that nothing was changed."""
    assert planned.existing
    return Released(_address_of(target, planned), planned.snapshot.commit, False, [], planned.existing)


@contextmanager
def _failing_together(planned: ReleasePlan) -> Iterator[None]:
    """Distrust the finished work of every archive in the release if one fails in a way that the user must mend.

    What the user mends after one archive has failed may be read by the code of the others too.
    """
    try:
        yield
    except (*ERRORS_TO_MEND, ReplacementRefusedError):
        for step in planned.steps:
            step.plan.reuse.distrust_work()
        raise


def _repeated_release(target: Target, planned: ReleasePlan, built: Mapping[str, ReleasedArchive]) -> Released | None:
    """Return the earlier release of the same recipes if the builds gave its bytes again, or else None.

    If the bytes differ and the earlier release has the very tag that was asked for, raise, since a tag never moves.
    """
    earlier = planned.may_repeat
    if earlier is None or earlier.existing is None:
        return None
    is_same = all(archive.sha256 == earlier.existing.archives[file].sha256 for file, archive in built.items())
    if not is_same and earlier.tag != planned.tag:
        return None
    for step in planned.steps:
        clean_up(step.plan)
    if not is_same:
        raise taken_tag_error(target, planned.tag)
    return _released_already(target, earlier)


def _build_if_needed(step: PlannedArchive, target: Target, build: BuildOne, *, replace: bool) -> PendingArchive:
    """Return one archive of the release ready for the commit, and build it first unless the target has it already."""
    if step.current:
        entry = with_features(step.current, target.snapshot().address(step.plan.file_name))
        return pending_archive(step.plan, with_card_text(step.plan.manifest, entry), None, replace=replace)
    built = build_for(step.plan, target, build)
    pending = pending_archive(step.plan, entry_of(step.plan, built), built, replace=replace)
    # The commit checks the number of samples too, but only after hours may have been spent on the other archives.
    snapshot = target.snapshot()
    old = read_catalogue(snapshot).archives.get(pending.file)
    with unpinned_if_refused(step.plan):
        pending.guards.check_samples(snapshot, old, built.summary.samples)
    return pending


def _released_archive(pending: PendingArchive, previous: ReleasedArchive | None, snapshot: Snapshot) -> ReleasedArchive:
    """Return what the release records of an archive, with its read speed.

    `previous` is the archive in the last release. If its bytes are the same, its speed is not measured again.
    """
    entry = pending.entry
    counts = entry.counts
    speed = previous.reading if previous and previous.sha256 == entry.sha256 else None
    if speed is None:
        speed = measure(pending, snapshot)
    source_id = entry.build.source_id if entry.build else ""
    source_commit = entry.build.commit if entry.build else None
    return ReleasedArchive(
        size=entry.total_size,
        sha256=entry.sha256,
        first_volume=entry.first_volume,
        samples=counts.samples,
        key_fingerprint=entry.key_fingerprint,
        source_id=source_id,
        commit=source_commit,
        source_bytes=counts.source_bytes or counts.file_bytes,
        file_bytes=counts.file_bytes,
        unique_bytes=counts.unique_bytes,
        reading=speed,
        layers=counts.layers,
    )


def _changes(before: Mapping[str, ReleasedArchive], after: Mapping[str, ReleasedArchive]) -> Iterator[tuple[str, str]]:
    """Yield the file name of each archive of two releases, with words for what became of it from one to the next."""
    for file, archive in after.items():
        if file in before:
            yield file, "; ".join(_differences(before[file], archive)) or "unchanged"
        else:
            yield file, "new"
    for file in before:
        if file not in after:
            yield file, "removed"


def _differences(old: ReleasedArchive, new: ReleasedArchive) -> Iterator[str]:
    """Yield a phrase for each way in which an archive differs between two releases, and none for the same bytes."""
    if old.sha256 == new.sha256:
        return
    if old.samples == new.samples:
        yield "other bytes, as many samples"
    else:
        yield f"{old.samples:,} samples became {new.samples:,}"
    if format_size(old.size) != format_size(new.size):
        yield f"{format_size(old.size)} became {format_size(new.size)}"
    if old.key_fingerprint != new.key_fingerprint:
        yield "another key"
    elif old.source_id != new.source_id:
        yield "another source"
    if old.commit and new.commit and old.commit != new.commit:
        yield f"source commit {old.commit[:12]} became {new.commit[:12]}"


def _tag_release(
    target: Target, snapshot: Snapshot, record: ReleaseRecord, entries: Mapping[str, CatalogueEntry]
) -> None:
    """Tag the release's commit.

    A folder or a bucket has no commits. There the tag is a subfolder with the archives' files, and with a catalogue and
    a card of this release alone. Reports are not copied into it.
    """
    hashes_by_path = {}
    for file, entry in entries.items():
        for path, (_, sha256) in entry.files(file).items():
            hashes_by_path[path] = sha256
    catalogue = updated(None, {file: copy_with(entry, report=False) for file, entry in entries.items()}, record)
    card = card_of_tag(parse(catalogue), snapshot.address(f"{record.tag}/{CARD}"))
    target.tag(record.tag, snapshot, hashes_by_path, {CARD: card, CATALOGUE: catalogue})
