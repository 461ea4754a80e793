"""Building one archive on this machine, with no Prefect. `pack`, `write` and `rekey` all end here."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nra_reader.errors import NraError, UsageError, explain_os_error
from nra_reader.files import user_path
from nra_reader.format.keys import Key, KeyLike, writing_key
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.storage.addresses import is_s3, parse_s3_address
from nra_writer.manifest import Manifest
from nra_writer.net import telemetry
from nra_writer.pipeline import history
from nra_writer.pipeline.cleaning import force_rebuild
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors.local import LocalExecutor
from nra_writer.pipeline.executors.retry import retry_delays
from nra_writer.pipeline.interfaces import Built, Summary, VolumeStore
from nra_writer.pipeline.local_store import LocalVolumeStore, require_replaceable
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.reuse import is_work_discarded
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.mirror import cache_folder
from nra_writer.pipeline.state.places import locked
from nra_writer.pipeline.state.work import WorkFolder, bytes_in
from nra_writer.pipeline.tasks import layer_rows
from nra_writer.pipeline.tasks.column_calls import release_model
from nra_writer.sources import python
from nra_writer.sources.base import Listing

if TYPE_CHECKING:
    from nra_writer.pipeline.bucket_store import BucketVolumeStore

    _Store = LocalVolumeStore | BucketVolumeStore

PathLike = str | os.PathLike[str]
# Below this, starting processes takes longer than the work, and so does reading about kept work.
_SMALL_BYTES = 8_000_000
# The folder, inside the work folder, that `list_shards` may write to.
_SCRATCH = "source"


def pack_manifest(
    manifest: Manifest,
    output: PathLike,
    *,
    key: KeyLike | None = None,
    verify: bool = False,
    force: bool = False,
    limit: int | None = None,
    reading: int | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    list_shards: Callable[[Path], Listing] | None = None,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
) -> Summary:
    """Build the manifest's archive on this machine's processes, put it at `output`, and return its summary.

    `list_shards` stands in for the manifest's source. It is given a local folder that lasts for this call. After a
    failure, the work is kept if the same call could resume from it.
    """
    target = output_path(output)
    _require_consistent_encryption(manifest, target, key)
    if manifest.name == "pack":
        manifest = replace(manifest, name=str(target).rpartition("/")[2])
    require_replaceable(target)
    encryption_key = None
    if manifest.archive.encrypt:
        named_key = manifest.archive.key if key is None else key
        encryption_key = writing_key(named_key, may_create=True, announce=announce)
    work = work_folder_of(target)
    store, exclude = store_for(target, work.path / "volumes-of-this-output")
    store.check_access()
    has_code = bool(list_shards or transform or manifest.code)
    listing = None

    def plan_with(listing: Listing | None) -> Plan:
        """Plan the build, from the caller's listing if there is one, and tell the user of any warnings."""
        previous = _previous_archive(manifest, str(target), encryption_key, store, force)
        if listing:
            previous = Previous(edits=previous.edits)
        plan = plan_build(
            manifest,
            work.path,
            encryption_key,
            limit=limit,
            exclude=exclude,
            listing=listing,
            transform=transform,
            previous=previous,
            reading=reading,
        )
        if plan.discards_edits:
            raise UsageError(
                f"{target} was edited, and writing it anew would discard those edits. To add samples, append them with "
                "`edit`. To start afresh, delete it first, or choose another name."
            )
        for warning in history.warnings(plan, str(target)):
            announce(warning)
        return plan

    try:
        with telemetry.off, locked(work.path):
            if force:
                force_rebuild(work.path)
            try:
                with ExitStack() as running:
                    executor = LocalExecutor(manifest.run.workers, encryption_key, delays=retry_delays())
                    # Workers that are forked before planning carry no copy of the listing. But the user's code
                    # must run before they start, so with such code they start after planning.
                    if not has_code:
                        running.enter_context(executor)
                    if list_shards:
                        listing = list_shards(work.path / _SCRATCH)
                    plan = plan_with(listing)
                    _choose_workers(executor, plan)
                    if has_code:
                        running.enter_context(executor)
                    built = run_build(plan, executor, store, verify=verify, on_progress=on_progress)
                _put_in_place(plan, built, target, store)
            except BaseException as error:
                _handle_failure(work, store, error, is_stream=bool(listing and listing.stream))
                raise
            store.keep_only({volume.name for volume in built.volumes})
            summary = built.summary
            remove_work(work, keep_remarks=bool(summary.rejected or summary.dropped or summary.notices))
    except OSError as error:
        raise explain_os_error(error) from None
    return summary


def build_here(plan: Plan, store: VolumeStore, *, key: Key | None, on_progress: OnProgress) -> Built:
    """Run a planned build on this machine's processes, and verify what it writes."""
    executor = LocalExecutor(plan.manifest.run.workers, key, delays=retry_delays())
    _choose_workers(executor, plan)
    try:
        with executor:
            return run_build(plan, executor, store, on_progress=on_progress)
    finally:
        release_model()


def _require_consistent_encryption(manifest: Manifest, target: Path | str, key: KeyLike | None) -> None:
    """Raise if a plain archive is given an encryption key, or a file name that says that it is encrypted."""
    if manifest.archive.encrypt:
        return
    if key is not None:
        raise UsageError("A key was named for an archive that is not to be encrypted. Leave one of the two out.")
    if str(target).lower().endswith(".enc.nra"):
        raise UsageError(
            f"{target} says that it is encrypted, so no reader would open it plain. Take `.enc` out of it."
        )


def _previous_archive(manifest: Manifest, output: str, key: Key | None, store: "_Store", force: bool) -> Previous:
    """Return what the build takes over from the archive at `output`. `force` ignores how its source was read."""
    previous = history.of_output(output, key, store.of_root())
    if previous.address and not force:
        return replace(previous, reading=history.reading_of(output, manifest, key))
    return previous


def _choose_workers(executor: LocalExecutor, plan: Plan) -> None:
    """Make the executor start new processes if the user's code cannot be forked, or use none if the build is small."""
    column = layer_rows.column_called_by(plan.listing.shards)
    if column and (plan.manifest.run.workers == 1 or len(plan.tasks) == 1):
        executor.work_in_process()
    elif column:
        # A model's libraries keep threads, and a GPU's context, that do not survive a fork.
        executor.work_in_new_processes()
    elif _needs_new_workers(plan):
        executor.work_in_new_processes()
    elif is_small(plan):
        executor.work_in_process()


def _put_in_place(plan: Plan, built: Built, target: Path | str, store: "_Store") -> None:
    """Replace the output with the new root file, and record what lets the next `pack` reuse this one's work."""
    # Another program may have put a file there during the build.
    require_replaceable(target)
    # The volumes of the archive that is being replaced may be deleted afterwards.
    store.note(store.of_root())
    store.put_root(built.root)
    history.remember(str(target), built.volumes)
    history.remember_reading(str(target), plan)


def output_path(output: PathLike) -> Path | str:
    """Return the output as an absolute Path, or as a string if it is an s3:// address.

    Raise if no archive can go there.
    """
    text = os.fspath(output)
    if is_s3(text):
        address = parse_s3_address(text)
        if not address.key.endswith(".nra"):
            raise UsageError(f"{address} names no archive. End it in a name such as data.nra.")
        return str(address)
    target = user_path(output).absolute()
    if "://" in text or (target.exists() and not target.is_file()):
        raise UsageError(f"{output} is no place for a file. Name one such as data.nra or s3://BUCKET/data.nra.")
    if target.exists() and target.suffix != ".nra":
        raise UsageError(f"{output} exists, and is not an .nra file. Choose another name, such as data.nra.")
    return target


def work_folder_of(output: Path | str) -> WorkFolder:
    """Return the work folder for an output. For a bucket's address, it is in the user's cache.

    For a local file it lies beside the file, so that the finished archive only has to be renamed.
    """
    if isinstance(output, str):
        return WorkFolder(cache_folder() / "pack" / signature_of(output))
    return WorkFolder(output.with_name(f".{output.name[:200]}.work"))


def store_for(output: Path | str, volume_list: Path) -> tuple["_Store", list[Path | str]]:
    """Return the store for the output's volumes, and the output's own paths, which a source around them must skip."""
    if isinstance(output, Path):
        store = LocalVolumeStore(output, volume_list)
        return store, [output, store.folder]
    from nra_writer.pipeline.bucket_store import BucketVolumeStore

    return BucketVolumeStore(parse_s3_address(output), volume_list), [output]


def _needs_new_workers(plan: Plan) -> bool:
    """Return whether the user's transform or source must run in new processes, and not in forked ones."""
    user_code = [plan.context.transform, plan.context.source_code]
    return any(code.needs_new_workers for code in user_code if code) or python.needs_new_workers(plan.listing)


def is_small(plan: Plan) -> bool:
    """Return whether the build is faster in this process than with workers. It is not if the user asked for workers."""
    shards = plan.listing.shards
    size = sum(shard.size for shard in shards)
    # The user's code may take any time, however little it reads.
    runs_code_on_several_shards = len(shards) > 1 and (plan.context.transform or shards[0].kind == "python")
    if plan.later_tasks or runs_code_on_several_shards:
        return False
    # One shard of rows has no use for a second process, which would import PyArrow all over again.
    is_light = size < _SMALL_BYTES or (len(shards) == 1 and plan.context.archive.rows == "grouped")
    return plan.manifest.run.workers is None and is_light and not any(shard.downloads for shard in shards)


def _handle_failure(work: WorkFolder, store: "_Store", error: BaseException, *, is_stream: bool) -> None:
    """Remove a failed build's work and new volumes if no run may resume from them, and otherwise tidy the work.

    A stream cannot be read a second time, so its work is never resumed.
    """
    shutil.rmtree(work.path / _SCRATCH, ignore_errors=True)
    if is_stream or is_work_discarded(work):
        store.keep_only(store.of_root())
        remove_work(work, keep_remarks=_refers_to_remarks(error, work))
    else:
        _tidy_after_failure(work, error)


def _refers_to_remarks(error: BaseException, work: WorkFolder) -> bool:
    """Return whether the error sends the user to the list of remarks in the work folder, which must then stay."""
    return isinstance(error, NraError) and error.path == str(work.remarks)


def _tidy_after_failure(work: WorkFolder, error: BaseException) -> None:
    """Remove a failed build's work if there is too little to be worth resuming. Otherwise the error says it is kept."""
    work.remove_leftovers()
    size = sum(bytes_in(folder) for folder in (work.parts, work.volumes, work.downloads, work.first_pass))
    if size < _SMALL_BYTES and not work.has_several_volumes():
        remove_work(work, keep_remarks=_refers_to_remarks(error, work))
    elif isinstance(error, NraError):
        error.args = (
            f"{error}\nThe same command carries on from the work in {work.path}. Delete that to start afresh.",
        )


def remove_work(work: WorkFolder, keep_remarks: bool) -> None:
    """Delete the work folder. With `keep_remarks`, the list of remarks stays in it for the user to read."""
    for path in work.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not (keep_remarks and path == work.remarks):
            path.unlink()
    if not any(work.path.iterdir()):
        work.path.rmdir()
