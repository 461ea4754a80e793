"""Lists a source as shards, and turns one shard into records. Each kind of source has a module of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import convert
from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, SourceError, UsageError
from nra_reader.field_types import objects
from nra_reader.storage.addresses import public_address
from nra_writer.edit_record import EditRecord, with_record
from nra_writer.formats import field_of
from nra_writer.manifest.source import SegmentSettings, SourceSettings
from nra_writer.sample import Blob, Notice, Record, Reject, Rows, Sample, Skip
from nra_writer.sources import custom, fields
from nra_writer.sources.base import Download, Listing, Shard, some_of
from nra_writer.sources.changes import checked_afterwards, checked_listing
from nra_writer.sources.cuts import Room, with_volume_starts
from nra_writer.sources.discovery.locate import locate
from nra_writer.sources.discovery.private import PRIVATE_RULES, source_notes
from nra_writer.sources.files import SourceFiles, drop_local_copies
from nra_writer.sources.kinds import KINDS_OF_FILES, list_by, module_of
from nra_writer.sources.segments import with_segments
from nra_writer.usercode.code import UserCode

# The classes that a user needs to write a source of their own.
__all__ = ["Blob", "Download", "Listing", "Notice", "Reject", "Sample", "Shard", "Skip"]
_CLASSES_SHOWN = 10

if TYPE_CHECKING:
    from nra_writer.sources.detection.candidate import Candidate


def list_source(
    settings: SourceSettings,
    *,
    commit: str | None = None,
    exclude: Sequence[Path | str] = (),
    code: UserCode | None = None,
    room: Room | None = None,
    known_classes: Sequence[str] = (),
    reading: int | None = None,
    earlier_reading: bytes = b"",
) -> Listing:
    """List a source's shards, by the user's own `code` if there is any, and otherwise by detecting how to read it.

    `commit` pins a source on the Hub. `exclude` are this build's own files and folders, which are passed over.
    A source that is too much for `room` is cut into volumes. Class folders keep the numbers of `known_classes`.
    `reading` picks, by its number, one of the readings that an error about an ambiguous source has offered.
    `earlier_reading` is the `Listing.reading` of the last build, which the new reading must agree with.
    """
    if code:
        found = locate(settings, commit, exclude) if settings.paths else SourceFiles([], str(settings.kind))
        return _narrowed(custom.list_shards(code, found, settings), settings)
    return decided_and_listed(
        settings,
        commit=commit,
        exclude=exclude,
        room=room,
        known_classes=known_classes,
        reading=reading,
        earlier_reading=earlier_reading,
    ).listing


class Decided(NamedTuple):
    """The reading that was chosen for a source, the files that it takes, and their listing."""

    candidate: "Candidate"
    found: SourceFiles
    listing: Listing


def decided_and_listed(
    settings: SourceSettings,
    *,
    commit: str | None = None,
    exclude: Sequence[Path | str] = (),
    room: Room | None = None,
    known_classes: Sequence[str] = (),
    reading: int | None = None,
    earlier_reading: bytes = b"",
) -> Decided:
    """Detect how to read a source, and list it that way. The arguments are those of `list_source`."""
    from nra_writer.sources import choice, recorded
    from nra_writer.sources.detection.objects import with_objects_found
    from nra_writer.sources.detection.propose import propose
    from nra_writer.sources.detection.segments import with_segments_found

    try:
        with checked_listing():
            proposals = propose(settings, commit, exclude, known_classes)
            candidate = choice.choose(proposals, settings, reading)
            found = candidate.files_in(proposals.found)
            candidate = replace(candidate, settings=with_segments_found(candidate.settings, found.files))
            record = recorded.record_of(candidate.settings, settings, reading)
            if earlier_reading:
                recorded.require_same_reading(earlier_reading, record, proposals.examples, proposals.found.origin)
            candidate = replace(candidate, settings=with_objects_found(candidate.settings, proposals.found.files))
            found.room = room
            listing = list_by(candidate.settings, settings, found)
    finally:
        drop_local_copies()
    listing.reading = record
    listing.has_videos = any(field_of(name) == "video" for name in proposals.examples)
    listing = _narrowed(listing, settings)
    if candidate.settings.segments:
        columns = candidate.settings.segments.columns
        listing.joined.append("segments from {} and {}".format(*columns))
        fields = [(settings.rename or {}).get(column, column) for column in columns]
        listing.features = with_record(listing.features, EditRecord(segment_times=fields))
    listing.read_as = choice.described(candidate, proposals.containers, listing)
    if room and candidate.settings.kind in ("table", "text", "arrays", "webdataset"):
        listing.shards = with_volume_starts(listing.shards, room)
    return Decided(candidate, found, listing)


def notes_of(listing: Listing, remarks: Iterable[Reject | Skip | Notice] = ()) -> list[str]:
    """Return the summary's lines that are for the user alone: the classes, one sample, and the private files."""
    class_names = listing.features.get(listing.label_field or "", {}).get("names", [])
    lines = []
    if class_names:
        lines.append(f"Classes: {some_of(list(map(str, class_names)), _CLASSES_SHOWN)}.")
    object_names = [name for name in listing.features.get(objects.FIELD, {}).get("names", []) if name]
    if object_names[1:]:
        lines.append(f"Objects: {some_of(list(map(str, object_names[1:])), _CLASSES_SHOWN)}.")
    if listing.example:
        lines.append(f"One sample: {listing.example}.")
    return lines + source_notes([*listing.remarks, *remarks])


def _narrowed(listing: Listing, settings: SourceSettings) -> Listing:
    """Narrow the listing, in place, to the splits and fields that the settings ask for. Raise if no shard is left."""
    if settings.splits:
        _keep_splits(listing, settings.splits)
    if not listing.shards:
        raise SourceError(_explain_empty(listing, settings))
    fields.choose_in_listing(listing, settings)
    return listing


def read_shard(
    shard: Shard, settings: SourceSettings, local: Mapping[str, Path], code: UserCode | None = None
) -> Iterator[Record]:
    """Return a shard's records, with their fields chosen and renamed as the settings ask.

    `local` maps the address of each of the shard's downloads to its file. `code` is a source of the user's own.
    """
    settings = _as_decided(settings, shard)
    read = partial(custom.read, code) if code else module_of(shard.kind).read
    records: Iterator[Record] = read(shard, settings, local)
    if settings.salvage:
        records = _salvaged(records, shard)
    if settings.segments:
        records = with_segments(records, settings.segments)
    return fields.chosen(records, shard, settings) if settings.fields or settings.rename else records


def read_batches(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record | Rows]:
    """Return the records of a shard of a table, of text or of a program's arrays, as `read_shard` does.

    Consecutive plain samples come as one `Rows` of columns, which is quicker to store.
    """
    settings = _as_decided(settings, shard)
    records: Iterator[Record | Rows] = module_of(shard.kind).read(shard, settings, local, in_batches=True)
    return fields.chosen(records, shard, settings) if settings.fields or settings.rename else records


def _as_decided(settings: SourceSettings, shard: Shard) -> SourceSettings:
    """Return the stated settings with those that detection has decided for this shard."""
    if not shard.decided:
        return settings
    decided = dict(shard.decided)
    if "segments" in decided:
        decided["segments"] = convert(decided["segments"], SegmentSettings)
    return replace(settings, **decided)


def files_unchanged(shard: Shard, settings: SourceSettings) -> AbstractContextManager[None]:
    """Return a context manager that raises at its end if a local file of the shard has changed since the listing.

    Put it round all the work on the shard's records, since a large file is read only when its sample is stored.
    """
    if settings.is_users or shard.kind not in KINDS_OF_FILES:
        return nullcontext()
    return checked_afterwards(partial(module_of(shard.kind).listed_files, shard))


def _salvaged(records: Iterator[Record], shard: Shard) -> Iterator[Record]:
    """Yield a shard's records up to any damage, and then one reject that stands for the rest of the shard."""
    try:
        yield from records
    except DamagedShardError as error:
        yield Reject(shard.name, f"the rest of the shard is lost: {error.cause}")


def _keep_splits(listing: Listing, wanted: list[str]) -> None:
    """Drop the shards of splits that are not wanted, and count each as skipped. Raise if a wanted split is absent."""
    present = dict.fromkeys(shard.split for shard in listing.shards if shard.split)
    missing = [split for split in wanted if split not in present]
    if missing:
        raise UsageError(
            f'{listing.origin} has no split "{missing[0]}" (it has: {", ".join(present) or "none"}). '
            "Change source.splits.",
            settings=["splits"],
        )
    listing.remarks += [
        Skip(shard.name, "a shard of a split that was not asked for")
        for shard in listing.shards
        if shard.split not in wanted
    ]
    listing.shards = [shard for shard in listing.shards if shard.split in wanted]


def _explain_empty(listing: Listing, settings: SourceSettings) -> str:
    """Return the error message for a source that has no shards, with an example of why its files were left out."""
    reasons = []
    for remark in listing.remarks:
        if isinstance(remark, Reject):
            reasons.append(f"{remark.key}: {remark.reason}")
        elif isinstance(remark, Skip):
            # An error's text is stored by Prefect, so it must not name a private file.
            is_private = remark.rule in PRIVATE_RULES
            reasons.append(remark.rule if is_private else f"{remark.key}: {remark.rule}")
    why = f" Its {len(reasons):,} entries were all left out, such as {reasons[0]}." if reasons else ""
    where = ", ".join(map(public_address, settings.paths[:3])) or listing.origin
    return f"{where} is empty: it holds nothing to pack.{why} Check the path."
