"""What a release would do: its archives, which of them need building, and whether the tag is free."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec import Struct
from msgspec.structs import replace as copy_with

from nra_reader.errors import PublishError, UsageError
from nra_reader.format.keys import Key, MissingKeyError, writing_key
from nra_reader.storage.addresses import is_remote
from nra_reader.storage.base import PREVIOUS
from nra_reader.units import format_size
from nra_writer.held_keys import hold_key
from nra_writer.manifest import Manifest, load_manifest
from nra_writer.manifest.base import Name
from nra_writer.manifest.load import find, load_yaml
from nra_writer.manifest.release import Release, ReleaseDestination
from nra_writer.pipeline.plan import Plan
from nra_writer.publish.builds import check_files, check_plan, current_entry, entry_of_same_recipe, guards_of, plan_for
from nra_writer.publish.catalogue.entries import with_card_text
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import at_commit
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, ReleaseRecord
from nra_writer.publish.guards import refuse_if_public
from nra_writer.publish.targets.base import Snapshot, Target

KeyFor = Callable[[Manifest], Key]

# In a tag, this placeholder stands for today's date, and asks for a new release only if something has changed.
DATE = "{date}"

# A tag must obey git's rules for a ref, and in a folder it must not collide with the target's own files.
_UNFIT_TAG = re.compile(
    rf"main|head|{PREVIOUS}|[0-9a-f]{{40}}|.*\.\..*|.*\.(|lock|nra|volumes|md|json|html)", re.IGNORECASE
)
# In a preview, this key stands for the one that a real run would create. It encrypts nothing.
_UNMADE_KEY = Key(os.urandom(32))


class PlannedArchive(Struct):
    """One archive of a planned release."""

    plan: Plan
    # The archive's catalogue entry if the target holds it already, or None if it has to be built.
    current: CatalogueEntry | None


class ReleasePlan(Struct):
    """What making a release would take: its tag, its archives, and the earlier release that it follows or repeats."""

    tag: str
    steps: list[PlannedArchive]
    snapshot: Snapshot
    # The latest release of the same name.
    previous: ReleaseRecord | None
    # The release's record, if the tag holds exactly this release already. `snapshot` is then the tag's.
    existing: ReleaseRecord | None
    # A release of the same recipes, whose code has no `depends_on`. Only building shows whether this one repeats it.
    may_repeat: "ReleasePlan | None" = None


class PreviewedArchive(Struct):
    """What a release would do with one archive: whether it is built, and how it differs from the last release."""

    file: str
    build: bool
    source_bytes: int
    source_commit: str | None
    change: str


class ReleasePreview(Struct):
    """The result of a release's dry run."""

    name: str
    tag: str
    target: str
    already_released: bool
    previous: str | None
    archives: list[PreviewedArchive]
    removed: list[str]

    def __str__(self) -> str:
        if self.already_released:
            return f"{self.target} has the release {self.name} as {self.tag} already. There is nothing to do."
        lines = [f"Would release {self.name} as {self.tag} to {self.target}. Nothing was built or changed."]
        for archive in self.archives:
            work = f"build from {format_size(archive.source_bytes)}" if archive.build else "keep what is published"
            line = f"  {archive.file}: {work}"
            if self.previous:
                line += f"; since {self.previous}: {archive.change}"
            lines.append(line)
        lines += [f"  {file}: no longer in the release" for file in self.removed]
        return "\n".join(lines)


def load_release(name_or_path: str | Path) -> Release:
    """Load a release file by its name or path. Relative paths in it are resolved against the file's folder."""
    path = find(name_or_path, "releases")
    release = load_yaml(path, Release)

    def resolve(text: str) -> str:
        return os.path.join(path.parent, os.path.expanduser(text))

    members = []
    for member in release.archives:
        # A manifest is given either by a path, or by a bare name that is looked up later.
        is_path = re.search(r"/|\.ya?ml\Z", member.manifest, re.IGNORECASE)
        if is_path:
            member = copy_with(member, manifest=resolve(member.manifest))
        members.append(member)
    to = release.publish.to
    if to and not is_remote(to):
        to = resolve(to)
    return copy_with(release, archives=members, publish=ReleaseDestination(to))


def manifests_of(release: Release) -> list[Manifest]:
    """Return a manifest for each archive of the release. A plain copy comes right after its encrypted original.

    Raise UsageError if two of the archives would have the same file name, whatever its case.
    """
    manifests = []
    for member in release.archives:
        manifest = load_manifest(member.manifest)
        if member.public:
            manifest = copy_with(manifest, publish=copy_with(manifest.publish, public=True))
        manifests.append(manifest)
        if member.plain_copy and manifest.archive.encrypt:
            archive = copy_with(manifest.archive, encrypt=False, key=None, opaque_names=None)
            manifests.append(copy_with(manifest, archive=archive))
    files = [manifest.file_name.lower() for manifest in manifests]
    repeated_files = sorted({file for file in files if files.count(file) > 1})
    if repeated_files:
        raise UsageError(
            f"The release {release.name} makes {repeated_files[0]} twice. List each manifest once, with its own name."
        )
    return manifests


def check_tag(tag: str) -> None:
    """Raise UsageError unless `tag` can serve both as a git tag and as a folder's name in a target."""
    try:
        if not _UNFIT_TAG.fullmatch(msgspec.convert(tag, Name)):
            return
    except msgspec.ValidationError:
        pass
    raise UsageError(f"{tag!r} cannot be a tag. Choose one such as v1 or 2026-01, of letters, digits, dots and dashes.")


def plan_release(
    release: Release,
    tag: str,
    target: Target,
    work: Path,
    key_for: KeyFor,
    *,
    exclude: Sequence[Path],
    replace: bool,
    dry_run: bool,
    limit: int | None = None,
) -> ReleasePlan:
    """Plan each archive of a release, choose its tag, and raise whatever can be refused before a build.

    If the release exists already, the result has `existing` set and no steps. A tag with `{date}` repeats the last
    release if nothing has changed, and otherwise takes today's date, with `.2`, `.3` and so on if that is taken.
    """
    is_dated = DATE in tag
    tag = tag.replace(DATE, datetime.now(UTC).strftime("%Y-%m-%d"))
    check_tag(tag)
    manifests = manifests_of(release)
    target.check_access(create=not dry_run)
    snapshot = target.snapshot()
    catalogue = check_files(snapshot)
    refuse_if_public(snapshot, [manifest.file_name for manifest in manifests if not manifest.publish.public])
    plans = list(_plans(target, manifests, work, key_for, [*exclude, *own_paths(target, work)], limit))
    previous = last_release(release.name, catalogue, target)
    same_release = None
    if is_dated:
        if previous:
            last = _existing_release(release, previous.tag, plans, target.tagged(previous.tag))
            if last and _has_same_card_text(release, plans, last):
                same_release = last
        tag = _free_tag(target, tag)
        check_tag(tag)
    else:
        tagged = target.tagged(tag)
        # A run that was killed after its tag was made may be repeated. Any other use of a taken tag is refused.
        same_release = _existing_release(release, tag, plans, tagged)
        if tagged and not same_release:
            raise taken_tag_error(target, tag)
    if same_release and all(plan.reuse.allows_finished_work for plan in plans):
        return same_release
    for plan in plans:
        check_plan(plan, snapshot, catalogue, replace=replace)
        # A release can be rebuilt from its manifests, so it never takes an archive that was edited by hand.
        guards_of(plan, replace=replace).check_edits(snapshot, catalogue.archives.get(plan.file_name), plan.edits)
    steps = [
        PlannedArchive(plan, None if plan.discards_edits else current_entry(plan, snapshot, catalogue))
        for plan in plans
    ]
    return ReleasePlan(tag, steps, snapshot, previous, None, may_repeat=same_release)


def _free_tag(target: Target, tag: str) -> str:
    """Return the first of `TAG`, `TAG.2`, `TAG.3` and so on that the target does not have."""
    numbered_tags = (f"{tag}.{number}" for number in count(2))
    return next(name for name in chain([tag], numbered_tags) if not target.tagged(name))


def taken_tag_error(target: Target, tag: str) -> PublishError:
    """Return the error for a release whose tag exists with other contents."""
    return PublishError(
        f"{target.address} has {tag} already, with other contents, and a tag never moves. Choose another."
    )


def last_release(name: str, catalogue: Catalogue, target: Target) -> ReleaseRecord | None:
    """Return the record of the latest release of this name whose tag exists, or None.

    A record without its tag belongs to a release that was cut short.
    """
    tags = target.tags()
    return next((record for record in reversed(catalogue.releases) if record.name == name and record.tag in tags), None)


def preview_release(
    release: Release,
    tag: str,
    target: Target,
    *,
    may_create_key: bool = False,
    replace: bool = False,
    exclude: Sequence[Path] = (),
) -> ReleasePreview:
    """Return what making the release would build and change. It lists each source, and writes nothing."""

    def key_for(manifest: Manifest) -> Key:
        """Return the manifest's encryption key, or a stand-in if a real run would create that key."""
        try:
            return writing_key(manifest.archive.key, may_create=False)
        except MissingKeyError:
            if may_create_key:
                hold_key(_UNMADE_KEY)
                return _UNMADE_KEY
            raise

    with TemporaryDirectory() as work:
        planned = plan_release(
            release, tag, target, Path(work), key_for, exclude=exclude, replace=replace, dry_run=True
        )
    previous_archives = planned.previous.archives if planned.previous else {}
    archives = []
    for step in planned.steps:
        file = step.plan.file_name
        listing = step.plan.listing
        if file not in previous_archives:
            change = "new"
        elif step.current:
            change = "unchanged" if step.current.sha256 == previous_archives[file].sha256 else "changed"
        else:
            change = "known once it is built"
        size = sum(shard.size for shard in listing.shards)
        archives.append(PreviewedArchive(file, step.current is None, size, listing.commit, change))
    removed = sorted(previous_archives.keys() - {archive.file for archive in archives})
    previous = planned.previous.tag if planned.previous else None
    return ReleasePreview(
        release.name, planned.tag, target.address, planned.existing is not None, previous, archives, removed
    )


def own_paths(target: Target, work: Path) -> list[Path]:
    """Return the work folder, and the target if it is a folder, so that a source around them can leave them out."""
    return [work] if target.remote else [work, Path(target.address)]


def _plans(
    target: Target, manifests: list[Manifest], work: Path, key_for: KeyFor, exclude: Sequence[Path], limit: int | None
) -> Iterator[Plan]:
    """Yield the plan of each manifest's build, each with a work folder of its own under `work`."""
    commits: dict[bytes, str] = {}
    for manifest in manifests:
        # A plain copy is of the same commit as its original, however the source's branch moves.
        source = msgspec.json.encode(manifest.source)
        key = key_for(manifest) if manifest.archive.encrypt else None
        folder = work / manifest.file_name.removesuffix(".nra")
        plan = plan_for(target, at_commit(manifest, commits.get(source)), folder, key, limit=limit, exclude=exclude)
        if plan.listing.commit:
            commits[source] = plan.listing.commit
        yield plan


def _has_same_card_text(release: Release, plans: list[Plan], earlier: ReleasePlan) -> bool:
    """Return whether an existing release has the same descriptions, licences, credits and reader URL as this one.

    Where no builds run on a schedule, only a new release brings a corrected licence or credit to the card.
    """
    record = earlier.existing
    assert record
    entries = read_catalogue(earlier.snapshot).archives
    if record.description != release.description or (record.reader_url or None) != release.reader_url:
        return False
    return all(with_card_text(plan.manifest, entries[plan.file_name]) == entries[plan.file_name] for plan in plans)


def _existing_release(release: Release, tag: str, plans: list[Plan], tagged: Snapshot | None) -> ReleasePlan | None:
    """Return a plan with nothing to do if the tag holds this release, built by the same recipes, or else None.

    `tagged` is the tag's snapshot, or None if there is no such tag.
    """
    if tagged is None:
        return None
    # On the Hub, a tag made during a purge lists that purge as unfinished for good, so the tag's erasures are ignored.
    catalogue = copy_with(read_catalogue(tagged), erasures=[])
    record = catalogue.release(tag)
    if record is None or record.name != release.name:
        return None
    if record.archives.keys() != {plan.file_name for plan in plans}:
        return None
    if not all(entry_of_same_recipe(plan, tagged, catalogue) for plan in plans):
        return None
    return ReleasePlan(tag, [], tagged, None, record)
