"""`edit` and `compact`: changing an archive in its place, on this machine's processes and with no Prefect."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec import Struct, convert
from msgspec.structs import asdict, replace

import nra_reader
from nra_reader.errors import ArchiveError, NraError, StorageError, UsageError, explain_os_error
from nra_reader.format.described import Info
from nra_reader.format.keys import KeyLike
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.units import counted
from nra_writer.manifest.normalize import Check
from nra_writer.net import telemetry
from nra_writer.pipeline.changes import Changes, Column, changes_given
from nra_writer.pipeline.edits import appends
from nra_writer.pipeline.edits.columns import Cache
from nra_writer.pipeline.edits.compaction import plan_compaction
from nra_writer.pipeline.edits.editor import EditSummary, apply_changes, finish
from nra_writer.pipeline.edits.packed import PackedArchive
from nra_writer.pipeline.edits.stack import NewClasses, Stack, stack_over
from nra_writer.pipeline.interfaces import Summary
from nra_writer.pipeline.pack import in_words_of_pack, paths_of
from nra_writer.pipeline.reuse import ERRORS_TO_MEND
from nra_writer.pipeline.run import PathLike, remove_work
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.staged import Staged, root_index_of
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.edited_archives import PublishedArchive, place_of
from nra_writer.quality.duplicates.counts import count_among
from nra_writer.quality.duplicates.edited import comparable

_Place = PackedArchive | PublishedArchive


class _Committing(Struct):
    """The record that an edit saves just before its commit, by which a repeat tells that it has been made."""

    # A hash of what was asked for.
    request: str
    edit_id: str
    summary: EditSummary


class _Opened(NamedTuple):
    """An archive that this process has locked for an edit, as it was at that moment."""

    stack: Stack
    staged: Staged
    info: Info
    # The digest and the size of its root file, if that lists layers.
    layered_root: tuple[bytes, int] | None


def edit(
    archive: PathLike,
    *,
    columns: Mapping[str, Column | Mapping[Any, Any] | Callable[..., Any] | str] | None = None,
    update: Any = None,
    drop: PathLike | Iterable[Any] | None = None,
    append: Any = None,
    new_classes: NewClasses = (),
    key: KeyLike | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    gpus: int | None = None,
    depends_on: PathLike | Sequence[PathLike] | None = None,
    force: bool = False,
    check: Check = "decode",
    max_rejected: int | str | None = None,
    reading: int | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
    **source: Any,
) -> EditSummary:
    """Change an archive in its place, whole or not at all, for the cost of the change. A killed call carries on.

    `update` has new values, as a dict by key or as a table with a `__key__` column. `drop` has keys, or is the Path of
    a file of them. `append` is whatever `pack` or `write` takes, and is read with their options, such as `split`.
    `columns` has, by name, a function that takes a list of samples, a class, a `Column`, or a dict of values by key.
    `new_classes` are added to the label's, or to each field's if they are a dict by field. `depends_on` names the files
    that the columns' code reads, and `force` computes the columns anew. `announce` hears what the user must know.
    """
    if append is None and (source or transform or reading):
        option = next(iter(source), "transform" if transform else "reading")
        raise UsageError(f"`{option}` is no option of an edit, unless it says how to read what is in `append`.")
    if not (columns or new_classes) and update is None and drop is None and append is None:
        raise UsageError("The edit asks for nothing. Give `columns`, `update`, `drop` or `append`.")
    place = place_of(archive)
    with _opened(place, key, workers, on_progress) as opened:
        stack = opened.stack
        dependencies = None if depends_on is None else paths_of(depends_on)
        defaults = {"batch_size": batch_size, "gpus": gpus, "workers": workers}
        changes = changes_given(columns or {}, update, drop, dependencies, place.own_paths, defaults)
        stack.add_classes(new_classes)
        if force:
            _forget_columns(stack, changes)
        plan = None
        if append is not None:
            options = appends.AppendOptions(source, check, max_rejected, reading, transform, dependencies)
            with in_words_of_pack():
                plan = place.allow_append(appends.plan_append(stack, append, options, place.own_paths))
        request = signature_of(changes.signature, plan and appends.version_of_source(plan))
        committed = place.work.load(place.work.committing, _Committing)
        if committed and committed.request == request and committed.edit_id in stack.record.by_hand:
            place.tidy()
            return committed.summary

        summary = apply_changes(stack, changes, source=plan, cache=None if force else Cache(opened.staged))
        if stack.staged().descriptor == opened.staged.descriptor:
            return convert(asdict(summary) | _counts_in(opened.info), EditSummary)
        edit_id = stack.crypto.identity(stack.staged().version.encode()).hex()[:16]
        stack.record.by_hand.append(edit_id)
        stack.keep_earlier_root(opened.staged, opened.layered_root)
        built = finish(stack, summary, place.work.edited_root)
        assert isinstance(built.summary, EditSummary)
        place.work.save(place.work.committing, _Committing(request, edit_id, built.summary))
        place.commit(built, stack.crypto.key, opened.staged.root_name)
    if summary.source and (summary.source.rejected or summary.source.notices):
        announce(f"What was set aside or noticed is listed in {place.work.remarks}")
    if not (opened.layered_root or opened.info.encrypted):
        announce(f"The stock client knows nothing of layers. It sees the edits once {place.name} is compacted.")
    return built.summary


def compact(
    archive: PathLike,
    *,
    key: KeyLike | None = None,
    workers: int | None = None,
    volume_size: int | str | None = None,
    on_progress: OnProgress = ignore_progress,
) -> Summary:
    """Write an edited archive again with its layers folded in, so that the stock client sees it as our reader does.

    The volumes are about as large as they were, or else `volume_size`. An archive with no layers is left as it is.
    """
    place = place_of(archive)
    with _opened(place, key, workers, on_progress) as opened:
        stack = opened.stack
        if not opened.layered_root:
            place.tidy()
            return convert(_counts_in(opened.info) | {"read_as": ["It has no layers, so it is left as it is"]}, Summary)
        like = stack.manifest
        if volume_size is not None:
            like = replace(like, archive=replace(like.archive, volume_size=volume_size))
        plan = plan_compaction(opened.staged.address, stack.crypto.key, like, place.work.edits / "compacted")
        built = stack.build(plan, place.store)
        if built.summary.samples != opened.info.samples:
            raise UsageError(
                f"{place.name} would keep {built.summary.samples:,} of its {opened.info.samples:,} samples, so it is "
                f"left as it was. The causes are listed in {built.remarks}.",
                path=str(built.remarks),
            )
        with stack.opened() as index:
            # A build would compare the fields that edits have added too.
            built.summary.quality = count_among(comparable(index, index.describe()))
        place.commit(built, stack.crypto.key, old_root_name="")
        return replace(built.summary, read_as=[f"Folded in {counted(opened.info.layers, 'layer')}"], source_notes=[])


@contextmanager
def _opened(place: _Place, key: KeyLike | None, workers: int | None, on_progress: OnProgress) -> Iterator[_Opened]:
    """Lock the archive against other runs on this machine, and yield it. Afterwards, remove the work that is spent."""
    work = place.work
    try:
        with telemetry.off, locked(work.path):
            try:
                opened = _open(place, key, workers, on_progress)
            except NraError:
                if not work.edits.exists():
                    remove_work(work, keep_remarks=True)
                raise
            try:
                yield opened
            except (ArchiveError, StorageError):
                # An archive that is replaced while it is read seems to be damaged.
                place.require_unchanged()
                raise
            except ERRORS_TO_MEND as error:
                place.tidy()
                # The values that a column has computed may have taken days, and the error may name a list of rejects.
                if not error.path and not any(work.edits.glob("column-*/*/*")):
                    remove_work(work, keep_remarks=True)
                raise
            remarks = work.edits / appends.STEP / work.remarks.name
            if remarks.exists():
                remarks.replace(work.remarks)
            remove_work(work, keep_remarks=True)
    except OSError as error:
        raise explain_os_error(error) from None


def _open(place: _Place, key: KeyLike | None, workers: int | None, on_progress: OnProgress) -> _Opened:
    """Open the archive at a place, and start a stack of layers from it."""
    address = place.begin()
    with nra_reader.open(address, key=key) as archive:
        stack = stack_over(archive, address, place.store, place.work, workers, on_progress)
        stack.purged_marks = place.purged_marks(stack.crypto.key)
        head = root_index_of(archive).head
        return _Opened(stack, stack.staged(), archive.info, (head.digest, head.size) if head.layered else None)


def _forget_columns(stack: Stack, changes: Changes) -> None:
    """Make the edit compute its columns anew, with none of the archive's values and none of an earlier run's work."""
    shutil.rmtree(stack.work.edits, ignore_errors=True)
    for name in changes.columns.keys() & stack.record.columns.keys():
        stack.record.columns[name].version = os.urandom(16).hex()


def _counts_in(info: Info) -> dict[str, Any]:
    """Return the counts of a summary that an archive knows of itself."""
    counts = {name: value for name, value in asdict(info).items() if name in Summary.__struct_fields__}
    return counts | {"volumes": len(info.volumes) or 1, "layers": info.layers}
