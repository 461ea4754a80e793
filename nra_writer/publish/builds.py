"""Planning a build for a target, checking that it may be published there, and publishing its result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace as copy_with

from nra_reader.errors import PublishError
from nra_reader.format.keys import Key
from nra_reader.units import parse_duration
from nra_writer.manifest import Manifest
from nra_writer.pipeline.history import read_previous
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.pinning import unpin_commit
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import file_name_of, plan_build
from nra_writer.publish.catalogue.card import CARD, split_card
from nra_writer.publish.catalogue.copies import encrypted_name, is_stale, plain_name
from nra_writer.publish.catalogue.entries import Published, entry_of, publish_result, with_card_text
from nra_writer.publish.catalogue.erasures import dataset_of, has_unfinished_purge, purges_of, without_purged
from nra_writer.publish.catalogue.history import labels_of, receipts_of
from nra_writer.publish.catalogue.inventory import file_mismatches, has_file, read_catalogue, read_text
from nra_writer.publish.catalogue.provenance import key_of, provenance, reading_of, recipe_of
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.guards import Guards, ReplacementRefusedError, check_ahead
from nra_writer.publish.keeping import expire_versions
from nra_writer.publish.targets.base import Change, Snapshot, Target, report_name
from nra_writer.publish.volumes import TargetVolumes


def plan_for(
    target: Target,
    manifest: Manifest,
    work: Path,
    key: Key | None,
    *,
    limit: int | None = None,
    exclude: Sequence[Path | str] = (),
) -> Plan:
    """Return the plan of a build as `plan_build` does, taking in what the target has on record for the dataset.

    The plan can reuse the published archive's volumes and label numbers, and it leaves out purged samples.
    """
    # Without access, a private repo would pass for an empty one.
    target.check_access(create=False)
    snapshot = target.snapshot()
    catalogue = read_catalogue(snapshot)
    purges = purges_of(catalogue, dataset_of(manifest.file_name), key)
    file = file_name_of(manifest, limit)
    if not manifest.archive.encrypt:
        key = None
    previous = _previous(snapshot, catalogue, file, key)
    planned = partial(plan_build, manifest, work, key, limit=limit, exclude=exclude, previous=previous)
    entry = catalogue.archives.get(file)
    build = entry.build if entry else None
    # An archive whose volumes were filled in turn stays up to date until its source or its settings change.
    if build and not build.cut_by_name:
        plan = planned(cut_by_name=False)
        if recipe_of(plan) == build.recipe:
            return without_purged(plan, purges)
    return without_purged(planned(), purges)


def _previous(snapshot: Snapshot, catalogue: Catalogue, file: str, key: Key | None) -> Previous:
    """Return what a build takes over from the published archive `file`: its volumes, labels and reading.

    A plain copy and its encrypted original number their labels alike, whichever was published first. So the other
    archive's list of labels is taken if it continues this archive's list.
    """
    entry = catalogue.archives.get(file)
    previous = read_previous(snapshot.address(file), key, receipts_of(entry, key)) if entry else Previous()
    fingerprint = key.fingerprint if key else None
    # The record of the build is sealed with the archive's key, so it is of no use under another key.
    build = entry.build if entry and entry.key_fingerprint == fingerprint else None
    if entry and not previous.layout:
        names = labels_of(build, key) if build else []
        previous = Previous(label_names=names, layout="unreadable")
    partner = plain_name(file) if key else encrypted_name(file)
    if partner in catalogue.archives:
        names = read_previous(snapshot.address(partner), None).label_names
        if names[: len(previous.label_names)] == previous.label_names:
            previous = copy_with(previous, label_names=names)
    sha256 = entry.sha256 if entry else ""
    reading = reading_of(build, key) if build else b""
    return copy_with(previous, sha256=sha256, reading=reading)


def check_target(plan: Plan, target: Target, *, replace: bool = False, dry_run: bool = False) -> None:
    """Raise before the build whatever would stop its publishing. Create a missing repo, unless this is a dry run."""
    target.check_access(create=not dry_run)
    check_ahead(target, lambda snapshot: check_plan(plan, snapshot, check_files(snapshot), replace=replace))


def check_files(snapshot: Snapshot) -> Catalogue:
    """Return the target's catalogue, and raise if the catalogue or the card is in no state to be rewritten."""
    split_card(read_text(snapshot, CARD), snapshot.address(CARD))
    return read_catalogue(snapshot)


def check_plan(plan: Plan, snapshot: Snapshot, catalogue: Catalogue, *, replace: bool) -> None:
    """Raise if the planned archive may not go to a public target, or may not replace the archive of its name."""
    guards = guards_of(plan, replace=replace)
    guards.check_audience(snapshot)
    guards.check_succession(snapshot, catalogue.archives.get(plan.file_name), plan.key_fingerprint, provenance(plan))
    old = catalogue.archives.get(plan.file_name)
    if not (old and old.build and old.build.recipe == recipe_of(plan) and plan.reuse.allows_finished_work):
        guards.check_edits(snapshot, old, plan.edits)
    original = encrypted_name(plan.file_name)
    if not plan.key_fingerprint and catalogue.archives.get(original):
        # A plain copy must not bring back what was dropped from its original.
        copy_with(guards, file=original).check_edits(snapshot, catalogue.archives[original], plan.edits)


def already_published(plan: Plan, target: Target) -> Published | None:
    """Return the published archive if it was made from the same source files, settings and key, or else None.

    If the archive is up to date, this still removes its expired versions, and updates its description and its report.
    """
    snapshot = target.snapshot()
    entry = current_entry(plan, snapshot, read_catalogue(snapshot))
    if entry is None:
        return None
    expire_versions(target, plan.file_name, parse_duration(plan.manifest.publish.keep))
    return _update_description(plan, target, snapshot, entry, changed=False)


def current_entry(plan: Plan, snapshot: Snapshot, catalogue: Catalogue) -> CatalogueEntry | None:
    """Return the archive's entry if it is known to hold what the plan would build."""
    if not plan.reuse.allows_finished_work:
        return None
    return entry_of_same_recipe(plan, snapshot, catalogue)


def entry_of_same_recipe(plan: Plan, snapshot: Snapshot, catalogue: Catalogue) -> CatalogueEntry | None:
    """Return the archive's entry if it was built by the plan's recipe and its files are in place, or else None.

    The recipe is a hash of the source's files, the settings and the key. An archive with an unfinished purge does not
    count.
    """
    entry = catalogue.archives.get(plan.file_name)
    if entry is None or entry.build is None or entry.build.recipe != recipe_of(plan):
        return None
    if has_unfinished_purge(catalogue, dataset_of(plan.file_name, entry)):
        return None
    # The Hub lists each file's hash. Elsewhere only the root file is hashed, and terabytes of volumes are left to
    # the audit.
    if file_mismatches(snapshot, entry.files(plan.file_name), hashes=snapshot.repo is not None):
        return None
    return entry if has_file(snapshot, plan.file_name, entry.size, entry.sha256) else None


def volume_store(plan: Plan, target: Target) -> TargetVolumes:
    """Return the store through which a build sends each finished volume to the target."""
    return TargetVolumes(target, guards_of(plan, replace=False))


def publish_built(plan: Plan, built: Built, target: Target, *, replace: bool = False) -> Published:
    """Commit a finished build's root file and catalogue entry to the target, which has its volumes already."""
    file = plan.file_name
    with unpinned_if_refused(plan):
        pending = pending_archive(plan, entry_of(plan, built), built, replace=replace)
        result = commit_archives(target, [pending], f"Publish {file}")
    return _update_description(plan, target, result.snapshot, result.entries[file], changed=file in result.new)


@contextmanager
def unpinned_if_refused(plan: Plan) -> Iterator[None]:
    """Make the next run look at the source afresh if a guard refuses the archive inside this block.

    An unfinished build stays pinned to its source's commit, so that it can resume. A refused build must not stay
    pinned, or a mended source would never be seen.
    """
    try:
        yield
    except ReplacementRefusedError:
        unpin_commit(plan)
        plan.reuse.distrust_work()
        raise


def pending_archive(plan: Plan, entry: CatalogueEntry, built: Built | None, *, replace: bool) -> PendingArchive:
    """Return the archive with all that its commit needs. `built` is None if the target has the root file already."""
    guards = guards_of(plan, replace=replace)
    root = built.root if built else None
    keep = parse_duration(plan.manifest.publish.keep)
    purges = plan.context.erased.purges if plan.context.erased else frozenset()
    # A build writes each file aside and renames it, so a hard link to the root file never sees a change.
    return PendingArchive(entry, guards, root, key_of(plan), keep, may_link=True, purges=purges)


def guards_of(plan: Plan, *, replace: bool) -> Guards:
    """Return the guards for the planned archive. Either `replace` or the manifest may allow a replacement."""
    settings = plan.manifest.publish
    return Guards(plan.file_name, settings.public, replace or settings.replace, plan.listed, plan.previous.sha256)


def _update_description(
    plan: Plan, target: Target, snapshot: Snapshot, entry: CatalogueEntry, *, changed: bool
) -> Published:
    """Bring a published archive's description, licence, credit, report and stale flag up to date, and return it.

    These can change while the archive's bytes do not. No commit is made if all of them are as the manifest asks.
    `changed` says whether this run published new bytes, and is only passed on to the result.
    """
    file = plan.file_name
    report_path = report_name(file)
    # A report shows samples in clear, so an encrypted archive never gets one.
    wants_report = plan.manifest.quality.report == "publish" and not entry.encrypted
    new_entry = copy_with(with_card_text(plan.manifest, entry), report=wants_report)
    if not entry.encrypted and is_stale(read_catalogue(snapshot), file):
        # The plain copy has just been compared with its source, so it is up to date.
        new_entry = copy_with(new_entry, stale=False)
    lacks_report = wants_report and not (entry.report and report_path in snapshot.sizes())
    if new_entry == entry and not lacks_report:
        return publish_result(snapshot, file, entry, key_of(plan), changed=changed)
    report = None
    if lacks_report:
        report = report_page(snapshot.address(file), plan.manifest.quality.thorough)

    def describe(latest: Snapshot) -> Change:
        """Return the change that writes the new entry and the report, or none if the entry has changed meanwhile."""
        guards = guards_of(plan, replace=False)
        guards.check_audience(latest)
        if read_catalogue(latest).archives.get(file) != entry:
            return Change("")
        report_exists = report_path in latest.sizes()
        if report is not None and report_exists and not entry.report:
            raise PublishError(
                f"{latest.address(report_path)} is not ours, so {file} is published without its report. Move it."
            )
        change = Change(f"Describe {file}")
        if report is not None and not report_exists:
            change.texts[report_path] = report
        change.texts.update(texts_with(latest, {file: new_entry}))
        if report_exists and entry.report and not wants_report:
            change.removals.append(report_path)
        return change

    return publish_result(target.commit(describe), file, new_entry, key_of(plan), changed=changed)


def report_page(address: str, thorough: bool) -> bytes:
    """Return the HTML of the quality report on the archive at `address`."""
    import nra_reader
    from nra_writer.quality.report import make_report, render_html

    with nra_reader.open(address) as archive:
        return render_html(make_report(archive, name=address.rpartition("/")[2], thorough=thorough)).encode()
