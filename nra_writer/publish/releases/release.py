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
from nra_writer.pipeline.interfaces import Built, VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.reuse import ERRORS_TO_MEND
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.builds import pending_archive, unpinned_if_refused, volume_store
from nra_writer.publish.catalogue.card import CARD, card_of_tag
from nra_writer.publish.catalogue.entries import entry_of, now, with_features, with_words_of
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.schema import CatalogueEntry, ReleasedArchive, ReleaseRecord, parse, updated
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.guards import ReplacementRefusedError
from nra_writer.publish.releases.plan import PlannedArchive, ReleasePlan, plan_release, taken_tag
from nra_writer.publish.releases.read_benchmark import measure
from nra_writer.publish.targets.base import CATALOGUE, Snapshot, Target

# Runs one build, and verifies it.
BuildOne = Callable[[Plan, VolumeStore], Built]


class Released(Struct):
    # A file's name after this and a slash is what `nra_writer.open` takes.
    address: str
    commit: str | None
    # False when the tag held exactly this already.
    changed: bool
    # The archives that this run built. The target had the others.
    built: list[str]
    record: ReleaseRecord

    def __str__(self) -> str:
        record = self.record
        lines = [
            f"Released {record.name} as {self.address}." if self.changed else f"{self.address} is released already."
        ]
        for file, archive in record.archives.items():
            change = f"; since {record.previous}: {record.changes[file]}" if record.previous else ""
            lines.append(f"  {file}: {counted(archive.samples, 'sample')}, {format_size(archive.size)}{change}")
        return "\n".join([*lines, *(f"  {file}: removed" for file in record.changes if file not in record.archives)])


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
    """Safe to repeat after a kill at any point. `work` is this release's own folder.

    `exclude` and `limit` are as for `plan_build`.
    """

    def key_for(manifest: Manifest) -> Key:
        return writing_key(manifest.archive.key, may_create=may_create_key, announce=announce)

    with locked(work):
        planned = plan_release(
            release, tag, target, work, key_for, exclude=exclude, replace=replace, dry_run=False, limit=limit
        )
        tag = planned.tag
        if planned.made:
            return _released_already(target, planned)
        before = planned.previous.archives if planned.previous else {}
        batch, archives = [], {}
        with _failing_together(planned):
            for step in planned.steps:
                batch.append(pending := _pending(step, target, build, replace=replace))
                archives[pending.file] = _released(pending, before.get(pending.file), target.snapshot())
        if repeated := _repeated_release(target, planned, archives):
            return repeated
        record = ReleaseRecord(
            tag=tag,
            name=release.name,
            description=release.description,
            published=now(),
            archives=archives,
            previous=planned.previous.tag if planned.previous else None,
            changes=dict(_changes(before, archives)),
            reader_url=release.reader_url or UNSET,
        )
        result = commit_archives(target, batch, f"Release {release.name} {tag}", record)
        _tag(target, result.snapshot, record, result.entries)
        for step in planned.steps:
            clean_up(step.plan)
    built = [step.plan.file_name for step in planned.steps if step.current is None]
    return Released(_address_of(target, planned), result.snapshot.commit, True, built, record)


def _address_of(target: Target, planned: ReleasePlan) -> str:
    return f"{target.address}{'@' if planned.snapshot.repo else '/'}{planned.tag}"


def _released_already(target: Target, planned: ReleasePlan) -> Released:
    assert planned.made
    return Released(_address_of(target, planned), planned.snapshot.commit, False, [], planned.made)


@contextmanager
def _failing_together(planned: ReleasePlan) -> Iterator[None]:
    """What the user mends after one archive has failed may be read by the code of the others too."""
    try:
        yield
    except (*ERRORS_TO_MEND, ReplacementRefusedError):
        for step in planned.steps:
            step.plan.reuse.distrust_work()
        raise


def _repeated_release(target: Target, planned: ReleasePlan, built: Mapping[str, ReleasedArchive]) -> Released | None:
    """Return the earlier release if the builds gave its bytes again. If they did not, refuse to take its tag."""
    earlier = planned.may_repeat
    if earlier is None or earlier.made is None:
        return None
    is_same = all(archive.sha256 == earlier.made.archives[file].sha256 for file, archive in built.items())
    if not is_same and earlier.tag != planned.tag:
        return None
    for step in planned.steps:
        clean_up(step.plan)
    if not is_same:
        raise taken_tag(target, planned.tag)
    return _released_already(target, earlier)


def _pending(step: PlannedArchive, target: Target, build: BuildOne, *, replace: bool) -> PendingArchive:
    if step.current:
        entry = with_features(step.current, target.snapshot().address(step.plan.file_name))
        return pending_archive(step.plan, with_words_of(step.plan.manifest, entry), None, replace=replace)
    built = build(step.plan, volume_store(step.plan, target))
    pending = pending_archive(step.plan, entry_of(step.plan, built), built, replace=replace)
    # Now, and not after hours spent on the other archives.
    snapshot = target.snapshot()
    old = read_catalogue(snapshot).archives.get(pending.file)
    with unpinned_if_refused(step.plan):
        pending.guards.check_samples(snapshot, old, built.summary.samples)
    return pending


def _released(pending: PendingArchive, before: ReleasedArchive | None, snapshot: Snapshot) -> ReleasedArchive:
    entry, counts = pending.entry, pending.entry.counts
    kept = before.reading if before and before.sha256 == entry.sha256 else None
    return ReleasedArchive(
        size=entry.total_size,
        sha256=entry.sha256,
        first_volume=entry.volumes[0].name if entry.volumes else None,
        samples=counts.samples,
        key_fingerprint=entry.key_fingerprint,
        source_id=entry.build.source_id if entry.build else "",
        commit=entry.build.commit if entry.build else None,
        source_bytes=counts.source_bytes or counts.file_bytes,
        file_bytes=counts.file_bytes,
        unique_bytes=counts.unique_bytes,
        reading=kept or measure(pending, snapshot),
    )


def _changes(before: Mapping[str, ReleasedArchive], after: Mapping[str, ReleasedArchive]) -> Iterator[tuple[str, str]]:
    for file, new in after.items():
        yield file, "new" if file not in before else "; ".join(_differences(before[file], new)) or "unchanged"
    yield from ((file, "removed") for file in before if file not in after)


def _differences(old: ReleasedArchive, new: ReleasedArchive) -> Iterator[str]:
    if old.sha256 == new.sha256:
        return
    same_count = old.samples == new.samples
    yield "other bytes, as many samples" if same_count else f"{old.samples:,} samples became {new.samples:,}"
    if format_size(old.size) != format_size(new.size):
        yield f"{format_size(old.size)} became {format_size(new.size)}"
    if old.key_fingerprint != new.key_fingerprint:
        yield "another key"
    elif old.source_id != new.source_id:
        yield "another source"
    if old.commit and new.commit and old.commit != new.commit:
        yield f"source commit {old.commit[:12]} became {new.commit[:12]}"


def _tag(target: Target, snapshot: Snapshot, record: ReleaseRecord, entries: Mapping[str, CatalogueEntry]) -> None:
    files = {path: sha256 for file, entry in entries.items() for path, (_, sha256) in entry.files(file).items()}
    catalogue = updated(None, {file: copy_with(entry, report=False) for file, entry in entries.items()}, record)
    card = card_of_tag(parse(catalogue), snapshot.address(f"{record.tag}/{CARD}"))
    target.tag(record.tag, snapshot, files, {CARD: card, CATALOGUE: catalogue})
