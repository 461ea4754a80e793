"""Making a build's plan: listing the source, and signing each shard with all that its part depends on."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import astuple, replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.extras import require
from nra_reader.format.head import FIRST_VERSION
from nra_reader.format.keys import Key
from nra_reader.format.records import Naming
from nra_reader.threads import MAX_THREADS, usable_cores
from nra_reader.units import parse_size
from nra_writer.edit_record import without_columns
from nra_writer.manifest import Manifest
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.pipeline.changes import changes_of
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.dependencies import read_dependencies
from nra_writer.pipeline.pinning import pinned_commit
from nra_writer.pipeline.plan import NO_PREVIOUS, Plan, Previous
from nra_writer.pipeline.reuse import Reuse, read_reuse
from nra_writer.pipeline.signatures import non_default_settings, signature_of
from nra_writer.pipeline.state.places import work_at
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.sample import Notice, Reject
from nra_writer.sources import list_source, python
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.cuts import GROUPED_ROWS_A_FILE, Room
from nra_writer.transforms import pinned
from nra_writer.usercode.code import UserCode, prepare


def plan_build(
    manifest: Manifest,
    work: Path,
    key: Key | None,
    *,
    limit: int | None = None,
    exclude: Sequence[Path | str] = (),
    listing: Listing | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    previous: Previous = NO_PREVIOUS,
    cut_by_name: bool = True,
    reading: int | None = None,
) -> Plan:
    """List the manifest's source, and return the plan of its build. Nothing is written.

    `exclude` names the build's own paths, which may lie inside the source. A program may give its own `listing` and
    `transform` in place of the manifest's. `reading` chooses among the readings that a refusal offered.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"A trial of {limit} samples holds nothing. Give --limit a number above zero.")
    if manifest.archive.encrypt and key is None:
        raise UsageError(f"{manifest.name} is to be encrypted, and no key was given. Run `nra-pipeline keygen`.")
    key_fingerprint = key.fingerprint if key and manifest.archive.encrypt else None
    folder = work_at(work.absolute(), key_fingerprint, manifest.archive.key)
    code = _prepare_code(manifest, transform)
    reuse = _reuse_for(manifest, folder, code, listing, exclude)

    room = None
    if cut_by_name and not limit and not _resumes_filling_in_turn(folder, reuse, previous):
        rows_a_file = GROUPED_ROWS_A_FILE if manifest.settled_archive.rows == "grouped" else 1
        room = Room(parse_size(manifest.archive.volume_size), rows_a_file=rows_a_file)
    listed = datetime.now(UTC)
    if listing is None:
        listing = _list(manifest, folder, exclude, code.get("source.kind"), room, previous, reading)
        if room is None and listing.shards[0].kind == "archive":
            # An archive is never cut by names, but its shards follow the volume size in every run.
            volume_room = Room(parse_size(manifest.archive.volume_size))
            listing = _list(manifest, folder, exclude, None, volume_room, previous, reading)
    _allow_for_changed_samples(listing, manifest, code)
    if listing.has_videos and manifest.normalize.check != "none":
        require("av", f"Checking the videos of {listing.origin}, which `--check none` leaves out,")

    split_in_ids = listing.split_in_ids and manifest.source.key is None
    context = BuildContext(
        work=folder,
        source=manifest.source,
        normalize=pinned(manifest.normalize),
        archive=manifest.settled_archive,
        fingerprints=manifest.quality.fingerprints,
        key_fingerprint=key_fingerprint,
        naming=Naming(listing.label_field, listing.label_in_ids, split_in_ids),
        threads=min(manifest.run.workers or usable_cores(), MAX_THREADS),
        transform=code.get("transform"),
        source_code=code.get("source.kind"),
        thorough=manifest.quality.thorough,
        features=listing.features,
    )
    settings = _settings_signature(context)
    if code or reuse.dependencies:
        settings = signature_of(settings, reuse.signature)
    if code and listing.features:
        # The labels that the user's code gives are checked against the classes, and numbered by them.
        settings = signature_of(settings, listing.features)

    def task_of(shard: Shard) -> ShardTask:
        return ShardTask(shard, signature_of(settings, shard.name, shard.kind, shard.split, shard.version))

    tasks = [task_of(shard) for shard in listing.shards]
    later_tasks = map(task_of, listing.stream) if listing.stream else None
    recipe = _recipe(manifest, listing, tasks, limit)
    changes = changes_of(manifest, reuse.dependencies)
    return Plan(
        manifest=manifest,
        work=folder.path,
        listing=listing,
        limit=limit,
        key_fingerprint=key_fingerprint,
        file_name=file_name_of(manifest, limit),
        recipe=signature_of(recipe, changes.signature) if changes else recipe,
        context=context,
        tasks=tasks,
        reuse=reuse,
        later_tasks=later_tasks,
        previous=previous,
        may_cut_by_name=room is not None,
        listed=listed,
        changes=changes,
    )


def file_name_of(manifest: Manifest, limit: int | None) -> str:
    """Return the archive's file name. A trial's name has its limit in it, so that it replaces no whole archive."""
    if not limit:
        return manifest.file_name
    name = manifest.archive.name or manifest.name
    return manifest.file_name.replace(name, f"{name}-first{limit}", 1)


def _prepare_code(manifest: Manifest, transform: Callable[[Any], Any] | str | None) -> dict[str, UserCode]:
    """Return the user's code, ready to be sent to workers, by the setting that names it."""
    code_by_setting: dict[str, Any] = dict(manifest.code)
    if transform:
        code_by_setting["transform"] = transform
    run_id = os.urandom(16).hex()
    python_path = manifest.python_path or ()
    return {setting: prepare(code, setting, python_path, run_id) for setting, code in code_by_setting.items()}


def _reuse_for(
    manifest: Manifest,
    folder: WorkFolder,
    code: dict[str, UserCode],
    listing: Listing | None,
    exclude: Sequence[Path | str],
) -> Reuse:
    """Return what this run may reuse, given the versions of the user's code and of the files that it depends on."""
    dependencies = None
    dependencies_version = None
    if manifest.dependencies is not None:
        dependencies = read_dependencies(manifest.dependencies, [folder.path, *exclude])
        dependencies_version = dependencies.version
    code_versions = {setting: user_code.version for setting, user_code in code.items()}
    has_code = bool(code) or (listing is not None and python.runs_code(listing))
    return read_reuse(folder, signature_of(code_versions, dependencies_version), has_code, dependencies)


def _resumes_filling_in_turn(folder: WorkFolder, reuse: Reuse, previous: Previous) -> bool:
    """Return whether an unfinished first build has filled volumes in turn. Such a build carries on as it began."""
    if previous.address or reuse.starts_afresh:
        return False
    # Under a root, only volumes that are filled in turn are numbered from zero.
    return folder.volume_file(0, "names") in folder.sizes(folder.volumes)


def _list(
    manifest: Manifest,
    folder: WorkFolder,
    exclude: Sequence[Path | str],
    code: UserCode | None,
    room: Room | None,
    previous: Previous,
    reading: int | None,
) -> Listing:
    """List the manifest's source, at the commit that an unfinished build has pinned if there is one."""
    list_at = partial(
        list_source,
        manifest.source,
        exclude=[folder.path, *exclude],
        code=code,
        room=room,
        known_classes=previous.label_names,
        reading=reading,
        earlier_reading=previous.reading,
    )
    commit = pinned_commit(manifest, folder, previous)
    if commit:
        # The commit may be gone, as it is after a repo's history has been squashed.
        with suppress(SourceError):
            return list_at(commit=commit)
    return list_at()


def _allow_for_changed_samples(listing: Listing, manifest: Manifest, code: dict[str, UserCode]) -> None:
    """Take out of the listing what a transform or tokenizing may make untrue, and note code that has no version."""
    if "transform" in code or manifest.normalize != NormalizeSettings(manifest.normalize.check):
        listing.features = without_columns(listing.features)
    if "transform" in code:
        # A transform may change keys and labels, or make labels, and then the files' ids no longer tell them.
        listing.label_in_ids = False
        listing.split_in_ids = False
        if not listing.label_field:
            listing.label_field = None if manifest.source.label is False else "label"
    if code and listing.label_field and manifest.source.label_names:
        listing.features[listing.label_field] = {"type": "label", "names": manifest.source.label_names}
    if manifest.normalize.tokens:
        listing.label_field = None
        listing.features = {}
        listing.split_in_ids = False
    unversioned = "code that holds something which cannot be pickled, so its finished work is never reused"
    for setting, user_code in code.items():
        if not user_code.is_versioned:
            listing.remarks.append(Notice(setting, unversioned))


def _settings_signature(context: BuildContext) -> str:
    """Return a signature of the settings that every part depends on."""
    # Where the source lies, and which of its files are taken, shows in the shards themselves.
    source = replace(context.source, path="", revision=None, include=None, exclude=None, splits=None, archive_key=None)
    signature = signature_of(
        FIRST_VERSION,
        non_default_settings(source),
        non_default_settings(context.normalize),
        context.fingerprints,
        context.key_fingerprint,
        astuple(context.naming),
    )
    if context.archive.rows != "files":
        signature = signature_of(signature, context.archive.rows)
    return signature


def _recipe(manifest: Manifest, listing: Listing, tasks: list[ShardTask], limit: int | None) -> str:
    """Return a signature of the whole archive: of its parts, and of the settings and rules that act after them."""
    archive = manifest.settled_archive
    rows = None if archive.rows == "files" else archive.rows
    archive = replace(archive, key=None, opaque_names=archive.hides_names or None, rows=rows)
    quality = replace(manifest.quality, report="none")
    later_settings = (
        non_default_settings(archive),
        non_default_settings(quality),
        non_default_settings(manifest.expect),
        manifest.max_rejected,
    )
    rejects = [(remark.key, remark.reason) for remark in listing.remarks if isinstance(remark, Reject)]
    return signature_of([task.cache_key for task in tasks], later_settings, listing.features, rejects, limit)
