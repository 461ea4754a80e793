"""What a build will do: the source's shards, and a signature of everything that each one's result depends on."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from blake3 import blake3
from msgspec import Struct, field, msgpack, to_builtins
from msgspec.structs import astuple, fields, replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.format.crypto import Crypto
from nra_reader.format.head import FIRST_VERSION
from nra_reader.format.keys import Key
from nra_reader.format.records import Naming
from nra_reader.threads import MAX_THREADS, usable_cores
from nra_reader.units import parse_size
from nra_writer.manifest import Manifest
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.manifest.schema import ArchiveSettings
from nra_writer.manifest.source import SourceSettings
from nra_writer.pipeline.dependencies import read_dependencies
from nra_writer.pipeline.erased import Erased
from nra_writer.pipeline.reuse import Reuse, force_next_run, read_reuse
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.held_keys import find_key
from nra_writer.pipeline.state.mirror import bucket_of
from nra_writer.pipeline.state.receipts import ShortReceipt
from nra_writer.pipeline.state.record_log import RecordLog, printable
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.quality.duplicates import policy
from nra_writer.sample import Notice, Reject
from nra_writer.sources import list_source, python
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.cuts import GROUPED_ROWS_A_FILE, Room
from nra_writer.transforms import pinned
from nra_writer.usercode.code import UserCode, prepare
from nra_writer.writer.volume import Overview

_DEFAULT_BUDGET_IN_VOLUMES = 4
_SMALLEST_DEFAULT_BUDGET = 4_000_000_000


class BuildContext(Struct, frozen=True):
    """What every step of a build needs to know. It holds no key."""

    work: WorkFolder
    source: SourceSettings
    normalize: NormalizeSettings
    archive: ArchiveSettings
    fingerprints: bool
    key_fingerprint: str | None
    naming: Naming
    threads: int
    transform: UserCode | None = None
    source_code: UserCode | None = None
    # Whether a first pass also takes what the thorough search for copies needs.
    thorough: bool = False
    # The samples that were purged from the target, if any were.
    erased: Erased | None = None

    @property
    def converts(self) -> bool:
        """Whether a sample may be stored with other content than its source gives."""
        return self.transform is not None or self.normalize != NormalizeSettings(self.normalize.check)

    def crypto(self) -> Crypto:
        if self.key_fingerprint is None:
            return Crypto(None)
        return Crypto(find_key(self.key_fingerprint, self.archive.key))


class ShardTask(Struct, frozen=True):
    """One shard to convert."""

    shard: Shard
    # A hash of the shard's version and of the settings that its part depends on.
    cache_key: str
    # In a trial, the most samples to take.
    take: int | None = None
    # From a first pass: the rows to leave out, and why.
    drops: dict[int, str] = field(default_factory=dict)
    # Stands for the context's `erased`, if it has any.
    erased: str = ""

    @property
    def signature(self) -> str:
        key = signature_of(self.cache_key, self.erased) if self.erased else self.cache_key
        return signature_of(key, self.take, self.drops) if self.take or self.drops else key


class Previous(Struct, frozen=True):
    """What a build takes over from the archive that it replaces."""

    # Its root file, beside which the volumes lie.
    address: str = ""
    label_names: list[str] = field(default_factory=list)
    volumes: list[ShortReceipt] = field(default_factory=list)
    layout: Literal["", "unreadable", "one volume", "filled in turn", "cut by name"] = ""
    # Of its root file, where a catalogue lists it.
    sha256: str = ""
    # The digests of all of its volumes.
    volume_digests: frozenset[bytes] = frozenset()
    # How its source was read, as `Listing.reading`.
    reading: bytes = b""


_NO_PREVIOUS = Previous()


class Plan(Struct, frozen=True):
    manifest: Manifest
    work: Path
    listing: Listing
    limit: int | None
    key_fingerprint: str | None
    file_name: str
    # Equal for two plans when the source's files, the settings and the key are. Library versions do not count.
    recipe: str
    context: BuildContext
    tasks: list[ShardTask]
    reuse: Reuse
    # For a source that can be read only once, the tasks after those.
    later_tasks: Iterator[ShardTask] | None = None
    previous: Previous = _NO_PREVIOUS
    # It decides shards and made-up keys too, so a rebuild must know it.
    may_cut_by_name: bool = False
    # The moment before the source was listed.
    listed: datetime | None = None

    @property
    def cuts_by_name(self) -> bool:
        """Otherwise volumes are filled in turn, and each depends on all before it."""
        return any(task.shard.starts_volume for task in self.tasks[1:])

    @property
    def label_names(self) -> list[str]:
        names: list[str] = printable(self.listing.features.get(self.listing.label_field or "", {}).get("names", []))
        return names

    @property
    def volume_size(self) -> int:
        return parse_size(self.manifest.archive.volume_size)

    @property
    def disk_budget(self) -> int:
        stated = self.manifest.run.disk_budget
        default = max(_DEFAULT_BUDGET_IN_VOLUMES * self.volume_size, _SMALLEST_DEFAULT_BUDGET)
        return parse_size(stated) if stated else default

    @property
    def needs_first_pass(self) -> bool:
        """Leaks that are to fail the build are looked for before anything is dropped, or dropping would hide them."""
        quality, drops_duplicates = self.manifest.quality, self.manifest.archive.drop_duplicates != "none"
        return policy.needs_first_pass(quality) or (quality.leaks == "fail" and drops_duplicates)

    def listing_log(self) -> RecordLog:
        remarks = RecordLog("")
        for remark in self.listing.remarks:
            remarks.add(remark)
        remarks.tally.dropped = self.listing.dropped
        return remarks

    def overview(self) -> Overview:
        return Overview(printable(self.listing.features), self.listing_log().rejects, self.listing.dropped)


class _Unfinished(Struct):
    source: str
    commit: str
    # As `Previous.sha256`.
    follows: str | None = None


def plan_build(
    manifest: Manifest,
    work: Path,
    key: Key | None,
    *,
    limit: int | None = None,
    exclude: Sequence[Path | str] = (),
    listing: Listing | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    previous: Previous = _NO_PREVIOUS,
    cut_by_name: bool = True,
    reading: int | None = None,
) -> Plan:
    """List the source. It writes nothing. `exclude` are paths of the build's own that may lie inside the source.

    A program may give its own `listing` and `transform`, in place of the manifest's.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"A trial of {limit} samples holds nothing. Give --limit a number above zero.")
    if manifest.archive.encrypt and key is None:
        raise UsageError(f"{manifest.name} is to be encrypted, and no key was given. Run `nra-pipeline keygen`.")
    fingerprint = key.fingerprint if key and manifest.archive.encrypt else None
    folder = work_at(work.absolute(), fingerprint, manifest.archive.key)
    named: dict[str, Any] = manifest.code | ({"transform": transform} if transform else {})
    run = os.urandom(16).hex()
    code = {key: prepare(value, key, manifest.python_path or (), run) for key, value in named.items()}
    reuse = _reuse_for(manifest, folder, code, listing, exclude)
    if not reuse.allows_finished_work:
        previous = replace(previous, volumes=[])
    rows_a_file = GROUPED_ROWS_A_FILE if manifest.archive.rows == "grouped" else 1
    room: Room | None = Room(parse_size(manifest.archive.volume_size), rows_a_file=rows_a_file)
    is_first_build = not previous.address
    if not cut_by_name or limit or (is_first_build and not reuse.starts_afresh and _was_filled_in_turn(folder)):
        room = None
    listed = datetime.now(UTC)
    listing = listing or _list(manifest, folder, exclude, code.get("source.kind"), room, previous, reading)
    _allow_for_changed_samples(listing, manifest, code)
    normalize, fingerprints = pinned(manifest.normalize), manifest.quality.fingerprints
    naming = Naming(listing.label_field, listing.label_in_ids, listing.split_in_ids and manifest.source.key is None)
    threads = min(manifest.run.workers or usable_cores(), MAX_THREADS)
    context = BuildContext(
        folder,
        manifest.source,
        normalize,
        manifest.archive,
        fingerprints,
        fingerprint,
        naming,
        threads,
        code.get("transform"),
        code.get("source.kind"),
        manifest.quality.thorough,
    )

    # Where the source lies, and which of its files are taken, shows in the shards themselves.
    how = replace(manifest.source, path="", revision=None, include=None, exclude=None, splits=None, archive_key=None)
    settings = signature_of(FIRST_VERSION, _set(how), _set(normalize), fingerprints, fingerprint, astuple(naming))
    if manifest.archive.rows != "files":
        settings = signature_of(settings, manifest.archive.rows)
    if code or reuse.dependencies:
        settings = signature_of(settings, reuse.signature)

    def task_of(shard: Shard) -> ShardTask:
        return ShardTask(shard, signature_of(settings, shard.name, shard.kind, shard.split, shard.version))

    tasks, later = list(map(task_of, listing.shards)), map(task_of, listing.stream) if listing.stream else None
    archive = replace(manifest.archive, key=None, opaque_names=manifest.archive.hides_names or None)
    quality = replace(manifest.quality, report="none")
    everything_else = _set(archive), _set(quality), _set(manifest.expect), manifest.max_rejected
    rejects = [(remark.key, remark.reason) for remark in listing.remarks if isinstance(remark, Reject)]
    recipe = signature_of([task.cache_key for task in tasks], everything_else, listing.features, rejects, limit)
    file_name = file_name_of(manifest, limit)
    return Plan(
        manifest,
        folder.path,
        listing,
        limit,
        fingerprint,
        file_name,
        recipe,
        context,
        tasks,
        reuse,
        later,
        previous,
        bool(room),
        listed=listed,
    )


def without_erased(plan: Plan, erased: Erased) -> Plan:
    """The recipe stays, since a purged archive is still up to date. No part from before is reused."""
    signature = signature_of(sorted(erased.hashes), erased.source_version)
    if erased.marks:
        signature = signature_of(signature, msgpack.encode(sorted(erased.marks)))
    tasks = [replace(task, erased=signature) for task in plan.tasks]
    return replace(plan, context=replace(plan.context, erased=erased), tasks=tasks)


def force_rebuild(work: Path) -> None:
    """Make the next plan in this work folder redo all of the work. The caller holds the folder's lock."""
    force_next_run(work_at(work.absolute()))


def _reuse_for(
    manifest: Manifest,
    folder: WorkFolder,
    code: dict[str, UserCode],
    listing: Listing | None,
    exclude: Sequence[Path | str],
) -> Reuse:
    dependencies = None
    if manifest.dependencies is not None:
        dependencies = read_dependencies(manifest.dependencies, [folder.path, *exclude])
    versions = {key: one.version for key, one in code.items()}
    signature = signature_of(versions, dependencies.version if dependencies else None)
    has_code = bool(code) or (listing is not None and python.runs_code(listing))
    return read_reuse(folder, signature, has_code, dependencies)


def file_name_of(manifest: Manifest, limit: int | None) -> str:
    name = manifest.archive.name or manifest.name
    return manifest.file_name.replace(name, f"{name}-first{limit}", 1) if limit else manifest.file_name


def _was_filled_in_turn(folder: WorkFolder) -> bool:
    """An unfinished first build carries on as it began."""
    return folder.volume_file(0, "names") in folder.sizes(folder.volumes)


def work_at(path: Path, key_fingerprint: str | None = None, key_name: str | None = None) -> WorkFolder:
    if address := bucket_of(path):
        from nra_writer.pipeline.state.bucket_work import BucketWorkFolder
        from nra_writer.pipeline.state.lease import lease_over

        return BucketWorkFolder(path, address, key_fingerprint, key_name, lease_over(address))
    return WorkFolder(path)


def _list(
    manifest: Manifest,
    folder: WorkFolder,
    exclude: Sequence[Path | str],
    code: UserCode | None,
    room: Room | None,
    previous: Previous,
    reading: int | None,
) -> Listing:
    listed = partial(
        list_source,
        manifest.source,
        exclude=[folder.path, *exclude],
        code=code,
        room=room,
        known_classes=previous.label_names,
        reading=reading,
        earlier_reading=previous.reading,
    )
    folder.pull([folder.pinned_commit])
    unfinished = receipts.load(folder.pinned_commit, _Unfinished)
    # Once another build has published, the old commit would put older data over its archive.
    is_overtaken = unfinished and unfinished.follows not in (None, previous.sha256)
    if unfinished and unfinished.source == _which_source(manifest) and not is_overtaken:
        # The commit may be gone, as it is after a repo's history has been squashed.
        with suppress(SourceError):
            return listed(commit=unfinished.commit)
    return listed()


def _allow_for_changed_samples(listing: Listing, manifest: Manifest, code: dict[str, UserCode]) -> None:
    if "transform" in code:
        # It may change keys and labels, or make labels, and then the files' ids no longer tell them.
        listing.label_in_ids = listing.split_in_ids = False
        listing.label_field = listing.label_field or (None if manifest.source.label is False else "label")
    if manifest.normalize.tokens:
        listing.label_field, listing.features, listing.split_in_ids = None, {}, False
    unversioned = "code that holds something which cannot be pickled, so its finished work is never reused"
    listing.remarks += [Notice(key, unversioned) for key, one in code.items() if not one.is_versioned]


def pin_commit(plan: Plan) -> None:
    """Until the build is cleaned up, a rerun lists this same commit, wherever the branch has moved."""
    if plan.listing.commit:
        unfinished = _Unfinished(_which_source(plan.manifest), plan.listing.commit, plan.previous.sha256)
        receipts.save(plan.context.work.pinned_commit, unfinished)
        plan.context.work.push([plan.context.work.pinned_commit])


def unpin_commit(plan: Plan) -> None:
    plan.context.work.remove([plan.context.work.pinned_commit])


def clean_up(plan: Plan) -> None:
    """After publishing. The remarks stay, and so do the receipts of several volumes, for a source that grows."""
    work = plan.context.work
    work.remove_unsealed()
    work.remove([work.run_record])
    unpin_commit(plan)
    for folder in (work.downloads, work.parts, work.first_pass):
        work.clear(folder)
    if plan.reuse.has_unknown_inputs or not work.has_several_volumes():
        work.clear(work.volumes)
    work.remove(path for path in work.sizes(work.volumes) if path.suffix == ".nra")
    work.abort_uploads()


def signature_of(*inputs: Any) -> str:
    return blake3(ascii(inputs).encode()).hexdigest(16)


def _which_source(manifest: Manifest) -> str:
    return signature_of(manifest.source.paths, manifest.source.revision)


def _set(settings: Struct) -> dict[str, Any]:
    """Only what differs from its default, so that a later version's new keys change no signature."""
    changed = {}
    for key in fields(settings):
        value = getattr(settings, key.name)
        if value != (key.default_factory() if callable(key.default_factory) else key.default):
            changed[key.name] = _set(value) if isinstance(value, Struct) else to_builtins(value)
    return dict(sorted(changed.items()))
