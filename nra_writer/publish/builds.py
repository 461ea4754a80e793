"""Publishing what a build makes."""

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
from nra_writer.pipeline.interfaces import Built, VolumeStore
from nra_writer.pipeline.pinning import unpin_commit
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import file_name_of, plan_build
from nra_writer.publish.catalogue.card import CARD, split_card
from nra_writer.publish.catalogue.copies import encrypted_name, is_stale, plain_name
from nra_writer.publish.catalogue.entries import Published, entry_of, published, with_words_of
from nra_writer.publish.catalogue.erasures import dataset_of, has_unfinished_purge, purges_of, without_purged
from nra_writer.publish.catalogue.history import labels_of, receipts_of
from nra_writer.publish.catalogue.inventory import differences, holds, read_catalogue, read_text
from nra_writer.publish.catalogue.provenance import key_of, provenance, reading_of, recipe_of
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.guards import Guards, ReplacementRefusedError, judged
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
    """`plan_build`, with what the target has on record for this dataset."""
    # Without access, a private repo would pass for an empty one.
    target.check_access(create=False)
    catalogue = read_catalogue(snapshot := target.snapshot())
    purges = purges_of(catalogue, dataset_of(manifest.file_name), key)
    file, key = file_name_of(manifest, limit), key if manifest.archive.encrypt else None
    previous = _previous(snapshot, catalogue, file, key)
    planned = partial(plan_build, manifest, work, key, limit=limit, exclude=exclude, previous=previous)
    build = entry.build if (entry := catalogue.archives.get(file)) else None
    # An archive whose volumes were filled in turn stays up to date until its source or its settings change.
    if build and not build.cut_by_name and recipe_of(plan := planned(cut_by_name=False)) == build.recipe:
        return without_purged(plan, purges)
    return without_purged(planned(), purges)


def _previous(snapshot: Snapshot, catalogue: Catalogue, file: str, key: Key | None) -> Previous:
    """A plain copy and its original number their labels alike, whichever was published first."""
    entry = catalogue.archives.get(file)
    previous = read_previous(snapshot.address(file), key, receipts_of(entry, key)) if entry else Previous()
    is_ours = entry and entry.key_fingerprint == (key.fingerprint if key else None)
    build = entry.build if entry and is_ours else None
    if entry and not previous.layout:
        names = labels_of(build, key) if build else []
        previous = Previous(label_names=names, layout="unreadable")
    partner = plain_name(file) if key else encrypted_name(file)
    if partner in catalogue.archives:
        names = read_previous(snapshot.address(partner), None).label_names
        if names[: len(previous.label_names)] == previous.label_names:
            previous = copy_with(previous, label_names=names)
    return copy_with(previous, sha256=entry.sha256 if entry else "", reading=reading_of(build, key) if build else b"")


def check_target(plan: Plan, target: Target, *, replace: bool = False, dry_run: bool = False) -> None:
    """Find before the build whatever would stop its publishing. A new repo is made now, unless it is a dry run."""
    target.check_access(create=not dry_run)
    judged(target, lambda snapshot: check_plan(plan, snapshot, check_files(snapshot), replace=replace))


def check_files(snapshot: Snapshot) -> Catalogue:
    """The catalogue, once it and the card are known to be fit for rewriting."""
    split_card(read_text(snapshot, CARD), snapshot.address(CARD))
    return read_catalogue(snapshot)


def check_plan(plan: Plan, snapshot: Snapshot, catalogue: Catalogue, *, replace: bool) -> None:
    guards = guards_of(plan, replace=replace)
    guards.check_audience(snapshot)
    guards.check_succession(snapshot, catalogue.archives.get(plan.file_name), plan.key_fingerprint, provenance(plan))


def already_published(plan: Plan, target: Target) -> Published | None:
    """The archive, if the target holds one made from the same source files, settings and key."""
    snapshot = target.snapshot()
    entry = current_entry(plan, snapshot, read_catalogue(snapshot))
    if entry is None:
        return None
    expire_versions(target, plan.file_name, parse_duration(plan.manifest.publish.keep))
    return _settled(plan, target, snapshot, entry, changed=False)


def current_entry(plan: Plan, snapshot: Snapshot, catalogue: Catalogue) -> CatalogueEntry | None:
    """Return the archive's entry if it is known to hold what the plan would build."""
    if not plan.reuse.allows_finished_work:
        return None
    return entry_of_same_recipe(plan, snapshot, catalogue)


def entry_of_same_recipe(plan: Plan, snapshot: Snapshot, catalogue: Catalogue) -> CatalogueEntry | None:
    entry = catalogue.archives.get(plan.file_name)
    if entry is None or entry.build is None or entry.build.recipe != recipe_of(plan):
        return None
    if has_unfinished_purge(catalogue, dataset_of(plan.file_name, entry)):
        return None
    # The Hub tells each file's hash. In a folder, reading terabytes of volumes is left to the audit.
    if differences(snapshot, entry.files(plan.file_name), hashes=snapshot.repo is not None):
        return None
    return entry if holds(snapshot, plan.file_name, entry.size, entry.sha256) else None


def volume_store(plan: Plan, target: Target) -> VolumeStore:
    return TargetVolumes(target, guards_of(plan, replace=False))


def publish_built(plan: Plan, built: Built, target: Target, *, replace: bool = False) -> Published:
    file = plan.file_name
    with unpinned_if_refused(plan):
        result = commit_archives(
            target, [pending_archive(plan, entry_of(plan, built), built, replace=replace)], f"Publish {file}"
        )
    return _settled(plan, target, result.snapshot, result.entries[file], changed=file in result.new)


@contextmanager
def unpinned_if_refused(plan: Plan) -> Iterator[None]:
    """An unfinished build keeps its source commit. A refused one must not, or a mended source would never be seen."""
    try:
        yield
    except ReplacementRefusedError:
        unpin_commit(plan)
        plan.reuse.distrust_work()
        raise


def pending_archive(plan: Plan, entry: CatalogueEntry, built: Built | None, *, replace: bool) -> PendingArchive:
    guards, root = guards_of(plan, replace=replace), built.root if built else None
    keep = parse_duration(plan.manifest.publish.keep)
    purges = plan.context.erased.purges if plan.context.erased else frozenset()
    # A build writes each file aside and renames it, so a link to one never sees a change.
    return PendingArchive(entry, guards, root, key_of(plan), keep, may_link=True, purges=purges)


def guards_of(plan: Plan, *, replace: bool) -> Guards:
    settings = plan.manifest.publish
    return Guards(plan.file_name, settings.public, replace or settings.replace, plan.listed, plan.previous.sha256)


def _settled(plan: Plan, target: Target, snapshot: Snapshot, entry: CatalogueEntry, *, changed: bool) -> Published:
    """Bring up to date what lies beside the archive: the manifest's words in the card, the report, a stale mark."""
    file, page = plan.file_name, report_name(plan.file_name)
    # A report shows samples in clear.
    wants_report = plan.manifest.quality.report == "publish" and not entry.encrypted
    wanted = copy_with(with_words_of(plan.manifest, entry), report=wants_report)
    if not entry.encrypted and is_stale(read_catalogue(snapshot), file):
        # It has just been compared with its source.
        wanted = copy_with(wanted, stale=False)
    lacks_report = wants_report and not (entry.report and page in snapshot.sizes())
    if wanted == entry and not lacks_report:
        return published(snapshot, file, entry, key_of(plan), changed=changed)
    report = {page: report_page(snapshot.address(file), plan.manifest.quality.thorough)} if lacks_report else {}

    def change(latest: Snapshot) -> Change:
        guards = guards_of(plan, replace=False)
        guards.check_audience(latest)
        listed = read_catalogue(latest).archives.get(file)
        if listed != entry:
            return Change("")
        present = page in latest.sizes()
        if report and present and not entry.report:
            raise PublishError(
                f"{latest.address(page)} is not ours, so {file} is published without its report. Move it."
            )
        texts = ({} if present else report) | texts_with(latest, {file: wanted})
        return Change(
            f"Describe {file}", texts=texts, removals=[page] if present and entry.report > wants_report else []
        )

    return published(target.commit(change), file, wanted, key_of(plan), changed=changed)


def report_page(address: str, thorough: bool) -> bytes:
    import nra_reader
    from nra_writer.quality.report import make_report, render_html

    with nra_reader.open(address) as archive:
        return render_html(make_report(archive, name=address.rpartition("/")[2], thorough=thorough)).encode()
